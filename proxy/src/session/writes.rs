//! Tells which of a connection's replies may report a write, and so must wait for the replicas.
//!
//! It remembers only the last write that was sent. So a read's reply waits too if a write is in flight behind it.

use rolecall_redis::commands::{CommandName, CommandSpec};

use super::state::ProtocolState;
use crate::resp::length::{take_whole_string, whole_header};

/// A server gives these errors to commands that it has not run. The first two come while a script keeps it from
/// answering the confirmer.
const REFUSALS: [&[u8]; 3] = [b"-BUSY ", b"-UNKILLABLE ", b"-NOAUTH "];

impl ProtocolState {
    /// Says whether a write's reply has begun since [`Self::take_unconfirmed`]. The rest of a large reply need not wait
    /// again.
    #[inline]
    pub(crate) fn has_unconfirmed_reply(&self) -> bool {
        self.has_unconfirmed_reply
    }

    #[inline]
    pub(crate) fn take_unconfirmed(&mut self) -> bool {
        std::mem::take(&mut self.has_unconfirmed_reply)
    }

    /// Counts the replies of which at least one byte has passed.
    #[inline]
    pub(super) fn replies_begun(&self) -> u64 {
        self.answered + u64::from(self.replies.is_inside_reply())
    }

    /// `bytes` have just passed, and `begun_before` is from before them.
    #[inline]
    pub(super) fn note_replies_to_writes(&mut self, bytes: &[u8], begun_before: u64) {
        self.has_unconfirmed_reply |= if self.is_opaque() {
            self.sent_through_last_write > 0 || self.requests.is_lost()
        } else {
            let begun = self.replies_begun().saturating_sub(begun_before);
            begun_before < self.sent_through_last_write && begun > 0 && !are_refusals(bytes, begun)
        };
    }
}

/// Says whether the bytes are that many refusals, and nothing else.
#[inline]
fn are_refusals(bytes: &[u8], count: u64) -> bool {
    let lines = || bytes.split_inclusive(|byte| *byte == b'\n');
    bytes.starts_with(b"-")
        && lines().all(|line| REFUSALS.iter().any(|refusal| line.starts_with(refusal)))
        && lines().count() as u64 == count
}

/// Says whether enough of the first command has arrived to show that it neither writes nor begins a transaction.
pub(crate) fn begins_with_read(unsent: &[u8]) -> bool {
    let name = match whole_header(b'*', unsent) {
        Some((1.., mut rest)) => take_whole_string(&mut rest),
        _ => unsent.iter().position(u8::is_ascii_whitespace).map(|end| &unsent[..end]),
    };
    name.map(CommandName::of).is_some_and(|name| !CommandSpec::of(&name).writes && name.text() != b"multi")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resp::encode;

    /// Sends the commands, and says for each chunk of replies whether it must wait.
    fn waits<const N: usize>(commands: &[&str], chunks: [&str; N]) -> [bool; N] {
        let mut protocol = ProtocolState::default();
        commands.iter().for_each(|it| protocol.send(&encode(&it.split(' ').collect::<Vec<_>>())));
        chunks.map(|chunk| {
            protocol.receive(chunk.as_bytes());
            protocol.take_unconfirmed()
        })
    }

    #[test]
    fn only_the_start_of_a_reply_to_a_write_waits() {
        assert_eq!(waits(&["GET k"], ["$1\r\nv\r\n"]), [false]);
        assert_eq!(waits(&["SET k v", "GET k"], ["+OK\r\n", "$1\r\nv\r\n"]), [true, false]);
        assert_eq!(waits(&["LPOP k"], ["$2\r\nv", "v\r\n"]), [true, false]);
        assert_eq!(waits(&["LPOP k", "INCR n"], ["$2\r\nv", "v\r\n:", "1\r\n"]), [true, true, false]);
        assert_eq!(waits(&["BLPOP k 0"], ["*2\r\n$1\r\nk\r\n$1\r\nv\r\n"]), [true]);
        assert_eq!(waits(&["JSON.GET k"], ["$1\r\nv\r\n"]), [true]);
    }

    #[test]
    fn a_push_that_is_cut_in_two_does_not_pass_for_the_reply_behind_it() {
        assert_eq!(waits(&["SET k v"], [">2\r\n$10\r\ninvalidate\r\n", "_\r\n+OK\r\n"]), [false, true]);
    }

    #[test]
    fn a_refusal_does_not_wait_but_a_scripts_error_does() {
        assert_eq!(waits(&["SET k v", "SET k v"], ["-BUSY a script\r\n-NOAUTH log in\r\n"]), [false]);
        assert_eq!(waits(&["SET k v", "SET k v"], ["-BUSY a script\r\n+OK\r\n"]), [true]);
        assert_eq!(waits(&["EVAL script 0"], ["-ERR halfway\r\n"]), [true]);
    }

    #[test]
    fn every_reply_waits_once_replies_cannot_be_matched_to_a_write_but_a_replicas_stream_never_does() {
        assert_eq!(waits(&["CLIENT REPLY SKIP", "SET k v", "GET k", "GET k"], ["$-1\r\n"; 2]), [true; 2]);
        assert_eq!(waits(&["REPLCONF capa eof", "PSYNC ? -1"], ["+OK\r\n", "+FULLRESYNC\r\n"]), [false; 2]);
    }

    #[test]
    fn a_read_is_known_by_its_name() {
        for read in ["*2\r\n$3\r\nGET\r\n$999999\r\nk", "ping\r\n", "GET k"] {
            assert!(begins_with_read(read.as_bytes()), "{read}");
        }
        for other in
            ["", "*2\r\n$3\r\nGET", "*2\r\n", "GET", "GETDEL k\r\n", "*1\r\n$5\r\nMULTI\r\n", " GET k\r\n"]
        {
            assert!(!begins_with_read(other.as_bytes()), "{other}");
        }
    }
}
