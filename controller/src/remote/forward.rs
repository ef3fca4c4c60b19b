//! Carries local clients to an instance's proxies. Each goes to one that is live when it connects.

use std::convert::Infallible;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::Cluster;
use super::tunnel::Tunnel;
use crate::k8s::requests::call;
use crate::plan::objects::is_ready;

const MAX_CLIENTS: usize = 256;

impl Cluster {
    /// The Service that leads to that instance's master or replicas, once it has been reached.
    pub async fn reachable_service(&self, name: &str, replicas: bool) -> Result<String> {
        let key = self.key(name)?;
        let (managed, attached) = match replicas {
            true => (key.replica_service(), format!("{name}-replicas")),
            false => (key.master_service(), format!("{name}-master")),
        };
        for service in [managed, attached] {
            if call(self.api::<EndpointSlice>().get_opt(&service)).await?.is_some() {
                return self.enter(&service).await.map(|_| service);
            }
        }
        Err(anyhow!("no proxy serves {name}; check its name, -n and --context with rolecall status"))
    }

    /// A client that cannot be carried is closed, and `complain` is told why.
    pub async fn forward(
        &self,
        service: &str,
        listener: TcpListener,
        complain: fn(&anyhow::Error),
    ) -> Result<Infallible> {
        let mut clients = JoinSet::new();
        loop {
            while clients.try_join_next().is_some() {}
            if clients.len() == MAX_CLIENTS {
                clients.join_next().await;
            }
            let ((client, _), cluster, service) =
                (listener.accept().await?, self.clone(), service.to_owned());
            clients.spawn(async move {
                match cluster.enter(&service).await {
                    Ok(tunnel) => tunnel.carry(client).await,
                    Err(error) => complain(&error),
                }
            });
        }
    }

    async fn enter(&self, service: &str) -> Result<Tunnel> {
        let slice = call(self.api::<EndpointSlice>().get(service)).await?;
        let port =
            slice.ports.iter().flatten().find_map(|it| it.port?.try_into().ok()).context("it has no port")?;
        let mut outcome = Err(anyhow!("no proxy is listed for {service}; see rolecall status"));
        for pod in slice.endpoints.iter().filter(|it| is_ready(it)).filter_map(|it| it.target_ref.as_ref()) {
            if let (true, Some(namespace), Some(name)) = (outcome.is_err(), &pod.namespace, &pod.name) {
                outcome = self.tunnel(namespace, name, port).await;
            }
        }
        outcome
    }
}
