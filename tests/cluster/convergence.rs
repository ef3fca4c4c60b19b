//! A spec that stops changing leads to no write and no restart, whatever else goes on.

use std::time::{Duration, Instant};

use rolecall_lab::{CHART, Instance, Namespace, lab};
use serde_json::{Value, json};

use crate::{lives, setting, soak, until, wait_for_writes, writer};

fn values(cpu: &str) -> Value {
    let resources = json!({"requests": {"cpu": cpu}, "limits": {"memory": "256Mi"}});
    json!({"replicas": 2, "instance": {"spec": {"redis": {"replicas": 2, "resources": resources, "customConfig": ["hz 20"]}}}})
}

fn writes(namespace: &Namespace) -> String {
    lab(&format!("writes {}", namespace.name)).unwrap()
}

/// As a webhook would: a field that differs each time on the StatefulSets, and one more on their pods.
fn add_admission_policy(namespace: &Namespace) {
    let stamp = r#"metadata: Object.metadata{annotations: {"injected": object.metadata.?resourceVersion.orValue("0")}}"#;
    let in_template = stamp.replace("Object.", "Object.spec.template.");
    for (group, resource, fields) in [
        (
            "apps",
            "statefulsets",
            format!("spec: Object.spec{{template: Object.spec.template{{{in_template}}}}}"),
        ),
        ("", "pods", format!("{stamp}, spec: Object.spec{{enableServiceLinks: false}}")),
    ] {
        let name = format!("{}-{resource}", namespace.name);
        let object = |kind, spec| json!({"apiVersion": "admissionregistration.k8s.io/v1beta1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        let operations = if resource == "pods" { &["CREATE"][..] } else { &["CREATE", "UPDATE"] };
        let policy = json!({
            "matchConstraints": {
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
                "resourceRules": [{"apiGroups": [group], "apiVersions": ["v1"], "operations": operations, "resources": [resource]}],
            },
            "reinvocationPolicy": "Never",
            "mutations": [{"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": format!("Object{{{fields}}}")}}],
        });
        namespace.apply(object("MutatingAdmissionPolicy", policy)).unwrap();
        namespace.apply(object("MutatingAdmissionPolicyBinding", json!({"policyName": name}))).unwrap();
    }
}

fn respell_and_relabel(instance: &Instance<'_>) {
    let mut values = values("10m");
    values["instance"]["labels"] = json!({"argocd.argoproj.io/instance": "shop"});
    values["instance"]["annotations"] = json!({"argocd.argoproj.io/tracking-id": "shop:cache"});
    values["instance"]["spec"]["redis"]["dnsPolicy"] = "ClusterFirst".into();
    values["instance"]["spec"]["redis"]["imagePullPolicy"] = "IfNotPresent".into();
    instance.namespace.install("cache", &values).unwrap();
    instance.namespace.kubectl("annotate service rfrm-cache balancer.example/state=1").unwrap();
    until(
        "the label",
        || Ok(instance.namespace.list("pods -l argocd.argoproj.io/instance=shop")?.len() == 5),
    );
    instance.wait_for_reason("UpToDate", "UpToDate").unwrap();
}

fn upgrade(instance: &Instance<'_>) {
    let namespace = instance.namespace;
    let image =
        namespace.field("deployment/cache-rolecall", "/spec/template/spec/containers/0/image").unwrap();
    lab(&format!("tag docker.io/library/{image} docker.io/library/rolecall:next")).unwrap();
    let template = || namespace.get("statefulset/rfr-cache").unwrap()["spec"]["template"]["spec"].take();
    let (before, mut values) = (template(), values("0.01"));
    values["image"] = json!({"tag": "next"});
    let folder = tempfile::tempdir().unwrap();
    let folder_name = folder.path().display();
    namespace.helm(&format!("package {CHART} --version 99.0.0 --destination {folder_name}")).unwrap();
    namespace.install_from(&format!("{folder_name}/rolecall-99.0.0.tgz"), "cache", &values).unwrap();
    namespace.kubectl("rollout status deployment/cache-rolecall").unwrap();
    assert!(instance.wait_for_reason("UpToDate", "UpdateWaiting").unwrap().contains("rolecall.dev/restart="));
    until("the old proxies to be withdrawn", || {
        let listed =
            namespace.kubectl("get endpointslices rfrm-cache rfrs-cache -o jsonpath={..targetRef.name}")?;
        Ok(listed.split(' ').count() == 4
            && namespace.list("pods -l app.kubernetes.io/component=proxy")?.len() == 2)
    });
    instance.wait_until_ready().unwrap();
    assert_eq!(template(), before);
}

fn flip(namespace: &Namespace) {
    let probe = json!({"exec": {"command": ["true", fastrand::u32(..).to_string()]}});
    let patch =
        json!([{"op": "replace", "path": "/spec/template/spec/containers/0/livenessProbe", "value": probe}]);
    namespace
        .kubectl(&format!("patch statefulset rfr-cache --field-manager old-operator --type json -p {patch}"))
        .unwrap();
}

#[test]
fn nothing_is_written_or_restarted_when_idle_after_an_upgrade_or_beside_a_second_writer() {
    // Other tests can starve its pods for seconds, and the controller would rightly report that.
    let plain = Namespace::calm("idle").unwrap();
    let [upgraded, contested] = ["upgraded", "contested"].map(|purpose| plain.neighbour(purpose).unwrap());
    let namespaces = [&plain, &upgraded, &contested];
    add_admission_policy(&upgraded);
    let instances = namespaces.map(|namespace| {
        namespace.install("cache", &values("0.01")).unwrap();
        let instance = namespace.instance("cache");
        instance.wait_until_ready().unwrap();
        instance
    });
    upgraded.field("statefulset/rfr-cache", "/spec/template/metadata/annotations/injected").unwrap();
    let lives_before = namespaces.map(lives);

    respell_and_relabel(&instances[0]);
    upgrade(&instances[1]);
    let probe = || {
        contested
            .field("statefulset/rfr-cache", "/spec/template/spec/containers/0/livenessProbe/exec/command/1")
    };
    for _ in 0..2 {
        flip(&contested);
        until("the template to be restored", || Ok(probe()? == "pod"));
    }
    flip(&contested);
    let message = instances[2].wait_for_reason("Ready", "OtherWriter").unwrap();
    assert!(message.contains("\"old-operator\" keeps rewriting the StatefulSet rfr-cache"), "{message}");
    until("its event", || Ok(contested.kubectl("get events")?.contains("OtherWriter")));

    let clients = instances.each_ref().map(|instance| writer(instance, Duration::from_millis(100)));
    let (writes_before, started) = (namespaces.map(writes), Instant::now());
    assert!(
        writes_before.iter().all(|log| log.contains("patch /apis/apps/v1/")),
        "the audit log is not kept"
    );
    // Here the time is what is tested.
    while started.elapsed() < Duration::from_secs(60 * soak(1, 10)) {
        flip(&contested);
        std::thread::sleep(Duration::from_secs(3));
    }
    for (namespace, before) in namespaces.into_iter().zip(writes_before) {
        assert_eq!(writes(namespace).strip_prefix(&before), Some(""), "{}", namespace.name);
    }
    assert_eq!(namespaces.map(lives), lives_before);
    for namespace in namespaces {
        let logs = namespace.kubectl("logs -l app.kubernetes.io/component=sentinel --tail -1").unwrap();
        assert!(
            logs.contains("+monitor") && !logs.contains(" -monitor ") && !logs.contains("+reset-master"),
            "{logs}"
        );
    }
    for client in clients {
        wait_for_writes(&client);
        assert_eq!(client.finish().first_failure, None);
    }

    instances[2].change(json!({"redis": {"customConfig": ["hz 21"]}})).unwrap();
    instances[2].wait_until_ready().unwrap();
    assert_eq!((probe().unwrap().as_str(), &lives(&contested)), ("pod", &lives_before[2]));
    instances[1].change(json!({"redis": {"resources": {"limits": {"memory": "320Mi"}}}})).unwrap();
    instances[1].wait_until_ready().unwrap();
    until("maxmemory", || Ok(setting(&instances[1], 0, "maxmemory") == "226492416"));
    assert_eq!(lives(&upgraded), lives_before[1], "a resize brought the new template with it");
    upgraded.kubectl("annotate rf cache rolecall.dev/restart=now").unwrap();
    instances[1].wait_for_reason("UpToDate", "UpToDate").unwrap();
    let helpers =
        upgraded.kubectl("get pods -l rolecall.dev/name=cache -o jsonpath={..spec.initContainers[0].image}");
    assert_eq!(helpers.unwrap(), ["rolecall:next"; 5].join(" "));
}
