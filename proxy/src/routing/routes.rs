//! The routes say which servers may have clients. They are all that the relay knows of the topology.

use std::net::SocketAddr;
use std::time::Duration;

use rolecall_redis::run_id::RunId;
use serde::Serialize;

/// This names one Redis process. Another may later listen at the same address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerRef {
    pub address: SocketAddr,
    pub run_id: RunId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MasterHealth {
    Serving,
    /// The probe lost its connection, so another process may be listening there now.
    /// Open connections go on; new ones wait.
    Unverified,
    /// The master has gone silent, or is reloading its data. Nothing closes, but new commands wait unsent.
    Suspect,
    /// The master answers, but may have been replaced unseen. Nothing closes, and nothing more is sent.
    Unconfirmed,
    /// The master runs a script, so the Sentinels count towards replacing it, and may go on after the script ends.
    /// Nothing closes, and only a login or a command that stops the script is sent.
    Busy,
}

/// This says which of the proxy's two addresses a client connected to.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum ProxyPort {
    Master,
    Read,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routes {
    pub master: Option<(ServerRef, MasterHealth)>,
    /// These replicas are linked and caught up.
    pub readers: Vec<ServerRef>,
    /// These replicas keep their connections for now, but get no new ones.
    pub lapsed_readers: Vec<RunId>,
    /// These replicas are about to stop, or to lose their readers. Their connections leave between commands.
    pub retiring_readers: Vec<RunId>,
    /// This is the longest down-after that a Sentinel has reported.
    pub down_after: Option<Duration>,
    /// More than one server has answered a probe, so there may be a replica to wait for.
    pub has_several_servers: bool,
    /// This rises when the master is still the same process, but may have lost writes.
    pub history_breaks: u32,
}

impl Routes {
    /// Gives the master, whatever its health.
    pub(crate) fn named_master(&self) -> Option<&ServerRef> {
        self.master.as_ref().map(|(master, _)| master)
    }

    pub(crate) fn is_master(&self, server: &RunId) -> bool {
        self.named_master().is_some_and(|master| master.run_id == *server)
    }

    pub fn serving_master(&self) -> Option<&ServerRef> {
        self.master.as_ref().filter(|(_, health)| *health == MasterHealth::Serving).map(|(target, _)| target)
    }

    /// Gives the master that new connections may go to. A busy one must be reachable for SCRIPT KILL.
    pub(crate) fn connectable_master(&self) -> Option<&ServerRef> {
        let (target, health) = self.master.as_ref()?;
        matches!(health, MasterHealth::Serving | MasterHealth::Busy).then_some(target)
    }

    pub(crate) fn keeps_readers(&self, server: &RunId) -> bool {
        self.readers.iter().any(|reader| reader.run_id == *server) || self.lapsed_readers.contains(server)
    }
}
