//! The file on a Redis pod's volume that states the [format](rolecall_api::stored::format) of the files beside it.

use std::path::Path;
use std::{fs, io};

use anyhow::{Result, bail};
use rolecall_api::stored::format;
use rolecall_api::stored::format::BadVersion;

use super::atomic_write;

const FILE: &str = "rolecall-format";

/// Fails, and touches nothing, if this release cannot read the volume. Otherwise it marks the volume as its own.
pub fn check_and_mark(folder: &Path) -> Result<()> {
    let file = folder.join(FILE);
    let marker = match fs::read(&file) {
        Ok(bytes) => Some(String::from_utf8_lossy(&bytes).into_owned()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        Err(error) => bail!("cannot read {}: {error}", file.display()),
    };
    match format::version(marker.as_deref()) {
        Err(BadVersion::Damaged) => {
            bail!("{} holds no version number; restore it from a backup, or delete it", file.display())
        }
        Err(BadVersion::Newer(version)) => bail!(
            "a later release of rolecall wrote this volume in format {version}, and this pod reads up to format {}; \
             upgrade rolecall again, and restart the instance",
            format::VERSION
        ),
        Ok(format::VERSION) if marker.is_some() => {}
        Ok(_) => atomic_write::write_marker(&file, &format!("{}\n", format::VERSION)),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unmarked_volume_is_marked_and_a_newer_or_damaged_one_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join(FILE);
        for _ in 0..2 {
            check_and_mark(folder.path()).unwrap();
            assert_eq!(fs::read_to_string(&file).unwrap(), format!("{}\n", format::VERSION));
        }
        for (marker, cause) in [("99\n", "in format 99"), ("", "no version"), ("0", "no version")] {
            fs::write(&file, marker).unwrap();
            assert!(check_and_mark(folder.path()).unwrap_err().to_string().contains(cause));
            assert_eq!(fs::read_to_string(&file).unwrap(), marker);
        }
    }
}
