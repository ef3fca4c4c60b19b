//! Compares the default durability with HAProxy and clients that send WAIT themselves, with and without a delay.
//!
//! redis-benchmark cannot follow a write with WAIT, so these clients are our own. Each sends WAIT in the same packet as
//! its writes, which is the best case for it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use rolecall_sandbox::{Group, GroupOptions, encode, wait_for};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{delay, with_both_replicas};
use crate::figures::{Spread, print_table};
use crate::peers::Peer;

const PEERS: [Peer; 4] = [Peer::Haproxy, Peer::Rolecall, Peer::RolecallSharing, Peer::RolecallAsync];
const HEADER: [&str; 6] =
    ["Delay each way", "SET, 64 B", "HAProxy and WAIT, 1000/s", "Default", "Default, shared", "Async"];
/// Each has a name, the number of clients, and the depth of their pipelines.
const LOADS: [(&str, usize, usize); 3] =
    [("1 client", 1, 1), ("50 clients", 50, 1), ("50 clients, pipeline 16", 50, 16)];
const TURN: Duration = Duration::from_millis(300);

pub fn run(rounds: usize) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (mut random, mut order, mut rows) = (fastrand::Rng::with_seed(0), [0, 1, 2, 3], Vec::new());
    for delay in [Duration::ZERO, Duration::from_millis(1)] {
        let group = start_group(delay)?;
        let proxies = PEERS.iter().map(|peer| peer.start(&group.nodes, &[])).collect::<Result<Vec<_>>>()?;
        for (name, clients, depth) in LOADS {
            eprintln!("{name}, {delay:?} of delay");
            let mut rates = [(); 4].map(|()| Vec::new());
            for _ in 0..rounds {
                random.shuffle(&mut order);
                for index in order {
                    let client = |_| write(proxies[index].address, depth, PEERS[index] == Peer::Haproxy);
                    let turn = || runtime.block_on(try_join_all((0..clients).map(client)));
                    rates[index]
                        .push(with_both_replicas(PEERS[index], &proxies[index], turn)?.iter().sum::<f64>());
                }
            }
            let [theirs, ours @ ..] = rates;
            let thousands = Spread::from_iter(theirs.iter().map(|rate| rate / 1e3));
            let ratios = ours.map(|ours| {
                Spread::from_iter(ours.iter().zip(&theirs).map(|(ours, theirs)| ours / theirs)).show(2)
            });
            rows.push(
                [format!("{} ms", delay.as_millis()), name.into(), thousands.show(1)]
                    .into_iter()
                    .chain(ratios)
                    .collect(),
            );
        }
    }
    print_table("Throughput, as a multiple of HAProxy's with clients that send WAIT 2", &HEADER, rows);
    Ok(())
}

/// The delay lies before each server, for the proxies and for the replicas. The clients are beside the proxy.
fn start_group(delay: Duration) -> Result<Group> {
    let mut group = Group::start(&GroupOptions { sentinels: 0, ..GroupOptions::default() })?;
    if !delay.is_zero() {
        for node in &mut group.nodes {
            node.address = delay::in_front_of(node.address, delay)?;
        }
        for replica in &group.nodes[1..] {
            replica.follow(&group.nodes[0])?;
            wait_for("the replica's link", || {
                replica.info("master_link_status").ok().filter(|it| it == "up")
            })?;
        }
    }
    Ok(group)
}

/// Returns the writes that one client has had acknowledged in each second of its turn.
async fn write(proxy: SocketAddr, depth: usize, waits: bool) -> Result<f64> {
    let (mut request, mut expected) =
        (encode(&["SET", "key", &"x".repeat(64)]).repeat(depth), b"+OK\r\n".repeat(depth));
    if waits {
        request.extend(encode(&["WAIT", "2", "5000"]));
        expected.extend(b":2\r\n");
    }
    let (mut stream, mut reply) = (TcpStream::connect(proxy).await?, expected.clone());
    stream.set_nodelay(true)?;
    let (started, mut writes) = (Instant::now(), 0);
    while started.elapsed() < TURN {
        stream.write_all(&request).await?;
        tokio::time::timeout(rolecall_sandbox::WAIT_TIMEOUT, stream.read_exact(&mut reply)).await??;
        ensure!(reply == expected, "a write was answered with {}", reply.escape_ascii());
        writes += depth;
    }
    Ok(writes as f64 / started.elapsed().as_secs_f64())
}
