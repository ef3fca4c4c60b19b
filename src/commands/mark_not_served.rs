//! `rolecall mark-not-served`, which the chart runs before an uninstall.

use anyhow::Result;
use rolecall_controller::k8s::cluster::Cluster;

use crate::logging;
use crate::plugin::not_served::mark_not_served;

#[derive(clap::Args)]
pub struct MarkNotServedFlags {
    /// The release, as NAMESPACE/DEPLOYMENT
    #[arg(long, value_name = "NAME")]
    release: String,
    /// A namespace that it serves; repeat it or use commas [default: all]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    namespace: Vec<String>,
}

/// A failure is only logged, since it must not keep the release from being uninstalled.
pub async fn run(MarkNotServedFlags { release, namespace: namespaces }: MarkNotServedFlags) -> Result<()> {
    let everywhere = namespaces.is_empty().then_some(None);
    for namespace in namespaces.iter().map(|it| Some(it.as_str())).chain(everywhere) {
        let mark =
            async { mark_not_served(&Cluster::connect(None, None, None).await?, &release, namespace).await };
        if let Err(error) = mark.await {
            logging::report(&error);
        }
    }
    Ok(())
}
