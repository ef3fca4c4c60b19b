//! Takes new clients and hands each to a worker, or refuses it at once.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tracing::{debug, warn};

use super::{End, Shared, connection};
use crate::routes::Port;
use crate::socket;

/// The worker that accepts, besides serving its share of clients.
pub(super) const WORKER: usize = 0;
/// Redis's own words, which client libraries recognise.
const FULL: &[u8] = b"-ERR max number of clients reached\r\n";
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(20);
const WARN_EVERY: Duration = Duration::from_secs(60);

pub(super) struct Acceptor {
    listener: TcpListener,
    port: Port,
    shared: Arc<Shared>,
    warned: Option<Instant>,
}

impl Acceptor {
    pub(super) fn new(listener: std::net::TcpListener, port: Port, shared: Arc<Shared>) -> io::Result<Self> {
        Ok(Self { listener: TcpListener::from_std(listener)?, port, shared, warned: None })
    }

    pub(super) async fn run(mut self) {
        loop {
            match socket::accept(&self.listener).await {
                Ok(client) => self.admit(client),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if self.may_warn() {
                        warn!(%error, "cannot accept clients; check the open-file limit and free memory");
                    }
                    tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                }
            }
        }
    }

    fn admit(&mut self, client: TcpStream) {
        let shared = &self.shared;
        shared.counters.accepted.add(1);
        let Some(seat) = shared.workers.seat() else { return self.refuse(client) };
        if seat.worker == WORKER {
            shared.connections.spawn(connection::run(client, self.port, seat, shared.clone()));
            return;
        }
        // A socket belongs to the runtime that polls it, so it leaves this one and joins the other.
        let (runtime, port, client) = (shared.workers.runtime(seat.worker), self.port, client.into_std());
        let (connections, shared) = (&shared.connections, shared.clone());
        let adopt = async move {
            match client.and_then(TcpStream::from_std) {
                Ok(client) => {
                    _ = shared.connections.spawn(connection::run(client, port, seat, shared.clone()))
                }
                Err(error) => debug!(%error, "cannot hand a client to its thread"),
            }
        };
        connections.spawn_on(adopt, runtime);
    }

    fn refuse(&mut self, client: TcpStream) {
        self.shared.counters.count_end(End::MaxClients);
        // Best effort. Closing over unread bytes would send a reset, which can overtake the error.
        let mut socket = &*SockRef::from(&client);
        let _ = socket.write(FULL);
        let _ = socket.read(&mut [0; 4096]);
        if self.may_warn() {
            warn!(max_clients = self.shared.workers.max_clients(), "refusing clients; raise --max-clients");
        }
    }

    fn may_warn(&mut self) -> bool {
        let due = self.warned.is_none_or(|at| at.elapsed() >= WARN_EVERY);
        if due {
            self.warned = Some(Instant::now());
        }
        due
    }
}
