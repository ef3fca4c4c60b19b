//! What it costs to hold each write's reply until two replicas have the write. Nothing is pinned to a core.

use std::num::NonZeroUsize;

use anyhow::Result;
use rolecall_sandbox::{Group, GroupOptions};

use super::workload::{Sample, WORKLOADS};
use crate::figures::{Spread, Target, print_table};
use crate::peers::{BACKLOG, Peer};

/// Each pair has `Async` first, and then the default.
const PEERS: [Peer; 4] =
    [Peer::RolecallAsync, Peer::Rolecall, Peer::RolecallAsyncSharing, Peer::RolecallSharing];
const HEADER: [&str; 6] =
    ["Workload", "Async, 1000/s", "Default", "Async, shared, 1000/s", "Default, shared", "Added latency, µs"];

#[derive(clap::Args)]
pub struct Flags {
    #[arg(long, default_value = "9")]
    rounds: NonZeroUsize,
}

pub fn run(flags: &Flags) -> Result<Vec<Target>> {
    let node_config = format!("tcp-backlog {BACKLOG}\n");
    let group = Group::start(&GroupOptions { node_config, ..GroupOptions::default() })?;
    let proxies =
        PEERS.iter().map(|peer| peer.start(&group.nodes, &group.sentinels)).collect::<Result<Vec<_>>>()?;
    let (mut random, mut order) = (fastrand::Rng::with_seed(0), [0, 1, 2, 3]);
    let (mut rows, mut targets) = (Vec::new(), Vec::new());
    let workloads = WORKLOADS.iter().filter(|it| it.bytes == 64 && it.clients <= 50 && it.keeps_connections);
    for (workload, command) in workloads.flat_map(|it| it.commands.iter().map(move |command| (it, *command)))
    {
        let name = format!("{}, {command}", workload.name);
        eprintln!("{name}");
        let mut samples = [(); 4].map(|()| Vec::new());
        for _ in 0..flags.rounds.get() {
            random.shuffle(&mut order);
            for index in order {
                samples[index].push(workload.run(command, &group.nodes[0], Some(&proxies[index]))?);
            }
        }
        let compare = |first: usize, how: fn(&Sample, &Sample) -> f64| {
            Spread::from_iter(
                samples[first].iter().zip(&samples[first + 1]).map(|(eager, held)| how(eager, held)),
            )
        };
        let mut row = vec![name.clone()];
        for (first, mode, least_for_writes) in [(0, "one-to-one", 0.7), (2, "shared", 0.85)] {
            let kept = compare(first, |eager, held| {
                Sample::THOUSANDS_PER_SECOND(held) / Sample::THOUSANDS_PER_SECOND(eager)
            });
            row.extend([
                compare(first, |eager, _| Sample::THOUSANDS_PER_SECOND(eager)).show(0),
                kept.show(2),
            ]);
            let least = if command == "SET" { least_for_writes } else { 0.95 };
            let text =
                format!("{name}, {mode}: at least {least} of Async's throughput; got {}", kept.show(2));
            targets.extend((workload.clients > 1).then(|| Target { met: kept.median() >= least, text }));
        }
        row.push(compare(0, |eager, held| (Sample::P50(held) - Sample::P50(eager)) * 1e3).show(0));
        rows.push(row);
    }
    print_table("The default durability's throughput, as a share of Async's", &HEADER, rows);
    Ok(targets)
}
