//! Which commands are more than one request and one reply.

use super::shareable::{self, Kind};

/// The longest name that Redis has is GEORADIUSBYMEMBER_RO. A longer one is taken for an ordinary command.
pub(crate) const MAX_NAME_BYTES: usize = 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum CommandKind {
    /// An empty line or array, which Redis does not answer.
    Empty,
    #[default]
    Ordinary,
    Multi,
    Exec,
    Discard,
    Watch,
    Unwatch,
    Reset,
    Quit,
    Wait,
    WaitAof,
    Auth,
    Hello,
    Select,
    /// READONLY or READWRITE.
    ReadMode,
    Client,
    Subscribe(SubscriptionKind),
    Unsubscribe(SubscriptionKind),
    MayBlock,
    Scan(ScanKind),
    Eval,
    Script,
    /// HIMPORT. Its fieldsets belong to the connection.
    HashImport,
    /// This release does not know the name, so the server's description of it counts.
    Unknown,
    /// Replies no longer match requests one to one.
    BreaksPairing,
    /// What comes back is no longer RESP.
    StartsReplication,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SubscriptionKind {
    Channels,
    Patterns,
    Shards,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScanKind {
    Keys,
    Hash,
    Set,
    SortedSet,
}

/// A command's first word, in lower case.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CommandName {
    bytes: [u8; MAX_NAME_BYTES],
    /// Goes on counting past the buffer, so that a longer word matches nothing.
    length: u8,
}

impl CommandName {
    #[inline]
    pub(crate) fn of(word: &[u8]) -> Self {
        let mut name = Self::default();
        name.append(&word[..word.len().min(MAX_NAME_BYTES + 1)]);
        name
    }

    /// Becomes the first `length` of `bytes`. It takes them in one piece where more bytes follow.
    /// Making a new value and moving it here instead was measured to cost 10 ns a command.
    #[inline(always)]
    pub(crate) fn set(&mut self, bytes: &[u8], length: usize) {
        match bytes.first_chunk::<MAX_NAME_BYTES>() {
            Some(chunk) => {
                self.bytes = chunk.map(|byte| byte.to_ascii_lowercase());
                self.length = length.min(MAX_NAME_BYTES + 1) as u8;
            }
            None => *self = Self::of(&bytes[..length]),
        }
    }

    #[inline]
    pub(crate) fn append(&mut self, bytes: &[u8]) {
        for byte in bytes {
            if let Some(slot) = self.bytes.get_mut(usize::from(self.length)) {
                *slot = byte.to_ascii_lowercase();
            }
            self.length = self.length.saturating_add(1);
        }
    }

    pub(crate) fn text(&self) -> &[u8] {
        self.bytes.get(..usize::from(self.length)).unwrap_or_default()
    }

    #[inline(always)]
    pub(crate) fn command(&self) -> CommandKind {
        match self.text() {
            b"multi" => CommandKind::Multi,
            b"exec" => CommandKind::Exec,
            b"discard" => CommandKind::Discard,
            b"watch" => CommandKind::Watch,
            b"unwatch" => CommandKind::Unwatch,
            b"reset" => CommandKind::Reset,
            b"quit" => CommandKind::Quit,
            b"wait" => CommandKind::Wait,
            b"waitaof" => CommandKind::WaitAof,
            b"auth" => CommandKind::Auth,
            b"hello" => CommandKind::Hello,
            b"select" => CommandKind::Select,
            b"readonly" | b"readwrite" => CommandKind::ReadMode,
            b"client" => CommandKind::Client,
            b"subscribe" => CommandKind::Subscribe(SubscriptionKind::Channels),
            b"psubscribe" => CommandKind::Subscribe(SubscriptionKind::Patterns),
            b"ssubscribe" => CommandKind::Subscribe(SubscriptionKind::Shards),
            b"unsubscribe" => CommandKind::Unsubscribe(SubscriptionKind::Channels),
            b"punsubscribe" => CommandKind::Unsubscribe(SubscriptionKind::Patterns),
            b"sunsubscribe" => CommandKind::Unsubscribe(SubscriptionKind::Shards),
            b"blpop" | b"brpop" | b"brpoplpush" | b"blmove" | b"blmpop" | b"bzpopmin" | b"bzpopmax"
            | b"bzmpop" | b"blmovem" | b"bzmove" | b"xread" | b"xreadgroup" => CommandKind::MayBlock,
            b"scan" => CommandKind::Scan(ScanKind::Keys),
            b"hscan" => CommandKind::Scan(ScanKind::Hash),
            b"sscan" => CommandKind::Scan(ScanKind::Set),
            b"zscan" => CommandKind::Scan(ScanKind::SortedSet),
            b"eval" | b"eval_ro" => CommandKind::Eval,
            b"script" => CommandKind::Script,
            b"monitor" | b"replconf" => CommandKind::BreaksPairing,
            b"sync" | b"psync" => CommandKind::StartsReplication,
            b"himport" => CommandKind::HashImport,
            // These are ordinary, although they may not share a connection. The last is our own.
            b""
            | b"save"
            | b"bgsave"
            | b"bgrewriteaof"
            | b"lastsave"
            | b"debug"
            | b"module"
            | b"shutdown"
            | b"swapdb"
            | b"migrate"
            | b"replicaof"
            | b"slaveof"
            | b"failover"
            | b"commandlog"
            | b"rolecall-watch-lost" => CommandKind::Ordinary,
            name if shareable::kind(name) == Kind::Unknown => CommandKind::Unknown,
            _ => CommandKind::Ordinary,
        }
    }
}

impl CommandKind {
    /// How many of its words to keep, the name included.
    #[inline]
    pub(crate) fn words_wanted(self) -> usize {
        match self {
            Self::Eval => 2,
            Self::Scan(scan) => scan.cursor_index() + 1,
            Self::Auth
            | Self::Hello
            | Self::Select
            | Self::ReadMode
            | Self::Client
            | Self::Subscribe(_)
            | Self::Unsubscribe(_)
            | Self::MayBlock
            | Self::HashImport
            | Self::Unknown
            | Self::Script => usize::MAX,
            _ => 0,
        }
    }

    /// With arguments Redis refuses it, so it changes nothing. EXEC is not among these: it ends the transaction
    /// whether the server refuses its arguments or, like Valkey 9.2, takes them for conditions.
    pub(crate) fn takes_no_arguments(self) -> bool {
        matches!(self, Self::Multi | Self::Discard | Self::Unwatch | Self::Reset)
    }
}

impl SubscriptionKind {
    pub(crate) const ALL: [Self; 3] = [Self::Channels, Self::Patterns, Self::Shards];

    pub(crate) fn subscribe_command(self) -> &'static [u8] {
        match self {
            Self::Channels => b"SUBSCRIBE",
            Self::Patterns => b"PSUBSCRIBE",
            Self::Shards => b"SSUBSCRIBE",
        }
    }
}

impl ScanKind {
    pub(crate) fn cursor_index(self) -> usize {
        if self == Self::Keys { 1 } else { 2 }
    }

    pub(crate) fn bit(self) -> u8 {
        1 << self as u8
    }
}
