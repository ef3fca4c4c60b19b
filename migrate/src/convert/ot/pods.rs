//! Converts the fields that Redis and Sentinel pods have in common.

use anyhow::Result;
use itertools::Itertools;
use rolecall_api::json::{entries, items, unless_empty};
use rolecall_api::layout;
use rolecall_api::names::{Component, Key};
use serde_json::{Value, json};

use super::fields::Fields;
use crate::convert::resource::{set, take};

/// Each entry has their name for a field, and then ours.
const RENAMED: [(&str, &str); 12] = [
    ("kubernetesConfig.image", "image"),
    ("kubernetesConfig.imagePullPolicy", "imagePullPolicy"),
    ("kubernetesConfig.imagePullSecrets", "imagePullSecrets"),
    ("kubernetesConfig.resources", "resources"),
    ("nodeSelector", "nodeSelector"),
    ("affinity", "affinity"),
    ("tolerations", "tolerations"),
    ("topologySpreadConstraints", "topologySpreadConstraints"),
    ("priorityClassName", "priorityClassName"),
    ("serviceAccountName", "serviceAccountName"),
    ("podSecurityContext", "securityContext"),
    ("securityContext", "containerSecurityContext"),
];
const SELECTOR_LABELS: [&str; 3] = ["app", "redis_setup_type", "role"];
/// A probe that mentions one of these needs what only that operator gives a pod.
const PROBE_NEEDS: [&str; 3] = ["healthcheck", "SENTINEL_PORT", "REDIS_TLS_"];

pub fn convert(fields: &mut Fields, component: Component) -> Result<Value> {
    let mut pods = json!({});
    for (theirs, ours) in RENAMED {
        let mut value = fields.take(theirs);
        if value.is_null() && component == Component::Sentinel {
            // An embedded Sentinel has these fields at its top.
            value = fields.take(theirs.trim_start_matches("kubernetesConfig."));
        }
        if matches!(ours, "affinity" | "topologySpreadConstraints") && !retarget(&mut value, fields.key) {
            fields.notes.push(format!(
                "{} selects pods by a label that ours lack; \
                 use app.kubernetes.io/name and app.kubernetes.io/component",
                fields.path_of(theirs)
            ));
        }
        set(&mut pods, &[ours], value);
    }
    pods["customLivenessProbe"] = probe(fields, "livenessProbe", "alive");
    pods["customReadinessProbe"] = probe(fields, "readinessProbe", "ready");
    if fields.switch("pdb.enabled")? == Some(false) {
        fields.note_disabled("pdb");
        pods["disablePodDisruptionBudget"] = true.into();
    }
    fields.take_if("pdb.maxUnavailable", json!(1));
    pods["exporter"] = exporter(fields, component)?;
    Ok(pods)
}

fn exporter(fields: &mut Fields, component: Component) -> Result<Value> {
    if fields.switch("redisExporter.enabled")? != Some(true) {
        fields.note_disabled("redisExporter");
        return Ok(Value::Null);
    }
    let mut exporter = json!({"enabled": true});
    for field in ["image", "imagePullPolicy", "resources", "env"] {
        exporter[field] = fields.take(&format!("redisExporter.{field}"));
    }
    exporter["containerSecurityContext"] = fields.take("redisExporter.securityContext");
    fields.take_if("redisExporter.port", json!(if component == Component::Redis { 9121 } else { 9355 }));
    Ok(exporter)
}

/// Their probe may give only timings, and then our own check runs with those.
fn probe(fields: &mut Fields, field: &str, verb: &str) -> Value {
    let mut probe = fields.take(field);
    let command = probe["exec"].to_string();
    if PROBE_NEEDS.iter().any(|need| command.contains(need)) {
        take(&mut probe, &["exec"]);
        let what = fields.path_of(&format!("{field}.exec"));
        fields.skip(&what, "it needs that operator's script or variables, so ours runs instead");
    }
    if probe.is_object() && ["exec", "httpGet", "tcpSocket", "grpc"].iter().all(|it| probe[it].is_null()) {
        probe["exec"] = json!({"command": [layout::AGENT_BINARY, "pod", verb]});
    }
    probe
}

/// Points the selectors of that operator's pods at ours, and returns whether it could for all.
fn retarget(rules: &mut Value, key: &Key) -> bool {
    let mut is_done = true;
    match rules {
        Value::Array(all) => all.iter_mut().for_each(|rule| is_done &= retarget(rule, key)),
        Value::Object(fields) => fields.iter_mut().for_each(|(name, it)| {
            is_done &= if name == "labelSelector" { retarget_selector(it, key) } else { retarget(it, key) };
        }),
        _ => {}
    }
    is_done
}

fn retarget_selector(selector: &mut Value, key: &Key) -> bool {
    let expressions: Vec<_> = items(&selector["matchExpressions"]).cloned().collect();
    let mut fields = expressions.iter().flat_map(entries);
    if fields.any(|(field, _)| !["key", "operator", "values"].contains(&field.as_str())) {
        // Replacing such an expression would hide the field that we do not know.
        return false;
    }
    let wanted = |label: &str| {
        let listed = expressions.iter().find(|it| it["key"] == label && it["operator"] == "In");
        let only = || items(&listed?["values"]).exactly_one().ok()?.as_str();
        selector["matchLabels"][label].as_str().or_else(only)
    };
    let component = match wanted("app").and_then(|app| app.strip_prefix(&key.name)) {
        Some("") => Component::Redis,
        Some("-s" | "-sentinel" | "-sentinel-sentinel") => Component::Sentinel,
        // The selector may be about another application's pods.
        _ => {
            let text = selector.to_string();
            return !["redis", "sentinel", "replication", &key.name].iter().any(|word| text.contains(word))
                || !SELECTOR_LABELS.iter().any(|label| text.contains(&format!("\"{label}\"")));
        }
    };
    for label in SELECTOR_LABELS {
        take(selector, &["matchLabels", label]);
    }
    take(selector, &["matchExpressions"]);
    let others: Vec<_> =
        expressions.iter().filter(|it| !SELECTOR_LABELS.iter().any(|label| it["key"] == *label)).collect();
    set(selector, &["matchExpressions"], json!(unless_empty(&others)));
    for (label, value) in key.selector(component) {
        set(selector, &["matchLabels", &label], json!(value));
    }
    true
}
