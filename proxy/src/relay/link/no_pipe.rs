//! Only Linux has splice(2). Elsewhere no pipe can be had, and every byte is copied.

use std::io;
use std::task::{Context, Poll};

use tokio::net::TcpStream;

pub enum Pipe {}

pub fn allow(_pipes: usize) {}

impl Pipe {
    pub fn poll_fill(_: &mut Context<'_>, _: &TcpStream, _limit: u64) -> Poll<io::Result<Option<Self>>> {
        Poll::Ready(Ok(None))
    }

    pub fn poll_empty(&mut self, _: &mut Context<'_>, _: &TcpStream) -> Poll<io::Result<()>> {
        match *self {}
    }

    pub fn len(&self) -> usize {
        match *self {}
    }
}
