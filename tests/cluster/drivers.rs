//! Whatever drives a switchover in Kubernetes is killed, before the promotion and after it.

use std::time::Duration;

use rolecall_lab::{Instance, Namespace, aim_at, eventually};
use rolecall_sandbox::{Client, Ledger, Writer, wait_for};
use serde_json::{Value, json};

use crate::{door, two_nodes, until, wait_for_writes};

const CALLS: [&str; 4] = ["prepare", "hold", "move", "release"];

#[test]
fn the_lease_holder_is_killed_in_a_switchover() {
    let namespace = Namespace::new("driver").unwrap();
    let instance = namespace.ready_instance(two_nodes()).unwrap();
    at_each_call(|call, id| {
        let old = instance.master().unwrap();
        let holder = namespace.field("lease/cache-rolecall", "/spec/holderIdentity").unwrap();
        let (leaders, others): (Vec<_>, Vec<_>) = namespace
            .proxies("cache")
            .unwrap()
            .into_iter()
            .partition(|pod| pod["metadata"]["name"] == holder);
        let request = json!({"rolecall.dev/switchover": "any", "rolecall.dev/switchover-id": id});
        let start =
            || _ = namespace.patch("rf/cache", &json!({"metadata": {"annotations": request}})).unwrap();
        let ledger = strike(&instance, &others[0], call, start, (&leaders[0], "rolecall run"))?;
        assert_eq!(ledger.first_failure, None, "{call}");
        assert_eq!(instance.master().unwrap() == old, call == "hold", "{call}");
        until("the status", || Ok(instance.status()?["switchover"]["phase"] == "Interrupted"));
        Some(())
    });
}

#[test]
fn the_masters_pre_stop_hook_is_killed_in_its_handover() {
    let namespace = Namespace::new("hook").unwrap();
    // After a split vote, Sentinel tries again within the hold timeout.
    let sentinel = json!({"customConfig": ["failover-timeout 2000"]});
    let instance = namespace.ready_instance(json!({"redis": {"replicas": 2}, "sentinel": sentinel})).unwrap();
    at_each_call(|call, _| {
        let name = instance.pod(instance.master().unwrap());
        let (pod, proxy) =
            (namespace.get(&format!("pod/{name}")).unwrap(), &namespace.proxies("cache").unwrap()[0]);
        let start = || _ = namespace.kubectl(&format!("delete pod {name} --wait=false")).unwrap();
        let ledger = strike(&instance, proxy, call, start, (&pod, "rolecall pod stop"))?;
        // With no hook the master stops as it is, and closes the one write that may be in flight.
        assert!(ledger.failed() <= usize::from(call == "hold"), "{call}: {}", ledger.failed());
        Some(())
    });
}

/// The last calls take milliseconds, so a round that comes too late for them is repeated.
fn at_each_call(mut round: impl FnMut(&str, String) -> Option<()>) {
    for call in ["hold", "move"] {
        (0..5).find_map(|attempt| round(call, format!("{call}-{attempt}"))).expect("it was always too late");
    }
}

/// Kills the driver once it has made that call, while a client writes through `proxy`, and checks the end.
fn strike(
    instance: &Instance<'_>,
    proxy: &Value,
    call: &str,
    start: impl FnOnce(),
    (pod, process): (&Value, &str),
) -> Option<Ledger> {
    let (address, password) = (door(instance, proxy).master, instance.password().unwrap());
    let connect = move || Client::connect(address)?.log_in(password.as_deref().map(str::as_bytes));
    let writer =
        Writer::start(&format!("ledger-{}", fastrand::u32(..)), Duration::from_millis(1), connect.clone());
    wait_for_writes(&writer);
    // It stretches the switchover to two seconds, which is time to take aim.
    let mut stuck = connect().unwrap();
    stuck.run(&["MULTI"]).unwrap();
    let mut master = instance.member(instance.master().unwrap()).unwrap();
    // The end of a switchover closes this connection.
    let mut reaches = |wanted: &str| {
        let Ok(names) = master.run(&["CLIENT", "LIST", "TYPE", "normal"]) else { return Some(None) };
        let driver = names.split(' ').find(|field| field.starts_with("name=rolecall-switchover-1,"));
        let made = driver.and_then(|name| name.split(',').nth(3));
        CALLS.into_iter().skip_while(|call| *call != wanted).find(|call| made == Some(call)).map(Some)
    };
    start();
    wait_for("the driver", || reaches("prepare")).unwrap();
    let kill = aim_at(pod["metadata"]["uid"].as_str().unwrap(), process).unwrap();
    let hit = rolecall_sandbox::poll(call, rolecall_sandbox::WAIT_TIMEOUT, Duration::ZERO, || reaches(call))
        .unwrap();
    if let Some(call) = hit {
        kill();
        eprintln!("{process}: killed in {call}");
    }

    // A master that is being deleted looks well for a moment yet.
    let name = format!("pod/{}", pod["metadata"]["name"].as_str().unwrap());
    until("the pod to be back", || {
        Ok(instance.namespace.get(&name)?["metadata"]["deletionTimestamp"].is_null())
    });
    wait_for_writes(&writer);
    until("one master and its replica", || {
        let master = instance.master()?;
        Ok(instance.member(master)?.info("master_failover_state")? == "no-failover"
            && instance.member(master)?.info("role")? == "master"
            && instance.member(1 - master)?.info("master_link_status")? == "up")
    });
    instance.wait_until_ready().unwrap();
    let ledger = writer.finish();
    // A proxy that was killed stays in the Service for a moment.
    let audit = ledger.audit(&mut eventually("a connection", || instance.client()).unwrap()).unwrap();
    assert_eq!((audit.lost.len(), audit.doubled), (0, 0), "{call}: {audit:?}");
    hit.map(|_| ledger)
}
