//! What it costs to hold each write's reply until two replicas have the write. Nothing is pinned to a core.

mod beside_wait;
mod delay;

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use rolecall_sandbox::{Group, GroupOptions, wait_for};

use super::workload::{Sample, WORKLOADS};
use crate::figures::{Spread, Target, print_table};
use crate::peers::{BACKLOG, Peer, Proxy};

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
    let targets = against_async(flags)?;
    beside_wait::run(flags.rounds.get())?;
    Ok(targets)
}

/// A proxy that had dropped a replica would look faster than it is.
fn with_both_replicas<T>(peer: Peer, proxy: &Proxy, turn: impl FnOnce() -> Result<T>) -> Result<T> {
    let is_fair = || {
        !matches!(peer, Peer::Rolecall | Peer::RolecallSharing)
            || proxy.scrape().is_ok_and(|metrics| metrics.contains("\nrolecall_replicas_in_sync 2"))
    };
    wait_for("both replicas to be in sync", || is_fair().then_some(()))?;
    let result = turn()?;
    ensure!(is_fair(), "a replica fell out of sync during a turn; run this on a quiet machine");
    Ok(result)
}

fn against_async(flags: &Flags) -> Result<Vec<Target>> {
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
                let turn = || workload.run(command, &group.nodes[0], Some(&proxies[index]));
                samples[index].push(with_both_replicas(PEERS[index], &proxies[index], turn)?);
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
