//! Keeps the commands that wait for their reply, because the reply decides what they did or must not reach the client.

use std::collections::VecDeque;
use std::time::Instant;

use rolecall_redis::commands::CommandKind;

use super::settings::ConnectionSettings;
use crate::budget::Reservation;
use crate::resp::head::FrameHead;
use crate::resp::words::{CommandWords, KEPT_COMMANDS, WORD_COST};

const MAX_BYTES: usize = 1 << 20;
/// After these errors a script is not in the cache. The last two come before Redis looks at the login.
const NEVER_COMPILED: [&str; 5] =
    ["-NOAUTH", "-NOPERM", "-ERR Error compiling", "-ERR wrong number", "-ERR unknown command"];

#[derive(Debug)]
pub(super) struct PendingCommand {
    /// This many commands came before it on the connection.
    pub(super) index: u64,
    pub(super) command: CommandKind,
    pub(super) words: CommandWords,
    pub(super) action: ReplyAction,
    /// It has waited since then, if it may block and could be sent again elsewhere.
    pub(super) blocked_since: Option<Instant>,
}

/// Says what the client gets of a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReplyAction {
    Pass,
    Replace(&'static [u8]),
    /// The client gets nothing, since the command is ours. Redis must accept it.
    Replayed,
    /// The client gets neither this reply nor anything after it.
    Last,
}

#[derive(Debug, Hash, PartialEq, Eq)]
pub enum ScriptEvent {
    Evaluated(Vec<u8>),
    Loaded(Vec<u8>),
    Flushed,
}

#[derive(Debug, Default)]
pub(super) struct PendingCommands {
    pub(super) entries: VecDeque<PendingCommand>,
    /// These were accepted into a transaction, and take effect once it runs.
    queued: Vec<PendingCommand>,
    pub(super) cost: usize,
    reservation: Reservation,
    /// These count the entries that block, that change the settings, and whose action is not `Pass`.
    blocking: usize,
    changing: usize,
    edited: usize,
    /// The first entry has had this many confirmations. A subscription gets one for each name.
    confirmations: usize,
    pub(super) settings: ConnectionSettings,
    /// This is the set of the scan kinds whose last reply had a cursor.
    pub(super) open_scans: u8,
    pub(super) scripts: VecDeque<ScriptEvent>,
    pub(super) replay_failed: bool,
    /// The replay failed for a reason that will pass.
    pub(super) replay_met_busy_server: bool,
    pub(super) lost_count: bool,
    /// We have sent CLIENT UNBLOCK. The error from anyone else's is meant for the client.
    pub(super) expects_client_unblock: bool,
}

impl PendingCommand {
    fn cost(&self) -> usize {
        self.words.cost() + 2 * WORD_COST
    }

    fn changes_settings(&self) -> bool {
        use CommandKind::{Auth, Client, HashImport, Hello, ReadMode, Reset, Select};
        matches!(self.command, Auth | Client | HashImport | Hello | ReadMode | Reset | Select)
    }

    fn is_subscription(&self) -> bool {
        matches!(self.command, CommandKind::Subscribe(_) | CommandKind::Unsubscribe(_))
    }
}

impl PendingCommands {
    pub(super) fn push(&mut self, entry: PendingCommand) {
        let cost = self.cost + entry.cost();
        if entry.action == ReplyAction::Pass
            && (cost > MAX_BYTES || !self.reservation.grow_to(cost, &KEPT_COMMANDS))
        {
            let ends_queueing = matches!(entry.command, CommandKind::Exec | CommandKind::Discard);
            self.settings.is_unknown |= entry.changes_settings() || (ends_queueing && self.may_have_queued());
            self.lost_count |= entry.is_subscription();
            if entry.command == CommandKind::Unknown {
                self.settings.note_unknown_command(&entry.words.name());
            }
            return;
        }
        self.cost = cost;
        self.blocking += usize::from(entry.blocked_since.is_some());
        self.changing += usize::from(entry.changes_settings());
        self.edited += usize::from(entry.action != ReplyAction::Pass);
        self.entries.push_back(entry);
    }

    /// Forgets the entries, whose commands did not run. No transaction may be open.
    pub(super) fn forget_unanswered(&mut self) {
        self.cost -= self.entries.drain(..).map(|entry| entry.cost()).sum::<usize>();
        (self.blocking, self.changing, self.edited) = (0, 0, 0);
        self.entries.shrink_to(4);
        self.reservation.shrink_to(self.cost);
    }

    /// Says whether replies must be looked into, and not only counted.
    #[inline]
    pub(super) fn needs_heads(&self) -> bool {
        !self.entries.is_empty() || self.settings.is_subscribed()
    }

    pub(super) fn has_blocking(&self) -> bool {
        self.blocking > 0
    }

    pub(super) fn has_edits(&self) -> bool {
        self.edited > 0
    }

    /// Says whether the end of a transaction could change the settings.
    pub(super) fn may_have_queued(&self) -> bool {
        self.changing > 0 || !self.queued.is_empty()
    }

    /// Gives the entry of the command at `index`, which is the next to be answered.
    pub(super) fn next(&self, index: u64) -> Option<&PendingCommand> {
        self.entries.front().filter(|entry| entry.index == index)
    }

    /// Says whether the frame is part of an answer, and not a message that came by itself.
    pub(super) fn answers(&self, index: u64, head: &FrameHead) -> bool {
        if head.is(">") {
            return self.next(index).is_some_and(PendingCommand::is_subscription)
                && head.first_item().ends_with(b"subscribe");
        }
        let receives_arrays = self.settings.is_subscribed() && !self.settings.is_resp3;
        !(receives_arrays && matches!(head.first_item(), b"message" | b"pmessage" | b"smessage"))
    }

    /// Says whether this answer means that a blocked command ended unserved, and that nothing behind it ran.
    pub(super) fn was_unblocked(&self, head: &FrameHead) -> bool {
        // After these errors the connection stays open, so the commands that follow do run.
        let is_refused = head.is("-READONLY ")
            || head.is("-REDIRECT ")
            || (self.expects_client_unblock && head.is("-UNBLOCKED client unblocked"));
        head.is("-UNBLOCKED force unblock") || (is_refused && self.entries.len() == 1)
    }

    /// Takes one frame of the answer to the command at `index`. Returns whether it was the last.
    pub(super) fn take_answer(&mut self, index: u64, head: &FrameHead) -> bool {
        let Some(entry) = self.next(index) else { return true };
        if !head.is_error() && self.confirmations + 1 < self.frames_of(entry) {
            self.confirmations += 1;
            return false;
        }
        let Some(entry) = self.entries.pop_front() else { return true };
        self.confirmations = 0;
        self.cost -= entry.cost();
        self.changing -= usize::from(entry.changes_settings());
        self.edited -= usize::from(entry.action != ReplyAction::Pass);
        if entry.blocked_since.is_some() {
            self.blocking -= 1;
            // The next blocking command starts to wait only now.
            if let Some(since) = self.entries.iter_mut().find_map(|next| next.blocked_since.as_mut()) {
                *since = Instant::now();
            }
        }
        if self.entries.is_empty() {
            self.entries.shrink_to(4);
        }
        if entry.action == ReplyAction::Replayed && head.is_error() {
            self.replay_met_busy_server |= !self.replay_failed && (head.is("-BUSY ") || head.is("-LOADING "));
            self.replay_failed = true;
        }
        self.conclude(entry, head);
        self.reservation.shrink_to(self.cost);
        true
    }

    fn frames_of(&self, entry: &PendingCommand) -> usize {
        let names = entry.words.whole().map_or(0, |words| words.len().saturating_sub(1));
        match entry.command {
            CommandKind::Unsubscribe(kind) if names == 0 => self.settings.subscription_count(kind),
            CommandKind::Subscribe(_) | CommandKind::Unsubscribe(_) => names,
            _ => 1,
        }
    }

    fn conclude(&mut self, entry: PendingCommand, head: &FrameHead) {
        let names = entry.words.whole().and_then(|words| words.get(1..)).unwrap_or_default();
        match entry.command {
            CommandKind::Exec => self.end_transaction(head.is("*") && !head.is("*-")),
            // A script that fails while it runs is in Redis's cache all the same.
            CommandKind::Eval if !NEVER_COMPILED.iter().any(|it| head.is(it)) => {
                self.scripts.extend(entry.words.into_word(1).map(ScriptEvent::Evaluated));
            }
            // Before 7.2, HELLO logs in first and may fail afterwards.
            CommandKind::Hello if head.is("-ERR") => self.settings.is_unknown |= names.len() > 4,
            _ if head.is_error() => {}
            CommandKind::Discard => self.end_transaction(false),
            CommandKind::Unknown => self.settings.note_unknown_command(&entry.words.name()),
            CommandKind::Script if entry.words.has(1, "load") => {
                self.scripts.extend(entry.words.into_word(2).map(ScriptEvent::Loaded));
            }
            CommandKind::Script if entry.words.has(1, "flush") => {
                self.scripts.push_back(ScriptEvent::Flushed)
            }
            CommandKind::Subscribe(kind) => self.lost_count |= !self.settings.subscribe(kind, names),
            CommandKind::Unsubscribe(kind) => self.settings.unsubscribe(kind, names),
            CommandKind::Scan(scan) if head.first_item() == b"0" => self.open_scans &= !scan.bit(),
            CommandKind::Scan(scan) if head.is("*") => self.open_scans |= scan.bit(),
            _ if !entry.changes_settings() => {}
            _ if head.is("+QUEUED") => {
                self.cost += entry.cost();
                self.queued.push(entry);
            }
            command => {
                if command == CommandKind::Reset {
                    self.end_transaction(false);
                }
                self.settings.apply(command, &entry.words);
            }
        }
    }

    /// A setting that failed inside the transaction will fail in a replay too, and close the connection.
    fn end_transaction(&mut self, has_run: bool) {
        for entry in std::mem::take(&mut self.queued) {
            self.cost -= entry.cost();
            if has_run {
                self.settings.apply(entry.command, &entry.words);
            }
        }
    }
}
