//! Decides which server is master, or why none is. It is pure, since the view carries the time.
//!
//! With Sentinels, the first of these that applies gives the master.
//!
//! | Reason | The server |
//! |---|---|
//! | `Promoted` | is flagged as promoted by a Sentinel, and continues the old master's history |
//! | `Majority` | is named by a majority of the Sentinels |
//! | `RecentlyConfirmed` | is the current master, and a majority named it less than down-after ago |
//! | `ReplicasFollow` | was the last master, and every replica follows it, so nobody else has been promoted |
//!
//! The first rule gains about a second in a failover. The last two make a proxy stop when it is cut off together with
//! the master, and go on when it has lost only the Sentinels.
//!
//! Without Sentinels, the current master stays until one of its replicas is promoted. Otherwise exactly one credible
//! server must claim the role.
//!
//! Either way, `lineage` can disqualify that server. Two last checks then keep it from getting new commands while a
//! failover may have gone unseen: `after_a_partition` and `after_an_outage`.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::RedisError;
use rolecall_redis::info::ServerInfo;

use super::lineage::{self, Disqualification};
use super::outage::MasterOutage;
use super::view::{KnownServer, TopologyView};
use crate::routing::MasterHealth;

/// Trust in an unconfirmed master ends this much before down-after, since acting on that takes time too.
const TRUST_MARGIN: Duration = Duration::from_millis(200);
/// After a partition, links come back one by one. The last is given this long.
const LAST_LINK_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct MasterSelector {
    last: Option<LastMaster>,
    /// This is set once no majority of the Sentinels can be heard, since a failover may then go unseen.
    partition: Option<Partition>,
    outage: Option<MasterOutage>,
}

#[derive(Default)]
struct Partition {
    heard_again_at: Option<Instant>,
}

struct LastMaster {
    address: SocketAddr,
    info: ServerInfo,
    current: bool,
    confirmed_at: Instant,
    /// The proxy follows it on one Sentinel's word, before a majority has caught up.
    provisional: bool,
}

pub type MasterSelection<'a> = Result<(KnownServer<'a>, MasterReason), NoMasterReason>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum MasterReason {
    #[strum(to_string = "{votes} of {of} Sentinels name it")]
    Majority { votes: usize, of: usize },
    #[strum(to_string = "a Sentinel promoted it, and it continues the old master's history")]
    Promoted,
    #[strum(to_string = "Sentinel confirmed it within down-after")]
    RecentlyConfirmed,
    #[strum(to_string = "no majority of Sentinels confirms it, but every replica follows it")]
    ReplicasFollow,
    /// The master keeps its connections, but gets no new commands until that replica answers.
    #[strum(to_string = "a failover may have gone unseen; waiting to hear from {0}")]
    Awaiting(SocketAddr),
    /// The master keeps its connections, but gets no new commands until the Sentinels hear it again.
    #[strum(to_string = "it answers, but the Sentinels may yet replace it; waiting until they hear it")]
    Missed,
    #[strum(to_string = "it is the only credible node that says role:master")]
    OnlyClaimant,
    #[strum(to_string = "it was promoted from the history of the other node that says role:master")]
    Descendant,
    #[strum(to_string = "it was master first, and no other claimant was promoted from its history")]
    Current,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoMasterReason {
    #[error("the first probes are under way")]
    Starting,
    #[error("no backend gives a usable answer")]
    NothingAnswers,
    #[error("no backend that answers says role:master")]
    NoClaimant,
    #[error(
        "{0} and {1} both say role:master and neither was promoted from the other; demote one with REPLICAOF"
    )]
    ConflictingMasters(SocketAddr, SocketAddr),
    #[error("{0} says role:master but {1}")]
    Disqualified(SocketAddr, Disqualification),
    #[error("no majority of the {of} Sentinels names one master; {answering} of them answer")]
    NoMajority { answering: usize, of: usize },
    #[error("the Sentinels name {0}, which gives no usable answer")]
    NamedIsUnreachable(Endpoint),
    #[error("the Sentinels name {0}, which says it is a replica")]
    NamedIsReplica(SocketAddr),
    #[error("a Sentinel is promoting {0}; waiting for a majority to name it")]
    Promoting(SocketAddr),
    #[error("the Sentinels answer again; waiting to hear whether they promoted {0}")]
    Unheard(SocketAddr),
    #[error("{0} is still master, but the Sentinels may yet replace it; waiting until they hear it")]
    Missed(SocketAddr),
}

pub fn health(view: &TopologyView<'_>, master: KnownServer<'_>, reason: MasterReason) -> MasterHealth {
    match master.contact {
        Err(RedisError::Busy) if view.has_sentinels() => MasterHealth::Busy,
        _ if matches!(reason, MasterReason::Awaiting(_) | MasterReason::Missed) => MasterHealth::Unconfirmed,
        _ if master.info.loading => MasterHealth::Suspect,
        Ok(()) | Err(RedisError::Busy) => MasterHealth::Serving,
        Err(RedisError::Silent) => MasterHealth::Suspect,
        Err(_) => MasterHealth::Unverified,
    }
}

impl MasterSelector {
    pub fn decide<'a>(&mut self, view: &TopologyView<'a>) -> MasterSelection<'a> {
        let choice = if view.has_sentinels() { self.by_sentinels(view) } else { self.by_claims(view) };
        let choice = self.after_a_partition(view, choice);
        let choice = self.after_an_outage(view, choice);
        self.remember(view, &choice);
        choice
    }

    pub fn current_address(&self) -> Option<SocketAddr> {
        self.last.as_ref().filter(|last_master| last_master.current).map(|last_master| last_master.address)
    }

    fn by_sentinels<'a>(&self, view: &TopologyView<'a>) -> MasterSelection<'a> {
        let (votes, of) = (|server| view.votes_for(server).count(), view.sentinel_count);
        let named = view.servers.iter().copied().find(|server| votes(*server) >= view.majority());
        let promoted = view.claimants().find(|server| {
            view.is_flagged_promoted(*server)
                && votes(*server) < view.majority()
                && lineage::descendant(view, *server).is_none()
        });
        if let Some(server) = promoted.filter(|server| self.is_available(*server)) {
            self.check_lineage(view, server)?;
            let inherits = self.is_current(server)
                || (self.last.iter().map(|last_master| &last_master.info))
                    .chain(view.others(server).map(|other| other.info))
                    .any(|other| server.info.descends_from(&other.history));
            // Even without the shortcut, whoever the majority still names is on the way out.
            return if inherits {
                Ok((server, MasterReason::Promoted))
            } else {
                Err(NoMasterReason::Promoting(server.address))
            };
        }
        let refusal = match (named, view.majority_choice()) {
            (Some(server), _) => match self.check_named(view, server) {
                Ok(()) => return Ok((server, MasterReason::Majority { votes: votes(server), of })),
                Err(no_master) => Some(no_master),
            },
            (None, Some(endpoint)) => Some(NoMasterReason::NamedIsUnreachable(endpoint.clone())),
            (None, None) => None,
        };
        let no_majority = NoMasterReason::NoMajority { answering: view.voters.len(), of };
        let server = view
            .claimants()
            .find(|server| self.last_if_it_is(*server).is_some() && self.is_available(*server));
        let Some((last_master, server)) = self.last.as_ref().zip(server) else {
            return Err(refusal.unwrap_or(no_majority));
        };
        let trust = view.down_after - TRUST_MARGIN.min(view.down_after / 5);
        let recently_confirmed =
            last_master.continues_in(server) && view.now.duration_since(last_master.confirmed_at) < trust;
        if let Some(refusal) = refusal.filter(|_| !(last_master.provisional && recently_confirmed)) {
            return Err(refusal);
        }
        self.check_lineage(view, server)?;
        if recently_confirmed {
            return Ok((server, MasterReason::RecentlyConfirmed));
        }
        // A replica that stalls for a moment, as in a fork, must not cost the clients their connections.
        let is_late = |other: KnownServer<'_>| {
            last_master.current && other.is_unheard() && view.now.duration_since(other.answered_at) < trust
        };
        if !view.all_follow(server, |other| other.is_alive() || is_late(other)) {
            return Err(no_majority);
        }
        let late = view.others(server).find(|other| is_late(*other));
        Ok((server, late.map_or(MasterReason::ReplicasFollow, |other| MasterReason::Awaiting(other.address))))
    }

    fn by_claims<'a>(&self, view: &TopologyView<'a>) -> MasterSelection<'a> {
        let credible: Vec<_> =
            view.claimants().filter(|server| self.check_lineage(view, *server).is_ok()).collect();
        let recent: Vec<_> = credible.iter().copied().filter(|server| view.is_recent(*server)).collect();
        let current = credible.iter().copied().find(|server| self.is_current(*server));
        match (current, recent.as_slice()) {
            (Some(server), _) if credible.len() == 1 => Ok((server, sole_claimant_reason(view, server))),
            // A silent master keeps its connections until one of its replicas is promoted.
            (Some(server), _) => Ok((server, MasterReason::Current)),
            (_, [server]) if server.is_alive() => Ok((*server, sole_claimant_reason(view, *server))),
            (_, [first, second, ..]) => {
                Err(NoMasterReason::ConflictingMasters(first.address, second.address))
            }
            _ => {
                view.claimants()
                    .filter(|server| server.is_alive())
                    .try_for_each(|server| self.check_lineage(view, server))?;
                let any_alive = view.servers.iter().any(|server| server.is_alive());
                Err(if any_alive { NoMasterReason::NoClaimant } else { NoMasterReason::NothingAnswers })
            }
        }
    }

    /// A majority names the old master until a failover is nearly over. Only the promoted replica would say so.
    fn after_a_partition<'a>(
        &mut self,
        view: &TopologyView<'a>,
        choice: MasterSelection<'a>,
    ) -> MasterSelection<'a> {
        let server = match choice {
            Ok((_, MasterReason::Awaiting(_))) | Err(NoMasterReason::NoMajority { .. }) => {
                // A majority that comes and goes must not make the wait endless.
                let partition = self.partition.get_or_insert_default();
                partition.heard_again_at.take_if(|at| view.now > *at + view.down_after);
                return choice;
            }
            Ok((server, _)) => server,
            Err(_) => return choice,
        };
        let Some(partition) = &mut self.partition else { return choice };
        let is_early = view.now < *partition.heard_again_at.get_or_insert(view.now) + LAST_LINK_WAIT;
        let returns = self.last_if_it_is(server).is_some();
        match view.others(server).find(KnownServer::is_unheard).filter(|_| returns && is_early) {
            Some(other) if self.is_current(server) => Ok((server, MasterReason::Awaiting(other.address))),
            Some(other) => Err(NoMasterReason::Unheard(other.address)),
            None => {
                self.partition = None;
                choice
            }
        }
    }

    fn after_an_outage<'a>(
        &mut self,
        view: &TopologyView<'a>,
        choice: MasterSelection<'a>,
    ) -> MasterSelection<'a> {
        let must_wait = match choice {
            // A master that a script keeps busy is still absent, since Sentinel takes BUSY for silence.
            Ok((server, MasterReason::Majority { .. })) if server.contact.is_ok() => {
                self.outage.take_if(|outage| !outage.holds_despite_majority(view, server));
                self.outage.is_some()
            }
            _ => {
                let master =
                    self.last.as_ref().filter(|last| !last.provisional).map(|last| &last.info.run_id);
                self.outage.take_if(|outage| Some(&outage.of) != master);
                let Some(master) = master else { return choice };
                let outage = self.outage.get_or_insert_with(|| MasterOutage::begin(master.clone(), view.now));
                outage.update(view);
                match choice {
                    Ok((_, MasterReason::ReplicasFollow)) => outage.holds_despite_replicas(view.now),
                    // This is all that shows of a script once the probe has had to connect again.
                    Ok((server, MasterReason::Majority { .. }))
                        if *server.contact == Err(RedisError::Closed) =>
                    {
                        outage.may_end_in_failover(view, server, view.now)
                    }
                    _ => false,
                }
            }
        };
        match choice {
            Ok((server, _)) if must_wait && self.is_current(server) => Ok((server, MasterReason::Missed)),
            Ok((server, _)) if must_wait => Err(NoMasterReason::Missed(server.address)),
            _ => choice,
        }
    }

    fn check_named(&self, view: &TopologyView<'_>, server: KnownServer<'_>) -> Result<(), NoMasterReason> {
        if !self.is_available(server) {
            return Err(NoMasterReason::NamedIsUnreachable(Endpoint::Address(server.address)));
        }
        if !server.info.claims_master() {
            return Err(NoMasterReason::NamedIsReplica(server.address));
        }
        self.check_lineage(view, server)
    }

    fn check_lineage(&self, view: &TopologyView<'_>, server: KnownServer<'_>) -> Result<(), NoMasterReason> {
        let last_master = self.last.as_ref().map(|last| (last.address, &last.info));
        let disqualification = lineage::disqualification(view, server, last_master);
        disqualification.map_or(Ok(()), |why| Err(NoMasterReason::Disqualified(server.address, why)))
    }

    /// A server must answer in order to become master. The current master stays until it is known to be dead.
    fn is_available(&self, server: KnownServer<'_>) -> bool {
        server.is_alive() || (self.is_current(server) && *server.contact != Err(RedisError::Refused))
    }

    fn is_current(&self, server: KnownServer<'_>) -> bool {
        self.last_if_it_is(server).is_some_and(|last_master| last_master.current)
    }

    fn last_if_it_is(&self, server: KnownServer<'_>) -> Option<&LastMaster> {
        self.last.as_ref().filter(|last_master| server.is(&last_master.info.run_id))
    }

    fn remember(&mut self, view: &TopologyView<'_>, choice: &MasterSelection<'_>) {
        let Ok((server, reason)) = choice else {
            self.last.iter_mut().for_each(|last_master| last_master.current = false);
            return;
        };
        let earlier = self.last_if_it_is(*server);
        let (confirmed_at, provisional) = match (reason, earlier) {
            (MasterReason::Majority { .. }, _) => {
                (view.votes_for(*server).map(|voter| voter.at).min().unwrap_or(view.now), false)
            }
            (MasterReason::Promoted, _) => (view.now, true),
            (_, Some(last_master)) => (last_master.confirmed_at, last_master.provisional),
            (_, None) => (view.now, false),
        };
        let (address, info) = (server.address, server.info.clone());
        self.last = Some(LastMaster { address, info, current: true, confirmed_at, provisional });
    }
}

impl LastMaster {
    /// Between two probes a server can step down and be promoted again, which forks its history.
    fn continues_in(&self, server: KnownServer<'_>) -> bool {
        self.current && (server.info.history.id == self.info.history.id || server.info.fork.is_none())
    }
}

fn sole_claimant_reason(view: &TopologyView<'_>, server: KnownServer<'_>) -> MasterReason {
    let has_ancestor = view.claimants().any(|other| server.info.descends_from(&other.info.history));
    if has_ancestor { MasterReason::Descendant } else { MasterReason::OnlyClaimant }
}
