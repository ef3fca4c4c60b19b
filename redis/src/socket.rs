//! Opens and accepts sockets. Every TCP option that rolecall sets is set here.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream, UnixStream};

/// The kernel lowers this to `net.core.somaxconn`. All clients reconnect at once after a failover.
const BACKLOG: i32 = 16_384;

#[derive(Clone, Copy)]
pub enum Peer {
    Client,
    Backend,
    Probe,
}

impl Peer {
    /// Returns how long the peer's host may stay silent. Linux also applies this to a window that stays full, so a
    /// client gets long enough to write a huge pipeline before it reads.
    fn silence_timeout(self) -> Duration {
        Duration::from_secs(match self {
            Self::Client => 180,
            Self::Backend => 30,
            // A new connection finds a healed network sooner than retransmission backoff does.
            Self::Probe => 3,
        })
    }
}

pub fn listen(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    listen_on(socket, address)
}

/// The socket is bound to `address`, and may be listening already.
pub fn listen_on(socket: Socket, address: SocketAddr) -> io::Result<std::net::TcpListener> {
    socket.set_nonblocking(true)?;
    tune(&socket, Peer::Client)?;
    unpace_loopback(&socket, address);
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

pub async fn accept(listener: &TcpListener) -> io::Result<TcpStream> {
    let (stream, _) = listener.accept().await?;
    // Linux copies the listener's options, which saves five system calls a client.
    if !cfg!(target_os = "linux") {
        tune(&SockRef::from(&stream), Peer::Client)?;
    }
    Ok(stream)
}

pub async fn connect(address: SocketAddr, peer: Peer) -> io::Result<TcpStream> {
    connect_from(None, address, peer).await
}

/// Without a `source`, the kernel chooses one.
pub async fn connect_from(source: Option<IpAddr>, address: SocketAddr, peer: Peer) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    tune(&socket, peer)?;
    unpace_loopback(&socket, address);
    if let Some(source) = source {
        socket.bind(&SocketAddr::new(source, 0).into())?;
    }
    match socket.connect(&address.into()) {
        // A load balancer in this kernel, such as Cilium's, fails the call itself when the address has nothing
        // behind it. The same errors from the network, which come later, only mean that the way there is broken.
        Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::PERM | Errno::HOSTUNREACH)) => {
            return Err(io::Error::new(io::ErrorKind::ConnectionRefused, error));
        }
        Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => return Err(error),
        _ => {}
    }
    let stream = TcpStream::from_std(socket.into())?;
    stream.writable().await?;
    stream.take_error()?.map_or(Ok(stream), Err)
}

/// A Unix socket is read, written and polled as a TCP one is. It only has no addresses.
pub async fn connect_local(path: &Path) -> io::Result<TcpStream> {
    let stream = UnixStream::connect(path).await.map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => io::ErrorKind::ConnectionRefused.into(),
        _ => error,
    })?;
    TcpStream::from_std(OwnedFd::from(stream.into_std()?).into())
}

/// Makes closing the socket send a reset, so that the kernel drops what it has not delivered yet.
pub fn reset_on_close(stream: &TcpStream) {
    // This fails only on a socket that is already dead.
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}

/// While a socket is corked, Linux keeps back a packet that is not full, until the socket is uncorked or closed.
pub fn cork(stream: &TcpStream, is_corked: bool) {
    // This fails only on a socket that is already dead.
    #[cfg(target_os = "linux")]
    let _ = SockRef::from(stream).set_tcp_cork(is_corked);
}

fn tune(socket: &Socket, peer: Peer) -> io::Result<()> {
    let third = peer.silence_timeout() / 3;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(third).with_interval(third))?;
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(peer.silence_timeout()))?;
    Ok(())
}

/// Where BBR is the default, it sets a timer for each 64 KiB sent, which doubles the cost of a
/// spliced byte. Loopback has no network to spare; every other link keeps the system's choice.
fn unpace_loopback(socket: &Socket, address: SocketAddr) {
    if address.ip().is_loopback() {
        // Only an optimisation, and some sandboxes refuse it.
        #[cfg(target_os = "linux")]
        let _ = socket.set_tcp_congestion(b"reno");
    }
}

/// Returns the address that listens on every interface, in the family of `like`.
pub fn any_address(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn both_sides_have_their_options() {
        let listener = TcpListener::from_std(listen("127.0.0.1:0".parse().unwrap()).unwrap()).unwrap();
        let dialled = connect(listener.local_addr().unwrap(), Peer::Backend).await.unwrap();
        let accepted = accept(&listener).await.unwrap();
        for (socket, seconds) in [(SockRef::from(&dialled), 30), (SockRef::from(&accepted), 180)] {
            assert!(socket.tcp_nodelay().unwrap());
            assert!(socket.keepalive().unwrap());
            assert_eq!(socket.tcp_keepalive_time().unwrap().as_secs(), seconds / 3);
            #[cfg(target_os = "linux")]
            assert_eq!(socket.tcp_user_timeout().unwrap(), Some(Duration::from_secs(seconds)));
            #[cfg(target_os = "linux")]
            assert!(socket.tcp_congestion().unwrap().starts_with(b"reno"));
        }
    }
}
