//! Counts what the runs went through, so that they cannot pass by doing nothing.

use std::collections::BTreeMap;

use rolecall_redis::durability::Durability;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    Write,
    /// A proxy sent the replies that a round had confirmed.
    Acknowledgement,
    ReplicaDropped,
    /// Sentinel promoted a replica.
    Failover,
    /// The controller promoted a server that had restarted, in an instance that had had a master.
    ColdStart,
    /// The controller promoted a replica that Sentinel did not.
    Rescue,
    PersonChose,
    Switchover,
    /// A new master took a write within 200 ms of the old master's last one.
    FastMasterChange,
    AbortedSwitchover,
    /// The proxies went on with one whose driver was gone.
    OrphanedSwitchover,
    /// A rollout restarted a pod.
    Restart,
    Resize,
    AbandonedResize,
    ScaleDown,
    ControllerCrash,
    FailedCall,
    /// The API server refused a call that was decided from a stale cache.
    Conflict,
    /// A run met a case of planned work in which it may lose writes all the same.
    Excused,
}

/// These are per thousand seeds, and about half of what was counted.
const FLOORS: [(Event, u64); 16] = [
    (Event::Write, 190_000),
    (Event::Failover, 80),
    (Event::ColdStart, 150),
    (Event::Rescue, 3),
    (Event::PersonChose, 5),
    (Event::Switchover, 400),
    (Event::FastMasterChange, 300),
    (Event::AbortedSwitchover, 12),
    (Event::OrphanedSwitchover, 12),
    (Event::Restart, 900),
    (Event::Resize, 100),
    (Event::AbandonedResize, 10),
    (Event::ScaleDown, 80),
    (Event::ControllerCrash, 650),
    (Event::FailedCall, 240),
    (Event::Conflict, 450),
];
/// These take their place where replies are held, and crashes come one at a time.
const HELD_FLOORS: [(Event, u64); 7] = [
    (Event::Acknowledgement, 150_000),
    (Event::ReplicaDropped, 1000),
    (Event::Failover, 90),
    (Event::Switchover, 350),
    (Event::AbortedSwitchover, 25),
    (Event::Restart, 750),
    (Event::ScaleDown, 70),
];
/// Nor may the runs pass by giving up.
const CEILINGS: [(Event, u64); 2] = [(Event::PersonChose, 30), (Event::Excused, 3)];

#[derive(Debug, Default)]
pub struct Tally(BTreeMap<Event, u64>);

impl Tally {
    pub fn count(&mut self, event: Event) {
        *self.0.entry(event).or_default() += 1;
    }

    pub fn add(&mut self, other: &Self) {
        for (event, count) in &other.0 {
            *self.0.entry(*event).or_default() += count;
        }
    }

    /// Returns the events that were too rare, or too common.
    pub fn out_of_bounds(&self, seeds: u64, durability: Durability) -> Vec<Event> {
        let thousandfold = |event| self.0.get(event).unwrap_or(&0) * 1000;
        let floors: &[_] = if durability == Durability::Async { &FLOORS } else { &HELD_FLOORS };
        let rare = floors.iter().filter(|(event, floor)| thousandfold(event) < floor * seeds);
        let common = CEILINGS.iter().filter(|(event, ceiling)| thousandfold(event) > ceiling * seeds);
        rare.chain(common).map(|(event, _)| *event).collect()
    }
}
