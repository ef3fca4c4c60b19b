//! Writes a file so that a crash leaves either the old one or the whole new one.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::{fs, io};

use tracing::warn;

/// Only the pod's own user can read the file.
pub fn write_privately(file: impl AsRef<Path>, text: &str) -> io::Result<()> {
    write(file.as_ref(), text, 0o600)
}

/// A marker stays readable if the pod's user changes. A failure is only logged, since a full volume must not keep
/// the server from running.
pub fn write_marker(file: &Path, text: &str) {
    write(file, text, 0o644).unwrap_or_else(|error| warn!("cannot write {}: {error}", file.display()));
}

fn write(file: &Path, text: &str, mode: u32) -> io::Result<()> {
    let partial = format!("{}.partial", file.display());
    let mut output = fs::File::options().write(true).create(true).truncate(true).mode(mode).open(&partial)?;
    output.write_all(text.as_bytes())?;
    output.sync_all()?;
    fs::rename(partial, file)
}
