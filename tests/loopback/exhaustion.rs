//! Under a memory cap and a low file limit, each abuse is refused or borne, and leaves nothing behind.

mod rig;

use std::io::{self, Read, Write};
use std::time::Duration;

use rig::{Rig, in_both_modes};
use rolecall_sandbox::{Client, encode};

use crate::support::{read_to_close, say, until};

const FULL: &str = "-ERR max number of clients reached\r\n";

#[test]
fn a_flood_of_connections_is_refused_past_the_limit() {
    in_both_modes(4096, "", |rig| {
        let seated = rig.clients(rig.free_seats());
        for _ in 0..2000 {
            assert_eq!(read_to_close(&mut rig.proxy.client().stream), FULL);
        }
        assert_eq!(rig.closed("max_clients"), 2000);
        assert_eq!(rig.proxy.process.log().matches("refusing clients; raise --max-clients").count(), 1);
        rig.serves_others();
        drop(seated);
    });
}

#[test]
fn with_every_seat_and_pipe_in_use_files_are_left_for_refusals_and_probes() {
    in_both_modes(256, "", |rig| {
        rig.store("value", 6 << 20);
        let mut seated = rig.clients(rig.free_seats());
        // With a database each, no two can share a connection.
        for (database, client) in seated.iter_mut().enumerate().skip(10) {
            assert_eq!(say(client, &format!("SELECT {database}")), "OK");
            (0..12).for_each(|_| assert_eq!(say(client, "PING"), "PONG"));
        }
        for client in &mut seated[..10] {
            client.stream.write_all(b"GET value\r\n").unwrap();
            client.stream.peek(&mut [0]).unwrap();
        }
        let idle_admins = Vec::from_iter((0..100).map(|_| Client::connect(rig.proxy.admin).unwrap()));

        assert_eq!(read_to_close(&mut rig.proxy.client().stream), FULL);
        rig.close_probe();
        rig.serves_others();
        assert_eq!(rig.proxy.metric("rolecall_dial_failures_total"), 0.0);
        assert!(!rig.proxy.process.log().contains("cannot accept"));
        drop((seated, idle_admins));
    });
}

#[test]
fn when_files_run_out_all_the_same_it_says_so_and_recovers() {
    in_both_modes(256, "", |rig| {
        rig.limit_files(3);
        let mut late = rig.proxy.client();
        late.send(&["PING"]).unwrap();
        rig.proxy.wait_for_log("cannot accept clients; check the open-file limit");
        assert_eq!(say(&mut rig.bystander, "PING"), "PONG");

        rig.limit_files(256);
        // Served or refused, it is not left waiting.
        late.receive().unwrap();
    });
}

#[test]
fn slow_readers_get_their_replies_or_are_closed_as_too_slow() {
    const SIZE: usize = 8 << 20;
    in_both_modes(1024, "", |rig| {
        rig.store("value", SIZE);
        // Together, more than the cap.
        let mut readers = rig.clients(40);
        readers.iter_mut().for_each(|reader| reader.send(&["GET", "value"]).unwrap());
        until("Redis to answer them all", || rig.server.info("keyspace_hits").unwrap() == "40");
        rig.serves_others();

        let length = format!("${SIZE}\r\n\r\n").len() + SIZE;
        readers.truncate(20);
        let cut_off = readers.iter().filter(|reader| skip(reader, length) < length).count();
        until("the reason", || rig.closed("too_slow") >= cut_off);
        assert!(rig.shares || cut_off == 0);
    });
}

#[test]
fn slow_writers_keep_nobody_waiting() {
    in_both_modes(1024, "", |rig| {
        // One that may be shared, one that is spliced, and one that the proxy keeps for a move.
        let commands = [
            encode(&["SET", "k", &"v".repeat(15_000)]),
            encode(&["SET", "k", &"v".repeat(300_000)]),
            encode(&["EVAL", &format!("return 'OK' --{}", "-".repeat(200_000)), "0"]),
        ];
        let mut writers = rig.clients(300);
        for tenth in 0..10 {
            for (writer, command) in writers.iter_mut().zip(commands.iter().cycle()) {
                let [start, end] = [tenth, tenth + 1].map(|tenths| (command.len() - 1) * tenths / 10);
                writer.write_all(&command[start..end]).unwrap();
            }
            rig.serves_others();
        }
        for writer in &mut writers[..30] {
            writer.write_all(b"\n").unwrap();
            assert_eq!(writer.next_text().unwrap(), "OK");
        }
    });
}

#[test]
fn scripts_that_never_end_or_get_no_reply_cannot_fill_the_proxy() {
    in_both_modes(4096, "", |rig| {
        let script = encode(&["EVAL", &format!("return 'OK' --{}", "-".repeat(250_000)), "0"]);
        let behind_a_wait = [encode(&["BLPOP", "queue", "0"]), script.repeat(4)].concat();
        // The proxy would keep each for a move. Together they are more than the cap.
        for (count, bytes) in [(1100, &script[..script.len() - 1]), (280, &behind_a_wait)] {
            let (mut writers, before) = (rig.clients(count), rig.relayed());
            writers.iter_mut().for_each(|writer| writer.write_all(bytes).unwrap());
            until("the proxy to pass it all on", || rig.relayed() >= before + count * bytes.len());
            rig.serves_others();
            rig.bystander.write_all(&script).unwrap();
            assert_eq!(rig.bystander.next_text().unwrap(), "OK");
            drop(writers);
            rig.wait_for_departures();
        }
    });
}

#[test]
fn with_no_master_large_writers_are_refused_and_small_ones_held() {
    in_both_modes(1024, "--hold-timeout 10m", |rig| {
        rig.server.process.kill();
        rig.proxy.wait_for_no_master("");
        let command = encode(&["SET", "k", &"v".repeat(15 << 20)]);
        // Together, more than the cap. Four fit into the room for all.
        let mut writers = Vec::from_iter((0..20).map(|_| rig.proxy.client()));
        writers.iter_mut().for_each(|writer| _ = writer.write_all(&command));
        until("the refusals", || rig.closed("hold_overflow") >= 16);
        rig.bystander.send(&["PING"]).unwrap();

        rig.server.restart("").unwrap();
        assert_eq!(rig.bystander.next_text().unwrap(), "PONG");
        for writer in &mut writers {
            let reply = rolecall_sandbox::text(&writer.receive().unwrap());
            assert!(reply == "OK" || reply.starts_with("LOADING no master, and too much data"), "{reply}");
        }
    });
}

#[test]
fn a_value_of_twice_the_cap_passes_each_way_and_a_larger_one_is_refused() {
    const HALF: usize = 256 << 20;
    in_both_modes(1024, "", |rig| {
        let [mut writer, mut reader, mut greedy] = [(); 3].map(|()| rig.clients(1).remove(0));
        let header = |size: usize| format!("*3\r\n$3\r\nSET\r\n$1\r\nk\r\n${size}\r\n");
        let block = vec![b'v'; 1 << 20];
        writer.write_all(header(2 * HALF).as_bytes()).unwrap();
        for _ in 0..2 {
            (0..HALF / block.len()).for_each(|_| writer.write_all(&block).unwrap());
            rig.serves_others();
        }
        writer.write_all(b"\r\n").unwrap();
        assert_eq!(writer.next_text().unwrap(), "OK");

        reader.send(&["GET", "k"]).unwrap();
        if rig.shares {
            rig.proxy.wait_for_log("a client does not read its replies");
        }
        for length in ["$536870912\r\n".len() + HALF, HALF + 2] {
            rig.serves_others();
            assert_eq!(skip(&reader, length), length);
        }
        assert_eq!(say(&mut reader, "PING"), "PONG");

        greedy.write_all(header(2 * HALF + 1).as_bytes()).unwrap();
        assert_eq!(read_to_close(&mut greedy.stream), "-ERR Protocol error: invalid bulk length\r\n");
    });
}

#[test]
fn deep_nesting_is_refused_in_a_command_and_followed_in_a_reply() {
    in_both_modes(1024, "", |rig| {
        let [mut nester, mut reader] = [(); 2].map(|()| rig.clients(1).remove(0));
        let _ = nester.write_all(&b"*1\r\n".repeat(1_000_000));
        assert_eq!(read_to_close(&mut nester.stream), "-ERR Protocol error: expected '$', got '*'\r\n");
        rig.serves_others();

        // Redis's Lua goes no deeper than a few thousand.
        reader.send(&["EVAL", "local v = 7 for i = 1, 1000 do v = {v} end return v", "0"]).unwrap();
        let expected = "*1\r\n".repeat(1000) + ":7\r\n";
        let mut reply = String::new();
        (&reader.stream).take(expected.len() as u64).read_to_string(&mut reply).unwrap();
        assert_eq!(reply, expected);
        // Only a connection whose replies were counted outlives its backend.
        rig.server.restart("").unwrap();
        rig.proxy.wait_for_master(&rig.server);
        assert_eq!(say(&mut reader, "PING"), "PONG");
    });
}

/// One client a second, and the loss of the probe's connection every ten minutes.
#[test]
fn two_hours_of_reconnects_leave_nothing_behind() {
    let hours = rolecall_testkit::soak(2, 48) as usize;
    in_both_modes(256, "", |rig| {
        for second in 0..hours * 3600 {
            visit(rig, second);
            // Closes take a moment, and must not pile up to the client limit.
            if second % 50 == 0 {
                rig.wait_for_departures();
            }
            if second % 600 == 0 {
                rig.close_probe();
                rig.serves_others();
            }
        }
    });
}

/// Each way to leave, in turn.
fn visit(rig: &Rig, number: usize) {
    let mut client = rig.proxy.client();
    // A database makes state to keep, and with `--share` a shared connection to open and to close.
    let greeting = [encode(&["SELECT", &(number % 4).to_string()]), encode(&["PING"]), encode(&["PING"])];
    client.write_all(&greeting.concat()).unwrap();
    ["OK", "PONG", "PONG"].into_iter().for_each(|reply| assert_eq!(client.next_text().unwrap(), reply));
    match number % 7 {
        0 => return assert_eq!(say(&mut client, "PING"), "PONG"),
        1 => assert_eq!(say(&mut client, "QUIT"), "OK"),
        2 => assert_eq!(say(&mut client, &format!("SUBSCRIBE {number}")), format!("subscribe {number} 1")),
        3 => client.send(&["BLPOP", "queue", "0"]).unwrap(),
        4 => client.send(&["GET", "unread"]).unwrap(),
        5 => client.write_all(b"*2\r\n$3\r\nGET\r\n$5\r\nha").unwrap(),
        _ => assert_eq!(say(&mut client, "MULTI"), "OK"),
    }
    // A reset, which also leaves no port barred for a minute.
    rustix::net::sockopt::set_socket_linger(&client.stream, Some(Duration::ZERO)).unwrap();
}

/// How many of that many bytes come before a close.
fn skip(client: &Client, bytes: usize) -> usize {
    let (mut rest, mut block) = ((&client.stream).take(bytes as u64), vec![0; 1 << 18]);
    loop {
        match rest.read(&mut block) {
            Ok(1..) => {}
            Err(error) if error.kind() != io::ErrorKind::ConnectionReset => panic!("{error}"),
            _ => return bytes - rest.limit() as usize,
        }
    }
}
