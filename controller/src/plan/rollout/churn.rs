//! Notices pods that something else keeps replacing.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use rolecall_api::names::{Component, Key};

use crate::plan::field_conflict::latest_writer;
use crate::plan::objects::{Named, Objects};
use crate::plan::pod_state;

const TOO_OFTEN: usize = 3;
const WINDOW: Duration = Duration::from_secs(600);

/// Counts the replacements of each pod name since the spec last changed.
#[derive(Default)]
pub struct Churn(BTreeMap<String, PodLifetimes>);

#[derive(Default)]
struct PodLifetimes {
    uid: Option<String>,
    is_ours_to_end: bool,
    /// Kubernetes last gave this as the cause of a deletion.
    cause: Option<String>,
    replaced_at: Vec<Instant>,
}

impl Churn {
    pub fn observe(&mut self, pods: &Named<Pod>, now: Instant) {
        // Only the pods of a StatefulSet come back under the same name.
        for (name, pod) in pods.iter().filter(|(name, _)| Component::of_pod(name).is_some()) {
            let lifetimes = self
                .0
                .entry(name.clone())
                .or_insert_with(|| PodLifetimes { uid: pod.uid(), ..PodLifetimes::default() });
            if std::mem::replace(&mut lifetimes.uid, pod.uid()) != lifetimes.uid
                && !std::mem::take(&mut lifetimes.is_ours_to_end)
            {
                lifetimes.replaced_at.insert(0, now);
                lifetimes.replaced_at.truncate(TOO_OFTEN);
            }
            let disruption = pod_state::condition(pod, "DisruptionTarget", "True");
            lifetimes.cause = disruption.and_then(|it| it.reason.clone()).or(lifetimes.cause.take());
        }
        self.0
            .values_mut()
            .for_each(|lifetimes| lifetimes.replaced_at.retain(|at| now.duration_since(*at) < WINDOW));
    }

    /// Returns a message for the status if something else keeps replacing a pod.
    pub fn describe(&self, key: &Key, objects: &Objects) -> Option<String> {
        let (pod, cause) = self.worst()?;
        let set = objects.stateful_set(key, Component::of_pod(pod)?.0);
        let clue = match (cause, set.and_then(|set| latest_writer(&set.metadata))) {
            (Some(cause), _) => format!("Kubernetes gives the cause {cause}"),
            (None, Some(writer)) => format!("The field manager {writer:?} also writes its StatefulSet"),
            (None, None) => "Only the API server's audit log shows who deletes it".into(),
        };
        let outlook = "Rollouts wait until the spec changes or that is ten minutes ago";
        Some(format!(
            "Something else has replaced {pod} three times with no change of spec. {clue}. {outlook}"
        ))
    }

    pub fn expect_restart(&mut self, pod: &str) {
        self.0.get_mut(pod).into_iter().for_each(|lifetimes| lifetimes.is_ours_to_end = true);
    }

    /// Returns a pod that was replaced too often, and the cause if Kubernetes gave one.
    pub fn worst(&self) -> Option<(&str, Option<&str>)> {
        let (name, lifetimes) =
            self.0.iter().find(|(_, lifetimes)| lifetimes.replaced_at.len() == TOO_OFTEN)?;
        Some((name, lifetimes.cause.as_deref()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn three_replacements_by_others_count_until_they_are_ten_minutes_old() {
        let evicted =
            json!({"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"});
        let pods = |uid: u8| {
            let pod = json!({"metadata": {"uid": uid.to_string()}, "status": {"conditions": [evicted]}});
            Named::from([("rfr-cache-0".into(), serde_json::from_value(pod).unwrap())])
        };
        let (mut churn, now) = (Churn::default(), Instant::now());
        for uid in 0..6 {
            churn.observe(&pods(uid), now);
            churn.observe(&Named::new(), now);
            assert_eq!(churn.worst(), None);
            if uid < 3 {
                churn.expect_restart("rfr-cache-0");
            }
        }
        churn.observe(&pods(6), now);
        assert_eq!(churn.worst(), Some(("rfr-cache-0", Some("EvictionByEvictionAPI"))));
        churn.observe(&pods(6), now + WINDOW);
        assert_eq!(churn.worst(), None);
    }
}
