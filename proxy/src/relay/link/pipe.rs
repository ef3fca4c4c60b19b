//! Large values are moved by splice(2), through a pool of pipes on each thread. A connection has a pipe only while
//! bytes are in it.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tracing::{debug, warn};

/// Larger pipes saved no more CPU, and an unprivileged user has 64 MiB for all of them.
const PIPE_BYTES: usize = 256 << 10;
const RETRY_AFTER: Duration = Duration::from_secs(1);

thread_local! {
    static POOL: RefCell<PipePool> = RefCell::default();
}

#[derive(Default)]
struct PipePool {
    idle: Vec<PipeEnds>,
    /// This counts both the idle pipes and those that are lent.
    open: usize,
    allowed: usize,
    failed_at: Option<Instant>,
}

struct PipeEnds {
    read: OwnedFd,
    write: OwnedFd,
}

pub struct Pipe {
    /// This is `None` only while the pipe is being dropped.
    ends: Option<PipeEnds>,
    len: usize,
}

/// Sets how many pipes this thread may open.
pub fn allow(pipes: usize) {
    POOL.with_borrow_mut(|pool| pool.allowed = pipes);
}

impl Pipe {
    /// Takes up to `limit` bytes from `from`. `None` means that the caller must read instead.
    pub fn poll_fill(cx: &mut Context<'_>, from: &TcpStream, limit: u64) -> Poll<io::Result<Option<Self>>> {
        let limit = limit.min(i32::MAX as u64) as usize;
        loop {
            ready!(from.poll_read_ready(cx))?;
            let Some(ends) = POOL.with_borrow_mut(PipePool::lend) else { return Poll::Ready(Ok(None)) };
            // The pipe is empty, so "would block" can only be about the socket.
            let filled = from.try_io(Interest::READABLE, || {
                Ok(splice(from, None, &ends.write, None, limit, SpliceFlags::NONBLOCK)?)
            });
            let pipe = Self { ends: Some(ends), len: *filled.as_ref().unwrap_or(&0) };
            match filled {
                // splice stops at TCP urgent data as if at the end; a plain read tells them apart.
                Ok(0) => return Poll::Ready(Ok(None)),
                Ok(_) => return Poll::Ready(Ok(Some(pipe))),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) if is_unsupported(&error) => {
                    warn!(%error, "this system does not allow splice; copying instead");
                    allow(0);
                    return Poll::Ready(Ok(None));
                }
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
    }

    pub fn poll_empty(&mut self, cx: &mut Context<'_>, to: &TcpStream) -> Poll<io::Result<()>> {
        while let Some(ends) = self.ends.as_ref().filter(|_| self.len > 0) {
            ready!(to.poll_write_ready(cx))?;
            let written = to.try_io(Interest::WRITABLE, || {
                Ok(splice(&ends.read, None, to, None, self.len, SpliceFlags::NONBLOCK)?)
            });
            match written {
                Ok(0) => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                Ok(count) => self.len -= count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
        Poll::Ready(Ok(()))
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        // A pipe with bytes left in it is closed: reusing it would hand them to another client.
        let reusable = self.ends.take().filter(|_| self.len == 0);
        // The pool is gone already if the thread is ending.
        let _ = POOL.try_with(|pool| pool.borrow_mut().take_back(reusable));
    }
}

impl PipePool {
    fn lend(&mut self) -> Option<PipeEnds> {
        if self.allowed == 0 {
            return None;
        }
        self.idle.pop().or_else(|| self.open_one())
    }

    fn open_one(&mut self) -> Option<PipeEnds> {
        if self.open >= self.allowed || self.failed_at.is_some_and(|at| at.elapsed() < RETRY_AFTER) {
            return None;
        }
        // Past the user's quota the kernel gives pipes so small that copying is faster.
        let opened = pipe_with(PipeFlags::NONBLOCK | PipeFlags::CLOEXEC).and_then(|(read, write)| {
            fcntl_setpipe_size(&write, PIPE_BYTES).map(|_| PipeEnds { read, write })
        });
        match &opened {
            Ok(_) => self.open += 1,
            Err(error) => {
                debug!(%error, "no pipe to be had; copying");
                self.failed_at = Some(Instant::now());
            }
        }
        opened.ok()
    }

    fn take_back(&mut self, reusable: Option<PipeEnds>) {
        match reusable {
            Some(ends) => self.idle.push(ends),
            None => self.open -= 1,
        }
    }
}

fn is_unsupported(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOSYS | Errno::PERM | Errno::INVAL | Errno::OPNOTSUPP))
}
