//! Decides which replicas and Sentinels need a repair while there is a master.

use rolecall_api::names::Component;
use rolecall_redis::info::ServerInfo;
use rolecall_servers::snapshot::ManagedView;

use super::{RecoveryBlocker, RecoveryInput, RecoveryPlan, RecoveryStep};

/// Plans for a live master that the Sentinels name.
pub fn plan(
    input: &RecoveryInput<'_>,
    master: usize,
    server: &ServerInfo,
) -> Result<RecoveryPlan, RecoveryBlocker> {
    let snapshot = input.snapshot;
    if let Some((other_master, _)) =
        snapshot.claimants().find(|(_, other)| other.descends_from(&server.history))
    {
        return Err(RecoveryBlocker::TwoMasters(master, other_master));
    }
    let names_master = |view: &ManagedView| input.membership.ordinal_of(view.master) == Some(master);
    let epochs = snapshot.views().filter(|view| names_master(view)).map(|view| view.epoch);
    let epoch = epochs.max().unwrap_or_default();
    // A Sentinel that knows of a later failover is about to win the others over.
    if snapshot.views().any(|view| !names_master(view) && view.epoch > epoch) {
        return Err(RecoveryBlocker::FailingOver);
    }
    let has_synced =
        |ordinal| snapshot.server(ordinal).is_some_and(|it| it.follows(server) && it.priority > 0);
    let mut record = input
        .record
        .clone()
        .with_master(master, server, epoch)
        .with_members(snapshot.servers.len(), has_synced);
    record
        .followers
        .extend(snapshot.answering().map(|(ordinal, _)| ordinal).filter(|ordinal| *ordinal != master));
    let mut repairs = Vec::from_iter((record != *input.record).then_some(RecoveryStep::Record(record)));
    repairs.extend(steps(input, master, server, epoch));
    Ok(RecoveryPlan { master: Ok(master), steps: Vec::new(), repairs })
}

/// The replicas come first, so that a new Sentinel finds them in the master's first INFO.
pub fn steps(
    input: &RecoveryInput<'_>,
    master: usize,
    master_server: &ServerInfo,
    epoch: u64,
) -> Vec<RecoveryStep> {
    let RecoveryInput { membership, snapshot, .. } = input;
    let addresses = membership.addresses(Component::Redis);
    let mut steps = Vec::new();
    for (server, seen) in snapshot.answering().filter(|(ordinal, _)| *ordinal != master) {
        // Sentinel demotes a stray master that it knows, and unlike us cannot race its own failover.
        let is_sentinels = seen.claims_master()
            && snapshot
                .views()
                .any(|view| view.replicas.iter().any(|known| known.address == addresses[server]));
        if !seen.is_told_to_follow(addresses[master]) && !is_sentinels {
            steps.push(RecoveryStep::Follow { server, master });
        }
    }
    for (sentinel, seen) in snapshot.sentinels.iter().enumerate() {
        let Ok(seen) = seen else { continue };
        steps.extend(
            seen.other_names.iter().map(|name| RecoveryStep::Forget { sentinel, name: name.clone() }),
        );
        steps.extend(match &seen.view {
            None => Some(RecoveryStep::Monitor { sentinel, master, epoch }),
            Some(view) if view.master != addresses[master] => {
                Some(RecoveryStep::Forget { sentinel, name: membership.master_name.clone() })
            }
            Some(view) => (membership.sentinel_settings.iter())
                .any(|(key, value)| view.numbers.get(key).is_some_and(|live| live != value))
                .then_some(RecoveryStep::Tune { sentinel }),
        });
    }
    if steps.is_empty() {
        steps.extend(to_reset(input, master_server).map(|sentinel| RecoveryStep::Reset {
            sentinel,
            master,
            epoch,
        }));
    }
    steps
}

/// Sentinel never forgets a member, and removed Sentinels still count towards its majority. A reset
/// blinds it until it has relearned the rest, so only one is reset, and only while all see everyone.
fn to_reset(input: &RecoveryInput<'_>, master: &ServerInfo) -> Option<usize> {
    let RecoveryInput { membership, snapshot, .. } = input;
    let sentinels = membership.addresses(Component::Sentinel);
    let sees_everyone = |view: &ManagedView| {
        let peers = view.peers.iter().filter(|peer| !peer.down && sentinels.contains(&peer.address));
        view.down_for.is_none()
            && peers.count() + 1 == sentinels.len()
            && master
                .replica_addresses()
                .iter()
                .all(|address| view.replicas.iter().any(|known| known.address == *address))
    };
    if snapshot.views().filter(|view| sees_everyone(view)).count() < sentinels.len() {
        return None;
    }
    let current =
        [sentinels.as_slice(), &membership.addresses(Component::Redis), &master.replica_addresses()].concat();
    let has_stale_member = |view: &ManagedView| {
        view.replicas
            .iter()
            .chain(&view.peers)
            .any(|member| member.down && !current.contains(&member.address))
    };
    snapshot.views_by_ordinal().find(|(_, view)| has_stale_member(view)).map(|(sentinel, _)| sentinel)
}
