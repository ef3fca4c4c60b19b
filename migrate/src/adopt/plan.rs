//! Builds our resource for a live instance: its converted spec, corrected by what really runs.

use anyhow::{Result, anyhow, ensure};
use rolecall_api::instance::{Defaults, Instance};
use rolecall_api::json::{items, text_of, without_nulls};
use rolecall_api::names::Key;
use serde_json::{Value, json};

use super::ADOPTING_ANNOTATION;
use crate::convert::make_room_for_maxmemory;

pub struct LiveInstance {
    pub master_address: String,
    pub redis_image: String,
    pub sentinel_image: String,
    /// The settings as the master has them now.
    pub settings: Vec<(&'static str, String)>,
    /// The name of the StatefulSet's claim template.
    pub claim: Option<String>,
    pub replicas: i64,
}

pub fn resource(
    key: &Key,
    mut resource: Value,
    live: &LiveInstance,
    notes: &mut Vec<String>,
) -> Result<Value> {
    ensure!(
        resource["spec"]["bootstrapNode"].is_null(),
        "it copies an external master; convert its manifest under a new name instead"
    );
    resource["metadata"]["annotations"][ADOPTING_ANNOTATION] = live.replicas.to_string().into();
    let spec = &mut resource["spec"];
    spec["sentinel"]["image"] = live.sentinel_image.as_str().into();
    spec["bootstrapNode"] =
        json!({"host": live.master_address, "port": super::servers::port(spec).to_string()});
    let redis = &mut spec["redis"];
    redis["image"] = live.redis_image.as_str().into();
    redis["storage"]["keepAfterDeletion"] = true.into();
    let is_replaced = |line: &Value| {
        let first = text_of(line).split_whitespace().next().unwrap_or_default();
        live.settings.iter().any(|(key, _)| first.eq_ignore_ascii_case(key))
    };
    let kept = items(&redis["customConfig"]).filter(|line| !is_replaced(line)).cloned();
    redis["customConfig"] =
        kept.chain(live.settings.iter().map(|(key, value)| format!("{key} {value}").into())).collect();

    make_room_for_maxmemory(redis, notes);
    let instance = Instance::check(key.clone(), &resource, Defaults::CURRENT)
        .map_err(|it| anyhow!("it cannot be adopted as it is:\n{}", it.lines().join("\n")))?;
    ensure!(
        instance.claim().map(|_| instance.data_volume()) == live.claim.as_deref(),
        "its StatefulSet has other volumes than its spec says; make spec.redis.storage match them"
    );
    // Besides the old master, it needs a pod to promote and the replicas without which that pod takes no writes.
    resource["spec"]["redis"]["replicas"] =
        live.replicas.max(2 + instance.membership.least_replicas() as i64).into();
    Ok(resource)
}

/// Returns the resource as it belongs in a manifest once the adoption is over.
pub fn as_finished(mut resource: Value) -> Value {
    if let Ok(replicas) = text_of(&resource["metadata"]["annotations"][ADOPTING_ANNOTATION]).parse::<i64>() {
        resource["spec"]["redis"]["replicas"] = replicas.into();
    }
    resource["spec"]["bootstrapNode"] = Value::Null;
    let metadata = &resource["metadata"];
    without_nulls(json!({
        "apiVersion": resource["apiVersion"],
        "kind": resource["kind"],
        "metadata": {"name": metadata["name"], "namespace": metadata["namespace"], "labels": metadata["labels"]},
        "spec": resource["spec"],
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_runs_wins_over_the_spec_and_a_lone_master_gets_a_second_pod_only_meanwhile() {
        let settings = vec![("maxmemory", "1000".into()), ("maxmemory-policy", "allkeys-lru".into())];
        let (master_address, redis_image, sentinel_image) =
            ("10.0.0.1".into(), "redis:7".into(), "redis:6".into());
        let mut live =
            LiveInstance { master_address, redis_image, sentinel_image, settings, claim: None, replicas: 1 };
        let redis = json!({"image": "redis:8", "storage": {"emptyDir": {}}, "customConfig": ["MaxMemory 5", "hz 20"], "resources": {"limits": {"memory": "1k"}}});
        let (old, mut notes) = (json!({"metadata": {"name": "cache"}, "spec": {"redis": redis}}), Vec::new());
        let new = resource(&Key::example(), old.clone(), &live, &mut notes).unwrap();
        let redis = &new["spec"]["redis"];
        assert_eq!(redis["customConfig"], json!(["hz 20", "maxmemory 1000", "maxmemory-policy allkeys-lru"]));
        assert_eq!((&redis["image"], &redis["replicas"], notes.len()), (&json!("redis:7"), &json!(2), 1));
        let finished = as_finished(new);
        assert!(
            finished["spec"]["redis"]["replicas"] == 1 && finished["spec"].get("bootstrapNode").is_none()
        );

        let mut burstable = old.clone();
        burstable["spec"]["redis"]["resources"] =
            json!({"requests": {"memory": "500"}, "limits": {"memory": "2k"}});
        let kept = resource(&Key::example(), burstable, &live, &mut notes).unwrap();
        assert!(kept["spec"]["redis"]["reservedPodMemoryPercent"].is_null() && notes.len() == 1);

        live.claim = Some("data".into());
        assert!(
            resource(&Key::example(), old, &live, &mut notes)
                .unwrap_err()
                .to_string()
                .contains("other volumes")
        );
    }
}
