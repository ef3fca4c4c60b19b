//! Checks the invariants with inputs from proptest, so that every run of the tests covers them.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::{bool, option};
use rolecall_testkit::property::{Damage, check, damage, damaged};

use super::migration::{Connection, EXCHANGES, Event, check_events, request};
use crate::resp::encode;
use crate::session::MigrationCause;

#[rustfmt::skip]
const TOKENS: &[&str] = &[
    "\r\n", "\n", "\r", "\0", " ", "\"", "*", "$", "-", "*0\r\n", "*1\r\n", "*-1\r\n", "$-1\r\n", "$0\r\n\r\n", "$?\r\n",
    "|1\r\n+a\r\n+b\r\n", ">1\r\n", "%1\r\n", "+OK\r\n", "MULTI\r\n", "MONITOR\r\n", "QUIT\r\n",
];

/// One exchange, and what happens around it.
#[derive(Debug)]
struct Round {
    sent: Vec<u8>,
    replies: Vec<u8>,
    pauses: bool,
    /// Only the replies up to this place arrive in this round.
    delayed_from: Option<Index>,
    migration: Option<MigrationCause>,
}

#[test]
fn a_connection_ends_in_the_same_state_however_it_is_chunked() {
    check(3000, (vec(round(), 1..10), any::<u64>()), |(rounds, seed)| {
        let (mut events, mut undelivered) = (Vec::new(), Vec::new());
        for round in rounds {
            events.push(Event::Send(round.sent));
            events.extend(round.pauses.then_some(Event::Pause));
            undelivered.extend(round.replies);
            let arrived = round.delayed_from.map_or(undelivered.len(), |at| at.index(undelivered.len() + 1));
            events.push(Event::Receive(undelivered.drain(..arrived).collect()));
            events.extend(round.migration.map(Event::Migrate));
        }
        check_events(&events, seed);
    });
}

#[test]
fn what_is_kept_of_a_connection_is_bounded() {
    let opening = (select(&["PING", "MULTI", "BLPOP q 0"]), any::<bool>());
    let replies = option::of(select(&["", "+QUEUED|"]));
    let long_words = (select(&[10_000usize, 100_000, 260_000, 300_000]), vec(any::<Index>(), 7));
    check(60, (opening, select(&EXCHANGES), replies, long_words), |input| {
        let ((opening, is_answered), (commands, replies), other_replies, (length, places)) = input;
        let (mut connection, mut places) = (Connection::new(None), places.iter().cycle());
        let replies = Event::Receive(other_replies.unwrap_or(replies).replace('|', "\r\n").into());
        connection.handle(&Event::Send(request(opening.as_bytes())));
        connection.handle(&Event::Receive(b"+OK\r\n".repeat(usize::from(is_answered))));
        for round in 0..(3 << 20) / length {
            let word = format!("{round}{}", "x".repeat(length));
            for command in commands.split(';') {
                let mut words: Vec<_> = command.split(' ').collect();
                words.insert(1 + places.next().unwrap().index(words.len()), &word);
                connection.handle(&Event::Send(encode(&words)));
            }
            connection.handle(&replies);
            assert!(connection.protocol.kept_bytes() <= (1 << 20) + (256 << 10));
        }
        assert!(connection.protocol.migrate(MigrationCause::Failover).1.len() <= (2 << 20) + (256 << 10));
    });
}

#[test]
fn only_whole_plain_commands_are_shared() {
    let commands = &["GET k", "SET key value", "PING", "MGET a b c d e f g h i j", "SCRIPT KILL", "AUTH a b"];
    let stream = vec(select(commands).prop_map(|it| request(it.as_bytes())), 3).prop_map(|it| it.concat());
    check(10_000, damaged(stream, TOKENS), |stream| super::batches(&stream));
}

#[test]
fn the_framers_agree_with_a_plain_parser() {
    check(2000, (round(), damage(TOKENS)), |(round, damage)| {
        super::requests(&damage.apply(&round.sent));
        super::replies(&damage.apply(&round.replies));
    });
}

#[test]
fn a_hidden_rejection_never_doubles_or_reorders_a_write() {
    check(2000, vec(any::<u8>(), 0..40), |actions| super::rejections(&actions));
}

fn round() -> impl Strategy<Value = Round> {
    let rarely = || option::weighted(0.1, damage(TOKENS));
    let causes = select(&[MigrationCause::Switchover, MigrationCause::Failover]);
    let around =
        (bool::weighted(0.17), option::weighted(0.25, any::<Index>()), option::weighted(0.25, causes));
    // Damage before the encoding reaches the words, and damage after it reaches the frames.
    let forms = vec((rarely(), bool::weighted(0.2)), 4);
    (select(&EXCHANGES), forms, rarely(), rarely(), around).prop_map(|input| {
        let ((commands, replies), forms, to_requests, to_replies, (pauses, delayed_from, migration)) = input;
        let apply = |damage: Option<Damage>, bytes: &[u8]| damage.map_or(bytes.into(), |it| it.apply(bytes));
        let encoded = commands.split(';').zip(forms).flat_map(|(command, (damage, is_inline))| {
            let text = apply(damage, command.as_bytes());
            if is_inline { [&text[..], b"\r\n"].concat() } else { request(&text) }
        });
        let sent = apply(to_requests, &Vec::from_iter(encoded));
        let replies = apply(to_replies, replies.replace('|', "\r\n").as_bytes());
        Round { sent, replies, pauses, delayed_from, migration }
    })
}
