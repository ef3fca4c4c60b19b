//! Whether a master would take a write, and how full its memory is.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct WriteState {
    /// It is `None` while the master takes writes.
    pub refusal: Option<WriteRefusal>,
    pub memory: MemoryUse,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize, thiserror::Error)]
pub enum WriteRefusal {
    #[error(
        "The master refuses writes with MISCONF, because it cannot save. See its log, and whether its disk is full"
    )]
    SavesFailing,
    #[error(
        "The master refuses writes with NOREPLICAS, because fewer replicas are in sync than min-replicas-to-write \
         asks for. Bring the replicas back, or lower that setting"
    )]
    NotEnoughReplicas,
    #[error(
        "The proxies hold and then refuse writes, because durability is Required and no replica is in sync. Bring a \
         replica back, or set durability to Preferred"
    )]
    NoReplicaInSync,
    #[error(
        "The master refuses writes with OOM, because it has reached maxmemory and can evict nothing. Give it more \
         memory, or delete keys. Set a maxmemory-policy that evicts only if the data is a cache"
    )]
    MemoryFull,
    #[error(
        "The master has paused writes for longer than a switchover takes. Run CLIENT UNPAUSE or FAILOVER ABORT there"
    )]
    WritesPaused,
    #[error(
        "The master refuses new clients, because it has reached maxclients. Close idle clients, or raise that setting"
    )]
    TooManyClients,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
pub struct MemoryUse {
    /// This is the part of the server's memory that counts against `maxmemory`.
    pub used_bytes: u64,
    /// It is 0 if there is no limit.
    pub max_bytes: u64,
    /// Whether the policy may evict most keys, so that reaching the limit is normal.
    pub evicts: bool,
}

impl MemoryUse {
    /// Returns `None` if there is no limit.
    pub fn percent(&self) -> Option<u64> {
        self.used_bytes.saturating_mul(100).checked_div(self.max_bytes)
    }
}

impl fmt::Display for MemoryUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [used, max] = [self.used_bytes, self.max_bytes].map(|bytes| bytes as f64 / f64::from(1 << 20));
        let at_limit = if self.evicts { "evicts keys" } else { "refuses writes" };
        match self.percent() {
            Some(percent) => write!(f, "{used:.1} of {max:.1} MiB ({percent}%); at 100% Redis {at_limit}"),
            None => write!(f, "{used:.1} MiB, with no maxmemory"),
        }
    }
}
