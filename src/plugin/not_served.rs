//! Corrects the status of instances whose release is gone, since no controller is left to do so.

use std::collections::BTreeMap;

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, ListParams};
use rolecall_controller::k8s::cluster::{Cluster, is_name};
use rolecall_controller::k8s::requests::call;

use super::inspect::InstanceSummary;

/// Corrects the summaries of instances whose release has no proxy, however it was removed.
pub(super) async fn correct_not_served(cluster: &Cluster, summaries: &mut [InstanceSummary]) {
    let mut is_gone = BTreeMap::new();
    for summary in summaries {
        let Some(release) = &summary.release else { continue };
        if !is_gone.contains_key(release) {
            is_gone
                .insert(release.clone(), proxies_of(cluster, release).await.is_some_and(|it| it.is_empty()));
        }
        if is_gone[release] {
            summary.status.mark_not_served(release, Timestamp::now());
        }
    }
}

/// Returns `None` if the release is in a namespace that this user cannot see.
pub(super) async fn proxies_of(cluster: &Cluster, release: &str) -> Option<Vec<Endpoint>> {
    let are_names = |(namespace, service): &(&str, &str)| is_name(namespace) && is_name(service);
    let Some((namespace, service)) = release.split_once('/').filter(are_names) else {
        return Some(Vec::new());
    };
    let own = ListParams::default().labels(&format!("kubernetes.io/service-name={service}"));
    let slices =
        call(Api::<EndpointSlice>::namespaced(cluster.client.clone(), namespace).list(&own)).await.ok()?;
    Some(slices.into_iter().flat_map(|slice| slice.endpoints).collect())
}
