//! Tells the Sentinels of a new master, as one of their peers would, and tries again until a majority names it.
//!
//! The announcement's epoch is one above the Sentinels' own, so a late one cannot undo a real failover. A SENTINEL
//! FAILOVER by hand in the same few milliseconds could take the same epoch and leave the Sentinels split. The proxies
//! then follow the majority.
//!
//! A lone Sentinel must be reset afterwards. That leaves it without replicas, and so unable to fail over, for up to
//! 10 s.

use std::time::{Duration, Instant};

use futures::future::join_all;
use rolecall_redis::client::AdminClient;
use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::quorum::is_majority;
use rolecall_redis::sentinel::{MasterAnnouncement, SentinelView};
use tokio::time::{sleep, timeout};

pub const ANNOUNCE_TIMEOUT: Duration = Duration::from_secs(2);
const QUICK_VIEW_TIMEOUT: Duration = Duration::from_millis(50);

pub struct Announcement<'a> {
    pub name: &'a str,
    pub master: &'a Endpoint,
    pub epoch: u64,
    pub is_for_lone_sentinel: bool,
    /// The old master may have taken the role back beyond a partition, and a higher epoch would then discard its
    /// writes. So the Sentinels are told only if a majority of them misses the old master too.
    pub old_may_revert: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AnnounceResult {
    /// That many Sentinels name the new master. They are a majority, unless there are no Sentinels.
    Agreed(usize),
    /// Sentinel has failed over by itself.
    Overtaken,
    NoMajority,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AnnounceAction {
    Send,
    Wait,
    GiveUp,
}

impl Announcement<'_> {
    /// Sentinels pass the announcement on, so a failover that one of them has under way must keep it from all.
    /// `count` is the number of all the Sentinels.
    pub fn action_for(&self, views: &[Option<SentinelView>], count: usize) -> AnnounceAction {
        let mut views = views.iter().flatten();
        let misses_old_master = views.clone().filter(|view| view.is_ping_overdue || view.epoch >= self.epoch);
        let is_unproved = self.old_may_revert && !is_majority(misses_old_master.count(), count);
        if views.clone().any(|view| view.has_failed_over_past(self.master, self.epoch)) {
            AnnounceAction::GiveUp
        } else if is_unproved || views.any(|view| view.epoch < self.epoch && view.doubts_master()) {
            AnnounceAction::Wait
        } else {
            AnnounceAction::Send
        }
    }

    /// A Sentinel that has only forgotten its peers is not told, and hears it from them.
    pub fn is_for(&self, view: &SentinelView) -> bool {
        view.epoch < self.epoch
            && !view.doubts_master()
            && (self.is_for_lone_sentinel || view.known_peer().is_some())
    }

    /// `count` is the number of all the Sentinels, including those that do not answer.
    pub async fn send(&self, sentinels: &mut [AdminClient], count: usize) -> AnnounceResult {
        let deadline = Instant::now() + ANNOUNCE_TIMEOUT;
        while Instant::now() < deadline {
            // A Sentinel that is slow to answer is not waited for here.
            let quick_view = async |client: &mut AdminClient| {
                timeout(QUICK_VIEW_TIMEOUT, client.sentinel_view(self.name)).await.ok()?.ok()
            };
            let views = join_all(sentinels.iter_mut().map(quick_view)).await;
            match self.action_for(&views, count) {
                AnnounceAction::GiveUp => return AnnounceResult::Overtaken,
                AnnounceAction::Wait => {}
                AnnounceAction::Send => {
                    let told = sentinels.iter_mut().zip(views).map(|(client, view)| self.tell(client, view));
                    let agreeing = join_all(told).await.into_iter().flatten().count();
                    if is_majority(agreeing, count) {
                        return AnnounceResult::Agreed(agreeing);
                    }
                }
            }
            sleep(QUICK_VIEW_TIMEOUT).await;
        }
        AnnounceResult::NoMajority
    }

    /// Returns `Some` if the Sentinel names the master afterwards.
    async fn tell(&self, client: &mut AdminClient, view: Option<SentinelView>) -> Option<()> {
        let Self { name, master, epoch, .. } = *self;
        let view = match view {
            Some(view) => view,
            None => client.sentinel_view(name).await.ok()?,
        };
        if self.is_for(&view) {
            let itself = Endpoint::Address(client.address);
            let (sender, sender_id) = view.known_peer().unwrap_or((&itself, &view.id));
            let commands =
                MasterAnnouncement { name, master, epoch }.commands(client.address, sender, sender_id);
            client.ask_all(&commands).await.ok()?;
        }
        (client.sentinel_view(name).await.ok()?.recorded.address == *master).then_some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn while_the_old_master_may_take_the_role_back_only_a_majority_that_misses_it_is_told() {
        use AnnounceAction::{Send, Wait};
        let [old, master] = [1, 2].map(|host| Endpoint::Address(([10, 0, 0, host], 6379).into()));
        let hears = Some(SentinelView::of(old, 1));
        let misses = hears.clone().map(|view| SentinelView { is_ping_overdue: true, ..view });
        let knows = Some(SentinelView::of(master.clone(), 2));
        for (old_may_revert, views, expected) in [
            (true, [&misses, &None, &None], Wait),
            (true, [&misses, &hears, &hears], Wait),
            (true, [&misses, &misses, &None], Send),
            (true, [&misses, &knows, &None], Send),
            (false, [&hears, &None, &None], Send),
        ] {
            let announcement = Announcement {
                name: "m",
                master: &master,
                epoch: 2,
                is_for_lone_sentinel: false,
                old_may_revert,
            };
            assert_eq!(announcement.action_for(&views.map(Clone::clone), 3), expected, "{views:?}");
        }
    }
}
