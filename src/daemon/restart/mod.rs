//! Replaces the standalone proxy with a new process, without closing its listening sockets.
//!
//! | Step | The old process | The new process |
//! |---|---|---|
//! | 1 | Gets SIGUSR2, runs its own command line again, and sends its [`Listeners`] | Reads its settings, and takes those whose addresses they name |
//! | 2 | Goes on serving | Finds the master, starts to accept, and says that it is ready |
//! | 3 | Stops accepting, drains and exits | Serves |
//!
//! If the new process fails before step 3, the old one goes on. Both accept from the same sockets, so no
//! connection is lost with an accept queue, as it would be with `SO_REUSEPORT`.
//!
//! Open connections, metrics and remembered scripts do not pass to the new process, and it cannot read a password
//! from a pipe again. Attach mode ignores the signal.

mod channel;
mod listeners;

use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use channel::{NewProcess, OldProcess};
pub use listeners::Listeners;
use rolecall_proxy::topology::Status;
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::{error, info, warn};

/// How long the new process may look for the master.
const MASTER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the old process waits for a new one that neither gets ready nor exits.
const START_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Restart {
    pub listeners: Listeners,
    old_process: Option<OldProcess>,
    requests: Signal,
}

/// Kills a new process that is given up before it is ready.
struct StartingProcess(Option<Child>);

impl Restart {
    /// Call this before any thread starts, since it changes the environment.
    pub fn prepare() -> Result<Self> {
        let old_process = OldProcess::find()?;
        let listeners = match &old_process {
            Some(old) => Listeners::from_old_process(old.receive_listeners()?),
            None => Listeners::from_systemd()?,
        };
        Ok(Self { listeners, old_process, requests: signal(SignalKind::user_defined2())? })
    }

    /// A process whose new settings lead to no master must not take over from one that works.
    pub async fn wait_until_fit(&self, mut status: watch::Receiver<Status>) -> Result<()> {
        if self.old_process.is_some()
            && timeout(MASTER_TIMEOUT, status.wait_for(Status::is_serving)).await.is_err()
        {
            let reason = &status.borrow().reason;
            return Err(anyhow!("the new process found no master within {MASTER_TIMEOUT:?}: {reason}"));
        }
        Ok(())
    }

    /// Tells systemd first, which would otherwise take the old process's exit for the service's.
    pub fn announce_ready(&mut self) {
        if let Err(error) = sd_notify::notify(&[NotifyState::MainPid(std::process::id()), NotifyState::Ready])
        {
            warn!(%error, "cannot tell systemd that the proxy is ready; check NOTIFY_SOCKET");
        }
        if let Some(old) = self.old_process.take() {
            old.announce_ready();
        }
    }

    /// Returns once a new process serves. Dropping the future ends one that is still starting.
    pub async fn until_replaced(mut self) {
        loop {
            self.requests.recv().await;
            info!("restarting");
            match self.start_new_process().await {
                Ok(pid) => return info!(pid, "the new process serves"),
                Err(error) => error!("the restart failed, so this process goes on serving: {error:#}"),
            }
        }
    }

    async fn start_new_process(&self) -> Result<u32> {
        ensure!(
            std::process::id() != 1,
            "it is process 1, whose exit would end the container; start another container"
        );
        // The name is looked up again, so that a binary or a link that was replaced takes effect.
        let mut arguments = std::env::args_os();
        let program = arguments.next().context("its command line is empty")?;
        let (child, channel) = NewProcess::spawn(Command::new(&program).args(arguments), &self.listeners)
            .with_context(|| format!("cannot run {}", program.display()))?;
        let (pid, mut starting) = (child.id(), StartingProcess(Some(child)));
        let answer = timeout(START_TIMEOUT, channel.ready()).await.ok();
        let answer =
            answer.with_context(|| format!("the new process was not ready within {START_TIMEOUT:?}"))?;
        ensure!(answer.is_ok(), "the new process exited; its own message is above");
        starting.0 = None;
        Ok(pid)
    }
}

impl Drop for StartingProcess {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            // This fails only if it has exited already.
            let _ = child.kill();
            tokio::task::spawn_blocking(move || child.wait());
        }
    }
}
