//! `rolecall pod`: the two commands that other pods run from rolecall's image.
//!
//! The remaining `pod` commands belong to `rolecall-agent`, which `install` copies into a Redis or Sentinel pod.

use std::{env, fs};

use anyhow::{Context, Result};
use rolecall_api::layout::AGENT_BINARY;
use rolecall_redis::transport::Transport;
use rolecall_servers::write_probes::wait_until_writable;

use crate::config::password;
use crate::config::tls::BackendTls;
use crate::flags::BackendTlsFlags;

#[derive(clap::Subcommand)]
pub enum PodCommand {
    /// Copy the agent to the pod's volume
    Install,
    /// Wait until an address takes writes, with the password in ROLECALL_PASSWORD
    Writable {
        address: String,
        #[command(flatten)]
        tls: BackendTlsFlags,
    },
}

pub async fn run(command: PodCommand) -> Result<()> {
    match command {
        PodCommand::Install => install_agent(),
        PodCommand::Writable { address, tls } => {
            let transport = Transport::default();
            BackendTls::read(tls)?.map(|tls| tls.secure(&transport)).transpose()?;
            wait_until_writable(&transport, &address, password::REDIS.login(None, None)?.0).await
        }
    }
}

fn install_agent() -> Result<()> {
    let agent = env::current_exe()?.with_file_name("rolecall-agent");
    // The init container can run again while a probe has the old copy open.
    let partial = format!("{AGENT_BINARY}.partial");
    fs::copy(&agent, &partial).with_context(|| {
        format!(
            "cannot copy {} to {partial}; the image must hold both programs of the Dockerfile",
            agent.display()
        )
    })?;
    fs::File::open(&partial)?.sync_all()?;
    Ok(fs::rename(partial, AGENT_BINARY)?)
}
