//! Damaged conversations, with moves in between, against the trackers.

use fastrand::Rng;
use redis_protocol::resp2::decode::decode;
use rolecall_sandbox::fuzz::{self, mutate, pick};

use super::ends_a_stall;
use super::migration::MigrationCause;
use super::pending::ScriptEvent;
use super::state::ProtocolState;
use crate::resp::words::encode;
use crate::resp::{LARGE_PAYLOAD, MAX_SHARED_PIPELINE, ShareableBatch};

/// Commands and their replies. `;` parts commands, and `|` ends a line.
const EXCHANGES: [(&str, &str); 30] = [
    ("GET k", "$44|a value that is longer than the head of one.|"),
    ("SET k v;INCR n", "+OK|:1|"),
    ("HGETALL h", "%2|+a|,1.5|=7|txt:abc|~2|#t|_|"),
    ("GEORADIUSBYMEMBER_RO k m 1 km", ">2|$10|invalidate|*1|$1|k|*2|*1|(12|!3|ERR|"),
    ("AUTH user secret", "+OK|"),
    ("AUTH wrong", "-WRONGPASS|"),
    ("HELLO 3 AUTH user secret SETNAME me", "%1|+proto|:3|"),
    ("SELECT 1;READONLY", "+OK|+OK|"),
    ("RESET", "+RESET|"),
    ("CLIENT SETINFO lib-name x;CLIENT ID", "+OK|:7|"),
    ("CLIENT TRACKING on PREFIX a", "+OK|"),
    ("CLIENT CACHING yes;GET k", "+OK|$-1|"),
    ("WATCH k", "+OK|"),
    ("UNWATCH", "+OK|"),
    ("MULTI;SELECT 2;SET k v;EXEC", "+OK|+QUEUED|+QUEUED|*2|+OK|+OK|"),
    ("MULTI;CLIENT SETNAME x;DISCARD", "+OK|+QUEUED|+OK|"),
    ("MULTI;EXEC", "+OK|-ERR unknown command|-EXECABORT|"),
    ("SUBSCRIBE a b", "*3|$9|subscribe|$1|a|:1|*3|$9|subscribe|$1|b|:2|*3|$7|message|$1|a|$2|hi|"),
    ("PSUBSCRIBE p*", ">3|$10|psubscribe|$2|p*|:1|"),
    ("UNSUBSCRIBE", "*3|$11|unsubscribe|$1|a|:1|*3|$11|unsubscribe|$1|b|:0|"),
    ("PUNSUBSCRIBE p*", ">3|$12|punsubscribe|$2|p*|:0|"),
    ("BLPOP q 5", "*-1|"),
    ("BLPOP q 5;INCR n", ""),
    ("BZMPOP 0.5 1 z MIN", "-UNBLOCKED force unblock from blocking operation|"),
    ("XREADGROUP GROUP g c BLOCK 100 STREAMS s >", "-READONLY You can't write|"),
    ("WAIT 1 0", ":1|"),
    ("SCAN 17", "*2|$2|42|*0|"),
    ("HSCAN h 0", "*2|$1|0|*0|"),
    ("EVAL return 1 k", ":1|"),
    ("SCRIPT LOAD return;SCRIPT FLUSH", "$3|abc|+OK|"),
];
#[rustfmt::skip]
const TOKENS: [&str; 22] = [
    "\r\n", "\n", "\r", "\0", " ", "\"", "*", "$", "-", "*0\r\n", "*1\r\n", "*-1\r\n", "$-1\r\n", "$0\r\n\r\n", "$?\r\n",
    "|1\r\n+a\r\n+b\r\n", ">1\r\n", "%1\r\n", "+OK\r\n", "MULTI\r\n", "MONITOR\r\n", "QUIT\r\n",
];

enum Step {
    Send(Vec<u8>),
    Receive(Vec<u8>),
    Pause,
    Move(MigrationCause),
}

/// One connection, driven as the relay drives it.
struct Run {
    protocol: ProtocolState,
    /// Without it, each step is one chunk.
    cuts: Option<Rng>,
    to_server: Vec<u8>,
    to_client: Vec<u8>,
    scripts: Vec<ScriptEvent>,
}

#[test]
fn a_conversation_comes_to_the_same_however_it_is_cut() {
    fuzz::run(3000, |rng| {
        let [mut whole, mut cut] = [None, Some(rng.fork())].map(Run::new);
        let (mut received, mut may_edit, mut is_comparable) = (Vec::new(), false, true);
        for step in steps(rng) {
            let protocol = &whole.protocol;
            match &step {
                // Half a reply that nobody has asked for could be taken for that to the next command.
                Step::Send(_) if !protocol.awaits_replies() && !protocol.is_subscribed() => {
                    is_comparable &= protocol.is_quiet();
                }
                Step::Send(_) => {}
                Step::Receive(bytes) => received.extend_from_slice(bytes),
                Step::Pause | Step::Move(_) => may_edit = true,
            }
            whole.take(&step);
            cut.take(&step);
            assert!(may_edit || (whole.to_client == received && cut.to_client == received), "bytes changed");
            if is_comparable {
                assert_eq!(whole.protocol.is_opaque(), cut.protocol.is_opaque());
                is_comparable = !whole.protocol.is_opaque();
            }
            if is_comparable {
                assert_eq!(whole.state(), cut.state());
                assert_eq!((&whole.to_server, &whole.scripts), (&cut.to_server, &cut.scripts));
                // The head of an unfinished frame may still be withheld.
                let (more, fewer) = (&cut.to_client, &whole.to_client);
                assert!(more.starts_with(fewer) && (more == fewer || !whole.protocol.is_quiet()));
            }
        }
    });
}

#[test]
fn what_is_kept_of_a_connection_is_bounded() {
    fuzz::run(60, |rng| {
        let (mut run, (commands, replies)) = (Run::new(None), *pick(rng, &EXCHANGES));
        let opening = pick(rng, &["PING", "MULTI", "BLPOP q 0"]);
        let replies = pick(rng, &["", "+QUEUED|", replies, replies]).replace('|', "\r\n");
        let length = *pick(rng, &[10_000, 100_000, 260_000, 300_000]);
        run.take(&Step::Send(request(opening)));
        run.take(&Step::Receive(b"+OK\r\n".repeat(usize::from(rng.bool()))));
        for round in 0..(3 << 20) / length {
            let word = format!("{round}{}", "x".repeat(length));
            for command in commands.split(';') {
                let mut words: Vec<_> = command.split(' ').collect();
                words.insert(rng.usize(1..=words.len()), &word);
                run.take(&Step::Send(encode(&words)));
            }
            run.take(&Step::Receive(replies.clone().into()));
            assert!(run.protocol.kept_bytes() <= (1 << 20) + (256 << 10));
        }
        assert!(run.protocol.migrate(MigrationCause::Failover).1.len() <= (2 << 20) + (256 << 10));
    });
}

#[test]
fn only_whole_plain_commands_are_shared() {
    fuzz::run(10_000, |rng| {
        let commands =
            ["GET k", "SET key value", "PING", "MGET a b c d e f g h i j", "SCRIPT KILL", "AUTH a b"];
        let stream: Vec<_> = (0..3).flat_map(|_| request(pick::<&str>(rng, &commands))).collect();
        let stream = mutate(rng, &stream, &TOKENS);
        fuzz::show("sent", &stream);
        let batch = ShareableBatch::at_front_of(&stream, MAX_SHARED_PIPELINE);
        assert!(batch.is_last || stream.len() - batch.bytes < LARGE_PAYLOAD);

        let (mut protocol, mut rest) = (ProtocolState::with_sharing(), &stream[..batch.bytes]);
        protocol.send(rest);
        assert!(protocol.sent == batch.commands as u64 && protocol.may_stop_sending());
        (0..batch.commands).for_each(|_| rest = &rest[decode(rest).unwrap().unwrap().1..]);
        assert!(rest.is_empty());

        let early = ShareableBatch::at_front_of(&stream[..rng.usize(..=stream.len())], MAX_SHARED_PIPELINE);
        assert!(early.bytes <= batch.bytes && (!early.is_last || early == batch));
        assert!(!(ends_a_stall(&stream) && protocol.adopt_login(&stream)));
    });
}

fn request(command: &str) -> Vec<u8> {
    encode(&Vec::from_iter(command.split(' ')))
}

fn steps(rng: &mut Rng) -> Vec<Step> {
    let (mut steps, mut unanswered) = (Vec::new(), Vec::new());
    for _ in 0..rng.u8(1..10) {
        let (commands, replies) = *pick(rng, &EXCHANGES);
        // Damage before the encoding reaches the words, and after it the frames.
        let mut sent = Vec::new();
        for command in commands.split(';') {
            let text = sometimes_damaged(rng, command.as_bytes());
            sent.extend(match rng.u8(..5) {
                0 => [&text[..], b"\r\n"].concat(),
                _ => encode(&Vec::from_iter(text.split(|byte| *byte == b' '))),
            });
        }
        steps.push(Step::Send(sometimes_damaged(rng, &sent)));
        unanswered.extend(sometimes_damaged(rng, replies.replace('|', "\r\n").as_bytes()));
        if rng.u8(..6) == 0 {
            steps.push(Step::Pause);
        }
        let arrived = if rng.u8(..4) == 0 { rng.usize(..=unanswered.len()) } else { unanswered.len() };
        steps.push(Step::Receive(unanswered.drain(..arrived).collect()));
        if rng.u8(..4) == 0 {
            steps.push(Step::Move(*pick(rng, &[MigrationCause::Switchover, MigrationCause::Failover])));
        }
    }
    for step in &steps {
        match step {
            Step::Send(bytes) => fuzz::show("sent", bytes),
            Step::Receive(bytes) => fuzz::show("received", bytes),
            Step::Pause => fuzz::show("paused", b""),
            Step::Move(_) => fuzz::show("moved", b""),
        }
    }
    steps
}

fn sometimes_damaged(rng: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    if rng.u8(..10) == 0 { mutate(rng, bytes, &TOKENS) } else { bytes.into() }
}

impl Run {
    fn new(cuts: Option<Rng>) -> Self {
        let protocol = ProtocolState::with_sharing();
        Self { protocol, cuts, to_server: Vec::new(), to_client: Vec::new(), scripts: Vec::new() }
    }

    fn take(&mut self, step: &Step) {
        match step {
            Step::Send(bytes) => self.send(bytes),
            Step::Receive(bytes) => self.receive(bytes),
            Step::Pause => self.protocol.expect_unblocking(true),
            Step::Move(cause) if self.protocol.can_migrate(*cause) => self.migrate(*cause),
            Step::Move(_) => {}
        }
    }

    fn send(&mut self, mut rest: &[u8]) {
        while !rest.is_empty() && !self.protocol.must_close() {
            let (mut count, is_unseen) = self.next_cut(rest.len(), self.protocol.request_body_left());
            match is_unseen {
                true => self.protocol.send_unseen(count),
                false => count = self.protocol.admit(&rest[..count]),
            }
            self.to_server.extend_from_slice(rest.split_off(..count).unwrap());
            self.to_server.extend(self.protocol.injected_command().unwrap_or_default());
        }
    }

    fn receive(&mut self, mut rest: &[u8]) {
        while !rest.is_empty() {
            let (count, is_unseen) = self.next_cut(rest.len(), self.protocol.reply_body_left());
            let chunk = rest.split_off(..count).unwrap();
            if is_unseen {
                self.protocol.receive_unseen(count);
                self.to_client.extend_from_slice(chunk);
            } else {
                self.to_client.extend_from_slice(&self.protocol.filter(chunk));
            }
            self.scripts.extend(std::iter::from_fn(|| self.protocol.next_script_event()));
        }
    }

    fn migrate(&mut self, cause: MigrationCause) {
        let (next, replay) = self.protocol.migrate(cause);
        let earlier = std::mem::replace(&mut self.protocol, next);
        self.to_server.extend(replay);
        // One for each command: there is one name to a subscription.
        self.receive(&b"+OK\r\n".repeat(self.protocol.sent as usize));
        assert!(self.protocol.is_quiet() && !self.protocol.replay_failed());
        if earlier.is_blocked() {
            // Its bytes hold the time that is left, which differs between runs.
            self.protocol.reissue_blocked(&earlier);
            self.receive(b"+PONG\r\n");
        }
    }

    /// How many bytes come next, and whether they are spliced.
    fn next_cut(&mut self, left: usize, body_left: u64) -> (usize, bool) {
        let Some(rng) = &mut self.cuts else { return (left, false) };
        let longest = *pick(rng, &[1, 8, 60]);
        let count = rng.usize(1..=left.min(longest));
        if body_left > 0 && rng.bool() {
            (body_left.min(count as u64) as usize, true)
        } else {
            (count, false)
        }
    }

    fn state(&self) -> impl PartialEq + std::fmt::Debug + use<> {
        let it = &self.protocol;
        let verdicts = [
            it.is_quiet(),
            it.is_idle_or_blocked(),
            it.is_blocked(),
            it.is_sealed(),
            it.must_close(),
            it.was_unblocked(),
            it.may_stop_sending(),
            it.may_have_written(),
            it.must_migrate_first(),
            it.can_migrate(MigrationCause::Switchover),
            it.can_migrate(MigrationCause::Failover),
        ];
        (it.sent, it.answered, verdicts, it.settings().map(|settings| settings.replay()).unwrap_or_default())
    }
}
