//! Ends TLS in front of a server on a Unix socket, and keeps its clients while its process is replaced.
//!
//! Sentinel reads its certificates only as it starts. Behind a terminator, it needs none for its clients.

use std::convert::Infallible;
use std::io;
use std::mem::take;
use std::path::PathBuf;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use arc_swap::ArcSwap;
use rolecall_proxy::relay::rate_limited_log::RateLimitedLog;
use rolecall_proxy::relay::{HandshakePolicy, close_gracefully};
use rolecall_proxy::session::{MigrationCause, ProtocolState};
use rolecall_redis::socket;
use rolecall_redis::stream::{CHUNK, Stream, with_scratch};
use rolecall_redis::tls::Acceptor;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::warn;

/// Commands that are under way get this long before the process is replaced regardless.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(20);

pub struct TlsTerminator {
    socket: PathBuf,
    handshake_policy: ArcSwap<HandshakePolicy>,
    /// This counts the server's processes, and is `None` while one is being replaced.
    process: watch::Sender<Option<u64>>,
    /// This has one receiver for each client that is in the middle of a command.
    busy: watch::Sender<()>,
}

/// One client's connection to the server.
struct SentinelConnection<'a> {
    terminator: &'a TlsTerminator,
    server: Stream,
    process: u64,
    protocol: ProtocolState,
}

impl TlsTerminator {
    pub fn new(socket: PathBuf, acceptor: Acceptor) -> Self {
        let (handshake_policy, process, busy) =
            (ArcSwap::default(), watch::Sender::new(Some(0)), Default::default());
        let terminator = Self { socket, handshake_policy, process, busy };
        terminator.secure(acceptor);
        terminator
    }

    pub fn secure(&self, acceptor: Acceptor) {
        self.handshake_policy
            .store(HandshakePolicy { tls: Some(acceptor), ..HandshakePolicy::default() }.into());
    }

    /// Past `max_clients`, new ones are closed at once.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, max_clients: usize) -> Infallible {
        let (mut clients, warning) = (JoinSet::new(), RateLimitedLog::default());
        loop {
            let accepted = socket::accept(&listener).await;
            while clients.try_join_next().is_some() {}
            match accepted {
                Ok(client) if clients.len() < max_clients => {
                    _ = clients.spawn(self.clone().handle_client(client.into()))
                }
                Ok(_) if warning.is_due() => warn!(max_clients, "refusing clients"),
                Ok(_) => {}
                Err(_) => sleep(ACCEPT_RETRY_DELAY).await,
            }
        }
    }

    /// Holds the clients between commands while `replace` runs. It must leave a server that listens.
    pub async fn hold_during<T>(&self, replace: impl Future<Output = T>) -> T {
        let earlier = self.process.send_replace(None).unwrap_or_default();
        let _ = timeout(DRAIN_TIMEOUT, self.busy.closed()).await;
        let outcome = replace.await;
        self.process.send_replace(Some(earlier + 1));
        outcome
    }

    async fn handle_client(self: Arc<Self>, mut client: Stream) {
        let on_arrival = *self.process.borrow();
        let handshake = self.handshake_policy.load_full().accept(&mut client).await;
        if handshake.is_ok() {
            // However it ends, the client is closed.
            let _ = self.relay(&mut client, on_arrival).await;
        }
        close_gracefully(client, handshake.err().map_or(b"", |end| end.final_error_reply())).await;
    }

    async fn relay(&self, client: &mut Stream, on_arrival: Option<u64>) -> io::Result<()> {
        let (process, protocol) = (self.running_process().await, ProtocolState::default());
        let server = socket::connect_local(&self.socket).await?.into();
        let (mut upstream, mut busy) =
            (SentinelConnection { terminator: self, server, process, protocol }, None);
        let (mut is_sending, mut request) = (true, Vec::new());
        if on_arrival != Some(process) && has_given_up(client, &mut request) {
            return Ok(());
        }
        loop {
            if !request.is_empty() {
                busy.get_or_insert_with(|| self.busy.subscribe());
                upstream.protocol.send(&request);
                upstream.server.write_all(&take(&mut request)).await?;
            }
            if upstream.protocol.is_quiet() {
                busy = None;
            }
            if !is_sending && (busy.is_none() || !upstream.protocol.may_stop_sending()) {
                return Ok(());
            }
            let mut reply = Vec::new();
            let was_held = tokio::select! {
                count = client.read_more(&mut request), if is_sending => {
                    is_sending = count? > 0;
                    is_sending && busy.is_none() && upstream.follow(client).await?
                }
                count = upstream.server.read_more(&mut reply) => {
                    if count.is_ok_and(|count| count > 0) {
                        client.write_all(&upstream.protocol.filter(&reply)).await?;
                        while upstream.protocol.next_script_event().is_some() {}
                        false
                    } else if busy.is_none() && upstream.follow(client).await? {
                        true
                    } else {
                        return Ok(());
                    }
                }
            };
            if was_held && has_given_up(client, &mut request) {
                return Ok(());
            }
        }
    }

    async fn running_process(&self) -> u64 {
        self.process.subscribe().wait_for(Option::is_some).await.ok().and_then(|it| *it).unwrap_or_default()
    }
}

impl SentinelConnection<'_> {
    /// Moves the connection to the current process, and returns whether that was another one.
    async fn follow(&mut self, client: &mut Stream) -> io::Result<bool> {
        let process = self.terminator.running_process().await;
        if process == self.process {
            return Ok(false);
        } else if !self.protocol.is_quiet() || !self.protocol.can_migrate(MigrationCause::Switchover) {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        let (protocol, replay) = self.protocol.migrate(MigrationCause::Switchover);
        (self.protocol, self.process) = (protocol, process);
        self.server = socket::connect_local(&self.terminator.socket).await?.into();
        self.server.write_all(&replay).await?;
        while self.protocol.awaits_own_replies() && !self.protocol.replay_failed() {
            let mut reply = Vec::new();
            if timeout(DRAIN_TIMEOUT, self.server.read_more(&mut reply)).await?? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            client.write_all(&self.protocol.filter(&reply)).await?;
        }
        if self.protocol.replay_failed() { Err(io::ErrorKind::PermissionDenied.into()) } else { Ok(true) }
    }
}

/// Returns whether the client closed its connection while it was held. The close comes behind the client's data, so
/// up to a chunk of that is added to `request`.
fn has_given_up(client: &mut Stream, request: &mut Vec<u8>) -> bool {
    with_scratch(|scratch| {
        while let Poll::Ready(read) = client.chunk_now(scratch) {
            let Ok(count @ 1..) = read else { return true };
            request.extend_from_slice(&scratch[..count]);
            if request.len() > CHUNK {
                break;
            }
        }
        false
    })
}
