//! `rolecall replace`: asks the controller to fence a lost pod and rebuild it.

use std::process::ExitCode;

use anyhow::Result;
use rolecall_controller::ask::Remote;

use crate::output;
use crate::signals::Signals;

#[derive(clap::Args)]
pub struct ReplaceFlags {
    /// A Redis or Sentinel pod that the condition Degraded names
    pod: String,
    /// Its namespace [default: that of the context]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// The kubeconfig context [default: the current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

pub async fn run(flags: ReplaceFlags) -> Result<ExitCode> {
    let remote = Remote::of_pod(&flags.pod, flags.namespace.as_deref(), flags.context.as_deref()).await?;
    let mut signals = Signals::catch()?;
    let done = remote.replace(&flags.pod, async { _ = signals.next().await }).await?;
    output::print(&format!("{done}.\n")).map(|()| ExitCode::SUCCESS)
}
