//! Decides the order of a reconcile pass, and the conditions under which each of its stages acts.
//!
//! A pass starts from one [`PassInput`]. [`Pass::next`] then returns one [`PassAction`] at a time, and the caller carries
//! it out before it asks again. The controller's `operate` loop and the simulation are the two callers.
//!
//! | Stage | What it does | When |
//! |---|---|---|
//! | `Bootstrap` | Has the pods copy an external master, and finds the pod to cut over to | There is or was one |
//! | `Recover` | Promotes a master where Sentinel cannot, and repairs the members | Always |
//! | `Configure` | Gives the servers their users and settings | The instance is not paused |
//! | `Assess` | Plans the rollout, and hands all findings to the other two loops | Always |
//! | `Resize` | Resizes pods in place | The StatefulSets are as the spec says |
//! | `Replace` | Fences and rebuilds the pod that a person has named | We drive no switchover |
//! | `RollOut` | Restarts a pod, or starts a handover | The step is due, and nobody asks for a switchover |
//! | `Switchover` | Starts the switchover that a person has asked for | We drive no switchover |
//!
//! Switchovers run beside the passes. While one runs, the servers go through states that look like faults, so a pass
//! is then limited to the repairs that `recovery::during_switchover` allows. If the master really dies, the next pass
//! is a full one again.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use rolecall_api::names::{Component, Key, PROMOTE_ANNOTATION, SWITCHOVER_ANNOTATION};
use rolecall_api::resource::Reason;
use rolecall_api::stored::master_record::Record;
use rolecall_api::stored::membership::Membership;
use rolecall_proxy::topology::Status;
use rolecall_redis::info::ServerInfo;
use rolecall_servers::snapshot::TopologySnapshot;

use super::bootstrap::BootstrapWait;
use super::objects::Objects;
use super::outcomes::{Applied, RefusedSettings};
use super::recovery::{self, RecoveryBlocker, RecoveryInput, RecoveryPlan, RecoveryStep, during_switchover};
use super::rollout::{
    PodResize, RolloutPacer, RolloutProgress, RolloutSlots, RolloutStep, RolloutView, Workloads,
};

/// This is the pause between two passes.
pub const PASS_INTERVAL: Duration = Duration::from_millis(300);
/// A pass that found nothing to do is followed by this further pause, unless something changes.
pub const STEADY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
enum PassStage {
    Bootstrap,
    Recover,
    Configure,
    Assess,
    Resize,
    Replace,
    RollOut,
    Switchover,
}

const STAGES: &[PassStage] = {
    use PassStage::*;
    &[Bootstrap, Recover, Configure, Assess, Resize, Replace, RollOut, Switchover]
};

/// A pass decides from this alone.
pub struct PassInput {
    pub key: Key,
    /// These are read before the snapshot. A write of the record then proves that nobody else acted meanwhile.
    pub objects: Arc<Objects>,
    pub membership: Membership,
    pub record: Record,
    pub snapshot: TopologySnapshot,
    /// The leader's own proxy routes by this.
    pub topology: Status,
    pub applied: Option<Applied>,
    /// This is true if any switchover was changing the servers while the snapshot was taken.
    pub overlaps_switchover: bool,
    /// This is true until the leader has reported the outcome of the last switchover that it started.
    pub drives_switchover: bool,
    pub taken_at: Timestamp,
}

/// A leader remembers this from one pass to the next.
pub struct PassMemory {
    pub pacer: RolloutPacer,
    /// Recovery counts the time without a master from here.
    pub master_seen_at: Instant,
}

#[derive(Debug)]
pub enum PassAction {
    /// The caller puts the outcome into [`Pass::choice`].
    Bootstrap,
    /// The rest of the recovery depends on this step. The caller reports a failure to [`Pass::note_failure`].
    Recover(RecoveryStep),
    Repair(RecoveryStep),
    /// Removes a person's choice of master, which would otherwise decide some later cold start.
    ForgetChoice,
    /// The caller puts the outcome into [`Pass::refusals`].
    Configure {
        master: Option<usize>,
    },
    Publish,
    Resize(Vec<PodResize>),
    /// Without `is_applying`, nothing would make the pod's Service again.
    Replace {
        is_applying: bool,
    },
    Restart(Component, usize),
    HandOver {
        to: usize,
    },
    /// Takes up the request in the resource's annotation, or closes the record of one that nobody drives.
    ServeSwitchover,
}

/// Holds the state of one pass. Each public field is filled in by its stage.
pub struct Pass {
    stages: &'static [PassStage],
    actions: VecDeque<PassAction>,
    /// This is true while a switchover limits the pass to a few repairs.
    pub is_limited: bool,
    /// This holds the pod that a person or a cut-over has chosen, or else the plan that takes recovery's place.
    pub choice: Result<Option<usize>, RecoveryPlan>,
    pub master: Result<usize, RecoveryBlocker>,
    pub refusals: RefusedSettings,
    /// This is `None` while no pod may be restarted.
    pub progress: Option<RolloutProgress>,
    pub is_steady: bool,
}

impl Pass {
    pub fn new(input: &PassInput) -> Self {
        let is_limited = input.overlaps_switchover
            && !during_switchover::has_master_died(&input.membership, &input.snapshot);
        let choice = input.objects.annotation(PROMOTE_ANNOTATION);
        let is_chosen = |it: &usize| choice == Some(&input.key.redis_pod(*it));
        Self {
            stages: if is_limited { &[PassStage::Recover] } else { STAGES },
            actions: VecDeque::new(),
            is_limited,
            choice: Ok((0..input.snapshot.servers.len()).find(is_chosen)),
            master: Err(RecoveryBlocker::FailingOver),
            refusals: RefusedSettings::default(),
            progress: None,
            is_steady: false,
        }
    }

    /// Returns `None` once the pass is over.
    pub fn next(
        &mut self,
        input: &PassInput,
        memory: &mut PassMemory,
        slots: &mut RolloutSlots,
        now: Instant,
    ) -> Option<PassAction> {
        while self.actions.is_empty() {
            let action = match self.stages.split_off_first()? {
                PassStage::Bootstrap => input.has_external_master().then_some(PassAction::Bootstrap),
                PassStage::Recover => self.recover(input, memory, now),
                PassStage::Configure => self.configure(input),
                PassStage::Assess => self.assess(input, memory, slots, now),
                PassStage::Resize => self.progress.as_ref().map(|it| PassAction::Resize(it.resizes.clone())),
                PassStage::Replace | PassStage::RollOut | PassStage::Switchover
                    if input.drives_switchover =>
                {
                    None
                }
                PassStage::Replace => input
                    .applied
                    .as_ref()
                    .map(|it| PassAction::Replace { is_applying: it.workloads.is_some() }),
                PassStage::RollOut => self.roll_out(input, memory, now),
                PassStage::Switchover => Some(PassAction::ServeSwitchover),
            };
            self.actions.extend(action);
        }
        self.actions.pop_front()
    }

    pub fn note_failure(&mut self, action: &PassAction) {
        if matches!(action, PassAction::Recover(_)) {
            self.actions.clear();
        }
    }

    pub fn master_ordinal(&self) -> Option<usize> {
        self.master.as_ref().ok().copied()
    }

    /// Queues the plan's steps, and returns the action that follows them.
    fn recover(&mut self, input: &PassInput, memory: &mut PassMemory, now: Instant) -> Option<PassAction> {
        let PassInput { key, objects, membership, record, snapshot, .. } = input;
        // The master may have died long before this pod took the lease.
        let down_for = snapshot.views().filter_map(|view| view.down_for).min();
        let died_at = down_for.and_then(|time| now.checked_sub(time + membership.down_after()));
        memory.master_seen_at = memory.master_seen_at.min(died_at.unwrap_or(now));
        let may_hold_data: Vec<_> =
            (0..snapshot.servers.len()).map(|it| objects.may_hold_data(key, it)).collect();
        let masterless_for = now - memory.master_seen_at;
        let mut plan = match std::mem::replace(&mut self.choice, Ok(None)) {
            Ok(chosen) => recovery::plan(&RecoveryInput {
                membership,
                snapshot,
                record,
                may_hold_data: &may_hold_data,
                masterless_for,
                chosen,
            }),
            Err(plan) => plan,
        };
        if self.is_limited {
            during_switchover::limit(&mut plan, membership, snapshot);
        }
        if objects.is_paused() {
            // A later cold start still needs to know who was master.
            plan.steps.clear();
            plan.repairs.retain(|step| matches!(step, RecoveryStep::Record(_)));
        }
        if plan.master.is_ok() {
            memory.master_seen_at = now;
        }
        let is_copying =
            plan.master == Err(RecoveryBlocker::Bootstrap(BootstrapWait::Copying)) && plan.steps.is_empty();
        self.is_steady = !self.is_limited && (plan.master.is_ok() || is_copying) && plan.repairs.is_empty();
        self.master = plan.master;
        self.actions.extend(plan.steps.into_iter().map(PassAction::Recover));
        self.actions.extend(plan.repairs.into_iter().map(PassAction::Repair));
        (self.master.is_ok() && objects.annotation(PROMOTE_ANNOTATION).is_some())
            .then_some(PassAction::ForgetChoice)
    }

    fn configure(&self, input: &PassInput) -> Option<PassAction> {
        // The proxies go on without the Sentinels, and so must a change of settings.
        let served = || input.membership.ordinal_of(input.topology.master.as_ref()?.address);
        (!input.objects.is_paused())
            .then(|| PassAction::Configure { master: self.master_ordinal().or_else(served) })
    }

    fn assess(
        &mut self,
        input: &PassInput,
        memory: &mut PassMemory,
        slots: &mut RolloutSlots,
        now: Instant,
    ) -> Option<PassAction> {
        let PassInput { key, objects, snapshot, topology, applied, .. } = input;
        let workloads = applied.as_ref().and_then(|it| it.workloads.as_ref());
        let problem = applied.as_ref().and_then(|it| it.problem.as_ref()).filter(|_| workloads.is_none());
        if matches!(problem, Some((Reason::InvalidSpec | Reason::OtherWriter, _))) || objects.is_paused() {
            // This instance waits for a person, and the others should not wait with it.
            slots.release(key);
        }
        memory.pacer.churn.observe(&objects.pods, now);
        self.progress = workloads.filter(|it| input.is_current(it)).and_then(|workloads| {
            let view = RolloutView {
                key,
                workloads,
                objects,
                snapshot,
                topology,
                master: self.master_ordinal(),
                has_had_master: input.record.ordinal.is_some(),
                refusals: &self.refusals.redis,
                now: input.taken_at,
            };
            memory.pacer.decide(&view, slots, now)
        });
        self.is_steady &=
            snapshot.servers.iter().all(|server| server.as_ref().is_ok_and(ServerInfo::is_in_sync))
                && self.progress.as_ref().map_or(workloads.is_none(), RolloutProgress::is_steady);
        Some(PassAction::Publish)
    }

    fn roll_out(&mut self, input: &PassInput, memory: &PassMemory, now: Instant) -> Option<PassAction> {
        // A person's request comes first, and outdates the snapshot.
        if self.progress.is_none() || input.objects.annotation(SWITCHOVER_ANNOTATION).is_some() {
            return None;
        }
        match memory.pacer.due(now)? {
            RolloutStep::Restart(component, ordinal) => Some(PassAction::Restart(component, ordinal)),
            RolloutStep::HandOver { to } => {
                // From here on we drive a switchover.
                self.stages = &[];
                Some(PassAction::HandOver { to })
            }
            _ => None,
        }
    }
}

impl PassInput {
    fn has_external_master(&self) -> bool {
        self.membership.external_master.is_some() || self.record.external_master.is_some()
    }

    /// Says whether those were applied for the spec and the membership that this pass sees.
    fn is_current(&self, workloads: &Workloads) -> bool {
        let generation = self.objects.resource().and_then(|resource| resource.metadata.generation);
        Some(workloads.generation) == generation
            && workloads.membership == self.membership
            && !self.objects.is_paused()
    }
}
