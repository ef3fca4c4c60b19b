//! A cluster as the command line sees it: from outside, through the API server, and with the user's own kubeconfig.

pub mod tunnel;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use k8s_openapi::NamespaceResourceScope;
use kube::api::{Api, DynamicObject};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config, Resource};
use rolecall_api::names::Key;
use rolecall_api::text::is_alphanumeric_or;

use crate::k8s::requests::call;

#[derive(Clone)]
pub struct Cluster {
    pub client: Client,
    pub namespace: String,
}

impl Cluster {
    pub async fn connect(
        namespace: Option<&str>,
        context: Option<&str>,
        kubeconfig: Option<&Path>,
    ) -> Result<Self> {
        let options = KubeConfigOptions { context: context.map(Into::into), ..KubeConfigOptions::default() };
        let config = async {
            match (kubeconfig, context) {
                (Some(file), _) => {
                    Config::from_custom_kubeconfig(Kubeconfig::read_from(file).ok()?, &options).await.ok()
                }
                (None, Some(_)) => Config::from_kubeconfig(&options).await.ok(),
                (None, None) => Config::infer().await.ok(),
            }
        };
        // The library's error is dropped, because it may quote the file and its credentials.
        let mut config =
            config.await.context("cannot use the kubeconfig; check it, and any --context, with kubectl")?;
        config.default_retry = false;
        let namespace = namespace.unwrap_or(&config.default_namespace).to_owned();
        ensure!(is_name(&namespace), "that is no name of a namespace; see kubectl get namespaces");
        Ok(Self { client: Client::try_from(config)?, namespace })
    }

    pub fn key(&self, name: &str) -> Result<Key> {
        ensure!(
            is_name(name),
            "that is no name of an instance; see kubectl get redisfailovers.rolecall.dev, or use --backend or --sentinel"
        );
        Ok(Key { namespace: self.namespace.clone(), name: name.into() })
    }

    pub fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    pub fn resources(&self) -> Api<DynamicObject> {
        super::requests::resources(&self.client, Some(&self.namespace))
    }

    pub async fn resource(&self, name: &str) -> Result<DynamicObject> {
        let advice = || format!("cannot read the RedisFailover {name}; check its name, -n and --context");
        call(self.resources().get(name)).await.with_context(advice)
    }
}

pub fn is_name(text: &str) -> bool {
    !text.is_empty() && is_alphanumeric_or(text, "-.")
}
