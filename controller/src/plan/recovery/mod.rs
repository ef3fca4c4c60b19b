//! Decides what an instance needs, from one snapshot. Pure.
//!
//! Sentinel replaces a dead master. This covers what it cannot: the first start, a cold start, a
//! master that came back as a replica, and members that have lost their place. Each step is safe
//! to repeat, and the next one is decided from a new snapshot.

mod choose;
pub mod during_switchover;
mod repair;
#[cfg(test)]
pub(super) mod test_world;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::time::Duration;

use rolecall_api::stored::external_master::ExternalMaster;
use rolecall_api::stored::master_record::Record;
use rolecall_api::stored::membership::Membership;
use rolecall_redis::info::ServerInfo;
use rolecall_servers::snapshot::{ManagedView, TopologySnapshot};

use super::bootstrap::Wait;

pub struct Situation<'a> {
    pub membership: &'a Membership,
    pub snapshot: &'a TopologySnapshot,
    pub record: &'a Record,
    /// By ordinal: false for a pod that has never had a disk.
    pub may_hold_data: &'a [bool],
    /// Since this controller last saw a master, or else since it began to look.
    pub masterless_for: Duration,
    /// A person's choice. It may be left over from an earlier outage, so it decides only what nothing else can.
    pub chosen: Option<usize>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Plan {
    pub master: Result<usize, Obstacle>,
    /// In order, and none after one that fails.
    pub steps: Vec<Step>,
    /// Each on its own.
    pub upkeep: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Record(Record),
    Promote { node: usize },
    Follow { node: usize, master: usize },
    Forget { sentinel: usize, name: String },
    Monitor { sentinel: usize, master: usize, epoch: u64 },
    Tune { sentinel: usize },
    Reset { sentinel: usize, master: usize, epoch: u64 },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    NoSentinelMajority,
    /// Sentinel is replacing the master, or may be about to.
    FailingOver,
    /// Others see a master that we cannot reach.
    MasterOutOfReach,
    /// Sentinel hears a master at an address that no pod has.
    UnknownMaster(SocketAddr),
    Loading(usize),
    /// They may hold newer data than any that answers.
    Missing(Vec<usize>),
    /// The last master was scaled away, and no node that is left has its data.
    ScaledAway(usize),
    Ambiguous(Vec<usize>),
    TwoMasters(usize, usize),
    Promoting(usize),
    Bootstrap(Wait),
}

pub fn plan(situation: &Situation<'_>) -> Plan {
    decide(situation).unwrap_or_else(|obstacle| Plan {
        master: Err(obstacle),
        steps: Vec::new(),
        upkeep: Vec::new(),
    })
}

fn decide(situation: &Situation<'_>) -> Result<Plan, Obstacle> {
    let Situation { membership, snapshot, .. } = situation;
    if snapshot.sentinels.iter().flatten().count() < membership.majority() {
        return Err(Obstacle::NoSentinelMajority);
    }
    if snapshot.views().any(|(_, watch)| watch.failing_over) {
        return Err(Obstacle::FailingOver);
    }
    let named = snapshot.named().and_then(|address| membership.ordinal_of(address));
    if let Some((master, node)) = situation.claimants().find(|(ordinal, _)| Some(*ordinal) == named) {
        return repair::plan(situation, master, node);
    }
    let latest = snapshot.views().map(|(_, watch)| watch).max_by_key(|watch| watch.epoch);
    let latest = latest.and_then(|watch| Some((situation.named_by(watch)?, watch.epoch)));
    let record = latest
        .map_or_else(|| situation.record.clone(), |(named, epoch)| situation.record.corrected(named, epoch));
    let by_evidence = choose::master(situation, &record);
    let chosen = situation.chosen.and_then(|ordinal| Some((ordinal, snapshot.server(ordinal)?)));
    let chosen = chosen.filter(|(_, node)| {
        is_cut_over(situation, &record, node)
            || by_evidence.as_ref().is_err_and(|it| situation.needs_a_person(it))
    });
    let (ordinal, node) = match chosen {
        Some((ordinal, node)) if node.loading => Err(Obstacle::Loading(ordinal)),
        Some(chosen) => Ok(chosen),
        None => by_evidence,
    }?;
    Ok(install(situation, record, ordinal, node))
}

/// Whether that node is to take over from an outside master. The pods still hear that one, so no evidence of
/// ours would ever choose it.
fn is_cut_over(situation: &Situation<'_>, record: &Record, node: &ServerInfo) -> bool {
    let is_first = |external_master| {
        record.ordinal.is_none()
            || (record.is_of(node) && ExternalMaster::is_followed_by(external_master, node))
    };
    situation.claimants().next().is_none() && record.external_master.as_deref().is_some_and(is_first)
}

/// Sentinel is taken out of play first, so that it cannot promote another node at the same moment.
fn install(situation: &Situation<'_>, record: Record, ordinal: usize, node: &ServerInfo) -> Plan {
    let is_in_the_way =
        |master| !node.claims_master() || situation.membership.ordinal_of(master) != Some(ordinal);
    let watches = situation.snapshot.views().filter(|(_, watch)| is_in_the_way(watch.master));
    let name = &situation.membership.master_name;
    let forget: Vec<_> = watches.map(|(sentinel, _)| Step::Forget { sentinel, name: name.clone() }).collect();
    let mut plan = Plan { master: Err(Obstacle::Promoting(ordinal)), steps: Vec::new(), upkeep: Vec::new() };
    // Above every Sentinel's, so that none that is away now can win the others back.
    let epoch = situation.snapshot.views().map(|(_, watch)| watch.epoch).fold(record.epoch, u64::max) + 1;
    if !forget.is_empty() {
        // Whom they named is evidence, and must outlast their forgetting it.
        let record = if node.claims_master() { record.with_master(ordinal, node, epoch) } else { record };
        plan.steps.push(Step::Record(record));
        plan.steps.extend(forget);
        return plan;
    }
    plan.steps.push(Step::Record(record.with_master(ordinal, node, epoch)));
    let rivals = situation.claimants().filter(|(other, _)| *other != ordinal);
    plan.steps.extend(rivals.map(|(node, _)| Step::Follow { node, master: ordinal }));
    if node.claims_master() {
        plan.upkeep = repair::steps(situation, ordinal, node, epoch);
    } else {
        plan.steps.push(Step::Promote { node: ordinal });
    }
    plan
}

impl<'a> Situation<'a> {
    /// Whether only a person's choice gets past that obstacle. One snapshot that a member misses is not enough.
    fn needs_a_person(&self, obstacle: &Obstacle) -> bool {
        use Obstacle::{Ambiguous, Missing, ScaledAway, UnknownMaster};
        matches!(obstacle, Missing(_) | Ambiguous(_) | ScaledAway(_) | UnknownMaster(_))
            && self.masterless_for >= self.membership.down_after()
    }

    fn claimants(&self) -> impl Iterator<Item = (usize, &'a ServerInfo)> + use<'a> {
        self.snapshot.answering().filter(|(_, node)| node.claims_master())
    }

    /// By its address or, if its Service has a new one, by its process.
    fn named_by(&self, watch: &ManagedView) -> Option<usize> {
        let is_heard =
            |(_, node): &(usize, &ServerInfo)| watch.recorded.run_id.as_ref() == Some(&node.run_id);
        self.membership.ordinal_of(watch.master).or_else(|| Some(self.claimants().find(is_heard)?.0))
    }
}
