//! Scaling down must leave the Sentinels able to fail over.

use std::time::{Duration, Instant};

use rolecall_lab::{Instance, Namespace};
use rolecall_sandbox::{Client, WAIT_TIMEOUT, poll};
use serde_json::json;

use crate::{sentinel, sentinel_number, until};

/// Well under the 10 s that a Sentinel leaves between two looks at the master's replicas.
const BLIND_LIMIT: Duration = Duration::from_secs(3);
const REBOOT_PERIOD: &str = "master-reboot-down-after-period 4000";

/// One that is elected while it knows no replica gives up, and nobody tries again for 20 s.
#[test]
fn a_sentinel_that_forgets_removed_pods_knows_the_rest_at_once_and_keeps_its_settings() {
    let namespace = Namespace::calm("forget").unwrap();
    let instance = namespace.ready_instance(json!({"sentinel": {"customConfig": [REBOOT_PERIOD]}})).unwrap();
    let mut sentinels = [0, 1, 2].map(|ordinal| Sentinel::of(&instance, ordinal));
    wait_until_they_know(&mut sentinels, 2, Duration::MAX);
    let epoch = sentinels[0].number("config-epoch");
    assert!(epoch > 0);

    for (count, quorum) in [(3, 2), (1, 1)] {
        instance.change(json!({"redis": {"replicas": 2}, "sentinel": {"replicas": count}})).unwrap();
        wait_until_they_know(&mut sentinels[..count], 1, BLIND_LIMIT);
        for (ordinal, sentinel) in sentinels[..count].iter_mut().enumerate() {
            let kept = ["config-epoch", "down-after-milliseconds", "quorum"].map(|it| sentinel.number(it));
            assert_eq!(kept, [epoch, 5000, quorum]);
            // Sentinel does not report this one.
            until("the reboot period", || {
                let log = namespace.kubectl(&format!("logs rfs-cache-{ordinal} -c sentinel"))?;
                Ok(log.rsplit("+monitor").next().unwrap().contains(REBOOT_PERIOD))
            });
        }
    }
}

/// That many replicas, and no peer but each other.
fn wait_until_they_know(sentinels: &mut [Sentinel], replicas: usize, blind_limit: Duration) {
    let peers = sentinels.len() - 1;
    let all_know = || {
        let mut all = true;
        for sentinel in &mut *sentinels {
            let blind_for = sentinel.blind_for();
            assert!(blind_for < blind_limit, "a Sentinel has known no replica for {blind_for:.1?}");
            all &= ["num-slaves", "num-other-sentinels"].map(|it| sentinel.number(it)) == [replicas, peers];
        }
        all.then_some(())
    };
    poll("the Sentinels to know just those members", 3 * WAIT_TIMEOUT, Duration::from_millis(50), all_know)
        .unwrap();
}

struct Sentinel {
    client: Client,
    blind_since: Option<Instant>,
}

impl Sentinel {
    fn of(instance: &Instance<'_>, ordinal: usize) -> Self {
        Self { client: sentinel(instance, ordinal).unwrap(), blind_since: None }
    }

    fn number(&mut self, field: &str) -> usize {
        sentinel_number(&mut self.client, field)
    }

    /// From an answer to a question, so that a slow test cannot lengthen it.
    fn blind_for(&mut self) -> Duration {
        let (asked_at, is_blind) = (Instant::now(), self.number("num-slaves") == 0);
        self.blind_since = is_blind.then(|| self.blind_since.unwrap_or_else(Instant::now));
        self.blind_since.map_or(Duration::ZERO, |since| asked_at.saturating_duration_since(since))
    }
}
