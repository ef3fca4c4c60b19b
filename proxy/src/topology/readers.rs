//! Decides which replicas get readers: those that are linked to the master and caught up. It is pure.
//!
//! A replica that stops qualifying gets no new readers at once, but keeps those it has for a grace period. Near the
//! end of that period it is listed as retiring, so that they can leave between two commands.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use rolecall_redis::error::RedisError;
use rolecall_redis::info::MasterLink;
use rolecall_redis::run_id::RunId;

use super::view::{KnownServer, TopologyView};
use crate::routing::ServerRef;

/// A replica that falls behind or goes silent keeps its connections for this long, so that one slow command does not
/// close them all.
const GRACE_PERIOD: Duration = Duration::from_secs(5);
/// In this last part of the grace period, its connections leave between commands.
const RETIRE_PERIOD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct ReaderSelector {
    max_lag: Duration,
    /// Under a controller, a replica's priority is 0 only until it has a whole copy and once it is stopping.
    is_managed: bool,
    pub follow_external_master: bool,
    master: Option<RunId>,
    /// These are the master's offsets over the last `max_lag`. Lag in bytes would mean nothing without a rate.
    offsets: VecDeque<(Instant, u64)>,
    kept_until: BTreeMap<RunId, Instant>,
}

impl ReaderSelector {
    pub fn new(max_lag: Duration, is_managed: bool) -> Self {
        Self { max_lag, is_managed, ..Self::default() }
    }

    /// Returns the replicas that are fit for new connections, and those that only keep the ones they have.
    pub fn decide(
        &mut self,
        view: &TopologyView<'_>,
        master: Option<KnownServer<'_>>,
    ) -> (Vec<ServerRef>, Vec<RunId>) {
        if let Some(master) = master {
            self.note_offset(master);
        }
        // With nowhere fresher to send them, closing readers would only stop their reads too.
        let nowhere_better = master.is_none_or(|master| !master.is_alive());
        let (mut fit, mut lapsed) = (Vec::new(), Vec::new());
        let earlier = std::mem::take(&mut self.kept_until);
        for server in &view.servers {
            if server.info.claims_master() || *server.contact == Err(RedisError::Refused) {
                continue;
            }
            let run_id = server.info.run_id.clone();
            let until = if self.is_fit(*server, master) {
                fit.push(server.target());
                view.now + GRACE_PERIOD
            } else if let Some(until) = earlier.get(&run_id).filter(|until| view.now < **until) {
                lapsed.push(run_id.clone());
                if nowhere_better && server.is_alive() { view.now + GRACE_PERIOD } else { *until }
            } else {
                continue;
            };
            self.kept_until.insert(run_id, until);
        }
        (fit, lapsed)
    }

    /// Returns the replicas whose connections should leave now, while they have time and somewhere to go.
    pub fn retiring(&self, view: &TopologyView<'_>, master: Option<KnownServer<'_>>) -> Vec<RunId> {
        let has_master = master.is_some_and(|master| master.is_alive());
        let is_near_the_end = |server: &KnownServer<'_>| {
            self.kept_until.get(&server.info.run_id).is_some_and(|until| *until < view.now + RETIRE_PERIOD)
        };
        // A replica that is loading refuses every read, so its readers are better off held than left there.
        let is_loading = |server: &KnownServer<'_>| {
            server.info.loading && self.kept_until.contains_key(&server.info.run_id)
        };
        let retiring = view.servers.iter().filter(|server| {
            is_loading(server) || (has_master && (self.is_stopping(**server) || is_near_the_end(server)))
        });
        retiring.map(|server| server.info.run_id.clone()).collect()
    }

    fn is_stopping(&self, replica: KnownServer<'_>) -> bool {
        self.is_managed && replica.info.is_unpromotable()
    }

    fn is_fit(&self, replica: KnownServer<'_>, master: Option<KnownServer<'_>>) -> bool {
        let is_current = match master {
            Some(master) => replica.info.follows(master.info) && self.is_caught_up(replica),
            None => self.follow_external_master && replica.info.link() == Some(MasterLink::Up),
        };
        is_current
            && replica.contact.is_ok()
            && !replica.info.loading
            && !self.is_stopping(replica)
            && !replica.info.has_replication_errors
    }

    fn is_caught_up(&self, replica: KnownServer<'_>) -> bool {
        let due = self.offsets.iter().rfind(|(at, _)| *at + self.max_lag <= replica.answered_at);
        due.or(self.offsets.front()).is_some_and(|(_, offset)| replica.info.history.offset >= *offset)
    }

    fn note_offset(&mut self, master: KnownServer<'_>) {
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
