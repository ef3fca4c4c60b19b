//! Polls one Redis server or Sentinel on a connection that stays open, and reports each result to the monitor.
//!
//! A probe uses a bare connection where other callers use the client, because it has two deadlines. After the first
//! it reports silence but goes on waiting, and only after the second does it reconnect. It also notes how far each
//! connection got, which tells a wrong port from a server that is down.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rolecall_redis::connection::AdminConnection;
use rolecall_redis::error::{Problem, RedisError, RedisResult, ServerKind};
use rolecall_redis::sentinel::{SentinelView, queries};
use rolecall_redis::tls::Failure;
use rolecall_redis::transport::Transport;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use super::TopologyConfig;
use super::interval::ProbeRate;
use super::monitor::ProbeEvent;
use super::write_check::WriteCheck;

const REDIS_INTERVAL: Duration = Duration::from_millis(100);
/// A failover shows on the Redis servers first, and that makes every probe ask at once.
const SENTINEL_INTERVAL: Duration = Duration::from_millis(250);
const INTERVAL_IN_DOUBT: Duration = Duration::from_millis(20);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// This is longer than the five seconds after which a script makes Redis answer BUSY. Only the same connection can
/// tell us that the busy process is the one we know.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
/// A misconfiguration will not mend in milliseconds, and each bad login fills the ACL log.
const PAUSE_AFTER_PROBLEM: Duration = Duration::from_secs(1);

pub struct Probe {
    pub kind: ServerKind,
    pub address: SocketAddr,
    pub config: Arc<TopologyConfig>,
    pub transport: Transport,
    pub events: mpsc::Sender<ProbeEvent>,
    pub rate: watch::Receiver<ProbeRate>,
}

/// How far one connection got.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ConnectionStage {
    None,
    Connected,
    /// Any TLS handshake is over.
    Secured,
    Answered,
}

impl Probe {
    pub async fn run(mut self) {
        let command = if self.kind == ServerKind::Redis { "INFO" } else { "SENTINEL" };
        let mut ever_answered = false;
        let mut hang_ups = 0_u8;
        loop {
            let (started, mut progress) = (Instant::now(), ConnectionStage::None);
            let Err(error) = self.run_connection(&mut progress).await;
            ever_answered |= progress == ConnectionStage::Answered;
            let hung_up = matches!(error, RedisError::Closed) && progress < ConnectionStage::Answered;
            hang_ups = if hung_up { hang_ups.saturating_add(1) } else { 0 };
            let error = match error.diagnose(command, self.kind) {
                // A server that is dying, or that Sentinel is reconfiguring, also hangs up once or twice.
                RedisError::Closed if hang_ups > 5 && !ever_answered => Problem::HangsUp.into(),
                // A new connection cannot tell whether the busy process is the one we know.
                RedisError::Busy => RedisError::Closed,
                RedisError::Silent if progress == ConnectionStage::Connected && !ever_answered => {
                    Problem::Tls(Failure::NotTls).into()
                }
                RedisError::Silent if progress == ConnectionStage::Secured && !ever_answered => {
                    Problem::NeverAnswers.into()
                }
                other => other,
            };
            self.report_error(error.clone()).await;
            match error {
                RedisError::Unusable(Problem::UnknownMasterName(_)) => sleep(SENTINEL_INTERVAL).await,
                RedisError::Unusable(_) => sleep(PAUSE_AFTER_PROBLEM).await,
                // Sentinel kills every client of a server that it promotes: that is our cue to look.
                _ if progress == ConnectionStage::Answered && started.elapsed() > INTERVAL_IN_DOUBT => {}
                _ => self.pause().await,
            }
        }
    }

    /// Runs one connection to its end.
    async fn run_connection(&mut self, progress: &mut ConnectionStage) -> RedisResult<Infallible> {
        let connect = async { Ok(AdminConnection::connect(self.address, self.kind).await?) };
        let mut connection =
            self.await_reply(CONNECT_TIMEOUT.max(self.config.suspect_after), connect).await?;
        *progress = ConnectionStage::Connected;
        // We would relay the probe, take ourselves for the master, and send each client round in a loop.
        if self.config.own_addresses.iter().any(|address| connection.reaches(*address)) {
            return Err(Problem::IsThisProxy.into());
        }
        self.await_reply(REPLY_TIMEOUT, self.handshake_and_log_in(&mut connection, progress)).await?;
        let mut writes = WriteCheck::default();
        let latencies = metrics::histogram!("rolecall_probe_duration_seconds", "server" => self.kind.name());
        loop {
            self.rate.mark_unchanged();
            let asked_at = Instant::now();
            match self.await_reply(REPLY_TIMEOUT, self.ask(&mut connection, &mut writes, asked_at)).await {
                Ok(answer) => {
                    *progress = ConnectionStage::Answered;
                    latencies.record(asked_at.elapsed());
                    self.report(answer).await;
                }
                Err(RedisError::Busy) if *progress == ConnectionStage::Answered => {
                    self.report_error(RedisError::Busy).await
                }
                Err(error) => return Err(error),
            }
            if self.kind == ServerKind::Redis {
                self.report(ProbeEvent::Answered(self.address, asked_at)).await;
                let is_managed = self.config.managed;
                while self.await_reply(REPLY_TIMEOUT, writes.step(&mut connection, is_managed)).await? {}
            }
            tokio::select! {
                () = connection.lost() => return Err(RedisError::Closed),
                () = self.pause() => {}
            }
        }
    }

    async fn ask(
        &self,
        connection: &mut AdminConnection,
        writes: &mut WriteCheck,
        asked_at: Instant,
    ) -> RedisResult<ProbeEvent> {
        match self.kind {
            ServerKind::Redis => {
                let (mut server, sections) =
                    connection.server_info(&["replication", "persistence", "stats", "keyspace"]).await?;
                writes.note_probe(sections, server.claims_master() && !server.loading);
                server.usage.writes = writes.state;
                Ok(ProbeEvent::Server(self.address, Ok((server, asked_at.elapsed()))))
            }
            ServerKind::Sentinel => {
                let name = &self.config.master_name;
                let view = SentinelView::from_replies(name, &connection.pipeline(&queries(name)).await?)?;
                Ok(ProbeEvent::Sentinel(self.address, Ok((view, asked_at.elapsed()))))
            }
        }
    }

    async fn handshake_and_log_in(
        &self,
        connection: &mut AdminConnection,
        progress: &mut ConnectionStage,
    ) -> RedisResult<()> {
        self.transport.shake_hands(connection, self.address).await?;
        *progress = ConnectionStage::Secured;
        self.transport.reset_login(connection).await?;
        let login = match self.kind {
            ServerKind::Redis => &self.config.login,
            ServerKind::Sentinel => &self.config.sentinel_login,
        };
        self.transport.log_in(connection, login.as_ref()).await
    }

    /// Reports silence early, but keeps waiting: a slow server's answer is still the quickest news.
    async fn await_reply<T>(
        &self,
        limit: Duration,
        reply: impl Future<Output = RedisResult<T>>,
    ) -> RedisResult<T> {
        let mut reply = pin!(reply);
        if let Ok(reply) = timeout(self.config.suspect_after, &mut reply).await {
            return reply;
        }
        self.report_error(RedisError::Silent).await;
        timeout(limit, reply).await?
    }

    async fn pause(&mut self) {
        let usual = if self.kind == ServerKind::Redis { REDIS_INTERVAL } else { SENTINEL_INTERVAL };
        let interval = match *self.rate.borrow() {
            ProbeRate::Fast => INTERVAL_IN_DOUBT,
            ProbeRate::Normal => usual,
            ProbeRate::Idle(rest) => usual.mul_f64(rest.div_duration_f64(REDIS_INTERVAL).max(1.0)),
        };
        tokio::select! {
            () = sleep(interval) => {}
            Ok(()) = self.rate.changed() => {}
        }
    }

    async fn report_error(&self, error: RedisError) {
        self.report(match self.kind {
            ServerKind::Redis => ProbeEvent::Server(self.address, Err(error)),
            ServerKind::Sentinel => ProbeEvent::Sentinel(self.address, Err(error)),
        })
        .await;
    }

    async fn report(&self, event: ProbeEvent) {
        // The monitor aborts its probes when it ends, so a closed channel needs no handling.
        let _ = self.events.send(event).await;
    }
}
