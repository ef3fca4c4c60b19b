//! Tests the steps of a pod's resize in place.

use serde_json::{Value, json};

use super::*;

const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn limit(memory: &str) -> Value {
    json!({"limits": {"memory": memory}})
}

fn goal(resources: Value) -> ResizeTarget {
    let sizes =
        Sizes::of(&[serde_json::from_value(json!({"name": "redis", "resources": resources})).unwrap()]);
    ResizeTarget {
        component: Component::Redis,
        mark: json!(sizes).to_string(),
        sizes,
        first_sizes: None,
        timeout: Duration::from_secs(600),
    }
}

/// A running pod, and what the controller and the kubelet do to it.
struct Rig(Value);

impl Rig {
    fn new(resources: Value) -> Self {
        let status = json!({"name": "redis", "image": "", "imageID": "", "ready": true, "restartCount": 0, "state": {"running": {}}, "resources": resources});
        Self(json!({
            "metadata": {"generation": 1, "annotations": {SIZES_ANNOTATION: goal(resources.clone()).mark}},
            "spec": {"containers": [{"name": "redis", "resources": resources}]},
            "status": {"containerStatuses": [status]},
        }))
    }

    fn next(&self, goal: &ResizeTarget, fit: MemoryFit, seconds: u64) -> Option<ResizeStep> {
        decide(
            &serde_json::from_value(self.0.clone()).unwrap(),
            goal,
            fit,
            START + Duration::from_secs(seconds),
        )
    }

    /// Takes the steps that are the controller's own, and gives the first that is not.
    fn advance(&mut self, goal: &ResizeTarget, fit: MemoryFit, seconds: u64) -> ResizeStep {
        for _ in 0..4 {
            let attempt = match self.next(goal, fit, seconds).unwrap() {
                ResizeStep::Record(attempt) => attempt,
                ResizeStep::Request(attempt) => {
                    self.0["spec"]["containers"] = attempt.to.as_containers().into();
                    self.0["metadata"]["generation"] =
                        (self.0["metadata"]["generation"].as_i64().unwrap() + 1).into();
                    ResizeAttempt { accepted_at: Some(START + Duration::from_secs(seconds)), ..attempt }
                }
                other => return other,
            };
            self.0["metadata"]["annotations"][ATTEMPT_ANNOTATION] = json!(attempt).to_string().into();
        }
        panic!("it does not settle");
    }

    fn leave_pending(&mut self, reason: &str) {
        let generation = &self.0["metadata"]["generation"];
        self.0["status"]["conditions"] = json!([{"type": "PodResizePending", "status": "True", "reason": reason, "observedGeneration": generation}]);
    }

    fn grant(&mut self) {
        self.0["status"]["containerStatuses"][0]["resources"] =
            self.0["spec"]["containers"][0]["resources"].clone();
    }
}

#[test]
fn only_the_containers_status_is_success() {
    let (mut rig, bigger) = (Rig::new(limit("1Gi")), goal(limit("2Gi")));
    assert_eq!(rig.next(&goal(limit("1024Mi")), MemoryFit::Fits, 0), None);
    assert!(matches!(
        rig.advance(&bigger, MemoryFit::Fits, 0),
        ResizeStep::Wait(_, ResizeDelay::Kubelet(None))
    ));
    assert_eq!(rig.0["spec"]["containers"][0]["resources"]["requests"]["memory"], "2048Mi");
    rig.grant();
    assert_eq!(rig.advance(&bigger, MemoryFit::Fits, 9999), ResizeStep::Finish);
}

#[test]
fn a_shrink_waits_for_maxmemory_and_one_below_the_data_never_falls_back() {
    let (mut rig, smaller) = (Rig::new(limit("1Gi")), goal(limit("500M")));
    assert_eq!(rig.next(&smaller, MemoryFit::DataTooLarge, 0), Some(ResizeStep::Refuse));
    assert!(matches!(
        rig.advance(&smaller, MemoryFit::MaxmemoryTooHigh, 0),
        ResizeStep::Wait(_, ResizeDelay::Maxmemory)
    ));
    assert_eq!(rig.advance(&smaller, MemoryFit::DataTooLarge, 9999), ResizeStep::Refuse);
    assert!(matches!(
        rig.advance(&smaller, MemoryFit::Fits, 9999),
        ResizeStep::Wait(_, ResizeDelay::Kubelet(_))
    ));
}

#[test]
fn deferred_waits_until_the_timeout_and_an_edit_or_a_revert_starts_afresh() {
    let (mut rig, huge) = (Rig::new(limit("1Gi")), goal(limit("9Gi")));
    rig.advance(&huge, MemoryFit::Fits, 0);
    rig.leave_pending("Deferred");
    assert!(matches!(
        rig.advance(&huge, MemoryFit::Fits, 600),
        ResizeStep::Wait(_, ResizeDelay::Deferred(_))
    ));
    assert_eq!(rig.advance(&huge, MemoryFit::Fits, 601), ResizeStep::RollOut);

    rig.leave_pending("Infeasible");
    assert!(matches!(
        rig.advance(&goal(limit("2Gi")), MemoryFit::Fits, 700),
        ResizeStep::Wait(_, ResizeDelay::Kubelet(_))
    ));
    rig.leave_pending("Infeasible");
    assert_eq!(rig.advance(&goal(limit("2Gi")), MemoryFit::Fits, 700), ResizeStep::RollOut);

    assert_eq!(rig.advance(&goal(limit("1Gi")), MemoryFit::Fits, 800), ResizeStep::Finish);
    assert_eq!(rig.0["spec"]["containers"][0]["resources"]["limits"]["memory"], "1024Mi");
}

#[test]
fn removing_an_amount_needs_a_rollout_unless_it_was_never_ours() {
    let both = json!({"limits": {"memory": "1Gi", "cpu": "1"}});
    assert_eq!(Rig::new(both.clone()).advance(&goal(limit("1Gi")), MemoryFit::Fits, 0), ResizeStep::RollOut);

    let mut added_and_undone = Rig::new(limit("1Gi"));
    added_and_undone.advance(&goal(both.clone()), MemoryFit::Fits, 0);
    assert_eq!(added_and_undone.advance(&goal(limit("1Gi")), MemoryFit::Fits, 0), ResizeStep::RollOut);

    let mut by_limit_range = Rig::new(both.clone());
    by_limit_range.0["metadata"]["annotations"][SIZES_ANNOTATION] = goal(limit("1Gi")).mark.into();
    assert_eq!(by_limit_range.next(&goal(limit("1Gi")), MemoryFit::Fits, 0), None);
    assert!(matches!(by_limit_range.advance(&goal(limit("2Gi")), MemoryFit::Fits, 0), ResizeStep::Wait(..)));

    let mut of_first_release = Rig::new(both);
    of_first_release.0["metadata"]["annotations"] = json!({});
    let bigger = ResizeTarget { first_sizes: Some(goal(limit("1Gi")).sizes), ..goal(limit("2Gi")) };
    assert!(matches!(of_first_release.advance(&bigger, MemoryFit::Fits, 0), ResizeStep::Wait(..)));
}

#[test]
fn a_server_that_keeps_failing_is_replaced_instead() {
    let mut rig = Rig::new(limit("1Gi"));
    rig.0["status"]["containerStatuses"][0]["restartCount"] = 3.into();
    rig.0["status"]["containerStatuses"][0]["state"] =
        json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}});
    assert_eq!(rig.advance(&goal(limit("2Gi")), MemoryFit::Fits, 0), ResizeStep::RollOut);
}

#[test]
fn on_a_cluster_that_cannot_resize_an_undone_change_restarts_nothing() {
    let (mut rig, bigger) = (Rig::new(limit("1Gi")), goal(limit("2Gi")));
    rig.0["status"]["containerStatuses"][0]["resources"].take();
    let Some(ResizeStep::Record(attempt)) = rig.next(&bigger, MemoryFit::Fits, 0) else {
        panic!("it does not begin")
    };
    rig.0["metadata"]["annotations"][ATTEMPT_ANNOTATION] = json!(attempt.abandon("404")).to_string().into();
    assert_eq!(rig.next(&bigger, MemoryFit::Fits, 0), Some(ResizeStep::RollOut));
    assert_eq!(rig.next(&goal(limit("1Gi")), MemoryFit::Fits, 0), Some(ResizeStep::Finish));
}
