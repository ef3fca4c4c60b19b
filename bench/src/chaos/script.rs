//! Turns a seed into rounds of steps. Pods and nodes are named by their role, and found when a round begins.

use std::mem::discriminant;
use std::time::Duration;

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Master,
    Replica,
    Sentinel,
    /// The proxy that holds the lease.
    Leader,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Act {
    /// The node with that pod loses power.
    PowerCut(Part),
    Partition(Part),
    Kill(Part),
    /// That pod's processes stop and later go on, as in a long fork or on a starved node.
    Freeze(Part),
    ApiFreeze,
    Delete(Part),
    Switchover,
    Rollout,
    Setting,
    Resize,
    Scale,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub act: Act,
    /// The time from the start of the round.
    pub after: Duration,
    /// How long a fault lasts, if it must be undone.
    pub lasts: Duration,
    /// This picks among pods of the same role.
    pub choice: usize,
}

impl Act {
    pub fn is_planned(self) -> bool {
        !matches!(self, Self::PowerCut(_) | Self::Partition(_) | Self::Kill(_) | Self::Freeze(_))
    }

    /// Clients of a proxy that stops are closed.
    pub fn may_fail_writes(self) -> bool {
        !self.is_planned() || self == Self::Delete(Part::Leader)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::PowerCut(_) => "Power cut",
            Self::Partition(_) => "Partition",
            Self::Kill(_) => "Container killed",
            Self::Freeze(_) => "Container frozen",
            Self::ApiFreeze => "API server frozen",
            Self::Delete(Part::Leader) => "Proxy pod deleted",
            Self::Delete(_) => "Server's pod deleted",
            Self::Switchover => "Switchover",
            Self::Rollout | Self::Setting | Self::Resize | Self::Scale => "Spec edited",
        }
    }
}

/// Returns one step, or two of different kinds that overlap.
pub fn round(seed: u64, number: u64) -> Vec<Step> {
    let mut rng = Rng::with_seed(seed << 32 | number);
    let first = Step { after: Duration::ZERO, ..step(&mut rng) };
    let second =
        Some(step(&mut rng)).filter(|it| discriminant(&it.act) != discriminant(&first.act) && rng.bool());
    [first].into_iter().chain(second).collect()
}

fn step(rng: &mut Rng) -> Step {
    let part = [Part::Master, Part::Master, Part::Replica, Part::Sentinel, Part::Leader][rng.usize(..5)];
    let act = match rng.u8(..20) {
        0..2 => Act::PowerCut(part),
        2..4 => Act::Partition(part),
        4..7 => Act::Kill(part),
        7 => Act::ApiFreeze,
        8..10 => Act::Delete(part),
        10..12 => Act::Switchover,
        12 => Act::Rollout,
        13 => Act::Setting,
        14 => Act::Resize,
        15 => Act::Scale,
        16 => Act::Freeze(part),
        17 => Act::Freeze(Part::Leader),
        _ => Act::Freeze(Part::Replica),
    };
    // Most faults end around down-after, where the races are. A few last until Kubernetes gives up on the node.
    let lasts = Duration::from_millis(if rng.u8(..10) == 0 { 70_000 } else { rng.u64(2_000..20_000) });
    Step { act, after: Duration::from_millis(rng.u64(..7_000)), lasts, choice: rng.usize(..60) }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_seed_always_gives_the_same_rounds_and_they_have_every_kind() {
        let rounds = |seed| (0..100).map(|number| round(seed, number)).collect::<Vec<_>>();
        assert!(rounds(1) == rounds(1) && rounds(1) != rounds(2));
        let kinds: BTreeSet<_> = rounds(1).concat().iter().map(|step| step.act.name()).collect();
        assert_eq!(kinds.len(), 9);
    }
}
