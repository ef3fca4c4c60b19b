//! Compares the framers with the `redis-protocol` crate, on frames that it has encoded.

use bytes::BytesMut;
use fastrand::Rng;
use redis_protocol::resp2::types::BytesFrame as Resp2;
use redis_protocol::resp3::types::{BytesFrame as Resp3, VerbatimStringFormat};
use redis_protocol::{resp2, resp3};

use super::reply::{FrameKind, ReplyFramer};
use super::request::RequestFramer;

const SEEDS: u64 = 500;

/// Gives mostly bytes that mean something in RESP, so that a framer that looks into bodies is caught.
pub(crate) fn noise(rng: &mut Rng, longest: usize) -> Vec<u8> {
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

/// Feeds a framer in random cuts, skipping bodies at random as a splice would, and gives the
/// offset at which each frame ended.
macro_rules! ends {
    ($framer:expr, $rng:expr, $stream:expr) => {{
        let (mut framer, mut at, mut ends) = ($framer, 0, Vec::new());
        while at < $stream.len() {
            let cut = $rng.usize(1..=($stream.len() - at).min(40));
            let ended = if framer.body_left() > 0 && $rng.bool() {
                let count = cut.min(framer.body_left() as usize);
                at += count;
                framer.skip(count as u64)
            } else {
                let mut chunk = &$stream[at..at + cut];
                let ended = framer.next(&mut chunk);
                at += cut - chunk.len();
                ended
            };
            assert_eq!(ended.is_some(), framer.is_between());
            ends.extend(ended.map(|_| at));
        }
        ends
    }};
}

/// Gives where frames end according to a decoder that gives the length of the first one.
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
fn deep_nesting_needs_no_stack() {
    let mut stream = b"*1\r\n".repeat(1_000_000);
    stream.extend(b":1\r\n");
    assert_eq!(ReplyFramer::default().next(&mut &stream[..]), Some(FrameKind::Reply));
}
