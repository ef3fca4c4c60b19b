//! The volume claims: who owns them, and their size. A StatefulSet's claim template cannot change.

use anyhow::{Context as _, Result, ensure};
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::api::{ObjectMeta, Patch, PatchParams};
use serde_json::{Value, json};

use crate::instance::{Instance, parse_quantity};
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
    for (name, claim) in &objects.claims {
        let (has, wants) = (bytes(claim), parse_quantity(&wanted.0));
        ensure!(
            has <= wants,
            "{PATH}.spec.resources.requests.storage: {name} is larger, and cannot shrink; raise it again"
        );
        if has < wants && is_bound(claim) {
            let patch = Patch::Merge(json!({"spec": {"resources": {"requests": {"storage": wanted}}}}));
            call(api.patch(name, &params, &patch)).await.with_context(|| format!("cannot grow {name}"))?;
        }
    }
    Ok(())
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
