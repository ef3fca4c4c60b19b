//! Moves a connection's protocol state to another server.
//!
//! A connection can migrate when nothing that may have run is unanswered, and all its state is known. The new server
//! then gets a replay of the settings, and any command that was blocked. Some state cannot be replayed, so the proxy
//! answers for it later, as [`Obligations`] records:
//!
//! | The old server had | What the client sees on the new one |
//! |---|---|
//! | A WATCH | Its next EXEC answers with a null, as if the key had changed. |
//! | Writes that the new one may lack | WAIT or WAITAOF gives an error, and the connection closes. |
//! | An open scan | The next scan of that kind gives an error, unless it starts from 0. |
//! | Client-side caching | A push invalidates every key. |
//!
//! A cursor from another server would skip keys. One that a pool hands to another connection cannot be recognised.

use std::time::Duration;

use rolecall_redis::commands::{Blocking, CommandInfo, CommandKind};

use super::pending::{PendingCommand, ReplyAction};
use super::settings::ConnectionSettings;
use super::sharing::SharingEligibility;
use super::state::ProtocolState;
use crate::resp::words::{CommandWords, encode};

/// No such command exists, so Redis refuses the transaction that it is in.
const ABORT_TRANSACTION: &[u8] = b"*1\r\n$19\r\nrolecall-watch-lost\r\n";
const PING: &[u8] = b"*1\r\n$4\r\nPING\r\n";
/// Redis sends this to a tracking client when every key may have changed.
const INVALIDATE_ALL: &[u8] = b">2\r\n$10\r\ninvalidate\r\n_\r\n";
const MASTER_CHANGED: &[u8] =
    b"-UNBLOCKED the master has changed, so this connection's earlier writes cannot be confirmed\r\n";
const BARRIER_NOT_PERMITTED: &[u8] =
    b"-UNBLOCKED this connection's writes on a shared connection cannot be confirmed; check that its user may run SPUBLISH and SWAPDB\r\n";
const STALE_CURSOR: &[u8] = b"-ERR invalid cursor: it belongs to another server; scan again from 0\r\n";

/// This is longer than it takes from a hold to the demotion of the master.
const WAKE_MARGIN: Duration = Duration::from_millis(300);

/// Says why a connection migrates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MigrationCause {
    Switchover,
    /// Acknowledged writes may be lost.
    Failover,
}

/// Records what the new server does not know, and so would answer untruthfully.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Obligations {
    lost_watch: bool,
    refuses_wait: bool,
    refuses_wait_aof: bool,
    /// The client has left a shared connection, and its writes there could not be made to count for WAIT here.
    has_uncovered_writes: bool,
    stale_scans: u8,
    next: NextToSend,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum NextToSend {
    #[default]
    Client,
    AbortTransaction,
    Nothing,
}

impl Obligations {
    #[inline]
    pub(super) fn interrupts(&self) -> bool {
        self.next != NextToSend::Client
    }

    pub(super) fn action_for(
        &mut self,
        command: CommandKind,
        words: &CommandWords,
        in_transaction: bool,
        is_resp3: bool,
    ) -> ReplyAction {
        match command {
            CommandKind::Multi if self.lost_watch && !in_transaction => {
                self.next = NextToSend::AbortTransaction
            }
            CommandKind::Exec if self.lost_watch && in_transaction => {
                self.lost_watch = false;
                return ReplyAction::Replace(if is_resp3 { b"_\r\n" } else { b"*-1\r\n" });
            }
            CommandKind::Discard => self.lost_watch &= !in_transaction,
            CommandKind::Unwatch => self.lost_watch &= in_transaction,
            CommandKind::Reset => self.lost_watch = false,
            CommandKind::Wait if self.refuses_wait => return self.refuse_wait(MASTER_CHANGED),
            CommandKind::WaitAof if self.refuses_wait_aof => return self.refuse_wait(MASTER_CHANGED),
            CommandKind::Wait | CommandKind::WaitAof if self.has_uncovered_writes => {
                return self.refuse_wait(BARRIER_NOT_PERMITTED);
            }
            CommandKind::Scan(scan) if self.stale_scans & scan.bit() != 0 && !in_transaction => {
                self.stale_scans &= !scan.bit();
                if !words.has(scan.cursor_index(), "0") {
                    return ReplyAction::Replace(STALE_CURSOR);
                }
            }
            _ => {}
        }
        ReplyAction::Pass
    }

    /// A second WAIT would be no truer, so the connection ends here.
    fn refuse_wait(&mut self, reply: &'static [u8]) -> ReplyAction {
        self.next = NextToSend::Nothing;
        ReplyAction::Replace(reply)
    }
}

impl ProtocolState {
    /// Says whether the server has nothing more to do for the client, until it sends more or is unblocked.
    pub(crate) fn is_idle_or_blocked(&self) -> bool {
        let is_answered = if self.receives_pushes() { self.sent == self.answered } else { self.is_quiet() };
        self.may_stop_sending() && (is_answered || self.is_blocked())
    }

    /// Says whether the connection, as it is now, can be made again on another server.
    pub fn can_migrate(&self, cause: MigrationCause) -> bool {
        let may_have_run = matches!(self.unanswered().next(), Some((_, Some((Blocking::Unrepeatable, _)))));
        let is_idle = match cause {
            MigrationCause::Switchover => self.is_idle_or_blocked(),
            MigrationCause::Failover => self.is_quiet() && self.may_stop_sending() && !self.receives_pushes(),
        };
        self.is_state_known() && is_idle && !may_have_run && !self.has_quit && !self.obligations.interrupts()
    }

    /// Says whether we can make all that the server keeps for this connection again.
    pub(crate) fn is_state_known(&self) -> bool {
        let is_stateless = |name| self.requests.describe(&name, CommandInfo::may_leave_state) == Some(false);
        self.settings().can_be_replayed() && self.settings().unknown_commands().all(is_stateless)
    }

    /// Says whether the server sends the client messages unasked, so that the client cannot be without a server.
    pub(crate) fn receives_pushes(&self) -> bool {
        self.is_subscribed() || self.settings().is_tracking()
    }

    pub(crate) fn is_watching(&self) -> bool {
        self.is_watching
    }

    pub(crate) fn has_quit(&self) -> bool {
        self.has_quit
    }

    /// Gives `None` if the client has not logged in.
    pub(crate) fn user(&self) -> Option<String> {
        self.settings().user()
    }

    pub(crate) fn is_subscribed(&self) -> bool {
        self.settings().is_subscribed()
    }

    /// Says whether the client waits in a blocking command, and we have every word of that and of all behind it.
    pub(crate) fn is_blocked(&self) -> bool {
        let pending = &self.inspected().pending;
        // A WAIT that is sent again would confirm writes that the new server never saw the client make.
        let is_kept = |entry: &PendingCommand| {
            let is_wait = matches!(entry.command, CommandKind::Wait | CommandKind::WaitAof);
            entry.action == ReplyAction::Pass && entry.words.whole().is_some() && !is_wait
        };
        pending.next(self.answered).is_some_and(|entry| self.wait_of(entry).is_some())
            && pending.entries.len() as u64 == self.sent - self.answered
            && self.may_stop_sending()
            && pending.entries.iter().all(is_kept)
    }

    /// Says whether the client is blocked with no command behind that, and misses nothing if it asks again only later.
    pub(crate) fn can_block_elsewhere(&self) -> bool {
        self.sent - self.answered == 1
            && self.is_blocked()
            && self.can_migrate(MigrationCause::Switchover)
            && !self.receives_pushes()
            && !self.must_migrate_first()
    }

    /// Gives `None` unless the client is blocked, with a timeout that we know.
    pub(crate) fn time_left_blocked(&self) -> Option<Duration> {
        let (words, Some((blocking, waited))) = self.unanswered().next()? else { return None };
        blocking.time_left(words, waited).filter(|_| blocking.has_known_timeout())
    }

    /// Says whether a blocking command is about to end, and either has commands behind it or could not be sent again.
    pub(crate) fn is_about_to_wake(&self) -> bool {
        let Some((words, Some((blocking, waited)))) = self.unanswered().next() else { return false };
        let ends_soon = match blocking.has_known_timeout() {
            true => blocking.time_left(words, waited).is_some_and(|left| left < WAKE_MARGIN),
            // A module may block its client only while one of its threads does the work.
            false => waited < WAKE_MARGIN,
        };
        ends_soon && (self.sent - self.answered > 1 || blocking == Blocking::Unrepeatable)
    }

    /// While this is on, the error with which a demoted server unblocks the client is hidden, and seals the connection.
    pub(crate) fn expect_unblocking(&mut self, expects: bool) {
        if let Some(inspection) = &mut self.inspection {
            inspection.expects_unblocking = expects;
            inspection.pending.expects_client_unblock &= expects;
        }
    }

    /// While the connection [expects unblocking](Self::expect_unblocking), the error of CLIENT UNBLOCK seals it too.
    pub(crate) fn expect_client_unblock(&mut self) {
        self.inspect().pending.expects_client_unblock = true;
    }

    pub(crate) fn was_unblocked(&self) -> bool {
        self.inspected().was_unblocked
    }

    /// Says whether the client gets nothing more from this server.
    pub(crate) fn is_sealed(&self) -> bool {
        self.inspected().is_sealed
    }

    /// Says whether the client could miss something, if writers reached the new server before it did.
    pub(crate) fn must_migrate_first(&self) -> bool {
        self.is_subscribed()
            || self
                .unanswered()
                .any(|(words, wait)| wait.is_some_and(|(blocking, _)| blocking.reads_from_now(words)))
    }

    /// Gives the state for a connection to a new server, and the commands that bring that server up to date.
    pub fn migrate(&self, cause: MigrationCause) -> (Self, Vec<u8>) {
        let mut next = Self::default();
        let replay = self.replay();
        next.send_own(&replay, ReplyAction::Replayed);
        self.carry_over(&mut next, cause);
        (next, replay)
    }

    /// Gives the commands that restore this connection's login, settings and subscriptions on a new one.
    pub(crate) fn replay(&self) -> Vec<u8> {
        self.settings().replay()
    }

    /// Copies to the `next` state all that its replay does not restore. It can be repeated, if `next` was made early.
    pub(crate) fn carry_over(&self, next: &mut Self, cause: MigrationCause) {
        next.requests.table.clone_from(&self.requests.table);
        (next.is_watching, next.may_have_changed_data) = (self.is_watching, self.may_have_changed_data);
        next.obligations = Obligations {
            lost_watch: self.is_watching,
            refuses_wait: self.obligations.refuses_wait
                || (self.may_have_changed_data && cause == MigrationCause::Failover),
            refuses_wait_aof: self.may_have_changed_data,
            has_uncovered_writes: false,
            stale_scans: self.obligations.stale_scans | self.inspected().pending.open_scans,
            next: NextToSend::Client,
        };
        next.sharing = self.sharing;
        next.sharing.iter_mut().for_each(SharingEligibility::reset_streak);
    }

    /// Notes that the client has left a shared connection for one of its own to the same server.
    pub(crate) fn resume_dedicated(&mut self, are_writes_covered: bool) {
        self.obligations.has_uncovered_writes = !are_writes_covered;
    }

    /// Sends what `earlier` was blocked in. The reply to a PING of ours shows when the server has read it.
    pub(crate) fn reissue_blocked(&mut self, earlier: &Self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (position, (words, wait)) in earlier.unanswered().enumerate() {
            bytes.extend(match wait.filter(|_| position == 0) {
                Some((blocking, waited)) => encode(&blocking.after_waiting(words, waited)),
                None => encode(words),
            });
        }
        let ping = self.ping();
        // These commands were first sent before the migration, with no WATCH open.
        let obligations = std::mem::take(&mut self.obligations);
        self.is_watching = false;
        self.send(&bytes);
        self.obligations = Obligations { lost_watch: false, ..obligations };
        [ping, &bytes].concat()
    }

    /// Accounts for and gives a command whose reply marks the end of what this server has for the client.
    pub(crate) fn final_ping(&mut self) -> &'static [u8] {
        self.send_own(PING, ReplyAction::Last);
        PING
    }

    /// Accounts for and gives a command whose reply the client does not get.
    pub(crate) fn ping(&mut self) -> &'static [u8] {
        self.send_own(PING, ReplyAction::Replace(b""));
        PING
    }

    /// Says whether the client is a subscriber to which a replica would send the very same bytes as the master does.
    pub(crate) fn can_be_mirrored(&self) -> bool {
        self.can_migrate(MigrationCause::Switchover)
            && !self.awaits_replies()
            && self.settings().receives_only_replicated_messages()
    }

    pub(crate) fn commands_sent(&self) -> u64 {
        self.sent
    }

    /// Gives what the client must be told once it has migrated.
    pub(crate) fn migration_notice(&self) -> &'static [u8] {
        if self.settings().is_tracking() { INVALIDATE_ALL } else { b"" }
    }

    /// Says whether a command of ours is unanswered.
    pub fn awaits_own_replies(&self) -> bool {
        self.inspected().pending.has_edits()
    }

    pub fn replay_failed(&self) -> bool {
        self.is_opaque() || self.inspected().pending.replay_failed
    }

    pub(crate) fn replay_may_work_later(&self) -> bool {
        self.inspected().pending.replay_met_busy_server
    }

    /// Says whether [`Self::admit`] takes nothing for now.
    #[inline]
    pub(crate) fn is_interrupted(&self) -> bool {
        self.obligations.interrupts()
    }

    /// Says whether nothing more may be sent at all.
    pub(crate) fn must_close(&self) -> bool {
        self.obligations.next == NextToSend::Nothing
    }

    /// Accounts for and gives a command that must be sent before the client's next bytes.
    pub(crate) fn injected_command(&mut self) -> Option<&'static [u8]> {
        (self.obligations.next == NextToSend::AbortTransaction).then(|| {
            self.obligations.next = NextToSend::Client;
            self.send_own(ABORT_TRANSACTION, ReplyAction::Replace(b""));
            ABORT_TRANSACTION
        })
    }

    fn send_own(&mut self, commands: &[u8], action: ReplyAction) {
        if commands.is_empty() {
            return;
        }
        let may_have_changed_data = self.may_have_changed_data;
        self.inspect().own = Some(action);
        self.sync_with_pending();
        self.send(commands);
        self.inspect().own = None;
        self.sync_with_pending();
        self.may_have_changed_data = may_have_changed_data;
    }

    pub(super) fn settings(&self) -> &ConnectionSettings {
        &self.inspected().pending.settings
    }

    /// Says how that command blocks, and how long it has been blocked.
    fn wait_of(&self, entry: &PendingCommand) -> Option<(Blocking, Duration)> {
        let since = entry.blocked_since?;
        Some((self.blocking_of(entry.command, &entry.words)?, since.elapsed()))
    }

    fn unanswered(&self) -> impl Iterator<Item = (&[Vec<u8>], Option<(Blocking, Duration)>)> {
        let entries = self.inspected().pending.entries.iter();
        entries.filter_map(|entry| Some((entry.words.whole()?, self.wait_of(entry))))
    }
}
