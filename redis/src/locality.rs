//! Keeps a remote client from looking local to a Redis on the proxy's own machine.
//!
//! Protected mode, and settings such as `enable-debug-command local`, go by a connection's source address. Redis
//! before 7.2 takes 127.0.0.1 and ::1 for local. Later releases and Valkey take all of 127.0.0.0/8 and ::1. So we
//! connect to loopback from an address that Redis judges as it would the client's own, and Redis decides.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use tokio::net::TcpStream;

use crate::error::{Problem, RedisError};

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Locality {
    Local,
    /// It holds an address of this machine that can stand for the client's, if its connection shows one.
    Remote(Option<IpAddr>),
}

impl Locality {
    pub fn of(client: &TcpStream) -> io::Result<Self> {
        Ok(match client.peer_addr()?.ip().to_canonical() {
            IpAddr::V4(ip) if ip.is_loopback() && ip != Ipv4Addr::LOCALHOST => Self::Remote(Some(ip.into())),
            ip if ip.is_loopback() => Self::Local,
            _ => Self::Remote(Some(client.local_addr()?.ip().to_canonical()).filter(is_routable)),
        })
    }

    /// Gives the address to connect from, or `None` if the kernel may choose.
    pub fn source_for(self, backend: SocketAddr) -> io::Result<Option<IpAddr>> {
        // Linux takes a connection to 0.0.0.0 for one to loopback.
        let is_loopback = backend.ip().is_loopback() || backend.ip().is_unspecified();
        let has_its_family = |ip: &IpAddr| ip.is_ipv4() == backend.is_ipv4();
        match self {
            Self::Remote(Some(ip)) if is_loopback && has_its_family(&ip) => Ok(Some(ip)),
            // The rest of 127.0.0.0/8 has no counterpart in IPv6, and is on this machine after all.
            Self::Remote(Some(ip)) if ip.is_loopback() => Ok(None),
            Self::Remote(_) if is_loopback => {
                let interfaces = if_addrs::get_if_addrs()?;
                let found = interfaces.iter().map(|it| it.ip()).filter(is_routable).find(has_its_family);
                found.map(Some).ok_or_else(|| io::Error::other(RedisError::from(Problem::ProtectedMode)))
            }
            _ => Ok(None),
        }
    }
}

/// Whether a dial failed because Redis refuses remote clients, or because this one could only have looked local.
pub fn is_denial(error: &io::Error) -> bool {
    let cause = error.get_ref().and_then(|it| it.downcast_ref());
    matches!(cause, Some(RedisError::Unusable(Problem::ProtectedMode)))
}

/// A link-local IPv6 address is tied to its interface, and so cannot reach loopback.
fn is_routable(ip: &IpAddr) -> bool {
    !ip.is_loopback() && !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}
