//! Stores everything that the probes and DNS have reported, and works out from that which addresses to probe.
//!
//! The configuration lists some servers and Sentinels, and the Sentinels name more. An address is probed for as long
//! as either source has it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::info::ServerInfo;
use rolecall_redis::run_id::RunId;
use rolecall_redis::sentinel::SentinelView;

/// This limits each kind of server, so that a wrong DNS answer cannot swamp us. No real deployment comes near it.
const MAX_SERVERS: usize = 64;
/// With this many Sentinels listed, the list is taken as complete.
const COMPLETE_SENTINEL_LIST: usize = 3;

/// A probe gives an answer and its latency, or the reason why it has none.
pub type ProbeResult<T> = RedisResult<(T, Duration)>;

#[derive(Clone, Debug)]
pub struct Observed<T> {
    /// This is how the latest probe went. It is `Closed` until the first one has ended.
    pub contact: RedisResult<()>,
    /// A failed probe leaves this in place, since what a silent server last said is still evidence.
    pub last: Option<ProbeAnswer<T>>,
}

#[derive(Clone, Debug)]
pub struct ProbeAnswer<T> {
    pub info: T,
    pub at: Instant,
    pub latency: Duration,
    /// This is when this run of the server first answered.
    pub known_since: Instant,
}

impl<T> ProbeAnswer<T> {
    pub fn asked_at(&self) -> Option<Instant> {
        self.at.checked_sub(self.latency)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DnsLookup {
    /// This is the last good answer. A failure never takes addresses away.
    pub addresses: Vec<SocketAddr>,
    pub error: Option<String>,
}

#[derive(Debug, Default)]
pub struct Observations {
    pub listed_backends: BTreeSet<Endpoint>,
    pub listed_sentinels: BTreeSet<Endpoint>,
    pub servers: BTreeMap<SocketAddr, Observed<ServerInfo>>,
    pub sentinels: BTreeMap<SocketAddr, Observed<SentinelView>>,
    pub lookups: BTreeMap<Endpoint, DnsLookup>,
    /// This holds the process that a Sentinel last saw at each address. Sentinel itself forgets them all for a while
    /// when the master changes.
    pub announced: BTreeMap<Endpoint, RunId>,
    learned_backends: BTreeSet<Endpoint>,
    learned_sentinels: BTreeSet<Endpoint>,
}

impl<T> Default for Observed<T> {
    fn default() -> Self {
        Self { contact: Err(RedisError::Closed), last: None }
    }
}

/// Whether the probe shows that the process we know is running, even if a script keeps it from saying more.
pub fn is_alive(contact: &RedisResult<()>) -> bool {
    matches!(contact, Ok(()) | Err(RedisError::Busy))
}

impl<T> Observed<T> {
    pub fn info(&self) -> Option<&T> {
        self.last.as_ref().map(|answer| &answer.info)
    }

    /// Records how a probe went, and returns its answer, if it has one.
    fn note_contact(&mut self, result: ProbeResult<T>) -> Option<(T, Duration)> {
        self.contact = result.as_ref().map(drop).map_err(RedisError::clone);
        result.ok()
    }

    /// Returns the last answer, unless a probe has failed since.
    pub fn current(&self) -> Option<&ProbeAnswer<T>> {
        self.last.as_ref().filter(|_| self.contact.is_ok())
    }
}

impl Observations {
    pub fn new(backends: &[Endpoint], sentinels: &[Endpoint]) -> Self {
        let mut observations = Self::default();
        observations.list(backends, sentinels);
        observations
    }

    pub fn list(&mut self, backends: &[Endpoint], sentinels: &[Endpoint]) {
        self.listed_backends = backends.iter().cloned().collect();
        self.listed_sentinels = sentinels.iter().cloned().collect();
    }

    /// Returns whether the server changed in a way that the others may have a view on.
    pub fn record_server(
        &mut self,
        address: SocketAddr,
        result: ProbeResult<ServerInfo>,
        now: Instant,
    ) -> bool {
        let Some(server) = self.servers.get_mut(&address) else { return false };
        let Some((mut info, latency)) = server.note_contact(result) else { return false };
        let earlier = server.last.take().filter(|earlier| earlier.info.run_id == info.run_id);
        let changed = earlier.as_ref().is_none_or(|earlier| earlier.info.role != info.role);
        info.was_replica |= earlier.as_ref().is_some_and(|earlier| earlier.info.was_replica);
        if info.claims_master() && info.usage.writes.is_none() {
            // A new connection has yet to check.
            info.usage.writes = earlier.as_ref().and_then(|earlier| earlier.info.usage.writes);
        }
        let known_since = earlier.map_or(now, |earlier| earlier.known_since);
        server.last = Some(ProbeAnswer { info, at: now, latency, known_since });
        changed
    }

    /// Returns whether the Sentinel changed its mind about the master.
    pub fn record_sentinel(
        &mut self,
        address: SocketAddr,
        result: ProbeResult<SentinelView>,
        now: Instant,
    ) -> bool {
        let Some(sentinel) = self.sentinels.get_mut(&address) else { return false };
        let Some((info, latency)) = sentinel.note_contact(result) else { return false };
        let changed = sentinel.info().is_none_or(|earlier| !routes_alike(earlier, &info));
        sentinel.last = Some(ProbeAnswer { info, at: now, latency, known_since: now });
        changed
    }

    pub fn record_lookup(&mut self, name: &Endpoint, result: Result<Vec<SocketAddr>, String>) {
        match (self.lookups.get_mut(name), result) {
            (None, _) => {}
            (Some(lookup), Ok(addresses)) => *lookup = DnsLookup { addresses, error: None },
            (Some(lookup), Err(error)) => lookup.error = Some(error),
        }
    }

    /// Makes the three maps hold exactly what should be watched now. The master is watched even
    /// if its name stops listing it, since routing must not depend on DNS.
    pub fn update_watch_list(&mut self, master: Option<SocketAddr>) {
        self.learn_from_sentinels();
        let backends = self.listed_backends.iter().chain(&self.learned_backends);
        let sentinels = self.listed_sentinels.iter().chain(&self.learned_sentinels);
        let names = backends.clone().chain(sentinels.clone()).filter(|it| matches!(it, Endpoint::Name(..)));
        keep_exactly(&mut self.lookups, names.cloned());
        // Sentinels never forget a dead replica, so those that matter go before the cap can apply.
        let chosen = self.sentinels.values().filter_map(Observed::current).flat_map(|answer| {
            let promoted = answer.info.servers().filter(|member| member.promoted);
            promoted.map(|member| &member.address).chain([&answer.info.master])
        });
        let addresses = chosen.chain(backends).flat_map(|name| self.addresses(name));
        let servers: Vec<_> = master.into_iter().chain(addresses.copied()).collect();
        let sentinels: Vec<_> = sentinels.flat_map(|name| self.addresses(name)).copied().collect();
        keep_exactly(&mut self.servers, servers);
        keep_exactly(&mut self.sentinels, sentinels);
    }

    pub fn addresses<'a>(&'a self, endpoint: &'a Endpoint) -> &'a [SocketAddr] {
        match endpoint {
            Endpoint::Address(address) => std::slice::from_ref(address),
            name => self.lookups.get(name).map_or(&[], |lookup| &lookup.addresses),
        }
    }

    /// Returns the DNS names that lead to each address. Those that the user wrote come first.
    pub fn names(&self) -> impl Iterator<Item = (SocketAddr, &str)> {
        let listed = self.listed_backends.iter().chain(&self.listed_sentinels);
        let names = listed.chain(self.lookups.keys()).filter_map(|endpoint| match endpoint {
            Endpoint::Name(host, _) => Some(self.addresses(endpoint).iter().map(|at| (*at, host.as_str()))),
            Endpoint::Address(_) => None,
        });
        names.flatten()
    }

    /// Returns how the latest probe of each server and Sentinel went.
    pub fn contacts(&self) -> impl Iterator<Item = (&SocketAddr, &RedisResult<()>)> {
        let servers = self.servers.iter().map(|(address, seen)| (address, &seen.contact));
        servers.chain(self.sentinels.iter().map(|(address, seen)| (address, &seen.contact)))
    }

    /// Returns what each Sentinel last said, whether or not it answers now.
    pub fn sentinel_views(&self) -> impl Iterator<Item = &SentinelView> {
        self.sentinels.values().filter_map(Observed::info)
    }

    pub fn watches(&self, address: &SocketAddr) -> bool {
        self.servers.contains_key(address) || self.sentinels.contains_key(address)
    }

    /// Returns how many Sentinels a majority is counted over, reachable or not.
    pub fn sentinel_count(&self) -> usize {
        let seen = self.sentinel_views().map(|info| &info.id).collect::<BTreeSet<_>>().len();
        let most_peers = self.sentinel_views().map(|info| info.peers.len() + 1).max();
        let known_to_peers = most_peers.filter(|_| !self.has_complete_list());
        self.listed_sentinels.len().max(seen).max(known_to_peers.unwrap_or(0))
    }

    /// Whether every name and server has given an answer of some kind.
    pub fn is_complete(&self) -> bool {
        self.lookups.values().all(|lookup| *lookup != DnsLookup::default())
            && self
                .contacts()
                .all(|(_, contact)| !matches!(contact, Err(RedisError::Closed | RedisError::Silent)))
    }

    /// Sentinels never forget a dead peer, so their own count can put a majority out of reach.
    /// A full list from the user is the better one to count over.
    fn has_complete_list(&self) -> bool {
        let addresses = self.listed_sentinels.iter().flat_map(|endpoint| self.addresses(endpoint));
        let seen: BTreeSet<_> =
            addresses.filter_map(|address| Some(&self.sentinels.get(address)?.info()?.id)).collect();
        self.listed_sentinels.len().max(seen.len()) >= COMPLETE_SENTINEL_LIST
    }

    fn learn_from_sentinels(&mut self) {
        let reports: Vec<_> =
            self.sentinels.iter().filter_map(|(at, seen)| Some((at, &seen.current()?.info))).collect();
        if reports.is_empty() {
            return;
        }
        self.learned_backends = reports
            .iter()
            .flat_map(|(_, info)| info.servers().map(|member| &member.address).chain([&info.master]))
            .cloned()
            .collect();
        let members = reports.iter().flat_map(|(_, info)| info.servers());
        self.announced.extend(members.filter_map(|it| Some((it.address.clone(), it.run_id.clone()?))));
        self.announced.retain(|endpoint, _| self.learned_backends.contains(endpoint));
        let complete = self.has_complete_list();
        // A Sentinel does not list itself, and the last one alive must not be forgotten for that.
        let is_alive = |it: &&Endpoint| reports.iter().any(|(at, _)| self.addresses(it).contains(at));
        let alive = self.learned_sentinels.iter().filter(is_alive);
        let peers = reports.iter().flat_map(|(_, info)| &info.peers).map(|peer| &peer.address);
        self.learned_sentinels = peers.chain(alive).filter(|_| !complete).cloned().collect();
    }
}

/// Adds and removes entries so that the map has these keys. Earlier keys win when there are too many.
fn keep_exactly<K: Ord, V: Default>(map: &mut BTreeMap<K, V>, keys: impl IntoIterator<Item = K>) {
    let mut old = std::mem::take(map);
    for key in keys {
        if map.len() < MAX_SERVERS && !map.contains_key(&key) {
            let value = old.remove(&key).unwrap_or_default();
            map.insert(key, value);
        }
    }
}

/// Whether two views differ only in what routing ignores, such as the timers that change with every answer.
fn routes_alike(one: &SentinelView, other: &SentinelView) -> bool {
    fn members(view: &SentinelView) -> impl Iterator<Item = (&Endpoint, Option<&RunId>, bool)> {
        view.servers().chain(&view.peers).map(|it| (&it.address, it.run_id.as_ref(), it.promoted))
    }
    (&one.id, &one.master, one.down_after) == (&other.id, &other.master, other.down_after)
        && one.assess_master() == other.assess_master()
        && members(one).eq(members(other))
}
