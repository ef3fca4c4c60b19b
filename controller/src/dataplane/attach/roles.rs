//! Keeps the role label true on another operator's pods, and backs off if that operator keeps changing it.
//!
//! The spotahome operator and its fork stop labelling while any of their pods is down, so in a node outage their
//! Services lead nowhere. Only a wrong label is written, so neither side writes while the two agree.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::Api;
use kube::runtime::reflector::Store;
use rolecall_api::names::ROLE_LABEL;
use rolecall_proxy::topology::Status;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::warn;

use super::{ServerPorts, has_quorum};
use crate::dataplane::role_labels::{role_at, write};
use crate::k8s::supervise::ErrorLog;
use crate::plan::pod_state::role_label;

const TICK: Duration = Duration::from_millis(150);
/// The delay grows with each time that the label is changed back. The first delay outlasts a disagreement between
/// proxies.
const RELABEL_BACKOFF: [Duration; 5] = [
    TICK,
    Duration::from_secs(1),
    Duration::from_secs(10),
    Duration::from_secs(60),
    Duration::from_secs(300),
];
const BACKOFF_RESET_AFTER: Duration = Duration::from_secs(600);

/// What has happened to one pod's label since the pod's role last changed.
struct LabelHistory {
    role: &'static str,
    is_right: bool,
    since: Instant,
    reversals: usize,
}

pub async fn keep(api: Api<Pod>, pods: &Store<Pod>, ports: &ServerPorts, status: &watch::Receiver<Status>) {
    let (mut histories, mut errors) = (BTreeMap::<_, LabelHistory>::new(), ErrorLog::default());
    loop {
        sleep(TICK).await;
        let (wanted, mut earlier) =
            (roles(pods.state(), ports, &status.borrow()), std::mem::take(&mut histories));
        let (mut outcome, mut has_false_master) = (Ok(()), false);
        for (pod, role) in wanted {
            let (name, now) = (pod.name_any(), Instant::now());
            let is_right = role_label(&pod) == Some(role);
            let kept = earlier.remove(&pod.uid()).filter(|history| history.role == role);
            let mut history = kept.unwrap_or(LabelHistory { role, is_right, since: now, reversals: 0 });
            let mut says_master = role_label(&pod) == Some("master");
            if history.see(is_right, now) && !(role == "master" && has_false_master) {
                let patch = json!({"metadata": {"resourceVersion": pod.resource_version(), "labels": {ROLE_LABEL: role}}});
                let patched = write(&api, &name, &patch).await;
                if patched.is_ok() && history.reversals > 0 {
                    warn!(
                        pod = name,
                        role, "labelled again; something else changes it, so we wait longer each time"
                    );
                }
                says_master &= patched.is_err();
                outcome = outcome.and(patched);
            }
            has_false_master |= says_master;
            histories.insert(pod.uid(), history);
        }
        errors.about("label a pod", outcome).await;
    }
}

/// Returns the label that each pod should have. The master comes last, so that two pods never have its label.
fn roles(pods: Vec<Arc<Pod>>, ports: &ServerPorts, status: &Status) -> Vec<(Arc<Pod>, &'static str)> {
    let is_master = |pod: &Arc<Pod>| role_at(ports.redis_address(pod), status, true) == Some("master");
    let knows_master = status.is_serving() && has_quorum(status) && pods.iter().any(is_master);
    // A pod that has lost its address may still have the label.
    let counts = |pod: &Arc<Pod>| ports.redis_address(pod).is_some() || pod.labels().contains_key(ROLE_LABEL);
    let role =
        |pod: Arc<Pod>| role_at(ports.redis_address(&pod), status, knows_master).map(|role| (pod, role));
    pods.into_iter().filter(counts).filter_map(role).sorted_by_key(|(_, role)| *role == "master").collect()
}

impl LabelHistory {
    /// Records whether the label is right, and returns whether it is time to correct it.
    fn see(&mut self, is_right: bool, now: Instant) -> bool {
        if is_right != self.is_right {
            let is_reset = now - self.since > BACKOFF_RESET_AFTER;
            self.reversals = if is_reset { 0 } else { self.reversals } + usize::from(!is_right);
            (self.is_right, self.since) = (is_right, now);
        }
        !is_right && now - self.since >= RELABEL_BACKOFF[self.reversals.min(RELABEL_BACKOFF.len() - 1)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_operator_that_changes_the_label_back_at_once_gets_a_few_patches_an_hour() {
        let start = Instant::now();
        let mut history = LabelHistory { role: "slave", is_right: false, since: start, reversals: 0 };
        let (mut is_right, mut patched_at) = (false, Vec::new());
        for tick in 0..24_000 {
            is_right = history.see(is_right, start + tick * TICK);
            patched_at.extend(is_right.then_some(tick));
        }
        assert!(patched_at[0] == 1 && (10..=16).contains(&patched_at.len()), "{patched_at:?}");
    }
}
