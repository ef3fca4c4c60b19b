//! Decides, from the selected pods, which addresses the proxy probes in attach mode.

use std::net::SocketAddr;
use std::sync::Arc;

use itertools::Itertools;
use k8s_openapi::api::core::v1::{ContainerPort, Pod};
use rolecall_api::names::Component;
use rolecall_proxy::topology::TopologyConfig;
use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::quorum::is_majority;
use serde::{Deserialize, Serialize};

use crate::plan::pod_state;

/// The ports that the user gave. One that is missing defaults to the container port named `redis` or `sentinel`, or
/// else to the usual port.
#[derive(Default)]
pub struct ServerPorts {
    pub redis: Option<u16>,
    pub sentinel: Option<u16>,
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct ServerAddresses {
    pub redis: Vec<SocketAddr>,
    pub sentinels: Vec<SocketAddr>,
}

impl ServerAddresses {
    /// Finds the servers among the pods. If `sentinels` is `None`, the Sentinels are the pods in `redis` that
    /// declare Sentinel's port. The error names the kind of server that is missing, because routing must never go
    /// on without Sentinels that exist.
    pub fn among(
        redis: &[Arc<Pod>],
        sentinels: Option<&[Arc<Pod>]>,
        ports: &ServerPorts,
        earlier: Option<&Self>,
    ) -> Result<Self, &'static str> {
        let voters = sentinels.unwrap_or(redis).iter().filter_map(|pod| {
            let is_sentinel = sentinels.is_some() || ports.is_declared(pod, Component::Sentinel);
            Some((PodReadiness::of(pod), ports.address(pod, Component::Sentinel).filter(|_| is_sentinel)?))
        });
        let members = Self {
            redis: redis.iter().filter_map(|pod| ports.redis_address(pod)).sorted().collect(),
            sentinels: voting_sentinels(voters.collect()),
        };
        let expects_sentinels = sentinels.is_some() || earlier.is_some_and(|it| !it.sentinels.is_empty());
        match (members.redis.is_empty(), members.sentinels.is_empty()) {
            (true, _) => Err("Redis"),
            (_, true) if expects_sentinels => Err("Sentinel"),
            _ => Ok(members),
        }
    }

    pub fn put_into(&self, config: &mut TopologyConfig) {
        let endpoints = |all: &[SocketAddr]| all.iter().copied().map(Endpoint::Address).collect();
        (config.backends, config.sentinels) = (endpoints(&self.redis), endpoints(&self.sentinels));
    }
}

impl ServerPorts {
    /// A terminating pod still has an address, because it may be the master until its last second.
    pub fn redis_address(&self, pod: &Pod) -> Option<SocketAddr> {
        let is_only_sentinel =
            self.is_declared(pod, Component::Sentinel) && !self.is_declared(pod, Component::Redis);
        self.address(pod, Component::Redis).filter(|_| !is_only_sentinel)
    }

    fn address(&self, pod: &Pod, component: Component) -> Option<SocketAddr> {
        let status = pod.status.as_ref().filter(|_| !pod_state::is_finished(pod))?;
        Some(SocketAddr::new(status.pod_ip.as_ref()?.parse().ok()?, self.port(pod, component)))
    }

    fn port(&self, pod: &Pod, component: Component) -> u16 {
        let named = declared(pod).find(|port| port.name.as_deref() == Some(component.name()));
        let named = named.and_then(|port| port.container_port.try_into().ok());
        [self.redis, self.sentinel][component as usize].or(named).unwrap_or(component.member_port())
    }

    fn is_declared(&self, pod: &Pod, component: Component) -> bool {
        declared(pod).any(|port| port.container_port == i32::from(self.port(pod, component)))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PodReadiness {
    /// A pod on a silent node stays ready, because only its kubelet reports otherwise.
    Ready,
    Unready,
    Terminating,
}

impl PodReadiness {
    fn of(pod: &Pod) -> Self {
        match pod_state::condition(pod, "ContainersReady", "True") {
            _ if pod_state::is_terminating(pod) => Self::Terminating,
            Some(_) => Self::Ready,
            None => Self::Unready,
        }
    }
}

/// Chooses the Sentinels whose votes count. A dead node leaves a Sentinel that terminates for ever beside its
/// replacement, and the two must count once.
fn voting_sentinels(mut all: Vec<(PodReadiness, SocketAddr)>) -> Vec<SocketAddr> {
    all.sort();
    let count = |worst| all.iter().filter(|(readiness, _)| *readiness <= worst).count();
    let voters_wanted = match (count(PodReadiness::Ready), count(PodReadiness::Unready).max(3)) {
        // The unready Sentinels may not be set up yet, and would outvote the ready ones with a master that does not
        // exist. With fewer than three listed, the majority is that of the peers that the listed ones know.
        (ready @ 1..=2, voters_wanted) if !is_majority(ready, voters_wanted) => ready,
        (_, voters_wanted) => voters_wanted,
    };
    all.into_iter().take(voters_wanted).map(|(_, address)| address).sorted().collect()
}

fn declared(pod: &Pod) -> impl Iterator<Item = &ContainerPort> {
    pod.spec.iter().flat_map(|spec| &spec.containers).flat_map(|container| &container.ports).flatten()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(host: u8, standing: PodReadiness, ports: Value) -> Arc<Pod> {
        let ready = if standing == PodReadiness::Unready { "False" } else { "True" };
        let pod = json!({
            "metadata": {"deletionTimestamp": (standing == PodReadiness::Terminating).then_some("2026-01-01T00:00:00Z")},
            "spec": {"containers": [{"name": "it", "ports": ports}]},
            "status": {"podIP": format!("10.0.0.{host}"), "conditions": [{"type": "ContainersReady", "status": ready}]},
        });
        serde_json::from_value(pod).unwrap()
    }

    #[test]
    fn a_dead_nodes_sentinel_and_its_unready_replacement_take_one_seat() {
        use PodReadiness::*;
        let redis = [pod(9, Terminating, json!([]))];
        let chosen = |standings: &[PodReadiness]| {
            let pods: Vec<_> =
                standings.iter().zip(1..).map(|(it, host)| pod(host, *it, json!([]))).collect();
            let members = ServerAddresses::among(&redis, Some(&pods), &ServerPorts::default(), None)?;
            Ok(members
                .sentinels
                .iter()
                .map(|it| it.ip().to_string().replace("10.0.0.", ""))
                .collect::<String>())
        };
        assert_eq!(chosen(&[Terminating, Ready, Ready, Unready]), Ok("234".into()));
        assert_eq!(chosen(&[Terminating, Ready, Ready, Ready]), Ok("234".into()));
        assert_eq!(chosen(&[Unready, Ready, Unready]), Ok("2".into()));
        assert_eq!(chosen(&[Ready, Ready, Ready, Unready, Unready]), Ok("12345".into()));
        assert_eq!(chosen(&[Ready, Ready, Unready, Unready, Unready]), Ok("12".into()));
        assert_eq!(chosen(&[]), Err("Sentinel"));
    }

    #[test]
    fn one_selector_finds_both_kinds_by_their_ports_and_sentinels_are_never_given_up() {
        let (redis, sentinel) =
            (json!({"name": "redis", "containerPort": 7000}), json!({"containerPort": 26379}));
        let pods = [(1, json!([redis, sentinel])), (2, json!([sentinel])), (3, json!([]))];
        let pods = pods.map(|(host, ports)| pod(host, PodReadiness::Ready, ports));
        let members = ServerAddresses::among(&pods, None, &ServerPorts::default(), None).unwrap();
        let expected = json!({"redis": ["10.0.0.1:7000", "10.0.0.3:6379"], "sentinels": ["10.0.0.1:26379", "10.0.0.2:26379"]});
        assert_eq!(json!(members), expected);
        assert_eq!(
            ServerAddresses::among(&pods[2..], None, &ServerPorts::default(), Some(&members)),
            Err("Sentinel")
        );
    }
}
