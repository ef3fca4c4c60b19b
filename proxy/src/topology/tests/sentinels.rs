//! Tests how the Sentinels' word selects the master.

use super::*;

#[test]
fn the_promoted_replica_is_followed_before_a_majority_names_it() {
    let mut world = World::new(&SENTINELS);
    assert_eq!(
        world.says(B, promoted("b", 100)).master(),
        disqualified(A, Disqualification::Superseded { by: at(B) })
    );
    assert_eq!(world.names(11, A, Some(B)).choice(), Ok((B, MasterReason::Promoted)));
    // The leader finishes before we have heard from the others.
    assert_eq!(world.names(11, B, None).choice(), Ok((B, MasterReason::RecentlyConfirmed)));
    assert_eq!(world.names(12, B, None).choice(), Ok((B, MasterReason::Majority { votes: 2, of: 3 })));
}

#[test]
fn a_promotion_that_no_majority_confirms_lapses() {
    let mut world = World::new(&SENTINELS);
    assert_eq!(world.says(B, promoted("b", 100)).names(11, A, Some(B)).master(), Ok(B));
    assert_eq!(
        world.goes(&[11], RedisError::Silent).after(5).master(),
        disqualified(A, Disqualification::Superseded { by: at(B) })
    );
    assert_eq!(world.says(B, replica("b", "one", 100, MasterLink::Up)).master(), Ok(A));
}

#[test]
fn a_promoted_server_with_another_history_gets_no_shortcut_and_stops_the_old_master() {
    let mut world = World::new(&SENTINELS);
    world.goes(&[C], RedisError::Refused).says(B, master("b", "other", 0)).names(11, A, Some(B));
    assert_eq!(world.master(), Err(NoMasterReason::Promoting(at(B))));
}

#[test]
fn a_majority_for_a_server_we_cannot_reach_deposes_the_one_we_can() {
    let mut world = World::new(&SENTINELS);
    world.goes(&[B], RedisError::Silent).names(11, B, None);
    assert_eq!(world.master(), Ok(A));
    assert_eq!(world.names(12, B, None).master(), Err(NoMasterReason::NamedIsUnreachable(endpoint(B))));
}

#[test]
fn an_unknown_server_is_not_master_even_when_it_is_the_only_claimant() {
    let mut world = World::new(&SENTINELS);
    assert_eq!(world.says(C, master("stranger", "other", 9)).master(), Ok(A));
    assert_eq!(
        world.goes(&[A], RedisError::Refused).master(),
        Err(NoMasterReason::NamedIsUnreachable(endpoint(A)))
    );
}
