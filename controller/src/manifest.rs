//! Checks manifests and renders their objects without a cluster, for `rolecall render`.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use kube::Resource;
use rolecall_api::instance::{Defaults, Instance};
use rolecall_api::json::entries;
use rolecall_api::names::{Component, Key};
use rolecall_api::redact::mask_passwords;
use rolecall_api::resource::RedisFailover;
use rolecall_api::stored::membership::Membership;
use rolecall_api::yaml::{read, to_yaml};
use serde_json::Value;

use crate::plan::render;
use crate::plan::render::Platform;

const OLD_GROUP: &str = "databases.spotahome.com/";
const TOP_LEVEL: [&str; 5] = ["apiVersion", "kind", "metadata", "spec", "status"];

/// Returns the objects of every RedisFailover in `text`, as YAML. It ignores other kinds.
pub fn render(text: &str, default_namespace: &str, platform: &Platform) -> Result<String> {
    let (mut objects, mut faults, mut found) = (Vec::new(), Vec::new(), 0);
    for resource in read(text)?.iter_mut().filter(|document| document["kind"] == *RedisFailover::kind(&())) {
        found += 1;
        // The output is for reading, and often ends up in a build's log.
        mask_passwords(resource, "");
        let field = |name: &str| resource["metadata"][name].as_str().map(str::to_owned);
        let namespace = field("namespace").unwrap_or_else(|| default_namespace.into());
        let key = Key { namespace, name: field("name").unwrap_or_default() };
        let name = key.name.clone();
        let mut lines = envelope_faults(resource);
        match Instance::check(key, resource, Defaults::CURRENT) {
            Ok(instance) => objects.extend(objects_of(instance, platform)),
            Err(more) => lines.extend(more.lines()),
        }
        faults.extend(lines.into_iter().map(|line| format!("RedisFailover {name:?}: {line}")));
    }
    ensure!(found > 0, "it holds no object of kind RedisFailover");
    ensure!(faults.is_empty(), "it is not valid:\n{}", faults.join("\n"));
    let header = "# The controller also makes the Secrets and EndpointSlices. The roster's addresses are placeholders.\n";
    objects.iter().try_fold(header.to_owned(), |text, object| Ok(text + "---\n" + &to_yaml(object)?))
}

fn envelope_faults(resource: &Value) -> Vec<String> {
    let ours = RedisFailover::api_version(&());
    let unknown = entries(resource).filter(|(key, _)| !TOP_LEVEL.contains(&key.as_str()));
    let mut faults: Vec<_> =
        unknown.map(|(key, _)| format!("{key}: no such field; does it belong under spec?")).collect();
    match resource["apiVersion"].as_str() {
        Some(version) if version == ours => {}
        Some(version) if version.starts_with(OLD_GROUP) => faults.push(format!(
            "apiVersion: write {ours}. That makes a new instance: deleting a live resource of the old group deletes its volumes"
        )),
        _ => faults.push(format!("apiVersion: write {ours}")),
    }
    faults
}

fn objects_of(mut instance: Instance, platform: &Platform) -> Vec<Value> {
    instance.uid = None;
    let placeholders = |component| vec![Ipv4Addr::UNSPECIFIED.into(); instance.replicas(component)];
    let membership = Membership {
        redis: placeholders(Component::Redis),
        sentinels: placeholders(Component::Sentinel),
        proxy_port: render::proxy_ports(&instance.key).next().unwrap_or_default(),
        ..instance.membership.clone()
    };
    let members = Component::BOTH
        .into_iter()
        .flat_map(|component| render::member_services(&instance, component, instance.replicas(component)));
    members.chain(render::objects(&instance, &membership, platform)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_registry_applies_to_every_container() {
        let platform = Platform {
            registry: Some("mirror.example".into()),
            helper_image: "helper".into(),
            ..Platform::default()
        };
        let text =
            render(include_str!("../../tests/cluster/every-field.yaml"), "default", &platform).unwrap();
        let images: Vec<_> = text.lines().filter(|line| line.contains(" image: ")).collect();
        assert!(
            images.len() >= 10 && images.iter().all(|line| line.contains("mirror.example/")),
            "{images:?}"
        );
    }
}
