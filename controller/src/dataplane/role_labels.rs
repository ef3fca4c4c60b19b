//! Keeps each pod's role label true, for users' own Services, and copies the resource's labels to the pods.
//!
//! Every proxy does this, because the lease holder may be on the node that died. A pod need not answer, or even
//! run, to be labelled.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use rolecall_api::names::{Component, ROLE_LABEL};
use rolecall_api::stored::membership::Membership;
use rolecall_proxy::topology::Status;
use serde_json::{Map, Value, json};
use tracing::info;

use super::InstanceContext;
use crate::k8s::requests::{URGENT_DEADLINE, call_within};
use crate::k8s::supervise::ErrorLog;
use crate::k8s::throttle::Throttle;
use crate::k8s::ticker::Ticker;
use crate::plan::pod_state;

/// A patch must be wanted twice in a row, which outlasts a disagreement between proxies.
const TICK: Duration = Duration::from_millis(150);
const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
/// This annotation lists the keys that we have put on a pod, so that we remove no others.
const PATCHED_KEYS_ANNOTATION: &str = "rolecall.dev/patched";

pub async fn keep(cx: InstanceContext<'_>, throttle: &Throttle) {
    let InstanceContext { fleet, publisher, key, objects, changes } = cx;
    let (api, mut errors, mut earlier) =
        (Api::<Pod>::namespaced(publisher.client.clone(), &key.namespace), ErrorLog::default(), Vec::new());
    let (mut ticker, mut awaited) = (Ticker::new(TICK, Some(changes.subscribe())), None);
    loop {
        let mut held = awaited.take();
        if held.is_none() {
            ticker.tick().await;
        }
        let Some((membership, status)) = fleet.view(key) else { continue };
        let mut wanted: Vec<_> = (objects.borrow().pods.iter())
            .filter_map(|(name, pod)| {
                Some((name.clone(), patch(pod, &membership, role(name, &membership, &status))?))
            })
            .collect();
        // The old master is patched first, so that two pods never have the master's label.
        wanted.sort_by_key(|(_, patch)| patch["metadata"]["labels"][ROLE_LABEL] == "master");
        if wanted.iter().any(|desired| earlier.contains(desired)) {
            let permit = throttle.permit(held).await;
            let Ok(permit) = permit.map_err(|permit| awaited = Some(permit)) else { continue };
            held = Some(permit);
        }
        let mut outcome = Ok(());
        for (name, patch) in wanted.iter().filter(|desired| earlier.contains(*desired)) {
            outcome = outcome.and(write(&api, name, patch).await);
        }
        drop(held);
        errors.about("label a pod", outcome).await;
        if !wanted.is_empty() {
            ticker.mark_active();
        }
        earlier = wanted;
    }
}

/// Returns the label that the server at `address` should have, or `None` to leave it as it is. While the master is
/// not known for certain, only a server that says it is a replica gets a label.
pub fn role_at(address: Option<SocketAddr>, status: &Status, knows_master: bool) -> Option<&'static str> {
    let seen_as =
        status.nodes.iter().find(|server| Some(server.address) == address).map(|server| server.role);
    match seen_as {
        Some("master") if knows_master => Some("master"),
        _ => (knows_master || seen_as == Some("replica")).then_some("slave"),
    }
}

/// Patches a pod's labels and annotations, and logs any new role.
pub async fn write(api: &Api<Pod>, name: &str, patch: &Value) -> Result<()> {
    call_within(URGENT_DEADLINE, api.patch_metadata(name, &PatchParams::default(), &Patch::Merge(patch)))
        .await?;
    if let Some(role) = patch["metadata"]["labels"][ROLE_LABEL].as_str() {
        info!(pod = name, role, "labelled");
    }
    Ok(())
}

fn role(pod: &str, membership: &Membership, status: &Status) -> Option<&'static str> {
    let (Component::Redis, ordinal) = Component::of_pod(pod)? else { return None };
    let address = membership.address(Component::Redis, ordinal);
    // The master's process may have been seen at two addresses, if it was given a dead pod's. Only the one in use counts.
    match status.master.as_ref().filter(|_| status.is_serving() && status.reaches_sentinel_majority()) {
        Some(master) => Some(if Some(master.address) == address { "master" } else { "slave" }),
        None => role_at(address, status, false),
    }
}

fn patch(pod: &Pod, membership: &Membership, role: Option<&str>) -> Option<Value> {
    let (has_labels, has_annotations) = (pod.labels(), pod.annotations());
    let ours: Vec<_> =
        has_annotations.get(PATCHED_KEYS_ANNOTATION).into_iter().flat_map(|keys| keys.split(',')).collect();
    let role = role.or(pod_state::role_label(pod));
    let (mut labels, mut annotations) = (Map::new(), Map::new());
    for key in &ours {
        if *key == SAFE_TO_EVICT { &mut annotations } else { &mut labels }
            .insert(key.to_string(), Value::Null);
    }
    // The template's own labels win over copied ones.
    let copied = membership
        .copied_labels
        .iter()
        .filter(|(key, _)| ours.contains(&key.as_str()) || !has_labels.contains_key(*key));
    let mut keys = Vec::new();
    for (key, value) in copied {
        labels.insert(key.clone(), json!(value));
        keys.push(key.as_str());
    }
    if let Some(role) = role {
        labels.insert(ROLE_LABEL.into(), role.into());
        if membership.prevent_master_eviction {
            annotations.insert(SAFE_TO_EVICT.into(), (role != "master").to_string().into());
            keys.push(SAFE_TO_EVICT);
        }
    }
    annotations.insert(PATCHED_KEYS_ANNOTATION.into(), json!((!keys.is_empty()).then(|| keys.join(","))));
    labels.retain(|key, value| value.as_str() != has_labels.get(key).map(String::as_str));
    annotations.retain(|key, value| value.as_str() != has_annotations.get(key).map(String::as_str));
    (!labels.is_empty() || !annotations.is_empty()).then(|| {
        json!({"metadata": {"resourceVersion": pod.resource_version(), "labels": labels, "annotations": annotations}})
    })
}

#[cfg(test)]
mod tests {
    use rolecall_api::names::labels;
    use rolecall_proxy::routing::MasterHealth;
    use rolecall_proxy::topology::{MasterStatus, SentinelStatus, ServerStatus};

    use super::*;

    #[test]
    fn a_master_that_was_seen_at_two_addresses_gives_its_label_to_one_pod() {
        let membership = Membership::example(2);
        let addresses = membership.addresses(Component::Redis);
        let seen_as_master = |address: &SocketAddr| ServerStatus {
            address: *address,
            contact: "up",
            role: "master",
            serves_reads: false,
            run_id: Some("run".into()),
            version: None,
            follows: None,
            link_up: None,
            offset: None,
            lag_bytes: None,
            probe_seconds: None,
            info: None,
        };
        let voting = |address| SentinelStatus {
            address,
            contact: "up",
            names: Some(addresses[1].to_string()),
            probe_seconds: None,
        };
        let status = Status {
            master: Some(MasterStatus {
                address: addresses[1],
                run_id: "run".into(),
                health: MasterHealth::Serving,
            }),
            nodes: addresses.iter().map(seen_as_master).collect(),
            sentinels: membership.addresses(Component::Sentinel).into_iter().map(voting).collect(),
            ..Status::default()
        };
        let roles = ["rfr-cache-0", "rfr-cache-1"].map(|pod| role(pod, &membership, &status));
        assert_eq!(roles, [Some("slave"), Some("master")]);
    }

    fn pod(labels: Value, annotations: Value) -> Pod {
        serde_json::from_value(
            json!({"metadata": {"resourceVersion": "7", "labels": labels, "annotations": annotations}}),
        )
        .unwrap()
    }

    #[test]
    fn only_what_differs_is_patched_and_only_what_we_added_is_removed() {
        let copied_labels = labels([("team", "shop"), ("tier", "copied")]);
        let membership =
            Membership { copied_labels, prevent_master_eviction: true, ..Membership::example(2) };
        let new = pod(json!({ROLE_LABEL: "slave", "tier": "own"}), json!({}));
        let annotations =
            json!({SAFE_TO_EVICT: "false", PATCHED_KEYS_ANNOTATION: format!("team,{SAFE_TO_EVICT}")});
        let expected = json!({"resourceVersion": "7", "labels": {ROLE_LABEL: "master", "team": "shop"}, "annotations": annotations});
        assert_eq!(patch(&new, &membership, Some("master")).unwrap()["metadata"], expected);

        let patched = pod(json!({ROLE_LABEL: "master", "tier": "own", "team": "shop"}), annotations);
        assert_eq!(patch(&patched, &membership, None), None);
        let removal = patch(&patched, &Membership::example(2), None).unwrap();
        assert_eq!(removal["metadata"]["labels"], json!({"team": null}));
        assert_eq!(
            removal["metadata"]["annotations"],
            json!({SAFE_TO_EVICT: null, PATCHED_KEYS_ANNOTATION: null})
        );
    }
}
