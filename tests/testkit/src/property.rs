//! Runs proptest properties in the same way for every crate, and has the strategy for damaged input that they share.
//!
//! The seed is fixed, so a failure repeats without any file being written. `PROPTEST_CASES` and `PROPTEST_RNG_SEED`
//! override the number of cases and the seed.

use std::ops::Range;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::{panic, thread};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner, contextualize_config};

use rolecall_sandbox::WAIT_TIMEOUT;

/// These lie around the ends of the usual integer types, or are almost numbers.
const NUMBERS: &str = "0 1 -1 -0 00 +1 1.5 1e999 nan 255 256 65535 65536 2147483647 2147483648 4294967296 \
    281474976710657 9223372036854775807 -9223372036854775808 18446744073709551615 18446744073709551616";

/// Panics with the smallest input that it can find for which `property` panics or hangs.
#[track_caller]
pub fn check<T: std::fmt::Debug + Send + 'static>(
    cases: u32,
    inputs: impl Strategy<Value = T>,
    property: fn(T),
) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        max_shrink_time: WAIT_TIMEOUT.as_millis() as u32,
        ..Config::default()
    };
    let outcome = TestRunner::new(contextualize_config(config)).run(&inputs, |input| {
        assert_finishes(move || property(input));
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("{failure}");
    }
}

/// Runs `work` on a thread of its own, since work that hangs cannot say so.
pub fn assert_finishes(work: impl FnOnce() + Send + 'static) {
    let (running, ended) = channel::<()>();
    let thread = thread::spawn(move || {
        let _running = running;
        work();
    });
    assert_ne!(ended.recv_timeout(WAIT_TIMEOUT), Err(RecvTimeoutError::Timeout), "it hangs");
    thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
}

/// Gives each input with a few edits to its bytes, words and lines.
pub fn damaged<T: AsRef<[u8]> + std::fmt::Debug>(
    inputs: impl Strategy<Value = T>,
    tokens: &'static [&'static str],
) -> impl Strategy<Value = Vec<u8>> {
    (inputs, damage(tokens)).prop_map(|(input, damage)| damage.apply(input.as_ref()))
}

/// Is like [`damaged`], for parsers that take only UTF-8.
pub fn damaged_text<T: AsRef<[u8]> + std::fmt::Debug>(
    inputs: impl Strategy<Value = T>,
    tokens: &'static [&'static str],
) -> impl Strategy<Value = String> {
    damaged(inputs, tokens).prop_map(|bytes| String::from_utf8_lossy(&bytes).into())
}

/// Gives edits that fit any input. The `tokens` are what means something in the input's format.
pub fn damage(tokens: &'static [&'static str]) -> impl Strategy<Value = Damage> {
    let (token, span) = (select(tokens), any::<(Index, u8)>().prop_map(|(at, extent)| Span(at, extent)));
    let edit = prop_oneof![
        2 => Just(Edit::Replace(Vec::new())),
        3 => token.clone().prop_map(|token| Edit::Replace(token.into())),
        1 => any::<u8>().prop_map(|byte| Edit::Replace(vec![byte])),
        3 => (token, prop_oneof![2 => Just(1), 1 => 2..300usize]).prop_map(|(it, times)| Edit::Insert(it.repeat(times))),
        4 => (span.clone(), any::<bool>()).prop_map(|(from, replaces)| Edit::Copy { from, replaces }),
        2 => select(Vec::from_iter(NUMBERS.split(' '))).prop_map(Edit::NextNumber),
        1 => Just(Edit::Truncate),
    ];
    let edit = (span, edit).boxed();
    prop_oneof![5 => vec(edit.clone(), 1..=2), 2 => vec(edit, 1..=8)].prop_map(Damage)
}

/// A list of edits, which shrinks to fewer and simpler ones.
#[derive(Clone, Debug)]
pub struct Damage(Vec<(Span, Edit)>);

#[derive(Clone, Debug)]
enum Edit {
    Replace(Vec<u8>),
    Insert(String),
    Copy { from: Span, replaces: bool },
    NextNumber(&'static str),
    Truncate,
}

/// A place in the input, and a number that chooses between a few bytes, the word and the line there.
#[derive(Clone, Copy, Debug)]
struct Span(Index, u8);

impl Damage {
    pub fn apply(&self, input: &[u8]) -> Vec<u8> {
        let mut bytes = input.to_vec();
        for (span, edit) in &self.0 {
            let place = span.within(&bytes);
            let start = place.start..place.start;
            let (place, new) = match edit {
                Edit::Replace(new) => (place, new.clone()),
                Edit::Insert(new) => (start, new.clone().into()),
                Edit::Copy { from, replaces } => {
                    (if *replaces { place } else { start }, bytes[from.within(&bytes)].into())
                }
                Edit::NextNumber(number) => {
                    let digit = (place.start..bytes.len()).find(|at| bytes[*at].is_ascii_digit());
                    (
                        digit.map_or(start, |at| run_around(&bytes, at, u8::is_ascii_digit)),
                        number.as_bytes().into(),
                    )
                }
                Edit::Truncate => (place.start..bytes.len(), Vec::new()),
            };
            bytes.splice(place, new);
        }
        bytes
    }
}

impl Span {
    fn within(self, bytes: &[u8]) -> Range<usize> {
        let at = self.0.index(bytes.len() + 1);
        match usize::from(self.1 % 12) {
            length @ 0..4 => at..bytes.len().min(at + length),
            4..8 => run_around(bytes, at, |byte| !byte.is_ascii_whitespace()),
            _ => {
                let line = run_around(bytes, at, |byte| *byte != b'\n');
                line.start..bytes.len().min(line.end + 1)
            }
        }
    }
}

fn run_around(bytes: &[u8], at: usize, belongs: fn(&u8) -> bool) -> Range<usize> {
    let before = bytes[..at].iter().rev().take_while(|byte| belongs(byte)).count();
    at - before..at + bytes[at..].iter().take_while(|byte| belongs(byte)).count()
}
