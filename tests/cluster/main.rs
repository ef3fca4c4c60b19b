//! The chart, the image and the controller, on the lab's real Kubernetes.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod addresses;
mod adopt;
mod attach;
mod chart;
mod clients;
mod control_plane;
mod convergence;
mod deadlines;
mod defaults;
mod drivers;
mod fields;
mod manual;
mod monitoring;
mod nodes;
mod outside;
mod partitions;
mod platforms;
mod plugin;
mod power_cut;
mod probes;
mod records;
mod resize;
mod restarts;
mod rollouts;
mod scaling;
mod status;
mod switchover;
mod tls;
mod unfit;
mod upgrade;
mod volumes;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rolecall_lab::{Instance, Namespace, Page, eventually};
use rolecall_sandbox::{Client, WAIT_TIMEOUT, Writer};
use rolecall_testkit::{Connector, Load, soak};
use serde_json::{Value, json};

/// Down-after and 5 s.
const FAILOVER_LIMIT: Duration = Duration::from_secs(10);

fn setting(instance: &Instance<'_>, ordinal: usize, key: &str) -> String {
    instance.member(ordinal).unwrap().run(&["CONFIG", "GET", key]).unwrap()[key.len() + 1..].into()
}

fn sentinel(instance: &Instance<'_>, ordinal: usize) -> Result<Client> {
    Ok(Client::connect_within(instance.address(&format!("rfs{ordinal}"))?, WAIT_TIMEOUT)?)
}

/// One of those that it reports of its master.
fn sentinel_number(sentinel: &mut Client, field: &str) -> usize {
    let master = sentinel.run(&["SENTINEL", "MASTER", "mymaster"]).unwrap();
    master.split(' ').skip_while(|word| *word != field).nth(1).unwrap().parse().unwrap()
}

/// Returns the uid and the restart count of each server's pod.
fn lives(namespace: &Namespace) -> String {
    namespace
        .kubectl("get pods -l rolecall.dev/name=cache -o jsonpath={..metadata.uid}/{..restartCount}")
        .unwrap()
}

fn storage(size: &str) -> Value {
    json!({"persistentVolumeClaim": {"spec": {"resources": {"requests": {"storage": size}}}}})
}

fn two_nodes() -> Value {
    json!({"redis": {"replicas": 2}})
}

/// The same, for a test of what happens with snapshots alone.
fn two_nodes_with_snapshots() -> Value {
    json!({"redis": {"replicas": 2, "customConfig": ["appendonly no"]}})
}

#[track_caller]
fn until(what: &str, mut holds: impl FnMut() -> Result<bool>) {
    eventually(what, || {
        ensure!(holds()?, "it does not hold yet");
        Ok(())
    })
    .unwrap();
}

/// Runs rolecall as a user would.
fn command(namespace: &Namespace, arguments: &str) -> Result<String> {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_rolecall"));
    rolecall_lab::run(command.args(arguments.split(' ')).args(["-n", &namespace.name]), "")
}

fn page(name: &str, namespace: &Namespace) -> Page {
    Page::open(name, namespace, env!("CARGO_BIN_EXE_rolecall")).unwrap()
}

/// Another operator's kind, with any fields.
fn install_kind(namespace: &Namespace, (group, version): (&str, &str), kind: &str) {
    let (plural, schema) =
        (kind.to_lowercase() + "s", json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}));
    let version =
        json!({"name": version, "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}});
    let spec = json!({"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]});
    let metadata = json!({"name": format!("{plural}.{group}")});
    namespace.apply(json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": metadata, "spec": spec})).unwrap();
    eventually("the kind", || namespace.kubectl(&format!("get {plural}.{group}"))).unwrap();
}

/// Connects there and logs in.
fn connector(
    address: SocketAddr,
    password: Option<&'static str>,
    timeout: Duration,
) -> impl Fn() -> std::io::Result<Client> + Clone + Send + Sync + use<> {
    move || Client::connect_within(address, timeout)?.log_in(password.map(str::as_bytes))
}

/// The instance's ports on one proxy pod.
fn door(instance: &Instance<'_>, proxy: &Value) -> Connector {
    let port = instance.status().unwrap()["proxyPort"].as_u64().unwrap() as u16;
    let ip = proxy["status"]["podIP"].as_str().unwrap().parse().unwrap();
    Connector { master: SocketAddr::new(ip, port), reads: SocketAddr::new(ip, port + 1) }
}

/// Through every proxy.
fn load(instance: &Instance<'_>) -> Load {
    for ordinal in 0..instance.status().unwrap()["nodes"].as_array().unwrap().len() {
        instance.member(ordinal).unwrap().run(&[&["ACL", "SETUSER"][..], &Load::USER].concat()).unwrap();
    }
    let proxies = instance.namespace.proxies("cache").unwrap();
    let doors: Vec<_> = proxies.iter().map(|proxy| door(instance, proxy)).collect();
    Load::start_over(instance.tls().unwrap(), &doors, instance.password().unwrap().as_deref()).unwrap()
}

/// Writes 1,000 keys, and waits until that many replicas have them.
fn fill(instance: &Instance<'_>, replicas: usize) {
    fill_through(instance.client().unwrap(), replicas);
}

fn fill_through(mut client: Client, replicas: usize) {
    client.run(&["EVAL", "for i = 1, 1000 do redis.call('SET', 'key' .. i, i) end", "0"]).unwrap();
    assert_eq!(client.run(&["WAIT", &replicas.to_string(), "30000"]).unwrap(), replicas.to_string());
}

#[track_caller]
fn expect_filled(instance: &Instance<'_>) {
    let count = "local n = 0 for i = 1, 1000 do n = n + redis.call('EXISTS', 'key' .. i) end return n";
    assert_eq!(
        eventually("a master", || Ok(instance.client()?.run(&["EVAL", count, "0"])?)).unwrap(),
        "1000"
    );
}

/// On one long-lived connection through the Service, and already under way.
fn writer(instance: &Instance<'_>, pause: Duration) -> Writer {
    let writer = Writer::start("ledger", pause, instance.connector("rfrm", WAIT_TIMEOUT).unwrap());
    wait_for_writes(&writer);
    writer
}

#[track_caller]
fn wait_for_writes(writer: &Writer) {
    let now = Instant::now();
    until("writes", || Ok(writer.so_far().acknowledged().filter(|write| write.started > now).count() >= 5));
}

#[track_caller]
fn expect_nothing_lost(writer: Writer, instance: &Instance<'_>) {
    wait_for_writes(&writer);
    let audit = writer.finish().audit(&mut instance.client().unwrap()).unwrap();
    assert_eq!((audit.lost.len(), audit.doubled), (0, 0), "{audit:?}");
}

/// For a test that has calm. It needs the API server only before the fault.
#[track_caller]
fn expect_timely_failover(instance: &Instance<'_>, what: &str, fault: impl FnOnce()) {
    let writer = writer(instance, Duration::from_millis(20));
    fault();
    wait_for_writes(&writer);
    let outage = writer.finish().longest_gap();
    eprintln!("{what}: writes resumed after {outage:.2?}");
    assert!(outage < FAILOVER_LIMIT, "{what}: {outage:?}");
}

/// Also prints how long they were interrupted.
fn expect_every_write(writers: [Writer; 2], instance: &Instance<'_>) {
    for writer in writers {
        wait_for_writes(&writer);
        let ledger = writer.finish();
        let audit = ledger.audit(&mut instance.client().unwrap()).unwrap();
        eprintln!(
            "{}: longest gap {:.2?}, {} of {} failed",
            ledger.key,
            ledger.longest_gap(),
            ledger.failed(),
            ledger.writes.len()
        );
        assert_eq!((audit.lost.len(), audit.doubled), (0, 0));
    }
    expect_filled(instance);
}
