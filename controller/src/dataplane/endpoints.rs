//! Decides what the EndpointSlices of an instance should list: the proxies for the master's and the replicas'
//! Services, and the Sentinels that answer for the Sentinels' Service. The `publisher` writes them.

use std::collections::BTreeMap;
use std::time::Instant;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::discovery::v1::Endpoint;
use kube::ResourceExt;
use rolecall_api::names::Component;
use rolecall_api::stored::membership::Membership;
use rolecall_proxy::topology::Status;

use super::InstanceContext;
use super::peers::SILENT_AFTER;
use super::publisher::{DesiredSlice, WriterState, endpoint, reaches_any_server};
use super::slice_members::{Liveness, PodIdentity, Withdrawn};
use crate::plan::objects::Objects;
use crate::plan::render::owner_reference;

#[derive(Clone, Copy, PartialEq)]
enum Service {
    Master,
    Replicas,
    Sentinels,
}

struct SliceWriter<'a> {
    cx: InstanceContext<'a>,
    service: Service,
    name: &'a str,
    /// The time at which each silent Sentinel stopped answering, by its ordinal.
    silent_sentinels: BTreeMap<usize, Instant>,
}

pub async fn keep(cx: InstanceContext<'_>) {
    let InstanceContext { publisher, key, objects, changes, .. } = cx;
    let services = [
        (Service::Master, key.master_service()),
        (Service::Replicas, key.replica_service()),
        (Service::Sentinels, key.workload(Component::Sentinel)),
    ];
    let writers = services.map(|(service, name)| async move {
        let mut writer = SliceWriter { cx, service, name: &name, silent_sentinels: BTreeMap::new() };
        let cached = || objects.borrow().slices.get(&name).cloned();
        let desired =
            |listed: &[Endpoint], state: &mut WriterState| writer.desired(listed, state, &objects.borrow());
        publisher.keep_slice((&key.namespace, &name), Some(changes.subscribe()), cached, desired).await;
    });
    futures::future::join_all(writers).await;
}

impl SliceWriter<'_> {
    fn desired(
        &mut self,
        listed: &[Endpoint],
        state: &mut WriterState,
        objects: &Objects,
    ) -> Option<DesiredSlice> {
        let InstanceContext { fleet, publisher, key, .. } = self.cx;
        let (membership, status) = fleet.view(key)?;
        // A Service that we did not create, or that still has a selector, leads to another operator's pods.
        objects.services.get(self.name)?.spec.as_ref().filter(|spec| spec.selector.is_none())?;
        let has_quorum = status.reaches_sentinel_majority()
            || (membership.follows_external_master && reaches_any_server(&status));
        let mut proxies = || publisher.proxies(listed, &status, has_quorum, state);
        let (component, port, endpoints) = match self.service {
            Service::Master => (Component::Redis, membership.proxy_port, proxies()),
            Service::Replicas => (Component::Redis, membership.proxy_port + 1, proxies()),
            Service::Sentinels => {
                let sentinels = self.sentinels(listed, &membership, &status, objects, &mut state.withdrawn);
                (Component::Sentinel, Component::Sentinel.member_port(), sentinels)
            }
        };
        let owner = objects.resource_uid().map(|uid| owner_reference(key, &uid));
        Some(DesiredSlice { labels: key.labels(component), owner, port: (component.name(), port), endpoints })
    }

    fn sentinels(
        &mut self,
        listed: &[Endpoint],
        membership: &Membership,
        status: &Status,
        objects: &Objects,
        withdrawn: &mut Withdrawn,
    ) -> (Vec<Endpoint>, Withdrawn) {
        let (mut verified, mut livenesses) = (Vec::new(), BTreeMap::new());
        for (ordinal, address) in membership.addresses(Component::Sentinel).into_iter().enumerate() {
            let answers = status
                .sentinels
                .iter()
                .any(|sentinel| sentinel.address == address && sentinel.names.is_some());
            let pod = objects.staying_pod(self.cx.key, Component::Sentinel, ordinal);
            let Some(endpoint) = pod.and_then(|pod| self.sentinel_endpoint(pod, objects)) else { continue };
            let since = self.silent_sentinels.entry(ordinal).or_insert_with(Instant::now);
            let liveness = match (answers, since.elapsed() < SILENT_AFTER) {
                (true, _) => Liveness::Alive,
                (false, true) => Liveness::Unknown,
                (false, false) => Liveness::Silent,
            };
            livenesses.insert(PodIdentity::of(&endpoint), liveness);
            if answers {
                self.silent_sentinels.remove(&ordinal);
                verified.extend(status.reaches_sentinel_majority().then_some(endpoint));
            }
        }
        withdrawn.revise(listed, &verified, |pod| livenesses.get(pod).copied().unwrap_or(Liveness::Gone))
    }

    fn sentinel_endpoint(&self, pod: &Pod, objects: &Objects) -> Option<Endpoint> {
        let uid = pod.uid()?;
        let ip = pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()?;
        // Kubernetes lists the pod, with its zone, in the slice of the pod's own Service.
        let others = objects.slices.iter().filter(|(name, _)| *name != self.name);
        let listings = others.flat_map(|(_, slice)| &slice.endpoints);
        let zone = listings.filter(|it| PodIdentity::of(it).uid == uid).find_map(|it| it.zone.clone());
        let node_name = pod.spec.as_ref()?.node_name.clone();
        Some(Endpoint { node_name, zone, ..endpoint(&self.cx.key.namespace, &pod.name_any(), &uid, ip) })
    }
}
