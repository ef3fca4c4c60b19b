//! Groups the observations of one moment by process instead of by address, and counts the Sentinels' votes.
//!
//! One server can have several addresses: IPv4 and IPv6, or the one we were given and the one it
//! announces. It must count once, as a claimant and as a voter.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::info::ServerInfo;
use rolecall_redis::quorum;
use rolecall_redis::run_id::RunId;
use rolecall_redis::sentinel::{SentinelEntry, SentinelView};

use super::observations::{Observations, Observed, ProbeAnswer, is_alive};
use crate::routing::ServerRef;

/// This stands in for down-after where no Sentinel gives one.
const DEFAULT_DOWN_AFTER: Duration = Duration::from_secs(5);

pub struct TopologyView<'a> {
    pub observations: &'a Observations,
    pub now: Instant,
    /// This has every process that has ever answered, at the address where its latest probe went best.
    pub servers: Vec<KnownServer<'a>>,
    /// These are the Sentinels that answer now.
    pub voters: Vec<&'a ProbeAnswer<SentinelView>>,
    pub sentinel_count: usize,
    pub down_after: Duration,
}

#[derive(Clone, Copy)]
pub struct KnownServer<'a> {
    pub address: SocketAddr,
    pub contact: &'a RedisResult<()>,
    pub info: &'a ServerInfo,
    pub asked_at: Instant,
    pub answered_at: Instant,
    pub known_since: Instant,
}

impl KnownServer<'_> {
    pub fn is(&self, run_id: &RunId) -> bool {
        self.info.run_id == *run_id
    }

    /// Whether it last said `role:master`, and is not known to be dead.
    pub fn claims(&self) -> bool {
        self.info.claims_master() && *self.contact != Err(RedisError::Refused)
    }

    pub fn is_alive(&self) -> bool {
        is_alive(self.contact)
    }

    pub fn is_unheard(&self) -> bool {
        matches!(self.contact, Err(RedisError::Silent | RedisError::Closed))
    }

    pub fn target(&self) -> ServerRef {
        ServerRef { address: self.address, run_id: self.info.run_id.clone() }
    }
}

impl<'a> TopologyView<'a> {
    pub fn new(observations: &'a Observations, now: Instant) -> Self {
        let mut servers: Vec<_> = (observations.servers.iter())
            .filter_map(|(address, Observed { contact, last })| {
                let answer = last.as_ref()?;
                let ProbeAnswer { ref info, at: answered_at, known_since, .. } = *answer;
                let asked_at = answer.asked_at()?;
                Some(KnownServer { address: *address, contact, info, asked_at, answered_at, known_since })
            })
            .collect();
        // The address breaks ties, so that the route does not swing between two that both work.
        servers.sort_by_key(|server| (&server.info.run_id, server.contact, server.address));
        servers.dedup_by_key(|server| &server.info.run_id);
        servers.sort_by_key(|server| (server.contact, server.address));

        let mut voters: Vec<_> = observations.sentinels.values().filter_map(Observed::current).collect();
        voters.sort_by_key(|voter| &voter.info.id);
        voters.dedup_by_key(|voter| &voter.info.id);

        let down_after =
            observations.sentinel_views().map(|info| info.down_after).min().unwrap_or(DEFAULT_DOWN_AFTER);
        Self { observations, now, servers, voters, sentinel_count: observations.sentinel_count(), down_after }
    }

    pub fn has_sentinels(&self) -> bool {
        self.sentinel_count > 0
    }

    pub fn majority(&self) -> usize {
        quorum::majority(self.sentinel_count)
    }

    pub fn claimants(&self) -> impl Iterator<Item = KnownServer<'a>> {
        self.servers.iter().copied().filter(KnownServer::claims)
    }

    pub fn others(&self, server: KnownServer<'a>) -> impl Iterator<Item = KnownServer<'a>> {
        self.servers.iter().copied().filter(move |other| !other.is(&server.info.run_id))
    }

    /// Whether it is alive, or was within down-after.
    pub fn is_recent(&self, server: KnownServer<'_>) -> bool {
        server.is_alive() || self.now.duration_since(server.answered_at) < self.down_after
    }

    pub fn votes_for(&self, server: KnownServer<'a>) -> impl Iterator<Item = &'a ProbeAnswer<SentinelView>> {
        self.voters.iter().copied().filter(move |voter| match voter.info.named_server() {
            Some(member) => self.is_member(member, server),
            None => self.is_at(&voter.info.master, server),
        })
    }

    /// Returns the address that a majority names, whatever we know of it.
    pub fn majority_choice(&self) -> Option<&'a Endpoint> {
        let votes =
            |endpoint: &Endpoint| self.voters.iter().filter(|voter| voter.info.master == *endpoint).count();
        self.voters.iter().map(|voter| &voter.info.master).find(|master| votes(master) >= self.majority())
    }

    pub fn is_flagged_promoted(&self, server: KnownServer<'_>) -> bool {
        let mut members = self.voters.iter().flat_map(|voter| voter.info.servers());
        members.any(|member| member.promoted && self.is_member(member, server))
    }

    /// Whether a Sentinel names this server's address, but knew another process there.
    pub fn is_new_to_sentinel(&self, server: KnownServer<'a>) -> bool {
        self.votes_for(server)
            .filter_map(|voter| voter.info.named_server()?.run_id.as_ref())
            .any(|known| !server.is(known))
    }

    /// Whether every other server that could be promoted last said that it follows `master`, and its word counts.
    pub fn all_follow(&self, master: KnownServer<'a>, counts: impl Fn(KnownServer<'a>) -> bool) -> bool {
        let follows = |server: &KnownServer<'a>| counts(*server) && server.info.follows(master.info);

        let accounted_for = |member: &SentinelEntry| {
            self.is_member(member, master)
                || self.servers.iter().any(|server| follows(server) && self.is_member(member, *server))
        };
        self.others(master).filter(|server| server.info.was_replica).all(|server| follows(&server))
            && self.observations.sentinel_views().flat_map(SentinelView::servers).all(accounted_for)
    }

    /// The run id finds a server whose announced address is not the one we reach it at.
    pub fn is_member(&self, member: &SentinelEntry, server: KnownServer<'_>) -> bool {
        let is_out_of_reach = || self.servers.iter().all(|server| !self.is_at(&member.address, *server));
        let remembered = || self.observations.announced.get(&member.address).filter(|_| is_out_of_reach());
        member.run_id.as_ref().or_else(remembered).is_some_and(|run_id| server.is(run_id))
            || self.is_at(&member.address, server)
    }

    fn is_at(&self, endpoint: &Endpoint, server: KnownServer<'_>) -> bool {
        let addresses = self.observations.addresses(endpoint).iter();
        addresses
            .filter_map(|address| self.observations.servers.get(address)?.info())
            .any(|info| server.is(&info.run_id))
    }
}
