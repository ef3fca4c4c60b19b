//! An upgrade from the released version, which `make test-upgrade` builds from git.

use std::process::Command;
use std::time::Duration;

use rolecall_lab::{CHART, Instance, Namespace, eventually, lab};
use rolecall_sandbox::{WAIT_TIMEOUT, Writer};
use rolecall_testkit::Authority;
use serde_json::json;

use crate::tls::{put_certificate, put_secret};
use crate::{command, expect_filled, expect_nothing_lost, fill, setting, until, wait_for_writes, writer};

const APP_PASSWORD: &str = "the app's password";

/// The released CRD is in force until this is dropped.
struct ReleasedCrd<'a>(&'a Namespace);

impl<'a> ReleasedCrd<'a> {
    fn apply(namespace: &'a Namespace, chart: &str) -> Self {
        apply_crd(namespace, chart).unwrap();
        eventually("the kind to be served", || namespace.list("rf")).unwrap();
        Self(namespace)
    }
}

impl Drop for ReleasedCrd<'_> {
    fn drop(&mut self) {
        let _ = apply_crd(self.0, CHART);
    }
}

fn apply_crd(namespace: &Namespace, chart: &str) -> anyhow::Result<String> {
    namespace.kubectl(&format!("apply --server-side --force-conflicts -f {chart}/crds"))
}

/// The chart's default instance, a resource with an empty spec, and one with TLS and an ACL user.
fn install_released<'a>(namespace: &'a Namespace, chart: &str) -> [Instance<'a>; 3] {
    namespace.install_from(chart, "cache", &json!({"image": {"tag": "released"}})).unwrap();
    let name = format!("rfrm-secure.{}.svc", namespace.name);
    put_certificate(namespace, &Authority::new().unwrap().issue(&[&name]).unwrap());
    put_secret(namespace, "app", json!({"password": APP_PASSWORD}));
    let users = json!([{"name": "app", "secretName": "app", "rules": "~key* +@read"}]);
    let auth = json!({"secretPath": "secure-auth", "generate": true, "users": users});
    let instances = [
        namespace.instance("cache"),
        namespace.add_instance("bare", json!({})).unwrap(),
        namespace
            .add_instance("secure", json!({"auth": auth, "tls": {"secretName": "certificate"}}))
            .unwrap(),
    ];
    instances.iter().for_each(|instance| instance.wait_until_ready().unwrap());
    instances
}

/// Each server pod's uid and restart count.
fn lives(namespace: &Namespace) -> String {
    namespace.kubectl("get pods -l rolecall.dev/name -o jsonpath={..metadata.uid}/{..restartCount}").unwrap()
}

fn agent_images(namespace: &Namespace) -> Vec<String> {
    let images =
        namespace.kubectl("get pods -l rolecall.dev/name -o jsonpath={..spec.initContainers[0].image}");
    images.unwrap().split(' ').map(Into::into).collect()
}

/// Every key and every login works, on each pod too, and no login that should fail does.
fn expect_whole(instances: &[Instance<'_>; 3], passwords: &[Option<String>; 3]) {
    for (instance, password) in instances.iter().zip(passwords) {
        instance.wait_until_ready().unwrap();
        assert_eq!(instance.password().unwrap(), *password, "{}", instance.name);
        expect_filled(instance);
        for service in ["rfrm", "rfr0", "rfr1", "rfr2"] {
            let connect = instance.dialler(service, WAIT_TIMEOUT).unwrap();
            assert_eq!(connect().unwrap().run(&["GET", "key7"]).is_ok(), password.is_none(), "{service}");
            let mut client = connect().unwrap().log_in(password.as_deref().map(str::as_bytes)).unwrap();
            assert_eq!(client.run(&["GET", "key7"]).unwrap(), "7");
            if instance.name == "secure" {
                client.run(&["AUTH", "app", APP_PASSWORD]).unwrap();
                assert_eq!(client.run(&["GET", "key7"]).unwrap(), "7");
                assert!(client.run(&["GET", "ledger"]).unwrap_err().to_string().contains("NOPERM"));
            }
        }
    }
}

/// Only the instance on volumes gains the append-only file, and none gains a volume or a limit.
fn expect_migrated(instances: &[Instance<'_>; 3]) {
    for (instance, appendonly) in instances.iter().zip(["yes", "no", "no"]) {
        until("the append-only file", || {
            Ok((0..3).all(|it| setting(instance, it, "appendonly") == appendonly))
        });
        assert_eq!([0, 1, 2].map(|it| setting(instance, it, "maxmemory")), ["0"; 3]);
    }
    let claims = instances[0].namespace.kubectl("get pvc -o jsonpath={..spec..storage}").unwrap();
    assert_eq!(claims, "1Gi 1Gi 1Gi");
}

/// Runs `work` under a ledger writer for each instance, and expects that no acknowledged write is lost or doubled.
fn under_writers(instances: &[Instance<'_>; 3], work: impl FnOnce(&[Writer; 3])) {
    let writers = instances.each_ref().map(|instance| {
        instance.client().unwrap().run(&["DEL", "ledger"]).unwrap();
        writer(instance, Duration::from_millis(50))
    });
    work(&writers);
    writers.into_iter().zip(instances).for_each(|(writer, instance)| expect_nothing_lost(writer, instance));
}

#[test]
fn instances_of_the_released_version_keep_their_pods_keys_and_logins() {
    let released = std::env::var("RELEASED").expect("this needs the released version; run make test-upgrade");
    let (namespace, chart) = (Namespace::alone("upgrade").unwrap(), format!("{released}/charts/rolecall"));
    lab(&format!("load {released}/target/image.tar")).unwrap();
    let _crd = ReleasedCrd::apply(&namespace, &chart);
    let instances = install_released(&namespace, &chart);
    let passwords = instances.each_ref().map(|instance| instance.password().unwrap());
    assert_eq!(passwords.each_ref().map(Option::is_some), [true, false, true]);
    instances.iter().for_each(|instance| fill(instance, 2));
    let lives_before = lives(&namespace);

    under_writers(&instances, |_| {
        namespace.install("cache", &json!({"replicas": 3})).unwrap();
        namespace.kubectl("rollout status deployment/cache-rolecall").unwrap();
        until("the old proxies to end", || {
            Ok(namespace.list("pods -l app.kubernetes.io/component=proxy")?.len() == 3)
        });
        let update_crd = format!(
            "kubectl exec -n {} deploy/cache-rolecall -- rolecall crd | kubectl apply --server-side --force-conflicts -f -",
            namespace.name
        );
        rolecall_lab::run(Command::new("sh").args(["-c", &update_crd]), "").unwrap();
        instances.iter().for_each(|it| _ = it.wait_for_reason("UpToDate", "UpdateWaiting").unwrap());
        expect_whole(&instances, &passwords);
    });
    expect_migrated(&instances);
    assert_eq!(lives(&namespace), lives_before, "the upgrade restarted a pod");

    // The new proxies make writes wait for the replicas, although the pods are still those of the release.
    for instance in &instances {
        until("both replicas to be in sync", || {
            let durability = &instance.status()?["durability"];
            Ok(durability["mode"] == "Preferred" && durability["inSyncReplicas"][1].is_string())
        });
    }
    under_writers(&instances, |writers| {
        writers.iter().for_each(wait_for_writes);
        let masters = instances.each_ref().map(|instance| instance.master().unwrap());
        for (instance, master) in instances.iter().zip(masters) {
            _ = instance.killer(master).unwrap()().unwrap();
        }
        for (instance, master) in instances.iter().zip(masters) {
            until("a failover", || Ok(instance.master()? != master));
        }
    });
    expect_whole(&instances, &passwords);

    under_writers(&instances, |writers| {
        for instance in &instances {
            let master = instance.master().unwrap();
            command(&namespace, &format!("switchover {}", instance.name)).unwrap();
            until("the status", || Ok(instance.master()? != master));
        }
        expect_whole(&instances, &passwords);
        assert_eq!(agent_images(&namespace), ["rolecall:released"; 18]);

        namespace.kubectl("annotate rf --all rolecall.dev/restart=now").unwrap();
        for (instance, writer) in instances.iter().zip(writers) {
            instance.wait_for_reason("UpToDate", "UpToDate").unwrap();
            wait_for_writes(writer);
            assert_eq!(writer.so_far().first_failure, None, "{}", instance.name);
        }
    });
    assert_eq!(agent_images(&namespace), [concat!("rolecall:", env!("CARGO_PKG_VERSION")); 18]);
    expect_whole(&instances, &passwords);
    expect_migrated(&instances);
}
