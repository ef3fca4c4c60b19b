//! Decides how long clients must wait after the master, or the Sentinels' word for it, has come back. It is pure.
//!
//! After a partition the Sentinels' pings wait in TCP's backoff, while the proxy has already reconnected. So they go
//! on counting towards down-after, and any write that the master accepts meanwhile may be lost in their failover.

use std::time::{Duration, Instant};

use rolecall_redis::run_id::RunId;
use rolecall_redis::sentinel::{MasterAssessment, SentinelView};

use super::observations::ProbeAnswer;
use super::view::{KnownServer, TopologyView};

/// The wait is bounded, because Sentinels that cannot hear a master may also be unable to replace it.
const MAX_WAIT: Duration = Duration::from_secs(5);

/// A period in which the master did not answer the proxy, or no majority of the Sentinels confirmed it.
pub struct MasterOutage {
    pub of: RunId,
    since: Instant,
    back_at: Option<Instant>,
    /// A replica fell silent along with the Sentinels, as it would in a partition.
    lost_a_replica: bool,
    /// This is when the replicas first confirmed the master in place of the Sentinels.
    replicas_confirmed_at: Option<Instant>,
}

impl MasterOutage {
    pub fn begin(of: RunId, now: Instant) -> Self {
        Self { of, since: now, back_at: None, lost_a_replica: false, replicas_confirmed_at: None }
    }

    pub fn update(&mut self, view: &TopologyView<'_>) {
        // A master that comes and goes must not make the wait endless.
        self.back_at.take_if(|at| view.now > *at + MAX_WAIT);
        let is_lost = |server: &KnownServer<'_>| {
            server.info.was_replica && server.is_unheard() && is_long(view.now - server.answered_at, view)
        };
        self.lost_a_replica |= self.replicas_confirmed_at.is_none() && view.servers.iter().any(is_lost);
    }

    /// Whether clients must go on waiting, though every replica follows the master. Links come back
    /// one by one, and a replica knows of no failover until it is promoted.
    pub fn holds_despite_replicas(&mut self, now: Instant) -> bool {
        now < *self.replicas_confirmed_at.get_or_insert(now) + MAX_WAIT && self.lost_a_replica
    }

    /// Whether clients must go on waiting, though `server` answers and a majority names it.
    pub fn holds_despite_majority(&mut self, view: &TopologyView<'_>, server: KnownServer<'_>) -> bool {
        let back_at = *self.back_at.get_or_insert(view.now);
        self.may_end_in_failover(view, server, back_at) && view.now < back_at + MAX_WAIT
    }

    /// Whether the Sentinels may yet replace `server`, which was absent until that time.
    pub fn may_end_in_failover(
        &self,
        view: &TopologyView<'_>,
        server: KnownServer<'_>,
        until: Instant,
    ) -> bool {
        let was_long = is_long(until - self.since, view);
        // A slow answer may date from before the partition.
        let hears = |voter: &&ProbeAnswer<SentinelView>| {
            voter.info.assess_master() == MasterAssessment::Responsive && !is_long(voter.latency, view)
        };
        let is_near_down_after = view.now - self.since > view.down_after - view.down_after / 5;
        // A Sentinel stalls on its disk as it begins a failover, so the last word of a silent one counts too.
        let answers = view.observations.sentinels.values().filter_map(|sentinel| sentinel.last.as_ref());
        let may_replace = answers.filter(|answer| answer.at >= self.since).any(|answer| {
            match answer.info.assess_master() {
                MasterAssessment::Responsive => false,
                MasterAssessment::PingOverdue => is_near_down_after,
                MasterAssessment::MayFailOver => true,
            }
        });
        let is_at_risk = may_replace || view.votes_for(server).filter(hears).count() < view.majority();
        server.is(&self.of) && was_long && is_at_risk
    }
}

/// TCP's backoff about doubles a silence, so a short one still ends well before down-after.
fn is_long(silence: Duration, view: &TopologyView<'_>) -> bool {
    silence > view.down_after / 5
}
