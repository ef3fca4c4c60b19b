//! Works out what a node lacks for a master's resize, and which of its pods may be evicted for that.
//!
//! The shortfall is what the master asks for, plus what the kubelet has admitted for the node's other pods, less what
//! the node can allocate. CPU and memory are worked out separately.

mod choose;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use choose::{Candidate, Load, MAX_EXACT, choose, less};
use k8s_openapi::api::core::v1::{Container, Node, PersistentVolume, Pod};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use rolecall_api::amounts::number;
use rolecall_api::names::{Component, INSTANCE_LABEL, Key};
use rolecall_api::resource::RedisFailoverStatus;

use super::pod_state::{container_statuses, is_finished, is_ready, is_terminating, role_label};

/// Says whether a pod counts with what it asks for, or with what the kubelet has admitted.
#[derive(Clone, Copy, PartialEq)]
enum Count {
    Asked,
    Admitted,
}

/// Pods that are leaving still count for the kubelet, but nobody need be evicted for their share.
pub(crate) fn shortfall(node: &Node, master: &Pod, on_node: &[Pod]) -> Load {
    let stays = |pod: &&Pod| pod.uid() != master.uid() && !is_finished(pod) && !is_terminating(pod);
    let wanted = on_node.iter().filter(stays).map(load).fold(requests(master, Count::Asked), sum);
    let allocatable = numbers(node.status.as_ref().and_then(|status| status.allocatable.as_ref()));
    less(wanted, allocatable)
}

pub(crate) fn load(pod: &Pod) -> Load {
    requests(pod, Count::Admitted)
}

/// Returns the instance of a pod that is labelled as a Redis replica, and is not leaving.
pub(crate) fn instance_of_replica(pod: &Pod) -> Option<Key> {
    let key = Key { namespace: pod.namespace()?, name: pod.labels().get(INSTANCE_LABEL)?.clone() };
    let (component, _) = key.member(&pod.name_any())?;
    let is_replica = component == Component::Redis && role_label(pod)? == "slave";
    (is_replica && !is_terminating(pod)).then_some(key)
}

/// Returns the replicas that both the status, which may lag, and the pods themselves show to be in sync.
/// It returns `None` for an instance with no master, which can spare nothing.
pub(crate) fn replicas_in_sync(status: &RedisFailoverStatus, pods: &[Pod]) -> Option<Vec<String>> {
    let is_up = |name: &str, role: &str| {
        let pod = pods.iter().find(|pod| pod.name_any() == name);
        pod.is_some_and(|pod| is_ready(pod) && !is_terminating(pod) && role_label(pod) == Some(role))
    };
    status.master.as_ref().filter(|master| is_up(master, "master"))?;
    let in_sync = status
        .nodes
        .iter()
        .filter(|node| node.role == "replica" && node.in_sync && is_up(&node.name, "slave"));
    Some(in_sync.map(|node| node.name.clone()).collect())
}

/// Any rule but a zone's or a region's is taken to name one node.
pub(crate) fn pins_to_node(volume: &PersistentVolume) -> bool {
    let Some(spec) = &volume.spec else { return true };
    let mut terms =
        spec.node_affinity.iter().flat_map(|it| &it.required).flat_map(|it| &it.node_selector_terms);
    let is_wide = |key: &str| key.ends_with("/zone") || key.ends_with("/region");
    spec.host_path.is_some()
        || spec.local.is_some()
        || terms.any(|term| {
            term.match_fields.is_some() || term.match_expressions.iter().flatten().any(|it| !is_wide(&it.key))
        })
}

/// Init containers run one at a time, each beside the sidecars before it; the sidecars then stay.
fn requests(pod: &Pod, count: Count) -> Load {
    let Some(spec) = &pod.spec else { return [0, 0] };
    let of = |container: &Container| {
        let status = container_statuses(pod).find(|it| count == Count::Admitted && it.name == container.name);
        match status
            .and_then(|status| Some((status.resources.as_ref()?, status.allocated_resources.as_ref()?)))
        {
            Some((in_force, admitted)) => {
                larger(numbers(in_force.requests.as_ref()), numbers(Some(admitted)))
            }
            None => numbers(container.resources.as_ref().and_then(|it| it.requests.as_ref())),
        }
    };
    let (mut sidecars, mut peak) = ([0, 0], [0, 0]);
    for container in spec.init_containers.iter().flatten() {
        let running = sum(sidecars, of(container));
        peak = larger(peak, running);
        if container.restart_policy.as_deref() == Some("Always") {
            sidecars = running;
        }
    }
    let containers = larger(peak, spec.containers.iter().map(of).fold(sidecars, sum));
    let whole_pod = numbers(spec.resources.as_ref().and_then(|it| it.requests.as_ref()));
    sum(larger(containers, whole_pod), numbers(spec.overhead.as_ref()))
}

fn numbers(list: Option<&BTreeMap<String, Quantity>>) -> Load {
    ["cpu", "memory"].map(|name| list.and_then(|list| number(name, &list.get(name)?.0)).unwrap_or_default())
}

fn sum(a: Load, b: Load) -> Load {
    [0, 1].map(|it| a[it].saturating_add(b[it]))
}

fn larger(a: Load, b: Load) -> Load {
    [0, 1].map(|it| a[it].max(b[it]))
}
