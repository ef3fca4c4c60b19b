//! Rounds of seeded faults and planned work on one instance in the lab, under ledger writers and a job queue.

mod acts;
mod queue;
mod report;
mod script;

use std::process::Command;
use std::time::{Duration, Instant};

use acts::Aimed;
use anyhow::{Context, Result, anyhow, ensure};
use queue::Queue;
use report::Round;
use rolecall_lab::power_cut::{CLIENT_TIMEOUT, NEW_CONNECTION_EVERY};
use rolecall_lab::{Instance, Namespace, expect_ready};
use rolecall_sandbox::{Ledger, WAIT_TIMEOUT, Writer, poll, wait_for};
use script::Act;
use serde_json::json;

use crate::figures::Target;

const PAUSE: Duration = Duration::from_millis(20);
const PIPELINE_DEPTH: usize = 16;
/// This is longer than the kubelet's longest pause before it restarts a container.
const TO_SETTLE: Duration = Duration::from_secs(420);
/// This is longer than the status takes to show trouble.
const STEADY_FOR: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Flags {
    /// Gives the same faults in the same order, though not the same timing. Default: a new one
    #[arg(long)]
    seed: Option<u32>,
    /// The round to begin with
    #[arg(long, default_value = "1")]
    from: u32,
    /// No round begins after this long
    #[arg(long, default_value = "10")]
    minutes: u32,
    /// The number of Redis pods
    #[arg(long, default_value = "3", value_parser = clap::value_parser!(u8).range(2..=4))]
    pods: u8,
    /// With Async, the campaign is expected to miss the target for lost writes
    #[arg(long, default_value = "Preferred", value_parser = ["Preferred", "Required", "Async"])]
    durability: String,
}

pub fn run(flags: &Flags) -> Result<Vec<Target>> {
    let seed = flags.seed.unwrap_or_else(|| fastrand::u32(..1_000_000));
    eprintln!("seed {seed}");
    let namespace = Namespace::new("chaos")?;
    let redis = json!({"replicas": flags.pods, "resources": {"limits": {"memory": "256Mi"}}});
    let instance = namespace.ready_instance(json!({"durability": flags.durability, "redis": redis}))?;
    let (started, mut rounds, mut stuck) = (Instant::now(), Vec::new(), None);
    for number in
        (flags.from.into()..).take_while(|_| started.elapsed().as_secs() / 60 < flags.minutes.into())
    {
        match play(&instance, seed.into(), number, flags.pods.into()) {
            Ok(round) => rounds.push(round),
            Err(error) => {
                eprintln!("{}", namespace.account());
                stuck = Some(format!("round {number}: {error:#}"));
                break;
            }
        }
    }
    let (Flags { pods, durability, .. }, minutes) = (flags, started.elapsed().as_secs() / 60);
    report::print(&format!("Seed {seed}, {pods} Redis pods, {durability}, {minutes} minutes"), &rounds);
    let lost_later = if stuck.is_none() { lost_since_their_rounds(&instance, &rounds)? } else { 0 };
    Ok(report::targets(&rounds, lost_later, stuck))
}

fn play(instance: &Instance<'_>, seed: u64, number: u64, pods: usize) -> Result<Round> {
    let aimed = acts::aim(instance, &script::round(seed, number))?;
    let steps: Vec<_> = aimed.iter().map(|it| it.step).collect();
    eprintln!("round {number}: {steps:.1?}");
    let began = Instant::now();
    forget_connections(instance)?;
    let (service, queue, beside) = start_writers(instance, &aimed, number)?;
    let all_write = || {
        let now = Instant::now();
        let resumed = || service.iter().all(|it| it.so_far().resumed_after(now).is_some()).then_some(());
        wait_for("every writer to write", resumed)
    };
    all_write()?;
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            aimed.iter().map(|it| scope.spawn(|| it.carry_out(instance, number, pods))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| anyhow!("a step panicked"))?)
    })?;
    let undone_at = Instant::now();
    let settled_after = settle(instance)? - undone_at;
    all_write()?;

    let (service, beside) = (service.map(Writer::finish), beside.map(Writer::finish));
    let mut master = instance.client()?;
    let queue = queue.finish(&mut master)?;
    let mut audit = |ledger: Ledger| ledger.audit(&mut master).map(|audit| (ledger, audit));
    let mut results = service.into_iter().map(&mut audit).collect::<Result<Vec<_>, _>>()?;
    results.push(queue);
    results.extend(beside.map(audit).transpose()?);
    let (ledgers, audits) = results.into_iter().unzip();
    let round = Round { acts: steps.iter().map(|step| step.act).collect(), ledgers, audits, settled_after };
    eprintln!("  {round}");
    if round.has_long_outage() {
        eprintln!("{}", sentinel_logs(instance, began.elapsed()));
    }
    Ok(round)
}

/// The Sentinels' logs say why a failover was late, and are lost when the lab goes down.
fn sentinel_logs(instance: &Instance<'_>, of_last: Duration) -> String {
    let logs = "logs -l app.kubernetes.io/component=sentinel -c sentinel --prefix --tail 200 --ignore-errors";
    let logs = instance.namespace.kubectl(&format!("{logs} --since {}s", of_last.as_secs() + 5));
    logs.unwrap_or_else(|error| format!("{error:#}"))
}

/// The kernel keeps sending a source port to the proxy that it last chose for it, even to one that an earlier round ended.
fn forget_connections(instance: &Instance<'_>) -> Result<()> {
    let service = instance.address("rfrm")?.ip().to_string();
    let output = Command::new("conntrack")
        .args(["--delete", "--orig-dst", &service])
        .output()
        .context("cannot run conntrack")?;
    // It also fails when there was nothing to delete.
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(said.contains("have been deleted"), "conntrack: {said}");
    Ok(())
}

/// Starts three writers and a queue through the Service, and one writer on the far side of a partition.
fn start_writers(
    instance: &Instance<'_>,
    aimed: &[Aimed],
    round: u64,
) -> Result<([Writer; 3], Queue, Option<Writer>)> {
    // After planned work nothing may fail, however slow the machine.
    let timeout = if aimed.iter().all(|it| it.step.act.is_planned()) { WAIT_TIMEOUT } else { CLIENT_TIMEOUT };
    let (connect, key) = (instance.connector("rfrm", timeout)?, |kind| format!("{kind}-{round}"));
    let service = [
        Writer::start_on_new_connections(&key("new"), NEW_CONNECTION_EVERY, connect.clone()),
        Writer::start(&key("kept"), PAUSE, connect.clone()),
        Writer::start_pipelined(&key("pipelined"), PIPELINE_DEPTH, PAUSE, connect.clone()),
    ];
    let queue = Queue::start(&key("jobs"), PAUSE, connect);
    let node = aimed.iter().find(|it| matches!(it.step.act, Act::Partition(_))).map(Aimed::node);
    let proxies = instance.namespace.proxies(&instance.name)?;
    let proxy = proxies.iter().find(|pod| pod["spec"]["nodeName"].as_str() == node);
    let connect = proxy.map(|pod| instance.connector_beside(pod, timeout)).transpose()?;
    Ok((service, queue, connect.map(|connect| Writer::start(&key("minority"), PAUSE, connect))))
}

/// Waits until the instance has recovered unaided, and returns the time since when all has been well.
fn settle(instance: &Instance<'_>) -> Result<Instant> {
    let (mut since, mut last) = (None, String::new());
    let is_steady = || {
        let is_well = check(instance).map_err(|error| last = format!("{error:#}")).is_ok();
        since = is_well.then(|| since.unwrap_or_else(Instant::now));
        since.filter(|since| since.elapsed() > STEADY_FOR)
    };
    poll("the instance to settle", TO_SETTLE, Duration::from_millis(500), is_steady).context(last)
}

fn check(instance: &Instance<'_>) -> Result<()> {
    let (namespace, name) = (instance.namespace, &instance.name);
    let resource = namespace.get(&format!("rf/{name}"))?;
    expect_ready(&resource)?;
    ensure!(
        resource["metadata"]["annotations"]["rolecall.dev/switchover"].is_null(),
        "a switchover is pending"
    );
    namespace.list("pods")?.iter().try_for_each(expect_ready)?;
    ensure!(namespace.ready_endpoints(&format!("rfrm-{name}"))?.len() == 3, "the Service lacks a proxy");
    let master = instance.master()?;
    ensure!(instance.labelled_masters()? == instance.pod(master), "the role labels are wrong");
    // The status and the pods' conditions are stale while their writers are down.
    let mut master = instance.member(master)?;
    let replicas = resource["status"]["nodes"].as_array().map_or(0, Vec::len).saturating_sub(1);
    ensure!(master.info("connected_slaves")? == replicas.to_string(), "a replica is missing");
    Ok(())
}

fn lost_since_their_rounds(instance: &Instance<'_>, rounds: &[Round]) -> Result<usize> {
    let mut master = instance.client()?;
    let ledgers = rounds.iter().flat_map(|round| &round.ledgers);
    let lost_now = ledgers.map(|it: &Ledger| Ok(it.audit(&mut master)?.lost.len())).sum::<Result<usize>>()?;
    Ok(lost_now.saturating_sub(rounds.iter().map(Round::lost).sum()))
}
