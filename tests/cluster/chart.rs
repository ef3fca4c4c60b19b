//! Installing, upgrading and removing releases.

use std::process::Command;
use std::time::Duration;

use rolecall_lab::{CHART, Namespace, run};
use rolecall_sandbox::{Client, Writer};
use serde_json::{Value, json};

use crate::{expect_filled, fill, until, wait_for_writes};

const OBJECTS: &str = "rf,statefulsets,services,configmaps,secrets,pdb,pods,pvc,endpointslices,events";

fn small(name: &str) -> Value {
    let spec = json!({"redis": {"replicas": 1}, "sentinel": {"replicas": 1}});
    json!({"apiVersion": "rolecall.dev/v1alpha1", "kind": "RedisFailover", "metadata": {"name": name}, "spec": spec})
}

#[test]
fn an_install_with_no_values_is_writable_and_keeps_its_data_through_upgrade_and_reinstall() {
    let namespace = Namespace::long("chart").unwrap();
    let folder = tempfile::tempdir().unwrap();
    namespace.helm(&format!("package {CHART} --destination {}", folder.path().display())).unwrap();
    let package = std::fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
    let notes = namespace.helm(&format!("install cache {} --wait", package.display())).unwrap();
    let from_notes = |start: &str| {
        let line = notes.lines().map(str::trim).find(|line| line.starts_with(start)).unwrap();
        run(Command::new("sh").args(["-c", line]), "ping\n").unwrap()
    };
    from_notes("kubectl wait");
    namespace.helm("test cache").unwrap();
    assert_eq!(from_notes("kubectl exec").trim(), "PONG");
    let (instance, password) = (namespace.instance("cache"), from_notes("kubectl get secret"));
    assert!(
        Client::connect(instance.address("rfrm").unwrap())
            .unwrap()
            .run(&["PING"])
            .unwrap_err()
            .to_string()
            .contains("NOAUTH")
    );
    let benchmark = format!("-h rfrm-cache.{} -a {password} -n 2000 -q", namespace.name);
    assert!(
        run(Command::new("redis-benchmark").args(benchmark.split(' ')), "")
            .unwrap()
            .contains("MSET (10 keys): ")
    );
    fill(&instance, 2);
    assert_eq!(
        instance.connector("rfrs", Duration::from_secs(3)).unwrap()().unwrap().info("role").unwrap(),
        "slave"
    );

    let status = instance.status().unwrap();
    assert_eq!(
        status["nodes"][2],
        json!({"name": "rfr-cache-2", "role": "replica", "inSync": true, "lagBytes": 0})
    );
    assert!(
        namespace
            .kubectl("get rf")
            .unwrap()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
            .contains("cache True rfr-cache-0 3/3 3/3")
    );
    for service in ["rfrm", "rfrs", "rfs"] {
        assert!(namespace.get(&format!("service/{service}-cache")).unwrap()["spec"]["selector"].is_null());
        let zones =
            namespace.kubectl(&format!("get endpointslice {service}-cache -o jsonpath={{..zone}}")).unwrap();
        assert!(["z1", "z2", "z3"].iter().all(|zone| zones.contains(zone)), "{service}: {zones}");
    }
    let visible = namespace.kubectl(&format!("get {} -o yaml", OBJECTS.replace("secrets,", ""))).unwrap()
        + &namespace.proxy_logs().unwrap();
    assert!(visible.contains("MasterChanged") && !visible.contains(&password));

    let refusal = namespace.install("cache", &json!({"attach": {"selector": "app=other"}})).unwrap_err();
    assert!(refusal.to_string().contains("would delete this one's"), "{refusal}");

    // An upgrade replaces the proxies, fails no new connection and restarts no server.
    let run_id = instance.client().unwrap().info("run_id").unwrap();
    let connect = instance.connector("rfrm", Duration::from_secs(10)).unwrap();
    let kept = Writer::start("kept", Duration::from_millis(1), connect.clone());
    let writer = Writer::start_on_new_connections("ledger", Duration::from_millis(50), connect);
    namespace
        .install(
            "cache",
            &json!({"podLabels": {"upgraded": "yes"}, "instance": {"labels": {"team": "shop"}}}),
        )
        .unwrap();
    namespace.kubectl("rollout status deployment/cache-rolecall").unwrap();
    until("the old proxies to go", || {
        Ok(namespace.list("pods -l app.kubernetes.io/component=proxy,!upgraded")?.is_empty())
    });
    until("the copied label", || Ok(namespace.list("pods -l team=shop")?.len() == 6));
    instance.wait_until_ready().unwrap();
    wait_for_writes(&writer);
    assert_eq!(writer.finish().first_failure, None);
    // One that stays connected is closed, but only between commands.
    wait_for_writes(&kept);
    let (kept, mut master) = (kept.finish(), instance.client().unwrap());
    let audit = kept.audit(&mut master).unwrap();
    assert!(kept.failed() > 0 && audit.lost.is_empty() && audit.unacknowledged_but_applied == 0, "{audit:?}");
    assert_eq!(instance.client().unwrap().info("run_id").unwrap(), run_id);

    namespace.kubectl("delete rf cache").unwrap();
    namespace.helm("uninstall cache").unwrap();
    until("the pods to go", || Ok(namespace.list("pods")?.is_empty()));
    namespace.helm(&format!("install cache {CHART}")).unwrap();
    instance.wait_until_ready().unwrap();
    assert_eq!(instance.password().unwrap(), Some(password));
    expect_filled(&instance);
}

#[test]
fn manifests_that_are_rendered_offline_and_synced_again_leave_the_password_alone() {
    let namespace = Namespace::new("gitops").unwrap();
    let values = json!({"replicas": 1, "instance": {"spec": small("")["spec"]}}).to_string();
    run(
        &mut namespace.command("kubectl", &format!("apply --server-side --force-conflicts -f {CHART}/crds")),
        "",
    )
    .unwrap();
    let sync = || {
        let mut render = namespace.command("helm", &format!("template cache {CHART} --skip-tests -f -"));
        let manifests = run(&mut render, &values).unwrap();
        rolecall_lab::eventually("the sync", || namespace.apply(&manifests)).unwrap();
        namespace.instance("cache").wait_until_ready().unwrap();
        namespace.get("secret/cache-auth").unwrap()
    };
    let first = sync();
    assert!((0..3).all(|_| sync() == first), "the Secret changed");
}

#[test]
fn two_releases_share_a_namespace_and_a_broken_instance_delays_no_other() {
    let namespace = Namespace::new("shared").unwrap();
    for release in ["one", "two"] {
        namespace.install(release, &json!({"replicas": 1, "instance": {"spec": small("")["spec"]}})).unwrap();
    }
    let foreign = json!({"selector": {"operator": "other"}, "ports": [{"port": 1}]});
    namespace.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "rfrm-taken"}, "spec": foreign})).unwrap();
    let broken = [
        ("taken", json!({}), "CannotApply", "the Service rfrm-taken exists and is not ours"),
        (
            "invalid",
            json!({"redis": {"customCommandRenames": [{"from": "config"}]}}),
            "InvalidSpec",
            "spec.redis.customCommandRenames[0].from: ",
        ),
        (
            "locked",
            json!({"auth": {"secretPath": "absent"}}),
            "CannotApply",
            "spec.auth.secretPath: there is no Secret absent",
        ),
        (
            "stuck",
            json!({"redis": {"replicas": 1, "nodeSelector": {"no": "node"}}, "sentinel": {"replicas": 1}}),
            "WaitingForPods",
            "rfr-stuck-0: no node takes it",
        ),
    ];
    for (name, spec, ..) in &broken {
        let mut resource = small(name);
        resource["spec"] = spec.clone();
        namespace.apply(resource).unwrap();
    }
    namespace
        .apply("{apiVersion: rolecall.dev/v1alpha1, kind: RedisFailover, metadata: {name: bare}}")
        .unwrap();
    assert!(
        namespace
            .apply(small("no.dots"))
            .unwrap_err()
            .to_string()
            .contains("at most 48 characters, and no dots")
    );

    for name in ["one", "two", "bare"] {
        namespace.instance(name).wait_until_ready().unwrap();
        assert_eq!(namespace.instance(name).client().unwrap().run(&["INCR", "mine"]).unwrap(), "1");
        let release =
            namespace.field(&format!("rf/{name}"), "/metadata/annotations/rolecall.dev~1release").unwrap();
        let proxies = namespace
            .kubectl(&format!("get endpointslice rfrm-{name} -o jsonpath={{..targetRef.name}}"))
            .unwrap();
        assert!(
            proxies.starts_with(release.split_once('/').unwrap().1) && !proxies.contains(' '),
            "{release}: {proxies}"
        );
    }
    for (name, _, reason, expected) in broken {
        let message = namespace.instance(name).wait_for_reason("Ready", reason).unwrap();
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(namespace.field("service/rfrm-taken", "/spec/selector/operator").unwrap(), "other");
}

#[test]
fn a_release_serves_listed_or_all_namespaces() {
    let own = Namespace::new("operator").unwrap();
    let other = own.neighbour("tenant").unwrap();
    for (name, scope) in
        [("listed", json!({"namespaces": [other.name]})), ("all", json!({"allNamespaces": true}))]
    {
        let mut values = json!({"replicas": 1, "instance": {"enabled": false}, "scope": scope});
        values["scope"]["selector"] = format!("served-by={name}").into();
        own.install(name, &values).unwrap();
        let mut resource = small(name);
        resource["metadata"]["labels"] = json!({"served-by": name});
        other.apply(resource).unwrap();
    }
    for name in ["listed", "all"] {
        other.instance(name).wait_until_ready().unwrap();
        let release =
            other.field(&format!("rf/{name}"), "/metadata/annotations/rolecall.dev~1release").unwrap();
        assert_eq!(release, format!("{}/{name}-rolecall", own.name));
    }
}

fn template(values: &Value) -> anyhow::Result<String> {
    run(Command::new("helm").args(["template", "cache", CHART, "-f", "-"]), &values.to_string())
}

#[test]
fn it_renders_the_same_bytes_and_passes_on_what_platforms_need() {
    let values = json!({
        "imageRegistry": "mirror.example/all",
        "imagePullSecrets": [{"name": "pull"}],
        "podLabels": {"policy": "allowed", "app.kubernetes.io/name": "override"},
        "podAnnotations": {"note": "kept"},
        "nodeSelector": {"pool": "redis"},
        "tolerations": [{"key": "dedicated"}],
        "priorityClassName": "high",
        "resources": {"limits": {"cpu": 7}},
    });
    let text = template(&values).unwrap();
    assert_eq!(text, template(&values).unwrap());
    for line in [
        "image: \"mirror.example/all/library/rolecall:",
        "- name: pull",
        "policy: allowed",
        "note: kept",
        "pool: redis",
        "- key: dedicated",
        " high",
        "cpu: 7",
    ] {
        assert_eq!(text.matches(line).count(), 2, "the proxies and the test pod each need {line}");
    }
    assert!(!text.contains("override"));
    assert!(!text.contains("--evict-neighbours") && !text.contains("pods/eviction"));
    run(Command::new(env!("CARGO_BIN_EXE_rolecall")).args(["render", "-"]), &text).unwrap();
}

#[test]
fn its_instance_has_a_password_unless_the_values_say_otherwise() {
    for (auth, has_password) in [
        (json!({"overlap": "1h"}), true),
        (json!({"secretKey": "other"}), true),
        (json!({}), false),
        (json!({"generate": false}), false),
        (json!({"overlap": "1h", "secretPath": ""}), false),
    ] {
        let text = template(&json!({"instance": {"spec": {"auth": auth}}})).unwrap();
        assert_eq!(text.contains("secretPath: cache-auth"), has_password, "{auth}");
        assert_eq!(text.contains("secretPath: \"\""), !has_password, "{auth}");
    }
    let keyed = json!({"instance": {"spec": {"auth": {"secretPath": "mine", "secretKey": "my-key"}}}});
    assert!(
        template(&keyed).unwrap().contains(r#"{name: "mine", key: "my-key"}"#),
        "helm test needs the key"
    );
}

#[test]
fn it_passes_helm_lint_and_refuses_an_unknown_value() {
    assert!(template(&json!({"replica": 2})).unwrap_err().to_string().contains("'replica' not allowed"));
    run(Command::new("helm").args(["lint", "--strict", CHART]), "").unwrap();
}
