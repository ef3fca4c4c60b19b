//! Only Linux has splice(2). Elsewhere no pipe can be had, and every byte is copied.

use std::io;
use std::task::{Context, Poll};

use tokio::net::TcpStream;

pub(super) enum Pipe {}

pub(super) fn allow(_pipes: usize) {}

impl Pipe {
    pub(super) fn poll_fill(
        _: &mut Context<'_>,
        _: &TcpStream,
        _limit: u64,
    ) -> Poll<io::Result<Option<Self>>> {
        Poll::Ready(Ok(None))
    }

    pub(super) fn poll_empty(&mut self, _: &mut Context<'_>, _: &TcpStream) -> Poll<io::Result<()>> {
        match *self {}
    }

    pub(super) fn len(&self) -> usize {
        match *self {}
    }
}
