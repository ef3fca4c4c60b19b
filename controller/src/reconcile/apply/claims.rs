//! Sets the owner and the size of each volume claim, since a StatefulSet's claim template cannot change.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, ensure};
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use kube::api::{Api, Patch, PatchParams};
use rolecall_api::amounts::number;
use rolecall_api::instance::volumes::claim_size;
use rolecall_api::instance::{Defaults, Instance};
use rolecall_api::names::Component;
use rolecall_api::resource::Reason;
use serde_json::{Value, json};

use super::ApplyContext;
use crate::k8s::requests::{ApiObject, Refused, call};
use crate::plan::event::EventReason;
use crate::plan::pod_state;
use crate::plan::render::owner_reference;
use crate::reconcile::patch::patch_metadata;

const PATH: &str = "spec.redis.storage.persistentVolumeClaim";

/// Puts the live claim template in place of ours, which may differ from it only in size.
pub fn keep_template(desired: &mut Value, live: &StatefulSet) -> Result<()> {
    let live = json!(live.spec.as_ref().and_then(|spec| spec.volume_claim_templates.as_ref()));
    let essence = |templates: &Value| {
        let (mut metadata, mut spec) = (templates[0]["metadata"].clone(), templates[0]["spec"].clone());
        metadata.as_object_mut().map(|metadata| metadata.remove("creationTimestamp"));
        spec.as_object_mut().map(|spec| {
            (spec.remove("resources"), spec.entry("volumeMode").or_insert(json!("Filesystem"))).0
        });
        (metadata, spec)
    };
    let ours = &desired["spec"]["volumeClaimTemplates"];
    ensure!(
        essence(ours) == essence(&live),
        "{PATH}: once the instance exists only its size can change; undo the change, or make a new instance"
    );
    if !live.is_null() {
        desired["spec"]["volumeClaimTemplates"] = live;
    }
    Ok(())
}

#[derive(Default)]
pub struct ClaimManager {
    /// By claim, this is a default size that the API server refused. Nobody asked for it, so it is tried and reported
    /// once.
    refused: BTreeMap<String, u64>,
}

impl ClaimManager {
    /// Who owns a claim matters more than its size, so that is settled first and for all of them.
    pub async fn settle(&mut self, cx: &ApplyContext<'_>) -> Result<()> {
        let ApplyContext { instance, objects, .. } = cx;
        let api = cx.api::<PersistentVolumeClaim>();
        let defaults = json!(instance.defaults).to_string();
        for (name, claim) in &objects.claims {
            set_owner(instance, &api, &**claim).await?;
            // The volumes may be all that is left of the instance when it is restored.
            if claim.annotations().get(Defaults::ANNOTATION) != Some(&defaults) {
                patch_metadata(&api, name, json!({"annotations": {Defaults::ANNOTATION: defaults}})).await?;
            }
        }
        let mut outcome = Ok(());
        // The claims of pods that were scaled away may have any size, and grow when they are used again.
        for pod in objects.pods.values() {
            let claims: Vec<_> = pod_state::claims(pod).filter_map(|name| objects.claims.get(name)).collect();
            for claim in claims {
                outcome = outcome.and(match instance.has_default_claim_size {
                    true => self.follow_memory(cx, pod, claim).await,
                    false => resize_as_asked(cx, claim).await,
                });
            }
        }
        outcome
    }

    /// The size follows the memory that the pod really has, since a claim that grew for a mistyped limit could never
    /// shrink.
    async fn follow_memory(
        &mut self,
        cx: &ApplyContext<'_>,
        pod: &Pod,
        claim: &PersistentVolumeClaim,
    ) -> Result<()> {
        let Some(resources) = resources_in_force(pod) else { return Ok(()) };
        let (name, wanted) = (claim.name_any(), cx.instance.defaults.claim_size(Some(resources)));
        if bytes(claim) >= Some(wanted) || self.refused.get(&name) == Some(&wanted) {
            return Ok(());
        }
        let size = Quantity(format!("{}Gi", wanted >> 30));
        match grow(cx, claim, &size).await {
            Err(error) if Refused::code(&error).is_some_and(|code| [403, 422].contains(&code)) => {
                self.refused.insert(name.clone(), wanted);
                let message = format!(
                    "{name} cannot grow to the {} that its pod's memory calls for ({error}). It may fill up before \
                     the memory does. Allow the expansion, or lower maxmemory to a sixth of the volume",
                    size.0
                );
                cx.record_event(EventReason::Condition(Reason::VolumeTooSmall).warning(message)).await;
                Ok(())
            }
            grown => grown.with_context(|| format!("{PATH}: cannot grow {name}")),
        }
    }
}

fn resources_in_force(pod: &Pod) -> Option<&ResourceRequirements> {
    pod_state::server_status(pod, Component::Redis).filter(|it| it.ready)?.resources.as_ref()
}

async fn resize_as_asked(cx: &ApplyContext<'_>, claim: &PersistentVolumeClaim) -> Result<()> {
    let Some(asked) = cx.instance.claim() else { return Ok(()) };
    let name = claim.name_any();
    ensure!(
        bytes(claim) <= bytes(asked),
        "{PATH}.spec.resources.requests.storage: {name} is larger, and cannot shrink; raise it again"
    );
    match claim_size(asked).filter(|_| bytes(claim) < bytes(asked)) {
        Some(size) => grow(cx, claim, size).await.with_context(|| format!("{PATH}: cannot grow {name}")),
        None => Ok(()),
    }
}

/// A claim that is not bound yet cannot change, and is left for a later pass.
async fn grow(cx: &ApplyContext<'_>, claim: &PersistentVolumeClaim, size: &Quantity) -> Result<()> {
    if claim.status.as_ref().and_then(|it| it.phase.as_deref()) == Some("Bound") {
        let patch = Patch::Merge(json!({"spec": {"resources": {"requests": {"storage": size}}}}));
        let api = cx.api::<PersistentVolumeClaim>();
        call(api.patch(&claim.name_any(), &PatchParams::default(), &patch)).await?;
    }
    Ok(())
}

fn bytes(claim: &PersistentVolumeClaim) -> Option<u64> {
    number("storage", &claim_size(claim)?.0)
}

/// Makes the resource an owner only if `keepAfterDeletion` is false. Other owners stay.
pub async fn set_owner<K: ApiObject>(instance: &Instance, api: &Api<K>, object: &K) -> Result<()> {
    let Some(uid) = &instance.uid else { return Ok(()) };
    let ours = owner_reference(&instance.key, uid);
    let owners = object.owner_references().iter().map(|owner| json!(owner));
    let (present, mut wanted): (Vec<_>, Vec<_>) = owners.partition(|owner| owner["uid"] == ours["uid"]);
    if present.is_empty() == instance.keeps_data() {
        return Ok(());
    }
    wanted.extend((!instance.keeps_data()).then_some(ours));
    let metadata = json!({"resourceVersion": object.resource_version(), "ownerReferences": wanted});
    patch_metadata(api, &object.name_any(), metadata).await
}
