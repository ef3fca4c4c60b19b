//! `rolecall render`: checks manifests without a cluster.

use std::path::PathBuf;

use anyhow::{Context, Result};
use rolecall_controller::manifest;
use rolecall_controller::plan::render::Platform;

use crate::input::read_file_or_stdin;
use crate::output;

#[derive(clap::Args)]
pub struct RenderFlags {
    /// YAML or JSON, or - for standard input. Objects of other kinds are passed over
    file: PathBuf,
    /// The namespace of resources that name none
    #[arg(short, long, default_value = "default")]
    namespace: String,
    #[command(flatten)]
    images: ImageFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Redis and Sentinel pods")]
pub struct ImageFlags {
    /// The image of rolecall, from which Redis and Sentinel pods copy their agent
    #[arg(long, default_value = concat!("rolecall:", env!("CARGO_PKG_VERSION")))]
    image: String,
    /// The pull policy of --image
    #[arg(long, value_name = "POLICY", value_parser = ["Always", "IfNotPresent", "Never"])]
    image_pull_policy: Option<String>,
    /// Replaces the registry of every image
    #[arg(long, value_name = "HOST[/PATH]")]
    image_registry: Option<String>,
    /// A pull secret for every pod; repeat it for more
    #[arg(long, value_name = "NAME")]
    image_pull_secret: Vec<String>,
    /// Name no user or group for the pods, since the cluster assigns them, as OpenShift does
    #[arg(long)]
    assigned_user_ids: bool,
}

impl From<ImageFlags> for Platform {
    fn from(flags: ImageFlags) -> Self {
        Self {
            helper_image: flags.image,
            helper_pull_policy: flags.image_pull_policy,
            registry: flags.image_registry.filter(|registry| !registry.is_empty()),
            pull_secrets: flags.image_pull_secret,
            assigns_user_ids: flags.assigned_user_ids,
        }
    }
}

pub fn run(flags: RenderFlags) -> Result<()> {
    let (name, text) = read_file_or_stdin(&flags.file, "give a file of manifests")?;
    output::print(&manifest::render(&text, &flags.namespace, &flags.images.into()).context(name)?)
}
