//! Manages the snapshot and the append-only file (AOF) on a pod's volume. Redis chooses which to load by its
//! settings alone, even if that one is missing or old.

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use rolecall_api::stored::membership::Membership;

/// This folder takes files that the server cannot load.
pub const DAMAGED: &str = "damaged";
/// This folder takes the files of a server that persists nothing, which would still load any that it finds.
pub const UNUSED: &str = "unused";

pub struct DataFiles {
    folder: PathBuf,
    snapshot: String,
    /// Redis 6.2 keeps its AOF in this one file, and later versions use the name as a prefix.
    aof: String,
    aof_folder: String,
}

impl DataFiles {
    pub fn new(folder: &Path, membership: &Membership) -> Self {
        let name = |key, default: &str| membership.redis_setting(key).unwrap_or_else(|| default.into());
        Self {
            folder: folder.into(),
            snapshot: name("dbfilename", "dump.rdb"),
            aof: name("appendfilename", "appendonly.aof"),
            aof_folder: name("appenddirname", "appendonlydir"),
        }
    }

    /// Returns what `appendonly` must be for the newest data to load. The controller then makes it what the spec
    /// says.
    pub fn starts_with_aof(&self, is_wanted: bool) -> bool {
        match (self.aof_written_at(), self.snapshot_written_at()) {
            (None, snapshot) => is_wanted && snapshot.is_none(),
            (aof, snapshot) => is_wanted || aof > snapshot,
        }
    }

    pub fn has_aof(&self) -> bool {
        self.aof_written_at().is_some()
    }

    /// Deletes an AOF that is switched off, which would be loaded if it were switched on again just before a crash.
    /// Returns false if it must stay until there is a newer snapshot.
    pub fn discard_aof(&self) -> io::Result<bool> {
        let snapshot = self.snapshot_written_at();
        if snapshot <= self.aof_written_at() {
            return Ok(false);
        }
        // A file that is newer belongs to an AOF that has just been begun.
        let files = [self.manifest()].into_iter().chain(self.aof_files());
        files.filter(|file| file.exists() && modified(file) < snapshot).try_for_each(fs::remove_file)?;
        Ok(true)
    }

    /// Moves the files into that subfolder, in place of any earlier ones. Returns where they are, or `None` if there
    /// were none.
    pub fn set_aside(&self, folder: &str) -> io::Result<Option<PathBuf>> {
        let aside = self.folder.join(folder);
        if !self.has_aof() && self.snapshot_written_at().is_none() {
            return Ok(None);
        }
        remove(&aside)?;
        fs::create_dir(&aside)?;
        self.move_all(&self.folder, &aside).map(|()| Some(aside))
    }

    pub fn put_back(&self) -> io::Result<()> {
        self.move_all(&self.folder.join(DAMAGED), &self.folder)
    }

    fn move_all(&self, from: &Path, to: &Path) -> io::Result<()> {
        for name in [&self.snapshot, &self.aof, &self.aof_folder] {
            remove(&to.join(name))?;
            if from.join(name).exists() {
                fs::rename(from.join(name), to.join(name))?;
            }
        }
        Ok(())
    }

    fn snapshot_written_at(&self) -> Option<SystemTime> {
        modified(&self.folder.join(&self.snapshot))
    }

    /// Until the first rewrite is done there is no manifest, or in Redis 6.2 the file is empty.
    fn aof_written_at(&self) -> Option<SystemTime> {
        let is_filled = |file: PathBuf| file.metadata().is_ok_and(|it| it.len() > 0);
        let is_complete = is_filled(self.manifest()) || is_filled(self.folder.join(&self.aof));
        self.aof_files().filter_map(|file| modified(&file)).max().filter(|_| is_complete)
    }

    fn manifest(&self) -> PathBuf {
        self.folder.join(&self.aof_folder).join(format!("{}.manifest", self.aof))
    }

    fn aof_files(&self) -> impl Iterator<Item = PathBuf> {
        let parts = fs::read_dir(self.folder.join(&self.aof_folder)).into_iter().flatten().flatten();
        let parts = parts.filter(|part| part.file_name().to_string_lossy().starts_with(&self.aof));
        parts.map(|part| part.path()).chain([self.folder.join(&self.aof)])
    }
}

fn modified(file: &Path) -> Option<SystemTime> {
    file.metadata().ok()?.modified().ok()
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}
