//! Pairs the commands of one connection with their replies, and follows transactions.
//!
//! Ordinary commands and their replies are only counted. The first command that needs more starts an [`Inspection`],
//! which looks at the head of each reply and may keep the reply from the client.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use rolecall_redis::commands::{Blocking, CommandKind, LearnedCommands};

use super::library::ClientLibrary;
use super::migration::Obligations;
use super::pending::{PendingCommand, PendingCommands, ReplyAction, ScriptEvent};
use super::rejection::{CommandBoundary, UnansweredCopy};
use super::sharing::SharingEligibility;
use crate::resp::head::FrameHead;
use crate::resp::reply::{FrameKind, ReplyFramer};
use crate::resp::request::RequestFramer;
use crate::resp::words::CommandWords;
use crate::routing::ProxyPort;

#[derive(Debug, Default)]
pub struct ProtocolState {
    pub(super) requests: RequestFramer,
    pub(super) replies: ReplyFramer,
    pub(super) sent: u64,
    pub(super) answered: u64,
    /// This was the count of sent commands just after the last one that may write.
    pub(super) sent_through_last_write: u64,
    pub(super) has_unconfirmed_reply: bool,
    /// This is absent on a connection that has sent only ordinary commands.
    pub(super) inspection: Option<Box<Inspection>>,
    pub(super) in_flight: Option<Box<UnansweredCopy>>,
    /// This is the client's port, if commands that the server rejects are to be sent again.
    pub(super) hides_rejections: Option<ProxyPort>,
    pub(super) obligations: Obligations,
    /// This is absent unless the client may come to share a connection.
    pub(super) sharing: Option<SharingEligibility>,
    pub(super) is_watching: bool,
    /// The client has sent something other than a setting, so a WAIT after a migration may be about a lost write.
    pub(super) may_have_changed_data: bool,
    pub(super) has_quit: bool,
    /// This is set once the client names a library that we know.
    pub(crate) library: Option<ClientLibrary>,
    in_transaction: bool,
    /// The last command was CLIENT CACHING, which is about the next.
    has_prefix: bool,
    unpaired: bool,
}

#[derive(Debug, Default)]
pub(super) struct Inspection {
    pub(super) pending: PendingCommands,
    /// This is the head of the frame that is passing, or `None` if that began before there was a reason to look.
    head: Option<FrameHead>,
    passage: FramePassage,
    /// While we send commands of our own, this says what becomes of their replies.
    pub(super) own: Option<ReplyAction>,
    /// The server may be demoted, and that must not reach a blocked client.
    pub(super) expects_unblocking: bool,
    pub(super) was_unblocked: bool,
    /// The client gets nothing more from this server.
    pub(super) is_sealed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum FramePassage {
    #[default]
    Passing,
    /// The frame is withheld until its head shows whether the client may see it.
    Withheld,
    Dropping,
}

impl ProtocolState {
    /// From now on, commands that this release does not know are treated as that table describes them.
    pub(crate) fn use_learned_commands(&mut self, table: Arc<LearnedCommands>) {
        self.requests.table = Some(table);
    }

    /// Accounts for bytes on their way to the server.
    pub fn send(&mut self, bytes: &[u8]) {
        self.admit(bytes);
    }

    /// Accounts for bytes on their way to the client.
    pub fn receive(&mut self, bytes: &[u8]) {
        self.filter(bytes);
    }

    /// Works like [`Self::send`], but stops where a connection that has migrated must
    /// [inject a command](Self::injected_command) or close. Returns how many bytes it took.
    #[inline]
    pub(crate) fn admit(&mut self, bytes: &[u8]) -> usize {
        self.send_while(bytes, |_| true)
    }

    /// Works like [`Self::send`], but stops once [`Self::may_stop_sending`]. Returns how many bytes it took.
    pub fn send_until_stop(&mut self, bytes: &[u8]) -> usize {
        self.send_while(bytes, |protocol| !protocol.may_stop_sending())
    }

    #[inline]
    fn send_while(&mut self, bytes: &[u8], goes_on: impl Fn(&Self) -> bool) -> usize {
        let (mut rest, mut last_end) = (bytes, None);
        let first = self.requests.is_between().then_some(self.sent);
        while goes_on(self)
            && !self.obligations.interrupts()
            && let Some(command) = self.requests.next(&mut rest)
        {
            self.count_command(command);
            last_end = Some(bytes.len() - rest.len());
        }
        let taken = bytes.len() - rest.len();
        let last_end = last_end.map(|offset| CommandBoundary { offset, index: self.sent });
        self.copy_sent(&bytes[..taken], first, last_end);
        taken
    }

    /// Works like [`Self::receive`], and gives the bytes for the client. They differ only in a migration, and
    /// where a [rejection](super::rejection) is withheld.
    #[inline]
    pub fn filter<'b>(&mut self, bytes: &'b [u8]) -> Cow<'b, [u8]> {
        let begun_before = self.replies_begun();
        let shown = self.take_frames(bytes);
        self.note_replies_to_writes(bytes, begun_before);
        shown
    }

    #[inline]
    fn take_frames<'b>(&mut self, bytes: &'b [u8]) -> Cow<'b, [u8]> {
        if self.is_withholding() {
            self.withhold(bytes);
            return Cow::Borrowed(&[]);
        }
        if let Some(sharing) = self.sharing.as_mut().filter(|_| self.replies.is_between()) {
            sharing.see_reply(bytes, self.sent - self.answered);
        }
        if self.inspection.as_deref().is_some_and(Inspection::is_needed) {
            return self.receive_inspected(bytes);
        }
        let mut rest = bytes;
        while !rest.is_empty()
            && !self.withhold_rejection(rest)
            && let Some(frame) = self.replies.next(&mut rest)
        {
            self.count_frame(frame);
        }
        self.drop_copy_if_answered();
        Cow::Borrowed(&bytes[..bytes.len() - rest.len()])
    }

    /// Gives how many of the client's next bytes may pass unseen.
    pub fn request_body_left(&self) -> u64 {
        self.requests.body_left()
    }

    /// Gives how many of the server's next bytes may pass unseen.
    pub fn reply_body_left(&self) -> u64 {
        let must_see = |inspection: &Inspection| {
            inspection.is_sealed
                || inspection.passage != FramePassage::Passing
                || inspection.head.is_some_and(|head| !head.is_full())
        };
        if self.inspection.as_deref().is_some_and(must_see) { 0 } else { self.replies.body_left() }
    }

    /// Accounts for spliced bytes, of which there are at most [`Self::request_body_left`].
    pub fn send_unseen(&mut self, count: usize) {
        self.stop_copying();
        if let Some(command) = self.requests.skip(count as u64) {
            self.count_command(command);
        }
        self.sharing.iter_mut().for_each(SharingEligibility::reset_streak);
    }

    /// Accounts for spliced bytes, of which there are at most [`Self::reply_body_left`].
    pub fn receive_unseen(&mut self, count: usize) {
        self.sharing.iter_mut().for_each(SharingEligibility::reset_streak);
        if let Some(frame) = self.replies.skip(count as u64) {
            self.end_frame(frame);
        }
        self.drop_copy_if_answered();
    }

    /// Says whether replies cannot be matched to commands, now or later. Such a connection is never known to be quiet.
    /// It is still relayed. MONITOR, PSYNC, CLIENT REPLY and bytes that cannot be parsed all have this effect.
    pub fn is_opaque(&self) -> bool {
        self.unpaired || self.requests.is_lost() || self.replies.is_lost()
    }

    /// Says whether every command that was sent is whole and has its whole reply.
    pub fn is_quiet(&self) -> bool {
        self.sent == self.answered
            && self.requests.is_between()
            && self.replies.is_between()
            && !self.is_opaque()
    }

    /// Says whether sending no more would cut no command and no transaction in half.
    pub fn may_stop_sending(&self) -> bool {
        self.requests.is_between() && !self.in_transaction && !self.has_prefix && !self.is_opaque()
    }

    /// Takes the next change to Redis's script cache that the replies have shown.
    #[inline]
    pub fn next_script_event(&mut self) -> Option<ScriptEvent> {
        self.inspection.as_mut()?.pending.scripts.pop_front()
    }

    /// Gives the memory that is kept for the pending commands and for the one that is passing.
    pub(crate) fn kept_bytes(&self) -> usize {
        self.inspected().pending.cost + self.requests.kept_bytes()
    }

    pub(crate) fn awaits_replies(&self) -> bool {
        self.sent > self.answered
    }

    /// Gives `None` if the command does not block, or if the server has yet to describe it.
    pub(super) fn blocking_of(&self, command: CommandKind, words: &CommandWords) -> Option<Blocking> {
        let kind = match command {
            CommandKind::Unknown => self.requests.describe(&words.name(), |it| it.spec(words.get(1)).kind)?,
            kind => kind,
        };
        let CommandKind::MayBlock(blocking) = kind else { return None };
        blocking.blocks(words.whole()?).then_some(blocking)
    }

    /// Gives an empty inspection if none has begun.
    pub(super) fn inspected(&self) -> &Inspection {
        static EMPTY: LazyLock<Inspection> = LazyLock::new(Inspection::default);
        self.inspection.as_deref().unwrap_or_else(|| &EMPTY)
    }

    pub(super) fn inspect(&mut self) -> &mut Inspection {
        self.inspection.get_or_insert_default()
    }

    #[inline]
    fn count_command(&mut self, command: CommandKind) {
        if let Some(sharing) = self.sharing.as_mut().filter(|_| command != CommandKind::Empty) {
            sharing.see_command(self.requests.spec, self.requests.is_inline, self.sent - self.answered);
        }
        self.stop_hiding_after_script();
        if self.requests.spec.writes && command != CommandKind::Empty {
            self.sent_through_last_write = self.sent + 1;
        }
        if command == CommandKind::Ordinary && !self.requests.keeps_all {
            (self.may_have_changed_data, self.has_prefix) = (true, false);
            self.sent += 1;
        } else if command != CommandKind::Empty {
            self.count_special(command);
        }
    }

    #[inline(never)]
    fn count_special(&mut self, command: CommandKind) {
        let words = self.requests.take_words();
        let is_ordinary = self.requests.is_ordinary_after_all(command, words.get(1));
        let command = if is_ordinary { CommandKind::Ordinary } else { command };
        let (own, is_resp3) = (self.inspected().own, self.settings().is_resp3);
        let action = own
            .unwrap_or_else(|| self.obligations.action_for(command, &words, self.in_transaction, is_resp3));
        // If the command were sent again elsewhere, it would have lost its WATCH.
        let blocks = !self.in_transaction
            && !self.is_watching
            && (command == CommandKind::Unknown || self.blocking_of(command, &words).is_some());
        let needs_reply = match command {
            CommandKind::Exec | CommandKind::Discard => self.inspected().pending.may_have_queued(),
            CommandKind::MayBlock(_) => blocks,
            command => command == CommandKind::Reset || command.words_wanted() > 0,
        };
        if let Some(sharing) = &mut self.sharing {
            sharing.see_special(command, &words, self.in_transaction, self.sent - self.answered);
        }
        self.follow(command, &words);
        if needs_reply || action != ReplyAction::Pass || self.requests.keeps_all {
            let blocked_since = blocks.then(Instant::now);
            let entry = PendingCommand { index: self.sent, command, words, action, blocked_since };
            self.inspect().pending.push(entry);
            self.sync_with_pending();
        }
        self.sent += 1;
    }

    /// Notes what must be known before the reply comes. In doubt, it makes the connection harder to migrate.
    fn follow(&mut self, command: CommandKind, words: &CommandWords) {
        self.has_prefix = command == CommandKind::Client && words.has(1, "caching");
        // The next command would lose its prefix if it were sent again.
        self.hides_rejections.take_if(|_| self.has_prefix);
        match command {
            CommandKind::Multi => self.in_transaction = true,
            CommandKind::Exec | CommandKind::Discard if self.in_transaction => {
                (self.in_transaction, self.is_watching) = (false, false);
                self.may_have_changed_data = true;
            }
            CommandKind::Reset => (self.in_transaction, self.is_watching) = (false, false),
            CommandKind::Watch => self.is_watching |= !self.in_transaction,
            CommandKind::Unwatch => self.is_watching &= self.in_transaction,
            CommandKind::Quit => self.has_quit = true,
            CommandKind::Subscribe(_) | CommandKind::Unsubscribe(_) => {
                self.unpaired |= self.in_transaction || words.whole().is_none();
            }
            CommandKind::Client => {
                self.unpaired |= words.spec().kind == CommandKind::BreaksPairing;
                self.library = self.library.or(ClientLibrary::named_by(words));
            }
            CommandKind::Script => self.unpaired |= words.spec().kind == CommandKind::BreaksPairing,
            CommandKind::BreaksPairing => self.unpaired = true,
            CommandKind::StartsReplication => self.replies.give_up(),
            CommandKind::Ordinary | CommandKind::MayBlock(_) | CommandKind::Eval | CommandKind::Unknown => {
                self.may_have_changed_data = true
            }
            _ => {}
        }
    }

    /// Has every word kept while a command is blocked, since whatever is behind it must be sent again with it.
    pub(super) fn sync_with_pending(&mut self) {
        let Some(inspection) = &self.inspection else { return };
        self.requests.keeps_all = inspection.pending.has_blocking() || inspection.own.is_some();
        self.unpaired |= inspection.pending.lost_count;
    }

    #[inline]
    fn count_frame(&mut self, frame: FrameKind) {
        match frame {
            FrameKind::Push => {}
            FrameKind::Reply if self.answered == self.sent => self.unpaired = true,
            FrameKind::Reply => self.answered += 1,
        }
    }

    #[inline(never)]
    fn receive_inspected<'b>(&mut self, bytes: &'b [u8]) -> Cow<'b, [u8]> {
        let may_edit = self.inspect().may_edit();
        let (mut rest, mut shown) = (bytes, Vec::new());
        while !rest.is_empty() && !self.inspect().is_sealed && !self.withhold_rejection(rest) {
            if self.replies.is_between() {
                let inspection = self.inspect();
                inspection.head = Some(FrameHead::default());
                inspection.passage = if may_edit { FramePassage::Withheld } else { FramePassage::Passing };
            }
            let before = rest;
            let frame = self.replies.next(&mut rest);
            let piece = &before[..before.len() - rest.len()];
            let (index, can_retry) = (self.answered, self.inspect().expects_unblocking && self.is_blocked());
            let has_ended = frame.is_some() || self.replies.is_lost();
            let inspection = self.inspect();
            inspection.see(piece, has_ended, index, can_retry, &mut shown);
            if may_edit && inspection.passage == FramePassage::Passing {
                shown.extend_from_slice(piece);
            }
            if let Some(frame) = frame.filter(|_| !inspection.was_unblocked) {
                self.end_frame(frame);
            }
        }
        self.drop_copy_if_answered();
        if may_edit { Cow::Owned(shown) } else { Cow::Borrowed(&bytes[..bytes.len() - rest.len()]) }
    }

    fn end_frame(&mut self, frame: FrameKind) {
        let Some(head) = self.inspection.as_mut().and_then(|inspection| inspection.head.take()) else {
            return self.count_frame(frame);
        };
        let (index, inspection) = (self.answered, self.inspect());
        inspection.passage = FramePassage::Passing;
        if inspection.pending.answers(index, &head) && inspection.pending.take_answer(index, &head) {
            self.count_frame(FrameKind::Reply);
            self.sync_with_pending();
        }
    }
}

impl Inspection {
    #[inline]
    fn is_needed(&self) -> bool {
        self.pending.needs_heads() || self.head.is_some() || self.is_sealed
    }

    fn may_edit(&self) -> bool {
        self.pending.has_edits()
            || (self.expects_unblocking && self.pending.has_blocking())
            || self.passage != FramePassage::Passing
            || self.is_sealed
    }

    /// Adds to the head, and decides on a withheld frame once that is possible.
    fn see(&mut self, piece: &[u8], has_ended: bool, index: u64, can_retry: bool, shown: &mut Vec<u8>) {
        let Some(head) = &mut self.head else { return };
        let withheld = *head;
        head.extend(piece);
        if self.passage != FramePassage::Withheld || !(has_ended || head.is_full()) {
            return;
        }
        let entry = self.pending.next(index).filter(|_| self.pending.answers(index, head));
        self.passage = FramePassage::Dropping;
        match entry.map(|entry| entry.action) {
            Some(ReplyAction::Replace(reply)) => shown.extend_from_slice(reply),
            Some(ReplyAction::Replayed) => {}
            Some(ReplyAction::Last) => self.is_sealed = true,
            Some(_) if can_retry && self.pending.was_unblocked(head) => {
                (self.was_unblocked, self.is_sealed) = (true, true);
            }
            _ => {
                self.passage = FramePassage::Passing;
                shown.extend_from_slice(withheld.bytes());
            }
        }
    }
}
