//! What a client must do before it is trusted with anything: its handshake, and its login.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rolecall_redis::locality::Locality;
use rolecall_redis::stream::Stream;
use rolecall_redis::tls::Acceptor;
use tokio::time::{Sleep, sleep, timeout};
use tracing::debug;

use super::End;

/// The first byte of a TLS handshake, and of no command.
const HANDSHAKE_RECORD: u8 = 22;

/// It applies to the clients that connect from then on.
#[derive(Clone)]
pub struct Reception {
    pub tls: Option<Acceptor>,
    pub handshake_timeout: Duration,
    /// Only where Redis wants a login: how long a client has to get a command accepted.
    pub login_timeout: Option<Duration>,
    /// Whether a Redis on this machine may take every client for local, as it does behind other proxies.
    pub treats_clients_as_local: bool,
}

/// A client that has yet to log in.
pub(super) struct Stranger {
    limit: Duration,
    /// It runs while the client could log in, and not while it is held.
    deadline: Option<Pin<Box<Sleep>>>,
    replies: Refusals,
}

/// Until a login, each reply is one line: an error, or that to RESET.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Refusals {
    Between,
    AfterPlus,
    Within,
    Over,
}

impl Default for Reception {
    fn default() -> Self {
        Self {
            tls: None,
            handshake_timeout: Duration::from_secs(5),
            login_timeout: None,
            treats_clients_as_local: false,
        }
    }
}

impl Reception {
    /// Does nothing without TLS.
    pub async fn shake_hands(&self, client: &mut Stream) -> Result<(), End> {
        let Some(acceptor) = &self.tls else { return Ok(()) };
        let handshake = async {
            match poll_fn(|cx| client.poll_peek(cx)).await {
                Ok(Some(HANDSHAKE_RECORD)) => {}
                Ok(Some(_)) => return Err(End::NotTls),
                // As a load balancer's health check does.
                Ok(None) | Err(_) => return Err(End::ClientClosed),
            }
            client.shake_hands(acceptor.begin()).await.map_err(|error| {
                debug!(%error, "a client's handshake failed");
                End::HandshakeFailed
            })
        };
        timeout(self.handshake_timeout, handshake).await.map_err(|_| End::HandshakeTimeout)?
    }

    pub(super) fn locality(&self, client: &Stream) -> Result<Locality, End> {
        match self.treats_clients_as_local {
            true => Ok(Locality::Local),
            false => Locality::of(&client.tcp).map_err(|_| End::ClientClosed),
        }
    }

    pub(super) fn stranger(&self) -> Option<Box<Stranger>> {
        Some(Stranger { limit: self.login_timeout?, deadline: None, replies: Refusals::Between }.into())
    }
}

impl Stranger {
    /// Of its commands. The longest password that Redis takes fits.
    pub(super) const MAX_KEPT_BYTES: usize = 17 << 10;

    /// Says whether these replies show that it has logged in.
    pub(super) fn is_admitted_by(&mut self, replies: &[u8]) -> bool {
        self.replies = self.replies.after(replies);
        self.replies == Refusals::Over
    }

    pub(super) fn stop_clock(&mut self) {
        self.deadline = None;
    }

    pub(super) fn poll_overdue(&mut self, cx: &mut Context<'_>) -> Poll<End> {
        ready!(self.deadline.get_or_insert_with(|| Box::pin(sleep(self.limit))).as_mut().poll(cx));
        Poll::Ready(End::LoginTimeout)
    }
}

impl Refusals {
    fn after(self, bytes: &[u8]) -> Self {
        bytes.iter().fold(self, |state, byte| match (state, byte) {
            (Self::Between, b'+') => Self::AfterPlus,
            (Self::Within, b'\n') => Self::Between,
            (Self::Between, b'-') | (Self::AfterPlus, b'R') | (Self::Within, _) => Self::Within,
            _ => Self::Over,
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
                assert_eq!(Refusals::Between.after(first).after(rest) == Refusals::Over, is_login, "{last}");
            }
        }
    }
}
