//! This loop writes the status when it changes, and records an event for each transition.
//!
//! `plan::status` computes both. `refused_pods` fetches the one fact that no cache holds.

mod refused_pods;

use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use refused_pods::RefusedPods;
use rolecall_api::names::PROMOTE_ANNOTATION;
use rolecall_api::resource::{ConditionType, Reason, RedisFailoverStatus};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::{Leadership, events};
use crate::k8s::supervise::ErrorLog;
use crate::k8s::ticker::Ticker;
use crate::plan::event::EventReason;
use crate::plan::objects::Objects;
use crate::plan::status::history::PodLog;
use crate::plan::status::{StatusInput, annotations, transitions};
use crate::plan::{status, stored};

const TICK: Duration = Duration::from_millis(250);
const FIRST_START: Duration = Duration::from_secs(120);
const CACHE_LAG: Duration = Duration::from_secs(2);
/// If a release is still running this long after it was marked as uninstalled, the uninstall has failed.
const UNINSTALL_TIMEOUT: Duration = Duration::from_secs(120);

pub async fn run(leadership: &Leadership<'_>) {
    let pod_log = watch::Sender::new(PodLog::default());
    tokio::join!(note_passing_states(leadership, &pod_log), write_status_changes(leadership, &pod_log));
}

/// A deleted pod's last state and a mistyped promotion can both be gone before the status is next worked out.
async fn note_passing_states(leadership: &Leadership<'_>, pod_log: &watch::Sender<PodLog>) {
    let Leadership { context, key, objects, .. } = *leadership;
    let (mut objects, mut last_mistake) = (objects.clone(), None);
    loop {
        let (mistake, uid) = {
            let objects = objects.borrow_and_update();
            pod_log.send_modify(|log| log.observe(&objects.pods, Timestamp::now()));
            let check = |pod| annotations::mistyped_pod(key, pod, objects.membership(key)?.redis.len());
            (objects.annotation(PROMOTE_ANNOTATION).and_then(check), objects.resource_uid())
        };
        if let Some(message) = mistake.clone().filter(|_| mistake != last_mistake) {
            events::publish(context, key, uid, EventReason::PromoteRefused.warning(message)).await;
        }
        last_mistake = mistake;
        if objects.changed().await.is_err() {
            return;
        }
    }
}

async fn write_status_changes(leadership: &Leadership<'_>, pod_log: &watch::Sender<PodLog>) {
    let Leadership { context, key, objects, changes, .. } = *leadership;
    let (mut applied, mut assessed) = (leadership.applied.subscribe(), leadership.assessed.subscribe());
    let (mut objects, mut errors) = (objects.clone(), ErrorLog::default());
    // This holds what we last sent, and what the API server kept of it, since an outdated CRD drops fields.
    let mut written = None;
    let (release, mut refused_pods, mut has_been_ready) =
        (context.options.release_id(), RefusedPods::default(), false);
    let (mut differs_since, mut ticker) = (None, Ticker::new(TICK, Some(changes.clone())));
    loop {
        tokio::select! {
            () = ticker.tick() => {}
            Ok(()) = applied.changed() => sleep(TICK).await,
            Ok(()) = assessed.changed() => sleep(TICK).await,
        }
        let cached = objects.borrow().clone();
        refused_pods.refresh(context, key, &cached).await;
        let (now, applied, assessment) =
            (objects.borrow().clone(), applied.borrow().clone(), assessed.borrow().clone());
        let Some((resource, applied)) = now.resource().zip(applied) else { continue };
        // A new leader says nothing until it has had a look.
        let can_look =
            || now.membership(key).and(now.users(key)).is_some() && stored::check(key, &now).is_ok();
        if assessment.is_none() && can_look() {
            continue;
        }
        let (routed, topology) = context.fleet.view(key).unzip();
        let stored = RedisFailoverStatus::of(resource);
        if is_being_uninstalled(&stored, &release, context.started_at, Timestamp::now()) {
            continue;
        }
        let before = with_dropped_fields(stored, written.as_ref());
        has_been_ready |= before.is_true(ConditionType::Ready) || !before.master_changes.is_empty();
        pod_log.send_modify(|log| log.observe(&now.pods, Timestamp::now()));
        let pods = pod_log.borrow().clone();
        let input = StatusInput {
            key,
            applied: &applied,
            assessment: assessment.as_deref(),
            membership: assessment.as_ref().map(|it| &it.membership).or(routed.as_ref()),
            topology: &topology.unwrap_or_default(),
            durability: context.fleet.durability(key),
            objects: &now,
            crd_problem: context.crd_problem.borrow().clone(),
            release: &release,
            refused_pods: &refused_pods.causes,
            pod_log: &pods,
            earlier_renewal: context.earlier_renewal.get().copied(),
        };
        let after = status::describe(&input, &before, Timestamp::now());
        if after == before {
            differs_since = None;
            continue;
        }
        ticker.mark_active();
        if differs_since.get_or_insert_with(Instant::now).elapsed()
            < transitions::write_delay(&before, &after)
        {
            continue;
        }
        let patch = json!({"metadata": {"resourceVersion": resource.resource_version()}, "status": after});
        if let Some(kept) = errors.about("write the status", context.patch_status(key, patch).await).await {
            differs_since = None;
            let is_new = !has_been_ready
                && resource.creation_timestamp().is_some_and(|it| Timestamp::now() < it.0 + FIRST_START);
            for event in transitions::events_between(&before, &after, is_new) {
                events::publish(context, key, resource.uid(), event).await;
            }
            written = Some((after, RedisFailoverStatus::of(&kept)));
            let has_moved =
                |objects: &Objects| objects.resource().is_none_or(|cached| !Arc::ptr_eq(cached, resource));
            let _ = timeout(CACHE_LAG, objects.wait_for(has_moved)).await;
        }
    }
}

/// The chart marks the status just before it removes the proxies, and they must not turn it green again meanwhile.
fn is_being_uninstalled(
    stored: &RedisFailoverStatus,
    release: &str,
    started_at: Timestamp,
    now: Timestamp,
) -> bool {
    let mark = stored.condition(ConditionType::Available).filter(|it| {
        Reason::of(it) == Some(Reason::NotServed) && it.message.split(' ').any(|word| word == release)
    });
    mark.is_some_and(|it| {
        started_at < it.last_transition_time.0 && now < it.last_transition_time.0 + UNINSTALL_TIMEOUT
    })
}

/// Puts back what an outdated CRD dropped from our last write, so that it is neither written nor announced again.
fn with_dropped_fields(
    stored: RedisFailoverStatus,
    written: Option<&(RedisFailoverStatus, RedisFailoverStatus)>,
) -> RedisFailoverStatus {
    // A switchover writes its own field, which says nothing about the others.
    let with_switchover = |status: &RedisFailoverStatus| RedisFailoverStatus {
        switchover: stored.switchover.clone(),
        ..status.clone()
    };
    match written {
        Some((sent, kept)) if with_switchover(kept) == stored => with_switchover(sent),
        _ => stored,
    }
}

#[cfg(test)]
mod tests {
    use rolecall_api::resource::{MasterChange, SwitchoverStatus};

    use super::*;

    #[test]
    fn fields_that_an_outdated_crd_drops_are_remembered_across_a_switchover() {
        let kept = RedisFailoverStatus { redis: "3/3".into(), ..Default::default() };
        let sent = RedisFailoverStatus { master_changes: vec![MasterChange::default()], ..kept.clone() };
        let (written, switchover) = ((sent.clone(), kept.clone()), Some(SwitchoverStatus::default()));
        assert_eq!(with_dropped_fields(kept.clone(), Some(&written)), sent);
        let stored = RedisFailoverStatus { switchover: switchover.clone(), ..kept };
        assert_eq!(with_dropped_fields(stored, Some(&written)), RedisFailoverStatus { switchover, ..sent });
    }

    #[test]
    fn the_mark_of_an_uninstall_binds_only_earlier_proxies_and_only_for_a_while() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let available = json!({"type": "Available", "status": "True", "lastTransitionTime": at(0)});
        let mut stored: RedisFailoverStatus =
            serde_json::from_value(json!({"conditions": [available]})).unwrap();
        let mut stopped = stored.clone();
        stopped.mark_proxies_stopped(at(100));
        assert!(!is_being_uninstalled(&stopped, "shop/one", at(0), at(101)));
        stored.mark_not_served("shop/one", at(100));
        let holds = [(0, 99), (0, 101), (101, 102), (0, 300)]
            .map(|(start, now)| is_being_uninstalled(&stored, "shop/one", at(start), at(now)));
        assert_eq!(holds, [true, true, false, false]);
        assert!(!is_being_uninstalled(&stored, "shop/two", at(0), at(101)));
    }
}
