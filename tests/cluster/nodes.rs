//! Nodes that are drained, or that all lose power.

use std::collections::BTreeSet;
use std::time::Duration;

use rolecall_lab::{Fault, Namespace};
use rolecall_sandbox::{Client, WAIT_TIMEOUT, Writer};
use rolecall_testkit::ask_sentinel;
use serde_json::json;

use crate::clients::Clients;
use crate::{command, expect_filled, expect_nothing_lost, fill, storage, two_nodes_with_snapshots, until};

/// Uncordons the node when dropped.
struct Drain<'a>(&'a Namespace, String);

impl<'a> Drain<'a> {
    fn run(namespace: &'a Namespace, node: String) -> Self {
        let drain = Self(namespace, node);
        namespace.kubectl(&format!("drain {} --delete-emptydir-data --timeout 120s", drain.1)).unwrap();
        drain
    }
}

impl Drop for Drain<'_> {
    fn drop(&mut self) {
        let _ = self.0.kubectl(&format!("uncordon {}", self.1));
    }
}

#[test]
fn a_drain_hands_over_and_finishes_with_one_two_and_three_replicas() {
    let namespace = Namespace::alone("drain").unwrap();
    let three = namespace.ready_instance(json!({})).unwrap();
    let node = three.node_of(&three.pod(0)).unwrap();
    let term =
        json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
    let affinity = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": term}]}});
    let [one, two] = [("one", 1), ("two", 2)].map(|(name, replicas)| {
        namespace
            .add_instance(
                name,
                json!({"redis": {"replicas": replicas, "affinity": affinity, "storage": {"emptyDir": {}}}, "sentinel": {"replicas": 1}}),
            )
            .unwrap()
    });
    for instance in [&one, &two] {
        instance.wait_until_ready().unwrap();
        assert_eq!(instance.node_of(&instance.pod(0)).unwrap(), node);
    }
    assert_eq!(two.node_of(&two.pod(1)).unwrap(), node, "the second eviction would not have to wait");
    let clients =
        [&two, &three].map(|it| (it, Clients::start(it, |proxy| proxy["spec"]["nodeName"] != node)));

    let drain = Drain::run(&namespace, node);
    for instance in [&one, &two] {
        instance.wait_until_ready().unwrap();
    }
    assert_ne!(three.master().unwrap(), 0);

    let message = three.wait_for_reason("Degraded", "MemberLost").unwrap();
    assert!(message.starts_with("rfr-cache-0: no node that can mount its volume takes it"), "{message}");
    // With kubectl alone.
    namespace.kubectl("annotate rf cache rolecall.dev/replace=rfr-cache-0").unwrap();
    three.wait_until_ready().unwrap();
    drop(drain);

    let master = three.master().unwrap();
    three.evict(master).unwrap();
    until("another master", || Ok(three.master()? != master));
    clients.into_iter().for_each(|(instance, clients)| clients.finish(instance));
    for (pod, reason) in [
        ("rfr-two-0", "answers, so it is not lost"),
        ("rfr-two-7", "no such pod"),
        ("two", "no Redis or Sentinel pod"),
    ] {
        let refusal = command(&namespace, &format!("replace {pod}")).unwrap_err().to_string();
        assert!(refusal.contains(reason), "{refusal}");
    }
}

#[test]
fn sentinels_and_proxies_spread_out_again_once_a_drained_node_is_back() {
    let namespace = Namespace::alone("spread").unwrap();
    let instance = namespace.ready_instance(json!({"redis": {"storage": {"emptyDir": {}}}})).unwrap();
    let nodes_of = |component: &str| {
        let pods = namespace.list(&format!("pods -l app.kubernetes.io/component={component}"))?;
        let ready = pods.iter().filter(|pod| rolecall_lab::expect_ready(pod).is_ok());
        anyhow::Ok(ready.map(|pod| pod["spec"]["nodeName"].to_string()).collect::<BTreeSet<_>>().len())
    };
    let drain = Drain::run(&namespace, "n2".into());
    instance.wait_until_ready().unwrap();
    assert_eq!(["sentinel", "proxy"].map(|it| nodes_of(it).unwrap()), [2, 2]);
    let connect = instance.connector("rfrm", WAIT_TIMEOUT).unwrap();
    let writer = Writer::start_on_new_connections("ledger", Duration::from_millis(50), connect);

    drop(drain);
    until("each to be on three nodes", || Ok([nodes_of("sentinel")?, nodes_of("proxy")?] == [3, 3]));
    instance.wait_until_ready().unwrap();
    instance.wait_for_reason("Degraded", "Sound").unwrap();
    assert_eq!(writer.so_far().first_failure, None);
    expect_nothing_lost(writer, &instance);
}

#[test]
fn after_all_nodes_lose_power_the_best_snapshot_or_log_wins_though_it_starts_last() {
    let namespace = Namespace::alone("dark").unwrap();
    let snapshots = namespace.ready_instance(two_nodes_with_snapshots()).unwrap();
    let redis = json!({"storage": storage("1Gi"), "customConfig": ["appendonly yes", "appendfsync always", "save \"\""]});
    let logs = namespace.add_instance("logs", json!({"redis": redis})).unwrap();
    logs.wait_until_ready().unwrap();
    let last = snapshots.node_of(&snapshots.pod(1)).unwrap();
    let on_last = (0..3).find(|ordinal| logs.node_of(&logs.pod(*ordinal)).unwrap() == last).unwrap();
    if on_last != 0 {
        command(&namespace, &format!("switchover logs --to {}", logs.pod(on_last))).unwrap();
    }
    // Only the pods on the last node have the data.
    snapshots.client().unwrap().run(&["SET", "older", "data"]).unwrap();
    snapshots.member(0).unwrap().run(&["SAVE"]).unwrap();
    fill(&snapshots, 1);
    snapshots.member(1).unwrap().run(&["SAVE"]).unwrap();
    until("the status", || Ok(logs.master()? == on_last));
    logs.wait_until_ready().unwrap();
    for words in [&["ACL", "SETUSER", "rolecall-replica", "off"][..], &["CLIENT", "KILL", "TYPE", "replica"]]
    {
        logs.member(on_last).unwrap().run(words).unwrap();
    }
    fill(&logs, 0);

    let others: Vec<_> = ["n1", "n2", "n3"].into_iter().filter(|node| *node != last).collect();
    others.iter().for_each(|node| _ = rolecall_lab::lab(&format!("cut {node}")).unwrap());
    let slow = Fault::power_off(&last, || ()).unwrap();
    drop(others.iter().map(|node| Fault::power_off(node, || ()).unwrap()).collect::<Vec<_>>());
    for instance in [&snapshots, &logs] {
        assert!(
            instance
                .wait_for_reason("Available", "WaitingForPods")
                .unwrap()
                .contains("rolecall.dev/promote=POD")
        );
    }
    // With no master, nobody has told the Sentinels anything since their nodes started.
    for ordinal in (0..3).filter(|it| logs.node_of(&format!("rfs-logs-{it}")).unwrap() != last) {
        let mut sentinel = Client::connect(logs.address(&format!("rfs{ordinal}")).unwrap()).unwrap();
        assert_eq!(ask_sentinel(&mut sentinel).unwrap(), logs.address(&format!("rfr{on_last}")).unwrap());
    }
    drop(slow);
    for instance in [&snapshots, &logs] {
        instance.wait_until_ready().unwrap();
        expect_filled(instance);
    }
}
