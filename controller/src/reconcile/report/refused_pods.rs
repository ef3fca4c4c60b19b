//! Learns why a StatefulSet cannot create a pod, as under a quota, a LimitRange or an admission policy.
//!
//! Kubernetes says that only in the StatefulSet's events, so they are read while a pod is missing.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Event;
use kube::ResourceExt;
use kube::api::ListParams;
use rolecall_api::names::{Component, Key};
use tracing::debug;

use crate::k8s::requests::{URGENT_DEADLINE, call_within};
use crate::plan::objects::Objects;
use crate::reconcile::Context;

/// A pod that is only being replaced is missing for less than this, so an old event is not taken for its cause.
const INTERVAL: Duration = Duration::from_secs(5);
const MAX_EVENTS: u32 = 100;

/// Both fields are by component.
#[derive(Default)]
pub struct RefusedPods {
    pub causes: [Option<String>; 2],
    next_look: [Option<Instant>; 2],
}

impl RefusedPods {
    pub async fn refresh(&mut self, context: &Context, key: &Key, objects: &Objects) {
        for component in Component::BOTH {
            let (cause, next_look) =
                (&mut self.causes[component as usize], &mut self.next_look[component as usize]);
            let set = objects.stateful_set(key, component);
            let size =
                set.and_then(|set| usize::try_from(set.spec.as_ref()?.replicas?).ok()).unwrap_or_default();
            let pods = (0..size).map(|ordinal| key.pod(component, ordinal));
            let missing: Vec<_> = pods.filter(|pod| !objects.pods.contains_key(pod)).collect();
            let Some(uid) = set.and_then(|set| set.uid()).filter(|_| !missing.is_empty()) else {
                (*cause, *next_look) = (None, None);
                continue;
            };
            if Instant::now() < *next_look.get_or_insert_with(|| Instant::now() + INTERVAL) {
                continue;
            }
            let failures = format!("involvedObject.uid={uid},reason=FailedCreate");
            let params = ListParams::default().fields(&failures).limit(MAX_EVENTS);
            match call_within(URGENT_DEADLINE, context.api::<Event>(key).list(&params)).await {
                Ok(events) => *cause = latest_cause(&events.items, &missing),
                Err(error) => debug!("cannot list the StatefulSet's events: {error:#}"),
            }
            *next_look = Some(Instant::now() + INTERVAL);
        }
    }
}

fn latest_cause(events: &[Event], missing: &[String]) -> Option<String> {
    let causes = events.iter().filter_map(|event| {
        let message = event.message.as_deref()?;
        let pod = missing.iter().find(|pod| message.split(' ').any(|word| word == *pod))?;
        let why = message.split_once(" error: ").map_or(message, |(_, why)| why);
        Some((
            event.last_timestamp.as_ref().map(|time| time.0),
            format!("Kubernetes refuses to create {pod}: {why}"),
        ))
    });
    causes.max().map(|(_, cause)| cause)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_latest_refusal_of_a_pod_that_is_still_missing_is_its_cause() {
        let events = [("rfr-c-1", 1, "old"), ("rfr-c-1", 2, "exceeded quota"), ("rfr-c-10", 3, "other")].map(
            |(pod, second, why)| {
                let message = format!("create Pod {pod} in StatefulSet rfr-c failed error: {why}");
                let at = format!("2026-01-01T00:00:0{second}Z");
                serde_json::from_value(json!({"message": message, "lastTimestamp": at})).unwrap()
            },
        );
        let cause = |pod: &str| latest_cause(&events, &[pod.into()]);
        assert_eq!(cause("rfr-c-1").unwrap(), "Kubernetes refuses to create rfr-c-1: exceeded quota");
        assert_eq!(cause("rfr-c-2"), None);
    }
}
