//! The proxy and the master run on, and lose touch with other servers.

use std::time::{Duration, Instant};

use rolecall_sandbox::{Group, GroupOptions, MASTER_NAME};

use crate::support::{Proxy, until, wait_for_writes};

#[test]
fn losing_the_replicas_stops_nothing() {
    let group = Group::start(&GroupOptions::default()).unwrap();
    let proxy = Proxy::before_group(&group, "");
    let writer = proxy.writer(None);

    group.nodes[1..].iter().for_each(|replica| replica.process.freeze().unwrap());
    until("down-after to pass", || {
        let replicas = group.sentinels[0].run(&["SENTINEL", "REPLICAS", MASTER_NAME]).unwrap();
        replicas.matches("flags s_down").count() == 2
    });
    wait_for_writes(&writer);
    assert_eq!(writer.finish().first_failure, None);
    assert_eq!(proxy.metric("rolecall_master_changes_total"), 0.0);
}

/// Leaves the master unconfirmed, until the replica thaws or down-after passes.
fn freeze_the_sentinels_and_then_a_replica(group: &Group, proxy: &Proxy) {
    group.sentinels.iter().for_each(|sentinel| sentinel.process.freeze().unwrap());
    proxy.wait_for_status("the replicas to vouch", |status| {
        status["reason"].as_str().unwrap().contains("every replica follows")
    });
    group.nodes[1].process.freeze().unwrap();
    proxy.wait_for_status("doubt", |status| status["master"]["health"] != "serving");
}

#[test]
fn with_the_sentinels_away_a_replica_that_stalls_stops_every_client_and_closes_none() {
    let group =
        Group::start(&GroupOptions { down_after: Duration::from_secs(5), ..Default::default() }).unwrap();
    let proxy = Proxy::before_group(&group, "");
    let (mut in_transaction, mut idle) = (proxy.linked_client(), proxy.linked_client());
    // The proxy cannot tell when this one has nothing in flight.
    let mut opaque = proxy.linked_client();
    opaque.run(&["CLIENT", "REPLY", "ON"]).unwrap();
    in_transaction.run(&["MULTI"]).unwrap();
    in_transaction.run(&["INCR", "k"]).unwrap();

    freeze_the_sentinels_and_then_a_replica(&group, &proxy);
    opaque.send(&["INCR", "unseen"]).unwrap();
    idle.send(&["INCR", "other"]).unwrap();
    proxy.wait_for_held(1);
    assert_eq!(group.nodes[0].run(&["EXISTS", "unseen", "other"]).unwrap(), "0");
    group.nodes[1].process.thaw().unwrap();
    assert_eq!([idle.next_text().unwrap(), opaque.next_text().unwrap()], ["1", "1"]);
    assert_eq!(in_transaction.run(&["EXEC"]).unwrap(), "1");
}

#[test]
fn blocked_clients_that_close_while_the_master_is_unconfirmed_take_no_element() {
    let group =
        Group::start(&GroupOptions { down_after: Duration::from_secs(5), ..Default::default() }).unwrap();
    let proxy = Proxy::before_group(&group, "");
    let [mut stays, mut plain, mut opaque, mut talkative] = [(); 4].map(|()| proxy.linked_client());
    opaque.run(&["CLIENT", "REPLY", "ON"]).unwrap();
    for client in [&mut plain, &mut opaque, &mut talkative, &mut stays] {
        client.send(&["BLPOP", "queue", "0"]).unwrap();
    }
    let blocked = || group.nodes[0].info("blocked_clients").unwrap();
    until("all to block", || blocked() == "4");

    freeze_the_sentinels_and_then_a_replica(&group, &proxy);
    talkative.send(&["PING"]).unwrap();
    stays.send(&["PING"]).unwrap();
    drop((plain, opaque, talkative));
    until("the closes to reach Redis", || blocked() == "1");
    group.nodes[0].run(&["RPUSH", "queue", "one", "two"]).unwrap();
    group.nodes[1].process.thaw().unwrap();
    assert_eq!([(); 2].map(|()| stays.next_text().unwrap()), ["queue one", "PONG"]);
    assert_eq!(group.nodes[0].run(&["LLEN", "queue"]).unwrap(), "1");
}

#[test]
fn a_master_that_is_back_for_the_proxy_gets_no_write_until_the_sentinels_hear_it() {
    let group =
        Group::start(&GroupOptions { down_after: Duration::from_secs(10), ..Default::default() }).unwrap();
    let (proxy, master) = (Proxy::before_group(&group, ""), &group.nodes[0]);
    let mut client = proxy.linked_client();
    // As after a partition, when their pings wait in TCP's backoff and the proxy has dialled anew.
    master.run(&["ACL", "SETUSER", "default", "-ping"]).unwrap();
    master.process.freeze().unwrap();
    proxy.wait_for_status("a long silence", |status| status["seconds_without_master"].as_f64() > Some(2.5));
    client.send(&["INCR", "k"]).unwrap();
    master.process.thaw().unwrap();
    proxy.wait_for_status("its answer", |status| status["master"]["health"] != "suspect");
    assert_eq!(master.run(&["EXISTS", "k"]).unwrap(), "0");
    proxy.wait_for_status("doubt", |status| status["master"]["health"] == "unconfirmed");

    master.run(&["ACL", "SETUSER", "default", "+ping"]).unwrap();
    assert_eq!(client.next_text().unwrap(), "1");
}

#[test]
fn after_a_partition_replicas_that_are_back_before_the_sentinels_release_no_write_at_once() {
    let group = Group::start(&GroupOptions::default()).unwrap();
    let proxy = Proxy::before_group(&group, "");
    let mut client = proxy.linked_client();
    let replicas = &group.nodes[1..];
    group.sentinels.iter().chain(replicas).for_each(|server| server.process.freeze().unwrap());
    proxy.wait_for_no_master("no majority");
    client.send(&["INCR", "k"]).unwrap();
    proxy.wait_for_held(1);

    replicas.iter().for_each(|replica| replica.process.thaw().unwrap());
    proxy.wait_for_no_master("may yet replace it");
    assert_eq!(group.nodes[0].run(&["EXISTS", "k"]).unwrap(), "0");
    // The Sentinels stay away, so the wait runs out.
    assert_eq!(client.next_text().unwrap(), "1");
}

#[test]
fn with_async_min_replicas_to_write_ends_doomed_writes_before_down_after_does() {
    let node_config = "min-replicas-to-write 1\nmin-replicas-max-lag 2".into();
    let options = GroupOptions { down_after: Duration::from_secs(600), node_config, ..Default::default() };
    let group = Group::start(&options).unwrap();
    let proxy = Proxy::before_group(&group, "--durability Async");
    let mut client = proxy.linked_client();
    until("a write", || client.run(&["INCR", "k"]).is_ok());

    group.sentinels.iter().chain(&group.nodes[1..]).for_each(|server| server.process.freeze().unwrap());
    let cut_at = Instant::now();
    until("a refusal", || client.run(&["INCR", "k"]).is_err_and(|it| it.to_string().contains("NOREPLICAS")));
    let doomed_for = cut_at.elapsed();
    println!("With a lag of 2 s allowed, writes were acknowledged for {doomed_for:.1?} after the cut");
    // Redis counts the lag in whole seconds, once a second.
    assert!(doomed_for < Duration::from_secs(2 + 3));
}
