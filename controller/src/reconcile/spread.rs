//! The leader's loop that moves a Sentinel or a proxy off a node that has several, once another node is free.
//!
//! [`spread`] decides. While no group is doubled up, this asks nothing of the API server.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context as _, Result};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use kube::api::{Api, ListParams};
use rolecall_api::names::{Component, INSTANCE_LABEL, Key};
use rolecall_api::resource::{ConditionType, RedisFailoverStatus};
use tokio::time::sleep;
use tracing::info;

use super::{Context, events};
use crate::dataplane::slice_members::{Liveness, PodIdentity};
use crate::k8s::requests::{call, only_uid};
use crate::k8s::supervise::ErrorLog;
use crate::plan::event::EventReason;
use crate::plan::objects::{Objects, is_ready};
use crate::plan::pod_state::node_of;
use crate::plan::spread;
use crate::plan::spread::{Attempts, OpenNode, Placement};

const ROUND: Duration = Duration::from_secs(10);
const NODES_IN_A_PAGE: u32 = 100;
/// Kubernetes supports 5,000 nodes.
const MAX_PAGES: usize = 50;

/// A group is the Sentinels of one instance or, with no instance, the proxies of this release.
struct SpreadGroup {
    instance: Option<Key>,
    resource_uid: Option<String>,
    /// This holds the node of each pod.
    nodes: Vec<String>,
    /// Nothing is under way, and nothing is missing.
    is_at_rest: bool,
}

pub async fn keep(context: &Context) {
    let (mut attempts, mut errors) = (BTreeMap::<Option<Key>, Attempts>::new(), ErrorLog::default());
    loop {
        sleep(ROUND).await;
        if *context.leading.borrow() {
            errors.about("spread the pods", round(context, &mut attempts).await).await;
        }
    }
}

/// Moves at most one pod.
async fn round(context: &Context, attempts: &mut BTreeMap<Option<Key>, Attempts>) -> Result<()> {
    let mut groups = groups(context);
    groups.retain(|group| !group.is_at_rest || group.placement().is_doubled_up());
    attempts.retain(|key, _| groups.iter().any(|group| group.instance == *key));
    groups.retain(|group| group.is_at_rest);
    if groups.is_empty() {
        return Ok(());
    }
    let nodes = open_nodes(context).await?;
    for group in &groups {
        let attempts = attempts.entry(group.instance.clone()).or_default();
        let targets = attempts.untried(&group.placement(), &nodes);
        if targets.is_empty() {
            continue;
        }
        // The caches hold neither the proxies' pods nor any pod's scheduling rules, and may be behind.
        let (api, pods) = group.list(context).await?;
        if !spread::is_whole(&pods, group.nodes.len()) {
            continue;
        }
        let Some(pod) = spread::choose(&pods, &targets) else {
            attempts.note(&targets);
            continue;
        };
        call(api.delete(&pod.name_any(), &only_uid(pod.uid()))).await?;
        attempts.note(&targets);
        group.announce(context, pod).await;
        break;
    }
    Ok(())
}

fn groups(context: &Context) -> Vec<SpreadGroup> {
    let served = context.served.lock().clone();
    let mut groups: Vec<_> =
        served.iter().map(|(key, it)| SpreadGroup::sentinels(context, key, &it.borrow())).collect();
    let peers = &context.publisher.peers;
    let proxies = peers.all_listed();
    let is_switching_over = served.keys().any(|key| context.fleet.quiet_period(key).is_none());
    // Kubernetes lists a proxy on a dead node as ready for most of a minute, so each must also be heard.
    let is_heard = |proxy| peers.liveness(&PodIdentity::of(proxy)) == Liveness::Alive;
    groups.push(SpreadGroup {
        instance: None,
        resource_uid: None,
        nodes: proxies.iter().filter_map(|proxy| proxy.node_name.clone()).collect(),
        is_at_rest: proxies.iter().all(|it| is_ready(it) && is_heard(it)) && !is_switching_over,
    });
    groups
}

async fn open_nodes(context: &Context) -> Result<Vec<OpenNode>> {
    let (api, mut nodes) = (Api::<Node>::all(context.client.clone()), Vec::new());
    let mut params = ListParams::default().limit(NODES_IN_A_PAGE);
    for _ in 0..MAX_PAGES {
        let page =
            call(api.list(&params)).await.context("grant list on nodes, or set spread.enabled to false")?;
        nodes.extend(page.items.into_iter().filter_map(OpenNode::of));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            break;
        }
    }
    Ok(nodes)
}

impl SpreadGroup {
    fn sentinels(context: &Context, key: &Key, objects: &Objects) -> Self {
        let count = objects.membership(key).map_or(0, |membership| membership.sentinels.len());
        let pods = (0..count).filter_map(|ordinal| objects.pod(key, Component::Sentinel, ordinal));
        // Ready covers a pause, a rollout and a missing member. It is seconds behind, which the probes are not.
        let is_ready = objects.resource().is_some_and(|resource| {
            let status = RedisFailoverStatus::of(resource);
            Some(status.observed_generation) == resource.metadata.generation
                && status.is_true(ConditionType::Ready)
        });
        let all_agree = context.fleet.view(key).is_some_and(|(_, status)| {
            let master = status.master.as_ref().map(|master| master.address.to_string());
            status.is_serving() && status.sentinels.iter().all(|sentinel| sentinel.names == master)
        });
        Self {
            instance: Some(key.clone()),
            resource_uid: objects.resource_uid(),
            nodes: pods.filter_map(node_of).map(Into::into).collect(),
            // With fewer than three, the others would be no majority meanwhile.
            is_at_rest: count >= 3
                && is_ready
                && all_agree
                && !objects.is_paused()
                && context.fleet.quiet_period(key).is_some(),
        }
    }

    fn placement(&self) -> Placement<'_> {
        Placement::of(self.nodes.iter().map(String::as_str))
    }

    async fn list(&self, context: &Context) -> Result<(Api<Pod>, Vec<Pod>)> {
        let own = &context.options.pod;
        let namespace = self.instance.as_ref().map_or(&own.namespace, |key| &key.namespace);
        let api = Api::<Pod>::namespaced(context.client.clone(), namespace);
        let selector = match &self.instance {
            Some(key) => format!("{INSTANCE_LABEL}={},app.kubernetes.io/component=sentinel", key.name),
            None => "app.kubernetes.io/name=rolecall,app.kubernetes.io/component=proxy".into(),
        };
        let mut pods = call(api.list(&ListParams::default().labels(&selector))).await?.items;
        if self.instance.is_none() {
            // Other releases may share the namespace.
            let release = |pod: &Pod| pod.labels().get("app.kubernetes.io/instance").cloned();
            let ours = pods.iter().find(|pod| pod.name_any() == own.name).and_then(release);
            pods.retain(|pod| release(pod) == ours);
        }
        Ok((api, pods))
    }

    async fn announce(&self, context: &Context, pod: &Pod) {
        let (name, node) = (pod.name_any(), node_of(pod).unwrap_or_default());
        let message =
            format!("Moving {name} off the node {node}, which runs another of its kind while a node is free");
        let Some(key) = &self.instance else { return info!("{message}") };
        events::publish(context, key, self.resource_uid.clone(), EventReason::Spreading.normal(message))
            .await;
    }
}
