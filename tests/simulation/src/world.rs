//! Models three machines, their network and the clock. Each runs a proxy, a Sentinel, and every third Redis pod.
//!
//! In each tick every actor has one turn. Ticks are long while no role changes, which keeps a run cheap, and short just
//! after one has, so that faults can land inside a failover of 200 ms.

use std::fmt::Arguments;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use rolecall_api::names::Component;
use rolecall_redis::durability::Durability;
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_servers::snapshot::{SentinelState, TopologySnapshot};

use crate::api::Api;
use crate::checks::{Breach, Ledger};
use crate::faults::{Faults, Scenario};
use crate::leader::Leader;
use crate::pods::Container;
use crate::proxy::Proxy;
use crate::redis::{Disk, Server};
use crate::sentinel::Sentinel;
use crate::switchover::Switchover;
use crate::tally::Tally;

/// Times are in milliseconds.
pub type Time = u64;

/// The clock advances by this much while no role changes.
pub const TICK: Time = 500;
/// For this long after a server has changed its role or died, the clock advances by [`FINE_TICK`].
pub const FAST_FAILOVER: Time = 200;
const FINE_TICK: RangeInclusive<Time> = 1..=80;
pub const MACHINES: usize = 3;
pub const MAX_PODS: usize = 5;
const TO_CONVERGE: Time = 240_000;
/// This is longer than Sentinel leaves a stray master alone.
const SILENCE: Time = 12_000;

pub struct World {
    pub rng: fastrand::Rng,
    pub now: Time,
    pub scenario: Scenario,
    pub faults: Faults,
    pub api: Api,
    /// These are by component and ordinal.
    pub containers: [[Option<Container>; MAX_PODS]; 2],
    pub servers: [Option<Server>; MAX_PODS],
    pub disks: [Option<Disk>; MAX_PODS],
    pub sentinels: [Sentinel; MACHINES],
    pub proxies: [Option<Proxy>; MACHINES],
    pub leader: Option<Leader>,
    pub switchovers: Vec<Switchover>,
    pub ledger: Ledger,
    pub tally: Tally,
    /// The trace got its last line at this time, or would have.
    active_at: Time,
    /// By ordinal, this says which servers took writes as of the last tick.
    masters: [bool; MAX_PODS],
    fine_until: Time,
    start: Instant,
    last_id: u32,
    trace: Option<Vec<String>>,
}

#[derive(Clone, Copy)]
enum Actor {
    Kubernetes,
    Redis(usize),
    Sentinel(usize),
    Proxy(usize),
    Leader,
    Switchovers,
}

impl World {
    pub fn new(seed: u64, durability: Durability) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let scenario = Scenario::draw(&mut rng, durability);
        Self {
            api: Api::new(&scenario),
            rng,
            now: 0,
            scenario,
            faults: Faults::default(),
            containers: Default::default(),
            servers: Default::default(),
            disks: Default::default(),
            sentinels: Default::default(),
            proxies: Default::default(),
            leader: None,
            switchovers: Vec::new(),
            ledger: Ledger::default(),
            tally: Tally::default(),
            active_at: 0,
            masters: Default::default(),
            fine_until: 0,
            start: Instant::now(),
            last_id: 0,
            trace: None,
        }
    }

    pub fn traced(self) -> Self {
        Self { trace: Some(Vec::new()), ..self }
    }

    pub fn trace(&self) -> &[String] {
        self.trace.as_deref().unwrap_or_default()
    }

    pub fn run(&mut self) -> Result<(), Breach> {
        while self.has_faults() {
            self.cause_trouble();
            self.tick()?;
        }
        self.end_trouble();
        while self.now < self.faults.last_until {
            self.tick()?;
        }
        let (deadline, mut unsettled_at) = (self.now + TO_CONVERGE, self.now);
        while self.now < unsettled_at.max(self.active_at) + SILENCE {
            let version = self.api.version;
            self.tick()?;
            let has_converged = self.has_converged();
            if !has_converged || self.api.version != version || self.leader.is_none() {
                unsettled_at = self.now;
            }
            if self.now > deadline {
                return Err(if has_converged { Breach::NeverSilent } else { Breach::NeverConverges });
            }
        }
        Ok(())
    }

    /// Everyone has one turn, in an order of the seed's choosing.
    fn tick(&mut self) -> Result<(), Breach> {
        let masters = self
            .servers
            .each_ref()
            .map(|it| it.as_ref().is_some_and(|it| it.is_master() && it.handover.is_none()));
        if std::mem::replace(&mut self.masters, masters) != masters {
            self.fine_until = self.now + FAST_FAILOVER;
        }
        self.now += if self.is_clock_fine() { self.rng.u64(FINE_TICK) } else { TICK };
        self.note_who_is_in_touch();
        let mut actors = vec![Actor::Kubernetes, Actor::Leader, Actor::Switchovers];
        actors.extend((0..MAX_PODS).filter(|it| self.servers[*it].is_some()).map(Actor::Redis));
        actors.extend((0..MACHINES).flat_map(|it| [Actor::Sentinel(it), Actor::Proxy(it)]));
        self.rng.shuffle(&mut actors);
        for actor in actors {
            match actor {
                Actor::Kubernetes => self.run_kubernetes(),
                Actor::Redis(ordinal) => self.run_redis(ordinal),
                Actor::Sentinel(ordinal) => self.run_sentinel(ordinal),
                Actor::Proxy(machine) => self.run_proxy(machine),
                Actor::Leader => self.lead(),
                Actor::Switchovers => self.run_switchovers(),
            }
        }
        self.note_what_all_have();
        self.check_hold();
        self.check_acknowledged_writes();
        self.ledger.breach.map_or(Ok(()), Err)
    }

    /// Adds a line to the trace. Everything that happens calls this, except writes and their replication.
    pub fn say(&mut self, words: Arguments<'_>) {
        self.active_at = self.now;
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:6.1} {words}", self.now as f64 / 1000.0));
        }
    }

    pub fn is_clock_fine(&self) -> bool {
        self.now < self.fine_until
    }

    pub fn instant(&self) -> Instant {
        self.start + Duration::from_millis(self.now)
    }

    pub fn new_id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }

    pub fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    /// Says whether a proxy or the leader looks at the servers in this tick. Looking is most of a run's
    /// cost, so they seldom do while nothing happens.
    pub fn is_time_to_look(&mut self) -> bool {
        self.chance(if self.now - self.active_at <= TICK { 65 } else { 20 })
    }

    pub fn is_on(&self, machine: usize) -> bool {
        self.faults.off_until[machine] <= self.now
    }

    /// Says whether two machines, or two pods by their ordinals, can reach each other.
    pub fn reaches(&self, from: usize, to: usize) -> bool {
        let (from, to) = (from % MACHINES, to % MACHINES);
        self.is_on(from) && self.is_on(to) && self.faults.cut_until[from][to] <= self.now
    }

    /// Returns the machine from which that proxy's connections to a pod seem to come.
    pub fn proxy_source(&self, proxy: usize, ordinal: usize) -> usize {
        if self.faults.proxies_bypass_cuts_until > self.now { ordinal } else { proxy }
    }

    pub fn is_proxy_frozen(&self, machine: usize) -> bool {
        self.faults.proxy_frozen_until[machine] > self.now
    }

    pub fn is_stalled(&self, ordinal: usize) -> bool {
        self.faults.stalled_until[ordinal] > self.now
    }

    pub fn reaches_api(&self, machine: usize) -> bool {
        self.is_on(machine) && self.faults.no_api_until[machine].max(self.faults.frozen_until) <= self.now
    }

    pub fn dial_redis(&self, from: usize, ordinal: usize) -> RedisResult<&Server> {
        match self.reaches(from, ordinal) {
            true => self.servers[ordinal].as_ref().ok_or(RedisError::Refused),
            false => Err(RedisError::Silent),
        }
    }

    pub fn dial_sentinel(&self, from: usize, ordinal: usize) -> RedisResult<&Sentinel> {
        match self.reaches(from, ordinal) {
            true => Some(&self.sentinels[ordinal]).filter(|it| it.is_running).ok_or(RedisError::Refused),
            false => Err(RedisError::Silent),
        }
    }

    pub fn snapshot(&self, from: usize, nodes: usize) -> TopologySnapshot {
        TopologySnapshot {
            servers: (0..nodes).map(|it| self.dial_redis(from, it).map(|_| self.server_info(it))).collect(),
            sentinels: (0..MACHINES)
                .map(|it| {
                    let view = self
                        .dial_sentinel(from, it)?
                        .watch
                        .as_ref()
                        .map(|watch| watch.view(it, self.now, |at| at));
                    Ok(SentinelState { view, other_names: Vec::new() })
                })
                .collect(),
        }
    }
}

pub fn address(component: Component, ordinal: usize) -> std::net::SocketAddr {
    ([10, 0, component as u8, ordinal as u8], component.member_port()).into()
}

pub fn ordinal_at(address: std::net::SocketAddr) -> usize {
    let std::net::IpAddr::V4(ip) = address.ip() else { unreachable!() };
    ip.octets()[3].into()
}
