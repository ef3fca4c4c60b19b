//! Lets only so many instances of a release restart pods at a time. Pure.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rolecall_api::names::Key;

/// A rollout that is stuck for this long no longer keeps the others waiting.
const LAPSE: Duration = Duration::from_secs(600);
/// How long a new leader keeps a turn for an instance that it has yet to see.
const FIRST_LOOK: Duration = Duration::from_secs(30);

pub struct Turns {
    most: usize,
    /// How many pods each has to go, and since when.
    holders: BTreeMap<Key, (usize, Instant)>,
    /// Each may be in the middle of a rollout that an earlier leader began.
    unseen: BTreeMap<Key, Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// It has nothing to restart.
    Done,
    /// It keeps a turn if it has one.
    NotNow,
    Turn,
    /// An earlier leader began it.
    Resume,
}

impl Turns {
    pub fn new(most: usize) -> Self {
        Self { most, holders: BTreeMap::new(), unseen: BTreeMap::new() }
    }

    /// Counts it as having a turn until it asks for one or gives it up.
    pub fn expect(&mut self, key: &Key, now: Instant) {
        self.unseen.insert(key.clone(), now);
    }

    /// Takes, renews or gives up its turn, and says whether it may go on.
    pub fn allows(&mut self, key: &Key, need: Need, to_go: usize, now: Instant) -> bool {
        self.unseen.remove(key);
        // One that lost its turn and moves again queues anew, or a fix would roll all that had halted at once.
        if self.holders.get(key).is_some_and(|(before, since)| *before != to_go && now >= *since + LAPSE) {
            self.release(key);
        }
        match (need, self.holders.get(key)) {
            (Need::Done, _) => self.release(key),
            (Need::NotNow, None) => {}
            (_, Some((before, _))) if *before == to_go => {}
            (Need::Turn, None) if self.active(now) >= self.most => return false,
            _ => _ = self.holders.insert(key.clone(), (to_go, now)),
        }
        true
    }

    pub fn release(&mut self, key: &Key) {
        self.holders.remove(key);
        self.unseen.remove(key);
    }

    fn active(&self, now: Instant) -> usize {
        self.holders.values().filter(|(_, since)| now.duration_since(*since) < LAPSE).count()
            + self.unseen.values().filter(|since| now.duration_since(**since) < FIRST_LOOK).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_lasts_until_the_rollout_is_done_or_has_been_stuck_for_long() {
        let [a, b, c] = ["a", "b", "c"].map(|name| Key { name: name.into(), ..Key::example() });
        let (mut turns, start) = (Turns::new(1), Instant::now());
        assert!(turns.allows(&c, Need::NotNow, 6, start));
        assert!(turns.allows(&a, Need::Turn, 6, start));
        assert!(turns.allows(&a, Need::NotNow, 5, start + LAPSE / 2));
        assert!(!turns.allows(&b, Need::Turn, 6, start + LAPSE));

        let later = start + 2 * LAPSE;
        assert!(turns.allows(&a, Need::Turn, 5, later));
        assert!(turns.allows(&b, Need::Turn, 6, later));
        assert!(!turns.allows(&a, Need::Turn, 6, later));
        assert!(turns.allows(&c, Need::Resume, 3, later));
        assert!(turns.allows(&b, Need::Done, 0, later));
        assert!(!turns.allows(&b, Need::Turn, 6, later));
    }

    #[test]
    fn a_new_leader_starts_nothing_before_it_knows_what_is_under_way() {
        let [a, b, c] = ["a", "b", "c"].map(|name| Key { name: name.into(), ..Key::example() });
        let (mut turns, start) = (Turns::new(1), Instant::now());
        [&a, &b, &c].into_iter().for_each(|key| turns.expect(key, start));
        assert!(!turns.allows(&a, Need::Turn, 6, start));
        assert!(turns.allows(&b, Need::Resume, 3, start));
        assert!(turns.allows(&b, Need::Done, 0, start));
        assert!(!turns.allows(&a, Need::Turn, 6, start));
        assert!(turns.allows(&a, Need::Turn, 6, start + FIRST_LOOK));
    }
}
