//! A connection of our own to Redis or Sentinel, for small commands. Callers set the deadlines.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::task::Poll;

use bytes::{Buf, BytesMut};
use redis_protocol::resp2::decode::decode;
use redis_protocol::resp2::encode::extend_encode_borrowed;
use redis_protocol::resp2::types::BorrowedFrame;
pub use redis_protocol::resp2::types::OwnedFrame as Reply;

use crate::endpoint::Endpoint;
use crate::error::{Problem, ServerKind};
use crate::login::Login;
use crate::socket::{self, Peer};
use crate::stream::Stream;
use crate::tls::Failure;
use crate::transport::Transport;

const LONGEST_REPLY: usize = 1 << 20;
/// CLIENT LIST of a hundred thousand clients.
const LONGEST_TEXT: usize = 64 << 20;
/// The decoder recurses into arrays. Real replies are a few deep.
const DEEPEST: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it closed the connection")]
    Closed,
    #[error("it is busy running a script")]
    Busy,
    #[error(transparent)]
    Problem(#[from] Problem),
}

pub struct AdminConnection {
    stream: Stream,
    server: ServerKind,
    received: BytesMut,
}

impl AdminConnection {
    /// Without TLS; see [`Transport::open`].
    pub async fn connect(address: SocketAddr, server: ServerKind) -> io::Result<Self> {
        Ok(Self::over(socket::connect(address, Peer::Probe).await?.into(), server))
    }

    pub async fn connect_local(socket: &Path, server: ServerKind) -> io::Result<Self> {
        Ok(Self::over(socket::connect_local(socket).await?.into(), server))
    }

    pub fn over(stream: Stream, server: ServerKind) -> Self {
        Self { stream, server, received: BytesMut::new() }
    }

    pub fn into_stream(self) -> Stream {
        self.stream
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.stream.tcp.local_addr().ok()
    }

    pub fn has_tls_1_3(&self) -> bool {
        self.stream.has_tls_1_3()
    }

    /// In DER.
    pub fn peer_certificate(&self) -> Option<&[u8]> {
        self.stream.peer_certificate()
    }

    pub async fn shake_hands(&mut self, transport: &Transport, to: SocketAddr) -> Result<(), ControlError> {
        transport.shake_hands(&mut self.stream, to, self.server).await.map_err(closed_or_io)
    }

    /// Whether the other end is a listener on this machine that is bound to `address`.
    pub fn reaches(&self, address: SocketAddr) -> bool {
        let (Ok(local), Ok(peer)) = (self.stream.tcp.local_addr(), self.stream.tcp.peer_addr()) else {
            return false;
        };
        let is_here = peer.ip().is_loopback() || peer.ip() == local.ip();
        let takes_any = address.ip().is_unspecified() && (address.is_ipv6() || peer.is_ipv4());
        peer == address || (takes_any && is_here && peer.port() == address.port())
    }

    pub async fn log_in(&mut self, login: Option<&Login>) -> Result<(), ControlError> {
        let Some(login) = login else { return Ok(()) };
        let mut words = vec![b"AUTH".as_slice()];
        words.extend(login.username.as_deref().map(str::as_bytes));
        words.push(login.password.expose());
        let [reply] = self.call([&words]).await?;
        match self.accept(reply, "AUTH")? {
            Reply::SimpleString(_) => Ok(()),
            _ => Err(Problem::NotRedis.into()),
        }
    }

    /// Sends the commands in one write. Error replies are returned like any other.
    pub async fn call<const N: usize, W: AsRef<[u8]>>(
        &mut self,
        commands: [&[W]; N],
    ) -> Result<[Reply; N], ControlError> {
        self.send(&commands).await?;
        let mut replies = [const { Reply::Null }; N];
        for index in 0..N {
            replies[index] = match (self.read_reply().await, &replies[0]) {
                // A server that turns us away says why once, then closes.
                (Err(ControlError::Closed), Reply::Error(_)) => replies[0].clone(),
                (reply, _) => reply?,
            };
        }
        Ok(replies)
    }

    /// Expects no reply.
    pub async fn send<W: AsRef<[u8]>>(&mut self, commands: &[&[W]]) -> Result<(), ControlError> {
        let mut request = BytesMut::new();
        for command in commands {
            let words: Vec<_> = command.iter().map(|word| BorrowedFrame::BulkString(word.as_ref())).collect();
            extend_encode_borrowed(&mut request, &BorrowedFrame::Array(&words), false)
                .map_err(io::Error::other)?;
        }
        let Err(error) = self.stream.write_all(&request).await else { return Ok(()) };
        // A server that refuses our certificate says so, and closes, after our handshake is over.
        match self.stream.chunk_now(&mut [0]) {
            Poll::Ready(Err(alert)) if Failure::within(&alert).is_some() => Err(closed_or_io(alert)),
            _ => Err(closed_or_io(error)),
        }
    }

    /// Turns an error reply to `command` into an error.
    pub fn accept(&self, reply: Reply, command: &'static str) -> Result<Reply, ControlError> {
        match reply {
            Reply::Error(error) if error.starts_with("BUSY ") => Err(ControlError::Busy),
            Reply::Error(error) => Err(Problem::from_reply(&error, command, self.server).into()),
            reply => Ok(reply),
        }
    }

    /// Ends when the server closes the connection, or speaks unasked.
    pub async fn lost(&mut self) {
        let _ = self.stream.read_more(&mut self.received).await;
    }

    pub async fn read_reply(&mut self) -> Result<Reply, ControlError> {
        loop {
            let is_too_much = match self.received.first() {
                Some(b'$') => self.received.len() > LONGEST_TEXT,
                _ => self.received.len() > LONGEST_REPLY || is_too_deep(&self.received),
            };
            if is_too_much {
                return Err(Problem::NotRedis.into());
            }
            if let Some((reply, length)) = decode(&self.received).map_err(|_| Problem::NotRedis)? {
                self.received.advance(length);
                return Ok(reply);
            }
            if self.stream.read_more(&mut self.received).await.map_err(closed_or_io)? == 0 {
                return Err(ControlError::Closed);
            }
        }
    }
}

/// Of the first reply, as far as it has arrived. It must read headers just as the decoder does.
fn is_too_deep(mut bytes: &[u8]) -> bool {
    // The members that each open array has yet to begin.
    let mut open: Vec<usize> = Vec::new();
    while let Some((kind, rest)) = bytes.split_first()
        && let Some(end) = memchr::memmem::find(rest, b"\r\n")
    {
        let number = str::from_utf8(&rest[..end]).ok().and_then(|text| text.parse::<isize>().ok());
        bytes = &rest[end + 2..];
        open.last_mut().into_iter().for_each(|left| *left -= 1);
        match (kind, number.and_then(|number| usize::try_from(number).ok())) {
            (b'*', Some(count)) => open.push(count),
            (b'$', Some(length)) => bytes = bytes.get(length + 2..).unwrap_or_default(),
            _ => {}
        }
        while open.pop_if(|left| *left == 0).is_some() {}
        if !(1..=DEEPEST).contains(&open.len()) {
            break;
        }
    }
    open.len() > DEEPEST
}

fn closed_or_io(error: io::Error) -> ControlError {
    match error.kind() {
        io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => ControlError::Closed,
        _ => Failure::within(&error).map_or(error.into(), |failure| Problem::Tls(failure).into()),
    }
}

/// What the Sentinel at `peer` would publish to say that `master` has the role as of `epoch`.
pub fn sentinel_hello(peer: &Endpoint, peer_id: &str, name: &str, master: &Endpoint, epoch: u64) -> String {
    let (host, port) = (master.host(), master.port());
    format!("{},{},{peer_id},{epoch},{name},{host},{port},{epoch}", peer.host(), peer.port())
}

/// The text of a string reply.
pub fn text(reply: &Reply) -> Option<std::borrow::Cow<'_, str>> {
    match reply {
        Reply::BulkString(bytes) | Reply::SimpleString(bytes) => Some(String::from_utf8_lossy(bytes)),
        _ => None,
    }
}

/// One value of a list of names and values.
pub fn field<'a>(record: &'a Reply, name: &str) -> Option<std::borrow::Cow<'a, str>> {
    text(&items(record).chunks_exact(2).find(|pair| text(&pair[0]).is_some_and(|key| key == name))?[1])
}

/// Of a server, as a Sentinel describes it.
pub fn has_flag(record: &Reply, flag: &str) -> bool {
    field(record, "flags").is_some_and(|flags| flags.split(',').any(|it| it == flag))
}

/// Of a server, as a Sentinel describes it.
pub fn endpoint(record: &Reply) -> Option<Endpoint> {
    Endpoint::new(&field(record, "ip")?, &field(record, "port")?).ok()
}

pub fn items(reply: &Reply) -> &[Reply] {
    match reply {
        Reply::Array(items) => items,
        _ => &[],
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use super::*;

    async fn read(reply: String) -> Result<Reply, ControlError> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut connection =
            AdminConnection::connect(listener.local_addr().unwrap(), ServerKind::Sentinel).await.unwrap();
        std::thread::spawn(move || listener.accept().unwrap().0.write_all(reply.as_bytes()));
        connection.read_reply().await
    }

    #[tokio::test]
    async fn a_reply_is_refused_for_its_depth_and_not_for_its_width() {
        // Sentinels never forget a dead replica, and a user's rules are full of stars.
        for item in ["*2\r\n$2\r\nip\r\n*0\r\n", "$6\r\n~*\r\n*1\r\n", "+*\r\n"] {
            assert_eq!(items(&read(format!("*500\r\n{}", item.repeat(500))).await.unwrap()).len(), 500);
        }
        for level in ["*1\r\n", "*+01\r\n", "*3\r\n$-1\r\n$1\r\nx..", "*2\r\n*1\r\n+\n\r\n"] {
            let outcome = read(level.repeat(20_000)).await;
            assert!(matches!(outcome, Err(ControlError::Problem(Problem::NotRedis))), "{level:?}");
        }
    }
}
