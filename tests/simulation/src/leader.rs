//! The holder of the lease. The controller's own [`Pass`] decides what it does, from a cache and a snapshot.
//!
//! This file stands in only for the I/O. It turns each action into calls, and makes them one at a time between the
//! others' turns, so that any call can fail, come late or be the leader's last. It also models the loop that applies
//! the StatefulSets, and a person who steps in when the status has asked for one long enough.

use std::collections::VecDeque;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use rolecall_api::memory;
use rolecall_api::memory::Grant;
use rolecall_api::names::{Component, Key};
use rolecall_api::stored::membership::Membership;
use rolecall_controller::plan::outcomes::Applied;
use rolecall_controller::plan::pass::{
    PASS_INTERVAL, Pass, PassAction, PassInput, PassMemory, STEADY_INTERVAL,
};
use rolecall_controller::plan::recovery::{RecoveryBlocker, RecoveryStep};
use rolecall_controller::plan::resize::ResizeAttempt;
use rolecall_controller::plan::rollout::{
    RolloutPacer, RolloutSlots, RolloutStep, Workload, Workloads, pods_to_list, size_to_apply,
};
use rolecall_controller::plan::{resize, settings};

use crate::api::{Cache, Set, container};
use crate::sentinel::Watch;
use crate::switchover::Driver;
use crate::tally::Event;
use crate::world::{MACHINES, Time, World};

const LEASE: Time = 10_000;
const RESIZE_TIMEOUT: Duration = Duration::from_secs(15);
const PERSON_COMES_AFTER: Time = 20_000;

pub struct Leader {
    pub machine: usize,
    renewed_at: Time,
    cache: Cache,
    memory: PassMemory,
    slots: RolloutSlots,
    pass: Option<(PassInput, Pass)>,
    calls: VecDeque<Call>,
    next_pass_at: Time,
    /// After a steady pass the leader rests until then, unless an object changes.
    rests_until: Option<Time>,
    /// A rollout's handover from this master is under way.
    hands_over_from: Option<usize>,
    /// The apply loop takes the number of Redis pods from here, if the spec is still the one that it was planned for.
    planned: Option<(usize, [Set; 2])>,
    needs_a_person_since: Option<Time>,
    /// The checks use the term of the master that the Sentinels named in the latest snapshot.
    evidence: Option<u32>,
    /// The checks use the master's ordinal and its pod's uid as of the latest rollout plan.
    planned_around: Option<(usize, u32)>,
    /// The trace shows these two only when they change.
    blocker: Option<RecoveryBlocker>,
    rollout_step: Option<RolloutStep>,
}

/// One request to the API server or to a member.
#[derive(Debug)]
enum Call {
    Apply([Set; 2], usize),
    Maxmemory(usize, u64),
    Resize(usize, resize::ResizeStep),
    /// This is an action that takes one call. It comes with the master of its pass.
    Whole(PassAction, Option<usize>),
}

impl World {
    pub fn lead(&mut self) {
        let Some(mut leader) = self.leader.take().or_else(|| self.take_lease()) else { return };
        if self.reaches_api(leader.machine) {
            leader.renewed_at = self.now;
        } else if self.now - leader.renewed_at > LEASE {
            self.drop_driver(Driver::Leader(leader.machine));
            return self.say(format_args!("leader {} loses the lease", leader.machine));
        }
        if leader.pass.is_none() && leader.calls.is_empty() {
            self.begin_pass(&mut leader);
        }
        loop {
            while leader.calls.is_empty() && leader.pass.is_some() {
                self.take_action(&mut leader);
            }
            let Some(call) = leader.calls.pop_front() else { break };
            let is_done = self.attempt(&leader, &call);
            self.conclude_call(&mut leader, &call, is_done);
            if self.is_leaders_last_action() {
                return self.kill_proxy(leader.machine);
            }
            if self.chance(10) {
                break;
            }
        }
        self.leader = Some(leader);
    }

    fn take_lease(&mut self) -> Option<Leader> {
        let machine = self.rng.usize(..MACHINES);
        (self.reaches_api(machine) && self.proxies[machine].is_some() && self.chance(40)).then(|| Leader {
            machine,
            renewed_at: self.now,
            cache: Cache::new(&self.api),
            memory: PassMemory { pacer: RolloutPacer::default(), master_seen_at: self.instant() },
            slots: RolloutSlots::new(1),
            pass: None,
            calls: VecDeque::new(),
            next_pass_at: 0,
            rests_until: None,
            hands_over_from: None,
            planned: None,
            needs_a_person_since: None,
            evidence: None,
            planned_around: None,
            blocker: None,
            rollout_step: None,
        })
    }

    fn begin_pass(&mut self, leader: &mut Leader) {
        let me = leader.machine;
        if self.reaches_api(me) && self.faults.stale_until <= self.now {
            if leader.cache.api.version != self.api.version {
                leader.rests_until = leader.rests_until.and(Some(0));
            }
            leader.cache.follow(&self.api);
        }
        if leader.next_pass_at.max(leader.rests_until.unwrap_or(0)) > self.now || !self.is_time_to_look() {
            return;
        }
        if leader.rests_until.take().is_some() {
            leader.memory.master_seen_at = self.instant();
        }
        let drives_switchover = self.switchovers.iter().any(|it| it.driver == Some(Driver::Leader(me)));
        if let Some(from) = leader.hands_over_from.take_if(|_| !drives_switchover) {
            let has_failed = self.servers[from].as_ref().is_some_and(|it| it.is_master());
            leader.memory.pacer.conclude_handover(has_failed.then(String::new), self.instant());
        }
        let membership = Membership::example(leader.cache.api.listed as u8);
        let workloads = leader.apply().then(|| workloads(&leader.cache, membership.clone()));
        let input = PassInput {
            key: Key::example(),
            objects: leader.cache.objects.clone(),
            record: leader.cache.api.record.0.clone(),
            snapshot: self.snapshot(me, membership.redis.len()),
            membership,
            topology: self.topology(me),
            applied: Some(Applied {
                generation: leader.cache.api.generation,
                workloads,
                has_default_aof: false,
                problem: None,
            }),
            overlaps_switchover: self.switchovers.iter().any(|it| it.occupies(me)),
            drives_switchover,
            taken_at: self.timestamp(),
        };
        let pass = Pass::new(&input);
        if input.overlaps_switchover && !pass.is_limited {
            self.check_recovery_during_switchover();
        }
        leader.evidence = self.term_named_in(&input.snapshot);
        leader.pass = Some((input, pass));
        // Recovery decides here, at the instant of the snapshot, which is when its choice can be checked.
        self.take_action(leader);
        self.review_recovery(leader);
    }

    /// Asks the pass for its next action, and queues the calls that it takes.
    fn take_action(&mut self, leader: &mut Leader) {
        let Some((input, pass)) = &mut leader.pass else { return };
        let Some(action) = pass.next(input, &mut leader.memory, &mut leader.slots, self.instant()) else {
            leader.next_pass_at = self.now + PASS_INTERVAL.as_millis() as Time;
            leader.rests_until =
                pass.is_steady.then(|| leader.next_pass_at + STEADY_INTERVAL.as_millis() as Time);
            leader.pass = None;
            return;
        };
        let (PassInput { key, snapshot, .. }, api) = (&*input, &leader.cache.api);
        let master = pass.master_ordinal();
        match action {
            PassAction::Bootstrap => unreachable!("there is no external master"),
            PassAction::Configure { master } => {
                pass.refusals.redis = vec![Some(Vec::new()); snapshot.servers.len()];
                for (ordinal, server) in snapshot.answering().filter(|_| self.scenario.resizes) {
                    let settings = settings::of_server(input, master, ordinal);
                    let bytes = settings
                        .map(|it| memory::maxmemory(&it.0))
                        .filter(|it| *it != server.usage.maxmemory);
                    leader.calls.extend(bytes.map(|bytes| Call::Maxmemory(ordinal, bytes)));
                }
            }
            PassAction::Publish => {
                let Some(plan) = pass.progress.as_ref().map(|it| &it.plan) else { return };
                leader.planned = Some((plan.sizes[0], api.wanted));
                leader.planned_around = master.and_then(|it| {
                    Some((it, api.pod(Component::Redis, it).filter(|pod| !pod.is_terminating)?.uid))
                });
                if leader.rollout_step.replace(plan.next) != Some(plan.next) {
                    self.say(format_args!("leader {}: {plan:?}", leader.machine));
                }
            }
            PassAction::Resize(resizes) => {
                for resize in resizes {
                    let (_, ordinal) = key.member(resize.pod.metadata.name.as_ref().unwrap()).unwrap();
                    match &resize.step {
                        resize::ResizeStep::Refuse
                        | resize::ResizeStep::Wait(..)
                        | resize::ResizeStep::RollOut => continue,
                        resize::ResizeStep::Request(attempt) => {
                            self.check_resize_request(ordinal, limit_of(attempt), snapshot, master)
                        }
                        resize::ResizeStep::Record(_) | resize::ResizeStep::Finish => {}
                    }
                    leader.calls.push_back(Call::Resize(ordinal, resize.step));
                }
            }
            PassAction::Replace { .. } => {}
            PassAction::ServeSwitchover if !api.asks_for_switchover => {}
            action => leader.calls.push_back(Call::Whole(action, master)),
        }
    }

    /// Checks the master that recovery has chosen, and lets a person step in where it cannot choose.
    fn review_recovery(&mut self, leader: &mut Leader) {
        let Some((input, pass)) = leader.pass.as_ref().filter(|(_, pass)| !pass.is_limited) else { return };
        let person_comes = !self.has_faults()
            && leader.needs_a_person_since.is_some_and(|at| self.now - at > PERSON_COMES_AFTER);
        match pass.master {
            Ok(_) => leader.needs_a_person_since = None,
            Err(RecoveryBlocker::TwoMasters(named, other_master)) if person_comes => {
                self.demote_as_a_person(other_master, named)
            }
            Err(_) if person_comes => {
                let chosen = Some(self.choose_as_a_person(&input.snapshot));
                self.api.version += u64::from(std::mem::replace(&mut self.api.chosen, chosen) != chosen);
            }
            Err(
                RecoveryBlocker::Ambiguous(_)
                | RecoveryBlocker::ScaledAway(_)
                | RecoveryBlocker::TwoMasters(..),
            ) => _ = leader.needs_a_person_since.get_or_insert(self.now),
            // A choice from a stale record comes to nothing, since its first step is to write that record.
            Err(RecoveryBlocker::Promoting(ordinal))
                if leader.cache.api.record.1 == self.api.record.1 && leader.cache.api.chosen.is_none() =>
            {
                self.check_choice(ordinal, leader.evidence)
            }
            Err(_) => {}
        }
        if leader.blocker.as_ref() != pass.master.as_ref().err() {
            leader.blocker = pass.master.clone().err();
            self.say(format_args!("leader {}: {:?}", leader.machine, pass.master));
        }
    }

    /// A call that fails may have had its effect all the same.
    fn attempt(&mut self, leader: &Leader, call: &Call) -> bool {
        let fails = self.faults.failing_until > self.now && self.chance(40);
        if fails {
            self.tally.count(Event::FailedCall);
        }
        let is_done = (!fails || self.chance(50)) && self.call(leader, call).is_some();
        if is_done
            && matches!(
                call,
                Call::Whole(PassAction::Recover(_) | PassAction::Repair(RecoveryStep::Record(_)), _)
            )
        {
            self.ledger.witnessed.extend(leader.evidence);
        }
        self.say(format_args!(
            "leader {} {}: {call:?}",
            leader.machine,
            if is_done { "does" } else { "fails" }
        ));
        is_done && !fails
    }

    fn conclude_call(&self, leader: &mut Leader, call: &Call, is_done: bool) {
        let (Call::Whole(action, master), Some((_, pass))) = (call, &mut leader.pass) else { return };
        match *action {
            PassAction::Restart(component, ordinal) => {
                if is_done {
                    let (name, uid) = leader.cache.identity(component, ordinal);
                    leader.memory.pacer.note_restart(&name, uid);
                }
                leader.memory.pacer.conclude(None, self.instant());
            }
            PassAction::HandOver { .. } => leader.hands_over_from = *master,
            _ if !is_done => pass.note_failure(action),
            _ => {}
        }
    }

    fn call(
        &mut self,
        Leader { machine, cache, planned_around, memory, .. }: &Leader,
        call: &Call,
    ) -> Option<()> {
        let (me, api) = (*machine, self.reaches_api(*machine).then_some(()));
        match *call {
            Call::Apply(sets, listed) => {
                api?;
                if sets[0].size < self.api.sets[0].size {
                    self.tally.count(Event::ScaleDown);
                    self.note_scale_down(sets[0].size, *planned_around);
                }
                (self.api.sets, self.api.listed, self.api.version) = (sets, listed, self.api.version + 1);
            }
            Call::Maxmemory(ordinal, bytes) => {
                self.dial_redis(me, ordinal).ok()?;
                self.server(ordinal).maxmemory = bytes;
            }
            Call::Resize(ordinal, ref step) => api.and_then(|()| self.resize(cache, ordinal, step))?,
            Call::Whole(PassAction::Recover(ref step) | PassAction::Repair(ref step), _) => {
                self.recover(me, cache, step)?
            }
            Call::Whole(PassAction::ForgetChoice, _) => {
                api?;
                (self.api.chosen, self.api.version) = (None, self.api.version + 1);
            }
            Call::Whole(PassAction::Restart(component, ordinal), _) => {
                let (name, uid) = cache.identity(component, ordinal);
                memory.pacer.check_restart(&name, &uid).ok()?;
                api.and_then(|()| self.compare(self.api.lives() == cache.api.lives()))?;
                self.tally.count(Event::Restart);
                self.check_restart(component, ordinal);
                self.api.delete_pod(component, ordinal);
            }
            Call::Whole(PassAction::HandOver { to }, from) => {
                self.begin_switchover(Driver::Leader(me), from?, Some(to))
            }
            Call::Whole(PassAction::ServeSwitchover, from) => {
                api.and_then(|()| self.compare(self.api.asks_for_switchover))?;
                (self.api.asks_for_switchover, self.api.version) = (false, self.api.version + 1);
                self.begin_switchover(Driver::Leader(me), from?, None);
            }
            Call::Whole(ref action, _) => unreachable!("{action:?} is not one call"),
        }
        Some(())
    }

    fn recover(&mut self, me: usize, cache: &Cache, step: &RecoveryStep) -> Option<()> {
        let (now, api) = (self.now, self.reaches_api(me).then_some(()));
        match *step {
            RecoveryStep::Record(ref record) => {
                api.and_then(|()| self.compare(self.api.record.1 == cache.api.record.1))?;
                self.api.version += 1;
                self.api.record = (record.clone(), self.api.version);
            }
            RecoveryStep::Promote { server } => {
                let has_followed = self
                    .dial_redis(me, server)
                    .ok()?
                    .link
                    .as_ref()
                    .is_some_and(|it| it.quiet_since.is_some());
                self.tell_to_follow(me, server, None).then(|| self.accept_losses(server))?;
                if cache.api.chosen.is_some() {
                    self.tally.count(Event::PersonChose);
                }
                if cache.api.record.0.size > 0 {
                    self.tally.count(if has_followed { Event::Rescue } else { Event::ColdStart });
                }
            }
            RecoveryStep::Follow { server, master } => {
                self.tell_to_follow(me, server, Some(master)).then_some(())?
            }
            RecoveryStep::Forget { sentinel, .. } => {
                self.dial_sentinel(me, sentinel).ok()?;
                self.sentinels[sentinel].watch.take()?;
            }
            RecoveryStep::Monitor { sentinel, master, epoch }
            | RecoveryStep::Reset { sentinel, master, epoch } => {
                let removes_first = matches!(step, RecoveryStep::Reset { .. });
                self.dial_sentinel(me, sentinel).ok().filter(|it| removes_first || it.watch.is_none())?;
                self.sentinels[sentinel].watch = Some(Watch::new(master, 0, now));
                self.sentinels[sentinel].hear_hello(Some((sentinel + 1) % MACHINES), master, epoch, now);
                self.note_named(master, epoch);
            }
            RecoveryStep::Tune { .. } => unreachable!("no setting changes"),
        }
        Some(())
    }

    fn resize(&mut self, cache: &Cache, ordinal: usize, step: &resize::ResizeStep) -> Option<()> {
        let mut pod = self.api.pod(Component::Redis, ordinal)?.clone();
        self.compare(cache.api.pod(Component::Redis, ordinal)?.version == pod.version)?;
        match step.clone() {
            resize::ResizeStep::Record(attempt) => {
                if attempt.abandoned.is_some() {
                    self.tally.count(Event::AbandonedResize);
                }
                pod.attempt = Some(attempt);
            }
            resize::ResizeStep::Request(attempt) => {
                pod.limit = Some(limit_of(&attempt));
                pod.attempt = Some(ResizeAttempt { accepted_at: Some(self.timestamp()), ..attempt });
            }
            _ => (pod.attempt, pod.template) = (None, cache.api.sets[0].template),
        }
        self.api.change_pod(Component::Redis, ordinal, |place| *place = Some(pod));
        Some(())
    }

    /// The first half of a compare-and-swap.
    fn compare(&mut self, is_same: bool) -> Option<()> {
        if !is_same {
            self.tally.count(Event::Conflict);
        }
        is_same.then_some(())
    }

    fn timestamp(&self) -> Timestamp {
        Timestamp::UNIX_EPOCH + Duration::from_millis(self.now)
    }
}

impl Leader {
    /// Models the apply loop, and says whether the StatefulSets and the membership are as they should be for now.
    fn apply(&mut self) -> bool {
        let api = &self.cache.api;
        let planned = self.planned.filter(|(_, spec)| *spec == api.wanted).map(|(size, _)| size);
        let mut sets = api.wanted;
        sets[0].size = size_to_apply(sets[0].size, planned, Some(api.sets[0].size));
        let listed = pods_to_list(sets[0].size, api.listed, |it| api.pod(Component::Redis, it).is_some());
        let is_applied = (sets, listed) == (api.sets, api.listed);
        self.calls.extend((!is_applied).then_some(Call::Apply(sets, listed)));
        is_applied
    }
}

fn limit_of(attempt: &ResizeAttempt) -> u64 {
    attempt.to.get(Component::Redis.name(), "limits.memory").unwrap()
}

fn workloads(Cache { api, .. }: &Cache, membership: Membership) -> Workloads {
    let server = container(Component::Redis, api.sets[0].template.limit);
    Workloads {
        generation: api.generation,
        sets: [0, 1].map(|it| Workload {
            wanted: api.wanted[it].size,
            size: api.sets[it].size,
            revision: Some(api.sets[it].template.revision.to_string()),
            sizes_mark: api.sets[it].template.mark(),
            first_sizes: None,
            generation: None,
            is_behind: false,
        }),
        holds_master: false,
        maxmemory: memory::maxmemory(&memory::settings_of(&membership, &server)),
        limit: Grant::of(&server),
        resize_timeout: RESIZE_TIMEOUT,
        membership,
    }
}
