//! Measures rolecall beside its peers. Each command prints Markdown, and fails if a target is missed.

mod chaos;
mod failover;
mod figures;
mod fleet;
mod peers;
mod recovery;
mod room;
mod speed;
mod svg;
mod switchover;
mod timeline;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[derive(Parser)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Throughput, latency, CPU and memory, with redis-benchmark
    Speed(speed::Flags),
    /// What TLS costs
    Tls(speed::tls::Flags),
    /// What it costs to hold replies until the replicas have the writes
    Durability(speed::durability::Flags),
    /// Time to recover and writes lost, when the master dies, freezes or is replaced
    Recovery(recovery::Flags),
    /// Errors and stalls in a series of switchovers under a mixed load
    Switchover(switchover::Flags),
    /// The power cut of the master's node, in the lab
    Failover(failover::Flags),
    /// Seeded faults and planned work under ledger writers, in the lab
    Chaos(chaos::Flags),
    /// What one release costs as its instances grow in number, in the lab
    Fleet(fleet::Flags),
    /// The time to choose which pods to evict for a resize
    Room,
}

fn main() -> anyhow::Result<ExitCode> {
    let targets = match Cli::parse().command {
        Command::Speed(flags) => speed::run(&flags)?,
        Command::Tls(flags) => speed::tls::run(&flags)?,
        Command::Durability(flags) => speed::durability::run(&flags)?,
        Command::Recovery(flags) => recovery::run(&flags)?,
        Command::Switchover(flags) => switchover::run(&flags)?,
        Command::Failover(flags) => failover::run(&flags)?,
        Command::Chaos(flags) => chaos::run(&flags)?,
        Command::Fleet(flags) => fleet::run(&flags)?,
        Command::Room => room::run(),
    };
    targets.iter().for_each(|target| println!("{target}"));
    Ok(if targets.iter().all(|target| target.met) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
