//! Reads the text files that users hand us.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rolecall_api::text::without_byte_order_marks;

const MAX_MANIFEST_MEBIBYTES: u64 = 16;

/// Returns a name for the input, and its text. The path `-` is standard input.
pub fn read_file_or_stdin(path: &Path, advice: &str) -> Result<(String, String)> {
    let (name, source): (String, io::Result<Box<dyn Read>>) = if path.as_os_str() == "-" {
        ("standard input".into(), Ok(Box::new(io::stdin())))
    } else {
        (path.display().to_string(), File::open(path).map(|file| Box::new(file) as _))
    };
    let text = read_text(source, &name, MAX_MANIFEST_MEBIBYTES, advice)?;
    Ok((name, text))
}

/// Errors call the input `name`, and end in `advice` where it may be the wrong file.
pub fn read_text(
    source: io::Result<impl Read>,
    name: &str,
    max_mebibytes: u64,
    advice: &str,
) -> Result<String> {
    let (largest, mut bytes) = (max_mebibytes << 20, Vec::new());
    source
        .and_then(|source| source.take(largest + 1).read_to_end(&mut bytes))
        .map_err(|error| anyhow!("cannot read {name}: {error}; {advice}"))?;
    ensure!(bytes.len() as u64 <= largest, "{name} is over {max_mebibytes} MiB; {advice}");
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    text.as_deref()
        .map(without_byte_order_marks)
        .with_context(|| format!("{name} is not UTF-8 text; save it as UTF-8"))
}

/// Reads up to `limit` bytes of the file that `flag` names. `what` says which file it should be.
pub fn read_secret(flag: &str, path: &Path, limit: u64, what: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes)) {
        Ok(_) => Ok(bytes),
        Err(error) => bail!("cannot read {flag}{}: {error}; give the path of {what}", shown_path(path)),
    }
}

/// Returns the part of a path that exists, after a space. The rest may be a secret that was given by mistake.
pub fn shown_path(path: &Path) -> String {
    match path.ancestors().find(|part| part.exists()) {
        Some(whole) if whole == path => format!(" {}", path.display()),
        Some(folder) => format!(" under {}", folder.display()),
        None => String::new(),
    }
}
