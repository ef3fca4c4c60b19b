//! The servers' addresses and settings, which are all that the proxies, the agents and recovery know of an
//! instance.
//!
//! They are stored in the ConfigMap that users know as the roster, and a pod reads them with the agent that it was
//! created with. So a field may be added, with a default, but none may be removed or change its meaning.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use rolecall_redis::durability::Durability;
use rolecall_redis::quorum::majority;
use serde::{Deserialize, Serialize};

use super::external_master::ExternalMaster;
use crate::names::{Component, Labels};

pub const FILE: &str = "roster.json";
pub const DOWN_AFTER: &str = "down-after-milliseconds";
pub const FAILOVER_TIMEOUT: &str = "failover-timeout";
/// Sentinel does not report this setting, and 6.2 does not know it.
pub const REBOOT_PERIOD: &str = "master-reboot-down-after-period";
pub const QUORUM: &str = "quorum";

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Membership {
    pub master_name: String,
    /// The address of each pod's own Service, by ordinal.
    pub redis: Vec<IpAddr>,
    pub sentinels: Vec<IpAddr>,
    /// The port on the proxy pods that leads to the master. The next port leads to the replicas.
    pub proxy_port: u16,
    pub redis_settings: Vec<Setting>,
    /// The priority that a replica takes on after its first sync.
    pub replica_priority: u32,
    pub renames: BTreeMap<String, String>,
    pub sentinel_settings: BTreeMap<String, u64>,
    /// The resource's labels. They are patched onto pods, so that changing one restarts nothing.
    pub copied_labels: Labels,
    pub prevent_master_eviction: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved_memory_percent: Option<u32>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub share: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub durability: Option<Durability>,
    /// The master to copy, while the spec names one and the instance has had none of its own.
    #[serde(rename = "outsider", skip_serializing_if = "Option::is_none")]
    pub external_master: Option<ExternalMaster>,
    /// This is true from the start of that copy until the cut-over is done.
    #[serde(rename = "followsOutsider", skip_serializing_if = "std::ops::Not::not")]
    pub follows_external_master: bool,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub struct Setting {
    pub key: String,
    pub words: Vec<String>,
}

impl Membership {
    pub fn read(config_map: &ConfigMap) -> Option<Self> {
        let membership: Self = serde_json::from_str(config_map.data.as_ref()?.get(FILE)?).ok()?;
        let is_whole = !membership.redis.is_empty() && !membership.sentinels.is_empty();
        (is_whole && (1..u16::MAX).contains(&membership.proxy_port)).then_some(membership)
    }

    pub fn addresses(&self, component: Component) -> Vec<SocketAddr> {
        let ips = if component == Component::Redis { &self.redis } else { &self.sentinels };
        ips.iter().map(|ip| SocketAddr::new(*ip, component.member_port())).collect()
    }

    pub fn address(&self, component: Component, ordinal: usize) -> Option<SocketAddr> {
        self.addresses(component).get(ordinal).copied()
    }

    pub fn ordinal_of(&self, redis: SocketAddr) -> Option<usize> {
        self.addresses(Component::Redis).iter().position(|address| *address == redis)
    }

    pub fn majority(&self) -> usize {
        majority(self.sentinels.len())
    }

    /// Returns how many Sentinels a failover needs. A quorum gives the master up, and a majority elects the
    /// Sentinel that replaces it.
    pub fn votes_for_failover(&self) -> usize {
        self.sentinel_settings.get(QUORUM).map_or(0, |quorum| *quorum as usize).max(self.majority())
    }

    pub fn down_after(&self) -> Duration {
        self.sentinel_time(DOWN_AFTER)
    }

    /// Returns how long Sentinel gets to replace a master that is down, which covers two attempts.
    pub fn failover_allowance(&self) -> Duration {
        2 * self.sentinel_time(FAILOVER_TIMEOUT) + Duration::from_secs(5)
    }

    /// Returns how many replicas the master needs in order to take writes.
    pub fn least_replicas(&self) -> usize {
        let is_it = |it: &&Setting| ["min-replicas-to-write", "min-slaves-to-write"].contains(&&*it.key);
        let setting = self.redis_settings.iter().rfind(is_it);
        let for_redis = setting.and_then(|it| it.value().parse::<u16>().ok()).map_or(0, Into::into);
        usize::from(self.durability == Some(Durability::Required)).max(for_redis)
    }

    /// Returns the value of a setting that Redis is left with.
    pub fn redis_setting(&self, key: &str) -> Option<String> {
        self.redis_settings.iter().rfind(|setting| setting.key == key).map(Setting::value)
    }

    fn sentinel_time(&self, key: &str) -> Duration {
        Duration::from_millis(self.sentinel_settings.get(key).copied().unwrap_or_default())
    }

    #[cfg(any(test, feature = "examples"))]
    pub fn example(redis: u8) -> Self {
        Self {
            master_name: "mymaster".into(),
            redis: (0..redis).map(|ordinal| [10, 0, 0, ordinal].into()).collect(),
            sentinels: (0..3).map(|ordinal| [10, 0, 1, ordinal].into()).collect(),
            proxy_port: 16000,
            replica_priority: 100,
            sentinel_settings: [(DOWN_AFTER, 5000), (FAILOVER_TIMEOUT, 10000), (QUORUM, 2)]
                .map(|(key, value)| (key.into(), value))
                .into(),
            ..Self::default()
        }
    }
}

impl Setting {
    pub fn new(key: &str, words: &[&str]) -> Self {
        Self { key: key.into(), words: words.iter().map(|word| word.to_string()).collect() }
    }

    /// Returns the value as CONFIG SET takes it.
    pub fn value(&self) -> String {
        self.words.join(" ")
    }
}
