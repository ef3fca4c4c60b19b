//! Checks `customConfig` and the command renames, and refuses what would break a promise.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use rolecall_redis::durability::Durability;
use rolecall_redis::quorum::majority;

use super::{Faults, Instance};
use crate::memory::{DEFAULT_RESERVED_PERCENT, is_on_command_line};
use crate::names::Component;
use crate::quantity::{parse_quantity, parse_redis_size};
use crate::resource::PodsSpec;
use crate::stored::membership::{DOWN_AFTER, FAILOVER_TIMEOUT, Membership, QUORUM, REBOOT_PERIOD, Setting};
use crate::text::{is_alphanumeric_or, or_default};

const DAY_MS: u64 = 86_400_000;

/// Sentinel, replication and rolecall send these commands by name. Redis replicates expiry and many writes as the
/// last four.
const NEEDED_COMMANDS: &str = "acl auth client config exec info multi ping psync publish replconf replicaof script \
    select slaveof subscribe del pexpireat set unlink";

pub fn check(instance: &Instance, faults: &mut Faults) -> Membership {
    let mut membership = Membership {
        master_name: if instance.spec.sentinel.disable_my_master { &instance.key.name } else { "mymaster" }
            .into(),
        replica_priority: 100,
        renames: renames(instance, faults),
        sentinel_settings: sentinel_settings(instance, faults),
        prevent_master_eviction: instance.spec.redis.prevent_master_eviction,
        reserved_memory_percent: instance.spec.redis.reserved_pod_memory_percent.map(i32::unsigned_abs),
        share: instance.spec.proxy.share,
        durability: instance.spec.durability,
        external_master: instance.external_master(),
        ..Membership::default()
    };
    if instance.has_default_aof() {
        membership.redis_settings.push(Setting::new("appendonly", &["yes"]));
    }
    for (index, line) in instance.spec.redis.pods.custom_config.iter().enumerate() {
        let added = parse(line).and_then(|setting| add_redis_setting(&mut membership, setting, instance));
        added.unwrap_or_else(|it| faults.add(format!("spec.redis.customConfig[{index}]"), it.to_string()));
    }
    if membership.durability == Some(Durability::Required) && instance.replicas(Component::Redis) < 2 {
        let text = "Required would refuse every write, since there is no replica; use Preferred, or raise spec.redis.replicas";
        faults.add("spec.durability", text);
    }
    membership
}

/// Whether the spec sets `appendonly`, or asks for no persistence at all by turning snapshots off.
pub fn decides_append_only(redis: &PodsSpec) -> bool {
    let settings: Vec<_> = redis.custom_config.iter().filter_map(|line| parse(line).ok()).collect();
    let last = |key: &str| settings.iter().rfind(|setting| setting.key == key).map(Setting::value);
    // The command may be a shell's line, or a list with an empty argument.
    let line = redis.command.iter().map(|it| or_default(it, "''")).join(" ").replace('"', "'");
    last("appendonly").is_some()
        || is_on_command_line("appendonly", &redis.command)
        || last("save").is_some_and(|points| points.trim().is_empty())
        || line.contains("--save ''")
}

/// Returns why a user may not set this key, in a setting or on the command line.
pub fn why_reserved(key: &str, instance: &Instance) -> Option<&'static str> {
    Some(match key.replace("slave", "replica").replace("primary", "master").as_str() {
        "replicaof" => "Sentinel and the controller decide who follows whom; remove it",
        "requirepass" => "it would put the password in a ConfigMap; use spec.auth.secretPath",
        "masterauth" | "masteruser" => "replicas log in as an internal user; remove it",
        "user" | "aclfile" => "it could replace the internal users; use spec.auth.users",
        "port" => "the Services must follow it; use spec.redis.port",
        "bind" | "replica-announce-ip" | "replica-announce-port" | "replica-announced" => {
            "each pod must be reached at the address of its own Service; remove it"
        }
        "rename-command" => "use spec.redis.customCommandRenames",
        "dir" => "the data must stay on its volume; use spec.redis.storage",
        "include" => "an included file could override the boot rules; put its lines in customConfig",
        "daemonize" => "the server must stay in the foreground; remove it",
        "cluster-enabled" => "cluster mode has no single master; remove it",
        "tls-port" | "tls-replication" => "use spec.tls",
        key if instance.spec.tls.is_some() && (key.starts_with("tls-") || key.starts_with("unixsocket")) => {
            "spec.tls sets up TLS and the local socket; remove it"
        }
        _ => return None,
    })
}

fn add_redis_setting(membership: &mut Membership, setting: Setting, instance: &Instance) -> Result<()> {
    if let Some(reason) = why_reserved(&setting.key, instance) {
        bail!("{} is refused: {reason}", setting.key);
    }
    let value = setting.value();
    match setting.key.replace("slave", "replica").as_str() {
        "replica-priority" => {
            let priority = value.parse::<i32>().ok().filter(|priority| *priority > 0);
            let text = "replica-priority needs a number above 0, or no replica could be promoted";
            membership.replica_priority = priority.context(text)?.unsigned_abs();
            return Ok(());
        }
        "replica-read-only" if !value.eq_ignore_ascii_case("yes") => {
            bail!("a writable replica would acknowledge writes that are then lost; remove it");
        }
        "protected-mode" if !value.eq_ignore_ascii_case("no") => ensure!(
            instance.password_secret().is_some() || instance.spec.auth.disable_default_user,
            "without a password it shuts out the proxies and replicas; set spec.auth instead"
        ),
        "dual-channel-replication-enabled" if value.eq_ignore_ascii_case("yes") => ensure!(
            !membership.renames.contains_key("sync"),
            "the replicas would then send SYNC, which is renamed; remove this or that rename"
        ),
        "min-replicas-to-write" => {
            let needed: usize = value.parse().unwrap_or(0);
            let replicas = instance.replicas(Component::Redis) - 1;
            ensure!(
                needed <= replicas,
                "the master would refuse every write, since it has {replicas} of the {needed} replicas that \
                 min-replicas-to-write asks for; lower it, or raise spec.redis.replicas, which counts the master"
            );
        }
        "maxmemory" => check_maxmemory(&value, membership, instance)?,
        _ => {}
    }
    membership.redis_settings.push(setting);
    Ok(())
}

fn check_maxmemory(value: &str, membership: &Membership, instance: &Instance) -> Result<()> {
    let bytes = parse_redis_size(value).context("write maxmemory as Redis does, such as 512mb or 2gb")?;
    let resources = instance.spec.redis.pods.resources.iter();
    let granted =
        resources.flat_map(|it| it.limits.iter().chain(&it.requests)).find_map(|it| it.get("memory"));
    let reserved = membership.reserved_memory_percent.unwrap_or(DEFAULT_RESERVED_PERCENT);
    let share = f64::from(100 - reserved) / 100.0;
    match granted.and_then(|memory| parse_quantity(&memory.0)).map(|memory| (memory * share).floor()) {
        Some(most) if bytes > most => bail!(
            "maxmemory must leave {reserved}% of the pod's memory free; lower it to {most}, or raise spec.redis.resources"
        ),
        _ => Ok(()),
    }
}

fn sentinel_settings(instance: &Instance, faults: &mut Faults) -> BTreeMap<String, u64> {
    let count = instance.replicas(Component::Sentinel) as u64;
    let defaults = [
        (DOWN_AFTER, 5000),
        (FAILOVER_TIMEOUT, 10_000),
        (QUORUM, majority(count as usize) as u64),
        ("parallel-syncs", 1),
    ];
    let mut settings: BTreeMap<_, _> = defaults.map(|(key, value)| (key.to_owned(), value)).into();
    for (index, line) in instance.spec.sentinel.pods.custom_config.iter().enumerate() {
        let added = parse(line).and_then(|setting| {
            let (least, most) = match setting.key.as_str() {
                DOWN_AFTER | FAILOVER_TIMEOUT | "parallel-syncs" => (1, DAY_MS),
                REBOOT_PERIOD => (0, DAY_MS),
                QUORUM => (1, count),
                _ => bail!(
                    "set only {DOWN_AFTER}, {FAILOVER_TIMEOUT}, parallel-syncs, {QUORUM} or {REBOOT_PERIOD}; \
                     the controller owns the rest"
                ),
            };
            let value = setting.value().parse().ok().filter(|value| (least..=most).contains(value));
            let text = format!("write {} and one number from {least} to {most}", setting.key);
            settings.insert(setting.key, value.context(text)?);
            Ok(())
        });
        added.unwrap_or_else(|it| faults.add(format!("spec.sentinel.customConfig[{index}]"), it.to_string()));
    }
    settings
}

fn renames(instance: &Instance, faults: &mut Faults) -> BTreeMap<String, String> {
    let is_needed = |name: &str| NEEDED_COMMANDS.split(' ').any(|it| it.eq_ignore_ascii_case(name));
    let mut renames = BTreeMap::new();
    for (index, rename) in instance.spec.redis.custom_command_renames.iter().enumerate() {
        let path = |field| format!("spec.redis.customCommandRenames[{index}].{field}");
        let (from, to) = (rename.from.to_ascii_lowercase(), rename.to.trim_matches('"'));
        if is_needed(&from) {
            faults.add(
                path("from"),
                format!("Sentinel, replication or the controller needs {from}; remove this rename, and keep it from clients by the ACL rules of spec.auth.users"),
            );
        } else if !is_name(&from) {
            faults.add(path("from"), "write the name of one command");
        } else if is_needed(to) {
            faults.add(path("to"), "a command has that name already; choose another");
        } else if renames.insert(from, to.into()).is_some() {
            faults.add(path("from"), "that command is renamed twice; remove one");
        }
    }
    renames
}

/// Parses a line into its key and its words, which may be quoted.
fn parse(line: &str) -> Result<Setting> {
    let (mut words, mut rest) = (Vec::new(), line.trim());
    ensure!(!rest.contains(['\n', '\r', '\0']), "write one setting in each item of the list");
    while let Some(first) = rest.chars().next() {
        let (word, after) = match first {
            '"' | '\'' => rest[1..].split_once(first).context("a quote is not closed; close it")?,
            '#' if words.len() > 1 => {
                bail!("Redis takes no comment after a setting; remove it, or put it outside the quotes")
            }
            _ => rest.split_once([' ', '\t']).unwrap_or((rest, "")),
        };
        words.push(word);
        rest = after.trim_start();
    }
    match words.split_first() {
        Some((key, words @ [_, ..])) if is_name(key) => Ok(Setting::new(&key.to_ascii_lowercase(), words)),
        _ => bail!("write a key, a space and a value, with \"\" for an empty one"),
    }
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && is_alphanumeric_or(text, "-_.")
}
