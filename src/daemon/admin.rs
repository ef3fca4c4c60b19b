//! The admin endpoint: `/healthz`, `/readyz`, `/metrics`, `/status` and `/clients`. It changes nothing.
//!
//! It has no authentication, so `/clients`, which lists the clients' addresses, is served only over loopback.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rolecall_api::resource::RedisFailoverStatus;
use rolecall_controller::dataplane::fleet::ProxyReport;
use serde_json::{Map, Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::prometheus::Prometheus;

const MAX_CONNECTIONS: usize = 16;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(2);

/// What the endpoint reports on: one Redis, or the instances of a release.
pub trait StatusSource: Send + Sync {
    /// The error says why it is not ready.
    fn readiness(&self) -> anyhow::Result<()>;
    fn reports(&self) -> Vec<ProxyReport>;
    /// Returns each flag that names a watched file, and whether that file is broken.
    fn watched_files(&self) -> Vec<(&'static str, bool)> {
        Vec::new()
    }
    fn statuses(&self) -> Vec<(String, RedisFailoverStatus)> {
        Vec::new()
    }
    /// Returns `None` outside Kubernetes.
    fn is_leader(&self) -> Option<bool>;
}

struct Admin {
    source: Arc<dyn StatusSource>,
    prometheus: Prometheus,
    stopping: Arc<AtomicBool>,
}

/// The endpoint serves on if this is dropped.
pub struct AdminServer {
    stop: Arc<Notify>,
    task: JoinHandle<()>,
}

pub fn start(
    listener: std::net::TcpListener,
    source: Arc<dyn StatusSource>,
    stopping: Arc<AtomicBool>,
) -> anyhow::Result<AdminServer> {
    let admin = Admin { source, prometheus: Prometheus::install()?, stopping };
    let stop = Arc::new(Notify::new());
    let task = tokio::spawn(admin.serve(TcpListener::from_std(listener)?, stop.clone()));
    Ok(AdminServer { stop, task })
}

impl AdminServer {
    /// Leaves new connections to the other process that has the socket, and answers those that it has taken.
    pub async fn hand_over(self) {
        self.stop.notify_one();
        // A connection that has asked nothing by then is closed by the exit.
        let _ = timeout(HANDOVER_TIMEOUT, self.task).await;
    }
}

impl Admin {
    async fn serve(self, listener: TcpListener, stop: Arc<Notify>) {
        let admin = Arc::new(self);
        let mut connections = VecDeque::<JoinHandle<()>>::new();
        loop {
            let accepted = tokio::select! {
                biased;
                () = stop.notified() => break,
                accepted = listener.accept() => accepted,
            };
            let Ok((stream, _)) = accepted else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            connections.retain(|connection| !connection.is_finished());
            // The oldest goes, so that idle connections cannot lock a health check out.
            if connections.len() == MAX_CONNECTIONS {
                connections.pop_front().inspect(JoinHandle::abort);
            }
            connections.push_back(tokio::spawn(admin.clone().serve_connection(stream)));
            tokio::task::yield_now().await;
        }
        drop(listener);
        futures::future::join_all(connections).await;
    }

    async fn serve_connection(self: Arc<Self>, stream: TcpStream) {
        // A connection through a port forward, which Kubernetes has authorised, is local too.
        let is_local = stream.peer_addr().is_ok_and(|peer| peer.ip().to_canonical().is_loopback());
        let service = service_fn(|request| {
            let (admin, method, uri) = (self.clone(), request.method().clone(), request.uri().clone());
            async move { Ok::<_, Infallible>(admin.answer(&method, uri.path(), is_local).await) }
        });
        let mut http = http1::Builder::new();
        http.keep_alive(false).half_close(true).max_buf_size(16 << 10);
        // A caller's broken request is not our error.
        let _ = timeout(CONNECTION_TIMEOUT, http.serve_connection(TokioIo::new(stream), service)).await;
    }

    async fn answer(&self, method: &Method, path: &str, is_local: bool) -> Response<Full<Bytes>> {
        let stopping = self.stopping.load(Ordering::Relaxed);
        let relay = path.strip_prefix("/clients").and_then(|name| {
            let mut reports = self.source.reports().into_iter();
            Some(reports.find(|report| report.name == name.trim_start_matches('/'))?.relay)
        });
        let text = |code, line: &str| (code, "text/plain; charset=utf-8", format!("{line}\n"));
        let json = |text: String| (StatusCode::OK, "application/json", text + "\n");
        let (code, kind, body) = match path {
            _ if !matches!(*method, Method::GET | Method::HEAD) => {
                text(StatusCode::METHOD_NOT_ALLOWED, "use GET")
            }
            "/healthz" => text(StatusCode::OK, "ok"),
            "/readyz" if stopping => text(StatusCode::SERVICE_UNAVAILABLE, "shutting down"),
            "/readyz" => match self.source.readiness() {
                Ok(()) => text(StatusCode::OK, "ok"),
                Err(reason) => text(StatusCode::SERVICE_UNAVAILABLE, &reason.to_string()),
            },
            "/metrics" => {
                (StatusCode::OK, "text/plain; version=0.0.4", self.prometheus.render(&*self.source))
            }
            "/status" => json(format!("{:#}", self.status(stopping))),
            _ => match relay {
                Some(relay) if is_local => json(json!(relay.list_connections().await).to_string()),
                Some(_) => text(StatusCode::FORBIDDEN, "ask over loopback, or use rolecall status --clients"),
                None => text(StatusCode::NOT_FOUND, "try /healthz, /readyz, /metrics or /status"),
            },
        };
        let mut response = Response::new(Full::from(body));
        *response.status_mut() = code;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
        response
    }

    fn status(&self, stopping: bool) -> Value {
        let mut instances = Map::new();
        for ProxyReport { name, status, relay, .. } in self.source.reports() {
            instances.entry(name).or_insert(json!(status))["clients"] = json!(relay.stats());
        }
        let mut status = match self.source.is_leader() {
            Some(leader) => json!({"leader": leader, "instances": instances}),
            None => instances.into_values().next().unwrap_or_default(),
        };
        status["stopping"] = stopping.into();
        status
    }
}
