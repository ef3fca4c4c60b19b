//! Asks one server the same question again and again, on a connection that stays open.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rolecall_redis::client::{AdminConnection, ControlError, Reply, text};
use rolecall_redis::error::{Problem, ServerKind};
use rolecall_redis::info::{Identity, ServerInfo, needs_command_stats};
use rolecall_redis::login::Login;
use rolecall_redis::sentinel::SentinelInfo;
use rolecall_redis::tls::Failure;
use rolecall_redis::transport::Transport;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use super::TopologyConfig;
use super::monitor::Event;
use super::observations::{Contact, Sighting};
use super::pace::Pace;
use super::write_check::WriteCheck;

const INTERVAL_IN_DOUBT: Duration = Duration::from_millis(20);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// Longer than the five seconds after which a script makes Redis answer BUSY. Only this
/// connection can tell us that the busy process is the one we know.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
/// A misconfiguration will not mend in milliseconds, and each bad login fills the ACL log.
const PAUSE_AFTER_PROBLEM: Duration = Duration::from_secs(1);

/// A kind of server, and how to question it. One value lasts for one connection.
pub trait Question: Default + Send {
    type Info: Send;
    const SERVER: ServerKind;
    const INTERVAL: Duration;

    fn login(config: &TopologyConfig) -> Option<&Login>;
    fn event(address: SocketAddr, sighting: Sighting<Self::Info>) -> Event;
    fn ask(
        &mut self,
        connection: &mut AdminConnection,
        config: &TopologyConfig,
    ) -> impl Future<Output = Result<Self::Info, ControlError>> + Send;

    /// Runs after an answer has been reported, and again for as long as it returns true.
    fn follow_up(
        &mut self,
        _: &mut AdminConnection,
        _: &TopologyConfig,
    ) -> impl Future<Output = Result<bool, ControlError>> + Send {
        async { Ok(false) }
    }
}

#[derive(Default)]
pub struct AskNode {
    identity: Option<Identity>,
    writes: WriteCheck,
}

#[derive(Default)]
pub struct AskSentinel;

pub struct Probe {
    pub address: SocketAddr,
    pub config: Arc<TopologyConfig>,
    pub transport: Transport,
    pub events: mpsc::Sender<Event>,
    pub pace: watch::Receiver<Pace>,
}

/// How far one connection got.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    None,
    Connected,
    /// Past any handshake.
    Greeted,
    Answered,
}

impl Probe {
    pub async fn run<Q: Question>(mut self) {
        let mut ever_answered = false;
        let mut hang_ups = 0_u8;
        loop {
            let (started, mut progress) = (Instant::now(), Progress::None);
            let error = self.converse::<Q>(&mut progress).await;
            ever_answered |= progress == Progress::Answered;
            let hung_up = matches!(error, ControlError::Closed) && progress < Progress::Answered;
            hang_ups = if hung_up { hang_ups.saturating_add(1) } else { 0 };
            let contact = match error {
                ControlError::Problem(problem) => Contact::Unusable(problem),
                // Once or twice is a server that is dying, or that Sentinel is reconfiguring.
                ControlError::Closed if hang_ups > 5 && !ever_answered => Contact::Unusable(Problem::HangsUp),
                ControlError::Closed | ControlError::Busy => Contact::Connecting,
                ControlError::Io(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                    Contact::Refused
                }
                ControlError::Io(_) if progress == Progress::Connected && !ever_answered => {
                    Contact::Unusable(Problem::Tls(Failure::NotTls))
                }
                ControlError::Io(_) if progress == Progress::Greeted && !ever_answered => {
                    Contact::Unusable(Problem::NeverAnswers)
                }
                ControlError::Io(_) => Contact::Silent,
            };
            self.report::<Q>(Sighting::Trouble(contact.clone())).await;
            match contact {
                Contact::Unusable(Problem::UnknownMasterName(_)) => sleep(Q::INTERVAL).await,
                Contact::Unusable(_) => sleep(PAUSE_AFTER_PROBLEM).await,
                // Sentinel kills every client of a node that it promotes: that is our cue to look.
                _ if progress == Progress::Answered && started.elapsed() > INTERVAL_IN_DOUBT => {}
                _ => self.pause::<Q>().await,
            }
        }
    }

    /// Runs one connection to its end.
    async fn converse<Q: Question>(&mut self, progress: &mut Progress) -> ControlError {
        let config = self.config.clone();
        let connect = async { Ok(AdminConnection::connect(self.address, Q::SERVER).await?) };
        let mut connection =
            match self.await_reply::<Q, _>(CONNECT_TIMEOUT.max(config.suspect_after), connect).await {
                Ok(connection) => connection,
                Err(error) => return error,
            };
        *progress = Progress::Connected;
        // We would relay the probe, take ourselves for the master, and send each client round in a loop.
        if config.own_addresses.iter().any(|address| connection.reaches(*address)) {
            return Problem::IsThisProxy.into();
        }
        if let Err(error) =
            self.await_reply::<Q, _>(REPLY_TIMEOUT, self.greet::<Q>(&mut connection, progress)).await
        {
            return error;
        }
        let mut question = Q::default();
        let latencies = metrics::histogram!("rolecall_probe_duration_seconds", "server" => Q::SERVER.name());
        loop {
            self.pace.mark_unchanged();
            let asked_at = Instant::now();
            let sighting =
                match self.await_reply::<Q, _>(REPLY_TIMEOUT, question.ask(&mut connection, &config)).await {
                    Ok(info) => {
                        *progress = Progress::Answered;
                        latencies.record(asked_at.elapsed());
                        Sighting::Answer(info, asked_at.elapsed())
                    }
                    Err(ControlError::Busy) if *progress == Progress::Answered => {
                        Sighting::Trouble(Contact::Busy)
                    }
                    Err(error) => return error,
                };
            self.report::<Q>(sighting).await;
            if Q::SERVER == ServerKind::Redis {
                let _ = self.events.send(Event::Answered(self.address, asked_at)).await;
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
                () = connection.lost() => return ControlError::Closed,
                () = self.pause::<Q>() => {}
            }
        }
    }

    async fn greet<Q: Question>(
        &self,
        connection: &mut AdminConnection,
        progress: &mut Progress,
    ) -> Result<(), ControlError> {
        connection.shake_hands(&self.transport, self.address).await?;
        *progress = Progress::Greeted;
        self.transport.shed_login(connection, Q::SERVER).await?;
        self.transport.log_in(connection, Q::SERVER, Q::login(&self.config)).await
    }

    /// Reports silence early, but keeps waiting: a slow server's answer is still the quickest news.
    async fn await_reply<Q: Question, T>(
        &self,
        limit: Duration,
        reply: impl Future<Output = Result<T, ControlError>>,
    ) -> Result<T, ControlError> {
        let mut reply = pin!(reply);
        if let Ok(reply) = timeout(self.config.suspect_after, &mut reply).await {
            return reply;
        }
        self.report::<Q>(Sighting::Trouble(Contact::Silent)).await;
        timeout(limit, reply).await.map_err(io::Error::from)?
    }

    async fn pause<Q: Question>(&mut self) {
        let interval = match *self.pace.borrow() {
            Pace::InDoubt => INTERVAL_IN_DOUBT,
            Pace::Steady => Q::INTERVAL,
            Pace::Resting(rest) => Q::INTERVAL.mul_f64(rest.div_duration_f64(AskNode::INTERVAL).max(1.0)),
        };
        tokio::select! {
            () = sleep(interval) => {}
            Ok(()) = self.pace.changed() => {}
        }
    }

    async fn report<Q: Question>(&self, sighting: Sighting<Q::Info>) {
        // The monitor aborts its probes when it ends, so a closed channel needs no handling.
        let _ = self.events.send(Q::event(self.address, sighting)).await;
    }
}

impl Question for AskNode {
    type Info = ServerInfo;
    const SERVER: ServerKind = ServerKind::Redis;
    const INTERVAL: Duration = Duration::from_millis(100);

    fn login(config: &TopologyConfig) -> Option<&Login> {
        config.login.as_ref()
    }

    fn event(address: SocketAddr, sighting: Sighting<ServerInfo>) -> Event {
        Event::Node(address, sighting)
    }

    async fn ask(
        &mut self,
        connection: &mut AdminConnection,
        _: &TopologyConfig,
    ) -> Result<ServerInfo, ControlError> {
        let identity = match &self.identity {
            Some(identity) => identity,
            None => {
                let sections = info(connection, ["server", "stats"]).await?;
                self.identity.insert(Identity::parse_at(&sections, SystemTime::now())?)
            }
        };
        let mut sections = info(connection, ["replication", "persistence", "stats", "keyspace"]).await?;
        if needs_command_stats(&sections) {
            sections += &info(connection, ["commandstats"]).await?;
        }
        let mut node = identity.describe(&sections).ok_or(Problem::NotRedis)?;
        self.writes.note_probe(sections, node.link().is_none() && !node.loading);
        node.details.writes = self.writes.state;
        Ok(node)
    }

    async fn follow_up(
        &mut self,
        connection: &mut AdminConnection,
        config: &TopologyConfig,
    ) -> Result<bool, ControlError> {
        self.writes.step(connection, config.managed).await
    }
}

/// Redis before 7 takes one section a command.
async fn info<const N: usize>(
    connection: &mut AdminConnection,
    names: [&str; N],
) -> Result<String, ControlError> {
    let commands = names.map(|name| ["INFO", name]);
    let mut sections = String::new();
    for reply in connection.call(commands.each_ref().map(|it| &it[..])).await? {
        sections += &text(&connection.accept(reply, "INFO")?).ok_or(Problem::NotRedis)?;
    }
    Ok(sections)
}

impl Question for AskSentinel {
    type Info = SentinelInfo;
    const SERVER: ServerKind = ServerKind::Sentinel;
    /// A failover shows on the nodes first, and that makes us ask at once.
    const INTERVAL: Duration = Duration::from_millis(250);

    fn login(config: &TopologyConfig) -> Option<&Login> {
        config.sentinel_login.as_ref()
    }

    fn event(address: SocketAddr, sighting: Sighting<SentinelInfo>) -> Event {
        Event::Sentinel(address, sighting)
    }

    async fn ask(
        &mut self,
        connection: &mut AdminConnection,
        config: &TopologyConfig,
    ) -> Result<SentinelInfo, ControlError> {
        let name = config.master_name.as_str();
        let replies = connection
            .call([
                &["SENTINEL", "MYID"],
                &["SENTINEL", "GET-MASTER-ADDR-BY-NAME", name],
                &["SENTINEL", "MASTER", name],
                &["SENTINEL", "REPLICAS", name],
                &["SENTINEL", "SENTINELS", name],
            ])
            .await?;
        for (index, reply) in replies.iter().enumerate() {
            match reply {
                Reply::Null if index == 1 => return Err(Problem::UnknownMasterName(name.into()).into()),
                Reply::Error(error) => {
                    return Err(Problem::from_reply(error, "SENTINEL", Self::SERVER).into());
                }
                _ => {}
            }
        }
        Ok(SentinelInfo::parse(&replies).ok_or(Problem::NotSentinel)?)
    }
}
