//! A write's reply waits until the replicas have the write.

use std::io::ErrorKind;
use std::time::Duration;

use rolecall_sandbox::{Client, Group, GroupOptions, Server, Writer, encode, text};
use rolecall_testkit::Authority;
use rolecall_testkit::usage::resident_bytes;
use serde_json::json;

use crate::support::stage::Stage;
use crate::support::tls::{Files, NAMES};
use crate::support::{Proxy, after, flags, read_to_close, say, until, wait_for_writes};

/// The proxy trusts its master for this down-after, even while the Sentinels are frozen.
fn patient(nodes: usize, node_config: &str) -> GroupOptions {
    let down_after = Duration::from_secs(60);
    GroupOptions { nodes, down_after, node_config: node_config.into(), ..Default::default() }
}

fn start(options: &GroupOptions, more: &str) -> (Group, Proxy) {
    let group = Group::start(options).unwrap();
    let proxy = Proxy::before_group(&group, more);
    wait_for_in_sync(&proxy, &group.nodes[1..]);
    (group, proxy)
}

#[track_caller]
fn wait_for_in_sync(proxy: &Proxy, replicas: &[Server]) {
    proxy.wait_for_status("those replicas to be in sync", |status| {
        let in_sync = status["clients"]["durability"]["in_sync"].as_array().unwrap();
        in_sync.len() == replicas.len() && replicas.iter().all(|it| in_sync.contains(&json!(it.address)))
    });
}

/// Without a word from the Sentinels, the proxy drops no replica, so its replies wait for as long as the test likes.
fn freeze_the_sentinels(group: &Group, proxy: &Proxy) {
    group.sentinels.iter().for_each(|sentinel| sentinel.process.freeze().unwrap());
    proxy.wait_for_status("silent Sentinels", |status| {
        status["sentinels"].as_array().unwrap().iter().all(|it| it["contact"] == "silent")
    });
}

/// The replica goes on answering, but hears nothing more from its master.
fn cut_link(replica: &Server) {
    assert_eq!(replica.run(&["CONFIG", "SET", "masterauth", "wrong"]).unwrap(), "OK");
    assert_eq!(replica.run(&["CONFIG", "SET", "masteruser", "nobody"]).unwrap(), "OK");
    replica.run(&["CLIENT", "KILL", "TYPE", "master"]).unwrap();
}

fn mend_link(replica: &Server) {
    for setting in ["masteruser", "masterauth"] {
        assert_eq!(replica.run(&["CONFIG", "SET", setting, ""]).unwrap(), "OK");
    }
}

fn has_input(client: &Client) -> bool {
    client.stream.set_nonblocking(true).unwrap();
    let peeked = client.stream.peek(&mut [0]);
    client.stream.set_nonblocking(false).unwrap();
    !peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

fn send(client: &mut Client, command: &str) {
    client.send(&command.split(' ').collect::<Vec<_>>()).unwrap();
}

/// The Sentinels must be frozen.
#[track_caller]
fn expect_a_write_to_wait(proxy: &Proxy, client: &mut Client, master: &Server, replica: &Server) {
    replica.process.freeze().unwrap();
    send(client, "INCR waited");
    until("the write to run", || master.run(&["EXISTS", "waited"]).unwrap() == "1");
    proxy.wait_for_probes(5);
    assert!(!has_input(client));
    replica.process.thaw().unwrap();
    assert_eq!(client.next_text().unwrap(), "1");
}

#[test]
fn every_kind_of_write_waits_for_every_replica_and_a_read_for_none() {
    let (group, proxy) = start(&patient(3, "rename-command INCRBY renamed\n"), "--share");
    let (master, large) = (&group.nodes[0], "x".repeat(1 << 20));
    master.run(&["MSET", "taken", "v", "plain", "p"]).unwrap();
    master.run(&["RPUSH", "large", &large]).unwrap();
    let mut reader = proxy.linked_client();
    let cases = [
        (proxy.client(), "SET k1 v", "OK"),
        (proxy.sharing_client(&[]), "SET k2 v", "OK"),
        (after(proxy.client(), &["HELLO 3"]), "INCR k3", "1"),
        (after(proxy.client(), &["MULTI", "INCR k4"]), "EXEC", "1"),
        (proxy.client(), "EVAL return(redis.call('incr','k5')) 0", "1"),
        (proxy.client(), "renamed k6 7", "7"),
        (proxy.client(), "GETDEL taken", "v"),
        (proxy.client(), "LPOP large", &large),
        (proxy.client(), "BLPOP jobs 0", "jobs job"),
    ];
    let mut pipeline = proxy.sharing_client(&[]);

    freeze_the_sentinels(&group, &proxy);
    group.nodes[2].process.freeze().unwrap();
    let cases = cases.map(|(mut client, command, reply)| {
        send(&mut client, command);
        (client, command, reply)
    });
    ["INCR k7", "GET k7", "INCR k7"].into_iter().for_each(|command| send(&mut pipeline, command));
    until("the client to block", || master.info("blocked_clients").unwrap() == "1");
    master.run(&["RPUSH", "jobs", "job"]).unwrap();
    until("the other replica to have every write", || {
        let exist = |keys: &str| say(&mut group.nodes[1].client().unwrap(), &format!("EXISTS {keys}"));
        exist("k1 k2 k3 k4 k5 k6 k7") == "7" && exist("taken large jobs") == "0"
    });
    assert_eq!(say(&mut reader, "GET plain"), "p");
    proxy.wait_for_probes(10);
    for (client, command, _) in &cases {
        assert!(!has_input(client), "{command} was answered");
    }
    assert!(!has_input(&pipeline));

    group.nodes[2].process.thaw().unwrap();
    for (mut client, command, reply) in cases {
        assert!(client.next_text().unwrap() == reply, "{command}");
    }
    assert_eq!([(); 3].map(|()| pipeline.next_text().unwrap()), ["1", "1", "2"]);
    assert!(proxy.metric("rolecall_reply_wait_seconds_total") > 0.0);
}

#[test]
fn a_reply_waits_over_tls_for_a_proxy_that_may_only_run_info() {
    let issued = Authority::costly().unwrap().issue(&NAMES).unwrap();
    let (files, config) = (Files::new(&issued), "user prober on >secret +info\n");
    let group = Group::start(&GroupOptions { tls: Some(issued), ..patient(2, config) }).unwrap();
    let mut command = crate::support::rolecall();
    command.env("ROLECALL_PASSWORD", "secret");
    let tls = format!("{} {} --sentinel-tls", files.listener_flags(), files.backend_flags());
    let proxy = Proxy::start_with(
        command,
        &format!("{} {tls} --username prober", flags("--sentinel", &group.sentinels)),
    );
    wait_for_in_sync(&proxy, &group.nodes[1..]);
    let mut client = after(proxy.client().secure(Some(&files.client())).unwrap(), &["SET k 1"]);

    freeze_the_sentinels(&group, &proxy);
    expect_a_write_to_wait(&proxy, &mut client, &group.nodes[0], &group.nodes[1]);
}

#[test]
fn a_reply_waits_also_after_the_password_of_the_probes_has_changed() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("password");
    std::fs::write(&file, "old").unwrap();
    let login = format!("--username prober --password-file {}", file.display());
    let options = patient(2, "user prober on >old >new +@all\n");
    let (group, proxy) = start(&GroupOptions { password: Some("secret".into()), ..options }, &login);
    let mut client = after(proxy.client(), &["AUTH secret", "SET k 1"]);

    std::fs::write(&file, "new").unwrap();
    proxy.wait_for_log("has changed, and is in force");
    proxy.wait_for_probes(5);
    freeze_the_sentinels(&group, &proxy);
    for node in &group.nodes {
        node.run(&["ACL", "SETUSER", "prober", "<old"]).unwrap();
        node.run(&["CLIENT", "KILL", "USER", "prober"]).unwrap();
    }
    assert_eq!(say(&mut client, "INCR k"), "2");
    expect_a_write_to_wait(&proxy, &mut client, &group.nodes[0], &group.nodes[1]);
}

#[test]
fn a_reply_waits_on_the_read_port_once_its_replica_has_been_promoted() {
    let stage = Stage::start(&patient(2, ""), 1);
    let (proxy, [old, new]) = (&stage.proxies[0], [0, 1].map(|it| &stage.group.nodes[it]));
    wait_for_in_sync(proxy, &stage.group.nodes[1..]);
    let mut client = Client::connect(proxy.read_address).unwrap();
    assert_eq!(client.info("run_id").unwrap(), new.info("run_id").unwrap());

    stage.switch_to(1);
    wait_for_in_sync(proxy, &stage.group.nodes[..1]);
    assert_eq!(say(&mut client, "SET k 1"), "OK");
    freeze_the_sentinels(&stage.group, proxy);
    expect_a_write_to_wait(proxy, &mut client, new, old);
}

#[test]
fn the_replies_behind_a_held_one_do_not_pile_up_in_the_proxy() {
    const READS: usize = 64;
    let (group, proxy) = start(&patient(2, ""), "--share");
    let value = "x".repeat(1 << 20);
    group.nodes[0].run(&["SET", "value", &value]).unwrap();
    let clients = [after(proxy.client(), &["WATCH other"]), proxy.sharing_client(&[])];
    freeze_the_sentinels(&group, &proxy);
    for (mut client, count) in clients.into_iter().zip(["1", "2"]) {
        let resident = || resident_bytes(proxy.process.id()).unwrap();
        let before = resident();
        group.nodes[1].process.freeze().unwrap();
        send(&mut client, "INCR k");
        until("the write to run", || group.nodes[0].run(&["GET", "k"]).is_ok_and(|it| it == count));
        proxy.wait_for_probes(2);
        client.write_all(&encode(&["GET", "value"]).repeat(READS)).unwrap();
        proxy.wait_for_probes(10);
        assert!(resident() < before + (8 << 20), "{} bytes, after {before}", resident());
        assert_eq!(proxy.metric("rolecall_shared_left_total"), 0.0);

        group.nodes[1].process.thaw().unwrap();
        assert_eq!(client.next_text().unwrap(), count);
        assert!((0..READS).all(|_| client.next_text().unwrap() == value));
    }
}

#[test]
fn a_master_that_is_cut_off_acknowledges_doomed_writes_only_with_async() {
    let (mut group, proxy) = start(&patient(3, ""), "");
    let eager = Proxy::before_group(&group, "--durability async");
    let (mut client, mut eager_client) = (proxy.linked_client(), eager.linked_client());

    freeze_the_sentinels(&group, &proxy);
    group.nodes[1..].iter().for_each(cut_link);
    assert_eq!(say(&mut eager_client, "SET eager v"), "OK");
    ["SET k v", "GET k"].into_iter().for_each(|command| send(&mut client, command));
    until("the write to run", || group.nodes[0].run(&["EXISTS", "k"]).unwrap() == "1");
    proxy.wait_for_probes(10);
    group.nodes[0].process.kill();

    assert_eq!(read_to_close(&mut client.stream), "");
    assert_eq!(proxy.metric("rolecall_connections_closed_total{reason=\"write_unconfirmed\"}"), 1.0);
    assert_eq!(group.nodes[1].run(&["EXISTS", "k", "eager"]).unwrap(), "0");
}

#[test]
fn a_reply_that_waits_until_the_hold_timeout_ends_in_a_close() {
    let (group, proxy) = start(&patient(2, ""), "--hold-timeout 500ms");
    let mut client = proxy.linked_client();
    freeze_the_sentinels(&group, &proxy);
    cut_link(&group.nodes[1]);
    send(&mut client, "INCR k");
    assert_eq!(read_to_close(&mut client.stream), "");
    assert_eq!(group.nodes[0].run(&["GET", "k"]).unwrap(), "1");
}

#[test]
fn a_master_that_has_copied_another_server_since_the_write_does_not_confirm_it() {
    let group = Group::start(&GroupOptions { nodes: 2, sentinels: 0, ..Default::default() }).unwrap();
    let ([master, replica], proxy) =
        ([0, 1].map(|it| &group.nodes[it]), Proxy::start(&flags("--backend", &group.nodes)));
    wait_for_in_sync(&proxy, &group.nodes[1..]);
    let mut client = proxy.client();
    send(&mut client, "BLMOVE jobs taken LEFT LEFT 0");
    until("the client to block", || master.info("blocked_clients").unwrap() == "1");

    proxy.process.freeze().unwrap();
    assert_eq!(replica.run(&["REPLICAOF", "NO", "ONE"]).unwrap(), "OK");
    master.run(&["RPUSH", "jobs", "job"]).unwrap();
    for (follower, leader) in [(master, replica), (replica, master)] {
        assert_eq!(leader.run(&["REPLICAOF", "NO", "ONE"]).unwrap(), "OK");
        follower.follow(leader).unwrap();
        until("the sync", || follower.info("master_link_status").is_ok_and(|it| it == "up"));
    }
    assert_eq!(master.run(&["EXISTS", "taken"]).unwrap(), "0");
    proxy.process.thaw().unwrap();

    assert_eq!(read_to_close(&mut client.stream), "");
    assert_eq!(say(&mut proxy.client(), "SET k v"), "OK");
}

#[test]
fn replicas_that_die_stall_or_lose_their_link_are_dropped_and_rejoin_with_no_error() {
    let (mut group, proxy) = start(&patient(3, ""), "");
    let writer = proxy.writer(None);
    let follow = group.nodes[0].replicaof();

    group.nodes[1].process.kill();
    wait_for_in_sync(&proxy, &group.nodes[2..]);
    group.nodes[2].process.freeze().unwrap();
    wait_for_in_sync(&proxy, &[]);
    wait_for_writes(&writer);
    assert_eq!(proxy.metric("rolecall_master_alone"), 1.0);
    proxy.wait_for_log("the master acknowledges writes alone");

    group.nodes[1].restart(&follow).unwrap();
    group.nodes[2].process.thaw().unwrap();
    wait_for_in_sync(&proxy, &group.nodes[1..]);
    group.nodes[1..].iter().for_each(cut_link);
    wait_for_in_sync(&proxy, &[]);
    wait_for_writes(&writer);

    group.nodes[1..].iter().for_each(mend_link);
    wait_for_in_sync(&proxy, &group.nodes[1..]);
    assert_eq!(writer.finish().first_failure, None);
    assert_eq!(
        [proxy.metric("rolecall_master_alone"), proxy.metric("rolecall_replicas_in_sync")],
        [0.0, 2.0]
    );
    assert!(proxy.metric("rolecall_master_alone_seconds_total") > 0.0);
}

#[test]
fn no_reply_waits_for_a_replica_that_sentinel_would_not_promote() {
    let (group, proxy) = start(&patient(3, ""), "");
    group.nodes[2].run(&["CONFIG", "SET", "replica-priority", "0"]).unwrap();
    wait_for_in_sync(&proxy, &group.nodes[1..2]);
    freeze_the_sentinels(&group, &proxy);
    group.nodes[2].process.freeze().unwrap();
    assert_eq!(say(&mut proxy.client(), "SET k v"), "OK");
}

#[test]
fn a_master_whose_only_replica_may_not_be_promoted_is_alone() {
    let (group, proxy) = start(&patient(2, ""), "");
    group.nodes[1].run(&["CONFIG", "SET", "replica-priority", "0"]).unwrap();
    wait_for_in_sync(&proxy, &[]);
    assert_eq!(proxy.metric("rolecall_master_alone"), 1.0);
}

#[test]
fn with_required_and_no_replica_reads_go_on_while_writes_are_held_and_then_refused() {
    let (group, proxy) = start(&patient(2, ""), "--durability Required --share");
    let hasty = Proxy::before_group(&group, "--durability Required --hold-timeout 300ms");
    let [mut reader, mut sharing_writer] = [(); 2].map(|()| proxy.sharing_client(&["SET k 1"]));
    let (mut writer, mut transaction) = (proxy.linked_client(), proxy.linked_client());

    group.nodes[1].process.freeze().unwrap();
    for proxy in [&proxy, &hasty] {
        until("the proxy to say so", || proxy.metric("rolecall_master_writable") == 0.0);
        assert_eq!(proxy.status()["writes"]["refusal"], "NoReplicaInSync");
    }
    [&mut writer, &mut sharing_writer].into_iter().for_each(|client| send(client, "INCR k"));
    ["MULTI", "INCR k", "EXEC"].into_iter().for_each(|command| send(&mut transaction, command));
    proxy.wait_for_held(3);
    ["GET k", "STRLEN k"].into_iter().for_each(|command| send(&mut reader, command));
    assert_eq!([(); 2].map(|()| reader.next_text().unwrap()), ["1", "1"]);
    let refusal = text(&hasty.client().call(&["INCR", "k"]).unwrap());
    assert!(refusal.starts_with("LOADING no replica in sync"), "{refusal}");
    assert_eq!(group.nodes[0].run(&["GET", "k"]).unwrap(), "1");

    group.nodes[1].process.thaw().unwrap();
    let mut counts = [&mut writer, &mut sharing_writer].map(|client| client.next_text().unwrap()).to_vec();
    counts.extend([(); 3].map(|()| transaction.next_text().unwrap()).into_iter().skip(2));
    counts.sort();
    assert_eq!(counts, ["2", "3", "4"]);
    assert_eq!(group.nodes[1].run(&["GET", "k"]).unwrap(), "4");
}

#[test]
fn the_durability_in_the_configuration_file_changes_under_open_connections() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("rolecall.toml");
    let edit = |text: &str| std::fs::write(&file, text).unwrap();
    edit("durability = 'Required'\n");
    let (group, proxy) = start(&patient(2, ""), &format!("--config {}", file.display()));
    let fixed = Proxy::before_group(&group, &format!("--config {} --durability Required", file.display()));
    let mode = |proxy: &Proxy| proxy.status()["clients"]["durability"]["mode"].clone();
    let mut client = proxy.linked_client();

    group.nodes[1].process.freeze().unwrap();
    until("writes to be held", || proxy.metric("rolecall_master_writable") == 0.0);
    send(&mut client, "INCR k");
    proxy.wait_for_held(1);
    edit("durability = 'Asinc'\n");
    proxy.wait_for_log("What it held before stays in force");
    edit("");
    proxy.wait_for_log("no longer sets durability");
    assert!(mode(&proxy) == "Required" && !has_input(&client));

    edit("\u{feff}# For now.\r\ndurability = 'Async'\r\n");
    assert_eq!(client.next_text().unwrap(), "1");
    edit("durability = 'Preferred'");
    until("the default to be back", || mode(&proxy) == "Preferred");
    assert_eq!(say(&mut client, "INCR k"), "2");
    assert_eq!(mode(&fixed), "Required");
}

#[test]
fn a_failover_by_hand_or_a_crash_under_load_loses_no_acknowledged_write() {
    let (mut group, proxy) = start(&GroupOptions::default(), "--share");
    let address = proxy.address;
    let writer =
        |index| Writer::start(&format!("ledger{index}"), Duration::ZERO, move || Client::connect(address));
    let writers: Vec<_> = (0..4).map(writer).collect();

    group.sentinels[0].run(&["SENTINEL", "FAILOVER", rolecall_sandbox::MASTER_NAME]).unwrap();
    let second = crate::support::successor(&proxy, &group, 0);
    writers.iter().for_each(wait_for_writes);
    // Sentinel takes 8 s to demote the old master, and would promote it meanwhile.
    group.nodes[0].process.kill();
    wait_for_in_sync(&proxy, std::slice::from_ref(&group.nodes[3 - second]));
    until("Sentinel to finish", || {
        group.sentinels.iter().all(|it| {
            let master = it.run(&["SENTINEL", "MASTER", rolecall_sandbox::MASTER_NAME]).unwrap();
            master.contains(&format!("port {} ", group.nodes[second].address.port()))
        })
    });
    group.nodes[second].process.kill();
    proxy.wait_for_master(&group.nodes[3 - second]);
    writers.iter().for_each(wait_for_writes);

    for ledger in writers.into_iter().map(Writer::finish) {
        let audit = ledger.audit(&mut group.nodes[3 - second].client().unwrap()).unwrap();
        assert_eq!((audit.lost.len(), audit.doubled), (0, 0), "{audit:?}");
    }
}
