//! Recognises the client libraries whose way of retrying matters to a held connection.

use std::time::Duration;

use super::state::ProtocolState;
use crate::resp::words::CommandWords;

/// Each is the start of the name that a library gives with `CLIENT SETINFO LIB-NAME`, and how that library retries.
const LIBRARIES: [(&str, RetryPolicy); 6] = [
    ("Glide", RetryPolicy::OnSameConnection(Duration::from_millis(250))),
    ("redis-rs", RetryPolicy::OnSameConnection(Duration::from_millis(500))),
    ("SE.Redis", RetryPolicy::OnSameConnection(Duration::from_secs(5))),
    ("ioredis", RetryPolicy::OnlyAfterClose),
    ("Lettuce", RetryPolicy::OnlyAfterClose),
    ("redis-client", RetryPolicy::OnlyAfterClose),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum RetryPolicy {
    /// It keeps its connection when a command times out, which by default takes this long.
    OnSameConnection(Duration),
    /// It sends a command again if the connection closes, but hands `-LOADING` to the application.
    OnlyAfterClose,
}

/// This is a position in the table, so that it adds little to each connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ClientLibrary(u8);

impl ClientLibrary {
    /// The words are those of a `CLIENT` command. Redis before 7.2 refuses it, so its reply does not matter.
    pub(super) fn named_by(words: &CommandWords) -> Option<Self> {
        let name = words.whole()?.get(3).filter(|_| words.has(1, "setinfo") && words.has(2, "lib-name"))?;
        LIBRARIES.iter().position(|(prefix, _)| name.starts_with(prefix.as_bytes())).map(|it| Self(it as u8))
    }

    /// Looks in commands that were never sent, such as the handshake of a client that has reconnected.
    pub(crate) fn named_in(commands: &[u8]) -> Option<Self> {
        let mut protocol = ProtocolState::default();
        protocol.send(commands);
        protocol.library
    }

    /// Gives the library's default timeout, if it keeps its connection when that passes.
    pub(crate) fn retries_in_place_after(self) -> Option<Duration> {
        match self.retry_policy() {
            RetryPolicy::OnSameConnection(timeout) => Some(timeout),
            RetryPolicy::OnlyAfterClose => None,
        }
    }

    pub(crate) fn retries_only_after_close(self) -> bool {
        self.retry_policy() == RetryPolicy::OnlyAfterClose
    }

    fn retry_policy(self) -> RetryPolicy {
        LIBRARIES[usize::from(self.0)].1
    }
}
