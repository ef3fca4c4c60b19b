//! Checks the promises, with knowledge that no part of rolecall has.

use std::collections::{BTreeMap, BTreeSet};

use rolecall_api::names::Component;
use rolecall_redis::run_id::RunId;
use rolecall_servers::snapshot::TopologySnapshot;

use crate::api::DATA_BYTES;
use crate::faults::Storage;
use crate::redis::{Data, Log, Server};
use crate::sentinel::DOWN_AFTER;
use crate::tally::Event;
use crate::world::{FAST_FAILOVER, MACHINES, MAX_PODS, Time, World, ordinal_at};

/// Until then, the target of an aborted switchover may not be a replica again.
const AFTER_AN_ABORT: Time = 20_000;
/// Clients get an error after that.
const HOLD_TIMEOUT: Time = 15_000;
/// In a healthy instance, each proxy sends a held reply at least this often.
const ACKNOWLEDGES_WITHIN: Time = 3000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Breach {
    /// A write went to a server that only claims to be master.
    WriteToAClaimant,
    /// A write went through a proxy that has been cut off with a deposed master for longer than down-after.
    DoomedWrite,
    PlannedWorkLostAWrite,
    /// No pod has a write whose held reply was sent, or a master acknowledged another without having it.
    AcknowledgedWriteLost,
    /// The new master lacks writes that every pod once had, or a later master's, and another pod still has them.
    LesserNodeWon,
    TwoPodsDown,
    RestartedTheMaster,
    /// Recovery acted in full during a switchover, although no server had crashed or stopped.
    MistookASwitchover,
    HandedToAStoppingPod,
    /// Clients waited too long, although the new master, the Sentinels and the switchover's driver were all well.
    HeldTooLong,
    LimitBelowMaxmemory,
    LimitBelowTheData,
    /// A person had to step in although nothing crashed, or had to demote a master that no person promoted.
    NeededAPerson,
    NeverConverges,
    NeverSilent,
    Panicked,
}

#[derive(Default)]
pub struct Ledger {
    pub breach: Option<Breach>,
    /// This holds the term of each write, by its number.
    terms: Vec<u32>,
    last_write_at: Time,
    /// This is the log up to the latest write whose held reply was sent.
    acknowledged: Log,
    /// Each proxy last sent a held reply at this time.
    acknowledged_at: [Time; MACHINES],
    /// Every pod has had these writes at one time.
    everywhere: Vec<usize>,
    /// These are the terms of the masters that a Sentinel has named, by epoch and ordinal.
    named: BTreeMap<(u64, usize), u32>,
    /// A leader has seen these terms named, while it could write that down.
    pub witnessed: BTreeSet<u32>,
    pub aborted_at: Option<Time>,
    /// This is the target of a switchover that nobody has written to yet, and since when.
    pub awaits_a_write: Option<(usize, Time)>,
    is_excused: bool,
    may_be_ambiguous: bool,
    /// By ordinal, this is the process that the leader saw as it last asked for a lower limit.
    seen_at_resize: [Option<RunId>; MAX_PODS],
    /// Each machine last reached another at this time.
    in_touch_at: [Time; MACHINES],
}

impl World {
    pub fn write(&mut self, proxy: usize, probed_at: Time, ordinal: usize) {
        let (number, server) = (self.ledger.terms.len(), self.servers[ordinal].as_ref().unwrap());
        let (is_stray, lacks_writes, term) =
            (server.is_stray, server.data.writes.len() < number, server.data.term);
        let is_deposed = self.ledger.terms.last().is_some_and(|latest| *latest > term);
        let is_long_cut_off = probed_at > self.ledger.in_touch_at[proxy] + DOWN_AFTER;
        self.expect(!is_stray, Breach::WriteToAClaimant);
        self.expect(!(is_deposed && is_long_cut_off), Breach::DoomedWrite);
        let is_acknowledged_at_once = !self.scenario.holds_replies();
        self.expect(
            !(self.is_planned() && is_acknowledged_at_once && lacks_writes),
            Breach::PlannedWorkLostAWrite,
        );
        let last_write_at = std::mem::replace(&mut self.ledger.last_write_at, self.now);
        if self.ledger.terms.last().is_some_and(|last| *last < term)
            && self.now - last_write_at <= FAST_FAILOVER
        {
            self.tally.count(Event::FastMasterChange);
        }
        self.ledger.terms.push(term);
        self.ledger.awaits_a_write = None;
        self.tally.count(Event::Write);
        self.server(ordinal).write(number);
    }

    /// Takes the master's log up to the write whose reply the proxy sends.
    pub fn acknowledge(&mut self, proxy: usize, log: Log) {
        self.tally.count(Event::Acknowledgement);
        self.ledger.acknowledged_at[proxy] = self.now;
        if !self.ledger.acknowledged.starts_with(&log) {
            self.expect_no_loss(log.starts_with(&self.ledger.acknowledged));
            self.ledger.acknowledged = log;
        }
    }

    pub fn check_acknowledged_writes(&mut self) {
        let is_kept =
            self.ledger.acknowledged.is_empty() || (0..MAX_PODS).any(|it| self.has_acknowledged_writes(it));
        self.expect_no_loss(is_kept);
    }

    pub fn has_acknowledged_writes(&self, ordinal: usize) -> bool {
        self.data_of(ordinal).is_some_and(|it| it.writes.starts_with(&self.ledger.acknowledged))
    }

    pub fn note_who_is_in_touch(&mut self) {
        for machine in 0..MACHINES {
            if (1..MACHINES).any(|step| self.reaches(machine, machine + step)) {
                self.ledger.in_touch_at[machine] = self.now;
            }
        }
    }

    pub fn check_hold(&mut self) {
        let Some((target, since)) = self.ledger.awaits_a_write else { return };
        let is_well = self.servers[target].as_ref().is_some_and(Server::is_master)
            && (0..MACHINES).all(|it| self.is_ready(Component::Sentinel, it));
        self.ledger.awaits_a_write.take_if(|_| !is_well);
        self.expect(!(is_well && self.is_planned() && self.now - since > HOLD_TIMEOUT), Breach::HeldTooLong);
    }

    /// Without crashes, a pod that has just been stopped is the only way for the Sentinels' master to be gone.
    pub fn check_recovery_during_switchover(&mut self) {
        let is_whole =
            |it: usize| self.servers[it].as_ref().is_some_and(|it| it.is_master() || it.follows().is_some());
        let is_watched = self.sentinels.iter().any(|it| it.is_running && it.watch.is_some());
        let is_mistake = self.is_planned() && is_watched && (0..self.api.listed).all(is_whole);
        self.expect(!is_mistake, Breach::MistookASwitchover);
    }

    pub fn check_target(&mut self, ordinal: usize) {
        self.expect(!self.is_stopping(ordinal), Breach::HandedToAStoppingPod);
    }

    pub fn note_what_all_have(&mut self) {
        let members = &self.servers[..self.api.listed];
        let Some(master) = members.iter().flatten().find(|it| it.is_master()).map(|it| &it.data) else {
            return;
        };
        let shared = |it: &Option<Server>| {
            it.as_ref().filter(|it| it.data.term == master.term).map(|it| it.data.writes.len())
        };
        if let Some(count) = members.iter().map(shared).min().flatten() {
            self.ledger.everywhere = master.writes[..count].to_vec();
        }
    }

    pub fn note_named(&mut self, ordinal: usize, epoch: u64) {
        let Some(server) = &mut self.servers[ordinal] else { return };
        server.is_stray = false;
        self.ledger.named.entry((epoch, ordinal)).or_insert(server.data.term);
    }

    /// Returns the term that the Sentinels with the highest epoch name, if they agree.
    pub fn term_named_in(&self, snapshot: &TopologySnapshot) -> Option<u32> {
        let words = || snapshot.views().map(|watch| (watch.epoch, ordinal_at(watch.master)));
        let latest = words().max().filter(|latest| words().all(|it| it.0 < latest.0 || it == *latest))?;
        self.ledger.named.get(&latest).copied()
    }

    /// A master stops even if its switchover was aborted, and no replica is in sync again. Without a volume and held
    /// replies, its last writes are then gone. With a volume, they may be impossible to rank against the target's.
    pub fn note_stop(&mut self, ordinal: usize) {
        let is_after_abort = self.ledger.aborted_at.is_some_and(|at| self.now - at < AFTER_AN_ABORT);
        if is_after_abort && self.server(ordinal).is_master() && self.replicas_of(ordinal).next().is_none() {
            match self.scenario.storage {
                Storage::EmptyDir if !self.scenario.holds_replies() => self.excuse(),
                Storage::EmptyDir => {}
                Storage::Snapshots | Storage::Log => self.ledger.may_be_ambiguous = true,
            }
        }
    }

    /// The size is applied some time after it was planned. Somebody may delete the master's pod meanwhile.
    pub fn note_scale_down(&mut self, size: usize, planned_around: Option<(usize, u32)>) {
        let Some((master, uid)) = planned_around.filter(|(master, _)| *master < size) else { return };
        if self.api.pod(Component::Redis, master).is_none_or(|pod| pod.uid != uid || pod.is_terminating) {
            self.excuse();
        }
    }

    /// Checks any promotion, whoever made it.
    pub fn check_promotion(&mut self, ordinal: usize) {
        self.expect(!self.is_lesser(ordinal, |_, _| false), Breach::LesserNodeWon);
        self.accept_losses(ordinal);
    }

    /// The controller must also pass over no later master's writes, which Sentinel may. That takes a
    /// Sentinel that has told it of that master, now or earlier.
    pub fn check_choice(&mut self, ordinal: usize, evidence: Option<u32>) {
        let is_known = |term| evidence == Some(term) || self.ledger.witnessed.contains(&term);
        let is_later = |other: &Data, chosen: &Data| {
            other.writes.last() > chosen.writes.last()
                && (other.writes.last().map(|it| self.ledger.terms[*it]))
                    .is_some_and(|term| term > chosen.term && is_known(term))
        };
        self.expect(!self.is_lesser(ordinal, is_later), Breach::LesserNodeWon);
    }

    /// What the new master lacks is gone for good.
    pub fn accept_losses(&mut self, ordinal: usize) {
        let kept = self.data_of(ordinal).map_or(0, |data| self.share_of_everywhere(data));
        self.ledger.everywhere.truncate(kept);
    }

    pub fn check_restart(&mut self, component: Component, ordinal: usize) {
        if !self.is_planned() || !self.is_ready(component, ordinal) {
            return;
        }
        // The target of an aborted switchover says that it is master too, but has had no write.
        let is_master = component == Component::Redis
            && self.servers[ordinal]
                .as_ref()
                .is_some_and(|it| it.is_master() && self.ledger.terms.last() == Some(&it.data.term));
        let is_down = |it: usize| {
            self.api.pod(component, it).is_none_or(|pod| pod.is_terminating)
                || !self.is_in_sync(component, it)
        };
        let is_any_down =
            (0..self.api.sets[component as usize].size.min(self.api.wanted[component as usize].size))
                .any(|it| it != ordinal && is_down(it));
        self.expect(!is_any_down, Breach::TwoPodsDown);
        self.expect(!is_master, Breach::RestartedTheMaster);
    }

    /// Checks only a process that the leader saw. One that starts meanwhile goes by its old limit.
    pub fn check_limit(&mut self, ordinal: usize, limit: u64) {
        let was_seen = |it: &&Server| self.ledger.seen_at_resize[ordinal].as_ref() == Some(&it.run_id);
        let fits = self.servers[ordinal]
            .as_ref()
            .filter(was_seen)
            .is_none_or(|it| (1..=limit).contains(&it.maxmemory));
        self.expect(fits, Breach::LimitBelowMaxmemory);
    }

    pub fn check_resize_request(
        &mut self,
        ordinal: usize,
        limit: u64,
        snapshot: &TopologySnapshot,
        master: Option<usize>,
    ) {
        let pod = |it| self.api.pod(Component::Redis, it);
        if pod(ordinal).is_none_or(|it| it.limit <= Some(limit)) {
            return;
        }
        // A master that was made with too little memory cannot have that much data.
        let has_data = !self.ledger.terms.is_empty()
            && master.and_then(pod).is_none_or(|it| it.status.limit >= Some(DATA_BYTES));
        self.ledger.seen_at_resize[ordinal] = snapshot.server(ordinal).map(|it| it.run_id.clone());
        self.expect(limit >= DATA_BYTES || !has_data, Breach::LimitBelowTheData);
    }

    /// Does what the runbook says for a replica that was promoted by hand and that Sentinel does not know.
    pub fn demote_as_a_person(&mut self, other_master: usize, master: usize) {
        let is_stray = self.servers[other_master].as_ref().is_some_and(|it| it.is_stray);
        self.expect(is_stray, Breach::NeededAPerson);
        self.tally.count(Event::PersonChose);
        self.tell_to_follow(other_master, other_master, Some(master));
    }

    pub fn choose_as_a_person(&mut self, snapshot: &TopologySnapshot) -> usize {
        self.expect(!self.is_planned() || self.ledger.may_be_ambiguous, Breach::NeededAPerson);
        let latest = |ordinal: &usize| self.data_of(*ordinal).map(|data| data.writes.last().copied());
        snapshot.answering().map(|(ordinal, _)| ordinal).max_by_key(latest).unwrap_or_default()
    }

    pub fn has_converged(&self) -> bool {
        let leads_to = |it: usize| self.proxies[it].as_ref()?.master.as_ref();
        let Some(target) = leads_to(0) else { return false };
        let master = ordinal_at(target.address);
        let takes_writes =
            |it: &Server| it.run_id == target.run_id && it.is_master() && it.handover.is_none();
        let names = |it: usize| self.sentinels[it].watch.as_ref().map(|watch| watch.named());
        let is_as_wanted = |component: Component, ordinal| {
            let wanted = self.api.wanted[component as usize];
            match self.api.pod(component, ordinal) {
                Some(pod) => {
                    (pod.template, pod.status.limit) == (wanted.template, wanted.template.limit)
                        && (pod.status.is_ready
                            && !pod.is_terminating
                            && pod.attempt.is_none()
                            && ordinal < wanted.size)
                }
                None => ordinal >= wanted.size,
            }
        };
        let acknowledges = |at: &Time| self.now - at < ACKNOWLEDGES_WITHIN;
        self.servers[master].as_ref().is_some_and(takes_writes)
            && (!self.scenario.holds_replies() || self.ledger.acknowledged_at.iter().all(acknowledges))
            && (0..MACHINES).all(|it| leads_to(it) == Some(target) && names(it) == Some(master))
            && self.replicas_of(master).count() + 1 == self.api.wanted[0].size
            && Component::BOTH
                .into_iter()
                .all(|component| (0..MAX_PODS).all(|it| is_as_wanted(component, it)))
    }

    fn is_planned(&self) -> bool {
        self.scenario.is_planned && !self.ledger.is_excused
    }

    fn expect_no_loss(&mut self, is_kept: bool) {
        self.expect(is_kept || self.ledger.is_excused, Breach::AcknowledgedWriteLost);
    }

    fn excuse(&mut self) {
        let checks_losses = self.scenario.is_planned || self.scenario.holds_replies();
        if checks_losses && !self.ledger.is_excused {
            self.say(format_args!("EXCUSED"));
            self.tally.count(Event::Excused);
            self.ledger.is_excused = true;
        }
    }

    fn is_in_sync(&self, component: Component, ordinal: usize) -> bool {
        match component {
            Component::Redis => {
                self.servers[ordinal].as_ref().is_some_and(|it| it.is_master() || it.is_linked())
            }
            Component::Sentinel => self.is_ready(component, ordinal),
        }
    }

    fn is_lesser(&self, ordinal: usize, is_better: impl Fn(&Data, &Data) -> bool) -> bool {
        let chosen = self.data_of(ordinal).unwrap();
        // Scaling a pod away gives up what only its volume has.
        let members = (0..self.api.listed).filter(|it| !self.api.record.0.is_newcomer(*it));
        let mut others = members.filter_map(|it| self.data_of(it));
        others.any(|other| {
            self.share_of_everywhere(other) > self.share_of_everywhere(chosen) || is_better(other, chosen)
        })
    }

    fn share_of_everywhere(&self, data: &Data) -> usize {
        data.writes.iter().zip(&self.ledger.everywhere).take_while(|(one, other)| one == other).count()
    }

    /// Returns the data that the server has, or would start with.
    fn data_of(&self, ordinal: usize) -> Option<&Data> {
        self.servers[ordinal].as_ref().map(|it| &it.data).or(self.disks[ordinal].as_ref().map(|it| &it.data))
    }

    fn expect(&mut self, holds: bool, otherwise: Breach) {
        if !holds && self.ledger.breach.is_none() {
            self.say(format_args!("BREACH {otherwise:?}"));
            self.ledger.breach = Some(otherwise);
        }
    }
}
