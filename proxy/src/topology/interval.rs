//! Decides how often the probes ask. It is pure.
//!
//! They ask faster while the master is in doubt. In a process that serves many instances, they back off for an
//! instance that is idle.
//!
//! The price is slower detection. With 100 instances or more, an idle instance's silent master is noticed after about
//! 1.2 s, and a silent Sentinel after about 2.7 s. A command that arrives before then is sent, and not held.

use std::time::{Duration, Instant};

use crate::routing::RelayActivity;

/// The probes back off after this long with no traffic and no change.
const IDLE_AFTER: Duration = Duration::from_secs(5);
/// The idle interval grows with the number of relays. So a few instances are probed as often as ever, and many cost
/// no more than a few.
const IDLE_INTERVAL_PER_RELAY: Duration = Duration::from_millis(10);
const MAX_IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// An idle server still gets this many probes within down-after, so a failure is noticed before Sentinel acts.
const PROBES_IN_DOWN_AFTER: u32 = 5;

/// Sending any value makes every probe ask again at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeRate {
    Normal,
    Fast,
    /// Two probes of a server are this far apart, if that is longer than usual. Those of Sentinels slow down alike.
    Idle(Duration),
}

pub struct IdleBackoff {
    traffic: u64,
    active_at: Instant,
}

impl IdleBackoff {
    pub fn new(now: Instant) -> Self {
        Self { traffic: 0, active_at: now }
    }

    pub fn reset(&mut self, now: Instant) {
        self.active_at = now;
    }

    /// The probes never back off unless the `usage` is known.
    pub fn rate(
        &mut self,
        now: Instant,
        usage: Option<RelayActivity>,
        in_doubt: bool,
        down_after: Duration,
    ) -> ProbeRate {
        let awake = if in_doubt { ProbeRate::Fast } else { ProbeRate::Normal };
        let Some(usage) = usage else { return awake };
        let has_traffic = std::mem::replace(&mut self.traffic, usage.traffic) != usage.traffic;
        if has_traffic || (in_doubt && usage.has_clients) {
            self.reset(now);
        }
        let rest = (IDLE_INTERVAL_PER_RELAY * usage.relays)
            .min(MAX_IDLE_INTERVAL)
            .min(down_after / PROBES_IN_DOWN_AFTER);
        if now.duration_since(self.active_at) >= IDLE_AFTER { ProbeRate::Idle(rest) } else { awake }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probes_back_off_only_while_nothing_changes_and_no_client_could_be_waiting() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let mut backoff = IdleBackoff::new(start);
        let mut at = |seconds, traffic: Option<u64>, has_clients, in_doubt| {
            let usage = traffic.map(|traffic| RelayActivity { traffic, has_clients, relays: 200 });
            backoff.rate(start + seconds * second, usage, in_doubt, 2 * second)
        };
        let resting = ProbeRate::Idle(Duration::from_millis(400));
        assert_eq!(at(4, Some(0), true, false), ProbeRate::Normal);
        assert_eq!(at(5, Some(0), true, false), resting);
        assert_eq!(at(6, Some(1), true, false), ProbeRate::Normal);
        assert_eq!(at(20, Some(1), false, true), resting);
        assert_eq!(at(30, Some(1), true, true), ProbeRate::Fast);
        assert_eq!(at(40, None, false, false), ProbeRate::Normal);
        let one_of_few = RelayActivity { traffic: 1, has_clients: false, relays: 2 };
        let rate = backoff.rate(start + 50 * second, Some(one_of_few), false, 2 * second);
        assert_eq!(rate, ProbeRate::Idle(Duration::from_millis(20)));
    }
}
