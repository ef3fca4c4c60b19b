//! Puts the proxies in front of Redis pods that someone else runs.
//!
//! It watches the pods for the addresses to probe (`members`), lists the live proxies in the release's
//! Services, and if asked keeps the pods' role label true (`roles`). It writes nothing else.
//!
//! It needs no CRD, and holds no lease because it decides nothing: the other operator's Sentinels fail over.

mod members;
mod roles;

use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use futures::future::{OptionFuture, join_all};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use kube::api::Api;
use kube::runtime::reflector::{self, Store};
use kube::{Resource, ResourceExt};
use members::ServerAddresses;
pub use members::ServerPorts;
use rolecall_api::names::labels;
use rolecall_proxy::topology::{Status, TopologyConfig};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{info, warn};

use super::publisher::{DesiredSlice, Publisher, WriterState, reaches_any_server};
use super::saved_routes::StateFolder;
use crate::k8s::requests::ApiObject;
use crate::k8s::supervise::supervise;
use crate::k8s::watcher::for_each_event;
use crate::options::OwnPod;

/// This label is on the Services that lead to the proxies, and on their slices. Its value is the release.
const ATTACHED_LABEL: &str = "rolecall.dev/attached";
const MEMBERS_FILE: &str = "members.json";
const TICK: Duration = Duration::from_millis(250);

pub struct AttachOptions {
    /// The name of this release's Deployment and Service.
    pub release: String,
    pub pod: OwnPod,
    /// This label selector and the next one apply to pods in this pod's namespace.
    pub selector: String,
    pub sentinel_selector: Option<String>,
    pub ports: ServerPorts,
    /// Each Service, with the port of this pod that it leads to.
    pub services: Vec<(String, u16)>,
    pub keeps_role_label: bool,
    /// This folder outlasts the container, and keeps the addresses for a restart during an API outage.
    pub state_folder: Option<PathBuf>,
}

pub struct Attachment {
    options: AttachOptions,
    publisher: Publisher,
    config: watch::Sender<TopologyConfig>,
    status: watch::Receiver<Status>,
}

impl Attachment {
    /// Starts watching, and puts the pods' addresses into `config`. Call it on the runtime of the probes.
    pub async fn start(
        options: AttachOptions,
        config: watch::Sender<TopologyConfig>,
        status: watch::Receiver<Status>,
        peer_listener: TcpListener,
    ) -> Result<Arc<Self>> {
        let (publisher, runtime) =
            Publisher::start(options.pod.clone(), options.release.clone(), peer_listener).await?;
        let shared = Arc::new(Self { options, publisher, config, status });
        let own = shared.clone();
        let run = async move {
            tokio::join!(
                supervise("peers", || own.publisher.follow_peers()),
                supervise("pods", || own.follow_pods()),
                supervise("endpoints", || own.keep_slices()),
            );
        };
        std::thread::Builder::new().name("kubernetes".into()).spawn(move || runtime.block_on(run))?;
        Ok(shared)
    }

    pub async fn has_servers(&self) {
        let _ = self.config.subscribe().wait_for(|config| !config.backends.is_empty()).await;
    }

    /// Whether a Service has ever led to this pod.
    pub fn was_listed(&self) -> bool {
        self.publisher.was_listed.load(Ordering::Relaxed)
    }

    /// Withdraws this pod from the Services, and returns whether that was seen to succeed before the deadline.
    pub async fn leave_services(&self) -> bool {
        self.publisher.leave_services().await
    }

    async fn follow_pods(&self) {
        let AttachOptions { selector, sentinel_selector, keeps_role_label, .. } = &self.options;
        let (redis, follow_redis) = self.watch::<Pod>(selector);
        let (sentinels, follow_sentinels) =
            sentinel_selector.as_ref().map(|it| self.watch::<Pod>(it)).unzip();
        let label =
            keeps_role_label.then(|| roles::keep(self.api(), &redis, &self.options.ports, &self.status));
        tokio::join!(
            follow_redis,
            OptionFuture::from(follow_sentinels),
            OptionFuture::from(label),
            self.keep_members(&redis, sentinels.as_ref()),
        );
    }

    async fn keep_members(&self, redis: &Store<Pod>, sentinels: Option<&Store<Pod>>) {
        let folder = StateFolder(self.options.state_folder.clone());
        let saved = folder.load(MEMBERS_FILE);
        saved.iter().for_each(|members: &ServerAddresses| self.config.send_modify(|it| members.put_into(it)));
        join_all([redis].into_iter().chain(sentinels).map(Store::wait_until_ready)).await;
        let (mut known, mut has_warned) = (saved, false);
        loop {
            let (sentinels, ports) = (sentinels.map(Store::state), &self.options.ports);
            match ServerAddresses::among(&redis.state(), sentinels.as_deref(), ports, known.as_ref()) {
                Ok(members) if Some(&members) != known.as_ref() => {
                    info!(redis = ?members.redis, sentinels = ?members.sentinels, "the pods to probe");
                    self.config.send_modify(|config| members.put_into(config));
                    if let Err(error) = folder.save(MEMBERS_FILE, &members) {
                        warn!(%error, "cannot save the addresses; a restart will need the API server");
                    }
                    (known, has_warned) = (Some(members), false);
                }
                Err(kind) if !std::mem::replace(&mut has_warned, true) => {
                    warn!(
                        "no {kind} pod that runs matches its selector; check that with kubectl get pods -l"
                    );
                }
                _ => {}
            }
            sleep(TICK).await;
        }
    }

    async fn keep_slices(&self) {
        let AttachOptions { release, pod, .. } = &self.options;
        let selector = format!("{ATTACHED_LABEL}={release}");
        let ((services, follow_services), (slices, follow_slices)) =
            (self.watch::<Service>(&selector), self.watch::<EndpointSlice>(&selector));
        let (services, slices) = (&services, &slices);
        let writers = self.options.services.iter().map(|(name, port)| {
            let desired = move |listed: &[Endpoint], state: &mut WriterState| {
                // The Service owns the slice, so that the slice is deleted with the release.
                let uid = services.find(|it| it.name_any() == *name)?.uid()?;
                let status = self.status.borrow().clone();
                Some(DesiredSlice {
                    labels: labels([(ATTACHED_LABEL, release)]),
                    owner: Some(json!({"apiVersion": "v1", "kind": "Service", "name": name, "uid": uid})),
                    port: ("redis", *port),
                    endpoints: self.publisher.proxies(listed, &status, has_quorum(&status), state),
                })
            };
            let cached = move || slices.find(|it| it.name_any() == *name);
            self.publisher.keep_slice((&pod.namespace, name), None, cached, desired)
        });
        tokio::join!(follow_services, follow_slices, join_all(writers));
    }

    /// Returns a cache of the selected objects, and the future that keeps it current.
    fn watch<K>(&self, selector: &str) -> (Store<K>, impl Future<Output = ()> + use<K>)
    where
        K: ApiObject + Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
    {
        let ((store, mut writer), api, selector) = (reflector::store(), self.api(), selector.to_owned());
        (
            store,
            async move { for_each_event(api, &selector, |event| writer.apply_watcher_event(&event)).await },
        )
    }

    fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.publisher.client.clone(), &self.options.pod.namespace)
    }
}

fn has_quorum(status: &Status) -> bool {
    if status.sentinels.is_empty() { reaches_any_server(status) } else { status.reaches_sentinel_majority() }
}
