//! Drops what the controller never reads from the objects that it caches. Pods are most of a fleet's memory.

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Pod, PodSpec, Secret, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::DynamicObject;
use rolecall_api::layout::{MEMORY_VARIABLE, TLS_FOLDER};

use crate::plan::render::Pin;

pub trait Trim {
    fn trim(&mut self) {}
}

impl Trim for ConfigMap {}
impl Trim for DynamicObject {}
impl Trim for EndpointSlice {}
impl Trim for PersistentVolumeClaim {}
impl Trim for PodDisruptionBudget {}
impl Trim for Secret {}
impl Trim for Service {}

impl Trim for Pod {
    fn trim(&mut self) {
        self.spec.iter_mut().for_each(Trim::trim);
        if let Some(status) = &mut self.status {
            let containers = status.container_statuses.iter_mut().chain(&mut status.init_container_statuses);
            containers.flatten().for_each(|container| container.volume_mounts = None);
        }
    }
}

impl Trim for StatefulSet {
    fn trim(&mut self) {
        // Without a pin, its own template may be the one to keep.
        if Pin::read(self).is_some() {
            self.spec.iter_mut().flat_map(|spec| &mut spec.template.spec).for_each(Trim::trim);
        }
    }
}

impl Trim for PodSpec {
    fn trim(&mut self) {
        (self.affinity, self.tolerations, self.topology_spread_constraints) = (None, None, None);
        keep_only(&mut self.volumes, |volume| volume.persistent_volume_claim.is_some());
        for container in self.containers.iter_mut().chain(self.init_containers.iter_mut().flatten()) {
            keep_only(&mut container.env, |variable| variable.name == MEMORY_VARIABLE);
            keep_only(&mut container.volume_mounts, |mount| mount.mount_path == TLS_FOLDER);
        }
    }
}

fn keep_only<T>(list: &mut Option<Vec<T>>, is_read: impl FnMut(&T) -> bool) {
    if let Some(list) = list {
        list.retain(is_read);
        list.shrink_to_fit();
    }
}
