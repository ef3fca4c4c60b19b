//! The flags that name a cluster, as kubectl has them.

use std::path::PathBuf;

use anyhow::Result;
use rolecall_controller::k8s::cluster::Cluster;

#[derive(clap::Args)]
pub struct KubeFlags {
    /// The namespace [default: that of the context]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// The kubeconfig context [default: the current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig [default: as kubectl finds it]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct InstanceFlags {
    /// The name of a RedisFailover
    pub instance: String,
    #[command(flatten)]
    pub kube: KubeFlags,
}

impl KubeFlags {
    pub fn is_given(&self) -> bool {
        self.namespace.is_some() || self.context.is_some() || self.kubeconfig.is_some()
    }

    pub async fn connect(&self) -> Result<Cluster> {
        Cluster::connect(self.namespace.as_deref(), self.context.as_deref(), self.kubeconfig.as_deref()).await
    }
}
