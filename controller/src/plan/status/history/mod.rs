//! The history of master changes in the status.
//!
//! The status records which process is the master. When another one serves, that is a change, whoever was watching.
//! If this proxy saw the change, its log gives exact times and offsets. If it did not, as after a power cut, the times
//! come from the record and from the lease. `verdict` then works out the cause and the possible loss, with what
//! `ending` knows of the old master's pod.

mod ending;
#[cfg(test)]
mod tests;
mod verdict;

use std::time::{Duration, SystemTime};

pub use ending::PodLog;
use k8s_openapi::jiff::Timestamp;
use rolecall_api::names::Key;
use rolecall_api::resource::{MasterChange, MasterProcess, NodeStatus, RedisFailoverStatus, ReplicaBehind};
use rolecall_api::stored::membership::Membership;
use rolecall_proxy::topology::Status;
use rolecall_proxy::topology::changes::{Change, ServingMaster};
use verdict::MasterTransition;

use crate::plan::objects::Objects;

const MAX_CHANGES: usize = 10;
/// Kubernetes takes up to a minute to report a lost node, so a vague cause may be corrected for this long.
const CORRECTION_PERIOD: Duration = Duration::from_secs(300);

pub struct HistoryInput<'a> {
    pub key: &'a Key,
    pub membership: &'a Membership,
    pub topology: &'a Status,
    pub objects: &'a Objects,
    pub pods: &'a PodLog,
    pub before: &'a RedisFailoverStatus,
    /// A leader kept the stored status true until at least this time.
    pub earlier_renewal: Option<Timestamp>,
    pub now: Timestamp,
}

impl HistoryInput<'_> {
    /// Returns the new `status.masterProcess` and `status.masterChanges`.
    pub fn history(&self, nodes: &[NodeStatus]) -> (Option<MasterProcess>, Vec<MasterChange>) {
        let mut changes = self.before.master_changes.clone();
        changes.first_mut().into_iter().for_each(|latest| self.correct_cause(latest));
        // A release that keeps no history leaves the record behind when the master changes.
        let is_current = |it: &MasterProcess| self.before.master.as_ref().is_none_or(|pod| *pod == it.pod);
        let stored = self.before.master_process.clone().filter(is_current);
        let serving = self.topology.serving_master(self.now.into());
        let Some((master, pod)) = serving.and_then(|it| self.pod_of(&it).map(|pod| (it, pod))) else {
            let with_time =
                |it: MasterProcess| MasterProcess { last_seen_at: Some(text(self.last_seen(&it))), ..it };
            return (stored.map(with_time), changes);
        };
        let Some(mut record) = stored else {
            return (Some(self.refreshed(process(&master, pod), &master, nodes)), changes);
        };

        let seen = &self.topology.change_log.changes;
        for change in unrecorded(seen, &record, &master) {
            let Some(to) = self.pod_of(&change.to) else { continue };
            let succession = MasterTransition {
                old: &record,
                last_seen: timestamp(change.from.at),
                last_info: Some(&change.from.info),
                new: &change.to,
                new_pod: &to,
                is_handover: change.is_handover,
            };
            changes.insert(0, self.judge(&succession));
            record = process(&change.to, to);
        }
        if record.run_id != master.info.run_id.to_string() {
            let succession = MasterTransition {
                old: &record,
                last_seen: self.last_seen(&record),
                last_info: None,
                new: &master,
                new_pod: &pod,
                is_handover: self.topology.shows_handover(
                    &record.run_id,
                    &record.replication_id,
                    &master.info,
                ),
            };
            changes.insert(0, self.judge(&succession));
            record = process(&master, pod);
        }
        (Some(self.refreshed(record, &master, nodes)), bounded(changes))
    }

    fn pod_of(&self, master: &ServingMaster) -> Option<String> {
        Some(self.key.redis_pod(self.membership.ordinal_of(master.address)?))
    }

    fn last_seen(&self, record: &MasterProcess) -> Timestamp {
        let own = self.topology.change_log.last_master.as_ref();
        let own = own.filter(|it| it.info.run_id.to_string() == record.run_id).map(|it| timestamp(it.at));
        let stored = record.last_seen_at.as_deref().and_then(parse);
        stored.or(own).or(self.earlier_renewal.max(parse(&record.since))).unwrap_or(self.now)
    }

    fn refreshed(
        &self,
        record: MasterProcess,
        master: &ServingMaster,
        nodes: &[NodeStatus],
    ) -> MasterProcess {
        let behind = |node: &NodeStatus| {
            let known = record.replicas_behind.iter().find(|it| it.pod == node.name).cloned();
            known.unwrap_or_else(|| ReplicaBehind { pod: node.name.clone(), since: text(self.now) })
        };
        MasterProcess {
            replicas_behind: nodes.iter().filter(|node| !node.in_sync).map(behind).collect(),
            since: record.since.clone(),
            ..process(master, record.pod.clone())
        }
    }

    fn correct_cause(&self, change: &mut MasterChange) {
        let Some(at) = parse(&change.at).filter(|at| self.now < *at + CORRECTION_PERIOD) else { return };
        let Ok(last_seen) = at.checked_sub(Duration::from_millis(change.outage_ms.unsigned_abs())) else {
            return;
        };
        let failure = self.pods.ending(&change.from, last_seen, self.now).and_then(verdict::failure);
        if let Some(cause) = failure.filter(|_| change.writes_may_be_lost && verdict::is_vague(&change.cause))
        {
            change.cause = cause.into();
        }
    }
}

/// Returns the changes that this proxy saw since the recorded master, oldest first.
fn unrecorded<'a>(seen: &'a [Change], record: &MasterProcess, master: &ServingMaster) -> &'a [Change] {
    let is_process = |it: &ServingMaster| it.info.run_id.to_string() == record.run_id;
    // A process can be the master twice, but a promotion gives it a new replication id.
    let is_recorded = |it: &ServingMaster| is_process(it) && it.info.history.id == record.replication_id;
    if is_recorded(master) {
        return &[];
    }
    let is_later = |it: &Change| Some(timestamp(it.to.at)) >= parse(&record.since);
    let exact = seen.iter().rposition(|it| is_later(it) && is_recorded(&it.from));
    let first = exact
        .or_else(|| seen.iter().rposition(|it| is_later(it) && is_process(&it.from) && !is_process(master)));
    &seen[first.unwrap_or(seen.len())..]
}

fn process(master: &ServingMaster, pod: String) -> MasterProcess {
    let details = &master.info.usage;
    let saved_at = details.saved_at.and_then(|at| Timestamp::from_second(at.try_into().ok()?).ok());
    MasterProcess {
        pod,
        run_id: master.info.run_id.to_string(),
        replication_id: master.info.history.id.clone(),
        since: text(timestamp(master.at)),
        last_seen_at: None,
        has_aof: details.has_aof,
        saved_at: saved_at.filter(|_| !details.has_aof).map(text),
        replicas_behind: Vec::new(),
    }
}

/// Planned work never pushes the latest possible loss off the record.
fn bounded(mut changes: Vec<MasterChange>) -> Vec<MasterChange> {
    if let Some(loss) = changes.iter().position(|it| it.writes_may_be_lost).filter(|it| *it >= MAX_CHANGES) {
        changes.swap(MAX_CHANGES - 1, loss);
    }
    changes.truncate(MAX_CHANGES);
    changes
}

fn timestamp(time: SystemTime) -> Timestamp {
    time.try_into().unwrap_or_default()
}

fn text(time: Timestamp) -> String {
    time.strftime("%FT%TZ").to_string()
}

fn parse(text: &str) -> Option<Timestamp> {
    text.parse().ok()
}
