//! A [`RelayClient`] is the part of a connection that outlives its backends: the socket, the protocol state, the unsent
//! commands and the unwritten replies.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures::FutureExt;
use futures::future::lazy;
use rolecall_redis::locality::Locality;
use rolecall_redis::stream::Stream;

use super::durability::{Confirmation, WriteTarget};
use super::handshake::PendingLogin;
use super::hold::Hold;
use super::link::direction::Direction;
use super::migrate::mirror::SubscriberMirror;
use super::migrate::predial::Predial;
use super::stats::GaugeGuard;
use super::{CloseReason, RelayContext};
use crate::resp::LARGE_PAYLOAD;
use crate::routing::ProxyPort;
use crate::session::{ClientLibrary, ProtocolState};

pub(super) struct RelayClient<'a> {
    pub socket: &'a mut Stream,
    pub port: ProxyPort,
    pub locality: Locality,
    pub protocol: ProtocolState,
    pub pending_login: Option<Box<PendingLogin>>,
    pub replies: Direction<'a>,
    /// This is `None` unless the replies to the client's writes wait for the replicas.
    pub write_target: Option<WriteTarget>,
    /// While this is set, the unwritten replies are held.
    confirmation: Option<Confirmation>,
    /// This has the bytes that the client has sent and that no backend has got.
    pub hold: Option<Box<Hold>>,
    /// On a dedicated connection, the first held command would already be on its way. A drain waits for it.
    pub has_begun_command: bool,
    /// This keeps a switchover from releasing anyone until this client is on the new master.
    pub arrives_first: Option<GaugeGuard>,
    pub predial: Option<Box<Predial>>,
    pub mirror: Option<Box<SubscriberMirror>>,
    library: Option<ClientLibrary>,
    /// This is the last switchover for whose dry run the client has registered.
    pub registered_for: u64,
    pub relay: &'a Arc<RelayContext>,
    pub worker: usize,
}

impl<'a> RelayClient<'a> {
    pub(super) fn new(
        socket: &'a mut Stream,
        port: ProxyPort,
        worker: usize,
        relay: &'a Arc<RelayContext>,
    ) -> Self {
        let mut protocol =
            if relay.shares() { ProtocolState::with_sharing() } else { ProtocolState::default() };
        protocol.use_learned_commands(relay.routing.commands.clone());
        let replies = Direction::new(&relay.counters.bytes[worker].replies);
        Self {
            socket,
            port,
            locality: Locality::Remote(None),
            protocol,
            pending_login: None,
            replies,
            write_target: None,
            confirmation: None,
            hold: None,
            has_begun_command: false,
            arrives_first: None,
            predial: None,
            mirror: None,
            library: None,
            registered_for: 0,
            relay,
            worker,
        }
    }

    /// Says whether the next reply that the client expects is to a command that was never sent.
    pub(super) fn is_holding_next_command(&self) -> bool {
        self.hold.is_some() && self.has_had_every_reply()
    }

    /// Gives the time when the client's command began to wait, or now if none is waiting.
    pub(super) fn waiting_since(&self) -> Instant {
        self.hold.as_ref().and_then(|hold| hold.waiting_since()).unwrap_or_else(Instant::now)
    }

    /// Gives the first chunk of the held bytes.
    pub(super) fn unsent(&self) -> &[u8] {
        self.hold.as_ref().map_or(&[], |hold| hold.next_chunk())
    }

    pub(super) fn has_had_every_reply(&self) -> bool {
        self.protocol.is_quiet() && self.replies.is_flushed()
    }

    /// A migration begins a new protocol state, which does not know the name of the client's library.
    pub(super) fn remember_library(&mut self) {
        self.library = self.library.or(self.protocol.library);
    }

    /// Says whether the client's library would retry a held command after a plain close, but not after an error.
    pub(super) fn retries_only_after_close(&self) -> bool {
        let library =
            self.library.or(self.protocol.library).or_else(|| ClientLibrary::named_in(self.unsent()));
        library.is_some_and(ClientLibrary::retries_only_after_close)
    }

    pub(super) fn needs_backend(&self) -> bool {
        self.protocol.is_blocked() || self.protocol.receives_pushes()
    }

    pub(super) fn is_mirrored(&self) -> bool {
        self.mirror.as_ref().is_some_and(|mirror| mirror.matches(&self.protocol))
    }

    /// Makes a switchover wait for the client, if it `leaves` and could miss what others write before it is back.
    pub(super) fn claim_first_arrival(&mut self, leaves: bool) {
        let protocol = &self.protocol;
        let must_move_now = (leaves && self.needs_backend()) || protocol.was_unblocked();
        let could_miss = protocol.receives_pushes() || protocol.must_migrate_first();
        if must_move_now && could_miss && !self.is_mirrored() {
            self.arrives_first.get_or_insert_with(|| self.relay.counters.arriving.enter());
        } else {
            self.arrives_first = None;
        }
    }

    pub(super) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), CloseReason>> {
        ready!(self.poll_confirmed(cx))?;
        self.replies.poll_flush(cx, self.socket).map_err(|_| CloseReason::ClientClosed)
    }

    /// Becomes ready once no reply is held.
    #[inline]
    pub(super) fn poll_confirmed(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), CloseReason>> {
        if let Some(confirmation) = &mut self.confirmation {
            ready!(confirmation.poll_unpin(cx)).map_err(|_| CloseReason::WriteUnconfirmed)?;
            self.confirmation = None;
        }
        Poll::Ready(Ok(()))
    }

    pub(super) fn has_held_reply(&self) -> bool {
        self.confirmation.is_some()
    }

    /// Replies that have passed while none waited must not make a later one wait.
    pub(super) fn set_write_target(&mut self, target: Option<WriteTarget>) {
        if std::mem::replace(&mut self.write_target, target).is_none() {
            self.protocol.take_unconfirmed();
        }
    }

    /// Holds the unwritten replies, if one of them reports a write.
    pub(super) fn hold_replies_to_writes(&mut self) {
        if !self.replies.is_flushed()
            && self.protocol.take_unconfirmed()
            && let Some(target) = &self.write_target
        {
            self.confirmation = Some(self.relay.confirmations.request(target));
        }
    }

    /// The client's earlier replies must have been flushed.
    #[inline]
    pub(super) fn send_replies(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Result<(), CloseReason> {
        if self.write_target.is_some() && self.protocol.has_unconfirmed_reply() {
            self.replies.extend(|unsent| [&unsent, bytes].concat());
            self.hold_replies_to_writes();
            return Ok(());
        }
        self.replies.send(cx, self.socket, bytes).map_err(|_| CloseReason::ClientClosed)
    }

    /// Becomes ready when the client's time to log in is over.
    #[inline]
    pub(super) fn poll_login_timeout(&mut self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        match &mut self.pending_login {
            Some(pending_login) if self.hold.as_ref().is_none_or(|hold| !hold.is_waiting()) => {
                pending_login.poll_login_timeout(cx)
            }
            _ => Poll::Pending,
        }
    }

    /// Gives `Ok` if more may be read. It waits while a reply may yet show that the client has logged in.
    #[inline]
    pub(super) fn poll_room(&self) -> Poll<Result<(), CloseReason>> {
        match self.pending_login.as_ref().map_or(0, |_| self.protocol.kept_bytes()) {
            ..=PendingLogin::MAX_KEPT_BYTES => Poll::Ready(Ok(())),
            _ if self.protocol.awaits_replies() => Poll::Pending,
            _ => Poll::Ready(Err(CloseReason::LoginOverflow)),
        }
    }

    /// Becomes ready once the client has something to send. An idle client is not held, and has no deadline.
    pub(super) fn poll_has_input(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), CloseReason>> {
        if self.hold.is_some() {
            return Poll::Ready(Ok(()));
        }
        match ready!(self.socket.poll_peek(cx)) {
            Ok(None) | Err(_) => Poll::Ready(Err(CloseReason::ClientClosed)),
            Ok(_) => Poll::Ready(Ok(())),
        }
    }

    /// Call this after a wait in which the client went unread, and so may have given up.
    pub(super) fn hold_pending_input(&mut self, cx: &mut Context<'_>) -> Result<(), CloseReason> {
        let had_finished = self.has_finished();
        if self.poll_has_input(cx)?.is_ready()
            && let Poll::Ready(reason) = self.poll_held(cx)
        {
            return Err(reason);
        }
        // A close that is found only now may have come long after the command.
        if self.has_finished() && !had_finished { Err(CloseReason::GaveUp) } else { Ok(()) }
    }

    /// After a failover, a client that has closed must be taken to have given up, however soon it did so.
    pub(super) fn refuse_if_it_has_closed(&mut self, cx: &mut Context<'_>) -> Result<(), CloseReason> {
        self.hold_pending_input(cx)?;
        if self.has_finished() { Err(CloseReason::GaveUp) } else { Ok(()) }
    }

    /// Adds to [`Self::unsent`] what has arrived of a small command, and waits for nothing.
    pub(super) async fn read_next_command(&mut self) {
        if self.unsent().len() < LARGE_PAYLOAD {
            let hold = self.hold.get_or_insert_with(|| Hold::new(self.relay, &[]));
            // A later read finds the close, if this one fails.
            let _ = lazy(|cx| hold.poll_more(cx, self.socket)).await;
        }
    }

    /// Says whether the client's next command gives a login, as after a change of password. The next dial then uses
    /// that.
    pub(super) async fn adopt_next_login(&mut self) -> bool {
        self.read_next_command().await;
        self.hold.as_ref().is_some_and(|hold| self.protocol.adopt_login(hold.next_chunk()))
    }

    /// Holds what the client sends, until it has waited too long or must be taken to have given up.
    pub(super) fn poll_held(&mut self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        self.remember_library();
        let hold = self.hold.get_or_insert_with(|| Hold::new(self.relay, &[]));
        if let Some(pending_login) = &mut self.pending_login {
            pending_login.stop_clock();
            hold.draw_on(&self.relay.workers.unauthenticated_budget);
        }
        let waited = hold.poll_wait(cx, self.socket, self.relay);
        // A retry is only a guess, and a switchover must show no error, so none is looked for during a pause.
        if let Some(timeout) = self.library.and_then(ClientLibrary::retries_in_place_after)
            && !self.relay.routing.snapshot().state.is_paused()
            && hold.has_retry(timeout)
        {
            return Poll::Ready(CloseReason::Retried);
        }
        // The close of a blocked client cannot wait, or Redis could pop an element for it.
        if hold.has_finished() && (self.protocol.is_blocked() || self.arrives_first.is_some()) {
            return Poll::Ready(CloseReason::GaveUp);
        }
        waited
    }

    fn has_finished(&self) -> bool {
        self.hold.as_ref().is_some_and(|hold| hold.has_finished())
    }
}
