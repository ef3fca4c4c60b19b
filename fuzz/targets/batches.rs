//! Runs the invariants of `rolecall_proxy::fuzz::batches` under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| rolecall_proxy::fuzz::batches(input));
