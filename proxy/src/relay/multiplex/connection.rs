//! Whose commands are on a shared connection, in order, and so whose each reply is. No I/O.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::task::Waker;
use std::time::Instant;

use slab::Slab;

use super::inbox::Inbox;
use crate::relay::budget::Budget;
use crate::resp::{MAX_SHARED_PIPELINE, ReplyFramer, ShareableBatch};

/// Under the least `client-query-buffer-limit`, at which Redis would close the connection.
const MAX_UNANSWERED_BYTES: usize = 960 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Opening,
    Open,
    /// It takes no more commands, and answers those that it has.
    Retired,
    Closed,
    /// It could not be opened, and no other is tried for a while.
    Barred {
        until: Instant,
    },
}

pub(super) struct Trunk {
    pub stage: Stage,
    /// Commands that the pump has yet to take.
    pub outgoing: Vec<u8>,
    /// How many times a rider has added to them since the last write.
    pub offers: usize,
    pub pump: Option<Waker>,
    pub local_address: Option<SocketAddr>,
    seats: Slab<Seat>,
    tickets: VecDeque<Ticket>,
    unanswered_bytes: usize,
    replies: ReplyFramer,
    budget: Budget,
    is_stalled: bool,
}

#[derive(Default)]
pub(super) struct Seat {
    inbox: Inbox,
    /// Replies that have not all reached the inbox.
    owed: usize,
    pub waker: Option<Waker>,
    occupant: Occupant,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Occupant {
    #[default]
    Present,
    /// It kept others waiting, and gets nothing more.
    CutOff,
    /// The seat stays taken until its replies have passed, so that they reach nobody else.
    Gone,
}

struct Ticket {
    seat: usize,
    replies: usize,
    request_bytes: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Halt {
    /// The next reply's client has no room for it.
    Stalled,
    /// The server has said something that nobody asked for.
    Garbled,
}

impl Trunk {
    pub(super) fn new(budget: Budget) -> Self {
        Self {
            stage: Stage::Opening,
            outgoing: Vec::new(),
            offers: 0,
            pump: None,
            local_address: None,
            seats: Slab::new(),
            tickets: VecDeque::new(),
            unanswered_bytes: 0,
            replies: ReplyFramer::default(),
            budget,
            is_stalled: false,
        }
    }

    pub(super) fn seats(&self) -> usize {
        self.seats.len()
    }

    pub(super) fn seat(&mut self, seat: usize) -> &mut Seat {
        &mut self.seats[seat]
    }

    pub(super) fn take_seat(&mut self) -> usize {
        self.seats.insert(Seat::default())
    }

    pub(super) fn give_up_seat(&mut self, seat: usize) {
        match self.seats[seat].owed {
            0 => _ = self.seats.remove(seat),
            owed => self.seats[seat] = Seat { owed, occupant: Occupant::Gone, ..Seat::default() },
        }
        if self.is_stalled || self.seats.is_empty() {
            self.wake_pump();
        }
    }

    /// Takes the shareable commands at the front of `bytes`.
    #[inline]
    pub(super) fn offer(&mut self, seat: usize, bytes: &[u8]) -> ShareableBatch {
        let batch = ShareableBatch::at_front_of(bytes, MAX_SHARED_PIPELINE - self.seats[seat].owed);
        if self.stage != Stage::Open || self.unanswered_bytes + batch.bytes > MAX_UNANSWERED_BYTES {
            return ShareableBatch { is_last: true, ..ShareableBatch::default() };
        }
        if batch.commands > 0 {
            self.outgoing.extend_from_slice(&bytes[..batch.bytes]);
            self.tickets.push_back(Ticket { seat, replies: batch.commands, request_bytes: batch.bytes });
            self.seats[seat].owed += batch.commands;
            self.unanswered_bytes += batch.bytes;
            self.offers += 1;
            self.wake_pump();
        }
        batch
    }

    /// Hands the server's bytes to their clients, and leaves in `bytes` what it could not.
    pub(super) fn deliver(&mut self, bytes: &mut &[u8]) -> Result<(), Halt> {
        self.is_stalled = false;
        while !bytes.is_empty() {
            let ticket = self.tickets.front_mut().ok_or(Halt::Garbled)?;
            let seat = &mut self.seats[ticket.seat];
            if !seat.inbox.has_room(&self.budget) {
                self.is_stalled = true;
                return Err(Halt::Stalled);
            }
            let before = *bytes;
            let count = self.replies.take_replies(bytes, ticket.replies).ok_or(Halt::Garbled)?;
            (ticket.replies, seat.owed) = (ticket.replies - count, seat.owed - count);
            match seat.occupant {
                Occupant::Present => {
                    seat.inbox.push(&before[..before.len() - bytes.len()]);
                    seat.wake();
                }
                Occupant::Gone if seat.owed == 0 => _ = self.seats.remove(ticket.seat),
                Occupant::Gone | Occupant::CutOff => {}
            }
            if ticket.replies == 0 {
                self.unanswered_bytes -= ticket.request_bytes;
                self.tickets.pop_front();
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn take_replies(&mut self, seat: usize) -> Option<Vec<u8>> {
        let chunk = self.seats[seat].inbox.pop()?;
        if self.is_stalled {
            self.wake_pump();
        }
        Some(chunk)
    }

    /// Whether another client's reply is behind the one that is passing.
    pub(super) fn keeps_others_waiting(&self) -> bool {
        let mut seats = self.tickets.iter().map(|ticket| ticket.seat);
        let first = seats.next();
        seats.any(|seat| Some(seat) != first && self.seats[seat].occupant == Occupant::Present)
    }

    /// Of the client whose reply is passing.
    pub(super) fn cut_off_first(&mut self) {
        let seat = self.tickets.front().map(|ticket| &mut self.seats[ticket.seat]);
        if let Some(seat) = seat.filter(|seat| seat.occupant == Occupant::Present) {
            (seat.occupant, seat.inbox) = (Occupant::CutOff, Inbox::default());
            seat.wake();
        }
    }

    pub(super) fn retire(&mut self) {
        if self.stage == Stage::Open {
            self.stage = Stage::Retired;
        }
    }

    pub(super) fn announce(&mut self, stage: Stage) {
        self.stage = stage;
        self.seats.iter().for_each(|(_, seat)| seat.wake());
    }

    /// Once is enough: it runs after every client that is ready in this turn.
    #[inline]
    fn wake_pump(&mut self) {
        if let Some(pump) = self.pump.take() {
            pump.wake();
        }
    }
}

impl Seat {
    pub(super) fn is_cut_off(&self) -> bool {
        self.occupant == Occupant::CutOff
    }

    pub(super) fn is_owed_nothing(&self) -> bool {
        self.owed == 0 && !self.is_cut_off()
    }

    pub(super) fn take_inbox(&mut self) -> Inbox {
        std::mem::take(&mut self.inbox)
    }

    #[inline]
    fn wake(&self) {
        self.waker.iter().for_each(Waker::wake_by_ref);
    }
}

#[cfg(test)]
mod tests {
    use rolecall_redis::stream::CHUNK;

    use super::super::inbox::CLIENT_BYTES;
    use super::*;
    use crate::resp::encode;

    fn open(budget: usize) -> Trunk {
        Trunk { stage: Stage::Open, ..Trunk::new(Budget::new(budget)) }
    }

    fn ask(trunk: &mut Trunk, seat: usize, commands: usize) {
        assert_eq!(trunk.offer(seat, &encode(&["GET", "k"]).repeat(commands)).commands, commands);
    }

    fn all_of(trunk: &mut Trunk, seat: usize) -> Vec<u8> {
        std::iter::from_fn(|| trunk.take_replies(seat)).flatten().collect()
    }

    #[test]
    fn each_client_gets_its_own_replies_while_others_come_and_go() {
        for seed in 0..200 {
            let (mut random, mut trunk) = (fastrand::Rng::with_seed(seed), open(1 << 20));
            let mut clients = [(); 4].map(|()| (trunk.take_seat(), Vec::new()));
            let mut stream = Vec::new();
            for step in 0..60 {
                let (seat, expected) = &mut clients[random.usize(..4)];
                match random.u8(..8) {
                    0 => {
                        trunk.give_up_seat(*seat);
                        (*seat, *expected) = (trunk.take_seat(), Vec::new());
                    }
                    1..4 => {
                        let piece: Vec<_> = stream.drain(..random.usize(..=stream.len())).collect();
                        assert_eq!(trunk.deliver(&mut &piece[..]), Ok(()));
                    }
                    _ => {
                        let replies = [format!(":{step}\r\n"), format!("*2\r\n$3\r\n>\r\n\r\n+{step}\r\n")];
                        let replies = &replies[random.usize(..2)..];
                        ask(&mut trunk, *seat, replies.len());
                        [&mut stream, expected]
                            .into_iter()
                            .for_each(|it| it.extend(replies.concat().bytes()));
                    }
                }
            }
            assert_eq!(trunk.deliver(&mut &stream[..]), Ok(()));
            assert_eq!((trunk.seats(), trunk.unanswered_bytes), (4, 0), "{seed}");
            for (seat, expected) in clients {
                assert_eq!(all_of(&mut trunk, seat), expected, "{seed}");
            }
        }
    }

    #[test]
    fn what_nobody_asked_for_reaches_nobody() {
        for (bytes, delivered) in [(">1\r\n+x\r\n", ""), ("?\r\n", ""), ("+OK\r\n-ERR\r\n", "+OK\r\n")] {
            let mut trunk = open(0);
            let seat = trunk.take_seat();
            ask(&mut trunk, seat, 1);
            assert_eq!(trunk.deliver(&mut bytes.as_bytes()), Err(Halt::Garbled));
            assert_eq!(all_of(&mut trunk, seat), delivered.as_bytes());
        }
    }

    #[test]
    fn a_client_that_does_not_read_pins_a_bounded_amount_and_can_be_cut_off() {
        for (budget, most) in [(1 << 20, 1 << 20), (1 << 30, CLIENT_BYTES)] {
            let mut trunk = open(budget);
            let (deaf, other) = (trunk.take_seat(), trunk.take_seat());
            ask(&mut trunk, deaf, 1);
            let mut chunks = (0..2 * most / CHUNK).map(|_| [b'x'; CHUNK]);
            trunk.deliver(&mut format!("${}\r\n", 2 * most).as_bytes()).unwrap();
            let stuck = chunks.find(|chunk| trunk.deliver(&mut &chunk[..]) == Err(Halt::Stalled)).unwrap();
            assert!((most..=most + 2 * CHUNK).contains(&(2 * most - chunks.size_hint().0 * CHUNK)));
            assert!(!trunk.keeps_others_waiting());
            ask(&mut trunk, other, 1);
            assert!(trunk.keeps_others_waiting());

            trunk.cut_off_first();
            [stuck].into_iter().chain(chunks).for_each(|chunk| trunk.deliver(&mut &chunk[..]).unwrap());
            trunk.deliver(&mut &b"\r\n:1\r\n"[..]).unwrap();
            assert_eq!((all_of(&mut trunk, deaf), all_of(&mut trunk, other)), (vec![], b":1\r\n".into()));
        }
    }

    #[test]
    fn a_server_that_does_not_answer_is_sent_a_bounded_amount() {
        let (mut trunk, command) = (open(0), encode(&["SET", "k", &"v".repeat(10_000)]));
        let turned_away = (0..200).find(|_| {
            let seat = trunk.take_seat();
            trunk.offer(seat, &command).is_last
        });
        assert_eq!(turned_away, Some(MAX_UNANSWERED_BYTES / command.len()));
    }
}
