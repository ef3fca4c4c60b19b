//! CPU and memory that change in place, and what happens when they cannot.

use std::time::Instant;

use rolecall_lab::{Instance, Namespace, lab};
use serde_json::{Value, json};

use crate::clients::Clients;
use crate::{command, expect_filled, fill, lives, setting, storage, until};

fn memory(request: &str, limit: &str) -> Value {
    json!({"requests": {"memory": request}, "limits": {"memory": limit}})
}

fn cgroup_limit(instance: &Instance<'_>, ordinal: usize) -> anyhow::Result<u64> {
    let files =
        "cat /sys/fs/cgroup/memory.max 2>/dev/null || cat /sys/fs/cgroup/memory/memory.limit_in_bytes";
    Ok(instance.exec(ordinal, files)?.trim().parse()?)
}

fn events(namespace: &Namespace, reason: &str) -> String {
    namespace
        .kubectl(&format!("get events --field-selector reason={reason} -o jsonpath={{..message}}"))
        .unwrap()
}

#[test]
fn memory_changes_in_place_or_else_by_a_rollout() {
    let namespace = Namespace::long("resize").unwrap();
    let spec = json!({"redis": {"replicas": 2, "resources": memory("64Mi", "200Mi")}, "sentinel": {"replicas": 1, "resources": memory("32Mi", "64Mi")}});
    let instance = namespace.ready_instance(spec).unwrap();
    fill(&instance, 1);
    let (clients, mut client) = (Clients::start(&instance, |_| true), instance.client().unwrap());
    let (before, run_id) = (lives(&namespace), client.info("run_id").unwrap());
    let resize = |resources: Value| _ = instance.change(json!({"redis": {"resources": resources}})).unwrap();
    let expect_limit = |mebibytes: u64| {
        let (started, bytes) = (Instant::now(), mebibytes << 20);
        until("the cgroups and maxmemory", || {
            // In this order, a maxmemory that is raised too soon shows.
            let (most, limit) =
                (setting(&instance, 0, "maxmemory").parse::<u64>()?, cgroup_limit(&instance, 0)?);
            assert!(most < limit || setting(&instance, 0, "maxmemory").parse::<u64>()? < limit);
            Ok([most, setting(&instance, 1, "maxmemory").parse()?] == [bytes * 27 / 40; 2]
                && [limit, cgroup_limit(&instance, 1)?] == [bytes; 2])
        });
        eprintln!("resized to {mebibytes}Mi in {:.1?}", started.elapsed());
        instance.wait_until_ready().unwrap();
    };

    instance.change(json!({"sentinel": {"resources": memory("32Mi", "80Mi")}})).unwrap();
    resize(memory("100Mi", "400Mi"));
    expect_limit(400);
    client.run(&["SETRANGE", "ballast", "100000000", "x"]).unwrap();
    resize(memory("64Mi", "120Mi"));
    instance.wait_for_reason("Ready", "ResizeRefused").unwrap();
    assert_eq!(
        (setting(&instance, 0, "maxmemory").as_str(), cgroup_limit(&instance, 0).unwrap()),
        ("283115520", 400 << 20)
    );
    client.run(&["DEL", "ballast"]).unwrap();
    expect_limit(120);

    let restore = namespace.revoke("patch", "pods/resize").unwrap();
    resize(memory("64Mi", "160Mi"));
    assert!(instance.wait_for_reason("Ready", "CannotResize").unwrap().contains("patch pods/resize"));
    restore().unwrap();
    expect_limit(160);

    assert_eq!((lives(&namespace), client.info("run_id").unwrap()), (before, run_id.clone()));
    let sentinel = "/status/containerStatuses/0/resources/limits/memory";
    assert_eq!(namespace.field("pod/rfs-cache-0", sentinel).unwrap(), "80Mi");
    until("Kubernetes to count them as updated", || {
        Ok(namespace.get("statefulset/rfr-cache")?["status"]["updatedReplicas"] == 2)
    });

    resize(memory("100Gi", "100Gi"));
    until("the halt", || {
        Ok(instance.wait_for_reason("Ready", "Halted")?.contains("rfr-cache-1: no node takes it"))
    });
    assert!(
        events(&namespace, "ResizeAbandoned")
            .contains("rfr-cache-0 needs a restart instead: its node cannot do it")
    );
    resize(memory("64Mi", "160Mi"));
    instance.wait_until_ready().unwrap();
    assert_eq!(client.info("run_id").unwrap(), run_id);

    let guaranteed = json!({"cpu": "500m", "memory": "160Mi"});
    resize(json!({"requests": guaranteed, "limits": guaranteed}));
    instance.wait_until_ready().unwrap();
    let classes = namespace.kubectl("get pods -l app.kubernetes.io/component=redis -o jsonpath={..qosClass}");
    assert_eq!(classes.unwrap(), "Guaranteed Guaranteed");
    expect_filled(&instance);
    clients.finish(&instance);
}

#[test]
fn on_a_packed_node_exactly_the_other_instances_replica_makes_room() {
    let namespace = Namespace::alone("packed").unwrap();
    let small = |replicas, request| {
        let redis = json!({"replicas": replicas, "resources": memory(request, "4Gi"), "storage": {"emptyDir": {}}, "disablePodDisruptionBudget": true});
        json!({"redis": redis, "sentinel": {"replicas": 1}})
    };
    // Spreading would move the proxy that replaces the leader, at a time when this test expects no write.
    namespace.install("cache", &json!({"resize": {"evictNeighbours": true}, "spread": {"enabled": false}, "instance": {"spec": small(1, "500Mi")}}),
        )
        .unwrap();
    let (instance, other) =
        (namespace.instance("cache"), namespace.add_instance("other", small(3, "700Mi")).unwrap());
    // Their replicas would waste less, but one is tied to the node, and a budget protects the other.
    let mut on_volumes = small(3, "600Mi");
    on_volumes["redis"]["storage"] = storage("1Gi");
    let spared = [("pinned", on_volumes), ("guarded", small(3, "650Mi"))]
        .map(|(name, spec)| namespace.add_instance(name, spec).unwrap());
    let selector =
        json!({"matchLabels": {"app.kubernetes.io/name": "guarded", "app.kubernetes.io/component": "redis"}});
    let spec = json!({"maxUnavailable": 0, "selector": selector});
    namespace.apply(json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "strict"}, "spec": spec})).unwrap();
    spared.iter().chain([&instance, &other]).for_each(|it| it.wait_until_ready().unwrap());
    let node = instance.node_of(&instance.pod(0)).unwrap();
    let neighbour = (0..3).map(|it| other.pod(it)).find(|pod| other.node_of(pod).unwrap() == node).unwrap();
    for it in spared.iter().filter(|it| it.node_of(&it.pod(0)).unwrap() == node) {
        command(&namespace, &format!("switchover {}", it.name)).unwrap();
    }
    let holder = namespace.field("lease/cache-rolecall", "/spec/holderIdentity").unwrap();
    let clients =
        [&instance, &other].map(|it| Clients::start(it, |proxy| proxy["metadata"]["name"] != holder));
    let ask = |request| _ = instance.change(json!({"redis": {"resources": memory(request, "4Gi")}})).unwrap();
    let expect_deferred =
        |why: &str| until(why, || Ok(instance.wait_for_reason("Ready", "ResizeDeferred")?.contains(why)));
    let uids = || {
        let pods = namespace.list("pods -l rolecall.dev/name").unwrap();
        pods.iter()
            .map(|pod| (pod["metadata"]["name"].clone(), pod["metadata"]["uid"].clone()))
            .collect::<Vec<_>>()
    };
    let before = uids();

    // While the neighbour is a master.
    if other.pod(0) != neighbour {
        command(&namespace, &format!("switchover other --to {neighbour}")).unwrap();
    }
    until("its label", || Ok(other.labelled_masters()? == neighbour));
    ask("2300Mi");
    expect_deferred("no replicas that may be evicted would free ");
    ask("550Mi");
    instance.wait_until_ready().unwrap();

    ask("2300Mi");
    expect_deferred(&format!("a disruption budget protects {}/rfr-guarded-", namespace.name));
    let attempt =
        || namespace.field("pod/rfr-cache-0", "/metadata/annotations/rolecall.dev~1resize").unwrap();
    let first = attempt();
    namespace.kubectl(&format!("delete pod {holder}")).unwrap();
    until(
        "another leader",
        || Ok(namespace.field("lease/cache-rolecall", "/spec/holderIdentity")? != holder),
    );
    assert_eq!((attempt(), uids()), (first, before.clone()));

    command(&namespace, "switchover other").unwrap();
    instance.wait_until_ready().unwrap();
    until("the replica to be back", || Ok(other.node_of(&neighbour)? != node));
    other.wait_until_ready().unwrap();
    let changed: Vec<_> =
        uids().into_iter().filter(|pod| !before.contains(pod)).map(|(name, _)| name).collect();
    assert_eq!(changed, [json!(neighbour)]);
    assert_eq!(
        namespace.field("pod/rfr-cache-0", "/status/containerStatuses/0/allocatedResources/memory").unwrap(),
        "2300Mi"
    );
    assert!(
        events(&namespace, "MadeRoom").contains(&neighbour)
            && events(&namespace, "EvictedForRoom").contains("rfr-cache-0")
    );

    let writes = || lab(&format!("writes {}", namespace.name)).unwrap();
    namespace.wait_for_renewal().unwrap();
    let quiet = writes();
    (0..5).for_each(|_| namespace.wait_for_renewal().unwrap());
    assert_eq!(writes().strip_prefix(&quiet), Some(""));

    // A pod that is not ours takes the CPU, and the timeout moves the master away.
    let cores: u64 =
        namespace.field(&format!("node/{node}"), "/status/allocatable/cpu").unwrap().parse().unwrap();
    let mut filler = namespace.get("statefulset/rfs-cache").unwrap()["spec"]["template"]["spec"].take();
    let mut container = json!({"name": "filler", "image": "redis:8.8.0", "command": ["sleep", "9999"]});
    container["securityContext"] = filler["containers"][0]["securityContext"].take();
    container["resources"] = json!({"requests": {"cpu": format!("{}m", cores * 1000 - 700)}});
    let spec =
        json!({"nodeName": node, "securityContext": filler["securityContext"], "containers": [container]});
    namespace
        .apply(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "filler"}, "spec": spec}))
        .unwrap();
    namespace.kubectl("wait --for condition=Ready pod/filler").unwrap();
    instance.change(json!({"redis": {"resize": {"timeout": "3s"}, "resources": {"requests": {"cpu": "1", "memory": "500Mi"}}}})).unwrap();
    instance.wait_until_ready().unwrap();
    assert!(events(&namespace, "ResizeAbandoned").contains("it was not done within 3s"));
    assert_ne!(instance.node_of(&instance.pod(0)).unwrap(), node);
    clients.into_iter().zip([&instance, &other]).for_each(|(clients, instance)| clients.finish(instance));
}
