//! Picks out the commands that may go to a stalled master while all the others are held.

use rolecall_redis::commands::{CommandName, CommandSpec, WhileBusy};

use crate::resp::batch::first_words;
use crate::resp::encode;

/// Gives the length of the first command, if it has all arrived and either stops a script or is one that a
/// client must send before it can do so. None of them writes.
pub(crate) fn allowed_while_busy(unsent: &[u8]) -> Option<usize> {
    let (words, length) = first_command(unsent)?;
    (while_busy(&words) != WhileBusy::Held).then_some(length)
}

/// Says whether the `unsent` bytes begin with a command that must get through while Redis takes no writes.
pub(crate) fn ends_a_stall(unsent: &[u8]) -> bool {
    while_busy(&first_words(unsent)) == WhileBusy::EndsStall
}

fn while_busy(words: &[&[u8]]) -> WhileBusy {
    let word = |index| words.get(index).copied().unwrap_or_default();
    CommandSpec::of_subcommand(&CommandName::of(word(0)), word(1)).while_busy
}

fn first_command(bytes: &[u8]) -> Option<(Vec<&[u8]>, usize)> {
    if bytes.starts_with(b"*") {
        let words = first_words(bytes);
        let encoded = encode(&words);
        return bytes.starts_with(&encoded).then_some((words, encoded.len()));
    }
    let line = &bytes[..=memchr::memchr(b'\n', bytes)?];
    Some((line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).collect(), line.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_login_or_kill_is_allowed_and_nothing_behind_it() {
        let write = encode(&["SET", "script", "kill"]);
        for allowed in [encode(&["AUTH", "a b"]), encode(&["function", "KILL"]), b"SCRIPT  kill\r\n".into()] {
            assert_eq!(allowed_while_busy(&[&allowed[..], &write].concat()), Some(allowed.len()));
            assert!((0..allowed.len()).all(|cut| allowed_while_busy(&allowed[..cut]).is_none()));
        }
        for held in [&write[..], &encode(&["SCRIPT", "FLUSH"]), b"EXEC\n", b"\r\n", b"*0\r\n"] {
            assert_eq!(allowed_while_busy(held), None);
        }
    }
}
