//! Decides the next step of a rollout or a change of size, from one look at the members. Pure.
//!
//! The plan needs no memory, so a new controller goes on where the last one stopped.

mod churn;
mod concurrency;
mod observe;
mod resizes;
mod roller;
mod size;
#[cfg(test)]
mod tests;

pub use churn::Churn;
pub use concurrency::{Need, Turns};
pub use observe::{Sight, Workload, Workloads};
pub use resizes::Resize;
use rolecall_api::names::Component;
pub use roller::{Progress, Roller};

pub struct Situation {
    pub redis: Group,
    pub sentinels: Group,
    pub master: Option<usize>,
    pub has_had_master: bool,
    pub holds_master: bool,
    /// How many replicas the master needs in order to take writes.
    pub least_replicas: usize,
    /// Whether the data is within the `maxmemory` that new pods get.
    pub data_fits: bool,
    /// Whether a Sentinel still counts one that has been removed.
    pub has_stale_voters: bool,
}

pub struct Group {
    pub wanted: usize,
    /// Of the StatefulSet.
    pub size: usize,
    /// By ordinal. Pods that have been scaled away are here until they are gone.
    pub members: Vec<Member>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member {
    pub state: State,
    pub is_outdated: bool,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Settled,
    /// In sync, but Sentinel, Kubernetes or the controller has yet to vouch for it.
    Joining,
    Behind,
    Silent,
    /// Its server does not start.
    Stuck {
        has_data_to_lose: bool,
    },
    /// Terminating, or not there.
    Leaving,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// Of the Redis and the Sentinel StatefulSet.
    pub sizes: [usize; 2],
    pub next: Next,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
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
struct Seat {
    component: Component,
    ordinal: usize,
    state: State,
    is_outdated: bool,
}

pub fn plan(situation: &Situation) -> Plan {
    let goals = [size::redis_goal(situation), situation.sentinels.wanted];
    let Situation { redis, master, .. } = situation;
    // It is about to hand over, and to which pod is not known.
    let is_master_leaving = master.is_some_and(|it| redis.members[it].state == State::Leaving);
    let size = if is_master_leaving { goals[0].max(redis.size) } else { size::redis(situation, goals[0]) };
    Plan { sizes: [size, size::sentinels(situation)], next: next(situation, goals) }
}

/// Whether that plan must wait for other instances' rollouts. Mending what is broken never does.
pub fn need(situation: &Situation, plan: &Plan, is_first_look: bool) -> Need {
    let groups = [&situation.redis, &situation.sentinels];
    let has = |group: &Group, is_outdated| group.members.iter().any(|it| it.is_outdated == is_outdated);
    let adds_spare = plan.sizes[0] > situation.redis.size.max(situation.redis.wanted);
    match plan.next {
        Next::Done | Next::HoldMaster => Need::Done,
        _ if situation.master.is_none() || !groups.iter().any(|group| has(group, true)) => Need::NotNow,
        _ if is_first_look && groups.iter().any(|group| has(group, true) && has(group, false)) => {
            Need::Resume
        }
        Next::Restart(component, ordinal) => match groups[component as usize].members[ordinal].state {
            State::Settled | State::Joining => Need::Turn,
            _ => Need::NotNow,
        },
        Next::HandOver { .. } => Need::Turn,
        _ if adds_spare => Need::Turn,
        _ => Need::NotNow,
    }
}

fn next(situation: &Situation, goals: [usize; 2]) -> Next {
    let groups = [&situation.redis, &situation.sentinels];
    // Without a master no Redis pod is scaled away, and healing may be waiting for any of them.
    let staying = if situation.master.is_some() { goals[0] } else { goals[0].max(situation.redis.size) };
    let seats = seats(groups, [staying, goals[1]]);
    let is_master =
        |seat: &Seat| seat.component == Component::Redis && situation.master == Some(seat.ordinal);
    let others = || seats.iter().copied().filter(|seat| !is_master(seat));
    if let Some(seat) = others().find(|seat| is_dead_weight(situation, &seats, seat)) {
        return Next::Restart(seat.component, seat.ordinal);
    }
    let has_size =
        groups.iter().zip(goals).all(|(group, goal)| group.size == goal && group.members.len() == goal);
    let Some(master) = situation.master else {
        let is_done = has_size && !seats.iter().any(|seat| seat.is_outdated);
        return if is_done { Next::Done } else { Next::WaitForMaster };
    };
    let replicas = || others().filter(|seat| seat.component == Component::Redis && seat.ordinal < goals[0]);
    let successor =
        replicas().find(|seat| seat.state == State::Settled).map(|it| Next::HandOver { to: it.ordinal });
    if master >= goals[0] {
        return successor.or(wait_for(replicas())).unwrap_or(Next::WaitForSize);
    }
    if groups.iter().zip(goals).any(|(group, goal)| group.size.min(group.members.len()) < goal) {
        return Next::WaitForSize;
    }
    let victim = others().filter(|seat| seat.is_outdated).max_by_key(|seat| seat.state);
    let moves_master = situation.redis.members[master].is_outdated;
    let restarts_redis = replicas().any(|seat| seat.is_outdated) || (moves_master && !situation.holds_master);
    match victim {
        _ if restarts_redis && !situation.data_fits => Next::DataDoesNotFit,
        Some(victim) if victim.state == State::Settled && situation.has_stale_voters => Next::WaitForSize,
        Some(victim) => wait_for(seats.iter().copied().filter(|seat| holds_back(seat, &victim)))
            .unwrap_or(Next::Restart(victim.component, victim.ordinal)),
        None if restarts_redis => wait_for(others()).or(successor).unwrap_or(Next::WaitForSize),
        None if !has_size || situation.has_stale_voters => wait_for(others()).unwrap_or(Next::WaitForSize),
        None if moves_master => Next::HoldMaster,
        None => Next::Done,
    }
}

/// Those that stay, and those that are leaving. Of two equals the later is restarted first: a Sentinel, which holds no data.
fn seats(groups: [&Group; 2], goals: [usize; 2]) -> Vec<Seat> {
    let of_group = |component: Component| {
        let members = groups[component as usize].members.iter().enumerate();
        members
            .filter(move |(ordinal, member)| {
                *ordinal < goals[component as usize] || member.state == State::Leaving
            })
            .map(move |(ordinal, &Member { state, is_outdated })| Seat {
                component,
                ordinal,
                state,
                is_outdated,
            })
    };
    Component::BOTH.into_iter().flat_map(of_group).collect()
}

/// Whether `seat` must be settled before `victim` is restarted.
fn holds_back(seat: &Seat, victim: &Seat) -> bool {
    if (seat.component, seat.ordinal) == (victim.component, victim.ordinal) {
        return false;
    }
    // One that is of no use as it is waits only for the new pods to prove themselves. If it is a Sentinel,
    // it may itself be what keeps them from settling.
    let may_wait_for_victim = victim.component == Component::Sentinel && seat.state == State::Joining;
    victim.state <= State::Joining || (!seat.is_outdated && !may_wait_for_victim)
}

/// An outdated pod that cannot run is replaced out of turn, or undoing a bad change could never finish.
fn is_dead_weight(situation: &Situation, seats: &[Seat], seat: &Seat) -> bool {
    let kin = || seats.iter().filter(|other| other.component == seat.component && !other.is_outdated);
    let is_first = !kin().any(|other| other.state >= State::Silent);
    let may_be_bad = kin().any(|other| matches!(other.state, State::Behind | State::Stuck { .. }))
        || (seat.component == Component::Redis && !situation.data_fits);
    seat.is_outdated
        && match seat.state {
            State::Stuck { .. } if situation.master.is_some() => !may_be_bad,
            State::Stuck { has_data_to_lose } => is_first && !(has_data_to_lose && situation.has_had_master),
            State::Silent => is_first && !situation.has_had_master,
            _ => false,
        }
}

/// The worst of those that are not settled.
fn wait_for(seats: impl Iterator<Item = Seat>) -> Option<Next> {
    let worst = seats.filter(|seat| seat.state != State::Settled).max_by_key(|seat| seat.state);
    worst.map(|seat| Next::WaitFor(seat.component, seat.ordinal))
}
