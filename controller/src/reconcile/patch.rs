//! Sends a merge patch of an object's metadata. A `resourceVersion` in it makes the write a compare-and-swap.

use anyhow::Result;
use kube::api::{Api, Patch, PatchParams};
use serde_json::{Value, json};

use crate::k8s::requests::{ApiObject, call};

pub async fn patch_metadata<K: ApiObject>(api: &Api<K>, name: &str, metadata: Value) -> Result<()> {
    let patch = Patch::Merge(json!({"metadata": metadata}));
    call(api.patch_metadata(name, &PatchParams::default(), &patch)).await.map(drop)
}
