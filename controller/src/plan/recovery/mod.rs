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

use super::bootstrap::BootstrapWait;

pub struct RecoveryInput<'a> {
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
pub struct RecoveryPlan {
    pub master: Result<usize, RecoveryBlocker>,
    /// In order, and none after one that fails.
    pub steps: Vec<RecoveryStep>,
    /// Each on its own.
    pub repairs: Vec<RecoveryStep>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RecoveryStep {
    Record(Record),
    Promote { server: usize },
    Follow { server: usize, master: usize },
    Forget { sentinel: usize, name: String },
    Monitor { sentinel: usize, master: usize, epoch: u64 },
    Tune { sentinel: usize },
    Reset { sentinel: usize, master: usize, epoch: u64 },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RecoveryBlocker {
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
    Bootstrap(BootstrapWait),
}

pub fn plan(input: &RecoveryInput<'_>) -> RecoveryPlan {
    decide(input).unwrap_or_else(|blocker| RecoveryPlan {
        master: Err(blocker),
        steps: Vec::new(),
        repairs: Vec::new(),
    })
}

fn decide(input: &RecoveryInput<'_>) -> Result<RecoveryPlan, RecoveryBlocker> {
    let RecoveryInput { membership, snapshot, .. } = input;
    if snapshot.sentinels.iter().flatten().count() < membership.majority() {
        return Err(RecoveryBlocker::NoSentinelMajority);
    }
    if snapshot.views().any(|(_, view)| view.failing_over) {
        return Err(RecoveryBlocker::FailingOver);
    }
    let named = snapshot.named().and_then(|address| membership.ordinal_of(address));
    if let Some((master, server)) = input.claimants().find(|(ordinal, _)| Some(*ordinal) == named) {
        return repair::plan(input, master, server);
    }
    let latest = snapshot.views().map(|(_, view)| view).max_by_key(|view| view.epoch);
    let latest = latest.and_then(|view| Some((input.named_by(view)?, view.epoch)));
    let record =
        latest.map_or_else(|| input.record.clone(), |(named, epoch)| input.record.corrected(named, epoch));
    let by_evidence = choose::master(input, &record);
    let chosen = input.chosen.and_then(|ordinal| Some((ordinal, snapshot.server(ordinal)?)));
    let chosen = chosen.filter(|(_, server)| {
        is_cut_over(input, &record, server) || by_evidence.as_ref().is_err_and(|it| input.needs_a_person(it))
    });
    let (ordinal, server) = match chosen {
        Some((ordinal, server)) if server.loading => Err(RecoveryBlocker::Loading(ordinal)),
        Some(chosen) => Ok(chosen),
        None => by_evidence,
    }?;
    Ok(install(input, record, ordinal, server))
}

/// Whether that node is to take over from an outside master. The pods still hear that one, so no evidence of
/// ours would ever choose it.
fn is_cut_over(input: &RecoveryInput<'_>, record: &Record, server: &ServerInfo) -> bool {
    let is_first = |external_master| {
        record.ordinal.is_none()
            || (record.is_of(server) && ExternalMaster::is_followed_by(external_master, server))
    };
    input.claimants().next().is_none() && record.external_master.as_deref().is_some_and(is_first)
}

/// Sentinel is taken out of play first, so that it cannot promote another node at the same moment.
fn install(input: &RecoveryInput<'_>, record: Record, ordinal: usize, server: &ServerInfo) -> RecoveryPlan {
    let is_in_the_way =
        |master| !server.claims_master() || input.membership.ordinal_of(master) != Some(ordinal);
    let views = input.snapshot.views().filter(|(_, view)| is_in_the_way(view.master));
    let name = &input.membership.master_name;
    let forget: Vec<_> =
        views.map(|(sentinel, _)| RecoveryStep::Forget { sentinel, name: name.clone() }).collect();
    let mut plan = RecoveryPlan {
        master: Err(RecoveryBlocker::Promoting(ordinal)),
        steps: Vec::new(),
        repairs: Vec::new(),
    };
    // Above every Sentinel's, so that none that is away now can win the others back.
    let epoch = input.snapshot.views().map(|(_, view)| view.epoch).fold(record.epoch, u64::max) + 1;
    if !forget.is_empty() {
        // Whom they named is evidence, and must outlast their forgetting it.
        let record = if server.claims_master() { record.with_master(ordinal, server, epoch) } else { record };
        plan.steps.push(RecoveryStep::Record(record));
        plan.steps.extend(forget);
        return plan;
    }
    plan.steps.push(RecoveryStep::Record(record.with_master(ordinal, server, epoch)));
    let other_masters = input.claimants().filter(|(other, _)| *other != ordinal);
    plan.steps.extend(other_masters.map(|(server, _)| RecoveryStep::Follow { server, master: ordinal }));
    if server.claims_master() {
        plan.repairs = repair::steps(input, ordinal, server, epoch);
    } else {
        plan.steps.push(RecoveryStep::Promote { server: ordinal });
    }
    plan
}

impl<'a> RecoveryInput<'a> {
    /// Whether only a person's choice gets past that obstacle. One snapshot that a member misses is not enough.
    fn needs_a_person(&self, blocker: &RecoveryBlocker) -> bool {
        use RecoveryBlocker::{Ambiguous, Missing, ScaledAway, UnknownMaster};
        matches!(blocker, Missing(_) | Ambiguous(_) | ScaledAway(_) | UnknownMaster(_))
            && self.masterless_for >= self.membership.down_after()
    }

    fn claimants(&self) -> impl Iterator<Item = (usize, &'a ServerInfo)> + use<'a> {
        self.snapshot.answering().filter(|(_, server)| server.claims_master())
    }

    /// By its address or, if its Service has a new one, by its process.
    fn named_by(&self, view: &ManagedView) -> Option<usize> {
        let is_heard =
            |(_, server): &(usize, &ServerInfo)| view.recorded.run_id.as_ref() == Some(&server.run_id);
        self.membership.ordinal_of(view.master).or_else(|| Some(self.claimants().find(is_heard)?.0))
    }
}
