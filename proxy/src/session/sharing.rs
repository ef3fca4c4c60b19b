//! Decides from a client's commands when it may give up its own connection for a shared one.
//!
//! Every client begins on its own, so Redis itself decides whether it is let in.

use rolecall_redis::commands::{CommandKind, CommandSpec, Sharing, is_keyword};

use super::migration::MigrationCause;
use super::state::ProtocolState;
use crate::resp::batch::{LARGE_PAYLOAD, MAX_SHARED_PIPELINE, first_words};
use crate::resp::words::CommandWords;

/// A connection that is made for one request is not worth moving.
const INITIAL_STREAK: u16 = 2;
/// Each return to a connection of its own costs a dial, and so makes the next wait longer.
const MAX_STREAK: u16 = 1024;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SharingEligibility {
    /// The client has sent this many shareable commands in a row.
    streak: u16,
    needed: u16,
    /// Redis has run a command of the streak, so the client is logged in and in no transaction.
    is_authenticated: bool,
    is_pinned: bool,
    may_have_written: bool,
    has_run_script: bool,
}

impl SharingEligibility {
    #[inline]
    pub(super) fn see_command(&mut self, spec: CommandSpec, is_inline: bool, in_flight: u64) {
        self.is_pinned |= spec.sharing == Sharing::Pinned;
        self.has_run_script |= spec.runs_script;
        self.may_have_written |= spec.writes;
        if spec.sharing == Sharing::Shared && !is_inline && in_flight < MAX_SHARED_PIPELINE as u64 {
            self.streak = self.streak.saturating_add(1);
        } else {
            self.reset_streak();
        }
    }

    /// A shared connection is joined without a replay, so the settings that choose it must be beyond doubt.
    pub(super) fn see_special(
        &mut self,
        command: CommandKind,
        words: &CommandWords,
        in_transaction: bool,
        in_flight: u64,
    ) {
        use CommandKind::{Auth, Client, Hello, ReadMode, Select};
        self.is_pinned |= match command {
            // EXEC's reply is not searched for the settings that failed.
            Auth | Hello | Select | ReadMode | Client if in_transaction => true,
            Hello if !(2..6).any(|index| words.has(index, "auth")) => false,
            // Redis 8 leaves a failed login unanswered behind other replies, and a script can forge an answer.
            Auth | Hello => in_flight > 0 || self.has_run_script,
            Client => words.spec().sharing == Sharing::Pinned,
            _ => false,
        };
    }

    /// `bytes` begin the reply to the oldest of the commands in flight.
    #[inline]
    pub(super) fn see_reply(&mut self, bytes: &[u8], in_flight: u64) {
        let has_run = !matches!(bytes, [] | [b'-' | b'!' | b'>', ..] | [b'+'] | [b'+', b'Q', ..]);
        self.is_authenticated |= has_run && (1..=u64::from(self.streak)).contains(&in_flight);
    }

    pub(super) fn reset_streak(&mut self) {
        (self.streak, self.is_authenticated) = (0, false);
    }
}

impl ProtocolState {
    /// Makes the state of a client that may come to share. It must see every command, from the first.
    pub(crate) fn with_sharing() -> Self {
        let mut protocol = Self::default();
        protocol.sharing =
            Some(SharingEligibility { needed: INITIAL_STREAK, ..SharingEligibility::default() });
        protocol
    }

    #[inline]
    pub(crate) fn may_share(&self) -> bool {
        self.sharing.is_some_and(|sharing| {
            sharing.is_authenticated && sharing.streak >= sharing.needed && !sharing.is_pinned
        }) && self.can_migrate(MigrationCause::Failover)
            && !self.is_watching
    }

    /// Gives the commands that make a connection on which this client's commands would mean the same.
    pub(crate) fn identity(&self) -> Vec<Box<[u8]>> {
        self.settings().identity()
    }

    pub(crate) fn may_have_written(&self) -> bool {
        self.sharing.is_some_and(|sharing| sharing.may_have_written)
    }

    /// If the `unsent` bytes begin with a login, the next replay uses it. Says whether they do.
    pub(crate) fn adopt_login(&mut self, unsent: &[u8]) -> bool {
        let words = first_words(unsent);
        let login = match &words[..] {
            [auth, _] | [auth, _, _] if is_keyword(auth, "auth") => &words[..],
            [hello, b"2" | b"3", auth, _, _, ..]
                if is_keyword(hello, "hello") && is_keyword(auth, "auth") =>
            {
                &words[2..5]
            }
            _ => return false,
        };
        self.inspect().pending.settings.replace_login(login);
        true
    }

    /// Notes how many bytes came at once, in either direction.
    #[inline]
    pub(crate) fn note_transfer(&mut self, bytes: usize) {
        if bytes >= LARGE_PAYLOAD {
            self.sharing.iter_mut().for_each(SharingEligibility::reset_streak);
        }
    }

    pub(crate) fn back_off_sharing(&mut self) {
        if let Some(sharing) = &mut self.sharing {
            sharing.reset_streak();
            sharing.needed = MAX_STREAK.min(sharing.needed * 4);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resp::words::encode;

    const GETS: [(&str, &str); 2] = [("GET k", "$-1"), ("GET k", "$-1")];

    fn exchange(protocol: &mut ProtocolState, exchanges: &[(&str, &str)]) {
        for (commands, replies) in exchanges {
            commands.split(';').for_each(|it| protocol.send(&encode(&Vec::from_iter(it.split(' ')))));
            protocol.receive(format!("{}\r\n", replies.replace(';', "\r\n")).as_bytes());
        }
    }

    fn after(exchanges: &[(&str, &str)]) -> ProtocolState {
        let mut protocol = ProtocolState::with_sharing();
        exchange(&mut protocol, exchanges);
        protocol
    }

    #[test]
    fn only_a_reply_to_a_shareable_command_proves_a_login() {
        assert!(after(&GETS).may_share() && !after(&GETS[1..]).may_share());
        for refused in [
            &[("GET k;GET k", "-NOAUTH;-NOAUTH")][..],
            &[("RESET;GET k;GET k", "+RESET;-NOAUTH;-NOAUTH")],
            &[GETS[0], ("RESET", "+RESET"), ("GET k;GET k", "-NOAUTH;-NOAUTH")],
            &[("MULTI;DISCARD", "+OK;-NOPERM"), ("GET k;GET k", "+QUEUED;+QUEUED")],
        ] {
            assert!(!after(refused).may_share(), "{refused:?}");
        }
    }

    #[test]
    fn state_that_a_shared_connection_lacks_keeps_a_client_on_its_own() {
        for (first, may_share) in [
            (("WATCH k", "+OK"), false),
            (("CLIENT TRACKING on", "+OK"), false),
            (("CLIENT ID", ":7"), false),
            (("MODULE.LOGIN x", "+OK"), false),
            (("MULTI;SELECT 99;EXEC", "+OK;+QUEUED;*1;-ERR"), false),
            (("PING;AUTH pw", "+PONG;+OK"), false),
            (("AUTH pw;HELLO 3", "+OK;%0"), true),
            (("CLIENT SETNAME x", "+OK"), true),
            (("WATCH k;MULTI;EXEC", "+OK;+OK;*0"), true),
        ] {
            assert_eq!(after(&[first, GETS[0], GETS[1]]).may_share(), may_share, "{first:?}");
        }
    }

    #[test]
    fn a_login_after_a_script_is_not_trusted() {
        let (script, login) = (("EVAL x 0", "-ERR x"), ("AUTH pw", "+OK"));
        assert!(after(&[login, script, GETS[0], GETS[1]]).may_share());
        assert!(!after(&[script, login, GETS[0], GETS[1]]).may_share());
    }

    #[test]
    fn a_client_that_keeps_leaving_waits_longer_each_time() {
        let mut protocol = after(&[]);
        for needed in [2, 8, 32, 128, 512, 1024, 1024] {
            exchange(&mut protocol, &vec![GETS[0]; needed - 1]);
            assert!(!protocol.may_share());
            exchange(&mut protocol, &GETS[..1]);
            assert!(protocol.may_share());
            protocol.back_off_sharing();
        }
    }

    #[test]
    fn the_identity_is_the_login_protocol_and_database_however_they_were_spelt() {
        let identity = |commands: &str| {
            after(&Vec::from_iter(commands.split(';').map(|command| (command, "+OK")))).identity()
        };
        let plain = identity("AUTH pw");
        assert_eq!(identity("HELLO 2 Auth default pw SETNAME x;select 0;CLIENT SETINFO lib-name y"), plain);
        for other in ["AUTH other", "AUTH u pw", "AUTH pw;HELLO 3", "AUTH pw;SELECT 1", "PING"] {
            assert_ne!(identity(other), plain, "{other}");
        }
    }
}
