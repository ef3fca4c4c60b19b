//! Converts a RedisFailover of the spotahome operator or its freshworks fork. Its spec is ours, but some defaults
//! differ.

use anyhow::{Result, ensure};
use rolecall_api::json::{entries, items, text_of, without_nulls};
use rolecall_api::stored::membership::{DOWN_AFTER, FAILOVER_TIMEOUT};
use rolecall_redis::endpoint::Endpoint;
use serde_json::{Value, json};

use super::resource::{add_setting, finish, has_setting, set, take};
use super::{is_kind, name, namespace_flag, not_carried};

const EXPORTER_IMAGE: &str = "quay.io/oliver006/redis_exporter:v1.43.0";
const ONLY_IN_THE_FORK: [&str; 6] = [
    "/metadata/labels/redis-failover.freshworks.com~1operator-group",
    "/spec/engine",
    "/spec/redis/reservedPodMemoryPercent",
    "/spec/redis/preventMasterEviction",
    "/spec/redis/disableMasterRollout",
    "/spec/sentinel/disableMyMaster",
];

pub fn is_failover(object: &Value) -> bool {
    is_kind(object, "databases.spotahome.com", "RedisFailover")
}

/// Returns our whole resource, and adds a note for each thing that is not carried over or had to be assumed.
/// A caller that `knows_images` will replace the images that are guessed here, and so gets no note of them.
pub fn from_spotahome(resource: &Value, knows_images: bool, notes: &mut Vec<String>) -> Result<Value> {
    let mut spec = without_nulls(resource["spec"].clone());
    ensure!(spec.is_object() || spec.is_null(), "spec: write a mapping of names to values");
    let bootstrap_node = bootstrap_node(take(&mut spec, &["bootstrapNode"]), notes)?;
    take(&mut spec, &["redis", "storage", "persistentVolumeClaim", "status"]);
    if spec["redis"]["storage"]["keepAfterDeletion"] == false {
        take(&mut spec, &["redis", "storage", "keepAfterDeletion"]);
        let why = "volumes outlive the resource, unless you set it to false again";
        notes.push(not_carried("spec.redis.storage.keepAfterDeletion", why));
    }
    pin_images(resource, &mut spec, knows_images, notes);
    pin_timings(&mut spec["sentinel"], notes);
    let mut ours = finish(resource, spec, notes)?;
    set(&mut ours, &["spec", "bootstrapNode"], bootstrap_node);
    Ok(ours)
}

pub fn warning(resource: &Value) -> String {
    let storage = &resource["spec"]["redis"]["storage"];
    let is_kept = storage["keepAfterDeletion"] == true && storage["persistentVolumeClaim"].is_object();
    format!(
        "applying this moves no data, and deleting the old resource deletes its {}. \
         Move a live instance with: rolecall adopt {}{}",
        if is_kept { "pods" } else { "volumes" },
        name(resource),
        namespace_flag(resource)
    )
}

fn bootstrap_node(mut node: Value, notes: &mut Vec<String>) -> Result<Value> {
    if node.is_null() {
        return Ok(node);
    }
    let (host, port) = (take(&mut node, &["host"]), take(&mut node, &["port"]));
    ensure!(
        Endpoint::new(text_of(&host), "1").is_ok(),
        "spec.bootstrapNode.host: write the external master's IP address or DNS name alone"
    );
    let is_default = |(field, value): &(&String, &Value)| *field == "allowSentinels" && **value == false;
    for (field, _) in entries(&node).filter(|field| !is_default(field)) {
        let why = if field == "allowSentinels" { "no Sentinel watches an external master" } else { "" };
        notes.push(not_carried(&format!("spec.bootstrapNode.{field}"), why));
    }
    let port = if port.is_number() { json!(port.to_string()) } else { port };
    Ok(without_nulls(json!({"host": host, "port": port})))
}

fn pin_images(resource: &Value, spec: &mut Value, knows_images: bool, notes: &mut Vec<String>) {
    let is_fork = ONLY_IN_THE_FORK.iter().any(|pointer| resource.pointer(pointer).is_some());
    let default = match spec["engine"].as_str() {
        Some("Valkey") => "valkey/valkey:7.2.11-alpine",
        _ if is_fork => "redis:7.2.4-alpine",
        _ => "redis:6.2.6-alpine",
    };
    for component in ["redis", "sentinel"] {
        let pods = &mut spec[component];
        if pin_image(pods, default) && !knows_images {
            notes.push(format!(
                "spec.{component}.image is taken to be {default}, the operator's default; \
                 correct it if the pods run another"
            ));
        }
        if let Some(exporter) = pods.get_mut("exporter").filter(|exporter| exporter["enabled"] == true) {
            pin_image(exporter, EXPORTER_IMAGE);
        }
    }
}

/// Returns whether the container had no image. Their pull policy of Always matters only for a tag that moves.
fn pin_image(container: &mut Value, default: &str) -> bool {
    if container["image"].is_null() || container["image"] == "" {
        set(container, &["image"], json!(default));
        return true;
    }
    let image = text_of(&container["image"]);
    let tag = image.rsplit('/').next().and_then(|last| last.split_once(':')).map_or("", |(_, tag)| tag);
    let is_release = tag.split('-').next().is_some_and(|version| version.split('.').count() >= 3);
    if !is_release && !image.contains('@') && container["imagePullPolicy"].is_null() {
        set(container, &["imagePullPolicy"], json!("Always"));
    }
    false
}

/// With any line of the user's, that operator leaves the other timings at Sentinel's own.
fn pin_timings(sentinel: &mut Value, notes: &mut Vec<String>) {
    if items(&sentinel["customConfig"]).next().is_none() {
        return;
    }
    if !has_setting(sentinel, DOWN_AFTER) {
        add_setting(sentinel, &format!("{DOWN_AFTER} 30000"));
    }
    if !has_setting(sentinel, FAILOVER_TIMEOUT) {
        let why = "a failover that failed would wait six minutes for its next try; it is now 10000";
        notes.push(not_carried(&format!("Sentinel's own {FAILOVER_TIMEOUT} of 180000"), why));
    }
}
