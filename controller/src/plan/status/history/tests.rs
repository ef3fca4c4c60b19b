//! Each test plays a story through a proxy's change log and the stored status. Times are seconds from the start.

use std::sync::Arc;

use rolecall_api::names::Component;
use rolecall_proxy::routing::MasterHealth;
use rolecall_proxy::topology::changes::ChangeLog;
use rolecall_proxy::topology::{self, MasterStatus};
use rolecall_redis::info::{ServerIdentity, ServerInfo};
use serde_json::{Value, json};

use super::*;

struct Story {
    membership: Membership,
    objects: Objects,
    pods: PodLog,
    log: ChangeLog,
    stored: RedisFailoverStatus,
    earlier_renewal: Option<Timestamp>,
    in_switchover: bool,
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

/// Its replication id is its run id, unless `more` gives one.
fn master(run_id: &str, started: i64, more: &str) -> ServerInfo {
    let info = format!(
        "{more} redis_version:8 run_id:{run_id} master_replid:{run_id} master_repl_offset:100 role:master loading:0 \
         uptime_in_seconds:0 rdb_last_save_time:{}",
        at(40).as_second()
    )
    .replace(' ', "\n");
    ServerIdentity::parse_at(&info, at(started).into()).unwrap().describe(&info).unwrap()
}

impl Story {
    /// Pod 0 is the master `a` until second 100, and both pods have volumes.
    fn new(settings: &str) -> Self {
        let (objects, pods, log, stored) = Default::default();
        let membership = Membership::example(2);
        let mut story =
            Self { membership, objects, pods, log, stored, earlier_renewal: None, in_switchover: false };
        for ordinal in 0..2 {
            story.set_pod(ordinal, 0, json!({}), json!({"running": {"startedAt": at(0)}}));
            let claim = json!({"metadata": {"creationTimestamp": at(0)}});
            story
                .objects
                .claims
                .insert(format!("data-rfr-cache-{ordinal}"), serde_json::from_value(claim).unwrap());
        }
        story.serve(10, Some((0, master("a", 0, settings))));
        let first = story.stored.clone();
        story.serve(100, Some((0, master("a", 0, &format!("master_repl_offset:500 {settings}")))));
        assert!(
            story.stored == first && first.master_changes.is_empty(),
            "a steady master changed the status"
        );
        story
    }

    fn set_pod(&mut self, ordinal: usize, now: i64, metadata: Value, state: Value) {
        let name = format!("rfr-cache-{ordinal}");
        let volume = json!({"name": "data", "persistentVolumeClaim": {"claimName": format!("data-{name}")}});
        let status = json!({"containerStatuses": [{"name": "redis", "state": state}]});
        let mut pod =
            json!({"metadata": metadata, "spec": {"containers": [], "volumes": [volume]}, "status": status});
        pod["metadata"]["name"] = name.clone().into();
        self.objects.pods.insert(name, Arc::new(serde_json::from_value(pod).unwrap()));
        self.pods.observe(&self.objects.pods, at(now));
    }

    fn exit(&mut self, reason: &str, code: i32) {
        let exit = json!({"reason": reason, "exitCode": code, "startedAt": at(0), "finishedAt": at(101)});
        self.set_pod(0, 101, json!({}), json!({"terminated": exit}));
    }

    fn lose_every_proxy(&mut self) {
        (self.log, self.pods) = Default::default();
        self.earlier_renewal = Some(at(99));
    }

    fn serve(&mut self, now: i64, serving: Option<(usize, ServerInfo)>) {
        let mut topology = Status::default();
        if let Some((ordinal, info)) = serving {
            let address = self.membership.addresses(Component::Redis)[ordinal];
            topology.master =
                Some(MasterStatus { address, run_id: info.run_id.clone(), health: MasterHealth::Serving });
            topology.nodes.push(topology::ServerStatus {
                address,
                contact: "up",
                role: "master",
                serves_reads: false,
                run_id: None,
                version: None,
                follows: None,
                link_up: None,
                offset: None,
                lag_bytes: None,
                probe_seconds: None,
                info: Some(info),
            });
        }
        self.log.record(&topology, at(now).into(), self.in_switchover);
        topology.change_log = self.log.clone();
        let evidence = HistoryInput {
            key: &Key::example(),
            membership: &self.membership,
            topology: &topology,
            objects: &self.objects,
            pods: &self.pods,
            before: &self.stored,
            earlier_renewal: self.earlier_renewal,
            now: at(now),
        };
        (self.stored.master_process, self.stored.master_changes) = evidence.history(&[]);
    }

    /// Returns the cause, the outage in seconds, and the second since which writes may be lost.
    fn change_to(&mut self, now: i64, ordinal: usize, info: ServerInfo) -> (String, i64, Option<i64>) {
        let count = self.stored.master_changes.len();
        for now in [now, now + 1] {
            self.serve(now, Some((ordinal, info.clone())));
            assert_eq!(self.stored.master_changes.len(), MAX_CHANGES.min(count + 1));
        }
        let change = self.stored.master_changes[0].clone();
        assert_eq!(change.writes_may_be_lost, change.lost_since.is_some());
        let since = change.lost_since.map(|it| parse(&it).unwrap().as_second() - at(0).as_second());
        (change.cause, change.outage_ms / 1000, since)
    }
}

const AOF: &str = "aof_enabled:1";
const HAS_ALL: &str = "master_replid2:a second_repl_offset:501";

#[test]
fn a_switchover_loses_nothing_but_a_failover_may_even_to_a_replica_that_seemed_in_sync() {
    let mut story = Story::new("");
    story.in_switchover = true;
    story.serve(100, Some((0, master("a", 0, "master_repl_offset:500"))));
    assert_eq!(story.change_to(100, 1, master("b", 0, HAS_ALL)), ("Switchover".into(), 0, None));

    let mut story = Story::new("");
    story.exit("OOMKilled", 137);
    assert_eq!(story.change_to(107, 1, master("b", 0, HAS_ALL)), ("OOMKilled".into(), 7, Some(95)));

    // A master that shuts down waits for its replicas only for a while, or in Redis 6.2 not at all.
    let mut story = Story::new("");
    story.exit("Completed", 0);
    assert_eq!(story.change_to(107, 1, master("b", 0, HAS_ALL)).2, Some(95));
}

#[test]
fn a_master_that_comes_back_with_its_replication_id_is_recorded_once() {
    let mut story = Story::new("");
    story.change_to(107, 1, master("b", 0, HAS_ALL));
    assert!(story.change_to(110, 0, master("a", 0, "")).2.is_some());
}

#[test]
fn changes_that_could_not_be_written_are_all_recorded_later() {
    let mut story = Story::new("");
    let stored = story.stored.clone();
    story.change_to(107, 1, master("b", 0, HAS_ALL));
    story.in_switchover = true;
    let again = master("a", 0, "master_replid:a2 master_replid2:b second_repl_offset:101");
    story.change_to(120, 0, again.clone());
    let expected = std::mem::replace(&mut story.stored, stored);
    story.serve(200, Some((0, again)));
    assert_eq!(story.stored, expected);
}

#[test]
fn a_vague_cause_is_corrected_once_kubernetes_knows_better() {
    let mut story = Story::new("");
    assert_eq!(story.change_to(107, 1, master("b", 0, HAS_ALL)).0, "Unknown");
    story.exit("Unknown", 255);
    story.serve(150, Some((1, master("b", 0, HAS_ALL))));
    assert_eq!(story.stored.master_changes[0].cause, "NodeLost");
}

#[test]
fn a_power_cut_that_takes_every_proxy_loses_writes_since_the_lease_stopped_or_the_last_snapshot() {
    for (settings, since) in [(AOF, 94), ("", 40)] {
        for is_outage_written in [false, true] {
            let mut story = Story::new(settings);
            story.lose_every_proxy();
            if is_outage_written {
                story.serve(180, None);
                story.earlier_renewal = Some(at(190));
            }
            let change = story.change_to(200, 0, master("a2", 170, settings));
            assert_eq!(change, ("AllPodsRestarted".into(), 101, Some(since)));
        }
    }
}

#[test]
fn a_clean_restart_loses_nothing_unless_it_comes_back_with_an_older_snapshot_or_a_new_volume() {
    let restart = |settings, loaded, has_volume: bool| {
        let mut story = Story::new(settings);
        story.exit("Completed", 0);
        story.set_pod(0, 102, json!({"uid": "new"}), json!({}));
        story.objects.claims.retain(|_, _| has_volume);
        story.change_to(120, 0, master("a2", 110, loaded)).2
    };
    assert_eq!([restart(AOF, AOF, true), restart("", HAS_ALL, true)], [None; 2]);
    assert_eq!(restart("", "master_replid2:a second_repl_offset:90", true), Some(40));
    assert!(restart(AOF, AOF, false).is_some_and(|since| since <= 0));
}

#[test]
fn a_pod_whose_exit_was_missed_stopped_cleanly_only_if_it_went_before_its_deadline() {
    for (gone_at, lost_since) in [(103, None), (130, Some(95))] {
        let mut story = Story::new(AOF);
        story.set_pod(
            0,
            100,
            json!({"deletionTimestamp": at(130)}),
            json!({"running": {"startedAt": at(0)}}),
        );
        story.set_pod(0, gone_at, json!({"uid": "new"}), json!({}));
        assert_eq!(story.change_to(150, 0, master("a2", 140, AOF)).2, lost_since);
    }
}

#[test]
fn the_history_is_bounded_and_keeps_the_latest_possible_loss() {
    let mut story = Story::new("");
    story.change_to(107, 1, master("0", 0, HAS_ALL));
    story.in_switchover = true;
    for round in 1..15 {
        let parent = format!("master_replid2:{} second_repl_offset:101", round - 1);
        let change = story.change_to(
            110 + 2 * round,
            (round as usize + 1) % 2,
            master(&round.to_string(), 0, &parent),
        );
        assert_eq!(change.2, None);
    }
    assert_eq!(story.stored.last_possible_loss(), Some(at(107).into()));
}
