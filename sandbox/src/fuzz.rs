//! Seeded mutation fuzzing in ordinary tests.
//!
//! `FUZZ_TIMES=100` runs a hundred times as many cases. `FUZZ_SEED=7` runs that case alone and shows its input.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, LazyLock};
use std::{env, thread};

use fastrand::Rng;

use crate::PATIENCE;

/// Around the ends of the usual integer types, and what is almost a number.
const NUMBERS: &str = "0 1 -1 -0 00 +1 1.5 1e999 nan 255 256 65535 65536 2147483647 2147483648 4294967296 \
    281474976710657 9223372036854775807 -9223372036854775808 18446744073709551615 18446744073709551616";

static ONLY_SEED: LazyLock<Option<u64>> = LazyLock::new(|| setting("FUZZ_SEED"));

/// Panics with the seed of the first case that panics or hangs.
#[track_caller]
pub fn run(usual_cases: u64, case: fn(&mut Rng)) {
    let seeds = ONLY_SEED.map_or(0..usual_cases * setting("FUZZ_TIMES").unwrap_or(1), |seed| seed..seed + 1);
    watch(seeds, case);
}

/// For one input that is made to take for ever.
#[track_caller]
pub fn ends(case: fn(&mut Rng)) {
    watch(0..1, case);
}

#[track_caller]
fn watch(seeds: Range<u64>, case: fn(&mut Rng)) {
    let (current, (done, outcome)) = (Arc::new(AtomicU64::new(seeds.start)), channel());
    let (progress, count) = (current.clone(), seeds.end - seeds.start);
    // On a thread of its own, since a case that hangs cannot say so.
    thread::spawn(move || {
        for seed in seeds {
            progress.store(seed, Relaxed);
            case(&mut Rng::with_seed(seed));
        }
        done.send(())
    });
    let fault = loop {
        let before = current.load(Relaxed);
        match outcome.recv_timeout(PATIENCE) {
            Ok(()) => return println!("{count} cases"),
            Err(RecvTimeoutError::Disconnected) => break "fails",
            Err(RecvTimeoutError::Timeout) if current.load(Relaxed) == before => break "hangs",
            Err(RecvTimeoutError::Timeout) => {}
        }
    };
    panic!("a case {fault}; replay it with FUZZ_SEED={}", current.load(Relaxed));
}

/// Prints only in a replay.
pub fn show(name: &str, input: &[u8]) {
    if ONLY_SEED.is_some() {
        println!("{name}: {}", input.escape_ascii().to_string().replace("\\n", "\\n\n"));
    }
}

pub fn pick<'a, T>(rng: &mut Rng, choices: &'a [T]) -> &'a T {
    &choices[rng.usize(..choices.len())]
}

/// A few edits to bytes, words and lines. `tokens` are what means something in this format.
pub fn mutate(rng: &mut Rng, input: &[u8], tokens: &[&str]) -> Vec<u8> {
    let mut bytes = input.to_vec();
    for _ in 0..*pick(rng, &[1, 1, 1, 2, 2, 3, 8]) {
        let (place, other) = (span(rng, &bytes), span(rng, &bytes));
        let (start, token) = (place.start..place.start, pick(rng, tokens).as_bytes().to_vec());
        let (place, new) = match rng.u8(..16) {
            0 => (place.start..bytes.len(), Vec::new()),
            1 => (place, vec![rng.u8(..)]),
            2 | 3 => (place, Vec::new()),
            4..=6 => (place, token),
            7 | 8 => (start, token),
            9 => (start, token.repeat(rng.usize(2..300))),
            10 | 11 => (start, bytes[other].to_vec()),
            12 | 13 => (place, bytes[other].to_vec()),
            _ => {
                let digit = (place.start..bytes.len()).find(|at| bytes[*at].is_ascii_digit());
                let numbers: Vec<_> = NUMBERS.split(' ').collect();
                let digits = digit.map_or(start, |at| run_around(&bytes, at, u8::is_ascii_digit));
                (digits, pick(rng, &numbers).as_bytes().to_vec())
            }
        };
        bytes.splice(place, new);
    }
    bytes
}

/// A few bytes, a word or a line.
fn span(rng: &mut Rng, bytes: &[u8]) -> Range<usize> {
    let at = rng.usize(..=bytes.len());
    match rng.u8(..3) {
        0 => at..bytes.len().min(at + rng.usize(..4)),
        1 => run_around(bytes, at, |byte| !byte.is_ascii_whitespace()),
        _ => {
            let line = run_around(bytes, at, |byte| *byte != b'\n');
            line.start..bytes.len().min(line.end + 1)
        }
    }
}

fn run_around(bytes: &[u8], at: usize, belongs: fn(&u8) -> bool) -> Range<usize> {
    let before = bytes[..at].iter().rev().take_while(|byte| belongs(byte)).count();
    at - before..at + bytes[at..].iter().take_while(|byte| belongs(byte)).count()
}

fn setting(name: &str) -> Option<u64> {
    let text = env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}
