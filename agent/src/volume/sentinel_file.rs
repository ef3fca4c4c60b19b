//! Sentinel's file is in memory, and a copy of it on disk outlasts a reboot of the node. A power cut can lose
//! what has changed since the last copy.
//!
//! A candidate saves its vote for itself before it asks for the others'. While it waits for a disk, they
//! vote for themselves too, and after such a tie nobody tries again for two failover timeouts.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, thread};

use rolecall_api::layout;
use rolecall_api::names::Component;
use tracing::warn;

use super::atomic_write::write_privately;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct SentinelFile {
    live: PathBuf,
    copy: PathBuf,
    copied: Option<String>,
}

impl SentinelFile {
    pub fn of_pod() -> Self {
        let live = layout::config_file(Component::Sentinel).into();
        Self { live, copy: Path::new(layout::KEPT_FOLDER).join("sentinel.conf"), copied: None }
    }

    /// Returns an empty text in a new pod.
    pub fn read(&self) -> String {
        fs::read_to_string(&self.live).or_else(|_| fs::read_to_string(&self.copy)).unwrap_or_default()
    }

    /// Copies each change for as long as the process lasts, on a thread that nothing else waits for.
    pub fn keep_copying(mut self) -> io::Result<()> {
        let mut was_failing = false;
        let copy_for_ever = move || {
            loop {
                let failure = self.copy_if_changed().err();
                if let Some(error) = failure.as_ref().filter(|_| !was_failing) {
                    warn!("cannot write {}: {error}; check the node's disk", self.copy.display());
                }
                was_failing = failure.is_some();
                thread::sleep(POLL_INTERVAL);
            }
        };
        thread::Builder::new().name("sentinel-file".into()).spawn(copy_for_ever).map(drop)
    }

    /// Sentinel replaces its file whole, so no read finds half of one.
    fn copy_if_changed(&mut self) -> io::Result<()> {
        let text = fs::read_to_string(&self.live)?;
        if self.copied.as_ref() != Some(&text) {
            write_privately(&self.copy, &text)?;
            self.copy.parent().map(|folder| fs::File::open(folder)?.sync_all()).transpose()?;
            self.copied = Some(text);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_copy_counts_only_once_the_file_is_gone_and_one_that_failed_is_made_again() {
        let folder = tempfile::tempdir().unwrap();
        let [live, disk] = ["live", "disk"].map(|name| folder.path().join(name));
        let mut file = SentinelFile { live: live.clone(), copy: disk.join("copy"), copied: None };
        assert_eq!(file.read(), "");

        fs::write(&live, "epoch 1").unwrap();
        file.copy_if_changed().unwrap_err();
        fs::create_dir(disk).unwrap();
        file.copy_if_changed().unwrap();
        fs::write(&live, "epoch 2").unwrap();
        assert_eq!(file.read(), "epoch 2");

        fs::remove_file(live).unwrap();
        file.copy_if_changed().unwrap_err();
        assert_eq!(file.read(), "epoch 1");
    }
}
