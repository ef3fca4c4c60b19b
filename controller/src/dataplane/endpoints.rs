//! What the EndpointSlices of an instance's three Services without a selector should list.

use std::collections::BTreeMap;
use std::time::Instant;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::discovery::v1::Endpoint;
use kube::ResourceExt;
use rolecall_api::names::{Component, Key};
use rolecall_api::stored::membership::Membership;
use rolecall_proxy::topology::Status;
use tokio::sync::watch;

use super::fleet::Fleet;
use super::peers::SILENCE;
use super::publisher::{Memory, Publisher, Wish, endpoint, reaches_a_node};
use super::slice_members::{Hearing, Identity, Withdrawn};
use crate::k8s::ticker::Changes;
use crate::plan::objects::Objects;
use crate::plan::render::owner_reference;

#[derive(Clone, Copy, PartialEq)]
enum Service {
    Master,
    Replicas,
    Sentinels,
}

struct Lister<'a> {
    fleet: &'a Fleet,
    publisher: &'a Publisher,
    key: &'a Key,
    service: Service,
    /// Since when, by ordinal.
    silent_sentinels: BTreeMap<usize, Instant>,
}

pub async fn keep(
    fleet: &Fleet,
    publisher: &Publisher,
    key: &Key,
    objects: watch::Receiver<Objects>,
    changes: Changes,
) {
    let (objects, changes) = (&objects, &changes);
    let writers = [Service::Master, Service::Replicas, Service::Sentinels].map(|service| async move {
        let mut lister = Lister { fleet, publisher, key, service, silent_sentinels: BTreeMap::new() };
        let name = lister.name();
        let cached = || objects.borrow().slices.get(&name).cloned();
        let wish = |listed: &[Endpoint], memory: &mut Memory| lister.wish(listed, memory, &objects.borrow());
        publisher.keep_slice((&key.namespace, &name), Some(changes.clone()), cached, wish).await;
    });
    futures::future::join_all(writers).await;
}

impl Lister<'_> {
    fn name(&self) -> String {
        match self.service {
            Service::Master => self.key.master_service(),
            Service::Replicas => self.key.replica_service(),
            Service::Sentinels => self.key.workload(Component::Sentinel),
        }
    }

    fn wish(&mut self, listed: &[Endpoint], memory: &mut Memory, objects: &Objects) -> Option<Wish> {
        let (membership, status) = self.fleet.view(self.key)?;
        // One that we have not made, or that still has a selector, leads to another operator's pods.
        objects.services.get(&self.name())?.spec.as_ref().filter(|spec| spec.selector.is_none())?;
        let has_footing = status.reaches_sentinel_majority()
            || (membership.follows_external_master && reaches_a_node(&status));
        let mut proxies = || self.publisher.proxies(listed, &status, has_footing, memory);
        let (component, port, endpoints) = match self.service {
            Service::Master => (Component::Redis, membership.proxy_port, proxies()),
            Service::Replicas => (Component::Redis, membership.proxy_port + 1, proxies()),
            Service::Sentinels => {
                let sentinels = self.sentinels(listed, &membership, &status, objects, &mut memory.withdrawn);
                (Component::Sentinel, Component::Sentinel.member_port(), sentinels)
            }
        };
        let owner = objects.resource().and_then(|it| it.uid()).map(|uid| owner_reference(self.key, &uid));
        Some(Wish { labels: self.key.labels(component), owner, port: (component.name(), port), endpoints })
    }

    fn sentinels(
        &mut self,
        listed: &[Endpoint],
        membership: &Membership,
        status: &Status,
        objects: &Objects,
        withdrawn: &mut Withdrawn,
    ) -> (Vec<Endpoint>, Withdrawn) {
        let (mut offers, mut hearings) = (Vec::new(), BTreeMap::new());
        for (ordinal, address) in membership.addresses(Component::Sentinel).into_iter().enumerate() {
            let answers = status
                .sentinels
                .iter()
                .any(|sentinel| sentinel.address == address && sentinel.names.is_some());
            let pod = objects.pods.get(&self.key.pod(Component::Sentinel, ordinal));
            let Some(endpoint) = pod.and_then(|pod| self.sentinel_endpoint(pod, objects)) else { continue };
            let since = self.silent_sentinels.entry(ordinal).or_insert_with(Instant::now);
            let hearing = match (answers, since.elapsed() < SILENCE) {
                (true, _) => Hearing::Heard,
                (false, true) => Hearing::Unknown,
                (false, false) => Hearing::Silent,
            };
            hearings.insert(Identity::of(&endpoint), hearing);
            if answers {
                self.silent_sentinels.remove(&ordinal);
                offers.extend(status.reaches_sentinel_majority().then_some(endpoint));
            }
        }
        withdrawn.revise(listed, &offers, |pod| hearings.get(pod).copied().unwrap_or(Hearing::Gone))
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
}
