//! Decides which replicas get readers: those that are linked to the master and caught up. It is pure.
//!
//! A replica that stops qualifying gets no new readers at once, but keeps those it has for a grace period. Near the
//! end of that period it is listed as retiring, so that they can leave between two commands.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use rolecall_redis::error::RedisError;
use rolecall_redis::info::{Link, Role};
use rolecall_redis::run_id::RunId;

use super::view::{Node, View};
use crate::routing::ServerRef;

/// A replica that falls behind or goes silent keeps its connections for this long, so that one slow command does not
/// close them all.
const GRACE: Duration = Duration::from_secs(5);
/// In this last part of the grace period, its connections leave between commands.
const NOTICE: Duration = Duration::from_secs(1);

pub struct Readers {
    max_lag: Duration,
    /// Under a controller, a replica's priority is 0 only until it has a whole copy and once it is stopping.
    is_managed: bool,
    pub follow_external_master: bool,
    master: Option<RunId>,
    /// These are the master's offsets over the last `max_lag`. Lag in bytes would mean nothing without a rate.
    offsets: VecDeque<(Instant, u64)>,
    kept_until: BTreeMap<RunId, Instant>,
}

impl Readers {
    pub fn new(max_lag: Duration, is_managed: bool) -> Self {
        Self {
            max_lag,
            is_managed,
            follow_external_master: false,
            master: None,
            offsets: VecDeque::new(),
            kept_until: BTreeMap::new(),
        }
    }

    /// Returns the replicas that are fit for new connections, and those that only keep the ones they have.
    pub fn decide(&mut self, view: &View<'_>, master: Option<Node<'_>>) -> (Vec<ServerRef>, Vec<RunId>) {
        if let Some(master) = master {
            self.note_offset(master);
        }
        // With nowhere fresher to send them, closing readers would only stop their reads too.
        let nowhere_better = master.is_none_or(|master| !master.is_alive());
        let (mut fit, mut lapsed) = (Vec::new(), Vec::new());
        let earlier = std::mem::take(&mut self.kept_until);
        for node in &view.nodes {
            if node.info.role == Role::Master || *node.contact == Err(RedisError::Refused) {
                continue;
            }
            let run_id = node.info.run_id.clone();
            let until = if master
                .map_or_else(|| self.copies_external_master(*node), |master| self.is_fit(*node, master))
            {
                fit.push(node.target());
                view.now + GRACE
            } else if let Some(until) = earlier.get(&run_id).filter(|until| view.now < **until) {
                lapsed.push(run_id.clone());
                if nowhere_better && node.is_alive() { view.now + GRACE } else { *until }
            } else {
                continue;
            };
            self.kept_until.insert(run_id, until);
        }
        (fit, lapsed)
    }

    /// Returns the replicas whose connections should leave now, while they have time and somewhere to go.
    pub fn retiring(&self, view: &View<'_>, master: Option<Node<'_>>) -> Vec<RunId> {
        let has_master = master.is_some_and(|master| master.is_alive());
        let has_notice = |node: &Node<'_>| {
            self.kept_until.get(&node.info.run_id).is_some_and(|until| *until < view.now + NOTICE)
        };
        // A replica that is loading refuses every read, so its readers are better off held than left there.
        let is_loading =
            |node: &Node<'_>| node.info.loading && self.kept_until.contains_key(&node.info.run_id);
        let retiring = view.nodes.iter().filter(|node| {
            is_loading(node) || (has_master && (self.is_stopping(**node) || has_notice(node)))
        });
        retiring.map(|node| node.info.run_id.clone()).collect()
    }

    fn is_stopping(&self, replica: Node<'_>) -> bool {
        self.is_managed && replica.info.is_unpromotable()
    }

    fn copies_external_master(&self, replica: Node<'_>) -> bool {
        let is_linked = replica.contact.is_ok() && replica.info.link() == Some(Link::Up);
        self.follow_external_master
            && is_linked
            && !replica.info.loading
            && !self.is_stopping(replica)
            && !replica.info.has_replication_errors
    }

    fn is_fit(&self, replica: Node<'_>, master: Node<'_>) -> bool {
        let is_due = |at: Instant| at + self.max_lag <= replica.answered_at;
        let due = self.offsets.iter().rfind(|(at, _)| is_due(*at)).or(self.offsets.front());
        replica.contact.is_ok()
            && !replica.info.loading
            && !self.is_stopping(replica)
            && !replica.info.has_replication_errors
            && replica.info.follows(master.info)
            && due.is_some_and(|(_, offset)| replica.info.history.offset >= *offset)
    }

    fn note_offset(&mut self, master: Node<'_>) {
        if self.master.as_ref().is_none_or(|run_id| !master.is(run_id)) {
            self.master = Some(master.info.run_id.clone());
            self.offsets.clear();
        }
        if self.offsets.back().is_none_or(|(_, offset)| *offset != master.info.history.offset) {
            self.offsets.push_back((master.answered_at, master.info.history.offset));
        }
        // A replica's answer can be older than the master's, hence twice the lag.
        while self.offsets.get(1).is_some_and(|(at, _)| *at + 2 * self.max_lag <= master.answered_at) {
            self.offsets.pop_front();
        }
    }
}
