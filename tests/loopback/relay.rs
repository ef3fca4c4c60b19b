//! Bytes arrive unchanged, whichever way they travel.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::time::Duration;

use rolecall_sandbox::{Client, Reply, encode};
use rolecall_testkit::usage::resident_bytes;

use crate::support::{Proxy, after, read_to_close, redis, until};

fn random_bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn bytes_metric(proxy: &Proxy, direction: &str, method: &str) -> f64 {
    proxy.metric(&format!("rolecall_bytes_total{{direction=\"{direction}\",method=\"{method}\"}}"))
}

fn expect(client: &mut Client, expected: &[u8]) {
    let mut received = vec![0; expected.len()];
    client.stream.read_exact(&mut received).unwrap();
    assert!(received == expected, "different bytes came back");
}

/// Sends the pieces, then takes everything up to the close.
fn transcript<'a>(
    address: SocketAddr,
    pieces: impl IntoIterator<Item = &'a [u8]>,
    half_close: bool,
) -> String {
    let mut stream = Client::connect(address).unwrap().stream;
    // The server may close before it has read everything.
    let _ = pieces.into_iter().try_for_each(|piece| stream.write_all(piece));
    if half_close {
        let _ = stream.shutdown(Shutdown::Write);
    }
    read_to_close(&mut stream)
}

#[test]
fn a_512_mb_value_is_spliced_both_ways_byte_for_byte() {
    const BLOCKS: usize = 512;
    let server = redis("");
    // Redis goes silent while it grows its buffers, which is not what this test is about.
    let proxy = Proxy::before(&server, "--suspect-after 5s");
    let mut client = proxy.linked_client();
    let noise = random_bytes(1, (1 << 20) + BLOCKS);
    let blocks = || (0..BLOCKS).map(|index| &noise[index..index + (1 << 20)]);
    let before = resident_bytes(proxy.process.id()).unwrap();

    client.stream.write_all(b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$536870912\r\n").unwrap();
    blocks().for_each(|block| client.stream.write_all(block).unwrap());
    client.stream.write_all(b"\r\nGET k\r\nPING\r\n").unwrap();
    expect(&mut client, b"+OK\r\n$536870912\r\n");
    blocks().for_each(|block| expect(&mut client, block));
    expect(&mut client, b"\r\n+PONG\r\n");

    assert!(resident_bytes(proxy.process.id()).unwrap() < before + (2 << 20));
    for direction in ["request", "reply"] {
        assert!(bytes_metric(&proxy, direction, "spliced") > 511.0 * 1_048_576.0);
        assert!(bytes_metric(&proxy, direction, "copied") < 65_536.0);
    }
}

#[test]
fn small_requests_are_copied() {
    let server = redis("");
    let proxy = Proxy::before(&server, "");
    proxy.linked_client();
    assert_eq!(
        (bytes_metric(&proxy, "request", "copied"), bytes_metric(&proxy, "reply", "copied")),
        (14.0, 7.0)
    );
    assert_eq!(bytes_metric(&proxy, "request", "spliced") + bytes_metric(&proxy, "reply", "spliced"), 0.0);
}

#[test]
fn random_pipelines_cut_at_random_get_the_same_replies_as_direct() {
    let server = redis("");
    let proxy = Proxy::before(&server, "");
    for seed in 0..30 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut script = b"FLUSHALL\r\n".to_vec();
        for _ in 0..25 {
            let length = [0, 5, 16_380, 32_760, 49_150, 300_000][rng.usize(..6)] + rng.usize(..12);
            let value = random_bytes(rng.u64(..), length)
                .iter()
                .map(|byte| b"$*\r\n019a"[usize::from(byte % 8)])
                .collect::<Vec<_>>();
            script.extend(match rng.u8(..9) {
                0 => encode(&[&b"SET"[..], b"k", &value]),
                1 => encode(&[&b"RPUSH"[..], b"list", &value, b"x"]),
                2 => encode(&[&b"EVAL"[..], b"return {ARGV[1], {1, false}}", b"0", &value]),
                3 => encode(&[&b"HSET"[..], b"hash", b"field", &value]),
                4 => b"MULTI\r\nGET k\r\nHGETALL hash\r\nEXEC\r\n".into(),
                5 => b"LRANGE list -3 -1\nBLPOP list 0.005\r\n".into(),
                6 => b"\r\n*0\r\nECHO \"a \\x41\"\r\nNOSUCH\r\n".into(),
                7 => b"CLIENT REPLY SKIP\r\nGET k\r\n".into(),
                _ => b"GET k\r\n".into(),
            });
        }
        script.extend(b"QUIT\r\n");
        let hello: &[u8] = if seed % 2 == 0 { b"" } else { b"CLIENT REPLY SKIP\r\nHELLO 3\r\n" };
        let mut rest = script.as_slice();
        let cuts = std::iter::from_fn(|| {
            let longest = [3, 200, 70_000][rng.usize(..3)].min(rest.len());
            rest.split_off(..rng.usize(longest.min(1)..=longest)).filter(|piece| !piece.is_empty())
        });
        let relayed = transcript(proxy.address, [hello].into_iter().chain(cuts), false);
        assert!(relayed == transcript(server.address, [hello, &script], false), "seed {seed}");
        assert!(relayed.starts_with("+OK\r\n"));
    }
    assert!(bytes_metric(&proxy, "reply", "spliced") > 0.0);
}

#[test]
fn malformed_bytes_get_the_answer_of_redis_itself() {
    let server = redis("");
    let proxy = Proxy::before(&server, "");
    let endless_line = vec![b'a'; 70_000];
    for bytes in [
        &b"*1\r\n+PING\r\n"[..],
        b"PING\r\n*x\r\n",
        b"*1\r\n$-5\r\n",
        b"*1\r\n$999999999999\r\n",
        b"*99999999999999999999\r\n",
        b"SET a \"b\r\n",
        &endless_line,
    ] {
        let direct = transcript(server.address, [bytes], false);
        assert!(direct.contains("-ERR Protocol error"), "{direct}");
        assert_eq!(transcript(proxy.address, [bytes], false), direct);
    }
}

#[test]
fn a_protocol_error_reaches_a_client_that_is_still_sending() {
    let server = redis("");
    let proxy = Proxy::before(&server, "");
    let answer = transcript(proxy.address, [b"*1\r\n$999999999999\r\n", vec![0; 8 << 20].as_slice()], false);
    assert_eq!(answer, "-ERR Protocol error: invalid bulk length\r\n");
}

#[test]
fn a_client_that_half_closes_gets_its_replies() {
    let server = redis("");
    let proxy = Proxy::before(&server, "");
    assert_eq!(transcript(proxy.address, [&b"SET a 1\r\nINCR a\r\n"[..]], true), "+OK\r\n:2\r\n");
}

#[test]
fn a_blocked_client_that_closes_takes_no_element() {
    let server = redis("");
    let proxy = Proxy::before(&server, "");
    let mut client = proxy.client();
    client.send(&["BLPOP", "queue", "0"]).unwrap();
    until("BLPOP to block", || server.info("blocked_clients").unwrap() == "1");
    drop(client);
    until("the close to reach Redis", || server.info("blocked_clients").unwrap() == "0");
    proxy.wait_for_status("no client", |status| status["clients"]["open"] == 0);
}

#[test]
fn stalled_readers_use_up_the_pipes_and_the_rest_copy() {
    let server = redis("");
    let value = random_bytes(2, 12 << 20);
    server.client().unwrap().run(&[&b"SET"[..], b"k", &value]).unwrap();
    let proxy = Proxy::before(&server, "--threads 1 --suspect-after 5s");
    let stall = || {
        let mut client = proxy.client();
        client.send(&["GET", "k"]).unwrap();
        client.stream.peek(&mut [0]).unwrap();
        client
    };
    let mut stalled: Vec<_> = (0..20).map(|_| stall()).collect();
    // Each stalled reader ends up with one of the 16 pipes, while there is one.
    until("a large reply to be copied", || {
        let before = bytes_metric(&proxy, "reply", "copied");
        assert!(
            proxy.client().call(&["GETRANGE", "k", "0", "999999"]).unwrap()
                == Reply::BulkString(value[..1_000_000].into())
        );
        bytes_metric(&proxy, "reply", "copied") >= before + 1_000_000.0
    });

    // Those that leave do so with bytes in their pipes, which nobody else may get.
    stalled.drain(..10);
    for client in stalled.iter_mut().chain([&mut stall()]) {
        expect(client, format!("${}\r\n", value.len()).as_bytes());
        expect(client, &value);
    }
}

#[test]
fn quiet_connections_outlast_every_timeout() {
    let server = redis("");
    let proxy = Proxy::before(&server, "--hold-timeout 1s --login-timeout 1s");
    let [mut plain, mut subscriber, mut popper, mut reader] =
        ["PING", "SUBSCRIBE news", "PING", "PING"].map(|command| after(proxy.client(), &[command]));
    popper.send(&["BLPOP", "jobs", "0"]).unwrap();
    reader.send(&["XREAD", "BLOCK", "0", "STREAMS", "log", "0"]).unwrap();
    // This test is about the passing of time, so it sleeps.
    std::thread::sleep(Duration::from_secs(rolecall_testkit::soak(2, 660)));

    for command in
        [&["PUBLISH", "news", "hi"][..], &["RPUSH", "jobs", "job"], &["XADD", "log", "1-1", "a", "b"]]
    {
        plain.run(command).unwrap();
    }
    let received = [&mut subscriber, &mut popper, &mut reader].map(|client| client.next_text().unwrap());
    assert_eq!(received, ["message news hi", "jobs job", "log 1-1 a b"]);
}
