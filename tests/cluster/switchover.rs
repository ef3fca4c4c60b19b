//! Switchovers through the resource, seen by clients of every proxy.

use rolecall_lab::{Namespace, eventually};
use serde_json::json;

use crate::clients::Clients;
use crate::{command, load, soak, two_nodes, until};

#[test]
fn the_command_and_kubectl_alone_switch_over_unnoticed() {
    // The load takes what the machine has, and a starved proxy or replica rightly makes a switchover refuse.
    let namespace = Namespace::alone("switch").unwrap();
    let instance = namespace.ready_instance(json!({})).unwrap();
    let load = load(&instance);
    let expect_master = |ordinal| {
        load.wait_for_progress().unwrap();
        eprintln!("longest stall: {:.0?}", load.take_longest_stall());
        until("the status and the labels", || {
            Ok(instance.master()? == ordinal && instance.labelled_masters()? == instance.pod(ordinal))
        });
        instance.wait_until_ready().unwrap();
    };

    let printed = command(&namespace, "switchover cache --to rfr-cache-2").unwrap();
    eprintln!("{printed}");
    assert!(printed.contains("proxies that take part: 3") && printed.contains("The master is rfr-cache-2."));
    expect_master(2);

    // As on a pod that an earlier release started.
    let earlier =
        ["ACL", "SETUSER", "rolecall-admin", "-failover", "-replconf", "-client|list", "-script|load"];
    (0..3).for_each(|ordinal| _ = instance.member(ordinal).unwrap().run(&earlier).unwrap());
    let refusal = command(&namespace, "switchover cache").unwrap_err().to_string();
    assert!(refusal.contains("on rfr-cache-2, the user may not run CLIENT"), "{refusal}");
    instance.change(json!({"redis": {"customConfig": ["slowlog-max-len 7"]}})).unwrap();
    until("the rights", || {
        Ok(instance.member(2)?.run(&["CONFIG", "GET", "slowlog-max-len"])?.ends_with('7'))
    });
    (0..3).for_each(|ordinal| _ = instance.member(ordinal).unwrap().run(&["ACL", "LOG", "RESET"]).unwrap());

    for ordinal in [0, 1] {
        namespace.kubectl(&format!("annotate rf cache rolecall.dev/switchover=rfr-cache-{ordinal}")).unwrap();
        expect_master(ordinal);
        let done = eventually("the result", || {
            let status = instance.status()?["switchover"].take();
            anyhow::ensure!(
                status["phase"] == "Succeeded" && status["to"] == instance.pod(ordinal),
                "{status}"
            );
            Ok(status)
        });
        assert_eq!(done.unwrap()["warnings"], json!([]));
    }
    let id = instance.status().unwrap()["switchover"]["id"].take();
    let again = json!({"rolecall.dev/switchover": "any", "rolecall.dev/switchover-id": id});
    namespace.patch("rf/cache", &json!({"metadata": {"annotations": again}})).unwrap();
    until("the repeat to be dropped", || {
        Ok(namespace.field("rf/cache", "/metadata/annotations/rolecall.dev~1switchover").is_err())
    });
    assert_eq!(instance.status().unwrap()["switchover"]["to"], "rfr-cache-1");
    assert!(namespace.kubectl("get events").unwrap().contains("rfr-cache-0 handed over to rfr-cache-1"));

    for (arguments, reason) in [
        ("cache --to rfr-cache-1", "is the master already. Nothing was changed"),
        ("cache --to rfr-cache-7", "no such Redis pod"),
        ("nothing", "cannot read the RedisFailover nothing"),
        ("cache --context nowhere", "cannot use the kubeconfig"),
    ] {
        let refusal = command(&namespace, &format!("switchover {arguments}")).unwrap_err().to_string();
        assert!(refusal.contains(reason), "{refusal}");
    }
    load.wait_for_progress().unwrap();
    for ordinal in 0..3 {
        assert_eq!(instance.member(ordinal).unwrap().run(&["ACL", "LOG"]).unwrap(), "", "a right is lacking");
    }
    assert!(!namespace.proxy_logs().unwrap().contains("forget its master"), "healing got in the way");

    let abandoned = json!({"status": {"switchover": {"id": "left", "phase": "Running"}}});
    namespace.patch("rf/cache --subresource status", &abandoned).unwrap();
    until("the leader to close it", || Ok(instance.status()?["switchover"]["phase"] == "Interrupted"));
}

#[test]
fn a_series_by_request_deletion_eviction_and_scaling_goes_unnoticed() {
    let namespace = Namespace::long("series").unwrap();
    let instance = namespace.ready_instance(two_nodes()).unwrap();
    let clients = Clients::start(&instance, |_| true);
    for round in 0..soak(3, 51) as usize {
        let master = round % 2;
        match round % 3 {
            0 => _ = command(&namespace, "switchover cache").unwrap(),
            1 => namespace.delete_pods(&instance.pod(master)).unwrap(),
            _ => _ = instance.evict(master).unwrap(),
        }
        until("the other pod to be master", || Ok(instance.master()? != master));
        instance.wait_until_ready().unwrap();
        clients.expect_unharmed(&format!("round {round}"));
    }
    // The highest ordinal is master now, and its volume outlives it.
    for replicas in [1, 2] {
        instance.change(json!({"redis": {"replicas": replicas}})).unwrap();
        instance.wait_until_ready().unwrap();
        assert_eq!(instance.master().unwrap(), 0);
        clients.expect_unharmed("scaling");
    }
    clients.finish(&instance);
}
