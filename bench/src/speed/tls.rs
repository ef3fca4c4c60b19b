//! What TLS costs, on both sides of the proxy at once, by the method of the speed benchmark.

use std::fs;
use std::num::NonZeroUsize;

use anyhow::Result;
use rolecall_sandbox::{Server, ServerOptions};
use rolecall_testkit::Authority;

use super::workload::{Sample, WORKLOADS, Workload};
use super::{Figure, cores, idle_kibibytes, move_to};
use crate::figures::{Spread, Target, print_table};
use crate::peers::{BACKLOG, Peer};

const IDLE_CONNECTIONS: usize = 1_000;
const HEADER: [&str; 7] = [
    "Workload, GET",
    "Direct with TLS, 1000/s",
    "Proxy's CPU: rolecall without TLS",
    "HAProxy",
    "Throughput: direct",
    "HAProxy",
    "Shared throughput: direct",
];

#[derive(clap::Args)]
pub struct Flags {
    #[arg(long, default_value = "5")]
    rounds: NonZeroUsize,
}

pub fn run(flags: &Flags) -> Result<Vec<Target>> {
    let [client_core, proxy_core] = cores()?;
    let (issued, folder) = (Authority::costly()?.issue(&["localhost", "127.0.0.1"])?, tempfile::tempdir()?);
    issued.write(folder.path())?;
    fs::write(folder.path().join("both.pem"), [&*issued.chain, &issued.key].concat())?;
    move_to(client_core)?;
    let config = format!("tcp-backlog {BACKLOG}\ntls-auth-clients no\n");
    let redis =
        |tls| Server::start(ServerOptions { config: config.clone(), tls, ..ServerOptions::default() });
    let (plain, secure) = ([redis(None)?], [redis(Some(issued))?]);
    let start = |peer: Peer, server: &[Server]| {
        move_to(proxy_core)?;
        let proxy = peer.start_over(server[0].tls.as_ref().map(|_| folder.path()), server, &[]);
        move_to(client_core).and(proxy)
    };
    let contenders = [
        (&secure[0], None),
        (&plain[0], Some(start(Peer::Rolecall, &plain)?)),
        (&secure[0], Some(start(Peer::Haproxy, &secure)?)),
        (&secure[0], Some(start(Peer::Rolecall, &secure)?)),
        (&secure[0], Some(start(Peer::RolecallSharing, &secure)?)),
    ];
    let [direct, without, haproxy, ours, sharing] = [0, 1, 2, 3, 4];
    let (mut random, mut order, mut rows) = (fastrand::Rng::with_seed(0), [0, 1, 2, 3, 4], Vec::new());
    // With a thousand clients, their handshakes would be most of a turn.
    for workload in WORKLOADS.iter().filter(|it| it.clients < 1000) {
        eprintln!("{}", workload.name);
        let requests = workload.requests / if workload.keeps_connections { 1 } else { 10 };
        let workload = Workload { requests, ..*workload };
        let mut samples = [(); 5].map(|()| Vec::new());
        for server in [&plain[0], &secure[0]] {
            server.run(&["SET", "key:__rand_int__", &"x".repeat(workload.bytes)])?;
        }
        for _ in 0..flags.rounds.get() {
            random.shuffle(&mut order);
            for index in order {
                samples[index].push(workload.run(
                    "GET",
                    contenders[index].0,
                    contenders[index].1.as_ref(),
                )?);
            }
        }
        let ratio = |figure: Figure, of: usize, to: usize| {
            Spread::from_iter(samples[of].iter().zip(&samples[to]).map(|(of, to)| figure(of) / figure(to)))
                .show(2)
        };
        let (cpu, rate) = (Sample::PROXY_CPU, Sample::THOUSANDS_PER_SECOND);
        rows.push(vec![
            workload.name.into(),
            format!("{:.1}", Spread::from_iter(samples[direct].iter().map(rate)).median()),
            ratio(cpu, ours, without),
            ratio(cpu, ours, haproxy),
            ratio(rate, ours, direct),
            ratio(rate, ours, haproxy),
            ratio(rate, sharing, direct),
        ]);
    }
    print_table("rolecall with TLS on both sides, against", &HEADER, rows);
    for peer in [Peer::Haproxy, Peer::Rolecall] {
        let kibibytes = idle_kibibytes(&start(peer, &secure)?, secure[0].tls.as_ref(), IDLE_CONNECTIONS)?;
        println!("{}: {kibibytes:.1} KiB for each idle connection", peer.name());
    }
    Ok(Vec::new())
}
