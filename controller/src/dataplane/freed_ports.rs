//! Remembers the ports that instances have given up.
//!
//! A node's rules may send an instance's clients to its old port for a while, and they must find that port closed.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use rolecall_api::names::Key;
use serde::{Deserialize, Serialize};

/// This is far longer than a node that has lost the API server keeps its pods.
const QUARANTINE: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Default, Deserialize, Serialize)]
pub struct FreedPorts(BTreeMap<u16, (Key, SystemTime)>);

impl FreedPorts {
    pub fn add(&mut self, port: u16, key: Key, now: SystemTime) {
        self.0.insert(port, (key, now));
    }

    pub fn allows(&self, port: u16, key: &Key, now: SystemTime) -> bool {
        self.0.get(&port).is_none_or(|(last, since)| last == key || *since + QUARANTINE < now)
    }
}
