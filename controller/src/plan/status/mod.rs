//! Computes the status from what the other loops found. The result stays the same for as long as nothing happens.
//!
//! [`describe`] lists the conditions. Each has one method of [`StatusInput`] that returns a [`Check`], except for
//! `Ready`, which combines several checks. To add a condition, add a `ConditionType` and its `Reason`s in the API crate's
//! `resource/reasons.rs`, write such a method, add a line to that list, and say in [`transitions`] when it is worth an event.
//!
//! | Module | Computes |
//! |---|---|
//! | This one | `Ready`, `Available`, `Applied`, and the list of pods |
//! | `progress`, with [`annotations`] | `UpToDate` and `Degraded` |
//! | [`history`] | The changes of master, and the writes that each may have lost |
//! | `memory` | The master's memory |
//! | [`transitions`] | When a change is written, and which events go with it |

pub mod annotations;
pub mod history;
mod memory;
mod progress;
pub mod transitions;

use std::sync::Arc;

use history::{HistoryInput, PodLog};
use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use rolecall_api::names::{Component, Key, PROMOTE_ANNOTATION};
use rolecall_api::resource::{
    ConditionType, DurabilityStatus, NodeStatus, OldPasswordStatus, Reason, RedisFailoverStatus,
};
use rolecall_api::stored::membership::Membership;
use rolecall_proxy::relay::DurabilityStats;
use rolecall_proxy::topology::Status;
use rolecall_redis::info::ServerInfo;
use rolecall_redis::write_state::WriteRefusal;
use rolecall_servers::snapshot::{ManagedView, TopologySnapshot};
use rolecall_servers::write_probes::FENCE;

use super::objects::is_ready;
use super::outcomes::{Applied, Assessment};
use super::stored;
use crate::plan::bootstrap::BootstrapWait;
use crate::plan::objects::Objects;
use crate::plan::pod_state;
use crate::plan::recovery::RecoveryBlocker;

const MAX_MESSAGE_BYTES: usize = 2000;

pub struct StatusInput<'a> {
    pub key: &'a Key,
    pub applied: &'a Applied,
    pub assessment: Option<&'a Assessment>,
    /// This is the assessment's membership, or else the one that this proxy routes by.
    pub membership: Option<&'a Membership>,
    /// The leader's own proxy routes by this.
    pub topology: &'a Status,
    pub durability: Option<DurabilityStats>,
    pub objects: &'a Objects,
    pub crd_problem: Option<String>,
    /// This is the release that serves the instance.
    pub release: &'a str,
    /// These say, by component, why a pod cannot be created.
    pub refused_pods: &'a [Option<String>; 2],
    pub pod_log: &'a PodLog,
    pub earlier_renewal: Option<Timestamp>,
}

/// An error holds the reason and the message of a condition that shows trouble.
pub type Check = Result<(), (Reason, String)>;

/// Fails with that reason if there is a message.
fn fail_on(reason: Reason, message: Option<String>) -> Check {
    message.map_or(Ok(()), |message| Err((reason, message)))
}

/// Returns the ordinals of that component's members that did not answer.
fn silent(snapshot: &TopologySnapshot, component: Component) -> Vec<usize> {
    let count = if component == Component::Redis { snapshot.servers.len() } else { snapshot.sentinels.len() };
    (0..count).filter(|ordinal| !snapshot.answers(component, *ordinal)).collect()
}

pub fn describe(
    input: &StatusInput<'_>,
    before: &RedisFailoverStatus,
    now: Timestamp,
) -> RedisFailoverStatus {
    let (nodes, generation) = (input.nodes(), input.applied.generation);
    let master = nodes.iter().find(|node| node.role == "master").map(|node| node.name.clone());
    let (applied, available) = (input.is_applied(), input.is_available());
    let not_degraded = input.check_not_degraded();
    let is_copy = input
        .assessment
        .is_some_and(|it| it.master == Err(RecoveryBlocker::Bootstrap(BootstrapWait::Copying)));
    let (ready, healthy_message) = match is_copy && nodes.iter().all(|node| node.in_sync) {
        true => (applied.clone(), "Every pod is in sync with the external master, and serves reads"),
        false => {
            let ready = applied.clone().and(available.clone()).and(input.is_at_rest());
            let healthy_message = match nodes.len() {
                _ if not_degraded.is_err() => "Every pod is in place, but see the condition Degraded",
                1 => "Every pod is in place. With one Redis pod, there is no failover",
                _ => "Every pod is in place, and Sentinel can fail over",
            };
            (ready.and_then(|()| input.is_whole(&nodes)), healthy_message)
        }
    };
    let condition = |kind: ConditionType, check: Check, healthy_message: &str| {
        let status = kind.status(check.is_ok());
        let (reason, mut message) = check.err().unwrap_or((kind.healthy_reason(), healthy_message.into()));
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        let earlier = before.condition(kind).filter(|earlier| earlier.status == status);
        let whole_second = Time(Timestamp::from_second(now.as_second()).unwrap_or(now));
        Condition {
            type_: kind.as_str().into(),
            status: status.into(),
            reason: reason.as_str().into(),
            message,
            observed_generation: Some(generation),
            last_transition_time: earlier
                .map_or(whole_second, |earlier| earlier.last_transition_time.clone()),
        }
    };
    let sentinels = input.membership.map_or(0, |membership| membership.sentinels.len());
    let conditions = vec![
        condition(ConditionType::Ready, ready, healthy_message),
        condition(ConditionType::Available, available, "The master takes writes through its Service"),
        condition(ConditionType::Applied, applied, "The objects and the servers' settings match the spec"),
        condition(ConditionType::UpToDate, input.is_up_to_date(), "Every pod runs the newest template"),
        condition(ConditionType::Degraded, not_degraded, "Nothing needs a person"),
    ];
    let memory_use = input.topology.writes.map(|writes| writes.memory);
    let (master_process, master_changes) = match input.membership {
        Some(membership) => {
            let StatusInput { key, topology, objects, pod_log: pods, earlier_renewal, .. } = *input;
            HistoryInput { key, membership, topology, objects, pods, before, earlier_renewal, now }
                .history(&nodes)
        }
        None => (before.master_process.clone(), before.master_changes.clone()),
    };
    RedisFailoverStatus {
        observed_generation: generation,
        redis: format!("{}/{}", nodes.iter().filter(|node| node.in_sync).count(), nodes.len()),
        sentinels: format!("{}/{sentinels}", input.answering_sentinels()),
        proxy_port: input.membership.map(|membership| membership.proxy_port.into()),
        memory: memory::describe(memory_use, before.memory.as_ref(), conditions != before.conditions),
        conditions,
        // The history takes a master that differs from its record for the work of an older release.
        master: master.filter(|pod| master_process.as_ref().is_none_or(|it| it.pod == *pod)),
        master_process,
        master_changes,
        nodes,
        durability: input.durability(),
        old_passwords: input.old_passwords(),
        switchover: before.switchover.clone(),
    }
}

pub fn refusal_reason(refusal: WriteRefusal) -> Reason {
    match refusal {
        WriteRefusal::SavesFailing => Reason::SavesFailing,
        WriteRefusal::NotEnoughReplicas | WriteRefusal::NoReplicaInSync => Reason::NotEnoughReplicas,
        WriteRefusal::MemoryFull => Reason::MemoryFull,
        WriteRefusal::WritesPaused => Reason::WritesPaused,
        WriteRefusal::TooManyClients => Reason::TooManyClients,
    }
}

impl StatusInput<'_> {
    fn nodes(&self) -> Vec<NodeStatus> {
        let addresses =
            self.membership.map(|membership| membership.addresses(Component::Redis)).unwrap_or_default();
        let describe = |(ordinal, address)| {
            let node = self.topology.nodes.iter().find(|node| node.address == address);
            let role = node.map_or("unknown", |node| node.role);
            let in_sync = node
                .is_some_and(|node| node.serves_reads || (role == "master" && self.topology.is_serving()));
            let lag = node
                .and_then(|node| node.lag_bytes)
                .map(|bytes| if in_sync { 0 } else { bytes.next_power_of_two() });
            let lag_bytes = lag.and_then(|bytes| bytes.try_into().ok());
            NodeStatus { name: self.key.redis_pod(ordinal), role: role.into(), in_sync, lag_bytes }
        };
        addresses.into_iter().enumerate().map(describe).collect()
    }

    fn durability(&self) -> Option<DurabilityStatus> {
        let (stats, membership) =
            self.durability.as_ref().zip(self.membership).filter(|_| self.topology.is_serving())?;
        let ordinals = stats.in_sync.iter().filter_map(|address| membership.ordinal_of(*address)).sorted();
        Some(DurabilityStatus {
            mode: stats.mode.to_string(),
            in_sync_replicas: ordinals.map(|ordinal| self.key.redis_pod(ordinal)).collect(),
            alone: stats.is_alone,
        })
    }

    /// A Sentinel that has yet to be told of a master is unusable to the probes, but it answers the snapshot.
    fn answering_sentinels(&self) -> usize {
        let addresses =
            self.membership.map(|membership| membership.addresses(Component::Sentinel)).unwrap_or_default();
        let answers = |(ordinal, address): &(usize, _)| {
            let is_in_snapshot =
                self.assessment.is_some_and(|it| it.snapshot.answers(Component::Sentinel, *ordinal));
            let probed = self.topology.sentinels.iter().find(|it| it.address == *address);
            probed.is_some_and(|it| it.names.is_some() || (it.contact == "unusable" && is_in_snapshot))
        };
        addresses.into_iter().enumerate().filter(answers).count()
    }

    fn old_passwords(&self) -> Option<Vec<OldPasswordStatus>> {
        let accounts = self.objects.users(self.key)?.accounts;
        let all = accounts.old_passwords().filter_map(|(user, old)| {
            Some(OldPasswordStatus {
                user: user.into(),
                valid_until: Timestamp::from_second(old.until).ok()?.to_string(),
            })
        });
        Some(all.collect::<Vec<_>>()).filter(|all| !all.is_empty())
    }

    fn is_applied(&self) -> Check {
        stored::check(self.key, self.objects)?;
        let is_paused = matches!(self.applied.problem, Some((Reason::Paused, _)));
        fail_on(Reason::OutdatedCRD, self.crd_problem.clone().filter(|_| !is_paused))?;
        self.applied.problem.clone().map_or(Ok(()), Err)?;
        let Some(Assessment { refusals, .. }) = self.assessment else { return Ok(()) };
        fail_on(Reason::UserRefused, refusals.user.as_ref().map(|it| format!("spec.auth.users: {it}")))?;
        fail_on(Reason::SettingRefused, refusals.first(self.key))
    }

    fn is_available(&self) -> Check {
        match self.assessment {
            _ if self.topology.is_serving() => {}
            _ if self.membership.is_none() => {
                return Err((Reason::Starting, "The pods have not been made yet".into()));
            }
            Some(Assessment { master: Err(blocker), snapshot, .. }) => {
                return Err(self.explain(blocker, snapshot));
            }
            _ => {
                let why = self.topology.why_not_serving();
                return Err((Reason::NoMaster, format!("The proxies have no master: {why}")));
            }
        }
        let service = self.key.master_service();
        let has_proxy =
            self.objects.slices.get(&service).is_some_and(|slice| slice.endpoints.iter().any(is_ready));
        if !has_proxy {
            return Err((
                Reason::NoEndpoints,
                format!("No proxy is listed for {service}; see the proxies' logs"),
            ));
        }
        self.write_refusal().map_or(Ok(()), |refusal| Err((refusal_reason(refusal), refusal.to_string())))
    }

    /// The probes may not read `min-replicas-to-write`, but the snapshot may.
    fn write_refusal(&self) -> Option<WriteRefusal> {
        self.topology.write_refusal().or_else(|| {
            let master = &self.topology.master.as_ref()?.run_id;
            let (_, node) = self.assessment?.snapshot.answering().find(|(_, node)| node.run_id == *master)?;
            node.usage.lacks_replicas().then_some(WriteRefusal::NotEnoughReplicas)
        })
    }

    fn is_whole(&self, nodes: &[NodeStatus]) -> Check {
        let assessment =
            self.assessment.ok_or((Reason::Starting, "The pods have not been made yet".into()))?;
        let Assessment { membership, snapshot, master, .. } = assessment;
        let master = *master.as_ref().map_err(|blocker| self.explain(blocker, snapshot))?;
        if let Some(ordinal) = nodes.iter().position(|node| !node.in_sync) {
            let why = self.absence(snapshot, Component::Redis, ordinal, "it is not in sync");
            return Err((Reason::ReplicaNotInSync, why));
        }
        for ordinal in 0..snapshot.sentinels.len() {
            let can_fail_over = self.view_of_master(ordinal).is_some_and(|view| {
                let all_but = |component, own| {
                    membership.addresses(component).into_iter().enumerate().filter(move |(it, _)| *it != own)
                };
                all_but(Component::Sentinel, ordinal).all(|(_, address)| view.sees(address))
                    && all_but(Component::Redis, master).all(|(_, address)| view.could_promote(address))
            });
            if !can_fail_over {
                let why =
                    self.absence(snapshot, Component::Sentinel, ordinal, "it does not see every member yet");
                return Err((Reason::SentinelNotReady, why));
            }
        }
        let master_pod = self.objects.pod(self.key, Component::Redis, master);
        if master_pod.and_then(pod_state::role_label) != Some("master") {
            return Err((Reason::Starting, "The master's pod has yet to get its role label".into()));
        }
        let trouble = |(name, pod): (&String, &Arc<Pod>)| {
            Component::of_pod(name).and(pod_state::trouble(pod)).map(|trouble| format!("{name}: {trouble}"))
        };
        fail_on(Reason::PodNotReady, self.objects.pods.iter().find_map(trouble))
    }

    fn view_of_master(&self, sentinel: usize) -> Option<&ManagedView> {
        let view = self.assessment?.snapshot.sentinels.get(sentinel)?.as_ref().ok()?.view.as_ref()?;
        (self.topology.master.as_ref()?.address == view.master).then_some(view)
    }

    fn explain(&self, blocker: &RecoveryBlocker, snapshot: &TopologySnapshot) -> (Reason, String) {
        let pod = |ordinal: &usize| self.key.redis_pod(*ordinal);
        let choose = self.key.annotate_command(&format!("{PROMOTE_ANNOTATION}=POD"));
        let absences = |component, ordinals: &[usize]| {
            ordinals.iter().map(|it| self.absence(snapshot, component, *it, "")).join(". ")
        };
        match blocker {
            RecoveryBlocker::NoSentinelMajority => {
                let absences = absences(Component::Sentinel, &silent(snapshot, Component::Sentinel));
                (Reason::WaitingForSentinels, format!("No majority of the Sentinels answers. {absences}"))
            }
            RecoveryBlocker::FailingOver => (Reason::FailingOver, "Sentinel is replacing the master".into()),
            RecoveryBlocker::MasterOutOfReach => (
                Reason::NoMaster,
                "The master does not answer, but Sentinel or a replica has yet to give it up".into(),
            ),
            RecoveryBlocker::UnknownMaster(address) => (
                Reason::NoMaster,
                format!("Sentinel hears a master at {address}, which is no pod's address. If that lasts, choose the master: {choose}"),
            ),
            RecoveryBlocker::Bootstrap(BootstrapWait::Copying) => (
                Reason::Bootstrapping,
                "The pods copy an external master, and take no writes. They count towards its WAIT and min-replicas-to-write, unless \
                 spec.bootstrapNode names one of its replicas. Remove that field to cut over or to keep a clone. The log of a pod that does not get in sync says why".into(),
            ),
            RecoveryBlocker::Bootstrap(BootstrapWait::Stuck(why)) => (Reason::Bootstrapping, format!("spec.bootstrapNode: {why}")),
            RecoveryBlocker::Bootstrap(BootstrapWait::CatchingUp) => (Reason::CutOverWaiting, "No pod has every write of the external master yet".into()),
            RecoveryBlocker::Bootstrap(BootstrapWait::TakesWrites) => (
                Reason::ReadyToCutOver,
                format!(
                    "The external master still takes writes. To keep a clone and leave that master as it is, run: {choose}. \
                     To move its clients here instead, make it refuse all writes by running there: {}",
                    FENCE.join(" ")
                ),
            ),
            RecoveryBlocker::Bootstrap(BootstrapWait::Unproved(why)) => (
                Reason::CutOverWaiting,
                format!("The external master may have writes that the pods lack: {why}. To go on without them, as a clone does: {choose}"),
            ),
            RecoveryBlocker::Loading(node) => (Reason::Loading, format!("{} is loading its data", pod(node))),
            RecoveryBlocker::Promoting(node) => (Reason::Promoting, format!("{} is becoming the master", pod(node))),
            RecoveryBlocker::Missing(nodes) => {
                let absences = absences(Component::Redis, nodes);
                let advice = format!("To go on without what they hold, choose the master: {choose}");
                (Reason::WaitingForPods, format!("There is no master, and these pods may hold the newest data. {absences}. {advice}"))
            }
            RecoveryBlocker::ScaledAway(last) => (
                Reason::WaitingForPods,
                format!(
                    "{} was the master, and was scaled away before it could hand over. Scale up again, or choose the master: {choose}",
                    pod(last)
                ),
            ),
            RecoveryBlocker::Ambiguous(nodes) => {
                let flaw = |node: &ServerInfo| if node.may_lack_keys() { " but has skipped commands" } else { "" };
                let has = |it| snapshot.server(it).map(|node| format!("{} has {} keys{}", pod(&it), node.keys, flaw(node)));
                let sizes = nodes.iter().copied().filter_map(has).join(", ");
                let advice = format!("Choose the master, whose data will replace the others': {choose}");
                (Reason::AmbiguousData, format!("Nothing shows which data is newest: {sizes}. {advice}"))
            }
            RecoveryBlocker::TwoMasters(named, promoted) => (
                Reason::TwoMasters,
                format!(
                    "Sentinel names {}, but {} was promoted from it. If this lasts, demote one with REPLICAOF",
                    pod(named),
                    pod(promoted)
                ),
            ),
        }
    }

    /// Kubernetes often knows better than a closed port does.
    fn absence(
        &self,
        snapshot: &TopologySnapshot,
        component: Component,
        ordinal: usize,
        otherwise: &str,
    ) -> String {
        let absence = match component {
            Component::Redis => snapshot.servers[ordinal].as_ref().err(),
            Component::Sentinel => snapshot.sentinels[ordinal].as_ref().err(),
        };
        let name = self.key.pod(component, ordinal);
        let why = match (absence, self.objects.pods.get(&name)) {
            (None, _) => otherwise.into(),
            (Some(_), None) if let Some(cause) = &self.refused_pods[component as usize] => {
                format!("it does not exist. {cause}")
            }
            (Some(_), None) => format!(
                "it does not exist; see the events of the StatefulSet {}",
                self.key.workload(component)
            ),
            (Some(absence), _) if !absence.is_transient() => absence.to_string(),
            (Some(absence), Some(pod)) => pod_state::trouble(pod).unwrap_or_else(|| absence.to_string()),
        };
        format!("{name}: {why}")
    }
}
