//! One failover, seen at once by writers behind rolecall, behind HAProxy, and asking Sentinel.

use std::io;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rolecall_sandbox::{Client, Group, GroupOptions, Ledger, MASTER_NAME, Writer, wait_for};
use rolecall_testkit::ask_sentinel;

use crate::figures::{Spread, Target, print_table};
use crate::peers::Peer;

/// This is short, so that no writer is slow to recover merely because it waited for a frozen master.
const CLIENT_TIMEOUT: Duration = Duration::from_millis(100);
const PAUSE: Duration = Duration::from_millis(2);
const WRITERS: [&str; 3] = ["rolecall", "HAProxy", "Sentinel-aware client"];
const ROLECALL: usize = 0;
const SENTINEL_AWARE: usize = 2;

#[derive(clap::Args)]
pub struct Flags {
    #[arg(long, default_value = "5")]
    rounds: NonZeroUsize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fault {
    Kill,
    Freeze,
    ForcedFailover,
}

struct Outcome {
    /// The time from the fault to the first write that reached the new master.
    resumed_s: f64,
    lost_ms: f64,
    lost: f64,
}

pub fn run(flags: &Flags) -> Result<Vec<Target>> {
    let (mut rows, mut targets) = (Vec::new(), Vec::new());
    for (name, fault) in
        [("SIGKILL", Fault::Kill), ("SIGSTOP", Fault::Freeze), ("SENTINEL FAILOVER", Fault::ForcedFailover)]
    {
        eprintln!("{name}");
        let rounds = (0..flags.rounds.get()).map(|_| run_round(fault)).collect::<Result<Vec<_>>>()?;
        let of = |writer: usize, value: fn(&Outcome) -> f64| -> Spread {
            rounds.iter().map(|round| value(&round[writer])).collect()
        };
        rows.extend(WRITERS.iter().enumerate().map(|(index, writer)| {
            vec![
                name.into(),
                writer.to_string(),
                of(index, |outcome| outcome.resumed_s).show(2),
                of(index, |outcome| outcome.lost).show(0),
                of(index, |outcome| outcome.lost_ms).show(0),
            ]
        }));
        targets.push(if fault == Fault::ForcedFailover {
            let worst = of(ROLECALL, |outcome| outcome.lost_ms).highest();
            let text =
                format!("{name}: at worst {worst:.0} ms of writes went to the old master (at most 250)");
            Target { met: worst <= 250.0, text }
        } else {
            let leads =
                rounds.iter().map(|round| round[SENTINEL_AWARE].resumed_s - round[ROLECALL].resumed_s);
            let lead = leads.collect::<Spread>();
            let text = format!("{name}: writes resume {} s before the Sentinel-aware client's", lead.show(2));
            Target { met: lead.lowest() >= 0.0, text }
        });
    }
    let header = ["Fault", "Writer", "New master reached, s", "Acknowledged writes lost", "Lost over, ms"];
    print_table("Recovery, with down-after at 2 s", &header, rows);
    Ok(targets)
}

fn run_round(fault: Fault) -> Result<Vec<Outcome>> {
    let mut group = Group::start(&GroupOptions::default())?;
    let proxies = [Peer::Rolecall, Peer::Haproxy].map(|peer| peer.start(&group.nodes, &group.sentinels));
    let proxies = proxies.into_iter().collect::<Result<Vec<_>>>()?;
    let mut writers = Vec::new();
    for (name, proxy) in WRITERS.iter().zip(&proxies) {
        let address = proxy.address;
        writers.push(Writer::start(name, PAUSE, move || Client::connect_within(address, CLIENT_TIMEOUT)));
    }
    // Asking each Sentinel in turn finds the failover's leader, which is the first to know.
    let mut sentinels: Vec<_> = group.sentinels.iter().map(|sentinel| sentinel.address).collect();
    writers.push(Writer::start(WRITERS[SENTINEL_AWARE], PAUSE, move || {
        sentinels.rotate_left(1);
        connect_as_told_by(sentinels[0])
    }));
    let all_write = || writers.iter().all(|writer| writer.so_far().acknowledged().count() > 100);
    wait_for("every writer to write", || all_write().then_some(()))?;

    match fault {
        Fault::Kill => group.nodes[0].process.kill(),
        Fault::Freeze => group.nodes[0].process.freeze()?,
        Fault::ForcedFailover => _ = group.sentinels[0].run(&["SENTINEL", "FAILOVER", MASTER_NAME])?,
    }
    let fault_at = Instant::now();
    let is_promoted = |index: &usize| group.nodes[*index].info("role").is_ok_and(|role| role == "master");
    let mut master = group.nodes[wait_for("a promotion", || (1..3).find(is_promoted))?].client()?;
    for name in WRITERS {
        let at_promotion = master.run(&["LLEN", name])?;
        wait_for(name, || master.run(&["LLEN", name]).ok().filter(|length| *length != at_promotion))?;
        let resumed = master.run(&["LLEN", name])?.parse::<u64>()?;
        wait_for(name, || {
            master.run(&["LLEN", name]).ok()?.parse().ok().filter(|n: &u64| *n > resumed + 10)
        })?;
    }
    writers.into_iter().map(|writer| outcome(&writer.finish(), fault_at, &mut master)).collect()
}

fn connect_as_told_by(sentinel: SocketAddr) -> io::Result<Client> {
    let master = ask_sentinel(&mut Client::connect_within(sentinel, CLIENT_TIMEOUT)?)?;
    Client::connect_within(master, CLIENT_TIMEOUT)
}

fn outcome(ledger: &Ledger, fault_at: Instant, master: &mut Client) -> Result<Outcome> {
    let audit = ledger.audit(master)?;
    // A proxy that loses nothing refuses to acknowledge the first write that the new master lacks.
    let refused = ledger.writes.iter().find(|write| !write.acknowledged && write.ended > fault_at);
    let since = audit.lost.last().or(refused).map_or(fault_at, |write| write.ended.max(fault_at));
    let resumed = ledger.resumed_after(since).context("a writer never resumed")?;
    Ok(Outcome {
        resumed_s: (resumed - fault_at).as_secs_f64(),
        lost_ms: audit.loss_window().as_secs_f64() * 1e3,
        lost: audit.lost.len() as f64,
    })
}
