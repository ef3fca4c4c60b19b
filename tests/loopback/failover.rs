//! The proxy follows real failovers.

use std::time::{Duration, Instant};

use rolecall_sandbox::{Client, Group, GroupOptions, MASTER_NAME, encode};
use rolecall_testkit::ask_sentinel;

use crate::support::stage::Stage;
use crate::support::{Proxy, flags, has_seen, read_to_close, redis, successor, until, wait_for_writes};

fn group() -> Group {
    Group::start(&GroupOptions::default()).unwrap()
}

/// Sentinel is not told of a fault while a test freezes processes on purpose.
fn patient_group() -> Group {
    Group::start(&GroupOptions { down_after: Duration::from_secs(60), ..Default::default() }).unwrap()
}

/// A subscriber, one in a transaction, and one that is blocked.
fn busy_clients(proxy: &Proxy, group: &Group) -> [Client; 3] {
    let mut clients = [(); 3].map(|()| proxy.linked_client());
    clients[0].run(&["SUBSCRIBE", "news"]).unwrap();
    clients[1].run(&["MULTI"]).unwrap();
    clients[2].send(&["BLPOP", "queue", "0"]).unwrap();
    until("BLPOP to block", || group.nodes[0].info("blocked_clients").unwrap() == "1");
    clients
}

#[test]
fn writes_resume_after_the_master_is_killed() {
    let mut group = group();
    let proxy = Proxy::before_group(&group, "");
    let writer = proxy.writer(None);

    group.nodes[0].process.kill();
    let master = &group.nodes[successor(&proxy, &group, 0)];
    wait_for_writes(&writer);

    let ledger = writer.finish();
    assert_eq!(ledger.audit(&mut master.client().unwrap()).unwrap().doubled, 0);
    // One on the old connection, and perhaps one that connected as Redis was dying. The next was held.
    assert!(ledger.failed() <= 2, "{} failed", ledger.failed());
    assert_eq!(proxy.metric("rolecall_master_changes_total"), 1.0);
    assert!(proxy.metric("rolecall_without_master_seconds_total") > 1.0);
    proxy.wait_for_log(&format!(
        "master changed master={} previous={} reason=",
        master.address, group.nodes[0].address
    ));
}

#[test]
fn busy_connections_to_a_frozen_master_close_when_it_is_replaced() {
    let group = group();
    let proxy = Proxy::before_group(&group, "");
    let writer = proxy.writer(None);
    let mut clients = busy_clients(&proxy, &group);

    group.nodes[0].process.freeze().unwrap();
    let master = &group.nodes[successor(&proxy, &group, 0)];
    for client in &mut clients {
        assert_eq!(read_to_close(&mut client.stream), "");
    }
    wait_for_writes(&writer);
    assert_eq!(writer.finish().audit(&mut master.client().unwrap()).unwrap().doubled, 0);
}

#[test]
fn a_frozen_master_delays_no_other_probe_is_left_in_time_and_gets_nothing_when_it_thaws() {
    // A lone Sentinel cannot split its vote.
    let options =
        GroupOptions { nodes: 2, sentinels: 1, down_after: Duration::from_secs(5), ..Default::default() };
    let group = Group::start(&options).unwrap();
    let (proxy, [old, new]) = (Proxy::before_group(&group, ""), [&group.nodes[0], &group.nodes[1]]);
    let (mut idle, mut busy) = (proxy.linked_client(), busy_clients(&proxy, &group));

    old.process.freeze().unwrap();
    let frozen_at = Instant::now();
    // Were they made in turn, each would have to outwait the master's.
    proxy.wait_for_probes(20);
    assert_eq!(new.info("role").unwrap(), "slave");
    busy.iter_mut().for_each(|client| assert_eq!(read_to_close(&mut client.stream), ""));
    idle.run(&["SET", "k", "v"]).unwrap();
    assert!(frozen_at.elapsed() < options.down_after + Duration::from_secs(5));

    old.process.thaw().unwrap();
    proxy.wait_for_probes(20);
    for client in [&mut idle, &mut proxy.client()] {
        client.run(&["ECHO", "knock"]).unwrap();
    }
    assert!(has_seen(new, "echo") && !has_seen(old, "echo"));
}

#[test]
fn a_forced_failover_sends_at_most_250_ms_of_writes_to_the_old_master() {
    let group = group();
    let proxy = Proxy::before_group(&group, "");
    let writer = proxy.writer(None);

    group.sentinels[0].run(&["SENTINEL", "FAILOVER", MASTER_NAME]).unwrap();
    let master = &group.nodes[successor(&proxy, &group, 0)];
    until("Sentinel to finish", || {
        group
            .sentinels
            .iter()
            .all(|sentinel| ask_sentinel(&mut sentinel.client().unwrap()).unwrap() == master.address)
    });
    wait_for_writes(&writer);

    let audit = writer.finish().audit(&mut master.client().unwrap()).unwrap();
    assert_eq!((audit.lost.len(), audit.doubled), (0, 0), "{audit:?}");
    assert_eq!(proxy.metric("rolecall_master_changes_total"), 1.0);
}

#[test]
fn it_follows_a_promotion_that_no_majority_has_heard_of() {
    let group = patient_group();
    let proxy = Proxy::before_group(&group, "");
    group.sentinels[1..].iter().for_each(|sentinel| sentinel.process.freeze().unwrap());

    group.sentinels[0].run(&["SENTINEL", "FAILOVER", MASTER_NAME]).unwrap();
    let master = &group.nodes[successor(&proxy, &group, 0)];
    proxy.client().run(&["SET", "k", "new"]).unwrap();
    assert_eq!(master.run(&["GET", "k"]).unwrap(), "new");
    proxy.wait_for_log("a Sentinel promoted it");
}

#[test]
fn losing_the_sentinels_stops_nothing_until_the_replicas_are_lost_too() {
    let group = group();
    let proxy = Proxy::before_group(&group, "");
    let mut client = proxy.linked_client();

    group.sentinels.iter().for_each(|sentinel| sentinel.process.freeze().unwrap());
    proxy.wait_for_status("the replicas to vouch", |status| {
        status["reason"].as_str().unwrap().contains("every replica follows")
    });
    client.run(&["SET", "k", "1"]).unwrap();

    group.nodes[1..].iter().for_each(|replica| replica.process.freeze().unwrap());
    proxy.wait_for_no_master("no majority");
    client.send(&["INCR", "k"]).unwrap();
    proxy.wait_for_held(1);
    assert_eq!(group.nodes[0].run(&["GET", "k"]).unwrap(), "1");

    group.sentinels.iter().for_each(|sentinel| sentinel.process.thaw().unwrap());
    assert_eq!(client.next_text().unwrap(), "2");
}

#[test]
fn without_sentinels_it_follows_a_promotion_by_hand() {
    let group = Group::start(&GroupOptions { sentinels: 0, ..Default::default() }).unwrap();
    let proxy = Proxy::start(&flags("--backend", &group.nodes));
    let (mut client, busy) = (proxy.linked_client(), busy_clients(&proxy, &group));

    group.nodes[2].run(&["REPLICAOF", "NO", "ONE"]).unwrap();
    proxy.wait_for_master(&group.nodes[2]);
    // The old master lives on, and closes none of them.
    busy.into_iter().for_each(|mut client| assert_eq!(read_to_close(&mut client.stream), ""));
    assert_eq!(client.info("run_id").unwrap(), group.nodes[2].info("run_id").unwrap());
    proxy.wait_for_log("promoted from the history of the other");
}

#[test]
fn a_demoted_master_loses_its_clients_although_it_kills_none() {
    let (master, elsewhere) = (redis(""), redis(""));
    let proxy = Proxy::before(&master, "--hold-timeout 100ms");
    let mut client = proxy.linked_client();
    master.follow(&elsewhere).unwrap();
    proxy.wait_for_no_master("no backend that answers says role:master");
    client.send(&["GET", "k"]).unwrap();
    assert!(read_to_close(&mut client.stream).starts_with("-LOADING no master"));
}

#[test]
fn every_kind_of_connection_leaves_a_demoted_master_at_the_next_probe_and_no_write_is_doubled() {
    let group = Group::start(&GroupOptions { nodes: 2, sentinels: 0, ..Default::default() }).unwrap();
    let (proxy, [old, new]) =
        (Proxy::start(&flags("--backend", &group.nodes)), [&group.nodes[0], &group.nodes[1]]);
    let (mut pooled, writer) = (proxy.linked_client(), proxy.writer(None));
    let [subscriber, in_transaction, mut blocked] = busy_clients(&proxy, &group);

    old.follow(&redis("")).unwrap();
    // One round may have been under way.
    proxy.wait_for_probes(6);
    assert!(proxy.status()["master"].is_null());
    for mut client in [subscriber, in_transaction] {
        assert_eq!(read_to_close(&mut client.stream), "");
    }
    // Redis itself ends the wait.
    assert!(blocked.next_text().is_err());

    new.run(&["REPLICAOF", "NO", "ONE"]).unwrap();
    assert_eq!(pooled.info("run_id").unwrap(), new.info("run_id").unwrap());
    wait_for_writes(&writer);
    assert_eq!(writer.finish().audit(&mut new.client().unwrap()).unwrap().doubled, 0);
}

#[test]
fn a_killed_probe_connection_disturbs_no_client() {
    let master = redis("user probe on >pw +info");
    let mut command = crate::support::rolecall();
    command.env("ROLECALL_PASSWORD", "pw");
    let proxy = Proxy::start_with(command, &format!("--backend {} --username probe", master.address));
    let mut client = proxy.linked_client();
    for _ in 0..5 {
        until("a probe to kill", || client.run(&["CLIENT", "KILL", "USER", "probe"]).unwrap() == "2");
        proxy.wait_for_probes(2);
    }
    assert_eq!(proxy.metric("rolecall_master_changes_total"), 0.0);
}

#[test]
fn a_script_that_hangs_the_master_can_be_killed_through_the_proxy() {
    let master = redis("lua-time-limit 500");
    let proxy = Proxy::before(&master, "");
    let mut runner = proxy.linked_client();
    runner.send(&["EVAL", "while true do end", "0"]).unwrap();
    proxy.wait_for_status("a busy master", |status| status["nodes"][0]["contact"] == "busy");
    assert_eq!(proxy.client().run(&["SCRIPT", "KILL"]).unwrap(), "OK");
    assert!(rolecall_sandbox::text(&runner.receive().unwrap()).contains("killed"));
}

#[test]
fn a_busy_master_that_sentinels_watch_gets_a_script_kill_but_not_the_writes_around_it() {
    let node_config = "lua-time-limit 100".into();
    let (down_after, password) = (Duration::from_secs(60), Some("secret".into()));
    let options =
        GroupOptions { nodes: 1, sentinels: 1, down_after, password, node_config, ..Default::default() };
    let stage = Stage::start_with(&options, 1, "--share");
    let proxy = &stage.proxies[0];
    for is_sharing in [false, true] {
        let (mut runner, mut writer) = (stage.client(), stage.client());
        let sharer = is_sharing.then(|| proxy.sharing_client(&["AUTH secret"]));
        runner.send(&["EVAL", "while true do end", "0"]).unwrap();
        proxy.wait_for_status("a busy master", |status| status["nodes"][0]["contact"] == "busy");
        writer.send(&["SET", "k", "v"]).unwrap();

        let mut killer = sharer.unwrap_or_else(|| stage.client());
        killer.write_all(&[encode(&["SCRIPT", "KILL"]), encode(&["ECHO", "next"])].concat()).unwrap();
        assert_eq!([(); 2].map(|()| killer.next_text().unwrap()), ["OK", "next"]);
        assert_eq!(writer.next_text().unwrap(), "OK");
    }
}

#[test]
fn the_end_of_a_script_releases_nothing_to_a_master_that_the_sentinels_go_on_to_replace() {
    let (node_config, down_after) = ("lua-time-limit 100".into(), Duration::from_secs(3));
    let options = GroupOptions { nodes: 2, sentinels: 1, down_after, node_config, ..Default::default() };
    let group = Group::start(&options).unwrap();
    let (proxy, [old, new]) = (Proxy::before_group(&group, ""), [&group.nodes[0], &group.nodes[1]]);
    let (mut runner, mut client) = (proxy.linked_client(), proxy.linked_client());
    // The Sentinel then does not hear the master after the script either, which makes the failover certain.
    old.run(&["ACL", "SETUSER", "default", "-ping"]).unwrap();
    runner.send(&["EVAL", "while true do end", "0"]).unwrap();
    until("half of down-after to pass", || {
        let record = group.sentinels[0].run(&["SENTINEL", "MASTER", MASTER_NAME]).unwrap();
        let waited = record.split(' ').skip_while(|word| *word != "last-ping-sent").nth(1);
        waited.unwrap().parse::<u64>().unwrap() > 1500
    });

    old.client().unwrap().call(&["SCRIPT", "KILL"]).unwrap();
    until("the script to end", || old.info("run_id").is_ok());
    assert_eq!(client.run(&["ECHO", "knock"]).unwrap(), "knock");
    assert!(has_seen(new, "echo") && !has_seen(old, "echo"));
}
