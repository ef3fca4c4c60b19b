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

use super::{RecoveryPlan, RecoveryStep};

/// Says whether every server that a Sentinel names is down or has restarted. That also holds once recovery has made
/// the Sentinels forget it, so that a recovery that has begun can finish.
pub fn has_master_died(membership: &Membership, snapshot: &TopologySnapshot) -> bool {
    let has_died =
        |view: &ManagedView| match membership.ordinal_of(view.master).and_then(|it| snapshot.server(it)) {
            Some(server) => follows_no_member(membership, server),
            None => view.down_for.is_some(),
        };
    snapshot.views().all(has_died) && !snapshot.answering().any(|(_, server)| server.is_handing_over)
}

/// Keeps only the repairs of members that have restarted.
pub fn limit(plan: &mut RecoveryPlan, membership: &Membership, snapshot: &TopologySnapshot) {
    let has_master = plan.master.is_ok();
    plan.steps.clear();
    plan.repairs.retain(|step| match step {
        RecoveryStep::Monitor { .. } => has_master,
        RecoveryStep::Follow { server, .. } => {
            has_master && snapshot.server(*server).is_some_and(|it| follows_no_member(membership, it))
        }
        _ => false,
    });
}

/// A server starts like this if the Sentinels name no master, or name that server itself.
fn follows_no_member(membership: &Membership, server: &ServerInfo) -> bool {
    !server.claims_master()
        && !membership.addresses(Component::Redis).into_iter().any(|it| server.is_told_to_follow(it))
}
