//! The spec, which users write. Its defaults are applied in memory, and never written back.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Affinity, Container, EmptyDirVolumeSource, EnvVar, LocalObjectReference, PersistentVolumeClaim,
    PodSecurityContext, Probe, ResourceRequirements, SecurityContext, Toleration, TopologySpreadConstraint,
    Volume, VolumeMount,
};
use kube::CustomResource;
use rolecall_redis::durability::Durability;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::RedisFailoverStatus;
use crate::text::or_default;

pub const MAX_REPLICAS: i32 = 32;
pub const DEFAULT_PASSWORD_KEY: &str = "password";

/// Returns the key that a `secretKey` field stands for.
pub fn password_key(secret_key: &str) -> &str {
    or_default(secret_key, DEFAULT_PASSWORD_KEY)
}

/// The servers to run. Every field is optional.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[kube(group = "rolecall.dev", version = "v1alpha1", kind = "RedisFailover", namespaced, shortname = "rf")]
#[kube(status = "RedisFailoverStatus")]
#[kube(doc = "A Redis master with replicas and Sentinels, behind one plain address.")]
#[serde(default, rename_all = "camelCase")]
pub struct RedisFailoverSpec {
    /// Picks the server's program name and the default image. Default: Redis.
    pub engine: Option<Engine>,
    /// Whether a write's reply waits for the replicas that are in sync. With none in sync, Preferred goes on alone, and Required holds and then refuses writes. Async never waits. Default: Preferred.
    #[schemars(with = "Option<String>", extend("enum" = ["Preferred", "Required", "Async", null]))]
    pub durability: Option<Durability>,
    /// The master and its replicas.
    pub redis: RedisSpec,
    /// The Sentinels, which replace a dead master.
    pub sentinel: SentinelSpec,
    /// The users and passwords that clients log in with. Default: a generated password.
    pub auth: Auth,
    /// TLS on every link: clients, proxies, replication and Sentinel. Turning it on or off needs all pods stopped.
    pub tls: Option<TlsSpec>,
    /// Regular expressions. The resource's labels whose keys match one are copied to its objects. Default: all.
    pub label_whitelist: Vec<String>,
    /// The Service that leads to the master, rfrm-NAME.
    pub service: ServiceSpec,
    /// The Service that leads to the replicas, rfrs-NAME. It has the same fields as service.
    pub replica_service: ServiceSpec,
    /// How the proxies carry this instance's clients.
    pub proxy: ProxySpec,
    /// An external master, which the pods of a new instance copy while they serve reads. Remove it to cut over.
    pub bootstrap_node: Option<BootstrapNode>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ProxySpec {
    /// Carry many clients on a few connections to Redis. Turning it on affects new clients only.
    pub share: bool,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum Engine {
    #[default]
    Redis,
    Valkey,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Auth {
    /// The name of a Secret in this namespace that holds the password. Write "" for no password. Default: NAME-auth, which is generated.
    pub secret_path: String,
    /// The password's key in that Secret. Default: password.
    pub secret_key: String,
    /// Create that Secret with a random password if it does not exist. Default: true without secretPath, and false with it.
    pub generate: bool,
    /// How long a password still works after it is changed in its Secret, such as 1h or 0s. Default: 10m.
    pub overlap: String,
    /// ACL users, the same on every pod.
    pub users: Vec<UserSpec>,
    /// Refuse every login as the default user.
    pub disable_default_user: bool,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct UserSpec {
    /// The name that clients log in with.
    pub name: String,
    /// The name of a Secret in this namespace that holds its password.
    pub secret_name: String,
    /// The password's key in that Secret. Default: password.
    pub secret_key: String,
    /// The user's keys, channels and commands, as ACL SETUSER takes them, such as "~shop:* &shop:* +@all -@admin".
    pub rules: String,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TlsSpec {
    /// The name of a Secret in this namespace with tls.crt, tls.key and ca.crt. The certificate needs the name rfrm-NAME.NAMESPACE.svc.
    pub secret_name: String,
    /// Take only clients with a certificate from ca.crt. They still log in.
    pub require_client_certificates: bool,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BootstrapNode {
    /// The external master's address or DNS name.
    pub host: String,
    /// The external master's port, in quotes. Default: "6379".
    pub port: String,
    /// Must be false. The Sentinels run, and watch nothing until the cut-over.
    pub allow_sentinels: bool,
    /// The ACL user there. Default: the default user.
    pub username: String,
    /// The name of a Secret in this namespace that holds its password. Default: auth.secretPath, unless that is generated.
    pub secret_name: String,
    /// The password's key in that Secret. Default: password with secretName, and auth.secretKey without it.
    pub secret_key: String,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RedisSpec {
    #[serde(flatten)]
    pub pods: PodsSpec,
    /// The port of the containers and of the two Services. Default: 6379.
    #[schemars(range(min = 0, max = 65535))]
    pub port: i32,
    /// The share of the container's memory that maxmemory must leave free. Default: 10. Unless you set maxmemory, it is three quarters of what is left.
    #[schemars(range(min = 0, max = 99))]
    pub reserved_pod_memory_percent: Option<i32>,
    /// Commands to rename, or with an empty "to", disable. Those that failover or replication needs are refused.
    pub custom_command_renames: Vec<CommandRename>,
    /// A ConfigMap whose shutdown.sh runs before the server stops, after a master has handed over.
    pub shutdown_config_map: String,
    /// Seconds for the handover, the shutdown script and the last save. Default: 30.
    #[schemars(range(min = 0))]
    pub termination_grace_period: i64,
    /// Tell the cluster autoscaler that the master is not safe to evict, and that replicas are.
    pub prevent_master_eviction: bool,
    /// Stop a rollout before its last step, so that the master keeps its role and its pod.
    pub disable_master_rollout: bool,
    /// Changes of CPU and memory, which are made without a restart. It covers the Sentinels too.
    pub resize: Resize,
    /// The volume at /data. Default: a claim for each pod.
    pub storage: Storage,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default)]
pub struct Resize {
    /// How long a pod's node may take, such as 90s or 1h. After that the pod is restarted by a rollout. Default: 10m.
    pub timeout: String,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SentinelSpec {
    #[serde(flatten)]
    pub pods: PodsSpec,
    /// Monitor the master under the resource's name instead of "mymaster".
    pub disable_my_master: bool,
    /// The init container that prepares the pod.
    pub config_copy: ConfigCopy,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodsSpec {
    /// Redis 6.2 or later, or Valkey. Default: docker.io/library/redis:8.8.4, or docker.io/valkey/valkey:9.1.4.
    pub image: String,
    /// Default: as Kubernetes decides from the tag.
    pub image_pull_policy: Option<PullPolicy>,
    /// Secrets for pulling the images.
    pub image_pull_secrets: Vec<LocalObjectReference>,
    /// The number of pods. Default: 3.
    #[schemars(range(max = MAX_REPLICAS))]
    pub replicas: i32,
    /// The resources of the server's container. CPU and memory change in place where Kubernetes allows it. Write {} for none. Default: 100m and 512Mi for Redis, which is also its limit; 25m and 64Mi for Sentinel, with a limit of 256Mi.
    pub resources: Option<ResourceRequirements>,
    /// The resources of the init container, which copies the agent into the pod. Default: requests and limits of 50m and 64Mi.
    pub init_resources: Option<ResourceRequirements>,
    /// Replaces the server's command line. It must read /redis/redis.conf, or /redis/sentinel.conf.
    pub command: Vec<String>,
    /// Settings, each "key value". They are applied to running servers, or else by a rollout, and at each start.
    pub custom_config: Vec<String>,
    /// A ConfigMap whose startup.sh runs as the startup probe.
    pub startup_config_map: String,
    /// Replaces the default, which prefers different nodes and zones.
    pub affinity: Option<Affinity>,
    /// The pods' tolerations.
    pub tolerations: Vec<Toleration>,
    /// The pods' spread constraints.
    pub topology_spread_constraints: Vec<TopologySpreadConstraint>,
    /// The pods' node selector.
    pub node_selector: BTreeMap<String, String>,
    /// The pods' priority class.
    pub priority_class_name: Option<String>,
    /// The pods' service account. Without one, no token is mounted.
    pub service_account_name: Option<String>,
    /// Use the node's network.
    pub host_network: bool,
    /// Default: ClusterFirst.
    pub dns_policy: Option<DnsPolicy>,
    /// Replaces the default: user, group and fsGroup 1000, non-root, the runtime's seccomp profile.
    pub security_context: Option<PodSecurityContext>,
    /// Replaces the default: user 1000, non-root, no capabilities, no escalation, a read-only root.
    pub container_security_context: Option<SecurityContext>,
    /// Labels that the pods have from their creation.
    pub pod_labels: BTreeMap<String, String>,
    /// The pods' annotations.
    pub pod_annotations: BTreeMap<String, String>,
    /// Annotations of rfr-NAME, rfrm-NAME and rfrs-NAME, or of rfs-NAME.
    pub service_annotations: BTreeMap<String, String>,
    /// More init containers. In Redis pods they get the REDIS_* variables.
    pub init_containers: Vec<Container>,
    /// More containers. In Redis pods they get the REDIS_* variables.
    pub extra_containers: Vec<Container>,
    /// More volumes.
    pub extra_volumes: Vec<Volume>,
    /// More mounts for the server's container.
    pub extra_volume_mounts: Vec<VolumeMount>,
    /// Replaces the liveness probe, which passes while the server loads or is busy.
    pub custom_liveness_probe: Option<Probe>,
    /// Replaces the readiness probe, which passes for a master, a replica in sync and a Sentinel with a master.
    pub custom_readiness_probe: Option<Probe>,
    /// The startup probe.
    pub custom_startup_probe: Option<Probe>,
    /// Create no disruption budget. The default one lets one pod be evicted at a time.
    pub disable_pod_disruption_budget: bool,
    /// A Prometheus exporter beside each server.
    pub exporter: Exporter,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Exporter {
    /// Add the sidecar, on port 9121 for Redis and 9355 for Sentinel.
    pub enabled: bool,
    /// Default: quay.io/oliver006/redis_exporter:v1.90.0.
    pub image: String,
    /// Default: as Kubernetes decides from the tag.
    pub image_pull_policy: Option<PullPolicy>,
    /// Replaces the default, which is that of the server's container.
    pub container_security_context: Option<SecurityContext>,
    /// The exporter's arguments.
    pub args: Vec<String>,
    /// Variables, which win over the REDIS_* ones that it is given.
    pub env: Vec<EnvVar>,
    /// Default: requests of 10m and 50Mi, limits of 1 CPU and 100Mi.
    pub resources: Option<ResourceRequirements>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ConfigCopy {
    /// Replaces the default, which is that of the server's container.
    pub container_security_context: Option<SecurityContext>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default)]
pub struct CommandRename {
    /// The command.
    pub from: String,
    /// The command's new name.
    pub to: String,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Storage {
    /// A volume that ends with its pod. Write {} to run without claims.
    pub empty_dir: Option<EmptyDirVolumeSource>,
    /// A claim for each pod; it wins over emptyDir. Only its size can change later, and only upwards. Its default size is four times the memory, and at least 2Gi.
    #[schemars(with = "Option<ClaimSchema>")]
    pub persistent_volume_claim: Option<PersistentVolumeClaim>,
    /// With false, the claims and the generated Secrets are deleted with the resource. Default: true.
    pub keep_after_deletion: Option<bool>,
}

/// A CRD may not embed the whole of an object's metadata.
#[derive(JsonSchema)]
#[serde(rename_all = "camelCase")]
#[allow(dead_code, reason = "only its schema is used")]
struct ClaimSchema {
    /// Has no effect.
    api_version: Option<String>,
    /// Has no effect.
    kind: Option<String>,
    /// The claims' name, labels and annotations.
    metadata: Option<ClaimMetadataSchema>,
    /// The claims' spec. Its access mode is ReadWriteOnce unless given.
    spec: Option<k8s_openapi::api::core::v1::PersistentVolumeClaimSpec>,
    /// Has no effect.
    status: Option<k8s_openapi::api::core::v1::PersistentVolumeClaimStatus>,
}

#[derive(JsonSchema)]
#[allow(dead_code, reason = "only its schema is used")]
struct ClaimMetadataSchema {
    /// The volume's name, and the start of each claim's. Default: redis-data.
    name: Option<String>,
    /// The claims' labels.
    labels: Option<BTreeMap<String, String>>,
    /// The claims' annotations.
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    /// Default: ClusterIP.
    #[serde(rename = "type")]
    pub kind: Option<ServiceType>,
    /// Annotations for this Service alone.
    pub annotations: BTreeMap<String, String>,
    /// With Local, only the nodes that run a proxy take outside traffic. Default: Cluster.
    pub external_traffic_policy: Option<TrafficPolicy>,
    /// Default: any free one.
    #[schemars(range(min = 1, max = 65535))]
    pub node_port: Option<i32>,
    /// The load balancer's class.
    pub load_balancer_class: Option<String>,
    /// The client networks that the load balancer admits.
    pub load_balancer_source_ranges: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum ServiceType {
    #[default]
    ClusterIP,
    NodePort,
    LoadBalancer,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, Serialize)]
pub enum TrafficPolicy {
    Cluster,
    Local,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, Serialize)]
pub enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, Serialize)]
pub enum DnsPolicy {
    ClusterFirst,
    ClusterFirstWithHostNet,
    Default,
}
