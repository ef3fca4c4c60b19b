//! The status is never green while writes fail, and keeps a record of possible loss.

use rolecall_lab::{Instance, Namespace, eventually, lab};
use serde_json::{Value, json};

use crate::{command, fill, storage, until};

fn expect_event(namespace: &Namespace, reason: &str) {
    until(reason, || Ok(namespace.list("events")?.iter().any(|it| it["reason"] == reason)));
}

fn wait_for_change(instance: &Instance<'_>, count: usize) -> Value {
    let changes = || Ok(instance.status()?["masterChanges"].as_array().cloned().unwrap_or_default());
    until("the change of master", || changes().map(|all| all.len() >= count));
    instance.wait_until_ready().unwrap();
    let changes = changes().unwrap();
    assert_eq!(changes.len(), count, "{changes:?}");
    changes[0].clone()
}

#[test]
fn refused_writes_and_changes_of_master_are_reported() {
    let namespace = Namespace::new("history").unwrap();
    let redis = json!({"replicas": 2, "storage": storage("100Mi"), "customConfig": ["appendonly yes"]});
    let instance = namespace.ready_instance(json!({"redis": redis})).unwrap();
    fill(&instance, 1);
    for (setting, value, reason) in
        [("min-replicas-to-write", "2", "NotEnoughReplicas"), ("maxmemory", "1", "MemoryFull")]
    {
        let set = |value| instance.client().unwrap().run(&["CONFIG", "SET", setting, value]).unwrap();
        set(value);
        instance.wait_for_reason("Available", reason).unwrap();
        command(&namespace, "status cache").unwrap_err();
        expect_event(&namespace, reason);
        set("0");
        instance.wait_until_ready().unwrap();
    }

    command(&namespace, "switchover cache").unwrap();
    let change = wait_for_change(&instance, 1);
    assert!(change["cause"] == "Requested" && change["writesMayBeLost"] == false, "{change}");
    namespace.delete_pods("-l app.kubernetes.io/component=redis").unwrap();
    let change = wait_for_change(&instance, 2);
    assert!(change["cause"] == "AllPodsRestarted" && change["writesMayBeLost"] == false, "{change}");
    assert!(namespace.list("events").unwrap().iter().all(|it| it["reason"] != "WritesMayBeLost"));

    let master = instance.master().unwrap();
    instance.killer(master).unwrap()().unwrap();
    until("the failover", || {
        assert_ne!(instance.status()?["sentinels"], "0/3");
        Ok(instance.master()? != master)
    });
    let change = wait_for_change(&instance, 3);
    assert!(change["cause"] == "Crashed" && change["writesMayBeLost"] == true, "{change}");
    assert!(change["lostSince"].as_str().unwrap() < change["at"].as_str().unwrap(), "{change}");
    expect_event(&namespace, "WritesMayBeLost");
    assert!(command(&namespace, "status cache").unwrap().contains("Crashed"));

    // No maxmemory covers a script's own memory, so the kernel kills the master at its limit of 512Mi.
    let gigabyte = "local text = 'x' for i = 1, 30 do text = text .. text end";
    let mut master = instance.member(instance.master().unwrap()).unwrap();
    master.run(&["EVAL", gigabyte, "0"]).unwrap_err();
    let change = wait_for_change(&instance, 4);
    assert!(change["cause"] == "OOMKilled" && change["writesMayBeLost"] == true, "{change}");
}

#[test]
fn required_durability_without_a_replica_is_not_green_until_it_is_lowered() {
    let namespace = Namespace::new("required").unwrap();
    let instance =
        namespace.ready_instance(json!({"durability": "Required", "redis": {"replicas": 2}})).unwrap();
    let mut client = instance.client().unwrap();
    assert_eq!(client.run(&["INCR", "k"]).unwrap(), "1");

    let other = 1 - instance.master().unwrap();
    let wait_for_durability = |mode: &str, replicas: &[String], alone: bool| {
        let expected = json!({"mode": mode, "inSyncReplicas": replicas, "alone": alone});
        until("the status to show that durability", || Ok(instance.status()?["durability"] == expected));
    };
    wait_for_durability("Required", &[instance.pod(other)], false);

    let replica = instance.network(other).unwrap();
    replica.hear_nothing().unwrap();
    let message = instance.wait_for_reason("Available", "NotEnoughReplicas").unwrap();
    assert!(message.contains("durability is Required"), "{message}");
    wait_for_durability("Required", &[], false);
    command(&namespace, "status cache").unwrap_err();
    assert_eq!(client.run(&["GET", "k"]).unwrap(), "1");

    client.send(&["INCR", "k"]).unwrap();
    instance.change(json!({"durability": "Preferred"})).unwrap();
    assert_eq!(client.next_text().unwrap(), "2");
    wait_for_durability("Preferred", &[], true);
    assert!(command(&namespace, "status cache").unwrap().contains("the master acknowledges writes alone"));
}

#[test]
fn a_mistyped_release_takes_nothing_down_and_an_uninstall_is_not_green() {
    let namespace = Namespace::new("release").unwrap();
    let values = json!({"replicas": 1, "instance": {"enabled": false}});
    namespace.install("one", &values).unwrap();
    let spec = json!({"redis": {"replicas": 1}, "sentinel": {"replicas": 1}});
    let instance = namespace.add_instance("cache", spec).unwrap();
    instance.wait_until_ready().unwrap();
    let annotate = |text: &str| namespace.kubectl(&format!("annotate --overwrite rf/cache {text}")).unwrap();
    let is_served_by = |release: &str| {
        let pod = namespace.proxies(release)?.pop().unwrap_or_default();
        let listed = namespace.kubectl("get endpointslice rfrm-cache -o jsonpath={..targetRef.name}")?;
        Ok(pod["metadata"]["name"] == listed && instance.client()?.run(&["INCR", "count"]).is_ok())
    };

    annotate(&format!("rolecall.dev/release={}/two-rolecall", namespace.name));
    assert!(instance.wait_for_reason("Degraded", "WaitingForRelease").unwrap().contains("two-rolecall"));
    assert!(!instance.wait_for_reason("Ready", "Ready").unwrap().contains("can fail over"));
    namespace.delete_pods("-l app.kubernetes.io/component=proxy").unwrap();
    until("the new proxy to serve", || is_served_by("one"));
    eventually("the status", || command(&namespace, "status cache")).unwrap();
    namespace.install("two", &values).unwrap();
    until("the move", || is_served_by("two"));
    instance.wait_for_reason("Degraded", "Sound").unwrap();

    namespace.kubectl("scale deployment two-rolecall --replicas 0").unwrap();
    assert!(instance.wait_for_reason("Available", "NotServed").unwrap().contains("last proxy has stopped"));
    namespace.kubectl("scale deployment two-rolecall --replicas 1").unwrap();
    instance.wait_until_ready().unwrap();

    namespace.helm("uninstall two").unwrap();
    until("the proxy to go", || Ok(namespace.list("pods -l app.kubernetes.io/instance=two")?.is_empty()));
    instance.wait_for_reason("Available", "NotServed").unwrap();
    for arguments in ["status cache", "status"] {
        command(&namespace, arguments).unwrap_err();
    }
}

fn smallest_instance(namespace: &Namespace) -> Instance<'_> {
    let spec = json!({"redis": {"replicas": 1}, "sentinel": {"replicas": 1}});
    namespace.install("cache", &json!({"replicas": 1, "instance": {"spec": spec}})).unwrap();
    let instance = namespace.instance("cache");
    instance.wait_until_ready().unwrap();
    instance
}

#[test]
fn a_mistyped_annotation_is_named() {
    let namespace = Namespace::new("mistakes").unwrap();
    let instance = smallest_instance(&namespace);
    namespace.kubectl("annotate rf/cache rolecall.dev/pasued=true rolecall.dev/promote=cache-0").unwrap();
    assert!(instance.wait_for_reason("Degraded", "BadAnnotation").unwrap().contains("rolecall.dev/paused"));
    expect_event(&namespace, "PromoteRefused");
}

#[test]
fn a_pod_that_a_quota_refuses_is_named() {
    let namespace = Namespace::new("quota").unwrap();
    let instance = smallest_instance(&namespace);
    // The lab may run no quota controller, so the test fills in the quota's status.
    namespace.kubectl("create quota few --hard pods=1").unwrap();
    let status = r#"{"status":{"hard":{"pods":"1"},"used":{"pods":"3"}}}"#;
    namespace.kubectl(&format!("patch quota few --subresource status --type merge -p {status}")).unwrap();
    instance.change(json!({"redis": {"replicas": 2}})).unwrap();
    assert!(instance.wait_for_reason("Degraded", "PodRefused").unwrap().contains("exceeded quota: few"));
}

#[test]
fn a_loss_is_reported_when_every_server_and_proxy_is_killed_at_once() {
    let namespace = Namespace::new("blackout").unwrap();
    let redis = json!({"replicas": 2, "storage": storage("100Mi"), "customConfig": ["appendonly yes"]});
    namespace.install("cache", &json!({"replicas": 1, "instance": {"spec": {"redis": redis}}})).unwrap();
    let instance = namespace.instance("cache");
    instance.wait_until_ready().unwrap();
    fill(&instance, 1);
    namespace.wait_for_renewal().unwrap();
    let proxy = &namespace.proxies("cache").unwrap()[0];
    let [node, uid] = [&proxy["spec"]["nodeName"], &proxy["metadata"]["uid"]].map(|it| it.as_str().unwrap());
    let killers = [1, 0].map(|ordinal| instance.killer(ordinal).unwrap());
    lab(&format!("kill {node} {uid} rolecall")).unwrap();
    killers.iter().for_each(|kill| _ = kill().unwrap());

    let change = wait_for_change(&instance, 1);
    assert!(change["cause"] == "AllPodsRestarted" && change["writesMayBeLost"] == true, "{change}");
    expect_event(&namespace, "WritesMayBeLost");
}

#[test]
fn ready_promises_no_failover_while_the_sentinels_are_pinned_to_one_node() {
    let namespace = Namespace::new("pinned").unwrap();
    let spec = json!({"sentinel": {"nodeSelector": {"kubernetes.io/hostname": "n1"}}});
    namespace.install("cache", &json!({"replicas": 1, "instance": {"spec": spec}})).unwrap();
    let instance = namespace.instance("cache");
    instance.wait_until_ready().unwrap();
    assert!(instance.wait_for_reason("Degraded", "Crowded").unwrap().contains("node n1"));
    assert!(!instance.wait_for_reason("Ready", "Ready").unwrap().contains("can fail over"));

    let has_considered_them =
        || Ok(lab(&format!("reads {}", namespace.name))?.contains("component%3Dsentinel"));
    until("the controller to look for a node", has_considered_them);
    namespace.wait_for_renewal().unwrap();
    assert!(!namespace.kubectl("get events").unwrap().contains("Spreading"), "no other node would take one");
}
