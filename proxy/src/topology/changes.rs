//! Keeps the latest changes of master that this proxy saw, with the evidence of whether writes were lost. It is pure.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use rolecall_redis::info::ServerInfo;

use super::Status;

const MAX_CHANGES: usize = 8;

/// A master, at a moment when it served.
#[derive(Clone, Debug)]
pub struct ServingMaster {
    pub address: SocketAddr,
    pub info: ServerInfo,
    pub at: SystemTime,
}

#[derive(Clone, Debug)]
pub struct Change {
    /// This is the old master when it last served, or when a switchover began to hold its clients.
    pub from: ServingMaster,
    /// This is the new master when it first served.
    pub to: ServingMaster,
    /// Whether the old master stopped taking writes first, and the new one has them all.
    pub is_handover: bool,
}

#[derive(Clone, Debug, Default)]
pub struct ChangeLog {
    pub last_master: Option<ServingMaster>,
    /// The oldest comes first.
    pub changes: Arc<[Change]>,
    /// This is when a master last took over without most of the data.
    pub data_lost_at: Option<SystemTime>,
    was_in_switchover: bool,
}

impl Change {
    /// Whether the new master lacks most of the keys, as when it restarted empty. Its history alone cannot say,
    /// since a server that loads an append-only file begins a new one too.
    pub fn has_lost_data(&self) -> bool {
        let (old, new) = (&self.from.info, &self.to.info);
        let has_inherited = new.continues(&old.history) || new.descends_from(&old.history);
        !has_inherited && new.keys < old.keys.div_ceil(2)
    }
}

impl ChangeLog {
    /// Returns the change of master, if that status shows one.
    pub fn record(&mut self, status: &Status, now: SystemTime, in_switchover: bool) -> Option<Change> {
        let mut master = status.serving_master(now)?;
        let mut change = None;
        // A switchover can begin and end between two probes of the old master.
        let was_held = std::mem::replace(&mut self.was_in_switchover, in_switchover) || in_switchover;
        match self.last_master.take() {
            Some(from) if from.info.run_id != master.info.run_id => {
                let run_id = from.info.run_id.to_string();
                let is_handover = (was_held && master.info.continues(&from.info.history))
                    || status.shows_handover(&run_id, &from.info.history.id, &master.info);
                let kept = self.changes.iter().skip((self.changes.len() + 1).saturating_sub(MAX_CHANGES));
                let change = change.insert(Change { from, to: master.clone(), is_handover });
                self.changes = kept.cloned().chain([change.clone()]).collect();
                self.data_lost_at = change.has_lost_data().then_some(now).or(self.data_lost_at);
            }
            Some(earlier) if in_switchover => master.at = earlier.at,
            _ => {}
        }
        self.last_master = Some(master);
        change
    }
}

impl Status {
    pub fn serving_master(&self, at: SystemTime) -> Option<ServingMaster> {
        let address = self.master.as_ref().filter(|_| self.is_serving())?.address;
        Some(ServingMaster { address, info: self.master_info()?.clone(), at })
    }

    /// Whether the old master's process has become a replica that had no write which the new master lacks.
    pub fn shows_handover(&self, run_id: &str, replication_id: &str, new: &ServerInfo) -> bool {
        let mut nodes = self.nodes.iter().filter_map(|server| server.info.as_ref());
        let Some(demoted) =
            nodes.find(|server| server.run_id.to_string() == run_id && server.link().is_some())
        else {
            return false;
        };
        // A partial resync keeps the old replication id as the second one. A full resync clears it.
        let has_resumed = demoted.history.id == new.history.id
            && demoted.fork.as_ref().is_some_and(|it| it.id == replication_id);
        has_resumed || (demoted.history.id == replication_id && new.continues(&demoted.history))
    }
}
