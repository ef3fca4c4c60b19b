//! The proxy's listening sockets, which it inherits where it can and binds otherwise.

use std::net::{SocketAddr, TcpListener};

use anyhow::{Context, Result, bail};
use listenfd::ListenFd;
use rolecall_proxy::relay;

use crate::daemon::startup::bind;

pub struct Listeners {
    inherited: Vec<TcpListener>,
    /// The service manager keeps its sockets open, so clients would wait for ever on one that we left unused.
    must_use_all: bool,
    /// These are copies for the next process. A port stays open until its copy is dropped too.
    pub(super) in_use: Vec<TcpListener>,
}

impl Listeners {
    pub(super) fn from_old_process(inherited: Vec<TcpListener>) -> Self {
        Self { inherited, must_use_all: false, in_use: Vec::new() }
    }

    /// There are none unless a socket unit started the proxy.
    pub(super) fn from_systemd() -> Result<Self> {
        let mut passed = ListenFd::from_env();
        let inherited = (0..passed.len())
            .filter_map(|index| passed.take_tcp_listener(index).transpose())
            .collect::<Result<_, _>>()
            .context("systemd passed a socket that is not TCP; give ListenStream= an address and a port")?;
        Ok(Self { inherited, must_use_all: true, in_use: Vec::new() })
    }

    /// Gives a socket for each flag that has an address.
    pub fn open<const N: usize>(
        &mut self,
        wanted: [(&str, Option<SocketAddr>); N],
    ) -> Result<[Option<TcpListener>; N]> {
        let mut sockets = wanted.map(|(_, address)| self.take_inherited(address?));
        if let Some(unused) = self.inherited.first().filter(|_| self.must_use_all) {
            let (address, flags) = (unused.local_addr()?, wanted.map(|(flag, _)| flag).join(", "));
            bail!(
                "systemd listens on {address}, but none of {flags} names it; make ListenStream= and the settings agree"
            );
        }
        self.inherited.clear();
        for (socket, (flag, address)) in sockets.iter_mut().zip(wanted) {
            let Some(address) = address else { continue };
            let listener = match socket.take() {
                Some(inherited) => relay::adopt_listener(inherited)?,
                None => bind(flag, address)?,
            };
            self.in_use.push(listener.try_clone()?);
            *socket = Some(listener);
        }
        Ok(sockets)
    }

    fn take_inherited(&mut self, address: SocketAddr) -> Option<TcpListener> {
        let position = self.inherited.iter().position(|it| it.local_addr().is_ok_and(|it| it == address))?;
        Some(self.inherited.swap_remove(position))
    }
}
