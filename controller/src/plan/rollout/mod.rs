//! Decides the next step of a rollout or of a change of size.
//!
//! `observe` sums up each member's state, and [`plan`] picks the step, with `size` for the number of pods and `resizes`
//! for the pods that can change in place. That needs no memory, so a new controller goes on where the last one stopped.
//!
//! The rest only delays a step. `pacer` waits until it has been the same for a while, `concurrency` limits how many
//! instances roll at once, and `churn` stops a rollout while something else keeps replacing pods.
//!
//! Pods restart one at a time: the Sentinels, then the replicas, then the old master after a handover. Each step waits
//! for the other members to settle, so a new pod that does not come back halts the rollout, but a bad change whose pods
//! do start is not noticed.

mod churn;
mod concurrency;
mod observe;
mod pacer;
mod resizes;
mod size;
#[cfg(test)]
mod tests;

pub use churn::Churn;
pub use concurrency::{RolloutSlots, SlotNeed};
pub use observe::{RolloutView, Workload, Workloads};
pub use pacer::{RolloutPacer, RolloutProgress};
pub use resizes::PodResize;
use rolecall_api::names::Component;
pub use size::{pods_to_list, size_to_apply};

pub struct RolloutInput {
    pub redis: PodGroup,
    pub sentinels: PodGroup,
    pub master: Option<usize>,
    pub has_had_master: bool,
    pub holds_master: bool,
    /// The master needs this many replicas in order to take writes.
    pub least_replicas: usize,
    /// This is true if the data is within the `maxmemory` that new pods get.
    pub data_fits: bool,
    /// This is true while a Sentinel still counts a peer that has been removed.
    pub has_stale_voters: bool,
}

pub struct PodGroup {
    pub wanted: usize,
    /// This is the StatefulSet's number of replicas.
    pub size: usize,
    /// These are by ordinal. Pods that have been scaled away are here until they are gone.
    pub members: Vec<RolloutMember>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RolloutMember {
    pub state: MemberState,
    pub is_outdated: bool,
}

/// The states are ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MemberState {
    Settled,
    /// The member is in sync, but Sentinel, Kubernetes or the controller has yet to confirm that.
    Joining,
    Behind,
    Silent,
    /// Its server does not start.
    Stuck {
        has_data_to_lose: bool,
    },
    /// Its pod is terminating, or does not exist.
    Leaving,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RolloutPlan {
    /// These are the sizes of the Redis and the Sentinel StatefulSet.
    pub sizes: [usize; 2],
    pub next: RolloutStep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RolloutStep {
    Done,
    Restart(Component, usize),
    HandOver { to: usize },
    WaitFor(Component, usize),
    WaitForMaster,
    WaitForSize,
    HoldMaster,
    DataDoesNotFit,
}

#[derive(Clone, Copy)]
struct ListedMember {
    component: Component,
    ordinal: usize,
    state: MemberState,
    is_outdated: bool,
}

pub fn plan(input: &RolloutInput) -> RolloutPlan {
    let goals = [size::redis_goal(input), input.sentinels.wanted];
    let RolloutInput { redis, master, .. } = input;
    // A master that is leaving is about to hand over, and to which pod is not known.
    let is_master_leaving = master.is_some_and(|it| redis.members[it].state == MemberState::Leaving);
    let size = if is_master_leaving { goals[0].max(redis.size) } else { size::redis(input, goals[0]) };
    RolloutPlan { sizes: [size, size::sentinels(input)], next: next(input, goals) }
}

/// Says whether that plan must wait for other instances' rollouts. Mending what is broken never does.
pub fn need(input: &RolloutInput, plan: &RolloutPlan, is_first_pass: bool) -> SlotNeed {
    let groups = [&input.redis, &input.sentinels];
    let has = |group: &PodGroup, is_outdated| group.members.iter().any(|it| it.is_outdated == is_outdated);
    let adds_spare = plan.sizes[0] > input.redis.size.max(input.redis.wanted);
    match plan.next {
        RolloutStep::Done | RolloutStep::HoldMaster => SlotNeed::Done,
        _ if input.master.is_none() || !groups.iter().any(|group| has(group, true)) => SlotNeed::NotNow,
        _ if is_first_pass && groups.iter().any(|group| has(group, true) && has(group, false)) => {
            SlotNeed::Resume
        }
        RolloutStep::Restart(component, ordinal) => match groups[component as usize].members[ordinal].state {
            MemberState::Settled | MemberState::Joining => SlotNeed::Slot,
            _ => SlotNeed::NotNow,
        },
        RolloutStep::HandOver { .. } => SlotNeed::Slot,
        _ if adds_spare => SlotNeed::Slot,
        _ => SlotNeed::NotNow,
    }
}

fn next(input: &RolloutInput, goals: [usize; 2]) -> RolloutStep {
    let groups = [&input.redis, &input.sentinels];
    // Without a master no Redis pod is scaled away, and recovery may be waiting for any of them.
    let staying = if input.master.is_some() { goals[0] } else { goals[0].max(input.redis.size) };
    let members = members(groups, [staying, goals[1]]);
    let is_master =
        |member: &ListedMember| member.component == Component::Redis && input.master == Some(member.ordinal);
    let others = || members.iter().copied().filter(|member| !is_master(member));
    if let Some(member) = others().find(|member| is_replaceable_at_once(input, &members, member)) {
        return RolloutStep::Restart(member.component, member.ordinal);
    }
    let has_size =
        groups.iter().zip(goals).all(|(group, goal)| group.size == goal && group.members.len() == goal);
    let Some(master) = input.master else {
        let is_done = has_size && !members.iter().any(|member| member.is_outdated);
        return if is_done { RolloutStep::Done } else { RolloutStep::WaitForMaster };
    };
    let replicas =
        || others().filter(|member| member.component == Component::Redis && member.ordinal < goals[0]);
    let successor = replicas()
        .find(|member| member.state == MemberState::Settled)
        .map(|it| RolloutStep::HandOver { to: it.ordinal });
    if master >= goals[0] {
        return successor.or(wait_for(replicas())).unwrap_or(RolloutStep::WaitForSize);
    }
    if groups.iter().zip(goals).any(|(group, goal)| group.size.min(group.members.len()) < goal) {
        return RolloutStep::WaitForSize;
    }
    let next_to_restart = others().filter(|member| member.is_outdated).max_by_key(|member| member.state);
    let moves_master = input.redis.members[master].is_outdated;
    let restarts_redis = replicas().any(|member| member.is_outdated) || (moves_master && !input.holds_master);
    match next_to_restart {
        _ if restarts_redis && !input.data_fits => RolloutStep::DataDoesNotFit,
        Some(next_to_restart) if next_to_restart.state == MemberState::Settled && input.has_stale_voters => {
            RolloutStep::WaitForSize
        }
        Some(next_to_restart) => {
            wait_for(members.iter().copied().filter(|member| holds_back(member, &next_to_restart)))
                .unwrap_or(RolloutStep::Restart(next_to_restart.component, next_to_restart.ordinal))
        }
        None if restarts_redis => wait_for(others()).or(successor).unwrap_or(RolloutStep::WaitForSize),
        None if !has_size || input.has_stale_voters => wait_for(others()).unwrap_or(RolloutStep::WaitForSize),
        None if moves_master => RolloutStep::HoldMaster,
        None => RolloutStep::Done,
    }
}

/// Lists the members that stay, and those that are leaving. Of two equals the later is restarted first, which is a
/// Sentinel, since it holds no data.
fn members(groups: [&PodGroup; 2], goals: [usize; 2]) -> Vec<ListedMember> {
    let of_group = |component: Component| {
        let members = groups[component as usize].members.iter().enumerate();
        members
            .filter(move |(ordinal, member)| {
                *ordinal < goals[component as usize] || member.state == MemberState::Leaving
            })
            .map(move |(ordinal, &RolloutMember { state, is_outdated })| ListedMember {
                component,
                ordinal,
                state,
                is_outdated,
            })
    };
    Component::BOTH.into_iter().flat_map(of_group).collect()
}

/// Says whether `member` must be settled before `next_to_restart` is restarted.
fn holds_back(member: &ListedMember, next_to_restart: &ListedMember) -> bool {
    if (member.component, member.ordinal) == (next_to_restart.component, next_to_restart.ordinal) {
        return false;
    }
    // A member that is of no use as it is waits only for the new pods to prove themselves. If it is a Sentinel,
    // it may itself be what keeps them from settling.
    let may_wait_for_it =
        next_to_restart.component == Component::Sentinel && member.state == MemberState::Joining;
    next_to_restart.state <= MemberState::Joining || (!member.is_outdated && !may_wait_for_it)
}

/// An outdated pod that cannot run is replaced out of turn, or undoing a bad change could never finish.
fn is_replaceable_at_once(input: &RolloutInput, members: &[ListedMember], member: &ListedMember) -> bool {
    let peers = || members.iter().filter(|other| other.component == member.component && !other.is_outdated);
    let is_first = !peers().any(|other| other.state >= MemberState::Silent);
    let may_be_bad = peers()
        .any(|other| matches!(other.state, MemberState::Behind | MemberState::Stuck { .. }))
        || (member.component == Component::Redis && !input.data_fits);
    member.is_outdated
        && match member.state {
            MemberState::Stuck { .. } if input.master.is_some() => !may_be_bad,
            MemberState::Stuck { has_data_to_lose } => {
                is_first && !(has_data_to_lose && input.has_had_master)
            }
            MemberState::Silent => is_first && !input.has_had_master,
            _ => false,
        }
}

/// Waits for the worst of the members that are not settled.
fn wait_for(members: impl Iterator<Item = ListedMember>) -> Option<RolloutStep> {
    let worst =
        members.filter(|member| member.state != MemberState::Settled).max_by_key(|member| member.state);
    worst.map(|member| RolloutStep::WaitFor(member.component, member.ordinal))
}
