//! Repairs a replica that has failed to run a command from its master, such as one of a module that it lacks.
//!
//! Redis skips that command and advances its offset, so the replica looks whole to Sentinel. The repair lowers its
//! priority to 0 at once, and then has it sync afresh. A restart forgets the errors but keeps the data and its
//! offset, so a file on the volume marks the data as incomplete until it has been replaced.
//!
//! The controller cannot see that file, and in a cold start it would take the offset at its word. So the server runs
//! with `replica-announced no` for as long as the file is there. INFO shows that setting, no spec may have it, and it
//! also keeps Sentinel from offering the replica to readers.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use rolecall_api::stored::membership::Setting;
use rolecall_redis::info::{MasterLink, ServerInfo};
use rolecall_servers::settings::{ResyncBackoff, ServerAdmin};
use tracing::{info, warn};

use crate::volume::atomic_write;

const MARKER: &str = "rolecall-incomplete";
const ANNOUNCED: &str = "replica-announced";

/// Returns the setting that a server must start with if the data on that volume is incomplete.
pub fn boot_setting(volume: &Path) -> Option<Setting> {
    volume.join(MARKER).exists().then(|| Setting::new(ANNOUNCED, &["no"]))
}

pub struct ReplicaRepair {
    marker: PathBuf,
    state: RepairState,
    backoff: ResyncBackoff,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum RepairState {
    Complete,
    Incomplete,
    /// The link is down, and only a full sync can bring it up.
    Resyncing,
}

impl ReplicaRepair {
    pub fn new(volume: &Path) -> Self {
        let marker = volume.join(MARKER);
        let state = if marker.exists() { RepairState::Incomplete } else { RepairState::Complete };
        Self { marker, state, backoff: ResyncBackoff::default() }
    }

    /// Takes the next step, if any. Returns whether the server's data is whole, so that it may be made promotable.
    pub async fn step(&mut self, server: ServerAdmin<'_>, info: &ServerInfo) -> bool {
        if info.has_replication_errors && self.state != RepairState::Incomplete {
            warn!(
                "this replica has failed to run a command from its master, so it may lack keys and cannot be promoted \
                 until it has synced afresh; give it the master's modules and command names"
            );
            self.state = RepairState::Incomplete;
            atomic_write::write_marker(&self.marker, "");
        }
        if self.state == RepairState::Incomplete && !info.is_marked_incomplete && !info.claims_master() {
            // The next step shows whether it worked.
            let _ = server.set(ANNOUNCED, "no").await;
        }
        match self.state {
            RepairState::Complete => {}
            // A master's data is what every other copy is measured by.
            _ if info.claims_master() => self.finish(server).await,
            RepairState::Resyncing if info.link() == Some(MasterLink::Up) => self.finish(server).await,
            RepairState::Resyncing => {}
            // The next step shows whether it worked.
            RepairState::Incomplete if info.priority > 0 => _ = server.set("replica-priority", "0").await,
            RepairState::Incomplete => {
                if info.hears_a_master() && self.backoff.try_begin(Instant::now()) {
                    match server.resync(info).await {
                        Ok(_) => self.state = RepairState::Resyncing,
                        Err(error) => warn!("cannot begin a full sync yet: {error}"),
                    }
                }
            }
        }
        self.state == RepairState::Complete
    }

    async fn finish(&mut self, server: ServerAdmin<'_>) {
        if server.set(ANNOUNCED, "yes").await.is_err() {
            return;
        }
        info!("this server's data no longer counts as incomplete");
        self.state = RepairState::Complete;
        // A marker that stays costs one more full sync after the next start.
        let _ = fs::remove_file(&self.marker);
    }
}
