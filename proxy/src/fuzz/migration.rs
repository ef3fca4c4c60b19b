//! Drives a [`ProtocolState`] as the relay does, through any traffic and with migrations in between.

use super::Chunker;
use crate::resp::encode;
use crate::session::{MigrationCause, ProtocolState, ScriptEvent};

/// These are commands with their replies. `;` separates commands, and `|` stands for CRLF.
pub(super) const EXCHANGES: [(&str, &str); 30] = [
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

#[derive(Clone, Debug)]
pub(super) enum Event {
    Send(Vec<u8>),
    Receive(Vec<u8>),
    /// A switchover begins, so the server may unblock the client.
    Pause,
    Migrate(MigrationCause),
}

/// One client's connection, with all that has passed through it.
pub(super) struct Connection {
    pub(super) protocol: ProtocolState,
    /// Without a chunker, each event's bytes arrive in one piece.
    chunker: Option<Chunker>,
    to_server: Vec<u8>,
    to_client: Vec<u8>,
    scripts: Vec<ScriptEvent>,
}

/// Reads the input as events, each of which begins with the byte 0xFF and a byte that gives its kind.
pub fn migrations(input: &[u8]) {
    let mut events = Vec::new();
    for part in input.split(|byte| *byte == 0xFF) {
        let [kind, text @ ..] = part else { continue };
        let exchanges = text.iter().map(|byte| EXCHANGES[usize::from(*byte) % EXCHANGES.len()]).take(8);
        let send = |text: &[u8]| Event::Send(text.split(|byte| *byte == b';').flat_map(request).collect());
        let receive = |replies: &str| Event::Receive(replies.replace('|', "\r\n").into());
        match kind % 9 {
            0 => events.push(Event::Send(text.into())),
            1 => events.push(send(text)),
            2 => events.push(Event::Receive(text.into())),
            3 => events.extend(exchanges.map(|(commands, _)| send(commands.as_bytes()))),
            4 => events.extend(exchanges.map(|(_, replies)| receive(replies))),
            5 => events.extend(exchanges.flat_map(|it| [send(it.0.as_bytes()), receive(it.1)])),
            6 => events.push(Event::Pause),
            7 => events.push(Event::Migrate(MigrationCause::Switchover)),
            _ => events.push(Event::Migrate(MigrationCause::Failover)),
        }
    }
    check_events(&events, input.len() as u64);
}

/// Checks that replies pass unchanged until there is a reason to edit them, and that a connection ends in the same
/// state however its bytes are chunked or spliced.
pub(super) fn check_events(events: &[Event], seed: u64) {
    let [mut whole, mut cut] = [None, Some(Chunker::new(seed))].map(Connection::new);
    let (mut received, mut may_edit, mut is_comparable) = (Vec::new(), false, true);
    for event in events {
        let protocol = &whole.protocol;
        match event {
            // Half of a reply that nobody has asked for could be taken for the reply to the next command.
            Event::Send(_) if !protocol.awaits_replies() && !protocol.is_subscribed() => {
                is_comparable &= protocol.is_quiet();
            }
            Event::Send(_) => {}
            Event::Receive(bytes) => received.extend_from_slice(bytes),
            Event::Pause | Event::Migrate(_) => may_edit = true,
        }
        whole.handle(event);
        cut.handle(event);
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
}

/// Encodes a command whose words are separated by spaces.
pub(super) fn request(command: &[u8]) -> Vec<u8> {
    encode(&Vec::from_iter(command.split(|byte| *byte == b' ')))
}

impl Connection {
    pub(super) fn new(chunker: Option<Chunker>) -> Self {
        let protocol = ProtocolState::with_sharing();
        Self { protocol, chunker, to_server: Vec::new(), to_client: Vec::new(), scripts: Vec::new() }
    }

    pub(super) fn handle(&mut self, event: &Event) {
        match event {
            Event::Send(bytes) => self.send(bytes),
            Event::Receive(bytes) => self.receive(bytes),
            Event::Pause => self.protocol.expect_unblocking(true),
            Event::Migrate(cause) if self.protocol.can_migrate(*cause) => self.migrate(*cause),
            Event::Migrate(_) => {}
        }
    }

    fn send(&mut self, mut rest: &[u8]) {
        while !rest.is_empty() && !self.protocol.must_close() {
            let (mut count, is_spliced) = self.next_chunk(rest.len(), self.protocol.request_body_left());
            match is_spliced {
                true => self.protocol.send_unseen(count),
                false => count = self.protocol.admit(&rest[..count]),
            }
            self.to_server.extend_from_slice(rest.split_off(..count).unwrap());
            self.to_server.extend(self.protocol.injected_command().unwrap_or_default());
        }
    }

    fn receive(&mut self, mut rest: &[u8]) {
        while !rest.is_empty() {
            let (count, is_spliced) = self.next_chunk(rest.len(), self.protocol.reply_body_left());
            let chunk = rest.split_off(..count).unwrap();
            if is_spliced {
                self.protocol.receive_unseen(count);
                self.to_client.extend_from_slice(chunk);
            } else {
                self.to_client.extend_from_slice(&self.protocol.filter(chunk));
            }
            self.scripts.extend(std::iter::from_fn(|| self.protocol.next_script_event()));
        }
    }

    /// Checks that the client sees nothing of the replay, and that the replay brings back the same state.
    fn migrate(&mut self, cause: MigrationCause) {
        let (next, replay) = self.protocol.migrate(cause);
        let (earlier, shown) = (std::mem::replace(&mut self.protocol, next), self.to_client.len());
        // Each command gets one reply, since the replay subscribes to one name at a time.
        self.receive(&b"+OK\r\n".repeat(self.protocol.commands_sent() as usize));
        assert!(self.protocol.is_quiet() && !self.protocol.replay_failed());
        assert_eq!(self.protocol.replay().escape_ascii().to_string(), replay.escape_ascii().to_string());
        self.to_server.extend(replay);
        if earlier.is_blocked() {
            // These bytes are not compared, because they hold the time that is left.
            self.protocol.reissue_blocked(&earlier);
            self.receive(b"+PONG\r\n");
        }
        assert_eq!(self.to_client.len(), shown);
    }

    fn next_chunk(&mut self, left: usize, body_left: u64) -> (usize, bool) {
        self.chunker.as_mut().map_or((left, false), |chunker| chunker.next(left, body_left))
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
        (it.commands_sent(), it.replies_received(), verdicts, it.replay())
    }
}
