//! Real Redis servers and Sentinels on loopback, a writer that keeps a ledger, and a mixed load.
//!
//! The demo, the tests and the benchmarks all use it. Everything it starts ends when dropped.

#[cfg(feature = "authority")]
mod authority;
mod client;
pub mod command_replies;
mod group;
mod ledger;
mod load;
mod port;
mod process;
#[cfg(feature = "property")]
pub mod property;
mod server;
mod tls;
pub mod usage;

use std::time::{Duration, Instant};

#[cfg(feature = "authority")]
pub use authority::Authority;
pub use client::{Client, Reply, encode, text};
pub use group::{Group, GroupOptions, MASTER_NAME, ask_sentinel};
pub use ledger::{Audit, Ledger, Write, Writer};
pub use load::{Connector, Load};
pub use port::{Port, loopback};
pub use process::Process;
pub use server::{Server, ServerOptions, default_program};
pub use tls::{ClientTls, Issued};

/// The timeout of a test's wait. It is generous, since a busy machine must make tests slow, not make them fail.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(45);

/// Returns `long` with SOAK=1, which makes the long tests as long as the docs' figures say, and `usual` otherwise.
pub fn soak(usual: u64, long: u64) -> u64 {
    if std::env::var_os("SOAK").is_some() { long } else { usual }
}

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
