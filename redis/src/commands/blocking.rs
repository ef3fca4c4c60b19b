//! Finds a blocking command's timeout, so that the command can be sent again with only the time that is left.

use std::time::Duration;

use super::is_keyword;

/// Redis 6.2 rounds a timeout of one millisecond down to zero, which means for ever.
const MIN_TIMEOUT: Duration = Duration::from_millis(10);

/// Says where a blocking command has its timeout, and so how it is sent again. The name is word 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocking {
    SecondsAt(u8),
    /// The last word is 1 from the end.
    SecondsFromEnd(u8),
    /// It blocks only with the option BLOCK, in milliseconds. Its options begin at the word `from`.
    BlockOption {
        from: u8,
    },
    /// It is sent again as it stands, so its wait starts over.
    NoKnownTimeout,
    /// It may have partly run while it was blocked, so it is never sent again.
    Unrepeatable,
}

impl Blocking {
    pub fn blocks(self, words: &[Vec<u8>]) -> bool {
        !self.has_known_timeout() || self.timeout_index(words).is_some()
    }

    pub fn has_known_timeout(self) -> bool {
        !matches!(self, Self::NoKnownTimeout | Self::Unrepeatable)
    }

    /// Says whether it asks for whatever is added from now on, and so would miss what is added during a migration.
    pub fn reads_from_now(self, words: &[Vec<u8>]) -> bool {
        matches!(self, Self::BlockOption { .. } | Self::NoKnownTimeout)
            && words.iter().any(|word| word == b"$" || word == b"+")
    }

    /// Gives `None` if it waits for ever, or for a time that we cannot tell.
    pub fn time_left(self, words: &[Vec<u8>], waited: Duration) -> Option<Duration> {
        let seconds_each = if matches!(self, Self::BlockOption { .. }) { 0.001 } else { 1.0 };
        let number: f64 = str::from_utf8(&words[self.timeout_index(words)?]).ok()?.parse().ok()?;
        let wanted = Duration::try_from_secs_f64(number * seconds_each).ok()?;
        (!wanted.is_zero()).then(|| wanted.saturating_sub(waited))
    }

    pub fn after_waiting(self, words: &[Vec<u8>], waited: Duration) -> Vec<Vec<u8>> {
        let mut again = words.to_vec();
        if let Some((index, left)) = self.timeout_index(words).zip(self.time_left(words, waited)) {
            let left = left.max(MIN_TIMEOUT).as_millis();
            again[index] = match self {
                Self::BlockOption { .. } => left.to_string().into(),
                _ => format!("{}.{:03}", left / 1000, left % 1000).into(),
            };
        }
        again
    }

    fn timeout_index(self, words: &[Vec<u8>]) -> Option<usize> {
        let index = match self {
            Self::SecondsAt(index) => index.into(),
            Self::SecondsFromEnd(distance) => words.len().checked_sub(distance.into())?,
            Self::BlockOption { from } => block_option(words, from.into())?,
            Self::NoKnownTimeout | Self::Unrepeatable => return None,
        };
        (1..words.len()).contains(&index).then_some(index)
    }
}

/// A group or a consumer may be called "block" or "streams".
fn block_option(words: &[Vec<u8>], from: usize) -> Option<usize> {
    let (mut index, mut found) = (from, None);
    while let [option, _, ..] = words.get(index..)?
        && !is_keyword(option, "streams")
    {
        if is_keyword(option, "block") {
            found = Some(index + 1);
        }
        index += if is_keyword(option, "group") { 3 } else { 1 };
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::{CommandKind, CommandName, CommandSpec};

    fn words(text: &str) -> Vec<Vec<u8>> {
        text.split(' ').map(Into::into).collect()
    }

    fn builtin(command: &str) -> Blocking {
        let kind = CommandSpec::of(&CommandName::of(&words(command)[0])).kind;
        let CommandKind::MayBlock(blocking) = kind else { panic!("{command}") };
        blocking
    }

    #[test]
    fn only_the_time_that_is_left_is_asked_for() {
        for (asked, again) in [
            ("BLPOP a b 5", "BLPOP a b 3.500"),
            ("brpop a 0", "brpop a 0"),
            ("BLMOVE a b LEFT RIGHT 1.2", "BLMOVE a b LEFT RIGHT 0.010"),
            ("BLMOVEM a b LEFT RIGHT 4 COUNT 9 BULK", "BLMOVEM a b LEFT RIGHT 2.500 COUNT 9 BULK"),
            ("BZMOVE a b MIN 4 COUNT 9", "BZMOVE a b MIN 2.500 COUNT 9"),
            ("BZMPOP 2 1 a MIN", "BZMPOP 0.500 1 a MIN"),
            ("XREAD COUNT 1 BLOCK 2000 STREAMS block 7", "XREAD COUNT 1 BLOCK 500 STREAMS block 7"),
            (
                "XREADGROUP GROUP streams block BLOCK 9 STREAMS a >",
                "XREADGROUP GROUP streams block BLOCK 10 STREAMS a >",
            ),
            ("BLPOP a soon", "BLPOP a soon"),
        ] {
            assert!(builtin(asked).blocks(&words(asked)), "{asked}");
            assert_eq!(
                builtin(asked).after_waiting(&words(asked), Duration::from_millis(1500)),
                words(again),
                "{asked}"
            );
        }
    }

    #[test]
    fn a_read_without_block_does_not() {
        for command in
            ["XREAD STREAMS block 0", "XREADGROUP GROUP block 5 STREAMS a >", "XREAD GROUP a", "BLPOP"]
        {
            assert!(!builtin(command).blocks(&words(command)), "{command}");
        }
    }
}
