//! Makes up snapshots for the tests, and takes recovery's steps as Redis and Sentinel would.

use std::time::Duration;

use rolecall_api::names::Component;
use rolecall_api::stored::master_record::Record;
use rolecall_api::stored::membership::Membership;
use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::RedisError;
use rolecall_redis::info::{History, MasterLink, Role, ServerInfo, ServerUsage};
use rolecall_redis::sentinel::SentinelEntry;
use rolecall_servers::snapshot::{ManagedView, SentinelState, TopologySnapshot};

use super::{RecoveryBlocker, RecoveryInput, RecoveryPlan, RecoveryStep, plan};

/// Returns a server that has just started from a snapshot at that offset. With offset 0 it is empty.
pub fn booted(history: &str, offset: u64) -> ServerInfo {
    ServerInfo {
        run_id: format!("run-{history}-{offset}").as_str().into(),
        role: Role::Replica { of: None, link: MasterLink::NeverUp },
        history: History { id: history.into(), offset },
        was_replica: true,
        keys: offset,
        has_true_offset: true,
        ..ServerInfo::default()
    }
}

pub fn from_aof(history: &str) -> ServerInfo {
    let usage = Box::new(ServerUsage { has_aof: true, ..ServerUsage::default() });
    ServerInfo { keys: 9, has_true_offset: false, usage, ..booted(history, 0) }
}

pub fn master(history: &str, offset: u64, fork: Option<&str>) -> ServerInfo {
    let mut server = booted(history, offset);
    server.role = Role::Master;
    server.fork = fork.map(|id| History { id: id.into(), offset });
    server
}

pub fn replica(history: &str, offset: u64, link: MasterLink, quiet_seconds: u64) -> ServerInfo {
    let mut server = booted(history, offset);
    server.role = Role::Replica { of: Some(Endpoint::Address(redis(0))), link };
    ServerInfo { priority: 100, quiet_for: Some(Duration::from_secs(quiet_seconds)), ..server }
}

pub fn redis(ordinal: usize) -> std::net::SocketAddr {
    Membership::example(9).addresses(Component::Redis)[ordinal]
}

pub struct World {
    pub snapshot: TopologySnapshot,
    pub record: Record,
    pub may_hold_data: Vec<bool>,
    pub chosen: Option<usize>,
    pub masterless_for: Duration,
}

impl World {
    /// The Sentinels monitor nothing. Pod 0 was last master, with the history "now", and before it there was "old".
    pub fn new<const N: usize>(servers: [Option<ServerInfo>; N]) -> Self {
        let servers = servers.into_iter().map(|server| server.ok_or(RedisError::Silent)).collect();
        let snapshot = TopologySnapshot { servers, sentinels: vec![Ok(SentinelState::default()); 3] };
        let record = Record::default().with_master(1, &master("old", 1, None), 0).with_master(
            0,
            &master("now", 100, None),
            1,
        );
        let record = Record { followers: (1..N).collect(), size: N, ..record };
        Self {
            snapshot,
            record,
            may_hold_data: vec![true; N],
            chosen: None,
            masterless_for: Duration::from_secs(30),
        }
    }

    pub fn naming(mut self, master: usize, down_seconds: Option<u64>) -> Self {
        let members = |addresses: Vec<_>, own| {
            let others = addresses.into_iter().enumerate().filter(|(ordinal, _)| *ordinal != own);
            others
                .map(|(_, address)| SentinelEntry { promotable: true, ..SentinelEntry::at(address) })
                .collect()
        };
        for ordinal in 0..3 {
            let view = ManagedView {
                down_for: down_seconds.map(Duration::from_secs),
                numbers: self.membership().sentinel_settings,
                replicas: members(self.membership().addresses(Component::Redis), master),
                peers: members(self.membership().addresses(Component::Sentinel), ordinal),
                ..ManagedView::of(redis(master), if master == 0 { 1 } else { 2 })
            };
            self.snapshot.sentinels[ordinal] =
                Ok(SentinelState { view: Some(view), other_names: Vec::new() });
        }
        self
    }

    pub fn membership(&self) -> Membership {
        Membership::example(self.snapshot.servers.len() as u8)
    }

    pub fn view(&mut self, sentinel: usize) -> &mut ManagedView {
        self.snapshot.sentinels[sentinel].as_mut().unwrap().view.as_mut().unwrap()
    }

    pub fn plan(&self) -> RecoveryPlan {
        let Self { snapshot, record, may_hold_data, chosen, masterless_for } = self;
        plan(&RecoveryInput {
            membership: &self.membership(),
            snapshot,
            record,
            may_hold_data,
            masterless_for: *masterless_for,
            chosen: *chosen,
        })
    }

    /// Takes one step as Redis and Sentinel would.
    pub fn take(&mut self, step: RecoveryStep) {
        match step {
            RecoveryStep::Record(record) => self.record = record,
            RecoveryStep::Promote { server } => {
                assert_eq!(self.snapshot.views().count(), 0, "a Sentinel could promote another");
                assert_eq!(self.record.ordinal, Some(server), "it is not on record");
                let info = self.snapshot.servers[server].as_mut().unwrap();
                info.role = Role::Master;
                info.fork = Some(info.history.clone());
                info.history.id += "+";
            }
            RecoveryStep::Follow { server, master } => {
                let role =
                    Role::Replica { of: Some(Endpoint::Address(redis(master))), link: MasterLink::NeverUp };
                self.snapshot.servers[server].as_mut().unwrap().role = role;
            }
            RecoveryStep::Forget { sentinel, .. } => {
                self.snapshot.sentinels[sentinel] = Ok(SentinelState::default())
            }
            RecoveryStep::Monitor { sentinel, master, epoch } => {
                let copy = Self { snapshot: self.snapshot.clone(), ..Self::new([]) };
                self.snapshot.sentinels[sentinel] =
                    copy.naming(master, None).snapshot.sentinels[sentinel].clone();
                self.view(sentinel).epoch = epoch;
            }
            RecoveryStep::Tune { .. } | RecoveryStep::Reset { .. } => panic!("{step:?}"),
        }
    }

    /// Follows the plans to their end. The controller crashes after each step, so each is decided afresh.
    pub fn outcome(mut self) -> Result<usize, RecoveryBlocker> {
        for _ in 0..30 {
            let RecoveryPlan { master, steps, repairs } = self.plan();
            let is_done = |step: &RecoveryStep| matches!(step, RecoveryStep::Record(it) if *it == Record { epoch: it.epoch, ..self.record.clone() } && it.epoch <= self.record.epoch + 1);
            let mut steps = steps.into_iter().chain(repairs).filter(|step| !is_done(step));
            match steps.next() {
                Some(step) => self.take(step),
                None => return master,
            }
        }
        panic!("it does not settle: {:?}", self.plan());
    }
}
