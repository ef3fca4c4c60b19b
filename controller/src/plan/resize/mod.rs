//! Decides the next step of a pod's resize in place, from the pod alone.
//!
//! A pod's annotation says which of its templates' sizes it has. So only the spec starts a resize,
//! and what a LimitRange or an autoscaler makes of a pod is left alone.
//!
//! A resize is done only when the container's status reports the new amounts. `maxmemory` is lowered before a shrink
//! and raised after a grow, as `pod_memory` works out. A pod falls back to a rollout after the timeout, and whenever
//! Kubernetes cannot resize it.

#[cfg(test)]
mod tests;

use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, PodCondition};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use rolecall_api::amounts::Sizes;
use rolecall_api::names::Component;
use serde::{Deserialize, Serialize};

use super::pod_state;

/// On templates and pods, this holds the [`Sizes`] that the spec asked for.
pub const SIZES_ANNOTATION: &str = "rolecall.dev/resources";
/// A pod has this for as long as it has a [`ResizeAttempt`].
pub const ATTEMPT_ANNOTATION: &str = "rolecall.dev/resize";
/// Before Kubernetes 1.34, only time shows that a condition is not about an earlier request.
const KUBELET_LAG: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ResizeAttempt {
    pub to: Sizes,
    pub started_at: Timestamp,
    /// The API server accepted the request then. The timeout runs from here, since a restart would not cure a refusal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accepted_at: Option<Timestamp>,
    /// This says why the resize is left to a rollout.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub abandoned: Option<String>,
}

#[derive(Clone, Debug)]
pub struct ResizeTarget {
    pub component: Component,
    /// This is the template's annotation.
    pub mark: String,
    /// These are the template's own sizes, after any webhook.
    pub sizes: Sizes,
    /// A pod with no annotation was made with these sizes, if they are known.
    pub first_sizes: Option<Sizes>,
    pub timeout: Duration,
}

/// Says whether the server fits into the memory that it is to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryFit {
    Fits,
    MaxmemoryTooHigh,
    DataTooLarge,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ResizeStep {
    /// The pod would lose memory that the data needs.
    Refuse,
    Record(ResizeAttempt),
    Request(ResizeAttempt),
    Wait(ResizeAttempt, ResizeDelay),
    RollOut,
    Finish,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ResizeDelay {
    Maxmemory,
    /// This holds the kubelet's message, if it has one.
    Kubelet(Option<String>),
    Deferred(String),
}

impl ResizeStep {
    /// Says whether the step is likely to stay the same until the pod or the spec changes.
    pub fn is_slow(&self) -> bool {
        matches!(self, Self::Refuse | Self::RollOut | Self::Wait(_, ResizeDelay::Deferred(_)))
    }
}

impl ResizeAttempt {
    pub fn of(pod: &Pod) -> Option<Self> {
        serde_json::from_str(pod.annotations().get(ATTEMPT_ANNOTATION)?).ok()
    }

    pub fn abandon(self, why: impl Into<String>) -> Self {
        Self { abandoned: Some(why.into()), ..self }
    }
}

/// Decides for a pod whose template differs from the latest in nothing else. Returns `None` if it has its sizes.
pub fn decide(pod: &Pod, goal: &ResizeTarget, fit: MemoryFit, now: Timestamp) -> Option<ResizeStep> {
    let (mark, attempt, asked) =
        (pod.annotations().get(SIZES_ANNOTATION), ResizeAttempt::of(pod), Sizes::asked_by(pod));
    if mark == Some(&goal.mark) && attempt.is_none() {
        return None;
    }
    let before = mark.and_then(|mark| serde_json::from_str(mark).ok()).or(goal.first_sizes.clone());
    let before = before.unwrap_or_else(|| asked.clone());
    let is_removed = |(container, key, _): &(&str, &str, u64)| {
        goal.sizes.0.get(*container).is_some_and(|it| !it.contains_key(*key))
            && asked.get(container, key).is_some()
    };
    let removed = before.entries().chain(attempt.iter().flat_map(|it| it.to.entries())).find(is_removed);
    let removed = removed
        .map(|(container, key, _)| format!("{key} of the container {container} cannot be removed in place"));
    let same = attempt.filter(|attempt| attempt.to == goal.sizes);
    let given = Sizes::given_to(pod);
    // A cluster that cannot resize reports no amounts, and there a pod has what it was made with.
    let is_given =
        given.include(&goal.sizes) || (mark == Some(&goal.mark) && given.entries().next().is_none());
    let may_lack_more = same.as_ref().is_some_and(|it| it.abandoned.is_some() && it.accepted_at.is_none());
    if asked.include(&goal.sizes) && is_given && removed.is_none() && !may_lack_more {
        return Some(ResizeStep::Finish);
    }
    let memory =
        |sizes: &Sizes| ["limits.memory", "requests.memory"].map(|key| sizes.get(goal.component.name(), key));
    let shrinks =
        memory(&goal.sizes).into_iter().zip(memory(&asked)).any(|(to, from)| to.is_some() && to < from);
    Some(match same {
        _ if shrinks && fit == MemoryFit::DataTooLarge => ResizeStep::Refuse,
        None => {
            // The kubelet would report success, and leave the pod's own cgroup as it is.
            let stuck =
                || pod_state::is_stuck(pod, goal.component).then(|| "its server is not running".into());
            let started_at = Timestamp::from_second(now.as_second()).unwrap_or(now);
            ResizeStep::Record(ResizeAttempt {
                to: goal.sizes.clone(),
                started_at,
                accepted_at: None,
                abandoned: removed.or_else(stuck),
            })
        }
        Some(ResizeAttempt { abandoned: Some(_), .. }) => ResizeStep::RollOut,
        Some(attempt) if shrinks && fit == MemoryFit::MaxmemoryTooHigh => {
            ResizeStep::Wait(attempt, ResizeDelay::Maxmemory)
        }
        Some(attempt) => match attempt.accepted_at {
            Some(at) => await_kubelet(
                pod,
                attempt,
                now.duration_since(at).try_into().unwrap_or_default(),
                goal.timeout,
            ),
            None => ResizeStep::Request(attempt),
        },
    })
}

fn await_kubelet(pod: &Pod, attempt: ResizeAttempt, waited: Duration, timeout: Duration) -> ResizeStep {
    let is_current = |condition: &&PodCondition| match condition.observed_generation {
        Some(generation) => Some(generation) == pod.metadata.generation,
        None => waited > KUBELET_LAG,
    };
    let [pending, in_progress] = ["PodResizePending", "PodResizeInProgress"]
        .map(|kind| pod_state::condition(pod, kind, "True").filter(is_current));
    let words = pending.or(in_progress).and_then(|condition| condition.message.clone());
    match pending.and_then(|condition| condition.reason.as_deref()) {
        Some("Infeasible") => ResizeStep::Record(
            attempt.abandon(format!("its node cannot do it ({})", words.unwrap_or_default())),
        ),
        _ if waited > timeout => ResizeStep::Record(
            attempt.abandon(format!("it was not done within {}", humantime::format_duration(timeout))),
        ),
        Some(_) => ResizeStep::Wait(attempt, ResizeDelay::Deferred(words.unwrap_or_default())),
        None => ResizeStep::Wait(attempt, ResizeDelay::Kubelet(words)),
    }
}
