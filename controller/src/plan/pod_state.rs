//! Reads what Kubernetes says of a member's pod: whether it is ready, stuck or lost, and why.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, ContainerStatus, Pod, PodCondition};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use rolecall_api::names::{Component, ROLE_LABEL};

/// This is longer than a live kubelet or the scheduler takes.
const OVERDUE: Duration = Duration::from_secs(15);

pub fn server(pod: &Pod, component: Component) -> Option<&Container> {
    pod.spec.as_ref()?.containers.iter().find(|container| container.name == component.name())
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub fn is_terminating(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

pub fn is_finished(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|it| it.phase.as_deref()), Some("Succeeded" | "Failed"))
}

pub fn role_label(pod: &Pod) -> Option<&str> {
    pod.labels().get(ROLE_LABEL).map(String::as_str)
}

/// Says whether the pod is past the end of its grace period, as on a dead node.
pub fn is_overdue(pod: &Pod, now: Timestamp) -> bool {
    pod.metadata.deletion_timestamp.as_ref().is_some_and(|deadline| now > deadline.0 + OVERDUE)
}

pub fn is_ready(pod: &Pod) -> bool {
    condition(pod, "Ready", "True").is_some()
}

/// Returns the claims that belong to this pod alone.
pub fn claims(pod: &Pod) -> impl Iterator<Item = &String> {
    let volumes = pod.spec.iter().flat_map(|spec| &spec.volumes).flatten();
    let names = volumes.filter_map(|volume| Some(&volume.persistent_volume_claim.as_ref()?.claim_name));
    names.filter(|claim| pod.metadata.name.as_ref().is_some_and(|pod| claim.ends_with(pod)))
}

pub fn has_run(pod: &Pod, component: Component) -> bool {
    server_status(pod, component).is_some_and(|status| {
        let state = status.state.as_ref();
        status.restart_count > 0
            || state.is_some_and(|it| it.running.is_some() || it.terminated.is_some())
            || status.last_state.as_ref().is_some_and(|it| it.terminated.is_some())
    })
}

/// Says whether the pod's server has never run, or keeps failing. The end that a reboot gives it is not a failure.
pub fn is_stuck(pod: &Pod, component: Component) -> bool {
    let keeps_failing = |status: &ContainerStatus| {
        let mut states = status.state.iter().chain(&status.last_state);
        let ending = states.find_map(|state| state.terminated.as_ref());
        status.restart_count > 0
            && status.state.as_ref().is_some_and(|state| state.running.is_none())
            && ending.is_some_and(|it| it.reason.as_deref() != Some("Unknown"))
    };
    !has_run(pod, component) || server_status(pod, component).is_some_and(keeps_failing)
}

/// Says why Kubernetes will not bring the pod back while its node is away. The caller has found it silent.
pub fn why_lost(pod: &Pod, has_volume: bool, now: Timestamp) -> Option<String> {
    // Only the kubelet writes the second, so it stays as it was.
    let is_given_up =
        condition(pod, "Ready", "False").and(condition(pod, "ContainersReady", "True")).is_some();
    let unscheduled_since =
        condition(pod, "PodScheduled", "False").and_then(|it| it.last_transition_time.as_ref());
    match node_of(pod) {
        Some(node) => {
            (is_overdue(pod, now) || is_given_up).then(|| format!("its node {node} does not report"))
        }
        None => (has_volume && unscheduled_since.is_some_and(|since| now > since.0 + OVERDUE))
            .then(|| "no node that can mount its volume takes it".into()),
    }
}

pub fn trouble(pod: &Pod) -> Option<String> {
    match (condition(pod, "PodScheduled", "False"), waiting(pod)) {
        _ if is_terminating(pod) => Some("it is terminating".into()),
        (Some(unscheduled), _) => {
            Some(format!("no node takes it ({})", unscheduled.message.as_deref().unwrap_or_default()))
        }
        (_, Some((container, reason))) => Some(format!("its container {container} is in {reason}")),
        _ => (!is_ready(pod)).then(|| "it is not ready".into()),
    }
}

/// Returns trouble that does not pass by itself.
pub fn fault(pod: &Pod, component: Component) -> Option<String> {
    let passing = ["ContainerCreating", "PodInitializing"];
    let cannot_start = waiting(pod).is_some_and(|(_, reason)| !passing.contains(&reason.as_str()));
    match has_run(pod, component) && is_stuck(pod, component) {
        true => Some("its server keeps failing; see its log".into()),
        false => trouble(pod).filter(|_| cannot_start || condition(pod, "PodScheduled", "False").is_some()),
    }
}

pub fn condition<'a>(pod: &'a Pod, kind: &str, status: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.iter().flatten().find(|it| it.type_ == kind && it.status == status)
}

pub fn server_status(pod: &Pod, component: Component) -> Option<&ContainerStatus> {
    pod.status.as_ref()?.container_statuses.iter().flatten().find(|status| status.name == component.name())
}

/// The init containers come first.
pub fn container_statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status.iter().flat_map(|it| it.init_container_statuses.iter().chain(&it.container_statuses)).flatten()
}

fn waiting(pod: &Pod) -> Option<(&String, &String)> {
    container_statuses(pod)
        .find_map(|it| Some((&it.name, it.state.as_ref()?.waiting.as_ref()?.reason.as_ref()?)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_on_a_silent_node_stays_lost_through_its_eviction() {
        let now = Timestamp::constant(1_800_000_000, 0);
        let is_lost = |containers_ready: &str, deadline: Option<Timestamp>| {
            let conditions = json!([{"type": "Ready", "status": "False"}, {"type": "ContainersReady", "status": containers_ready}]);
            let pod = json!({"metadata": {"deletionTimestamp": deadline}, "spec": {"nodeName": "n1", "containers": []}, "status": {"conditions": conditions}});
            why_lost(&serde_json::from_value(pod).unwrap(), false, now).is_some()
        };
        let deadlines = [None, Some(now + OVERDUE), Some(now - 2 * OVERDUE)];
        assert_eq!(deadlines.map(|deadline| is_lost("True", deadline)), [true; 3]);
        assert_eq!(deadlines.map(|deadline| is_lost("False", deadline)), [false, false, true]);
    }
}
