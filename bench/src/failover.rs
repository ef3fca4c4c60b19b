//! One power cut, seen at once by clients of rolecall, of HAProxy, and of Sentinel itself.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rolecall_lab::power_cut::{CLIENT_TIMEOUT, Outcome, PowerCut};
use rolecall_lab::{Instance, Namespace, eventually};
use serde_json::json;

use crate::figures::{Spread, Target, print_table};
use crate::{peers, timeline};

const CLIENTS: [&str; 3] = ["rolecall", "HAProxy", "Sentinel-aware client"];
const ROLECALL: usize = 0;
const SENTINEL_AWARE: usize = 2;

#[derive(clap::Args)]
pub struct Flags {
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// Where to draw the first round at each setting
    #[arg(long, default_value = "target/power-cut.svg")]
    picture: PathBuf,
}

/// Each kind of client has two outcomes: on new connections, and on a long-lived one.
type Round = Vec<Outcome>;

pub fn run(flags: &Flags) -> Result<Vec<Target>> {
    let (mut rows, mut targets, mut settings) = (Vec::new(), Vec::new(), Vec::new());
    for seconds in [5, 1] {
        let rounds = (0..flags.rounds.get()).map(|_| run_round(seconds)).collect::<Result<Vec<_>>>()?;
        let of = |client: usize, value: fn(&Outcome, &Outcome) -> f64| -> Spread {
            rounds.iter().map(|round| value(&round[2 * client], &round[2 * client + 1])).collect()
        };
        rows.extend(CLIENTS.iter().enumerate().map(|(client, name)| {
            vec![
                format!("{seconds} s"),
                name.to_string(),
                of(client, |new, _| new.outage().as_secs_f64()).show(1),
                of(client, |new, _| new.ledger.failed() as f64).show(0),
                of(client, |new, _| new.late_failures().count() as f64).show(0),
                of(client, |_, kept| kept.outage().as_secs_f64()).show(1),
                of(client, |new, kept| (new.audit.lost.len() + kept.audit.lost.len()) as f64).show(0),
            ]
        }));
        let all = |holds: fn(&Outcome, &Outcome) -> bool| {
            rounds.iter().all(|round| holds(&round[2 * ROLECALL], &round[2 * SENTINEL_AWARE]))
        };
        for (met, text) in [
            (
                all(|ours, theirs| ours.outage() <= theirs.outage()),
                "the first write is no later than the Sentinel-aware client's",
            ),
            (
                all(|ours, theirs| ours.ledger.failed() < theirs.ledger.failed()),
                "fewer writes fail than for that client",
            ),
            (
                of(ROLECALL, |new, kept| (new.audit.lost.len() + kept.audit.lost.len()) as f64).highest()
                    == 0.0,
                "no write is lost",
            ),
        ] {
            targets.push(Target { met, text: format!("down-after {seconds} s, every round: {text}") });
        }
        settings.push((format!("down-after {seconds} s"), rounds));
    }
    let header = [
        "Down-after",
        "Client",
        "First write, s",
        "Failed writes",
        "Of them, after the first write",
        "Long-lived: resumes, s",
        "Lost",
    ];
    print_table("The power cut of the master's node", &header, rows);
    let panels = settings.iter().map(|(title, rounds)| {
        (title.as_str(), CLIENTS.into_iter().zip(rounds[0].iter().step_by(2)).collect())
    });
    std::fs::write(&flags.picture, timeline::draw(&panels.collect::<Vec<_>>()))?;
    Ok(targets)
}

fn run_round(down_after_seconds: u32) -> Result<Round> {
    eprintln!("down-after {down_after_seconds} s");
    let namespace = Namespace::new("bench")?;
    let config = [format!("down-after-milliseconds {down_after_seconds}000")];
    let instance =
        namespace.ready_instance(json!({"redis": {"replicas": 2}, "sentinel": {"customConfig": config}}))?;
    let mut cut = PowerCut::prepare(&instance)?;
    start_haproxy(&instance)?;
    cut.add_clients("rolecall", instance.connector("rfrm", CLIENT_TIMEOUT)?);
    cut.add_clients("haproxy", instance.connector("haproxy", CLIENT_TIMEOUT)?);
    cut.add_sentinel_aware_clients()?;
    let outage = cut.cut()?;
    outage.wait_until_pod_is_terminating()?;
    eprintln!("the role labels followed the promotion in {:.2} s", outage.labels_after.as_secs_f64());
    outage.end()
}

/// Starts the usual workaround in front of the same servers: two HAProxy pods behind an ordinary Service.
fn start_haproxy(instance: &Instance<'_>) -> Result<()> {
    let (namespace, name) = (instance.namespace, format!("haproxy-{}", instance.name));
    let backends = [instance.address("rfr0")?, instance.address("rfr1")?];
    let password = instance.password()?.context("no password")?;
    let config = peers::haproxy_config(([0, 0, 0, 0], 6379).into(), &backends, Some(&password), "");
    let spec = json!({"selector": {"app": "haproxy"}, "ports": [{"port": 6379}]});
    namespace
        .apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}))?;
    namespace.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": {"haproxy.cfg": config}}))?;
    for ordinal in 0..2 {
        let container = json!({
            "name": "haproxy",
            "image": "haproxy:2.6",
            "args": ["-db", "-f", "/config/haproxy.cfg"],
            "volumeMounts": [{"name": "config", "mountPath": "/config"}],
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        });
        let spec = json!({
            "nodeName": instance.node_of(&instance.pod(ordinal))?,
            "containers": [container],
            "volumes": [{"name": "config", "secret": {"secretName": name}}],
            "securityContext": {"runAsUser": 1000, "runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
        });
        let metadata = json!({"name": format!("haproxy-{ordinal}"), "labels": {"app": "haproxy"}});
        namespace.apply(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))?;
    }
    namespace.kubectl("wait --for condition=Ready pods -l app=haproxy --timeout 2m")?;
    let connect = instance.connector("haproxy", CLIENT_TIMEOUT)?;
    eventually("HAProxy to find the master", || {
        (0..50).try_for_each(|_| Ok(connect()?.run(&["DEL", "probe"]).map(drop)?))
    })
}
