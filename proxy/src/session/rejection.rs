//! Keeps from the client the errors with which a server turns a command away before running it, so that the
//! command can be sent again once the routes have caught up.
//!
//! The protocol state has a copy of the unanswered commands. From the first such rejection on, it withholds what the
//! server sends, and accounts for none of it. The relay then does one of two things:
//!
//! - If every unanswered command was rejected, it [rewinds](ProtocolState::rewind) to before they were sent.
//! - Otherwise a later command may have run, and sending an earlier one again would change their order. So it
//!   [releases](ProtocolState::release_withheld) the replies as they came.

use std::cell::RefCell;
use std::fmt;

use rolecall_redis::commands::{CommandKind, CommandSpec, Sharing};

use super::state::ProtocolState;
use crate::budget::Reservation;
use crate::resp::batch::LARGE_PAYLOAD;
use crate::resp::request::RequestFramer;
use crate::resp::words::KEPT_COMMANDS;
use crate::routing::ProxyPort;

/// The last of these errors is an answer in its own right on the read port.
const CODES: [&[u8]; 3] = [b"-LOADING ", b"-MASTERDOWN ", b"-READONLY "];
/// Readers send long pipelines of small commands. A writer's large values are not worth a copy.
const MAX_READER_BYTES: usize = 256 << 10;
const MAX_WRITER_BYTES: usize = LARGE_PAYLOAD;
const MAX_ERROR_BYTES: usize = 512;
const MAX_POOLED: usize = 128;
const MAX_POOLED_BYTES: usize = 1 << 10;

thread_local! {
    /// Without this pool, each request would cost two allocations.
    #[expect(clippy::vec_box, reason = "the boxes are what is reused")]
    static POOL: RefCell<Vec<Box<UnansweredCopy>>> = const { RefCell::new(Vec::new()) };
}

/// A copy of the commands that were sent. It exists only while one of them is unanswered.
#[derive(Default)]
pub(super) struct UnansweredCopy {
    /// These begin with the command whose index is `first`, which may have been answered since.
    commands: Vec<u8>,
    first: u64,
    /// The copy can be cut here, once the commands before it are answered.
    next_cut: Option<CommandBoundary>,
    reservation: Reservation,
    withheld: Option<Box<WithheldReplies>>,
}

/// The command with that index begins at that offset.
#[derive(Clone, Copy)]
pub(super) struct CommandBoundary {
    pub(super) offset: usize,
    pub(super) index: u64,
}

#[derive(Default)]
struct WithheldReplies {
    bytes: Vec<u8>,
    /// That many whole rejections take up the first `checked` bytes.
    rejections: u64,
    checked: usize,
    must_release: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Rejected<'a> {
    /// All that has been answered so far was rejected, and more replies are to come.
    SoFar,
    /// These are all the unanswered commands, and none of them has run.
    All(&'a [u8]),
    MustRelease,
}

impl ProtocolState {
    /// From now on rejections are withheld, and whoever reads the replies must look at [`Self::rejected`].
    pub(crate) fn hide_rejections(&mut self, port: ProxyPort) {
        self.hides_rejections = Some(port);
    }

    #[inline]
    pub(crate) fn is_withholding(&self) -> bool {
        self.in_flight.as_ref().is_some_and(|in_flight| in_flight.withheld.is_some())
    }

    /// Says what can be done about the replies that are withheld.
    pub(crate) fn rejected(&self) -> Rejected<'_> {
        let Some((in_flight, withheld)) =
            self.in_flight.as_deref().and_then(|it| Some((it, it.withheld.as_deref()?)))
        else {
            return Rejected::MustRelease;
        };
        let unanswered = self.sent - self.answered;
        if withheld.must_release || withheld.rejections > unanswered || !self.may_withhold() {
            Rejected::MustRelease
        } else if withheld.rejections < unanswered || !self.requests.is_between() {
            Rejected::SoFar
        } else {
            let is_all = withheld.checked == withheld.bytes.len() && self.may_stop_sending();
            is_all.then(|| self.resendable(in_flight)).flatten().map_or(Rejected::MustRelease, Rejected::All)
        }
    }

    /// Forgets the commands of [`Rejected::All`] and their replies, as if they had never been sent.
    pub(crate) fn rewind(&mut self) {
        (self.in_flight, self.sent) = (None, self.answered);
        self.inspection.iter_mut().for_each(|inspection| inspection.pending.forget_unanswered());
        self.sync_with_pending();
    }

    /// Gives the bytes for the client. No command that has been sent so far will be sent again.
    pub(crate) fn release_withheld(&mut self) -> Vec<u8> {
        let withheld = self.in_flight.take().and_then(|in_flight| in_flight.withheld);
        withheld.map(|withheld| self.filter(&withheld.bytes).into_owned()).unwrap_or_default()
    }

    pub(crate) fn replies_received(&self) -> u64 {
        self.answered
    }

    /// `first` is the index of the command that the `bytes` begin with, unless they begin in the middle of one.
    #[inline]
    pub(super) fn copy_sent(&mut self, bytes: &[u8], first: Option<u64>, last_end: Option<CommandBoundary>) {
        let max_bytes = match self.hides_rejections {
            Some(ProxyPort::Master) => MAX_WRITER_BYTES,
            Some(ProxyPort::Read) => MAX_READER_BYTES,
            None => 0,
        };
        let in_flight = match (&mut self.in_flight, first) {
            (Some(in_flight), _) => in_flight,
            (none, Some(first)) if (1..=max_bytes).contains(&bytes.len()) => {
                none.insert(UnansweredCopy::beginning_at(first))
            }
            _ => return,
        };
        if !in_flight.append(bytes, last_end, self.answered, max_bytes) || self.is_opaque() {
            self.stop_copying();
        }
    }

    /// A script's error can have several lines, and a later one could pass for the rejection of a write that did run.
    #[inline]
    pub(super) fn stop_hiding_after_script(&mut self) {
        if self.requests.spec.runs_script && self.hides_rejections == Some(ProxyPort::Master) {
            self.hides_rejections = None;
        }
    }

    /// Gives the copy up, because some of what was sent is not in it.
    pub(super) fn stop_copying(&mut self) {
        match self.in_flight.as_mut().and_then(|in_flight| in_flight.withheld.as_mut()) {
            Some(withheld) => withheld.must_release = true,
            None => self.in_flight = None,
        }
    }

    #[inline(always)]
    pub(super) fn drop_copy_if_answered(&mut self) {
        if self.sent == self.answered
            && self.requests.is_between()
            && let Some(in_flight) = self.in_flight.take_if(|in_flight| in_flight.withheld.is_none())
        {
            in_flight.recycle();
        }
    }

    /// Withholds the server's next bytes, and says so, if they may begin a rejection that can be hidden.
    #[inline]
    pub(super) fn withhold_rejection(&mut self, bytes: &[u8]) -> bool {
        let withholds = bytes.first() == Some(&b'-') && self.begins_rejection(bytes);
        if withholds {
            self.withhold(bytes);
        }
        withholds
    }

    #[cold]
    pub(super) fn withhold(&mut self, bytes: &[u8]) {
        let codes = self.codes();
        let Some(UnansweredCopy { commands, reservation, withheld, .. }) = self.in_flight.as_deref_mut()
        else {
            return;
        };
        let withheld = withheld.get_or_insert_default();
        withheld.bytes.extend_from_slice(bytes);
        withheld.must_release |= !reservation.grow_to(commands.len() + withheld.bytes.len(), &KEPT_COMMANDS);
        for line in withheld.bytes[withheld.checked..].split_inclusive(|byte| *byte == b'\n') {
            withheld.must_release |= line.len() > MAX_ERROR_BYTES || !may_begin_with(line, codes);
            if line.ends_with(b"\n") {
                withheld.rejections += 1;
                withheld.checked += line.len();
            }
        }
    }

    #[cold]
    fn begins_rejection(&self, bytes: &[u8]) -> bool {
        let is_copied = |in_flight: &UnansweredCopy| (in_flight.first..self.sent).contains(&self.answered);
        self.replies.is_between()
            && self.in_flight.as_deref().is_some_and(is_copied)
            && may_begin_with(bytes, self.codes())
            && self.may_withhold()
    }

    fn may_withhold(&self) -> bool {
        // A switchover has its own way to send a blocked command again.
        let is_migrating =
            self.awaits_own_replies() || (self.inspected().expects_unblocking && self.is_blocked());
        // A replica may stay as it is for long, so only a reader that can leave it gains by waiting.
        let is_stuck = self.hides_rejections == Some(ProxyPort::Read)
            && (self.is_subscribed() || !self.is_state_known());
        !is_migrating && !is_stuck && !self.is_opaque()
    }

    fn codes(&self) -> &'static [&'static [u8]] {
        if self.hides_rejections == Some(ProxyPort::Master) { &CODES } else { &CODES[..2] }
    }

    /// Gives the unanswered commands, unless the rejection of one of them does not prove that it did not run.
    fn resendable<'a>(&self, in_flight: &'a UnansweredCopy) -> Option<&'a [u8]> {
        let (mut requests, mut rest, mut index) =
            (RequestFramer::default(), &in_flight.commands[..], in_flight.first);
        let mut unanswered = rest;
        while let Some(command) = requests.next(&mut rest) {
            if command == CommandKind::Empty {
                continue;
            } else if index < self.answered {
                unanswered = rest;
            } else if !is_resendable(command, requests.spec, self.hides_rejections?) {
                return None;
            }
            index += 1;
        }
        (index == self.sent).then_some(unanswered)
    }
}

impl UnansweredCopy {
    #[inline]
    fn beginning_at(first: u64) -> Box<Self> {
        let mut in_flight = POOL.with_borrow_mut(Vec::pop).unwrap_or_default();
        in_flight.commands.clear();
        (in_flight.first, in_flight.next_cut) = (first, None);
        in_flight
    }

    /// Nothing may be withheld. A copy that is small enough to keep has no reservation.
    #[inline]
    fn recycle(self: Box<Self>) {
        if self.commands.capacity() <= MAX_POOLED_BYTES {
            POOL.with_borrow_mut(|pool| {
                if pool.len() < MAX_POOLED {
                    pool.push(self);
                }
            });
        }
    }

    /// Says whether there was room.
    #[inline]
    fn append(
        &mut self,
        bytes: &[u8],
        last_end: Option<CommandBoundary>,
        answered: u64,
        max_bytes: usize,
    ) -> bool {
        if let Some(cut) = self.next_cut.take_if(|cut| cut.index <= answered) {
            self.commands.drain(..cut.offset);
            self.first = cut.index;
        }
        let (before, after) = (self.commands.len(), self.commands.len() + bytes.len());
        if after > max_bytes || !self.reservation.grow_to(after, &KEPT_COMMANDS) {
            return false;
        }
        self.commands.extend_from_slice(bytes);
        self.next_cut =
            self.next_cut.or(last_end.map(|end| CommandBoundary { offset: before + end.offset, ..end }));
        true
    }
}

/// The commands are not shown, since they may hold a password.
impl fmt::Debug for UnansweredCopy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes in flight", self.commands.len())
    }
}

/// A script or a module can write, and then give any error that it likes.
fn is_resendable(command: CommandKind, spec: CommandSpec, port: ProxyPort) -> bool {
    match spec.sharing {
        Sharing::Shared => true,
        Sharing::Dedicated if spec.runs_script => !spec.writes,
        Sharing::Dedicated => matches!(command, CommandKind::MayBlock(_)),
        Sharing::Pinned => command == CommandKind::Ordinary && port == ProxyPort::Read,
    }
}

/// The bytes may end before the code does.
fn may_begin_with(bytes: &[u8], codes: &[&[u8]]) -> bool {
    codes.iter().any(|code| bytes.starts_with(code) || code.starts_with(bytes))
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::resp::words::encode;

    const LOADING: &str = "-LOADING Redis is loading the dataset in memory\r\n";
    const READONLY: &str = "-READONLY You can't write against a read only replica.\r\n";

    fn commands(text: &str) -> Vec<u8> {
        text.split("; ").flat_map(|command| encode(&Vec::from_iter(command.split(' ')))).collect()
    }

    fn pieces<'a>(mut bytes: &'a [u8], rng: &mut Rng) -> Vec<&'a [u8]> {
        std::iter::from_fn(|| {
            let length = rng.usize(1..=70).min(bytes.len());
            bytes.split_off(..length).filter(|piece| !piece.is_empty())
        })
        .collect()
    }

    /// Acts as the relay does, with both streams cut at random. Gives what the client gets, and what is sent again.
    fn relay(port: ProxyPort, exchanges: &[(&str, &str)], seed: u64) -> (String, Vec<u8>) {
        let (mut protocol, mut rng) = (ProtocolState::default(), Rng::with_seed(seed));
        let (mut shown, mut again) = (Vec::new(), Vec::new());
        protocol.hide_rejections(port);
        for (sent, replies) in exchanges {
            pieces(&commands(sent), &mut rng).into_iter().for_each(|piece| protocol.send(piece));
            for piece in pieces(replies.as_bytes(), &mut rng) {
                shown.extend_from_slice(&protocol.filter(piece));
                match protocol.is_withholding().then(|| protocol.rejected()) {
                    None | Some(Rejected::SoFar) => {}
                    Some(Rejected::MustRelease) => shown.extend(protocol.release_withheld()),
                    Some(Rejected::All(commands)) => {
                        again.extend_from_slice(commands);
                        protocol.rewind();
                    }
                }
            }
        }
        assert!(protocol.is_quiet() && protocol.in_flight.is_none() && protocol.kept_bytes() == 0);
        (String::from_utf8(shown).unwrap(), again)
    }

    #[test]
    fn the_rejected_end_of_a_pipeline_is_sent_again() {
        let value = format!("${}\r\n{LOADING}\r\n", LOADING.len());
        for seed in 0..200 {
            let (second, third) = (format!("+OK\r\n{value}"), LOADING.repeat(3));
            let exchanges =
                [("GET a", "-LOST\r\n"), ("SELECT 1; GET b; GET c", &second), ("SCAN 0; BLPOP q 0", &third)];
            assert_eq!(
                relay(ProxyPort::Read, &exchanges, seed),
                (format!("-LOST\r\n{second}"), commands("GET c; SCAN 0; BLPOP q 0"))
            );
            assert_eq!(
                relay(ProxyPort::Master, &[("INCR n", READONLY)], seed),
                (String::new(), commands("INCR n"))
            );
        }
    }

    #[test]
    fn a_client_that_always_has_a_command_in_flight_stays_covered() {
        let mut exchanges = vec![("GET a", "")];
        exchanges.extend([("GET a", ":1\r\n"); 5000]);
        let last = LOADING.repeat(2);
        exchanges.push(("GET b", &last));
        assert_eq!(relay(ProxyPort::Master, &exchanges, 0).1, commands("GET a; GET b"));
    }

    #[test]
    fn nothing_is_sent_again_that_may_have_run_or_would_mean_something_else() {
        let large = format!("SET k {}", "v".repeat(LARGE_PAYLOAD));
        for (port, sent, replies) in [
            (ProxyPort::Master, "SET k 1; GET k", format!("{READONLY}$-1\r\n")),
            (ProxyPort::Master, "GET k; SELECT 1; GET k", format!("{LOADING}+OK\r\n{LOADING}")),
            (ProxyPort::Master, "MULTI; INCR n", format!("+OK\r\n{LOADING}")),
            (ProxyPort::Master, "MULTI; INCR n; EXEC", format!("+OK\r\n{LOADING}-EXECABORT\r\n")),
            (ProxyPort::Master, "EVALSHA x 0; GET k", LOADING.repeat(2)),
            (ProxyPort::Master, "MODULE.WRITE k", READONLY.into()),
            (ProxyPort::Master, "WAIT 1 0", LOADING.into()),
            (ProxyPort::Master, "CLIENT CACHING yes; GET k", format!("+OK\r\n{LOADING}")),
            (ProxyPort::Master, &large, LOADING.into()),
            (ProxyPort::Read, "SET k 1", READONLY.into()),
        ] {
            for seed in 0..50 {
                assert_eq!(
                    relay(port, &[(sent, &replies)], seed),
                    (replies.clone(), Vec::new()),
                    "{sent:.20}"
                );
            }
        }
    }

    #[test]
    fn a_second_line_in_a_scripts_error_does_not_pass_for_a_rejection() {
        let replies = "-ERR bad\r\n-LOADING from the data\r\n";
        for (script, seed) in ["EVAL x 0", "evalsha x 0", "FCALL_RO x 0"].into_iter().zip(0..) {
            let mut protocol = ProtocolState::default();
            protocol.hide_rejections(ProxyPort::Master);
            protocol.send(&commands(&format!("{script}; INCR n")));
            let mut rng = Rng::with_seed(seed);
            pieces(replies.as_bytes(), &mut rng).into_iter().for_each(|piece| _ = protocol.filter(piece));
            assert!(!protocol.is_withholding(), "{script}");
        }
    }
}
