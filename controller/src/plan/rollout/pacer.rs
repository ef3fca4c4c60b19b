//! Remembers a rollout from pass to pass, and decides when its next step is due.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rolecall_api::names::Component;

use super::{
    Churn, MemberState, PodResize, RolloutPlan, RolloutSlots, RolloutStep, RolloutView, Workloads, need, plan,
};

/// This is longer than a replica whose syncs keep failing looks healthy between two of them.
const STEADY_FOR: Duration = Duration::from_secs(2);
/// Each attempt at a switchover stalls clients.
const FIRST_RETRY_PAUSE: Duration = Duration::from_secs(2);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(120);

#[derive(Clone, Debug)]
pub struct RolloutProgress {
    /// The plan was decided from these.
    pub workloads: Workloads,
    pub plan: RolloutPlan,
    /// This many pods have yet to run the latest template.
    pub outdated: usize,
    /// This says why the step is not being taken.
    pub delay_cause: Option<String>,
    /// This is true while the rollout waits for those of other instances.
    pub is_queued: bool,
    pub resizes: Vec<PodResize>,
}

#[derive(Default)]
pub struct RolloutPacer {
    /// This holds the resource's generation and the two revisions. All the rest is forgotten when they change.
    goal: (i64, [Option<String>; 2]),
    pub churn: Churn,
    /// This holds the uid that each pod had when we deleted it.
    restarted: BTreeMap<String, Option<String>>,
    /// This is the member that was restarted last, until it has settled.
    unproved: Option<(Component, usize)>,
    step: Option<PendingStep>,
    has_run: bool,
}

struct PendingStep {
    next: RolloutStep,
    due_at: Instant,
    pause: Duration,
    failure: Option<String>,
}

impl RolloutProgress {
    /// Says whether nothing is likely to change before a pod or the spec does.
    pub fn is_steady(&self) -> bool {
        self.resizes.iter().all(|it| it.step.is_slow())
            && (self.is_queued || matches!(self.plan.next, RolloutStep::Done | RolloutStep::HoldMaster))
    }
}

impl RolloutPacer {
    pub fn decide(
        &mut self,
        view: &RolloutView<'_>,
        slots: &mut RolloutSlots,
        now: Instant,
    ) -> Option<RolloutProgress> {
        let goal = (view.workloads.generation, view.workloads.sets.clone().map(|set| set.revision));
        if self.goal != goal {
            *self = Self { goal, has_run: self.has_run, ..Self::default() };
        }
        let input = view.rollout_input()?;
        let mut plan = plan(&input);
        self.unproved.take_if(|(component, ordinal)| {
            let member = [&input.redis, &input.sentinels][*component as usize].members.get(*ordinal);
            member.is_none_or(|it| it.state == MemberState::Settled && !it.is_outdated)
        });
        if let (RolloutStep::Done | RolloutStep::HoldMaster, Some((component, ordinal))) =
            (plan.next, self.unproved)
        {
            plan.next = RolloutStep::WaitFor(component, ordinal);
        }
        let members = input.redis.members.iter().chain(&input.sentinels.members);
        let outdated =
            members.filter(|member| member.is_outdated).count() + usize::from(self.unproved.is_some());
        let need = need(&input, &plan, !std::mem::replace(&mut self.has_run, true));
        let is_queued = !slots.allows(view.key, need, outdated, now);
        if is_queued {
            plan.sizes = [input.redis.size, input.sentinels.size];
        }
        self.step.take_if(|step| step.next != plan.next || is_queued);
        let step = PendingStep {
            next: plan.next,
            due_at: now + STEADY_FOR,
            pause: FIRST_RETRY_PAUSE,
            failure: None,
        };
        let failure = (!is_queued).then(|| self.step.get_or_insert(step).failure.clone()).flatten();
        let is_action = matches!(plan.next, RolloutStep::Restart(..) | RolloutStep::HandOver { .. });
        let churn = self.churn.worst().map(|(pod, _)| format!("something else keeps replacing {pod}"));
        Some(RolloutProgress {
            workloads: view.workloads.clone(),
            outdated,
            is_queued,
            delay_cause: churn.filter(|_| is_action).or(failure),
            resizes: view.resizes(),
            plan,
        })
    }

    /// Call this only right after [`Self::decide`] has returned a plan, and then [`Self::conclude`] the step.
    pub fn due(&self, now: Instant) -> Option<RolloutStep> {
        self.step
            .as_ref()
            .filter(|step| now >= step.due_at && self.churn.worst().is_none())
            .map(|step| step.next)
    }

    pub fn conclude(&mut self, failure: Option<String>, now: Instant) {
        self.step = self.step.take().filter(|_| failure.is_some()).map(|step| PendingStep {
            due_at: now + step.pause,
            pause: MAX_RETRY_PAUSE.min(2 * step.pause),
            failure,
            ..step
        });
    }

    /// A handover ends between two passes. By then the rollout may be at another step, which its failure must not delay.
    pub fn conclude_handover(&mut self, failure: Option<String>, now: Instant) {
        if self.step.as_ref().is_some_and(|step| matches!(step.next, RolloutStep::HandOver { .. })) {
            self.conclude(failure, now);
        }
    }

    /// A pod is restarted once for one goal.
    pub fn check_restart(&self, pod: &str, uid: &Option<String>) -> Result<()> {
        ensure!(
            self.restarted.get(pod).is_none_or(|earlier| earlier == uid),
            "{pod} was restarted and came back outdated; see what changes its annotations, such as a webhook"
        );
        Ok(())
    }

    pub fn note_restart(&mut self, pod: &str, uid: Option<String>) {
        self.churn.expect_restart(pod);
        self.unproved = Component::of_pod(pod);
        self.restarted.insert(pod.into(), uid);
    }
}
