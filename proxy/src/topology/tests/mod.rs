//! Tests the selection of the master and the readers, on made-up observations and a made-up clock.
//!
//! This file has the fixture, and each module below it covers one subject.

mod discovery;
mod lineage;
mod outages;
mod readers;
mod sentinels;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::RedisError;
use rolecall_redis::info::{History, MasterLink, Role, ServerInfo};
use rolecall_redis::sentinel::{MasterAssessment, SentinelEntry, SentinelView};

use super::lineage::Disqualification;
use super::master;
use super::master::{MasterReason, MasterSelector, NoMasterReason};
use super::observations::Observations;
use super::readers::ReaderSelector;
use super::view::TopologyView;
use crate::routing::MasterHealth;

const A: u16 = 1;
const B: u16 = 2;
const C: u16 = 3;
const SENTINELS: [u16; 3] = [11, 12, 13];

fn at(port: u16) -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], port))
}

fn endpoint(port: u16) -> Endpoint {
    Endpoint::Address(at(port))
}

fn master(run: &str, history: &str, offset: u64) -> ServerInfo {
    ServerInfo {
        run_id: run.into(),
        history: History { id: history.into(), offset },
        priority: 100,
        ..ServerInfo::default()
    }
}

fn replica(run: &str, history: &str, offset: u64, link: MasterLink) -> ServerInfo {
    ServerInfo { role: Role::Replica { of: None, link }, was_replica: true, ..master(run, history, offset) }
}

/// Booted as master from a snapshot of the first history.
fn restored(run: &str, offset: u64) -> ServerInfo {
    ServerInfo { fork: Some(History { id: "one".into(), offset }), ..master(run, run, offset) }
}

fn promoted(run: &str, offset: u64) -> ServerInfo {
    ServerInfo { was_replica: true, ..restored(run, offset) }
}

struct World {
    observations: Observations,
    master_selector: MasterSelector,
    readers: ReaderSelector,
    now: Instant,
}

impl World {
    /// A is master, B and C follow it, and the proxy has seen that.
    fn new(sentinels: &[u16]) -> Self {
        let listed: Vec<_> = sentinels.iter().copied().map(endpoint).collect();
        let observations = Observations::new(&[A, B, C].map(endpoint), &listed);
        let readers = ReaderSelector::new(Duration::from_secs(1), false);
        let mut world =
            Self { observations, master_selector: MasterSelector::default(), readers, now: Instant::now() };
        world.observations.update_watch_list(None);
        world.says(A, master("a", "one", 100));
        world
            .says(B, replica("b", "one", 100, MasterLink::Up))
            .says(C, replica("c", "one", 100, MasterLink::Up));
        if !sentinels.is_empty() {
            SENTINELS.iter().for_each(|sentinel| _ = world.names(*sentinel, A, None));
        }
        assert_eq!(world.master(), Ok(A));
        world
    }

    fn says(&mut self, server: u16, info: ServerInfo) -> &mut Self {
        self.observations.record_server(at(server), Ok((info, Duration::ZERO)), self.now);
        self
    }

    fn names(&mut self, sentinel: u16, master: u16, promoted: Option<u16>) -> &mut Self {
        self.reports(sentinel, master, promoted, MasterAssessment::Responsive)
    }

    /// What each Sentinel thinks of A.
    fn thinks(&mut self, healths: [MasterAssessment; 3]) -> &mut Self {
        SENTINELS.into_iter().zip(healths).for_each(|(it, health)| _ = self.reports(it, A, None, health));
        self
    }

    fn reports(
        &mut self,
        sentinel: u16,
        master: u16,
        promoted: Option<u16>,
        health: MasterAssessment,
    ) -> &mut Self {
        let entry = |(port, run): (u16, &str)| SentinelEntry {
            run_id: Some(run.into()),
            promoted: promoted == Some(port),
            ..SentinelEntry::at(endpoint(port))
        };
        let mut replicas = Vec::from([(A, "a"), (B, "b"), (C, "c")].map(entry));
        let recorded =
            replicas.remove(replicas.iter().position(|it| it.address == endpoint(master)).unwrap_or(0));
        let peers = SENTINELS.into_iter().filter(|peer| *peer != sentinel);
        let info = SentinelView {
            id: sentinel.to_string().as_str().into(),
            recorded,
            replicas,
            peers: peers.map(endpoint).map(SentinelEntry::at).collect(),
            down_after: Duration::from_secs(5),
            is_ping_overdue: health == MasterAssessment::PingOverdue,
            failing_over: health == MasterAssessment::MayFailOver,
            ..SentinelView::of(endpoint(master), 0)
        };
        assert_eq!(info.assess_master(), health);
        self.observations.record_sentinel(at(sentinel), Ok((info, Duration::ZERO)), self.now);
        self.observations.update_watch_list(None);
        self
    }

    fn goes(&mut self, servers: &[u16], contact: RedisError) -> &mut Self {
        for server in servers {
            self.observations.record_server(at(*server), Err(contact.clone()), self.now);
            self.observations.record_sentinel(at(*server), Err(contact.clone()), self.now);
        }
        self.observations.update_watch_list(None);
        self
    }

    fn after(&mut self, seconds: u64) -> &mut Self {
        self.now += Duration::from_secs(seconds);
        self
    }

    fn restart_proxy(&mut self) -> &mut Self {
        self.master_selector = MasterSelector::default();
        self
    }

    fn choice(&mut self) -> Result<(u16, MasterReason), NoMasterReason> {
        let view = TopologyView::new(&self.observations, self.now);
        self.master_selector.decide(&view).map(|(server, reason)| (server.address.port(), reason))
    }

    fn master(&mut self) -> Result<u16, NoMasterReason> {
        self.choice().map(|(port, _)| port)
    }

    /// The ports of the fit replicas, and how many more keep their connections.
    fn readers(&mut self) -> (Vec<u16>, usize) {
        let view = TopologyView::new(&self.observations, self.now);
        let master = self.master_selector.decide(&view).ok().map(|(server, _)| server);
        let (fit, lapsed) = self.readers.decide(&view, master);
        (fit.iter().map(|target| target.address.port()).collect(), lapsed.len())
    }
}

fn disqualified(server: u16, disqualification: Disqualification) -> Result<u16, NoMasterReason> {
    Err(NoMasterReason::Disqualified(at(server), disqualification))
}
