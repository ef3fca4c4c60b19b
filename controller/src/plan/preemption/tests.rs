//! Tests which pods may be evicted to make room for a master.

use rolecall_api::names::ROLE_LABEL;
use serde_json::{Value, json};

use super::*;

fn parse<T: serde::de::DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn container(name: &str, cpu: &str, memory: &str) -> Value {
    json!({"name": name, "resources": {"requests": {"cpu": cpu, "memory": memory}}})
}

fn pod(uid: &str, spec: Value) -> Value {
    json!({"metadata": {"uid": uid}, "spec": spec})
}

fn resized(uid: &str, asked: &str, admitted: &str, in_force: &str) -> Value {
    let mut pod = pod(uid, json!({"containers": [container("a", "0", asked)]}));
    pod["status"]["containerStatuses"] = json!([{
        "name": "a", "image": "", "imageID": "", "ready": true, "restartCount": 0,
        "allocatedResources": {"memory": admitted}, "resources": {"requests": {"memory": in_force}},
    }]);
    pod
}

#[test]
fn a_pod_counts_as_the_kubelet_counts_it() {
    let mut sidecar = container("s", "100m", "10");
    sidecar["restartPolicy"] = "Always".into();
    let spec = json!({
        "initContainers": [container("i", "450m", "1"), sidecar, container("j", "400m", "1")],
        "containers": [container("a", "0.1", "100"), container("b", "100m", "1k")],
        "overhead": {"cpu": "1m", "memory": "5"},
    });
    assert_eq!(load(&parse(pod("", spec))), [501, 1115]);
    // Deferred, growing and shrinking.
    let loads = [("9", "2", "2"), ("9", "9", "2"), ("2", "2", "9")]
        .map(|(a, b, c)| load(&parse(resized("", a, b, c)))[1]);
    assert_eq!(loads, [2, 9, 9]);
}

#[test]
fn the_shortfall_leaves_out_finished_and_leaving_pods_and_a_dimension_that_is_not_short() {
    let node = parse(json!({"status": {"allocatable": {"cpu": "2", "memory": "1000"}}}));
    let other = |uid| pod(uid, json!({"containers": [container("a", "1", "300")]}));
    let (master, mut finished, mut leaving) =
        (resized("master", "900", "100", "100"), other("finished"), other("leaving"));
    finished["status"]["phase"] = "Succeeded".into();
    leaving["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z".into();
    let on_node = [master.clone(), other("staying"), finished, leaving].map(parse);
    assert_eq!(shortfall(&node, &parse(master), &on_node), [0, 200]);
}

#[test]
fn a_replica_is_in_sync_only_if_its_pod_agrees_and_the_master_is_up() {
    let member = |ordinal: u8, role: &str, ready: &str| {
        let labels = json!({INSTANCE_LABEL: "cache", ROLE_LABEL: role});
        let metadata = json!({"namespace": "shop", "name": format!("rfr-cache-{ordinal}"), "labels": labels});
        parse::<Pod>(
            json!({"metadata": metadata, "status": {"conditions": [{"type": "Ready", "status": ready}]}}),
        )
    };
    let nodes = [0, 1, 2, 3].map(|it| json!({"name": format!("rfr-cache-{it}"), "role": if it == 0 { "master" } else { "replica" }, "inSync": it != 3}));
    let status = parse(json!({"master": "rfr-cache-0", "nodes": nodes}));
    let pods = [
        member(0, "master", "True"),
        member(1, "slave", "True"),
        member(2, "slave", "False"),
        member(3, "slave", "True"),
    ];
    assert_eq!(replicas_in_sync(&status, &pods).unwrap(), ["rfr-cache-1"]);
    assert_eq!(replicas_in_sync(&status, &pods[1..]), None);
    assert_eq!([0, 1].map(|it| instance_of_replica(&pods[it])), [None, Some(Key::example())]);
}

#[test]
fn only_a_volume_that_other_nodes_can_mount_lets_its_pod_go() {
    let with_rule = |key: &str| {
        let terms = json!([{"matchExpressions": [{"key": key, "operator": "In"}]}]);
        json!({"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}})
    };
    for (spec, pins) in [
        (json!({"nfs": {"server": "", "path": ""}}), false),
        (with_rule("topology.ebs.csi.aws.com/zone"), false),
        (with_rule("kubernetes.io/hostname"), true),
        (with_rule("topology.topolvm.io/node"), true),
        (json!({"hostPath": {"path": "/data"}}), true),
    ] {
        assert_eq!(pins_to_node(&parse(json!({"spec": spec}))), pins, "{spec}");
    }
}
