//! Lets a link exchange its dedicated connection for a slot on a shared one, and tells when it must go back.

use std::task::{Context, Poll};

use super::{BackendConnection, Link};
use crate::relay::client::RelayClient;
use crate::relay::multiplex::SharedHandle;
use crate::relay::stats::GaugeGuard;
use crate::relay::{CloseReason, multiplex};
use crate::routing::Assignment;

pub(in crate::relay) struct SharedBackend {
    pub(super) handle: SharedHandle,
    pub(super) has_had_large_reply: bool,
    _counted: GaugeGuard,
}

impl<'c, 'a> Link<'c, 'a> {
    /// Polls the link like [`Self::poll`]. It also resumes rejected commands, and joins a shared connection when it may.
    #[inline]
    pub(in crate::relay) fn poll_and_share(
        &mut self,
        cx: &mut Context<'_>,
        assignment: &Assignment,
    ) -> Poll<CloseReason> {
        let mut polled = self.poll(cx);
        while polled.is_pending() && self.state.resend().is_some() && self.resume_sending(cx, assignment) {
            polled = self.poll(cx);
        }
        let may_join = !self.is_shared() && self.client.protocol.may_share();
        if self.reservation.is_some() && !may_join && self.client.protocol.is_quiet() {
            self.reservation = None;
        }
        if polled.is_pending() && may_join && self.try_join_shared(cx, assignment) {
            self.poll(cx)
        } else {
            polled
        }
    }

    #[cold]
    fn try_join_shared(&mut self, cx: &mut Context<'_>, assignment: &Assignment) -> bool {
        let relay = self.client.relay;
        let is_idle = self.client.hold.is_none() && self.client.replies.is_flushed();
        if !self.state.may_join_shared() || !is_idle || !relay.accepts_sharing() {
            return false;
        }
        // The client may have changed its login or database while the shared connection was opening.
        let handle = multiplex::reserve(self.client, assignment);
        self.reservation = None;
        match handle.map(|handle| (handle.poll_open(cx), handle)) {
            Some((Poll::Pending, handle)) => self.reservation = Some(handle),
            Some((Poll::Ready(true), handle)) => {
                relay.counters.shared_joins.add(1);
                let _counted = relay.counters.sharing_clients.enter();
                let backend = SharedBackend { handle, has_had_large_reply: false, _counted };
                self.backend.reset_on_close();
                self.backend = BackendConnection::Shared(backend);
                return true;
            }
            Some((Poll::Ready(false), _)) | None => self.client.protocol.back_off_sharing(),
        }
        false
    }

    /// Says whether the next command needs a dedicated connection, and every earlier command has run.
    #[inline]
    pub(in crate::relay) fn must_leave_shared(&self) -> bool {
        let BackendConnection::Shared(backend) = &self.backend else { return false };
        self.state.needs_dedicated_connection(self.client.has_begun_command, self.client.unsent())
            && backend.handle.is_owed_nothing()
    }

    pub(in crate::relay) fn leave_shared(self) -> &'c mut RelayClient<'a> {
        let (client, backend) = self.into_parts();
        if let BackendConnection::Shared(backend) = backend {
            backend.pass_on_replies(client);
        }
        client.protocol.back_off_sharing();
        client
    }
}
