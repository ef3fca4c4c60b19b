//! Recognises a command that a client sends again while the first copy is still held.
//!
//! Most libraries close the connection when a command times out, and its held bytes are then discarded. Some keep
//! the connection, so that every retry would join the held copy, and all would run once there is a master.
//!
//! Equal commands alone prove nothing, since pipelines and multiplexers send them too. A command counts as a
//! retry only if the library is known to keep its connection, and the first copy has outlived that library's default
//! timeout. A wrong guess costs the client an error, for commands that were never sent.
//!
//! A write can still run twice, as when Redis stalls without a proxy: if the master is back before the first retry, if
//! the retry differs, if the first copy had been sent before the stall, or if the wait is for a switchover.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};
use std::time::{Duration, Instant};

use rolecall_redis::commands::CommandKind;

use crate::resp::request::RequestFramer;

/// The earliest commands of a hold are the first to time out, so only those are remembered.
const MAX_COMMANDS: usize = 256;

/// Follows the bytes of one hold.
#[derive(Default)]
pub(crate) struct RetryDetector {
    timeout: Duration,
    requests: RequestFramer,
    bytes_seen: usize,
    hasher: DefaultHasher,
    first_seen: HashMap<u64, Instant>,
}

impl RetryDetector {
    pub(crate) fn new(timeout: Duration) -> Self {
        // The library starts its clock a little before we see the command.
        Self { timeout: timeout * 4 / 5, ..Self::default() }
    }

    /// Says whether the bytes that are new since the last call complete a retry. `held` is all of the hold.
    pub(crate) fn detects_retry(&mut self, held: &[u8], now: Instant) -> bool {
        let mut rest = held.get(self.bytes_seen..).unwrap_or_default();
        self.bytes_seen = held.len();
        let mut found = false;
        while !rest.is_empty() {
            let before = rest;
            let command = self.requests.next(&mut rest);
            self.hasher.write(&before[..before.len() - rest.len()]);
            found |= command.is_some_and(|command| self.is_retry(command, now));
        }
        found
    }

    fn is_retry(&mut self, command: CommandKind, now: Instant) -> bool {
        let hash = std::mem::take(&mut self.hasher).finish();
        // Different transactions share MULTI and EXEC, and a heartbeat repeats its PING.
        let may_write =
            matches!(command, CommandKind::Ordinary | CommandKind::Eval | CommandKind::MayBlock(_));
        if !may_write || self.requests.name.text() == b"ping" {
            return false;
        }
        if self.first_seen.len() < MAX_COMMANDS {
            self.first_seen.entry(hash).or_insert(now);
        }
        self.first_seen.get(&hash).is_some_and(|first| now - *first >= self.timeout)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each step is a time in milliseconds and the bytes that arrive then.
    fn detects_retry(steps: &[(u64, &str)]) -> bool {
        let (start, mut held, mut retries) =
            (Instant::now(), Vec::new(), RetryDetector::new(Duration::from_millis(250)));
        steps.iter().any(|(time, bytes)| {
            held.extend_from_slice(bytes.as_bytes());
            retries.detects_retry(&held, start + Duration::from_millis(*time))
        })
    }

    #[test]
    fn only_the_same_command_after_the_timeout_is_a_retry() {
        let incr = "*2\r\n$4\r\nINCR\r\n$1\r\na\r\n";
        assert!(detects_retry(&[(0, incr), (100, "GET b\r\n"), (250, incr)]));
        assert!(detects_retry(&[(0, incr), (250, &incr[..11]), (251, &incr[11..])]));
        assert!(!detects_retry(&[(0, &incr.repeat(3)), (100, incr), (5000, "")]));
        assert!(!detects_retry(&[(0, "MULTI\r\nINCR a\r\nEXEC\r\n"), (900, "MULTI\r\nINCR b\r\nEXEC\r\n")]));
        assert!(!detects_retry(&[(0, "PING\r\n"), (900, "PING\r\n")]));
    }
}
