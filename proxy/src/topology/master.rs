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
//! Without Sentinels, the current master stays until one of its replicas is promoted. Otherwise exactly one credible
//! server must claim the role.
//!
//! Either way, `lineage` can disqualify that server. Two last checks then keep it from getting new commands while a
//! failover may have gone unseen: `after_a_partition` and `after_an_outage`.

use std::fmt;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::RedisError;
use rolecall_redis::info::{Role, ServerInfo};

use super::lineage::{self, Objection};
use super::outage::Absence;
use super::view::{Node, View};
use crate::routing::MasterHealth;

/// Trust in an unconfirmed master ends this much before down-after, since acting on that takes time too.
const MARGIN: Duration = Duration::from_millis(200);
/// After a partition, links come back one by one. The last is given this long.
const LAST_LINK: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Election {
    last: Option<Term>,
    /// This is set once no majority of the Sentinels can be heard, since a failover may then go unseen.
    cut_off: Option<CutOff>,
    absence: Option<Absence>,
}

#[derive(Default)]
struct CutOff {
    heard_again_at: Option<Instant>,
}

struct Term {
    address: SocketAddr,
    info: ServerInfo,
    sitting: bool,
    confirmed_at: Instant,
    /// The proxy follows it on one Sentinel's word, before a majority has caught up.
    provisional: bool,
}

pub type Verdict<'a> = Result<(Node<'a>, Basis), Vacancy>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    Majority {
        votes: usize,
        of: usize,
    },
    Promoted,
    RecentlyConfirmed,
    ReplicasFollow,
    /// The master keeps its connections, but gets no new commands until that replica answers.
    Awaiting(SocketAddr),
    /// The master keeps its connections, but gets no new commands until the Sentinels hear it again.
    Missed,
    OnlyClaimant,
    Descendant,
    Sitting,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Vacancy {
    Starting,
    NothingAnswers,
    NoClaimant,
    Rivals(SocketAddr, SocketAddr),
    Barred(SocketAddr, Objection),
    NoMajority { answering: usize, of: usize },
    NamedIsAway(Endpoint),
    NamedIsReplica(SocketAddr),
    Promoting(SocketAddr),
    Unheard(SocketAddr),
    Missed(SocketAddr),
}

pub fn health(view: &View<'_>, master: Node<'_>, basis: Basis) -> MasterHealth {
    match master.contact {
        Err(RedisError::Busy) if view.has_sentinels() => MasterHealth::Busy,
        _ if matches!(basis, Basis::Awaiting(_) | Basis::Missed) => MasterHealth::Unconfirmed,
        _ if master.info.loading => MasterHealth::Suspect,
        Ok(()) | Err(RedisError::Busy) => MasterHealth::Serving,
        Err(RedisError::Silent) => MasterHealth::Suspect,
        Err(_) => MasterHealth::Unverified,
    }
}

impl Election {
    pub fn decide<'a>(&mut self, view: &View<'a>) -> Verdict<'a> {
        let verdict = if view.has_sentinels() { self.by_sentinels(view) } else { self.by_claims(view) };
        let verdict = self.after_a_partition(view, verdict);
        let verdict = self.after_an_absence(view, verdict);
        self.remember(view, &verdict);
        verdict
    }

    pub fn sitting_address(&self) -> Option<SocketAddr> {
        self.sitting().map(|term| term.address)
    }

    fn by_sentinels<'a>(&self, view: &View<'a>) -> Verdict<'a> {
        let votes = |node| view.votes_for(node).count();
        let named = view.nodes.iter().copied().find(|node| votes(*node) >= view.majority());
        let promoted = view.claimants().find(|node| {
            view.is_flagged_promoted(*node)
                && votes(*node) < view.majority()
                && lineage::descendant(view, *node).is_none()
        });
        if let Some(node) = promoted.filter(|node| self.is_available(*node)) {
            self.vet(view, node)?;
            let inherits = self.is_sitting(node)
                || (self.last.iter().map(|term| &term.info))
                    .chain(view.others(node).map(|other| other.info))
                    .any(|other| node.info.descends_from(&other.history));
            // Even without the shortcut, whoever the majority still names is on the way out.
            return if inherits {
                Ok((node, Basis::Promoted))
            } else {
                Err(Vacancy::Promoting(node.address))
            };
        }
        let refusal = match (named, view.majority_choice()) {
            (Some(node), _) => match self.vet_named(view, node) {
                Ok(()) => return Ok((node, Basis::Majority { votes: votes(node), of: view.sentinel_count })),
                Err(vacancy) => Some(vacancy),
            },
            (None, Some((endpoint, _))) => Some(Vacancy::NamedIsAway(endpoint.clone())),
            (None, None) => None,
        };
        let no_majority = Vacancy::NoMajority { answering: view.voters.len(), of: view.sentinel_count };
        let last = self.last.as_ref().and_then(|term| {
            let node =
                view.claimants().find(|node| node.is(&term.info.run_id) && self.is_available(*node))?;
            Some((term, node))
        });
        let Some((term, node)) = last else {
            return Err(refusal.unwrap_or(no_majority));
        };
        let trust = view.down_after - MARGIN.min(view.down_after / 5);
        let recently_confirmed = term.goes_on_in(node) && view.now.duration_since(term.confirmed_at) < trust;
        if let Some(refusal) = refusal.filter(|_| !(term.provisional && recently_confirmed)) {
            return Err(refusal);
        }
        self.vet(view, node)?;
        if recently_confirmed {
            return Ok((node, Basis::RecentlyConfirmed));
        }
        // A replica that stalls for a moment, as in a fork, must not cost the clients their connections.
        let is_late = |other: Node<'_>| {
            term.sitting && other.is_unheard() && view.now.duration_since(other.answered_at) < trust
        };
        if !view.all_follow(node, |other| other.is_alive() || is_late(other)) {
            return Err(no_majority);
        }
        let late = view.others(node).find(|other| is_late(*other));
        Ok((node, late.map_or(Basis::ReplicasFollow, |other| Basis::Awaiting(other.address))))
    }

    fn by_claims<'a>(&self, view: &View<'a>) -> Verdict<'a> {
        let credible: Vec<_> = view.claimants().filter(|node| self.vet(view, *node).is_ok()).collect();
        let recent: Vec<_> = credible.iter().copied().filter(|node| view.is_recent(*node)).collect();
        let sitting = credible.iter().copied().find(|node| self.is_sitting(*node));
        match (sitting, recent.as_slice()) {
            (Some(node), _) if credible.len() == 1 => Ok((node, sole_basis(view, node))),
            // A silent master keeps its connections until one of its replicas is promoted.
            (Some(node), _) => Ok((node, Basis::Sitting)),
            (_, [node]) if node.is_alive() => Ok((*node, sole_basis(view, *node))),
            (_, [first, second, ..]) => Err(Vacancy::Rivals(first.address, second.address)),
            _ => {
                view.claimants().filter(|node| node.is_alive()).try_for_each(|node| self.vet(view, node))?;
                let any_alive = view.nodes.iter().any(|node| node.is_alive());
                Err(if any_alive { Vacancy::NoClaimant } else { Vacancy::NothingAnswers })
            }
        }
    }

    /// A majority names the old master until a failover is nearly over. Only the promoted replica would say so.
    fn after_a_partition<'a>(&mut self, view: &View<'a>, verdict: Verdict<'a>) -> Verdict<'a> {
        let node = match verdict {
            Ok((_, Basis::Awaiting(_))) | Err(Vacancy::NoMajority { .. }) => {
                // A majority that comes and goes must not make the wait endless.
                self.cut_off
                    .get_or_insert_default()
                    .heard_again_at
                    .take_if(|at| view.now > *at + view.down_after);
                return verdict;
            }
            Ok((node, _)) => node,
            Err(_) => return verdict,
        };
        let Some(cut_off) = &mut self.cut_off else { return verdict };
        let is_early = view.now < *cut_off.heard_again_at.get_or_insert(view.now) + LAST_LINK;
        let returns = self.last.as_ref().is_some_and(|term| node.is(&term.info.run_id));
        match view.others(node).find(Node::is_unheard).filter(|_| returns && is_early) {
            Some(other) if self.is_sitting(node) => Ok((node, Basis::Awaiting(other.address))),
            Some(other) => Err(Vacancy::Unheard(other.address)),
            None => {
                self.cut_off = None;
                verdict
            }
        }
    }

    fn after_an_absence<'a>(&mut self, view: &View<'a>, verdict: Verdict<'a>) -> Verdict<'a> {
        let must_wait = match verdict {
            // A master that a script keeps busy is still absent, since Sentinel takes BUSY for silence.
            Ok((node, Basis::Majority { .. })) if node.contact.is_ok() => {
                self.absence.take_if(|absence| !absence.lingers(view, node));
                self.absence.is_some()
            }
            _ => {
                let master =
                    self.last.as_ref().filter(|term| !term.provisional).map(|term| &term.info.run_id);
                self.absence.take_if(|absence| Some(&absence.of) != master);
                let Some(master) = master else { return verdict };
                let absence = self.absence.get_or_insert_with(|| Absence::begin(master.clone(), view.now));
                absence.go_on(view);
                match verdict {
                    Ok((_, Basis::ReplicasFollow)) => absence.outlasts_the_replicas_word(view.now),
                    // This is all that shows of a script once the probe has had to connect again.
                    Ok((node, Basis::Majority { .. })) if *node.contact == Err(RedisError::Closed) => {
                        absence.endangers(view, node, view.now)
                    }
                    _ => false,
                }
            }
        };
        match verdict {
            Ok((node, _)) if must_wait && self.is_sitting(node) => Ok((node, Basis::Missed)),
            Ok((node, _)) if must_wait => Err(Vacancy::Missed(node.address)),
            _ => verdict,
        }
    }

    fn vet_named<'a>(&self, view: &View<'a>, node: Node<'a>) -> Result<(), Vacancy> {
        if !self.is_available(node) {
            return Err(Vacancy::NamedIsAway(Endpoint::Address(node.address)));
        }
        if node.info.role != Role::Master {
            return Err(Vacancy::NamedIsReplica(node.address));
        }
        self.vet(view, node)
    }

    fn vet<'a>(&self, view: &View<'a>, node: Node<'a>) -> Result<(), Vacancy> {
        match lineage::objection(view, node, self.last.as_ref().map(|term| (term.address, &term.info))) {
            Some(objection) => Err(Vacancy::Barred(node.address, objection)),
            None => Ok(()),
        }
    }

    /// A server must answer in order to become master. The current master stays until it is known to be dead.
    fn is_available(&self, node: Node<'_>) -> bool {
        node.is_alive() || (self.is_sitting(node) && *node.contact != Err(RedisError::Refused))
    }

    fn is_sitting(&self, node: Node<'_>) -> bool {
        self.sitting().is_some_and(|term| node.is(&term.info.run_id))
    }

    fn sitting(&self) -> Option<&Term> {
        self.last.as_ref().filter(|term| term.sitting)
    }

    fn remember<'a>(&mut self, view: &View<'a>, verdict: &Verdict<'a>) {
        let Ok((node, basis)) = verdict else {
            self.last.iter_mut().for_each(|term| term.sitting = false);
            return;
        };
        let earlier = self.last.as_ref().filter(|term| node.is(&term.info.run_id));
        let (confirmed_at, provisional) = match (basis, earlier) {
            (Basis::Majority { .. }, _) => {
                (view.votes_for(*node).map(|voter| voter.at).min().unwrap_or(view.now), false)
            }
            (Basis::Promoted, _) => (view.now, true),
            (_, Some(term)) => (term.confirmed_at, term.provisional),
            (_, None) => (view.now, false),
        };
        self.last = Some(Term {
            address: node.address,
            info: node.info.clone(),
            sitting: true,
            confirmed_at,
            provisional,
        });
    }
}

impl Term {
    /// Between two probes a node can step down and be promoted again, which forks its history.
    fn goes_on_in(&self, node: Node<'_>) -> bool {
        self.sitting && (node.info.history.id == self.info.history.id || node.info.fork.is_none())
    }
}

fn sole_basis<'a>(view: &View<'a>, node: Node<'a>) -> Basis {
    let has_ancestor = view.claimants().any(|other| node.info.descends_from(&other.info.history));
    if has_ancestor { Basis::Descendant } else { Basis::OnlyClaimant }
}

impl fmt::Display for Basis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Majority { votes, of } => return write!(f, "{votes} of {of} Sentinels name it"),
            Self::Promoted => "a Sentinel promoted it, and it continues the old master's history",
            Self::RecentlyConfirmed => "Sentinel confirmed it within down-after",
            Self::ReplicasFollow => "no majority of Sentinels confirms it, but every replica follows it",
            Self::Awaiting(replica) => {
                return write!(f, "a failover may have gone unseen; waiting to hear from {replica}");
            }
            Self::Missed => "it answers, but the Sentinels may yet replace it; waiting until they hear it",
            Self::OnlyClaimant => "it is the only credible node that says role:master",
            Self::Descendant => "it was promoted from the history of the other node that says role:master",
            Self::Sitting => "it was master first, and no other claimant was promoted from its history",
        })
    }
}

impl fmt::Display for Vacancy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Starting => write!(f, "the first probes are under way"),
            Self::NothingAnswers => write!(f, "no backend gives a usable answer"),
            Self::NoClaimant => write!(f, "no backend that answers says role:master"),
            Self::Rivals(first, second) => write!(
                f,
                "{first} and {second} both say role:master and neither was promoted from the other; demote one with REPLICAOF"
            ),
            Self::Barred(address, objection) => write!(f, "{address} says role:master but {objection}"),
            Self::NoMajority { answering, of } => {
                write!(f, "no majority of the {of} Sentinels names one master; {answering} of them answer")
            }
            Self::NamedIsAway(endpoint) => {
                write!(f, "the Sentinels name {endpoint}, which gives no usable answer")
            }
            Self::NamedIsReplica(address) => {
                write!(f, "the Sentinels name {address}, which says it is a replica")
            }
            Self::Promoting(address) => {
                write!(f, "a Sentinel is promoting {address}; waiting for a majority to name it")
            }
            Self::Missed(address) => {
                write!(
                    f,
                    "{address} is still master, but the Sentinels may yet replace it; waiting until they hear it"
                )
            }
            Self::Unheard(address) => {
                write!(f, "the Sentinels answer again; waiting to hear whether they promoted {address}")
            }
        }
    }
}
