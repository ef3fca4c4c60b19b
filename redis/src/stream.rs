//! Reads and writes a socket, with or without TLS.
//!
//! It drives rustls itself, since the relay must know when written bytes have left, and must be able
//! to read without the runtime.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, IoSlice, Read, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, Bytes};
use rustix::io::Errno;
use rustix::net::{RecvFlags, Shutdown, recv, shutdown};
use rustls::Connection;
use tokio::io::{AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

/// This is enough to take a 16 KiB value in one read. It is also the most that a stalled direction keeps.
pub const CHUNK: usize = 32 << 10;
/// A peer may send this much before it has proved anything. Real certificate chains have a few KiB.
const MAX_HANDSHAKE_BYTES: usize = 32 << 10;

thread_local! {
    /// A thread's connections share this buffer, so an idle connection owns none.
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; CHUNK].into());
    /// rustls itself would read 4 KiB at a time.
    static CIPHERTEXT: RefCell<Box<[u8]>> = RefCell::new(vec![0; CHUNK].into());
}

pub struct Stream {
    pub tcp: TcpStream,
    session: Option<Box<TlsSession>>,
}

struct TlsSession {
    tls: Connection,
    /// These bytes have been received, but not yet decrypted.
    unread: Bytes,
}

/// Lets rustls write to a socket that may be full.
struct Sink<'a, 'b>(&'a mut TcpStream, &'a mut Context<'b>);

pub fn with_scratch<T>(work: impl FnOnce(&mut [u8]) -> T) -> T {
    SCRATCH.with_borrow_mut(|scratch| work(scratch))
}

impl From<TcpStream> for Stream {
    fn from(tcp: TcpStream) -> Self {
        Self { tcp, session: None }
    }
}

impl Stream {
    /// The caller sets the deadline. An error of TLS itself has a `rustls::Error` inside.
    pub async fn shake_hands(&mut self, tls: Result<Connection, rustls::Error>) -> io::Result<()> {
        let tls = tls.map_err(io::Error::other)?;
        let (session, tcp) =
            (self.session.insert(TlsSession { tls, unread: Bytes::new() }.into()), &mut self.tcp);
        let mut received = 0;
        poll_fn(|cx| {
            loop {
                ready!(session.poll_flush(cx, tcp))?;
                if !session.tls.is_handshaking() {
                    return Poll::Ready(Ok(()));
                } else if received > MAX_HANDSHAKE_BYTES {
                    return Poll::Ready(Err(io::Error::other("the handshake is too long")));
                }
                match ready!(session.poll_receive(|into| poll_recv(cx, tcp, into))) {
                    Ok(0) => return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into())),
                    Ok(count) => received += count,
                    Err(error) => {
                        // The alert tells the peer why.
                        let _ = session.poll_flush(cx, tcp);
                        return Poll::Ready(Err(error));
                    }
                }
            }
        })
        .await
    }

    /// Returns the socket if there is no TLS, so that its bytes can be used as they are.
    #[inline]
    pub fn plain(&self) -> Option<&TcpStream> {
        self.session.is_none().then_some(&self.tcp)
    }

    pub fn has_tls_1_3(&self) -> bool {
        self.session.as_ref().and_then(|it| it.tls.protocol_version())
            == Some(rustls::ProtocolVersion::TLSv1_3)
    }

    pub fn peer_certificate(&self) -> Option<&[u8]> {
        Some(self.session.as_ref()?.tls.peer_certificates()?.first()?)
    }

    /// Returns 0 at the end of the stream, even without TLS's close_notify. Many clients omit that, and no server
    /// runs half a command.
    #[inline]
    pub fn poll_chunk(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        match &mut self.session {
            None => poll_recv(cx, &self.tcp, into),
            Some(session) => session.poll_read(into, |ciphertext| poll_recv(cx, &self.tcp, ciphertext)),
        }
    }

    /// Asks the kernel, which may know more than the runtime. Nothing wakes the caller if it is pending.
    pub fn chunk_now(&mut self, into: &mut [u8]) -> Poll<io::Result<usize>> {
        let receive = |into: &mut [u8]| match recv(&self.tcp, into, RecvFlags::empty()) {
            Err(Errno::AGAIN) => Poll::Pending,
            received => Poll::Ready(received.map(|(count, _)| count).map_err(Into::into)),
        };
        match &mut self.session {
            None => receive(into),
            Some(session) => session.poll_read(into, receive),
        }
    }

    /// Gives the next byte and leaves it there, or `None` at the end.
    pub fn poll_peek(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<u8>>> {
        let Some(session) = &mut self.session else {
            let mut byte = [0];
            let count = ready!(self.tcp.poll_peek(cx, &mut ReadBuf::new(&mut byte)))?;
            return Poll::Ready(Ok((count > 0).then_some(byte[0])));
        };
        ready!(session.poll_fill(|ciphertext| poll_recv(cx, &self.tcp, ciphertext)))?;
        Poll::Ready(Ok(session.tls.reader().into_first_chunk().ok().and_then(<[u8]>::first).copied()))
    }

    /// While it is pending, call it again even if no `bytes` are left: TLS may still hold them.
    #[inline]
    pub fn poll_write_all(&mut self, cx: &mut Context<'_>, bytes: &mut impl Buf) -> Poll<io::Result<()>> {
        loop {
            if let Some(session) = &mut self.session {
                ready!(session.poll_flush(cx, &mut self.tcp))?;
            }
            let chunk = bytes.chunk();
            let written = match &mut self.session {
                _ if chunk.is_empty() => return Poll::Ready(Ok(())),
                None => ready!(Pin::new(&mut self.tcp).poll_write(cx, chunk)),
                Some(session) => session.tls.writer().write(&chunk[..chunk.len().min(CHUNK)]),
            };
            match written? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => bytes.advance(count),
            }
        }
    }

    /// Tells the peer that nothing more comes. It never waits, and a read will show any failure.
    pub fn finish(&mut self, cx: &mut Context<'_>) {
        if let Some(session) = &mut self.session {
            session.tls.send_close_notify();
            let _ = session.poll_flush(cx, &mut self.tcp);
        }
        let _ = shutdown(&self.tcp, Shutdown::Write);
    }

    /// This is safe to cancel.
    pub async fn read_more(&mut self, into: &mut impl BufMut) -> io::Result<usize> {
        poll_fn(|cx| {
            with_scratch(|scratch| {
                let count = ready!(self.poll_chunk(cx, scratch))?;
                into.put_slice(&scratch[..count]);
                Poll::Ready(Ok(count))
            })
        })
        .await
    }

    pub async fn write_all(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        poll_fn(|cx| self.poll_write_all(cx, &mut bytes)).await
    }
}

impl TlsSession {
    #[inline(never)]
    fn poll_read(
        &mut self,
        into: &mut [u8],
        receive: impl FnMut(&mut [u8]) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_fill(receive))?;
        let mut filled = 0;
        while let Ok(count @ 1..) = self.tls.reader().read(&mut into[filled..]) {
            filled += count;
            self.decrypt_unread()?;
        }
        Poll::Ready(Ok(filled))
    }

    /// This is ready once there is something to read, or the peer has closed.
    fn poll_fill(
        &mut self,
        mut receive: impl FnMut(&mut [u8]) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<()>> {
        self.decrypt_unread()?;
        while self.tls.wants_read() && ready!(self.poll_receive(&mut receive))? > 0 {}
        Poll::Ready(Ok(()))
    }

    /// This may be called only while no received bytes are unread.
    fn poll_receive(
        &mut self,
        receive: impl FnOnce(&mut [u8]) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        CIPHERTEXT.with_borrow_mut(|ciphertext| {
            let count = ready!(receive(ciphertext))?;
            let mut rest = &ciphertext[..count];
            decrypt(&mut self.tls, &mut rest)?;
            self.unread = Bytes::copy_from_slice(rest);
            Poll::Ready(Ok(count))
        })
    }

    fn decrypt_unread(&mut self) -> io::Result<()> {
        if !self.unread.is_empty() {
            let mut rest = &self.unread[..];
            decrypt(&mut self.tls, &mut rest)?;
            self.unread = self.unread.slice_ref(rest);
        }
        Ok(())
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>, tcp: &mut TcpStream) -> Poll<io::Result<()>> {
        while self.tls.wants_write() {
            match self.tls.write_tls(&mut Sink(tcp, cx)) {
                Ok(0) => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Poll::Pending,
                written => _ = written?,
            }
        }
        Poll::Ready(Ok(()))
    }
}

/// Stops at the first plaintext, since rustls keeps little of that.
fn decrypt(tls: &mut Connection, ciphertext: &mut &[u8]) -> io::Result<()> {
    while !ciphertext.is_empty() && (tls.is_handshaking() || tls.wants_read()) {
        if tls.read_tls(ciphertext)? == 0 {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        tls.process_new_packets().map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
    }
    Ok(())
}

/// It goes past the C library, whose wrappers cost a hundredth of a small request.
#[inline]
fn poll_recv(cx: &mut Context<'_>, from: &TcpStream, into: &mut [u8]) -> Poll<io::Result<usize>> {
    loop {
        ready!(from.poll_read_ready(cx))?;
        let mut count = None;
        let read = from.try_io(Interest::READABLE, || {
            let length = *count.insert(recv(from, &mut *into, RecvFlags::empty())?.0);
            // A short read shows that the socket is empty. Saying so saves a call that would fail.
            if (1..into.len()).contains(&length) { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(()) }
        });
        match (count, read) {
            (Some(count), _) => return Poll::Ready(Ok(count)),
            (None, Err(error)) if error.kind() != io::ErrorKind::WouldBlock => {
                return Poll::Ready(Err(error));
            }
            (None, _) => {}
        }
    }
}

impl Write for Sink<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, records: &[IoSlice<'_>]) -> io::Result<usize> {
        match Pin::new(&mut *self.0).poll_write_vectored(self.1, records) {
            Poll::Ready(written) => written,
            Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
