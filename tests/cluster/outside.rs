//! Copying an external master, and cutting over from it under writers.

use std::time::Duration;

use rolecall_lab::{Instance, Namespace, eventually};
use rolecall_sandbox::{Client, WAIT_TIMEOUT, Writer};
use serde_json::{Value, json};

use crate::{
    connector, expect_every_write, fill_through, install_kind, page, plugin, setting, until, wait_for_writes,
};

const PASSWORD: &str = "old 'pass\" word";

/// Gives a way to connect to it.
fn start_old_master(
    namespace: &Namespace,
    service: &str,
    password: Option<&'static str>,
) -> impl Fn() -> std::io::Result<Client> + Clone + Send + Sync + use<> {
    let args = [
        "--protected-mode",
        "no",
        "--repl-diskless-sync-delay",
        "0",
        "--requirepass",
        password.unwrap_or_default(),
    ];
    let spec = json!({"containers": [{"name": "redis", "image": "redis:8.8.0", "args": args}]});
    namespace.apply(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "old", "labels": {"app": "old"}}, "spec": spec})).unwrap();
    namespace.kubectl(&format!("expose pod old --name {service} --port 6379")).unwrap();
    let connect = connector(namespace.address(service).unwrap(), password, Duration::from_secs(3));
    fill_through(eventually("the old master", || Ok(connect()?)).unwrap(), 0);
    connect
}

/// They go to the instance once the old master refuses them.
fn writers(
    old: impl Fn() -> std::io::Result<Client> + Clone + Send + Sync + 'static,
    instance: &Instance<'_>,
) -> [Writer; 2] {
    let new = instance.connector("rfrm", WAIT_TIMEOUT).unwrap();
    let connect = move || {
        let mut client = old()?;
        client.run(&["DEL", "probe"]).map(|_| client).or_else(|_| new())
    };
    [
        Writer::start("kept", Duration::from_millis(2), connect.clone()),
        Writer::start_on_new_connections("new", Duration::from_millis(50), connect),
    ]
}

#[test]
fn a_copy_serves_reads_takes_over_with_no_write_lost_and_is_then_run_with_the_plugin() {
    let namespace = Namespace::long("outside").unwrap().unrestricted().unwrap();
    let old = start_old_master(&namespace, "old-redis", Some(PASSWORD));
    namespace.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "old-auth"}, "stringData": {"password": PASSWORD}})).unwrap();
    let (mut page, instance) =
        (page("how-to/migrate-from-any-redis", &namespace), namespace.instance("cache"));
    page.follow("Copy").unwrap();
    let writers = writers(old.clone(), &instance);
    let mut reader =
        eventually("reads", || Ok(instance.connector("rfrs", Duration::from_secs(3))?()?)).unwrap();
    assert_eq!(reader.run(&["GET", "key7"]).unwrap(), "7");
    assert_eq!(
        old().unwrap().run(&["INFO", "replication"]).unwrap().matches(",port=1,state=online").count(),
        3
    );
    assert!(
        page.run("rolecall status cache").unwrap_err().to_string().contains("Bootstrapping: The pods copy")
    );

    page.follow("Cut over").unwrap();
    let offer = instance.wait_for_reason("Available", "ReadyToCutOver").unwrap();
    assert!(offer.contains("still takes writes") && offer.contains("To keep a clone"), "{offer}");
    writers.iter().for_each(wait_for_writes);
    page.set("REDISCLI_AUTH", PASSWORD);
    page.follow("Cut over").unwrap();
    expect_every_write(writers, &instance);
    assert_eq!(reader.run(&["GET", "key7"]).unwrap(), "7", "a reader keeps its connection");
    instance.wait_until_ready().unwrap();
    assert_eq!(old().unwrap().info("connected_slaves").unwrap(), "0");
    assert_eq!(page.untaken(), ["Clone"].into(), "the test of a clone follows that section");
    assert!(
        !(namespace.proxy_logs().unwrap()
            + &namespace.kubectl("get cm,events,redisfailovers.rolecall.dev -o yaml").unwrap())
            .contains("pass\"")
    );

    instance.change(json!({"bootstrapNode": {"host": "old-redis", "secretName": "old-auth"}})).unwrap();
    assert!(instance.wait_for_reason("Applied", "CannotApply").unwrap().contains("has had a master"));
    assert_eq!(instance.client().unwrap().run(&["INCR", "still-ours"]).unwrap(), "1");
    instance.change(json!({"bootstrapNode": Value::Null})).unwrap();
    instance.wait_until_ready().unwrap();

    plugin::expect_each_command_to_work(&page, &instance);
}

#[test]
fn a_clone_of_a_replica_is_left_out_of_wait_and_is_detached_without_a_write_to_its_source() {
    let namespace = Namespace::new("clone").unwrap().unrestricted().unwrap();
    let old = start_old_master(&namespace, "old-redis", Some(PASSWORD));
    namespace.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "old-auth"}, "stringData": {"password": PASSWORD}})).unwrap();
    let args = ["--requirepass", PASSWORD, "--masterauth", PASSWORD, "--replicaof", "old-redis", "6379"];
    let spec = json!({"containers": [{"name": "redis", "image": "redis:8.8.0", "args": args}]});
    namespace.apply(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "old-replica", "labels": {"app": "old-replica"}}, "spec": spec})).unwrap();
    namespace.kubectl("expose pod old-replica --port 6379").unwrap();
    let source = connector(namespace.address("old-replica").unwrap(), Some(PASSWORD), Duration::from_secs(3));

    let (mut page, instance) =
        (page("how-to/migrate-from-any-redis", &namespace), namespace.instance("cache"));
    page.follow("Clone").unwrap();
    let mut production = old().unwrap();
    production.run(&["SET", "before", "x"]).unwrap();
    assert_eq!(production.run(&["WAIT", "2", "1000"]).unwrap(), "1", "only its own replica counts");

    page.follow("Clone").unwrap();
    let mut clone = instance.client().unwrap();
    assert_eq!(clone.run(&["MGET", "key7", "before"]).unwrap(), "7 x");
    clone.run(&["SET", "staging", "x"]).unwrap();
    until("the pods to leave the source", || Ok(source()?.info("connected_slaves")? == "0"));
    production.run(&["SET", "after", "x"]).unwrap();
    instance.wait_until_ready().unwrap();
    assert_eq!(
        [production.run(&["EXISTS", "staging"]).unwrap(), clone.run(&["EXISTS", "after"]).unwrap()],
        ["0", "0"]
    );
    let commands = source().unwrap().run(&["INFO", "commandstats"]).unwrap();
    assert!(!commands.contains("rpushx") && !commands.contains("config"), "{commands}");
}

#[test]
fn an_ot_replication_is_converted_copied_and_cut_over() {
    let namespace = Namespace::new("ot").unwrap().unrestricted().unwrap();
    let (group, old) =
        (("redis.redis.opstreelabs.in", "v1beta2"), start_old_master(&namespace, "cache-master", None));
    let config = json!({"image": "redis:8.8.0", "service": {"serviceType": "NodePort"}});
    let replication = json!({"clusterSize": 2, "kubernetesConfig": config, "redisConfig": {"additionalRedisConfig": "extra"}});
    let sentinel = json!({"clusterSize": 3, "kubernetesConfig": {"image": "redis:8.8.0"}, "redisSentinelConfig": {"redisReplicationName": "cache"}});
    for (kind, spec) in [("RedisReplication", replication), ("RedisSentinel", sentinel)] {
        install_kind(&namespace, group, kind);
        namespace.apply(json!({"apiVersion": format!("{}/{}", group.0, group.1), "kind": kind, "metadata": {"name": "cache"}, "spec": spec})).unwrap();
    }
    let data = json!({"redis-additional.conf": "hz 25\n"});
    namespace
        .apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "extra"}, "data": data}))
        .unwrap();

    let (mut page, instance) = (page("how-to/migrate-from-ot", &namespace), namespace.instance("cache"));
    page.follow("Convert").unwrap();
    page.follow("Copy").unwrap();
    let writers = writers(old, &instance);
    writers.iter().for_each(wait_for_writes);
    page.follow("Cut over").unwrap();
    expect_every_write(writers, &instance);
    until("the replica", || Ok(instance.status()?["redis"] == "2/2"));
    assert_eq!(
        (setting(&instance, 1, "hz"), namespace.field("service/rfrm-cache", "/spec/type").unwrap()),
        ("25".into(), "NodePort".into())
    );
    assert!(page.untaken().is_empty());
}
