//! Process 1 of a server's container: starts the server by the boot rules, and stays as its parent.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::{ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use futures::future::OptionFuture;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tracing::info;

use super::{Pod, boot_config, join, layout};
use crate::names::Component;
use crate::survey::{Absence, Survey};
use crate::users::User;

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
    let mut server = Command::new(program);
    if pod.component == Component::Sentinel {
        server.stdout(Stdio::piped());
    }
    let mut server = server.args(arguments).spawn().with_context(|| {
        format!("cannot start {}; check the image, spec.engine and the command", program.display())
    })?;
    let secret = pod.users.password(User::Sentinel).to_owned();
    let logged =
        server.stdout.take().map(|log| tokio::task::spawn_blocking(move || copy_without(&secret, log)));
    let server = Pid::from_child(&server);
    let mut joining = std::pin::pin!(async {
        match pod.component {
            Component::Redis => join::keep_promotable(&pod).await,
            Component::Sentinel => std::future::pending().await,
        }
    });
    loop {
        tokio::select! {
            // Our exit ends everything else in the container.
            failed = &mut joining => return failed,
            _ = terminate.recv() => kill_process(server, Signal::TERM)?,
            _ = exited.recv() => if let Some(code) = reap(server) {
                // Its last words may say why it ended.
                let _ = timeout(POLL, OptionFuture::from(logged)).await;
                return Ok(code);
            }
        }
    }
}

/// Sentinel 6.2 logs the password that it is given.
fn copy_without(secret: &str, log: ChildStdout) {
    for line in BufReader::new(log).split(b'\n').map_while(Result::ok) {
        let _ = writeln!(io::stdout(), "{}", String::from_utf8_lossy(&line).replace(secret, "(hidden)"));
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
    // It is absent, unless an earlier container was stopped.
    let _ = fs::remove_file(layout::STOPPING_FILE);
    let file = layout::config_file(pod.component);
    let config = match pod.component {
        Component::Sentinel => {
            boot_config::sentinel(&pod, address, &fs::read_to_string(file).unwrap_or_default())
        }
        Component::Redis => {
            let name = crate::switchover::command(&pod.roster, &pod.users);
            write_privately(layout::FAILOVER_NAME_FILE, &name).context("cannot write to the pod's volume")?;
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

fn holds_only_snapshot(pod: &Pod) -> bool {
    let setting = |key, default: &str| pod.roster.redis_setting(key).unwrap_or_else(|| default.into());
    // Redis 6.2 leaves the log empty until its first rewrite is done.
    let exists =
        |name: String| Path::new(layout::DATA_FOLDER).join(name).metadata().is_ok_and(|file| file.len() > 0);
    let log = setting("appendfilename", "appendonly.aof");
    let manifest = format!("{}/{log}.manifest", setting("appenddirname", "appendonlydir"));
    exists(setting("dbfilename", "dump.rdb")) && !exists(manifest) && !exists(log)
}

fn write_privately(file: &str, text: &str) -> io::Result<()> {
    let partial = format!("{file}.partial");
    let mut output =
        fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&partial)?;
    output.write_all(text.as_bytes())?;
    output.sync_all()?;
    fs::rename(partial, file)
}
