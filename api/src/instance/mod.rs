//! Validates a resource and fills in its defaults. The result is an [`Instance`], the only input of rendering.
//!
//! `access`, `pods`, `settings` and `whitelist` each check one part of the spec, and report every fault that they
//! find.
//!
//! Whatever depends on the running servers, such as whether an image can load the master's data, is checked by the
//! controller instead.

mod access;
pub mod containers;
mod defaults;
pub mod images;
mod pods;
mod settings;
#[cfg(test)]
mod tests;
mod version;
pub mod volumes;
mod whitelist;

use std::collections::BTreeSet;
use std::time::Duration;

pub use defaults::{Defaults, has_room_for_append_only_file};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use serde_json::{Value, json};
pub use version::Version;
use whitelist::Whitelist;

use crate::json::{entries, set_default, without_nulls};
use crate::names::{Component, Key, Labels};
use crate::resource;
use crate::resource::strict::Faults;
use crate::resource::{
    Engine, MAX_NAME_LENGTH, PodsSpec, RedisFailoverSpec, ServiceSpec, ServiceType, strict,
};
use crate::stored::external_master::ExternalMaster;
use crate::stored::membership::Membership;

const DEFAULT_RESIZE_TIMEOUT: Duration = Duration::from_secs(600);
const DEFAULT_OVERLAP: Duration = Duration::from_secs(600);
const DEFAULT_REPLICAS: usize = 3;

pub struct Instance {
    pub key: Key,
    /// The resource's uid, which is absent when a manifest is rendered offline.
    pub uid: Option<String>,
    pub spec: RedisFailoverSpec,
    /// The membership that the spec asks for. It has no addresses and no proxy port yet.
    pub membership: Membership,
    pub defaults: Defaults,
    /// Whether we chose the size of the claims, which then follows the pods' memory.
    pub has_default_claim_size: bool,
}

impl Instance {
    /// Validates a resource. `defaults` are the ones that the instance was created with.
    pub fn check(key: Key, resource: &Value, defaults: Defaults) -> Result<Self, Faults> {
        let mut faults = Faults::default();
        if key.name.len() > MAX_NAME_LENGTH || !is_dns_label(&key.name) {
            let text = format!("use 1 to {MAX_NAME_LENGTH} lower-case letters, digits and inner hyphens");
            faults.add("metadata.name", text);
        }
        let mut spec = without_nulls(resource["spec"].clone());
        set_default(&mut spec, &[], json!({}));
        strict::check(&spec, &resource::schema()["properties"]["spec"], "spec", &mut faults);
        let mut faults = faults.or_ok(Faults::default())?;
        check_replicas(&spec, &mut faults);
        defaults.fill_in(&mut spec, &key.name);
        let has_default_claim_size = fill_in_claim_size(&mut spec, defaults);
        let spec = serde_json::from_value(spec).unwrap_or_else(|error| {
            faults.add("spec", format!("{error}; correct that value"));
            RedisFailoverSpec::default()
        });
        let uid = resource["metadata"]["uid"].as_str().map(str::to_owned);
        let mut instance =
            Self { key, uid, spec, membership: Membership::default(), defaults, has_default_claim_size };
        instance.membership = Membership {
            copied_labels: instance.copied_labels(&resource["metadata"]["labels"], &mut faults),
            ..settings::check(&instance, &mut faults)
        };
        instance.check_top_level(&mut faults);
        access::check(&instance, &mut faults);
        pods::check(&instance, &mut faults);
        faults.or_ok(instance)
    }

    pub fn pods(&self, component: Component) -> &PodsSpec {
        match component {
            Component::Redis => &self.spec.redis.pods,
            Component::Sentinel => &self.spec.sentinel.pods,
        }
    }

    pub fn replicas(&self, component: Component) -> usize {
        usize::try_from(self.pods(component).replicas)
            .ok()
            .filter(|count| *count > 0)
            .unwrap_or(DEFAULT_REPLICAS)
    }

    /// Returns the port that the container listens on.
    pub fn port(&self, component: Component) -> i32 {
        match (component, self.spec.redis.port) {
            (Component::Redis, port @ 1..) => port,
            _ => component.member_port().into(),
        }
    }

    pub fn engine(&self) -> Engine {
        self.spec.engine.unwrap_or_default()
    }

    /// Returns the server in that component's image, as far as the image's name says.
    pub fn version(&self, component: Component) -> Option<Version> {
        Version::of_image(containers::server_image(self, component), self.engine())
    }

    pub fn password_secret(&self) -> Option<&str> {
        Some(self.spec.auth.secret_path.as_str()).filter(|name| !name.is_empty())
    }

    pub fn password_key(&self) -> &str {
        crate::resource::password_key(&self.spec.auth.secret_key)
    }

    /// Returns the names of the user's Secrets that the spec refers to.
    pub fn secrets(&self) -> BTreeSet<&str> {
        let users = self.spec.auth.users.iter().map(|user| user.secret_name.as_str());
        users
            .chain(self.spec.tls.as_ref().map(|tls| tls.secret_name.as_str()))
            .chain(self.password_secret())
            .collect()
    }

    /// Returns the ConfigMaps of scripts that the spec names, each as its field's path, its name and the script's key.
    pub fn scripts(&self) -> impl Iterator<Item = (&str, &String, &str)> {
        let (redis, sentinel) = (&self.spec.redis, &self.spec.sentinel);
        let all = [
            ("spec.redis.shutdownConfigMap", &redis.shutdown_config_map, "shutdown.sh"),
            ("spec.redis.startupConfigMap", &redis.pods.startup_config_map, "startup.sh"),
            ("spec.sentinel.startupConfigMap", &sentinel.pods.startup_config_map, "startup.sh"),
        ];
        all.into_iter().filter(|(_, name, _)| !name.is_empty())
    }

    pub fn external_master(&self) -> Option<ExternalMaster> {
        Some(ExternalMaster::of(self.spec.bootstrap_node.as_ref()?, self.given_password_secret()))
    }

    pub fn overlap(&self) -> Duration {
        humantime::parse_duration(&self.spec.auth.overlap).unwrap_or(DEFAULT_OVERLAP)
    }

    pub fn claim(&self) -> Option<&PersistentVolumeClaim> {
        self.spec.redis.storage.persistent_volume_claim.as_ref()
    }

    /// Whether the instance has volumes, and its spec neither sets `appendonly` nor turns persistence off with
    /// `save ""`.
    pub fn leaves_append_only_to_us(&self) -> bool {
        self.claim().is_some() && !settings::decides_append_only(&self.spec.redis.pods)
    }

    pub fn has_default_aof(&self) -> bool {
        self.defaults.append_only == Some(true) && self.leaves_append_only_to_us()
    }

    pub fn data_volume(&self) -> &str {
        self.claim().and_then(|claim| claim.metadata.name.as_deref()).unwrap_or("redis-data")
    }

    /// Whether the claims and generated Secrets outlive the resource.
    pub fn keeps_data(&self) -> bool {
        self.spec.redis.storage.keep_after_deletion.unwrap_or(true)
    }

    pub fn resize_timeout(&self) -> Duration {
        humantime::parse_duration(&self.spec.redis.resize.timeout).unwrap_or(DEFAULT_RESIZE_TIMEOUT)
    }

    /// Returns the password's Secret and key, unless we generated the password, which no external master can have.
    fn given_password_secret(&self) -> Option<(&str, &str)> {
        self.password_secret().filter(|_| !self.spec.auth.generate).map(|name| (name, self.password_key()))
    }

    fn copied_labels(&self, labels: &Value, faults: &mut Faults) -> Labels {
        let whitelist = Whitelist::check(&self.spec.label_whitelist, faults);
        let mut copied = Labels::new();
        for (key, value) in entries(labels) {
            match value.as_str() {
                None => faults.add(format!("metadata.labels.{key}"), "write text, in quotes"),
                Some(value) if whitelist.admits(key) && !self.key.is_reserved_label(key) => {
                    copied.insert(key.clone(), value.into());
                }
                Some(_) => {}
            }
        }
        copied
    }

    fn check_top_level(&self, faults: &mut Faults) {
        if let Some(node) = &self.spec.bootstrap_node {
            ExternalMaster::check(node, self.given_password_secret(), faults);
        }
        let timeout = &self.spec.redis.resize.timeout;
        if !timeout.is_empty() && !humantime::parse_duration(timeout).is_ok_and(|time| time.as_secs() > 0) {
            faults.add(
                "spec.redis.resize.timeout",
                "write a time of at least 1s with its unit, such as 90s or 10m",
            );
        }
        check_service(&self.spec.service, "spec.service", faults);
        check_service(&self.spec.replica_service, "spec.replicaService", faults);
    }
}

/// The typed spec cannot tell 0 from a field that is left out.
fn check_replicas(spec: &Value, faults: &mut Faults) {
    for name in Component::BOTH.map(Component::name) {
        if spec[name]["replicas"].as_i64().is_some_and(|count| count < 1) {
            let text =
                format!("an instance needs at least one {name} pod; write 1 or more, or remove it for 3");
            faults.add(format!("spec.{name}.replicas"), text);
        }
    }
}

/// Returns whether there is a claim that stated no size.
fn fill_in_claim_size(spec: &mut Value, defaults: Defaults) -> bool {
    let resources = serde_json::from_value(spec["redis"]["resources"].clone()).ok();
    let claim = spec.pointer_mut("/redis/storage/persistentVolumeClaim");
    let Some(claim) = claim.filter(|it| it.pointer("/spec/resources/requests/storage").is_none()) else {
        return false;
    };
    let size = format!("{}Gi", defaults.claim_size(resources.as_ref()) >> 30);
    set_default(claim, &["spec", "resources", "requests", "storage"], json!(size));
    true
}

fn check_service(service: &ServiceSpec, path: &str, faults: &mut Faults) {
    let kind = service.kind.unwrap_or_default();
    let outside = (kind != ServiceType::ClusterIP, "NodePort or LoadBalancer");
    let balanced = (kind == ServiceType::LoadBalancer, "LoadBalancer");
    for (field, is_set, (applies, needed)) in [
        ("externalTrafficPolicy", service.external_traffic_policy.is_some(), outside),
        ("nodePort", service.node_port.is_some(), outside),
        ("loadBalancerClass", service.load_balancer_class.is_some(), balanced),
        ("loadBalancerSourceRanges", !service.load_balancer_source_ranges.is_empty(), balanced),
    ] {
        if is_set && !applies {
            faults.add(format!("{path}.{field}"), format!("it needs type {needed}; set that, or remove it"));
        }
    }
}

fn is_dns_label(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    !text.is_empty() && text.bytes().all(is_allowed) && !text.starts_with('-') && !text.ends_with('-')
}
