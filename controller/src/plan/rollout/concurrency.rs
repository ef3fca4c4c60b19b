//! Lets only so many instances of a release restart pods at a time.
//!
//! Recovery, live settings, resizes in place and the restart of a member that is down need no slot. A stuck rollout
//! loses its slot, so a change whose pods do not start reaches that many more instances after each [`STUCK_TIMEOUT`],
//! and halts at one pod in each.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rolecall_api::names::Key;

/// A rollout that is stuck for this long no longer keeps the others waiting.
const STUCK_TIMEOUT: Duration = Duration::from_secs(600);
/// A new leader keeps a slot this long for an instance that it has yet to see.
const FIRST_PASS_TIMEOUT: Duration = Duration::from_secs(30);

pub struct RolloutSlots {
    max: usize,
    /// This holds how many pods each instance has to go, and since when.
    holders: BTreeMap<Key, (usize, Instant)>,
    /// Each of these instances may be in the middle of a rollout that an earlier leader began.
    unseen: BTreeMap<Key, Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotNeed {
    /// The instance has nothing to restart.
    Done,
    /// The instance needs no slot now, but keeps one that it has.
    NotNow,
    Slot,
    /// An earlier leader began the rollout, so it does not wait.
    Resume,
}

impl RolloutSlots {
    pub fn new(max: usize) -> Self {
        Self { max, holders: BTreeMap::new(), unseen: BTreeMap::new() }
    }

    /// Counts the instance as holding a slot until it asks for one or gives it up.
    pub fn expect(&mut self, key: &Key, now: Instant) {
        self.unseen.insert(key.clone(), now);
    }

    /// Takes, renews or gives up the instance's slot, and says whether its rollout may go on.
    pub fn allows(&mut self, key: &Key, need: SlotNeed, to_go: usize, now: Instant) -> bool {
        self.unseen.remove(key);
        // A rollout that lost its slot and moves again queues anew, or a fix would roll all that had halted at once.
        if self
            .holders
            .get(key)
            .is_some_and(|(before, since)| *before != to_go && now >= *since + STUCK_TIMEOUT)
        {
            self.release(key);
        }
        match (need, self.holders.get(key)) {
            (SlotNeed::Done, _) => self.release(key),
            (SlotNeed::NotNow, None) => {}
            (_, Some((before, _))) if *before == to_go => {}
            (SlotNeed::Slot, None) if self.active(now) >= self.max => return false,
            _ => _ = self.holders.insert(key.clone(), (to_go, now)),
        }
        true
    }

    pub fn release(&mut self, key: &Key) {
        self.holders.remove(key);
        self.unseen.remove(key);
    }

    fn active(&self, now: Instant) -> usize {
        self.holders.values().filter(|(_, since)| now.duration_since(*since) < STUCK_TIMEOUT).count()
            + self.unseen.values().filter(|since| now.duration_since(**since) < FIRST_PASS_TIMEOUT).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_is_held_until_the_rollout_is_done_or_has_been_stuck_for_long() {
        let [a, b, c] = ["a", "b", "c"].map(|name| Key { name: name.into(), ..Key::example() });
        let (mut slots, start) = (RolloutSlots::new(1), Instant::now());
        assert!(slots.allows(&c, SlotNeed::NotNow, 6, start));
        assert!(slots.allows(&a, SlotNeed::Slot, 6, start));
        assert!(slots.allows(&a, SlotNeed::NotNow, 5, start + STUCK_TIMEOUT / 2));
        assert!(!slots.allows(&b, SlotNeed::Slot, 6, start + STUCK_TIMEOUT));

        let later = start + 2 * STUCK_TIMEOUT;
        assert!(slots.allows(&a, SlotNeed::Slot, 5, later));
        assert!(slots.allows(&b, SlotNeed::Slot, 6, later));
        assert!(!slots.allows(&a, SlotNeed::Slot, 6, later));
        assert!(slots.allows(&c, SlotNeed::Resume, 3, later));
        assert!(slots.allows(&b, SlotNeed::Done, 0, later));
        assert!(!slots.allows(&b, SlotNeed::Slot, 6, later));
    }

    #[test]
    fn a_new_leader_starts_nothing_before_it_knows_what_is_under_way() {
        let [a, b, c] = ["a", "b", "c"].map(|name| Key { name: name.into(), ..Key::example() });
        let (mut slots, start) = (RolloutSlots::new(1), Instant::now());
        [&a, &b, &c].into_iter().for_each(|key| slots.expect(key, start));
        assert!(!slots.allows(&a, SlotNeed::Slot, 6, start));
        assert!(slots.allows(&b, SlotNeed::Resume, 3, start));
        assert!(slots.allows(&b, SlotNeed::Done, 0, start));
        assert!(!slots.allows(&a, SlotNeed::Slot, 6, start));
        assert!(slots.allows(&a, SlotNeed::Slot, 6, start + FIRST_PASS_TIMEOUT));
    }
}
