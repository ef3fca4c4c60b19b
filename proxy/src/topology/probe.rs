//! Polls one Redis server or Sentinel on a connection that stays open, and reports each result to the monitor.
//!
//! A probe uses a bare connection where other callers use the client, because it has two deadlines. After the first
//! it reports silence but goes on waiting, and only after the second does it reconnect. It also notes how far each
//! connection got, which tells a wrong port from a server that is down.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rolecall_redis::connection::AdminConnection;
use rolecall_redis::error::{Problem, RedisError, RedisResult, ServerKind};
use rolecall_redis::info::ServerInfo;
use rolecall_redis::login::Login;
use rolecall_redis::sentinel::{SentinelView, queries};
use rolecall_redis::tls::Failure;
use rolecall_redis::transport::Transport;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use super::TopologyConfig;
use super::interval::ProbeRate;
use super::monitor::ProbeEvent;
use super::observations::ProbeResult;
use super::write_check::WriteCheck;

const INTERVAL_IN_DOUBT: Duration = Duration::from_millis(20);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// This is longer than the five seconds after which a script makes Redis answer BUSY. Only the same connection can
/// tell us that the busy process is the one we know.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
/// A misconfiguration will not mend in milliseconds, and each bad login fills the ACL log.
const PAUSE_AFTER_PROBLEM: Duration = Duration::from_secs(1);

/// What to ask one kind of server. One value lasts for one connection.
pub trait ProbeKind: Default + Send {
    type Info: Send;
    const SERVER: ServerKind;
    const COMMAND: &'static str;
    const INTERVAL: Duration;

    fn login(config: &TopologyConfig) -> Option<&Login>;
    fn event(address: SocketAddr, result: ProbeResult<Self::Info>) -> ProbeEvent;
    fn ask(
        &mut self,
        connection: &mut AdminConnection,
        config: &TopologyConfig,
    ) -> impl Future<Output = RedisResult<Self::Info>> + Send;

    /// Runs after an answer has been reported, and again for as long as it returns true.
    fn follow_up(
        &mut self,
        _: &mut AdminConnection,
        _: &TopologyConfig,
    ) -> impl Future<Output = RedisResult<bool>> + Send {
        async { Ok(false) }
    }
}

#[derive(Default)]
pub struct RedisProbe {
    writes: WriteCheck,
}

#[derive(Default)]
pub struct SentinelProbe;

pub struct Probe {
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
    pub async fn run<Q: ProbeKind>(mut self) {
        let mut ever_answered = false;
        let mut hang_ups = 0_u8;
        loop {
            let (started, mut progress) = (Instant::now(), ConnectionStage::None);
            let error = self.run_connection::<Q>(&mut progress).await;
            ever_answered |= progress == ConnectionStage::Answered;
            let hung_up = matches!(error, RedisError::Closed) && progress < ConnectionStage::Answered;
            hang_ups = if hung_up { hang_ups.saturating_add(1) } else { 0 };
            let error = match error.diagnose(Q::COMMAND, Q::SERVER) {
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
            self.report::<Q>(Err(error.clone())).await;
            match error {
                RedisError::Unusable(Problem::UnknownMasterName(_)) => sleep(Q::INTERVAL).await,
                RedisError::Unusable(_) => sleep(PAUSE_AFTER_PROBLEM).await,
                // Sentinel kills every client of a server that it promotes: that is our cue to look.
                _ if progress == ConnectionStage::Answered && started.elapsed() > INTERVAL_IN_DOUBT => {}
                _ => self.pause::<Q>().await,
            }
        }
    }

    /// Runs one connection to its end.
    async fn run_connection<Q: ProbeKind>(&mut self, progress: &mut ConnectionStage) -> RedisError {
        let config = self.config.clone();
        let connect = async { Ok(AdminConnection::connect(self.address, Q::SERVER).await?) };
        let mut connection =
            match self.await_reply::<Q, _>(CONNECT_TIMEOUT.max(config.suspect_after), connect).await {
                Ok(connection) => connection,
                Err(error) => return error,
            };
        *progress = ConnectionStage::Connected;
        // We would relay the probe, take ourselves for the master, and send each client round in a loop.
        if config.own_addresses.iter().any(|address| connection.reaches(*address)) {
            return Problem::IsThisProxy.into();
        }
        if let Err(error) = self
            .await_reply::<Q, _>(REPLY_TIMEOUT, self.handshake_and_log_in::<Q>(&mut connection, progress))
            .await
        {
            return error;
        }
        let mut question = Q::default();
        let latencies = metrics::histogram!("rolecall_probe_duration_seconds", "server" => Q::SERVER.name());
        loop {
            self.rate.mark_unchanged();
            let asked_at = Instant::now();
            let result =
                match self.await_reply::<Q, _>(REPLY_TIMEOUT, question.ask(&mut connection, &config)).await {
                    Ok(info) => {
                        *progress = ConnectionStage::Answered;
                        latencies.record(asked_at.elapsed());
                        Ok((info, asked_at.elapsed()))
                    }
                    Err(RedisError::Busy) if *progress == ConnectionStage::Answered => Err(RedisError::Busy),
                    Err(error) => return error,
                };
            self.report::<Q>(result).await;
            if Q::SERVER == ServerKind::Redis {
                let _ = self.events.send(ProbeEvent::Answered(self.address, asked_at)).await;
            }
            loop {
                match self
                    .await_reply::<Q, _>(REPLY_TIMEOUT, question.follow_up(&mut connection, &config))
                    .await
                {
                    Ok(true) => {}
                    Ok(false) => break,
                    Err(error) => return error,
                }
            }
            tokio::select! {
                () = connection.lost() => return RedisError::Closed,
                () = self.pause::<Q>() => {}
            }
        }
    }

    async fn handshake_and_log_in<Q: ProbeKind>(
        &self,
        connection: &mut AdminConnection,
        progress: &mut ConnectionStage,
    ) -> RedisResult<()> {
        self.transport.shake_hands(connection, self.address).await?;
        *progress = ConnectionStage::Secured;
        self.transport.reset_login(connection).await?;
        self.transport.log_in(connection, Q::login(&self.config)).await
    }

    /// Reports silence early, but keeps waiting: a slow server's answer is still the quickest news.
    async fn await_reply<Q: ProbeKind, T>(
        &self,
        limit: Duration,
        reply: impl Future<Output = RedisResult<T>>,
    ) -> RedisResult<T> {
        let mut reply = pin!(reply);
        if let Ok(reply) = timeout(self.config.suspect_after, &mut reply).await {
            return reply;
        }
        self.report::<Q>(Err(RedisError::Silent)).await;
        timeout(limit, reply).await?
    }

    async fn pause<Q: ProbeKind>(&mut self) {
        let interval = match *self.rate.borrow() {
            ProbeRate::Fast => INTERVAL_IN_DOUBT,
            ProbeRate::Normal => Q::INTERVAL,
            ProbeRate::Idle(rest) => {
                Q::INTERVAL.mul_f64(rest.div_duration_f64(RedisProbe::INTERVAL).max(1.0))
            }
        };
        tokio::select! {
            () = sleep(interval) => {}
            Ok(()) = self.rate.changed() => {}
        }
    }

    async fn report<Q: ProbeKind>(&self, result: ProbeResult<Q::Info>) {
        // The monitor aborts its probes when it ends, so a closed channel needs no handling.
        let _ = self.events.send(Q::event(self.address, result)).await;
    }
}

impl ProbeKind for RedisProbe {
    type Info = ServerInfo;
    const SERVER: ServerKind = ServerKind::Redis;
    const COMMAND: &'static str = "INFO";
    const INTERVAL: Duration = Duration::from_millis(100);

    fn login(config: &TopologyConfig) -> Option<&Login> {
        config.login.as_ref()
    }

    fn event(address: SocketAddr, result: ProbeResult<ServerInfo>) -> ProbeEvent {
        ProbeEvent::Server(address, result)
    }

    async fn ask(&mut self, connection: &mut AdminConnection, _: &TopologyConfig) -> RedisResult<ServerInfo> {
        let (mut server, sections) =
            connection.server_info(&["replication", "persistence", "stats", "keyspace"]).await?;
        self.writes.note_probe(sections, server.link().is_none() && !server.loading);
        server.usage.writes = self.writes.state;
        Ok(server)
    }

    async fn follow_up(
        &mut self,
        connection: &mut AdminConnection,
        config: &TopologyConfig,
    ) -> RedisResult<bool> {
        self.writes.step(connection, config.managed).await
    }
}

impl ProbeKind for SentinelProbe {
    type Info = SentinelView;
    const SERVER: ServerKind = ServerKind::Sentinel;
    const COMMAND: &'static str = "SENTINEL";
    /// A failover shows on the servers first, and that makes us ask at once.
    const INTERVAL: Duration = Duration::from_millis(250);

    fn login(config: &TopologyConfig) -> Option<&Login> {
        config.sentinel_login.as_ref()
    }

    fn event(address: SocketAddr, result: ProbeResult<SentinelView>) -> ProbeEvent {
        ProbeEvent::Sentinel(address, result)
    }

    async fn ask(
        &mut self,
        connection: &mut AdminConnection,
        config: &TopologyConfig,
    ) -> RedisResult<SentinelView> {
        let name = config.master_name.as_str();
        let replies = connection.pipeline(&queries(name).each_ref().map(Vec::as_slice)).await?;
        SentinelView::from_replies(name, &replies)
    }
}
