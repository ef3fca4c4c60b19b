//! One connection of rolecall's own to Redis or Sentinel, for small commands.
//!
//! Nothing here has a deadline. Most callers want [`AdminClient`](crate::client::AdminClient), which adds one.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::task::Poll;
use std::time::SystemTime;

use bytes::{Buf, BytesMut};
use redis_protocol::resp2::decode::decode;
use redis_protocol::resp2::encode::extend_encode_borrowed;
use redis_protocol::resp2::types::BorrowedFrame;

use crate::error::{Problem, RedisError, RedisResult, ServerKind};
use crate::info::{ServerIdentity, ServerInfo, needs_command_stats};
use crate::login::Login;
use crate::reply::{Reply, text};
use crate::socket::{self, Peer};
use crate::stream::Stream;
use crate::tls::Failure;

const MAX_REPLY_BYTES: usize = 1 << 20;
/// This is enough for the CLIENT LIST of a hundred thousand clients.
const MAX_STRING_BYTES: usize = 64 << 20;
/// The decoder recurses into arrays. Real replies are a few levels deep.
const MAX_DEPTH: usize = 32;

pub struct AdminConnection {
    pub(crate) stream: Stream,
    pub(crate) kind: ServerKind,
    received: BytesMut,
    /// The process behind a connection never changes, so this is read only once.
    identity: Option<ServerIdentity>,
}

impl AdminConnection {
    /// Connects without TLS or a login. [`Transport::open`](crate::transport::Transport::open) adds both.
    pub async fn connect(address: SocketAddr, kind: ServerKind) -> io::Result<Self> {
        Ok(Self::over(socket::connect(address, Peer::Probe).await?.into(), kind))
    }

    pub async fn connect_local(socket: &Path, kind: ServerKind) -> io::Result<Self> {
        Ok(Self::over(socket::connect_local(socket).await?.into(), kind))
    }

    pub fn over(stream: Stream, kind: ServerKind) -> Self {
        Self { stream, kind, received: BytesMut::new(), identity: None }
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

    /// Returns the server's certificate in DER.
    pub fn peer_certificate(&self) -> Option<&[u8]> {
        self.stream.peer_certificate()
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

    pub async fn log_in(&mut self, login: Option<&Login>) -> RedisResult<()> {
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
    pub async fn pipeline<W: AsRef<[u8]>>(
        &mut self,
        commands: &[impl AsRef<[W]>],
    ) -> RedisResult<Vec<Reply>> {
        self.send(commands).await?;
        let mut replies = Vec::with_capacity(commands.len());
        for _ in commands {
            replies.push(match (self.read_reply().await, replies.first()) {
                // A server that turns us away says why once, then closes.
                (Err(RedisError::Closed), Some(refusal @ Reply::Error(_))) => refusal.clone(),
                (reply, _) => reply?,
            });
        }
        Ok(replies)
    }

    /// Like [`Self::pipeline`], for a fixed number of commands.
    pub async fn call<const N: usize, W: AsRef<[u8]>>(
        &mut self,
        commands: [&[W]; N],
    ) -> RedisResult<[Reply; N]> {
        self.pipeline(&commands).await?.try_into().map_err(|_| RedisError::Closed)
    }

    /// Reads these sections of INFO, which must cover `replication`, `persistence` and `stats`. It returns their
    /// text too.
    pub async fn server_info(&mut self, sections: &[&str]) -> RedisResult<(ServerInfo, String)> {
        let first_time: &[&str] = if self.identity.is_none() { &["server"] } else { &[] };
        let mut text = self.info_text(&[sections, first_time].concat()).await?;
        if needs_command_stats(&text) {
            text += &self.info_text(&["commandstats"]).await?;
        }
        let identity = match &self.identity {
            Some(identity) => identity,
            None => self.identity.insert(ServerIdentity::parse_at(&text, SystemTime::now())?),
        };
        Ok((identity.describe(&text).ok_or(Problem::NotRedis)?, text))
    }

    /// Sends one INFO for each section, since Redis before 7 takes no more.
    pub async fn info_text(&mut self, sections: &[&str]) -> RedisResult<String> {
        let commands: Vec<_> = sections.iter().map(|section| ["INFO", section]).collect();
        let mut all = String::new();
        for reply in self.pipeline(&commands).await? {
            all += &text(&RedisError::check(reply, b"INFO")?).ok_or(Problem::NotRedis)?;
        }
        Ok(all)
    }

    /// Writes the commands, and reads no reply.
    pub async fn send<W: AsRef<[u8]>>(&mut self, commands: &[impl AsRef<[W]>]) -> RedisResult<()> {
        let mut request = BytesMut::new();
        for command in commands {
            let words: Vec<_> =
                command.as_ref().iter().map(|word| BorrowedFrame::BulkString(word.as_ref())).collect();
            extend_encode_borrowed(&mut request, &BorrowedFrame::Array(&words), false)
                .map_err(io::Error::other)?;
        }
        let Err(error) = self.stream.write_all(&request).await else { return Ok(()) };
        // A server that refuses our certificate says so, and closes, after our handshake is over.
        match self.stream.chunk_now(&mut [0]) {
            Poll::Ready(Err(alert)) if Failure::within(&alert).is_some() => {
                Err(RedisError::from_stream(alert))
            }
            _ => Err(RedisError::from_stream(error)),
        }
    }

    /// Turns an error reply to `command` into the problem that explains it.
    pub fn accept(&self, reply: Reply, command: &'static str) -> RedisResult<Reply> {
        RedisError::check(reply, command.as_bytes()).map_err(|error| error.diagnose(command, self.kind))
    }

    /// Waits until the server closes the connection, or sends something unasked.
    pub async fn lost(&mut self) {
        let _ = self.stream.read_more(&mut self.received).await;
    }

    async fn read_reply(&mut self) -> RedisResult<Reply> {
        loop {
            let is_too_much = match self.received.first() {
                Some(b'$') => self.received.len() > MAX_STRING_BYTES,
                _ => self.received.len() > MAX_REPLY_BYTES || is_too_deep(&self.received),
            };
            if is_too_much {
                return Err(Problem::NotRedis.into());
            }
            if let Some((reply, length)) = decode(&self.received).map_err(|_| Problem::NotRedis)? {
                self.received.advance(length);
                return Ok(reply);
            }
            if self.stream.read_more(&mut self.received).await.map_err(RedisError::from_stream)? == 0 {
                return Err(RedisError::Closed);
            }
        }
    }
}

/// Checks the first reply, as far as it has arrived. This must read headers just as the decoder does.
fn is_too_deep(mut bytes: &[u8]) -> bool {
    // For each open array, this counts the elements that have yet to begin.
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
        if !(1..=MAX_DEPTH).contains(&open.len()) {
            break;
        }
    }
    open.len() > MAX_DEPTH
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use super::*;
    use crate::reply::items;

    async fn read(reply: String) -> RedisResult<Reply> {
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
            assert!(matches!(outcome, Err(RedisError::Unusable(Problem::NotRedis))), "{level:?}");
        }
    }
}
