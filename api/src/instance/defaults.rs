//! Fills in the fields that a spec leaves out.
//!
//! An instance keeps the defaults that it was created with, so that an upgrade restarts no pod and locks no client
//! out. They are recorded in an annotation of its ConfigMap, its internal Secret, its StatefulSets and its claims.

use k8s_openapi::api::core::v1::ResourceRequirements;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::amounts::amounts;
use crate::json::set_default;

const GIB: u64 = 1 << 30;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Defaults {
    /// Whether the instance gets a generated password.
    password: bool,
    /// Whether each Redis pod gets a claim, which is sized for the pod's memory.
    volume: bool,
    /// Whether Redis and Sentinel get CPU and memory.
    resources: bool,
    /// Whether servers on volumes get the AOF. It is `None` until the migration has seen whether the volumes have
    /// room.
    pub append_only: Option<bool>,
}

impl Defaults {
    pub const ANNOTATION: &str = "rolecall.dev/defaults";
    pub const CURRENT: Self = Self { password: true, volume: true, resources: true, append_only: Some(true) };
    /// An instance of format 1 has none of the defaults.
    pub const NONE: Self = Self { password: false, volume: false, resources: false, append_only: None };

    /// `spec` has passed the schema, and has no nulls.
    pub(super) fn fill_in(self, spec: &mut Value, name: &str) {
        if self.password && spec.pointer("/auth/secretPath").is_none() {
            set_default(spec, &["auth", "secretPath"], json!(format!("{name}-auth")));
            set_default(spec, &["auth", "generate"], json!(true));
        }
        if self.resources {
            let resources = |cpu, request, limit| json!({"requests": {"cpu": cpu, "memory": request}, "limits": {"memory": limit}});
            set_default(spec, &["redis", "resources"], resources("100m", "512Mi", "512Mi"));
            set_default(spec, &["sentinel", "resources"], resources("25m", "64Mi", "256Mi"));
        }
        if self.volume && spec.pointer("/redis/storage/emptyDir").is_none() {
            set_default(spec, &["redis", "storage", "persistentVolumeClaim"], json!({}));
        }
    }

    /// Returns the size in bytes of a claim that states none, for a Redis container with these resources.
    pub fn claim_size(self, resources: Option<&ResourceRequirements>) -> u64 {
        let amounts = amounts(resources);
        let memory = ["limits.memory", "requests.memory"].iter().find_map(|key| amounts.get(*key));
        // The default maxmemory is two thirds of the memory, so this is six times the data.
        let gibibytes = memory.map_or(0, |bytes| bytes.saturating_mul(4).div_ceil(GIB)).max(2);
        if self.volume { gibibytes.saturating_mul(GIB) } else { GIB }
    }
}

/// Whether a volume can hold all that is on it at the end of a rewrite: the snapshot and its successor, the old
/// append-only file, which has grown to twice the data, and the new one with the writes since it was begun.
pub fn has_room_for_append_only_file(volume_bytes: u64, data_bytes: u64) -> bool {
    // Redis lets the file reach 64 MiB before any rewrite, however small the data.
    data_bytes.saturating_mul(11) / 2 + (64 << 20) <= volume_bytes
}
