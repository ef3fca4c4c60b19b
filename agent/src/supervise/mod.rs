//! Starts the server and stays as its parent, passing signals on and reaping orphans.
//!
//! While the server runs, `replica` attaches it to the master and makes it promotable, `address` follows its
//! Service's address, and the certificates are reloaded as they change. The proxy crate's `failover` says what a new way
//! to fail over would need.

pub mod address;
pub mod replica;

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::OptionFuture;
use rolecall_api::layout;
use rolecall_api::names::Component;
use rolecall_api::stored::tls::Tls;
use rolecall_api::stored::users::User;
use rolecall_servers::switchover;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use tokio::signal::unix::{self, SignalKind, signal};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::boot::{prepare, sentinel_config, write_config};
use crate::certificates::CertificateReloader;
use crate::pod::LocalPod;
use crate::volume::data_files::DAMAGED;
use crate::volume::sentinel_file::SentinelFile;

const LOG_FLUSH_TIMEOUT: Duration = Duration::from_millis(100);
/// Redis calls a shutdown off if it cannot save just then, and does not try again.
const SIGTERM_INTERVAL: Duration = Duration::from_secs(1);
const REPLACE_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// A server ends with this code when the kernel kills it for lack of memory.
const SIGKILL_EXIT_CODE: u8 = 128 + 9;

struct Supervisor<'a> {
    command: &'a [OsString],
    pod: LocalPod,
    terminate: unix::Signal,
    exited: unix::Signal,
}

struct ServerProcess {
    id: Pid,
    /// This task copies the server's output, if that passes through the agent.
    log_copier: Option<JoinHandle<()>>,
}

pub(super) struct ServerExit {
    pub code: u8,
    /// Whether the server gave up by itself, before it had loaded its data.
    pub failed_to_start: bool,
}

impl ServerExit {
    /// Redis can exit with 0 when its snapshot has keys of a module that it lacks, which is no clean stop.
    pub fn new(code: u8, is_starting: bool) -> Self {
        if is_starting && code == 0 {
            warn!(
                "the server ended before it had loaded its data; check that it has the modules that wrote it"
            );
            return Self { code: 1, failed_to_start: true };
        }
        Self { code, failed_to_start: is_starting && code != SIGKILL_EXIT_CODE }
    }
}

/// Returns the server's exit code.
pub async fn launch(command: &[OsString]) -> Result<u8> {
    let (mut terminate, exited) = (signal(SignalKind::terminate())?, signal(SignalKind::child())?);
    let words: Vec<_> = command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let pod = tokio::select! {
        prepared = prepare(&words) => prepared?,
        _ = terminate.recv() => return Ok(0),
    };
    if pod.component == Component::Sentinel {
        SentinelFile::of_pod().keep_copying().context("cannot start a thread")?;
    }
    let mut supervisor = Supervisor { command, pod, terminate, exited };
    let (mut exit, data) = (supervisor.serve().await?, supervisor.pod.data());
    // Without a master to sync from, even damaged files may be the best copy.
    if exit.failed_to_start
        && replica::find_master(&supervisor.pod).await.is_some()
        && let Some(aside) = data.set_aside(DAMAGED).context("cannot set the data aside")?
    {
        warn!(
            "the server cannot load its data; that is now in {}, and the master's will replace it",
            aside.display()
        );
        exit = supervisor.serve().await?;
        if exit.failed_to_start {
            warn!("the data was not the cause, so it is put back");
            data.put_back().context("cannot put the data back")?;
        }
    }
    Ok(exit.code)
}

impl Supervisor<'_> {
    async fn serve(&mut self) -> Result<ServerExit> {
        let (pod, is_redis) = (&self.pod, self.pod.component == Component::Redis);
        let (mut server, is_starting) = (ServerProcess::start(self.command, pod)?, Cell::new(is_redis));
        let mut reloader = CertificateReloader::start(pod)?;
        let mut supervising = std::pin::pin!(replica::supervise(pod, &is_starting));
        let mut announcing = std::pin::pin!(address::follow_address(pod));
        let mut is_stopping = false;
        loop {
            tokio::select! {
                // The agent's exit ends everything else in the container.
                error = &mut supervising, if is_redis => return Err(error),
                error = &mut announcing, if !is_stopping => return Err(error),
                Some((terminator, tls)) = OptionFuture::from(reloader.as_mut().map(CertificateReloader::follow)), if !is_stopping => {
                    server = terminator.hold_during(server.replace(self.command, pod, &tls)).await?;
                }
                _ = self.terminate.recv() => {
                    is_starting.set(false);
                    is_stopping = true;
                    kill_process(server.id, Signal::TERM)?;
                }
                () = sleep(SIGTERM_INTERVAL), if is_stopping => kill_process(server.id, Signal::TERM)?,
                _ = self.exited.recv() => if let Some(code) = reap(server.id) {
                    // The server's last lines of output may say why it ended.
                    let _ = timeout(LOG_FLUSH_TIMEOUT, OptionFuture::from(server.log_copier)).await;
                    // A shutdown script may stop the server before the agent gets its signal.
                    let is_wanted = !Path::new(layout::STOPPING_FILE).exists();
                    return Ok(ServerExit::new(code, is_starting.get() && is_wanted));
                }
            }
        }
    }
}

impl ServerProcess {
    fn start(command: &[OsString], pod: &LocalPod) -> Result<Self> {
        let (program, arguments) = command.split_first().context("no command was given")?;
        let mut server = Command::new(program);
        if pod.component == Component::Sentinel {
            server.stdout(Stdio::piped());
        }
        let mut server = server.args(arguments).spawn().with_context(|| {
            format!("cannot start {}; check the image, spec.engine and the command", program.display())
        })?;
        let secrets =
            [pod.users.password(User::Sentinel).to_owned(), switchover::hidden_name("failover", &pod.users)];
        let log_copier = server.stdout.take().map(|log| spawn_blocking(move || copy_without(&secrets, log)));
        Ok(Self { id: Pid::from_child(&server), log_copier })
    }

    /// Replaces the process of a Sentinel, which keeps all that it knows in its file. If this fails, the container
    /// restarts.
    async fn replace(self, command: &[OsString], pod: &LocalPod, tls: &Tls) -> Result<Self> {
        info!(
            "Sentinel reads whom it trusts only as it starts, so its process is replaced; its clients stay"
        );
        let address = pod.address().context("this pod is not in the roster")?;
        let answers = async || pod.ask_sentinel().await.is_ok();
        kill_process(self.id, Signal::TERM)?;
        let replace = async {
            // A wrapper script may end and leave Sentinel running.
            while reap(self.id).is_none() {
                sleep(POLL_INTERVAL).await;
            }
            ensure!(!answers().await, "Sentinel did not stop; make the command exec it");
            write_config(pod, &sentinel_config(pod, address, Some(tls)))?;
            let new = Self::start(command, pod)?;
            while !answers().await {
                sleep(POLL_INTERVAL).await;
            }
            Ok(new)
        };
        timeout(REPLACE_TIMEOUT, replace).await.context("Sentinel did not stop and start in time")?
    }
}

/// Sentinel 6.2 logs the password that it is given, and every Sentinel logs a command's new name.
fn copy_without(secrets: &[String], log: ChildStdout) {
    for line in BufReader::new(log).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).into_owned();
        let line = secrets.iter().fold(line, |line, secret| line.replace(secret, "(hidden)"));
        let _ = writeln!(io::stdout(), "{line}");
    }
}

/// Returns the server's exit code if it has ended. As process 1, the agent must also reap the orphans of timed-out
/// probes.
fn reap(server: Pid) -> Option<u8> {
    let (_, status) =
        std::iter::from_fn(|| wait(WaitOptions::NOHANG).ok()?).find(|(pid, _)| *pid == server)?;
    let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
    Some(code.and_then(|code| code.try_into().ok()).unwrap_or(1))
}
