//! `rolecall demo`: two real failovers on loopback, seen by writers that know one address. Only `Async` loses writes.

mod screen;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rolecall_proxy::failover::AdminAccess;
use rolecall_proxy::proxy::Proxy;
use rolecall_proxy::relay::{self, Capacity, Relay, Workers};
use rolecall_proxy::routing::ProxyPort;
use rolecall_proxy::topology::Status;
use rolecall_redis::durability::Durability;
use rolecall_sandbox::{Group, GroupOptions, Server, WAIT_TIMEOUT};
use screen::{Screen, say};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use crate::config;
use crate::flags::BackendFlags;
use crate::signals::Signals;

type Fault = fn(&mut Server) -> Result<()>;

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
    let workers = Arc::new(workers);
    let start = |durability| -> Result<_> {
        let proxy = Proxy::new(
            Default::default(),
            topology.clone(),
            access.clone(),
            Some(WAIT_TIMEOUT),
            workers.clone(),
        );
        let listener = relay::listen(([127, 0, 0, 1], 0).into())?;
        let address = listener.local_addr()?;
        proxy.relay.set_durability(durability);
        proxy.relay.serve(listener, ProxyPort::Master)?;
        Ok((proxy, address))
    };
    let ((proxy, address), (eager, eager_address)) =
        (start(Durability::default())?, start(Durability::Async)?);
    // A relay serves for as long as it has an owner.
    let (relay, _eager_relay) = (proxy.relay.clone(), eager.relay.clone());

    let status = proxy.monitor.status();
    let show = async {
        fail_over_twice(&mut group, [address, eager_address], status, &relay).await?;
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
        never = eager.run() => match never {},
        shown = show => shown?,
        _ = signals.next() => {}
        _ = hang_up.recv() => {}
    }
    Ok(())
}

async fn fail_over_twice(
    group: &mut Group,
    proxies: [SocketAddr; 2],
    mut status: watch::Receiver<Status>,
    relay: &Relay,
) -> Result<()> {
    let serving = tokio::time::timeout(WAIT_TIMEOUT, status.wait_for(Status::is_serving)).await;
    drop(serving.context("the proxy found no master")??);
    say!("The proxy listens on {}. A second one has --durability Async.", proxies[0]);
    say!("A plain client pushes numbers to each.\n");
    let mut screen = Screen::start(proxies, status)?;
    let kill: Fault = |master| {
        master.process.kill();
        Ok(())
    };
    for (what, fault) in
        [("kill -9 the master", kill), ("cut the master off from its replicas and Sentinels", cut_off)]
    {
        screen.frames(2).await?;
        show_until(&mut screen, "the replicas did not sync", |_| {
            (relay.stats().durability.in_sync.len() == 2).then_some(())
        })
        .await?;
        let old = master(group, &screen)?;
        fault(&mut group.nodes[old])?;
        let failed_at = Instant::now();
        say!("        >>> {what}");
        let outage =
            show_until(&mut screen, "Sentinel did not replace the master", |it| it.outage_after(failed_at))
                .await?;
        say!(
            "        >>> writes resumed after {:.2} s; restart the old master as a replica",
            outage.as_secs_f64()
        );
        let follow = group.nodes[master(group, &screen)?].replicaof();
        group.nodes[old].restart(&follow)?;
    }
    screen.frames(2).await?;
    spawn_blocking(move || screen.summarise(proxies[0])).await?
}

async fn show_until<T>(
    screen: &mut Screen,
    failure: &str,
    check: impl Fn(&Screen) -> Option<T>,
) -> Result<T> {
    let began = Instant::now();
    loop {
        screen.frames(1).await?;
        if let Some(value) = check(screen) {
            return Ok(value);
        }
        ensure!(began.elapsed() < WAIT_TIMEOUT, "{failure}: {}", screen.status.borrow().reason);
    }
}

fn master(group: &Group, screen: &Screen) -> Result<usize> {
    screen
        .status
        .borrow()
        .master
        .as_ref()
        .and_then(|it| group.position(it.address))
        .context("the master is gone")
}

/// Imitates a partition: the master takes no new connection, and keeps only those of the proxies.
fn cut_off(master: &mut Server) -> Result<()> {
    let mut client = master.client()?;
    client.run(&["CONFIG", "SET", "maxclients", "1"])?;
    for sentinel in client.run(&["CLIENT", "LIST"])?.lines().filter(|line| line.contains(" name=sentinel-")) {
        let id = sentinel.split(['=', ' ']).nth(1).context("CLIENT LIST gave no id")?;
        client.run(&["CLIENT", "KILL", "ID", id])?;
    }
    client.run(&["CLIENT", "KILL", "TYPE", "replica"])?;
    Ok(())
}
