//! The record of a pod's replacement, and whether one may begin.
//!
//! It names each object by uid, so any controller can finish it and none deletes a successor.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use rolecall_api::names::{Component, Key, PROMOTE_ANNOTATION};
use serde::{Deserialize, Serialize};

use super::objects::Objects;
use super::pass::PassInput;
use super::pod_state;

/// This annotation is on the resource.
pub const ANNOTATION: &str = "rolecall.dev/replacement";

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Replacement {
    pub pod: String,
    pub phase: ReplacementPhase,
    pub message: String,
    pub pod_uid: Option<String>,
    /// A Redis pod loses this address.
    pub address: Option<IpAddr>,
    pub claim_uids: BTreeMap<String, Option<String>>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
pub enum ReplacementPhase {
    Running,
    Succeeded,
    #[default]
    Refused,
}

impl Replacement {
    pub fn read(annotation: Option<&str>) -> Option<Self> {
        serde_json::from_str(annotation?).ok()
    }

    /// An error is a sentence for the user.
    pub fn begin(input: &PassInput, name: &str, master: Option<usize>) -> Result<Self, String> {
        let PassInput { key, objects, membership, snapshot, .. } = input;
        let member = key.member(name);
        let example = key.redis_pod(0);
        let ((component, ordinal), pod) = member
            .zip(objects.pods.get(name))
            .ok_or(format!("the instance has no such pod; name one, such as {example}"))?;
        let is_redis = component == Component::Redis;
        if snapshot.answers(component, ordinal) {
            return Err(format!("{name} answers, so it is not lost. To restart it, delete it"));
        }
        if is_redis && snapshot.answering().next().is_none() {
            return Err(format!(
                "no other Redis pod answers. To give up the data, add a replica, choose it with the annotation {PROMOTE_ANNOTATION}, and then replace {name}"
            ));
        }
        if is_redis && master.is_none() {
            return Err(format!(
                "there is no master, so {name} may hold the best data; see the conditions for how to choose one"
            ));
        }
        if why_lost(key, component, ordinal, objects).is_none() && pod_state::fault(pod, component).is_none()
        {
            return Err(format!(
                "Kubernetes has not given {name} up, and could put it back where it is; wait for the condition Degraded"
            ));
        }
        let claims = pod_state::claims(pod)
            .filter_map(|claim| Some((claim.clone(), objects.claims.get(claim)?.uid())));
        Ok(Self {
            pod: name.into(),
            phase: ReplacementPhase::Running,
            message: String::new(),
            pod_uid: pod.uid(),
            address: membership.redis.get(ordinal).copied().filter(|_| is_redis),
            claim_uids: claims.collect(),
        })
    }
}

/// Says why Kubernetes will not bring back a member that does not answer.
pub fn why_lost(key: &Key, component: Component, ordinal: usize, objects: &Objects) -> Option<String> {
    let pod = objects.pod(key, component, ordinal)?;
    let is_bound =
        |claim| objects.claims.get(claim).is_some_and(|it| it.spec.iter().any(|it| it.volume_name.is_some()));
    pod_state::why_lost(pod, pod_state::claims(pod).any(is_bound), Timestamp::now())
}
