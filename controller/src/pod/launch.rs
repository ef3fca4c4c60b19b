//! Process 1 of a server's container: starts the server by the boot rules, and stays as its parent.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use rolecall_proxy::problem::{Problem, Server};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;
use tracing::info;

use super::{Pod, boot_config, layout};
use crate::names::Component;
use crate::survey::{self, Absence, Survey};

const POLL: Duration = Duration::from_millis(100);
/// A volume follows its ConfigMap within about a minute.
const ROSTER_WAIT: Duration = Duration::from_secs(180);

/// Returns the server's exit code.
pub async fn launch(command: &[OsString]) -> Result<u8> {
    let (mut terminate, mut exited) = (signal(SignalKind::terminate())?, signal(SignalKind::child())?);
    let pod = tokio::select! {
        prepared = prepare() => prepared?,
        _ = terminate.recv() => return Ok(0),
    };
    let (program, arguments) = command.split_first().context("no command was given")?;
    let server = Command::new(program).args(arguments).spawn().with_context(|| {
        format!("cannot start {}; check the image, spec.engine and the command", program.display())
    })?;
    let server = Pid::from_child(&server);
    let mut joining = std::pin::pin!(async {
        join(&pod).await?;
        std::future::pending::<Result<u8>>().await
    });
    loop {
        tokio::select! {
            // Our exit ends everything else in the container.
            failed = &mut joining => return failed,
            _ = terminate.recv() => kill_process(server, Signal::TERM)?,
            _ = exited.recv() => if let Some(code) = reap(server) {
                return Ok(code);
            }
        }
    }
}

/// Orphans of timed-out probes are ours to reap too.
fn reap(server: Pid) -> Option<u8> {
    let (_, status) =
        std::iter::from_fn(|| wait(WaitOptions::NOHANG).ok()?).find(|(pid, _)| *pid == server)?;
    let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
    Some(code.and_then(|code| code.try_into().ok()).unwrap_or(1))
}

async fn prepare() -> Result<Pod> {
    let started = Instant::now();
    let (pod, address) = loop {
        let pod = Pod::read()?;
        if let Some(address) = pod.address() {
            break (pod, address);
        }
        ensure!(
            started.elapsed() < ROSTER_WAIT,
            "{} is not in the roster; see the RedisFailover's status",
            pod.name
        );
        sleep(POLL).await;
    };
    let file = layout::config_file(pod.component);
    let config = match pod.component {
        Component::Sentinel => {
            boot_config::sentinel(&pod, address, &fs::read_to_string(file).unwrap_or_default())
        }
        Component::Redis => {
            let master = wait_for_successor(&pod, address).await.unwrap_or(boot_config::NOBODY);
            boot_config::redis(&pod, address, master, holds_only_snapshot(&pod))
        }
    };
    write_privately(file, &config).with_context(|| format!("cannot write {file}"))?;
    Ok(pod)
}

/// A master that came back as a replica would answer Sentinel's pings, and so put off its own
/// replacement for half a minute. It keeps its port closed instead.
async fn wait_for_successor(pod: &Pod, address: SocketAddr) -> Option<SocketAddr> {
    let deadline = Instant::now() + pod.roster.down_after() + pod.roster.failover_allowance();
    for round in 0.. {
        let survey = Survey::take(&pod.roster, &pod.users).await;
        if Instant::now() > deadline || !awaits_successor(&survey, pod.ordinal, address) {
            return survey.named().filter(|master| *master != address);
        }
        if round == 0 {
            info!("this pod was the master; waiting for Sentinel to replace it");
        }
        sleep(2 * POLL).await;
    }
    None
}

fn awaits_successor(survey: &Survey, ordinal: usize, address: SocketAddr) -> bool {
    let others = survey.nodes.iter().enumerate().filter(|(other, _)| *other != ordinal);
    let has_successor = others.into_iter().any(|(_, node)| match node {
        Ok(node) => node.priority > 0 || node.claims_master(),
        // It has yet to start, and will be unpromotable when it does.
        Err(Absence::Refused) => false,
        Err(_) => true,
    });
    // A new pod's network may not work at once, so silence may hide Sentinels that name us.
    let may_name_us = survey.sentinels.iter().filter(|sentinel| match sentinel {
        Ok(sentinel) => sentinel.watch.as_ref().is_some_and(|watch| watch.master == address),
        Err(absence) => *absence == Absence::Silent,
    });
    has_successor && 2 * may_name_us.count() > survey.sentinels.len()
}

/// Makes a replica promotable once it has the data, with no help from the controller.
async fn join(pod: &Pod) -> Result<()> {
    let ignores_our_file = [Problem::WrongPassword(Server::Redis), Problem::PasswordUnwanted(Server::Redis)];
    for round in (0_u8..10).cycle().take_while(|_| pod.component == Component::Redis) {
        sleep(POLL).await;
        match survey::ask_node(pod.local, &pod.users).await {
            Err(Absence::Unusable(cause))
                if ignores_our_file.iter().any(|problem| problem.cause() == cause) =>
            {
                bail!(
                    "the server did not read {}; make the command pass it on",
                    layout::config_file(pod.component)
                );
            }
            Ok(node) if node.is_in_sync() => {
                let raise = ["CONFIG", "SET", "replica-priority", &pod.roster.replica_priority.to_string()];
                if survey::command(pod.local, Component::Redis, &pod.users, &[&raise]).await.is_ok() {
                    info!("in sync; this pod may now be promoted");
                    break;
                }
            }
            Ok(node) if round == 0 && node.is_told_to_follow(boot_config::NOBODY) => {
                let survey = Survey::take(&pod.roster, &pod.users).await;
                let is_master = |address: &SocketAddr| {
                    let node = pod.roster.ordinal_of(*address).and_then(|ordinal| survey.node(ordinal));
                    node.is_some_and(survey::Node::claims_master) && pod.address() != Some(*address)
                };
                if let Some(master) = survey.named().filter(is_master) {
                    // The next round shows whether it worked.
                    let _ = survey::follow(pod.local, master, &pod.users).await;
                }
            }
            _ => {}
        }
    }
    Ok(())
}

fn holds_only_snapshot(pod: &Pod) -> bool {
    let setting = |key, default: &str| pod.roster.redis_setting(key).unwrap_or_else(|| default.into());
    let exists = |name: String| Path::new(layout::DATA_FOLDER).join(name).exists();
    let log = setting("appendfilename", "appendonly.aof");
    let manifest = format!("{}/{log}.manifest", setting("appenddirname", "appendonlydir"));
    exists(setting("dbfilename", "dump.rdb")) && !exists(manifest) && !exists(log)
}

fn write_privately(file: &str, text: &str) -> io::Result<()> {
    let partial = format!("{file}.partial");
    let mut output =
        fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&partial)?;
    io::Write::write_all(&mut output, text.as_bytes())?;
    output.sync_all()?;
    fs::rename(partial, file)
}
