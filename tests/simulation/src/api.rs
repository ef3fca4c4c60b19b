//! Models what the API server stores, and builds the leader's cache of it from real objects.

use std::sync::{Arc, LazyLock};

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{self as core, PodCondition, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DynamicObject, ObjectMeta};
use rolecall_api::amounts::Sizes;
use rolecall_api::layout::MEMORY_VARIABLE;
use rolecall_api::names::{
    ANY_POD, Component, Key, PROMOTE_ANNOTATION, REVISION_HASH_LABEL, SWITCHOVER_ANNOTATION, labels,
};
use rolecall_api::stored::master_record::Record;
use rolecall_controller::plan::objects::Objects;
use rolecall_controller::plan::resize::{ATTEMPT_ANNOTATION, ResizeAttempt, SIZES_ANNOTATION};
use serde_json::{from_value, json};

use crate::faults::{Scenario, Storage};
use crate::world::{MACHINES, MAX_PODS};

pub const DATA_BYTES: u64 = 100;
/// The data does not fit in the first.
pub const LIMITS: [u64; 3] = [80, 200, 400];

#[derive(Clone)]
pub struct Api {
    /// This rises with every write.
    pub version: u64,
    /// This is the spec, by component.
    pub wanted: [Set; 2],
    /// This rises with every change of the spec.
    pub generation: i64,
    pub sets: [Set; 2],
    /// The membership lists this many Redis pods.
    pub listed: usize,
    pub record: (Record, u64),
    pub asks_for_switchover: bool,
    /// A person has named this pod in the annotation for a promotion.
    pub chosen: Option<usize>,
    pub pods: [[Option<Pod>; MAX_PODS]; 2],
    has_volumes: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Set {
    pub size: usize,
    pub template: Template,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Template {
    pub revision: u32,
    pub never_starts: bool,
    pub limit: Option<u64>,
}

#[derive(Clone, Default)]
pub struct Pod {
    pub uid: u32,
    pub version: u64,
    /// The pod's label and annotations name this template.
    pub template: Template,
    pub limit: Option<u64>,
    pub attempt: Option<ResizeAttempt>,
    pub is_terminating: bool,
    pub status: PodStatus,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct PodStatus {
    pub has_run: bool,
    pub is_ready: bool,
    pub limit: Option<u64>,
    /// This is the limit that the kubelet has not granted, with its reason.
    pub pending: Option<(u64, &'static str)>,
}

pub struct Cache {
    pub api: Api,
    pub objects: Arc<Objects>,
}

static POD: LazyLock<core::Pod> = LazyLock::new(|| {
    let variable =
        json!({"name": MEMORY_VARIABLE, "valueFrom": {"resourceFieldRef": {"resource": "limits.memory"}}});
    let status = json!({"name": "", "image": "", "imageID": "", "ready": true, "restartCount": 0, "state": {"running": {}}});
    let spec = json!({"nodeName": "", "containers": [{"name": "", "env": [variable]}], "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": ""}}]});
    from_value(json!({"spec": spec, "status": {"containerStatuses": [status]}})).unwrap()
});

impl Api {
    pub fn new(scenario: &Scenario) -> Self {
        let template = Template { limit: scenario.resizes.then_some(LIMITS[2]), ..Template::default() };
        let wanted = [Set { size: scenario.replicas, template }, Set { size: MACHINES, ..Set::default() }];
        Self {
            version: 1,
            wanted,
            sets: wanted,
            listed: scenario.replicas,
            record: Default::default(),
            generation: 0,
            asks_for_switchover: false,
            chosen: None,
            pods: Default::default(),
            has_volumes: scenario.storage != Storage::EmptyDir,
        }
    }

    pub fn pod(&self, component: Component, ordinal: usize) -> Option<&Pod> {
        self.pods[component as usize][ordinal].as_ref()
    }

    pub fn change_pod(
        &mut self,
        component: Component,
        ordinal: usize,
        change: impl FnOnce(&mut Option<Pod>),
    ) {
        let pod = &mut self.pods[component as usize][ordinal];
        change(pod);
        self.version += 1;
        pod.iter_mut().for_each(|pod| pod.version = self.version);
    }

    pub fn delete_pod(&mut self, component: Component, ordinal: usize) {
        self.change_pod(component, ordinal, |pod| pod.iter_mut().for_each(|pod| pod.is_terminating = true));
    }

    /// Returns which pods exist, and which of them are leaving.
    pub fn lives(&self) -> Vec<(u32, bool)> {
        self.pods.iter().flatten().flatten().map(|pod| (pod.uid, pod.is_terminating)).collect()
    }
}

impl Template {
    pub fn hash(self) -> String {
        format!("{}-{}", self.revision, self.limit.unwrap_or_default())
    }

    pub fn mark(self) -> Option<String> {
        self.limit.map(|limit| json!(Sizes::of(&[container(Component::Redis, Some(limit))])).to_string())
    }
}

impl Cache {
    pub fn new(api: &Api) -> Self {
        let mut cache = Self {
            api: Api { version: 0, pods: Default::default(), ..api.clone() },
            objects: Arc::default(),
        };
        cache.follow(api);
        cache
    }

    /// Returns a pod's name and uid.
    pub fn identity(&self, component: Component, ordinal: usize) -> (String, Option<String>) {
        (
            Key::example().pod(component, ordinal),
            self.api.pod(component, ordinal).map(|pod| pod.uid.to_string()),
        )
    }

    pub fn follow(&mut self, api: &Api) {
        if self.api.version == api.version {
            return;
        }
        let (key, objects) = (Key::example(), Arc::make_mut(&mut self.objects));
        let requests = |api: &Api| (api.generation, api.asks_for_switchover, api.chosen);
        if self.api.version == 0 || requests(api) != requests(&self.api) {
            objects.resources.insert(key.name.clone(), resource(&key, api));
        }
        for component in Component::BOTH {
            let set = api.sets[component as usize];
            if self.api.version == 0 || set != self.api.sets[component as usize] {
                objects.stateful_sets.insert(key.workload(component), stateful_set(component, set));
            }
            let version = |api: &Api, ordinal| api.pod(component, ordinal).map(|pod| pod.version);
            for ordinal in (0..MAX_PODS).filter(|it| version(api, *it) != version(&self.api, *it)) {
                let name = key.pod(component, ordinal);
                match api.pod(component, ordinal) {
                    Some(pod) => {
                        objects.pods.insert(name.clone(), pod.object(name, component, api.has_volumes))
                    }
                    None => objects.pods.remove(&name),
                };
            }
        }
        self.api = api.clone();
    }
}

impl Pod {
    fn object(&self, name: String, component: Component, has_volumes: bool) -> Arc<core::Pod> {
        let mut pod = POD.clone();
        let (spec, status) = (pod.spec.as_mut().unwrap(), pod.status.as_mut().unwrap());
        spec.containers = vec![container(component, self.limit)];
        spec.volumes.take_if(|_| !has_volumes);
        spec.volumes
            .iter_mut()
            .flatten()
            .flat_map(|it| &mut it.persistent_volume_claim)
            .for_each(|it| it.claim_name = name.clone());
        status.container_statuses.take_if(|_| !self.status.has_run);
        for status in status.container_statuses.iter_mut().flatten() {
            (status.name, status.resources) = (component.name().into(), resources(self.status.limit));
        }
        let condition = |kind: &str, reason: &str| PodCondition {
            type_: kind.into(),
            status: "True".into(),
            reason: Some(reason.into()),
            ..PodCondition::default()
        };
        let pending = self.status.pending.map(|(_, reason)| condition("PodResizePending", reason));
        status.conditions =
            Some(pending.into_iter().chain(self.status.is_ready.then(|| condition("Ready", ""))).collect());

        let mut annotations = labels([("rolecall.dev/revision", &self.template.revision.to_string())]);
        annotations.extend(self.template.mark().map(|mark| (SIZES_ANNOTATION.into(), mark)));
        annotations
            .extend(self.attempt.as_ref().map(|it| (ATTEMPT_ANNOTATION.into(), json!(it).to_string())));
        pod.metadata.annotations = Some(annotations);
        pod.metadata.labels = Some(labels([(REVISION_HASH_LABEL, &self.template.hash())]));
        pod.metadata.deletion_timestamp = self.is_terminating.then_some(Time(Timestamp::UNIX_EPOCH));
        pod.metadata.name = Some(name);
        pod.into()
    }
}

pub fn container(component: Component, limit: Option<u64>) -> core::Container {
    let template = POD.spec.as_ref().unwrap().containers[0].clone();
    core::Container { name: component.name().into(), resources: resources(limit), ..template }
}

fn resources(limit: Option<u64>) -> Option<ResourceRequirements> {
    let limits = [("memory".to_owned(), Quantity(limit?.to_string()))].into();
    Some(ResourceRequirements { limits: Some(limits), ..ResourceRequirements::default() })
}

fn stateful_set(component: Component, Set { template, .. }: Set) -> Arc<StatefulSet> {
    let mut set = StatefulSet::default();
    let pod = set.spec.get_or_insert_default().template.spec.get_or_insert_default();
    pod.containers.push(container(component, template.limit));
    set.status.get_or_insert_default().update_revision = Some(template.hash());
    set.into()
}

fn resource(key: &Key, api: &Api) -> Arc<DynamicObject> {
    let switchover = api.asks_for_switchover.then(|| (SWITCHOVER_ANNOTATION.into(), ANY_POD.into()));
    let promotion = api.chosen.map(|it| (PROMOTE_ANNOTATION.into(), key.pod(Component::Redis, it)));
    let annotations = Some(switchover.into_iter().chain(promotion).collect());
    let metadata = ObjectMeta { generation: Some(api.generation), annotations, ..ObjectMeta::default() };
    DynamicObject { types: None, metadata, data: json!(null) }.into()
}
