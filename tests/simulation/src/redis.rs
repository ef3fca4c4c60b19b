//! Models a Redis server: its data, replication and the FAILOVER command.

use std::time::Duration;

use rolecall_agent::NOBODY;
use rolecall_api::names::Component;
use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::info;
use rolecall_redis::info::{ConnectedReplica, History, Position, Role, ServerInfo, ServerUsage};
use rolecall_redis::run_id::RunId;

use crate::api::DATA_BYTES;
use crate::faults::Storage;
use crate::world::{MAX_PODS, Time, World, address};

pub const PRIORITY: u64 = 100;
const REPL_TIMEOUT: Time = 60_000;

/// A log has the writes' numbers, which rise.
pub type Log = Vec<usize>;

#[derive(Clone, Default)]
pub struct Data {
    pub writes: Log,
    /// The term rises with each promotion. Only the checks know it.
    pub term: u32,
    history: u32,
    pub offset: u64,
}

#[derive(Clone)]
pub struct Disk {
    pub data: Data,
    keeps_history: bool,
}

pub struct Server {
    pub run_id: RunId,
    pub data: Data,
    /// This is `None` for a master.
    pub link: Option<Link>,
    pub priority: u64,
    pub handover: Option<Handover>,
    pub maxmemory: u64,
    /// The server was promoted by hand, and is not the master that the Sentinels name.
    pub is_stray: bool,
    fork: Option<(u32, u64)>,
    has_replicated: bool,
    has_backlog: bool,
    has_true_offset: bool,
}

#[derive(Clone, Default)]
pub struct Link {
    pub to: Option<usize>,
    /// The replica is connected to this process.
    pub peer: Option<RunId>,
    /// This is the time of the last byte while the link is up, and of the close afterwards.
    pub quiet_since: Option<Time>,
}

#[derive(Clone, Copy)]
pub enum Handover {
    Paused { to: usize, until: Time },
    Asking { to: usize },
    AwaitsReply { to: usize },
}

impl Server {
    pub fn is_master(&self) -> bool {
        self.link.is_none()
    }

    pub fn follows(&self) -> Option<usize> {
        self.link.as_ref()?.to
    }

    pub fn is_linked(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.peer.is_some())
    }

    pub fn write(&mut self, number: usize) {
        self.data.writes.push(number);
        self.data.offset += u64::from(self.has_backlog);
    }

    pub fn position(&self) -> Position {
        let history = |(id, offset): (u32, u64)| History { id: id.to_string(), offset };
        Position {
            is_master: self.is_master(),
            history: history((self.data.history, self.data.offset)),
            fork: self.fork.map(history),
        }
    }

    fn own_info(&self) -> ServerInfo {
        let Position { history, fork, .. } = self.position();
        let role = self.link.as_ref().map_or(Role::Master, |link| Role::Replica {
            of: Some(Endpoint::Address(link.to.map_or(NOBODY, |to| address(Component::Redis, to)))),
            link: match (&link.peer, link.quiet_since) {
                (Some(_), _) => info::MasterLink::Up,
                (None, Some(_)) => info::MasterLink::Lost,
                (None, None) => info::MasterLink::NeverUp,
            },
        });
        ServerInfo {
            run_id: self.run_id.clone(),
            role,
            history,
            fork,
            was_replica: self.has_replicated || !self.is_master(),
            is_handing_over: self.handover.is_some(),
            priority: if self.is_master() { 0 } else { self.priority },
            has_true_offset: self.has_true_offset,
            keys: self.data.writes.len() as u64,
            ..ServerInfo::default()
        }
    }
}

impl World {
    pub fn server(&mut self, ordinal: usize) -> &mut Server {
        self.servers[ordinal].as_mut().unwrap()
    }

    pub fn replicas_of(&self, master: usize) -> impl Iterator<Item = usize> {
        let run_id = self.servers[master].as_ref().map(|it| &it.run_id);
        let peer = |it: &usize| self.servers[*it].as_ref()?.link.as_ref()?.peer.as_ref();
        (0..MAX_PODS).filter(move |it| run_id.is_some() && peer(it) == run_id)
    }

    pub fn server_info(&self, ordinal: usize) -> ServerInfo {
        let server = self.servers[ordinal].as_ref().unwrap();
        let quiet_since = server.link.as_ref().and_then(|link| link.quiet_since);
        let connected = |it| ConnectedReplica {
            endpoint: Endpoint::Address(address(Component::Redis, it)),
            is_online: true,
        };
        ServerInfo {
            quiet_for: quiet_since.map(|since| Duration::from_millis(self.now - since)),
            replicas: self.replicas_of(ordinal).map(connected).collect(),
            usage: Box::new(ServerUsage {
                memory: DATA_BYTES,
                maxmemory: server.maxmemory,
                has_aof: self.scenario.storage == Storage::Log,
                ..ServerUsage::default()
            }),
            ..server.own_info()
        }
    }

    pub fn boot_redis(&mut self, ordinal: usize, master: Option<usize>, maxmemory: u64) {
        let (id, disk) = (self.new_id(), self.disks[ordinal].clone());
        let has_true_offset = disk.as_ref().is_some_and(|disk| disk.keeps_history);
        let mut data = disk.map(|disk| disk.data).unwrap_or_default();
        if !has_true_offset {
            (data.history, data.offset) = (id, 0);
        }
        let (keys, history) = (data.writes.len(), data.history);
        self.say(format_args!(
            "redis {ordinal} starts with {keys} keys in history {history}, following {master:?}"
        ));
        self.servers[ordinal] = Some(Server {
            run_id: id.to_string().as_str().into(),
            data,
            link: Some(Link { to: master, ..Link::default() }),
            priority: 0,
            handover: None,
            maxmemory,
            is_stray: false,
            fork: None,
            has_replicated: false,
            has_backlog: false,
            has_true_offset,
        });
    }

    pub fn save(&mut self, ordinal: usize) {
        let Some(server) = &self.servers[ordinal] else { return };
        let has_history = if server.is_master() { server.has_backlog } else { server.has_true_offset };
        let keeps_history = has_history && self.scenario.storage != Storage::Log;
        self.disks[ordinal] = Some(Disk { data: server.data.clone(), keeps_history });
    }

    pub fn kill_redis(&mut self, ordinal: usize) {
        if self.scenario.storage == Storage::Log {
            self.save(ordinal);
        }
        self.servers[ordinal] = None;
    }

    /// Stops a server as SIGTERM does: it lets its replicas catch up, and saves.
    pub fn stop_redis(&mut self, ordinal: usize) {
        for replica in self.replicas_of(ordinal).collect::<Vec<_>>() {
            self.replicate(replica);
        }
        self.save(ordinal);
        self.servers[ordinal] = None;
    }

    /// Sends REPLICAOF, which is refused during a FAILOVER. Says whether it was taken.
    pub fn tell_to_follow(&mut self, from: usize, ordinal: usize, master: Option<usize>) -> bool {
        if !self.dial_redis(from, ordinal).is_ok_and(|server| server.handover.is_none()) {
            return false;
        }
        let now = self.now;
        match (master, self.server(ordinal)) {
            (None, server) if server.is_master() => server.is_stray = false,
            (None, _) => self.promote(ordinal),
            (to, server) if server.follows() == to => {}
            (to, server) => {
                let before = server.link.as_ref();
                let quiet_since = before.and_then(|it| it.peer.as_ref().map(|_| now).or(it.quiet_since));
                (server.link, server.is_stray) = (Some(Link { to, peer: None, quiet_since }), false);
                self.say(format_args!("redis {ordinal} is told to follow {to:?}"));
                if self.chance(70) {
                    self.replicate(ordinal);
                }
            }
        }
        true
    }

    pub fn abort_handover(&mut self, ordinal: usize) {
        if self.server(ordinal).handover.take().is_some() && !self.server(ordinal).is_master() {
            self.promote(ordinal);
        }
    }

    pub fn run_redis(&mut self, ordinal: usize) {
        if self.servers[ordinal].is_none() {
            return;
        }
        // A FAILOVER that has stalled must not go on sooner only because the ticks are short.
        let percent = if self.is_clock_fine() { 5 } else { 75 };
        while self.chance(percent) && self.hand_over(ordinal) {}
        if self.server(ordinal).handover.is_none() && self.chance(80) {
            self.replicate(ordinal);
        }
        if self.chance(2) {
            self.save(ordinal);
        }
    }

    fn promote(&mut self, ordinal: usize) {
        let (id, server) = (self.new_id(), self.server(ordinal));
        server.fork = Some((server.data.history, server.data.offset));
        (server.data.history, server.data.term, server.link, server.has_true_offset) = (id, id, None, true);
        let keys = server.data.writes.len();
        self.say(format_args!("redis {ordinal} becomes master with {keys} keys in history {id}"));
        // It drops its replicas, so that they learn of the new history.
        for replica in self.replicas_of(ordinal).collect::<Vec<_>>() {
            self.server(replica).link =
                Some(Link { to: Some(ordinal), peer: None, quiet_since: Some(self.now) });
            if self.chance(70) {
                self.replicate(replica);
            }
        }
    }

    /// Takes one step of FAILOVER. Says whether another may follow at once.
    pub fn hand_over(&mut self, ordinal: usize) -> bool {
        let Some(handover) = self.server(ordinal).handover else { return false };
        let history = self.server(ordinal).data.history;
        match handover {
            Handover::Paused { to, .. }
                if self.reaches(ordinal, to)
                    && !self.is_stalled(to)
                    && self.replicas_of(ordinal).any(|it| it == to) =>
            {
                self.replicate(to);
                let server = self.server(ordinal);
                server.link = Some(Link { to: Some(to), ..Link::default() });
                server.handover = Some(Handover::Asking { to });
            }
            Handover::Paused { until, .. } if self.now > until => self.abort_handover(ordinal),
            Handover::Paused { .. } => return false,
            Handover::Asking { to } | Handover::AwaitsReply { to } if !self.reaches(ordinal, to) => {
                return false;
            }
            Handover::Asking { to }
                if self.servers[to].as_ref().is_some_and(|it| it.data.history == history) =>
            {
                self.promote(to);
                self.check_promotion(to);
                self.server(ordinal).handover = Some(Handover::AwaitsReply { to });
            }
            Handover::AwaitsReply { to } if self.servers[to].as_ref().is_some_and(Server::is_master) => {
                self.server(ordinal).handover = None;
                self.replicate(ordinal);
            }
            Handover::Asking { .. } | Handover::AwaitsReply { .. } => self.abort_handover(ordinal),
        }
        true
    }

    pub fn replicate(&mut self, ordinal: usize) {
        let (now, replica) = (self.now, self.servers[ordinal].as_ref().unwrap());
        let Some(Link { to: Some(to), peer, quiet_since }) = replica.link.clone() else { return };
        let is_cut_off = !self.reaches(ordinal, to) || (peer.is_some() && self.is_stalled(ordinal));
        if is_cut_off && quiet_since.is_none_or(|since| now - since < REPL_TIMEOUT) {
            return;
        }
        let source = self.dial_redis(ordinal, to).ok().filter(|_| to != ordinal);
        let is_same =
            |it: &&Server| Some(&it.run_id) == peer.as_ref() && it.data.history == replica.data.history;
        let link = match (source.filter(is_same), source) {
            (Some(source), _) => {
                // A replica sends no pings of its own, and only passes its master's on.
                let heard_at = source.link.as_ref().map_or(Some(now), |link| link.quiet_since);
                let is_timed_out = heard_at.is_none_or(|at| now - at >= REPL_TIMEOUT);
                self.server(ordinal).data = source.data.clone();
                match is_timed_out {
                    true => Link { to: Some(to), peer: None, quiet_since: Some(now) },
                    false => Link { to: Some(to), peer, quiet_since: heard_at },
                }
            }
            _ if peer.is_some() => Link { to: Some(to), peer: None, quiet_since: Some(now) },
            (_, Some(source)) if source.is_master() || source.is_linked() => {
                let peer = Some(source.run_id.clone());
                self.sync(ordinal, to);
                Link { to: Some(to), peer, quiet_since: Some(now) }
            }
            _ => return,
        };
        self.server(ordinal).link = Some(link);
    }

    fn sync(&mut self, ordinal: usize, from: usize) {
        let (id, &Data { history, offset, .. }) = (self.new_id(), &self.server(ordinal).data);
        let source = self.server(from);
        let is_partial = source.has_backlog
            && ((history == source.data.history && offset <= source.data.offset)
                || source.fork.is_some_and(|fork| fork.0 == history && offset <= fork.1));
        // Redis begins a new history when it makes its first backlog.
        if !std::mem::replace(&mut source.has_backlog, true) {
            (source.data.history, source.fork) = (id, None);
        }
        let (data, replica) = (source.data.clone(), self.server(ordinal));
        if !is_partial || data.history != history {
            replica.fork = is_partial.then_some((history, offset));
        }
        let (before, after, history) = (replica.data.writes.len(), data.writes.len(), data.history);
        (replica.data, replica.has_replicated, replica.has_backlog, replica.has_true_offset) =
            (data, true, true, true);
        if !is_partial {
            self.save(ordinal);
        }
        self.say(format_args!(
            "redis {ordinal} syncs from {from}: {before} keys to {after}, history {history}"
        ));
    }
}
