//! `rolecall mark-not-served`, which the chart runs before an uninstall.

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use rolecall_api::resource::RedisFailoverStatus;
use rolecall_controller::k8s::cluster::Cluster;
use rolecall_controller::reconcile::not_served;

use crate::logging;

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
        let change = |status: &mut RedisFailoverStatus| status.mark_not_served(&release, Timestamp::now());
        let mark = async {
            not_served::mark(&Cluster::connect(None, None, None).await?.client, &release, namespace, change)
                .await
        };
        if let Err(error) = mark.await {
            logging::report(&error);
        }
    }
    Ok(())
}
