//! Which commands are more than one request and one reply.

use super::shareable::{self, Kind};

/// The longest name that Redis has is GEORADIUSBYMEMBER_RO. A longer one is taken for an ordinary command.
pub(crate) const LONGEST_NAME: usize = 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Command {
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
    Subscribe(Topics),
    Unsubscribe(Topics),
    MayBlock,
    Scan(Scanned),
    Eval,
    Script,
    /// HIMPORT. Its fieldsets belong to the connection.
    HashImport,
    /// This release does not know the name, so the server's description of it counts.
    Unfamiliar,
    /// Replies no longer match requests one to one.
    BreaksPairing,
    /// What comes back is no longer RESP.
    StartsReplication,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Topics {
    Channels,
    Patterns,
    Shards,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scanned {
    Keys,
    Hash,
    Set,
    SortedSet,
}

/// A command's first word, in lower case.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Name {
    bytes: [u8; LONGEST_NAME],
    /// Goes on counting past the buffer, so that a longer word matches nothing.
    length: u8,
}

impl Name {
    #[inline]
    pub(crate) fn of(word: &[u8]) -> Self {
        let mut name = Self::default();
        name.append(&word[..word.len().min(LONGEST_NAME + 1)]);
        name
    }

    /// Becomes the first `length` of `bytes`. It takes them in one piece where more bytes follow.
    /// Making a new value and moving it here instead was measured to cost 10 ns a command.
    #[inline(always)]
    pub(crate) fn set(&mut self, bytes: &[u8], length: usize) {
        match bytes.first_chunk::<LONGEST_NAME>() {
            Some(chunk) => {
                self.bytes = chunk.map(|byte| byte.to_ascii_lowercase());
                self.length = length.min(LONGEST_NAME + 1) as u8;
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
    pub(crate) fn command(&self) -> Command {
        match self.text() {
            b"multi" => Command::Multi,
            b"exec" => Command::Exec,
            b"discard" => Command::Discard,
            b"watch" => Command::Watch,
            b"unwatch" => Command::Unwatch,
            b"reset" => Command::Reset,
            b"quit" => Command::Quit,
            b"wait" => Command::Wait,
            b"waitaof" => Command::WaitAof,
            b"auth" => Command::Auth,
            b"hello" => Command::Hello,
            b"select" => Command::Select,
            b"readonly" | b"readwrite" => Command::ReadMode,
            b"client" => Command::Client,
            b"subscribe" => Command::Subscribe(Topics::Channels),
            b"psubscribe" => Command::Subscribe(Topics::Patterns),
            b"ssubscribe" => Command::Subscribe(Topics::Shards),
            b"unsubscribe" => Command::Unsubscribe(Topics::Channels),
            b"punsubscribe" => Command::Unsubscribe(Topics::Patterns),
            b"sunsubscribe" => Command::Unsubscribe(Topics::Shards),
            b"blpop" | b"brpop" | b"brpoplpush" | b"blmove" | b"blmpop" | b"bzpopmin" | b"bzpopmax"
            | b"bzmpop" | b"blmovem" | b"bzmove" | b"xread" | b"xreadgroup" => Command::MayBlock,
            b"scan" => Command::Scan(Scanned::Keys),
            b"hscan" => Command::Scan(Scanned::Hash),
            b"sscan" => Command::Scan(Scanned::Set),
            b"zscan" => Command::Scan(Scanned::SortedSet),
            b"eval" | b"eval_ro" => Command::Eval,
            b"script" => Command::Script,
            b"monitor" | b"replconf" => Command::BreaksPairing,
            b"sync" | b"psync" => Command::StartsReplication,
            b"himport" => Command::HashImport,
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
            | b"rolecall-watch-lost" => Command::Ordinary,
            name if shareable::kind(name) == Kind::Unknown => Command::Unfamiliar,
            _ => Command::Ordinary,
        }
    }
}

impl Command {
    /// How many of its words to keep, the name included.
    #[inline]
    pub(crate) fn words_wanted(self) -> usize {
        match self {
            Self::Eval => 2,
            Self::Scan(scanned) => scanned.cursor_index() + 1,
            Self::Auth
            | Self::Hello
            | Self::Select
            | Self::ReadMode
            | Self::Client
            | Self::Subscribe(_)
            | Self::Unsubscribe(_)
            | Self::MayBlock
            | Self::HashImport
            | Self::Unfamiliar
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

impl Topics {
    pub(crate) const ALL: [Self; 3] = [Self::Channels, Self::Patterns, Self::Shards];

    pub(crate) fn subscribe_command(self) -> &'static [u8] {
        match self {
            Self::Channels => b"SUBSCRIBE",
            Self::Patterns => b"PSUBSCRIBE",
            Self::Shards => b"SSUBSCRIBE",
        }
    }
}

impl Scanned {
    pub(crate) fn cursor_index(self) -> usize {
        if self == Self::Keys { 1 } else { 2 }
    }

    pub(crate) fn bit(self) -> u8 {
        1 << self as u8
    }
}
