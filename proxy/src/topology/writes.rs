//! Works out whether a master that answers would take a write, and how full its memory is. It is pure.
//!
//! Routing never reads this, since such a master still serves reads and deletes. INFO does not show every setting
//! that makes Redis refuse a write, so its error counters fill the gaps.

use std::time::{Duration, Instant};

use rolecall_redis::info::{field, number, records};
use rolecall_redis::write_state::{MemoryUse, WriteRefusal, WriteState};

/// A new client's buffers take about this much, and they count against `maxmemory`.
const CLIENT_BUFFER_BYTES: u64 = 64 << 10;
/// A refusal stays reported for at least this long after the last error, so that the report does not flap.
const QUIET_PERIOD: Duration = Duration::from_secs(10);
/// A switchover pauses writes for less than this.
const MAX_PLANNED_PAUSE: Duration = Duration::from_secs(5);

/// What a master said when it was asked more than INFO. A field is `None` if it was not asked, or refused to say.
#[derive(Clone, Copy, Debug, Default)]
pub struct WriteSettings {
    pub min_replicas: Option<u64>,
    pub refuses_ping: Option<bool>,
}

/// Follows one master from one INFO to the next.
#[derive(Default)]
pub struct WriteTracker {
    previous: Option<WriteSample>,
    /// These hold the latest sample that showed each kind of refusal, until it is shown to be over.
    saves: Option<Incident>,
    replicas: Option<Incident>,
    memory: Option<Incident>,
    paused_since: Option<Instant>,
}

#[derive(Clone, Copy)]
struct WriteSample {
    memory: MemoryUse,
    can_evict_any_key: bool,
    can_evict_some_key: bool,
    /// Redis reports it only while `min-replicas-to-write` is in force.
    good_replicas: Option<u64>,
    has_snapshot_failed: bool,
    has_aof_write_failed: bool,
    is_paused: bool,
    is_at_max_clients: bool,
    changes: u64,
    misconf_errors: u64,
    noreplicas_errors: u64,
    oom_errors: u64,
}

struct Incident {
    sample: WriteSample,
    at: Instant,
    has_written_since: bool,
}

impl WriteTracker {
    /// `info` holds the sections replication, persistence, memory, clients, errorstats and keyspace.
    pub fn observe(&mut self, info: &str, settings: WriteSettings, now: Instant) -> WriteState {
        let sample = WriteSample::parse(info);
        let previous = self.previous.replace(sample);
        let rose = |count: fn(&WriteSample) -> u64| previous.is_some_and(|it| count(&sample) > count(&it));
        let follow =
            |incident: &mut Option<Incident>, is_refusing, is_over: &dyn Fn(&WriteSample) -> bool| {
                if is_refusing {
                    *incident = Some(Incident { sample, at: now, has_written_since: false });
                    return true;
                }
                incident.take_if(|it| {
                    it.has_written_since |= rose(|it| it.changes);
                    is_over(&it.sample) || (it.has_written_since && now - it.at >= QUIET_PERIOD)
                });
                incident.is_some()
            };

        let has_misconf = sample.has_snapshot_failed
            && (rose(|it| it.misconf_errors) || (previous.is_none() && sample.misconf_errors > 0));
        let has_misconf = follow(&mut self.saves, has_misconf, &|_| !sample.has_snapshot_failed);
        let saves_fail = sample.has_aof_write_failed || settings.refuses_ping.unwrap_or(has_misconf);

        let has_same_replicas = |then: &WriteSample| then.good_replicas == sample.good_replicas;
        // Errors from before a replica came back say nothing about the present.
        let has_noreplicas =
            rose(|it| it.noreplicas_errors) && previous.as_ref().is_some_and(has_same_replicas);
        let has_noreplicas = follow(&mut self.replicas, has_noreplicas, &|then| !has_same_replicas(then));
        let lacks_replicas = sample.good_replicas.is_some_and(|good| {
            good == 0 || settings.min_replicas.map_or(has_noreplicas, |needed| good < needed)
        });

        // A command's own bytes count against the limit, so Redis refuses it a little below.
        let has_oom = (rose(|it| it.oom_errors) && sample.is_above(90) && !sample.can_evict_any_key)
            || (previous.is_none()
                && sample.oom_errors > 0
                && sample.is_above(99)
                && !sample.can_evict_some_key);
        let is_full = follow(&mut self.memory, has_oom || sample.is_full(), &|then| {
            sample.memory.max_bytes != then.memory.max_bytes
                || sample.can_evict_any_key
                || sample.memory.used_bytes + then.memory.max_bytes / 20 < then.memory.used_bytes
        });

        self.paused_since = sample.is_paused.then(|| self.paused_since.unwrap_or(now));
        let refusals = [
            (saves_fail, WriteRefusal::SavesFailing),
            (lacks_replicas, WriteRefusal::NotEnoughReplicas),
            (is_full, WriteRefusal::MemoryFull),
            (
                self.paused_since.is_some_and(|since| now - since >= MAX_PLANNED_PAUSE),
                WriteRefusal::WritesPaused,
            ),
            (sample.is_at_max_clients, WriteRefusal::TooManyClients),
        ];
        let refusal = refusals.into_iter().find_map(|(holds, refusal)| holds.then_some(refusal));
        WriteState { refusal, memory: sample.memory }
    }
}

/// Whether only `min-replicas-to-write` can tell if that master has enough replicas.
pub fn needs_min_replicas(info: &str) -> bool {
    number(info, "min_slaves_good_slaves").is_some_and(|good| good > 0)
}

pub fn has_snapshot_failed(info: &str) -> bool {
    field(info, "rdb_last_bgsave_status") == Some("err")
}

impl WriteSample {
    fn parse(info: &str) -> Self {
        let count = |name| number(info, name).unwrap_or_default();
        let errors = |name| {
            field(info, name).and_then(|it| it.strip_prefix("count=")?.parse().ok()).unwrap_or_default()
        };
        let total =
            |name| records(info, "db").filter_map(|db| db.get(name)?.parse::<u64>().ok()).sum::<u64>();
        let (keys, expiring) = (total("keys"), total("expires"));
        let policy = field(info, "maxmemory_policy").unwrap_or_default();
        let (evicts_all, evicts_expiring) = (policy.starts_with("allkeys-"), policy.starts_with("volatile-"));
        Self {
            memory: MemoryUse {
                used_bytes: count("used_memory").saturating_sub(count("mem_not_counted_for_evict")),
                max_bytes: count("maxmemory"),
                evicts: evicts_all || (evicts_expiring && expiring >= keys.div_ceil(2)),
            },
            can_evict_any_key: evicts_all && keys > 0,
            can_evict_some_key: (evicts_all && keys > 0) || (evicts_expiring && expiring > 0),
            good_replicas: number(info, "min_slaves_good_slaves"),
            has_snapshot_failed: has_snapshot_failed(info),
            has_aof_write_failed: count("aof_enabled") != 0
                && field(info, "aof_last_write_status") == Some("err"),
            is_paused: field(info, "master_failover_state").is_some_and(|it| it != "no-failover")
                || matches!(field(info, "paused_actions"), Some("write" | "all")),
            is_at_max_clients: number(info, "maxclients")
                .is_some_and(|max| count("connected_clients") + count("connected_slaves") >= max),
            changes: count("rdb_changes_since_last_save"),
            misconf_errors: errors("errorstat_MISCONF"),
            noreplicas_errors: errors("errorstat_NOREPLICAS"),
            oom_errors: errors("errorstat_OOM"),
        }
    }

    fn is_above(&self, percent: u64) -> bool {
        self.memory.percent().is_some_and(|used| used >= percent)
    }

    fn is_full(&self) -> bool {
        let MemoryUse { used_bytes, max_bytes, .. } = self.memory;
        max_bytes > 0
            && used_bytes.saturating_add(CLIENT_BUFFER_BYTES) > max_bytes
            && !self.can_evict_some_key
    }
}

#[cfg(test)]
mod tests {
    use rolecall_redis::write_state::WriteRefusal::*;

    use super::*;

    /// Each text is an INFO with spaces for line breaks, and they come 6 s apart.
    fn refusals<const N: usize>(common: &str, samples: [&str; N]) -> [Option<WriteRefusal>; N] {
        let (mut tracker, mut now) = (WriteTracker::default(), Instant::now());
        samples.map(|sample| {
            now += Duration::from_secs(6);
            tracker
                .observe(&format!("{sample} {common}").replace(' ', "\n"), WriteSettings::default(), now)
                .refusal
        })
    }

    #[test]
    fn a_master_at_its_limit_is_full_only_if_it_can_evict_nothing() {
        for (policy, keys, expected) in [
            ("noeviction", "keys=9,expires=9", Some(MemoryFull)),
            ("volatile-lru", "keys=9,expires=0", Some(MemoryFull)),
            ("volatile-lru", "keys=9,expires=1", None),
            ("allkeys-lfu", "keys=9,expires=0", None),
        ] {
            let info = format!("maxmemory_policy:{policy} db0:{keys}");
            assert_eq!(refusals("used_memory:100000001 maxmemory:100000000", [&info]), [expected], "{info}");
        }
        assert_eq!(refusals("maxmemory:0", ["used_memory:100000001"]), [None]);
    }

    #[test]
    fn a_refusal_just_below_the_limit_lasts_until_there_is_room_or_writes_succeed() {
        let (below, refused) = ("used_memory:97000000", "used_memory:97000000 errorstat_OOM:count=1");
        let common = "maxmemory:100000000 maxmemory_policy:noeviction";
        let [freed, written] =
            ["used_memory:80000000", "rdb_changes_since_last_save:5"].map(|it| format!("{it} {refused}"));
        let full = Some(MemoryFull);
        assert_eq!(
            refusals(common, [below, refused, refused, refused, &freed]),
            [None, full, full, full, None]
        );
        assert_eq!(refusals(common, [below, refused, &written, &written]), [None, full, full, None]);
        assert_eq!(refusals(common, ["used_memory:5", "used_memory:5 errorstat_OOM:count=1"]), [None; 2]);
    }

    #[test]
    fn error_counters_stand_in_for_settings_that_info_does_not_show() {
        let samples = [
            "min_slaves_good_slaves:0",
            "min_slaves_good_slaves:1 errorstat_NOREPLICAS:count=1",
            "min_slaves_good_slaves:1 errorstat_NOREPLICAS:count=2",
            "min_slaves_good_slaves:2 errorstat_NOREPLICAS:count=3",
        ];
        assert_eq!(refusals("", samples), [Some(NotEnoughReplicas), None, Some(NotEnoughReplicas), None]);
        let samples =
            ["", "errorstat_MISCONF:count=1", "rdb_last_bgsave_status:ok errorstat_MISCONF:count=2"];
        assert_eq!(refusals("rdb_last_bgsave_status:err", samples), [None, Some(SavesFailing), None]);
    }

    #[test]
    fn a_failed_aof_write_a_long_pause_and_maxclients_are_refusals() {
        assert_eq!(refusals("aof_last_write_status:err", ["aof_enabled:1", ""]), [Some(SavesFailing), None]);
        assert_eq!(refusals("paused_actions:write", ["", ""]), [None, Some(WritesPaused)]);
        let samples = ["connected_clients:8", "connected_clients:9"];
        assert_eq!(refusals("maxclients:9", samples), [None, Some(TooManyClients)]);
    }
}
