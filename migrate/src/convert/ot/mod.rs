//! Converts a RedisReplication of the OT-CONTAINER-KIT operator, with its RedisSentinel and ConfigMaps.

mod containers;
mod fields;
mod pods;
mod related;
mod security;
mod sentinel;
mod settings;

use anyhow::{Result, ensure};
use fields::Fields;
use itertools::{Itertools, chain};
pub use related::check_references;
use rolecall_api::json::{entries, items, text_of};
use rolecall_api::names::{Component, Key};
use serde_json::{Value, json};

use super::passwords::require_password;
use super::resource::{finish, set};
use super::{is_kind, name, namespace, not_carried};

const GROUP: &str = "redis.redis.opstreelabs.in";

pub fn is_replication(object: &Value) -> bool {
    is_kind(object, GROUP, "RedisReplication")
}

fn is_sentinel(object: &Value) -> bool {
    is_kind(object, GROUP, "RedisSentinel")
}

pub fn is_convertible(object: &Value) -> bool {
    is_replication(object) || is_sentinel(object)
}

pub fn is_unsupported(object: &Value) -> bool {
    is_kind(object, GROUP, "Redis") || is_kind(object, GROUP, "RedisCluster")
}

pub fn convert(replication: &Value, objects: &[Value], notes: &mut Vec<String>) -> Result<Value> {
    let key = Key {
        namespace: namespace(replication).unwrap_or("NAMESPACE").into(),
        name: name(replication).into(),
    };
    let mut fields = Fields::of(replication, objects, &key)?;
    let mut redis = pods::convert(&mut fields, Component::Redis)?;
    let image = text_of(&redis["image"]);
    ensure!(!image.is_empty(), "spec.kubernetesConfig.image: write the image that Redis runs");
    let is_valkey = image.rsplit('/').next().is_some_and(|last| last.contains("valkey"));
    redis["replicas"] = fields.count("clusterSize")?;
    ensure!(!redis["replicas"].is_null(), "spec.clusterSize: write the number of Redis pods");
    redis["terminationGracePeriod"] = fields.take("terminationGracePeriodSeconds");
    storage(&mut fields, &mut redis);
    containers::convert(&mut fields, &mut redis)?;
    security::keep_users(&mut redis);
    settings::convert(&mut fields, &mut redis)?;

    let mut spec = json!({"engine": is_valkey.then_some("Valkey")});
    spec["sentinel"] = sentinel::convert(&mut fields, &redis)?;
    spec["redis"] = redis;
    password(&mut fields, &mut spec)?;
    spec["tls"] = tls(&mut fields)?;
    spec["service"] = service(&mut fields);
    notes.extend(fields.finish());
    note_overridden_labels(replication, &key, Component::Redis, notes);
    let ours = finish(replication, spec, notes)?;
    notes.push(format!(
        "this is a new, empty instance. Its clients call {} instead of {name}-master, \
         and {} instead of {name}-replica",
        key.master_service(),
        key.replica_service(),
        name = key.name
    ));
    Ok(ours)
}

/// That operator gives its pods the resource's labels, and a NetworkPolicy may select them by one.
fn note_overridden_labels(source: &Value, key: &Key, component: Component, notes: &mut Vec<String>) {
    let ours = key.labels(component);
    for (label, value) in entries(&source["metadata"]["labels"]) {
        if key.is_reserved_label(label) && ours.get(label).is_none_or(|ours| value != ours) {
            notes.push(not_carried(&format!("the pods' label {label}"), "the controller sets it"));
        }
    }
}

fn storage(fields: &mut Fields, redis: &mut Value) {
    let template = |field: &str| format!("storage.volumeClaimTemplate.{field}");
    if !fields::is_blank(fields.get(&template("spec"))) {
        for field in ["spec", "metadata.labels", "metadata.annotations"] {
            let path = chain(["storage", "persistentVolumeClaim"], field.split('.')).collect_vec();
            set(redis, &path, fields.take(&template(field)));
        }
    }
    // The operator ignores these, and volumes are kept here in any case.
    for field in ["apiVersion", "kind", "metadata.name", "metadata.creationTimestamp", "status"] {
        fields.take(&template(field));
    }
    fields.take("storage.keepAfterDelete");
    redis["extraVolumes"] = fields.take("storage.volumeMount.volume");
    redis["extraVolumeMounts"] = fields.take("storage.volumeMount.mountPath");
}

fn password(fields: &mut Fields, spec: &mut Value) -> Result<()> {
    let key = fields.text("kubernetesConfig.redisSecret.key")?;
    if let Some(secret) = fields.text("kubernetesConfig.redisSecret.name")? {
        spec["auth"] = json!({"secretPath": secret, "secretKey": key.filter(|key| key != "password")});
    } else {
        ensure!(key.is_none(), "spec.kubernetesConfig.redisSecret.name: write the name of the Secret");
    }
    let Fields { owner, notes, .. } = fields;
    if items(&owner["spec"]["env"]).any(|variable| variable["name"] == "REDIS_PASSWORD") {
        require_password(owner, spec, "REDIS_PASSWORD in spec.env", notes);
    }
    if !fields::is_blank(&owner["spec"]["acl"]) {
        require_password(owner, spec, "spec.acl", notes);
    }
    Ok(())
}

fn tls(fields: &mut Fields) -> Result<Value> {
    let Some(secret) = fields.text("TLS.secret.secretName")? else {
        ensure!(
            fields::is_blank(fields.get("TLS")),
            "spec.TLS.secret.secretName: write the name of the Secret"
        );
        return Ok(Value::Null);
    };
    for (field, ours) in [("TLS.ca", "ca.crt"), ("TLS.cert", "tls.crt"), ("TLS.key", "tls.key")] {
        fields.take_if(field, json!(ours));
    }
    fields.take("TLS.secret.optional");
    let name = fields.key.certificate_name();
    fields.notes.push(format!("the certificate in the Secret {secret} needs the name {name}"));
    Ok(json!({"secretName": secret}))
}

/// Their setting is the type of the Service NAME-additional, whose port number only that Service knows.
fn service(fields: &mut Fields) -> Value {
    let mut take = |field: &str| fields.take(&format!("kubernetesConfig.service.{field}"));
    let (kind, annotations, is_enabled) =
        (take("serviceType"), take("annotations"), take("additional.enabled"));
    let mut service = Value::Null;
    if is_enabled == false {
        return service;
    }
    set(&mut service, &["annotations"], annotations);
    if kind == "NodePort" {
        let old = format!("{}-additional", name(fields.owner));
        let found = related::find(fields.objects, fields.owner, "Service", &old);
        let port = found.map_or(Value::Null, |service| service["spec"]["ports"][0]["nodePort"].clone());
        fields.notes.push(match port.as_u64() {
            Some(port) => format!("the node port {port} is free only once the Service {old} is deleted"),
            None => {
                format!("the node port gets a new number; to keep it, add the Service {old} to the input")
            }
        });
        set(&mut service, &["nodePort"], port);
    }
    if kind != "ClusterIP" {
        set(&mut service, &["type"], kind);
    }
    service
}
