//! Real tools and a real client library work through the proxy.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use redis::{Commands, Value};
use rolecall_sandbox::encode;

use crate::support::stage::{Stage, with_sentinels};
use crate::support::{Proxy, redis, until};

fn tool(name: &str, proxy: &Proxy) -> Command {
    let mut command = Command::new(name);
    command
        .args(["-h", &proxy.address.ip().to_string(), "-p", &proxy.address.port().to_string()])
        .stdout(Stdio::piped());
    command
}

#[test]
fn redis_benchmark_runs_its_whole_default_suite() {
    let server = redis("");
    let proxy = Proxy::before(&server, "");
    let output = tool("redis-benchmark", &proxy).args(["-n", "500", "--csv"]).output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{report}");
    for test in ["PING_INLINE", "SET", "LRANGE_600", "MSET"] {
        assert!(report.contains(test), "{report}");
    }
    assert_eq!(server.run(&["GET", "counter:__rand_int__"]).unwrap(), "500");
    assert_eq!(server.info("total_error_replies").unwrap(), "0");
}

#[test]
fn redis_benchmark_runs_through_switchovers_to_its_end() {
    let stage = Stage::start(&with_sentinels(3), 1);
    let count = || stage.client().run(&["GET", "n"]).unwrap().parse::<u32>().unwrap_or(0);
    let moved = || stage.proxies[0].metric("rolecall_connections_moved_total{cause=\"switchover\"}");
    // A run can end before its switchover begins. Then none of its 50 clients has moved, and it is repeated.
    for round in 1..=10 {
        let (before, arguments) = (count(), "--csv -n 100000 -P 4 INCR n".split(' '));
        let mut benchmark = tool("redis-benchmark", &stage.proxies[0]).args(arguments).spawn().unwrap();
        until("the benchmark", || count() > before);
        stage.switch_to(round % 3);
        assert!(benchmark.wait().unwrap().success());
        assert_eq!(count(), before + 100_000);
        if moved() >= 100.0 {
            return;
        }
    }
    panic!("no two runs met a switchover");
}

#[test]
fn a_client_library_with_no_retries_keeps_its_connection_through_switchovers() {
    let stage = Stage::start(&with_sentinels(3), 1);
    for (node, protocol) in [(1, "resp2"), (2, "resp3")] {
        let url =
            format!("redis://load:load-password@{}/{node}?protocol={protocol}", stage.proxies[0].address);
        let mut connection = redis::Client::open(url).unwrap().get_connection().unwrap();
        std::thread::scope(|scope| {
            let switchover = scope.spawn(|| stage.switch_to(node));
            for count in (1..2_000_000).take_while(|_| !switchover.is_finished()) {
                let (counted,): (u32,) = redis::pipe().atomic().incr("n", 1).query(&mut connection).unwrap();
                assert_eq!(counted, count);
            }
        });
        let count: String = connection.get("n").unwrap();
        let mut master = stage.group.nodes[node].client().unwrap();
        master.run(&["SELECT", &node.to_string()]).unwrap();
        assert_eq!(master.run(&["GET", "n"]).unwrap(), count);
    }
}

#[test]
fn redis_cli_pipes_a_bulk_load() {
    let server = redis("");
    let proxy = Proxy::before(&server, "");
    let mut cli = tool("redis-cli", &proxy).arg("--pipe").stdin(Stdio::piped()).spawn().unwrap();
    let load: Vec<u8> = (0..100_000).flat_map(|n| encode(&["SET", &format!("key:{n}"), "value"])).collect();
    cli.stdin.take().unwrap().write_all(&load).unwrap();
    let report = String::from_utf8(cli.wait_with_output().unwrap().stdout).unwrap();
    assert!(report.contains("errors: 0, replies: 100000"), "{report}");
    assert_eq!(server.run(&["DBSIZE"]).unwrap(), "100000");
}

#[test]
fn redis_cli_fetches_a_snapshot_that_loads() {
    for diskless in ["yes", "no"] {
        let server = redis(&format!("repl-diskless-sync {diskless}\nrdbcompression no"));
        server.run(&["SETRANGE", "large", "3000000", "end"]).unwrap();
        let (proxy, folder) = (Proxy::before(&server, ""), tempfile::tempdir().unwrap());
        let output =
            tool("redis-cli", &proxy).arg("--rdb").arg(folder.path().join("dump.rdb")).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let copy = redis(&format!("dir {}", folder.path().display()));
        until("the copy to load", || {
            copy.run(&["GETRANGE", "large", "3000000", "-1"]).is_ok_and(|end| end == "end")
        });
    }
}

#[test]
fn redis_cli_monitors() {
    let server = redis("");
    let proxy = Proxy::before(&server, "");
    let mut cli = tool("redis-cli", &proxy).arg("MONITOR").spawn().unwrap();
    let mut lines = BufReader::new(cli.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "OK");
    server.run(&["SET", "watched", "1"]).unwrap();
    let seen = lines.take(500).any(|line| line.ends_with(r#""SET" "watched" "1""#));
    cli.kill().unwrap();
    cli.wait().unwrap();
    assert!(seen);
}

#[test]
fn a_client_library_works_in_both_protocols() {
    let server = redis("user app on >secret ~* &* +@all");
    let proxy = Proxy::before(&server, "");
    for protocol in ["resp2", "resp3"] {
        let client =
            redis::Client::open(format!("redis://app:secret@{}/3?protocol={protocol}", proxy.address))
                .unwrap();
        let mut connection = client.get_connection().unwrap();
        let bytes: Vec<u8> = (0..=255).cycle().take(100_000).collect();

        let (echoed,): (Vec<u8>,) =
            redis::pipe().atomic().set("k", &bytes).ignore().get("k").query(&mut connection).unwrap();
        assert_eq!(echoed, bytes);
        let script = redis::Script::new("return {redis.call('GET', KEYS[1]), redis.call('STRLEN', KEYS[1])}");
        assert_eq!(
            script.key("k").invoke::<(Vec<u8>, usize)>(&mut connection).unwrap(),
            (bytes.clone(), 100_000)
        );
        assert_eq!(redis::cmd("ACL").arg("WHOAMI").query::<String>(&mut connection).unwrap(), "app");
        assert!(server.info("db3").unwrap().starts_with("keys=1,"));

        let mut listener = client.get_connection().unwrap();
        let mut subscriber = listener.as_pubsub();
        subscriber.subscribe("news").unwrap();
        let _: Value = connection.publish("news", &bytes).unwrap();
        assert_eq!(subscriber.get_message().unwrap().get_payload_bytes(), bytes);

        std::thread::scope(|scope| {
            let popped =
                scope.spawn(|| client.get_connection()?.blpop::<_, (String, Vec<u8>)>("queue", 45.0));
            until("BLPOP to block", || server.info("blocked_clients").unwrap() == "1");
            let _: Value = connection.rpush("queue", &bytes).unwrap();
            assert_eq!(popped.join().unwrap().unwrap().1, bytes);
        });
    }
}
