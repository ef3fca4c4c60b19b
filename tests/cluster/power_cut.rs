//! The master's node loses power.

use std::time::Duration;

use anyhow::ensure;
use rolecall_lab::power_cut::{CLIENT_TIMEOUT, Outcome, PowerCut};
use rolecall_lab::{Instance, Namespace, eventually};
use rolecall_sandbox::{Client, WAIT_TIMEOUT};
use serde_json::json;

use crate::{FAILOVER_LIMIT, two_nodes, until};

#[test]
fn the_plain_address_survives_whichever_ordinal_dies() {
    let namespace = Namespace::alone("power").unwrap();
    let instance = namespace.ready_instance(two_nodes()).unwrap();

    // The first time its pod is replaced, and the second time only restarted.
    for (ordinal, until_terminating) in [(0, true), (1, false)] {
        assert_eq!(instance.master().unwrap(), ordinal);
        cut_power(&instance, until_terminating);
        instance.wait_until_ready().unwrap();
        let mut old_master = instance.member(ordinal).unwrap();
        assert_eq!(old_master.info("master_link_status").unwrap(), "up");
        assert_eq!(old_master.run(&["GET", "cuts"]).unwrap(), (ordinal + 1).to_string());
        // The cause is vague until Kubernetes has noticed the loss, or the node is back.
        eventually("the history to blame the node", || {
            let change = instance.status()?["masterChanges"][0].take();
            let is_right = change["from"] == instance.pod(ordinal) && change["writesMayBeLost"] == true;
            ensure!(is_right && change["cause"] == "NodeLost", "{change}");
            Ok(())
        })
        .unwrap();
    }
}

pub fn cut_power(instance: &Instance<'_>, until_terminating: bool) {
    let selector = json!({"app.kubernetes.io/name": "cache", "redisfailovers-role": "master"});
    let spec = json!({"selector": selector, "ports": [{"port": 6379, "targetPort": "redis"}]});
    instance.namespace.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "labelled-cache"}, "spec": spec})).unwrap();
    let mut cut = PowerCut::prepare(instance).unwrap();
    cut.add_clients("rolecall", instance.connector("rfrm", CLIENT_TIMEOUT).unwrap());
    cut.add_sentinel_aware_clients().unwrap();
    let (address, password) = (instance.address("rfrm").unwrap(), instance.password().unwrap().unwrap());
    let tls = instance.tls().unwrap();
    cut.add_new_connections("patient", move || {
        let client = Client::connect_within(address, Duration::from_secs(1))?;
        client.stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
        client.secure(tls.as_ref())?.log_in(Some(password.as_bytes()))
    });
    let node = cut.node.clone();

    let outage = cut.cut().unwrap();
    assert!(outage.labels_after < Duration::from_secs(3), "the labels took {:?}", outage.labels_after);
    let by_label = instance.connector("labelled", Duration::from_secs(1)).unwrap();
    until("the Service that selects by label", || Ok(by_label()?.run(&["DEL", "probe"]).is_ok()));
    // A write that the old master's disk lacks.
    eventually("a connection", || instance.client()).unwrap().run(&["INCR", "cuts"]).unwrap();
    for service in ["rfrm", "rfrs", "rfs"] {
        let endpoints = instance.namespace.ready_endpoints(&format!("{service}-cache")).unwrap();
        assert!(
            endpoints.len() >= 2 && endpoints.iter().all(|endpoint| endpoint["nodeName"] != *node),
            "{endpoints:?}"
        );
    }
    instance.wait_for_reason("Ready", "ReplicaNotInSync").unwrap();
    if until_terminating {
        outage.wait_until_pod_is_terminating().unwrap();
    }
    let (labels_after, cut_at) = (outage.labels_after, outage.at);
    let [new, kept, sentinel_aware, _, patient] =
        <[Outcome; 5]>::try_from(outage.end().unwrap()).ok().unwrap();

    let summary = |it: &Outcome| {
        format!("{:.2?}, {} failed, {} late", it.outage(), it.ledger.failed(), it.late_failures().count())
    };
    let summary = format!(
        "rolecall: {}; Sentinel-aware: {}; labels: {labels_after:.2?}",
        summary(&new),
        summary(&sentinel_aware)
    );
    eprintln!("{summary}");
    assert!(new.outage() < FAILOVER_LIMIT, "{summary}");
    assert!(
        new.outage() <= sentinel_aware.outage() && new.ledger.failed() < sentinel_aware.ledger.failed(),
        "{summary}"
    );
    // A stale conntrack entry sends the first packet to the dead node, so only connecting can fail.
    assert!(
        new.late_failures().chain(kept.late_failures()).all(|write| write.connect_timed_out),
        "{summary}"
    );
    let after_the_cut = || patient.ledger.writes.iter().filter(|write| write.started > cut_at);
    assert!(
        after_the_cut().all(|write| write.acknowledged || write.connect_timed_out),
        "a held client failed"
    );
    assert!(after_the_cut().any(|write| write.acknowledged && write.ended - write.started > CLIENT_TIMEOUT));
    for outcome in [new, kept, patient] {
        assert_eq!((outcome.audit.lost.len(), outcome.audit.doubled), (0, 0));
    }
}
