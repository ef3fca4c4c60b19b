use bytes::BytesMut;
use fastrand::Rng;
use redis_protocol::resp2::types::BytesFrame as Resp2;
use redis_protocol::resp3::types::{BytesFrame as Resp3, VerbatimStringFormat};
use redis_protocol::{resp2, resp3};

use super::state::ProtocolState;
use crate::resp::reply::{FrameKind, ReplyFramer};
use crate::resp::request::RequestFramer;

const SEEDS: u64 = 500;

/// Mostly bytes that mean something in RESP, so that a tracker that looks into bodies is caught.
fn noise(rng: &mut Rng, longest: usize) -> Vec<u8> {
    let alphabet = b"*$+-:%>|\r\n\r\n01129 a\"\0";
    (0..rng.usize(..=longest)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect()
}

fn resp2_frame(rng: &mut Rng, depth: u8) -> Resp2 {
    match rng.u8(..if depth == 0 { 5 } else { 7 }) {
        0 => Resp2::SimpleString("OK".into()),
        1 => Resp2::Error("ERR $5 *2".into()),
        2 => Resp2::Integer(rng.i64(-999..999)),
        3 => Resp2::Null,
        4 => Resp2::BulkString(noise(rng, 120).into()),
        _ => Resp2::Array((0..rng.u8(..4)).map(|_| resp2_frame(rng, depth - 1)).collect()),
    }
}

fn resp3_frame(rng: &mut Rng, depth: u8) -> Resp3 {
    let number = |data| Resp3::Number { data, attributes: None };
    let attributes = (rng.u8(..6) == 0).then(|| (0..rng.i64(1..3)).map(|n| (number(n), number(n))).collect());
    match rng.u8(..if depth == 0 { 8 } else { 12 }) {
        0 => Resp3::SimpleString { data: "OK".into(), attributes },
        1 => Resp3::Null,
        2 => Resp3::Double { data: 1.5, attributes },
        3 => Resp3::Boolean { data: rng.bool(), attributes },
        4 => Resp3::BigNumber { data: "12345678901234567890123".into(), attributes },
        5 => Resp3::BlobError { data: noise(rng, 20).into(), attributes },
        6 => Resp3::VerbatimString {
            data: noise(rng, 20).into(),
            format: VerbatimStringFormat::Text,
            attributes,
        },
        7 => Resp3::BlobString { data: noise(rng, 120).into(), attributes },
        8 => Resp3::Set { data: (0..rng.i64(..4).max(0)).map(number).collect(), attributes },
        9 => {
            let data = (0..rng.i64(0..4)).map(|key| (number(key), resp3_frame(rng, depth - 1))).collect();
            Resp3::Map { data, attributes }
        }
        _ => {
            Resp3::Array { data: (0..rng.u8(..4)).map(|_| resp3_frame(rng, depth - 1)).collect(), attributes }
        }
    }
}

/// Feeds a tracker in random cuts, skipping bodies at random as a splice would, and gives the
/// offset at which each frame ended.
macro_rules! ends {
    ($tracker:expr, $rng:expr, $stream:expr) => {{
        let (mut tracker, mut at, mut ends) = ($tracker, 0, Vec::new());
        while at < $stream.len() {
            let cut = $rng.usize(1..=($stream.len() - at).min(40));
            let ended = if tracker.body_left() > 0 && $rng.bool() {
                let count = cut.min(tracker.body_left() as usize);
                at += count;
                tracker.skip(count as u64)
            } else {
                let mut chunk = &$stream[at..at + cut];
                let ended = tracker.next(&mut chunk);
                at += cut - chunk.len();
                ended
            };
            assert_eq!(ended.is_some(), tracker.is_between());
            ends.extend(ended.map(|_| at));
        }
        ends
    }};
}

/// Where frames end according to a decoder that gives the length of the first one.
fn decoded_ends(stream: &[u8], first_length: impl Fn(&[u8]) -> usize) -> Vec<usize> {
    std::iter::successors(Some(0), |at| (*at < stream.len()).then(|| at + first_length(&stream[*at..])))
        .skip(1)
        .collect()
}

fn resp2_ends(stream: &[u8]) -> Vec<usize> {
    decoded_ends(stream, |bytes| resp2::decode::decode(bytes).unwrap().unwrap().1)
}

#[test]
fn commands_end_where_redis_protocol_says() {
    for seed in 0..SEEDS {
        let (mut rng, mut stream) = (Rng::with_seed(seed), BytesMut::new());
        for _ in 0..8 {
            let words = (0..rng.u8(..5)).map(|_| Resp2::BulkString(noise(&mut rng, 120).into())).collect();
            resp2::encode::extend_encode(&mut stream, &Resp2::Array(words), false).unwrap();
        }
        assert_eq!(ends!(RequestFramer::default(), rng, stream), resp2_ends(&stream), "seed {seed}");
    }
}

#[test]
fn resp2_replies_end_where_redis_protocol_says() {
    for seed in 0..SEEDS {
        let (mut rng, mut stream) = (Rng::with_seed(seed), BytesMut::new());
        for _ in 0..8 {
            resp2::encode::extend_encode(&mut stream, &resp2_frame(&mut rng, 3), false).unwrap();
        }
        assert_eq!(ends!(ReplyFramer::default(), rng, stream), resp2_ends(&stream), "seed {seed}");
    }
}

#[test]
fn resp3_replies_end_where_redis_protocol_says() {
    for seed in 0..SEEDS {
        let (mut rng, mut stream) = (Rng::with_seed(seed), BytesMut::new());
        for _ in 0..8 {
            resp3::encode::complete::extend_encode(&mut stream, &resp3_frame(&mut rng, 3), false).unwrap();
        }
        let expected =
            decoded_ends(&stream, |bytes| resp3::decode::complete::decode(bytes).unwrap().unwrap().1);
        assert_eq!(ends!(ReplyFramer::default(), rng, stream), expected, "seed {seed}");
    }
}

#[test]
fn noise_gives_the_same_state_however_it_is_cut() {
    for seed in 0..SEEDS * 20 {
        let stream = noise(&mut Rng::with_seed(seed), 30);
        let (mut whole, mut cut) = (ProtocolState::default(), ProtocolState::default());
        whole.send(&stream);
        whole.receive(&stream);
        stream.chunks(1).for_each(|byte| cut.send(byte));
        stream.chunks(1).for_each(|byte| cut.receive(byte));
        assert_eq!(format!("{whole:?}"), format!("{cut:?}"), "seed {seed}");
    }
}

#[test]
fn the_shortcuts_agree_with_reading_byte_by_byte_even_on_damaged_frames() {
    for seed in 0..SEEDS * 20 {
        let mut rng = Rng::with_seed(seed);
        let mut stream =
            b"*2\r\n$3\r\nGET\r\n$10\r\n0123456789\r\n*1\r\n$5\r\nMULTI\r\n+OK\r\n$0\r\n\r\n".to_vec();
        let at = rng.usize(..stream.len());
        stream.splice(at..at + rng.usize(..2), noise(&mut rng, 2));
        let [whole, cut] = [stream.len(), 1].map(|size| {
            let mut protocol = ProtocolState::default();
            stream.chunks(size).for_each(|chunk| protocol.send(chunk));
            stream[4..].chunks(size).for_each(|chunk| protocol.receive(chunk));
            (protocol.sent, protocol.answered, protocol.is_opaque(), protocol.may_stop_sending())
        });
        assert_eq!(whole, cut, "seed {seed}");
    }
}

#[test]
fn deep_nesting_needs_no_stack() {
    let mut stream = b"*1\r\n".repeat(1_000_000);
    stream.extend(b":1\r\n");
    assert_eq!(ReplyFramer::default().next(&mut &stream[..]), Some(FrameKind::Reply));
}

fn after(sent: &str, received: &str) -> ProtocolState {
    let mut protocol = ProtocolState::default();
    sent.as_bytes().chunks(1).for_each(|byte| protocol.send(byte));
    protocol.receive(received.as_bytes());
    protocol
}

#[test]
fn it_is_quiet_only_when_every_command_has_its_whole_reply() {
    for (sent, received, quiet) in [
        ("", "", true),
        ("\r\n \t\n*0\r\n*-1\r\n", "", true),
        ("PING\nSET a \"b c\"\r\n", "+PONG\r\n+OK\r\n", true),
        ("PING\r\nPING\r\n", "+PONG\r\n", false),
        ("PI", "", false),
        ("GET a\r\n", "$1\r\nb", false),
        ("GET a\r\n", ">2\r\n+invalidate\r\n_\r\n", false),
        ("GET a\r\n", ">2\r\n+invalidate\r\n_\r\n_\r\n", true),
        ("BLPOP a 1\r\n", "*-1\r\n", true),
        ("CLIENT LIST\r\nGET reply\r\nPUNSUBSCRIBEX\r\n", "+a\r\n+b\r\n-c\r\n", true),
    ] {
        let protocol = after(sent, received);
        assert_eq!(protocol.is_quiet(), quiet, "{sent:?} {received:?}");
        assert!(!protocol.is_opaque(), "{sent:?} {received:?}");
    }
}

#[test]
fn traffic_that_cannot_be_counted_is_opaque() {
    for (sent, received) in [
        ("monitor\r\n", ""),
        ("\"MONI\\x54OR\"\r\n", ""),
        ("MULTI\r\n*2\r\n$12\r\nPUnsubscribe\r\n$1\r\na\r\n", ""),
        ("*3\r\n$6\r\nCLIENT\r\n$5\r\nreply\r\n$3\r\noff\r\n", ""),
        ("  client   REPLY skip\n", ""),
        ("PSYNC ? -1\r\n", ""),
        ("\x16\x03\x01\0", ""),
        ("*1\r\n+PING\r\n", ""),
        ("*01\r\n", ""),
        ("*1\r\n$-1\r\n", ""),
        ("*1\r\n$99999999999999999999999\r\n", ""),
        ("", "-ERR max number of clients reached\r\n"),
        ("GET a\r\n", "$?\r\n"),
    ] {
        assert!(after(sent, received).is_opaque(), "{sent:?} {received:?}");
    }
}

#[test]
fn sending_stops_after_the_command_or_transaction_under_way() {
    assert_eq!(after("", "").send_until_stop(b"PING\r\n"), 0);
    assert_eq!(after("PI", "").send_until_stop(b"NG\r\nPING\r\n"), 4);
    assert_eq!(after("MULTI\r\n", "").send_until_stop(b"PING\r\nEXEC\r\nPING\r\n"), 12);
    assert_eq!(after("MONITOR\r\n", "").send_until_stop(b"PING\r\nPI"), 8);
}
