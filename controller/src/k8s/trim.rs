//! Drops what the controller never reads from the objects that it caches. Pods are most of a fleet's memory.

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use rolecall_api::layout::{MEMORY_VARIABLE, TLS_FOLDER};

use crate::plan::render::Pin;

/// The other kinds are cached whole.
pub fn nothing<K>(_: &mut K) {}

pub fn pod(pod: &mut Pod) {
    pod.spec.iter_mut().for_each(pod_spec);
    if let Some(status) = &mut pod.status {
        let containers = status.container_statuses.iter_mut().chain(&mut status.init_container_statuses);
        containers.flatten().for_each(|container| container.volume_mounts = None);
    }
}

pub fn stateful_set(set: &mut StatefulSet) {
    // Without a pin, its own template may be the one to keep.
    if Pin::read(set).is_some() {
        set.spec.iter_mut().flat_map(|spec| &mut spec.template.spec).for_each(pod_spec);
    }
}

fn pod_spec(spec: &mut PodSpec) {
    (spec.affinity, spec.tolerations, spec.topology_spread_constraints) = (None, None, None);
    keep_only(&mut spec.volumes, |volume| volume.persistent_volume_claim.is_some());
    for container in spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten()) {
        keep_only(&mut container.env, |variable| variable.name == MEMORY_VARIABLE);
        keep_only(&mut container.volume_mounts, |mount| mount.mount_path == TLS_FOLDER);
    }
}

fn keep_only<T>(list: &mut Option<Vec<T>>, is_read: impl FnMut(&T) -> bool) {
    if let Some(list) = list {
        list.retain(is_read);
        list.shrink_to_fit();
    }
}
