//! One direction of a connection: moves a chunk, by copy or by splice, and keeps what did not fit.
//!
//! Nothing more is read until that is written, which is all the back-pressure there is.

use std::borrow::Cow;
use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use tokio::io::{AsyncWrite, Interest};
use tokio::net::TcpStream;

use super::pipe::Pipe;
use super::stats::LaneCounters;

/// Takes a 16 KiB value in one read. It is also the most that a stalled direction keeps.
pub(super) const CHUNK: usize = 32 << 10;
/// Below this, the rest of a body is cheaper to copy along with whatever follows it.
const SPLICE_FROM: u64 = 16 << 10;

thread_local! {
    /// Shared by a thread's connections, so an idle one owns no buffer.
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; CHUNK].into());
}

pub(super) fn with_scratch<T>(work: impl FnOnce(&mut [u8]) -> T) -> T {
    SCRATCH.with_borrow_mut(|scratch| work(scratch))
}

/// This and [`Lane::send`] go past the C library, whose wrappers cost a hundredth of a small request.
#[inline]
pub(super) fn poll_chunk(
    cx: &mut Context<'_>,
    from: &mut TcpStream,
    into: &mut [u8],
) -> Poll<io::Result<usize>> {
    loop {
        ready!(from.poll_read_ready(cx))?;
        let mut count = None;
        let read = from.try_io(Interest::READABLE, || {
            let length = *count.insert(recv(&*from, &mut *into, RecvFlags::empty())?.0);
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

pub(super) struct Lane<'a> {
    unsent: Unsent,
    counters: &'a LaneCounters,
}

enum Unsent {
    Nothing,
    Bytes(Bytes),
    Pipe(Pipe),
}

pub(super) enum Moved {
    Copied,
    Spliced(usize),
    EndOfStream,
}

/// Which socket failed.
pub(super) enum Broken {
    Source,
    Sink,
}

impl<'a> Lane<'a> {
    pub(super) fn new(counters: &'a LaneCounters) -> Self {
        Self { unsent: Unsent::Nothing, counters }
    }

    pub(super) fn is_flushed(&self) -> bool {
        matches!(self.unsent, Unsent::Nothing)
    }

    #[inline]
    pub(super) fn poll_flush(
        &mut self,
        cx: &mut Context<'_>,
        to: &mut TcpStream,
    ) -> Poll<Result<(), Broken>> {
        let flushed = match &mut self.unsent {
            Unsent::Nothing => return Poll::Ready(Ok(())),
            Unsent::Bytes(bytes) => ready!(poll_write_all(cx, to, bytes)),
            Unsent::Pipe(pipe) => ready!(pipe.poll_empty(cx, to)),
        };
        self.unsent = Unsent::Nothing;
        Poll::Ready(flushed.map_err(|_| Broken::Sink))
    }

    /// Moves one chunk through a flushed lane. The next `body_left` bytes may pass unseen; any
    /// others go to `admit`, which says what to send.
    #[inline]
    pub(super) fn poll_move(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut TcpStream,
        to: &mut TcpStream,
        body_left: u64,
        admit: impl FnOnce(&[u8]) -> Cow<'_, [u8]>,
    ) -> Poll<Result<Moved, Broken>> {
        if body_left >= SPLICE_FROM
            && let Some(pipe) = ready!(Pipe::poll_fill(cx, from, body_left)).map_err(|_| Broken::Source)?
        {
            let count = pipe.len();
            self.counters.spliced.add(count);
            self.unsent = Unsent::Pipe(pipe);
            return Poll::Ready(Ok(Moved::Spliced(count)));
        }
        with_scratch(|scratch| {
            let count = ready!(poll_chunk(cx, from, scratch)).map_err(|_| Broken::Source)?;
            if count == 0 {
                return Poll::Ready(Ok(Moved::EndOfStream));
            }
            Poll::Ready(self.send(cx, to, &admit(&scratch[..count])).map(|()| Moved::Copied))
        })
    }

    /// Lets `append` add to the bytes that wait for the next flush, none of which are in a pipe.
    pub(super) fn extend<T: AsRef<[u8]> + Send + 'static>(&mut self, append: impl FnOnce(Vec<u8>) -> T) {
        let before = if let Unsent::Bytes(bytes) = &self.unsent { bytes.to_vec() } else { Vec::new() };
        let length = before.len();
        let after = Bytes::from_owner(append(before));
        if after.len() > length {
            self.counters.copied.add(after.len() - length);
            self.unsent = Unsent::Bytes(after);
        }
    }

    /// Writes through a flushed lane what fits now, and keeps the rest for the next flush.
    #[inline]
    pub(super) fn send(
        &mut self,
        cx: &mut Context<'_>,
        to: &mut TcpStream,
        mut bytes: &[u8],
    ) -> Result<(), Broken> {
        self.counters.copied.add(bytes.len());
        if !bytes.is_empty() {
            match send(&*to, bytes, SendFlags::empty()) {
                Ok(count) => bytes.advance(count),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(_) => return Err(Broken::Sink),
            }
        }
        match poll_write_all(cx, to, &mut bytes) {
            Poll::Ready(written) => written.map_err(|_| Broken::Sink),
            Poll::Pending => {
                self.unsent = Unsent::Bytes(Bytes::copy_from_slice(bytes));
                Ok(())
            }
        }
    }
}

#[inline]
pub(super) fn poll_write_all(
    cx: &mut Context<'_>,
    to: &mut TcpStream,
    bytes: &mut impl Buf,
) -> Poll<io::Result<()>> {
    while bytes.has_remaining() {
        match ready!(Pin::new(&mut *to).poll_write(cx, bytes.chunk()))? {
            0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            written => bytes.advance(written),
        }
    }
    Poll::Ready(Ok(()))
}
