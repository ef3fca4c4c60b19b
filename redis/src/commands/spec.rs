//! Defines the columns of the command table.

use super::Blocking;

/// One row of the command table, whether it is built in or was learned from a server.
///
/// It is aligned so that it is copied as one word, which was measured to save 1 ns a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(align(8))]
pub struct CommandSpec {
    /// The command may change data or be replicated. This is false only where that is certain for any arguments.
    pub writes: bool,
    pub sharing: Sharing,
    pub kind: CommandKind,
    /// A script chooses its own error, and Redis leaves line ends in it, so one reply can pass for several.
    pub runs_script: bool,
    pub while_busy: WhileBusy,
}

/// Says whether a command may travel on a connection that other clients use too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// It has one reply, never waits, and leaves nothing on its connection.
    Shared,
    /// It needs a connection of its own, but the client may share again later.
    Dedicated,
    /// The client keeps its own connection for good.
    Pinned,
}

/// Says whether a command may go to a master that is running a script, while all other commands are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhileBusy {
    Held,
    /// A client may have to send it before it can stop the script.
    Allowed,
    /// It ends a script or a pause, so it must get through whenever Redis takes no writes.
    EndsStall,
}

/// Says how a command blocks, or what state it leaves on its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandKind {
    /// It is one request with one reply, and leaves nothing behind.
    Ordinary,
    /// It is an empty line or array, which Redis does not answer.
    Empty,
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
    /// It is READONLY or READWRITE.
    ReadMode,
    Client,
    Subscribe(SubscriptionKind),
    Unsubscribe(SubscriptionKind),
    MayBlock(Blocking),
    Scan(ScanKind),
    /// Its first argument is a script, which enters the server's cache.
    Eval,
    /// It is SCRIPT, which may load or flush that cache.
    Script,
    /// It is HIMPORT, whose fieldsets belong to the connection.
    HashImport,
    /// The table lacks the name, so the server's description of it counts.
    Unknown,
    /// By the server's description it may leave state, and we do not know how to make that state again.
    LeavesUnknownState,
    /// After it, replies no longer match requests one to one.
    BreaksPairing,
    /// After it, what comes back is no longer RESP.
    StartsReplication,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SubscriptionKind {
    Channels,
    Patterns,
    Shards,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScanKind {
    Keys,
    Hash,
    Set,
    SortedSet,
}

impl CommandKind {
    /// Gives how many of its words, with the name, are needed to follow what it does.
    #[inline]
    pub fn words_wanted(self) -> usize {
        use CommandKind::*;
        match self {
            Eval => 2,
            Scan(scan) => scan.cursor_index() + 1,
            Auth | Hello | Select | ReadMode | Client | Subscribe(_) | Unsubscribe(_) | MayBlock(_)
            | HashImport | Unknown | Script => usize::MAX,
            _ => 0,
        }
    }

    /// With arguments Redis refuses it, so it changes nothing. EXEC is not among these: it ends the transaction
    /// whether the server refuses its arguments or, like Valkey 9.2, takes them for conditions.
    #[inline]
    pub fn takes_no_arguments(self) -> bool {
        matches!(self, Self::Multi | Self::Discard | Self::Unwatch | Self::Reset)
    }
}

impl SubscriptionKind {
    pub const ALL: [Self; 3] = [Self::Channels, Self::Patterns, Self::Shards];

    pub fn subscribe_command(self) -> &'static [u8] {
        match self {
            Self::Channels => b"SUBSCRIBE",
            Self::Patterns => b"PSUBSCRIBE",
            Self::Shards => b"SSUBSCRIBE",
        }
    }
}

impl ScanKind {
    pub fn cursor_index(self) -> usize {
        if self == Self::Keys { 1 } else { 2 }
    }

    /// Gives its place in a set of scan kinds.
    pub fn bit(self) -> u8 {
        1 << self as u8
    }
}
