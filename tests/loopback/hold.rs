//! Clients wait for a master, and what a client gave up on is never delivered.

use std::io::{ErrorKind, Write};
use std::net::Shutdown;
use std::thread::JoinHandle;
use std::time::Duration;

use rolecall_sandbox::{
    Client, Group, GroupOptions, MASTER_NAME, Server, WAIT_TIMEOUT, Writer, encode, text,
};

use crate::support::stage::{Stage, with_sentinels};
use crate::support::{Proxy, flags, read_to_close, redis, successor, until, wait_for_writes};

fn stopped(flags: &str) -> (Server, Proxy) {
    let mut server = redis("");
    let proxy = Proxy::before(&server, flags);
    server.process.kill();
    proxy.wait_for_no_master("");
    (server, proxy)
}

fn freeze(server: &Server, proxy: &Proxy) {
    server.process.freeze().unwrap();
    proxy.wait_for_status("suspicion", |status| status["master"]["health"] == "suspect");
}

fn gave_up(proxy: &Proxy, count: usize) {
    proxy.wait_for_status("clients to give up", |status| status["clients"]["closed"]["gave_up"] == count);
}

/// Sends a command and closes the sending side, as `nc` does. Both arrive in one segment.
fn send_and_finish(client: &mut Client, words: &[&str]) {
    rustix::net::sockopt::set_tcp_cork(&client.stream, true).unwrap();
    client.send(words).unwrap();
    client.stream.shutdown(Shutdown::Write).unwrap();
}

/// Returns once the proxy has stopped reading the value. The thread gives the reply.
fn send_too_much(proxy: &Proxy) -> JoinHandle<String> {
    let (mut client, command) = (proxy.client(), encode(&["SET", "large", &"x".repeat(64 << 20)]));
    let (mut sent, mut is_slowed) = (0, false);
    client.stream.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    while !is_slowed {
        match client.stream.write(&command[sent..]) {
            Ok(count) => sent += count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => is_slowed = sent > 16 << 20,
            Err(error) => panic!("it was refused: {error}"),
        }
        assert!(sent < command.len(), "it was not slowed");
    }
    client.stream.set_write_timeout(Some(WAIT_TIMEOUT)).unwrap();
    std::thread::spawn(move || {
        // A refusal may come before the end.
        let _ = client.write_all(&command[sent..]);
        text(&client.receive().unwrap())
    })
}

#[test]
fn a_held_client_is_served_when_a_master_appears() {
    let (mut server, proxy) = stopped("--hold-timeout 10m");
    let (mut client, value) = (proxy.client(), "v".repeat(3_000_000));
    client.send(&["SET", "k", &value]).unwrap();
    client.send(&["STRLEN", "k"]).unwrap();
    proxy.wait_for_held(1);
    server.restart("").unwrap();
    assert_eq!([(); 2].map(|()| text(&client.receive().unwrap())), ["OK", "3000000"]);
    proxy.wait_for_held(0);
}

#[test]
fn after_the_hold_timeout_a_client_gets_an_error_and_a_close() {
    let (_server, proxy) = stopped("--hold-timeout 300ms");
    let mut client = proxy.client();
    client.send(&["SET", "k", "v"]).unwrap();
    assert!(read_to_close(&mut client.stream).starts_with("-LOADING no master within the hold timeout"));
}

#[test]
fn what_a_held_client_sent_before_closing_is_discarded() {
    let (mut server, proxy) = stopped("--hold-timeout 10m");
    // The large one is more than the socket buffers take, so its close queues behind its data.
    for value in ["small".into(), "large".repeat(2_000_000)] {
        proxy.client().send(&["SET", "late", &value]).unwrap();
    }
    let mut half_closed = proxy.client();
    half_closed.send(&["SET", "late", "half"]).unwrap();
    half_closed.stream.shutdown(Shutdown::Write).unwrap();
    assert!(read_to_close(&mut half_closed.stream).starts_with("-LOADING"));
    gave_up(&proxy, 3);

    server.restart("").unwrap();
    assert_eq!(proxy.client().run(&["EXISTS", "late"]).unwrap(), "0");
}

#[test]
fn a_close_that_arrives_together_with_the_master_still_counts() {
    let (mut server, proxy) = stopped("--hold-timeout 10m");
    let mut clients: Vec<_> = (0..100).map(|_| proxy.client()).collect();
    clients.iter_mut().for_each(|client| client.send(&["INCR", "late"]).unwrap());
    proxy.wait_for_held(100);

    proxy.process.freeze().unwrap();
    server.restart("").unwrap();
    clients.into_iter().for_each(rolecall_sandbox::Client::hang_up);
    proxy.process.thaw().unwrap();
    gave_up(&proxy, 100);
    assert_eq!(proxy.client().run(&["EXISTS", "late"]).unwrap(), "0");
}

#[test]
fn a_held_client_that_sends_too_much_is_refused() {
    let (_server, proxy) = stopped("--hold-timeout 10m");
    let mut client = proxy.client();
    let _ = client.send(&["SET", "k", &"x".repeat(17 << 20)]);
    assert!(read_to_close(&mut client.stream).starts_with("-LOADING no master, and too much data"));
}

#[test]
fn a_silent_master_keeps_its_connections_but_gets_no_new_commands() {
    let server = redis("");
    let proxy = Proxy::before(&server, "--hold-timeout 10m");
    let [mut patient, mut impatient, mut idle] = [(); 3].map(|()| proxy.linked_client());
    freeze(&server, &proxy);

    patient.send(&["INCR", "count"]).unwrap();
    impatient.send(&["INCRBY", "count", "100"]).unwrap();
    proxy.wait_for_held(2);
    impatient.stream.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
    impatient.receive().unwrap_err();
    drop(impatient);
    gave_up(&proxy, 1);

    server.process.thaw().unwrap();
    assert_eq!(text(&patient.receive().unwrap()), "1");
    assert_eq!(idle.run(&["GET", "count"]).unwrap(), "1");
}

#[test]
fn the_hold_timeout_spares_connections_that_sent_nothing() {
    let server = redis("");
    let proxy = Proxy::before(&server, "--hold-timeout 300ms");
    let [mut busy, mut idle] = [(); 2].map(|()| proxy.linked_client());
    freeze(&server, &proxy);
    busy.send(&["INCR", "count"]).unwrap();
    assert!(read_to_close(&mut busy.stream).starts_with("-LOADING"));
    server.process.thaw().unwrap();
    proxy.wait_for_master(&server);
    assert_eq!(idle.run(&["EXISTS", "count"]).unwrap(), "0");
}

#[test]
fn a_bulk_load_outlives_a_stall_of_the_master() {
    let server = redis("");
    let proxy = Proxy::before(&server, "--hold-timeout 10m");
    let mut client = proxy.linked_client();
    freeze(&server, &proxy);
    let mut stream = client.stream.try_clone().unwrap();
    let load = encode(&["APPEND", "k", &"x".repeat(1 << 20)]).repeat(40);
    let sender = std::thread::spawn(move || stream.write_all(&load));
    proxy.wait_for_status("the hold to overflow", |status| {
        status["clients"]["requests"]["copied_bytes"].as_u64() > Some(1000)
    });

    server.process.thaw().unwrap();
    sender.join().unwrap().unwrap();
    assert_eq!((0..40).map(|_| text(&client.receive().unwrap())).last().unwrap(), (40 << 20).to_string());
}

#[test]
fn clients_that_time_out_and_retry_through_a_failover_cause_no_late_write() {
    let mut group = Group::start(&GroupOptions::default()).unwrap();
    let proxy = Proxy::before_group(&group, "");
    group.nodes[0].process.kill();
    proxy.wait_for_no_master("");
    // No failover can happen until the client has given up several times.
    let set_priority = |priority| {
        group.nodes[1..]
            .iter()
            .for_each(|replica| _ = replica.run(&["CONFIG", "SET", "replica-priority", priority]).unwrap())
    };
    set_priority("0");
    let address = proxy.address;
    let writer = Writer::start("ledger", Duration::ZERO, move || {
        Client::connect_within(address, Duration::from_millis(100))
    });
    until("five retries", || writer.so_far().failed() >= 5);
    let given_up = writer.finish();
    set_priority("100");

    let master = &group.nodes[successor(&proxy, &group, 0)];
    wait_for_writes(&Writer::start("other", Duration::from_millis(2), move || Client::connect(address)));
    let audit = given_up.audit(&mut master.client().unwrap()).unwrap();
    assert_eq!((audit.unacknowledged_but_applied, audit.doubled, audit.lost.len()), (0, 0, 0));
}

#[test]
fn a_client_that_sends_and_closes_at_once_outlasts_a_stall_of_the_master() {
    let server = redis("");
    let proxy = Proxy::before(&server, "--hold-timeout 10m --share");
    let connect = || [proxy.sharing_client(&[]), proxy.linked_client()];
    let (mut half_closed, mut closed) = (Vec::from(connect()), Vec::from(connect()));
    freeze(&server, &proxy);
    half_closed.push(proxy.client());
    closed.push(proxy.client());
    half_closed.iter_mut().for_each(|client| send_and_finish(client, &["SET", "k", "v"]));
    closed.into_iter().for_each(|mut client| send_and_finish(&mut client, &["INCR", "count"]));
    proxy.wait_for_status("all to be read", |status| {
        let clients = &status["clients"];
        clients["held"].as_u64().unwrap() + clients["closed"]["gave_up"].as_u64().unwrap() == 6
    });

    server.process.thaw().unwrap();
    half_closed.iter_mut().for_each(|client| assert_eq!(read_to_close(&mut client.stream), "+OK\r\n"));
    until("every write", || server.run(&["GET", "count"]).unwrap() == "3");
}

#[test]
fn a_client_that_sends_and_closes_at_once_outlasts_a_switchover() {
    let mut stage = Stage::start(&with_sentinels(0), 1);
    let mut clients = Vec::new();
    let outcome = stage.drive(|stage, _| {
        send_and_finish(clients.push_mut(stage.client()), &["SADD", "steps", "one"]);
        stage.proxies[0].wait_for_status("it to be read", |status| {
            let counts = &status["clients"];
            counts["accepted"] == clients.len() && counts["open"] == counts["held"]
        });
    });
    outcome.unwrap();
    for client in &mut clients {
        assert_eq!(&read_to_close(&mut client.stream)[..1], ":");
    }
}

#[test]
fn a_new_connection_that_sends_too_much_in_a_stall_is_only_slowed() {
    let server = redis("");
    let proxy = Proxy::before(&server, "--hold-timeout 10m");
    freeze(&server, &proxy);
    let sender = send_too_much(&proxy);
    server.process.thaw().unwrap();
    assert_eq!(sender.join().unwrap(), "OK");
}

#[test]
fn a_stall_that_ends_in_a_failover_delivers_nothing_from_clients_that_may_have_given_up() {
    let group = Group::start(&GroupOptions { nodes: 2, sentinels: 0, ..Default::default() }).unwrap();
    let proxy = Proxy::start(&flags("--backend", &group.nodes));
    let open = proxy.linked_client();
    freeze(&group.nodes[0], &proxy);
    let mut finished = [open, proxy.client()];
    finished.iter_mut().for_each(|client| send_and_finish(client, &["INCR", "late"]));
    let sender = send_too_much(&proxy);
    proxy.wait_for_held(3);

    group.nodes[1].run(&["REPLICAOF", "NO", "ONE"]).unwrap();
    for client in &mut finished {
        assert!(read_to_close(&mut client.stream).ends_with("the command was not sent\r\n"));
    }
    assert!(sender.join().unwrap().contains("too much data"));
    assert_eq!(proxy.client().run(&["DBSIZE"]).unwrap(), "0");
}

#[test]
fn the_default_hold_timeout_follows_down_after() {
    let down_after = Duration::from_secs(30);
    let group =
        Group::start(&GroupOptions { nodes: 1, sentinels: 1, down_after, ..Default::default() }).unwrap();
    let [derived, explicit] = ["", "--hold-timeout 1s"].map(|flags| Proxy::before_group(&group, flags));
    let seconds = |proxy: &Proxy| proxy.metric("rolecall_hold_timeout_seconds");
    assert_eq!([&derived, &explicit, &Proxy::before(&group.nodes[0], "")].map(seconds), [40.0, 1.0, 15.0]);

    group.sentinels[0].run(&["SENTINEL", "SET", MASTER_NAME, "down-after-milliseconds", "2000"]).unwrap();
    until("the shortest default", || seconds(&derived) == 15.0);
}
