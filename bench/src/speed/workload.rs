//! The workloads, and one turn of one.

use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rolecall_sandbox::Server;
use rolecall_testkit::usage::cpu_time;

use super::Figure;
use crate::peers::Proxy;

pub const MEBIBYTE: usize = 1 << 20;
/// This is hundreds of times as often as Prometheus would scrape.
const SCRAPE_EVERY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    pub commands: &'static [&'static str],
    pub clients: usize,
    pub pipeline: usize,
    pub bytes: usize,
    pub requests: usize,
    pub keeps_connections: bool,
    pub is_also_scraped: bool,
}

const USUAL: Workload = Workload {
    name: "50 clients, 64 B",
    commands: &["SET", "GET"],
    clients: 50,
    pipeline: 1,
    bytes: 64,
    requests: 20_000,
    keeps_connections: true,
    is_also_scraped: false,
};

pub static WORKLOADS: [Workload; 7] = [
    Workload { name: "1 client, 64 B", clients: 1, requests: 2_000, ..USUAL },
    Workload { is_also_scraped: true, ..USUAL },
    Workload { name: "1,000 clients, 64 B", clients: 1_000, requests: 80_000, ..USUAL },
    Workload { name: "50 clients, pipeline 16", pipeline: 16, requests: 200_000, ..USUAL },
    Workload { name: "20 clients, 16 KiB", clients: 20, bytes: 16 << 10, requests: 8_000, ..USUAL },
    Workload { name: "8 clients, 1 MiB", clients: 8, bytes: MEBIBYTE, requests: 300, ..USUAL },
    Workload {
        name: "New connections",
        commands: &["GET"],
        requests: 2_000,
        keeps_connections: false,
        ..USUAL
    },
];

#[derive(Clone, Copy)]
pub struct Sample {
    per_second: f64,
    p50_ms: f64,
    p99_ms: f64,
    /// The CPU times are in microseconds for each request.
    proxy_cpu: f64,
    redis_cpu: f64,
}

impl Sample {
    pub const THOUSANDS_PER_SECOND: Figure = |sample| sample.per_second / 1e3;
    pub const P50: Figure = |sample| sample.p50_ms;
    pub const P99: Figure = |sample| sample.p99_ms;
    pub const PROXY_CPU: Figure = |sample| sample.proxy_cpu;
    pub const REDIS_CPU: Figure = |sample| sample.redis_cpu;
}

impl Workload {
    pub fn run(&self, command: &str, redis: &Server, proxy: Option<&Proxy>) -> Result<Sample> {
        let cpu_us = || -> Result<[f64; 2]> {
            let proxy = proxy.map(|proxy| cpu_time(proxy.process.id())).transpose()?.unwrap_or_default();
            Ok([proxy, cpu_time(redis.process.id())?]
                .map(|time| time.as_secs_f64() * 1e6 / self.requests as f64))
        };
        let Self { clients, pipeline, bytes, requests, .. } = self;
        let (port, keep) =
            (proxy.map_or(redis.address, |it| it.address).port(), u8::from(self.keeps_connections));
        let flags = format!(
            "--csv -p {port} -t {command} -c {clients} -P {pipeline} -d {bytes} -n {requests} -k {keep}"
        );
        let before = cpu_us()?;
        let tls = redis.tls.iter().flat_map(|_| ["--tls", "--insecure"]);
        let output = Command::new("redis-benchmark").args(tls).args(flags.split(' ')).output()?;
        let after = cpu_us()?;
        ensure!(
            output.status.success(),
            "redis-benchmark failed: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        let csv = String::from_utf8(output.stdout)?.replace('"', "");
        let value = |name: &str| -> Option<f64> {
            let (header, row) = (csv.lines().find(|line| line.starts_with("test,"))?, csv.lines().last()?);
            header.split(',').zip(row.split(',')).find(|(column, _)| *column == name)?.1.parse().ok()
        };
        let value = |name| value(name).with_context(|| format!("no {name} in {csv}"));
        Ok(Sample {
            per_second: value("rps")?,
            p50_ms: value("p50_latency_ms")?,
            p99_ms: value("p99_latency_ms")?,
            proxy_cpu: after[0] - before[0],
            redis_cpu: after[1] - before[1],
        })
    }

    pub fn run_scraped(&self, command: &str, redis: &Server, proxy: &Proxy) -> Result<Sample> {
        thread::scope(|scope| {
            let turn = scope.spawn(|| self.run(command, redis, Some(proxy)));
            while !turn.is_finished() {
                proxy.scrape()?;
                thread::sleep(SCRAPE_EVERY);
            }
            turn.join().map_err(|_| anyhow!("the turn panicked"))?
        })
    }
}
