//! Series of switchovers through two proxies, under a load that notices any loss, error or close.

mod crowd;

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use crowd::{Crowd, Kind};
use rolecall_sandbox::{Group, GroupOptions};
use rolecall_testkit::{Connector, Load};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::Value;

use crate::figures::{Spread, Target, print_table};
use crate::peers::{Peer, rolecall};

const LONGEST_STALL_MS: f64 = 300.0;

#[derive(clap::Args)]
pub struct Flags {
    /// Switchovers for each row without a crowd
    #[arg(long, default_value = "100")]
    rounds: NonZeroUsize,
    /// Switchovers for each row with a crowd
    #[arg(long, default_value = "10")]
    crowd_rounds: NonZeroUsize,
    #[arg(long, default_value = "9000")]
    crowd_size: NonZeroUsize,
    /// Run only the rows with these crowds
    #[arg(long, value_delimiter = ',')]
    only: Vec<Kind>,
}

pub fn run(flags: &Flags) -> Result<Vec<Target>> {
    let files = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files })?;
    let crowds = [Kind::Writers, Kind::Subscribers, Kind::BlockedWorkers].map(|kind| (3, Some(kind)));
    let mut cases = [&[(3, None), (0, None)][..], &crowds].concat();
    cases.retain(|(_, crowd)| flags.only.is_empty() || crowd.is_some_and(|kind| flags.only.contains(&kind)));
    let series = cases.into_iter().map(|(sentinels, crowd)| run_series(flags, sentinels, crowd));
    let (rows, targets) = series.collect::<Result<(Vec<_>, Vec<_>)>>()?;
    let header = [
        "Sentinels",
        "Crowd",
        "Retries",
        "Least",
        "Median",
        "90th percentile",
        "Most",
        "Between switchovers",
        "Most reported, with the crowd",
    ];
    print_table("The longest stall of any client outside the crowd in each switchover, ms", &header, rows);
    Ok(targets)
}

/// Returns the table's row. Any error, close or wrong reply that a client meets ends the run.
fn run_series(flags: &Flags, sentinels: usize, kind: Option<Kind>) -> Result<(Vec<String>, Target)> {
    let (size, rounds) =
        (flags.crowd_size.get(), if kind.is_some() { flags.crowd_rounds } else { flags.rounds });
    let node_config = format!("user {}\n", Load::USER.join(" "));
    let group = Group::start(&GroupOptions { sentinels, node_config, ..GroupOptions::default() })?;
    let proxies = [(); 2].map(|()| Peer::Rolecall.start(&group.nodes, &group.sentinels));
    let proxies = proxies.into_iter().collect::<Result<Vec<_>>>()?;
    let doors: Vec<_> =
        proxies.iter().map(|it| Connector { master: it.address, reads: it.read_address }).collect();
    let addresses: Vec<_> = proxies.iter().map(|proxy| proxy.address).collect();
    let mut crowd = kind.map(|kind| Crowd::start(kind, size, &addresses)).transpose()?;
    let load = Load::start(&doors, None)?;

    let (mut stalls, mut calm_stalls, mut retries, mut reported) = (Vec::new(), Vec::new(), 0, 0);
    for round in 1..=rounds.get() {
        load.wait_for_progress()?;
        calm_stalls.push(load.take_longest_stall().as_secs_f64() * 1e3);
        if kind == Some(Kind::BlockedWorkers) {
            let blocked: usize =
                group.nodes[(round - 1) % group.nodes.len()].info("blocked_clients")?.parse()?;
            ensure!(blocked + 2 * crowd::BATCH >= size, "only {blocked} workers are blocked");
        }
        let report =
            switch_to(&group, round % group.nodes.len()).with_context(|| format!("in round {round}"))?;
        retries +=
            report["steps"].as_array().into_iter().flatten().filter(|it| it["name"] == "retry").count();
        reported = reported.max(report["heldMs"].as_u64().context("the report has no heldMs")?);
        let progress = crowd.iter_mut().try_for_each(Crowd::wait_for_progress);
        progress.and_then(|()| load.wait_for_progress()).with_context(|| format!("after round {round}"))?;
        stalls.push(load.take_longest_stall().as_secs_f64() * 1e3);
    }
    let (stalls, quiet_period): (Spread, Spread) =
        (stalls.into_iter().collect(), calm_stalls.into_iter().collect());
    let figures =
        [stalls.lowest(), stalls.median(), stalls.quantile(0.9), stalls.highest(), quiet_period.median()];
    let crowd = kind.map_or("none".into(), |kind| format!("{size} {}", kind.name()));
    let (clients, worst) = (load.clients(), stalls.highest());
    let text = format!(
        "{rounds} switchovers with {sentinels} Sentinels, {clients} clients and a crowd of {crowd}: nothing lost, \
         doubled, refused or closed, and a stall of at most {worst:.0} ms (at most {LONGEST_STALL_MS})"
    );
    let cells = [sentinels.to_string(), crowd, retries.to_string()].into_iter();
    let row = cells.chain(figures.map(|ms| format!("{ms:.0}"))).chain([reported.to_string()]).collect();
    Ok((row, Target { met: worst <= LONGEST_STALL_MS, text }))
}

/// Returns the command's report.
fn switch_to(group: &Group, node: usize) -> Result<Value> {
    let mut command = rolecall("switchover", &group.nodes, &group.sentinels)?;
    let output = command.args(["-o", "json", "--to", &group.nodes[node].address.to_string()]).output()?;
    ensure!(output.status.success(), String::from_utf8_lossy(&output.stderr).into_owned());
    let report: Value = serde_json::from_slice(&output.stdout)?;
    ensure!(report["warnings"].as_array().is_some_and(Vec::is_empty), "{report:#}");
    Ok(report)
}
