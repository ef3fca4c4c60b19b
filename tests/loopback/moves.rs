//! These tests check what becomes of each kind of connection state, in a switchover and in a crash.

use std::io::Write;
use std::time::Duration;

use rolecall_sandbox::{Client, GroupOptions, Reply, encode};
use rolecall_testkit::usage::resident_bytes;

use crate::support::stage::{Stage, with_sentinels};
use crate::support::{self, major_version, read_to_close, say, successor, until};

fn stage() -> Stage {
    Stage::start(&with_sentinels(0), 1)
}

/// Kills server 0 once server 1 has everything, and promotes server 1.
fn crash(stage: &mut Stage) {
    let offset = |node: usize| stage.group.nodes[node].info("master_repl_offset").unwrap();
    until("the replica", || offset(0) == offset(1));
    stage.group.nodes[0].process.kill();
    stage.proxies[0].wait_for_no_master("");
    stage.group.nodes[1].run(&["REPLICAOF", "NO", "ONE"]).unwrap();
    stage.proxies[0].wait_for_master(&stage.group.nodes[1]);
}

fn switch(stage: &mut Stage) {
    stage.switch_to(1);
}

const BOTH: [fn(&mut Stage); 2] = [switch, crash];

fn after(stage: &Stage, commands: &[&str]) -> Client {
    support::after(stage.client(), commands)
}

#[test]
fn a_connection_keeps_what_redis_accepted_and_nothing_that_it_refused() {
    let cases: [(&[&str], &[&str]); 6] = [
        (&["AUTH load load-password", "SELECT 3", "CLIENT SETNAME one"], &["user=load", "db=3", "name=one"]),
        (&["HELLO 2 AUTH load load-password SETNAME two"], &["user=load", "name=two"]),
        (&["SELECT 2", "SELECT 99", "AUTH load wrong", "HELLO 9"], &["user=default", "db=2"]),
        (&["MULTI", "SELECT 4", "EXEC", "MULTI", "SELECT 5", "DISCARD"], &["db=4"]),
        (
            &["AUTH load load-password", "SELECT 3", "CLIENT SETNAME one", "RESET"],
            &["user=default", "db=0", "name="],
        ),
        (&["SUBSCRIBE a", "UNSUBSCRIBE", "SELECT 6"], &["db=6", "sub=0"]),
    ];
    for change in BOTH {
        let mut stage = stage();
        let mut clients = cases.map(|(commands, _)| after(&stage, commands));
        let (mut resp3, mut inline) = (after(&stage, &["HELLO 3"]), stage.client());
        inline.stream.write_all(b"select 7\r\n").unwrap();
        inline.receive().unwrap();
        change(&mut stage);
        for (client, (commands, wanted)) in clients.iter_mut().zip(cases) {
            let info = say(client, "CLIENT INFO");
            assert!(
                wanted.iter().all(|it| info.split_whitespace().any(|field| field == *it)),
                "{commands:?}: {info}"
            );
            assert_eq!(client.info("role").unwrap(), "master");
        }
        resp3.stream.write_all(b"GET nothing\r\nQUIT\r\n").unwrap();
        assert_eq!(read_to_close(&mut resp3.stream), "_\r\n+OK\r\n");
        assert!(say(&mut inline, "CLIENT INFO").contains(" db=7 "));
    }
}

#[test]
fn a_client_never_gains_a_login_by_moving() {
    let stage = Stage::start(&GroupOptions { password: Some("secret".into()), ..with_sentinels(0) }, 1);
    let mut unauthenticated = stage.proxies[0].client();
    assert!(say(&mut unauthenticated, "AUTH wrong").starts_with("WRONGPASS"));
    let mut revoked = after(&stage, &["AUTH load load-password"]);
    stage.group.nodes[1].run(&["ACL", "SETUSER", "load", "off"]).unwrap();
    stage.switch(&format!("--force --to {}", stage.group.nodes[1].address));
    assert!(say(&mut unauthenticated, "GET k").starts_with("NOAUTH"));
    revoked.send(&["SET", "k", "v"]).unwrap();
    assert!(read_to_close(&mut revoked.stream).starts_with("-LOADING the new master refused"));
    assert_eq!(say(&mut stage.client(), "EXISTS k"), "0");
    assert!(!stage.proxies[0].process.log().contains("load-password"));
}

#[test]
fn an_open_watch_gets_the_answer_that_a_changed_key_would_give() {
    for change in BOTH {
        let mut stage = stage();
        let mut clients = [after(&stage, &["WATCH k"]), after(&stage, &["HELLO 3", "WATCH k"])];
        let [mut pipelined, mut unwatches] = [(); 2].map(|()| after(&stage, &["WATCH k"]));
        change(&mut stage);
        for client in &mut clients {
            assert_eq!(["WATCH other", "MULTI", "SET k 1"].map(|it| say(client, it)), ["OK", "OK", "QUEUED"]);
            assert_eq!(client.call(&["EXEC"]).unwrap(), Reply::Null);
            assert_eq!(["WATCH k", "MULTI", "EXISTS k", "EXEC"].map(|it| say(client, it))[3], "0");
        }
        pipelined.stream.write_all(b"MULTI\r\nSET k 1\r\nEXEC\r\nEXISTS k\r\nQUIT\r\n").unwrap();
        assert_eq!(read_to_close(&mut pipelined.stream), "+OK\r\n+QUEUED\r\n*-1\r\n:0\r\n+OK\r\n");
        assert_eq!(["UNWATCH", "MULTI", "INCR k", "EXEC"].map(|it| say(&mut unwatches, it))[3], "1");
    }
}

#[test]
fn wait_covers_writes_from_before_a_switchover_but_not_from_before_a_crash() {
    let mut stage = stage();
    let [mut writer, mut durable] = [(); 2].map(|()| after(&stage, &["SET k 1"]));
    switch(&mut stage);
    assert_eq!(say(&mut writer, "WAIT 2 40000"), "2");
    assert!(say(&mut durable, "WAITAOF 0 0 1").starts_with("UNBLOCKED"));

    stage.switch_to(0);
    let mut innocent = after(&stage, &["SELECT 1"]);
    crash(&mut stage);
    writer.stream.write_all(b"SET k 2\r\nWAIT 0 0\r\nSET late 1\r\n").unwrap();
    let replies = read_to_close(&mut writer.stream);
    assert!(replies.starts_with("+OK\r\n-UNBLOCKED") && replies.lines().count() == 2, "{replies}");
    assert_eq!(
        ["SET k 3", "WAIT 0 0", "SELECT 0", "EXISTS late"].map(|it| say(&mut innocent, it)),
        ["OK", "0", "OK", "0"]
    );
}

#[test]
fn a_client_side_cache_is_emptied_or_its_connection_closed() {
    let mut stage = stage();
    let mut cache = after(&stage, &["HELLO 3", "CLIENT TRACKING on", "GET k"]);
    let mut listener = stage.client();
    let redirect = format!("CLIENT TRACKING on REDIRECT {}", say(&mut listener, "CLIENT ID"));
    say(&mut listener, "SUBSCRIBE __redis__:invalidate");
    let mut redirected = after(&stage, &[&redirect, "GET k"]);

    stage.switch_closing(2, &format!("--to {}", stage.group.nodes[1].address));
    assert_eq!(
        cache.receive().unwrap(),
        Reply::Array(vec![Reply::BulkString("invalidate".into()), Reply::Null])
    );
    assert_eq!([&mut listener, &mut redirected].map(|client| read_to_close(&mut client.stream)), ["", ""]);
    say(&mut cache, "GET k");
    say(&mut stage.client(), "SET k 1");
    assert_eq!(cache.next_text().unwrap(), "invalidate k");

    stage.switch_to(0);
    assert_eq!(cache.next_text().unwrap(), "invalidate ");
    crash(&mut stage);
    assert_eq!(read_to_close(&mut cache.stream), "");
}

#[test]
fn a_scan_cursor_from_the_old_master_is_refused() {
    let mut stage = stage();
    let mut client = stage.client();
    client.run(&["EVAL", "for i = 1, 1000 do redis.call('SET', i, i) end", "0"]).unwrap();
    let mut finished = after(&stage, &["SCAN 0 COUNT 10000"]);
    let cursor = |client: &mut Client| say(client, "SCAN 0").split(' ').next().unwrap().to_owned();
    let stale = cursor(&mut client);
    switch(&mut stage);
    assert!(say(&mut client, &format!("SCAN {stale}")).starts_with("ERR invalid cursor"));
    let fresh = cursor(&mut client);
    client.run(&["SCAN", &fresh]).unwrap();
    finished.run(&["SCAN", &fresh]).unwrap();
}

#[test]
fn blocked_clients_go_on_waiting_with_what_they_sent_behind() {
    let mut stage = stage();
    let mut commands = vec![
        ("BLPOP a 0", "RPUSH a 1", "a 1"),
        ("BLMOVE b done LEFT RIGHT 600", "RPUSH b 2", "2"),
        ("BZPOPMIN c 600.5", "ZADD c 1 m", "c m 1"),
        ("XREAD BLOCK 0 STREAMS d $", "XADD d 1-1 f v", "d 1-1 f v"),
        ("XREADGROUP GROUP g me BLOCK 600000 STREAMS e >", "XADD e 1-1 f v", "e 1-1 f v"),
    ];
    commands.extend((major_version() >= 7).then_some(("BLMPOP 600 1 f LEFT", "RPUSH f 3", "f 3")));
    let mut sender = after(&stage, &["SELECT 2", "XGROUP CREATE e g $ MKSTREAM"]);
    let mut clients: Vec<_> = commands.iter().map(|_| after(&stage, &["SELECT 2"])).collect();
    for (client, (blocks, ..)) in clients.iter_mut().zip(&commands) {
        client
            .stream
            .write_all(
                &[encode(&blocks.split(' ').collect::<Vec<_>>()), encode(&["INCR", "behind"])].concat(),
            )
            .unwrap();
    }
    stage.wait_for_blocked(0, commands.len());
    switch(&mut stage);
    stage.switch_to(2);
    stage.wait_for_blocked(2, commands.len());
    for (index, (client, (_, serves, wanted))) in clients.iter_mut().zip(commands).enumerate() {
        say(&mut sender, serves);
        assert_eq!([(); 2].map(|()| client.next_text().unwrap()), [wanted.into(), (index + 1).to_string()]);
    }
}

#[test]
fn a_blocked_client_that_leaves_during_the_hold_takes_no_element() {
    let mut stage = stage();
    let mut client = Some(stage.client());
    client.as_mut().unwrap().send(&["BLPOP", "queue", "0"]).unwrap();
    stage.wait_for_blocked(0, 1);
    stage
        .drive(|_, step| client.take_if(|_| step == "promote").into_iter().for_each(Client::hang_up))
        .unwrap();
    stage.wait_for_blocked(1, 0);
    assert_eq!(["RPUSH queue 1", "LLEN queue"].map(|it| say(&mut stage.client(), it)), ["1", "1"]);
}

#[test]
fn a_proxy_that_moves_too_late_closes_those_who_may_have_missed_something() {
    let mut stage = Stage::start(&with_sentinels(0), 2);
    let [mut reader, mut subscriber, mut mirrored, mut popper] = [(); 4].map(|()| stage.proxies[1].client());
    reader.send(&["XREAD", "BLOCK", "0", "STREAMS", "stream", "$"]).unwrap();
    popper.send(&["BLPOP", "queue", "0"]).unwrap();
    say(&mut subscriber, "SUBSCRIBE __cannot_be_mirrored");
    say(&mut mirrored, "SUBSCRIBE news");
    stage.wait_for_blocked(0, 2);
    let driven = stage.drive(|stage, step| match step {
        "hold" => stage.proxies[1].process.freeze().unwrap(),
        "release" => _ = after(stage, &["XADD stream 1-1 f v", "RPUSH queue one", "PUBLISH news one"]),
        _ => {}
    });
    stage.proxies[1].process.thaw().unwrap();
    assert!(driven.unwrap().warnings[0].contains("did not move in time"));
    assert_eq!([&mut reader, &mut subscriber].map(|client| read_to_close(&mut client.stream)), ["", ""]);
    assert_eq!(mirrored.next_text().unwrap(), "message news one");
    assert_eq!(popper.next_text().unwrap(), "queue one");
}

#[test]
fn clients_that_send_more_than_can_be_held_only_wait() {
    let mut stage = stage();
    let mut clients: Vec<_> = (0..2).map(|_| after(&stage, &["SELECT 1"])).collect();
    let load = encode(&["SET", "k", &"x".repeat(18 << 20)]);
    let read = |stage: &Stage| resident_bytes(stage.proxies[0].process.id()).unwrap();
    std::thread::scope(|scope| {
        let driven = stage.drive(|stage, step| {
            if step == "promote" {
                let before = read(stage);
                for (mut stream, load) in clients.iter().map(|it| (it.stream.try_clone().unwrap(), &load)) {
                    scope.spawn(move || stream.write_all(load));
                }
                until("the holds to fill", || read(stage) > before + (31 << 20));
            }
        });
        driven.unwrap();
    });
    assert!(clients.iter_mut().all(|client| client.next_text().unwrap() == "OK"));
}

#[test]
fn a_subscriber_that_is_far_behind_gets_every_message_once_and_in_order() {
    let mut stage = stage();
    let mut subscriber = after(&stage, &["SUBSCRIBE gone", "PSUBSCRIBE n*", "UNSUBSCRIBE gone"]);
    let mut sharded = (major_version() >= 7).then(|| after(&stage, &["SSUBSCRIBE shard"]));
    let (mut publisher, padding) = (stage.client(), "x".repeat(100_000));
    let mut publish = |n: u32| publisher.run(&["PUBLISH", &format!("n{n}"), &padding]).unwrap();
    (0..150).for_each(|n| _ = publish(n));
    switch(&mut stage);
    (150..160).for_each(|n| _ = publish(n));
    for n in 0..160 {
        assert!(subscriber.next_text().unwrap() == format!("pmessage n* n{n} {padding}"), "message {n}");
    }
    assert_eq!(say(&mut subscriber, "SUBSCRIBE more"), "subscribe more 2");
    if let Some(sharded) = &mut sharded {
        say(&mut stage.client(), "SPUBLISH shard hello");
        assert_eq!(sharded.next_text().unwrap(), "smessage shard hello");
    }
}

#[test]
fn what_cannot_be_counted_is_closed_and_holds_nobody_up() {
    let stage = stage();
    let mut monitor = after(&stage, &["MONITOR"]);
    assert_eq!(stage.switch_closing(1, "")["warnings"].as_array().unwrap().len(), 0);
    read_to_close(&mut monitor.stream);
}

#[test]
fn in_a_crash_the_idle_move_and_their_commands_wait_but_the_rest_close() {
    for freezes in [false, true] {
        let options = GroupOptions { down_after: Duration::from_secs(2), ..with_sentinels(3) };
        let mut stage = Stage::start(&options, 1);
        let digest = stage.client().run(&["SCRIPT", "LOAD", "return 7"]).unwrap();
        let [mut idle, mut early] = [(); 2].map(|()| after(&stage, &["SELECT 1"]));
        stage.proxies[0].wait_for_status("readers", |status| {
            status.to_string().matches("\"serves_reads\":true").count() == 2
        });
        let mut readers = [(); 2].map(|()| Client::connect(stage.proxies[0].read_address).unwrap());
        readers.iter_mut().for_each(|reader| _ = say(reader, "PING"));
        let mut closed = [after(&stage, &["SUBSCRIBE news"]), after(&stage, &["MULTI"]), stage.client()];
        closed[2].send(&["BLPOP", "queue", "0"]).unwrap();
        stage.wait_for_blocked(0, 1);

        match freezes {
            true => stage.group.nodes[0].process.freeze().unwrap(),
            false => stage.group.nodes[0].process.kill(),
        }
        stage.proxies[0].wait_for_status("doubt", |status| status["master"]["health"] != "serving");
        early.send(&["INCR", "n"]).unwrap();
        let master = successor(&stage.proxies[0], &stage.group, 0);
        assert_eq!((early.next_text().unwrap(), say(&mut idle, "INCR n")), ("1".into(), "2".into()));
        assert_eq!(closed.each_mut().map(|client| read_to_close(&mut client.stream)), ["", "", ""]);
        until("the scripts", || say(&mut idle, &format!("EVALSHA {digest} 0")) == "7");

        // Sentinel has closed the clients of both replicas by then.
        let port = stage.group.nodes[master].address.port().to_string();
        until("the other replica", || {
            stage.group.nodes[3 - master].info("master_port").is_ok_and(|it| it == port)
        });
        assert_eq!(readers.each_mut().map(|reader| say(reader, "PING")), ["PONG", "PONG"]);
    }
}

#[test]
fn a_command_that_arrives_together_with_the_crash_is_not_sent_into_it() {
    let mut stage = stage();
    let mut clients: Vec<_> = (0..20).map(|_| stage.proxies[0].linked_client()).collect();
    stage.proxies[0].process.freeze().unwrap();
    stage.group.nodes[0].process.kill();
    clients.iter_mut().for_each(|client| client.send(&["ECHO", "held"]).unwrap());
    stage.group.nodes[1].run(&["REPLICAOF", "NO", "ONE"]).unwrap();
    stage.proxies[0].process.thaw().unwrap();
    assert!(clients.iter_mut().all(|client| client.next_text().is_ok_and(|reply| reply == "held")));
}

#[test]
fn a_client_that_redis_means_to_close_is_closed() {
    // This is far longer than the clients wait.
    let stage = Stage::start_with(&with_sentinels(0), 1, "--suspect-after 5m");
    let mut killed = stage.client();
    let id = say(&mut killed, "CLIENT ID");
    stage.group.nodes[0].run(&["CLIENT", "KILL", "ID", &id]).unwrap();
    assert_eq!(read_to_close(&mut killed.stream), "");
    let mut one_of_all = stage.proxies[0].linked_client();
    stage.group.nodes[0].run(&["CLIENT", "KILL", "TYPE", "normal"]).unwrap();
    assert_eq!(read_to_close(&mut one_of_all.stream), "");
}
