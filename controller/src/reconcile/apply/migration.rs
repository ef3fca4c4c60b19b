//! The migration from format 1, whose instances had no default password, volume, resources or append-only file.
//!
//! Such an instance is recorded as having none of those defaults, so its spec means what it always did. The one
//! exception is the append-only file, which needs no restart: it is turned on if the volumes have room for it.

use kube::ResourceExt;
use kube::api::ObjectMeta;
use rolecall_api::instance::{Defaults, has_room_for_append_only_file};
use rolecall_api::names::Key;
use rolecall_redis::info::ServerUsage;
use rolecall_servers::snapshot::TopologySnapshot;

use super::ApplyContext;
use crate::plan::event::{EventReason, InstanceEvent};
use crate::plan::objects::{Objects, smallest_volume};

/// Returns the defaults that the instance was made with. Several objects have them, so losing one changes nothing.
pub fn recorded_defaults(key: &Key, objects: &Objects) -> Defaults {
    let config_map = objects.config_maps.get(&key.membership()).map(|it| &it.metadata);
    let sets = objects.stateful_sets.values().map(|it| &it.metadata);
    let claims = objects.claims.values().map(|it| &it.metadata);
    let mut holders: Vec<_> = config_map.into_iter().chain(sets).chain(claims).collect();
    // The Secret outlives its resource. If nothing else did, a resource of the same name is a new instance.
    let created_at = objects.resource().and_then(|resource| resource.creation_timestamp());
    let secret = objects.secrets.get(&key.internal_secret()).filter(|secret| {
        !holders.is_empty() || !objects.pods.is_empty() || secret.creation_timestamp() >= created_at
    });
    holders.splice(..0, secret.map(|it| &it.metadata));
    let read =
        |it: &&ObjectMeta| serde_json::from_str(it.annotations.as_ref()?.get(Defaults::ANNOTATION)?).ok();
    let unrecorded = if holders.is_empty() { Defaults::CURRENT } else { Defaults::NONE };
    holders.iter().find_map(read).unwrap_or(unrecorded)
}

/// Returns whether the volumes have room for the append-only file, or `None` while no master says how much data there is.
pub async fn measure_room(cx: &ApplyContext<'_>) -> Option<bool> {
    let (objects, key) = (cx.objects, &cx.instance.key);
    let snapshot = TopologySnapshot::take(&objects.membership(key)?, &objects.users(key)?).await;
    let (_, master) = snapshot.claimants().find(|(_, server)| !server.loading)?;
    let has_room = smallest_volume(objects).is_some_and(|bytes| has_room(bytes, &master.usage));
    cx.record_event(event(cx.instance.leaves_append_only_to_us(), has_room)).await;
    Some(has_room)
}

/// A server with a `maxmemory` is expected to grow into it.
fn has_room(volume_bytes: u64, master: &ServerUsage) -> bool {
    has_room_for_append_only_file(volume_bytes, master.memory.max(master.maxmemory))
}

fn event(is_ours_to_choose: bool, has_room: bool) -> InstanceEvent {
    let kept = "This instance keeps the defaults that it was made with: no password, volume or memory limit \
        unless its spec has one";
    let outcome = match (is_ours_to_choose, has_room) {
        (false, _) => "",
        (true, true) => {
            ". Its append-only file is now on; to turn it off, add appendonly no to spec.redis.customConfig"
        }
        (true, false) => {
            ". Its volumes are too small for the append-only file, so a power cut loses all writes since the last \
             snapshot. Enlarge them to six times maxmemory, and add appendonly yes to spec.redis.customConfig"
        }
    };
    InstanceEvent {
        is_warning: is_ours_to_choose && !has_room,
        reason: EventReason::Migrated,
        message: format!("{kept}{outcome}"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn an_instance_has_the_current_defaults_only_if_it_is_new_or_was_recorded_with_them() {
        let (key, mut objects) = (Key::example(), Objects::default());
        assert_eq!(recorded_defaults(&key, &objects), Defaults::CURRENT);
        objects.secrets.insert(key.internal_secret(), Default::default());
        assert_eq!(recorded_defaults(&key, &objects), Defaults::NONE);
        // The Secret has lost its annotation, which must not take the password away.
        let annotations = json!({Defaults::ANNOTATION: json!(Defaults::CURRENT).to_string()});
        let config_map = from_value(json!({"metadata": {"annotations": annotations}})).unwrap();
        objects.config_maps.insert(key.membership(), config_map);
        assert_eq!(recorded_defaults(&key, &objects), Defaults::CURRENT);
    }

    #[test]
    fn old_volumes_make_an_old_instance_but_a_leftover_secret_does_not() {
        let made_in =
            |year: u16| json!({"metadata": {"creationTimestamp": format!("{year}-01-01T00:00:00Z")}});
        let (key, mut objects) = (Key::example(), Objects::of_resource(from_value(made_in(2027)).unwrap()));
        objects.secrets.insert(key.internal_secret(), from_value(made_in(2026)).unwrap());
        assert_eq!(recorded_defaults(&key, &objects), Defaults::CURRENT);
        objects.secrets.clear();
        objects.claims.insert("redis-data-rfr-cache-0".into(), Default::default());
        assert_eq!(recorded_defaults(&key, &objects), Defaults::NONE);
    }

    #[test]
    fn the_room_is_for_the_data_or_for_maxmemory_and_a_default_volume_has_it() {
        let usage = |memory: u64, maxmemory: u64| ServerUsage {
            memory: memory << 20,
            maxmemory: maxmemory << 20,
            ..ServerUsage::default()
        };
        assert!(has_room(1 << 30, &usage(100, 0)));
        assert!(!has_room(1 << 30, &usage(300, 0)) && !has_room(1 << 30, &usage(1, 691)));
        assert!(has_room(Defaults::CURRENT.claim_size(None), &usage(1, 346)));
        assert!(event(true, false).is_warning && !event(false, false).is_warning);
    }
}
