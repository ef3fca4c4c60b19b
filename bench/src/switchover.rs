//! A series of switchovers through two proxies, under a load that notices any loss, error or close.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use rolecall_sandbox::{Door, Group, GroupOptions, Load};
use serde_json::Value;

use crate::figures::{Spread, Target, print_table};
use crate::peers::{Peer, rolecall};

const LONGEST_STALL_MS: f64 = 300.0;

#[derive(clap::Args)]
pub struct Flags {
    #[arg(long, default_value = "100")]
    rounds: NonZeroUsize,
}

pub fn run(flags: &Flags) -> Result<Vec<Target>> {
    let (mut rows, mut targets) = (Vec::new(), Vec::new());
    for sentinels in [3, 0] {
        let node_config = format!("user {}\n", Load::USER.join(" "));
        let group = Group::start(&GroupOptions { sentinels, node_config, ..GroupOptions::default() })?;
        let proxies = [(); 2].map(|()| Peer::Rolecall.start(&group.nodes, &group.sentinels));
        let proxies = proxies.into_iter().collect::<Result<Vec<_>>>()?;
        let doors: Vec<_> =
            proxies.iter().map(|it| Door { master: it.address, reads: it.read_address }).collect();
        let load = Load::start(&doors, None)?;

        let (mut stalls, mut calm_stalls, mut retries) = (Vec::new(), Vec::new(), 0);
        for round in 1..=flags.rounds.get() {
            load.wait_for_progress()?;
            calm_stalls.push(load.take_longest_stall().as_secs_f64() * 1e3);
            retries +=
                switch_to(&group, round % group.nodes.len()).with_context(|| format!("in round {round}"))?;
            load.wait_for_progress().with_context(|| format!("after round {round}"))?;
            stalls.push(load.take_longest_stall().as_secs_f64() * 1e3);
        }
        let (stalls, calm): (Spread, Spread) =
            (stalls.into_iter().collect(), calm_stalls.into_iter().collect());
        let figures =
            [stalls.lowest(), stalls.median(), stalls.quantile(0.9), stalls.highest(), calm.median()];
        let counts = [sentinels.to_string(), load.steps().to_string(), retries.to_string()];
        rows.push(counts.into_iter().chain(figures.map(|ms| format!("{ms:.0}"))).collect());
        let (rounds, clients, worst) = (flags.rounds, load.clients(), stalls.highest());
        let text = format!(
            "{rounds} switchovers with {sentinels} Sentinels and {clients} clients: nothing lost, doubled, refused or closed, \
             and a stall of at most {worst:.0} ms (at most {LONGEST_STALL_MS})"
        );
        targets.push(Target { met: worst <= LONGEST_STALL_MS, text });
    }
    let header = [
        "Sentinels",
        "Checked steps",
        "Retries",
        "Least",
        "Median",
        "90th percentile",
        "Most",
        "Between switchovers",
    ];
    print_table("The longest stall of any client in each switchover, ms", &header, rows);
    Ok(targets)
}

/// Returns how often the proxies had to be released and held again.
fn switch_to(group: &Group, node: usize) -> Result<usize> {
    let mut command = rolecall("switchover", &group.nodes, &group.sentinels)?;
    let output = command.args(["-o", "json", "--to", &group.nodes[node].address.to_string()]).output()?;
    ensure!(output.status.success(), String::from_utf8_lossy(&output.stderr).into_owned());
    let report: Value = serde_json::from_slice(&output.stdout)?;
    ensure!(report["warnings"].as_array().is_some_and(Vec::is_empty), "{report:#}");
    Ok(report["steps"].as_array().into_iter().flatten().filter(|step| step["name"] == "retry").count())
}
