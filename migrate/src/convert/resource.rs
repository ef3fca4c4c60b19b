//! The last steps that every converted resource goes through, whatever its origin.

use anyhow::Result;
use rolecall_api::json::{entries, items, set_default, text_of, without_nulls};
use rolecall_api::memory::MAXMEMORY;
use serde_json::{Value, json};

use super::prune::prune;
use super::{command, memory, name, namespace, not_carried, passwords};

/// These are tools' own records, and not settings.
const BOOKKEEPING: [&str; 4] = [
    "kubectl.kubernetes.io/",
    "meta.helm.sh/",
    "argocd.argoproj.io/tracking-id",
    "banzaicloud.com/last-applied",
];
const TOP_LEVEL: [&str; 5] = ["apiVersion", "kind", "metadata", "spec", "status"];
/// These fields of `metadata` are carried over, have a note of their own, or are the API server's.
const METADATA: [&str; 11] = [
    "name",
    "namespace",
    "labels",
    "annotations",
    "ownerReferences",
    "creationTimestamp",
    "generation",
    "managedFields",
    "resourceVersion",
    "selfLink",
    "uid",
];

/// Returns our whole resource, with the name of `source`. The result passes validation.
pub fn finish(source: &Value, spec: Value, notes: &mut Vec<String>) -> Result<Value> {
    note_envelope(source, notes);
    let labels = &source["metadata"]["labels"];
    let mut resource = without_nulls(json!({
        "apiVersion": "rolecall.dev/v1alpha1",
        "kind": "RedisFailover",
        "metadata": {"name": name(source), "namespace": namespace(source), "labels": labels},
        "spec": spec,
    }));
    passwords::remove(source, &mut resource["spec"], notes)?;
    write_out_what_it_lacks(&mut resource["spec"]);
    if let Some(redis) = resource["spec"].get_mut("redis") {
        memory::lower_maxmemory_to_the_limit(redis, notes);
        memory::make_room_for_maxmemory(redis, notes);
    }
    let instance = prune(&mut resource, notes)?;
    passwords::note_remaining(&resource["spec"], notes);
    if instance.leaves_append_only_to_us() {
        // The source's volumes were not sized for the AOF.
        add_setting(&mut resource["spec"]["redis"], "appendonly no");
    }
    if !has_setting(&resource["spec"]["redis"], MAXMEMORY) {
        // Our default would be a share of the container's memory.
        add_setting(&mut resource["spec"]["redis"], "maxmemory 0");
    }
    Ok(resource)
}

/// What the source ran without must not get our default: a password would lock its clients out, and its data may
/// not fit in our default memory.
fn write_out_what_it_lacks(spec: &mut Value) {
    set_default(spec, &["auth", "secretPath"], json!(""));
    if spec["redis"]["storage"]["persistentVolumeClaim"].is_null() {
        set_default(spec, &["redis", "storage", "emptyDir"], json!({}));
    }
    set_default(spec, &["redis", "resources"], json!({}));
    set_default(spec, &["sentinel", "resources"], json!({}));
}

pub fn note_envelope(source: &Value, notes: &mut Vec<String>) {
    for (key, _) in entries(source).filter(|(key, _)| !TOP_LEVEL.contains(&key.as_str())) {
        notes.push(not_carried(key, "no such field; does it belong under spec?"));
    }
    let metadata = &source["metadata"];
    // OT's operator adds a finalizer of its own, such as redisReplicationFinalizer.
    let has_own_finalizer = items(&metadata["finalizers"]).any(|it| !text_of(it).starts_with("redis"));
    for (key, _) in entries(metadata).filter(|(key, _)| !METADATA.contains(&key.as_str())) {
        if key != "finalizers" || has_own_finalizer {
            notes.push(not_carried(&format!("metadata.{key}"), ""));
        }
    }
    for (key, _) in entries(&metadata["annotations"]) {
        let why = if key.ends_with("/skip-reconcile") { "to pause, set rolecall.dev/paused" } else { "" };
        if !BOOKKEEPING.iter().any(|prefix| key.starts_with(prefix)) {
            notes.push(not_carried(&format!("the annotation {key}"), why));
        }
    }
    if items(&metadata["ownerReferences"]).next().is_some() {
        notes.push(not_carried("metadata.ownerReferences", "its owner may make the old resource again"));
    }
}

/// Returns the settings of the command and of `customConfig`. `pods` is `spec.redis` or `spec.sentinel`.
pub fn settings(pods: &Value) -> Vec<String> {
    let lines = items(&pods["customConfig"]).filter_map(Value::as_str).map(str::to_owned);
    command::settings(pods).into_iter().chain(lines).collect()
}

pub fn has_setting(pods: &Value, key: &str) -> bool {
    settings(pods).iter().any(|line| key_of(line) == key)
}

pub fn key_of(line: &str) -> String {
    line.split_whitespace().next().unwrap_or_default().trim_matches(['"', '\'']).to_ascii_lowercase()
}

pub fn add_setting(pods: &mut Value, line: &str) {
    push(pods, "customConfig", json!(line));
}

pub fn push(parent: &mut Value, list: &str, item: Value) {
    match parent.get_mut(list) {
        Some(Value::Array(items)) => items.push(item),
        None | Some(Value::Null) => set(parent, &[list], json!([item])),
        Some(_) => {}
    }
}

/// Leaves a parent of the wrong type as it is, for the check to name.
pub fn set(parent: &mut Value, path: &[&str], value: Value) {
    match path {
        _ if value.is_null() => {}
        [] => *parent = value,
        [key, rest @ ..] if parent.is_object() || parent.is_null() => set(&mut parent[*key], rest, value),
        _ => {}
    }
}

pub fn take(parent: &mut Value, path: &[&str]) -> Value {
    match path {
        [] => Value::Null,
        [key] => parent.as_object_mut().and_then(|fields| fields.remove(*key)).unwrap_or_default(),
        [key, rest @ ..] => parent.get_mut(key).map(|inner| take(inner, rest)).unwrap_or_default(),
    }
}
