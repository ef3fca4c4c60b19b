//! Tests which specs are refused, and what the others default to.

use serde_json::{Value, json};

use super::{Defaults, Instance};
use crate::names::{Key, labels};
use crate::stored::membership::{DOWN_AFTER, FAILOVER_TIMEOUT, QUORUM, Setting};

fn check(resource: Value) -> Result<Instance, Vec<String>> {
    Instance::check(Key::example(), &resource, Defaults::CURRENT).map_err(|faults| faults.lines())
}

#[test]
fn no_spec_and_nulls_are_valid() {
    for resource in [json!({}), json!({"spec": null}), json!({"spec": {"redis": {"tolerations": null}}})] {
        let instance = check(resource).unwrap();
        assert_eq!(super::Component::BOTH.map(|component| instance.replicas(component)), [3, 3]);
        assert!(instance.keeps_data());
    }
}

#[test]
fn an_empty_spec_has_a_password_volumes_a_log_and_a_memory_limit_unless_it_is_older_than_those_defaults() {
    let has = |spec: &Value, defaults| {
        let it = Instance::check(Key::example(), &json!({"spec": spec}), defaults).unwrap();
        let limit = it.spec.redis.pods.resources.as_ref().and_then(|it| it.limits.as_ref());
        let log = it.membership.redis_setting("appendonly");
        [it.password_secret().is_some(), it.claim().is_some(), log.is_some(), limit.is_some()]
    };
    for spec in [json!({}), json!({"auth": {}, "redis": {"storage": {"keepAfterDeletion": true}}})] {
        assert_eq!([Defaults::CURRENT, Defaults::NONE].map(|it| has(&spec, it)), [[true; 4], [false; 4]]);
    }
    let none = json!({"auth": {"secretPath": ""}, "redis": {"resources": {}, "storage": {"emptyDir": {}}}});
    assert_eq!(has(&none, Defaults::CURRENT), [false; 4]);
    let auth = check(json!({})).unwrap().spec.auth;
    assert_eq!((auth.secret_path.as_str(), auth.generate), ("cache-auth", true));
}

#[test]
fn an_outside_master_that_shares_our_secret_shares_its_key() {
    for (node, expected) in [
        (json!({"host": "old"}), ("ours", "our-key")),
        (json!({"host": "old", "secretKey": "other"}), ("ours", "other")),
        (json!({"host": "old", "secretName": "theirs"}), ("theirs", "password")),
    ] {
        let spec = json!({"auth": {"secretPath": "ours", "secretKey": "our-key"}, "bootstrapNode": node});
        let (name, key) = check(json!({"spec": spec})).unwrap().external_master().unwrap().password.unwrap();
        assert_eq!((name.as_str(), key.as_str()), expected);
    }
}

#[test]
fn the_append_only_file_is_on_unless_the_spec_says_otherwise() {
    let file = "/redis/redis.conf";
    for (redis, expected) in [
        (json!({"customConfig": ["save \"\"", "save 60 1"]}), Some("yes")),
        (json!({"customConfig": ["save ''", "appendonly yes"]}), Some("yes")),
        (json!({"customConfig": ["AppendOnly no"]}), Some("no")),
        (json!({"customConfig": ["save \"\""]}), None),
        (json!({"command": ["redis-server", file, "--save", ""]}), None),
        (json!({"command": ["sh", "-c", format!("exec redis-server {file} --save \"\"")]}), None),
        (json!({"command": ["redis-server", file, "--appendonly", "no"]}), None),
    ] {
        let membership = check(json!({"spec": {"redis": redis}})).unwrap().membership;
        assert_eq!(membership.redis_setting("appendonly").as_deref(), expected, "{redis}");
    }
}

#[test]
fn a_claim_without_a_size_gets_four_times_the_memory() {
    let size = |resources: Value, defaults| {
        let redis = json!({"resources": resources, "storage": {"persistentVolumeClaim": {}}});
        let it = Instance::check(Key::example(), &json!({"spec": {"redis": redis}}), defaults).unwrap();
        super::volumes::claim_size(it.claim().unwrap()).unwrap().0.clone()
    };
    let large = json!({"requests": {"memory": "1Gi"}, "limits": {"memory": "2500Mi"}});
    assert_eq!([Value::Null, large.clone()].map(|it| size(it, Defaults::CURRENT)), ["2Gi", "10Gi"]);
    assert_eq!(size(large, Defaults::NONE), "1Gi");
}

#[test]
fn each_mistake_gets_its_path_and_its_fix() {
    let redis = |redis: Value| json!({"redis": redis});
    let setting = |line: &str| redis(json!({"customConfig": ["loglevel notice", line]}));
    let memory = json!({"requests": {"memory": "100Mi"}, "limits": {"memory": "1Gi"}});
    let user = |name, rules| json!({"auth": {"users": [{"name": name, "secretName": "s", "rules": rules}]}});
    for (spec, expected) in [
        (user("default", "+get"), "spec.auth.users[0].name: the default user has"),
        (user("rolecall-admin", "+get"), "spec.auth.users[0].name: names that begin"),
        (user("a\nport 1", "+get"), "spec.auth.users[0].name: use 1 to 64"),
        (user("app", " "), "spec.auth.users[0].rules: the user could do nothing"),
        (user("app", "+get >hunter2"), "spec.auth.users[0].rules: the password comes from"),
        (user("app", "+get\nNOPASS"), "spec.auth.users[0].rules: the password comes from"),
        (json!({"auth": {"disableDefaultUser": true}}), "spec.auth.disableDefaultUser: no client"),
        (json!({"auth": {"overlap": "10"}}), "spec.auth.overlap: write a time"),
        (json!({"auth": {"secretKey": "a b"}}), "spec.auth.secretKey: write a key of the Secret"),
        (json!({"auth": {"secretKey": "..a"}}), "spec.auth.secretKey: write a key of the Secret"),
        (
            json!({"auth": {"secretPath": "", "secretKey": "k"}}),
            "spec.auth.secretPath: auth.secretKey needs it",
        ),
        (json!({"auth": {"secretPath": "other/s"}}), "spec.auth.secretPath: write the name"),
        (
            json!({"auth": {"users": [{"name": "a", "secretName": "../s", "rules": "+get"}]}}),
            "spec.auth.users[0].secretName",
        ),
        (json!({"tls": {"secretName": "../../other/secrets/s"}}), "spec.tls.secretName: write the name"),
        (json!({"tls": {}}), "spec.tls.secretName: write the name"),
        (redis(json!({"startupConfigMap": "../secrets/s"})), "spec.redis.startupConfigMap: write the name"),
        (
            json!({"tls": {"secretName": "s"}, "redis": {"customConfig": ["tls-auth-clients-user CN"]}}),
            "spec.redis.customConfig[0]: tls-auth-clients-user is refused",
        ),
        (redis(json!({"replcas": 2})), "spec.redis.replcas: no such field; did you mean replicas?"),
        (
            redis(json!({"tolerations": [{"efect": "x"}]})),
            "spec.redis.tolerations[0].efect: no such field; did you mean effect?",
        ),
        (redis(json!({"replicas": "2"})), "spec.redis.replicas: write a whole number, without quotes"),
        (json!({"sentinel": {"replicas": 0}}), "spec.sentinel.replicas: an instance needs at least one"),
        (redis(json!({"replicas": -1})), "spec.redis.replicas: an instance needs at least one"),
        (redis(json!({"image": "redis:5.0.14-alpine"})), "spec.redis.image: Redis 5.0 lacks"),
        (json!({"sentinel": {"image": "redis:6.0"}}), "spec.sentinel.image: Redis 6.0 lacks"),
        (setting("min-slaves-to-write 3"), "spec.redis.customConfig[1]: the master would refuse every write"),
        (setting("appendonly yes # keep a log"), "spec.redis.customConfig[1]: Redis takes no comment"),
        (
            redis(
                json!({"customConfig": ["dual-channel-replication-enabled yes"], "customCommandRenames": [{"from": "SYNC"}]}),
            ),
            "spec.redis.customConfig[0]: the replicas would then send SYNC",
        ),
        (redis(json!({"replicas": 99})), "spec.redis.replicas: write at most 32"),
        (redis(json!({"extraContainers": [{}]})), "spec.redis.extraContainers[0].name: it is missing"),
        (redis(json!({"resize": {"timeout": "600"}})), "spec.redis.resize.timeout: write a time"),
        (json!({"engine": "valkey"}), "spec.engine: write one of Redis, Valkey"),
        (json!({"bootstrapNode": {"host": "a b"}}), "spec.bootstrapNode.host: "),
        (json!({"bootstrapNode": {"host": "a", "port": "x"}}), "spec.bootstrapNode.port: "),
        (json!({"bootstrapNode": {"host": "a", "username": "u"}}), "spec.bootstrapNode.username: "),
        (json!({"bootstrapNode": {"host": "a", "secretName": "../x"}}), "spec.bootstrapNode.secretName: "),
        (
            json!({"bootstrapNode": {"host": "a", "allowSentinels": true}}),
            "spec.bootstrapNode.allowSentinels: ",
        ),
        (json!({"labelWhitelist": ["("]}), "spec.labelWhitelist[0]: it is not a regular expression"),
        (json!({"labelWhitelist": ["(a{200}){200}"]}), "spec.labelWhitelist[0]: it is too large"),
        (json!({"labelWhitelist": ["a".repeat(513)]}), "spec.labelWhitelist[0]: it is too large"),
        (json!({"labelWhitelist": vec!["a"; 101]}), "spec.labelWhitelist: write at most 100"),
        (
            json!({"auth": {"secretPath": "", "generate": true}}),
            "spec.auth.secretPath: auth.generate needs it",
        ),
        (
            json!({"service": {"externalTrafficPolicy": "Local"}}),
            "spec.service.externalTrafficPolicy: it needs type NodePort",
        ),
        (
            json!({"sentinel": {"customConfig": ["auth-pass hunter2"]}}),
            "spec.sentinel.customConfig[0]: set only",
        ),
        (
            json!({"sentinel": {"customConfig": ["quorum 4"]}}),
            "spec.sentinel.customConfig[0]: write quorum and one number from 1 to 3",
        ),
        (setting("requirepass hunter2"), "spec.redis.customConfig[1]: requirepass is refused: it would put"),
        (setting("SLAVEOF no one"), "spec.redis.customConfig[1]: slaveof is refused"),
        (setting("primaryauth hunter2"), "spec.redis.customConfig[1]: primaryauth is refused"),
        (setting("slave-priority 0"), "spec.redis.customConfig[1]: replica-priority needs a number above 0"),
        (setting("replica-read-only no"), "spec.redis.customConfig[1]: a writable replica"),
        (
            setting("save 1 1\nrequirepass hunter2"),
            "spec.redis.customConfig[1]: write one setting in each item",
        ),
        (
            redis(
                json!({"customReadinessProbe": {"exec": {"command": ["/bin/sh", "/redis-readiness/ready.sh"]}}}),
            ),
            "spec.redis.customReadinessProbe.exec.command: it needs another operator's script",
        ),
        (
            redis(json!({"command": ["start", "--slave-read-only"]})),
            "spec.redis.command[1]: --slave-read-only is refused",
        ),
        (setting("appendonly"), "spec.redis.customConfig[1]: write a key, a space and a value"),
        (setting("maxmemory 1Gi"), "spec.redis.customConfig[1]: write maxmemory as Redis does"),
        (
            redis(json!({"customConfig": ["maxmemory 922mb"], "resources": memory})),
            "spec.redis.customConfig[0]: maxmemory must leave 10% of the pod's memory free; lower it to 966367641",
        ),
        (
            redis(json!({"resources": {"limits": {"memory": "1GB"}}})),
            "spec.redis.resources.limits.memory: write a quantity",
        ),
        (
            redis(json!({"customCommandRenames": [{"from": "CONFIG"}]})),
            "spec.redis.customCommandRenames[0].from: Sentinel, replication",
        ),
        (
            redis(json!({"command": ["redis-server", "--save", ""]})),
            "spec.redis.command: the server would start without the boot rules",
        ),
        (
            redis(json!({"command": ["sh", "-c", "redis-server /redis/redis.conf --requirepass hunter2"]})),
            "spec.redis.command[2]: --requirepass is refused",
        ),
        (
            redis(json!({"podLabels": {"redisfailovers-role": "master"}})),
            "spec.redis.podLabels.redisfailovers-role: the controller sets",
        ),
        (
            redis(json!({"extraContainers": [{"name": "redis"}]})),
            "spec.redis.extraContainers[0].name: the pod has redis already",
        ),
        (
            redis(json!({"extraVolumeMounts": [{"name": "a", "mountPath": "/a"}]})),
            "spec.redis.extraVolumeMounts[0].name: no such volume",
        ),
        (
            redis(json!({"terminationGracePeriod": 2})),
            "spec.redis.terminationGracePeriod: a master could be killed",
        ),
        (
            redis(
                json!({"storage": {"persistentVolumeClaim": {"spec": {"resources": {"requests": {"storage": "0"}}}}}}),
            ),
            "spec.redis.storage.persistentVolumeClaim.spec.resources.requests.storage: ",
        ),
    ] {
        let faults = check(json!({"spec": spec})).err().unwrap_or_default();
        assert!(
            matches!(&faults[..], [only] if only.starts_with(expected) && !only.contains("hunter2")),
            "{expected}: {faults:?}"
        );
    }
}

#[test]
fn settings_are_split_as_redis_would_and_sentinels_keep_their_other_defaults() {
    let redis = json!({"customConfig": ["SAVE \"\"", " syslog-ident\t'a b' ", "replica-priority 7"]});
    let sentinel =
        json!({"replicas": 5, "customConfig": ["down-after-milliseconds 1000"], "disableMyMaster": true});
    let membership = check(json!({"spec": {"redis": redis, "sentinel": sentinel}})).unwrap().membership;
    assert_eq!(
        membership.redis_settings,
        [Setting::new("save", &[""]), Setting::new("syslog-ident", &["a b"])]
    );
    assert_eq!((membership.replica_priority, membership.master_name.as_str()), (7, "cache"));
    assert_eq!(
        [DOWN_AFTER, FAILOVER_TIMEOUT, QUORUM].map(|key| membership.sentinel_settings[key]),
        [1000, 10_000, 3]
    );
}

#[test]
fn a_users_label_never_overrides_one_of_ours() {
    let metadata = json!({"labels": {"team": "shop", "tier": "a", "app.kubernetes.io/name": "x", "redisfailovers-role": "master"}});
    let copied = |spec| check(json!({"metadata": metadata, "spec": spec})).unwrap().membership.copied_labels;
    assert_eq!(copied(json!({})), labels([("team", "shop"), ("tier", "a")]));
    assert_eq!(copied(json!({"labelWhitelist": ["^te", "name"]})), labels([("team", "shop")]));
    assert_eq!(copied(json!({"labelWhitelist": [r"^ti\w{1,63}.{0,253}$"]})), labels([("tier", "a")]));
    assert_eq!(copied(json!({"labelWhitelist": [r"^ti\p{L}+$"]})), labels([("tier", "a")]));
}

#[test]
fn no_command_that_failover_needs_can_be_renamed() {
    for from in ["CONFIG", "slaveof", "REPLICAOF", "INFO", "Client"] {
        let fault = check(json!({"spec": {"redis": {"customCommandRenames": [{"from": from, "to": "x"}]}}}));
        assert!(format!("{:?}", fault.err().unwrap()).contains("ACL"), "{from}");
    }
}

#[test]
fn required_durability_needs_a_replica() {
    let with = |durability, replicas| {
        check(json!({"spec": {"durability": durability, "redis": {"replicas": replicas}}}))
    };
    let faults = with("Required", 1).err().unwrap();
    assert!(faults[0].starts_with("spec.durability: Required would refuse every write"), "{faults:?}");
    let least = |durability| with(durability, 2).unwrap().membership.least_replicas();
    assert_eq!(["Required", "Preferred", "Async"].map(least), [1, 0, 0]);
    assert!(with("Sync", 2).err().unwrap()[0].contains("spec.durability"));
}

#[test]
fn the_last_of_min_replicas_to_write_and_its_alias_counts() {
    let least = |lines: [&str; 2]| {
        check(json!({"spec": {"redis": {"customConfig": lines}}})).unwrap().membership.least_replicas()
    };
    assert_eq!(least(["min-replicas-to-write 1", "min-slaves-to-write 2"]), 2);
    assert_eq!(least(["min-slaves-to-write 2", "min-replicas-to-write 1"]), 1);
}
