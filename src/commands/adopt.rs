//! `rolecall adopt`: takes over a live instance of the spotahome operator.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use rolecall_migrate::adopt::{AdoptOptions, Adoption};

use crate::flags::cluster::KubeFlags;
use crate::flags::duration;
use crate::output;

#[derive(clap::Args)]
pub struct AdoptFlags {
    /// The name of a RedisFailover of databases.spotahome.com
    instance: String,
    /// Check it and show the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// How long the old operator must leave the objects alone first. It makes a pass every 30 s
    #[arg(long, value_name = "TIME", default_value = "35s", value_parser = duration)]
    settle: Duration,
    /// How long to wait for each step, such as a pod's sync
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration)]
    timeout: Duration,
    #[command(flatten)]
    kube: KubeFlags,
}

pub async fn run(AdoptFlags { instance, dry_run, settle, timeout, kube }: AdoptFlags) -> Result<()> {
    // A closed terminal must not stop the adoption halfway.
    let say = |text: &str| _ = writeln!(io::stderr(), "{text}");
    let adoption = Adoption::new(kube.connect().await?, &instance, AdoptOptions { settle, timeout }, &say)?;
    output::print(&if dry_run { adoption.dry_run().await? } else { adoption.run().await? })?;
    say(&match dry_run {
        true => "Nothing was changed.".into(),
        false => format!(
            "Adopted. Keep the printed manifest in place of the old one, and delete redisfailovers.databases.spotahome.com/{instance} \
             before its operator works on it again."
        ),
    });
    Ok(())
}
