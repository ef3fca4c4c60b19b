//! Decides how often the probes ask. It is pure.
//!
//! They ask faster while the master is in doubt. In a process that serves many instances, they back off for an
//! instance that is idle.

use std::time::{Duration, Instant};

use crate::routing::RelayActivity;

/// The probes back off after this long with no traffic and no change.
const REST_AFTER: Duration = Duration::from_secs(5);
/// The idle interval grows with the number of relays. So a few instances are probed as often as ever, and many cost
/// no more than a few.
const REST_PER_RELAY: Duration = Duration::from_millis(10);
const LONGEST_REST: Duration = Duration::from_secs(1);
/// An idle server still gets this many probes within down-after, so a failure is noticed before Sentinel acts.
const PROBES_IN_DOWN_AFTER: u32 = 5;

/// Sending any value makes every probe ask again at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    Steady,
    InDoubt,
    /// Two probes of a server are this far apart, if that is longer than usual. Those of Sentinels slow down alike.
    Resting(Duration),
}

pub struct Pacer {
    traffic: u64,
    stirred_at: Instant,
}

impl Pacer {
    pub fn new(now: Instant) -> Self {
        Self { traffic: 0, stirred_at: now }
    }

    pub fn stir(&mut self, now: Instant) {
        self.stirred_at = now;
    }

    /// The probes never back off unless the `usage` is known.
    pub fn pace(
        &mut self,
        now: Instant,
        usage: Option<RelayActivity>,
        in_doubt: bool,
        down_after: Duration,
    ) -> Pace {
        let awake = if in_doubt { Pace::InDoubt } else { Pace::Steady };
        let Some(usage) = usage else { return awake };
        let has_traffic = std::mem::replace(&mut self.traffic, usage.traffic) != usage.traffic;
        if has_traffic || (in_doubt && usage.has_clients) {
            self.stir(now);
        }
        let rest = (REST_PER_RELAY * usage.relays).min(LONGEST_REST).min(down_after / PROBES_IN_DOWN_AFTER);
        if now.duration_since(self.stirred_at) >= REST_AFTER { Pace::Resting(rest) } else { awake }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probes_rest_only_while_nothing_changes_and_no_client_could_be_waiting() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let mut pacer = Pacer::new(start);
        let mut at = |seconds, traffic: Option<u64>, has_clients, in_doubt| {
            let usage = traffic.map(|traffic| RelayActivity { traffic, has_clients, relays: 200 });
            pacer.pace(start + seconds * second, usage, in_doubt, 2 * second)
        };
        let resting = Pace::Resting(Duration::from_millis(400));
        assert_eq!(at(4, Some(0), true, false), Pace::Steady);
        assert_eq!(at(5, Some(0), true, false), resting);
        assert_eq!(at(6, Some(1), true, false), Pace::Steady);
        assert_eq!(at(20, Some(1), false, true), resting);
        assert_eq!(at(30, Some(1), true, true), Pace::InDoubt);
        assert_eq!(at(40, None, false, false), Pace::Steady);
        let one_of_few = RelayActivity { traffic: 1, has_clients: false, relays: 2 };
        let pace = pacer.pace(start + 50 * second, Some(one_of_few), false, 2 * second);
        assert_eq!(pace, Pace::Resting(Duration::from_millis(20)));
    }
}
