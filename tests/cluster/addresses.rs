//! A pod's Service is deleted, and its address may be given to another instance meanwhile.

use std::time::Duration;

use anyhow::ensure;
use rolecall_lab::{Instance, Namespace};
use rolecall_sandbox::{Client, WAIT_TIMEOUT};
use rolecall_testkit::ask_sentinel;
use serde_json::{Value, json};

use crate::{
    command, expect_filled, expect_nothing_lost, fill, lives, two_nodes, until, wait_for_writes, writer,
};

fn install(namespace: &Namespace, redis: u8, sentinels: u8) -> Instance<'_> {
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "same"}, "stringData": {"password": "same"}});
    namespace.apply(secret).unwrap();
    let spec = json!({"auth": {"secretPath": "same"}, "redis": {"replicas": redis}, "sentinel": {"replicas": sentinels, "customConfig": ["failover-timeout 3000"]}});
    namespace.install("cache", &json!({"replicas": 1, "instance": {"spec": spec}})).unwrap();
    namespace.instance("cache")
}

/// Deletes that Service, and gives its address to one in the heir's namespace.
fn take_address(namespace: &Namespace, name: &str, heir: &Namespace, selector: Value) {
    let left = namespace.get(&format!("service/{name}")).unwrap()["spec"].take();
    let spec = json!({"clusterIP": left["clusterIP"], "ports": left["ports"], "selector": selector});
    let heirs_name = format!("heir-{}", left["clusterIP"].as_str().unwrap().replace(['.', ':'], "-"));
    let service =
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": heirs_name}, "spec": spec});
    namespace.kubectl(&format!("delete service {name}")).unwrap();
    rolecall_lab::eventually("the address", || heir.apply(&service)).unwrap();
}

#[test]
fn deleted_services_get_their_addresses_back_and_servers_that_cannot_keep_their_roles() {
    let namespace = Namespace::long("moved").unwrap();
    let instance = namespace.ready_instance(two_nodes()).unwrap();
    let members = ["rfr0", "rfr1", "rfs0", "rfs1", "rfs2"];
    let addresses = || members.map(|member| instance.address(member).ok());
    let (known, before, writer) =
        (addresses(), lives(&namespace), writer(&instance, Duration::from_millis(10)));
    namespace.kubectl(&format!("delete services {}-cache", members.join("-cache "))).unwrap();
    until("the same addresses", || Ok(addresses() == known));
    wait_for_writes(&writer);
    assert_eq!(writer.so_far().first_failure, None);

    for ordinal in [1, 0] {
        command(&namespace, "pause cache").unwrap();
        instance.wait_for_reason("Applied", "Paused").unwrap();
        take_address(&namespace, &format!("rfr{ordinal}-cache"), &namespace, json!({"no": "pod"}));
        command(&namespace, "resume cache").unwrap();
        until("each Sentinel to know each server once, at its address", || {
            let [master, replica] = [instance.address("rfr0")?, instance.address("rfr1")?];
            for sentinel in &members[2..] {
                let mut sentinel = Client::connect(instance.address(sentinel)?)?;
                let replicas = sentinel.run(&["SENTINEL", "REPLICAS", "mymaster"])?;
                ensure!(ask_sentinel(&mut sentinel)? == master && replicas.matches(" ip ").count() == 1);
                ensure!(replicas.contains(&format!(" ip {} ", replica.ip())));
            }
            Ok(true)
        });
        instance.wait_until_ready().unwrap();
    }
    assert_eq!((instance.master().unwrap(), lives(&namespace)), (0, before));
    command(&namespace, "switchover cache").unwrap();
    until("the status", || Ok(instance.master()? == 1));
    instance.wait_until_ready().unwrap();
    expect_nothing_lost(writer, &instance);

    // Only the Sentinels know of this failover, and only by the address that the new master then loses.
    fill(&instance, 1);
    let scale =
        |to: u8| namespace.kubectl(&format!("scale deployment cache-rolecall --replicas {to}")).unwrap();
    scale(0);
    until("the controllers to end", || {
        Ok(!namespace.kubectl("get pods -o name")?.contains("cache-rolecall-"))
    });
    let (promoted, run_id) =
        (instance.address("rfr0").unwrap(), instance.member(0).unwrap().info("run_id").unwrap());
    instance.killer(1).unwrap()().unwrap();
    for sentinel in &members[2..] {
        until("Sentinel to hear from the new master", || {
            let mut sentinel = Client::connect(instance.address(sentinel)?)?;
            let known = sentinel.run(&["SENTINEL", "MASTER", "mymaster"])?;
            Ok(ask_sentinel(&mut sentinel)? == promoted && known.contains(&run_id))
        });
    }
    take_address(&namespace, "rfr0-cache", &namespace, json!({"no": "pod"}));
    scale(1);
    until("the status", || Ok(instance.master()? == 0));
    instance.wait_until_ready().unwrap();
    expect_filled(&instance);
}

#[test]
fn an_instance_of_the_same_name_and_password_takes_over_addresses_and_the_two_stay_apart() {
    let namespace = Namespace::new("ours").unwrap();
    let neighbour = namespace.neighbour("theirs").unwrap();
    let (ours, theirs) = (install(&namespace, 2, 3), install(&neighbour, 1, 1));
    [&ours, &theirs].iter().for_each(|instance| instance.wait_until_ready().unwrap());
    fill(&ours, 1);
    theirs.client().unwrap().run(&["SET", "whose", "theirs"]).unwrap();

    // Or the controller would make the Services again at once.
    command(&namespace, "pause cache").unwrap();
    ours.wait_for_reason("Applied", "Paused").unwrap();
    let (masters_address, kill) = (ours.address("rfr0").unwrap(), ours.killer(0).unwrap());
    for name in ["rfr0-cache", "rfs0-cache"] {
        let model = neighbour.get(&format!("service/{name}")).unwrap()["spec"]["selector"].take();
        take_address(&namespace, name, &neighbour, model);
    }
    until("their master to answer at the address of ours", || {
        Ok(crate::connector(masters_address, Some("same"), WAIT_TIMEOUT)()?.run(&["GET", "whose"])?
            == "theirs")
    });
    // Open connections would still lead to our own pods.
    kill().unwrap();
    namespace.delete_pods("rfs-cache-0").unwrap();
    until("our members to knock", || {
        let refusals = theirs.member(0)?.run(&["ACL", "LOG"])?;
        Ok(["rolecall-sentinel ", "rolecall-probe "].iter().all(|user| refusals.contains(user)))
    });
    expect_filled(&ours);
    expect_apart(&ours, &theirs);

    command(&namespace, "resume cache").unwrap();
    ours.wait_until_ready().unwrap();
    expect_filled(&ours);
    expect_apart(&ours, &theirs);
}

fn expect_apart(ours: &Instance<'_>, theirs: &Instance<'_>) {
    for service in ["rfrm", "rfrs"] {
        let mut client = ours.connector(service, WAIT_TIMEOUT).unwrap()().unwrap();
        assert_eq!(client.run(&["EXISTS", "whose"]).unwrap(), "0");
    }
    let mut master = theirs.client().unwrap();
    assert_eq!(["role", "sync_full"].map(|it| master.info(it).unwrap()), ["master", "0"]);
    assert_eq!(master.run(&["KEYS", "*"]).unwrap(), "whose");
    let mut sentinel = Client::connect(theirs.address("rfs0").unwrap()).unwrap();
    let known = sentinel.run(&["SENTINEL", "MASTER", "mymaster"]).unwrap();
    assert!(known.contains("num-slaves 0 num-other-sentinels 0 "), "{known}");
    assert_eq!(ask_sentinel(&mut sentinel).unwrap(), theirs.address("rfr0").unwrap());
}
