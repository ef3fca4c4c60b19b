//! Holds what the controller's tasks share within one proxy pod.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use anyhow::Result;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, DynamicObject, Patch, PatchParams};
use kube::{Client, Resource};
use parking_lot::Mutex;
use rolecall_api::names::Key;
use serde_json::Value;
use tokio::sync::watch;

use crate::dataplane::fleet::Fleet;
use crate::dataplane::publisher::Publisher;
use crate::k8s::requests::{call, resources};
use crate::k8s::throttle::Throttle;
use crate::options::ControllerOptions;
use crate::plan::objects::Objects;
use crate::plan::rollout::RolloutSlots;

pub struct Context {
    pub options: ControllerOptions,
    pub client: Client,
    pub fleet: Arc<Fleet>,
    pub leading: watch::Sender<bool>,
    /// The controller's thread last ran at this time.
    pub alive_at: watch::Sender<Instant>,
    pub started_at: Timestamp,
    /// The lease had last been renewed at this time when this process started. After every proxy has died, nothing else
    /// says until when the stored statuses were kept true.
    pub earlier_renewal: OnceLock<Timestamp>,
    pub publisher: Publisher,
    /// This is the message for users while the installed CRD lacks fields of ours.
    pub crd_problem: watch::Sender<Option<String>>,
    /// This is held while evicting for a resize, or two resizes could each take one of an instance's last two replicas.
    pub preempting: tokio::sync::Mutex<()>,
    pub applying: Throttle,
    pub labelling: Throttle,
    pub slots: Mutex<RolloutSlots>,
    /// This holds each instance's objects, for as long as it is served.
    pub served: Mutex<BTreeMap<Key, watch::Receiver<Objects>>>,
    pub synced_namespaces: AtomicUsize,
}

impl Context {
    pub fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self, key: &Key) -> Api<K> {
        Api::namespaced(self.client.clone(), &key.namespace)
    }

    pub fn resources(&self, key: &Key) -> Api<DynamicObject> {
        resources(&self.client, Some(&key.namespace))
    }

    /// Sends a merge patch of the instance's status. A `resourceVersion` in it makes the write a compare-and-swap.
    pub async fn patch_status(&self, key: &Key, patch: Value) -> Result<DynamicObject> {
        call(self.resources(key).patch_status(&key.name, &PatchParams::default(), &Patch::Merge(patch))).await
    }
}
