//! A blocking client that never retries or reconnects, so that it shows what really happened.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::Duration;

use redis_protocol::resp2::decode::decode;
pub use redis_protocol::resp2::types::OwnedFrame as Reply;
use redis_protocol::resp3;
use redis_protocol::resp3::types::OwnedFrame as Resp3;
use rustls::ClientConnection;

use crate::ClientTls;

pub struct Client {
    /// The socket below any TLS.
    pub stream: TcpStream,
    tls: Option<Box<ClientConnection>>,
    received: Vec<u8>,
    is_resp3: bool,
}

impl Client {
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        Self::connect_within(address, crate::WAIT_TIMEOUT)
    }

    /// `timeout` also applies to each read and write.
    pub fn connect_within(address: SocketAddr, timeout: Duration) -> io::Result<Self> {
        let stream = TcpStream::connect_timeout(&address, timeout)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(timeout))?;
        Ok(Self { stream, tls: None, received: Vec::new(), is_resp3: false })
    }

    pub fn secure(mut self, tls: Option<&ClientTls>) -> io::Result<Self> {
        if let Some(tls) = tls {
            self.tls.insert(tls.begin()?.into()).complete_io(&mut self.stream)?;
        }
        Ok(self)
    }

    /// Returns the server's certificate, in DER.
    pub fn peer_certificate(&self) -> Option<Vec<u8>> {
        Some(self.tls.as_ref()?.peer_certificates()?.first()?.to_vec())
    }

    pub fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        let Some(tls) = &mut self.tls else { return self.stream.write_all(bytes) };
        for chunk in bytes.chunks(32 << 10) {
            tls.writer().write_all(chunk)?;
            while tls.wants_write() {
                tls.write_tls(&mut self.stream)?;
            }
        }
        Ok(())
    }

    /// Closes the connection now. Dropping it may not: a child that another thread has just forked keeps a copy.
    pub fn hang_up(self) {
        // This fails only if the connection is over already.
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    pub fn log_in(mut self, password: Option<&[u8]>) -> io::Result<Self> {
        if let Some(password) = password {
            self.run(&[b"AUTH", password])?;
        }
        Ok(self)
    }

    /// Switches to RESP3. Replies are still returned in their RESP2 form, and a push as an array.
    pub fn speak_resp3(mut self) -> io::Result<Self> {
        self.is_resp3 = true;
        self.run(&["HELLO", "3"])?;
        Ok(self)
    }

    pub fn send(&mut self, words: &[impl AsRef<[u8]>]) -> io::Result<()> {
        self.write_all(&encode(words))
    }

    pub fn receive(&mut self) -> io::Result<Reply> {
        loop {
            let decoded = match self.is_resp3 {
                true => resp3::decode::complete::decode(&self.received)
                    .map(|frame| frame.map(|(frame, length)| (as_resp2(frame), length))),
                false => decode(&self.received),
            };
            if let Some((reply, length)) = decoded.map_err(io::Error::other)? {
                self.received.drain(..length);
                return Ok(reply);
            }
            let mut chunk = [0; 16 << 10];
            let read = match &mut self.tls {
                Some(tls) => rustls::Stream::new(&mut **tls, &mut self.stream).read(&mut chunk),
                None => self.stream.read(&mut chunk),
            };
            match read {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(count) => self.received.extend_from_slice(&chunk[..count]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    pub fn call(&mut self, words: &[impl AsRef<[u8]>]) -> io::Result<Reply> {
        self.send(words)?;
        self.receive()
    }

    /// Runs a command and returns its reply as text. An error reply is an error.
    pub fn run(&mut self, words: &[impl AsRef<[u8]>]) -> io::Result<String> {
        self.send(words)?;
        self.next_text()
    }

    /// Returns the reply to a command that has already been sent, as [`Self::run`] would.
    pub fn next_text(&mut self) -> io::Result<String> {
        match self.receive()? {
            Reply::Error(error) => Err(io::Error::other(error)),
            reply => Ok(text(&reply)),
        }
    }

    /// Returns one field of INFO.
    pub fn info(&mut self, name: &str) -> io::Result<String> {
        let info = self.run(&["INFO"])?;
        let value = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.map(str::to_owned).ok_or_else(|| io::Error::other(format!("INFO has no {name}")))
    }
}

pub fn encode(words: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut bytes = format!("*{}\r\n", words.len()).into_bytes();
    for word in words.iter().map(AsRef::as_ref) {
        bytes.extend(format!("${}\r\n", word.len()).bytes());
        bytes.extend_from_slice(word);
        bytes.extend_from_slice(b"\r\n");
    }
    bytes
}

fn as_resp2(frame: Resp3) -> Reply {
    let array = |items: Vec<Resp3>| Reply::Array(items.into_iter().map(as_resp2).collect());
    match frame {
        Resp3::BlobString { data, .. } | Resp3::VerbatimString { data, .. } => Reply::BulkString(data),
        Resp3::SimpleString { data, .. } => Reply::SimpleString(data),
        Resp3::SimpleError { data, .. } => Reply::Error(data),
        Resp3::Number { data, .. } => Reply::Integer(data),
        Resp3::Null => Reply::Null,
        Resp3::Array { data, .. } | Resp3::Push { data, .. } => array(data),
        Resp3::Map { data, .. } => array(data.into_iter().flat_map(|(key, value)| [key, value]).collect()),
        other => Reply::BulkString(format!("{other:?}").into()),
    }
}

/// An array's items are joined by spaces, and null is empty.
pub fn text(reply: &Reply) -> String {
    match reply {
        Reply::SimpleString(bytes) | Reply::BulkString(bytes) => String::from_utf8_lossy(bytes).into_owned(),
        Reply::Error(error) => error.clone(),
        Reply::Integer(number) => number.to_string(),
        Reply::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(" "),
        Reply::Null => String::new(),
    }
}
