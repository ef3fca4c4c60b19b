//! redis-benchmark through each proxy and through none.
//!
//! Redis and the client share one core and the proxy has another. The contenders take turns
//! within each round, and every ratio is taken within its round, so that drift cancels out.

mod chart;
pub mod durability;
mod report;
mod targets;
pub mod tls;
mod workload;

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, bail};
use rolecall_sandbox::{Client, ClientTls, Server, ServerOptions};
use rolecall_testkit::usage::resident_bytes;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use workload::{Sample, WORKLOADS, Workload};

use crate::figures::{Spread, Target};
use crate::peers::{BACKLOG, Peer, Proxy};

const IDLE_CONNECTIONS: usize = 5_000;
const IDLE_ROUNDS: usize = 3;

#[derive(clap::Args)]
pub struct Flags {
    /// Many short rounds, since a shared machine's speed drifts within seconds
    #[arg(long, default_value = "15")]
    rounds: NonZeroUsize,
    /// Run only the rows whose name contains this
    #[arg(long, default_value = "")]
    only: String,
    /// Where to write the chart
    #[arg(long, default_value = "target/speed.svg")]
    chart: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Contender {
    Direct,
    Through(Peer),
    /// The proxy runs while its metrics are fetched again and again.
    Scraped(Peer),
}

/// One command in one workload.
struct Case {
    name: String,
    workload: &'static Workload,
    /// Each contender has one sample from each round.
    contenders: Vec<(Contender, Vec<Sample>)>,
}

type Figure = fn(&Sample) -> f64;

pub fn run(flags: &Flags) -> Result<Vec<Target>> {
    let [client_core, proxy_core] = cores()?;
    move_to(client_core)?;
    let config = format!("tcp-backlog {BACKLOG}\n");
    let redis = [Server::start(ServerOptions { config, ..ServerOptions::default() })?];
    let start = |peer: Peer| {
        move_to(proxy_core)?;
        let proxy = peer.start(&redis, &[]);
        move_to(client_core).and(proxy)
    };
    let proxies = Peer::ALL.into_iter().map(start).collect::<Result<Vec<_>>>()?;
    let mut cases = Vec::new();
    for workload in &WORKLOADS {
        redis[0].run(&["SET", "key:__rand_int__", &"x".repeat(workload.bytes)])?;
        for command in workload.commands {
            let name = format!("{}, {command}", workload.name);
            if name.contains(&flags.only) {
                eprintln!("{name}");
                let contenders = take_turns(workload, command, flags.rounds.get(), &redis[0], &proxies)?;
                cases.push(Case { name, workload, contenders });
            }
        }
    }
    let mut idle = Vec::new();
    for peer in Peer::ALL.into_iter().filter(|_| flags.only.is_empty()) {
        let rounds = (0..IDLE_ROUNDS).map(|_| idle_kibibytes(&start(peer)?, None, IDLE_CONNECTIONS));
        idle.push((peer, rounds.collect::<Result<Spread>>()?));
    }
    // BBR's pacing shows in the peers' figures, and rolecall turns it off on loopback.
    let congestion = fs::read_to_string("/proc/sys/net/ipv4/tcp_congestion_control")?;
    println!("Median (lowest-highest) of {} rounds. Congestion control: {congestion}", flags.rounds);
    report::print(&cases, &idle);
    fs::write(&flags.chart, chart::draw(&cases))?;
    Ok(targets::all(&cases, &idle))
}

/// Returns the client's core and the proxy's. It also lifts the open-file limit.
fn cores() -> Result<[usize; 2]> {
    let files = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files })?;
    let allowed = sched_getaffinity(None)?;
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).collect();
    let [first, .., last] = cores[..] else { bail!("this benchmark needs two cores") };
    Ok([first, last])
}

/// Processes started from now on inherit the core.
fn move_to(core: usize) -> Result<()> {
    let mut cores = CpuSet::new();
    cores.set(core);
    Ok(sched_setaffinity(None, &cores)?)
}

fn take_turns(
    workload: &Workload,
    command: &str,
    rounds: usize,
    redis: &Server,
    proxies: &[Proxy],
) -> Result<Vec<(Contender, Vec<Sample>)>> {
    let scraped = [Peer::Rolecall, Peer::RolecallSharing].into_iter().filter(|_| workload.is_also_scraped);
    let all = [Contender::Direct].into_iter().chain(Peer::ALL.map(Contender::Through));
    let mut contenders: Vec<_> =
        all.chain(scraped.map(Contender::Scraped)).map(|it| (it, Vec::new())).collect();
    // The order is shuffled, since a turn leaves sockets and caches to the next.
    let (mut random, mut order) = (fastrand::Rng::with_seed(0), Vec::from_iter(0..contenders.len()));
    // A lone client's cost is mostly that of waking an idle core, which is far noisier.
    for _ in 0..rounds * if workload.clients == 1 { 3 } else { 1 } {
        random.shuffle(&mut order);
        for index in &order {
            let (contender, samples) = &mut contenders[*index];
            samples.push(match *contender {
                Contender::Direct => workload.run(command, redis, None),
                Contender::Through(peer) => workload.run(command, redis, Some(&proxies[peer as usize])),
                Contender::Scraped(peer) => workload.run_scraped(command, redis, &proxies[peer as usize]),
            }?);
        }
    }
    Ok(contenders)
}

/// Returns how much a fresh process grows for each connection that has made enough requests to share.
fn idle_kibibytes(proxy: &Proxy, tls: Option<&ClientTls>, count: usize) -> Result<f64> {
    let before = resident_bytes(proxy.process.id())?;
    let mut clients = Vec::new();
    for _ in 0..count {
        let mut client = Client::connect(proxy.address)?.secure(tls)?;
        (0..2).try_for_each(|_| client.run(&["EXISTS", "k"]).map(drop))?;
        clients.push(client);
    }
    Ok(resident_bytes(proxy.process.id())?.saturating_sub(before) as f64 / 1024.0 / count as f64)
}

impl Case {
    fn figures(&self, figure: Figure, of: impl Into<Contender>) -> impl Iterator<Item = f64> {
        let of = of.into();
        self.contenders
            .iter()
            .filter(move |(it, _)| *it == of)
            .flat_map(move |(_, all)| all.iter().map(figure))
    }

    fn ratios(&self, figure: Figure, of: impl Into<Contender>, to: impl Into<Contender>) -> Spread {
        self.figures(figure, of).zip(self.figures(figure, to)).map(|(of, to)| of / to).collect()
    }

    /// Returns rolecall's CPU against that of the HAProxy setting that costs less here.
    fn against_better_haproxy(&self) -> Spread {
        let [default, splicing] = [Peer::Haproxy, Peer::HaproxySplicing]
            .map(|it| self.ratios(Sample::PROXY_CPU, Peer::Rolecall, it));
        if default.median() > splicing.median() { default } else { splicing }
    }
}

impl From<Peer> for Contender {
    fn from(peer: Peer) -> Self {
        Self::Through(peer)
    }
}
