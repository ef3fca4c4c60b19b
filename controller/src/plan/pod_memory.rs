//! Works out how much memory a running Redis pod can count on, also while it is being resized.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use rolecall_api::amounts::Sizes;
use rolecall_api::memory::Grant;
use rolecall_api::names::Component;

use super::objects::Named;
use super::pod_state;
use super::resize::ResizeAttempt;

/// During a resize, this returns the least of what the pod has, has asked for and is about to ask for.
pub fn of_pod(pod: &Pod) -> Option<Grant> {
    let container = pod_state::server(pod, Component::Redis)?;
    let all = [Sizes::asked_by(pod), Sizes::given_to(pod)]
        .into_iter()
        .chain(ResizeAttempt::of(pod).map(|it| it.to));
    all.filter_map(|sizes| Grant::within(container, sizes.0.get(&container.name)?)).min()
}

/// A master must not grow past a replica, which would run out of memory.
pub fn within_replicas(own: Grant, pods: &Named<Pod>) -> Grant {
    let counts =
        |pod: &&Arc<Pod>| pod_state::has_run(pod, Component::Redis) && !pod_state::is_terminating(pod);
    pods.values().filter(counts).filter_map(|pod| of_pod(pod)).fold(own, Grant::min)
}

#[cfg(test)]
mod tests {
    use rolecall_api::layout;
    use serde_json::{Value, json};

    use super::*;

    fn container(source: &str) -> Value {
        let variable =
            json!({"name": layout::MEMORY_VARIABLE, "valueFrom": {"resourceFieldRef": {"resource": source}}});
        json!({"name": "redis", "env": [variable], "resources": {"limits": {"memory": "3200k"}, "requests": {"memory": "320k"}}})
    }

    #[test]
    fn a_grow_counts_once_it_is_confirmed_and_a_shrink_once_it_is_intended() {
        let bytes = |given: &str, intended: u64| {
            let status = json!({"name": "redis", "image": "", "imageID": "", "ready": true, "restartCount": 0, "resources": {"limits": {"memory": given}}});
            let attempt =
                json!({"to": {"redis": {"limits.memory": intended}}, "startedAt": "2026-01-01T00:00:00Z"});
            let pod = json!({
                "metadata": {"annotations": {"rolecall.dev/resize": attempt.to_string()}},
                "spec": {"containers": [container("limits.memory")]},
                "status": {"containerStatuses": [status]},
            });
            of_pod(&serde_json::from_value(pod).unwrap()).unwrap().bytes
        };
        assert_eq!(
            [bytes("1M", 3_200_000), bytes("3200k", 3_200_000), bytes("3200k", 7)],
            [1_000_000, 3_200_000, 7]
        );
    }

    #[test]
    fn a_master_stays_within_a_replica_that_has_run_and_is_not_leaving() {
        let pod = |memory: &str, restarts: u8, deleted: Option<&str>| {
            let status = json!({"name": "redis", "image": "", "imageID": "", "ready": false, "restartCount": restarts});
            let spec =
                json!({"containers": [{"name": "redis", "resources": {"limits": {"memory": memory}}}]});
            let pod = json!({"metadata": {"deletionTimestamp": deleted}, "spec": spec, "status": {"containerStatuses": [status]}});
            (memory.to_owned(), serde_json::from_value(pod).unwrap())
        };
        let pods =
            [pod("30", 1, None), pod("20", 0, None), pod("10", 1, Some("2026-01-01T00:00:00Z"))].into();
        assert_eq!(within_replicas(Grant { bytes: 40 }, &pods).bytes, 30);
    }
}
