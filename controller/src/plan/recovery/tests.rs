//! Checks recovery's decisions on made-up snapshots.

use std::time::Duration;

use rolecall_api::stored::external_master::ExternalMaster;
use rolecall_api::stored::master_record::Record;
use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::RedisError;
use rolecall_redis::info::{MasterLink, Role, ServerInfo};
use rolecall_redis::sentinel::SentinelEntry;
use rolecall_servers::snapshot::SentinelState;

use super::test_world::{World, booted, from_aof, master, redis, replica};
use super::{RecoveryBlocker, RecoveryPlan, RecoveryStep};

#[test]
fn a_first_start_waits_only_for_pods_that_have_a_disk() {
    let new = || World {
        record: Record::default(),
        ..World::new([None, Some(booted("a", 0)), Some(booted("b", 0))])
    };
    assert_eq!(new().outcome(), Err(RecoveryBlocker::Missing(vec![0])));
    assert_eq!(World { may_hold_data: vec![false, true, true], ..new() }.outcome(), Ok(1));
}

#[test]
fn after_a_cold_start_the_newest_data_wins() {
    for (servers, winner) in [
        ([booted("now", 90), booted("now", 95), booted("x", 0)], 1),
        ([booted("now", 95), booted("now", 95), booted("now", 95)], 0),
        ([booted("x", 0), booted("y", 0), booted("old", 5)], 2),
        // A deposed master took more writes than its successor's snapshot has.
        ([booted("x", 0), booted("old", 500), booted("now", 90)], 2),
        ([booted("old", 40), booted("now", 90), booted("ancient", 7)], 1),
        ([from_aof("x"), from_aof("y"), booted("old", 0)], 0),
        // The log was being turned on, which the master does first.
        ([from_aof("x"), booted("now", 90), booted("now", 95)], 0),
        // A queue that was drained stays so, but a server that a failed sync has emptied is no evidence of that.
        ([ServerInfo { keys: 0, ..booted("now", 99) }, booted("now", 50), booted("x", 0)], 0),
        (
            [
                ServerInfo { keys: 0, has_true_offset: false, ..booted("now", 99) },
                booted("now", 50),
                booted("x", 0),
            ],
            1,
        ),
        ([booted("x", 0), ServerInfo { keys: 0, ..booted("now", 1) }, from_aof("y")], 2),
    ] {
        assert_eq!(World::new(servers.clone().map(Some)).outcome(), Ok(winner), "{servers:?}");
        assert_eq!(World::new(servers.map(Some)).naming(0, None).outcome(), Ok(winner));
    }
}

#[test]
fn a_failover_that_only_sentinel_remembers_outranks_the_record() {
    let servers = [booted("now", 100), booted("next", 100), booted("x", 0)];
    assert_eq!(World::new(servers.map(Some)).naming(1, None).outcome(), Ok(1));
    assert_eq!(World::new([from_aof("x"), from_aof("y")].map(Some)).naming(1, None).outcome(), Ok(1));
}

#[test]
fn ambiguous_data_stops_it_until_a_person_chooses() {
    for servers in [
        [booted("x", 0), from_aof("y"), from_aof("z")],
        [booted("x", 0), booted("now", 100), booted("unheard-of", 101)],
        [booted("x", 0), master("y", 5, None), master("z", 5, None)],
    ] {
        let new = || World::new(servers.clone().map(Some));
        assert_eq!(new().outcome(), Err(RecoveryBlocker::Ambiguous(vec![1, 2])));
        assert_eq!(World { chosen: Some(2), ..new() }.outcome(), Ok(2));
    }
}

#[test]
fn a_snapshot_of_an_unrecorded_history_may_be_newer_at_the_same_offset() {
    // Until its first replica comes, a master's offset stands still. Then it begins a new history.
    let first_sync = |offset| ServerInfo { keys: 24, ..booted("unheard-of", offset) };
    let never_had_a_replica = ServerInfo { keys: 18, has_true_offset: false, ..booted("x", 0) };
    for servers in [[never_had_a_replica, first_sync(0)], [booted("old", 9), first_sync(9)]] {
        assert_eq!(World::new(servers.map(Some)).outcome(), Err(RecoveryBlocker::Ambiguous(vec![0, 1])));
    }
}

#[test]
fn nothing_is_promoted_while_a_better_server_may_be_missing_or_loading() {
    assert_eq!(World::new([Some(booted("now", 90)), None]).outcome(), Err(RecoveryBlocker::Missing(vec![1])));
    let mut loading = booted("x", 0);
    loading.loading = true;
    assert_eq!(
        World::new([Some(booted("now", 90)), Some(loading)]).outcome(),
        Err(RecoveryBlocker::Loading(1))
    );
    let mut alone = World::new([Some(booted("now", 90))]);
    alone.snapshot.sentinels[1..].fill(Err(RedisError::Silent));
    assert_eq!(alone.outcome(), Err(RecoveryBlocker::NoSentinelMajority));
}

#[test]
fn a_dead_master_is_sentinels_to_replace_until_it_has_had_two_tries() {
    let new = |quiet| {
        World::new([
            None,
            Some(replica("now", 99, MasterLink::Up, quiet)),
            Some(replica("now", 100, MasterLink::Lost, quiet)),
        ])
    };
    assert_eq!(new(30).naming(0, None).outcome(), Err(RecoveryBlocker::MasterOutOfReach));
    assert_eq!(new(30).naming(0, Some(24)).outcome(), Err(RecoveryBlocker::FailingOver));
    assert_eq!(new(30).naming(0, Some(25)).outcome(), Ok(2));
    assert_eq!(new(3).outcome(), Err(RecoveryBlocker::MasterOutOfReach));
    // They were cut off long before the master died, so its disk is worth waiting for.
    assert_eq!(new(600).naming(0, Some(25)).outcome(), Err(RecoveryBlocker::Missing(vec![0])));
}

#[test]
fn a_master_that_came_back_empty_loses_to_its_replica() {
    let servers = [Some(booted("x", 0)), Some(replica("now", 100, MasterLink::Lost, 9)), None];
    assert_eq!(World::new(servers).naming(0, None).outcome(), Ok(1));
}

#[test]
fn blank_sentinels_are_given_the_last_master_but_never_a_deposed_one() {
    assert_eq!(World::new([Some(master("now", 100, None)), None]).outcome(), Ok(0));
    assert_eq!(World::new([None, Some(master("next", 120, Some("now")))]).outcome(), Ok(1));
    let deposed = || Some(master("old", 50, None));
    assert_eq!(World::new([None, deposed()]).outcome(), Err(RecoveryBlocker::Missing(vec![0])));
    assert_eq!(
        World::new([Some(booted("now", 90)), deposed()]).naming(0, None).outcome(),
        Err(RecoveryBlocker::Ambiguous(vec![1, 0]))
    );
}

#[test]
fn a_failover_is_never_undone() {
    let steady = || {
        World::new([Some(master("now", 100, None)), Some(replica("now", 100, MasterLink::Up, 0))])
            .naming(0, None)
    };
    assert_eq!(steady().plan(), RecoveryPlan { master: Ok(0), steps: Vec::new(), repairs: Vec::new() });
    assert_eq!(World { chosen: Some(1), ..steady() }.outcome(), Ok(0));

    let mut promoted = steady();
    promoted.snapshot.servers[1] = Ok(master("next", 100, Some("now")));
    assert_eq!(promoted.outcome(), Err(RecoveryBlocker::TwoMasters(0, 1)));
    let mut begun = steady();
    begun.view(2).failing_over = true;
    assert_eq!(begun.outcome(), Err(RecoveryBlocker::FailingOver));
    for (epoch, outcome) in [(2, Err(RecoveryBlocker::FailingOver)), (0, Ok(0))] {
        let mut split = steady();
        (split.view(2).master, split.view(2).epoch) = (redis(1), epoch);
        assert_eq!(split.outcome(), outcome);
    }
}

#[test]
fn a_sentinel_that_was_away_neither_outranks_the_record_nor_the_next_promotion() {
    let returned = |servers| {
        let mut world = World::new::<2>(servers).naming(1, None);
        world.view(0).epoch = 0;
        world.snapshot.sentinels[1..].fill(Ok(SentinelState::default()));
        world
    };
    assert_eq!(returned([from_aof("x"), from_aof("y")].map(Some)).outcome(), Ok(0));
    assert_eq!(
        returned([master("now", 100, Some("old")), master("old", 120, None)].map(Some)).outcome(),
        Ok(0)
    );

    let repairs = World::new([Some(master("now", 100, None))]).plan().repairs;
    assert_eq!(repairs[0], RecoveryStep::Monitor { sentinel: 0, master: 0, epoch: 2 });
}

#[test]
fn a_restarted_master_does_not_wait_for_a_pod_that_never_followed_it() {
    for (server, outcome) in [
        (booted("now", 90), Ok(0)),
        (from_aof("x"), Ok(0)),
        (booted("old", 9), Err(RecoveryBlocker::Missing(vec![1]))),
    ] {
        let mut world = World::new([Some(server), None]);
        world.record.followers.clear();
        assert_eq!(world.outcome(), outcome);
    }
}

#[test]
fn a_replica_that_the_master_barred_as_it_stopped_waits_for_its_return() {
    let barred = || Some(ServerInfo { priority: 0, ..replica("now", 50, MasterLink::Lost, 20) });
    assert_eq!(
        World::new([None, barred()]).naming(0, Some(1)).outcome(),
        Err(RecoveryBlocker::Missing(vec![0]))
    );
    for (returned, winner) in [(booted("now", 100), 0), (from_aof("x"), 0), (booted("x", 0), 1)] {
        assert_eq!(World::new([Some(returned), barred()]).naming(0, None).outcome(), Ok(winner));
    }
}

#[test]
fn scaling_the_only_copy_away_promotes_no_empty_server() {
    let mut world = World::new([Some(booted("x", 0))]);
    world.record.ordinal = Some(1);
    assert_eq!(world.outcome(), Err(RecoveryBlocker::ScaledAway(1)));
}

#[test]
fn a_volume_that_was_scaled_away_never_wins_before_it_has_synced() {
    let grown = |servers: [ServerInfo; 3]| {
        let mut world = World::new(servers.map(Some));
        world.record.size = 2;
        world
    };
    assert_eq!(grown([from_aof("x"), from_aof("y"), booted("now", 50)]).outcome(), Ok(0));
    let emptied = [booted("x", 0), booted("y", 0), booted("old", 50)];
    assert_eq!(grown(emptied).outcome(), Err(RecoveryBlocker::Ambiguous(vec![0, 1, 2])));
    // It may have synced, and been promoted, while no controller was there to record that.
    let ahead = [booted("unheard-of", 70), booted("unheard-of", 60), booted("unheard-of", 80)];
    assert_eq!(grown(ahead).outcome(), Err(RecoveryBlocker::Ambiguous(vec![0, 1, 2])));

    let synced = || replica("now", 100, MasterLink::Up, 0);
    for (third, is_newcomer) in
        [(booted("old", 50), true), (ServerInfo { priority: 0, ..synced() }, true), (synced(), false)]
    {
        let world =
            grown([master("now", 100, None), replica("now", 100, MasterLink::Up, 0), third]).naming(0, None);
        let RecoveryStep::Record(record) = &world.plan().repairs[0] else { panic!("nothing is recorded") };
        assert_eq!([1, 2, 3].map(|ordinal| record.is_newcomer(ordinal)), [false, is_newcomer, true]);
    }
}

#[test]
fn an_old_master_that_returns_with_its_old_disk_follows() {
    let mut world =
        World::new([Some(booted("now", 100)), Some(master("next", 150, Some("now")))]).naming(1, None);
    assert!(world.plan().repairs.contains(&RecoveryStep::Follow { server: 0, master: 1 }));
    world.snapshot.sentinels.fill(Ok(SentinelState::default()));
    assert_eq!(world.outcome(), Ok(1));
}

#[test]
fn a_record_of_the_first_release_reads_and_takes_only_a_later_pod_for_a_newcomer() {
    let text = r#"{"ordinal":1,"runId":"r","epoch":4,"histories":["b","a"],"followers":[0,2],"size":3,"newcomers":[]}"#;
    let record: Record = serde_json::from_str(text).unwrap();
    assert_eq!((record.ordinal, record.current_history(), record.followers.len()), (Some(1), Some("b"), 2));
    assert_eq!([0, 1, 2, 3].map(|ordinal| record.is_newcomer(ordinal)), [false, false, false, true]);
}

#[test]
fn removed_members_are_cleared_from_one_sentinel_at_a_time() {
    let mut world = World::new([Some(master("now", 100, None))]).naming(0, None);
    for sentinel in 0..3 {
        world.view(sentinel).replicas.push(SentinelEntry { down: true, ..SentinelEntry::at(redis(5)) });
    }
    let epoch = world.view(0).epoch;
    assert_eq!(world.plan().repairs, [RecoveryStep::Reset { sentinel: 0, master: 0, epoch }]);
    world.view(0).peers.clear();
    assert_eq!(world.plan().repairs, []);
}

#[test]
fn whatever_the_disks_hold_no_empty_or_lesser_server_is_promoted() {
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let servers = [0, 1, 2].map(|ordinal| match rng.u8(..6) {
            0 => None,
            1 => Some(booted(&format!("empty-{ordinal}"), 0)),
            2 => Some(from_aof(&format!("log-{ordinal}"))),
            _ => Some(booted(["now", "old", "other"][rng.usize(..3)], rng.u64(1..5))),
        });
        let world = World::new(servers.clone());
        let world = if rng.bool() { world.naming(rng.usize(..3), Some(99)) } else { world };
        let Ok(winner) = world.outcome() else { continue };
        let winner = servers[winner].as_ref().unwrap();
        for other in &servers {
            let other = other.as_ref().unwrap_or_else(|| panic!("seed {seed}: a node was missing"));
            let (ours, theirs) = (&winner.history, &other.history);
            assert!(winner.keys > 0 || other.keys == 0, "seed {seed}");
            assert!(ours.id != theirs.id || ours.offset >= theirs.offset, "seed {seed}");
            assert!(ours.id != "old" || theirs.id != "now", "seed {seed}");
        }
    }
}

#[test]
fn a_master_whose_address_has_changed_stays_unless_sentinel_may_have_other_plans() {
    let plan = |run: u64, epoch, down_seconds| {
        let servers = [Some(master("now", run, None)), Some(replica("now", 100, MasterLink::Up, 0))];
        let mut world = World::new(servers).naming(0, down_seconds);
        (0..3).for_each(|it| (world.view(it).master, world.view(it).epoch) = (redis(8), epoch));
        world.plan().master
    };
    assert_eq!(plan(100, 1, None), Err(RecoveryBlocker::Promoting(0)));
    assert_eq!(plan(100, 1, Some(1)), Err(RecoveryBlocker::FailingOver));
    assert_eq!(plan(100, 2, None), Err(RecoveryBlocker::UnknownMaster(redis(8))));
    assert_eq!(plan(99, 1, None), Err(RecoveryBlocker::UnknownMaster(redis(8))));
}

#[test]
fn a_master_that_only_sentinel_knew_of_is_told_by_its_process_once_its_address_has_changed() {
    let plan = |first: ServerInfo, heard: &str| {
        let mut world = World::new([Some(first), Some(master("next", 120, Some("now")))]).naming(1, None);
        for sentinel in 0..3 {
            let view = world.view(sentinel);
            (view.master, view.recorded.run_id) = (redis(8), Some(heard.into()));
        }
        world.plan().master
    };
    let (follower, deposed) = (replica("next", 120, MasterLink::Up, 0), master("now", 100, None));
    assert_eq!(plan(follower.clone(), "run-next-120"), Err(RecoveryBlocker::Promoting(1)));
    assert_eq!(plan(follower, "a-stranger"), Err(RecoveryBlocker::UnknownMaster(redis(8))));
    assert_eq!(plan(deposed, "run-next-120"), Err(RecoveryBlocker::Ambiguous(vec![0, 1])));
}

#[test]
fn a_replica_that_skipped_commands_is_promoted_only_by_a_person() {
    let whole = |offset| Some(replica("now", offset, MasterLink::Lost, 30));
    let mut skipped = whole(100);
    skipped.as_mut().unwrap().has_replication_errors = true;
    assert_eq!(World::new([None, skipped.clone(), whole(99)]).outcome(), Ok(2));
    assert_eq!(World::new([None, skipped.clone()]).outcome(), Err(RecoveryBlocker::Missing(vec![0])));
    assert_eq!(World::new([Some(booted("now", 100)), skipped.clone()]).outcome(), Ok(0));
    let behind = || World::new([Some(booted("now", 50)), skipped.clone()]);
    assert_eq!(behind().outcome(), Err(RecoveryBlocker::Ambiguous(vec![0, 1])));
    assert_eq!(World { chosen: Some(1), ..behind() }.outcome(), Ok(1));
}

#[test]
fn a_cold_start_does_not_trust_the_offset_of_data_that_is_marked_incomplete() {
    let marked = || Some(ServerInfo { is_marked_incomplete: true, ..booted("now", 100) });
    assert_eq!(World::new([Some(booted("x", 0)), marked(), Some(booted("now", 100))]).outcome(), Ok(2));
    let behind = || World::new([Some(booted("now", 50)), marked()]);
    assert_eq!(behind().outcome(), Err(RecoveryBlocker::Ambiguous(vec![0, 1])));
    assert_eq!(World { chosen: Some(1), ..behind() }.outcome(), Ok(1));
    assert_eq!(
        World::new([Some(booted("x", 0)), marked()]).outcome(),
        Err(RecoveryBlocker::Ambiguous(vec![1]))
    );
}

#[test]
fn a_leftover_choice_decides_nothing_that_sentinel_or_the_evidence_can() {
    let choosing = |servers| World { chosen: Some(1), ..World::new::<3>(servers) };
    let follower = |link| Some(replica("now", 100, link, 0));
    let missed = || choosing([None, follower(MasterLink::Up), follower(MasterLink::Up)]);
    assert_eq!(missed().naming(0, None).outcome(), Err(RecoveryBlocker::MasterOutOfReach));
    assert_eq!(missed().naming(0, Some(1)).outcome(), Err(RecoveryBlocker::FailingOver));
    assert_eq!(missed().outcome(), Err(RecoveryBlocker::MasterOutOfReach));

    let empty = || Some(booted("x", 0));
    assert_eq!(choosing([Some(master("now", 100, None)), empty(), None]).outcome(), Ok(0));
    assert_eq!(choosing([empty(), empty(), follower(MasterLink::Lost)]).naming(0, None).outcome(), Ok(2));

    let unwatched = || choosing([None, empty(), empty()]);
    let at_once = World { masterless_for: Duration::from_secs(1), ..unwatched() };
    assert_eq!(at_once.outcome(), Err(RecoveryBlocker::Missing(vec![0])));
    assert_eq!(unwatched().outcome(), Ok(1));
}

#[test]
fn the_pod_that_a_cut_over_chooses_is_promoted_while_it_still_hears_the_outside_master() {
    let external_master =
        ExternalMaster { host: redis(8).ip().to_string(), port: "6379".into(), ..ExternalMaster::default() };
    let mut copy = replica("outside", 100, MasterLink::Up, 0);
    copy.role = Role::Replica { of: Some(Endpoint::Address(redis(8))), link: MasterLink::Up };
    let record = Record { external_master: Some(external_master.into()), ..Record::default() };
    let world = World::new([Some(copy.clone()), Some(copy)]);
    assert_eq!(World { record, chosen: Some(1), masterless_for: Duration::ZERO, ..world }.outcome(), Ok(1));
}
