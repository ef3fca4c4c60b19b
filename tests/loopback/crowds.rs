//! Switchovers with more clients than can move at once, and what the report says of them.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rolecall_proxy::relay::raise_file_limit;
use rolecall_sandbox::{Client, GroupOptions, WAIT_TIMEOUT};

use crate::support::stage::{Stage, with_sentinels};
use crate::support::{Proxy, after, major_version, read_to_close, say, until, with_file_limit};

/// Its servers take DEBUG SLEEP, which stalls them for a fixed time however fast the machine is.
fn with_debug() -> GroupOptions {
    let node_config = if major_version() >= 7 { "enable-debug-command yes" } else { "" }.into();
    GroupOptions { node_config, ..with_sentinels(0) }
}

/// Half of them subscribe, and half block. A message then comes for each.
fn crowd(proxy: &Proxy, size: usize) -> Vec<Client> {
    assert!(raise_file_limit() > 4 * size, "this test needs a higher hard open-file limit");
    let join = |index| {
        let mut client = proxy.linked_client();
        match index % 2 {
            0 => _ = say(&mut client, "SUBSCRIBE news"),
            _ => client.send(&["BLPOP", "jobs", "0"]).unwrap(),
        }
        client
    };
    (0..size).map(join).collect()
}

fn expect_one_message_each(master: &mut Client, crowd: &mut [Client]) {
    let half = crowd.len() / 2;
    assert_eq!(say(master, "PUBLISH news one"), half.to_string());
    say(master, &format!("RPUSH jobs{}", " one".repeat(half)));
    crowd.iter_mut().for_each(|client| assert!(client.next_text().unwrap().ends_with(" one")));
}

/// Each turn of the target's event loop takes 50 ms, and the proxy has no file to spare for dialling ahead.
#[test]
fn a_proxy_at_its_file_limit_moves_everyone_to_a_slow_target() {
    let mut stage = Stage::start(&with_debug(), 0);
    stage.proxies.push(Proxy::start_with(with_file_limit(800), &format!("{} --threads 1", stage.flags())));
    stage.proxies[0].wait_for_master(&stage.group.nodes[0]);
    stage.wait_for_seats();
    let size = stage.proxies[0].status()["clients"]["max"].as_u64().unwrap() as usize / 2 * 2;
    let mut crowd = crowd(&stage.proxies[0], size);
    stage.wait_for_blocked(0, size / 2);

    let (mut target, is_over) = (stage.group.nodes[1].client().unwrap(), &AtomicBool::new(false));
    let outcome = std::thread::scope(|scope| {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        let mut slow_down = Some(move || {
            while !is_over.load(Relaxed) && Instant::now() < deadline {
                target.run(&["DEBUG", "SLEEP", "0.05"]).unwrap();
            }
        });
        let outcome =
            stage.drive(|_, step| _ = slow_down.take_if(|_| step == "promote").map(|it| scope.spawn(it)));
        is_over.store(true, Relaxed);
        outcome.unwrap()
    });
    assert_eq!(outcome.warnings, [""; 0]);
    expect_one_message_each(&mut stage.group.nodes[1].client().unwrap(), &mut crowd);
}

#[test]
fn connections_are_made_before_anyone_is_held_and_overflow_no_listen_queue() {
    let mut stage = Stage::start(&with_sentinels(0), 1);
    let mut crowd = crowd(&stage.proxies[0], 1200);
    let mut idle: Vec<_> = (0..100).map(|_| stage.proxies[0].linked_client()).collect();
    stage.wait_for_blocked(0, 600);
    let mut target = stage.group.nodes[1].client().unwrap();
    let mut accepted = || target.info("total_connections_received").unwrap().parse::<usize>().unwrap();
    let (before, mut when_prepared) = (accepted(), 0);
    let outcome = stage.drive(|_, step| {
        if step == "prepare" {
            when_prepared = accepted();
        }
    });
    assert_eq!(outcome.unwrap().warnings, [""; 0]);
    assert!(when_prepared >= before + 1300, "{before}, then {when_prepared}");
    assert_eq!(stage.proxies[0].status()["clients"]["dial_failures"], 0);
    expect_one_message_each(&mut stage.client(), &mut crowd);

    assert_eq!(say(&mut idle[0], "INCR n"), "1");
    until("the unused connections to close", || {
        stage.group.nodes[1].info("connected_clients").unwrap().parse::<usize>().unwrap() < 1220
    });
}

/// The publisher bypasses the proxy, so nothing holds it, and only a mirror can make the move exact.
#[test]
fn a_mirrored_subscriber_gets_what_is_published_at_any_step_exactly_once() {
    let mut stage = Stage::start(&with_sentinels(0), 1);
    let kinds = [&["SUBSCRIBE news"][..], &["PSUBSCRIBE ne*"], &["HELLO 3", "SUBSCRIBE other news"]];
    let mut subscribers = kinds.map(|commands| after(stage.client(), commands));
    subscribers[2].next_text().unwrap();
    let mut published = Vec::new();
    let outcome = stage.drive(|stage, step| {
        let master = match step {
            "prepare" | "hold" => 0,
            "promote" | "move" | "release" | "tidy" => 1,
            _ => return,
        };
        if published.is_empty() {
            assert_eq!(stage.group.nodes[1].run(&["PUBSUB", "NUMSUB", "news"]).unwrap(), "news 2");
        }
        // Equal messages cannot be told apart by their text, and the large one would be spliced.
        for message in ["same".into(), "same".into(), step.repeat(20_000)] {
            assert_eq!(stage.group.nodes[master].run(&["PUBLISH", "news", &message]).unwrap(), "3");
            published.push(message);
        }
    });
    assert_eq!(outcome.unwrap().closed_clients, 0);
    say(&mut stage.client(), "PUBLISH news last");
    for subscriber in &mut subscribers {
        for message in published.iter().map(String::as_str).chain(["last"]) {
            assert!(subscriber.next_text().unwrap().ends_with(&format!("news {message}")));
        }
    }
}

#[test]
fn subscribers_that_cannot_be_mirrored_move_during_the_hold() {
    let mut stage = Stage::start(&with_sentinels(0), 1);
    let mut to_keys = after(stage.client(), &["PSUBSCRIBE __keyevent@0__:*"]);
    let [mut changing, mut misled] =
        ["one", "news"].map(|it| after(stage.client(), &[&format!("SUBSCRIBE {it}")]));
    for node in &stage.group.nodes {
        node.run(&["CONFIG", "SET", "notify-keyspace-events", "E$"]).unwrap();
    }
    let outcome = stage.drive(|stage, step| {
        if step == "prepare" {
            assert_eq!(stage.group.nodes[1].run(&["PUBSUB", "NUMPAT"]).unwrap(), "0");
            assert_eq!(say(&mut changing, "SUBSCRIBE two"), "subscribe two 2");
            // The two streams now differ, which must never pass for a clean move.
            stage.group.nodes[1].run(&["PUBLISH", "news", "only here"]).unwrap();
            stage.group.nodes[0].run(&["PUBLISH", "news", "everywhere"]).unwrap();
        }
    });
    assert_eq!(outcome.unwrap().closed_clients, 1);
    assert_eq!(misled.next_text().unwrap(), "message news everywhere");
    assert_eq!(read_to_close(&mut misled.stream), "");
    assert_eq!(["PUBLISH two hello", "SET k v"].map(|it| say(&mut stage.client(), it)), ["1", "OK"]);
    assert_eq!(changing.next_text().unwrap(), "message two hello");
    assert!(to_keys.next_text().unwrap().ends_with("set k"));
}

#[test]
fn a_draining_proxy_dials_ahead_for_all_its_subscribers() {
    let mut stage = Stage::start_with(&with_sentinels(0), 1, "--drain-delay 0s --drain-timeout 10m");
    let mut subscribers: Vec<_> = (0..100).map(|_| after(stage.client(), &["SUBSCRIBE news"])).collect();
    let mut idle = stage.proxies[0].linked_client();
    stage.proxies[0].process.terminate().unwrap();
    read_to_close(&mut idle.stream);
    let outcome = stage.drive(|stage, step| {
        if step == "prepare" {
            assert!(stage.group.nodes[1].info("connected_clients").unwrap().parse::<usize>().unwrap() > 100);
        }
    });
    assert_eq!(outcome.unwrap().closed_clients, 0);
    stage.group.nodes[1].run(&["PUBLISH", "news", "one"]).unwrap();
    subscribers.iter_mut().for_each(|it| assert_eq!(it.next_text().unwrap(), "message news one"));
}

/// Jobs go on coming while the workers are withdrawn, and each must be done exactly once.
#[test]
fn a_crowd_of_blocked_clients_leaves_the_master_before_the_hold_and_comes_back_if_it_is_undone() {
    for is_undone in [false, true] {
        let mut stage = Stage::start(&with_sentinels(0), 1);
        let mut workers: Vec<_> = (0..400).map(|_| stage.proxies[0].linked_client()).collect();
        workers.iter_mut().for_each(|worker| worker.send(&["BLPOP", "ledger", "0"]).unwrap());
        stage.wait_for_blocked(0, 400);
        let mut producer = stage.client();
        let (outcome, pushed) = std::thread::scope(|scope| {
            let jobs = scope
                .spawn(|| (0..100).for_each(|job| _ = say(&mut producer, &format!("RPUSH ledger {job}"))));
            let outcome = stage.drive(|stage, step| {
                if step == "prepare" {
                    assert_eq!(stage.group.nodes[0].info("blocked_clients").unwrap(), "0");
                    if is_undone {
                        stage.group.nodes[1].process.kill();
                    }
                }
            });
            (outcome, jobs.join())
        });
        pushed.unwrap();
        assert_eq!(outcome.map(|outcome| outcome.closed_clients).ok(), (!is_undone).then_some(0));
        (100..400).for_each(|job| _ = say(&mut producer, &format!("RPUSH ledger {job}")));
        let done: BTreeSet<_> = workers.iter_mut().map(|worker| worker.next_text().unwrap()).collect();
        assert_eq!((done.len(), say(&mut producer, "LLEN ledger")), (400, "0".into()));
    }
}

#[test]
fn the_report_counts_the_clients_that_were_closed_and_the_command_then_fails() {
    let stage = Stage::start(&with_sentinels(0), 2);
    let mut monitors = [0, 1, 1].map(|proxy| after(stage.proxies[proxy].client(), &["MONITOR"]));
    let (mut kept, _gone) = (after(stage.client(), &["SELECT 1"]), after(stage.client(), &["QUIT"]));
    let output = stage.ask(&stage.flags());
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.code() == Some(3) && text.contains("3 clients were closed"), "{text}");
    monitors.iter_mut().for_each(|monitor| _ = read_to_close(&mut monitor.stream));
    assert_eq!(say(&mut kept, "PING"), "PONG");
    assert_eq!(stage.switch("")["closedClients"], 0);
}

/// The new master stalls writes as the clients are released, so the hold is over long before they are served.
#[test]
fn the_report_gives_the_wait_of_a_client_that_moved_after_the_release() {
    let mut stage = Stage::start(&with_debug(), 1);
    let mut client = after(stage.client(), &["SELECT 1"]);
    let mut hog = stage.group.nodes[1].client().unwrap();
    let mut sent_at = None;
    let outcome = stage.drive(|stage, step| {
        if step == "hold" && sent_at.is_none() {
            client.send(&["INCR", "n"]).unwrap();
            stage.proxies[0].wait_for_held(1);
            sent_at = Some(Instant::now());
        } else if step == "move" {
            stage.proxies[0].wait_for_master(&stage.group.nodes[1]);
            hog.send(&["DEBUG", "SLEEP", "0.6"]).unwrap();
        }
    });
    assert_eq!(client.next_text().unwrap(), "1");
    assert!(Duration::from_millis(outcome.unwrap().held_ms) >= Duration::from_millis(500));
}
