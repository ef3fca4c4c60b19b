//! Writes the EndpointSlices of the Services that have no selector, so that they lead to live proxies.
//!
//! Every proxy writes them, by compare-and-swap, because the lease holder may be on the node that died. A proxy
//! adds itself or withdraws another only if it has quorum, which means that it is on the side of a partition that
//! can fail over.
//!
//! A proxy adds only itself. One that is cut off marks itself as terminating, if a live peer is listed. The Services
//! list proxies and not Redis pods, so a failover changes no slice.

use std::net::{IpAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointConditions, EndpointSlice};
use kube::api::{Api, PostParams};
use kube::{Client, ResourceExt};
use rolecall_api::names::Labels;
use rolecall_proxy::topology::Status;
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::peers::{self, Peers, SILENT_AFTER};
use super::slice_members::{Liveness, PodIdentity, Withdrawn, mark_terminating};
use crate::k8s::requests::{API_DEADLINE, URGENT_DEADLINE, call_within, client_with_runtime};
use crate::k8s::supervise::ErrorLog;
use crate::k8s::throttle::Throttle;
use crate::k8s::ticker::{Changes, Ticker};
use crate::options::OwnPod;
use crate::plan::objects::is_ready;

const TICK: Duration = Duration::from_millis(100);
/// A proxy that reaches neither a master nor the Sentinels stays listed for this long.
const CUT_OFF_AFTER: Duration = Duration::from_secs(2);

pub struct Publisher {
    pub client: Client,
    pub stopping: watch::Sender<bool>,
    pod: OwnPod,
    release: String,
    pub peers: Peers,
    /// This channel has one receiver for each EndpointSlice that sends new clients to this pod.
    listings: watch::Sender<()>,
    pub was_listed: AtomicBool,
    writing: Throttle,
}

/// What one writer knows of one slice.
#[derive(Default)]
pub struct WriterState {
    pub withdrawn: Withdrawn,
    lost_quorum_at: Option<Instant>,
}

/// The contents that a slice should have.
pub struct DesiredSlice {
    /// The labels and the owner are used only when the slice is created.
    pub labels: Labels,
    pub owner: Option<Value>,
    pub port: (&'static str, u16),
    /// The endpoints come with the state that the writer should have once they are written.
    pub endpoints: (Vec<Endpoint>, Withdrawn),
}

impl Publisher {
    /// Call it on the runtime of the probes, so that the heartbeats stop when that runtime stalls. Everything that
    /// talks to the API server must run on the other runtime, which it returns.
    pub async fn start(pod: OwnPod, release: String, listener: TcpListener) -> Result<(Self, Runtime)> {
        let peers = Peers::new(listener.local_addr()?.port(), format!("{}/{release}", pod.namespace));
        tokio::spawn(peers::send_heartbeats(
            tokio::net::TcpListener::from_std(listener)?,
            peers.heartbeat(&pod.uid),
        ));
        let (client, runtime) = client_with_runtime().await?;
        let (stopping, listings, was_listed, writing) = Default::default();
        Ok((Self { client, stopping, pod, release, peers, listings, was_listed, writing }, runtime))
    }

    pub async fn follow_peers(&self) {
        let api = Api::namespaced(self.client.clone(), &self.pod.namespace);
        self.peers.follow_kubernetes(api, &self.release).await;
    }

    /// Marks this pod as stopping, and waits until no Service sends new clients here. It returns false if the
    /// deadline passes first.
    pub async fn leave_services(&self) -> bool {
        self.stopping.send_replace(true);
        self.peers.changes.send_replace(());
        timeout(API_DEADLINE, self.listings.closed()).await.is_ok()
    }

    /// Keeps one slice as `desired` says, for ever. The slice has the name of its Service.
    pub async fn keep_slice(
        &self,
        (namespace, name): (&str, &str),
        changes: Option<Changes>,
        cached: impl Fn() -> Option<Arc<EndpointSlice>>,
        mut desired: impl FnMut(&[Endpoint], &mut WriterState) -> Option<DesiredSlice>,
    ) {
        let (mut state, mut ticker) = (WriterState::default(), Ticker::new(TICK, changes));
        let (api, mut errors) = (Api::namespaced(self.client.clone(), namespace), ErrorLog::default());
        let is_me = |it: &Endpoint| is_ready(it) && PodIdentity::of(it).uid == self.pod.uid;
        let (mut _listing, mut awaited) = (None, None);
        loop {
            let held = awaited.take();
            if held.is_none() {
                ticker.tick().await;
            }
            let current = cached();
            let listed = current.as_ref().map_or(&[][..], |slice| &slice.endpoints);
            _listing = listed.iter().any(is_me).then(|| self.listings.subscribe());
            self.was_listed.fetch_or(_listing.is_some(), Ordering::Relaxed);
            let Some(desired) = desired(listed, &mut state) else { continue };
            let Some(slice) = self.revised(name, current.as_deref(), &desired) else { continue };
            ticker.mark_active();
            let Ok(permit) = self.writing.permit(held).await.map_err(|permit| awaited = Some(permit)) else {
                continue;
            };
            let written = write(&api, &slice).await;
            drop(permit);
            if errors.about(&format!("update the EndpointSlice {name}"), written).await.is_some() {
                state.withdrawn = desired.endpoints.1;
                let written_at = Instant::now();
                while cached() == current && written_at.elapsed() < SILENT_AFTER {
                    sleep(TICK / 10).await;
                }
            }
        }
    }

    /// Returns the proxies that a slice should list.
    pub fn proxies(
        &self,
        listed: &[Endpoint],
        status: &Status,
        has_quorum: bool,
        state: &mut WriterState,
    ) -> (Vec<Endpoint>, Withdrawn) {
        let (peers, pod, stopping) = (&self.peers, &self.pod, *self.stopping.borrow());
        let zone = peers.as_listed(&pod.uid).and_then(|endpoint| endpoint.zone);
        let node_name = Some(pod.node.clone());
        let mut me = Endpoint { node_name, zone, ..endpoint(&pod.namespace, &pod.name, &pod.uid, pod.ip) };
        if stopping {
            mark_terminating(&mut me);
        }
        let is_me = |endpoint: &Endpoint| PodIdentity::of(endpoint) == PodIdentity::of(&me);
        state.lost_quorum_at = (!has_quorum).then(|| state.lost_quorum_at.unwrap_or_else(Instant::now));
        let verified = if stopping { listed.iter().any(is_me) } else { status.settled && has_quorum };
        let liveness = |peer: &PodIdentity| match peers.liveness(peer) {
            Liveness::Silent if !peers.is_ready_for_kubernetes(peer) => Liveness::Gone,
            liveness => liveness,
        };
        let (mut wanted, withdrawn) =
            state.withdrawn.revise(listed, verified.then(|| me.clone()).as_slice(), liveness);
        let is_cut_off = state.lost_quorum_at.is_some_and(|at| at.elapsed() > CUT_OFF_AFTER)
            && status.seconds_without_master > CUT_OFF_AFTER.as_secs_f64();
        let is_live_peer = |peer: &Endpoint| {
            !is_me(peer) && is_ready(peer) && liveness(&PodIdentity::of(peer)) == Liveness::Alive
        };
        if is_cut_off && listed.iter().any(is_live_peer) {
            wanted.iter_mut().filter(|endpoint| is_me(endpoint)).for_each(mark_terminating);
        }
        (wanted, withdrawn)
    }

    /// Returns the slice to write, or `None` if the current one is already right.
    fn revised(
        &self,
        name: &str,
        current: Option<&EndpointSlice>,
        desired: &DesiredSlice,
    ) -> Option<EndpointSlice> {
        let (listed, wanted) = (current.map_or(&[][..], |slice| &slice.endpoints), &desired.endpoints.0);
        let port = current.and_then(|slice| slice.ports.as_ref()?.first()?.port);
        if wanted == listed && (port == Some(desired.port.1.into()) || wanted.is_empty()) {
            return None;
        }
        let mut labels = desired.labels.clone();
        labels.insert("kubernetes.io/service-name".into(), name.into());
        labels.insert("endpointslice.kubernetes.io/managed-by".into(), "rolecall.dev".into());
        let new =
            json!({"name": name, "labels": labels, "ownerReferences": desired.owner.as_ref().map(|it| [it])});
        let slice = json!({
            "metadata": current.map_or(new, |slice| json!(slice.metadata)),
            "addressType": if self.pod.ip.is_ipv4() { "IPv4" } else { "IPv6" },
            "ports": [{"name": desired.port.0, "port": desired.port.1}],
            "endpoints": wanted,
        });
        serde_json::from_value(slice).ok()
    }
}

/// This takes the place of a majority of the Sentinels where no Sentinel watches the servers.
pub fn reaches_any_server(status: &Status) -> bool {
    status.nodes.iter().any(|node| node.probe_seconds.is_some())
}

async fn write(api: &Api<EndpointSlice>, slice: &EndpointSlice) -> Result<()> {
    let (name, params) = (slice.name_any(), PostParams::default());
    match slice.resource_version() {
        Some(_) => call_within(URGENT_DEADLINE, api.replace(&name, &params, slice)).await,
        None => call_within(URGENT_DEADLINE, api.create(&params, slice)).await,
    }?;
    let ready = slice.endpoints.iter().filter(|endpoint| is_ready(endpoint));
    let endpoints = ready.filter_map(|endpoint| endpoint.target_ref.as_ref()?.name.as_deref()).join(",");
    info!(service = name, endpoints, "endpoints changed");
    Ok(())
}

/// Describes a pod as a ready endpoint.
pub(super) fn endpoint(namespace: &str, name: &str, uid: &str, ip: IpAddr) -> Endpoint {
    let (kind, namespace, name, uid) =
        (Some("Pod".into()), Some(namespace.into()), Some(name.into()), Some(uid.into()));
    Endpoint {
        addresses: vec![ip.to_string()],
        conditions: Some(EndpointConditions {
            ready: Some(true),
            serving: Some(true),
            terminating: Some(false),
        }),
        target_ref: Some(ObjectReference { kind, namespace, name, uid, ..ObjectReference::default() }),
        ..Endpoint::default()
    }
}
