//! Sends a merge patch of an object's metadata. A `resourceVersion` in it makes the write a compare-and-swap.

use std::fmt::Debug;

use anyhow::Result;
use kube::api::{Api, Patch, PatchParams};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::k8s::requests::call;

pub async fn patch_metadata<K: Clone + Debug + DeserializeOwned>(
    api: &Api<K>,
    name: &str,
    metadata: Value,
) -> Result<()> {
    let patch = Patch::Merge(json!({"metadata": metadata}));
    call(api.patch_metadata(name, &PatchParams::default(), &patch)).await.map(drop)
}
