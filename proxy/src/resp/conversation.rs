//! Pairs the two directions of one connection, to know when nothing is in flight.

use super::command::Command;
use super::reply::{Frame, Replies};
use super::request::Requests;

#[derive(Debug, Default)]
pub struct Conversation {
    requests: Requests,
    replies: Replies,
    unanswered: u64,
    in_transaction: bool,
    unpaired: bool,
}

impl Conversation {
    /// Accounts for bytes on their way to the server.
    pub fn send(&mut self, mut bytes: &[u8]) {
        while let Some(command) = self.requests.next(&mut bytes) {
            self.count_command(command);
        }
    }

    /// Like [`Self::send`], but stops once [`Self::may_stop_sending`]. Returns the bytes taken.
    pub fn send_until_stop(&mut self, bytes: &[u8]) -> usize {
        let mut rest = bytes;
        while !self.may_stop_sending()
            && let Some(command) = self.requests.next(&mut rest)
        {
            self.count_command(command);
        }
        bytes.len() - rest.len()
    }

    /// Accounts for bytes on their way to the client.
    pub fn receive(&mut self, mut bytes: &[u8]) {
        while let Some(frame) = self.replies.next(&mut bytes) {
            self.count_frame(frame);
        }
    }

    /// How many of the client's next bytes may pass unseen.
    pub fn request_body_left(&self) -> u64 {
        self.requests.body_left()
    }

    /// How many of the server's next bytes may pass unseen.
    pub fn reply_body_left(&self) -> u64 {
        self.replies.body_left()
    }

    /// `count` is at most [`Self::request_body_left`].
    pub fn send_unseen(&mut self, count: usize) {
        if let Some(command) = self.requests.skip(count as u64) {
            self.count_command(command);
        }
    }

    /// `count` is at most [`Self::reply_body_left`].
    pub fn receive_unseen(&mut self, count: usize) {
        if let Some(frame) = self.replies.skip(count as u64) {
            self.count_frame(frame);
        }
    }

    /// Replies cannot be matched to commands, now or later, so it is never known to be quiet.
    pub fn is_opaque(&self) -> bool {
        self.unpaired || self.requests.is_lost() || self.replies.is_lost()
    }

    /// Every command sent is whole and has its whole reply.
    pub fn is_quiet(&self) -> bool {
        self.unanswered == 0 && self.requests.is_between() && self.replies.is_between() && !self.is_opaque()
    }

    /// Sending no more would cut no command and no transaction in half.
    pub fn may_stop_sending(&self) -> bool {
        self.requests.is_between() && !self.in_transaction && !self.is_opaque()
    }

    fn count_command(&mut self, command: Command) {
        match command {
            Command::Empty => return,
            Command::Ordinary => {}
            Command::BeginsTransaction => self.in_transaction = true,
            Command::EndsTransaction => self.in_transaction = false,
            Command::BreaksPairing => self.unpaired = true,
            Command::StartsReplication => self.replies.give_up(),
        }
        self.unanswered += 1;
    }

    fn count_frame(&mut self, frame: Frame) {
        match (frame, self.unanswered) {
            (Frame::Push, _) => {}
            (Frame::Reply, 0) => self.unpaired = true,
            (Frame::Reply, _) => self.unanswered -= 1,
        }
    }
}
