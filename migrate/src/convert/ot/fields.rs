//! A spec from which fields are taken one by one, so that whatever is left can be named. It collects the notes too.

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use rolecall_api::json::{entries, text_of, without_nulls};
use rolecall_api::names::Key;
use rolecall_api::resource::MAX_REPLICAS;
use serde_json::{Value, json};

use crate::convert::{not_carried, resource};

/// We have no equivalent of these fields, but they ask for nothing if they are empty or have this value.
const IDLE: [(&str, &str); 25] = [
    ("acl.persistentVolumeClaim", ""),
    ("acl.secret", ""),
    ("env", ""),
    ("hostPort", ""),
    ("kubernetesConfig.ignoreAnnotations", ""),
    ("kubernetesConfig.minReadySeconds", ""),
    ("kubernetesConfig.persistentVolumeClaimRetentionPolicy", ""),
    ("kubernetesConfig.redisSecret", ""),
    ("kubernetesConfig.service.additional.additionalAnnotations", ""),
    ("kubernetesConfig.service.additional.enabled", "true"),
    ("kubernetesConfig.service.additional.type", "ClusterIP"),
    ("kubernetesConfig.service.headless.additionalAnnotations", ""),
    ("kubernetesConfig.service.headless.enabled", "true"),
    ("kubernetesConfig.service.headless.type", "ClusterIP"),
    ("kubernetesConfig.service.includeBusPort", ""),
    ("kubernetesConfig.service.serviceType", "ClusterIP"),
    ("kubernetesConfig.updateStrategy", ""),
    ("pdb.minAvailable", ""),
    ("podManagementPolicy", "Parallel"),
    ("redisSentinelConfig.announceHostnames", "no"),
    ("redisSentinelConfig.redisPort", "6379"),
    ("redisSentinelConfig.resolveHostnames", "no"),
    ("storage.volumeClaimTemplate.spec.resources", ""),
    ("TLS.secret", ""),
    ("terminationGracePeriodSeconds", ""),
];
/// A pod's security context has none of these.
const ONLY_FOR_CONTAINERS: [&str; 4] =
    ["allowPrivilegeEscalation", "capabilities", "privileged", "readOnlyRootFilesystem"];

/// Each entry has a part of a field's path, and why such a field is not carried over.
const REASONS: [(&str, &str); 13] = [
    (".acl", "list the users in spec.auth.users"),
    (".env", "the image's entry point, which read it, is not run"),
    (".hostPort", "use a Service of type NodePort or LoadBalancer"),
    (".pdb", "the budget lets one pod be evicted at a time"),
    (".updateStrategy", "rollouts go by role, with the master last"),
    (".podManagementPolicy", "pods start in parallel"),
    (".minReadySeconds", "a rollout waits for each replica to be in sync"),
    (".persistentVolumeClaimRetentionPolicy", "volumes are kept"),
    (".redisSecret", "the Sentinels need no password, and are read-only"),
    ("Hostnames", "each pod announces the address of its own Service"),
    (".TLS.", "the Secret needs the keys ca.crt, tls.crt and tls.key"),
    (".redisExporter.port", "it is 9121 for Redis and 9355 for Sentinel"),
    (".service.", "there is no such Service"),
];

pub struct Fields<'a> {
    rest: Value,
    /// The path of these fields in their owner.
    path: &'static str,
    /// The resource that has these fields.
    pub owner: &'a Value,
    /// Every object of the input.
    pub objects: &'a [Value],
    /// The instance that the fields are converted for.
    pub key: &'a Key,
    pub notes: Vec<String>,
}

impl<'a> Fields<'a> {
    /// Reads the spec of a whole resource. In most releases of v1beta1, `securityContext` was that of the pod.
    pub fn of(owner: &'a Value, objects: &'a [Value], key: &'a Key) -> Result<Self> {
        let rest = mapping(&owner["spec"], "spec")?;
        let mut fields = Self { rest, path: "spec", owner, objects, key, notes: Vec::new() };
        if text_of(&owner["apiVersion"]).ends_with("/v1beta1")
            && fields.get("podSecurityContext").is_null()
            && ONLY_FOR_CONTAINERS.iter().all(|field| fields.get("securityContext")[field].is_null())
        {
            let context = fields.take("securityContext");
            resource::set(&mut fields.rest, &["podSecurityContext"], context);
        }
        Ok(fields)
    }

    /// Reads a spec that the same owner has at `path`. It gets notes of its own.
    pub fn embedded(&self, spec: &Value, path: &'static str) -> Result<Self> {
        Ok(Self { rest: mapping(spec, path)?, path, notes: Vec::new(), ..*self })
    }

    /// Names something that is not carried over.
    pub fn skip(&mut self, what: &str, why: &str) {
        self.notes.push(not_carried(what, why));
    }

    pub fn path_of(&self, field: &str) -> String {
        format!("{}.{field}", self.path)
    }

    /// Returns null if it is absent. `field` may have dots.
    pub fn get(&self, field: &str) -> &Value {
        field.split('.').fold(&self.rest, |value, key| &value[key])
    }

    /// Returns null if it is absent or empty. The mappings on the way to it go too once they are empty.
    pub fn take(&mut self, field: &str) -> Value {
        let value = resource::take(&mut self.rest, &field.split('.').collect_vec());
        if let Some((parent, _)) = field.rsplit_once('.') {
            self.take_if(parent, json!({}));
        }
        if value == "" || value == json!({}) || value == json!([]) { Value::Null } else { value }
    }

    /// This is for a field that has only one value here. Any other stays, to be named.
    pub fn take_if(&mut self, field: &str, ours: Value) {
        if *self.get(field) == ours || self.get(field).is_null() {
            self.take(field);
        }
    }

    /// Names whatever is left of a feature that is switched off, in one note.
    pub fn note_disabled(&mut self, field: &str) {
        if let Some(rest) = self.get(field).as_object().filter(|rest| !rest.is_empty()) {
            self.skip(&format!("{} ({})", self.path_of(field), rest.keys().join(", ")), "it is switched off");
            self.take(field);
        }
    }

    pub fn text(&mut self, field: &str) -> Result<Option<String>> {
        match self.take(field) {
            Value::Null => Ok(None),
            Value::String(text) => Ok(Some(text)),
            Value::Number(number) => Ok(Some(number.to_string())),
            _ => bail!("{}: write text", self.path_of(field)),
        }
    }

    pub fn list(&mut self, field: &str) -> Result<Vec<Value>> {
        match self.take(field) {
            Value::Null => Ok(Vec::new()),
            Value::Array(items) => Ok(items),
            _ => bail!("{}: write a list", self.path_of(field)),
        }
    }

    pub fn switch(&mut self, field: &str) -> Result<Option<bool>> {
        let value = self.take(field);
        ensure!(
            value.is_null() || value.is_boolean(),
            "{}: write true or false, without quotes",
            self.path_of(field)
        );
        Ok(value.as_bool())
    }

    /// Takes a number of pods.
    pub fn count(&mut self, field: &str) -> Result<Value> {
        let count = self.take(field);
        ensure!(
            count.is_null() || count.as_i64().is_some_and(|count| (1..=MAX_REPLICAS.into()).contains(&count)),
            "{}: write a whole number from 1 to {MAX_REPLICAS}, without quotes",
            self.path_of(field)
        );
        Ok(count)
    }

    /// Names every field that has not been taken, whatever its value, unless it is known to ask for nothing.
    /// Returns all the notes.
    pub fn finish(mut self) -> Vec<String> {
        for (field, idle) in IDLE {
            // An embedded Sentinel has these fields at its top.
            let embedded =
                field.trim_start_matches("kubernetesConfig.").trim_start_matches("redisSentinelConfig.");
            for field in [field, embedded] {
                let value = self.get(field);
                if is_empty(value) || value.to_string().trim_matches('"') == idle {
                    self.take(field);
                }
            }
        }
        for (key, value) in entries(&self.rest) {
            note(value, &self.path_of(key), &mut self.notes);
        }
        self.notes
    }
}

fn mapping(spec: &Value, path: &str) -> Result<Value> {
    ensure!(spec.is_object(), "{path}: write a mapping of names to values");
    Ok(without_nulls(spec.clone()))
}

/// Whether it has nothing but empty values.
pub fn is_blank(value: &Value) -> bool {
    value.as_object().map_or_else(|| is_empty(value), |fields| fields.values().all(is_blank))
}

fn is_empty(value: &Value) -> bool {
    [json!(null), json!(""), json!(false), json!(0), json!([]), json!({})].contains(value)
}

fn note(value: &Value, path: &str, notes: &mut Vec<String>) {
    let why = REASONS.iter().find(|(part, _)| path.contains(part)).map_or("", |(_, why)| why);
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            fields.iter().for_each(|(key, inner)| note(inner, &format!("{path}.{key}"), notes))
        }
        Value::Array(variables) if path.ends_with(".env") && !variables.is_empty() => {
            let names = variables.iter().map(|variable| text_of(&variable["name"]));
            notes.extend(names.map(|name| not_carried(&format!("{path}[{name}]"), why)));
        }
        _ => notes.push(not_carried(path, why)),
    }
}
