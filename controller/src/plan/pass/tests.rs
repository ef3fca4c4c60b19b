//! Checks which actions a pass returns while a switchover runs.

use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::RedisError;
use rolecall_redis::info::{MasterLink, Role};
use rolecall_servers::snapshot::SentinelState;

use super::*;
use crate::plan::recovery::test_world::{World, booted, master, redis, replica};

/// Runs a pass of a leader that drives a switchover. Returns its recovery steps, and whether it published.
fn during_a_switchover(world: &World) -> (Vec<RecoveryStep>, bool) {
    let input = PassInput {
        key: Key::example(),
        objects: Arc::default(),
        membership: world.membership(),
        record: world.record.clone(),
        snapshot: world.snapshot.clone(),
        topology: Status::default(),
        applied: None,
        overlaps_switchover: true,
        drives_switchover: true,
        taken_at: Timestamp::UNIX_EPOCH,
    };
    let (mut pass, mut slots, now) = (Pass::new(&input), RolloutSlots::new(1), Instant::now());
    let mut memory = PassMemory { pacer: RolloutPacer::default(), master_seen_at: now };
    let (mut steps, mut has_published) = (Vec::new(), false);
    while let Some(action) = pass.next(&input, &mut memory, &mut slots, now) {
        match action {
            PassAction::Recover(step) | PassAction::Repair(step) => steps.push(step),
            PassAction::Configure { .. } => {}
            PassAction::Publish => has_published = true,
            other => panic!("{other:?} must wait for the switchover"),
        }
    }
    assert!(!pass.is_steady);
    (steps, has_published)
}

fn following(ordinal: usize, link: MasterLink) -> Option<ServerInfo> {
    let role = Role::Replica { of: Some(Endpoint::Address(redis(ordinal))), link };
    Some(ServerInfo { role, ..replica("now", 100, link, 0) })
}

#[test]
fn no_state_of_a_switchover_is_taken_for_a_fault() {
    let old = [
        Some(master("now", 100, None)),
        following(1, MasterLink::NeverUp).map(|it| ServerInfo { is_handing_over: true, ..it }),
        following(1, MasterLink::NeverUp).map(|it| ServerInfo { priority: 0, ..it }),
        following(1, MasterLink::Up),
        None,
    ];
    let target = [
        following(0, MasterLink::Up),
        following(0, MasterLink::Lost),
        Some(master("next", 100, Some("now"))),
    ];
    let mut would_have_acted = 0;
    // A snapshot is not atomic, so it can show any mixture of the members' states.
    for (old, target) in old.iter().flat_map(|old| target.iter().map(move |target| (old, target))) {
        for (third, told) in (0..2).flat_map(|third| (0..=3).map(move |told| (third, told))) {
            let naming = |it| {
                World::new([old.clone(), target.clone(), following(third, MasterLink::Lost)]).naming(it, None)
            };
            let mut world = naming(0);
            world.snapshot.sentinels[..told].clone_from_slice(&naming(1).snapshot.sentinels[..told]);
            assert_eq!(during_a_switchover(&world), (Vec::new(), false), "{:?}", world.snapshot);
            would_have_acted += world.plan().steps.len();
        }
    }
    assert!(would_have_acted > 0);
}

#[test]
fn a_master_that_restarts_during_a_switchover_is_recovered_to_the_end() {
    let mut world = World::new([booted("now", 90), booted("now", 95)].map(Some)).naming(0, None);
    for _ in 0..3 {
        let (steps, has_published) = during_a_switchover(&world);
        assert!(has_published && !steps.is_empty());
        steps.into_iter().for_each(|step| world.take(step));
    }
    assert_eq!(world.plan().master, Ok(1));
}

#[test]
fn a_master_that_stays_down_during_a_switchover_is_replaced() {
    let mut world = World::new([None, following(0, MasterLink::Lost)]).naming(0, Some(600));
    world.snapshot.servers[0] = Err(RedisError::Refused);
    let (steps, has_published) = during_a_switchover(&world);
    assert!(has_published && !steps.is_empty() && steps == world.plan().steps);
}

#[test]
fn a_replica_and_a_sentinel_that_restart_during_a_switchover_are_repaired() {
    let mut world =
        World::new([Some(master("now", 100, None)), following(2, MasterLink::Up), Some(booted("x", 0))])
            .naming(0, None);
    world.snapshot.sentinels[2] = Ok(SentinelState::default());
    let repairs = vec![
        RecoveryStep::Follow { server: 2, master: 0 },
        RecoveryStep::Monitor { sentinel: 2, master: 0, epoch: 1 },
    ];
    assert_eq!(during_a_switchover(&world), (repairs, false));
}
