//! What a command does to the pairing of requests and replies.

/// The longest word that matters is PUNSUBSCRIBE.
pub(super) const LONGEST_WORD: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Command {
    /// An empty line or array, which Redis does not answer.
    Empty,
    Ordinary,
    BeginsTransaction,
    EndsTransaction,
    /// Replies no longer match requests one to one.
    BreaksPairing,
    /// What comes back is no longer RESP.
    StartsReplication,
}

/// The first two words of a command, in lower case.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Words([Word; 2]);

#[derive(Clone, Copy, Debug, Default)]
struct Word {
    bytes: [u8; LONGEST_WORD],
    /// Goes on counting past the buffer, so that a longer word matches nothing.
    length: u8,
}

impl Words {
    /// Whether the word at `index` could change the verdict.
    #[inline]
    pub(super) fn wants(&self, index: u8) -> bool {
        index == 0 || (index == 1 && self.0[0].text() == b"client")
    }

    #[inline]
    pub(super) fn append(&mut self, index: u8, bytes: &[u8]) {
        let Some(word) = self.0.get_mut(usize::from(index)) else { return };
        for byte in bytes {
            if let Some(slot) = word.bytes.get_mut(usize::from(word.length)) {
                *slot = byte.to_ascii_lowercase();
            }
            word.length = word.length.saturating_add(1);
        }
    }

    #[inline]
    pub(super) fn command(&self) -> Command {
        match self.0[0].text() {
            b"multi" => Command::BeginsTransaction,
            b"exec" | b"discard" | b"reset" => Command::EndsTransaction,
            b"sync" | b"psync" => Command::StartsReplication,
            b"subscribe" | b"psubscribe" | b"ssubscribe" | b"unsubscribe" | b"punsubscribe"
            | b"sunsubscribe" | b"monitor" | b"replconf" => Command::BreaksPairing,
            b"client" if self.0[1].text() == b"reply" => Command::BreaksPairing,
            _ => Command::Ordinary,
        }
    }
}

impl Word {
    fn text(&self) -> &[u8] {
        self.bytes.get(..usize::from(self.length)).unwrap_or_default()
    }
}
