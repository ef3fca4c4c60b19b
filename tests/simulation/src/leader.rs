//! The holder of the lease. It decides from a cache, and acts one call at a time, between others' turns.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use rolecall_api::memory;
use rolecall_api::memory::Grant;
use rolecall_api::names::{Component, Key};
use rolecall_api::stored::membership::Membership;
use rolecall_controller::plan::recovery::{Obstacle, Situation};
use rolecall_controller::plan::resize::Attempt;
use rolecall_controller::plan::rollout::{Next, Progress, Roller, Sight, Turns, Workload, Workloads};
use rolecall_controller::plan::{pod_memory, recovery, resize, settings};
use rolecall_servers::snapshot::TopologySnapshot;

use crate::api::{Cache, Set, container};
use crate::sentinel::{DOWN_AFTER, Watch};
use crate::switchover::Driver;
use crate::tally::Event;
use crate::world::{MACHINES, Time, World};

const LEASE: Time = 10_000;
const REST: Time = 2000;
const RESIZE_TIMEOUT: Duration = Duration::from_secs(15);
const PERSON_COMES_AFTER: Time = 20_000;

pub struct Leader {
    pub machine: usize,
    renewed_at: Time,
    cache: Cache,
    actions: VecDeque<Action>,
    rests_until: Time,
    master_seen_at: Time,
    asks_since: Option<Time>,
    obstacle: Option<Obstacle>,
    /// For the checks: the term of the master that the Sentinels named in its latest snapshot.
    evidence: Option<u32>,
    /// For the checks: the uid of the master's pod, when it last planned.
    planned_around: Option<(usize, u32)>,
    roller: Roller,
    turns: Turns,
    /// For the trace.
    step: Option<Next>,
    /// The Redis pods' number, and the spec that it was planned for.
    planned: Option<(usize, [Set; 2])>,
}

#[derive(Debug)]
enum Action {
    /// Says whether the rest of the plan needs it.
    Heal(recovery::Step, bool),
    Apply([Set; 2], usize),
    Maxmemory(usize, u64),
    Resize(usize, resize::Step),
    Restart(Component, usize),
    HandOver(usize, usize),
    /// That a person has asked for, from that master if there is one.
    Switchover(Option<usize>),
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
        if leader.actions.is_empty() {
            self.pass(&mut leader);
        }
        while let Some(action) = leader.actions.pop_front() {
            let is_done = self.attempt(&leader, &action);
            leader.conclude(&action, is_done, self.instant());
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
            actions: VecDeque::new(),
            rests_until: 0,
            master_seen_at: self.now,
            asks_since: None,
            obstacle: None,
            evidence: None,
            planned_around: None,
            roller: Roller::default(),
            turns: Turns::new(1),
            step: None,
            planned: None,
        })
    }

    fn pass(&mut self, leader: &mut Leader) {
        if self.reaches_api(leader.machine) && self.faults.stale_until <= self.now {
            if leader.cache.api.version != self.api.version {
                leader.rests_until = 0;
            }
            leader.cache.follow(&self.api);
        }
        if leader.rests_until > self.now
            || self.switchovers.iter().any(|it| it.occupies(leader.machine, self.now))
            || !self.is_time_to_look()
        {
            return;
        }
        let (membership, is_applied) = (Membership::example(leader.cache.api.listed as u8), leader.apply());
        let snapshot = self.snapshot(leader.machine, membership.redis.len());
        let master = self.heal(leader, &membership, &snapshot);
        leader.configure(&membership, &snapshot, master);
        let is_done = is_applied && self.roll(leader, membership, &snapshot, master);
        if leader.cache.api.asks_for_switchover {
            leader.actions.push_back(Action::Switchover(master));
        }
        if is_done && master.is_some() && leader.actions.is_empty() {
            leader.rests_until = self.now + REST;
        }
    }

    fn heal(
        &mut self,
        leader: &mut Leader,
        membership: &Membership,
        snapshot: &TopologySnapshot,
    ) -> Option<usize> {
        let down_for = snapshot.views().filter_map(|(_, watch)| watch.down_for).min();
        let died_at = down_for.map(|time| self.now.saturating_sub(time.as_millis() as Time + DOWN_AFTER));
        leader.master_seen_at = leader.master_seen_at.min(died_at.unwrap_or(self.now));
        let person_comes =
            !self.has_faults() && leader.asks_since.is_some_and(|at| self.now - at > PERSON_COMES_AFTER);

        let situation = Situation {
            membership,
            snapshot,
            record: &leader.cache.api.record.0,
            may_hold_data: &vec![true; snapshot.servers.len()],
            masterless_for: Duration::from_millis(self.now - leader.master_seen_at),
            chosen: (person_comes && !matches!(leader.obstacle, Some(Obstacle::TwoMasters(..))))
                .then(|| self.choose_as_a_person(snapshot)),
        };
        let plan = recovery::plan(&situation);
        leader.evidence = self.term_named_in(snapshot);
        match plan.master {
            Ok(_) => (leader.master_seen_at, leader.asks_since) = (self.now, None),
            Err(Obstacle::TwoMasters(named, rival)) if person_comes => self.demote_as_a_person(rival, named),
            Err(Obstacle::Ambiguous(_) | Obstacle::ScaledAway(_) | Obstacle::TwoMasters(..)) => {
                _ = leader.asks_since.get_or_insert(self.now)
            }
            // A choice from a stale record comes to nothing, since its first step is to write that record.
            Err(Obstacle::Promoting(ordinal))
                if !person_comes && leader.cache.api.record.1 == self.api.record.1 =>
            {
                self.check_choice(ordinal, leader.evidence)
            }
            Err(_) => {}
        }
        if leader.obstacle.as_ref() != plan.master.as_ref().err() {
            leader.obstacle = plan.master.clone().err();
            self.say(format_args!("leader {}: {:?}", leader.machine, plan.master));
        }
        if person_comes && plan.steps.iter().any(|it| matches!(it, recovery::Step::Promote { .. })) {
            self.tally.count(Event::PersonChose);
        }
        leader.actions.extend(plan.steps.into_iter().map(|step| Action::Heal(step, true)));
        leader.actions.extend(plan.upkeep.into_iter().map(|step| Action::Heal(step, false)));
        plan.master.ok()
    }

    /// Says whether there is nothing to do.
    fn roll(
        &mut self,
        leader: &mut Leader,
        membership: Membership,
        snapshot: &TopologySnapshot,
        master: Option<usize>,
    ) -> bool {
        let (Cache { api, objects }, key) = (&leader.cache, Key::example());
        let sight = Sight {
            key: &key,
            workloads: &workloads(&leader.cache, membership),
            objects,
            snapshot,
            topology: &self.topology(leader.machine),
            master,
            has_had_master: api.record.0.ordinal.is_some(),
            refusals: &vec![Some(Vec::new()); snapshot.servers.len()],
            now: self.timestamp(),
        };
        let progress = leader.roller.decide(&sight, &mut leader.turns, self.instant());
        let Some(Progress { plan, resizes, .. }) = progress else { return false };
        leader.planned = Some((plan.sizes[0], api.wanted));
        leader.planned_around = master
            .and_then(|it| Some((it, api.pod(Component::Redis, it).filter(|pod| !pod.is_terminating)?.uid)));
        if leader.step.replace(plan.next) != Some(plan.next) {
            self.say(format_args!("leader {}: {plan:?}", leader.machine));
        }
        let is_done = plan.next == Next::Done && resizes.is_empty();
        for resize in resizes {
            let (_, ordinal) = key.member(resize.pod.metadata.name.as_ref().unwrap()).unwrap();
            match resize.step {
                resize::Step::Refuse | resize::Step::Wait(..) | resize::Step::RollOut => {}
                step => {
                    if let resize::Step::Request(attempt) = &step {
                        self.check_resize_request(ordinal, limit_of(attempt), snapshot, master);
                    }
                    leader.actions.push_back(Action::Resize(ordinal, step));
                }
            }
        }
        let action = match (leader.roller.due(self.instant()), master) {
            _ if api.asks_for_switchover => return is_done,
            (Some(Next::Restart(component, ordinal)), _) => Action::Restart(component, ordinal),
            (Some(Next::HandOver { to }), Some(from)) => Action::HandOver(from, to),
            _ => return is_done,
        };
        leader.actions.push_back(action);
        false
    }

    /// A call that fails may have had its effect all the same.
    fn attempt(&mut self, leader: &Leader, action: &Action) -> bool {
        let fails = self.faults.failing_until > self.now && self.chance(40);
        if fails {
            self.tally.count(Event::FailedCall);
        }
        let is_done = (!fails || self.chance(50)) && self.act(leader, action).is_some();
        if is_done && matches!(action, Action::Heal(_, true) | Action::Heal(recovery::Step::Record(_), _)) {
            self.ledger.witnessed.extend(leader.evidence);
        }
        self.say(format_args!(
            "leader {} {}: {action:?}",
            leader.machine,
            if is_done { "does" } else { "fails" }
        ));
        is_done && !fails
    }

    fn act(
        &mut self,
        Leader { machine: me, cache, planned_around, roller, .. }: &Leader,
        action: &Action,
    ) -> Option<()> {
        let (me, now, api) = (*me, self.now, self.reaches_api(*me).then_some(()));
        match *action {
            Action::Heal(recovery::Step::Record(ref record), _) => {
                api.and_then(|()| self.compare(self.api.record.1 == cache.api.record.1))?;
                self.api.version += 1;
                self.api.record = (record.clone(), self.api.version);
            }
            Action::Heal(recovery::Step::Promote { node }, _) => {
                let has_followed =
                    self.dial_redis(me, node).ok()?.link.as_ref().is_some_and(|it| it.quiet_since.is_some());
                self.tell_to_follow(me, node, None).then(|| self.accept_losses(node))?;
                if cache.api.record.0.size > 0 {
                    self.tally.count(if has_followed { Event::Rescue } else { Event::ColdStart });
                }
            }
            Action::Heal(recovery::Step::Follow { node, master }, _) => {
                self.tell_to_follow(me, node, Some(master)).then_some(())?
            }
            Action::Heal(recovery::Step::Forget { sentinel, .. }, _) => {
                self.dial_sentinel(me, sentinel).ok()?;
                self.sentinels[sentinel].watch.take()?;
            }
            Action::Heal(
                ref step @ (recovery::Step::Monitor { sentinel, master, epoch }
                | recovery::Step::Reset { sentinel, master, epoch }),
                _,
            ) => {
                let removes_first = matches!(step, recovery::Step::Reset { .. });
                self.dial_sentinel(me, sentinel).ok().filter(|it| removes_first || it.watch.is_none())?;
                self.sentinels[sentinel].watch = Some(Watch::new(master, 0, now));
                self.sentinels[sentinel].hear_hello(Some((sentinel + 1) % MACHINES), master, epoch, now);
                self.note_named(master, epoch);
            }
            Action::Heal(recovery::Step::Tune { .. }, _) => unreachable!("no setting changes"),
            Action::Apply(sets, listed) => {
                api?;
                if sets[0].size < self.api.sets[0].size {
                    self.tally.count(Event::ScaleDown);
                    self.note_scale_down(sets[0].size, *planned_around);
                }
                (self.api.sets, self.api.listed, self.api.version) = (sets, listed, self.api.version + 1);
            }
            Action::Maxmemory(ordinal, bytes) => {
                self.dial_redis(me, ordinal).ok()?;
                self.server(ordinal).maxmemory = bytes;
            }
            Action::Resize(ordinal, ref step) => api.and_then(|()| self.resize(cache, ordinal, step))?,
            Action::Restart(component, ordinal) => {
                let (name, uid) = cache.identity(component, ordinal);
                roller.vet_restart(&name, &uid).ok()?;
                api.and_then(|()| self.compare(self.api.lives() == cache.api.lives()))?;
                self.tally.count(Event::Restart);
                self.check_restart(component, ordinal);
                self.api.delete_pod(component, ordinal);
            }
            Action::HandOver(from, to) => self.begin_switchover(Driver::Leader(me), from, Some(to)),
            Action::Switchover(from) => {
                api.and_then(|()| self.compare(self.api.asks_for_switchover))?;
                (self.api.asks_for_switchover, self.api.version) = (false, self.api.version + 1);
                self.begin_switchover(Driver::Leader(me), from?, None);
            }
        }
        Some(())
    }

    fn resize(&mut self, cache: &Cache, ordinal: usize, step: &resize::Step) -> Option<()> {
        let mut pod = self.api.pod(Component::Redis, ordinal)?.clone();
        self.compare(cache.api.pod(Component::Redis, ordinal)?.version == pod.version)?;
        match step.clone() {
            resize::Step::Record(attempt) => {
                if attempt.abandoned.is_some() {
                    self.tally.count(Event::AbandonedResize);
                }
                pod.attempt = Some(attempt);
            }
            resize::Step::Request(attempt) => {
                pod.limit = Some(limit_of(&attempt));
                pod.attempt = Some(Attempt { accepted_at: Some(self.timestamp()), ..attempt });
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
    fn conclude(&mut self, action: &Action, is_done: bool, now: Instant) {
        match *action {
            Action::Heal(_, true) if !is_done => self.actions.retain(|it| !matches!(it, Action::Heal(..))),
            Action::Restart(component, ordinal) if is_done => {
                let (name, uid) = self.cache.identity(component, ordinal);
                self.roller.note_restart(&name, uid);
                self.roller.conclude(None, now);
            }
            Action::Restart(..) | Action::HandOver(..) => self.roller.conclude(None, now),
            _ => {}
        }
    }

    /// Says whether the StatefulSets and the membership are as they should be for now.
    fn apply(&mut self) -> bool {
        let api = &self.cache.api;
        let planned = self.planned.filter(|(_, spec)| *spec == api.wanted).map(|(size, _)| size);
        let mut sets = api.wanted;
        sets[0].size = sets[0].size.max(planned.unwrap_or(api.sets[0].size));
        let leaving = (sets[0].size..api.listed).rfind(|it| api.pod(Component::Redis, *it).is_some());
        let listed = leaving.map_or(sets[0].size, |last| last + 1);
        let is_applied = (sets, listed) == (api.sets, api.listed);
        self.actions.extend((!is_applied).then_some(Action::Apply(sets, listed)));
        is_applied
    }

    fn configure(&mut self, membership: &Membership, snapshot: &TopologySnapshot, master: Option<usize>) {
        let (Cache { api, objects }, key) = (&self.cache, Key::example());
        let Some(usage) = master.and_then(|it| snapshot.server(it)).map(|it| &it.usage) else { return };
        for (ordinal, node) in snapshot.answering().filter(|_| api.wanted[0].template.limit.is_some()) {
            let pod = objects
                .pod(&key, Component::Redis, ordinal)
                .filter(|it| it.metadata.deletion_timestamp.is_none());
            let Some((pod, own)) = pod.zip(pod.and_then(pod_memory::of_pod)) else { continue };
            let replica = (master != Some(ordinal)).then_some(&*node.usage);
            let grant = if replica.is_some() { own } else { pod_memory::within_replicas(own, &objects.pods) };
            let server = &pod.spec.as_ref().unwrap().containers[0];
            let bytes =
                memory::maxmemory(&settings::settings(membership, server, Some(grant), usage, replica).0);
            self.actions.extend((bytes != node.usage.maxmemory).then_some(Action::Maxmemory(ordinal, bytes)));
        }
    }
}

fn limit_of(attempt: &Attempt) -> u64 {
    attempt.to.get(Component::Redis.name(), "limits.memory").unwrap()
}

fn workloads(Cache { api, .. }: &Cache, membership: Membership) -> Workloads {
    let server = container(Component::Redis, api.sets[0].template.limit);
    Workloads {
        generation: 0,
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
