//! Finds the commands at the front of a buffer that may travel on a connection that other clients use too.

use rolecall_redis::commands::{CommandName, CommandSpec, Sharing};

use super::length::whole_header;

/// From this size on, a command or a reply gains nothing from sharing, and is better spliced.
pub(crate) const LARGE_PAYLOAD: usize = 16 << 10;
/// A client with more commands in flight makes batches of its own.
pub(crate) const MAX_SHARED_PIPELINE: usize = 256;
/// This is the length of a header such as `$16383\r\n`.
const MAX_HEADER_BYTES: usize = 8;

/// Measures the whole, shareable commands at the front of some bytes.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct ShareableBatch {
    pub bytes: usize,
    pub commands: usize,
    /// Whatever follows cannot be shared, however it goes on.
    pub is_last: bool,
}

enum BatchEnd {
    Incomplete,
    NotShareable,
}

impl ShareableBatch {
    /// It is stricter than any server, since a protocol error would close the connection for everyone.
    pub fn at_front_of(bytes: &[u8], max_commands: usize) -> Self {
        let mut batch = Self::default();
        while batch.bytes < bytes.len() {
            let window = &bytes[batch.bytes..bytes.len().min(batch.bytes + LARGE_PAYLOAD)];
            match command_length(window) {
                Ok(length) if batch.commands < max_commands => {
                    (batch.bytes, batch.commands) = (batch.bytes + length, batch.commands + 1);
                }
                Err(BatchEnd::Incomplete) if window.len() < LARGE_PAYLOAD => break,
                _ => return Self { is_last: true, ..batch },
            }
        }
        batch
    }
}

/// Gives the words of the first command, or none unless that command is small and has all arrived.
pub(crate) fn first_words(mut bytes: &[u8]) -> Vec<&[u8]> {
    let words =
        take_header(b'*', &mut bytes).and_then(|count| (0..count).map(|_| take_word(&mut bytes)).collect());
    words.unwrap_or_default()
}

#[inline]
fn command_length(bytes: &[u8]) -> Result<usize, BatchEnd> {
    let mut rest = bytes;
    let arguments = take_header(b'*', &mut rest)?.checked_sub(1).ok_or(BatchEnd::NotShareable)?;
    if CommandSpec::of(&CommandName::of(take_word(&mut rest)?)).sharing != Sharing::Shared {
        return Err(BatchEnd::NotShareable);
    }
    (0..arguments).try_for_each(|_| take_word(&mut rest).map(drop))?;
    Ok(bytes.len() - rest.len())
}

#[inline]
fn take_word<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8], BatchEnd> {
    let length = take_header(b'$', bytes)?;
    match bytes.split_at_checked(length) {
        Some((word, [b'\r', b'\n', rest @ ..])) => {
            *bytes = rest;
            Ok(word)
        }
        None | Some((_, [] | [b'\r'])) => Err(BatchEnd::Incomplete),
        Some(_) => Err(BatchEnd::NotShareable),
    }
}

#[inline]
fn take_header(kind: u8, bytes: &mut &[u8]) -> Result<usize, BatchEnd> {
    let Some((number, rest)) = whole_header(kind, bytes) else { return Err(end_at_header(kind, bytes)) };
    *bytes = rest;
    if number < LARGE_PAYLOAD { Ok(number) } else { Err(BatchEnd::NotShareable) }
}

/// A header counts as incomplete only where Redis too would wait for more.
#[cold]
fn end_at_header(kind: u8, bytes: &[u8]) -> BatchEnd {
    let may_go_on = match bytes.strip_suffix(b"\r").unwrap_or(bytes) {
        [] => bytes.is_empty(),
        [first, digits @ ..] => *first == kind && digits.iter().all(u8::is_ascii_digit),
    };
    if may_go_on && bytes.len() < MAX_HEADER_BYTES { BatchEnd::Incomplete } else { BatchEnd::NotShareable }
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::resp::words::encode;

    fn batch(bytes: &[u8]) -> (usize, usize, bool) {
        let ShareableBatch { bytes, commands, is_last } =
            ShareableBatch::at_front_of(bytes, MAX_SHARED_PIPELINE);
        (bytes, commands, is_last)
    }

    #[test]
    fn a_command_counts_only_once_it_is_whole() {
        let (get, set) = (encode(&["GeT", "k"]), encode(&["SET", "", &"v".repeat(LARGE_PAYLOAD - 40)]));
        let both = [&get[..], &set].concat();
        for cut in get.len()..both.len() {
            assert_eq!(batch(&both[..cut]), (get.len(), 1, false), "{cut}");
        }
        assert_eq!(batch(&both), (both.len(), 2, false));
        assert_eq!(
            batch(&get.repeat(MAX_SHARED_PIPELINE + 1)),
            (get.len() * MAX_SHARED_PIPELINE, MAX_SHARED_PIPELINE, true)
        );
    }

    #[test]
    fn whatever_is_unusual_ends_the_batch_without_waiting_for_more() {
        let many = encode(&[&["MGET"][..], &["k"; LARGE_PAYLOAD / 7]].concat());
        let unfit: [&[u8]; 16] = [
            b"P",
            b"\r",
            b"*0\r\n",
            b"*-",
            b"*01\r\n",
            b"*1\n",
            b"*1\r\n:",
            b"*1\r\n$-",
            b"*1\r\n$4\r\nPINGx",
            b"*1\r\n$4\r\nPING\rx",
            b"*99999999",
            b"*3\r\n$5\r\nBLPOP\r\n",
            b"*1\r\n$21\r\ngeoradiusbymember_rox\r\n",
            b"*1\r\n$4\r\nget\0\r\n",
            b"*2\r\n$4\r\nECHO\r\n$16384\r\n",
            &many,
        ];
        let ping = encode(&["PING"]);
        for bytes in unfit {
            assert_eq!(batch(&[&ping, bytes].concat()), (ping.len(), 1, true), "{}", bytes.escape_ascii());
        }
    }
}
