//! Builds the [`ReplicationView`], from which the relay decides whom a write's reply waits for. It is pure.

use std::time::{Duration, Instant};

use rolecall_redis::info::ServerInfo;
use rolecall_redis::login::Login;
use rolecall_redis::run_id::RunId;
use rolecall_redis::sentinel::MasterAssessment;

use super::master::MasterReason;
use super::selector::RouteSelection;
use super::view::{KnownServer, TopologyView};
use crate::routing::{Backing, Candidate, ReplicationView};

/// The Sentinels' backing counts for half of down-after, and for no longer than this.
const MAX_TRUST: Duration = Duration::from_secs(1);

/// Counts the times that the master turned out to have copied another server and been promoted again. Its run id is
/// the same then, but it may have lost writes.
#[derive(Default)]
pub struct HistoryBreaks {
    pub count: u32,
    /// This has the run id and the replication id of the last master.
    last: Option<(RunId, String)>,
}

impl HistoryBreaks {
    /// A master also takes a new replication id when its first replica connects, but then it has no fork.
    pub fn see(&mut self, master: &ServerInfo) {
        let last = self.last.replace((master.run_id.clone(), master.history.id.clone()));
        let is_broken = last.zip(master.fork.as_ref()).is_some_and(|((run_id, id), fork)| {
            run_id == master.run_id && id != master.history.id && id != fork.id
        });
        self.count = self.count.wrapping_add(is_broken.into());
    }
}

impl RouteSelection<'_> {
    pub fn replication(&self, login: Option<&Login>) -> Option<ReplicationView> {
        let (view, (master, reason)) = (&self.view, *self.choice.as_ref().ok()?);
        let candidates = view.others(master).filter(|it| !it.info.is_unpromotable()).map(|it| Candidate {
            is_linked: it.contact.is_ok() && it.info.follows(master.info) && !it.info.has_replication_errors,
            is_fit: self.routes.readers.contains(&it.target()),
            server: it.target(),
        });
        let backing = backing(view, master);
        // A promotion's first seconds come before any backing, and losing only the Sentinels must stop nothing.
        // A proxy that has thawed builds its first view from old answers, so trust counts from when they were asked for.
        let promoted_at = (reason == MasterReason::Promoted).then_some(master.asked_at);
        let answering = view.others(master).filter(|it| it.contact.is_ok()).chain([master]);
        let followed_at =
            answering.map(|it| it.asked_at).min().filter(|_| view.all_follow(master, |it| it.is_alive()));
        let trusted_since = promoted_at.max(followed_at).max(backing.map(|it| it.asked_at));
        Some(ReplicationView {
            master: master.target(),
            replication_id: master.info.history.id.clone(),
            candidates: candidates.collect(),
            has_unpromotable_server: view.others(master).any(|it| it.info.is_unpromotable()),
            backing,
            trusted_until: trusted_since.map(|at| at + MAX_TRUST.min(view.down_after / 2)),
            login: login.cloned(),
        })
    }
}

fn backing(view: &TopologyView<'_>, master: KnownServer<'_>) -> Option<Backing> {
    if !view.has_sentinels() {
        return Some(Backing { asked_at: view.now, master_heard_at: view.now });
    }
    // Only one Sentinel knows of a SENTINEL FAILOVER.
    if view.voters.iter().any(|it| it.info.failing_over && view.is_member(&it.info.recorded, master)) {
        return None;
    }
    let backers = view.votes_for(master).filter(|it| it.info.assess_master() == MasterAssessment::Responsive);
    let (asked_at, master_heard_at): (Vec<_>, Vec<_>) = backers
        .filter_map(|answer| {
            let asked_at = answer.asked_at()?;
            let silence = Duration::from_millis(*answer.info.numbers.get("last-ok-ping-reply").unwrap_or(&0));
            Some((asked_at, asked_at.checked_sub(silence)?))
        })
        .unzip();
    let of_a_majority = |mut times: Vec<Instant>| {
        times.sort();
        times.into_iter().nth_back(view.majority() - 1)
    };
    Some(Backing { asked_at: of_a_majority(asked_at)?, master_heard_at: of_a_majority(master_heard_at)? })
}
