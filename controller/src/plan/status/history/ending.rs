//! Works out how a Redis process ended, as far as its pod shows.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use rolecall_api::names::Component;

use crate::plan::objects::Named;
use crate::plan::pod_state;

/// Kubernetes gives times in whole seconds, and from other machines' clocks.
const CLOCK_SLACK: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessEnd {
    /// Its pod is being deleted, and it may still run.
    Stopping,
    /// It shut down by itself, so it saved whatever its settings ask for.
    Clean,
    OutOfMemory,
    Crashed,
    NodeLost,
}

/// Remembers the last state of each Redis pod that was deleted, which Kubernetes forgets.
#[derive(Clone, Default)]
pub struct PodLog {
    /// Each pod comes with the end of the grace period that its deletion began with.
    live: BTreeMap<String, (Arc<Pod>, Option<Timestamp>)>,
    deleted: BTreeMap<String, DeletedPod>,
}

#[derive(Clone)]
struct DeletedPod {
    pod: Arc<Pod>,
    at: Timestamp,
    was_within_grace: bool,
}

impl PodLog {
    pub fn observe(&mut self, pods: &Named<Pod>, now: Timestamp) {
        let is_gone = |name: &String, (pod, _): &mut (Arc<Pod>, _)| {
            pods.get(name).is_none_or(|it| it.metadata.uid != pod.metadata.uid)
        };
        for (name, (pod, deadline)) in self.live.extract_if(.., is_gone) {
            let was_within_grace = deadline.is_some_and(|deadline| now + CLOCK_SLACK < deadline);
            self.deleted.insert(name, DeletedPod { pod, at: now, was_within_grace });
        }
        for (name, pod) in
            pods.iter().filter(|(name, _)| matches!(Component::of_pod(name), Some((Component::Redis, _))))
        {
            let first_deadline = self.live.get(name).and_then(|(_, deadline)| *deadline);
            let deadline = first_deadline.or(pod.metadata.deletion_timestamp.as_ref().map(|it| it.0));
            self.live.insert(name.clone(), (pod.clone(), deadline));
        }
    }

    /// Says what became of the process that ran in that pod at `last_seen`.
    pub fn ending(&self, name: &str, last_seen: Timestamp, now: Timestamp) -> Option<ProcessEnd> {
        let deleted = self.deleted.get(name).filter(|it| it.at >= last_seen);
        let pod = deleted.map(|it| &it.pod).or(self.live.get(name).map(|(pod, _)| pod))?;
        let status = pod_state::server_status(pod, Component::Redis)?;
        let had_started = |at: Option<Timestamp>| at.is_none_or(|at| at <= last_seen + CLOCK_SLACK);
        let mut exits = status.last_state.iter().chain(&status.state).filter_map(|it| it.terminated.as_ref());
        if let Some(exit) =
            exits.find(|it| it.finished_at.as_ref().is_none_or(|at| at.0 + CLOCK_SLACK >= last_seen))
        {
            return match (exit.reason.as_deref(), exit.exit_code) {
                (Some("OOMKilled"), _) => Some(ProcessEnd::OutOfMemory),
                // This is how a container ends whose node has rebooted.
                (Some("Unknown" | "ContainerStatusUnknown"), _) => Some(ProcessEnd::NodeLost),
                (_, 0) => had_started(exit.started_at.as_ref().map(|it| it.0)).then_some(ProcessEnd::Clean),
                _ => Some(ProcessEnd::Crashed),
            };
        }
        if pod_state::why_lost(pod, false, now.min(deleted.map_or(now, |it| it.at))).is_some() {
            return Some(ProcessEnd::NodeLost);
        }
        // The pod's last status can be missed. A kubelet that removes a pod before the deadline has not killed it.
        let running = status.state.as_ref().and_then(|state| state.running.as_ref());
        let was_running = running.is_some_and(|it| had_started(it.started_at.as_ref().map(|it| it.0)));
        match deleted {
            Some(deleted) if deleted.was_within_grace && was_running => Some(ProcessEnd::Clean),
            _ => (deleted.is_some() || pod_state::is_terminating(pod)).then_some(ProcessEnd::Stopping),
        }
    }
}
