//! Tests how replication history decides between servers that claim to be master.

use super::*;

#[test]
fn a_master_that_restarts_with_less_than_a_replica_is_disqualified() {
    for sentinels in [&SENTINELS[..], &[]] {
        for restarted in [master("a2", "new", 0), restored("a2", 99)] {
            let mut world = World::new(sentinels);
            world
                .says(A, restarted)
                .says(B, replica("b", "one", 100, MasterLink::Lost))
                .goes(&[C], RedisError::Refused);
            let expected = disqualified(A, Disqualification::LacksWrites { held_by: at(B) });
            assert_eq!(world.master(), expected);
            assert_eq!(world.restart_proxy().after(600).master(), expected);
        }
    }
}

#[test]
fn a_master_that_restarts_with_everything_is_master_again() {
    for sentinels in [&SENTINELS[..], &[]] {
        assert_eq!(World::new(sentinels).says(A, restored("a2", 100)).master(), Ok(A));
    }
}

#[test]
fn a_restarted_master_waits_for_a_silent_replica_but_not_for_ever() {
    let mut world = World::new(&SENTINELS);
    world.goes(&[B, C], RedisError::Silent).says(A, master("a2", "new", 0));
    assert_eq!(world.after(29).master(), disqualified(A, Disqualification::LacksWrites { held_by: at(B) }));
    world.observations.servers.values_mut().skip(1).for_each(|server| server.last = None);
    assert_eq!(
        world.restart_proxy().master(),
        disqualified(A, Disqualification::MayLackWrites { silent: at(B) })
    );
    assert_eq!(world.after(1).master(), Ok(A));
}

#[test]
fn promoting_a_replica_that_was_behind_is_an_ordinary_failover() {
    let mut world = World::new(&[]);
    world
        .goes(&[A], RedisError::Refused)
        .says(B, promoted("b", 90))
        .says(C, replica("c", "one", 100, MasterLink::Lost));
    assert_eq!(world.master(), Ok(B));
    assert_eq!(world.restart_proxy().master(), Ok(B));
}

#[test]
fn a_replica_that_boots_as_master_from_its_snapshot_is_no_descendant() {
    for sentinels in [&SENTINELS[..], &[]] {
        assert_eq!(World::new(sentinels).says(B, restored("b2", 100)).master(), Ok(A));
    }
}

#[test]
fn of_two_claimants_the_descendant_wins_else_the_current_one_else_nobody() {
    let mut world = World::new(&[]);
    assert_eq!(world.says(B, promoted("b", 100)).choice(), Ok((B, MasterReason::Descendant)));
    assert_eq!(world.restart_proxy().master(), Ok(B));

    let mut world = World::new(&[]);
    world.goes(&[C], RedisError::Refused).says(B, master("other", "other", 0));
    assert_eq!(world.choice(), Ok((A, MasterReason::Current)));
    assert_eq!(world.goes(&[A], RedisError::Silent).master(), Ok(A));
    assert_eq!(world.restart_proxy().master(), Err(NoMasterReason::ConflictingMasters(at(B), at(A))));
}

#[test]
fn an_ancestor_does_not_return_because_its_descendant_died() {
    let mut world = World::new(&[]);
    world.says(B, promoted("b", 100)).goes(&[B, C], RedisError::Refused).after(600);
    assert_eq!(world.master(), disqualified(A, Disqualification::Superseded { by: at(B) }));
    assert_eq!(world.says(C, replica("c", "one", 100, MasterLink::Up)).master(), Ok(A));
}

#[test]
fn silence_or_a_reload_keeps_the_master_but_a_restart_or_demotion_drops_it() {
    for sentinels in [&SENTINELS[..], &[]] {
        assert_eq!(World::new(sentinels).goes(&[A], RedisError::Silent).after(600).master(), Ok(A));
        let loading = ServerInfo { loading: true, ..master("a", "one", 100) };
        assert_eq!(World::new(sentinels).says(A, loading.clone()).master(), Ok(A));
        let restarted = ServerInfo { run_id: "a2".into(), ..loading };
        assert_eq!(
            World::new(sentinels).says(A, restarted).master(),
            disqualified(A, Disqualification::Loading)
        );
        assert!(
            World::new(sentinels).says(A, replica("a", "one", 100, MasterLink::NeverUp)).master().is_err()
        );
    }
}

#[test]
fn an_ancestor_does_not_return_because_its_descendant_restarted() {
    let mut world = World::new(&[]);
    assert_eq!(world.goes(&[C], RedisError::Refused).says(B, promoted("b", 100)).master(), Ok(B));
    let loading = ServerInfo { loading: true, ..master("b2", "new", 0) };
    assert_eq!(world.says(B, loading).master(), disqualified(A, Disqualification::Superseded { by: at(B) }));
}

#[test]
fn a_new_proxy_learns_of_a_silent_successor_from_its_replica() {
    let mut world = World::new(&[]);
    world.observations.servers.insert(at(B), Default::default());
    let moved_on = ServerInfo { fork: promoted("b", 100).fork, ..replica("c", "b", 150, MasterLink::Up) };
    world.goes(&[B], RedisError::Silent).says(C, moved_on);
    assert_eq!(world.restart_proxy().master(), disqualified(A, Disqualification::Abandoned { by: at(C) }));
}

#[test]
fn silence_never_hands_writes_to_an_unrelated_claimant() {
    let mut world = World::new(&[]);
    world.goes(&[A, C], RedisError::Silent).after(600).says(B, master("other", "other", 0));
    assert_eq!(world.master(), Ok(A));
}
