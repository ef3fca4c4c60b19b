//! Renders an instance's objects. The same input always gives the same bytes.
//!
//! `services`, `workloads` and `containers` each render their part, and `pin` keeps a template from changing without
//! cause.

mod containers;
mod pin;
mod services;
#[cfg(test)]
mod tests;
mod workloads;

use std::ops::Range;

pub use pin::{Cause, PIN_ANNOTATION, Pin};
use rolecall_api::instance::{Defaults, Instance};
use rolecall_api::json::{unless_empty, without_nulls};
use rolecall_api::names::{Component, Key, Labels, labels};
use rolecall_api::resource::RedisFailover;
use rolecall_api::stored::membership::Membership;
use rolecall_api::stored::{format, membership};
use serde_json::{Value, json};
pub use services::member_services;

/// These are below the ports that Linux gives to outgoing connections.
const PROXY_PORTS: Range<u16> = 16_000..20_000;

/// The release adds these settings to every instance.
#[derive(Clone, Debug, Default)]
pub struct Platform {
    /// This is the image of rolecall itself, from which pods copy their agent.
    pub helper_image: String,
    pub helper_pull_policy: Option<String>,
    /// Replaces the registry of every image.
    pub registry: Option<String>,
    pub pull_secrets: Vec<String>,
    /// The cluster gives each pod its user and group, as OpenShift does, and refuses a pod that names its own.
    pub assigns_user_ids: bool,
}

impl Platform {
    /// Returns the user and the group of the pods, unless the spec names others.
    fn user_id(&self) -> Option<u32> {
        (!self.assigns_user_ids).then_some(1000)
    }
}

/// Renders all but the Secrets and the [`member_services`], whose addresses the membership needs first. In a
/// cluster, each StatefulSet then gets its [`Pin`] and the size that is safe for now.
pub fn objects(instance: &Instance, membership: &Membership, platform: &Platform) -> Vec<Value> {
    let config_map = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": metadata(instance, Component::Redis, &instance.key.membership(), &format_annotations(instance)),
        "data": {membership::FILE: format!("{:#}\n", json!(membership))},
    });
    let mut objects = vec![config_map];
    objects.extend(services::shared_services(instance, membership.proxy_port));
    for component in Component::BOTH {
        objects.push(workloads::stateful_set(instance, component, platform));
        objects.extend(workloads::budget(instance, component));
    }
    objects.into_iter().map(without_nulls).collect()
}

/// Returns the even ports, in the order that this instance tries them. Each instance starts elsewhere, so that
/// a new one seldom takes over the port, and the late clients, of one that was just deleted.
pub fn proxy_ports(key: &Key) -> impl Iterator<Item = u16> + use<> {
    let ports = PROXY_PORTS.step_by(2);
    let start =
        usize::from_str_radix(&rolecall_api::digest::sha256(key.to_string())[..7], 16).unwrap_or_default();
    ports.clone().cycle().skip(start % ports.len()).take(ports.len())
}

pub fn owner_reference(key: &Key, uid: &str) -> Value {
    use kube::Resource;
    let (version, kind) = (RedisFailover::api_version(&()), RedisFailover::kind(&()));
    json!({"apiVersion": version, "kind": kind, "name": key.name, "uid": uid, "controller": true})
}

/// These go on the objects that hold our records: the ConfigMap, the internal Secret and the StatefulSets.
pub fn format_annotations(instance: &Instance) -> Labels {
    let defaults = json!(instance.defaults).to_string();
    labels([(format::ANNOTATION, &format::VERSION.to_string()), (Defaults::ANNOTATION, &defaults)])
}

fn metadata(instance: &Instance, component: Component, name: &str, annotations: &Labels) -> Value {
    let mut labels = instance.membership.copied_labels.clone();
    labels.append(&mut instance.key.labels(component));
    json!({
        "name": name,
        "namespace": instance.key.namespace,
        "labels": labels,
        "annotations": unless_empty(annotations),
        "ownerReferences": instance.uid.as_ref().map(|uid| [owner_reference(&instance.key, uid)]),
    })
}
