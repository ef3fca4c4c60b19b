//! However the master is lost, and whatever the Sentinels have been through, writes resume in time.

use std::io::Read;
use std::net::SocketAddr;
use std::time::Duration;

use rolecall_lab::{Instance, Namespace, PodNetwork};
use serde_json::json;

use crate::{command, expect_filled, expect_timely_failover, fill, sentinel, two_nodes, until};

#[test]
fn failover_is_on_time_without_dns_behind_a_sidecar_and_whatever_becomes_of_the_masters_pod() {
    // Neighbours can starve the Sentinels or the replica during an election, and the next is 20 s later.
    let namespace = Namespace::alone("deadlines").unwrap();
    let mut spec = two_nodes();
    // The lab's nodes have no resolver.
    spec["redis"]["dnsPolicy"] = "Default".into();
    spec["sentinel"] = json!({"dnsPolicy": "Default"});
    let instance = namespace.ready_instance(spec).unwrap();
    fill(&instance, 1);
    replace_add_and_remove_sentinels(&instance);
    for master in [0, 1] {
        hold_in_pending(&instance, master);
        instance.wait_until_ready().unwrap();
    }

    let sentinels = namespace.list("pods -l app.kubernetes.io/component=sentinel").unwrap();
    let proxies = namespace.proxies("cache").unwrap();
    for network in
        sentinels.iter().map(PodNetwork::of_sentinel).chain(proxies.iter().map(PodNetwork::of_proxy))
    {
        network.unwrap().lose_lookups().unwrap();
    }
    reconnect_late_and_behind_a_sidecar(&instance);
    let kill = instance.killer(0).unwrap();
    expect_timely_failover(&instance, "killed", || _ = kill().unwrap());
    expect_master(&instance, 1);
    for master in [1, 0] {
        instance.wait_until_ready().unwrap();
        hold_in_terminating(&instance, master);
    }
    instance.wait_until_ready().unwrap();
    cut_off_from_all_but_the_proxies(&instance, 1);

    let logs = namespace.kubectl("logs -l app.kubernetes.io/component=sentinel --tail -1").unwrap();
    assert!(logs.contains("+switch-master") && !logs.contains("+tilt"), "{logs}");
    assert!(!namespace.kubectl("get events").unwrap().contains("since Sentinel could not"));
    expect_filled(&instance);
}

#[track_caller]
fn expect_master(instance: &Instance<'_>, ordinal: usize) {
    until("one master label", || Ok(instance.labelled_masters()? == instance.pod(ordinal)));
    until("the status", || Ok(instance.master()? == ordinal));
}

fn replace_add_and_remove_sentinels(instance: &Instance<'_>) {
    let (namespace, sentinels) = (instance.namespace, "-l app.kubernetes.io/component=sentinel");
    for _ in 0..5 {
        namespace.delete_pods(sentinels).unwrap();
        until("new Sentinels", || {
            (0..3).try_for_each(|it| {
                namespace.field(&format!("pod/rfs-cache-{it}"), "/status/podIP").map(drop)
            })?;
            Ok(true)
        });
    }
    assert!(instance.wait_for_reason("Degraded", "PodChurn").unwrap().contains("replaced rfs-cache-"));
    for replicas in [5, 3] {
        instance.change(json!({"sentinel": {"replicas": replicas}})).unwrap();
        instance.wait_until_ready().unwrap();
    }
    instance.wait_for_reason("Degraded", "Sound").unwrap();
    for ordinal in 0..3 {
        until("two known peers", || {
            let master = sentinel(instance, ordinal)?.run(&["SENTINEL", "MASTER", "mymaster"])?;
            Ok(master.contains("num-slaves 1 num-other-sentinels 2 quorum 2"))
        });
    }
}

/// The master must still list its replica at an address that others can reach.
fn reconnect_late_and_behind_a_sidecar(instance: &Instance<'_>) {
    let [masters, replicas] = [0, 1].map(|ordinal| instance.network(ordinal).unwrap());
    let sidecar = masters.hide_sources().unwrap();
    replicas.hear_nothing().unwrap();
    instance.killer(1).unwrap()().unwrap();
    until("the replica to start with no network", || {
        let log = instance.namespace.kubectl("logs rfr-cache-1 -c redis")?;
        Ok(log.contains("Ready to accept connections") && !log.contains("Finished with success"))
    });
    replicas.ignore(&[]).unwrap();

    let mut master = instance.member(0).unwrap();
    until("a replica whose address is hidden", || {
        let replicas = master.run(&["CLIENT", "LIST", "TYPE", "replica"])?;
        let mut sources = replicas.split(' ').filter_map(|field| field.strip_prefix("addr="));
        Ok(sources.any(|source| source.parse().is_ok_and(|it: SocketAddr| it.ip() == sidecar)))
    });
    instance.wait_until_ready().unwrap();
    let announced = instance.address("rfr1").unwrap().ip();
    assert!(master.info("slave0").unwrap().starts_with(&format!("ip={announced},")));
    let known = sentinel(instance, 0).unwrap().run(&["SENTINEL", "REPLICAS", "mymaster"]).unwrap();
    assert!(known.contains(&format!(" ip {announced} ")), "{known}");
    fill(instance, 1);
}

/// Its name leaves DNS too.
fn hold_in_pending(instance: &Instance<'_>, master: usize) {
    let (namespace, pod, kill) = (instance.namespace, instance.pod(master), instance.killer(master).unwrap());
    // While it is paused, the template stays as we change it.
    command(namespace, "pause cache").unwrap();
    instance.wait_for_reason("Applied", "Paused").unwrap();
    let place = |selector| json!({"spec": {"template": {"spec": {"nodeSelector": selector}}}});
    namespace.patch("statefulset/rfr-cache", &place(json!({"no": "where"}))).unwrap();
    expect_timely_failover(instance, "Pending", || {
        kill().unwrap();
        namespace.kubectl(&format!("delete pod {pod} --force")).unwrap();
    });
    expect_master(instance, 1 - master);
    assert_eq!(namespace.field(&format!("pod/{pod}"), "/status/phase").unwrap(), "Pending");
    namespace.patch("statefulset/rfr-cache", &place(json!(null))).unwrap();
    namespace.delete_pods(&pod).unwrap();
    command(namespace, "resume cache").unwrap();
}

fn hold_in_terminating(instance: &Instance<'_>, master: usize) {
    let (namespace, kill) = (instance.namespace, instance.killer(master).unwrap());
    let pod = format!("pod/{}", instance.pod(master));
    let hold = |finalizers| namespace.patch(&pod, &json!({"metadata": {"finalizers": finalizers}})).unwrap();
    hold(json!(["example.com/hold"]));
    expect_timely_failover(instance, "Terminating", || {
        kill().unwrap();
        namespace.kubectl(&format!("delete {pod} --wait=false")).unwrap();
    });
    expect_master(instance, 1 - master);
    namespace.field(&pod, "/metadata/deletionTimestamp").unwrap();
    hold(json!(null));
}

fn cut_off_from_all_but_the_proxies(instance: &Instance<'_>, master: usize) {
    let (mut subscriber, mut listener) = (instance.client().unwrap(), sentinel(instance, 0).unwrap());
    subscriber.run(&["SUBSCRIBE", "news"]).unwrap();
    listener.run(&["SUBSCRIBE", "+switch-master"]).unwrap();
    let network = instance.cut_off_from_members(master).unwrap();
    listener.next_text().unwrap();
    subscriber.stream.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
    assert_eq!(subscriber.stream.read(&mut [0]).expect("it is open a second after the switch"), 0);
    assert_eq!(instance.member(master).unwrap().info("role").unwrap(), "master", "it knew better");
    expect_master(instance, 1 - master);
    network.ignore(&[]).unwrap();
}
