//! Fits `maxmemory` and the replication buffers to a container's memory.
//!
//! It goes by each pod's own memory, so that during a rollout no pod gets another's figures.

use k8s_openapi::api::core::v1::Container;

use crate::amounts::{Amounts, amounts};
use crate::layout;
use crate::quantity::parse_redis_size;
use crate::stored::membership::{Membership, Setting};

pub const DEFAULT_RESERVED_PERCENT: u32 = 10;
pub const MAXMEMORY: &str = "maxmemory";

/// The memory of a Redis container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Grant {
    pub bytes: u64,
}

impl Grant {
    /// Returns the bytes that are left after the reserve.
    pub fn usable(self, membership: &Membership) -> u64 {
        let reserved = membership.reserved_memory_percent.unwrap_or(DEFAULT_RESERVED_PERCENT).min(99);
        (u128::from(self.bytes) * u128::from(100 - reserved) / 100) as u64
    }

    pub fn of(container: &Container) -> Option<Self> {
        Self::within(container, &amounts(container.resources.as_ref()))
    }

    pub fn within(container: &Container, amounts: &Amounts) -> Option<Self> {
        let variable = container.env.iter().flatten().find(|it| it.name == layout::MEMORY_VARIABLE);
        let source = variable.and_then(|it| it.value_from.as_ref()?.resource_field_ref.as_ref());
        // Without a source the spec names no memory, but a LimitRange may have set a limit. A request that a
        // LimitRange has set says nothing about the data.
        let source = source.map(|it| it.resource.as_str());
        let keys = source.into_iter().chain(["limits.memory"]).chain(source.map(|_| "requests.memory"));
        Some(Self { bytes: *keys.filter_map(|key| amounts.get(key)).next()? })
    }
}

/// Returns the default settings for that much memory, followed by the membership's settings.
pub fn settings(membership: &Membership, grant: Option<Grant>, command: &[impl AsRef<str>]) -> Vec<Setting> {
    let mut settings = membership.redis_settings.clone();
    let Some(grant) = grant.filter(|grant| grant.bytes > 0) else { return settings };
    let usable = grant.usable(membership);
    // A value that was raised together with the memory waits for the pod that has that memory.
    for setting in settings.iter_mut().filter(|setting| setting.key == MAXMEMORY) {
        if parse_redis_size(&setting.value()).is_some_and(|bytes| bytes as u64 > usable) {
            setting.words = vec![usable.to_string()];
        }
    }
    let defaults = [
        Setting::new(MAXMEMORY, &[&(usable / 4 * 3).to_string()]),
        Setting::new("repl-backlog-size", &[&(usable / 32).to_string()]),
        Setting::new("client-output-buffer-limit", &["replica", &(usable / 8).to_string(), "0", "0"]),
    ];
    let applies = |default: &Setting| !is_on_command_line(&default.key, command);
    defaults.into_iter().filter(applies).chain(settings).collect()
}

pub fn settings_of(membership: &Membership, container: &Container) -> Vec<Setting> {
    settings(membership, Grant::of(container), container.args.as_deref().unwrap_or_default())
}

/// Returns the `maxmemory` that the settings leave in force. 0 means no limit, as in Redis.
pub fn maxmemory(settings: &[Setting]) -> u64 {
    let last = settings.iter().rfind(|setting| setting.key == MAXMEMORY);
    last.and_then(|setting| parse_redis_size(&setting.value())).unwrap_or_default() as u64
}

pub fn is_on_command_line(key: &str, command: &[impl AsRef<str>]) -> bool {
    let mut words = command.iter().flat_map(|argument| argument.as_ref().split_whitespace());
    words.any(|word| word.strip_prefix("--").is_some_and(|option| option.eq_ignore_ascii_case(key)))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn fitted(container: Value, reserved: Option<u32>, explicit: Option<&str>) -> Vec<String> {
        let redis_settings = explicit.map(|value| Setting::new(MAXMEMORY, &[value])).into_iter().collect();
        let membership =
            Membership { redis_settings, reserved_memory_percent: reserved, ..Membership::example(1) };
        let settings = settings_of(&membership, &serde_json::from_value(container).unwrap());
        settings.iter().map(Setting::value).collect()
    }

    fn container(source: &str) -> Value {
        let variable =
            json!({"name": layout::MEMORY_VARIABLE, "valueFrom": {"resourceFieldRef": {"resource": source}}});
        json!({"name": "redis", "env": [variable], "resources": {"limits": {"memory": "3200k"}, "requests": {"memory": "320k"}}})
    }

    #[test]
    fn the_defaults_are_shares_of_what_the_reserve_leaves() {
        assert_eq!(
            fitted(container("limits.memory"), None, None),
            ["2160000", "90000", "replica 360000 0 0"]
        );
        assert_eq!(fitted(container("limits.memory"), Some(50), None)[0], "1200000");
        assert_eq!(fitted(container("requests.memory"), None, None)[0], "216000");
    }

    #[test]
    fn an_explicit_value_wins_but_never_exceeds_this_pods_memory() {
        for (explicit, live) in [("2800k", "2800k"), ("0", "0"), ("1gb", "2880000")] {
            assert_eq!(fitted(container("limits.memory"), None, Some(explicit)).last().unwrap(), live);
        }
        let mut own_command = container("limits.memory");
        own_command["args"] = json!(["sh", "-c", "redis-server /redis/redis.conf --maxmemory 1mb"]);
        assert_eq!(fitted(own_command, None, None).len(), 2);
    }

    #[test]
    fn a_limit_that_the_spec_did_not_set_counts_but_such_a_request_does_not() {
        let mut limited = container("");
        limited["env"] = json!([]);
        assert_eq!(fitted(limited.clone(), None, None)[0], "2160000");
        limited["resources"]["limits"] = json!({});
        assert_eq!(fitted(limited, None, None), [""; 0]);
    }
}
