//! The durability in the configuration file, which is the one setting there that changes while the proxy runs.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use rolecall_proxy::relay::Relay;
use rolecall_redis::durability::Durability;
use tracing::info;

use super::file;
use super::watched_file::{RELOAD_INTERVAL, WatchedFile};
use crate::flags::ProxyFlags;

pub struct LiveDurability(WatchedFile<Option<Durability>>);

impl LiveDurability {
    /// Gives `None` if a flag or the environment has set the durability, or if the file is a pipe.
    pub(super) fn of(flags: &ProxyFlags) -> Result<Option<Self>> {
        let is_live = |path: &PathBuf| flags.serving.durability.is_none() && path.is_file();
        let Some(path) = flags.backends.config.clone().filter(is_live) else { return Ok(None) };
        // Only this one value counts as the file's contents, so an edit to another is not announced as being in force.
        let read = |_, path: &PathBuf| {
            let mut flags = ProxyFlags { serving: Default::default(), backends: Default::default() };
            file::fill(&mut flags, path)?;
            Ok(flags.serving.durability.map(|it| it.to_string()).unwrap_or_default().into_bytes())
        };
        let parse = |contents: &Vec<Vec<u8>>| Ok(str::from_utf8(&contents[0])?.parse().ok());
        WatchedFile::start("--durability", vec![path], read, parse).map(|file| Some(Self(file)))
    }

    /// Watches the file on a thread of its own, because a file system may hang.
    pub fn follow(mut self, relay: Arc<Relay>) -> Result<()> {
        relay.set_durability(self.0.value.unwrap_or_default());
        // A file that is half written lacks the key too, and must not lower the durability.
        let is_set = |value: &Option<_>| value.map(drop).context("--config no longer sets durability");
        thread::Builder::new().name("durability".into()).spawn(move || {
            loop {
                thread::sleep(RELOAD_INTERVAL);
                if self.0.refresh_if(is_set)
                    && let Some(durability) = self.0.value
                {
                    info!(%durability, "the durability has changed");
                    relay.set_durability(durability);
                }
            }
        })?;
        Ok(())
    }
}
