//! A child process that cannot outlive its owner.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};

pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Appends the output to `log`. The child also ends with the calling thread.
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        Self::start_with_input(command, Stdio::null(), log)
    }

    pub fn start_with_input(command: &mut Command, input: Stdio, log: &Path) -> Result<Self> {
        let output = File::options().create(true).append(true).open(log)?;
        // A group of its own keeps Ctrl-C from it, and lets us end its forks too.
        command.stdin(input).stdout(output.try_clone()?).stderr(output).process_group(0);
        die_with_parent(command);
        let child =
            command.spawn().with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(Self { child, log: log.into() })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Sends SIGSTOP, and returns once the process has stopped.
    pub fn freeze(&self) -> Result<()> {
        self.signal(Signal::STOP)?;
        waitid(WaitId::Pid(Pid::from_child(&self.child)), WaitIdOptions::STOPPED | WaitIdOptions::NOWAIT)?;
        Ok(())
    }

    pub fn thaw(&self) -> Result<()> {
        self.signal(Signal::CONT)
    }

    pub fn terminate(&self) -> Result<()> {
        self.signal(Signal::TERM)
    }

    pub fn interrupt(&self) -> Result<()> {
        self.signal(Signal::INT)
    }

    pub fn kill(&mut self) {
        // Once it is reaped, its id may be another process's.
        if self.exit_status().is_none() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// This covers an owner that is killed, and so runs no destructor.
#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "only the child can ask for this, between fork and exec")]
fn die_with_parent(command: &mut Command) {
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

#[cfg(not(target_os = "linux"))]
fn die_with_parent(_: &mut Command) {}
