//! Applies objects server-side, and only when we or someone else has changed what is ours in them.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context as _, Result, bail, ensure};
use kube::Resource;
use kube::api::{
    Api, ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ObjectMeta, Patch, PatchParams,
};
use rolecall_api::digest::sha256;
use rolecall_api::json::text_of;
use rolecall_api::names::{FIELD_MANAGER, INSTANCE_LABEL};
use rolecall_api::resource::RedisFailover;
use serde_json::{Value, json};

use super::ApplyContext;
use crate::k8s::requests::call;
use crate::k8s::watcher::condense_managers;
use crate::plan::field_conflict::FieldConflict;
use crate::plan::objects::Objects;

#[derive(Default)]
pub struct ObjectWriter {
    /// The key is an object's kind and name.
    written: BTreeMap<(String, String), WrittenObject>,
}

struct WrittenObject {
    /// This is the digest of what we sent, which as a value would take far more memory.
    digest: String,
    /// These three are from the server's answer.
    version: String,
    counter: Option<u128>,
    generation: Option<i64>,
    /// This is the version of the latest rewrite that we have seen since.
    rewrite: Option<String>,
    conflict: FieldConflict,
}

impl ObjectWriter {
    /// Call it before each pass.
    pub fn notice_rewrites(&mut self, objects: &Objects, now: Instant) {
        for (identity, written) in &mut self.written {
            written.conflict.review(now);
            let known = written.rewrite.as_ref().unwrap_or(&written.version);
            if let Some(live) = written.live(objects, identity).filter(|live| version(live) != *known) {
                written.conflict.note_rewrite(live, now);
                written.rewrite = Some(version(live));
            }
        }
    }

    pub fn resume(&mut self) {
        self.written.values_mut().for_each(|written| written.conflict.resume());
    }

    /// Says which other writer keeps rewriting which object.
    pub fn other_writer(&self) -> Option<String> {
        let mut all = self.written.iter();
        all.find_map(|((kind, name), it)| {
            Some(format!("{} keeps rewriting the {kind} {name}", it.conflict.other_writer()?))
        })
    }

    /// Returns the server's answer, or `None` if nothing was sent.
    pub async fn apply(&mut self, cx: &ApplyContext<'_>, desired: &Value) -> Result<Option<DynamicObject>> {
        if !self.would_write(desired, cx.objects) {
            return Ok(None);
        }
        let mut answer = send(cx, desired, PatchParams::apply(FIELD_MANAGER).force()).await?;
        condense_managers(&mut answer.metadata);
        let conflict = self.written.remove(&identity(desired)).map(|it| it.conflict).unwrap_or_default();
        let written = WrittenObject {
            digest: sha256(desired.to_string()),
            version: version(&answer.metadata),
            counter: counter(&answer.metadata),
            generation: answer.metadata.generation,
            rewrite: None,
            conflict,
        };
        self.written.insert(identity(desired), written);
        Ok(Some(answer))
    }

    /// An object that is missing is always made again.
    pub fn would_write(&self, desired: &Value, objects: &Objects) -> bool {
        let written =
            self.written.get(&identity(desired)).filter(|_| live(objects, &identity(desired)).is_some());
        let has_changed =
            |it: &WrittenObject| it.rewrite.is_some() || it.digest != sha256(desired.to_string());
        written.is_none_or(|it| it.conflict.other_writer().is_none() && has_changed(it))
    }

    /// Returns the object's generation after our last write.
    pub fn generation(&self, desired: &Value) -> Option<i64> {
        self.written.get(&identity(desired))?.generation
    }

    pub fn is_reflected_in(&self, objects: &Objects) -> bool {
        self.written.iter().all(|(identity, written)| written.live(objects, identity).is_some())
    }

    /// A pod's Service outlives the pod, which may still be handing over.
    pub async fn delete_all_but(&mut self, cx: &ApplyContext<'_>, desired: &[Value]) -> Result<()> {
        let objects = cx.objects;
        let has_pod = |name: &String| {
            let selector = objects.services[name].spec.as_ref().and_then(|spec| spec.selector.as_ref());
            selector
                .and_then(|it| it.get("statefulset.kubernetes.io/pod-name"))
                .is_some_and(|pod| objects.pods.contains_key(pod))
        };
        let services =
            objects.services.keys().filter(|name| !has_pod(name)).map(|name| ("v1", "Service", name));
        let budgets = objects.budgets.keys().map(|name| ("policy/v1", "PodDisruptionBudget", name));
        let uid = objects.resource_uid();
        self.written.retain(|written, _| desired.iter().any(|wanted| identity(wanted) == *written));
        for (version, kind, name) in services.chain(budgets).collect::<Vec<_>>() {
            let object = json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}});
            // Users' own objects may carry our labels.
            let owners =
                live(objects, &identity(&object)).and_then(|metadata| metadata.owner_references.as_ref());
            let is_ours = owners.into_iter().flatten().any(|owner| Some(&owner.uid) == uid.as_ref());
            if is_ours && !desired.iter().any(|wanted| identity(wanted) == identity(&object)) {
                call(api(cx, &object)?.delete_opt(name, &DeleteParams::default())).await?;
            }
        }
        Ok(())
    }
}

impl WrittenObject {
    /// Also returns `None` while the cache has yet to show our write.
    fn live<'a>(&self, objects: &'a Objects, identity: &(String, String)) -> Option<&'a ObjectMeta> {
        live(objects, identity).filter(|live| counter(live) >= self.counter)
    }
}

/// Returns what the API server would store, after its defaults and webhooks.
pub async fn dry_run(cx: &ApplyContext<'_>, desired: &Value) -> Result<DynamicObject> {
    send(cx, desired, PatchParams::apply(FIELD_MANAGER).force().dry_run()).await
}

pub async fn refuse_if_foreign(cx: &ApplyContext<'_>, desired: &Value) -> Result<()> {
    let (kind, name) = identity(desired);
    let found = match live(cx.objects, &identity(desired)) {
        Some(metadata) => Some(metadata.clone()),
        None => call(api(cx, desired)?.get_metadata_opt(&name)).await?.map(|found| found.metadata),
    };
    let Some(ObjectMeta { labels, owner_references: owners, .. }) = found else { return Ok(()) };
    let ours = RedisFailover::api_version(&());
    if let Some(owner) =
        owners.iter().flatten().find(|it| it.controller == Some(true) && it.api_version != ours)
    {
        bail!(
            "metadata.name: the {kind} {name} exists and is not ours: the {} {} of {} owns it, so nothing is touched. \
             Choose another name, or delete this resource and see rolecall adopt. Deleting that one may delete its volumes",
            owner.kind,
            owner.name,
            owner.api_version
        );
    }
    ensure!(
        labels.unwrap_or_default().get(INSTANCE_LABEL) == Some(&cx.instance.key.name),
        "metadata.name: the {kind} {name} exists and is not ours; choose another name. If it is another operator's, \
         deleting that one's resource may delete its volumes"
    );
    Ok(())
}

async fn send(cx: &ApplyContext<'_>, desired: &Value, params: PatchParams) -> Result<DynamicObject> {
    let (kind, name) = identity(desired);
    let answer = call(api(cx, desired)?.patch(&name, &params, &Patch::Apply(desired))).await;
    answer.with_context(|| format!("cannot apply the {kind} {name}"))
}

fn api(cx: &ApplyContext<'_>, object: &Value) -> Result<Api<DynamicObject>> {
    let types = serde_json::from_value::<kube::core::TypeMeta>(object.clone())?;
    let kind = ApiResource::from_gvk(&GroupVersionKind::try_from(types)?);
    Ok(Api::namespaced_with(cx.context.client.clone(), &cx.instance.key.namespace, &kind))
}

fn counter(metadata: &ObjectMeta) -> Option<u128> {
    metadata.resource_version.as_ref()?.parse().ok()
}

pub fn identity(object: &Value) -> (String, String) {
    (text_of(&object["kind"]).into(), text_of(&object["metadata"]["name"]).into())
}

fn live<'a>(objects: &'a Objects, (kind, name): &(String, String)) -> Option<&'a ObjectMeta> {
    Some(match kind.as_str() {
        "ConfigMap" => &objects.config_maps.get(name)?.metadata,
        "Service" => &objects.services.get(name)?.metadata,
        "StatefulSet" => &objects.stateful_sets.get(name)?.metadata,
        _ => &objects.budgets.get(name)?.metadata,
    })
}

/// Whoever changes a field of ours takes it from our entry. Others' labels, annotations and status change nothing here.
fn version(metadata: &ObjectMeta) -> String {
    let entries = metadata.managed_fields.iter().flatten();
    let ours: Vec<_> = entries.filter(|entry| entry.manager.as_deref() == Some(FIELD_MANAGER)).collect();
    json!([metadata.uid, metadata.generation, ours]).to_string()
}
