//! Random commands from several clients at once get the same replies directly and through both modes.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::thread;

use fastrand::Rng;
use rolecall_proxy::session::ProtocolState;
use rolecall_sandbox::{Client, encode};

use crate::support::{Proxy, read_to_close, redis};

const CLIENTS: u64 = 6;
const CONNECTIONS_EACH: u64 = 10;
const LOGINS: [&[&str]; 4] =
    [&["AUTH pw"], &["AUTH pw", "SELECT 1"], &["AUTH pw", "HELLO 3"], &["AUTH ann her"]];

/// `@` is the client's own prefix, and `#` a random value. `;` parts commands.
const COMMON: [&str; 19] = [
    "GET @s",
    "GET @s",
    "SET @s #",
    "set @s # GET",
    "APPEND @s #",
    "INCR @n",
    "INCR @s",
    "MGET @s @n @none",
    "RPUSH @l # #",
    "LPOP @l",
    "LRANGE @l 0 3",
    "HSET @h f 1;HGETALL @h",
    "ZINCRBY @z 1.5 m;ZREVRANGEBYSCORE @z +inf 0 WITHSCORES",
    "DEL @s @l",
    "ECHO #",
    "PING",
    "GET",
    "LLEN @s",
    "PUBLISH @quiet #",
];
const RARE: [&str; 21] = [
    "MULTI;INCR @n;GET @s;EXEC",
    "MULTI;INCR @n;DISCARD",
    "MULTI",
    "EXEC",
    "WATCH @s",
    "UNWATCH",
    "SELECT 1",
    "SELECT 99",
    "HELLO 3",
    "HELLO 2",
    "AUTH ann her",
    "RESET;GET @s;AUTH pw",
    "CLIENT SETNAME @name",
    "CLIENT GETNAME",
    "ACL WHOAMI",
    "RPUSH @q x;BLPOP @q 0",
    "DISCARD;SUBSCRIBE @a @b;PING;UNSUBSCRIBE @a @b",
    "WAIT 0 0",
    "EVAL return(redis.call('INCR',KEYS[1])) 1 @n",
    "NO.SUCH @s",
    "SETRANGE @big 70000 x;GET @big",
];
const RAW: [&[u8]; 3] = [b"PING\r\n", b"\r\n", b"*0\r\n"];
const ENDINGS: [&[u8]; 5] = [
    b"*1\r\n$4\r\nQUIT\r\n",
    b"*x\r\n",
    b"*1\r\n:1\r\n",
    b"*2\r\n$4\r\nECHO\r\n$9\r\nhalf",
    b"*1\r\n$4\r\nPING\r\n",
];

fn commands(template: &str, prefix: &str, random: &mut Rng) -> Vec<u8> {
    let mut word = |word: &str| match word {
        "#" => {
            let length = if random.u8(..60) == 0 { random.usize(..40_000) } else { random.usize(..80) };
            (0..length).map(|_| *random.choice(b"\r\n*$+->1x\0").unwrap()).collect()
        }
        word => word.replace('@', prefix).into_bytes(),
    };
    template.split(';').flat_map(|it| encode(&Vec::from_iter(it.split(' ').map(&mut word)))).collect()
}

fn burst(prefix: &str, random: &mut Rng) -> Vec<u8> {
    // Alone, since Redis 8 does not answer a failed AUTH that is behind other replies.
    if random.u8(..80) == 0 {
        return commands("AUTH ann wrong", prefix, random);
    }
    let count = if random.u8(..100) == 0 { 300 } else { random.usize(1..5) };
    let mut one = || match random.u8(..50) {
        0 => random.choice(RAW).unwrap().to_vec(),
        1..4 => commands(random.choice(RARE).unwrap(), prefix, random),
        _ => commands(random.choice(COMMON).unwrap(), prefix, random),
    };
    (0..count).flat_map(|_| one()).collect()
}

fn send_in_pieces(client: &mut Client, mut bytes: &[u8], random: &mut Rng) {
    while !bytes.is_empty() {
        let length = if random.bool() { bytes.len() } else { random.usize(1..=bytes.len()) };
        client.stream.write_all(bytes.split_off(..length).unwrap()).unwrap();
        thread::yield_now();
    }
}

/// The replies to each burst of one connection.
fn transcript(address: SocketAddr, seed: u64) -> Vec<String> {
    let (mut random, prefix) = (Rng::with_seed(seed), format!("{seed}:"));
    let (mut client, mut tracker) = (Client::connect(address).unwrap(), ProtocolState::default());
    let mut bursts = vec![commands(&random.choice(LOGINS).unwrap().join(";"), "", &mut random)];
    bursts.extend((0..40).map(|_| burst(&prefix, &mut random)));
    let mut replies = Vec::new();
    for burst in bursts {
        send_in_pieces(&mut client, &burst, &mut random);
        tracker.send(&burst);
        let (mut reply, mut chunk) = (Vec::new(), [0; 16 << 10]);
        while !tracker.is_quiet() {
            let count = client.stream.read(&mut chunk).unwrap_or_default();
            assert!(
                count > 0,
                "{address}, seed {seed}: {} got only {}",
                burst.escape_ascii(),
                reply.escape_ascii()
            );
            tracker.receive(&chunk[..count]);
            reply.extend_from_slice(&chunk[..count]);
        }
        replies.push(without_ids(&String::from_utf8_lossy(&reply)));
    }
    // In one piece, since bytes that come after Redis has closed would reset the connection.
    client.stream.write_all(random.choice(ENDINGS).unwrap()).unwrap();
    // Redis may have closed already.
    let _ = client.stream.shutdown(Shutdown::Write);
    replies.push(read_to_close(&mut client.stream));
    replies
}

/// HELLO tells the connection's number.
fn without_ids(reply: &str) -> String {
    reply.split("\r\nid\r\n:").map(|part| part.trim_start_matches(|it: char| it.is_ascii_digit())).collect()
}

#[test]
fn replies_are_the_same_directly_and_through_both_modes() {
    let server = redis("requirepass pw\nuser ann on >her ~* &* +@all -lpop\n");
    let proxies = ["", "--share --threads 1"].map(|flags| {
        let mut command = crate::support::rolecall();
        command.env("ROLECALL_PASSWORD", "pw");
        Proxy::start_with(command, &format!("--backend {} {flags}", server.address))
    });
    // With these open, a client shares from its third command.
    let _anchors = LOGINS.map(|login| proxies[1].sharing_client(login));
    let [direct, one_to_one, shared] =
        [server.address, proxies[0].address, proxies[1].address].map(|address| {
            server.client().unwrap().log_in(Some(b"pw")).unwrap().run(&["FLUSHALL"]).unwrap();
            let client = |index| {
                let seeds = index * CONNECTIONS_EACH..(index + 1) * CONNECTIONS_EACH;
                thread::spawn(move || seeds.map(|seed| transcript(address, seed)).collect::<Vec<_>>())
            };
            Vec::from_iter((0..CLIENTS).map(client))
                .into_iter()
                .flat_map(|it| it.join().unwrap())
                .collect::<Vec<_>>()
        });
    for (mode, transcripts) in [("one-to-one", one_to_one), ("shared", shared)] {
        for (seed, (got, expected)) in transcripts.iter().zip(&direct).enumerate() {
            for (burst, (got, expected)) in got.iter().zip(expected).enumerate() {
                assert_eq!(got, expected, "{mode}, seed {seed}, burst {burst}");
            }
        }
    }
    let left = proxies[1].metric("rolecall_shared_left_total");
    assert!(left >= (CLIENTS * CONNECTIONS_EACH) as f64, "only {left} stretches were shared");
}
