//! A [`SharedConnection`] remembers whose commands are in flight, in order, and so whose each reply is. It does no I/O.
//!
//! | From | When | To |
//! |---|---|---|
//! | `Opening` | The login and the replication barrier succeed | `Open` |
//! | `Opening` | Either fails | `Backoff` |
//! | `Open` | A client stalls it, a write fails or its server hands over | `Retired` |
//! | `Open`, `Retired` | It breaks, its last client leaves or its server loses its role | `Closed` |

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::task::Waker;
use std::time::Instant;

use slab::Slab;

use super::inbox::Inbox;
use crate::budget::MemoryBudget;
use crate::resp::{MAX_SHARED_PIPELINE, ReplyFramer, ShareableBatch};

/// This is under the smallest `client-query-buffer-limit`, at which Redis would close the connection.
const MAX_UNANSWERED_BYTES: usize = 960 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum SharedStage {
    #[default]
    Opening,
    Open,
    /// The connection takes no more commands, and answers those that it has.
    Retired,
    Closed,
    /// The connection could not be opened, and no other is tried for a while.
    Backoff {
        until: Instant,
    },
}

#[derive(Default)]
pub(super) struct SharedConnection {
    pub stage: SharedStage,
    /// The I/O task has yet to write these commands.
    pub outgoing: Vec<u8>,
    /// Clients have added to them this many times since the last write.
    pub offers: usize,
    pub io_waker: Option<Waker>,
    pub local_address: Option<SocketAddr>,
    slots: Slab<Slot>,
    in_flight: VecDeque<InFlightBatch>,
    unanswered_bytes: usize,
    replies: ReplyFramer,
    budget: MemoryBudget,
    is_stalled: bool,
}

#[derive(Default)]
pub(super) struct Slot {
    inbox: Inbox,
    /// This many replies have not wholly reached the inbox.
    owed: usize,
    pub waker: Option<Waker>,
    state: SlotState,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum SlotState {
    #[default]
    Present,
    /// The client kept others waiting, and gets nothing more.
    CutOff,
    /// The client has left. Its slot stays taken until its replies have passed, so that they reach nobody else.
    Gone,
}

struct InFlightBatch {
    slot: usize,
    replies: usize,
    request_bytes: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum DeliveryError {
    /// The next reply's client has no room for it.
    Stalled,
    /// The server has said something that nobody asked for.
    Unexpected,
}

impl SharedConnection {
    pub(super) fn new(budget: MemoryBudget) -> Self {
        Self { budget, ..Self::default() }
    }

    pub(super) fn slots(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn slot(&mut self, slot: usize) -> &mut Slot {
        &mut self.slots[slot]
    }

    pub(super) fn take_slot(&mut self) -> usize {
        self.slots.insert(Slot::default())
    }

    pub(super) fn release_slot(&mut self, slot: usize) {
        match self.slots[slot].owed {
            0 => _ = self.slots.remove(slot),
            owed => self.slots[slot] = Slot { owed, state: SlotState::Gone, ..Slot::default() },
        }
        if self.is_stalled || self.slots.is_empty() {
            self.wake_io_task();
        }
    }

    /// Takes the shareable commands at the front of `bytes`.
    #[inline]
    pub(super) fn offer(&mut self, slot: usize, bytes: &[u8]) -> ShareableBatch {
        let batch = ShareableBatch::at_front_of(bytes, MAX_SHARED_PIPELINE - self.slots[slot].owed);
        if self.stage != SharedStage::Open || self.unanswered_bytes + batch.bytes > MAX_UNANSWERED_BYTES {
            return ShareableBatch { is_last: true, ..ShareableBatch::default() };
        }
        if batch.commands > 0 {
            self.outgoing.extend_from_slice(&bytes[..batch.bytes]);
            let (replies, request_bytes) = (batch.commands, batch.bytes);
            self.in_flight.push_back(InFlightBatch { slot, replies, request_bytes });
            self.slots[slot].owed += replies;
            self.unanswered_bytes += request_bytes;
            self.offers += 1;
            self.wake_io_task();
        }
        batch
    }

    /// Hands the server's bytes to their clients, and leaves in `bytes` what it could not.
    pub(super) fn deliver(&mut self, bytes: &mut &[u8]) -> Result<(), DeliveryError> {
        self.is_stalled = false;
        while !bytes.is_empty() {
            let batch = self.in_flight.front_mut().ok_or(DeliveryError::Unexpected)?;
            let slot = &mut self.slots[batch.slot];
            if !slot.inbox.has_room(&self.budget) {
                self.is_stalled = true;
                return Err(DeliveryError::Stalled);
            }
            let before = *bytes;
            let count = self.replies.take_replies(bytes, batch.replies).ok_or(DeliveryError::Unexpected)?;
            (batch.replies, slot.owed) = (batch.replies - count, slot.owed - count);
            match slot.state {
                SlotState::Present => {
                    slot.inbox.push(&before[..before.len() - bytes.len()]);
                    slot.wake();
                }
                SlotState::Gone if slot.owed == 0 => _ = self.slots.remove(batch.slot),
                SlotState::Gone | SlotState::CutOff => {}
            }
            if batch.replies == 0 {
                self.unanswered_bytes -= batch.request_bytes;
                self.in_flight.pop_front();
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn take_replies(&mut self, slot: usize) -> Option<Vec<u8>> {
        let chunk = self.slots[slot].inbox.pop()?;
        if self.is_stalled {
            self.wake_io_task();
        }
        Some(chunk)
    }

    /// Says whether another client's reply is behind the one that is being delivered.
    pub(super) fn keeps_others_waiting(&self) -> bool {
        let mut slots = self.in_flight.iter().map(|batch| batch.slot);
        let first = slots.next();
        slots.any(|slot| Some(slot) != first && self.slots[slot].state == SlotState::Present)
    }

    /// Cuts off the client whose reply is being delivered.
    pub(super) fn cut_off_first(&mut self) {
        let slot = self.in_flight.front().map(|batch| &mut self.slots[batch.slot]);
        if let Some(slot) = slot.filter(|slot| slot.state == SlotState::Present) {
            (slot.state, slot.inbox) = (SlotState::CutOff, Inbox::default());
            slot.wake();
        }
    }

    pub(super) fn retire(&mut self) {
        if self.stage == SharedStage::Open {
            self.stage = SharedStage::Retired;
        }
    }

    pub(super) fn set_stage(&mut self, stage: SharedStage) {
        self.stage = stage;
        self.slots.iter().for_each(|(_, slot)| slot.wake());
    }

    /// One wake-up is enough, since the I/O task runs after every client that is ready in this turn.
    #[inline]
    fn wake_io_task(&mut self) {
        if let Some(io_waker) = self.io_waker.take() {
            io_waker.wake();
        }
    }
}

impl Slot {
    pub(super) fn is_cut_off(&self) -> bool {
        self.state == SlotState::CutOff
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

    fn open(budget: usize) -> SharedConnection {
        SharedConnection { stage: SharedStage::Open, ..SharedConnection::new(MemoryBudget::new(budget)) }
    }

    fn call(connection: &mut SharedConnection, slot: usize, commands: usize) {
        assert_eq!(connection.offer(slot, &encode(&["GET", "k"]).repeat(commands)).commands, commands);
    }

    fn all_of(connection: &mut SharedConnection, slot: usize) -> Vec<u8> {
        std::iter::from_fn(|| connection.take_replies(slot)).flatten().collect()
    }

    #[test]
    fn each_client_gets_its_own_replies_while_others_come_and_go() {
        for seed in 0..200 {
            let (mut random, mut connection) = (fastrand::Rng::with_seed(seed), open(1 << 20));
            let mut clients = [(); 4].map(|()| (connection.take_slot(), Vec::new()));
            let mut stream = Vec::new();
            for step in 0..60 {
                let (slot, expected) = &mut clients[random.usize(..4)];
                match random.u8(..8) {
                    0 => {
                        connection.release_slot(*slot);
                        (*slot, *expected) = (connection.take_slot(), Vec::new());
                    }
                    1..4 => {
                        let piece: Vec<_> = stream.drain(..random.usize(..=stream.len())).collect();
                        assert_eq!(connection.deliver(&mut &piece[..]), Ok(()));
                    }
                    _ => {
                        let replies = [format!(":{step}\r\n"), format!("*2\r\n$3\r\n>\r\n\r\n+{step}\r\n")];
                        let replies = &replies[random.usize(..2)..];
                        call(&mut connection, *slot, replies.len());
                        [&mut stream, expected]
                            .into_iter()
                            .for_each(|it| it.extend(replies.concat().bytes()));
                    }
                }
            }
            assert_eq!(connection.deliver(&mut &stream[..]), Ok(()));
            assert_eq!((connection.slots(), connection.unanswered_bytes), (4, 0), "{seed}");
            for (slot, expected) in clients {
                assert_eq!(all_of(&mut connection, slot), expected, "{seed}");
            }
        }
    }

    #[test]
    fn what_nobody_asked_for_reaches_nobody() {
        for (bytes, delivered) in [(">1\r\n+x\r\n", ""), ("?\r\n", ""), ("+OK\r\n-ERR\r\n", "+OK\r\n")] {
            let mut connection = open(0);
            let slot = connection.take_slot();
            call(&mut connection, slot, 1);
            assert_eq!(connection.deliver(&mut bytes.as_bytes()), Err(DeliveryError::Unexpected));
            assert_eq!(all_of(&mut connection, slot), delivered.as_bytes());
        }
    }

    #[test]
    fn a_client_that_does_not_read_pins_a_bounded_amount_and_can_be_cut_off() {
        for (budget, limit) in [(1 << 20, 1 << 20), (1 << 30, CLIENT_BYTES)] {
            let mut connection = open(budget);
            let (slow, other) = (connection.take_slot(), connection.take_slot());
            call(&mut connection, slow, 1);
            let mut chunks = (0..2 * limit / CHUNK).map(|_| [b'x'; CHUNK]);
            connection.deliver(&mut format!("${}\r\n", 2 * limit).as_bytes()).unwrap();
            let stuck = chunks
                .find(|chunk| connection.deliver(&mut &chunk[..]) == Err(DeliveryError::Stalled))
                .unwrap();
            assert!((limit..=limit + 2 * CHUNK).contains(&(2 * limit - chunks.size_hint().0 * CHUNK)));
            assert!(!connection.keeps_others_waiting());
            call(&mut connection, other, 1);
            assert!(connection.keeps_others_waiting());

            connection.cut_off_first();
            [stuck].into_iter().chain(chunks).for_each(|chunk| connection.deliver(&mut &chunk[..]).unwrap());
            connection.deliver(&mut &b"\r\n:1\r\n"[..]).unwrap();
            assert_eq!(
                (all_of(&mut connection, slow), all_of(&mut connection, other)),
                (vec![], b":1\r\n".into())
            );
        }
    }

    #[test]
    fn a_server_that_does_not_answer_is_sent_a_bounded_amount() {
        let (mut connection, command) = (open(0), encode(&["SET", "k", &"v".repeat(10_000)]));
        let turned_away = (0..200).find(|_| {
            let slot = connection.take_slot();
            connection.offer(slot, &command).is_last
        });
        assert_eq!(turned_away, Some(MAX_UNANSWERED_BYTES / command.len()));
    }
}
