//! Holds the invariants of the code that follows RESP. It is compiled only for tests and for the fuzzers.
//!
//! Each public function takes any bytes, and panics if an invariant does not hold for them. The targets in the
//! repository's `fuzz` folder call them with inputs from libFuzzer, and `properties` with inputs from proptest.

#![allow(clippy::unwrap_used, reason = "a panic is how a finding is reported")]

mod framing;
mod migration;
#[cfg(test)]
mod properties;
mod rejection;

use fastrand::Rng;
pub use framing::{batches, replies, requests};
pub use migration::migrations;
pub use rejection::rejections;

/// Cuts a stream into chunks at random, and has some of the bodies spliced past unseen.
struct Chunker(Rng);

impl Chunker {
    fn new(seed: u64) -> Self {
        Self(Rng::with_seed(seed))
    }

    /// Gives how many of the `left` bytes come next, and whether they are spliced.
    fn next(&mut self, left: usize, body_left: u64) -> (usize, bool) {
        let longest = [1, 8, 60][self.0.usize(..3)];
        let count = self.0.usize(1..=left.min(longest));
        if body_left > 0 && self.0.bool() {
            (body_left.min(count as u64) as usize, true)
        } else {
            (count, false)
        }
    }
}
