//! `rolecall replace`: asks the controller to fence a lost pod and rebuild it.

use anyhow::Result;

use crate::flags::cluster::KubeFlags;
use crate::output;
use crate::plugin::requests::RemoteInstance;
use crate::signals::Signals;

#[derive(clap::Args)]
pub struct ReplaceFlags {
    /// A Redis or Sentinel pod that the condition Degraded names
    pod: String,
    #[command(flatten)]
    kube: KubeFlags,
}

pub async fn run(flags: ReplaceFlags) -> Result<()> {
    let remote = RemoteInstance::of_pod(flags.kube.connect().await?, &flags.pod)?;
    let mut signals = Signals::catch()?;
    let done = remote.replace(&flags.pod, async { _ = signals.next().await }).await?;
    output::print(&format!("{done}.\n"))
}
