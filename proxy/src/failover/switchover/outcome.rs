//! What has become of a switchover, judged from its two servers alone. Pure.
//!
//! Several may judge at once, and some late. So each step is safe to repeat, and a role changes only
//! for a node whose history is this switchover's own. An abort is safe at any time.

use rolecall_redis::info::{Link, Role, ServerInfo};
use rolecall_redis::run_id::RunId;

use super::plan::Plan;
use crate::failover::servers::{Fault, Node};

#[derive(Clone, Debug)]
pub enum Sight {
    Alive(ServerInfo),
    Dead,
    Restarted,
    Silent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// The target is master, and has every write.
    Switched,
    /// The target has the role as far as Sentinel should know, but one of the two has failed.
    Inherited,
    /// The old master never gave the role up.
    Unchanged,
    /// It gave the role up, and has it again.
    TakenBack { target_may_claim: bool },
    /// Sentinel, or a person, decides from here.
    OutOfOurHands,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Wait,
    Abort,
    DemoteTarget,
    /// Without Sentinels, or with a lone one, nobody else would replace the one that died.
    PromoteTarget,
    PromoteOld,
    Over(Fate),
}

impl Sight {
    pub fn of(seen: Result<Node, Fault>, expected: &RunId) -> Self {
        match seen {
            Ok(node) if node.info.run_id == *expected => Self::Alive(node.info),
            Ok(_) => Self::Restarted,
            Err(Fault::Refused) => Self::Dead,
            Err(_) => Self::Silent,
        }
    }
}

/// The usual cases, which need no look at a target that may be hanging.
pub fn by_old_master(plan: &Plan, old: &Sight, is_overdue: bool) -> Option<Verdict> {
    let Sight::Alive(old) = old else { return None };
    match &old.role {
        _ if old.is_handing_over => Some(if is_overdue { Verdict::Abort } else { Verdict::Wait }),
        Role::Master => (old.history.id == plan.history).then_some(Verdict::Over(Fate::Unchanged)),
        Role::Replica { of, .. } => {
            (of.as_ref() != Some(&plan.to_endpoint)).then_some(Verdict::Over(Fate::OutOfOurHands))
        }
    }
}

/// The target must have been seen after the old master.
pub fn by_both(plan: &Plan, old: &Sight, target: &Sight, is_overdue: bool) -> Verdict {
    use Sight::{Alive, Dead, Restarted, Silent};
    let is_promoted = |node: &ServerInfo| {
        node.role == Role::Master && node.fork.as_ref().is_some_and(|fork| fork.id == plan.history)
    };
    // A firewall can refuse us too, so the survivor must also have lost the other.
    let replace = |survivor: &ServerInfo, verdict| {
        if survivor.link() == Some(Link::Up) { Verdict::Wait } else { verdict }
    };
    let has_sentinels = plan.epoch.is_some();
    // Telling a lone Sentinel makes it forget the replicas, and a dead master cannot remind it.
    let can_leave_it_to_sentinel = has_sentinels && !plan.has_lone_sentinel;
    let has_taken_writes =
        |node: &ServerInfo| node.fork.as_ref().is_none_or(|fork| fork.offset != node.history.offset);
    let fate = match (old, target) {
        // Sentinel may have elected it since, and demotes a stray master by itself.
        (Alive(old), Alive(target)) if old.role == Role::Master && is_promoted(target) => {
            if !has_sentinels && !has_taken_writes(target) {
                return Verdict::DemoteTarget;
            }
            Fate::OutOfOurHands
        }
        (Alive(old), _) if old.role == Role::Master => {
            Fate::TakenBack { target_may_claim: matches!(target, Silent) && !has_sentinels }
        }
        (Alive(_), Alive(target)) if is_promoted(target) => Fate::Switched,
        (Alive(_), Alive(_)) => Fate::OutOfOurHands,
        (Alive(old), Dead) if !can_leave_it_to_sentinel => return replace(old, Verdict::PromoteOld),
        (Alive(_), Silent) if !is_overdue || !can_leave_it_to_sentinel => return Verdict::Wait,
        (Alive(_), Restarted) if !can_leave_it_to_sentinel => Fate::OutOfOurHands,
        // Sentinel replaces a master that is down far sooner than one that says it is a replica.
        (Alive(_), Dead | Restarted | Silent) => Fate::Inherited,
        (Silent, Alive(target)) if is_promoted(target) && is_overdue => Fate::Inherited,
        (Silent, _) => return Verdict::Wait,
        (Dead | Restarted, Alive(target)) if is_promoted(target) => Fate::Inherited,
        (Dead, Alive(target)) if !has_sentinels && target.history.id == plan.history => {
            return replace(target, Verdict::PromoteTarget);
        }
        (Dead | Restarted, _) => Fate::OutOfOurHands,
    };
    Verdict::Over(fate)
}

#[cfg(test)]
mod tests {
    use rolecall_redis::info::History;

    use super::super::plan::tests::{node, planned};
    use super::*;

    /// A node whose history `id` branched off `parent`.
    fn forked(role: Role, id: &str, parent: &str) -> Sight {
        let [history, fork] = [id, parent].map(|id| History { id: id.into(), offset: 50 });
        Sight::Alive(ServerInfo { role, history, fork: Some(fork), ..node(1).info })
    }

    fn judge(old: &Sight, target: &Sight, epoch: Option<u64>, is_overdue: bool) -> Verdict {
        let plan = Plan { epoch, ..planned([node(1), node(2)], &[]).unwrap() };
        by_old_master(&plan, old, is_overdue).unwrap_or_else(|| by_both(&plan, old, target, is_overdue))
    }

    fn demoted(link: Link) -> Sight {
        forked(Role::Replica { of: "10.0.0.1:6379".parse().ok(), link }, "new", "h")
    }

    #[test]
    fn nothing_is_decided_while_redis_can_still_go_either_way() {
        let stuck = Sight::Alive(ServerInfo { is_handing_over: true, ..node(0).info });
        let promoted = forked(Role::Master, "new", "h");
        assert_eq!(judge(&stuck, &promoted, None, false), Verdict::Wait);
        assert_eq!(judge(&stuck, &promoted, None, true), Verdict::Abort);
        assert_eq!(judge(&Sight::Silent, &Sight::Alive(node(1).info), Some(1), true), Verdict::Wait);
        assert_eq!(judge(&demoted(Link::Up), &promoted, None, true), Verdict::Over(Fate::Switched));
    }

    #[test]
    fn a_target_is_demoted_only_for_this_switchovers_own_abort() {
        let (untouched, aborted) = (Sight::Alive(node(0).info), forked(Role::Master, "back", "h"));
        let stray = forked(Role::Master, "new", "h");
        assert_eq!(judge(&aborted, &stray, None, true), Verdict::DemoteTarget);
        // In these two, a later switchover promoted it between our two looks.
        assert_eq!(judge(&untouched, &stray, None, true), Verdict::Over(Fate::Unchanged));
        let later = forked(Role::Master, "later", "back");
        assert_eq!(
            judge(&aborted, &later, None, true),
            Verdict::Over(Fate::TakenBack { target_may_claim: false })
        );
    }

    #[test]
    fn a_target_that_may_have_taken_writes_is_never_demoted() {
        let (aborted, mut elected) = (forked(Role::Master, "back", "h"), forked(Role::Master, "new", "h"));
        assert_eq!(judge(&aborted, &elected, Some(1), true), Verdict::Over(Fate::OutOfOurHands));
        if let Sight::Alive(elected) = &mut elected {
            elected.history.offset += 1;
        }
        assert_eq!(judge(&aborted, &elected, None, true), Verdict::Over(Fate::OutOfOurHands));
    }

    #[test]
    fn only_where_sentinel_cannot_and_only_for_the_dead_is_anyone_promoted() {
        let replica = |link| forked(Role::Replica { of: None, link }, "h", "older");
        assert_eq!(judge(&Sight::Dead, &replica(Link::Lost), None, false), Verdict::PromoteTarget);
        assert_eq!(judge(&demoted(Link::Lost), &Sight::Dead, None, false), Verdict::PromoteOld);
        let lone =
            Plan { epoch: Some(1), has_lone_sentinel: true, ..planned([node(1), node(2)], &[]).unwrap() };
        assert_eq!(by_both(&lone, &demoted(Link::Lost), &Sight::Dead, false), Verdict::PromoteOld);
        for (old, target, epoch, verdict) in [
            (Sight::Dead, replica(Link::Up), None, Verdict::Wait),
            (Sight::Silent, replica(Link::Lost), None, Verdict::Wait),
            (demoted(Link::Lost), Sight::Silent, None, Verdict::Wait),
            (Sight::Dead, replica(Link::Lost), Some(1), Verdict::Over(Fate::OutOfOurHands)),
            (demoted(Link::Lost), Sight::Dead, Some(1), Verdict::Over(Fate::Inherited)),
        ] {
            assert_eq!(judge(&old, &target, epoch, true), verdict, "{old:?} {target:?}");
        }
    }
}
