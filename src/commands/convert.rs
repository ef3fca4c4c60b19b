//! `rolecall convert`: prints our equivalent of another tool's file.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use rolecall_migrate::convert::{ConvertOptions, convert};

use crate::config::password::without_line_end;
use crate::input::{read_file_or_stdin, shown_path};
use crate::output;

const EXAMPLES: &str = "\
What cannot be carried over is named on standard error. The servers' passwords are not printed.

Examples:
  rolecall convert haproxy.cfg --password-file redis.pw > rolecall.toml
  kubectl get redisfailovers.databases.spotahome.com cache -o yaml | rolecall convert -
  kubectl get redisreplication,redissentinel,configmap -o yaml | rolecall convert -";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct ConvertFlags {
    /// A haproxy.cfg, or manifests in YAML or JSON; - for standard input
    file: PathBuf,
    /// Save the password of HAProxy's Redis check in this new file, and name that in the output
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// The same for its Sentinel check
    #[arg(long, value_name = "FILE")]
    sentinel_password_file: Option<PathBuf>,
    /// The listen, frontend or backend section to convert, if there are several masters
    #[arg(long, value_name = "NAME")]
    section: Option<String>,
}

pub fn run(flags: ConvertFlags) -> Result<()> {
    let (name, text) = read_file_or_stdin(&flags.file, "give a haproxy.cfg or a file of manifests")?;
    let variables =
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let options = ConvertOptions {
        section: flags.section,
        password_file: flags.password_file.as_deref().map(absolute).transpose()?,
        sentinel_password_file: flags.sentinel_password_file.as_deref().map(absolute).transpose()?,
        environment: variables.collect(),
    };
    let conversion = convert(&text, &options).context(name)?;
    for (path, password) in &conversion.passwords {
        save_password(Path::new(path), password)?;
    }
    output::print(&conversion.text)?;
    for note in &conversion.notes {
        // The input's names may hold anything, and a terminal would obey it.
        _ = writeln!(io::stderr(), "note: {}", note.replace(char::is_control, " "));
    }
    Ok(())
}

/// The proxy takes a relative path from its file's folder, and we do not know where that will be.
fn absolute(path: &Path) -> Result<String> {
    let absolute = path::absolute(path).ok().and_then(|path| path.into_os_string().into_string().ok());
    absolute.context("a password file's path cannot be written in TOML; give an absolute one in UTF-8")
}

fn save_password(path: &Path, password: &[u8]) -> Result<()> {
    // The proxy takes one line end off, which must not be the password's own.
    let end: &[u8] = if password.ends_with(b"\n") { b"\r\n" } else { b"" };
    let content = [password, end].concat();
    match File::options().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            let is_small =
                fs::metadata(path).is_ok_and(|it| it.is_file() && it.len() <= content.len() as u64 + 2);
            ensure!(
                is_small && fs::read(path).is_ok_and(|held| without_line_end(&held) == password),
                "{} exists and does not hold this password; remove it, or name another file",
                path.display()
            );
            Ok(())
        }
        opened => opened.and_then(|mut file| file.write_all(&content)).map_err(|error| {
            anyhow!(
                "cannot write the password file{}: {error}; name one in a folder of yours",
                shown_path(path)
            )
        }),
    }
}
