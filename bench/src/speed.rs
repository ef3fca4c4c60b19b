//! redis-benchmark through each proxy and through none.
//!
//! Redis and the client share one core and the proxy has another. The contenders take turns
//! within each round, and every ratio is taken within its round, so that drift cancels out.

use std::fs;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use rolecall_sandbox::{Client, Server, ServerOptions};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::figures::{Spread, Target, print_table};
use crate::peers::{Peer, Proxy};

const IDLE_CONNECTIONS: usize = 5_000;
const IDLE_ROUNDS: usize = 3;
const MEBIBYTE: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Flags {
    /// Many short rounds, since a shared machine's speed drifts within seconds
    #[arg(long, default_value = "21")]
    rounds: NonZeroUsize,
    /// Run only the workloads whose name contains this
    #[arg(long, default_value = "")]
    only: String,
}

struct Workload {
    name: &'static str,
    clients: usize,
    pipeline: usize,
    bytes: usize,
    requests: usize,
}

const WORKLOADS: [Workload; 5] = [
    Workload { name: "1 client, 64 B", clients: 1, pipeline: 1, bytes: 64, requests: 2_000 },
    Workload { name: "50 clients, 64 B", clients: 50, pipeline: 1, bytes: 64, requests: 15_000 },
    Workload { name: "50 clients, pipeline 16", clients: 50, pipeline: 16, bytes: 64, requests: 200_000 },
    Workload { name: "20 clients, 16 KiB", clients: 20, pipeline: 1, bytes: 16 << 10, requests: 10_000 },
    Workload { name: "8 clients, 1 MiB", clients: 8, pipeline: 1, bytes: MEBIBYTE, requests: 400 },
];

#[derive(Clone, Copy, Default)]
struct Sample {
    per_second: f64,
    p50_ms: f64,
    p99_ms: f64,
    cpu_us: f64,
}

/// Direct first, then the peers in the order of [`Peer::ALL`].
type Round = [Sample; 1 + Peer::ALL.len()];
const DIRECT: usize = 0;

struct Case {
    name: String,
    bytes: usize,
    rounds: Vec<Round>,
}

pub fn run(flags: &Flags) -> Result<Vec<Target>> {
    let files = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files })?;
    let allowed = sched_getaffinity(None)?;
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).collect();
    let [client_core, .., proxy_core] = cores[..] else { bail!("this benchmark needs two cores") };

    move_to(client_core)?;
    let redis = [Server::start(ServerOptions::default())?];
    let start = |peer: Peer| {
        move_to(proxy_core)?;
        let proxy = peer.start(&redis, &[]);
        move_to(client_core).and(proxy)
    };
    let proxies = Peer::ALL.into_iter().map(start).collect::<Result<Vec<_>>>()?;
    let mut cases = Vec::new();
    for workload in WORKLOADS.iter().filter(|workload| workload.name.contains(&flags.only)) {
        // SET goes first, since it stores the value that GET reads.
        for command in ["SET", "GET"] {
            let name = format!("{}, {command}", workload.name);
            eprintln!("{name}");
            // A lone client's cost is mostly that of waking an idle core, which is far noisier.
            let rounds = (0..flags.rounds.get() * if workload.clients == 1 { 3 } else { 1 })
                .map(|round| run_round(round, workload, command, redis[0].address, &proxies))
                .collect::<Result<_>>()?;
            cases.push(Case { name, bytes: workload.bytes, rounds });
        }
    }
    let mut idle = Vec::new();
    for peer in Peer::ALL {
        idle.push((0..IDLE_ROUNDS).map(|_| idle_kibibytes(&start(peer)?)).collect::<Result<Spread>>()?);
    }
    // BBR's pacing shows in the peers' figures, and rolecall turns it off on loopback.
    let congestion = fs::read_to_string("/proc/sys/net/ipv4/tcp_congestion_control")?;
    println!("Median (lowest-highest) of {} rounds. Congestion control: {congestion}", flags.rounds);
    report(&cases, &idle);
    Ok(targets(&cases, &idle[column(Peer::Rolecall) - 1]))
}

/// Processes started from now on inherit the core.
fn move_to(core: usize) -> Result<()> {
    let mut cores = CpuSet::new();
    cores.set(core);
    Ok(sched_setaffinity(None, &cores)?)
}

fn run_round(
    number: usize,
    workload: &Workload,
    command: &str,
    redis: SocketAddr,
    proxies: &[Proxy],
) -> Result<Round> {
    let mut round = Round::default();
    for turn in 0..round.len() {
        let index = (turn + number) % round.len();
        round[index] = match index.checked_sub(1).map(|index| &proxies[index]) {
            None => redis_benchmark(redis, workload, command)?,
            Some(proxy) => {
                let before = proxy.cpu_time()?;
                let sample = redis_benchmark(proxy.address, workload, command)?;
                let cpu_us = (proxy.cpu_time()? - before).as_secs_f64() * 1e6 / workload.requests as f64;
                Sample { cpu_us, ..sample }
            }
        };
    }
    Ok(round)
}

fn redis_benchmark(address: SocketAddr, workload: &Workload, command: &str) -> Result<Sample> {
    let Workload { clients, pipeline, bytes, requests, .. } = workload;
    let port = address.port();
    let flags = format!("--csv -p {port} -t {command} -c {clients} -P {pipeline} -d {bytes} -n {requests}");
    let output = Command::new("redis-benchmark").args(flags.split(' ')).output()?;
    ensure!(output.status.success(), "redis-benchmark failed: {}", String::from_utf8_lossy(&output.stderr));
    let csv = String::from_utf8(output.stdout)?.replace('"', "");
    let value = |name: &str| -> Option<f64> {
        let (header, row) = (csv.lines().next()?, csv.lines().last()?);
        header.split(',').zip(row.split(',')).find(|(column, _)| *column == name)?.1.parse().ok()
    };
    let value = |name| value(name).with_context(|| format!("no {name} in {csv}"));
    let (p50_ms, p99_ms) = (value("p50_latency_ms")?, value("p99_latency_ms")?);
    Ok(Sample { per_second: value("rps")?, p50_ms, p99_ms, cpu_us: 0.0 })
}

/// The growth of a fresh process, for each connection that has made one request.
fn idle_kibibytes(proxy: &Proxy) -> Result<f64> {
    let before = proxy.process.resident_bytes()?;
    let mut clients = Vec::new();
    for _ in 0..IDLE_CONNECTIONS {
        let mut client = Client::connect(proxy.address)?;
        client.run(&["PING"])?;
        clients.push(client);
    }
    Ok(proxy.process.resident_bytes()?.saturating_sub(before) as f64 / 1024.0 / IDLE_CONNECTIONS as f64)
}

fn column(peer: Peer) -> usize {
    1 + peer as usize
}

impl Case {
    fn values(&self, value: fn(&Sample) -> f64, of: usize) -> Spread {
        self.rounds.iter().map(|round| value(&round[of])).collect()
    }

    fn ratios(&self, value: fn(&Sample) -> f64, of: usize, to: usize) -> Spread {
        self.rounds.iter().map(|round| value(&round[of]) / value(&round[to])).collect()
    }
}

fn report(cases: &[Case], idle: &[Spread]) {
    let table = |title: &str, unit: &'static str, value: fn(&Sample) -> f64, base: usize| {
        let others = || Peer::ALL.into_iter().filter(|peer| column(*peer) != base);
        let header: Vec<_> = ["Workload", unit].into_iter().chain(others().map(Peer::name)).collect();
        let row = |case: &Case| {
            let ratios = others().map(|peer| case.ratios(value, column(peer), base).show(2));
            let absolute = format!("{:.2}", case.values(value, base).median());
            [case.name.clone(), absolute].into_iter().chain(ratios).collect()
        };
        print_table(title, &header, cases.iter().map(row));
    };
    let haproxy = column(Peer::Haproxy);
    table("Proxy CPU per request, against HAProxy", "HAProxy, µs", |sample| sample.cpu_us, haproxy);
    table("Throughput, against no proxy", "Direct, 1000/s", |sample| sample.per_second / 1e3, DIRECT);
    table("Median latency, against no proxy", "Direct, ms", |sample| sample.p50_ms, DIRECT);
    table("99th percentile latency, against no proxy", "Direct, ms", |sample| sample.p99_ms, DIRECT);
    let row = |(peer, memory): (&Peer, &Spread)| {
        vec![peer.name().into(), memory.show(2), format!("{:.2}", memory.median() / idle[0].median())]
    };
    let header = ["Proxy", "KiB", "Against HAProxy"];
    print_table("Memory per idle connection", &header, Peer::ALL.iter().zip(idle).map(row));
}

fn targets(cases: &[Case], idle: &Spread) -> Vec<Target> {
    let mut targets = Vec::new();
    for case in cases {
        let against =
            |peer| case.ratios(|sample| sample.cpu_us, column(Peer::Rolecall), column(peer)).median();
        let (default, name) = (against(Peer::Haproxy), &case.name);
        let better = default.max(against(Peer::HaproxySplicing));
        let text = format!("{name}: CPU is {better:.2} of the better HAProxy setting (at most 1)");
        targets.push(Target { met: better <= 1.0, text });
        if case.bytes == MEBIBYTE {
            let text = format!("{name}: CPU is {default:.2} of default HAProxy (at most 0.4)");
            targets.push(Target { met: default <= 0.4, text });
        }
    }
    let text = format!("an idle connection costs {:.2} KiB (under 4)", idle.highest());
    targets.push(Target { met: idle.highest() < 4.0, text });
    targets
}
