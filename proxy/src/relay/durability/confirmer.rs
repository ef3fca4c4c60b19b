//! The task that confirms a relay's held replies, one round at a time.
//!
//! A round reads the master's offset, which covers every reply that was read before the round began, and waits until
//! each replica of the in-sync set has reached that offset or is dropped. It asks all of them at once, since the
//! replicas usually have the write by then. Requests that arrive meanwhile share the next round.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::join_all;
use parking_lot::Mutex;
use rolecall_redis::durability::Durability;
use rolecall_redis::info::History;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tracing::{info, warn};

use super::in_sync::{InSyncSet, Stall, Trouble};
use super::offsets::OffsetReader;
use super::{ConfirmationRequest, DurabilityStats, WriteTarget};
use crate::relay::RelayConfig;
use crate::routing::{ReplicationView, Routing, RoutingState, ServerRef};

/// A replica that is behind is asked again at once this many times, and from then on every millisecond.
const QUICK_ATTEMPTS: u32 = 4;
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// This paces whatever waits for a server that fails, or for the next probe.
const RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// A round that lasts is checked this often for whether it is still worth finishing.
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);

struct Confirmer {
    config: RelayConfig,
    routing: Arc<Routing>,
    views: watch::Receiver<Option<ReplicationView>>,
    waiting: Vec<ConfirmationRequest>,
    in_sync: InSyncSet,
    /// The master's reader comes first, and then one for each member of the set.
    readers: Vec<OffsetReader>,
    stats: Arc<Mutex<DurabilityStats>>,
    reported_at: Instant,
}

/// Says what a round on the current master can do for a request.
#[derive(Debug, PartialEq, Eq)]
enum Coverage {
    Covered,
    /// A switchover is under way, and the routes may yet name the request's server or its successor.
    NotYet,
    Never,
}

pub(super) async fn run(
    config: RelayConfig,
    routing: Arc<Routing>,
    mut requests: mpsc::UnboundedReceiver<ConfirmationRequest>,
    stats: Arc<Mutex<DurabilityStats>>,
) {
    let (views, reported_at) = (routing.replication.subscribe(), Instant::now());
    let (waiting, in_sync, readers) = Default::default();
    let mut confirmer = Confirmer { config, routing, views, waiting, in_sync, readers, stats, reported_at };
    loop {
        if confirmer.waiting.is_empty() {
            tokio::select! {
                request = requests.recv() => match request {
                    Some(request) => confirmer.waiting.push(request),
                    None => return,
                },
                _ = confirmer.views.changed() => {}
            }
        }
        confirmer.waiting.extend(std::iter::from_fn(|| requests.try_recv().ok()));
        confirmer.take_turn().await;
        if !confirmer.waiting.is_empty() {
            confirmer.routing.probes.request();
            sleep(RETRY_INTERVAL).await;
        }
    }
}

impl Confirmer {
    /// Confirms or fails the requests that it can, and leaves the others waiting.
    async fn take_turn(&mut self) {
        let snapshot = self.routing.snapshot();
        let (state, now) = (&snapshot.state, Instant::now());
        if state.durability == Durability::Async {
            (self.in_sync, self.readers) = Default::default();
            self.confirm(|_| true);
            return self.report(state);
        }
        let limit = self.config.hold_timeout_in(state);
        self.waiting.retain(|it| now - it.since < limit && coverage(state, &it.target) != Coverage::Never);
        let Some(needs_check) = self.update_set(state, now) else { return };
        if self.waiting.is_empty() && !needs_check {
            return;
        }
        let (routing, members) = (&self.routing, self.in_sync.members());
        let oldest = self.waiting.first().map_or(now, |request| request.since);
        let is_outdated = || {
            let is_listed =
                |view: &ReplicationView| members.iter().all(|it| view.candidate(&it.run_id).is_some());
            oldest.elapsed() >= limit || !routing.replication.borrow().as_ref().is_some_and(is_listed)
        };
        let review = async {
            loop {
                sleep(REVIEW_INTERVAL).await;
                if is_outdated() {
                    break;
                }
            }
        };
        let dropped = tokio::select! {
            biased;
            dropped = round(&mut self.readers, routing) => dropped,
            () = routing.wait_for(|later| (!is_same_term(state, later)).then_some(())) => return,
            () = review => return,
        };
        if !is_same_term(state, &routing.snapshot().state) {
            return;
        }
        for (replica, trouble) in &dropped {
            warn!(replica = %replica.address, ?trouble, "replica is out of sync; replies no longer wait for it");
            self.in_sync.remove(replica, Instant::now());
        }
        let is_enough =
            |view: &ReplicationView| self.in_sync.is_enough(view, state.durability, Instant::now());
        if self.views.borrow().as_ref().is_some_and(is_enough) {
            self.confirm(|target| coverage(state, target) == Coverage::Covered);
        }
        if !dropped.is_empty() {
            self.update_set(state, Instant::now());
        }
    }

    /// Gives `None` while there is no master to ask. Otherwise it says whether a round is due even with no request: to
    /// connect to a server ahead of time, or to find out whether a member that looks unfit has stalled.
    fn update_set(&mut self, state: &RoutingState, now: Instant) -> Option<bool> {
        let master = state.routes.named_master()?;
        let views = self.views.borrow_and_update();
        let view = views.as_ref().filter(|view| view.master == *master)?;
        let is_handover = state.last_handover().is_some_and(|it| it.to.run_id == master.run_id);
        self.in_sync.update(view, state.durability, is_handover, now);
        let members = self.in_sync.members();
        let has_candidates = !view.candidates.is_empty();
        let wanted = || [master].into_iter().chain(members);
        let is_new = !self.readers.iter().map(|it| &it.server).eq(wanted());
        if is_new {
            let mut old = std::mem::take(&mut self.readers);
            self.readers.extend(wanted().map(|server| {
                let kept = old.extract_if(.., |it| it.server == *server).next();
                kept.unwrap_or_else(|| OffsetReader::new(server.clone()))
            }));
        }
        let has_unfit_member = view.candidates.iter().any(|it| !it.is_fit && members.contains(&it.server));
        drop(views);
        self.report(state);
        Some((is_new && has_candidates) || has_unfit_member)
    }

    fn confirm(&mut self, is_covered: impl Fn(&WriteTarget) -> bool) {
        let (now, mut stats) = (Instant::now(), self.stats.lock());
        for request in self.waiting.extract_if(.., |request| is_covered(&request.target)) {
            stats.waits += 1;
            stats.total_seconds_waited += (now - request.since).as_secs_f64();
            // The client may have closed meanwhile.
            let _ = request.confirmed.send(());
        }
    }

    /// Brings the statistics and the log up to date, and holds new writes while they could not be confirmed.
    fn report(&mut self, state: &RoutingState) {
        let (mode, members, mut stats) = (state.durability, self.in_sync.members(), self.stats.lock());
        let elapsed = std::mem::replace(&mut self.reported_at, Instant::now()).elapsed();
        stats.total_seconds_alone += if stats.is_alone { elapsed.as_secs_f64() } else { 0.0 };
        if !members.iter().map(|it| &it.address).eq(&stats.in_sync) {
            for replica in members.iter().filter(|it| !stats.in_sync.contains(&it.address)) {
                info!(replica = %replica.address, "replica is in sync; replies wait for it");
            }
            stats.in_sync = members.iter().map(|it| it.address).collect();
        }
        let is_alone =
            mode == Durability::Preferred && state.routes.has_several_servers && members.is_empty();
        if is_alone && !stats.is_alone {
            warn!("no replica is in sync; the master acknowledges writes alone");
        }
        (stats.mode, stats.is_alone) = (mode, is_alone);
        let holds_writes = self.in_sync.holds_writes(mode);
        if holds_writes != self.routing.snapshot().state.holds_writes {
            self.routing.change(|state| state.holds_writes = holds_writes);
        }
    }
}

fn is_same_term(earlier: &RoutingState, later: &RoutingState) -> bool {
    (earlier.generation(), earlier.durability, earlier.is_paused(), earlier.routes.named_master())
        == (later.generation(), later.durability, later.is_paused(), later.routes.named_master())
}

/// The target of a switchover has every write of the old master, so a round there covers those too.
fn coverage(state: &RoutingState, target: &WriteTarget) -> Coverage {
    let has_handed_over = state
        .last_handover()
        .is_some_and(|it| it.from == target.server && state.routes.is_master(&it.to.run_id));
    if target.failovers != state.generation().failovers {
        Coverage::Never
    } else if state.routes.is_master(&target.server) || has_handed_over {
        Coverage::Covered
    } else if state.is_paused() {
        Coverage::NotYet
    } else {
        Coverage::Never
    }
}

/// Returns once each replica has all that the master had at the start, except for those that it returns as dropped.
async fn round(readers: &mut [OffsetReader], routing: &Routing) -> Vec<(ServerRef, Trouble)> {
    let [master, replicas @ ..] = readers else { return Vec::new() };
    let point = master_offset(master, routing).shared();
    let waits = replicas.iter_mut().map(|replica| async {
        let trouble = wait_for_replica(replica, point.clone(), routing).await?;
        Some((replica.server.clone(), trouble))
    });
    tokio::join!(biased; point.clone(), join_all(waits)).1.into_iter().flatten().collect()
}

/// Gives the offset, and when it was read.
async fn master_offset(master: &mut OffsetReader, routing: &Routing) -> (History, Instant) {
    loop {
        if let Ok(position) = master.read(routing).await
            && let Some(view) = &*routing.replication.borrow()
            && view.knows(&master.server, &position.history)
        {
            return (position.history, Instant::now());
        }
        routing.probes.request();
        sleep(RETRY_INTERVAL).await;
    }
}

/// Gives `None` once the replica has reached that point, or else the trouble for which it may be dropped.
async fn wait_for_replica(
    replica: &mut OffsetReader,
    point: impl Future<Output = (History, Instant)> + Clone,
    routing: &Routing,
) -> Option<Trouble> {
    let last_trouble = Mutex::new(Trouble::Silent);
    let catch_up = async {
        for attempt in 0_u32.. {
            let answer = replica.read(routing).await;
            let Some(trouble) = Trouble::of(&answer, &point.clone().await.0) else { break };
            *last_trouble.lock() = trouble;
            if attempt >= QUICK_ATTEMPTS {
                sleep(if trouble == Trouble::Behind { POLL_INTERVAL } else { RETRY_INTERVAL }).await;
            }
        }
    };
    let may_drop = async {
        let (_, since) = point.clone().await;
        loop {
            sleep(RETRY_INTERVAL).await;
            let stall = Stall { since, trouble: *last_trouble.lock() };
            if routing
                .replication
                .borrow()
                .as_ref()
                .and_then(|it| it.backing)
                .is_some_and(|it| stall.allows_drop(it))
            {
                return stall.trouble;
            } else if stall.backing_due_at().is_some_and(|due_at| Instant::now() >= due_at) {
                routing.probes.request();
            }
        }
    };
    tokio::select! {
        biased;
        () = catch_up => None,
        trouble = may_drop => Some(trouble),
    }
}
