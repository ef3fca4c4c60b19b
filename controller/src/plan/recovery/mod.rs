//! Decides from one snapshot what an instance needs in order to have a master that all members follow.
//!
//! Sentinel replaces a dead master. This module covers what Sentinel cannot: the first start, a cold start, a master
//! that came back as a replica, and members that have lost their place. Each step is safe to repeat, and the next one
//! is decided from a new snapshot.
//!
//! While the Sentinels name a live master, `repair` points the other members at it. Otherwise `choose` picks the server
//! with the best data, and [`plan`] promotes it. [`during_switchover`] limits all this while a switchover runs.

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
    /// By ordinal, this is false for a pod that has never had a disk.
    pub may_hold_data: &'a [bool],
    /// This counts from when the controller last saw a master, or else from when it began to look.
    pub masterless_for: Duration,
    /// A person chose this pod. The choice may be left over from an earlier outage, so it decides only what nothing
    /// else can.
    pub chosen: Option<usize>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct RecoveryPlan {
    pub master: Result<usize, RecoveryBlocker>,
    /// These run in order, and nothing runs after one that fails.
    pub steps: Vec<RecoveryStep>,
    /// Each of these runs even if another fails.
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
    /// These pods do not answer, and may hold newer data than any that does.
    Missing(Vec<usize>),
    /// The last master was scaled away, and no server that is left has its data.
    ScaledAway(usize),
    Ambiguous(Vec<usize>),
    TwoMasters(usize, usize),
    Promoting(usize),
    Bootstrap(BootstrapWait),
}

impl RecoveryPlan {
    /// Returns a plan that has no master and no steps.
    pub fn blocked(blocker: RecoveryBlocker) -> Self {
        Self { master: Err(blocker), steps: Vec::new(), repairs: Vec::new() }
    }
}

pub fn plan(input: &RecoveryInput<'_>) -> RecoveryPlan {
    decide(input).unwrap_or_else(RecoveryPlan::blocked)
}

fn decide(input: &RecoveryInput<'_>) -> Result<RecoveryPlan, RecoveryBlocker> {
    let RecoveryInput { membership, snapshot, .. } = input;
    if snapshot.sentinels.iter().flatten().count() < membership.majority() {
        return Err(RecoveryBlocker::NoSentinelMajority);
    }
    if snapshot.views().any(|view| view.failing_over) {
        return Err(RecoveryBlocker::FailingOver);
    }
    let named = snapshot.named().and_then(|address| membership.ordinal_of(address));
    if let Some((master, server)) = snapshot.claimants().find(|(ordinal, _)| Some(*ordinal) == named) {
        return repair::plan(input, master, server);
    }
    let latest = snapshot.views().max_by_key(|view| view.epoch);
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

/// Says whether that server is to take over from an external master. The pods still hear that one, so no evidence of
/// ours would ever choose it.
fn is_cut_over(input: &RecoveryInput<'_>, record: &Record, server: &ServerInfo) -> bool {
    let is_first = |external_master| {
        record.ordinal.is_none()
            || (record.is_of(server) && ExternalMaster::is_followed_by(external_master, server))
    };
    input.snapshot.claimants().next().is_none() && record.external_master.as_deref().is_some_and(is_first)
}

/// Sentinel is taken out of play first, so that it cannot promote another server at the same moment.
fn install(input: &RecoveryInput<'_>, record: Record, ordinal: usize, server: &ServerInfo) -> RecoveryPlan {
    let is_in_the_way =
        |master| !server.claims_master() || input.membership.ordinal_of(master) != Some(ordinal);
    let views = input.snapshot.views_by_ordinal().filter(|(_, view)| is_in_the_way(view.master));
    let name = &input.membership.master_name;
    let forget: Vec<_> =
        views.map(|(sentinel, _)| RecoveryStep::Forget { sentinel, name: name.clone() }).collect();
    let mut plan = RecoveryPlan::blocked(RecoveryBlocker::Promoting(ordinal));
    // The epoch is above every Sentinel's, so that none that is away now can win the others back.
    let epoch = input.snapshot.views().map(|view| view.epoch).fold(record.epoch, u64::max) + 1;
    if !forget.is_empty() {
        // The master that the Sentinels named is evidence, and must be on record before they forget it.
        let record = if server.claims_master() { record.with_master(ordinal, server, epoch) } else { record };
        plan.steps.push(RecoveryStep::Record(record));
        plan.steps.extend(forget);
        return plan;
    }
    plan.steps.push(RecoveryStep::Record(record.with_master(ordinal, server, epoch)));
    let other_masters = input.snapshot.claimants().filter(|(other, _)| *other != ordinal);
    plan.steps.extend(other_masters.map(|(server, _)| RecoveryStep::Follow { server, master: ordinal }));
    if server.claims_master() {
        plan.repairs = repair::steps(input, ordinal, server, epoch);
    } else {
        plan.steps.push(RecoveryStep::Promote { server: ordinal });
    }
    plan
}

impl RecoveryInput<'_> {
    /// Says whether only a person's choice gets past that blocker. One snapshot that a member misses is not enough.
    fn needs_a_person(&self, blocker: &RecoveryBlocker) -> bool {
        use RecoveryBlocker::{Ambiguous, Missing, ScaledAway, UnknownMaster};
        matches!(blocker, Missing(_) | Ambiguous(_) | ScaledAway(_) | UnknownMaster(_))
            && self.masterless_for >= self.membership.down_after()
    }

    /// Finds the master that a Sentinel names by its address or, if its Service has a new one, by its process.
    fn named_by(&self, view: &ManagedView) -> Option<usize> {
        let is_heard =
            |(_, server): &(usize, &ServerInfo)| view.recorded.run_id.as_ref() == Some(&server.run_id);
        self.membership.ordinal_of(view.master).or_else(|| Some(self.snapshot.claimants().find(is_heard)?.0))
    }
}
