//! Compiles the patterns that choose which of the resource's labels are copied.
//!
//! They are compiled in the proxies' pods, so the patterns of one resource must not use up the memory that all
//! instances share.

use regex::bytes::{Regex, RegexBuilder};

use crate::resource::strict::Faults;

const MAX_PATTERNS: usize = 100;
/// A label's key has at most 317 characters.
const MAX_CHARACTERS: usize = 512;
/// The library's default is 10 MiB, which a pattern of seven characters can fill.
const MAX_COMPILED_BYTES: usize = 128 << 10;
const TOO_LARGE: &str = "it is too large; write a shorter one, with * or + for any large count";
const MALFORMED: &str = "it is not a regular expression; write one such as ^team$";

pub struct Whitelist(Vec<Regex>);

impl Whitelist {
    pub fn check(patterns: &[String], faults: &mut Faults) -> Self {
        let mut compiled = Vec::new();
        if patterns.len() > MAX_PATTERNS {
            faults.add(
                "spec.labelWhitelist",
                format!("write at most {MAX_PATTERNS} patterns; join some with |"),
            );
        }
        for (index, pattern) in patterns.iter().enumerate().take(MAX_PATTERNS) {
            match compile(pattern) {
                Ok(pattern) => compiled.push(pattern),
                Err(text) => faults.add(format!("spec.labelWhitelist[{index}]"), text),
            }
        }
        Self(compiled)
    }

    pub fn admits(&self, key: &str) -> bool {
        self.0.is_empty() || self.0.iter().any(|pattern| pattern.is_match(key.as_bytes()))
    }
}

fn compile(pattern: &str) -> Result<Regex, &'static str> {
    if pattern.len() > MAX_CHARACTERS {
        return Err(TOO_LARGE);
    }
    // Keys are ASCII, and with Unicode each \w takes 50 KB. Only a pattern such as \p{L} needs it.
    let build = |unicode| RegexBuilder::new(pattern).unicode(unicode).size_limit(MAX_COMPILED_BYTES).build();
    build(false).or_else(|_| build(true)).map_err(|error| match error {
        regex::Error::CompiledTooBig(_) => TOO_LARGE,
        _ => MALFORMED,
    })
}
