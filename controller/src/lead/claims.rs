//! The volume claims: who owns them, and their size. A StatefulSet's claim template cannot change.

use anyhow::{Context as _, Result, anyhow, ensure};
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::api::{ObjectMeta, Patch, PatchParams};
use serde_json::{Value, json};

use crate::instance::{Instance, parse_quantity};
use crate::pod_state;
use crate::render::{claim_size, owner_reference};
use crate::run::cache::Objects;
use crate::run::{Context, call};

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

/// Who owns a claim matters more than its size, so that is settled first and for all of them.
pub async fn settle(context: &Context, instance: &Instance, objects: &Objects) -> Result<()> {
    let (api, params) = (context.api::<PersistentVolumeClaim>(&instance.key), PatchParams::default());
    for (name, claim) in &objects.claims {
        if let Some(patch) = ownership_patch(instance, &claim.metadata) {
            call(api.patch_metadata(name, &params, &patch)).await?;
        }
    }
    let Some(wanted) = instance.claim().and_then(claim_size) else { return Ok(()) };
    let bytes = |claim: &PersistentVolumeClaim| parse_quantity(&claim_size(claim)?.0);
    let is_bound = |claim: &PersistentVolumeClaim| {
        claim.status.as_ref().and_then(|it| it.phase.as_deref()) == Some("Bound")
    };
    // Those of pods that were scaled away may have any size, and grow when they are used again.
    let is_used =
        |name: &String| objects.pods.values().any(|pod| pod_state::claims(pod).any(|it| it == name));
    let mut outcome = Ok(());
    for (name, claim) in objects.claims.iter().filter(|(name, _)| is_used(name)) {
        let (has, wants) = (bytes(claim), parse_quantity(&wanted.0));
        if has > wants {
            let text = format!("{name} is larger, and cannot shrink; raise it again");
            outcome = outcome.and(Err(anyhow!("{PATH}.spec.resources.requests.storage: {text}")));
        } else if has < wants && is_bound(claim) {
            let patch = Patch::Merge(json!({"spec": {"resources": {"requests": {"storage": wanted}}}}));
            let grown = call(api.patch(name, &params, &patch)).await.map(drop);
            outcome = outcome.and(grown.with_context(|| format!("{PATH}: cannot grow {name}")));
        }
    }
    outcome
}

/// Makes the resource an owner only if `keepAfterDeletion` is false. Other owners stay.
pub fn ownership_patch(instance: &Instance, metadata: &ObjectMeta) -> Option<Patch<Value>> {
    let ours = owner_reference(&instance.key, instance.uid.as_deref()?);
    let owners = metadata.owner_references.iter().flatten().map(|owner| json!(owner));
    let (present, mut wanted): (Vec<_>, Vec<_>) = owners.partition(|owner| owner["uid"] == ours["uid"]);
    if present.is_empty() == instance.keeps_data() {
        return None;
    }
    wanted.extend((!instance.keeps_data()).then_some(ours));
    Some(Patch::Merge(
        json!({"metadata": {"resourceVersion": metadata.resource_version, "ownerReferences": wanted}}),
    ))
}
