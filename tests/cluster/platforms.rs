//! What particular clusters and tools need, as far as the lab can show it.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::thread;

use rolecall_lab::{CHART, Namespace, PodNetwork, run};
use serde_json::{Value, json};

use crate::until;

fn small() -> Value {
    json!({"redis": {"replicas": 2}, "sentinel": {"replicas": 1}})
}

#[test]
fn the_first_install_in_a_cluster_works_on_helm_3_and_4_with_and_without_waiting() {
    let namespace = Namespace::alone("first").unwrap();
    let values = "--set replicas=1,instance.spec.redis.replicas=1,instance.spec.sentinel.replicas=1";
    for (helm, wait, rounds) in [("helm".to_owned(), "", 5), ("helm".into(), "--wait", 1)]
        .into_iter()
        .chain(["", "--wait"].map(|wait| (std::env::var("HELM_3").unwrap(), wait, 1)))
    {
        for _ in 0..rounds {
            namespace.kubectl("delete crd redisfailovers.rolecall.dev --ignore-not-found").unwrap();
            // A cluster that is new has no discovery cache either.
            let cache = tempfile::tempdir().unwrap();
            let mut install = namespace.command(&helm, &format!("install cache {CHART} {values} {wait}"));
            run(install.env("KUBECACHEDIR", cache.path()), "").unwrap();
            namespace.get("rf/cache").unwrap();
            namespace.helm("uninstall cache").unwrap();
        }
    }
}

/// Takes one CONNECT after another, and says where each went.
fn start_http_proxy() -> (String, std::sync::mpsc::Receiver<String>) {
    let (listener, (asked, targets)) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), std::sync::mpsc::channel());
    let url = format!("http://{}", listener.local_addr().unwrap());
    let relay = |mut from: TcpStream, mut to: TcpStream| {
        thread::spawn(move || _ = (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)))
    };
    thread::spawn(move || {
        for mut client in listener.incoming().flatten().take(100) {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let target = head[0].split(' ').nth(1).unwrap();
            let server = TcpStream::connect(target).unwrap();
            let _ = asked.send(target.to_owned());
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            relay(client.try_clone().unwrap(), server.try_clone().unwrap());
            relay(server, client);
        }
    });
    (url, targets)
}

#[test]
fn target_ports_suit_load_balancers_and_a_failed_connect_counts_as_a_refusal() {
    let namespace = Namespace::new("platform").unwrap();
    let instance = namespace.ready_instance(small()).unwrap();
    for service in ["rfrm-cache", "rfrs-cache", "rfs-cache"] {
        let target =
            namespace.get(&format!("service/{service}")).unwrap()["spec"]["ports"][0]["targetPort"].take();
        assert_eq!(target, namespace.get(&format!("endpointslice/{service}")).unwrap()["ports"][0]["port"]);
    }

    // Cilium fails the connect itself where a Service has no endpoint, as this route does.
    let (pod, replica) = (namespace.proxies("cache").unwrap().remove(0), instance.address("rfr1").unwrap());
    PodNetwork::of_proxy(&pod).unwrap().fail_connects_to(replica.ip()).unwrap();
    until("the proxy to take it for a refusal", || {
        let page = namespace.fetch(pod["metadata"]["name"].as_str().unwrap(), 9180, "/status")?;
        Ok(page
            .replace([' ', '\n'], "")
            .contains(&format!("\"address\":\"{replica}\",\"contact\":\"refused\"")))
    });
}

#[test]
fn the_plugin_goes_through_a_corporate_http_proxy() {
    let namespace = Namespace::new("http-proxy").unwrap();
    namespace.ready_instance(json!({"redis": {"replicas": 1}, "sentinel": {"replicas": 1}})).unwrap();
    let (proxy, targets) = start_http_proxy();
    let status = |no_proxy: &str| {
        let mut status = Command::new(env!("CARGO_BIN_EXE_rolecall"));
        status.args(["status", "cache", "-n", &namespace.name]);
        run(status.env("HTTPS_PROXY", &proxy).env("NO_PROXY", no_proxy).env_remove("no_proxy"), "").unwrap()
    };
    assert!(status("*").contains("rfr-cache-0") && targets.try_recv().is_err());
    assert!(status("").contains("rfr-cache-0") && targets.try_recv().unwrap().ends_with(":6443"));
}

#[test]
fn a_sentinel_that_monitors_nothing_does_not_block_a_drain() {
    let namespace = Namespace::new("idle-sentinels").unwrap();
    let spec = json!({"redis": {"replicas": 1, "nodeSelector": {"no": "node"}}});
    namespace.install("cache", &json!({"replicas": 1, "instance": {"spec": spec}})).unwrap();
    namespace.instance("cache").wait_for_reason("Available", "WaitingForPods").unwrap();
    until("the Sentinel to run", || Ok(namespace.field("pod/rfs-cache-0", "/status/phase")? == "Running"));
    namespace.evict("rfs-cache-0").unwrap();
}

/// As OpenShift's restricted-v2 does: it refuses a pod that names a user or a group, and then assigns them.
fn assign_user_ids(namespace: &Namespace) {
    let constraints = json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
        "resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
    });
    let object = |version: &str, kind: &str, spec| json!({"apiVersion": format!("admissionregistration.k8s.io/{version}"), "kind": kind, "metadata": {"name": namespace.name}, "spec": spec});
    let assign = "Object{spec: Object.spec{securityContext: Object.spec.securityContext{\
        runAsUser: object.spec.?securityContext.?runAsUser.orValue(1000680000), \
        fsGroup: object.spec.?securityContext.?fsGroup.orValue(1000680000)}}}";
    let mutations =
        json!([{"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": assign}}]);
    let is_assigned = "object.spec.securityContext.runAsUser == 1000680000 && object.spec.securityContext.fsGroup == 1000680000 \
        && (object.spec.containers + object.spec.?initContainers.orValue([])).all(it, !it.?securityContext.?runAsUser.hasValue())";
    for policy in [
        object(
            "v1beta1",
            "MutatingAdmissionPolicy",
            json!({"matchConstraints": constraints, "reinvocationPolicy": "Never", "mutations": mutations}),
        ),
        object("v1beta1", "MutatingAdmissionPolicyBinding", json!({"policyName": namespace.name})),
        object(
            "v1",
            "ValidatingAdmissionPolicy",
            json!({"matchConstraints": constraints, "validations": [{"expression": is_assigned}]}),
        ),
        object(
            "v1",
            "ValidatingAdmissionPolicyBinding",
            json!({"policyName": namespace.name, "validationActions": ["Deny"]}),
        ),
    ] {
        namespace.apply(policy).unwrap();
    }
}

#[test]
fn where_openshift_assigns_the_user_ids_it_needs_no_values() {
    let namespace = Namespace::new("openshift").unwrap();
    assign_user_ids(&namespace);
    namespace.kubectl(&format!("apply --server-side --force-conflicts -f {CHART}/crds")).unwrap();
    let template =
        format!("template cache {CHART} --skip-tests --api-versions security.openshift.io/v1 -f -");
    let values = json!({"replicas": 1, "instance": {"spec": small()}});
    let manifests = run(&mut namespace.command("helm", &template), &values.to_string()).unwrap();
    rolecall_lab::eventually("the sync", || namespace.apply(&manifests)).unwrap();
    let instance = namespace.instance("cache");
    instance.wait_until_ready().unwrap();
    assert_eq!(instance.exec(0, "id -u").unwrap().trim(), "1000680000");
    let account = format!("system:serviceaccount:{}:cache-rolecall", namespace.name);
    namespace
        .kubectl(&format!(
            "auth can-i create endpointslices.discovery.k8s.io --subresource restricted --as {account}"
        ))
        .unwrap();
}
