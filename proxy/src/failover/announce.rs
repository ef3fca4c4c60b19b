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
    /// The old master may be out of reach and take the role back, with the Sentinels that do not answer. If a minority
    /// were told, its epoch would win once the partition ends, and all writes since then would be lost.
    pub needs_majority: bool,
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
        let lacks_majority = self.needs_majority && !is_majority(views.clone().count(), count);
        if views.clone().any(|view| view.has_failed_over_past(self.master, self.epoch)) {
            AnnounceAction::GiveUp
        } else if lacks_majority || views.any(|view| view.epoch < self.epoch && view.doubts_master()) {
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
        let (deadline, mut view_timeout) = (Instant::now() + ANNOUNCE_TIMEOUT, QUICK_VIEW_TIMEOUT);
        while Instant::now() < deadline {
            // A Sentinel that is slow to answer is not waited for here, unless most are slow.
            let quick_view = async |client: &mut AdminClient| {
                timeout(view_timeout, client.sentinel_view(self.name)).await.ok()?.ok()
            };
            let views = join_all(sentinels.iter_mut().map(quick_view)).await;
            if !is_majority(views.iter().flatten().count(), count) {
                view_timeout = deadline.saturating_duration_since(Instant::now()).min(2 * view_timeout);
            }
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
    fn a_minority_is_not_told_while_the_old_master_may_take_the_role_back() {
        let master = Endpoint::Address(([10, 0, 0, 2], 6379).into());
        let view = SentinelView::of(Endpoint::Address(([10, 0, 0, 1], 6379).into()), 1);
        for (needs_majority, answers, expected) in [
            (true, 1, AnnounceAction::Wait),
            (true, 2, AnnounceAction::Send),
            (false, 1, AnnounceAction::Send),
        ] {
            let announcement = Announcement {
                name: "m",
                master: &master,
                epoch: view.epoch + 1,
                is_for_lone_sentinel: false,
                needs_majority,
            };
            assert_eq!(announcement.action_for(&vec![Some(view.clone()); answers], 3), expected);
        }
    }
}
