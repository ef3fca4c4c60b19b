//! Compares the streaming framers with themselves under different chunking, and with a plain recursive parser.

use redis_protocol::resp2::decode::decode;
use rolecall_redis::commands::{CommandKind, CommandName};

use super::Chunker;
use crate::resp::reply::FrameKind;
use crate::resp::request::RequestFramer;
use crate::resp::{LARGE_PAYLOAD, MAX_SHARED_PIPELINE, ReplyFramer, ShareableBatch};
use crate::session::{ProtocolState, ends_a_stall};

/// Says why the reference parser stopped.
#[derive(PartialEq)]
enum Stop {
    Incomplete,
    /// The bytes are not plainly well formed, so a framer may give up on them.
    Irregular,
}

/// Gives the offset at which each frame ends, with what `$describe` says of it, and whether the framer gave up.
macro_rules! frames {
    ($framer:ty, $stream:expr, $chunker:expr, $describe:expr) => {{
        let (mut framer, mut chunker, mut at, mut frames) = (<$framer>::default(), $chunker, 0, Vec::new());
        while at < $stream.len() {
            let left = $stream.len() - at;
            let (count, is_spliced) =
                chunker.as_mut().map_or((left, false), |it: &mut Chunker| it.next(left, framer.body_left()));
            let mut chunk = &$stream[at..at + count];
            let frame = if is_spliced { framer.skip(count as u64) } else { framer.next(&mut chunk) };
            at += count - if is_spliced { 0 } else { chunk.len() };
            assert_eq!(frame.is_some(), framer.is_between());
            frames.extend(frame.map(|frame| (at, $describe(&framer, frame))));
        }
        (frames, framer.is_lost())
    }};
}

/// Checks where each command ends, and which command it is taken for.
pub fn requests(stream: &[u8]) {
    let describe = |framer: &RequestFramer, command| {
        (command != CommandKind::Empty).then(|| framer.name.text().to_vec())
    };
    let with_command = |framer: &RequestFramer, command| (command, describe(framer, command));
    let [whole, cut] = chunkers(stream).map(|chunker| frames!(RequestFramer, stream, chunker, with_command));
    assert_eq!(whole, cut);
    assert_agrees(stream, frames!(RequestFramer, stream, None, describe), |bytes| {
        Ok(parse_command(bytes)?.map(|name| CommandName::of(name).text().to_vec()))
    });
}

/// Checks where each frame from the server ends, and whether it is taken for a push.
pub fn replies(stream: &[u8]) {
    let is_push = |_: &ReplyFramer, kind| kind == FrameKind::Push;
    let [whole, cut] = chunkers(stream).map(|chunker| frames!(ReplyFramer, stream, chunker, is_push));
    assert_eq!(whole, cut);
    assert_agrees(stream, whole, |bytes| {
        let is_push = bytes.starts_with(b">");
        parse_value(bytes).map(|()| is_push)
    });
}

/// Checks that a batch holds only whole, plain commands, and that bytes which come later do not change its verdict.
pub fn batches(stream: &[u8]) {
    let batch = ShareableBatch::at_front_of(stream, MAX_SHARED_PIPELINE);
    assert!(batch.is_last || stream.len() - batch.bytes < LARGE_PAYLOAD);

    let (mut protocol, mut rest) = (ProtocolState::with_sharing(), &stream[..batch.bytes]);
    protocol.send(rest);
    assert!(protocol.commands_sent() == batch.commands as u64 && protocol.may_stop_sending());
    protocol.receive(&b"+OK\r\n".repeat(batch.commands));
    assert!(protocol.is_quiet() && protocol.replay().is_empty() && !protocol.is_watching());
    (0..batch.commands).for_each(|_| rest = &rest[decode(rest).unwrap().unwrap().1..]);
    assert!(rest.is_empty());

    for cut in (0..stream.len()).step_by(1 + stream.len() / 100) {
        let early = ShareableBatch::at_front_of(&stream[..cut], MAX_SHARED_PIPELINE);
        assert!(early.bytes <= batch.bytes && (!early.is_last || early == batch));
    }
    assert!(!(ends_a_stall(stream) && protocol.adopt_login(stream)));
}

fn chunkers(stream: &[u8]) -> [Option<Chunker>; 2] {
    [None, Some(Chunker::new(stream.iter().map(|byte| u64::from(*byte)).sum()))]
}

/// A framer must find the frames that `parse` finds, and may differ only from the first irregular one on.
fn assert_agrees<T: PartialEq + std::fmt::Debug>(
    stream: &[u8],
    (found, is_lost): (Vec<(usize, T)>, bool),
    parse: impl Fn(&mut &[u8]) -> Result<T, Stop>,
) {
    let (mut rest, mut expected) = (stream, Vec::new());
    let stop = loop {
        match parse(&mut rest) {
            Ok(frame) => expected.push((stream.len() - rest.len(), frame)),
            Err(stop) => break stop,
        }
    };
    assert!(found.starts_with(&expected), "{found:?} {expected:?}");
    assert!(stop == Stop::Irregular || found.len() == expected.len(), "{found:?} {expected:?}");
    // The framer may see a fault in a header before its line has ended.
    assert!(!is_lost || expected.last().map_or(0, |(end, _)| *end) < stream.len());
}

/// Gives the command's name, or `None` for an empty command.
fn parse_command<'a>(bytes: &mut &'a [u8]) -> Result<Option<&'a [u8]>, Stop> {
    let line = parse_line(bytes)?;
    let Some(count) = line.strip_prefix(b"*") else {
        if line.iter().any(|byte| b"\0\x0b\x0c\"'".contains(byte)) {
            return Err(Stop::Irregular);
        }
        return Ok(line.split(u8::is_ascii_whitespace).find(|word| !word.is_empty()));
    };
    let mut name = None;
    for _ in 0..parse_length(count)?.unwrap_or(0) {
        let length = parse_line(bytes)?.strip_prefix(b"$").ok_or(Stop::Irregular)?;
        name = name.or(Some(parse_body(bytes, parse_length(length)?.ok_or(Stop::Irregular)?)?));
    }
    Ok(name)
}

fn parse_value(bytes: &mut &[u8]) -> Result<(), Stop> {
    let (kind, header) = parse_line(bytes)?.split_first().ok_or(Stop::Irregular)?;
    let members = match kind {
        b'+' | b'-' | b':' | b'_' | b',' | b'#' | b'(' => 0,
        b'$' | b'=' | b'!' => {
            return parse_length(header)?.map_or(Ok(()), |it| parse_body(bytes, it).map(drop));
        }
        b'*' | b'~' | b'>' => parse_length(header)?.unwrap_or(0),
        b'%' => 2 * parse_length(header)?.unwrap_or(0),
        b'|' => 2 * parse_length(header)?.ok_or(Stop::Irregular)? + 1,
        _ => return Err(Stop::Irregular),
    };
    (0..members).try_for_each(|_| parse_value(bytes))
}

/// Gives the line without its line feed.
fn parse_line<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8], Stop> {
    let (line, rest) = bytes.split_at(memchr::memchr(b'\n', bytes).ok_or(Stop::Incomplete)?);
    *bytes = &rest[1..];
    Ok(line)
}

/// Gives `None` for a negative length. Like Redis, it accepts only one spelling of each number.
fn parse_length(header: &[u8]) -> Result<Option<usize>, Stop> {
    let text = header.strip_suffix(b"\r").and_then(|digits| str::from_utf8(digits).ok());
    let number = text.and_then(|text| text.parse::<i32>().ok().filter(|number| number.to_string() == text));
    Ok(number.ok_or(Stop::Irregular)?.try_into().ok())
}

/// Like Redis, it skips the two bytes after the body without looking at them.
fn parse_body<'a>(bytes: &mut &'a [u8], length: usize) -> Result<&'a [u8], Stop> {
    Ok(&bytes.split_off(..length + 2).ok_or(Stop::Incomplete)?[..length])
}
