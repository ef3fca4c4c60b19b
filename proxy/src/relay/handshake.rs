//! A client must finish its TLS handshake and log in, each within a timeout, before the proxy spends much on it.
//!
//! There is no limit for each source address, so whoever reaches the port can take all its client slots for a while.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rolecall_redis::locality::Locality;
use rolecall_redis::stream::Stream;
use rolecall_redis::tls::Acceptor;
use tokio::time::{Sleep, sleep, timeout};
use tracing::debug;

use super::CloseReason;

/// This is the first byte of a TLS handshake, and of no command.
const HANDSHAKE_RECORD: u8 = 22;

/// A new policy applies to the clients that connect from then on.
#[derive(Clone)]
pub struct HandshakePolicy {
    pub tls: Option<Acceptor>,
    pub handshake_timeout: Duration,
    /// A client has this long to get a command accepted. Set it only if Redis requires a login.
    pub login_timeout: Option<Duration>,
    /// A Redis on this machine may take every client for local, as it does behind other proxies.
    pub treats_clients_as_local: bool,
}

/// This is the state of a client that has yet to log in.
pub(super) struct PendingLogin {
    limit: Duration,
    /// The timer runs while the client could log in, and not while it is held.
    deadline: Option<Pin<Box<Sleep>>>,
    scanner: LoginScanner,
}

/// This scans replies for a login. Until then, each reply is one line: an error, or the reply to RESET.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LoginScanner {
    AtStart,
    AfterPlus,
    InRefusal,
    LoggedIn,
}

impl Default for HandshakePolicy {
    fn default() -> Self {
        Self {
            tls: None,
            handshake_timeout: Duration::from_secs(5),
            login_timeout: None,
            treats_clients_as_local: false,
        }
    }
}

impl HandshakePolicy {
    /// Runs the server's side of the TLS handshake. Without TLS it does nothing.
    pub async fn accept(&self, client: &mut Stream) -> Result<(), CloseReason> {
        let Some(acceptor) = &self.tls else { return Ok(()) };
        let handshake = async {
            match poll_fn(|cx| client.poll_peek(cx)).await {
                Ok(Some(HANDSHAKE_RECORD)) => {}
                Ok(Some(_)) => return Err(CloseReason::NotTls),
                // A load balancer's health check closes like this.
                Ok(None) | Err(_) => return Err(CloseReason::ClientClosed),
            }
            client.shake_hands(acceptor.begin()).await.map_err(|error| {
                debug!(%error, "a client's handshake failed");
                CloseReason::HandshakeFailed
            })
        };
        timeout(self.handshake_timeout, handshake).await.map_err(|_| CloseReason::HandshakeTimeout)?
    }

    pub(super) fn locality(&self, client: &Stream) -> Result<Locality, CloseReason> {
        match self.treats_clients_as_local {
            true => Ok(Locality::Local),
            false => Locality::of(&client.tcp).map_err(|_| CloseReason::ClientClosed),
        }
    }

    pub(super) fn pending_login(&self) -> Option<Box<PendingLogin>> {
        let limit = self.login_timeout?;
        Some(PendingLogin { limit, deadline: None, scanner: LoginScanner::AtStart }.into())
    }
}

impl PendingLogin {
    /// The proxy keeps at most this much of the client's commands. The longest password that Redis takes fits.
    pub(super) const MAX_KEPT_BYTES: usize = 17 << 10;

    /// Says whether these replies show that the client has logged in.
    pub(super) fn is_completed_by(&mut self, replies: &[u8]) -> bool {
        self.scanner = self.scanner.after(replies);
        self.scanner == LoginScanner::LoggedIn
    }

    pub(super) fn stop_clock(&mut self) {
        self.deadline = None;
    }

    pub(super) fn poll_login_timeout(&mut self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        ready!(self.deadline.get_or_insert_with(|| Box::pin(sleep(self.limit))).as_mut().poll(cx));
        Poll::Ready(CloseReason::LoginTimeout)
    }
}

impl LoginScanner {
    fn after(self, bytes: &[u8]) -> Self {
        bytes.iter().fold(self, |state, byte| match (state, byte) {
            (Self::AtStart, b'+') => Self::AfterPlus,
            (Self::InRefusal, b'\n') => Self::AtStart,
            (Self::AtStart, b'-') | (Self::AfterPlus, b'R') | (Self::InRefusal, _) => Self::InRefusal,
            _ => Self::LoggedIn,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_reply_but_an_error_or_a_reset_shows_a_login_wherever_the_bytes_are_cut() {
        let refused = "-NOAUTH +OK\r\n+RESET\r\n-WRONGPASS\r\n";
        for (last, is_login) in [("", false), ("+OK\r\n-ERR\r\n", true), ("%7\r\n", true), ("*14\r\n", true)]
        {
            let bytes = [refused, last].concat().into_bytes();
            for (first, rest) in (0..bytes.len()).map(|cut| bytes.split_at(cut)) {
                assert_eq!(
                    LoginScanner::AtStart.after(first).after(rest) == LoginScanner::LoggedIn,
                    is_login,
                    "{last}"
                );
            }
        }
    }
}
