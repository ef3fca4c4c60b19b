//! Gathers what `rolecall status` shows of a cluster's instances: their resources, and what their proxies see now.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use futures::future::join_all;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;
use kube::api::{Api, DynamicObject, ListParams};
use rolecall_api::names::{Component, INSTANCE_LABEL, Key};
use rolecall_api::resource::{ConditionType, NodeStatus, Reason, RedisFailoverStatus, SwitchoverStatus};
use rolecall_api::stored::membership::Membership;
use rolecall_controller::k8s::cluster::Cluster;
use rolecall_controller::k8s::requests::{call, resources};
use rolecall_controller::plan::objects::is_ready;
use rolecall_controller::plan::ownership::serving_release;
use rolecall_controller::plan::status::refusal_reason;
use rolecall_proxy::relay::ClientConnection;
use rolecall_redis::write_state::{MemoryUse, WriteRefusal};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::not_served::{correct_not_served, proxies_of};

#[derive(Serialize)]
pub struct InstanceSummary {
    pub namespace: String,
    pub name: String,
    /// This is the release that serves it, or `None` until one has claimed it.
    pub release: Option<String>,
    #[serde(flatten)]
    pub status: RedisFailoverStatus,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct InstanceOverview {
    pub resource: InstanceSummary,
    /// Whether a proxy has a master now or, if none could be asked, whether the resource says so.
    pub is_serving: bool,
    /// Whether a client can write through the master's Service now.
    pub is_writable: bool,
    /// This is the master's memory, if a proxy could be asked.
    pub memory: Option<MemoryUse>,
    pub nodes: Vec<ServerRow>,
    pub sentinels: Vec<SentinelRow>,
    pub proxies: Vec<ProxyRow>,
    /// The work in progress, and whatever is wrong.
    pub advice: Vec<Advice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clients: Option<Vec<ClientRow>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ServerRow {
    pub pod: String,
    pub host: Option<String>,
    pub role: String,
    pub in_sync: bool,
    pub lag_bytes: Option<i64>,
    pub version: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SentinelRow {
    pub pod: String,
    pub host: Option<String>,
    pub state: Option<String>,
    pub votes_for: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ProxyRow {
    pub pod: String,
    pub host: Option<String>,
    /// Whether the master's Service sends it new clients.
    pub listed: bool,
    pub leader: Option<bool>,
    pub master: Option<String>,
    pub clients: Option<u64>,
    pub held: Option<u64>,
}

#[derive(Serialize)]
pub struct Advice {
    pub reason: String,
    pub message: String,
    pub remedy: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ClientRow {
    /// The Redis pod, and the `addr` in its CLIENT LIST.
    pub node: String,
    pub seen_as: SocketAddr,
    pub client: SocketAddr,
    /// The client's pod as `namespace/name`, if the user may list it.
    pub client_pod: Option<String>,
    pub proxy: String,
    pub shared: bool,
}

struct ProxyView {
    namespace: String,
    row: ProxyRow,
    /// The part of the proxy's `/status` that is about this instance.
    view: Result<Value>,
}

impl Advice {
    fn new(reason: &str, message: &str, remedy: &str) -> Self {
        Self { reason: reason.into(), message: message.into(), remedy: remedy.into() }
    }
}

impl InstanceSummary {
    pub fn is_available(&self) -> bool {
        self.status.is_true(ConditionType::Available)
    }

    fn of(resource: &DynamicObject) -> Self {
        Self {
            namespace: resource.namespace().unwrap_or_default(),
            name: resource.name_any(),
            release: serving_release(resource).map(Into::into),
            status: RedisFailoverStatus::of(resource),
        }
    }

    fn advice(&self) -> Vec<Advice> {
        let mut all = Vec::<Advice>::new();
        if self.status.conditions.is_empty() {
            all.push(Advice::new(
                "NotServed",
                "No release has reported on it",
                "Install the chart with this namespace in its scope, or see its log.",
            ));
        }
        for condition @ Condition { reason, message, .. } in &self.status.conditions {
            let remedy = Reason::of(condition)
                .and_then(Reason::advice)
                .filter(|_| all.iter().all(|earlier| earlier.reason != *reason));
            all.extend(remedy.map(|remedy| Advice::new(reason, message, remedy)));
        }
        let switchover = self.status.switchover.as_ref().filter(|it| it.phase == SwitchoverStatus::RUNNING);
        all.extend(switchover.map(|it| {
            Advice::new("Switchover", &format!("Under way since {}", it.started_at), "Wait a few seconds.")
        }));
        all
    }
}

/// Whether the proxy with this view has a master that serves.
fn serves(view: &Value) -> bool {
    view["master"]["health"] == "serving"
}

/// What the proxies say counts before the stored condition, unless none of them could be asked.
fn is_writable(resource: &InstanceSummary, proxies: &[ProxyView]) -> bool {
    if proxies.iter().all(|proxy| proxy.row.leader.is_none()) {
        return resource.is_available();
    }
    let takes_writes = |view: &Value| serves(view) && view["writes"]["refusal"].is_null();
    // The proxies may not read min-replicas-to-write, so only the controller is sure to know of this refusal.
    let reason = resource.status.condition(ConditionType::Available).and_then(Reason::of);
    reason != Some(Reason::NotEnoughReplicas)
        && proxies.iter().any(|proxy| proxy.row.listed && proxy.view.as_ref().is_ok_and(takes_writes))
}

pub async fn list(cluster: &Cluster, everywhere: bool) -> Result<Vec<InstanceSummary>> {
    let api = resources(&cluster.client, (!everywhere).then_some(&cluster.namespace));
    let listed = call(api.list(&ListParams::default())).await;
    let listed = listed.context(
        "cannot list redisfailovers.rolecall.dev; check that the chart is installed, and your rights",
    )?;
    let mut summaries: Vec<_> = listed.iter().map(InstanceSummary::of).collect();
    correct_not_served(cluster, &mut summaries).await;
    Ok(summaries)
}

/// What cannot be learned of a proxy is left out, and is among the advice.
pub async fn inspect(cluster: &Cluster, name: &str, with_clients: bool) -> Result<InstanceOverview> {
    let key = cluster.key(name)?;
    let mut resource = InstanceSummary::of(&cluster.resource(name).await?);
    correct_not_served(cluster, std::slice::from_mut(&mut resource)).await;
    let membership = call(cluster.api::<ConfigMap>().get_opt(&key.membership())).await?;
    let membership = membership.as_ref().and_then(Membership::read).unwrap_or_default();
    let pods =
        call(cluster.api::<Pod>().list(&ListParams::default().labels(&format!("{INSTANCE_LABEL}={name}"))))
            .await?;
    let host = |name: &str| pods.iter().find(|pod| pod.name_any() == name)?.spec.as_ref()?.node_name.clone();
    let pod_at = |address: &str| {
        let ordinal = address.parse().ok().and_then(|it| membership.ordinal_of(it));
        ordinal.map_or(address.into(), |ordinal| key.pod(Component::Redis, ordinal))
    };
    let proxies = proxies(cluster, &key, resource.release.as_deref(), &pod_at).await?;
    let views = || proxies.iter().filter_map(|proxy| proxy.view.as_ref().ok());
    let (is_serving, view) = (views().any(serves), views().find(|view| serves(view)).or(views().next()));
    let seen = |list: &str, address: SocketAddr| {
        view?[list].as_array()?.iter().find(|it| it["address"] == address.to_string())
    };
    let text = |value: &Value| value.as_str().map(str::to_owned);

    let nodes = membership.addresses(Component::Redis).into_iter().enumerate().map(|(ordinal, address)| {
        let pod = key.pod(Component::Redis, ordinal);
        let NodeStatus { role, in_sync, lag_bytes, .. } =
            resource.status.nodes.get(ordinal).cloned().unwrap_or_default();
        let row = ServerRow { host: host(&pod), pod, role, in_sync, lag_bytes, version: None };
        let Some(node) = seen("nodes", address) else { return row };
        ServerRow {
            role: text(&node["role"]).unwrap_or_default(),
            in_sync: node["serves_reads"] == true || (node["role"] == "master" && is_serving),
            lag_bytes: node["lag_bytes"].as_i64(),
            version: text(&node["version"]),
            ..row
        }
    });
    let sentinels =
        membership.addresses(Component::Sentinel).into_iter().enumerate().map(|(ordinal, address)| {
            let (pod, seen) = (key.pod(Component::Sentinel, ordinal), seen("sentinels", address));
            let state = seen.and_then(|it| text(&it["contact"]));
            let votes_for = seen.and_then(|it| it["names"].as_str()).map(pod_at);
            SentinelRow { host: host(&pod), pod, state, votes_for }
        });
    let (nodes, sentinels, mut advice) = (nodes.collect(), sentinels.collect(), resource.advice());
    // The stored conditions follow a few seconds later.
    let refusal = view.and_then(|view| WriteRefusal::deserialize(&view["writes"]["refusal"]).ok());
    if let Some(refusal) = refusal.filter(|_| resource.is_available()) {
        let reason = refusal_reason(refusal);
        advice.push(Advice::new(reason.as_str(), &refusal.to_string(), reason.advice().unwrap_or_default()));
    }
    let mut errors = Vec::new();
    let clients =
        if with_clients { Some(clients(cluster, &key, &proxies, &pod_at, &mut errors).await) } else { None };
    for error in proxies.iter().filter_map(|proxy| proxy.view.as_ref().err()).chain(&errors) {
        let remedy = "See that pod and its node. Its clients are not shown.";
        advice.push(Advice::new("ProxyUnknown", &format!("{error:#}"), remedy));
    }
    Ok(InstanceOverview {
        is_serving: view.map_or(resource.is_available(), |_| is_serving),
        is_writable: is_writable(&resource, &proxies),
        memory: view.and_then(|view| MemoryUse::deserialize(&view["writes"]["memory"]).ok()),
        clients,
        proxies: proxies.into_iter().map(|proxy| proxy.row).collect(),
        resource,
        nodes,
        sentinels,
        advice,
    })
}

async fn proxies(
    cluster: &Cluster,
    key: &Key,
    release: Option<&str>,
    pod_at: &impl Fn(&str) -> String,
) -> Result<Vec<ProxyView>> {
    let listed = call(cluster.api::<EndpointSlice>().get_opt(&key.master_service())).await?;
    let listed = listed.map(|slice| slice.endpoints).unwrap_or_default();
    let others = match release {
        Some(release) => proxies_of(cluster, release).await.unwrap_or_default(),
        None => Vec::new(),
    };
    let entry = |endpoint: &Endpoint, listed: bool| {
        let pod = endpoint.target_ref.clone()?;
        Some(((pod.namespace?, pod.name?), (endpoint.node_name.clone(), listed)))
    };
    let all = others.iter().map(|it| entry(it, false)).chain(listed.iter().map(|it| entry(it, is_ready(it))));
    let ask = async |((namespace, pod), (host, listed)): ((String, String), _)| {
        let status = cluster.fetch(&namespace, &pod, "/status").await;
        let leader = status.as_ref().ok().and_then(|it| it["leader"].as_bool());
        let view = status.and_then(|it| {
            it["instances"].get(key.to_string()).cloned().with_context(|| format!("{pod} does not serve it"))
        });
        let field = |pointer| view.as_ref().ok()?.pointer(pointer);
        let [clients, held] = ["/clients/open", "/clients/held"].map(|it| field(it)?.as_u64());
        let master = field("/master/address").and_then(Value::as_str).map(pod_at);
        let row = ProxyRow { pod, host, listed, leader, master, clients, held };
        ProxyView { namespace, row, view }
    };
    Ok(join_all(all.flatten().collect::<BTreeMap<_, _>>().into_iter().map(ask)).await)
}

async fn clients(
    cluster: &Cluster,
    key: &Key,
    proxies: &[ProxyView],
    pod_at: &impl Fn(&str) -> String,
    errors: &mut Vec<anyhow::Error>,
) -> Vec<ClientRow> {
    let (names, mut rows) = (pods_by_address(cluster).await, Vec::new());
    for ProxyView { namespace, row, .. } in proxies.iter().filter(|proxy| proxy.view.is_ok()) {
        let fetched = cluster.fetch(namespace, &row.pod, &format!("/clients/{key}")).await;
        let all = fetched.and_then(|it| Ok(serde_json::from_value::<Vec<_>>(it)?));
        let all = all.map_err(|error| errors.push(error)).unwrap_or_default();
        for ClientConnection { client, server, seen_as, shared } in all {
            let (node, proxy) = (pod_at(&server.to_string()), row.pod.clone());
            let client_pod = names.get(&client.ip().to_canonical()).cloned();
            rows.push(ClientRow { node, seen_as, client, client_pod, proxy, shared });
        }
    }
    rows.sort_by_key(|row| (row.node.clone(), row.seen_as));
    rows
}

/// Lists the pods of every namespace if that is allowed. Pods on a node's own network have no address of their own.
async fn pods_by_address(cluster: &Cluster) -> BTreeMap<IpAddr, String> {
    let running = ListParams::default().fields("status.phase=Running,spec.hostNetwork=false");
    let pods = match call(Api::<Pod>::all(cluster.client.clone()).list(&running)).await {
        Err(_) => call(cluster.api().list(&running)).await,
        all => all,
    };
    let entry = |pod: Pod| {
        let name = format!("{}/{}", pod.namespace()?, pod.name_any());
        Some((pod.status?.pod_ip?.parse().ok()?, name))
    };
    pods.into_iter().flatten().filter_map(entry).collect()
}
