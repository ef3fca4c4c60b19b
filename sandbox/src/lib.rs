//! Real Redis servers and Sentinels on loopback, and a writer that keeps a ledger.
//!
//! The demo, the tests and the benchmarks all use it. Everything it starts ends when dropped.

mod client;
mod group;
mod ledger;
mod port;
mod process;
mod server;
mod tls;

use std::time::{Duration, Instant};

pub use client::{Client, Reply, encode, text};
pub use group::{Group, GroupOptions, MASTER_NAME};
pub use ledger::{Audit, Ledger, Write, Writer};
pub use port::{Port, loopback};
pub use process::Process;
pub use server::{Server, ServerOptions, default_program};
pub use tls::{ClientTls, Issued};

/// The timeout of a test's wait. It is generous, since a busy machine must make tests slow, not make them fail.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(45);

/// Polls until `check` gives a value.
pub fn wait_for<T>(what: &str, check: impl FnMut() -> Option<T>) -> anyhow::Result<T> {
    poll(what, WAIT_TIMEOUT, Duration::from_millis(10), check)
}

pub fn poll<T>(
    what: &str,
    wait_timeout: Duration,
    pause: Duration,
    mut check: impl FnMut() -> Option<T>,
) -> anyhow::Result<T> {
    let deadline = Instant::now() + wait_timeout;
    loop {
        if let Some(value) = check() {
            return Ok(value);
        }
        anyhow::ensure!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(pause);
    }
}
