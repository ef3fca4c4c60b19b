//! A loopback port that stays ours while its server is down or restarting.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicU32, Ordering};

/// The ports are below the ephemeral range, so that no outgoing connection takes one, and leave room for the
/// cluster bus, which is 10,000 higher.
const FIRST: u32 = 12_000;
const COUNT: u32 = 10_000;

static NEXT: AtomicU32 = AtomicU32::new(0);

/// Returns 127.0.0.1, or ::1 with `LAB_FAMILY=6`.
pub fn loopback() -> IpAddr {
    match std::env::var_os("LAB_FAMILY").is_some_and(|family| family == "6") {
        true => Ipv6Addr::LOCALHOST.into(),
        false => Ipv4Addr::LOCALHOST.into(),
    }
}

pub struct Port {
    number: u16,
    /// The UDP port of the same number is the reservation, which other processes see too.
    _reservation: UdpSocket,
}

impl Port {
    pub fn reserve() -> anyhow::Result<Self> {
        for _ in 0..COUNT {
            let turn =
                std::process::id().wrapping_mul(101).wrapping_add(NEXT.fetch_add(1, Ordering::Relaxed));
            let number = (FIRST + turn % COUNT) as u16;
            if let Ok(reservation) = UdpSocket::bind((Ipv4Addr::LOCALHOST, number))
                && is_free(number)
            {
                return Ok(Self { number, _reservation: reservation });
            }
        }
        anyhow::bail!("no free port on loopback")
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    pub fn address(&self) -> SocketAddr {
        (loopback(), self.number).into()
    }
}

/// Connects instead of binding: a child that another thread forks meanwhile would keep a listener open.
fn is_free(number: u16) -> bool {
    TcpStream::connect((loopback(), number)).is_err()
}
