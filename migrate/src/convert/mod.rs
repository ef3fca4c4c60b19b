//! Converts other tools' files: a haproxy.cfg becomes the proxy's TOML file, and another operator's resource
//! becomes ours. It reads and writes no file.
//!
//! Whatever is not carried over is named in a note. No note or error repeats a password, and so none quotes a line.

mod command;
mod embedded;
#[cfg(test)]
mod fuzz;
mod haproxy;
mod memory;
mod ot;
mod passwords;
mod prune;
mod resource;
mod spotahome;
#[cfg(test)]
mod unknown_fields;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
pub(crate) use memory::make_room_for_maxmemory;
use rolecall_api::json::text_of;
use rolecall_api::redact::mask_urls;
use rolecall_api::yaml;
use serde_json::Value;
pub(crate) use spotahome::from_spotahome;

/// These options apply only to a haproxy.cfg.
#[derive(Default)]
pub struct ConvertOptions {
    /// The section that picks one Redis out of several.
    pub section: Option<String>,
    /// This path and the next are absolute. The caller will save [`Conversion::passwords`] there.
    pub password_file: Option<String>,
    pub sentinel_password_file: Option<String>,
    /// The values of the variables in addresses, paths and limits. They are never used for a password.
    pub environment: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct Conversion {
    pub text: String,
    /// What is not carried over, and what is left to do.
    pub notes: Vec<String>,
    /// The files that `text` names, each with its password.
    pub passwords: Vec<(String, Vec<u8>)>,
}

pub fn convert(text: &str, options: &ConvertOptions) -> Result<Conversion> {
    if haproxy::is_config(text) {
        return haproxy::convert(text, options);
    }
    let objects = yaml::read(text).map_err(|error| anyhow!("it is no haproxy.cfg, and {error}"))?;
    let configs = embedded::haproxy_configs(&objects);
    let has_resources = objects.iter().any(|it| spotahome::is_failover(it) || ot::is_convertible(it));
    if has_resources && options.section.is_none() {
        let mut conversion = resources(&objects)?;
        for (origin, _) in configs {
            conversion.notes.push(format!("{origin} is passed over; convert it alone, or with --section"));
        }
        if options.password_file.is_some() || options.sentinel_password_file.is_some() {
            conversion.notes.push("no password file is written: resources keep theirs in Secrets".into());
        }
        return Ok(conversion);
    }
    match &configs[..] {
        [(origin, config)] => haproxy::convert(config, options).with_context(|| origin.clone()),
        [] => {
            ensure!(!has_resources, "it holds no haproxy.cfg; leave out --section");
            ensure!(
                !objects.iter().any(|it| is_kind(it, "rolecall.dev", "RedisFailover")),
                "its RedisFailover is rolecall's already; check it with rolecall render"
            );
            bail!(
                "it holds nothing to convert; give a haproxy.cfg, a RedisFailover of \
                 databases.spotahome.com or a RedisReplication of redis.redis.opstreelabs.in"
            )
        }
        several => {
            let origins = several.iter().map(|(origin, _)| origin).join("; ");
            bail!("it holds several HAProxy configurations; give one of these alone: {origins}")
        }
    }
}

fn resources(objects: &[Value]) -> Result<Conversion> {
    ot::check_references(objects)?;
    let (mut documents, mut all_notes, mut identities) = (Vec::new(), Vec::new(), BTreeSet::new());
    for object in objects {
        let (title, mut notes) = (title(object), Vec::new());
        let converted = if spotahome::is_failover(object) {
            from_spotahome(object, false, &mut notes).inspect(|_| notes.push(spotahome::warning(object)))
        } else if ot::is_replication(object) {
            ot::convert(object, objects, &mut notes)
        } else {
            if ot::is_unsupported(object) {
                all_notes.push(format!("{title} is passed over: rolecall runs a master with replicas"));
            } else if is_of_another_operator(object) {
                all_notes
                    .push(format!("{title} is passed over: its apiVersion is not one that is converted"));
            }
            continue;
        };
        documents.push(yaml::to_yaml(&converted.with_context(|| title.clone())?)?);
        let is_new = identities.insert((namespace(object), name(object)));
        ensure!(is_new, "{title}: an earlier resource has that name; remove one");
        all_notes.extend(notes.into_iter().map(|note| format!("{title}: {note}")));
    }
    Ok(Conversion { text: documents.join("---\n"), notes: all_notes, passwords: Vec::new() })
}

fn is_of_another_operator(object: &Value) -> bool {
    ["RedisFailover", "RedisReplication", "RedisSentinel"].iter().any(|kind| object["kind"] == *kind)
        && !ot::is_convertible(object)
}

fn is_kind(object: &Value, group: &str, kind: &str) -> bool {
    let version = text_of(&object["apiVersion"]).split_once('/');
    object["kind"] == kind && version.is_some_and(|(its_group, _)| its_group == group)
}

fn name(object: &Value) -> &str {
    text_of(&object["metadata"]["name"])
}

fn namespace(object: &Value) -> Option<&str> {
    object["metadata"]["namespace"].as_str().filter(|namespace| !namespace.is_empty())
}

/// Returns the `-n` flag, after a space, for a command that a message suggests.
fn namespace_flag(object: &Value) -> String {
    namespace(object).map(|namespace| format!(" -n {namespace}")).unwrap_or_default()
}

fn title(object: &Value) -> String {
    let prefix = namespace(object).map(|namespace| format!("{namespace}/")).unwrap_or_default();
    format!("{} {prefix}{}", text_of(&object["kind"]), name(object))
}

fn not_carried(what: &str, why: &str) -> String {
    format!("{} is not carried over{}{why}", mask_urls(what), if why.is_empty() { "" } else { ": " })
}

/// Whether a word looks like a setting's name, and so may be shown.
fn is_keyword(word: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-_.".contains(&byte);
    (1..=48).contains(&word.len()) && word.bytes().all(is_allowed)
}
