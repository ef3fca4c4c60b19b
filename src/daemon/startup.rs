//! Binds ports and plans the open files, with errors that name the flag to change.

use std::io;
use std::net::{SocketAddr, TcpListener};

use anyhow::{Context, Result, anyhow};
use rolecall_proxy::relay::{self, Capacity, DEFAULT_MAX_CLIENTS};
use tracing::warn;

pub fn bind(flag: &str, address: SocketAddr) -> Result<TcpListener> {
    relay::listen(address).map_err(|error| {
        let advice = match error.kind() {
            io::ErrorKind::AddrInUse => {
                "the port is already in use; stop what listens there, or choose another"
            }
            io::ErrorKind::AddrNotAvailable => {
                "this machine has no such address; use one of its own, or 0.0.0.0,"
            }
            io::ErrorKind::PermissionDenied => "permission denied; choose a port above 1023",
            _ => &format!("{error}; choose another address"),
        };
        anyhow!("cannot listen on {address}: {advice} with {flag}")
    })
}

pub fn capacity(threads: usize, max_clients: Option<usize>) -> Result<Capacity> {
    let (limit, wanted) = (relay::raise_file_limit(), max_clients.unwrap_or(DEFAULT_MAX_CLIENTS));
    let needed = Capacity::files_needed(threads, wanted);
    let capacity = Capacity::plan(threads, wanted, limit).with_context(|| {
        format!("the open-file limit of {limit} leaves no room for clients; raise it to {needed} (ulimit -n)")
    })?;
    if max_clients.is_some() && capacity.max_clients < wanted {
        let allowed = capacity.max_clients;
        warn!(
            "the open-file limit of {limit} allows {allowed} clients, not --max-clients {wanted}; raise it to {needed} (ulimit -n)"
        );
    }
    Ok(capacity)
}
