//! Connections to pods by way of the API server and the kubelet, as `kubectl port-forward` makes them.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::Request;
use http::header::HOST;
use http_body_util::{BodyExt, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, Portforwarder};
use rolecall_redis::client::AdminClient;
use rolecall_redis::error::ServerKind;
use rolecall_redis::login::Login;
use rolecall_redis::transport::Transport;
use serde_json::Value;
use tokio::io::{DuplexStream, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use super::Cluster;
use crate::k8s::requests::call_within;

/// A pod on a dead node never answers.
const DEADLINE: Duration = Duration::from_secs(3);
const ADMIN_PORT: u16 = 9180;
const MAX_RESPONSE_BYTES: usize = 64 << 20;

pub struct Tunnel {
    stream: DuplexStream,
    forwarder: Portforwarder,
}

impl Cluster {
    pub async fn tunnel(&self, namespace: &str, pod: &str, port: u16) -> Result<Tunnel> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let forwarder = call_within(DEADLINE, pods.portforward(pod, &[port])).await;
        let mut forwarder = forwarder.map_err(|error| {
            anyhow::anyhow!("cannot reach {pod} ({error}); check its node, and your right to get and create pods/portforward")
        })?;
        Ok(Tunnel { stream: forwarder.take_stream(port).context("the port was not forwarded")?, forwarder })
    }

    /// Gets a JSON document from a proxy's admin endpoint.
    pub async fn fetch(&self, namespace: &str, pod: &str, path: &str) -> Result<Value> {
        let mut tunnel = self.tunnel(namespace, pod, ADMIN_PORT).await?;
        let fetch = async {
            let (mut sender, connection) = http1::handshake(TokioIo::new(&mut tunnel.stream)).await?;
            let exchange = async move {
                let request = Request::get(path).header(HOST, pod).body(String::new())?;
                let response = sender.send_request(request).await?;
                ensure!(
                    response.status().is_success(),
                    "{pod} does not serve {path}; it may be older than this command"
                );
                let body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES).collect().await;
                Ok(serde_json::from_slice(&body.map_err(anyhow::Error::from_boxed)?.to_bytes())?)
            };
            // The connection ends when the exchange drops its sender.
            tokio::join!(exchange, connection).0
        };
        timeout(DEADLINE, fetch).await.with_context(|| format!("{pod} does not answer"))?
    }

    pub async fn redis(&self, pod: &str, port: u16, login: Option<&Login>) -> Result<AdminClient> {
        let tunnel = self.tunnel(&self.namespace, pod, port).await?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let mut client = AdminClient::new(
            &Transport::default(),
            listener.local_addr()?,
            ServerKind::Redis,
            login.cloned(),
        );
        client.timeout = DEADLINE;
        // The tunnel carries one connection, and ends with it.
        tokio::spawn(async move {
            if let Ok((local, _)) = listener.accept().await {
                drop(listener);
                tunnel.carry(local).await;
            }
        });
        client.connect().await.with_context(|| format!("cannot log in to {pod}"))?;
        client.is_pinned = true;
        Ok(client)
    }
}

impl Tunnel {
    pub async fn carry(mut self, mut local: TcpStream) {
        // However it ends, both sides are closed.
        let _ = local.set_nodelay(true);
        let _ = copy_bidirectional(&mut local, &mut self.stream).await;
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.forwarder.abort();
    }
}
