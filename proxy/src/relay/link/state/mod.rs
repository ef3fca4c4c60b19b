//! The states of a link, and every decision that follows from them. This module does no I/O.
//!
//! A [`LinkState`] has four parts, which change independently and only in [`LinkState::apply`]. An event that has no
//! row for the current state changes nothing.
//!
//! | Part | From | Event | To |
//! |---|---|---|---|
//! | Gate | any | `SetGate` | the given gate |
//! | | `Holding` | `HoldFull` | `Open` |
//! | Sending | any | `ClientFinished` | `ClientFinished` |
//! | | `Open` | `BackendRefused` | `BackendRefused` |
//! | Sharing | staying | `CommandNotShareable` | leaving |
//! | Resend | any | `Withheld`, with only rejections so far, if a resend is allowed | `Collecting` |
//! | | any | `Withheld`, with every command rejected, if a resend is allowed | `Held`, with one more attempt |
//! | | any | `Withheld` otherwise, or `Released` | none |
//! | | `Held` | `ServerReady` | `Resent` |
//! | | `Collecting`, `Resent` | `Answered`, once the rejected command has its reply | none |
//!
//! A resend is allowed while sending is `Open` and the command has attempts left. `Held` is the only state in which
//! commands go back into the hold, so a command that may have run is never sent twice.
//!
//! [`LinkState::request_action`] says what happens to the client's next bytes. Nothing happens once sending has ended,
//! and they are held while a resend is `Held`. Otherwise it depends on the gate and on what the client is doing:
//!
//! | Gate | Quiet | Awaits a reply | Blocked | Inside a command | Quiet inside MULTI |
//! |---|---|---|---|---|---|
//! | `Open` | `Send` | `Send` | `Send` | `Send` | `Send` |
//! | `Holding` | `Hold` | `Send` | `Send` | `Send` | `Hold` |
//! | `Shut` | `Hold` | `LeaveUnread` | `Hold` | `LeaveUnread` | `Hold` |
//! | `Busy` | `HoldWhileBusy` | `LeaveUnread` | `Hold` | `LeaveUnread` | `HoldWhileBusy` |
//! | `ReadsOnly` | `HoldWrites` | `LeaveUnread` | `HoldWrites` | `SendToBoundary` | `SendToBoundary` |
//! | `Paused` | `Hold` | `LeaveUnread` | `Hold` | `SendToBoundary` | `SendToBoundary` |
//! | `Closing` | `LeaveUnread` | `LeaveUnread` | `LeaveUnread` | `SendToBoundary` | `SendToBoundary` |
//!
//! No gate stops replies. Those that wait for the replicas are held by the client, since they outlive a link.

use crate::relay::CloseReason;
use crate::routing::{ConnectionAction, RoutingState};
use crate::session::{ProtocolState, Rejected, begins_with_read, ends_a_stall};

/// If a server that passes its probes rejects a command this often, the client gets the rejection.
const MAX_RESENDS: u8 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct LinkState {
    gate: Gate,
    sending: Sending,
    /// The client's next command waits in its hold for a dedicated connection.
    is_leaving_shared: bool,
    resend: Option<Resend>,
}

/// The gate decides which of the client's commands may go to the backend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Gate {
    #[default]
    Open,
    /// The next command waits unsent. A connection with something in flight goes on as a direct one would, since
    /// its outcome already depends on this backend.
    Holding,
    /// No more bytes are sent, whatever is in flight.
    Shut,
    /// The gate is shut, except to a login and to the commands that stop a script.
    Busy,
    /// Writes and transactions wait unsent, since no replica could confirm them. Reads go one at a time.
    ReadsOnly,
    /// Whatever follows the current command or transaction waits unsent. If the connection `leaves` its server and
    /// must do so before the others resume, the switchover waits for that too.
    Paused { leaves: bool },
    /// The current command or transaction is the last one.
    Closing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Sending {
    #[default]
    Open,
    /// The client sends no more, but it still gets its replies.
    ClientFinished,
    /// The backend takes no more, but a final reply, such as a protocol error, may still come.
    BackendRefused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Resend {
    /// This is the index of the first rejected command.
    index: u64,
    attempts: u8,
    pub stage: ResendStage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ResendStage {
    /// The link waits for the replies to the other commands that are in flight.
    Collecting,
    /// The commands are held until a new probe finds the server ready, or until the routes move the client.
    Held,
    /// The link goes on as usual, but remembers the attempts in case the same command is rejected again.
    Resent,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum LinkEvent<'a> {
    SetGate(Gate),
    /// The client has sent more than its hold can keep.
    HoldFull,
    ClientFinished,
    /// A write to the backend has failed.
    BackendRefused,
    CommandNotShareable,
    /// Replies are withheld from the client, beginning with the reply to the command of that index.
    Withheld {
        index: u64,
        rejected: &'a Rejected<'a>,
    },
    /// The withheld replies go to the client after all.
    Released,
    /// A probe that was sent after the rejection has found the server ready.
    ServerReady,
    /// The server has answered this many commands.
    Answered(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RequestAction {
    Send,
    /// Send the rest of the current command or transaction, and keep what follows it.
    SendToBoundary,
    /// Read the bytes into the hold, whose timeout begins with the first of them.
    Hold,
    /// Hold the bytes, unless they are a command that a server accepts while it runs a script.
    HoldWhileBusy,
    /// Hold the bytes, unless they begin with a read.
    HoldWrites,
    /// Keep holding the rejected commands, and whatever follows them.
    HoldRejected,
    /// Leave the bytes in the socket, and only watch for the client's close.
    LeaveUnread,
    Nothing,
}

impl Gate {
    /// Chooses the gate for a connection, given what the routing state asks of it.
    pub fn for_action(action: ConnectionAction, routing: &RoutingState, protocol: &ProtocolState) -> Self {
        match action {
            ConnectionAction::Pause { leaves } => Self::Paused { leaves },
            ConnectionAction::Stop | ConnectionAction::HandOver | ConnectionAction::Leave => Self::Shut,
            ConnectionAction::Busy => Self::Busy,
            _ if routing.draining || (routing.winding_down && !protocol.is_quiet()) => Self::Closing,
            ConnectionAction::Retire if can_leave_replica(protocol) => Self::Paused { leaves: false },
            ConnectionAction::Hold => Self::Holding,
            ConnectionAction::Forward | ConnectionAction::Retire => Self::Open,
        }
    }
}

/// While writes go on, a subscriber would miss messages, so only a switchover's pause can move it.
pub fn can_leave_replica(protocol: &ProtocolState) -> bool {
    !protocol.is_subscribed() && !protocol.is_opaque()
}

impl LinkState {
    /// This is the transition function. The module's header has it as a table.
    #[inline]
    pub fn apply(&mut self, event: LinkEvent<'_>) {
        match event {
            LinkEvent::SetGate(gate) => self.gate = gate,
            // A bulk load should outlive a slow fork, so from here on it feels the stall directly.
            LinkEvent::HoldFull if self.gate == Gate::Holding => self.gate = Gate::Open,
            LinkEvent::ClientFinished => self.sending = Sending::ClientFinished,
            LinkEvent::BackendRefused if self.sending == Sending::Open => {
                self.sending = Sending::BackendRefused
            }
            LinkEvent::HoldFull | LinkEvent::BackendRefused => {}
            LinkEvent::CommandNotShareable => self.is_leaving_shared = true,
            LinkEvent::Withheld { index, rejected } => {
                let attempts = self.resend.filter(|it| it.index == index).map_or(0, |it| it.attempts);
                self.resend = match rejected {
                    _ if attempts >= MAX_RESENDS || self.sending != Sending::Open => None,
                    Rejected::SoFar => Some(Resend { index, attempts, stage: ResendStage::Collecting }),
                    Rejected::All(_) => {
                        Some(Resend { index, attempts: attempts + 1, stage: ResendStage::Held })
                    }
                    Rejected::MustRelease => None,
                };
            }
            LinkEvent::Released => self.resend = None,
            LinkEvent::ServerReady => {
                if let Some(resend) = self.resend.as_mut().filter(|it| it.stage == ResendStage::Held) {
                    resend.stage = ResendStage::Resent;
                }
            }
            LinkEvent::Answered(count) => {
                self.resend.take_if(|it| it.stage != ResendStage::Held && it.index != count);
            }
        }
    }

    /// `has_begun_command` is the client's flag of that name.
    #[inline]
    pub fn request_action(&self, protocol: &ProtocolState, has_begun_command: bool) -> RequestAction {
        match self.gate {
            _ if self.sending != Sending::Open => RequestAction::Nothing,
            _ if self.holds_rejected_commands() => RequestAction::HoldRejected,
            Gate::Open => RequestAction::Send,
            Gate::Holding | Gate::Shut if protocol.is_quiet() => RequestAction::Hold,
            Gate::Holding => RequestAction::Send,
            Gate::Busy if protocol.is_quiet() => RequestAction::HoldWhileBusy,
            Gate::Shut | Gate::Busy if protocol.is_blocked() => RequestAction::Hold,
            Gate::Shut | Gate::Busy => RequestAction::LeaveUnread,
            Gate::Paused { .. } if protocol.is_idle_or_blocked() => RequestAction::Hold,
            Gate::ReadsOnly if protocol.is_idle_or_blocked() => RequestAction::HoldWrites,
            Gate::Paused { .. } | Gate::ReadsOnly if protocol.may_stop_sending() => {
                RequestAction::LeaveUnread
            }
            Gate::Paused { .. } | Gate::ReadsOnly => RequestAction::SendToBoundary,
            Gate::Closing if outlasts_drain(protocol) => RequestAction::Send,
            Gate::Closing if self.has_sent_last_command(protocol, has_begun_command) => {
                RequestAction::LeaveUnread
            }
            Gate::Closing => RequestAction::SendToBoundary,
        }
    }

    /// Says whether the link is over, once neither direction can make progress.
    pub fn close_reason(
        &self,
        protocol: &ProtocolState,
        has_begun_command: bool,
        has_had_every_reply: bool,
    ) -> Option<CloseReason> {
        if protocol.must_close() && has_had_every_reply {
            Some(CloseReason::WaitUnconfirmed)
        } else if protocol.is_sealed() {
            Some(CloseReason::BackendClosed)
        } else {
            let is_done = self.has_sent_last_command(protocol, has_begun_command) && has_had_every_reply;
            is_done.then_some(CloseReason::Shutdown)
        }
    }

    pub fn may_join_shared(&self) -> bool {
        self.gate == Gate::Open && self.sending == Sending::Open
    }

    /// Says whether a client on a shared connection needs a dedicated one for the `unsent` bytes now.
    #[inline]
    pub fn needs_dedicated_connection(&self, has_begun_command: bool, unsent: &[u8]) -> bool {
        let is_needed = match self.gate {
            Gate::Open => self.is_leaving_shared,
            Gate::Closing => self.is_leaving_shared && has_begun_command,
            Gate::Busy => ends_a_stall(unsent),
            Gate::ReadsOnly => begins_with_read(unsent),
            Gate::Holding | Gate::Shut | Gate::Paused { .. } => false,
        };
        is_needed && !self.holds_rejected_commands()
    }

    /// Says whether a reply can change the [`RequestAction`]: by making the connection quiet, or by rejecting commands.
    #[inline]
    pub fn requests_depend_on_replies(&self) -> bool {
        matches!(self.gate, Gate::Paused { .. } | Gate::Shut | Gate::Busy | Gate::ReadsOnly)
            || self.resend.is_some()
    }

    #[inline]
    pub fn holds_rejected_commands(&self) -> bool {
        self.resend.is_some_and(|resend| resend.stage == ResendStage::Held)
    }

    pub fn gate(&self) -> Gate {
        self.gate
    }

    pub fn sending(&self) -> Sending {
        self.sending
    }

    pub fn is_leaving_shared(&self) -> bool {
        self.is_leaving_shared
    }

    pub fn resend(&self) -> Option<Resend> {
        self.resend
    }

    fn has_sent_last_command(&self, protocol: &ProtocolState, has_begun_command: bool) -> bool {
        self.gate == Gate::Closing
            && !outlasts_drain(protocol)
            && protocol.may_stop_sending()
            && !has_begun_command
    }
}

/// A subscriber stays until the process exits, since it misses messages until it has reconnected. So does a client
/// with a WATCH, since its library might reconnect and run the transaction unguarded.
fn outlasts_drain(protocol: &ProtocolState) -> bool {
    protocol.is_subscribed() || protocol.is_watching()
}

#[cfg(test)]
mod tests;
