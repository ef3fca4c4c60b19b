//! What the members need while there is a master.

use rolecall_api::names::Component;
use rolecall_redis::info::ServerInfo;
use rolecall_servers::snapshot::ManagedView;

use super::{Obstacle, Plan, Situation, Step};

/// For a master that the Sentinels name.
pub fn plan(situation: &Situation<'_>, master: usize, node: &ServerInfo) -> Result<Plan, Obstacle> {
    let snapshot = situation.snapshot;
    if let Some((rival, _)) = situation.claimants().find(|(_, other)| other.descends_from(&node.history)) {
        return Err(Obstacle::TwoMasters(master, rival));
    }
    let names_master = |watch: &ManagedView| situation.membership.ordinal_of(watch.master) == Some(master);
    let epochs = snapshot.views().filter(|(_, watch)| names_master(watch)).map(|(_, watch)| watch.epoch);
    let epoch = epochs.max().unwrap_or_default();
    // One that knows of a later failover is about to win the others over.
    if snapshot.views().any(|(_, watch)| !names_master(watch) && watch.epoch > epoch) {
        return Err(Obstacle::FailingOver);
    }
    let has_synced = |ordinal| snapshot.server(ordinal).is_some_and(|it| it.follows(node) && it.priority > 0);
    let mut record = situation
        .record
        .clone()
        .with_master(master, node, epoch)
        .with_members(snapshot.servers.len(), has_synced);
    record
        .followers
        .extend(snapshot.answering().map(|(ordinal, _)| ordinal).filter(|ordinal| *ordinal != master));
    let mut upkeep = Vec::from_iter((record != *situation.record).then_some(Step::Record(record)));
    upkeep.extend(steps(situation, master, node, epoch));
    Ok(Plan { master: Ok(master), steps: Vec::new(), upkeep })
}

/// Replicas first, so that a new Sentinel finds them in the master's first INFO.
pub fn steps(situation: &Situation<'_>, master: usize, master_node: &ServerInfo, epoch: u64) -> Vec<Step> {
    let Situation { membership, snapshot, .. } = situation;
    let addresses = membership.addresses(Component::Redis);
    let mut steps = Vec::new();
    for (node, seen) in snapshot.answering().filter(|(ordinal, _)| *ordinal != master) {
        // Sentinel demotes a stray master that it knows, and unlike us cannot race its own failover.
        let is_sentinels = seen.claims_master()
            && snapshot
                .views()
                .any(|(_, watch)| watch.replicas.iter().any(|known| known.address == addresses[node]));
        if !seen.is_told_to_follow(addresses[master]) && !is_sentinels {
            steps.push(Step::Follow { node, master });
        }
    }
    for (sentinel, seen) in snapshot.sentinels.iter().enumerate() {
        let Ok(seen) = seen else { continue };
        steps.extend(seen.other_names.iter().map(|name| Step::Forget { sentinel, name: name.clone() }));
        steps.extend(match &seen.view {
            None => Some(Step::Monitor { sentinel, master, epoch }),
            Some(watch) if watch.master != addresses[master] => {
                Some(Step::Forget { sentinel, name: membership.master_name.clone() })
            }
            Some(watch) => (membership.sentinel_settings.iter())
                .any(|(key, value)| watch.numbers.get(key).is_some_and(|live| live != value))
                .then_some(Step::Tune { sentinel }),
        });
    }
    if steps.is_empty() {
        steps.extend(to_reset(situation, master_node).map(|sentinel| Step::Reset {
            sentinel,
            master,
            epoch,
        }));
    }
    steps
}

/// Sentinel never forgets a member, and removed Sentinels still count towards its majority. A reset
/// blinds it until it has relearned the rest, so only one is reset, and only while all see everyone.
fn to_reset(situation: &Situation<'_>, master: &ServerInfo) -> Option<usize> {
    let Situation { membership, snapshot, .. } = situation;
    let sentinels = membership.addresses(Component::Sentinel);
    let sees_everyone = |watch: &ManagedView| {
        let peers = watch.peers.iter().filter(|peer| !peer.down && sentinels.contains(&peer.address));
        watch.down_for.is_none()
            && peers.count() + 1 == sentinels.len()
            && master
                .replica_addresses()
                .iter()
                .all(|address| watch.replicas.iter().any(|known| known.address == *address))
    };
    if snapshot.views().filter(|(_, watch)| sees_everyone(watch)).count() < sentinels.len() {
        return None;
    }
    let current =
        [sentinels.as_slice(), &membership.addresses(Component::Redis), &master.replica_addresses()].concat();
    let has_stale_member = |watch: &ManagedView| {
        watch
            .replicas
            .iter()
            .chain(&watch.peers)
            .any(|member| member.down && !current.contains(&member.address))
    };
    snapshot.views().find(|(_, watch)| has_stale_member(watch)).map(|(sentinel, _)| sentinel)
}
