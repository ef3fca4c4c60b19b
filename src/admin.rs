//! The admin endpoint: `/healthz`, `/readyz`, `/metrics` and `/status`. It changes nothing.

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
use rolecall_proxy::relay::{Relay, Stats};
use rolecall_proxy::topology::Status;
use serde::Serialize;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::prometheus::Prometheus;

const MOST_CONNECTIONS: usize = 16;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const TEXT: &str = "text/plain; charset=utf-8";

pub struct Admin {
    pub status: watch::Receiver<Status>,
    pub relay: Arc<Relay>,
    pub prometheus: Prometheus,
    pub hold_timeout: Duration,
    pub stopping: Arc<AtomicBool>,
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    status: &'a Status,
    stopping: bool,
    clients: Stats,
}

impl Admin {
    pub async fn serve(self, listener: TcpListener) {
        let admin = Arc::new(self);
        let mut connections = VecDeque::<JoinHandle<()>>::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            connections.retain(|connection| !connection.is_finished());
            // The oldest goes, so that idle connections cannot lock a health check out.
            if connections.len() == MOST_CONNECTIONS {
                connections.pop_front().inspect(JoinHandle::abort);
            }
            connections.push_back(tokio::spawn(admin.clone().converse(stream)));
            tokio::task::yield_now().await;
        }
    }

    async fn converse(self: Arc<Self>, stream: TcpStream) {
        let service = service_fn(|request| {
            std::future::ready(Ok::<_, Infallible>(self.answer(request.method(), request.uri().path())))
        });
        let mut http = http1::Builder::new();
        http.keep_alive(false).half_close(true).max_buf_size(16 << 10);
        // A caller's broken request is not our error.
        let _ = timeout(CONNECTION_TIMEOUT, http.serve_connection(TokioIo::new(stream), service)).await;
    }

    fn answer(&self, method: &Method, path: &str) -> Response<Full<Bytes>> {
        let (status, stopping) = (self.status.borrow().clone(), self.stopping.load(Ordering::Relaxed));
        let (code, kind, body) = match path {
            _ if !matches!(*method, Method::GET | Method::HEAD) => {
                (StatusCode::METHOD_NOT_ALLOWED, TEXT, "use GET\n".into())
            }
            "/healthz" => (StatusCode::OK, TEXT, "ok\n".into()),
            "/readyz" if stopping => (StatusCode::SERVICE_UNAVAILABLE, TEXT, "shutting down\n".into()),
            "/readyz" if is_ready(&status, self.hold_timeout) => (StatusCode::OK, TEXT, "ok\n".into()),
            "/readyz" => {
                (StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("no master serves: {}\n", status.reason))
            }
            "/metrics" => (
                StatusCode::OK,
                "text/plain; version=0.0.4",
                self.prometheus.render(&status, &self.relay.stats()),
            ),
            "/status" => match serde_json::to_string_pretty(&Report {
                status: &status,
                stopping,
                clients: self.relay.stats(),
            }) {
                Ok(json) => (StatusCode::OK, "application/json", json + "\n"),
                Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, TEXT, error.to_string()),
            },
            _ => (StatusCode::NOT_FOUND, TEXT, "try /healthz, /readyz, /metrics or /status\n".into()),
        };
        let mut response = Response::new(Full::from(body));
        *response.status_mut() = code;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
        response
    }
}

/// It stays ready through a failover: if every proxy left its load balancer, none could hold clients.
fn is_ready(status: &Status, hold_timeout: Duration) -> bool {
    status.is_serving() || (status.has_served && status.seconds_without_master < hold_timeout.as_secs_f64())
}
