//! Tells the Sentinels of a new master, as a peer would.
//!
//! No command does this without resetting their epochs, and Sentinel's own failover closes the
//! clients of every replica.

use std::time::{Duration, Instant};

use futures::future::join_all;
use rolecall_redis::client::sentinel_hello;
use rolecall_redis::endpoint::Endpoint;
use tokio::time::{sleep, timeout};

use super::servers::{Line, Member, Watch};

const KEEP_TRYING: Duration = Duration::from_secs(2);
const GLANCE: Duration = Duration::from_millis(50);

pub struct News<'a> {
    pub name: &'a str,
    pub master: &'a Endpoint,
    pub epoch: u64,
    pub is_for_lone: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Announced {
    /// That many name the new master, and they are a majority, or there are no Sentinels.
    Agreed(usize),
    /// Sentinel has failed over by itself.
    Overtaken,
    Unheard,
}

impl News<'_> {
    /// `count` is of all the Sentinels, reachable or not.
    pub async fn spread(&self, sentinels: &mut [Line], count: usize) -> Announced {
        let deadline = Instant::now() + KEEP_TRYING;
        while Instant::now() < deadline {
            // Sentinels pass the news on, so one failover under way must keep it from all. One that
            // is slow to answer is not waited for here.
            let glance = async |line: &mut Line| timeout(GLANCE, line.watch(self.name)).await.ok()?.ok();
            let watches = join_all(sentinels.iter_mut().map(glance)).await;
            if watches.iter().flatten().any(|watch| watch.has_failed_over_past(self.master, self.epoch)) {
                return Announced::Overtaken;
            }
            if !watches.iter().flatten().any(|watch| watch.epoch < self.epoch && watch.is_troubled) {
                let told = sentinels.iter_mut().zip(watches).map(|(line, watch)| self.tell(line, watch));
                let agreeing = join_all(told).await.into_iter().flatten().count();
                if 2 * agreeing > count {
                    return Announced::Agreed(agreeing);
                }
            }
            sleep(GLANCE).await;
        }
        Announced::Unheard
    }

    /// Gives `Some` if it then names the master.
    async fn tell(&self, line: &mut Line, watch: Option<Watch>) -> Option<()> {
        let Self { name, master, epoch, is_for_lone } = *self;
        let watch = match watch {
            Some(watch) => watch,
            None => line.watch(name).await.ok()?,
        };
        // One that has only forgotten its peers hears it from them.
        if watch.epoch < epoch && !watch.is_troubled && (is_for_lone || watch.peer.is_some()) {
            let itself =
                Member { endpoint: Endpoint::Address(line.address), run_id: watch.id.as_str().into() };
            let Member { endpoint: peer, run_id } = watch.peer.as_ref().unwrap_or(&itself);
            let hello = sentinel_hello(peer, &run_id.to_string(), name, master, epoch);
            let commands: [&[&str]; 2] =
                [&["PUBLISH", "__sentinel__:hello", &hello], &["SENTINEL", "RESET", name]];
            // A lone Sentinel has just taken itself for a peer, and must forget that.
            line.ask_all(&commands[..1 + usize::from(watch.peer.is_none())]).await.ok()?;
        }
        (line.watch(name).await.ok()?.master.endpoint == *master).then_some(())
    }
}
