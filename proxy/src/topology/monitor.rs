//! The task that owns the topology of one instance.
//!
//! Each turn of its loop adopts any new configuration, starts and stops probes and DNS lookups to match the
//! observations, selects and publishes the routes and the status, and then waits for the next report or tick.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::ServerKind;
use rolecall_redis::info::ServerInfo;
use rolecall_redis::sentinel::SentinelView;
use rolecall_redis::transport::Transport;
use rolecall_redis::write_state::WriteRefusal;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::interval::{IdleBackoff, ProbeRate};
use super::observations::{Observations, ProbeResult};
use super::probe::Probe;
use super::selector::RouteSelector;
use super::status_log::StatusLog;
use super::{Status, TopologyConfig, commands, resolve};
use crate::routing::{ProbeTimes, RelayActivity, Routes, Routing};

/// At start, silent servers are waited for this long, since the first to answer may be a deposed master.
const STARTUP_WAIT: Duration = Duration::from_secs(1);
/// The routes are selected at least this often, since they can change by time alone.
const TICK: Duration = Duration::from_millis(100);

pub enum ProbeEvent {
    Server(SocketAddr, ProbeResult<ServerInfo>),
    Sentinel(SocketAddr, ProbeResult<SentinelView>),
    /// This follows the result of a probe that was sent at that time, and answered.
    Answered(SocketAddr, Instant),
    DnsLookup(Endpoint, Result<Vec<SocketAddr>, String>),
}

type Tasks<K> = BTreeMap<K, AbortOnDropHandle<()>>;

pub struct Monitor {
    config: Arc<TopologyConfig>,
    wanted_config: watch::Sender<TopologyConfig>,
    follows_external_master: watch::Sender<bool>,
    selector: RouteSelector,
    status_log: StatusLog,
    backoff: IdleBackoff,
    usage: Option<Box<dyn Fn() -> RelayActivity + Send + Sync>>,
    /// This is `None` once the first probes are in, or have timed out.
    startup_ends: Option<Instant>,
    routing: Arc<Routing>,
    status: watch::Sender<Status>,
    changes: watch::Sender<()>,
    rate: watch::Sender<ProbeRate>,
    events: (mpsc::Sender<ProbeEvent>, mpsc::Receiver<ProbeEvent>),
    probe_times: ProbeTimes,
    server_probes: Tasks<SocketAddr>,
    sentinel_probes: Tasks<SocketAddr>,
    resolvers: Tasks<Endpoint>,
}

impl Monitor {
    /// The relay and the switchovers that follow its routes use that transport too.
    pub fn over(transport: Transport, config: TopologyConfig) -> Self {
        let now = Instant::now();
        Self {
            selector: RouteSelector::new(&config),
            status_log: StatusLog::new(now),
            backoff: IdleBackoff::new(now),
            usage: None,
            startup_ends: None,
            routing: Routing::over(transport).into(),
            status: watch::Sender::new(Status::default()),
            changes: watch::Sender::new(()),
            rate: watch::Sender::new(ProbeRate::Fast),
            events: mpsc::channel(256),
            probe_times: ProbeTimes::new(),
            server_probes: Tasks::new(),
            sentinel_probes: Tasks::new(),
            resolvers: Tasks::new(),
            wanted_config: watch::Sender::new(config.clone()),
            follows_external_master: watch::Sender::new(false),
            config: Arc::new(config),
        }
    }

    pub fn routing(&self) -> Arc<Routing> {
        self.routing.clone()
    }

    pub fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    /// Returns a channel that is signalled when the status changes in more than its offsets and times.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Lets the probes slow down while that relay is not used, for a process with many monitors.
    pub fn rest_with(&mut self, activity: impl Fn() -> RelayActivity + Send + Sync + 'static) {
        self.usage = Some(Box::new(activity));
    }

    /// Returns the channel that changes the servers, the master's name or the logins. The routes stay in force.
    pub fn config(&self) -> watch::Sender<TopologyConfig> {
        self.wanted_config.clone()
    }

    /// While this channel holds true, the servers copy an external master, and any whose link is up gets readers.
    pub fn follows_external_master(&self) -> watch::Sender<bool> {
        self.follows_external_master.clone()
    }

    /// Gives a function that makes every probe ask again at once.
    pub fn prompter(&self) -> impl Fn() + Send + Sync + use<> {
        let rate = self.rate.clone();
        move || rate.send_modify(|_| ())
    }

    pub async fn run(mut self) -> std::convert::Infallible {
        self.startup_ends = Some(Instant::now() + STARTUP_WAIT.max(5 * self.config.suspect_after));
        let _serves_the_relay = self.serve_the_relay();
        let mut has_news = false;
        loop {
            self.adopt_config();
            self.sync_tasks();
            self.decide(Instant::now(), has_news);
            has_news = false;
            let tick =
                if let ProbeRate::Idle(interval) = *self.rate.borrow() { interval.max(TICK) } else { TICK };
            let mut next = timeout(tick, self.events.1.recv()).await.ok().flatten();
            while let Some(event) = next {
                has_news |= self.observe(event);
                next = self.events.1.try_recv().ok();
            }
        }
    }

    /// Starts the task that does what connections ask for: a probe at once, or a command's description.
    fn serve_the_relay(&self) -> AbortOnDropHandle<((), ())> {
        let (routing, config, prompt) = (self.routing(), self.wanted_config.subscribe(), self.prompter());
        let serve = async move {
            tokio::join!(routing.probes.serve_requests(prompt), commands::learn(routing.clone(), config))
        };
        AbortOnDropHandle::new(tokio::spawn(serve.in_current_span()))
    }

    fn adopt_config(&mut self) {
        let wanted = self.wanted_config.borrow();
        if *wanted != *self.config {
            self.config = Arc::new(wanted.clone());
            self.selector.observations.list(&wanted.backends, &wanted.sentinels);
            self.server_probes.clear();
            self.sentinel_probes.clear();
        }
    }

    fn observe(&mut self, event: ProbeEvent) -> bool {
        let (observations, now) = (&mut self.selector.observations, Instant::now());
        match event {
            ProbeEvent::Server(address, result) => observations.record_server(address, result, now),
            ProbeEvent::Sentinel(address, result) => observations.record_sentinel(address, result, now),
            ProbeEvent::Answered(address, sent_at) => {
                self.probe_times.retain(|address, _| observations.watches(address));
                self.probe_times.insert(address, sent_at);
                false
            }
            ProbeEvent::DnsLookup(name, result) => {
                observations.record_lookup(&name, result);
                false
            }
        }
    }

    fn decide(&mut self, now: Instant, has_news: bool) {
        self.startup_ends.take_if(|ends| now >= *ends || self.selector.observations.is_complete());
        self.selector.readers.follow_external_master = *self.follows_external_master.borrow();
        let selection = self.selector.select(now, self.startup_ends.is_some());
        let mut status = selection.describe(self.config.managed);
        if let Some(writes) = status.writes.as_mut().filter(|_| self.routing.snapshot().state.holds_writes) {
            writes.refusal.get_or_insert(WriteRefusal::NoReplicaInSync);
        }
        let has_changed = !status.is_equivalent_to(&self.status.borrow());
        if has_changed {
            self.backoff.reset(now);
        }
        let usage = self.usage.as_ref().map(|usage| usage());
        let rate = self.backoff.rate(now, usage, selection.is_in_doubt(), selection.view.down_after);
        self.rate.send_if_modified(|current| std::mem::replace(current, rate) != rate || has_news);

        let replication = selection.replication(self.config.login.as_ref());
        self.routing.publish(selection.routes);
        self.routing.replication.send_replace(replication);
        self.routing.probes.publish(&self.probe_times);
        self.status_log.record(&mut status, now, self.routing.snapshot().state.is_paused());
        self.status.send_replace(status);
        self.changes.send_if_modified(|()| has_changed);
    }

    fn sync_tasks(&mut self) {
        self.selector.update_watch_list();
        let (transport, observations) = (&self.routing.transport, &self.selector.observations);
        transport.learn_names(observations.names(), |address| observations.watches(address));
        let probe = |kind, address: &SocketAddr| Probe {
            kind,
            transport: transport.clone(),
            address: *address,
            config: self.config.clone(),
            events: self.events.0.clone(),
            rate: self.rate.subscribe(),
        };
        let Observations { servers, sentinels, lookups, .. } = observations;
        run_one_for_each(&mut self.server_probes, servers, |address| probe(ServerKind::Redis, address).run());
        run_one_for_each(&mut self.sentinel_probes, sentinels, |address| {
            probe(ServerKind::Sentinel, address).run()
        });
        run_one_for_each(&mut self.resolvers, lookups, |name| {
            resolve::watch(name.clone(), self.events.0.clone())
        });
    }
}

impl Drop for Monitor {
    /// Routes that nobody checks any more must not stay in force.
    fn drop(&mut self) {
        self.routing.publish(Routes::default());
    }
}

fn run_one_for_each<K: Ord + Clone, V, F>(
    tasks: &mut Tasks<K>,
    wanted: &BTreeMap<K, V>,
    start: impl Fn(&K) -> F,
) where
    F: Future<Output = ()> + Send + 'static,
{
    tasks.retain(|key, task| wanted.contains_key(key) && !task.is_finished());
    for key in wanted.keys() {
        tasks.entry(key.clone()).or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(start(key))));
    }
}
