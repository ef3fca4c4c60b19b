//! Keeps a pod template as it was rendered until the spec gives cause for a new one.
//!
//! A pod is outdated only if its revision annotation differs from the pinned one. Neither a new
//! release of rolecall, nor the API server, nor another writer changes that, so none restarts a pod.
//! CPU and memory are no part of the revision: they have an annotation of their own, and change in place.
//!
//! Kubernetes' own revision hash changes with any writer, so it cannot say whether a pod needs a restart. Our revision
//! is a digest of the template as a dry run returns it, without the agent's image. So a change that the API server's
//! defaults cancel out keeps the revision, and undoing a change returns to the old one. Settings that only a start can
//! set are part of the template, so a bad one reaches only the first pod.

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use rolecall_api::amounts::{Sizes, neutralise};
use rolecall_api::digest::sha256;
use rolecall_api::instance::Instance;
use rolecall_api::json::without_nulls;
use rolecall_api::names::{Component, RESTART_ANNOTATION};
use rolecall_api::quantity::parse_quantity;
use rolecall_api::resource::{DEFAULT_PASSWORD_KEY, Engine, RedisSpec, SentinelSpec};
use rolecall_api::stored::boot_only::BootOnly;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::containers::memory_source;
use crate::plan::resize::SIZES_ANNOTATION;

/// This is on the StatefulSet, whose own template also holds defaults and other writers' fields.
pub const PIN_ANNOTATION: &str = "rolecall.dev/pinned";
const REVISION_ANNOTATION: &str = "rolecall.dev/revision";
const CONTAINERS: &str = "/spec/containers";
const AGENT_BINARY: &str = "/spec/initContainers/0";

/// These fields of `spec.redis` and `spec.sentinel` reach no template, or cannot change.
const LIVE_FIELDS: [&str; 11] = [
    "/customConfig",
    "/disableMasterRollout",
    "/disableMyMaster",
    "/disablePodDisruptionBudget",
    "/preventMasterEviction",
    "/replicas",
    "/reservedPodMemoryPercent",
    "/resize",
    "/serviceAnnotations",
    "/storage/keepAfterDeletion",
    "/storage/persistentVolumeClaim",
];

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Pin {
    #[serde(flatten)]
    pub cause: Cause,
    pub template: Value,
    /// These are the sizes of an adopted template, whose pods do not say what they were made from.
    #[serde(rename = "firstSizes", skip_serializing_if = "Option::is_none")]
    pub first_sizes: Option<Sizes>,
}

/// Holds digests of what the user has asked for. They must come out the same in every release.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub struct Cause {
    /// This digest leaves out CPU and memory.
    spec: String,
    resources: String,
    restart: String,
}

impl Cause {
    /// Removing the restart annotation asks for nothing, so the `earlier` request then stands.
    pub fn of(instance: &Instance, component: Component, resource: &Value, earlier: Option<&Pin>) -> Self {
        let (mut pods, defaults) = match component {
            Component::Redis => (json!(instance.spec.redis), json!(RedisSpec::default())),
            Component::Sentinel => (json!(instance.spec.sentinel), json!(SentinelSpec::default())),
        };
        LIVE_FIELDS.iter().for_each(|field| _ = pods.pointer_mut(field).map(Value::take));
        let is_redis = component == Component::Redis;
        let resources = digest(&without_defaults(pods.clone(), &defaults));
        for owner in ["/resources", "/exporter/resources"] {
            pods.pointer_mut(owner).map(neutralise);
        }
        neutralise_all(&mut pods, "/extraContainers");
        let asked = json!({
            "memory": memory_source(instance).filter(|_| is_redis),
            "pods": without_defaults(pods, &defaults),
            "engine": Some(instance.engine()).filter(|engine| *engine != Engine::Redis),
            "password": instance.password_secret().filter(|_| is_redis),
            "passwordKey": Some(instance.password_key()).filter(|key| is_redis && *key != DEFAULT_PASSWORD_KEY),
            "tls": instance.spec.tls.as_ref().map(|_| true),
            "bootOnly": is_redis.then(|| BootOnly::of(&instance.membership)),
        });
        let request = resource["metadata"]["annotations"].get(RESTART_ANNOTATION).map(digest);
        let restart = request.or_else(|| Some(earlier?.cause.restart.clone()));
        Self { spec: digest(&asked), resources, restart: restart.unwrap_or_default() }
    }
}

impl Pin {
    /// `defaulted` is `fresh` as the API server would store it. If that is what it was, as after
    /// spelling out a default, the revision and the agent's image stay too.
    pub fn new(cause: Cause, mut fresh: Value, defaulted: &Value, earlier: Option<&Self>) -> Self {
        let mut essence = unmarked(defaulted);
        essence.pointer_mut(&format!("{AGENT_BINARY}/image")).map(Value::take);
        essence.pointer_mut(&format!("{AGENT_BINARY}/imagePullPolicy")).map(Value::take);
        neutralise_all(&mut essence, CONTAINERS);
        let revision = digest(&json!([essence, cause.restart]));
        let same = earlier.filter(|earlier| earlier.revision() == Some(&revision));
        if let Some((helper, kept)) =
            fresh.pointer_mut(AGENT_BINARY).zip(same.and_then(|it| it.template.pointer(AGENT_BINARY)))
        {
            *helper = kept.clone();
        }
        fresh["metadata"]["annotations"][REVISION_ANNOTATION] = revision.into();
        Self { cause, template: with_sizes(fresh), first_sizes: None }
    }

    /// Covers a change of CPU and memory alone. The rest stays as an earlier release may have rendered it.
    pub fn resized(&self, cause: &Cause, fresh: &Value) -> Option<Self> {
        (self.cause.spec == cause.spec && self.cause.restart == cause.restart).then_some(())?;
        let (mut template, wanted) = (self.template.clone(), fresh.pointer(CONTAINERS)?.as_array()?);
        for container in template.pointer_mut(CONTAINERS)?.as_array_mut()? {
            if let Some(same) = wanted.iter().find(|it| it["name"] == container["name"]) {
                container["resources"] = same["resources"].clone();
            }
        }
        Some(Self { cause: cause.clone(), template: with_sizes(without_nulls(template)), ..self.clone() })
    }

    /// Covers a StatefulSet that has lost its pin. The result has no revision, and so outdates none of the pods.
    pub fn adopt(cause: Cause, fresh: &Value) -> Self {
        Self { cause, first_sizes: Some(sizes(fresh)), template: unmarked(fresh) }
    }

    pub fn read(set: &StatefulSet) -> Option<Self> {
        Self::parse(set.annotations().get(PIN_ANNOTATION)?)
    }

    pub fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }

    pub fn text(&self) -> String {
        json!(self).to_string()
    }

    pub fn put_into(&self, set: &mut Value) {
        set["metadata"]["annotations"][PIN_ANNOTATION] = self.text().into();
        set["spec"]["template"] = self.template.clone();
    }

    pub fn revision(&self) -> Option<&str> {
        self.template["metadata"]["annotations"][REVISION_ANNOTATION].as_str()
    }

    pub fn sizes_mark(&self) -> Option<&str> {
        self.template["metadata"]["annotations"][SIZES_ANNOTATION].as_str()
    }

    pub fn revision_of(pod: &Pod) -> Option<&str> {
        pod.annotations().get(REVISION_ANNOTATION).map(String::as_str)
    }

    /// Says whether a rollout would bring the pods anything new.
    pub fn is_behind(&self, fresh: &Value) -> bool {
        self.revision().is_none() || digest(&unmarked(&self.template)) != digest(&unmarked(fresh))
    }
}

fn sizes(template: &Value) -> Sizes {
    Sizes::of(&serde_json::from_value::<Vec<_>>(template["spec"]["containers"].clone()).unwrap_or_default())
}

fn with_sizes(mut template: Value) -> Value {
    template["metadata"]["annotations"][SIZES_ANNOTATION] = json!(sizes(&template)).to_string().into();
    template
}

fn neutralise_all(owner: &mut Value, list: &str) {
    let containers = owner.pointer_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
    containers.filter_map(|container| container.get_mut("resources")).for_each(neutralise);
}

fn unmarked(template: &Value) -> Value {
    let mut template = template.clone();
    if let Some(annotations) = template.pointer_mut("/metadata/annotations") {
        annotations
            .as_object_mut()
            .map(|all| [REVISION_ANNOTATION, SIZES_ANNOTATION].map(|it| all.remove(it)));
        if *annotations == json!({}) {
            annotations.take();
        }
    }
    without_nulls(template)
}

/// Removes the defaults, so that a field that a later release adds changes nothing until it is set.
fn without_defaults(value: Value, default: &Value) -> Value {
    match value {
        Value::Object(fields) if default.is_object() => {
            let fields =
                fields.into_iter().map(|(name, it)| (name.clone(), without_defaults(it, &default[&name])));
            let set: serde_json::Map<_, _> = fields.filter(|(_, field)| !field.is_null()).collect();
            if set.is_empty() { Value::Null } else { set.into() }
        }
        value if value == *default => Value::Null,
        value => value,
    }
}

fn digest(value: &Value) -> String {
    let mut value = without_nulls(value.clone());
    respell_quantities(&mut value, false);
    value.sort_all_objects();
    sha256(value.to_string())[..16].into()
}

fn respell_quantities(value: &mut Value, is_quantity: bool) {
    match value {
        Value::Object(fields) => fields.iter_mut().for_each(|(name, field)| {
            respell_quantities(
                field,
                is_quantity || ["requests", "limits", "sizeLimit"].contains(&name.as_str()),
            );
        }),
        Value::Array(items) => items.iter_mut().for_each(|item| respell_quantities(item, false)),
        Value::String(text) if is_quantity => {
            *text = parse_quantity(text).map_or(text.clone(), |amount| format!("{:.0}m", amount * 1000.0));
        }
        _ => {}
    }
}
