//! These tests run `--share` with clients that misbehave, and with masters that fail.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use rolecall_sandbox::{Client, Group, GroupOptions, Server, encode};
use rolecall_testkit::usage::resident_bytes;

use crate::support::stage::{Stage, with_sentinels};
use crate::support::{Proxy, after, has_seen, read_to_close, redis, say, successor, until, wait_for_writes};

/// This is more than the proxy and the kernel keep for one client.
const HUGE: usize = 60 << 20;

fn two_sharing_clients() -> (Server, Proxy, Client, Client) {
    let server = redis("");
    let proxy = Proxy::before(&server, "--share --threads 1");
    let (first, second) = (proxy.sharing_client(&[]), proxy.sharing_client(&[]));
    (server, proxy, first, second)
}

fn store_huge(server: &Server) {
    server.run(&["SETRANGE", "huge", &(HUGE - 1).to_string(), "x"]).unwrap();
}

/// Returns once the proxy has passed the command on.
fn send_through(proxy: &Proxy, client: &mut Client, words: &[&str]) {
    let sent = || proxy.metric("rolecall_bytes_total{direction=\"request\",method=\"copied\"}");
    let before = sent();
    client.send(words).unwrap();
    until("the proxy to pass it on", || sent() > before);
}

/// Discards that many bytes, without the copies that a [`Client`] makes.
fn skip(client: &mut Client, bytes: usize) {
    let skipped = std::io::copy(&mut (&client.stream).take(bytes as u64), &mut std::io::sink()).unwrap();
    assert_eq!(skipped, bytes as u64);
}

#[test]
fn a_malformed_frame_gets_redis_own_answer_and_harms_nobody_else() {
    let (server, proxy, _, mut other) = two_sharing_clients();
    let frames: [&[u8]; 5] = [
        b"*x\r\n",
        b"*1\r\n:1\r\n",
        b"*2\r\n$3\r\nGET\r\n$-5\r\n",
        b"*1\r\n$999999999999\r\n",
        b"GET \"k\r\n",
    ];
    for frame in frames {
        let answers = [proxy.sharing_client(&[]), server.client().unwrap()].map(|mut client| {
            client.stream.write_all(&[&encode(&["ECHO", "first"]), frame].concat()).unwrap();
            read_to_close(&mut client.stream)
        });
        assert!(answers[0] == answers[1] && answers[0].contains("Protocol error"), "{answers:?}");
        assert_eq!(say(&mut other, "ECHO mine"), "mine");
    }
}

#[test]
fn a_script_error_that_redis_sends_as_two_replies_reaches_only_its_client() {
    let (server, proxy, mut scripter, mut other) = two_sharing_clients();
    server.run(&["CLIENT", "PAUSE", "600000", "WRITE"]).unwrap();
    scripter.send(&["EVAL", "error(redis.error_reply(ARGV[1]))", "0", "a\r\n+b"]).unwrap();
    until("the script to arrive", || server.info("blocked_clients").unwrap() == "1");
    send_through(&proxy, &mut other, &["ECHO", "mine"]);
    server.run(&["CLIENT", "UNPAUSE"]).unwrap();
    assert_eq!(other.next_text().unwrap(), "mine");
}

#[test]
fn an_idle_client_outlives_a_shared_connection_that_redis_closes_over_anothers_reply() {
    let (server, _proxy, mut greedy, mut idle) = two_sharing_clients();
    store_huge(&server);
    server.run(&["CONFIG", "SET", "client-output-buffer-limit", "normal 1mb 0 0"]).unwrap();
    // Valkey 9 sends the reply to a GET without copying it, and may finish before it checks the limit.
    greedy.send(&["GETRANGE", "huge", "0", "-1"]).unwrap();
    assert!(read_to_close(&mut greedy.stream).len() < HUGE);
    assert_eq!(say(&mut idle, "PING"), "PONG");
}

fn close_shared_connections(server: &Server, proxy: &Proxy) {
    server.run(&["CLIENT", "KILL", "USER", "ann"]).unwrap();
    until("the proxy to notice", || proxy.metric("rolecall_shared_clients") == 0.0);
}

#[test]
fn while_the_proxy_diagnoses_a_closed_connection_a_client_may_give_up_or_log_in_again() {
    let server = redis("user ann on >her ~* &* +@all\n");
    let proxy = Proxy::before(&server, "--share --suspect-after 2s");
    let [mut gives_up, mut stays] = [(); 2].map(|()| proxy.sharing_client(&["AUTH ann her"]));
    server.run(&["ACL", "SETUSER", "ann", ">new"]).unwrap();
    // The diagnosis lasts only until a probe is answered, so the server answers none meanwhile.
    after(server.client().unwrap(), &["MULTI", "CLIENT KILL USER ann", "CLIENT PAUSE 1500 ALL", "EXEC"]);
    until("the proxy to notice", || proxy.metric("rolecall_shared_clients") == 0.0);
    gives_up.send(&["INCR", "n"]).unwrap();
    gives_up.stream.shutdown(Shutdown::Write).unwrap();
    assert!(read_to_close(&mut gives_up.stream).starts_with("-LOADING"));
    assert!(!has_seen(&server, "incr"));

    server.run(&["ACL", "SETUSER", "ann", "<her"]).unwrap();
    assert_eq!(say(&mut stays, "AUTH ann new"), "OK");
}

#[test]
fn wait_is_refused_to_a_client_that_slept_through_a_failover_and_the_masters_return() {
    let node_config = "user ann on >her ~* &* +@all\n".into();
    let stage = Stage::start_with(&GroupOptions { nodes: 2, node_config, ..with_sentinels(0) }, 1, "--share");
    let (nodes, proxy) = (&stage.group.nodes, &stage.proxies[0]);
    let mut sleeper = proxy.sharing_client(&["AUTH ann her", "SET k v"]);
    close_shared_connections(&nodes[0], proxy);
    proxy.wait_for_probes(12);
    nodes[1].run(&["REPLICAOF", "NO", "ONE"]).unwrap();
    nodes[0].follow(&nodes[1]).unwrap();
    proxy.wait_for_master(&nodes[1]);
    assert_eq!(stage.master(), 1);
    nodes[0].run(&["REPLICAOF", "NO", "ONE"]).unwrap();
    nodes[1].follow(&nodes[0]).unwrap();
    proxy.wait_for_master(&nodes[0]);
    assert!(say(&mut sleeper, "WAIT 0 0").starts_with("UNBLOCKED the master has changed"));
}

#[test]
fn a_client_that_has_written_can_end_a_pause_and_outlasts_a_busy_script() {
    let (server, proxy, mut pauser, _) = two_sharing_clients();
    let mut patient = proxy.sharing_client(&["SELECT 1", "SET k v"]);
    say(&mut pauser, "SET k v");
    server.run(&["CLIENT", "PAUSE", "600000", "WRITE"]).unwrap();
    assert_eq!(say(&mut pauser, "CLIENT UNPAUSE"), "OK");

    let mut scripter = after(server.client().unwrap(), &["CONFIG SET lua-time-limit 10"]);
    scripter.send(&["EVAL", "while true do end", "0"]).unwrap();
    until("the script", || server.run(&["PING"]).is_err());
    patient.send(&["MULTI"]).unwrap();
    until("a second try", || proxy.metric("rolecall_dial_failures_total") >= 2.0);
    server.run(&["SCRIPT", "KILL"]).unwrap();
    assert_eq!(patient.next_text().unwrap(), "OK");
}

#[test]
fn a_value_too_large_to_hold_outlasts_a_stall() {
    let (server, proxy, mut client, _) = two_sharing_clients();
    server.process.freeze().unwrap();
    proxy.wait_for_status("suspicion", |status| status["master"]["health"] == "suspect");
    let writer = std::thread::spawn(move || client.run(&["SET", "k", &"x".repeat(HUGE / 2)]).unwrap());
    let memory = resident_bytes(proxy.process.id()).unwrap();
    until("the hold to fill", || resident_bytes(proxy.process.id()).unwrap() > memory + (15 << 20));
    proxy.wait_for_held(1);
    server.process.thaw().unwrap();
    assert_eq!(writer.join().unwrap(), "OK");
}

#[test]
fn half_a_command_waits_in_the_proxy_and_is_dropped_with_its_client() {
    let (server, proxy, mut slow, mut other) = two_sharing_clients();
    for byte in encode(&["SET", "k", "v"]) {
        assert_eq!(say(&mut other, "GET k"), "");
        slow.stream.write_all(&[byte]).unwrap();
    }
    assert_eq!(slow.next_text().unwrap(), "OK");

    let append = encode(&["APPEND", "k", "more"]);
    slow.stream.write_all(&[&encode(&["PING"]), &append[..append.len() - 1]].concat()).unwrap();
    slow.stream.shutdown(Shutdown::Write).unwrap();
    assert_eq!(read_to_close(&mut slow.stream), "+PONG\r\n");
    assert_eq!(say(&mut other, "GET k"), "v");
    assert!(!has_seen(&server, "append"));
    assert_eq!(proxy.metric("rolecall_shared_left_total"), 0.0);
}

#[test]
fn the_replies_of_a_client_that_has_gone_reach_nobody_and_its_commands_run() {
    let (server, proxy, mut gone, mut other) = two_sharing_clients();
    server.run(&["CLIENT", "PAUSE", "600000", "WRITE"]).unwrap();
    gone.stream.write_all(&encode(&["INCR", "n"]).repeat(3)).unwrap();
    until("the command to arrive", || server.info("blocked_clients").unwrap() == "1");
    // The client resets, since an ordinary close looks like a half-close.
    rustix::net::sockopt::set_socket_linger(&gone.stream, Some(Duration::ZERO)).unwrap();
    drop(gone);
    until("it to go", || proxy.metric("rolecall_shared_clients") == 1.0);
    other.send(&["GET", "n"]).unwrap();
    server.run(&["CLIENT", "UNPAUSE"]).unwrap();
    assert_eq!(other.next_text().unwrap(), "3");
    assert_eq!(say(&mut other, "ECHO mine"), "mine");
}

#[test]
fn a_client_may_write_everything_before_it_reads_anything() {
    let (_server, _proxy, mut bulk, mut other) = two_sharing_clients();
    let (value, count) = ("x".repeat(8_000), 3_000);
    let echo = encode(&["ECHO", &value]);
    for index in 0..count {
        bulk.stream.write_all(&echo).unwrap();
        if index % 100 == 0 {
            assert_eq!(say(&mut other, "ECHO mine"), "mine");
        }
    }
    (0..count).for_each(|_| assert!(bulk.next_text().unwrap() == value));
    assert_eq!(say(&mut bulk, "PING"), "PONG");
}

#[test]
fn a_client_may_write_everything_first_behind_more_replies_than_the_proxy_keeps() {
    let (server, _proxy, mut bulk, _) = two_sharing_clients();
    store_huge(&server);
    let (set, count) = (encode(&["SET", "k", &"x".repeat(1_000)]), 14_000);
    bulk.stream.write_all(&[encode(&["GET", "huge"]), set.repeat(count)].concat()).unwrap();
    skip(&mut bulk, format!("${HUGE}\r\n\r\n").len() + HUGE + "+OK\r\n".len() * count);
    assert_eq!(say(&mut bulk, "PING"), "PONG");
}

#[test]
fn while_unread_replies_fill_the_budget_clients_use_connections_of_their_own() {
    let (server, proxy, mut non_reader, _) = two_sharing_clients();
    let (mut other_non_reader, mut other) =
        (proxy.sharing_client(&["SELECT 1"]), proxy.sharing_client(&["SELECT 2"]));
    store_huge(&server);
    server.run(&["COPY", "huge", "huge", "DB", "1"]).unwrap();
    [&mut non_reader, &mut other_non_reader]
        .into_iter()
        .for_each(|client| client.send(&["GET", "huge"]).unwrap());
    until("both to stall", || proxy.process.log().matches("does not read its replies").count() == 2);
    assert_eq!(say(&mut other, "PING"), "PONG");
    assert_eq!(proxy.metric("rolecall_shared_left_total"), 1.0);
}

#[test]
fn a_huge_reply_waits_for_its_client_while_the_others_go_another_way() {
    let (server, proxy, mut slow, mut other) = two_sharing_clients();
    store_huge(&server);
    let memory = resident_bytes(proxy.process.id()).unwrap();
    let grown = || resident_bytes(proxy.process.id()).unwrap().saturating_sub(memory);
    slow.send(&["GET", "huge"]).unwrap();
    proxy.wait_for_log("a client does not read its replies");
    assert_eq!(say(&mut other, "ECHO mine"), "mine");
    assert!(grown() < 40 << 20, "it has grown by {}", grown());
    skip(&mut slow, format!("${HUGE}\r\n\r\n").len() + HUGE);
    assert_eq!(say(&mut slow, "ECHO next"), "next");
}

#[test]
fn a_client_that_leaves_a_huge_reply_unread_in_front_of_anothers_is_closed() {
    let (server, proxy, mut non_reader, mut other) = two_sharing_clients();
    store_huge(&server);
    server.run(&["CLIENT", "PAUSE", "600000", "WRITE"]).unwrap();
    non_reader.stream.write_all(&[encode(&["INCR", "n"]), encode(&["GET", "huge"])].concat()).unwrap();
    until("the command to arrive", || server.info("blocked_clients").unwrap() == "1");
    send_through(&proxy, &mut other, &["ECHO", "mine"]);
    server.run(&["CLIENT", "UNPAUSE"]).unwrap();
    assert_eq!(other.next_text().unwrap(), "mine");
    until("the close", || proxy.metric("rolecall_connections_closed_total{reason=\"too_slow\"}") == 1.0);
    assert!(read_to_close(&mut non_reader.stream).len() < HUGE);
}

#[test]
fn when_the_master_is_replaced_only_clients_with_a_command_in_flight_are_closed() {
    let group = Group::start(&GroupOptions::default()).unwrap();
    let proxy = Proxy::before_group(&group, "--share --threads 1");
    let [mut busy, mut idle, mut held, mut gives_up] = [(); 4].map(|()| proxy.sharing_client(&["SELECT 2"]));
    let writer = proxy.writer(None);
    group.nodes[0].run(&["CLIENT", "PAUSE", "600000", "WRITE"]).unwrap();
    busy.send(&["INCR", "n"]).unwrap();
    until("the command to arrive", || group.nodes[0].run(&["CLIENT", "LIST"]).unwrap().contains("cmd=incr"));
    group.nodes[0].process.freeze().unwrap();
    proxy.wait_for_status("suspicion", |status| status["master"]["health"] != "serving");
    held.send(&["INCR", "n"]).unwrap();
    gives_up.send(&["INCR", "n"]).unwrap();
    gives_up.stream.shutdown(Shutdown::Write).unwrap();
    assert!(read_to_close(&mut gives_up.stream).starts_with("-LOADING"));

    let master = &group.nodes[successor(&proxy, &group, 0)];
    assert_eq!(read_to_close(&mut busy.stream), "");
    assert_eq!(held.next_text().unwrap(), "1");
    assert_eq!(say(&mut idle, "GET n"), "1");
    wait_for_writes(&writer);
    until("the writer to share again", || proxy.metric("rolecall_shared_clients") == 1.0);
    assert!(say(&mut proxy.share(|| idle), "WAIT 0 0").starts_with("UNBLOCKED the master has changed"));
    assert_eq!(writer.finish().audit(&mut master.client().unwrap()).unwrap().doubled, 0);
}

#[test]
fn a_stopping_proxy_finishes_the_commands_that_it_has_begun_to_read() {
    let server = redis("");
    let mut proxy = Proxy::before(&server, "--share --threads 1 --drain-delay 0s --drain-timeout 40s");
    let (mut busy, mut idle) = (proxy.sharing_client(&[]), proxy.sharing_client(&[]));
    let (mut half, echo) = (proxy.sharing_client(&[]), encode(&["ECHO", "whole"]));
    half.stream.write_all(&[&encode(&["PING"]), &echo[..9]].concat()).unwrap();
    assert_eq!(half.next_text().unwrap(), "PONG");
    server.run(&["CLIENT", "PAUSE", "600000", "WRITE"]).unwrap();
    let commands = [&["INCR", "n"][..], &["MULTI"], &["INCR", "n"], &["EXEC"], &["INCR", "n"]];
    busy.stream.write_all(&commands.map(encode).concat()).unwrap();
    until("the command to arrive", || server.info("blocked_clients").unwrap() == "1");
    proxy.process.terminate().unwrap();
    assert_eq!(read_to_close(&mut idle.stream), "");
    server.run(&["CLIENT", "UNPAUSE"]).unwrap();
    half.stream.write_all(&echo[9..]).unwrap();
    assert_eq!(read_to_close(&mut half.stream), "$5\r\nwhole\r\n");
    assert_eq!(read_to_close(&mut busy.stream), ":1\r\n+OK\r\n+QUEUED\r\n*1\r\n:2\r\n");
    drop((busy, idle, half));
    assert!(proxy.wait_for_exit().success());
}
