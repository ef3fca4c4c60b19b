//! `rolecall demo`: a real failover on loopback, seen by a writer that knows one address.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rolecall_proxy::failover::AdminAccess;
use rolecall_proxy::proxy::Proxy;
use rolecall_proxy::relay::{self, Capacity, Workers};
use rolecall_proxy::routing::ProxyPort;
use rolecall_proxy::topology::Status;
use rolecall_sandbox::{Client, Group, GroupOptions, Ledger, WAIT_TIMEOUT, Writer};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::config;
use crate::flags::BackendFlags;
use crate::signals::Signals;

const WRITE_PAUSE: Duration = Duration::from_millis(10);
const FRAME: Duration = Duration::from_millis(500);
const BAR_WIDTH: usize = 25;

/// Unlike `println!`, it returns an error when the terminal is gone, so that we still clean up.
macro_rules! say {
    ($($text:tt)*) => { writeln!(io::stdout(), $($text)*)? };
}

#[derive(clap::Args)]
pub struct DemoFlags {
    /// Exit after the summary, instead of staying up for redis-cli
    #[arg(long)]
    pub once: bool,
}

pub async fn run(flags: DemoFlags) -> Result<()> {
    let (mut signals, mut hang_up) = (Signals::catch()?, signal(SignalKind::hangup())?);
    let options = GroupOptions::default();
    say!("Starting 3 Redis servers and 3 Sentinels (down-after {:?}) on loopback...", options.down_after);
    let mut group = Group::start(&options)?;

    let sentinel = group.sentinels.iter().map(|sentinel| sentinel.address.to_string()).collect();
    let topology = config::without_login(&BackendFlags { sentinel, ..BackendFlags::default() })?;
    let (_, access) = watch::channel(Some(AdminAccess::from(&topology)));
    let capacity = Capacity::plan(1, relay::DEFAULT_MAX_CLIENTS, relay::raise_file_limit());
    let workers = Workers::start(capacity.context("the open-file limit is too low; raise it (ulimit -n)")?)?;
    let proxy = Proxy::new(Default::default(), topology, access, Some(WAIT_TIMEOUT), Arc::new(workers));
    let listener = relay::listen(([127, 0, 0, 1], 0).into())?;
    let address = listener.local_addr()?;
    // The relay serves for as long as it has an owner.
    let relay = proxy.relay.clone();
    relay.serve(listener, ProxyPort::Master)?;

    let status = proxy.monitor.status();
    let show = async {
        fail_over(&mut group, address, status).await?;
        if !flags.once {
            say!("\nStill running, until Ctrl-C. Try:");
            say!("  redis-cli -p {} lrange ledger -5 -1", address.port());
            let (program, sentinel) = (std::env::current_exe()?, group.sentinels[0].address);
            say!("  {} switchover --sentinel {sentinel}", program.display());
            say!("  {} status --sentinel {sentinel}", program.display());
            std::future::pending::<()>().await;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        never = proxy.run() => match never {},
        shown = show => shown?,
        _ = signals.next() => {}
        _ = hang_up.recv() => {}
    }
    Ok(())
}

async fn fail_over(group: &mut Group, proxy: SocketAddr, mut status: watch::Receiver<Status>) -> Result<()> {
    let serving = tokio::time::timeout(WAIT_TIMEOUT, status.wait_for(Status::is_serving)).await;
    drop(serving.context("the proxy found no master")??);
    say!("The proxy listens on {proxy}. A plain client pushes numbers to it.\n");
    say!("  time  {:BAR_WIDTH$}  acked  failed  master", "writes");
    let writer = Writer::start("ledger", WRITE_PAUSE, move || Client::connect(proxy));
    let mut screen = Screen { started: Instant::now(), shown: 0, writer: &writer, status };
    screen.frames(4).await?;

    group.nodes[0].process.kill();
    let killed = Instant::now();
    say!("        >>> kill -9 the master, {}", group.nodes[0].address);
    let resumed = loop {
        screen.frames(1).await?;
        if let Some(resumed) = writer.so_far().resumed_after(killed) {
            break resumed;
        }
        ensure!(
            killed.elapsed() < WAIT_TIMEOUT,
            "Sentinel did not replace the master: {}",
            screen.status.borrow().reason
        );
    };
    screen.frames(2).await?;

    let master = screen.status.borrow().master.clone().and_then(|master| group.position(master.address));
    let follow = group.nodes[master.context("the new master is gone")?].replicaof();
    group.nodes[0].restart(&follow)?;
    say!("        >>> restart the old master as a replica");
    screen.frames(2).await?;

    let ledger = spawn_blocking(|| writer.finish()).await?;
    summarise(ledger, proxy, resumed - killed).await
}

async fn summarise(ledger: Ledger, proxy: SocketAddr, outage: Duration) -> Result<()> {
    let (acknowledged, failed) = (ledger.acknowledged().count(), ledger.failed());
    let audit = spawn_blocking(move || ledger.audit(&mut Client::connect(proxy)?)).await??;
    say!("\nWrites resumed {:.2} s after the kill.", outage.as_secs_f64());
    say!("  acknowledged  {acknowledged:5}");
    say!("  failed        {failed:5}  (the client saw an error or a closed connection)");
    say!("  lost          {:5}  (acknowledged, but not on the new master)", audit.lost.len());
    say!("  doubled       {:5}", audit.doubled);
    Ok(())
}

struct Screen<'a> {
    started: Instant,
    /// The number of acknowledged writes that earlier lines have shown.
    shown: usize,
    writer: &'a Writer,
    status: watch::Receiver<Status>,
}

impl Screen<'_> {
    async fn frames(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            sleep(FRAME).await;
            let ledger = self.writer.so_far();
            let acknowledged = ledger.acknowledged().count();
            let fresh = acknowledged - std::mem::replace(&mut self.shown, acknowledged);
            let bar = "#".repeat(fresh.div_ceil(2).min(BAR_WIDTH));
            let status = self.status.borrow();
            let master = status
                .master
                .as_ref()
                .map_or_else(|| "none; the client is held".into(), |master| master.address.to_string());
            let seconds = self.started.elapsed().as_secs_f64();
            say!("{seconds:5.1}s  {bar:BAR_WIDTH$}  {acknowledged:5}  {:6}  {master}", ledger.failed());
        }
        Ok(())
    }
}
