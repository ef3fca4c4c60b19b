//! Made-up values for the tests of other crates to build on.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::run_id::RunId;
use crate::sentinel::{SentinelEntry, SentinelView};

impl<A: Clone> SentinelView<A> {
    /// Returns the view of a Sentinel that hears `master`, and knows no other member.
    pub fn of(master: A, epoch: u64) -> Self {
        Self {
            id: RunId::default(),
            recorded: SentinelEntry::at(master.clone()),
            master,
            epoch,
            down_after: Duration::ZERO,
            is_ping_overdue: false,
            down_for: None,
            failing_over: false,
            numbers: BTreeMap::new(),
            replicas: Vec::new(),
            peers: Vec::new(),
        }
    }
}

impl<A> SentinelEntry<A> {
    /// Returns an entry with only an address, as a Sentinel has before its first INFO.
    pub fn at(address: A) -> Self {
        Self { address, run_id: None, down: false, promotable: false, promoted: false }
    }
}
