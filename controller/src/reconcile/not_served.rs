//! Turns the status of a release's instances red as the release goes away, since no controller will be left to do so.
//!
//! The chart's uninstall Job does this, and so does the last proxy to stop. If every proxy is killed, or their rights
//! are removed first, the last status stays.

use anyhow::{Context as _, Result};
use futures::{StreamExt, stream};
use k8s_openapi::api::discovery::v1::Endpoint;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DynamicObject, ListParams, Patch, PatchParams};
use kube::{Client, ResourceExt};
use rolecall_api::resource::RedisFailoverStatus;
use serde_json::json;

use super::Context;
use crate::dataplane::slice_members::PodIdentity;
use crate::k8s::requests::{call, resources};
use crate::plan::ownership::serving_release;

const MAX_CONCURRENT_WRITES: usize = 16;

/// Marks this release's instances, unless Kubernetes lists another proxy that stays or is starting.
pub async fn mark_if_last(context: &Context) -> Result<()> {
    let is_successor = |proxy: &Endpoint| {
        PodIdentity::of(proxy).uid != context.options.pod.uid
            && proxy.conditions.as_ref().and_then(|it| it.terminating) != Some(true)
    };
    if context.publisher.peers.all_listed().iter().any(is_successor) {
        return Ok(());
    }
    let (release, mut result) = (context.options.release_id(), Ok(()));
    for namespace in &context.options.namespaces {
        let change = |status: &mut RedisFailoverStatus| status.mark_proxies_stopped(Timestamp::now());
        result = result.and(mark(&context.client, &release, namespace.as_deref(), change).await);
    }
    result
}

/// Changes the conditions of each instance that the release serves, in one namespace or in all.
pub async fn mark(
    client: &Client,
    release: &str,
    namespace: Option<&str>,
    change: impl Fn(&mut RedisFailoverStatus),
) -> Result<()> {
    let all = call(resources(client, namespace).list(&ListParams::default())).await;
    let all = all.context("cannot list the instances")?;
    let write = async |resource: &DynamicObject| {
        let (mut status, name) = (RedisFailoverStatus::of(resource), resource.name_any());
        change(&mut status);
        let patch = Patch::Merge(json!({"status": {"conditions": status.conditions}}));
        let api = resources(client, resource.metadata.namespace.as_deref());
        let marked = call(api.patch_status(&name, &PatchParams::default(), &patch)).await;
        marked.map(drop).with_context(|| format!("cannot mark {name} as not served"))
    };
    let served = all.iter().filter(|resource| serving_release(resource) == Some(release));
    // One failure must not leave the other instances green.
    let results: Vec<_> =
        stream::iter(served).map(write).buffer_unordered(MAX_CONCURRENT_WRITES).collect().await;
    results.into_iter().collect()
}
