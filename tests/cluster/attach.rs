//! In front of servers that someone else runs: HAProxy's file converted, and attach mode.

use std::time::{Duration, Instant};

use rolecall_lab::power_cut::{
    CLIENT_TIMEOUT, LONG_LIVED_PAUSE, NEW_CONNECTION_EVERY, Outcome, sentinel_aware,
};
use rolecall_lab::{CHART, Fault, Namespace, eventually, lab};
use rolecall_sandbox::{Client, Process, WAIT_TIMEOUT, Writer, wait_for};
use serde_json::json;

use crate::{connector, page, until, wait_for_writes};

const PASSWORD: Option<&str> = Some("pw");

/// Its fixed addresses must be of the cluster's family.
fn workaround(namespace: &Namespace) -> String {
    let manifest = include_str!("inputs/workaround.yaml");
    if namespace.kubectl("get servicecidr kubernetes -o jsonpath={.spec.cidrs}").unwrap().contains(':') {
        manifest.replace("10.96.9.", "fd96::9")
    } else {
        manifest.into()
    }
}

fn labelled_masters(namespace: &Namespace) -> anyhow::Result<String> {
    namespace.kubectl("get pods -l redisfailovers-role=master -o jsonpath={.items[*].metadata.name}")
}

#[test]
fn haproxys_file_runs_as_converted_and_attached_proxies_outlast_a_power_cut() {
    let namespace = Namespace::alone("attach").unwrap().unrestricted().unwrap();
    namespace.apply(workaround(&namespace)).unwrap();
    let mut sentinels = Vec::new();
    until("the Sentinels to know each other and the replica", || {
        let pods = namespace.kubectl("get pods -l base=sentinel -o jsonpath={.items[*].metadata.name}")?;
        sentinels = pods.split(' ').map(|pod| namespace.pod_address(pod, 26379)).collect::<Result<_, _>>()?;
        let knows = |it| Client::connect(it)?.info("master0").map(|it| it.ends_with("slaves=1,sentinels=3"));
        Ok(sentinels.len() == 3 && sentinels.iter().all(|it| knows(*it).unwrap_or_default()))
    });
    follow_the_page_for_haproxy(&namespace);

    let mut page = page("how-to/attach", &namespace);
    page.follow("By selector").unwrap();
    let front = namespace.address("front-master").unwrap();
    let (connect, reads) =
        (connector(front, PASSWORD, CLIENT_TIMEOUT), namespace.address("front-replicas").unwrap());
    until("a replica to serve reads", || {
        Ok(connector(reads, PASSWORD, CLIENT_TIMEOUT)()?.info("role")? == "slave")
    });
    let writes = lab(&format!("writes {}", namespace.name)).unwrap();
    assert!(!writes.is_empty() && writes.lines().all(|it| it.contains("/endpointslices")), "{writes}");
    namespace.helm(&format!("upgrade front {CHART} --reuse-values --set attach.keepRoleLabel=true")).unwrap();
    until("only new proxies, on every node", || {
        let (slice, pods) = (
            namespace.get("endpointslice/front-master")?,
            namespace.list("pods -l app.kubernetes.io/component=proxy")?,
        );
        Ok(pods.len() == 3
            && pods.iter().all(|pod| pod.to_string().contains("--keep-role-label"))
            && slice["endpoints"].as_array().unwrap().len() == 3)
    });
    assert!(namespace.get("endpointslice/front-master").unwrap().to_string().contains("\"n1\""));
    let target = namespace.get("service/front-master").unwrap()["spec"]["ports"][0]["targetPort"].take();
    assert_eq!(target, namespace.get("endpointslice/front-master").unwrap()["ports"][0]["port"]);
    until("the role label", || Ok(labelled_masters(&namespace)? == "base-0"));

    change_the_durability_in_the_same_pods(&namespace);

    let theirs = sentinel_aware(sentinels, PASSWORD.map(Into::into), None);
    let patient = move || {
        let client = Client::connect_within(front, Duration::from_secs(1))?;
        client.stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
        client.log_in(PASSWORD.map(str::as_bytes))
    };
    let writers = [
        Writer::start_on_new_connections("new", NEW_CONNECTION_EVERY, connect.clone()),
        Writer::start("kept", LONG_LIVED_PAUSE, connect.clone()),
        Writer::start_on_new_connections("patient", NEW_CONNECTION_EVERY, patient),
        Writer::start_on_new_connections("theirs", NEW_CONNECTION_EVERY, theirs),
    ];
    writers.iter().for_each(wait_for_writes);
    let (mut cut_at, replica) =
        (Instant::now(), connector(namespace.address("base-1").unwrap(), PASSWORD, CLIENT_TIMEOUT));
    let power = Fault::power_off("n1", || cut_at = Instant::now()).unwrap();
    wait_for("the promotion", || replica().ok()?.info("role").ok().filter(|role| role == "master")).unwrap();
    let promoted_at = Instant::now();
    wait_for("the role labels", || labelled_masters(&namespace).ok().filter(|it| it == "base-1")).unwrap();
    let labels_after = promoted_at.elapsed();
    assert!(namespace.ready_endpoints("front-master").unwrap().iter().all(|it| it["nodeName"] != "n1"));
    // As an operator might that remembers the old master, whose pod can now never end.
    namespace.kubectl("delete pod base-0 --wait=false").unwrap();
    namespace
        .patch("pod/base-0", &json!({"metadata": {"labels": {"redisfailovers-role": "master"}}}))
        .unwrap();
    until("a terminating pod's label", || Ok(labelled_masters(&namespace)? == "base-1"));
    writers.iter().for_each(wait_for_writes);
    let [new, kept, patient, theirs] =
        writers.map(|it| Outcome::of(it.finish(), cut_at, &mut replica().unwrap()).unwrap());
    drop(power);

    let summary = format!(
        "attached: {:.2?}, {} failed; Sentinel-aware: {:.2?}, {} failed; labels: {labels_after:.2?}",
        new.outage(),
        new.ledger.failed(),
        theirs.outage(),
        theirs.ledger.failed()
    );
    eprintln!("{summary}");
    assert!(new.outage() <= theirs.outage() && new.ledger.failed() < theirs.ledger.failed(), "{summary}");
    assert!(labels_after < Duration::from_secs(3), "{summary}");
    assert!(
        new.late_failures().chain(kept.late_failures()).all(|write| write.connect_timed_out),
        "{summary}"
    );
    let mut after_the_cut = patient.ledger.writes.iter().filter(|write| write.started > cut_at);
    assert!(after_the_cut.all(|write| write.acknowledged || write.connect_timed_out), "a held client failed");
    assert!([new, kept, patient].iter().all(|it| it.audit.lost.is_empty() && it.audit.doubled == 0));

    page.follow("Going back").unwrap();
    until("the slices to go", || Ok(namespace.list("endpointslices -l rolecall.dev/attached")?.is_empty()));
    assert!(page.untaken().into_iter().eq(["Cozystack"]));
}

fn change_the_durability_in_the_same_pods(namespace: &Namespace) {
    let proxies = namespace.list("pods -l app.kubernetes.io/component=proxy").unwrap();
    for mode in ["Async", "Preferred"] {
        namespace
            .helm(&format!("upgrade front {CHART} --reuse-values --set attach.durability={mode}"))
            .unwrap();
        let mut attempts = 0..;
        for pod in proxies.iter().map(|pod| pod["metadata"]["name"].as_str().unwrap()) {
            until("the durability to be in force", || {
                // Any change to a pod makes its kubelet refresh the file now, instead of within a minute or two.
                namespace.kubectl(&format!(
                    "annotate --overwrite pod {pod} attempt={}",
                    attempts.next().unwrap()
                ))?;
                Ok(namespace
                    .fetch(pod, 9180, "/metrics")?
                    .contains(&format!("rolecall_durability{{mode=\"{mode}\"}} 1")))
            });
        }
    }
}

fn follow_the_page_for_haproxy(namespace: &Namespace) {
    let mut page = page("how-to/migrate-from-haproxy", namespace);
    std::fs::write(page.file("haproxy.cfg"), namespace.field("configmap/base", "/data/haproxy.cfg").unwrap())
        .unwrap();
    let master = format!("Master: {}", namespace.address("base-0").unwrap());
    assert!(page.follow("On a machine").unwrap().contains(&master));
    let start = page.take("On a machine").unwrap();
    let _proxy = Process::start(&mut page.command(&start), &page.file("log")).unwrap();
    let connect = connector(([127, 0, 0, 1], 6379).into(), PASSWORD, WAIT_TIMEOUT);
    assert_eq!(eventually("the proxy", || Ok(connect()?.run(&["INCR", "converted"])?)).unwrap(), "1");
    assert!(page.untaken().is_empty());
}
