//! The Kubernetes objects of one instance, as plain data. The cache fills them in, and every plan reads them.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Secret, Service};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::ResourceExt;
use kube::api::DynamicObject;
use rolecall_api::amounts::number;
use rolecall_api::instance::volumes::claim_size;
use rolecall_api::names::{Component, Key, is_paused};
use rolecall_api::stored::master_record::Record;
use rolecall_api::stored::membership::Membership;
use rolecall_api::stored::users::Users;

use super::pod_state;

pub type Named<K> = BTreeMap<String, Arc<K>>;

/// These are one instance's objects. `k8s::trim` has removed parts of the pods and StatefulSets.
#[derive(Clone, Default)]
pub struct Objects {
    pub resources: Named<DynamicObject>,
    pub config_maps: Named<ConfigMap>,
    pub secrets: Named<Secret>,
    pub services: Named<Service>,
    pub stateful_sets: Named<StatefulSet>,
    pub budgets: Named<PodDisruptionBudget>,
    pub slices: Named<EndpointSlice>,
    pub pods: Named<Pod>,
    pub claims: Named<PersistentVolumeClaim>,
}

impl Objects {
    pub fn resource(&self) -> Option<&Arc<DynamicObject>> {
        self.resources.values().next()
    }

    pub fn resource_uid(&self) -> Option<String> {
        self.resource()?.uid()
    }

    #[cfg(test)]
    pub fn of_resource(resource: DynamicObject) -> Self {
        Self { resources: [(resource.name_any(), resource.into())].into(), ..Self::default() }
    }

    /// Returns an annotation of the resource.
    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.resource()?.annotations().get(name).map(String::as_str)
    }

    pub fn is_paused(&self) -> bool {
        self.resource().is_some_and(|resource| is_paused(resource.annotations()))
    }

    pub fn pod(&self, key: &Key, component: Component, ordinal: usize) -> Option<&Pod> {
        self.pods.get(&key.pod(component, ordinal)).map(AsRef::as_ref)
    }

    /// Returns that pod, unless it is terminating.
    pub fn staying_pod(&self, key: &Key, component: Component, ordinal: usize) -> Option<&Pod> {
        self.pod(key, component, ordinal).filter(|pod| !pod_state::is_terminating(pod))
    }

    pub fn stateful_set(&self, key: &Key, component: Component) -> Option<&StatefulSet> {
        self.stateful_sets.get(&key.workload(component)).map(AsRef::as_ref)
    }

    /// A Redis pod that no node has taken, and whose claim is unbound, has no data to wait for.
    pub fn may_hold_data(&self, key: &Key, ordinal: usize) -> bool {
        let Some(pod) = self.pod(key, Component::Redis, ordinal) else { return true };
        let is_blank = |name: &String| {
            let spec = self.claims.get(name).and_then(|claim| claim.spec.as_ref());
            spec.is_some_and(|spec| {
                spec.volume_name.is_none() && spec.data_source.is_none() && spec.data_source_ref.is_none()
            })
        };
        pod.spec.as_ref().is_none_or(|spec| spec.node_name.is_some()) || !pod_state::claims(pod).all(is_blank)
    }

    pub fn membership(&self, key: &Key) -> Option<Membership> {
        Membership::read(self.config_maps.get(&key.membership())?)
    }

    pub fn users(&self, key: &Key) -> Option<Users> {
        Users::in_secret(self.secrets.get(&key.internal_secret())?)
    }

    /// Returns `None` if the record is damaged.
    pub fn record(&self, key: &Key) -> Option<Record> {
        let secret = self.secrets.get(&key.internal_secret());
        secret.map_or_else(|| Some(Record::default()), |secret| Record::in_secret(secret))
    }

    pub fn is_empty(&self) -> bool {
        let Self { resources, config_maps, secrets, services, stateful_sets, budgets, slices, pods, claims } =
            self;
        let small = resources.len() + config_maps.len() + secrets.len() + services.len();
        small + stateful_sets.len() + budgets.len() + slices.len() + pods.len() + claims.len() == 0
    }
}

/// Returns the capacity in bytes of the smallest claim that a pod uses.
pub fn smallest_volume(objects: &Objects) -> Option<u64> {
    let claims = objects.pods.values().flat_map(|pod| pod_state::claims(pod));
    claims.filter_map(|name| capacity(objects.claims.get(name)?)).min()
}

fn capacity(claim: &PersistentVolumeClaim) -> Option<u64> {
    let bound = claim.status.as_ref().and_then(|status| status.capacity.as_ref()?.get("storage"));
    number("storage", &bound.or(claim_size(claim))?.0)
}

pub fn is_ready(endpoint: &Endpoint) -> bool {
    endpoint.conditions.as_ref().and_then(|conditions| conditions.ready).unwrap_or(true)
}
