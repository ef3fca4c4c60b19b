//! The StatefulSet controller, the kubelets, and what the agent and the pre-stop hook do in a pod.

use rolecall_agent::{
    HandoverResult, HandoverStep, HandoverSteps, ReplicaFitness, ReplicaStep, awaits_successor,
    master_to_follow, stray_masters,
};
use rolecall_api::memory;
use rolecall_api::names::Component;
use rolecall_api::stored::membership::Membership;

use crate::api::{self, Pod, PodStatus};
use crate::faults::Storage;
use crate::redis::PRIORITY;
use crate::sentinel::Sentinel;
use crate::switchover::Driver;
use crate::tally::Event;
use crate::world::{MACHINES, MAX_PODS, Time, World, address, ordinal_at};

#[derive(Clone, Copy)]
pub struct Container {
    uid: u32,
    phase: Phase,
    status: PodStatus,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    StartsAt(Time),
    AwaitsSuccessor { until: Time },
    Running,
    PreStop { steps: HandoverSteps, step_started: Time },
    Stopped,
}

impl World {
    pub fn run_kubernetes(&mut self) {
        for component in Component::BOTH {
            for ordinal in 0..MAX_PODS {
                if self.faults.frozen_until <= self.now {
                    self.keep_size(component, ordinal);
                }
                if self.reaches_api(ordinal % MACHINES) {
                    self.sync_pod(component, ordinal);
                }
                if let Some(container) =
                    self.containers[component as usize][ordinal].filter(|_| self.is_on(ordinal % MACHINES))
                {
                    let phase = self.run_container(component, ordinal, container);
                    self.containers[component as usize][ordinal] = Some(Container { phase, ..container });
                }
            }
        }
    }

    pub fn kill_container(&mut self, component: Component, ordinal: usize) {
        let restarts_at = self.now + self.rng.u64(1000..6000);
        let Some(container) = &mut self.containers[component as usize][ordinal] else { return };
        container.phase = match container.phase {
            Phase::PreStop { .. } | Phase::Stopped => Phase::Stopped,
            Phase::StartsAt(at) => Phase::StartsAt(at),
            _ => Phase::StartsAt(restarts_at),
        };
        match component {
            Component::Redis => self.kill_redis(ordinal),
            Component::Sentinel => self.sentinels[ordinal].is_running = false,
        }
    }

    pub fn is_ready(&self, component: Component, ordinal: usize) -> bool {
        match component {
            Component::Redis => self.servers[ordinal]
                .as_ref()
                .is_some_and(|it| it.is_master() || (it.is_linked() && it.priority > 0)),
            Component::Sentinel => {
                self.sentinels[ordinal].is_running && self.sentinels[ordinal].watch.is_some()
            }
        }
    }

    pub fn is_stopping(&self, ordinal: usize) -> bool {
        self.containers[Component::Redis as usize][ordinal]
            .is_some_and(|it| matches!(it.phase, Phase::PreStop { .. }))
    }

    fn keep_size(&mut self, component: Component, ordinal: usize) {
        let api::Set { size, template } = self.api.sets[component as usize];
        match self.api.pod(component, ordinal) {
            None if ordinal < size => {
                let pod = Pod { uid: self.new_id(), template, limit: template.limit, ..Pod::default() };
                self.api.change_pod(component, ordinal, |place| *place = Some(pod));
            }
            Some(pod) if ordinal >= size && !pod.is_terminating => self.api.delete_pod(component, ordinal),
            _ => {}
        }
    }

    fn sync_pod(&mut self, component: Component, ordinal: usize) {
        let Some(&Pod { uid, template, limit, is_terminating, status, .. }) =
            self.api.pod(component, ordinal)
        else {
            return;
        };
        let mut container =
            self.containers[component as usize][ordinal].filter(|it| it.uid == uid).unwrap_or_else(|| {
                let at = if template.never_starts { Time::MAX } else { self.now + self.rng.u64(..2000) };
                Container {
                    uid,
                    phase: Phase::StartsAt(at),
                    status: PodStatus { limit, ..PodStatus::default() },
                }
            });
        match container.phase {
            Phase::Running if is_terminating => container.phase = self.begin_stopping(component, ordinal),
            Phase::PreStop { .. } => {}
            _ if is_terminating => return self.remove_pod(component, ordinal),
            Phase::AwaitsSuccessor { .. } | Phase::Running => container.status.has_run = true,
            _ => {}
        }
        container.status.is_ready = self.is_ready(component, ordinal);
        let wanted = limit.filter(|_| limit != container.status.limit);
        container.status.pending = wanted.zip(self.faults.no_room(self.now));
        if let Some(limit) = wanted.filter(|_| container.status.pending.is_none() && self.chance(50)) {
            container.status.limit = Some(limit);
            self.say(format_args!("redis {ordinal} gets the limit {limit}"));
            self.tally.count(Event::Resize);
            self.check_limit(ordinal, limit);
        }
        if container.status != status {
            self.api.change_pod(component, ordinal, |pod| {
                pod.iter_mut().for_each(|it| it.status = container.status)
            });
        }
        self.containers[component as usize][ordinal] = Some(container);
    }

    fn begin_stopping(&mut self, component: Component, ordinal: usize) -> Phase {
        self.say(format_args!("{} {ordinal} begins to stop", component.name()));
        if component == Component::Sentinel {
            self.sentinels[ordinal].is_running = false;
            return Phase::Stopped;
        }
        self.pre_stop(ordinal, HandoverSteps::new(self.instant()), self.now)
    }

    fn remove_pod(&mut self, component: Component, ordinal: usize) {
        self.api.change_pod(component, ordinal, |pod| *pod = None);
        self.containers[component as usize][ordinal] = None;
        match component {
            Component::Redis => {
                _ = self.disks[ordinal].take_if(|_| self.scenario.storage == Storage::EmptyDir)
            }
            Component::Sentinel => self.sentinels[ordinal] = Sentinel::default(),
        }
    }

    fn run_container(&mut self, component: Component, ordinal: usize, container: Container) -> Phase {
        match container.phase {
            Phase::StartsAt(at) if at <= self.now && component == Component::Sentinel => {
                self.sentinels[ordinal].start(self.now);
                Phase::Running
            }
            Phase::StartsAt(at) if at <= self.now => {
                let membership = Membership::example(1);
                let longest = membership.down_after() + membership.failover_allowance();
                Phase::AwaitsSuccessor { until: self.now + longest.as_millis() as Time }
            }
            Phase::AwaitsSuccessor { until } => {
                let snapshot = self.snapshot(ordinal, self.api.listed);
                if self.now <= until && awaits_successor(&snapshot, ordinal, address(component, ordinal)) {
                    return container.phase;
                }
                let settings = memory::settings_of(
                    &Membership::example(1),
                    &api::container(component, container.status.limit),
                );
                let master = snapshot.named().map(ordinal_at).filter(|master| *master != ordinal);
                self.boot_redis(ordinal, master, memory::maxmemory(&settings));
                Phase::Running
            }
            Phase::Running if component == Component::Redis => {
                self.supervise_replica(ordinal);
                Phase::Running
            }
            Phase::PreStop { steps, step_started } => self.pre_stop(ordinal, steps, step_started),
            phase => phase,
        }
    }

    fn supervise_replica(&mut self, ordinal: usize) {
        match ReplicaStep::of(&self.server_info(ordinal), false, true) {
            ReplicaStep::Rest | ReplicaStep::AwaitSync => {}
            ReplicaStep::MakePromotable => self.server(ordinal).priority = PRIORITY,
            ReplicaStep::Attach => {
                let snapshot = self.snapshot(ordinal, self.api.listed);
                let (membership, own) =
                    (Membership::example(self.api.listed as u8), address(Component::Redis, ordinal));
                if let Some(master) = master_to_follow(&snapshot, &membership, Some(own)) {
                    self.tell_to_follow(ordinal, ordinal, Some(ordinal_at(master)));
                }
            }
        }
    }

    /// Carries out the agent's real steps, until one of them takes time.
    fn pre_stop(&mut self, ordinal: usize, mut steps: HandoverSteps, mut step_started: Time) -> Phase {
        let is_driving =
            |world: &Self| world.switchovers.iter().any(|it| it.driver == Some(Driver::Hook(ordinal)));
        loop {
            let mut result = HandoverResult::Done;
            match steps.current() {
                HandoverStep::MakeUnpromotable => self.server(ordinal).priority = 0,
                HandoverStep::Sleep(time) if self.now - step_started < time.as_millis() as Time => break,
                HandoverStep::CheckRole if !self.server(ordinal).is_master() => {
                    result = HandoverResult::IsReplica
                }
                HandoverStep::Sleep(_) | HandoverStep::CheckRole => {}
                HandoverStep::DemoteStrays => {
                    let snapshot = self.snapshot(ordinal, self.api.listed);
                    for stray in stray_masters(&snapshot, ordinal, address(Component::Redis, ordinal)) {
                        self.tell_to_follow(ordinal, stray, Some(ordinal));
                    }
                }
                HandoverStep::BarStaleReplicas => {
                    if !self.bar_stale_replicas(ordinal) {
                        result = HandoverResult::NonePromotable;
                    }
                }
                HandoverStep::SwitchOver if is_driving(self) => break,
                // A switchover that succeeds has called `note_handed_over`.
                HandoverStep::SwitchOver => result = HandoverResult::SwitchoverFailed,
                HandoverStep::Done | HandoverStep::GiveUp => {
                    self.say(format_args!("redis {ordinal} saves and stops"));
                    self.note_stop(ordinal);
                    self.stop_redis(ordinal);
                    return Phase::Stopped;
                }
            }
            steps.advance(result, self.instant());
            step_started = self.now;
            if steps.current() == HandoverStep::SwitchOver {
                self.begin_switchover(Driver::Hook(ordinal), ordinal, None);
            }
        }
        Phase::PreStop { steps, step_started }
    }

    pub fn note_handed_over(&mut self, ordinal: usize) {
        let (now, container) = (self.instant(), &mut self.containers[Component::Redis as usize][ordinal]);
        if let Some(Container { phase: Phase::PreStop { steps, .. }, .. }) = container {
            steps.advance(HandoverResult::Done, now);
        }
    }

    fn bar_stale_replicas(&mut self, master: usize) -> bool {
        let mut is_any_promotable = false;
        for ordinal in (0..MAX_PODS).filter(|it| *it != master) {
            let replica = self.dial_redis(master, ordinal).map(|_| self.server_info(ordinal));
            let is_listed = self.replicas_of(master).any(|it| it == ordinal);
            match ReplicaFitness::of(&replica, is_listed) {
                ReplicaFitness::Promotable => is_any_promotable = true,
                ReplicaFitness::Stale => self.server(ordinal).priority = 0,
                ReplicaFitness::Unpromotable => {}
            }
        }
        is_any_promotable
    }
}
