//! Keeps the words of one command as it passes, and encodes words as a command.

use std::fmt;
use std::sync::LazyLock;

use rolecall_redis::commands::{CommandName, CommandSpec, is_keyword};

use crate::budget::{MemoryBudget, Reservation};

/// This much is kept of one command, which is room for the largest real scripts.
const MAX_BYTES: usize = 256 << 10;
/// A word costs this much memory besides its bytes.
pub(crate) const WORD_COST: usize = 48;

/// All the connections of the process draw on this for the commands that they keep. A command that finds no room is
/// still relayed. It is only not kept, like one that is too large.
pub(crate) static KEPT_COMMANDS: LazyLock<MemoryBudget> = LazyLock::new(|| MemoryBudget::new(64 << 20));

#[derive(Default)]
pub(crate) struct CommandWords {
    list: Vec<Vec<u8>>,
    wanted: usize,
    cost: usize,
    reservation: Reservation,
    /// A wanted word is missing.
    is_incomplete: bool,
}

impl CommandWords {
    pub(crate) fn wanting(wanted: usize) -> Self {
        Self { wanted, ..Self::default() }
    }

    /// Says whether the word's bytes are wanted.
    pub(crate) fn begin(&mut self, length: u64) -> bool {
        if self.is_incomplete || self.list.len() >= self.wanted {
            return false;
        }
        let cost = length + (self.cost + WORD_COST) as u64;
        if cost > MAX_BYTES as u64 || !self.reservation.grow_to(cost as usize, &KEPT_COMMANDS) {
            self.mark_incomplete();
            return false;
        }
        self.cost += WORD_COST;
        self.list.push(Vec::with_capacity(length as usize));
        true
    }

    pub(crate) fn append(&mut self, bytes: &[u8]) {
        self.cost += bytes.len();
        match self.list.last_mut() {
            Some(word)
                if !self.is_incomplete
                    && self.cost <= MAX_BYTES
                    && self.reservation.grow_to(self.cost, &KEPT_COMMANDS) =>
            {
                word.extend_from_slice(bytes)
            }
            _ => self.is_incomplete = true,
        }
    }

    pub(crate) fn mark_incomplete(&mut self) {
        self.is_incomplete = true;
    }

    /// Gives up the reservation, since whoever keeps the words from here on accounts for them.
    pub(crate) fn hand_over(mut self) -> Self {
        self.reservation.shrink_to(0);
        self
    }

    /// Gives `None` unless every wanted word was kept.
    pub(crate) fn whole(&self) -> Option<&[Vec<u8>]> {
        (!self.is_incomplete).then_some(&self.list)
    }

    /// Says whether the word at `index` is that keyword, even if the command was not kept whole.
    pub(crate) fn has(&self, index: usize, lower_case: &str) -> bool {
        self.list.get(index).is_some_and(|word| is_keyword(word, lower_case))
    }

    /// Gives what was kept of that word, which may be nothing.
    pub(crate) fn get(&self, index: usize) -> &[u8] {
        self.list.get(index).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn name(&self) -> CommandName {
        CommandName::of(self.get(0))
    }

    /// Looks the command up with its first argument.
    pub(crate) fn spec(&self) -> CommandSpec {
        CommandSpec::of_subcommand(&self.name(), self.get(1))
    }

    pub(crate) fn cost(&self) -> usize {
        self.cost
    }

    pub(crate) fn into_word(self, index: usize) -> Option<Vec<u8>> {
        self.list.into_iter().nth(index).filter(|_| !self.is_incomplete)
    }
}

/// The words are not shown, since they may hold a password.
impl fmt::Debug for CommandWords {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} words", self.list.len())
    }
}

pub(crate) fn encode(words: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut bytes = format!("*{}\r\n", words.len()).into_bytes();
    for word in words.iter().map(AsRef::as_ref) {
        bytes.extend_from_slice(format!("${}\r\n", word.len()).as_bytes());
        bytes.extend_from_slice(word);
        bytes.extend_from_slice(b"\r\n");
    }
    bytes
}
