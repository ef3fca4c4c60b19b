//! Converts Redis's settings, in their order of effect: the entry point's, the ConfigMap's and the live ones.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rolecall_api::json::{entries, items, text_of};
use rolecall_api::text::{or_default, without_byte_order_marks};
use serde_json::{Value, json};

use super::fields::Fields;
use super::related;
use crate::convert::memory::memory;
use crate::convert::resource::{key_of, push};
use crate::convert::{is_keyword, title};

const REDIS_OWN_SNAPSHOTS: &str = "3600 1 300 100 60 10000";
const SNAPSHOTS_WITH_STORAGE: &str = "900 1 300 10 60 10000";
/// For these keys, each line adds to the earlier ones.
const REPEATABLE: [&str; 3] = ["client-output-buffer-limit", "loadmodule", "user"];
/// The code that keeps the instance closed must see a line with such a key, however it is written.
const LOGINS: [&str; 3] = ["aclfile", "requirepass", "user"];
/// We refuse these keys, but do just what these lines ask.
const IN_FORCE: [&str; 4] = ["port 6379", "dir /data", "daemonize no", "cluster-enabled no"];

pub fn convert(fields: &mut Fields, redis: &mut Value) -> Result<()> {
    let has_storage = fields.owner["spec"]["storage"].is_object();
    let mut snapshots = has_storage.then(|| SNAPSHOTS_WITH_STORAGE.to_owned());
    let mut lines = Vec::from_iter(has_storage.then(|| "appendonly yes".to_owned()));
    lines.extend(memory_limit(fields, redis)?);
    for line in file_lines(fields, "redisConfig.additionalRedisConfig", "redis-additional.conf")? {
        let key = key_of(&line);
        match line.split_whitespace().collect_vec()[..] {
            [_, "\"\"" | "''"] if key == "save" => snapshots = Some(String::new()),
            // In a file these add up, while in customConfig the last one wins.
            [_, ref points @ ..] if key == "save" => {
                let all = format!("{} {}", snapshots.unwrap_or_default(), points.join(" ").replace('"', ""));
                snapshots = Some(all.trim().into());
            }
            [_, from, to] if key == "rename-command" => {
                let [from, to] = [from, to].map(|word| word.trim_matches(['"', '\'']));
                push(redis, "customCommandRenames", json!({"from": from, "to": to}));
            }
            _ if line.contains('\\') && line.contains('"') && !LOGINS.contains(&&*key) => {
                let what = if is_keyword(&key) { format!("the setting {key}") } else { "a setting".into() };
                fields.skip(&what, "write it without escapes");
            }
            _ => lines.push(line),
        }
    }
    let snapshots = snapshots.unwrap_or_else(|| REDIS_OWN_SNAPSHOTS.into());
    lines.insert(0, format!("save {}", or_default(&snapshots, "\"\"")));
    for line in fields.list("redisConfig.dynamicConfig")? {
        let line =
            line.as_str().context("spec.redisConfig.dynamicConfig: write each item as a key and a value")?;
        lines.push(line.trim().into());
    }
    redis["customConfig"] = json!(last_of_each(lines));
    Ok(())
}

/// Returns the lines, without comments, of the one file in that field's ConfigMap that the image reads.
pub fn file_lines(fields: &mut Fields, field: &str, file: &str) -> Result<Vec<String>> {
    let Some(mut text) = fields.text(field)? else { return Ok(Vec::new()) };
    if related::is_config_map_name(&text) {
        let owner = fields.owner;
        let config_map = related::find(fields.objects, owner, "ConfigMap", &text)
            .with_context(|| format!("the input lacks the ConfigMap {text}; add it"))?;
        let moved = items(&owner["spec"]["env"]).find(|variable| variable["name"] == "EXTERNAL_CONFIG_FILE");
        let file = moved.and_then(|variable| variable["value"].as_str()?.rsplit('/').next()).unwrap_or(file);
        let keys = |field: &str| entries(&config_map[field]).map(|(key, _)| key);
        for key in keys("data").filter(|key| *key != file).chain(keys("binaryData")) {
            let why = format!("the server read only the key {file}");
            fields.skip(&format!("{key} in {}", title(config_map)), &why);
        }
        let content = &config_map["data"][file];
        ensure!(
            content.is_null() || content.is_string(),
            "{file} in {}: write text, after a |",
            title(config_map)
        );
        text = text_of(content).into();
    }
    let text = without_byte_order_marks(&text);
    let lines = text.lines().map(str::trim);
    Ok(lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(str::to_owned).collect())
}

pub fn last_of_each(mut lines: Vec<String>) -> Vec<String> {
    let mut seen = std::collections::BTreeSet::new();
    lines.reverse();
    lines.retain(|line| REPEATABLE.contains(&&*key_of(line)) || seen.insert(key_of(line)));
    lines.retain(|line| !IN_FORCE.contains(&line.as_str()));
    lines.reverse();
    lines
}

fn memory_limit(fields: &mut Fields, redis: &Value) -> Result<Option<String>> {
    let percent = fields.take("redisConfig.maxMemoryPercentOfLimit");
    ensure!(
        percent.is_null() || percent.as_u64().is_some_and(|percent| percent <= 100),
        "spec.redisConfig.maxMemoryPercentOfLimit: write a whole number from 1 to 100, without quotes"
    );
    Ok(memory(redis, "limits")
        .zip(percent.as_f64())
        .map(|(limit, percent)| format!("maxmemory {}", (limit * percent / 100.0).floor())))
}
