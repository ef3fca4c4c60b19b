//! Tests how servers are found, and told apart when they have several addresses.

use super::*;

#[test]
fn discovered_sentinels_outlive_the_one_that_was_listed() {
    let mut world = World::new(&[11]);
    world.goes(&[11], RedisError::Refused).after(60).names(12, A, None).names(13, A, None);
    assert_eq!(world.restart_proxy().choice(), Ok((A, MasterReason::Majority { votes: 2, of: 3 })));
}

#[test]
fn one_server_at_two_addresses_is_one_claimant() {
    let mut world = World::new(&[]);
    assert_eq!(
        world.says(C, master("a", "one", 100)).restart_proxy().choice(),
        Ok((A, MasterReason::OnlyClaimant))
    );
}

#[test]
fn a_master_announced_at_an_address_we_cannot_reach_is_found_by_its_run_id() {
    let mut world = World::new(&SENTINELS);
    world.observations.servers.insert(at(A), Default::default());
    assert_eq!(world.says(C, master("a", "one", 100)).restart_proxy().master(), Ok(C));
}

#[test]
fn dead_replicas_never_crowd_out_the_server_that_sentinel_names() {
    let mut world = World::new(&SENTINELS);
    let mut info = world.observations.sentinels[&at(11)].info().unwrap().clone();
    let dead = |port| SentinelEntry { promoted: port == 198, ..SentinelEntry::at(endpoint(port)) };
    info.replicas.extend((100..200).map(dead));
    info.master = endpoint(199);
    world.observations.record_sentinel(at(11), Ok((info, Duration::ZERO)), world.now);
    world.observations.update_watch_list(None);
    assert!([198, 199].iter().all(|port| world.observations.servers.contains_key(&at(*port))));
}
