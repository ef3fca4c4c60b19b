//! Tests which replicas get readers.

use super::*;

#[test]
fn a_replica_that_falls_behind_loses_new_readers_then_old_ones() {
    let mut world = World::new(&[]);
    assert_eq!(world.readers(), (vec![B, C], 0));
    assert_eq!(world.says(A, master("a", "one", 200)).readers(), (vec![B, C], 0));
    world
        .after(1)
        .says(B, replica("b", "one", 200, MasterLink::Up))
        .says(C, replica("c", "one", 199, MasterLink::Up));
    assert_eq!(world.readers(), (vec![B], 1));
    assert_eq!(world.after(5).readers(), (vec![B], 0));
}

#[test]
fn readers_stay_on_their_replica_while_there_is_no_master() {
    let mut world = World::new(&[]);
    world.readers();
    world.goes(&[A], RedisError::Refused).says(B, replica("b", "one", 100, MasterLink::Lost));
    for _ in 0..10 {
        assert_eq!(world.after(1).readers(), (vec![], 2));
    }
}
