//! What a leader remembers of a rollout, and when its next step is due. Pure.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rolecall_api::names::Component;

use super::{Churn, Next, Plan, Resize, Sight, State, Turns, Workloads, need, plan};

/// Longer than a replica whose syncs keep failing looks sound between two of them.
const STEADY_FOR: Duration = Duration::from_secs(2);
/// Each attempt at a switchover stalls clients.
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(120);

#[derive(Clone, Debug)]
pub struct Progress {
    /// What it was decided from.
    pub workloads: Workloads,
    pub plan: Plan,
    /// The pods that have yet to run the latest template.
    pub outdated: usize,
    /// Why the step is not being taken.
    pub hindrance: Option<String>,
    /// Behind the rollouts of other instances.
    pub is_queued: bool,
    pub resizes: Vec<Resize>,
}

#[derive(Default)]
pub struct Roller {
    /// The resource's generation and the two revisions. All the rest is forgotten when they change.
    goal: (i64, [Option<String>; 2]),
    pub churn: Churn,
    /// The uid that each pod had when we deleted it.
    restarted: BTreeMap<String, Option<String>>,
    /// The latest of them, until it has settled.
    unproved: Option<(Component, usize)>,
    step: Option<Step>,
    has_looked: bool,
}

struct Step {
    next: Next,
    due_at: Instant,
    pause: Duration,
    failure: Option<String>,
}

impl Progress {
    /// Says whether nothing is likely to change before a pod or the spec does.
    pub fn is_steady(&self) -> bool {
        self.resizes.iter().all(|it| it.step.is_slow())
            && (self.is_queued || matches!(self.plan.next, Next::Done | Next::HoldMaster))
    }
}

impl Roller {
    pub fn decide(&mut self, sight: &Sight<'_>, turns: &mut Turns, now: Instant) -> Option<Progress> {
        let goal = (sight.workloads.generation, sight.workloads.sets.clone().map(|set| set.revision));
        if self.goal != goal {
            *self = Self { goal, has_looked: self.has_looked, ..Self::default() };
        }
        let situation = sight.situation()?;
        let mut plan = plan(&situation);
        self.unproved.take_if(|(component, ordinal)| {
            let member = [&situation.redis, &situation.sentinels][*component as usize].members.get(*ordinal);
            member.is_none_or(|it| it.state == State::Settled && !it.is_outdated)
        });
        if let (Next::Done | Next::HoldMaster, Some((component, ordinal))) = (plan.next, self.unproved) {
            plan.next = Next::WaitFor(component, ordinal);
        }
        let members = situation.redis.members.iter().chain(&situation.sentinels.members);
        let outdated =
            members.filter(|member| member.is_outdated).count() + usize::from(self.unproved.is_some());
        let need = need(&situation, &plan, !std::mem::replace(&mut self.has_looked, true));
        let is_queued = !turns.allows(sight.key, need, outdated, now);
        if is_queued {
            plan.sizes = [situation.redis.size, situation.sentinels.size];
        }
        self.step.take_if(|step| step.next != plan.next || is_queued);
        let step = Step { next: plan.next, due_at: now + STEADY_FOR, pause: FIRST_RETRY, failure: None };
        let failure = (!is_queued).then(|| self.step.get_or_insert(step).failure.clone()).flatten();
        let is_action = matches!(plan.next, Next::Restart(..) | Next::HandOver { .. });
        let churn = self.churn.worst().map(|(pod, _)| format!("something else keeps replacing {pod}"));
        Some(Progress {
            workloads: sight.workloads.clone(),
            outdated,
            is_queued,
            hindrance: churn.filter(|_| is_action).or(failure),
            resizes: sight.resizes(),
            plan,
        })
    }

    /// Ask only right after [`Self::decide`] has given something, and then [`Self::conclude`] the step.
    pub fn due(&self, now: Instant) -> Option<Next> {
        self.step
            .as_ref()
            .filter(|step| now >= step.due_at && self.churn.worst().is_none())
            .map(|step| step.next)
    }

    pub fn conclude(&mut self, failure: Option<String>, now: Instant) {
        self.step = self.step.take().filter(|_| failure.is_some()).map(|step| Step {
            due_at: now + step.pause,
            pause: LONGEST_RETRY.min(2 * step.pause),
            failure,
            ..step
        });
    }

    /// A handover ends between two passes. By then the rollout may be at another step, which its failure must not delay.
    pub fn conclude_handover(&mut self, failure: Option<String>, now: Instant) {
        if self.step.as_ref().is_some_and(|step| matches!(step.next, Next::HandOver { .. })) {
            self.conclude(failure, now);
        }
    }

    /// A pod is restarted once for one goal.
    pub fn vet_restart(&self, pod: &str, uid: &Option<String>) -> Result<()> {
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
