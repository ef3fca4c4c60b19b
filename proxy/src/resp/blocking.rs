//! The commands that wait for data, and how to ask again with only the time that is left.

use std::time::Duration;

use super::words::is;

/// Redis 6.2 rounds a timeout of one millisecond down to zero, which means for ever.
const SHORTEST: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
enum Timeout {
    Seconds(usize),
    Milliseconds(usize),
}

pub(super) fn blocks(words: &[Vec<u8>]) -> bool {
    timeout(words).is_some()
}

/// Whether it means "whatever is added from now on", and so would miss what is added during a move.
pub(super) fn depends_on_the_moment(words: &[Vec<u8>]) -> bool {
    words.first().is_some_and(|name| is(name, "xread"))
        && words.iter().any(|word| word == b"$" || word == b"+")
}

/// `None` if it waits for ever.
pub(super) fn time_left(words: &[Vec<u8>], waited: Duration) -> Option<Duration> {
    let (index, seconds_each) = match timeout(words)? {
        Timeout::Seconds(index) => (index, 1.0),
        Timeout::Milliseconds(index) => (index, 0.001),
    };
    let number: f64 = str::from_utf8(&words[index]).ok()?.parse().ok()?;
    let wanted = Duration::try_from_secs_f64(number * seconds_each).ok()?;
    (!wanted.is_zero()).then(|| wanted.saturating_sub(waited))
}

pub(super) fn after_waiting(words: &[Vec<u8>], waited: Duration) -> Vec<Vec<u8>> {
    let mut again = words.to_vec();
    match timeout(words).zip(time_left(words, waited).map(|left| left.max(SHORTEST).as_millis())) {
        Some((Timeout::Seconds(index), left)) => {
            again[index] = format!("{}.{:03}", left / 1000, left % 1000).into()
        }
        Some((Timeout::Milliseconds(index), left)) => again[index] = left.to_string().into(),
        None => {}
    }
    again
}

fn timeout(words: &[Vec<u8>]) -> Option<Timeout> {
    let [name, _, _, ..] = words else { return None };
    if is(name, "blmpop") || is(name, "bzmpop") {
        return Some(Timeout::Seconds(1));
    }
    if !is(name, "xread") && !is(name, "xreadgroup") {
        return Some(Timeout::Seconds(words.len() - 1));
    }
    // A group or a consumer may be called "block" or "streams".
    let (mut index, mut found) = (1, None);
    while let [option, _, ..] = words.get(index..)?
        && !is(option, "streams")
    {
        if is(option, "block") {
            found = Some(Timeout::Milliseconds(index + 1));
        }
        index += if is(option, "group") { 3 } else { 1 };
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str) -> Vec<Vec<u8>> {
        text.split(' ').map(Into::into).collect()
    }

    #[test]
    fn only_the_time_that_is_left_is_asked_for() {
        for (asked, again) in [
            ("BLPOP a b 5", "BLPOP a b 3.500"),
            ("brpop a 0", "brpop a 0"),
            ("BLMOVE a b LEFT RIGHT 1.2", "BLMOVE a b LEFT RIGHT 0.010"),
            ("BZMPOP 2 1 a MIN", "BZMPOP 0.500 1 a MIN"),
            ("XREAD COUNT 1 BLOCK 2000 STREAMS block 7", "XREAD COUNT 1 BLOCK 500 STREAMS block 7"),
            (
                "XREADGROUP GROUP streams block BLOCK 9 STREAMS a >",
                "XREADGROUP GROUP streams block BLOCK 10 STREAMS a >",
            ),
            ("BLPOP a soon", "BLPOP a soon"),
        ] {
            assert!(blocks(&words(asked)), "{asked}");
            assert_eq!(after_waiting(&words(asked), Duration::from_millis(1500)), words(again), "{asked}");
        }
    }

    #[test]
    fn a_read_without_block_does_not() {
        for command in
            ["XREAD STREAMS block 0", "XREADGROUP GROUP block 5 STREAMS a >", "XREAD GROUP a", "BLPOP"]
        {
            assert!(!blocks(&words(command)), "{command}");
        }
    }
}
