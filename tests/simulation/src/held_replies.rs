//! Models the task that holds a proxy's replies until the replicas have the writes. Its decisions are the real ones.
//!
//! A round reads the master's offset and then asks the replicas, and others may act between those steps. A reply that
//! is still held when the master changes is never sent, even in a switchover, where the real task would confirm it.

use std::time::Instant;

use rolecall_proxy::relay::decisions::{InSyncSet, Stall, Trouble};
use rolecall_proxy::routing::{ReplicationView, Routes, ServerRef};
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::info::{History, Position};
use rolecall_redis::run_id::RunId;

use crate::redis::Log;
use crate::tally::Event;
use crate::world::{World, ordinal_at};

/// The task is interrupted between the master's answer and the replicas' answers this often.
const YIELD_PERCENT: u8 = 15;
/// A replica that is linked has the write this often by the time that it is asked.
const PROMPT_PERCENT: u8 = 95;

#[derive(Default)]
pub struct HeldReplies {
    /// A stall asks for the Sentinels' backing.
    pub needs_probe: bool,
    view: Option<ReplicationView>,
    /// This has the master, and the count of the breaks in its history.
    term: Option<(RunId, u32)>,
    in_sync: InSyncSet,
    /// This is the master's log up to the latest write that no round covers yet.
    waiting: Option<Log>,
    round: Option<Round>,
}

struct Round {
    covers: Option<Log>,
    point: History,
    since: Instant,
    pending: Vec<ServerRef>,
    dropped: Vec<ServerRef>,
}

impl HeldReplies {
    pub fn see(&mut self, routes: &Routes, view: Option<ReplicationView>) {
        let term = view.as_ref().map(|view| (view.master.run_id.clone(), routes.history_breaks));
        if term != self.term {
            (self.term, self.waiting, self.round) = (term, None, None);
        }
        (self.view, self.needs_probe) = (view, false);
    }

    pub fn hold(&mut self, log: Log) {
        self.waiting = Some(log);
    }

    pub fn in_sync_count(&self) -> usize {
        self.in_sync.members().len()
    }

    /// A proxy that knows only the master has no replica to wait for.
    pub fn knows_a_replica(&self) -> bool {
        self.view.as_ref().is_some_and(|it| it.has_unpromotable_server || !it.candidates.is_empty())
    }

    fn give_up_round(&mut self) {
        let covers = self.round.take().and_then(|round| round.covers);
        self.waiting = self.waiting.take().or(covers);
    }
}

impl World {
    pub fn confirm_replies(&mut self, me: usize, held: &mut HeldReplies) {
        let Some(view) = held.view.clone() else { return };
        if held.in_sync.members().iter().any(|it| view.candidate(&it.run_id).is_none()) {
            held.give_up_round();
        }
        if held.round.is_none() {
            self.begin_round(me, held, &view);
            if self.chance(YIELD_PERCENT) {
                return;
            }
        }
        let Some(round) = &mut held.round else { return };
        for replica in std::mem::take(&mut round.pending) {
            let Some(trouble) = Trouble::of(&self.ask_replica(me, &replica), &round.point) else { continue };
            let stall = Stall { since: round.since, trouble };
            if view.backing.is_some_and(|backing| stall.allows_drop(backing)) {
                self.say(format_args!("proxy {me} drops {}: {trouble:?}", ordinal_at(replica.address)));
                self.tally.count(Event::ReplicaDropped);
                round.dropped.push(replica);
            } else {
                held.needs_probe = true;
                round.pending.push(replica);
            }
        }
        if round.pending.is_empty() {
            round.dropped.iter().for_each(|replica| held.in_sync.remove(replica, self.instant()));
            if !held.in_sync.is_enough(&view, self.scenario.durability, self.instant()) {
                held.needs_probe = true;
                held.give_up_round();
            } else if let Some(log) = held.round.take().and_then(|round| round.covers) {
                self.acknowledge(me, log);
            }
        }
    }

    fn begin_round(&mut self, me: usize, held: &mut HeldReplies, view: &ReplicationView) {
        let is_handover = self.switchovers.iter().any(|it| it.moves_clients_to(me, &view.master.run_id));
        held.in_sync.update(view, self.scenario.durability, is_handover, self.instant());
        match self.position_of(me, &view.master) {
            Ok(Position { history, .. }) if view.knows(&view.master, &history) => {
                held.round = Some(Round {
                    covers: held.waiting.take(),
                    point: history,
                    since: self.instant(),
                    pending: held.in_sync.members().to_vec(),
                    dropped: Vec::new(),
                });
            }
            _ => held.needs_probe = true,
        }
    }

    fn ask_replica(&mut self, me: usize, replica: &ServerRef) -> RedisResult<Position> {
        let ordinal = ordinal_at(replica.address);
        if self.servers[ordinal].as_ref().is_some_and(|it| it.is_linked()) && self.chance(PROMPT_PERCENT) {
            self.replicate(ordinal);
        }
        self.position_of(me, replica)
    }

    fn position_of(&self, me: usize, server: &ServerRef) -> RedisResult<Position> {
        let ordinal = ordinal_at(server.address);
        let found = self.dial_redis(self.proxy_source(me, ordinal), ordinal)?;
        (found.run_id == server.run_id).then(|| found.position()).ok_or(RedisError::Refused)
    }
}
