//! The volumes that we give a pod.

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, PodSpec};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde_json::{Value, json};

use crate::instance::Instance;
use crate::json::unless_empty;
use crate::layout;
use crate::names::Component;

pub const AGENT_VOLUME: &str = "rolecall-bin";
const TLS_VOLUME: &str = "rolecall-tls";
pub const SOCKET_VOLUME: &str = "rolecall-run";

pub struct Mount {
    pub name: String,
    pub path: &'static str,
    /// The volume without its name. It is `None` for the claim, which the StatefulSet adds.
    pub source: Option<Value>,
}

pub fn own_mounts(instance: &Instance, component: Component) -> Vec<Mount> {
    let (key, redis) = (&instance.key, &instance.spec.redis);
    let mount = |name: &str, path, source| Mount { name: name.into(), path, source: Some(source) };
    let config_map = |name: &str| json!({"configMap": {"name": name}});
    let secret = |name: &str| json!({"secret": {"secretName": name}});
    let (on_disk, in_memory) = (|| json!({"emptyDir": {}}), || json!({"emptyDir": {"medium": "Memory"}}));
    let mut mounts = vec![
        mount(AGENT_VOLUME, layout::AGENT_FOLDER, on_disk()),
        mount("rolecall-roster", layout::MEMBERSHIP_FOLDER, config_map(&key.membership())),
        mount("rolecall-users", layout::USERS_FOLDER, secret(&key.internal_secret())),
    ];
    mounts.extend(match component {
        Component::Redis => vec![mount("redis-config", layout::CONFIG_FOLDER, on_disk())],
        // Sentinel's file is in memory, so that no election waits for a disk. The agent keeps a copy on disk.
        Component::Sentinel => vec![
            mount("sentinel-config", layout::CONFIG_FOLDER, in_memory()),
            mount("rolecall-kept", layout::KEPT_FOLDER, on_disk()),
        ],
    });
    if instance.spec.tls.is_some() {
        // This volume is in memory, so that the key reaches no disk.
        mounts.push(mount(TLS_VOLUME, layout::TLS_FOLDER, in_memory()));
        mounts.push(mount(SOCKET_VOLUME, layout::SOCKET_FOLDER, on_disk()));
    }
    let startup = &instance.pods(component).startup_config_map;
    if !startup.is_empty() {
        mounts.push(mount("startup-script", startup_folder(component), config_map(startup)));
    }
    if component == Component::Redis {
        let empty_dir = json!({"emptyDir": redis.storage.empty_dir.clone().unwrap_or_default()});
        let source = instance.claim().is_none().then_some(empty_dir);
        mounts.push(Mount { name: instance.data_volume().into(), path: layout::DATA_FOLDER, source });
        if !redis.shutdown_config_map.is_empty() {
            let script = config_map(&redis.shutdown_config_map);
            mounts.push(mount("shutdown-script", layout::SHUTDOWN_FOLDER, script));
        }
    }
    mounts
}

pub fn has_tls(pod: &PodSpec) -> bool {
    let mut mounts = pod.containers.iter().flat_map(|container| container.volume_mounts.iter().flatten());
    mounts.any(|mount| mount.name == TLS_VOLUME && mount.mount_path == layout::TLS_FOLDER)
}

pub fn startup_folder(component: Component) -> &'static str {
    match component {
        Component::Redis => "/redis-startup",
        Component::Sentinel => "/sentinel-startup",
    }
}

pub fn claim_template(instance: &Instance) -> Option<Value> {
    let claim = instance.claim()?;
    let mut spec = claim.spec.clone().unwrap_or_default();
    spec.access_modes.get_or_insert_with(|| vec!["ReadWriteOnce".into()]);
    let mut labels = claim.metadata.labels.clone().unwrap_or_default();
    labels.append(&mut instance.key.labels(Component::Redis));
    let annotations = claim.metadata.annotations.as_ref().and_then(unless_empty);
    Some(
        json!({"metadata": {"name": instance.data_volume(), "labels": labels, "annotations": annotations}, "spec": spec}),
    )
}

pub fn claim_size(claim: &PersistentVolumeClaim) -> Option<&Quantity> {
    claim.spec.as_ref()?.resources.as_ref()?.requests.as_ref()?.get("storage")
}
