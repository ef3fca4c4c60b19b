//! Carries local clients to an instance's proxies. Each client goes to a proxy that is live when it connects.

use std::convert::Infallible;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use rolecall_controller::k8s::cluster::Cluster;
use rolecall_controller::k8s::cluster::tunnel::Tunnel;
use rolecall_controller::k8s::requests::call;
use rolecall_controller::plan::objects::is_ready;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::logging;

const MAX_CLIENTS: usize = 256;

/// Returns the Service that leads to that instance's master or replicas, once it has been reached.
pub async fn reachable_service(cluster: &Cluster, name: &str, replicas: bool) -> Result<String> {
    let key = cluster.key(name)?;
    let (managed, attached) = match replicas {
        true => (key.replica_service(), format!("{name}-replicas")),
        false => (key.master_service(), format!("{name}-master")),
    };
    for service in [managed, attached] {
        if call(cluster.api::<EndpointSlice>().get_opt(&service)).await?.is_some() {
            return enter(cluster, &service).await.map(|_| service);
        }
    }
    Err(anyhow!("no proxy serves {name}; check its name, -n and --context with rolecall status"))
}

/// A client that cannot be carried is closed, and the reason is reported.
pub async fn forward(cluster: &Cluster, service: &str, listener: TcpListener) -> Result<Infallible> {
    let mut clients = JoinSet::new();
    loop {
        while clients.try_join_next().is_some() {}
        if clients.len() == MAX_CLIENTS {
            clients.join_next().await;
        }
        let ((client, _), cluster, service) = (listener.accept().await?, cluster.clone(), service.to_owned());
        clients.spawn(async move {
            match enter(&cluster, &service).await {
                Ok(tunnel) => tunnel.carry(client).await,
                Err(error) => logging::report(&error),
            }
        });
    }
}

async fn enter(cluster: &Cluster, service: &str) -> Result<Tunnel> {
    let slice = call(cluster.api::<EndpointSlice>().get(service)).await?;
    let port =
        slice.ports.iter().flatten().find_map(|it| it.port?.try_into().ok()).context("it has no port")?;
    let mut outcome = Err(anyhow!("no proxy is listed for {service}; see rolecall status"));
    for pod in slice.endpoints.iter().filter(|it| is_ready(it)).filter_map(|it| it.target_ref.as_ref()) {
        if let (true, Some(namespace), Some(name)) = (outcome.is_err(), &pod.namespace, &pod.name) {
            outcome = cluster.tunnel(namespace, name, port).await;
        }
    }
    outcome
}
