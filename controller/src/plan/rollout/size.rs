//! Decides how many pods each StatefulSet may have for now.

use rolecall_redis::quorum::{is_majority, majority};

use super::{MemberState, PodGroup, RolloutInput, RolloutMember};

/// Returns the size to apply. A StatefulSet grows at once, and shrinks only as the rollout has `planned`.
pub fn size_to_apply(wanted: usize, planned: Option<usize>, current: Option<usize>) -> usize {
    wanted.max(planned.or(current).unwrap_or_default())
}

/// Returns how many Redis pods the membership lists. A pod that is scaled away stays until its readers have left.
pub fn pods_to_list(size: usize, listed: usize, exists: impl Fn(usize) -> bool) -> usize {
    (size..listed).rfind(|ordinal| exists(*ordinal)).map_or(size, |last| last + 1)
}

/// Returns one more than the spec's size while a rollout would otherwise leave no master, or one that takes no writes.
pub fn redis_goal(input: &RolloutInput) -> usize {
    let RolloutInput { redis, master, .. } = input;
    let is_due = |(ordinal, member): (usize, &RolloutMember)| {
        member.is_outdated && !(input.holds_master && *master == Some(ordinal))
    };
    let needs_spare = redis.wanted <= 1 + input.least_replicas
        && master.is_some()
        && input.data_fits
        && redis.members.iter().take(redis.wanted).enumerate().any(is_due);
    redis.wanted + usize::from(needs_spare)
}

/// Scaling down takes neither the master nor its last replica in sync.
pub fn redis(input: &RolloutInput, goal: usize) -> usize {
    let redis = &input.redis;
    let in_sync =
        |count| redis.members.iter().take(count).filter(|it| it.state <= MemberState::Joining).count();
    let is_safe = match input.master {
        Some(master) => {
            master < goal && in_sync(goal) >= in_sync(redis.size).min(goal).min(2 + input.least_replicas)
        }
        None => !input.has_had_master,
    };
    if is_safe { goal } else { goal.max(redis.size) }
}

/// Removed Sentinels count as voters until they are forgotten, which needs all the rest to answer.
/// So each step leaves a majority, unless only a longer one gets past a Sentinel that is down.
pub fn sentinels(input: &RolloutInput) -> usize {
    let PodGroup { size, wanted, ref members } = input.sentinels;
    let answering = |count| members.iter().take(count).filter(|it| it.state < MemberState::Silent).count();
    let (has_majority, step) =
        (is_majority(answering(size), size), wanted.max(majority(size).min(size.saturating_sub(1))));
    let next = [step, wanted].into_iter().find(|count| answering(*count) == *count);
    match next {
        _ if wanted >= size => wanted,
        _ if has_majority && input.has_stale_voters => size,
        Some(next) => next,
        None if has_majority => size,
        None => step,
    }
}
