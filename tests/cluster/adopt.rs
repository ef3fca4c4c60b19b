//! An instance of the spotahome operator: attached to, adopted, and given back. The test plays that operator.

use std::time::Duration;

use rolecall_lab::{Namespace, Page, eventually};
use rolecall_sandbox::{Client, Process, WAIT_TIMEOUT, Writer};
use rolecall_testkit::ask_sentinel;
use serde_json::{Value, json};

use crate::{command, connector, expect_every_write, fill_through, install_kind, page, setting, until};

const OLD: &str = "redisfailovers.databases.spotahome.com/redis-cache";
const PASSWORD: Option<&str> = Some("pw");

/// Gives the owner reference of its objects. The second pod becomes master.
fn make_old_instance(namespace: &Namespace) -> Value {
    let claim = json!({"metadata": {"name": "redisfailover-persistent-data"}, "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}});
    let redis = json!({"replicas": 2, "customConfig": ["tcp-keepalive 0"], "storage": {"persistentVolumeClaim": claim}});
    let metadata = json!({"name": "redis-cache", "labels": {"redis-failover.freshworks.com/operator-group": "cozystack"}});
    let spec = json!({"auth": {"secretPath": "redis-cache-auth"}, "redis": redis});
    namespace.apply(json!({"apiVersion": "databases.spotahome.com/v1", "kind": "RedisFailover", "metadata": metadata, "spec": spec})).unwrap();
    let uid = namespace.field(OLD, "/metadata/uid").unwrap();
    let owner = json!({"apiVersion": "databases.spotahome.com/v1", "kind": "RedisFailover", "name": "redis-cache", "uid": uid, "controller": true});
    namespace.apply(include_str!("inputs/spotahome.yaml").replace("[OWNER]", &format!("[{owner}]"))).unwrap();

    let tell = |pod: &str, port, password, commands: &[&str]| {
        eventually(pod, || {
            let mut server = connector(namespace.pod_address(pod, port)?, password, WAIT_TIMEOUT)()?;
            commands.iter().try_for_each(|it| server.run(&it.split(' ').collect::<Vec<_>>()).map(drop))?;
            Ok(())
        })
        .unwrap();
    };
    let by_hand = ["CONFIG SET maxmemory 77777777", "CONFIG SET maxmemory-policy volatile-lfu"];
    tell("rfr-redis-cache-1", 6379, PASSWORD, &["SLAVEOF NO ONE", by_hand[0], by_hand[1]]);
    let master = namespace.pod_address("rfr-redis-cache-1", 6379).unwrap().ip();
    tell("rfr-redis-cache-0", 6379, PASSWORD, &[&format!("SLAVEOF {master} 6379")]);
    namespace.kubectl("label --overwrite pod rfr-redis-cache-1 redisfailovers-role=master").unwrap();
    namespace.kubectl("rollout status deployment/rfs-redis-cache").unwrap();
    for pod in namespace.list("pods -l app.kubernetes.io/component=sentinel").unwrap() {
        let monitor = format!("SENTINEL MONITOR mymaster {master} 6379 2");
        let commands = [
            "SENTINEL REMOVE mymaster",
            &monitor,
            "SENTINEL SET mymaster auth-pass pw down-after-milliseconds 5000",
        ];
        tell(pod["metadata"]["name"].as_str().unwrap(), 26379, None, &commands);
    }
    owner
}

fn master(namespace: &Namespace, service: &str) -> Client {
    eventually("the Service", || {
        Ok(connector(namespace.address(service)?, PASSWORD, Duration::from_secs(3))()?)
    })
    .unwrap()
}

#[test]
fn a_live_instance_is_adopted_whole_through_an_interruption_and_can_be_given_back() {
    let namespace = Namespace::long("adopt").unwrap().unrestricted().unwrap();
    install_kind(&namespace, ("databases.spotahome.com", "v1"), "RedisFailover");
    namespace.kubectl("create secret generic redis-cache-auth --from-literal password=pw").unwrap();
    let owner = make_old_instance(&namespace);
    fill_through(master(&namespace, "rfrm-redis-cache"), 1);
    attach_as_on_cozystack(&namespace);

    let mut page = page("how-to/migrate-from-spotahome", &namespace);
    let versions = || {
        namespace.kubectl("get sts,svc,pvc,cm,pdb -l !app.kubernetes.io/instance -o jsonpath={.items[*].metadata.resourceVersion}").unwrap()
    };
    let identities = || {
        let names = "service/rfrm-redis-cache service/rfrs-redis-cache service/rfs-redis-cache";
        [format!("{names} -o jsonpath={{..clusterIP}}"), "pvc -o jsonpath={.items[*].metadata.uid}".into()]
            .map(|it| namespace.kubectl(&format!("get {it}")).unwrap())
    };
    let (untouched, before) = (versions(), identities());
    let rehearsal = page.follow("Adopt").unwrap();
    assert!(
        rehearsal.contains("cut over from rfr-redis-cache-1") && rehearsal.contains("maxmemory 77777777"),
        "{rehearsal}"
    );
    let instance = namespace.add_instance("redis-cache", json!({})).unwrap();
    assert!(
        instance
            .wait_for_reason("Applied", "CannotApply")
            .unwrap()
            .contains("databases.spotahome.com/v1 owns it")
    );
    namespace.kubectl("delete redisfailovers.rolecall.dev redis-cache").unwrap();
    assert_eq!(versions(), untouched);
    expect_a_stop_while_the_operator_runs(&namespace, &page, &owner);

    let connect = connector(namespace.address("rfrm-redis-cache").unwrap(), PASSWORD, WAIT_TIMEOUT);
    let writers = [
        Writer::start("kept", Duration::from_millis(5), connect.clone()),
        Writer::start_on_new_connections("new", Duration::from_millis(50), connect),
    ];
    let first =
        Process::start(&mut page.command("rolecall adopt redis-cache --settle 0s"), &page.file("log"))
            .unwrap();
    until("a replica to be replaced", || Ok(first.log().contains("replacing rfr-redis-cache-0")));
    drop(first);
    eprintln!("{}", page.follow("Adopt").unwrap());
    page.follow("Adopt").unwrap();

    instance.wait_until_ready().unwrap();
    until("the old Sentinels to go", || {
        Ok(namespace.list("pods -l app.kubernetes.io/component=sentinel")?.len() == 3)
    });
    expect_every_write(writers, &instance);
    assert_eq!(identities(), before);
    assert_eq!(
        ["maxmemory", "maxmemory-policy", "tcp-keepalive"].map(|key| setting(&instance, 1, key)),
        ["77777777", "volatile-lfu", "0"]
    );
    assert_eq!(instance.member(1).unwrap().info("redis_version").unwrap(), "6.2.6");
    assert_eq!(
        ask_sentinel(&mut Client::connect(instance.address("rfs").unwrap()).unwrap()).unwrap(),
        instance.address("rfr0").unwrap()
    );
    let left = namespace
        .kubectl("get pvc,svc,sts,deploy,cm,pdb -o jsonpath={..ownerReferences}{..deletionTimestamp}")
        .unwrap();
    assert!(!left.contains(owner["uid"].as_str().unwrap()) && !left.contains('Z'), "{left}");
    assert!(!namespace.kubectl("get cm -o jsonpath={.items[*].data}").unwrap().contains("requirepass"));
    let generation =
        || namespace.get("redisfailovers.rolecall.dev/redis-cache").unwrap()["metadata"]["generation"].take();
    let adopted = generation();
    page.run("kubectl apply -f redis-cache.yaml").unwrap();
    assert_eq!(generation(), adopted, "the printed manifest is the live one");
    command(&namespace, "switchover redis-cache").unwrap();

    assert!(page.run("rolecall adopt redis-cache").unwrap().contains("kind: RedisFailover"));
    let managers = namespace.kubectl("get service rfrm-redis-cache -o jsonpath={..manager}").unwrap();
    assert!(!managers.contains("kubectl"), "{managers}");

    (0..2).for_each(|_| _ = page.follow("Going back").unwrap());
    make_old_instance(&namespace);
    assert_eq!(master(&namespace, "rfrm-redis-cache").run(&["DBSIZE"]).unwrap(), "1002");
    assert!(page.untaken().is_empty());
}

fn attach_as_on_cozystack(namespace: &Namespace) {
    let mut page = page("how-to/attach", namespace);
    (0..3).for_each(|_| _ = page.follow("Cozystack").unwrap());
    assert_eq!(master(namespace, "front-master").run(&["GET", "key7"]).unwrap(), "7");
    let proxy = namespace.proxies("front").unwrap()[0]["metadata"]["name"].as_str().unwrap().to_owned();
    until("the Sentinels' word", || {
        Ok(namespace.fetch(&proxy, 9180, "/status")?.contains("3 of 3 Sentinels name it"))
    });
    let writes = rolecall_lab::lab(&format!("writes {}", namespace.name)).unwrap();
    assert!(!writes.contains("/pods/"), "labels that are right are left alone: {writes}");
    page.follow("Going back").unwrap();
}

fn expect_a_stop_while_the_operator_runs(namespace: &Namespace, page: &Page, owner: &Value) {
    let mut adopt =
        Process::start(&mut page.command("rolecall adopt redis-cache"), &page.file("stopped")).unwrap();
    until("the objects to be detached", || Ok(adopt.log().contains("detached the volumes")));
    namespace.patch("service/rfrm-redis-cache", &json!({"metadata": {"ownerReferences": [owner]}})).unwrap();
    until("it to stop", || Ok(adopt.exit_status().is_some_and(|status| !status.success())));
    assert!(
        adopt.log().contains("another controller still owns Service rfrm-redis-cache"),
        "{}",
        adopt.log()
    );
    until("our resource to go", || Ok(namespace.list("redisfailovers.rolecall.dev")?.is_empty()));
}
