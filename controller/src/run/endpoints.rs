//! Writes the EndpointSlices of the three Services without a selector.
//!
//! Every proxy does so, by compare-and-swap, since the lease may be on the node that died. Only
//! one that reaches a majority of the Sentinels adds itself or withdraws another.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointConditions, EndpointSlice};
use kube::ResourceExt;
use kube::api::PostParams;
use rolecall_proxy::topology::Status;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::cache::Objects;
use super::membership::{Hearing, Identity, Withdrawn, is_ready};
use super::peers::SILENCE;
use super::supervise::Complaints;
use super::{Context, URGENT_DEADLINE, call_within};
use crate::names::{Component, Key};
use crate::render::owner_reference;
use crate::roster::Roster;

const TICK: Duration = Duration::from_millis(100);
/// How long a proxy that reaches neither a master nor the Sentinels stays listed.
const CUT_OFF: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum Service {
    Master,
    Replicas,
    Sentinels,
}

struct Writer<'a> {
    context: &'a Context,
    key: &'a Key,
    service: Service,
    withdrawn: Withdrawn,
    sentinels_heard_at: BTreeMap<usize, Instant>,
    majority_at: Instant,
}

pub async fn keep(context: &Context, key: &Key, objects: watch::Receiver<Objects>) {
    let writers = [Service::Master, Service::Replicas, Service::Sentinels].map(|service| {
        let (withdrawn, sentinels_heard_at) = Default::default();
        Writer { context, key, service, withdrawn, sentinels_heard_at, majority_at: Instant::now() }
            .run(objects.clone())
    });
    futures::future::join_all(writers).await;
}

impl Writer<'_> {
    async fn run(mut self, mut objects: watch::Receiver<Objects>) {
        let (name, mut complaints) = (self.name(), Complaints::default());
        let version =
            |objects: &Objects| objects.slices.get(&name).and_then(|slice| slice.resource_version());
        let is_me = |it: &Endpoint| is_ready(it) && Identity::of(it).uid == self.context.options.pod.uid;
        let mut _listing = None;
        loop {
            sleep(TICK).await;
            let is_listed =
                objects.borrow().slices.get(&name).is_some_and(|it| it.endpoints.iter().any(is_me));
            _listing = is_listed.then(|| self.context.listings.subscribe());
            let Some((slice, withdrawn)) = self.decide(&objects.borrow()) else { continue };
            let seen = slice.resource_version();
            if complaints
                .about(&format!("update the EndpointSlice {name}"), self.write(slice).await)
                .await
                .is_some()
            {
                self.withdrawn = withdrawn;
                let _ = timeout(SILENCE, objects.wait_for(|objects| version(objects) != seen)).await;
            }
        }
    }

    fn name(&self) -> String {
        match self.service {
            Service::Master => self.key.master_service(),
            Service::Replicas => self.key.replica_service(),
            Service::Sentinels => self.key.workload(Component::Sentinel),
        }
    }

    /// `None` if the slice is right already.
    fn decide(&mut self, objects: &Objects) -> Option<(EndpointSlice, Withdrawn)> {
        let (roster, status) = self.context.fleet.view(self.key)?;
        let name = self.name();
        // Until we have made the Service, one of that name may be another operator's.
        objects.services.get(&name)?;
        let current = objects.slices.get(&name);
        let listed = current.map_or(&[][..], |slice| &slice.endpoints);
        let (component, port, (wanted, withdrawn)) = match self.service {
            Service::Master => (Component::Redis, roster.proxy_port, self.proxies(listed, &status)),
            Service::Replicas => (Component::Redis, roster.proxy_port + 1, self.proxies(listed, &status)),
            Service::Sentinels => {
                let port = Component::Sentinel.member_port();
                (Component::Sentinel, port, self.sentinels(listed, &roster, &status, objects))
            }
        };
        let has_port = current.and_then(|slice| slice.ports.as_ref()?.first()?.port) == Some(port.into());
        if wanted == listed && (has_port || wanted.is_empty()) {
            return None;
        }
        let mut labels = self.key.labels(component);
        labels.insert("kubernetes.io/service-name".into(), name.clone());
        labels.insert("endpointslice.kubernetes.io/managed-by".into(), "rolecall.dev".into());
        let slice = json!({
            "metadata": current.map_or_else(
                || json!({"name": name, "labels": labels, "ownerReferences": objects.resource().and_then(|it| it.uid()).map(|uid| [owner_reference(self.key, &uid)])}),
                |slice| json!(slice.metadata),
            ),
            "addressType": if self.context.options.pod.ip.is_ipv4() { "IPv4" } else { "IPv6" },
            "ports": [{"name": component.name(), "port": port}],
            "endpoints": wanted,
        });
        Some((serde_json::from_value(slice).ok()?, withdrawn))
    }

    fn proxies(&mut self, listed: &[Endpoint], status: &Status) -> (Vec<Endpoint>, Withdrawn) {
        let (peers, pod) = (&self.context.peers, &self.context.options.pod);
        let stopping = *self.context.stopping.borrow();
        let zone = peers.as_listed(&pod.uid).and_then(|endpoint| endpoint.zone);
        let me =
            endpoint(&pod.namespace, &pod.name, &pod.uid, pod.ip, Some(pod.node.clone()), zone, stopping);
        let is_me = |endpoint: &Endpoint| Identity::of(endpoint) == Identity::of(&me);
        if status.reaches_sentinel_majority() {
            self.majority_at = Instant::now();
        }
        let offers = if stopping {
            listed.iter().any(is_me)
        } else {
            status.settled && status.reaches_sentinel_majority()
        };
        let hearing = |peer: &Identity| match peers.hearing(peer) {
            Hearing::Silent if !peers.is_ready_for_kubernetes(peer) => Hearing::Gone,
            hearing => hearing,
        };
        let (mut wanted, withdrawn) =
            self.withdrawn.revise(listed, offers.then(|| me.clone()).as_slice(), hearing);
        let is_cut_off =
            self.majority_at.elapsed() > CUT_OFF && status.seconds_without_master > CUT_OFF.as_secs_f64();
        let is_live_peer = |peer: &Endpoint| {
            !is_me(peer) && is_ready(peer) && hearing(&Identity::of(peer)) == Hearing::Heard
        };
        if is_cut_off && listed.iter().any(is_live_peer) {
            wanted.retain(|endpoint| !is_me(endpoint));
        }
        (wanted, withdrawn)
    }

    fn sentinels(
        &mut self,
        listed: &[Endpoint],
        roster: &Roster,
        status: &Status,
        objects: &Objects,
    ) -> (Vec<Endpoint>, Withdrawn) {
        let (mut offers, mut hearings) = (Vec::new(), BTreeMap::new());
        for (ordinal, address) in roster.addresses(Component::Sentinel).into_iter().enumerate() {
            let answers = status
                .sentinels
                .iter()
                .any(|sentinel| sentinel.address == address && sentinel.names.is_some());
            let pod = objects.pods.get(&self.key.pod(Component::Sentinel, ordinal));
            let Some(endpoint) = pod.and_then(|pod| self.sentinel_endpoint(pod, objects)) else { continue };
            let heard_at = self.sentinels_heard_at.entry(ordinal).or_insert_with(Instant::now);
            let hearing = match (answers, heard_at.elapsed() < SILENCE) {
                (true, _) => Hearing::Heard,
                (false, true) => Hearing::Unknown,
                (false, false) => Hearing::Silent,
            };
            hearings.insert(Identity::of(&endpoint), hearing);
            if answers {
                *heard_at = Instant::now();
                offers.extend(status.reaches_sentinel_majority().then_some(endpoint));
            }
        }
        self.withdrawn.revise(listed, &offers, |pod| hearings.get(pod).copied().unwrap_or(Hearing::Gone))
    }

    fn sentinel_endpoint(&self, pod: &Pod, objects: &Objects) -> Option<Endpoint> {
        let uid = pod.uid().filter(|_| pod.metadata.deletion_timestamp.is_none())?;
        let ip = pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()?;
        // Kubernetes lists it, with its zone, for its own Service.
        let listings = objects
            .slices
            .iter()
            .filter(|(name, _)| **name != self.name())
            .flat_map(|(_, slice)| &slice.endpoints);
        let zone = listings
            .filter(|listing| Identity::of(listing).uid == uid)
            .find_map(|listing| listing.zone.clone());
        Some(endpoint(
            &self.key.namespace,
            &pod.name_any(),
            &uid,
            ip,
            pod.spec.as_ref()?.node_name.clone(),
            zone,
            false,
        ))
    }

    async fn write(&self, slice: EndpointSlice) -> Result<()> {
        let (api, name, params) =
            (self.context.api::<EndpointSlice>(self.key), self.name(), PostParams::default());
        match slice.resource_version() {
            Some(_) => call_within(URGENT_DEADLINE, api.replace(&name, &params, &slice)).await,
            None => call_within(URGENT_DEADLINE, api.create(&params, &slice)).await,
        }?;
        let ready = slice.endpoints.iter().filter(|endpoint| is_ready(endpoint));
        let pods: Vec<_> =
            ready.filter_map(|endpoint| endpoint.target_ref.as_ref()?.name.as_deref()).collect();
        info!(service = name, endpoints = pods.join(","), "endpoints changed");
        Ok(())
    }
}

/// One that is terminating gets clients only where no other is ready.
fn endpoint(
    namespace: &str,
    name: &str,
    uid: &str,
    ip: IpAddr,
    node_name: Option<String>,
    zone: Option<String>,
    terminating: bool,
) -> Endpoint {
    let (kind, namespace, name, uid) =
        (Some("Pod".into()), Some(namespace.into()), Some(name.into()), Some(uid.into()));
    Endpoint {
        addresses: vec![ip.to_string()],
        conditions: Some(EndpointConditions {
            ready: Some(!terminating),
            serving: Some(true),
            terminating: Some(terminating),
        }),
        target_ref: Some(ObjectReference { kind, namespace, name, uid, ..ObjectReference::default() }),
        node_name,
        zone,
        ..Endpoint::default()
    }
}
