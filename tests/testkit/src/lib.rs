//! What the tests and the benchmarks share, and no released program needs.
//!
//! The servers themselves come from `rolecall_sandbox`, which the demo uses too.

mod authority;
pub mod command_replies;
mod load;
pub mod property;
pub mod usage;

use std::io;
use std::net::SocketAddr;

pub use authority::Authority;
pub use load::{Connector, Load};
use rolecall_sandbox::{Client, MASTER_NAME};

/// Returns `long` with SOAK=1, which makes the long tests as long as the docs' figures say, and `usual` otherwise.
pub fn soak(usual: u64, long: u64) -> u64 {
    if std::env::var_os("SOAK").is_some() { long } else { usual }
}

/// Finds the master as a Sentinel-aware client does.
pub fn ask_sentinel(sentinel: &mut Client) -> io::Result<SocketAddr> {
    let answer = sentinel.run(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", MASTER_NAME])?;
    let address = answer
        .split_once(' ')
        .and_then(|(ip, port)| Some(SocketAddr::new(ip.parse().ok()?, port.parse().ok()?)));
    address.ok_or_else(|| io::Error::other(format!("Sentinel answered {answer:?}")))
}
