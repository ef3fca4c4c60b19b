//! Sums up what Kubernetes, the servers and the proxy each say of a member.

use std::time::Duration;

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use rolecall_api::amounts::Sizes;
use rolecall_api::memory::Grant;
use rolecall_api::names::{Component, Key, REVISION_HASH_LABEL};
use rolecall_api::stored::membership::Membership;
use rolecall_proxy::topology::Status;
use rolecall_servers::settings::SettingRefusal;
use rolecall_servers::snapshot::TopologySnapshot;

use super::{MemberState, PodGroup, RolloutInput, RolloutMember};
use crate::plan::objects::Objects;
use crate::plan::pod_state;
use crate::plan::render::Pin;
use crate::plan::resize::ResizeStep;

/// Describes the StatefulSets as they were last applied, and what the spec asks of a rollout.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workloads {
    /// This is the resource's generation.
    pub generation: i64,
    pub sets: [Workload; 2],
    pub membership: Membership,
    pub holds_master: bool,
    /// A new pod gets this `maxmemory`. It is 0 for none.
    pub maxmemory: u64,
    /// A new pod gets this memory limit, if any.
    pub limit: Option<Grant>,
    pub resize_timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workload {
    pub wanted: usize,
    pub size: usize,
    pub revision: Option<String>,
    pub sizes_mark: Option<String>,
    pub first_sizes: Option<Sizes>,
    /// This is the StatefulSet's generation.
    pub generation: Option<i64>,
    /// This is true if this release would render the template differently.
    pub is_behind: bool,
}

pub struct RolloutView<'a> {
    pub key: &'a Key,
    pub workloads: &'a Workloads,
    pub objects: &'a Objects,
    pub snapshot: &'a TopologySnapshot,
    /// The leader's own proxy routes by this.
    pub topology: &'a Status,
    pub master: Option<usize>,
    pub has_had_master: bool,
    /// These are by ordinal, with `None` for a server that has yet to be given its settings.
    pub refusals: &'a [Option<Vec<SettingRefusal>>],
    pub now: Timestamp,
}

impl RolloutView<'_> {
    /// Returns `None` unless Kubernetes has seen the StatefulSets as we applied them, and would make pods from those.
    pub fn rollout_input(&self) -> Option<RolloutInput> {
        let membership = &self.workloads.membership;
        let voters = membership.addresses(Component::Sentinel);
        Some(RolloutInput {
            redis: self.group(Component::Redis, self.snapshot.servers.len())?,
            sentinels: self.group(Component::Sentinel, self.snapshot.sentinels.len())?,
            master: self.master,
            has_had_master: self.has_had_master,
            holds_master: self.workloads.holds_master,
            least_replicas: membership.least_replicas(),
            data_fits: self.data_fits(),
            has_stale_voters: self
                .snapshot
                .views()
                .any(|view| view.peers.iter().any(|peer| !voters.contains(&peer.address))),
        })
    }

    /// Returns the StatefulSet with its latest revision hash, once Kubernetes has seen our last write.
    pub(super) fn observed_set(&self, component: Component) -> Option<(&StatefulSet, &str)> {
        let generation = self.workloads.sets[component as usize].generation;
        let set = self.objects.stateful_set(self.key, component)?;
        let status = set
            .status
            .as_ref()
            .filter(|it| it.observed_generation == generation && set.metadata.generation == generation);
        Some((set, status?.update_revision.as_ref()?))
    }

    /// A pod that was made from the latest template would come back the same, whatever a webhook did to it.
    pub(super) fn has_other_revision(&self, pod: &Pod, component: Component) -> bool {
        let wanted = self.workloads.sets[component as usize].revision.as_deref();
        let latest = self.observed_set(component).map(|(_, hash)| hash);
        wanted.is_some_and(|it| Pin::revision_of(pod) != Some(it))
            && pod.labels().get(REVISION_HASH_LABEL).map(String::as_str) != latest
    }

    fn group(&self, component: Component, count: usize) -> Option<PodGroup> {
        let workload = self.observed_set(component).map(|_| &self.workloads.sets[component as usize])?;
        let member = |ordinal| {
            let Some(pod) = self.objects.staying_pod(self.key, component, ordinal) else {
                return RolloutMember { state: MemberState::Leaving, is_outdated: false };
            };
            let is_outdated = self.has_other_revision(pod, component)
                || self.resize(component, ordinal).is_some_and(|resize| resize.step == ResizeStep::RollOut);
            let state = match component {
                Component::Redis => self.redis_state(ordinal, is_outdated),
                Component::Sentinel => self.sentinel_state(ordinal),
            };
            let state = match state {
                None => absent_state(pod, component),
                // The new template may be what mends an old pod's probe.
                Some(MemberState::Settled) if !is_outdated && !pod_state::is_ready(pod) => {
                    MemberState::Joining
                }
                Some(state) => state,
            };
            RolloutMember { state, is_outdated }
        };
        Some(PodGroup {
            wanted: workload.wanted,
            size: workload.size,
            members: (0..count).map(member).collect(),
        })
    }

    fn redis_state(&self, ordinal: usize, is_outdated: bool) -> Option<MemberState> {
        let server = self.snapshot.server(ordinal)?;
        if self.master == Some(ordinal) {
            return Some(if self.topology.is_serving() {
                MemberState::Settled
            } else {
                MemberState::Joining
            });
        }
        let address = self.workloads.membership.address(Component::Redis, ordinal)?;
        let master = self.master.and_then(|master| self.snapshot.server(master));
        let is_caught_up = master.is_some_and(|master| server.follows(master))
            && self.topology.nodes.iter().any(|it| it.address == address && it.serves_reads);
        let is_as_asked = self.refusals.get(ordinal).and_then(Option::as_ref).is_some_and(|refusals| {
            is_outdated || !refusals.iter().any(|refusal| matches!(refusal, SettingRefusal::Skipped(_)))
        });
        Some(match is_as_asked && self.snapshot.views().all(|view| view.could_promote(address)) {
            _ if !is_caught_up => MemberState::Behind,
            true => MemberState::Settled,
            false => MemberState::Joining,
        })
    }

    fn sentinel_state(&self, ordinal: usize) -> Option<MemberState> {
        let membership = &self.workloads.membership;
        let view = self.snapshot.sentinels.get(ordinal)?.as_ref().ok()?.view.as_ref();
        let Some(view) = view.filter(|it| {
            it.down_for.is_none() && self.master.is_some() && membership.ordinal_of(it.master) == self.master
        }) else {
            return Some(MemberState::Behind);
        };
        let addresses = membership.addresses(Component::Sentinel);
        let sees_the_rest = self
            .snapshot
            .views_by_ordinal()
            .all(|(peer, _)| peer == ordinal || addresses.get(peer).is_some_and(|it| view.sees(*it)));
        Some(if sees_the_rest { MemberState::Settled } else { MemberState::Joining })
    }
}

fn absent_state(pod: &Pod, component: Component) -> MemberState {
    let is_ephemeral = component == Component::Redis && pod_state::claims(pod).next().is_none();
    match pod_state::is_stuck(pod, component) {
        true => MemberState::Stuck { has_data_to_lose: is_ephemeral && pod_state::has_run(pod, component) },
        false => MemberState::Silent,
    }
}
