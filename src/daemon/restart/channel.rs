//! The Unix socket between the two processes of a restart, which is the new one's standard input.
//!
//! The old process sends one byte with the listening sockets attached, and the new one answers with one byte when it
//! is ready. The two may be of different releases, so this exchange must not change.

use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use anyhow::{Context, Result};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use tokio::io::AsyncReadExt;

use super::Listeners;

/// The old process sets this variable for the new one.
const MARKER: &str = "ROLECALL_RESTARTING";
const MAX_LISTENERS: usize = 16;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_LISTENERS));

/// The old process's end of the channel.
pub(super) struct NewProcess(tokio::net::UnixStream);

/// The new process's end of the channel.
pub(super) struct OldProcess(UnixStream);

impl NewProcess {
    pub(super) fn spawn(command: &mut Command, listeners: &Listeners) -> io::Result<(Child, Self)> {
        let (ours, theirs) = UnixStream::pair()?;
        let sockets: Vec<_> = listeners.in_use.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&sockets));
        sendmsg(&ours, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
        ours.set_nonblocking(true)?;
        let ours = Self(tokio::net::UnixStream::from_std(ours)?);
        Ok((command.env(MARKER, "1").stdin(OwnedFd::from(theirs)).spawn()?, ours))
    }

    /// Fails when the new process exits.
    pub(super) async fn ready(mut self) -> io::Result<()> {
        self.0.read_u8().await.map(drop)
    }
}

impl OldProcess {
    pub(super) fn find() -> io::Result<Option<Self>> {
        let input = std::env::var_os(MARKER).map(|_| io::stdin().as_fd().try_clone_to_owned()).transpose()?;
        Ok(input.map(|input| Self(input.into())))
    }

    /// The sockets were sent before this process began, so it does not wait for them.
    pub(super) fn receive_listeners(&self) -> Result<Vec<TcpListener>> {
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&self.0, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::DONTWAIT)
            .with_context(|| format!("no proxy is handing over its sockets; unset {MARKER}"))?;
        let Some(RecvAncillaryMessage::ScmRights(sockets)) = control.drain().next() else {
            return Ok(Vec::new());
        };
        sockets.map(|socket| Ok(fcntl_setfd(&socket, FdFlags::CLOEXEC).map(|()| socket.into())?)).collect()
    }

    pub(super) fn announce_ready(mut self) {
        // If the old process has died meanwhile, this one serves all the same.
        let _ = self.0.write_all(&[0]);
    }
}
