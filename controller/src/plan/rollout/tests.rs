//! Rollouts and changes of size, against a model of the StatefulSets.

use rolecall_api::names::Component;
use rolecall_api::names::Component::{Redis, Sentinel};

use super::MemberState::{Behind, Joining, Leaving, Settled, Silent};
use super::{MemberState, PodGroup, RolloutInput, RolloutMember, RolloutStep, SlotNeed, need, plan};

const STUCK: MemberState = MemberState::Stuck { has_data_to_lose: false };

fn old(state: MemberState) -> RolloutMember {
    RolloutMember { state, is_outdated: true }
}

fn new(state: MemberState) -> RolloutMember {
    RolloutMember { state, is_outdated: false }
}

/// Pod 0 is the master, and the Sentinels are current.
fn with(members: &[RolloutMember]) -> RolloutInput {
    let group = |members: &[RolloutMember]| PodGroup {
        wanted: members.len(),
        size: members.len(),
        members: members.into(),
    };
    RolloutInput {
        redis: group(members),
        sentinels: group(&[new(Settled); 3]),
        master: Some(0),
        has_had_master: true,
        holds_master: false,
        least_replicas: 0,
        data_fits: true,
        has_stale_voters: false,
    }
}

impl RolloutInput {
    fn group(&mut self, component: Component) -> &mut PodGroup {
        if component == Redis { &mut self.redis } else { &mut self.sentinels }
    }

    fn next(&self) -> RolloutStep {
        plan(self).next
    }

    fn in_sync(&self) -> usize {
        self.redis.members.iter().filter(|member| member.state <= Joining).count()
    }

    /// Follows the plan to its end, and gives its actions. Pods come up at random speeds.
    fn run(&mut self, seed: u64) -> Vec<RolloutStep> {
        let (mut rng, mut actions) = (fastrand::Rng::with_seed(seed), Vec::new());
        let least = self.in_sync().saturating_sub(1).min(self.redis.wanted.saturating_sub(1)).max(1);
        let least = least.max(self.in_sync().min(self.redis.wanted).min(1 + self.least_replicas));
        for _ in 0..2000 {
            let (before, plan) = (self.redis.size, plan(self));
            let master = self.master.unwrap();
            assert!(master < plan.sizes[0], "seed {seed}: the master is scaled away");
            match plan.next {
                RolloutStep::Done | RolloutStep::HoldMaster if self.in_sync() == before => return actions,
                RolloutStep::Restart(component, ordinal) => {
                    assert_ne!((component, ordinal), (Redis, master), "seed {seed}");
                    self.group(component).members[ordinal] = new(Leaving);
                    let mut all = self.redis.members.iter().chain(&self.sentinels.members);
                    assert!(all.by_ref().filter(|it| it.state == Leaving).count() == 1, "seed {seed}");
                }
                RolloutStep::HandOver { to } => {
                    assert_eq!(self.redis.members[to].state, Settled, "seed {seed}");
                    self.redis.members[master].state = Joining;
                    self.master = Some(to);
                }
                _ => {}
            }
            actions.extend(
                Some(plan.next)
                    .filter(|it| matches!(it, RolloutStep::Restart(..) | RolloutStep::HandOver { .. })),
            );
            assert!(self.in_sync() >= least, "seed {seed}: only {} in sync", self.in_sync());
            for component in Component::BOTH {
                // The new size is applied a little later.
                let (group, size) = (self.group(component), plan.sizes[component as usize]);
                group.size = if rng.bool() { size } else { group.size };
                group.members.resize(group.members.len().max(group.size), new(Leaving));
                for (ordinal, member) in group.members.iter_mut().enumerate() {
                    member.state = match member.state {
                        _ if ordinal >= group.size => Leaving,
                        state if rng.bool() => state,
                        Leaving => Silent,
                        Silent => Behind,
                        Behind => Joining,
                        _ => Settled,
                    };
                    member.is_outdated &= member.state != Leaving;
                }
                group.members.truncate(group.size + rng.usize(..3));
            }
        }
        panic!("seed {seed}: it does not end: {actions:?}");
    }
}

#[test]
fn sentinels_go_first_then_replicas_then_a_switchover_and_the_old_master() {
    let mut input = with(&[old(Settled); 3]);
    input.sentinels.members[1..].fill(old(Settled));
    let restarts =
        [(Sentinel, 2), (Sentinel, 1), (Redis, 2), (Redis, 1)].map(|(it, n)| RolloutStep::Restart(it, n));
    assert_eq!(
        input.run(0),
        [&restarts[..], &[RolloutStep::HandOver { to: 1 }, RolloutStep::Restart(Redis, 0)]].concat()
    );
}

#[test]
fn nothing_is_restarted_while_any_member_is_less_than_settled() {
    for state in [Joining, Behind, Silent, STUCK, Leaving] {
        assert_eq!(with(&[old(Settled), old(Settled), new(state)]).next(), RolloutStep::WaitFor(Redis, 2));
        assert_eq!(with(&[old(Settled), new(Settled), new(state)]).next(), RolloutStep::WaitFor(Redis, 2));
        assert_eq!(with(&[old(Settled), old(Behind), new(state)]).next(), RolloutStep::WaitFor(Redis, 2));
        let mut input = with(&[old(Settled); 3]);
        input.sentinels.members[0] = new(state);
        assert_eq!(input.next(), RolloutStep::WaitFor(Sentinel, 0));
    }
}

#[test]
fn a_pod_that_is_of_no_use_goes_first_so_that_undoing_a_bad_change_recovers() {
    for state in [Behind, Silent, STUCK] {
        assert_eq!(with(&[new(Settled), old(state), old(Settled)]).next(), RolloutStep::Restart(Redis, 1));
    }
    assert_eq!(with(&[new(Settled), old(STUCK), new(Leaving)]).next(), RolloutStep::Restart(Redis, 1));
}

#[test]
fn without_a_master_only_one_pod_that_cannot_run_and_holds_nothing_is_replaced() {
    let next = |members: &[RolloutMember], has_had_master| {
        RolloutInput { master: None, has_had_master, ..with(members) }.next()
    };
    assert_eq!(next(&[old(STUCK), old(STUCK), new(Behind)], true), RolloutStep::Restart(Redis, 0));
    assert_eq!(next(&[old(Silent), old(Silent)], false), RolloutStep::Restart(Redis, 0));
    for members in [
        [old(STUCK), new(STUCK)],
        [old(STUCK), new(Leaving)],
        [old(Silent), old(Behind)],
        [old(MemberState::Stuck { has_data_to_lose: true }), new(Behind)],
    ] {
        assert_eq!(next(&members, true), RolloutStep::WaitForMaster, "{members:?}");
    }
}

#[test]
fn a_spare_that_cannot_start_is_replaced_although_the_master_is_gone() {
    let mut input = RolloutInput { master: None, ..with(&[old(Behind), old(STUCK)]) };
    input.redis.wanted = 1;
    assert_eq!(input.next(), RolloutStep::Restart(Redis, 1));
}

#[test]
fn a_held_master_keeps_its_role_and_data_that_would_not_fit_stops_it_all() {
    for size in 1..4 {
        let mut held = RolloutInput { holds_master: true, ..with(&vec![old(Settled); size]) };
        assert_eq!((held.run(0).len(), held.next()), (size - 1, RolloutStep::HoldMaster));
        let tight = plan(&RolloutInput { data_fits: false, ..with(&vec![old(Settled); size]) });
        assert_eq!((tight.next, tight.sizes[0]), (RolloutStep::DataDoesNotFit, size));
    }
}

#[test]
fn a_lone_master_hands_over_to_a_spare_pod_and_back() {
    let mut input = with(&[old(Settled)]);
    assert_eq!(
        input.run(0),
        [RolloutStep::HandOver { to: 1 }, RolloutStep::Restart(Redis, 0), RolloutStep::HandOver { to: 0 }]
    );
    assert_eq!(input.redis.size, 1);
}

#[test]
fn scaling_down_waits_for_a_master_and_keeps_its_last_good_replica() {
    let size = |mut input: RolloutInput, wanted| {
        input.redis.wanted = wanted;
        plan(&input).sizes[0]
    };
    let broken = || with(&[new(Settled), new(STUCK), new(Settled), new(Settled)]);
    assert_eq!([1, 2, 3].map(|wanted| size(broken(), wanted)), [1, 4, 3]);
    assert_eq!(size(RolloutInput { master: None, ..broken() }, 3), 4);
    assert_eq!(size(RolloutInput { master: None, has_had_master: false, ..broken() }, 3), 3);
}

#[test]
fn scaling_down_leaves_a_stopping_master_its_successor() {
    let mut input = with(&[new(Leaving), new(Behind)]);
    input.redis.wanted = 1;
    assert_eq!(plan(&input).sizes[0], 2);
}

#[test]
fn sentinels_are_removed_a_minority_at_a_time() {
    let size = |size, has_stale_voters| {
        let sentinels = PodGroup { wanted: 1, size, members: vec![new(Settled); size] };
        plan(&RolloutInput { sentinels, has_stale_voters, ..with(&[new(Settled)]) }).sizes[1]
    };
    assert_eq!([7, 5, 3, 2, 1].map(|from| size(from, false)), [4, 3, 2, 1, 1]);
    assert_eq!(size(4, true), 4);
}

#[test]
fn any_change_ends_with_each_pod_restarted_at_most_once_and_the_master_never() {
    for seed in 0..2000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut members = |count| {
            (0..count).map(|_| RolloutMember { state: Settled, is_outdated: rng.bool() }).collect::<Vec<_>>()
        };
        let mut input = with(&members(1 + seed % 5));
        input.sentinels.members = members(3);
        input.master = Some(rng.usize(..input.redis.size));
        input.redis.wanted = rng.usize(1..6);
        input.least_replicas = rng.usize(..input.redis.wanted.min(3));
        input.sentinels.wanted = rng.usize(1..6);
        let actions = input.run(seed);
        let restarts: Vec<_> = actions.iter().filter(|it| matches!(it, RolloutStep::Restart(..))).collect();
        assert!(restarts.iter().enumerate().all(|(at, it)| !restarts[..at].contains(it)), "seed {seed}");
        assert!(actions.len() - restarts.len() <= 3, "seed {seed}: {actions:?}");
        for group in [input.redis, input.sentinels] {
            assert!(
                group.size == group.wanted && !group.members.iter().any(|it| it.is_outdated),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn a_halted_rollout_does_not_spread_to_an_old_pod_that_crashes() {
    for state in [Behind, STUCK] {
        assert_eq!(with(&[old(Settled), old(STUCK), new(state)]).next(), RolloutStep::WaitFor(Redis, 2));
    }
    assert_eq!(
        RolloutInput { data_fits: false, ..with(&[old(Settled), old(STUCK)]) }.next(),
        RolloutStep::DataDoesNotFit
    );
}

#[test]
fn a_sentinel_that_is_cut_off_is_replaced_although_the_others_wait_for_it() {
    let mut input = with(&[new(Settled), new(Joining)]);
    input.sentinels.members = vec![new(Joining), new(Joining), old(Behind)];
    assert_eq!(input.next(), RolloutStep::Restart(Sentinel, 2));
    input.sentinels.members = vec![old(Joining), old(Joining), new(Behind)];
    assert_eq!(input.next(), RolloutStep::WaitFor(Sentinel, 2));
}

#[test]
fn no_sentinel_is_removed_or_restarted_at_the_cost_of_the_majority() {
    let outcome = |members: &[RolloutMember], wanted, has_stale_voters| {
        let sentinels = PodGroup { wanted, size: members.len(), members: members.into() };
        let plan = plan(&RolloutInput { sentinels, has_stale_voters, ..with(&[new(Settled)]) });
        (plan.sizes[1], plan.next)
    };
    assert_eq!(
        outcome(&[new(Silent), new(Settled), new(Settled)], 1, false),
        (3, RolloutStep::WaitFor(Sentinel, 0))
    );
    assert_eq!(outcome(&[new(Settled), new(STUCK), new(STUCK)], 1, false).0, 1);
    assert_eq!(outcome(&[new(Settled), new(STUCK), new(Settled)], 1, false).0, 1);
    let five = [Settled, Settled, Silent, Settled, Settled].map(new);
    assert_eq!(outcome(&five, 3, false), (5, RolloutStep::WaitFor(Sentinel, 2)));
    assert_eq!(outcome(&[old(Settled); 3], 3, true), (3, RolloutStep::WaitForSize));
}

#[test]
fn replacing_a_pod_that_is_down_already_waits_for_no_other_instance() {
    for (state, expected) in [
        (Settled, SlotNeed::Slot),
        (Behind, SlotNeed::NotNow),
        (Silent, SlotNeed::NotNow),
        (STUCK, SlotNeed::NotNow),
    ] {
        let input = with(&[old(Settled), old(Settled), old(state)]);
        assert_eq!(input.next(), RolloutStep::Restart(Redis, 2));
        assert_eq!(need(&input, &plan(&input), false), expected, "{state:?}");
    }
}
