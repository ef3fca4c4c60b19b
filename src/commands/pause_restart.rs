//! `rolecall restart`, `pause` and `resume`: ask the controller to roll an instance's pods, or to leave it alone.

use anyhow::Result;

use crate::flags::cluster::InstanceFlags;
use crate::output;
use crate::plugin::requests::RemoteInstance;

pub async fn restart(InstanceFlags { instance, kube }: InstanceFlags) -> Result<()> {
    RemoteInstance::new(kube.connect().await?, &instance)?.restart().await?;
    output::print(&format!(
        "A rollout of {instance} has been asked for. Follow it with rolecall status --watch.\n"
    ))
}

pub async fn set_paused(InstanceFlags { instance, kube }: InstanceFlags, paused: bool) -> Result<()> {
    RemoteInstance::new(kube.connect().await?, &instance)?.set_paused(paused).await?;
    let state = if paused {
        "paused: nothing is applied, restarted or recovered. Routing and Sentinel go on"
    } else {
        "running"
    };
    output::print(&format!("{instance} is {state}.\n"))
}
