//! `rolecall pod`: the commands in the pod templates. A pod keeps the binary it was created with.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use rolecall_redis::transport::Transport;

use crate::cli::{BackendTlsFlags, LogFormat, LogLevel};
use crate::config::password;
use crate::config::tls::BackendTls;
use crate::logging;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy this program to the pod's volume
    Install,
    /// Start the server by the boot rules
    Launch {
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// The liveness probe
    Alive,
    /// The readiness probe
    Ready,
    /// Hand over if this is the master, then run the shutdown script
    Stop,
    /// Wait until an address takes writes, with the password in ROLECALL_PASSWORD
    Writable {
        address: String,
        #[command(flatten)]
        tls: BackendTlsFlags,
    },
}

pub async fn run(command: Command) -> Result<ExitCode> {
    if matches!(command, Command::Launch { .. } | Command::Stop) {
        logging::start(LogFormat::Text, LogLevel::Info)?;
    }
    match command {
        Command::Launch { command } => return Ok(rolecall_agent::launch(&command).await?.into()),
        Command::Install => rolecall_agent::install(),
        Command::Alive => rolecall_agent::alive().await,
        Command::Ready => rolecall_agent::ready().await,
        Command::Stop => rolecall_agent::stop().await,
        Command::Writable { address, tls } => {
            let transport = Transport::default();
            BackendTls::read(tls)?.map(|tls| tls.secure(&transport)).transpose()?;
            rolecall_agent::check_writable_over(&transport, &address, password::REDIS.login(None, None)?.0)
                .await
        }
    }?;
    Ok(ExitCode::SUCCESS)
}
