//! TLS on every link, users, and changing their secrets while clients write.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use rolecall_lab::{Instance, Namespace, aim_at, eventually};
use rolecall_sandbox::{Client, ClientTls, Issued, WAIT_TIMEOUT, Writer};
use rolecall_testkit::{Authority, ask_sentinel};
use serde_json::{Value, json};

use crate::{command, expect_filled, expect_nothing_lost, fill, lives, load, until, wait_for_writes};

/// Each has the same word in it, which nothing that others can read may have.
const PASSWORDS: [&str; 5] = [
    "marker \"one\" $(x) #é\\\n",
    "marker 'two'",
    "marker-three",
    "marker 'default' \\ #é $x\n",
    "marker-five",
];
const MEMBERS: [&str; 7] = ["rfrm", "rfrs", "rfr0", "rfr1", "rfs0", "rfs1", "rfs2"];

fn name(namespace: &Namespace) -> String {
    format!("rfrm-cache.{}.svc", namespace.name)
}

pub fn put_secret(namespace: &Namespace, name: &str, entries: Value) {
    namespace
        .apply(
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": entries}),
        )
        .unwrap();
}

pub fn put_certificate(namespace: &Namespace, Issued { chain, key, roots }: &Issued) {
    put_secret(namespace, "certificate", json!({"tls.crt": chain, "tls.key": key, "ca.crt": roots}));
}

#[test]
fn switchovers_and_a_power_cut_pass_with_tls_everywhere_and_no_right_is_lacking() {
    let namespace = Namespace::alone("tls").unwrap();
    put_certificate(
        &namespace,
        &Authority::new().unwrap().intermediate().unwrap().issue(&[&name(&namespace)]).unwrap(),
    );
    let spec = json!({"redis": {"replicas": 2}, "tls": {"secretName": "certificate", "requireClientCertificates": true}});
    let instance = namespace.ready_instance(spec).unwrap();
    for prefix in MEMBERS {
        let connect = || Client::connect(instance.address(prefix).unwrap()).unwrap();
        let roots = namespace.secret("certificate", "ca.crt").unwrap();
        let unknown = connect().secure(ClientTls::new(&roots, &name(&namespace), None).ok().as_ref());
        assert!(connect().run(&["HELLO"]).is_err_and(|it| !it.to_string().contains("NOAUTH")), "{prefix}");
        assert!(unknown.and_then(|mut it| it.call(&["PING"])).is_err(), "{prefix}");
    }

    let load = load(&instance);
    for ordinal in [1, 0, 1] {
        command(&namespace, &format!("switchover cache --to rfr-cache-{ordinal}")).unwrap();
        load.wait_for_progress().unwrap();
        eprintln!("longest stall: {:.0?}", load.take_longest_stall());
        until("the status", || Ok(instance.master()? == ordinal));
        instance.wait_until_ready().unwrap();
    }
    drop(load);

    crate::power_cut::cut_power(&instance, false);
    instance.wait_until_ready().unwrap();
    let password = namespace.secret("rfi-cache", "rolecall-sentinel-admin").unwrap();
    for ordinal in 0..3 {
        let mut sentinel = instance.dialler(&format!("rfs{ordinal}"), WAIT_TIMEOUT).unwrap()().unwrap();
        sentinel.run(&["AUTH", "rolecall-sentinel-admin", &password]).unwrap();
        for mut server in [sentinel, instance.member(ordinal % 2).unwrap()] {
            assert_eq!(server.run(&["ACL", "LOG"]).unwrap(), "");
        }
    }
}

/// An application, which trusts both CAs.
#[derive(Clone)]
struct App(ClientTls, Vec<SocketAddr>);

impl App {
    fn connect(&self, member: usize) -> std::io::Result<Client> {
        Client::connect(self.1[member])?.secure(Some(&self.0))
    }

    fn log_in(&self, member: usize, user: &str, password: &str) -> std::io::Result<Client> {
        let mut client = self.connect(member)?;
        client.run(&["AUTH", user, password]).map(|_| client)
    }

    /// One on a long-lived connection, and one on new connections.
    fn writers(&self, password: &'static str) -> [Writer; 2] {
        let app = self.clone();
        let (key, connect) = (format!("app:{}", fastrand::u32(..)), move || app.log_in(0, "app", password));
        let kept = Writer::start(&key, Duration::from_millis(20), connect.clone());
        [kept, Writer::start_on_new_connections(&(key + "-new"), Duration::from_millis(150), connect)].map(
            |it| {
                wait_for_writes(&it);
                it
            },
        )
    }

    #[track_caller]
    fn wait_for_password(&self, user: &str, password: &str, works: bool) {
        let is_so = |member| match self.log_in(member, user, password) {
            Ok(_) => works,
            Err(error) => !works && error.to_string().starts_with("WRONGPASS"),
        };
        until("every node to agree on a password", || Ok((0..4).all(is_so)));
    }

    #[track_caller]
    fn wait_for_certificate(&self, issued: &Issued) {
        let shows = |member| self.connect(member).is_ok_and(|it| it.peer_certificate() == issued.own().ok());
        until("every member to show the certificate", || Ok((0..MEMBERS.len()).all(shows)));
    }
}

#[test]
fn passwords_and_certificates_change_under_writers_and_converge_after_kills_halfway() {
    // It must replace a certificate before that expires.
    let namespace = Namespace::calm("rotation").unwrap();
    let ([old, new], name) = ([(); 2].map(|()| Authority::new().unwrap()), name(&namespace));
    let set_password = |password: &str| put_secret(&namespace, "app", json!({"secret": password}));
    put_certificate(&namespace, &old.issue(&[&name]).unwrap());
    put_secret(&namespace, "default", json!({"password": PASSWORDS[3]}));
    set_password(PASSWORDS[0]);
    let users =
        |rules: &str| json!([{"name": "app", "secretName": "app", "secretKey": "secret", "rules": rules}]);
    let spec = json!({
        "tls": {"secretName": "certificate"},
        "auth": {"secretPath": "default", "users": users("~app:* +@all -@admin")},
        "redis": {"replicas": 2, "exporter": {"enabled": true, "image": "lab.local/exporter:1"}},
    });
    let values = json!({"replicas": 2, "networkPolicy": {"enabled": true}, "instance": {"spec": spec}});
    let (notes, instance) = (namespace.install("cache", &values).unwrap(), namespace.instance("cache"));
    instance.wait_until_ready().unwrap();
    namespace.helm("test cache").unwrap();
    let try_it = notes.lines().map(str::trim).find(|line| line.starts_with("kubectl exec")).unwrap();
    assert_eq!(
        rolecall_lab::run(std::process::Command::new("sh").args(["-c", try_it]), "ping\n").unwrap().trim(),
        "PONG"
    );
    expect_policies_to_select_their_pods(&namespace);
    fill(&instance, 1);
    crate::monitoring::expect_every_query_to_work(&namespace);

    let own = Issued { roots: [&*old.pem, &new.pem].concat(), ..new.issue(&["app"]).unwrap() };
    let app = App(own.client(&name).unwrap(), MEMBERS.map(|it| instance.address(it).unwrap()).into());
    let (writers, before, mut subscriber) =
        (app.writers(PASSWORDS[0]), lives(&namespace), app.connect(4).unwrap());
    subscriber.run(&["SUBSCRIBE", "+switch-master"]).unwrap();
    let mut asker = app.connect(5).unwrap();
    let process = asker.info("process_id").unwrap();

    let renewed = old.issue(&[&name]).unwrap();
    put_certificate(&namespace, &renewed);
    set_password(PASSWORDS[1]);
    app.wait_for_password("app", PASSWORDS[1], true);
    app.wait_for_certificate(&renewed);
    assert_eq!(asker.info("process_id").unwrap(), process, "a renewal needs no new Sentinel");
    until("the overlap to be stated", || Ok(instance.status()?["oldPasswords"][0]["user"] == "app"));

    // With no overlap of its own, as cert-manager changes a CA.
    let expires = SystemTime::now() + Duration::from_secs(75);
    let short_lived = new.issue_until(&[&name], expires).unwrap();
    put_certificate(&namespace, &short_lived);
    instance.change(json!({"tls": {"requireClientCertificates": true}})).unwrap();
    let former = App(Issued { roots: own.roots.clone(), ..renewed }.client(&name).unwrap(), app.1.clone());
    let refuses = |member| former.connect(member).and_then(|mut it| it.call(&["PING"])).is_err();
    until("the old CA to be refused", || Ok((0..MEMBERS.len()).all(refuses)));
    app.wait_for_certificate(&short_lived);
    let lasting = new.issue(&[&name]).unwrap();
    instance.change(json!({"auth": {"overlap": "10", "secretPath": null}})).unwrap();
    instance.wait_for_reason("Applied", "InvalidSpec").unwrap();
    put_certificate(&namespace, &lasting);
    app.wait_for_certificate(&lasting);
    app.wait_for_password("default", "any", false);
    instance.change(json!({"auth": {"overlap": null, "secretPath": "default"}})).unwrap();

    put_certificate(&namespace, &Issued { key: own.key.clone(), ..lasting.clone() });
    assert!(
        instance
            .wait_for_reason("Applied", "CertificateRefused")
            .unwrap()
            .contains("tls.key: the key is not")
    );
    app.wait_for_certificate(&lasting);
    put_certificate(&namespace, &lasting);
    instance
        .change(json!({"auth": {"users": users("+no-such-command"), "disableDefaultUser": true}}))
        .unwrap();
    assert!(
        instance
            .wait_for_reason("Applied", "UserRefused")
            .unwrap()
            .contains("spec.auth.users[0]: Redis refuses")
    );
    assert!(namespace.secret("rfi-cache", "accounts.json").unwrap().contains("\"isDefaultOff\":false"));
    instance
        .change(json!({"auth": {"users": users("~app:* +@all -@admin"), "disableDefaultUser": false}}))
        .unwrap();
    instance.wait_until_ready().unwrap();
    command(&namespace, "switchover cache").unwrap();
    assert_eq!(subscriber.next_text().unwrap().split(' ').nth(1), Some("+switch-master"));
    assert_eq!(ask_sentinel(&mut asker).unwrap(), app.1[3]);
    for writer in writers {
        wait_for_writes(&writer);
        assert_eq!(writer.so_far().first_failure, None);
        expect_nothing_lost(writer, &instance);
    }
    assert_eq!(lives(&namespace), before);
    let expiry = expiry_metric(&namespace).unwrap();
    assert!(SystemTime::UNIX_EPOCH + Duration::from_secs(expiry) > expires + Duration::from_secs(80_000));

    until("the short-lived certificate to expire", || {
        Ok(SystemTime::now() > expires && instance.master()? == 1)
    });
    instance.wait_until_ready().unwrap();
    let (writers, last) = (app.writers(PASSWORDS[1]), old.issue(&[&name]).unwrap());
    let (kill_master, kill_leader) = (instance.killer(1).unwrap(), aim_at_leader(&namespace).unwrap());
    // Back to the first CA, this time with an overlap.
    put_certificate(&namespace, &Issued { roots: own.roots.clone(), ..last.clone() });
    set_password(PASSWORDS[2]);
    put_secret(&namespace, "default", json!({"password": PASSWORDS[4]}));
    until("the first step", || {
        Ok(namespace.secret("rfi-cache", "tls.json")?.matches("BEGIN CERT").count() == 3)
    });
    kill_leader();
    kill_master().unwrap();
    app.wait_for_certificate(&last);
    for (user, password) in [("app", PASSWORDS[2]), ("default", PASSWORDS[4]), ("default", PASSWORDS[3])] {
        app.wait_for_password(user, password, true);
    }
    instance.wait_until_ready().unwrap();
    for writer in writers {
        wait_for_writes(&writer);
        assert_eq!(writer.finish().audit(&mut instance.client().unwrap()).unwrap().doubled, 0);
    }
    expect_filled(&instance);

    instance.change(json!({"auth": {"overlap": "1s"}})).unwrap();
    for (user, password) in [("app", PASSWORDS[0]), ("app", PASSWORDS[1]), ("default", PASSWORDS[3])] {
        app.wait_for_password(user, password, false);
    }
    app.wait_for_password("default", PASSWORDS[4], true);
    instance.change(json!({"auth": {"disableDefaultUser": true}})).unwrap();
    app.wait_for_password("default", PASSWORDS[4], false);
    assert!(
        app.log_in(0, "app", PASSWORDS[2])
            .unwrap()
            .run(&["GET", "key1"])
            .unwrap_err()
            .to_string()
            .contains("NOPERM")
    );
    until("the overlap to be over", || Ok(instance.status()?["oldPasswords"].is_null()));
    assert!(namespace.fetch("rfr-cache-0", 9121, "/metrics").unwrap().contains("\nredis_up 1\n"));
    expect_no_secret_in_sight(&namespace, &last);
    turn_tls(&instance, Value::Null);
    turn_tls(&instance, json!({"secretName": "certificate"}));
}

fn aim_at_leader(namespace: &Namespace) -> Result<impl FnOnce() + use<>> {
    let leader = namespace.field("lease/cache-rolecall", "/spec/holderIdentity")?;
    aim_at(&namespace.field(&format!("pod/{leader}"), "/metadata/uid")?, "rolecall run")
}

fn expiry_metric(namespace: &Namespace) -> Result<u64> {
    let metrics = namespace.fetch(
        &namespace.field("lease/cache-rolecall", "/spec/holderIdentity")?,
        9180,
        "/metrics",
    )?;
    let mut lines = metrics.lines().filter(|line| line.starts_with("rolecall_certificate_expiry"));
    Ok(lines
        .find(|line| line.contains("\"server\""))
        .and_then(|line| line.rsplit(' ').next())
        .unwrap_or("")
        .parse()?)
}

/// The lab enforces no policy.
fn expect_policies_to_select_their_pods(namespace: &Namespace) {
    let count = |selector: &Value| {
        let labels = selector["matchLabels"].as_object().unwrap().iter();
        let labels: Vec<_> =
            labels.map(|(key, value)| format!("{key}={}", value.as_str().unwrap())).collect();
        namespace.list(&format!("pods -l {}", labels.join(","))).unwrap().len()
    };
    let [proxies, servers] = ["", "-servers"]
        .map(|it| namespace.get(&format!("networkpolicy/cache-rolecall{it}")).unwrap()["spec"].take());
    assert_eq!([count(&proxies["podSelector"]), count(&servers["podSelector"])], [2, 5]);
    assert_eq!(count(&proxies["ingress"][0]["from"][0]["podSelector"]), 2);
    assert_eq!([0, 1].map(|it| count(&servers["ingress"][0]["from"][it]["podSelector"])), [2, 5]);
}

fn expect_no_secret_in_sight(namespace: &Namespace, issued: &Issued) {
    let mut texts = vec![namespace.kubectl("get rf,statefulsets,configmaps,pods,events -o yaml").unwrap()];
    for pod in namespace.list("pods").unwrap().iter().map(|pod| pod["metadata"]["name"].as_str().unwrap()) {
        texts.push(namespace.kubectl(&format!("logs {pod} --all-containers")).unwrap());
        texts.extend(namespace.kubectl(&format!("logs {pod} --previous")));
        texts.extend(["/metrics", "/status"].iter().flat_map(|path| namespace.fetch(pod, 9180, path)));
    }
    let processes = std::fs::read_dir("/proc").unwrap().flatten();
    texts.extend(processes.flat_map(|process| std::fs::read_to_string(process.path().join("cmdline"))));
    let (all, internal) = (texts.concat(), namespace.secret("rfi-cache", "rolecall-sentinel").unwrap());
    assert!(
        all.contains("PasswordChanged") && all.contains("rolecall_master_up") && all.contains("redis-server")
    );
    for secret in ["marker", &internal, issued.key.lines().nth(1).unwrap()] {
        assert_eq!(all.lines().find(|line| line.contains(secret)), None);
    }
}

fn turn_tls(instance: &Instance<'_>, tls: Value) {
    instance.change(json!({"tls": tls, "auth": {"disableDefaultUser": false}})).unwrap();
    let message = instance.wait_for_reason("Applied", "CannotApply").unwrap();
    instance.namespace.kubectl(message.split_once("run: kubectl ").unwrap().1).unwrap();
    eventually("a client of the other kind", || instance.client()).unwrap();
    expect_filled(instance);
}
