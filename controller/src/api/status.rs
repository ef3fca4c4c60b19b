//! What the controller reports. Nothing in it changes while the instance is steady.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What the controller last saw.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RedisFailoverStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: i64,
    /// The master's pod.
    pub master: Option<String>,
    /// Redis pods that are the master or in sync with it, of those wanted.
    pub redis: String,
    /// Sentinels that name the master, of those wanted.
    pub sentinels: String,
    /// The port on the proxy pods that leads to the master. The next one leads to the replicas.
    pub proxy_port: Option<i32>,
    /// The Redis pods.
    pub nodes: Vec<NodeStatus>,
    /// Ready, Available and Applied.
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    /// The pod.
    pub name: String,
    /// master, replica, loading, claimant (says master, but is not) or unknown.
    pub role: String,
    /// Whether it is the master, or a replica that is linked and within a second of it.
    pub in_sync: bool,
    /// How far a linked replica is behind: 0 while in sync, else rounded up to a power of two.
    pub lag_bytes: Option<i64>,
}
