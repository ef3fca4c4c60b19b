//! Holds what the controller's tasks share within one proxy pod.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use k8s_openapi::jiff::Timestamp;
use kube::Client;
use kube::api::{Api, DynamicObject};
use rolecall_api::names::Key;
use tokio::sync::watch;

use crate::dataplane::fleet::Fleet;
use crate::dataplane::publisher::Publisher;
use crate::k8s::requests::resources;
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
    pub fn api<K>(&self, key: &Key) -> Api<K>
    where
        K: kube::Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>,
    {
        Api::namespaced(self.client.clone(), &key.namespace)
    }

    pub fn slots(&self) -> MutexGuard<'_, RolloutSlots> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn resources(&self, namespace: Option<&str>) -> Api<DynamicObject> {
        resources(&self.client, namespace)
    }
}
