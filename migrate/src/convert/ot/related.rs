//! Finds the objects that belong to a RedisReplication, and asks for those that are missing.

use anyhow::{Result, ensure};
use itertools::{Itertools, chain};
use rolecall_api::json::text_of;
use serde_json::Value;

use super::{is_replication, is_sentinel};
use crate::convert::{name, namespace, namespace_flag, title};

pub fn check_references(objects: &[Value]) -> Result<()> {
    for sentinel in objects.iter().filter(|object| is_sentinel(object)) {
        let (title, watched) = (title(sentinel), watched_by(sentinel));
        ensure!(
            !watched.is_empty(),
            "{title}: spec.redisSentinelConfig.redisReplicationName: write the name of its RedisReplication"
        );
        ensure!(
            find(objects, sentinel, "RedisReplication", watched).is_some_and(is_replication),
            "{title} watches the RedisReplication {watched}, which is not in the input. Give both: \
             kubectl get{} redisreplication/{watched} redissentinel/{} -o yaml | rolecall convert -",
            namespace_flag(sentinel),
            name(sentinel)
        );
    }
    objects.iter().filter(|object| is_replication(object)).try_for_each(|it| check_config_maps(it, objects))
}

/// Finds an object in the same namespace, or else one whose namespace the manifest leaves to `kubectl -n`.
pub fn find<'a>(objects: &'a [Value], beside: &Value, kind: &str, wanted: &str) -> Option<&'a Value> {
    let named = || objects.iter().filter(|object| object["kind"] == kind && name(object) == wanted);
    let same = named().find(|object| namespace(object) == namespace(beside));
    same.or_else(|| named().find(|object| namespace(object).is_none() || namespace(beside).is_none()))
}

pub fn sentinels_of<'a>(replication: &Value, objects: &'a [Value]) -> Vec<&'a Value> {
    let (wanted, home) = (name(replication), namespace(replication));
    // The cheap tests come first, since each search reads every object.
    let watches_it = |sentinel: &&Value| {
        namespace(sentinel).zip(home).is_none_or(|(its, home)| its == home)
            && is_sentinel(sentinel)
            && watched_by(sentinel) == wanted
            && find(objects, sentinel, "RedisReplication", wanted) == Some(replication)
    };
    objects.iter().filter(watches_it).collect()
}

/// A name has no spaces, and a setting has.
pub fn is_config_map_name(text: &str) -> bool {
    !text.is_empty() && !text.contains(char::is_whitespace)
}

fn watched_by(sentinel: &Value) -> &str {
    text_of(&sentinel["spec"]["redisSentinelConfig"]["redisReplicationName"])
}

fn check_config_maps(replication: &Value, objects: &[Value]) -> Result<()> {
    let (spec, sentinels) = (&replication["spec"], sentinels_of(replication, objects));
    let own = [&spec["redisConfig"]["additionalRedisConfig"], &spec["sentinel"]["additionalSentinelConfig"]];
    let theirs = sentinels.iter().map(|it| &it["spec"]["redisSentinelConfig"]["additionalSentinelConfig"]);
    let named = chain(own, theirs).map(text_of).filter(|text| is_config_map_name(text)).dedup().collect_vec();
    let mut missing = named.iter().filter(|name| find(objects, replication, "ConfigMap", name).is_none());
    let missing = missing.join(" and the ConfigMap ");
    let sentinels = sentinels.iter().map(|sentinel| format!(" redissentinel/{}", name(sentinel)));
    let config_maps = named.iter().map(|name| format!(" configmap/{name}"));
    ensure!(
        missing.is_empty(),
        "{} has settings in the ConfigMap {missing}, which the input lacks. Give them together: \
         kubectl get{} redisreplication/{}{} -o yaml | rolecall convert -",
        title(replication),
        namespace_flag(replication),
        name(replication),
        chain(sentinels, config_maps).join("")
    );
    Ok(())
}
