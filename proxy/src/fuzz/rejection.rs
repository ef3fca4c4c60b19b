//! Puts a [`ProtocolState`] that hides rejections between a client and a model server that rejects commands at will.

use std::collections::VecDeque;

use super::migration::request;
use crate::routing::ProxyPort;
use crate::session::{ProtocolState, Rejected};

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    /// Running it twice does no harm.
    Read,
    Write,
    /// It writes, and may then answer with any error.
    Script,
}

const COMMANDS: [(&str, Effect); 14] = [
    ("GET k", Effect::Read),
    ("SCAN 0", Effect::Read),
    ("EVAL_RO x 0", Effect::Read),
    ("INCR n", Effect::Write),
    ("SET k a-value-that-is-longer-than-the-head-of-a-frame", Effect::Write),
    ("BLPOP q 0", Effect::Write),
    ("SELECT 1", Effect::Write),
    ("MULTI", Effect::Write),
    ("EXEC", Effect::Write),
    ("WATCH k", Effect::Write),
    ("WAIT 1 0", Effect::Write),
    ("CLIENT CACHING yes", Effect::Write),
    ("EVALSHA x 0", Effect::Script),
    ("MODULE.WRITE k", Effect::Script),
];

#[derive(Default)]
struct Model {
    protocol: ProtocolState,
    /// These are all the client's commands, in order.
    commands: Vec<(Vec<u8>, Effect)>,
    unsent: VecDeque<u8>,
    /// The server has received this many bytes, starting with the command at `next`.
    unread: usize,
    next: usize,
    undelivered: VecDeque<u8>,
    /// This is the latest reply to each command.
    replies: Vec<String>,
    last_write: Option<usize>,
    to_client: Vec<u8>,
}

/// Checks that no write runs twice or out of order, and that the client gets the last reply to each command, in order.
/// The input's first byte chooses the port, and each later byte is one action.
pub fn rejections(input: &[u8]) {
    let [port, actions @ ..] = input else { return };
    let (port, mut model) =
        (if port % 2 == 0 { ProxyPort::Master } else { ProxyPort::Read }, Model::default());
    model.protocol.hide_rejections(port);
    for action in actions {
        let number = usize::from(action / 4);
        match action % 4 {
            0 => model.write(number, port),
            1 => model.send(1 + number),
            2 => _ = model.answer(number),
            _ if number == 0 => model.release(),
            _ => model.deliver(number),
        }
        model.settle();
    }
    while !model.unsent.is_empty() || model.unread > 0 || !model.undelivered.is_empty() {
        model.send(usize::MAX);
        while model.answer(0) {}
        model.deliver(usize::MAX);
        model.settle();
    }
    assert_eq!(String::from_utf8(model.to_client).unwrap(), model.replies.concat());
    assert!(model.protocol.is_quiet() && model.replies.len() == model.commands.len());
}

impl Model {
    fn write(&mut self, choice: usize, port: ProxyPort) {
        let (command, effect) = COMMANDS[choice % COMMANDS.len()];
        // A replica runs no script or module command that writes.
        let effect = if port == ProxyPort::Read && effect == Effect::Script { Effect::Read } else { effect };
        self.unsent.extend(request(command.as_bytes()));
        self.commands.push((request(command.as_bytes()), effect));
    }

    fn send(&mut self, count: usize) {
        let chunk = Vec::from_iter(self.unsent.drain(..count.min(self.unsent.len())));
        self.protocol.send(&chunk);
        self.unread += chunk.len();
    }

    /// Has the server answer its next command, and says whether it had a whole one.
    fn answer(&mut self, choice: usize) -> bool {
        let index = self.next;
        let Some((command, effect)) = self.commands.get(index).filter(|it| it.0.len() <= self.unread) else {
            return false;
        };
        (self.next, self.unread) = (index + 1, self.unread - command.len());
        let (reply, has_run) = match choice % 8 {
            0 => (format!(":{index}\r\n"), true),
            1 => (format!("-LOST {index}\r\n"), true),
            2 => ("$12\r\n-LOADING x\r\n\r\n".into(), true),
            3 => ("*1\r\n-READONLY x\r\n".into(), true),
            4 => (format!("-READONLY {index}\r\n"), false),
            5 => (format!("-MASTERDOWN {index}\r\n"), false),
            _ => (format!("-LOADING {index}\r\n"), false),
        };
        if *effect == Effect::Script || (has_run && *effect == Effect::Write) {
            assert!(self.last_write.replace(index) < Some(index), "a write ran twice or out of order");
        }
        self.undelivered.extend(reply.as_bytes());
        self.replies.truncate(index);
        self.replies.push(reply);
        true
    }

    fn deliver(&mut self, count: usize) {
        let chunk = Vec::from_iter(self.undelivered.drain(..count.min(self.undelivered.len())));
        self.to_client.extend_from_slice(&self.protocol.filter(&chunk));
    }

    /// The relay may stop waiting for more rejections at any moment.
    fn release(&mut self) {
        if self.protocol.is_withholding() {
            self.to_client.extend(self.protocol.release_withheld());
        }
    }

    /// Decides on the withheld replies, as the relay does.
    fn settle(&mut self) {
        match self.protocol.is_withholding().then(|| self.protocol.rejected()) {
            None | Some(Rejected::SoFar) => {}
            Some(Rejected::MustRelease) => self.release(),
            Some(Rejected::All(commands)) => {
                let first = self.protocol.replies_received() as usize;
                let unanswered = self.commands[first..self.next].iter().flat_map(|(command, _)| command);
                assert!(unanswered.eq(commands) && self.unread == 0 && self.undelivered.is_empty());
                commands.iter().rev().for_each(|byte| self.unsent.push_front(*byte));
                self.next = first;
                self.protocol.rewind();
            }
        }
    }
}
