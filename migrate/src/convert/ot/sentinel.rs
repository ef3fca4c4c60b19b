//! Converts the Sentinels: those of a RedisSentinel, those embedded in the RedisReplication, or new ones.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rolecall_api::json::{entries, items, text_of};
use rolecall_api::names::{Component, Key};
use rolecall_api::stored::membership::{DOWN_AFTER, FAILOVER_TIMEOUT, QUORUM};
use serde_json::{Value, json};

use super::fields::Fields;
use super::settings::{file_lines, last_of_each};
use super::{containers, note_overridden_labels, pods, related, security};
use crate::convert::resource::{add_setting, has_setting, note_envelope, push, set};
use crate::convert::{is_keyword, name, not_carried};

const TIMINGS: [(&str, &str); 4] = [
    ("quorum", QUORUM),
    ("parallelSyncs", "parallel-syncs"),
    ("failoverTimeout", FAILOVER_TIMEOUT),
    ("downAfterMilliseconds", DOWN_AFTER),
];
/// New Sentinels take these fields from Redis, so that they may run wherever it does.
const INHERITED: [&str; 9] = [
    "image",
    "imagePullPolicy",
    "imagePullSecrets",
    "nodeSelector",
    "tolerations",
    "priorityClassName",
    "serviceAccountName",
    "securityContext",
    "containerSecurityContext",
];

/// `fields` are those of the RedisReplication.
pub fn convert(fields: &mut Fields, redis: &Value) -> Result<Value> {
    if *fields.get("sentinel.size") == 0 {
        fields.take("sentinel.size");
        fields.note_disabled("sentinel");
    }
    let embedded = Some(fields.take("sentinel")).filter(|it| !it.is_null());
    let separate = related::sentinels_of(fields.owner, fields.objects);
    ensure!(
        separate.len() + embedded.iter().len() <= 1,
        "more than one set of Sentinels watches it; keep one RedisSentinel, or spec.sentinel"
    );
    let mut sentinel = match (separate.first(), embedded) {
        (Some(resource), _) => {
            let title = format!("RedisSentinel {}", name(resource));
            let (sentinel, notes) = from_resource(resource, fields).context(title.clone())?;
            fields.notes.extend(notes.into_iter().map(|note| format!("{title}: {note}")));
            sentinel
        }
        (None, Some(spec)) => {
            let mut own = fields.embedded(&spec, "spec.sentinel")?;
            let mut sentinel = pods::convert(&mut own, Component::Sentinel)?;
            sentinel["replicas"] = own.count("size")?;
            settings(&mut own, "", &mut sentinel)?;
            fields.notes.extend(own.finish());
            sentinel
        }
        (None, None) => {
            fields.notes.push(
                "three Sentinels are added, with Redis's image and node selector, to do the failing over"
                    .into(),
            );
            let mut sentinel = json!({});
            INHERITED.iter().for_each(|field| set(&mut sentinel, &[field], redis[field].clone()));
            set(&mut sentinel, &["affinity", "nodeAffinity"], redis["affinity"]["nodeAffinity"].clone());
            keep_apart(&mut sentinel, fields.key);
            sentinel
        }
    };
    use_server_image(&mut sentinel, redis, &mut fields.notes);
    security::keep_users(&mut sentinel);
    Ok(sentinel)
}

/// Returns the Sentinels of a RedisSentinel, and the notes about it.
fn from_resource(resource: &Value, watched: &Fields) -> Result<(Value, Vec<String>)> {
    let Fields { owner: replication, objects, key, .. } = *watched;
    let mut fields = Fields::of(resource, objects, key)?;
    note_envelope(resource, &mut fields.notes);
    note_overridden_labels(resource, key, Component::Sentinel, &mut fields.notes);
    let mut sentinel = pods::convert(&mut fields, Component::Sentinel)?;
    sentinel["replicas"] = fields.count("clusterSize")?;
    sentinel["extraVolumes"] = fields.take("volumeMount.volume");
    sentinel["extraVolumeMounts"] = fields.take("volumeMount.mountPath");
    sentinel["serviceAnnotations"] = fields.take("kubernetesConfig.service.annotations");
    containers::convert(&mut fields, &mut sentinel)?;
    settings(&mut fields, "redisSentinelConfig.", &mut sentinel)?;
    match fields.text("redisSentinelConfig.masterGroupName")?.as_deref().unwrap_or("myMaster") {
        "mymaster" => {}
        group if group == key.name => sentinel["disableMyMaster"] = true.into(),
        group => fields.skip(
            &format!("the master group name {group}"),
            &format!("clients that ask Sentinel must ask for mymaster, or call {}", key.master_service()),
        ),
    }
    for (label, value) in entries(&resource["metadata"]["labels"]) {
        if replication["metadata"]["labels"][label] != *value && !key.is_reserved_label(label) {
            set(&mut sentinel, &["podLabels", label], value.clone());
        }
    }
    fields.take("redisSentinelConfig.redisReplicationName");
    // The Sentinels log in as an internal user, and share Redis's certificate.
    for field in ["name", "key", "optional"] {
        fields.take(&format!("redisSentinelConfig.redisReplicationPassword.secretKeyRef.{field}"));
    }
    fields.take_if("TLS", replication["spec"]["TLS"].clone());
    Ok((sentinel, fields.finish()))
}

fn settings(fields: &mut Fields, within: &str, sentinel: &mut Value) -> Result<()> {
    let mut lines = Vec::new();
    for (theirs, ours) in TIMINGS {
        lines.extend(fields.text(&format!("{within}{theirs}"))?.map(|value| format!("{ours} {value}")));
    }
    let field = format!("{within}additionalSentinelConfig");
    for line in file_lines(fields, &field, "redis-sentinel-additional.conf")? {
        let line = line.to_ascii_lowercase();
        match line.split_whitespace().collect_vec()[..] {
            ["sentinel", key, _group, value] if value.parse::<u64>().is_ok() && is_keyword(key) => {
                lines.push(format!("{key} {value}"));
            }
            ["sentinel", key, _, ..] | [key, _, ..] if is_keyword(key) => {
                fields.skip(&format!("Sentinel's setting {key}"), "the controller owns its file");
            }
            _ => fields.skip(&format!("a line of {}", fields.path_of(&field)), "it is no setting"),
        }
    }
    sentinel["customConfig"] = json!((!lines.is_empty()).then(|| last_of_each(lines)));
    // Their default quorum is 2, which with up to three Sentinels is also ours.
    if !has_setting(sentinel, QUORUM) && sentinel["replicas"].as_u64().is_some_and(|count| count > 3) {
        add_setting(sentinel, "quorum 2");
    }
    Ok(())
}

/// Any affinity replaces our default, which spreads the pods.
fn keep_apart(sentinel: &mut Value, key: &Key) {
    let Some(affinity) = sentinel.get_mut("affinity") else { return };
    let selector = json!({"matchLabels": key.selector(Component::Sentinel)});
    let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": selector});
    let path = ["podAntiAffinity", "preferredDuringSchedulingIgnoredDuringExecution"];
    set(affinity, &path, json!([{"weight": 100, "podAffinityTerm": term}]));
}

/// Our pods run the server's program as a Sentinel, and an image made for Sentinel alone may lack it.
fn use_server_image(sentinel: &mut Value, redis: &Value, notes: &mut Vec<String>) {
    let image = text_of(&sentinel["image"]);
    let is_sentinels = image.rsplit('/').next().is_some_and(|last| last.contains("sentinel"));
    if is_sentinels {
        notes.push(not_carried(&format!("the image {image}"), "the Sentinels run Redis's image"));
    } else if !image.is_empty() {
        return;
    }
    sentinel["image"] = redis["image"].clone();
    for secret in items(&redis["imagePullSecrets"]) {
        if !items(&sentinel["imagePullSecrets"]).contains(secret) {
            push(sentinel, "imagePullSecrets", secret.clone());
        }
    }
}
