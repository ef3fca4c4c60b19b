//! How many pods each StatefulSet may have for now.

use super::{Member, Situation, State};

/// One more than the spec's while a rollout would otherwise leave no master, or one that takes no writes.
pub fn redis_goal(situation: &Situation) -> usize {
    let Situation { redis, master, .. } = situation;
    let is_due = |(ordinal, member): (usize, &Member)| {
        member.is_outdated && !(situation.holds_master && *master == Some(ordinal))
    };
    let needs_spare = redis.wanted <= 1 + situation.least_replicas
        && master.is_some()
        && situation.data_fits
        && redis.members.iter().take(redis.wanted).enumerate().any(is_due);
    redis.wanted + usize::from(needs_spare)
}

/// Scaling down takes neither the master nor its last replica in sync.
pub fn redis(situation: &Situation, goal: usize) -> usize {
    let redis = &situation.redis;
    let in_sync = |count| redis.members.iter().take(count).filter(|it| it.state <= State::Joining).count();
    let is_safe = match situation.master {
        Some(master) => {
            master < goal && in_sync(goal) >= in_sync(redis.size).min(goal).min(2 + situation.least_replicas)
        }
        None => !situation.has_had_master,
    };
    if is_safe { goal } else { goal.max(redis.size) }
}

/// Those that are removed count as voters until they are forgotten, so each step leaves a majority.
pub fn sentinels(situation: &Situation) -> usize {
    let (size, wanted) = (situation.sentinels.size, situation.sentinels.wanted);
    let is_waiting = situation.has_stale_voters && situation.master.is_some();
    wanted.max(if is_waiting { size } else { (size / 2 + 1).min(size.saturating_sub(1)) })
}
