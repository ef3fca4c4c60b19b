//! Decides when a change of status is written, and which events go with it.

use std::time::Duration;

use rolecall_api::resource::{ConditionType, MasterChange, OldPasswordStatus, Reason, RedisFailoverStatus};

use crate::plan::event::{EventReason, InstanceEvent};

/// This is longer than a fork or a slow command stalls a server.
const STALL_TOLERANCE: Duration = Duration::from_secs(3);
/// These reasons warn of nothing.
const PLANNED: [Reason; 8] = [
    Reason::RollingOut,
    Reason::Queued,
    Reason::Resizing,
    Reason::Scaling,
    Reason::Paused,
    Reason::Bootstrapping,
    Reason::ReadyToCutOver,
    Reason::CutOverWaiting,
];
const LAG_INTERVAL: Duration = Duration::from_secs(30);

/// Returns how long the status must have differed before it is written.
pub fn write_delay(before: &RedisFailoverStatus, after: &RedisFailoverStatus) -> Duration {
    let has_new_master = after.master.is_some() && after.master != before.master;
    let identity = |it: &RedisFailoverStatus| {
        let process = it.master_process.as_ref().map(|it| (it.replication_id.clone(), it.has_aof));
        (process, it.memory.as_ref().map(|memory| memory.maxmemory_bytes))
    };
    let is_rolling = PLANNED.iter().any(|reason| after.has_reason(*reason));
    if has_new_master
        || (is_rolling && is_ready(before))
        || after.observed_generation != before.observed_generation
        || after.old_passwords != before.old_passwords
        || after.master_changes != before.master_changes
        || identity(after) != identity(before)
    {
        Duration::ZERO
    } else if after.conditions == before.conditions
        && after.redis == before.redis
        && after.sentinels == before.sentinels
        && after.master == before.master
        && after.durability == before.durability
    {
        LAG_INTERVAL
    } else if is_ready(before) || (is_serving_in_full(before) && !is_serving_in_full(after)) {
        STALL_TOLERANCE
    } else {
        Duration::ZERO
    }
}

/// An instance that is new and has never been ready passes through several kinds of unreadiness, and none is news.
/// An outage of a master that has served always is.
pub fn events_between(
    before: &RedisFailoverStatus,
    after: &RedisFailoverStatus,
    is_new: bool,
) -> Vec<InstanceEvent> {
    let mut events = Vec::new();
    if let Some(master) = after.master.as_ref().filter(|_| after.master != before.master) {
        events.push(EventReason::MasterChanged.normal(format!("The master is {master}")));
    }
    let is_known = |change: &MasterChange| {
        before
            .master_changes
            .iter()
            .any(|it| (&it.at, &it.from, &it.to) == (&change.at, &change.from, &change.to))
    };
    for change in after.master_changes.iter().rev().filter(|it| it.writes_may_be_lost && !is_known(it)) {
        let MasterChange { from, to, cause, outage_ms, .. } = change;
        let since = change.lost_since.as_deref().unwrap_or_default();
        events.push(EventReason::WritesMayBeLost.warning(format!(
            "Writes since {since} may be lost. The master changed from {from} to {to} with the cause {cause}, after an \
             outage of {outage_ms} ms. Check or replay what clients wrote since then"
        )));
    }
    let is_outage = before.is_true(ConditionType::Available) && !after.is_true(ConditionType::Available)
        || after.master_process.as_ref().is_some_and(|it| it.last_seen_at.is_some());
    let had = |old: &&OldPasswordStatus| before.old_passwords.iter().flatten().any(|it| it == *old);
    for OldPasswordStatus { user, valid_until } in after.old_passwords.iter().flatten().filter(|it| !had(it))
    {
        let message = format!("The user {user} has a new password. The old one works until {valid_until}");
        events.push(EventReason::PasswordChanged.normal(message));
    }
    for now in &after.conditions {
        let Some((kind, reason)) = ConditionType::of(now).zip(Reason::of(now)) else { continue };
        let is_bad = now.status == kind.status(false);
        let is_held = matches!(reason, Reason::UpdateWaiting | Reason::MasterHeld);
        let is_news = match kind {
            _ if before.condition(kind).and_then(Reason::of) == Some(reason) => false,
            ConditionType::Applied | ConditionType::Degraded => is_bad,
            ConditionType::UpToDate => is_held || reason == Reason::Halted,
            _ if is_bad => reason != Reason::Starting && (!is_new || is_ready(before) || is_outage),
            kind => kind == ConditionType::Ready,
        };
        // Ready repeats the others' reasons.
        if is_news && !events.iter().any(|event| event.reason == EventReason::Condition(reason)) {
            events.push(InstanceEvent {
                is_warning: is_bad && !is_held && !PLANNED.contains(&reason),
                reason: EventReason::Condition(reason),
                message: now.message.clone(),
            });
        }
    }
    events
}

fn is_serving_in_full(status: &RedisFailoverStatus) -> bool {
    status.redis.split_once('/').is_some_and(|(in_sync, all)| in_sync == all)
        && status.condition(ConditionType::Available).is_none_or(|it| it.status == "True")
}

fn is_ready(status: &RedisFailoverStatus) -> bool {
    status.is_true(ConditionType::Ready)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn status(master: &str, reason: &str, lag: i64) -> RedisFailoverStatus {
        let status = if reason == "Ready" { "True" } else { "False" };
        let ready = json!({"type": "Ready", "status": status, "reason": reason, "lastTransitionTime": "2026-01-01T00:00:00Z"});
        serde_json::from_value(json!({"master": master, "conditions": [ready], "nodes": [{"lagBytes": lag}]}))
            .unwrap()
    }

    #[test]
    fn a_hiccup_or_a_changing_lag_waits_but_a_new_master_or_a_recovery_does_not() {
        let (ready, behind) = (status("a", "Ready", 0), status("a", "ReplicaNotInSync", 8));
        assert_eq!(write_delay(&ready, &behind), STALL_TOLERANCE);
        assert_eq!(write_delay(&behind, &status("a", "ReplicaNotInSync", 16)), LAG_INTERVAL);
        assert_eq!(write_delay(&ready, &status("b", "ReplicaNotInSync", 0)), Duration::ZERO);
        assert_eq!(write_delay(&behind, &ready), Duration::ZERO);
        assert_eq!(
            write_delay(&behind, &RedisFailoverStatus { master: None, ..behind.clone() }),
            Duration::ZERO
        );
    }

    #[test]
    fn a_hiccup_also_waits_while_something_else_keeps_it_from_being_ready() {
        let contested = RedisFailoverStatus { redis: "2/2".into(), ..status("a", "OtherWriter", 0) };
        assert_eq!(
            write_delay(&contested, &RedisFailoverStatus { redis: "1/2".into(), ..contested.clone() }),
            STALL_TOLERANCE
        );
        assert_eq!(
            write_delay(&contested, &RedisFailoverStatus { redis: "2/2".into(), ..status("a", "Ready", 0) }),
            Duration::ZERO
        );
    }

    #[test]
    fn a_first_start_warns_of_nothing() {
        let (waiting, behind) = (status("a", "WaitingForPods", 0), status("a", "ReplicaNotInSync", 0));
        assert_eq!(events_between(&waiting, &behind, true), []);
        assert!(events_between(&waiting, &behind, false)[0].is_warning);
        assert!(events_between(&status("a", "Ready", 0), &behind, true)[0].is_warning);
    }

    #[test]
    fn an_outage_of_a_new_instance_is_a_warning() {
        let mut outage = status("a", "FailingOver", 0);
        outage.master_process =
            serde_json::from_value(json!({"lastSeenAt": "2026-01-01T00:00:00Z"})).unwrap();
        assert!(events_between(&status("a", "ReplicaNotInSync", 0), &outage, true)[0].is_warning);
    }

    #[test]
    fn only_a_possible_loss_warns_and_only_once() {
        let with = |cause: &str, writes_may_be_lost| RedisFailoverStatus {
            master_changes: vec![MasterChange {
                cause: cause.into(),
                writes_may_be_lost,
                ..Default::default()
            }],
            ..status("a", "Ready", 0)
        };
        let (ready, lossy) = (status("a", "Ready", 0), with("Unreachable", true));
        let warning = &events_between(&ready, &lossy, true)[0];
        assert!(warning.is_warning && warning.reason == EventReason::WritesMayBeLost);
        assert_eq!(write_delay(&ready, &lossy), Duration::ZERO);
        assert_eq!(events_between(&ready, &with("Requested", false), false), []);
        assert_eq!(events_between(&lossy, &with("NodeLost", true), false), []);
    }

    #[test]
    fn waiting_for_a_slot_is_no_warning() {
        assert!(!events_between(&status("a", "Ready", 0), &status("a", "Queued", 0), false)[0].is_warning);
    }
}
