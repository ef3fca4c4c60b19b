//! Tells a real fault from the states that a switchover passes through.
//!
//! | The snapshot shows | A switchover causes it | So recovery |
//! |---|---|---|
//! | No master, two masters, or Sentinels that name a replica | Yes | Waits |
//! | A replica that follows the wrong member | Yes | Waits |
//! | A Sentinel that monitors nothing, or a replica that follows no member | No | Repairs that member |
//! | The Sentinels name only servers that are down or have restarted | No | Acts in full |

use rolecall_api::names::Component;
use rolecall_api::stored::membership::Membership;
use rolecall_redis::info::ServerInfo;
use rolecall_servers::snapshot::{ManagedView, TopologySnapshot};

use super::{Plan, Step};

/// Says whether every server that a Sentinel names is down or has restarted. That also holds once recovery has made
/// the Sentinels forget it, so that a recovery that has begun can finish.
pub fn has_master_died(membership: &Membership, snapshot: &TopologySnapshot) -> bool {
    let has_died =
        |watch: &ManagedView| match membership.ordinal_of(watch.master).and_then(|it| snapshot.server(it)) {
            Some(node) => follows_no_member(membership, node),
            None => watch.down_for.is_some(),
        };
    snapshot.views().all(|(_, watch)| has_died(watch))
        && !snapshot.answering().any(|(_, node)| node.is_handing_over)
}

/// Keeps only the repairs of members that have restarted.
pub fn limit(plan: &mut Plan, membership: &Membership, snapshot: &TopologySnapshot) {
    let has_master = plan.master.is_ok();
    plan.steps.clear();
    plan.upkeep.retain(|step| match step {
        Step::Monitor { .. } => has_master,
        Step::Follow { node, .. } => {
            has_master && snapshot.server(*node).is_some_and(|it| follows_no_member(membership, it))
        }
        _ => false,
    });
}

/// A server starts like this if the Sentinels name no master, or name that server itself.
fn follows_no_member(membership: &Membership, node: &ServerInfo) -> bool {
    !node.claims_master()
        && !membership.addresses(Component::Redis).into_iter().any(|it| node.is_told_to_follow(it))
}
