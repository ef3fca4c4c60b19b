//! Tests when clients are held because a failover may have gone unseen.

use super::*;

#[test]
fn losing_only_the_sentinels_or_only_the_replicas_stops_nothing() {
    let mut world = World::new(&SENTINELS);
    assert_eq!(
        world.goes(&SENTINELS, RedisError::Silent).after(60).choice(),
        Ok((A, MasterReason::ReplicasFollow))
    );
    assert_eq!(World::new(&SENTINELS).goes(&[B, C], RedisError::Silent).after(60).master(), Ok(A));
}

#[test]
fn a_proxy_cut_off_with_the_master_stops_before_down_after_is_up() {
    // Also when it was given one Sentinel only, and that one is on its side.
    for listed in [&SENTINELS[..], &[11]] {
        let mut world = World::new(listed);
        world.goes(&[12, 13, C], RedisError::Silent);
        assert_eq!(world.after(4).names(11, A, None).master(), Ok(A));
        world.now += Duration::from_millis(850);
        assert_eq!(world.master(), Err(NoMasterReason::NoMajority { answering: 1, of: 3 }));
    }
}

#[test]
fn after_a_partition_the_old_master_waits_a_moment_for_word_from_the_replicas() {
    let healing = || {
        let mut world = World::new(&SENTINELS);
        assert!(world.goes(&[12, 13, B], RedisError::Silent).after(6).master().is_err());
        assert!(world.names(11, A, None).names(12, A, None).master().is_err());
        world
    };
    assert_eq!(healing().says(B, promoted("b", 100)).names(13, A, Some(B)).master(), Ok(B));
    assert_eq!(healing().says(B, replica("b", "one", 100, MasterLink::Up)).master(), Ok(A));
    assert_eq!(healing().after(1).master(), Ok(A));

    // Losing the majority again starts the wait anew only after as long as a failover takes.
    for (seconds, has_waited) in [(1, true), (6, false)] {
        let mut world = healing();
        assert!(world.goes(&[12], RedisError::Silent).after(seconds).master().is_err());
        assert_eq!(world.names(11, A, None).names(12, A, None).master().is_ok(), has_waited);
    }
}

#[test]
fn a_master_that_was_long_away_waits_a_while_for_the_sentinels_to_hear_it() {
    use MasterAssessment::{MayFailOver, PingOverdue, Responsive};
    let back_after = |seconds, away: &[u16]| {
        let mut world = World::new(&SENTINELS);
        assert_eq!(world.goes(away, RedisError::Silent).master(), Ok(A));
        world.after(seconds).says(A, master("a", "one", 100)).thinks([Responsive, PingOverdue, PingOverdue]);
        world
    };
    let confirmed = Ok((A, MasterReason::Majority { votes: 3, of: 3 }));
    // Seen from either side of the partition.
    for away in [&[A][..], &[12, 13]] {
        assert_eq!(back_after(1, away).choice(), confirmed);
        let mut world = back_after(3, away);
        assert_eq!(world.choice(), Ok((A, MasterReason::Missed)));
        assert_eq!(
            world.thinks([Responsive, Responsive, MayFailOver]).choice(),
            Ok((A, MasterReason::Missed))
        );
        assert_eq!(world.thinks([Responsive, Responsive, PingOverdue]).choice(), confirmed);

        let mut world = back_after(3, away);
        assert_eq!(world.choice(), Ok((A, MasterReason::Missed)));
        assert_eq!(world.after(5).thinks([PingOverdue; 3]).choice(), confirmed);
    }
}

#[test]
fn a_script_counts_as_an_outage_until_the_sentinels_hear_the_master_again() {
    let health = |world: &mut World| {
        let view = TopologyView::new(&world.observations, world.now);
        world
            .master_selector
            .decide(&view)
            .map(|(server, reason)| master::health(&view, server, reason))
            .unwrap()
    };
    for (contact, during) in
        [(RedisError::Busy, MasterHealth::Busy), (RedisError::Closed, MasterHealth::Unconfirmed)]
    {
        let mut world = World::new(&SENTINELS);
        assert_eq!(health(world.goes(&[A], RedisError::Silent)), MasterHealth::Suspect);
        assert_eq!(
            health(world.after(6).goes(&[A], contact).thinks([MasterAssessment::PingOverdue; 3])),
            during
        );
        assert_eq!(health(world.after(6)), during);
        assert_eq!(health(world.says(A, master("a", "one", 100))), MasterHealth::Unconfirmed);
        assert_eq!(health(world.thinks([MasterAssessment::Responsive; 3])), MasterHealth::Serving);
    }
    assert_eq!(health(World::new(&[]).goes(&[A], RedisError::Busy)), MasterHealth::Serving);
}

#[test]
fn a_sentinel_that_falls_silent_when_it_could_replace_the_master_still_counts() {
    use MasterAssessment::{MayFailOver, PingOverdue, Responsive};
    for (seconds, last_word) in [(2, MayFailOver), (5, PingOverdue)] {
        let mut world = World::new(&SENTINELS);
        assert_eq!(world.goes(&[A], RedisError::Busy).master(), Ok(A));
        world.after(seconds).thinks([Responsive, Responsive, last_word]).goes(&[13], RedisError::Silent);
        assert_eq!(world.says(A, master("a", "one", 100)).choice(), Ok((A, MasterReason::Missed)));
        assert!(matches!(world.after(5).choice(), Ok((A, MasterReason::Majority { .. }))));

        // What it said before an absence began does not prolong that one.
        assert_eq!(world.after(1).goes(&[A], RedisError::Busy).master(), Ok(A));
        world.after(6).says(A, master("a", "one", 100));
        assert!(matches!(world.choice(), Ok((A, MasterReason::Majority { .. }))));
    }
}

#[test]
fn replicas_that_are_back_before_the_sentinels_do_not_confirm_the_master_at_once() {
    let healed_after = |seconds| {
        let mut world = World::new(&SENTINELS);
        assert_eq!(world.goes(&[B, C, 12, 13], RedisError::Silent).master(), Ok(A));
        _ = world.after(seconds).choice();
        world
            .says(B, replica("b", "one", 100, MasterLink::Up))
            .says(C, replica("c", "one", 100, MasterLink::Up));
        world
    };
    assert_eq!(healed_after(1).after(4).choice(), Ok((A, MasterReason::ReplicasFollow)));
    assert_eq!(healed_after(3).after(2).choice(), Ok((A, MasterReason::Missed)));

    let mut world = healed_after(6);
    assert_eq!(world.choice(), Err(NoMasterReason::Missed(at(A))));
    assert_eq!(world.after(5).choice(), Ok((A, MasterReason::ReplicasFollow)));

    let mut world = healed_after(6);
    assert!(world.master().is_err());
    assert!(matches!(
        world.thinks([MasterAssessment::Responsive; 3]).choice(),
        Ok((A, MasterReason::Majority { .. }))
    ));
}

#[test]
fn an_answer_that_waited_out_the_partition_is_no_word_for_the_master() {
    let mut world = World::new(&SENTINELS);
    let stale = world.observations.sentinels[&at(12)].info().unwrap().clone();
    assert_eq!(world.goes(&[12, 13], RedisError::Silent).master(), Ok(A));
    let now = world.after(3).now;
    world.observations.record_sentinel(at(12), Ok((stale, Duration::from_secs(3))), now);
    assert_eq!(world.choice(), Ok((A, MasterReason::Missed)));
    assert!(matches!(world.names(12, A, None).choice(), Ok((A, MasterReason::Majority { .. }))));
}

#[test]
fn with_the_sentinels_away_a_slow_replica_stops_writes_only_while_it_is_slow() {
    let mut world = World::new(&SENTINELS);
    assert_eq!(world.goes(&SENTINELS, RedisError::Silent).after(60).master(), Ok(A));
    assert!(world.after(6).goes(&[B], RedisError::Silent).master().is_err());
    assert_eq!(
        world.says(B, replica("b", "one", 100, MasterLink::Up)).choice(),
        Ok((A, MasterReason::ReplicasFollow))
    );
}

#[test]
fn with_the_sentinels_away_a_replica_must_be_silent_for_down_after_to_depose_the_master() {
    let stalled = || {
        let mut world = World::new(&SENTINELS);
        world
            .goes(&SENTINELS, RedisError::Silent)
            .after(60)
            .says(B, replica("b", "one", 100, MasterLink::Up));
        assert_eq!(
            world.goes(&[B], RedisError::Silent).after(4).choice(),
            Ok((A, MasterReason::Awaiting(at(B))))
        );
        world
    };
    assert!(stalled().after(1).master().is_err());
    assert!(stalled().goes(&[B], RedisError::Refused).master().is_err());
    assert!(stalled().says(B, promoted("b", 100)).master().is_err());
    let mut world = stalled();
    assert_eq!(world.names(11, A, None).names(12, A, None).choice(), Ok((A, MasterReason::Awaiting(at(B)))));
    assert!(matches!(world.after(1).choice(), Ok((A, MasterReason::Majority { .. }))));
}

#[test]
fn a_master_that_was_demoted_and_promoted_between_two_probes_has_lost_its_trust() {
    let mut world = World::new(&SENTINELS);
    let again = ServerInfo { fork: Some(History { id: "b".into(), offset: 100 }), ..promoted("a", 100) };
    assert!(
        world
            .goes(&SENTINELS, RedisError::Silent)
            .goes(&[B, C], RedisError::Silent)
            .says(A, again)
            .master()
            .is_err()
    );
    world.says(B, replica("b", "a", 100, MasterLink::Up)).says(C, replica("c", "a", 100, MasterLink::Up));
    assert_eq!(world.choice(), Ok((A, MasterReason::ReplicasFollow)));
}
