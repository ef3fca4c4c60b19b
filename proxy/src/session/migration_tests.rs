//! Tests the protocol state across a migration, with every stream cut at random.

use std::sync::Arc;

use fastrand::Rng;
use rolecall_redis::commands::{CommandInfo, LearnedCommands};
use rolecall_testkit::command_replies::{docs, info};

use super::migration::MigrationCause;
use super::pending::ScriptEvent;
use super::state::ProtocolState;
use crate::resp::words::encode;

const SEEDS: u64 = 200;
const UNBLOCKED: &str = "-UNBLOCKED force unblock from blocking operation, instance state changed\r\n";

struct TestConnection {
    protocol: ProtocolState,
    rng: Rng,
}

fn commands(text: &str) -> Vec<u8> {
    text.split("; ").flat_map(|command| encode(&command.split(' ').collect::<Vec<_>>())).collect()
}

fn array(kind: char, items: &str) -> String {
    let body = String::from_utf8(encode(&items.split(' ').collect::<Vec<_>>())).unwrap();
    format!("{kind}{}", &body[1..])
}

fn for_each_seed(test: impl Fn(TestConnection)) {
    (0..SEEDS).for_each(|seed| {
        test(TestConnection { protocol: ProtocolState::default(), rng: Rng::with_seed(seed) })
    });
}

impl TestConnection {
    /// Gives what reaches the server.
    fn send(&mut self, text: &str) -> Vec<u8> {
        let (stream, mut sent) = (commands(text), Vec::new());
        let mut rest = &stream[..];
        while !rest.is_empty() && !self.protocol.must_close() {
            let cut = &rest[..self.rng.usize(1..=rest.len().min(30))];
            let mut taken = cut.len().min(self.protocol.request_body_left() as usize);
            match taken > 0 && self.rng.bool() {
                true => self.protocol.send_unseen(taken),
                false => taken = self.protocol.admit(cut),
            }
            sent.extend(rest.split_off(..taken).unwrap());
            sent.extend(self.protocol.injected_command().unwrap_or_default());
        }
        sent
    }

    /// Gives what reaches the client.
    fn receive(&mut self, stream: &str) -> String {
        let (mut rest, mut shown) = (stream.as_bytes(), Vec::new());
        while !rest.is_empty() {
            let cut = self.rng.usize(1..=rest.len().min(50));
            let unseen = cut.min(self.protocol.reply_body_left() as usize);
            if unseen > 0 && self.rng.bool() {
                self.protocol.receive_unseen(unseen);
                shown.extend(rest.split_off(..unseen).unwrap());
            } else {
                shown.extend(self.protocol.filter(rest.split_off(..cut).unwrap()).iter());
            }
        }
        String::from_utf8(shown).unwrap()
    }

    fn exchange(&mut self, sent: &str, replies: &str) {
        assert_eq!(self.send(sent), commands(sent));
        assert_eq!(self.receive(replies), replies);
    }

    /// Gives the replay, and the state before the migration.
    fn migrate(&mut self, cause: MigrationCause) -> (Vec<u8>, ProtocolState) {
        assert!(self.protocol.can_migrate(cause));
        let (next, replay) = self.protocol.migrate(cause);
        (replay, std::mem::replace(&mut self.protocol, next))
    }
}

#[test]
fn the_replay_has_the_accepted_state_and_the_client_sees_none_of_its_replies() {
    for_each_seed(|mut connection| {
        connection.exchange(
            "AUTH a first; GET k; hello 3 auth b second; SELECT 1; SELECT 99",
            "+OK\r\n$1\r\nv\r\n%0\r\n+OK\r\n-ERR\r\n",
        );
        for _ in 0..2 {
            assert_eq!(
                connection.migrate(MigrationCause::Failover).0.to_ascii_lowercase(),
                commands("auth b second; hello 3; select 1")
            );
            assert_eq!(connection.receive("+OK\r\n%1\r\n+proto\r\n:3\r\n+OK\r\n"), "");
            assert!(connection.protocol.is_quiet() && !connection.protocol.replay_failed());
        }
        assert!(!format!("{:?}", connection.protocol).contains("115, 101, 99"), "it shows the password");
    });
}

#[test]
fn messages_are_told_from_replies_in_both_protocols() {
    for (kind, hello) in [('*', "HELLO 2"), ('>', "HELLO 3")] {
        for_each_seed(|mut connection| {
            let frames = |all: &[&str]| all.iter().map(|items| array(kind, items)).collect::<String>();
            let message = format!("message a {}", "*3\r\n".repeat(30));
            connection.exchange(
                &format!("{hello}; LRANGE list 0 -1"),
                &format!("*0\r\n{}", array('*', "message a b")),
            );
            connection.exchange(
                "SUBSCRIBE a b; PSUBSCRIBE denied",
                &frames(&["subscribe a 1", "subscribe b 2", &message]),
            );
            assert!(!connection.protocol.is_idle_or_blocked());
            connection.exchange(
                "UNSUBSCRIBE; SUBSCRIBE a",
                &format!("-NOPERM\r\n{}", frames(&["unsubscribe a 1", "unsubscribe b 0", "subscribe a 1"])),
            );
            assert!(
                connection.protocol.is_idle_or_blocked()
                    && !connection.protocol.can_migrate(MigrationCause::Failover)
            );

            let (replay, old) = connection.migrate(MigrationCause::Switchover);
            assert_eq!(replay, commands(&format!("{}; SUBSCRIBE a", hello.to_lowercase())));
            assert_eq!(
                connection.receive(&format!("*0\r\n{}", frames(&["subscribe a 1", &message]))),
                frames(&[&message])
            );

            connection.protocol = old;
            connection.protocol.final_ping();
            let last =
                format!("{}{}{}", frames(&[&message]), array('*', "pong "), frames(&["message a late"]));
            assert_eq!(connection.receive(&last), frames(&[&message]));
            assert!(connection.protocol.is_sealed());
        });
    }
}

#[test]
fn a_blocked_command_is_asked_again_only_if_redis_says_that_nothing_ran() {
    for (sent, reply, expected, is_asked_again) in [
        ("BLPOP q 0; INCR n", UNBLOCKED, true, true),
        ("BLPOP q 0", "-READONLY You can't write\r\n", true, true),
        ("BLPOP q 0; INCR n", "-READONLY You can't write\r\n", true, false),
        ("BLPOP q 0", UNBLOCKED, false, false),
        ("BLPOP q 0", "-UNBLOCKED client unblocked via CLIENT UNBLOCK\r\n", true, false),
        ("BLPOP q 0", "*2\r\n$1\r\nq\r\n$30\r\n-UNBLOCKED force unblock from \r\n", true, false),
        ("BLPOP q 0; MULTI", UNBLOCKED, true, false),
        ("WAIT 1 0", UNBLOCKED, true, false),
        ("BLPOP q 0; WAIT 1 0", UNBLOCKED, true, false),
    ] {
        for_each_seed(|mut connection| {
            connection.send(sent);
            connection.protocol.expect_unblocking(expected);
            assert_eq!(connection.receive(reply), if is_asked_again { "" } else { reply }, "{sent}");
            assert_eq!(connection.protocol.was_unblocked(), is_asked_again, "{sent}");
            if is_asked_again {
                let (_, old) = connection.migrate(MigrationCause::Switchover);
                let again = connection.protocol.reissue_blocked(&old).to_ascii_lowercase();
                assert_eq!(again, commands(&format!("PING; {sent}")).to_ascii_lowercase());
                assert_eq!(
                    (connection.receive("+PONG\r\n"), connection.protocol.is_blocked()),
                    (String::new(), true)
                );
            }
        });
    }
}

#[test]
fn a_transaction_behind_a_blocked_command_cannot_shed_its_watch() {
    for_each_seed(|mut connection| {
        connection.exchange("WATCH k; BLPOP q 0; MULTI; SET k 1; EXEC", "+OK\r\n");
        assert!(!connection.protocol.can_migrate(MigrationCause::Switchover));
    });
}

#[test]
fn a_lost_watch_spoils_one_transaction_however_often_the_connection_moves() {
    for_each_seed(|mut connection| {
        connection.exchange("WATCH k; EXEC; UNWATCH extra", "+OK\r\n-ERR\r\n-ERR\r\n");
        (0..2).for_each(|_| _ = connection.migrate(MigrationCause::Switchover));
        let sent = connection.send("MULTI; UNWATCH; EXEC; MULTI; EXEC");
        assert_eq!(sent, commands("MULTI; rolecall-watch-lost; UNWATCH; EXEC; MULTI; EXEC"));
        let replies = connection.receive("+OK\r\n-ERR unknown\r\n+QUEUED\r\n-EXECABORT\r\n+OK\r\n*0\r\n");
        assert_eq!(replies, "+OK\r\n+QUEUED\r\n*-1\r\n+OK\r\n*0\r\n");
    });
}

#[test]
fn state_that_is_too_large_or_not_understood_keeps_a_connection_from_moving() {
    let many: Vec<_> = (0..30_000).map(|n| format!("SUBSCRIBE {n}")).collect();
    for (sent, reply) in [
        (format!("CLIENT SETNAME {}", "x".repeat(300_000)), "+OK\r\n"),
        ("CLIENT NOVELTY on".into(), "+OK\r\n"),
        ("CLIENT TRACKING on".into(), "+OK\r\n"),
        ("CLIENT CACHING yes".into(), "+OK\r\n"),
        ("QUIT".into(), "+OK\r\n"),
        (many.join("; "), "*3\r\n$9\r\nsubscribe\r\n$1\r\n0\r\n:1\r\n"),
    ] {
        let mut protocol = ProtocolState::default();
        for command in sent.split("; ") {
            protocol.send(&commands(command));
            protocol.receive(reply.as_bytes());
        }
        assert!(!protocol.can_migrate(MigrationCause::Switchover), "{}", &sent[..4]);
    }
}

#[test]
fn a_transaction_of_more_scripts_than_are_kept_leaves_the_session_known() {
    let (mut protocol, script) = (ProtocolState::default(), format!("EVAL {} 0; ", "x".repeat(200)));
    protocol.send(&commands(&format!(
        "MULTI; {}EXEC",
        script.repeat(4000) + &"EVAL x 0; ".repeat(9) + &"MULTI; EXEC; ".repeat(9)
    )));
    protocol.receive("+OK\r\n".repeat(4029).as_bytes());
    assert!(protocol.can_migrate(MigrationCause::Failover));
}

#[test]
fn only_scripts_that_redis_took_are_remembered() {
    for_each_seed(|mut connection| {
        let replies = "-NOAUTH\r\n:1\r\n-ERR Error compiling script\r\n$1\r\nd\r\n+OK\r\n";
        connection.send("BLPOP q 1");
        let replies = &format!("*-1\r\n{replies}");
        connection.exchange("EVAL a 0; EVAL b 1 key; EVAL c 0; SCRIPT load d; SCRIPT FLUSH", replies);
        let news: Vec<_> = std::iter::from_fn(|| connection.protocol.next_script_event()).collect();
        assert_eq!(
            news,
            [ScriptEvent::Evaluated("b".into()), ScriptEvent::Loaded("d".into()), ScriptEvent::Flushed]
        );
    });
}

#[test]
fn the_fieldsets_that_are_in_force_are_prepared_again() {
    for_each_seed(|mut connection| {
        connection.exchange("HIMPORT PREPARE gone x; HIMPORT DISCARDALL", "+OK\r\n:1\r\n");
        connection
            .exchange("himport PREPARE a x; himport PREPARE b a; HIMPORT prepare c z", &"+OK\r\n".repeat(3));
        connection.exchange("HIMPORT SET k a 1; HIMPORT DISCARD c", "+OK\r\n:1\r\n");
        connection.exchange("himport PREPARE a x y; himport PREPARE b z z", "+OK\r\n-ERR duplicate\r\n");
        assert_eq!(
            connection.migrate(MigrationCause::Failover).0,
            commands("himport PREPARE b a; himport PREPARE a x y")
        );
        assert_eq!(connection.receive("+OK\r\n+OK\r\n"), "");
        connection.exchange("RESET", "+RESET\r\n");
        assert_eq!(connection.migrate(MigrationCause::Failover).0, b"");
    });
}

#[test]
fn blmovem_is_known_to_block() {
    for_each_seed(|mut connection| {
        connection.send("BLMOVEM a b LEFT RIGHT 0 COUNT 2 BULK; INCR n");
        assert!(
            connection.protocol.is_blocked() && connection.protocol.can_migrate(MigrationCause::Switchover)
        );
    });
}

#[test]
fn a_description_that_comes_after_the_command_still_counts() {
    let timeout = docs(&["name key type key", "name timeout type double"]);
    for (flags, key, reply, is_idle_or_blocked, can_migrate) in [
        ("write", 1, "+OK\r\n", true, true),
        ("write", 1, "", false, false),
        ("fast", 0, "+OK\r\n", true, false),
        ("write blocking", 1, "", true, true),
    ] {
        for_each_seed(|mut connection| {
            let table = Arc::new(LearnedCommands::default());
            connection.protocol.use_learned_commands(table.clone());
            connection.exchange("New.Command k 0", reply);
            assert!(!connection.protocol.can_migrate(MigrationCause::Switchover));
            let described = CommandInfo::parse(&info("new.command", flags, key, vec![]), &timeout);
            table.learn(vec![(b"new.command".into(), described)]);
            let protocol = &connection.protocol;
            assert_eq!(
                (protocol.is_idle_or_blocked(), protocol.can_migrate(MigrationCause::Switchover)),
                (is_idle_or_blocked, can_migrate)
            );
            assert_eq!(protocol.migrate(MigrationCause::Switchover).1, b"");
        });
    }
}

#[test]
fn a_blocked_command_that_may_have_partly_run_is_never_sent_again() {
    let table = Arc::new(LearnedCommands::default());
    table.learn(vec![(
        b"work".into(),
        CommandInfo::parse(&info("work", "write blocking", 1, vec![]), &docs(&[])),
    )]);
    for_each_seed(|mut connection| {
        connection.protocol.use_learned_commands(table.clone());
        connection.send("WORK k");
        assert!(connection.protocol.is_idle_or_blocked());
        connection.protocol.expect_unblocking(true);
        assert_eq!(connection.receive(UNBLOCKED), "");
        assert!(!connection.protocol.can_migrate(MigrationCause::Switchover));
    });
}
