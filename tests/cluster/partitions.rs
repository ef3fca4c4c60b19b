//! Pods that run on, but cannot all reach each other.

use std::time::{Duration, Instant};

use rolecall_lab::{Fault, Instance, Namespace, PodNetwork, lab};
use rolecall_sandbox::{WAIT_TIMEOUT, Writer, wait_for};
use serde_json::{Value, json};

use crate::{expect_nothing_lost, two_nodes, until, wait_for_writes};

const PAUSE: Duration = Duration::from_millis(10);
/// Several times as long as a proxy takes to withdraw a silent peer.
const CALM: Duration = Duration::from_secs(5);
const DOWN_AFTER: Duration = Duration::from_secs(5);

#[test]
fn estranged_proxies_keep_the_services_whole_and_a_minority_stops_before_the_promotion() {
    let namespace = Namespace::alone("partition").unwrap();
    let instance = namespace.ready_instance(two_nodes()).unwrap();
    estrange_the_proxies(&instance);
    cut_off_the_master_with_a_proxy(&instance, "Preferred");
    instance.change(json!({"durability": "Async"})).unwrap();
    cut_off_the_master_with_a_proxy(&instance, "Async");
}

fn estrange_the_proxies(instance: &Instance<'_>) {
    let (namespace, proxies) = (instance.namespace, instance.namespace.proxies("cache").unwrap());
    let listed = |service: &str| namespace.ready_endpoints(&format!("{service}-cache")).unwrap().len();
    let writes =
        || lab(&format!("writes {}", namespace.name)).unwrap().matches("/endpointslices/rfrm-cache").count();
    until("every proxy to be listed", || Ok(listed("rfrm") == 3));
    let writer =
        Writer::start_on_new_connections("new", 5 * PAUSE, instance.connector("rfrm", WAIT_TIMEOUT).unwrap());
    let addresses: Vec<_> = proxies.iter().map(|pod| pod["status"]["podIP"].as_str().unwrap()).collect();
    let networks: Vec<_> = proxies.iter().map(|pod| PodNetwork::of_proxy(pod).unwrap()).collect();
    let before = writes();
    networks.iter().for_each(|network| network.ignore(&addresses).unwrap());

    let (mut count, mut changed_at) = (before, Instant::now());
    until("the slices to change, and then to rest", || {
        assert!(listed("rfrm") > 0 && listed("rfrs") > 0, "a slice is empty");
        if std::mem::replace(&mut count, writes()) != count {
            changed_at = Instant::now();
        }
        Ok(count > before && changed_at.elapsed() > CALM)
    });
    eprintln!("estranged proxies asked for {} writes of one slice", count - before);
    assert_eq!([listed("rfrm"), listed("rfrs")], [3, 3]);
    assert_eq!(writer.so_far().first_failure, None);
    expect_nothing_lost(writer, instance);
    networks.iter().for_each(|network| network.ignore(&[]).unwrap());
}

fn cut_off_the_master_with_a_proxy(instance: &Instance<'_>, durability: &str) {
    let master = instance.master().unwrap();
    let node = instance.node_of(&instance.pod(master)).unwrap();
    let proxies = instance.namespace.proxies("cache").unwrap();
    let proxy = proxies.iter().find(|pod| pod["spec"]["nodeName"] == json!(node)).unwrap();
    until("that durability to be in force", || {
        let answer =
            instance.namespace.fetch(proxy["metadata"]["name"].as_str().unwrap(), 9180, "/status")?;
        let status: Value = serde_json::from_str(answer.split_once("\r\n\r\n").unwrap_or_default().1)?;
        let it = &status["instances"][format!("{}/cache", instance.namespace.name)]["clients"]["durability"];
        Ok(it["mode"] == durability && it["is_alone"] == false)
    });
    let [minority, majority] = ["minority", "majority"].map(|side| format!("{side}-{durability}"));
    let minority = Writer::start(&minority, PAUSE, instance.connector_beside(proxy, WAIT_TIMEOUT).unwrap());
    let majority =
        Writer::start(&majority, PAUSE, instance.connector("rfrm", Duration::from_secs(1)).unwrap());
    let replica = instance.connector(&format!("rfr{}", 1 - master), WAIT_TIMEOUT).unwrap();
    [&minority, &majority].into_iter().for_each(wait_for_writes);

    let partition = Fault::partition(&node).unwrap();
    let cut_at = Instant::now();
    let is_promoted = || replica().and_then(|mut it| it.info("role")).is_ok_and(|role| role == "master");
    let promoted_at = wait_for("the promotion", || is_promoted().then(Instant::now)).unwrap();
    wait_for_writes(&majority);
    let last = minority.so_far().acknowledged().map(|write| write.started).max().unwrap();
    eprintln!(
        "{durability}: the minority wrote for {:.2?}; promotion after {:.2?}",
        last - cut_at,
        promoted_at - cut_at
    );
    assert!(last < promoted_at && last - cut_at <= DOWN_AFTER);

    drop(partition);
    wait_for_writes(&minority);
    until("the status to show the failover", || Ok(instance.master()? != master));
    instance.wait_until_ready().unwrap();
    for (writer, safe_after) in [(minority, last), (majority, cut_at)] {
        let audit = writer.finish().audit(&mut instance.client().unwrap()).unwrap();
        let late: Vec<_> = audit.lost.iter().filter(|write| write.started > safe_after).collect();
        assert!(audit.doubled == 0 && late.is_empty(), "{} doubled; lost: {late:?}", audit.doubled);
        assert!(durability == "Async" || audit.lost.is_empty(), "{audit:?}");
    }
    assert_eq!(cut_at < last, durability == "Async", "the minority's last acknowledged write");
}
