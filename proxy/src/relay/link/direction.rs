//! One direction of a connection moves a chunk at a time, by copy or by splice, and keeps what did not fit.
//!
//! Nothing more is read until that is written, which is all the back-pressure there is. So a client that never reads
//! pins one chunk or one pipe. Reads go through the thread's one buffer, so an idle connection owns none. A buffer of 4
//! or 64 KiB was measured to cost a quarter more at some sizes of value. With TLS, or without a free pipe, every byte
//! is copied.

use std::borrow::Cow;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use rolecall_redis::stream::{Stream, with_scratch};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};

use super::pipe::Pipe;
use crate::relay::stats::DirectionCounters;

/// Below this, the rest of a body is cheaper to copy along with whatever follows it.
const SPLICE_FROM: u64 = 16 << 10;

pub struct Direction<'a> {
    unsent: Unsent,
    counters: &'a DirectionCounters,
}

enum Unsent {
    Nothing,
    Bytes(Bytes),
    Pipe(Pipe),
}

pub enum Transfer {
    Copied,
    Spliced(usize),
    EndOfStream,
}

/// This says which socket failed.
pub enum BrokenSide {
    Source,
    Sink,
}

impl<'a> Direction<'a> {
    pub fn new(counters: &'a DirectionCounters) -> Self {
        Self { unsent: Unsent::Nothing, counters }
    }

    pub fn is_flushed(&self) -> bool {
        matches!(self.unsent, Unsent::Nothing)
    }

    #[inline]
    pub fn poll_flush(&mut self, cx: &mut Context<'_>, to: &mut Stream) -> Poll<Result<(), BrokenSide>> {
        let flushed = match &mut self.unsent {
            Unsent::Nothing => return Poll::Ready(Ok(())),
            Unsent::Bytes(bytes) => ready!(to.poll_write_all(cx, bytes)),
            Unsent::Pipe(pipe) => ready!(pipe.poll_empty(cx, &to.tcp)),
        };
        self.unsent = Unsent::Nothing;
        Poll::Ready(flushed.map_err(|_| BrokenSide::Sink))
    }

    /// Moves one chunk, once the last is flushed. The next `body_left` bytes may pass unseen. Any others go to `admit`,
    /// which says what to send.
    #[inline]
    pub fn poll_move(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut Stream,
        to: &mut Stream,
        body_left: u64,
        admit: impl FnOnce(&[u8]) -> Cow<'_, [u8]>,
    ) -> Poll<Result<Transfer, BrokenSide>> {
        if body_left >= SPLICE_FROM
            && let Some((from, _)) = from.plain().zip(to.plain())
            && let Some(pipe) =
                ready!(Pipe::poll_fill(cx, from, body_left)).map_err(|_| BrokenSide::Source)?
        {
            let count = pipe.len();
            self.counters.spliced.add(count);
            self.unsent = Unsent::Pipe(pipe);
            return Poll::Ready(Ok(Transfer::Spliced(count)));
        }
        with_scratch(|scratch| {
            let count = ready!(from.poll_chunk(cx, scratch)).map_err(|_| BrokenSide::Source)?;
            if count == 0 {
                return Poll::Ready(Ok(Transfer::EndOfStream));
            }
            Poll::Ready(self.send(cx, to, &admit(&scratch[..count])).map(|()| Transfer::Copied))
        })
    }

    /// Lets `append` add to the bytes that wait for the next flush, none of which are in a pipe.
    pub fn extend<T: AsRef<[u8]> + Send + 'static>(&mut self, append: impl FnOnce(Vec<u8>) -> T) {
        let before = if let Unsent::Bytes(bytes) = &self.unsent { bytes.to_vec() } else { Vec::new() };
        let length = before.len();
        let after = Bytes::from_owner(append(before));
        if after.len() > length {
            self.counters.copied.add(after.len() - length);
            self.unsent = Unsent::Bytes(after);
        }
    }

    /// Writes what fits now, and keeps the rest for the next flush. Earlier bytes must have been flushed.
    #[inline]
    pub fn send(
        &mut self,
        cx: &mut Context<'_>,
        to: &mut Stream,
        mut bytes: &[u8],
    ) -> Result<(), BrokenSide> {
        self.counters.copied.add(bytes.len());
        // This bypasses the C library and the runtime, which cost a hundredth of a small request.
        if let Some(to) = to.plain().filter(|_| !bytes.is_empty()) {
            match send(to, bytes, SendFlags::empty()) {
                Ok(count) => bytes.advance(count),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(_) => return Err(BrokenSide::Sink),
            }
        }
        match to.poll_write_all(cx, &mut bytes) {
            Poll::Ready(written) => written.map_err(|_| BrokenSide::Sink),
            Poll::Pending => {
                self.unsent = Unsent::Bytes(Bytes::copy_from_slice(bytes));
                Ok(())
            }
        }
    }
}
