//! Trouble with the API server, the lease or the CRD, none of which may reach a client.

use std::process::Command;
use std::time::Duration;

use rolecall_lab::{CHART, Fault, Namespace, PodNetwork, lab, run, socket_address};
use rolecall_sandbox::{Client, wait_for};
use serde_json::json;

use crate::{expect_timely_failover, soak, two_nodes, until, wait_for_writes, writer};

#[test]
fn an_api_outage_ends_the_lease_but_no_connection_and_a_proxy_restarts_during_it() {
    let namespace = Namespace::alone("outage").unwrap();
    let instance = namespace.ready_instance(two_nodes()).unwrap();
    let (port, password) = (instance.status().unwrap()["proxyPort"].clone(), instance.password().unwrap());
    let holder = namespace.field("lease/cache-rolecall", "/spec/holderIdentity").unwrap();
    let (leaders, others): (Vec<_>, Vec<_>) =
        namespace.proxies("cache").unwrap().into_iter().partition(|pod| pod["metadata"]["name"] == holder);
    let text = |pod: &serde_json::Value, pointer| pod.pointer(pointer).unwrap().as_str().unwrap().to_owned();
    let connect = |pod: &serde_json::Value| -> anyhow::Result<Client> {
        let address = socket_address(&pod["status"]["podIP"], &port)?;
        let mut client = Client::connect(address)?.log_in(password.as_deref().map(str::as_bytes))?;
        client.run(&["INCR", "count"])?;
        Ok(client)
    };
    let leads = || {
        let mut admin =
            Client::connect(socket_address(&leaders[0]["status"]["podIP"], &9180.into()).unwrap())
                .unwrap()
                .stream;
        std::io::Write::write_all(&mut admin, b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        std::io::read_to_string(admin).unwrap().contains("\nrolecall_leader 1\n")
    };
    let (mut on_leader, mut on_other) = (connect(&leaders[0]).unwrap(), connect(&others[0]).unwrap());
    assert!(leads());

    let frozen = Fault::freeze_api().unwrap();
    lab(&format!(
        "kill {} {} rolecall",
        text(&others[0], "/spec/nodeName"),
        text(&others[0], "/metadata/uid")
    ))
    .unwrap();
    until("the old process to end", || Ok(on_other.run(&["PING"]).is_err()));
    wait_for("the restarted proxy to serve", || connect(&others[0]).ok()).unwrap();
    until("the lease to lapse", || Ok(!leads()));
    outlast(std::slice::from_mut(&mut on_leader));
    drop(frozen);

    instance.change(json!({"redis": {"customConfig": ["hz 23"]}})).unwrap();
    instance.wait_until_ready().unwrap();
    assert_eq!(on_leader.run(&["CONFIG", "GET", "hz"]).unwrap(), "hz 23");
}

/// With SOAK=1 the three kinds of outage last more than ten minutes in all.
fn outlast(clients: &mut [Client]) {
    for _ in 0..soak(1, 125) {
        clients.iter_mut().for_each(|client| _ = client.run(&["INCR", "count"]).unwrap());
        // Here the time is what is tested.
        std::thread::sleep(Duration::from_secs(1));
    }
}

#[test]
fn an_api_server_that_throttles_or_refuses_stops_no_client_and_no_failover() {
    let namespace = Namespace::alone("refusals").unwrap();
    let instance = namespace.ready_instance(two_nodes()).unwrap();
    let (name, proxies) = (&namespace.name, namespace.proxies("cache").unwrap());
    let connect = |proxy| {
        let client = Client::connect(crate::door(&instance, proxy).master).unwrap();
        client.log_in(instance.password().unwrap().as_deref().map(str::as_bytes)).unwrap()
    };
    let mut clients: Vec<_> = proxies.iter().map(connect).collect();
    let mut fail_over = |master, complaint| {
        until(complaint, || Ok(namespace.proxy_logs()?.to_lowercase().contains(complaint)));
        outlast(&mut clients);
        let kill = instance.killer(master).unwrap();
        expect_timely_failover(&instance, complaint, || _ = kill().unwrap());
        outlast(&mut clients);
    };

    // A priority level with no seats answers every request with 429.
    let object = |kind, spec| json!({"apiVersion": "flowcontrol.apiserver.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let limited = json!({"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}});
    let all = json!({"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"], "clusterScope": true});
    let subject = json!({"kind": "ServiceAccount", "serviceAccount": {"namespace": name, "name": "*"}});
    let rules = json!([{"subjects": [subject], "resourceRules": [all]}]);
    let schema =
        json!({"priorityLevelConfiguration": {"name": name}, "matchingPrecedence": 50, "rules": rules});
    namespace
        .apply(object("PriorityLevelConfiguration", json!({"type": "Limited", "limited": limited})))
        .unwrap();
    namespace.apply(object("FlowSchema", schema)).unwrap();
    fail_over(0, "too many requests");
    namespace.kubectl(&format!("delete flowschema,prioritylevelconfiguration {name}")).unwrap();
    until("the status", || Ok(instance.master()? == 1));
    instance.wait_until_ready().unwrap();

    let networks: Vec<_> = proxies.iter().map(|pod| PodNetwork::of_proxy(pod).unwrap()).collect();
    networks.iter().for_each(|network| network.be_refused_by_the_api().unwrap());
    fail_over(1, "connection refused");
    networks.iter().for_each(|network| network.ignore(&[]).unwrap());
    until("the label", || Ok(instance.labelled_masters()? == instance.pod(0)));
}

#[test]
fn while_its_workloads_are_rejected_an_instance_fails_over_and_says_what_was_refused() {
    let namespace = Namespace::new("rejected").unwrap();
    let instance = namespace.ready_instance(two_nodes()).unwrap();
    let (name, writer) = (&namespace.name, writer(&instance, Duration::from_millis(100)));
    let object = |kind, spec| json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let rule = json!({"apiGroups": ["apps", "policy"], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["statefulsets", "poddisruptionbudgets"]});
    let scope = json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}, "resourceRules": [rule]});
    let policy = json!({"matchConstraints": scope, "validations": [{"expression": "false", "message": "frozen for the audit"}]});
    namespace.apply(object("ValidatingAdmissionPolicy", policy)).unwrap();
    namespace
        .apply(object(
            "ValidatingAdmissionPolicyBinding",
            json!({"policyName": name, "validationActions": ["Deny"]}),
        ))
        .unwrap();
    until("the policy", || {
        Ok(namespace.kubectl("label statefulset rfr-cache tried=yes --dry-run=server").is_err())
    });

    namespace.kubectl("label rf cache team=shop").unwrap();
    let message = instance.wait_for_reason("Applied", "CannotApply").unwrap();
    assert!(message.contains("-cache") && message.contains("frozen for the audit"), "{message}");
    instance.killer(0).unwrap()().unwrap();
    until("the labels", || Ok(instance.labelled_masters()? == instance.pod(1)));
    wait_for_writes(&writer);
    until("the old master to rejoin", || Ok(instance.member(0)?.info("master_link_status")? == "up"));

    namespace
        .kubectl(&format!("delete validatingadmissionpolicybinding,validatingadmissionpolicy {name}"))
        .unwrap();
    instance.wait_until_ready().unwrap();
}

#[test]
fn an_outdated_crd_is_reported_with_a_command_that_fixes_it() {
    let namespace = Namespace::alone("crd").unwrap();
    let instance =
        namespace.ready_instance(json!({"redis": {"replicas": 1}, "sentinel": {"replicas": 1}})).unwrap();
    let writer = writer(&instance, Duration::from_millis(50));
    let path = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/replicaService";
    let remove = json!([{"op": "remove", "path": path}]);
    namespace.kubectl(&format!("patch crd redisfailovers.rolecall.dev --type json -p {remove}")).unwrap();

    let message = instance.wait_for_reason("Ready", "OutdatedCRD");
    let fix =
        message.as_ref().ok().and_then(|message| message.split_once("lacks spec.replicaService. Run: "));
    let restore = format!("kubectl apply --server-side --force-conflicts -f {CHART}/crds");
    run(Command::new("sh").args(["-c", fix.map_or(&restore, |(_, fix)| fix)]), "").unwrap();
    assert!(fix.is_some(), "{message:?}");
    instance.wait_until_ready().unwrap();
    wait_for_writes(&writer);
    assert_eq!(writer.finish().first_failure, None);
}
