//! Finds reasons not to believe a server that says `role:master`, whoever names it. It is pure.
//!
//! The evidence is replication history. A promotion forks the history, so a server is disqualified if another was
//! promoted out of its history, or if a replica holds writes that it lacks, as after a restart with no data.
//!
//! A master that restarts from an append-only file cannot prove what it has, so it serves only once its replicas have
//! resynced. The proxy cannot stop that resync. It only keeps clients away while a better copy exists.

use std::net::SocketAddr;
use std::time::Duration;

use rolecall_redis::error::RedisError;
use rolecall_redis::info::{MasterLink, ServerInfo};

use super::view::{KnownServer, TopologyView};

/// A new claimant waits this long for a silent replica that may hold more. Without a bound, one dead replica would
/// keep a restarted master out for good.
const WAIT_FOR_SILENT_REPLICA: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Disqualification {
    #[error("is loading its data")]
    Loading,
    #[error("was replaced by {by}, which was promoted from its history")]
    Superseded { by: SocketAddr },
    #[error("was replaced, since its replica {by} has followed a successor")]
    Abandoned { by: SocketAddr },
    #[error("{by} has not finished handing over; if this lasts, run FAILOVER ABORT there")]
    Unconfirmed { by: SocketAddr },
    #[error("lacks writes that the replica {held_by} holds; promote that replica, or let it resync")]
    LacksWrites { held_by: SocketAddr },
    #[error("has restarted, and {silent}, which may hold more, does not answer")]
    MayLackWrites { silent: SocketAddr },
}

/// `last_master` is the server that this proxy last routed to, as it last was.
pub fn disqualification(
    view: &TopologyView<'_>,
    claimant: KnownServer<'_>,
    last_master: Option<(SocketAddr, &ServerInfo)>,
) -> Option<Disqualification> {
    let is_last_master = last_master.is_some_and(|(_, last)| claimant.is(&last.run_id));
    // The process that was our master loads only when it is told to, as by DEBUG RELOAD, and keeps its clients.
    if claimant.info.loading && !is_last_master {
        return Some(Disqualification::Loading);
    }
    if let Some(descendant) = descendant(view, claimant) {
        return Some(Disqualification::Superseded { by: descendant.address });
    }
    let may_take_it_back = |other: &KnownServer<'_>| {
        other.info.is_handing_over && other.is_alive() && claimant.info.descends_from(&other.info.history)
    };
    if let Some(giver) = view.others(claimant).find(may_take_it_back) {
        return Some(Disqualification::Unconfirmed { by: giver.address });
    }
    if is_last_master {
        return None;
    }
    traces_of_successor(view, claimant, last_master)
        .or_else(|| lost_writes(view, claimant, last_master.map(|(_, last)| last)))
}

pub fn descendant<'a>(view: &TopologyView<'a>, claimant: KnownServer<'a>) -> Option<KnownServer<'a>> {
    let reinstated = is_reinstated(view, claimant);
    view.others(claimant).find(|other| {
        other.info.claims_master()
            && other.info.descends_from(&claimant.info.history)
            && (view.is_recent(*other) || !reinstated)
    })
}

/// A descendant may have taken writes before it died, so its claim stands until Sentinel,
/// or whoever attaches a replica, settles on the ancestor again.
fn is_reinstated(view: &TopologyView<'_>, ancestor: KnownServer<'_>) -> bool {
    view.has_sentinels() || has_follower(view, ancestor)
}

/// A descendant that has restarted, or has never answered us, cannot speak for itself.
fn traces_of_successor(
    view: &TopologyView<'_>,
    claimant: KnownServer<'_>,
    last_master: Option<(SocketAddr, &ServerInfo)>,
) -> Option<Disqualification> {
    let history = &claimant.info.history;
    if is_reinstated(view, claimant) {
        return None;
    }
    if let Some((by, _)) = last_master.filter(|(_, last)| last.descends_from(history)) {
        return Some(Disqualification::Superseded { by });
    }
    let mut replicas = view.others(claimant).filter(|other| other.is_alive() && other.info.link().is_some());
    replicas
        .find(|replica| replica.info.forked_from(history))
        .map(|replica| Disqualification::Abandoned { by: replica.address })
}

fn lost_writes(
    view: &TopologyView<'_>,
    claimant: KnownServer<'_>,
    last_master: Option<&ServerInfo>,
) -> Option<Disqualification> {
    let waits_for_silent = view.now.duration_since(claimant.known_since) < WAIT_FOR_SILENT_REPLICA;
    let rebooted = !claimant.info.was_replica && view.is_new_to_sentinel(claimant);
    let holder = view.others(claimant).find(|replica| {
        let Some(link) = replica.info.link() else { return false };
        let history = &replica.info.history;
        let is_there =
            replica.is_alive() || (waits_for_silent && *replica.contact != Err(RedisError::Refused));
        // A replica that is loading has thrown its data away, or has yet to say what it has.
        let holds_data = !replica.info.loading && (history.offset > 0 || link != MasterLink::NeverUp);
        // Promoting a replica that was a little behind is an ordinary failover.
        let carried_on = claimant.info.continues(history) || claimant.info.descends_from(history);
        // Any replica that is still syncing has some old history. Only the current one matters.
        let is_current = rebooted
            || last_master.map_or(link == MasterLink::Lost && !has_follower(view, claimant), |last| {
                last.history.id == history.id
            });
        is_there && holds_data && !carried_on && is_current
    });
    if let Some(holder) = holder {
        return Some(Disqualification::LacksWrites { held_by: holder.address });
    }
    let unheard = view.observations.servers.iter().find(|(_, server)| {
        server.last.is_none()
            && matches!(server.contact, Err(RedisError::Silent | RedisError::Unusable(_)))
            && rebooted
            && waits_for_silent
    });
    unheard.map(|(address, _)| Disqualification::MayLackWrites { silent: *address })
}

fn has_follower(view: &TopologyView<'_>, master: KnownServer<'_>) -> bool {
    view.others(master).any(|other| other.is_alive() && other.info.follows(master.info))
}
