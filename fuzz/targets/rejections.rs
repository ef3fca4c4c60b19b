//! Runs the invariants of `rolecall_proxy::fuzz::rejections` under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| rolecall_proxy::fuzz::rejections(input));
