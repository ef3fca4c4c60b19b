//! Refuses a change that cannot work with the master's data, before any pod restarts for it.
//!
//! A refusal must also hold while that master is down, or the next failover would let the change through.

use k8s_openapi::api::core::v1::PodSpec;
use rolecall_api::instance::containers::server_image;
use rolecall_api::instance::{Instance, Version};
use rolecall_api::memory::is_on_command_line;
use rolecall_api::names::{Component, Labels};
use rolecall_api::resource::Engine;
use rolecall_api::resource::strict::Faults;
use rolecall_api::stored::boot_only::BootOnly;
use rolecall_api::stored::membership::Membership;
use rolecall_redis::reply::text;
use rolecall_servers::snapshot;

use crate::plan::objects::Objects;
use crate::reconcile::Context;

const DATABASES: &str = "databases";
const DEFAULT_DATABASES: u64 = 16;

/// The last master was started with these.
struct RunningMaster {
    image: String,
    databases: Option<u64>,
}

/// An instance that has never had a master has no data, so nothing is refused for it.
pub async fn check(context: &Context, instance: &Instance, objects: &Objects) -> Faults {
    let (key, mut faults) = (&instance.key, Faults::default());
    let ordinal = objects.record(key).and_then(|record| record.ordinal);
    let Some((ordinal, (membership, status))) = ordinal.zip(context.fleet.view(key)) else { return faults };
    let address = membership.address(Component::Redis, ordinal);
    let Some((running, address)) = RunningMaster::find(instance, objects, ordinal, membership).zip(address)
    else {
        return faults;
    };

    let reported = |is_master: bool| {
        let mut nodes = status.nodes.iter().filter(|node| !is_master || node.address == address);
        nodes.find_map(|node| Version::of_server(node.version.as_ref()?))
    };
    let master = reported(true)
        .or_else(|| Version::of_image(&running.image, Engine::Redis))
        .or_else(|| reported(false));
    if let Some(master) = master.filter(|_| running.has_other_image_than(instance)) {
        check_version(instance, master, &mut faults);
    }
    if let Some(count) = running.fewer_databases_in(instance)
        && let Some(users) = objects.users(key)
    {
        let reply = snapshot::command(address, Component::Redis, &users, &[&["INFO", "keyspace"]]).await;
        check_databases(count, reply.ok().as_ref().and_then(text).as_deref(), &mut faults);
    }
    faults
}

impl RunningMaster {
    /// While its pod is being made again, the StatefulSet's template stands in, since no refused change reaches that.
    fn find(instance: &Instance, objects: &Objects, ordinal: usize, membership: Membership) -> Option<Self> {
        let read = |annotations: Option<&Labels>, spec: Option<&PodSpec>| {
            let own: BootOnly = serde_json::from_str(annotations?.get(BootOnly::ANNOTATION)?).ok()?;
            let server = spec?.containers.iter().find(|it| it.name == Component::Redis.name())?;
            Some(Self { image: server.image.clone()?, databases: databases(&own.put_into(membership)) })
        };
        if let Some(pod) = objects.pod(&instance.key, Component::Redis, ordinal) {
            return read(pod.metadata.annotations.as_ref(), pod.spec.as_ref());
        }
        let set = objects.stateful_set(&instance.key, Component::Redis)?;
        let template = &set.spec.as_ref()?.template;
        read(template.metadata.as_ref()?.annotations.as_ref(), template.spec.as_ref())
    }

    /// Only the name and the tag count, since a registry override or a webhook may have changed the rest.
    fn has_other_image_than(&self, instance: &Instance) -> bool {
        self.image.rsplit('/').next() != server_image(instance, Component::Redis).rsplit('/').next()
    }

    fn fewer_databases_in(&self, instance: &Instance) -> Option<u64> {
        let is_overridden = is_on_command_line(DATABASES, &instance.spec.redis.pods.command);
        databases(&instance.membership).filter(|count| Some(*count) < self.databases && !is_overridden)
    }
}

/// Returns `None` for a value that is no number, which Redis itself refuses.
fn databases(membership: &Membership) -> Option<u64> {
    membership.redis_setting(DATABASES).map_or(Some(DEFAULT_DATABASES), |count| count.parse().ok())
}

fn check_version(instance: &Instance, master: Version, faults: &mut Faults) {
    let is_relaxed = instance.membership.redis_setting("rdb-version-check").is_some_and(|it| it == "relaxed");
    let server = instance.version(Component::Redis);
    let Some(server) = server.filter(|server| !is_relaxed && !server.can_load_from(master)) else { return };
    let is_engine = instance.spec.redis.pods.image.is_empty() && server.engine != master.engine;
    faults.add(
        if is_engine { "spec.engine" } else { "spec.redis.image" },
        format!(
            "{server} cannot load the data of the master's {master}, so no pod is changed; undo the change. \
             To move anyway, make a new instance and copy the keys into it with a client"
        ),
    );
}

/// `keyspace` is that section of the master's INFO, or `None` if it did not answer.
fn check_databases(count: u64, keyspace: Option<&str>, faults: &mut Faults) {
    let number = |line: &str| line.strip_prefix("db")?.split_once(':')?.0.parse::<u64>().ok();
    let text = match keyspace.map(|section| section.lines().filter_map(number).max()) {
        None => "databases is lowered only once the master says that the others hold no keys; wait, or undo the change".into(),
        Some(Some(highest)) if highest >= count => {
            format!("database {highest} holds keys, so no pod is changed; set databases to at least {}", highest + 1)
        }
        Some(_) => return,
    };
    faults.add("spec.redis.customConfig", text);
}

#[cfg(test)]
mod tests {
    use rolecall_api::instance::Defaults;
    use rolecall_api::names::Key;
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::plan::render;

    fn instance(spec: Value) -> Instance {
        Instance::check(Key::example(), &json!({"spec": spec}), Defaults::CURRENT).unwrap()
    }

    fn paths(check: impl FnOnce(&mut Faults)) -> Vec<String> {
        let mut faults = Faults::default();
        check(&mut faults);
        faults.0.into_iter().map(|fault| fault.path).collect()
    }

    #[test]
    fn a_server_that_cannot_load_the_data_is_refused_by_the_field_that_changed() {
        let master = Version::of_server("redis 8.8.0").unwrap();
        let refused = |spec| paths(|faults| check_version(&instance(spec), master, faults));
        assert_eq!(refused(json!({"engine": "Valkey"})), ["spec.engine"]);
        assert_eq!(refused(json!({"redis": {"image": "redis:7.4"}})), ["spec.redis.image"]);
        assert_eq!(refused(json!({"redis": {"image": "shop/cache:1"}})), [""; 0]);
    }

    #[test]
    fn databases_are_lowered_only_where_the_master_says_that_they_are_empty() {
        let is_refused =
            |count, keyspace| !paths(|faults| check_databases(count, keyspace, faults)).is_empty();
        let keyspace = Some("# Keyspace\r\ndb0:keys=1\r\ndb9:keys=1\r\n");
        assert!(is_refused(9, keyspace) && is_refused(10, None));
        assert!(!is_refused(10, keyspace) && !is_refused(1, Some("# Keyspace\r\n")));
    }

    #[test]
    fn a_change_is_still_seen_while_the_masters_pod_is_gone() {
        let (running, mut objects) = (instance(json!({})), Objects::default());
        let rendered = render::objects(&running, &running.membership, &render::Platform::default());
        let set = rendered.into_iter().find(|object| object["kind"] == "StatefulSet").unwrap();
        objects.stateful_sets.insert("rfr-cache".into(), from_value(set).unwrap());
        let changed = instance(json!({"engine": "Valkey", "redis": {"customConfig": ["databases 4"]}}));
        let found = RunningMaster::find(&changed, &objects, 0, Membership::example(3)).unwrap();
        assert!(found.has_other_image_than(&changed) && !found.has_other_image_than(&running));
        assert_eq!([&changed, &running].map(|it| found.fewer_databases_in(it)), [Some(4), None]);
    }
}
