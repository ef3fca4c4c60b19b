//! Tests how the protocol state pairs commands with replies.

use fastrand::Rng;

use super::ProtocolState;
use crate::resp::tests::noise;

const SEEDS: u64 = 500;

#[test]
fn noise_gives_the_same_state_however_it_is_cut() {
    for seed in 0..SEEDS * 20 {
        let stream = noise(&mut Rng::with_seed(seed), 30);
        let (mut whole, mut cut) = (ProtocolState::default(), ProtocolState::default());
        whole.send(&stream);
        whole.receive(&stream);
        stream.chunks(1).for_each(|byte| cut.send(byte));
        stream.chunks(1).for_each(|byte| cut.receive(byte));
        assert_eq!(format!("{whole:?}"), format!("{cut:?}"), "seed {seed}");
    }
}

#[test]
fn the_shortcuts_agree_with_reading_byte_by_byte_even_on_damaged_frames() {
    for seed in 0..SEEDS * 20 {
        let mut rng = Rng::with_seed(seed);
        let mut stream =
            b"*2\r\n$3\r\nGET\r\n$10\r\n0123456789\r\n*1\r\n$5\r\nMULTI\r\n+OK\r\n$0\r\n\r\n".to_vec();
        let at = rng.usize(..stream.len());
        stream.splice(at..at + rng.usize(..2), noise(&mut rng, 2));
        let [whole, cut] = [stream.len(), 1].map(|size| {
            let mut protocol = ProtocolState::default();
            stream.chunks(size).for_each(|chunk| protocol.send(chunk));
            stream[4..].chunks(size).for_each(|chunk| protocol.receive(chunk));
            (protocol.sent, protocol.answered, protocol.is_opaque(), protocol.may_stop_sending())
        });
        assert_eq!(whole, cut, "seed {seed}");
    }
}

fn after(sent: &str, received: &str) -> ProtocolState {
    let mut protocol = ProtocolState::default();
    sent.as_bytes().chunks(1).for_each(|byte| protocol.send(byte));
    protocol.receive(received.as_bytes());
    protocol
}

#[test]
fn it_is_quiet_only_when_every_command_has_its_whole_reply() {
    for (sent, received, quiet) in [
        ("", "", true),
        ("\r\n \t\n*0\r\n*-1\r\n", "", true),
        ("PING\nSET a \"b c\"\r\n", "+PONG\r\n+OK\r\n", true),
        ("PING\r\nPING\r\n", "+PONG\r\n", false),
        ("PI", "", false),
        ("GET a\r\n", "$1\r\nb", false),
        ("GET a\r\n", ">2\r\n+invalidate\r\n_\r\n", false),
        ("GET a\r\n", ">2\r\n+invalidate\r\n_\r\n_\r\n", true),
        ("BLPOP a 1\r\n", "*-1\r\n", true),
        ("CLIENT LIST\r\nGET reply\r\nPUNSUBSCRIBEX\r\n", "+a\r\n+b\r\n-c\r\n", true),
    ] {
        let protocol = after(sent, received);
        assert_eq!(protocol.is_quiet(), quiet, "{sent:?} {received:?}");
        assert!(!protocol.is_opaque(), "{sent:?} {received:?}");
    }
}

#[test]
fn traffic_that_cannot_be_counted_is_opaque() {
    for (sent, received) in [
        ("monitor\r\n", ""),
        ("\"MONI\\x54OR\"\r\n", ""),
        ("MULTI\r\n*2\r\n$12\r\nPUnsubscribe\r\n$1\r\na\r\n", ""),
        ("*3\r\n$6\r\nCLIENT\r\n$5\r\nreply\r\n$3\r\noff\r\n", ""),
        ("  client   REPLY skip\n", ""),
        ("PSYNC ? -1\r\n", ""),
        ("\x16\x03\x01\0", ""),
        ("*1\r\n+PING\r\n", ""),
        ("*01\r\n", ""),
        ("*1\r\n$-1\r\n", ""),
        ("*1\r\n$99999999999999999999999\r\n", ""),
        ("", "-ERR max number of clients reached\r\n"),
        ("GET a\r\n", "$?\r\n"),
    ] {
        assert!(after(sent, received).is_opaque(), "{sent:?} {received:?}");
    }
}

#[test]
fn sending_stops_after_the_command_or_transaction_under_way() {
    assert_eq!(after("", "").send_until_stop(b"PING\r\n"), 0);
    assert_eq!(after("PI", "").send_until_stop(b"NG\r\nPING\r\n"), 4);
    assert_eq!(after("MULTI\r\n", "").send_until_stop(b"PING\r\nEXEC\r\nPING\r\n"), 12);
    assert_eq!(after("MONITOR\r\n", "").send_until_stop(b"PING\r\nPI"), 8);
}
