//! Takes the steps of each pod's resize. They disturb no server, so all pods go at once.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use kube::core::Status;
use rolecall_api::names::REVISION_HASH_LABEL;
use serde_json::{Value, json};

use crate::k8s::requests::{Refused, Stale, call};
use crate::plan::event::EventReason;
use crate::plan::resize::{ATTEMPT_ANNOTATION, ResizeAttempt, ResizeDelay, ResizeStep, SIZES_ANNOTATION};
use crate::plan::rollout::PodResize;
use crate::reconcile::PassContext;
use crate::reconcile::patch::patch_metadata;

/// This is the pause after a failure, and between two attempts at preemption.
const RETRY: Duration = Duration::from_secs(5);
const FORBIDDEN: u16 = 403;

#[derive(Default)]
pub struct ResizeStage {
    /// This says why a step was refused, and when.
    failure: Option<(String, Instant)>,
    /// This holds why the last preemption failed, if it did, and when it was tried.
    preemption: Option<(Option<String>, Instant)>,
}

impl ResizeStage {
    pub fn failure(&self) -> Option<String> {
        Some(self.failure.as_ref()?.0.clone())
    }

    pub fn preemption_failure(&self) -> Option<String> {
        self.preemption.as_ref()?.0.clone()
    }

    pub(super) async fn act(&mut self, cx: &PassContext<'_>, resizes: &[PodResize], master: Option<usize>) {
        // Only a request is held back, so that an edit still takes effect at once.
        let is_held = self.failure.as_ref().is_some_and(|(_, at)| at.elapsed() < RETRY)
            && resizes.iter().all(|it| !matches!(it.step, ResizeStep::Record(_)))
            && resizes.iter().any(|it| matches!(it.step, ResizeStep::Request(_) | ResizeStep::Finish));
        if !is_held {
            let results = join_all(resizes.iter().map(|resize| cx.take(resize))).await;
            let error = results.into_iter().filter_map(Result::err).find(|error| !error.is::<Stale>());
            self.failure = error.map(|error| (format!("{error:#}"), Instant::now()));
        }
        let master = master.map(|ordinal| cx.key.redis_pod(ordinal));
        let is_deferred = |it: &&PodResize| matches!(it.step, ResizeStep::Wait(_, ResizeDelay::Deferred(_)));
        let deferred = resizes.iter().filter(is_deferred).find(|it| it.pod.metadata.name == master);
        match deferred.filter(|_| cx.context.options.evicts_neighbours) {
            None => self.preemption = None,
            Some(_) if self.preemption.as_ref().is_some_and(|(_, at)| at.elapsed() < RETRY) => {}
            Some(resize) => {
                let error = cx.preempt(&resize.pod).await.err();
                self.preemption = Some((error.map(|error| format!("{error:#}")), Instant::now()));
            }
        }
    }
}

impl PassContext<'_> {
    async fn take(&self, PodResize { pod, step, mark, revision_hash }: &PodResize) -> Result<()> {
        match step {
            ResizeStep::Record(attempt) => self.record_attempt(pod, attempt).await,
            ResizeStep::Request(attempt) => self.request_resize(pod, attempt.clone()).await,
            ResizeStep::Finish => {
                let annotations = json!({ATTEMPT_ANNOTATION: null, SIZES_ANNOTATION: mark});
                let labels = json!({REVISION_HASH_LABEL: revision_hash});
                self.patch_pod(pod, json!({"annotations": annotations, "labels": labels})).await?;
                let message = format!("{} has its new resources", pod.name_any());
                self.record_event(EventReason::Resized.normal(message)).await;
                Ok(())
            }
            ResizeStep::Refuse | ResizeStep::Wait(..) | ResizeStep::RollOut => Ok(()),
        }
    }

    async fn request_resize(&self, pod: &Pod, attempt: ResizeAttempt) -> Result<()> {
        let (api, name) = (self.context.api::<Pod>(self.key), pod.name_any());
        let patch = json!({"metadata": {"resourceVersion": pod.resource_version()}, "spec": {"containers": attempt.to.as_containers()}});
        let answer = call(api.patch_resize(&name, &PatchParams::default(), &Patch::Strategic(patch))).await;
        let error = match answer {
            Ok(pod) => {
                let accepted = ResizeAttempt { accepted_at: Some(Timestamp::now()), ..attempt };
                return self.record_attempt(&pod, &accepted).await;
            }
            Err(error) => error,
        };
        match error.downcast_ref().and_then(|Refused(status)| why_impossible(status)) {
            Some(why) => self.record_attempt(pod, &attempt.abandon(why)).await,
            None if Refused::code(&error) == Some(FORBIDDEN) => Err(anyhow!(
                "cannot resize {name} ({error}); it needs room in any quota, and the permission to patch pods/resize, which the chart's role grants"
            )),
            None => Err(error.context(format!("cannot resize {name}"))),
        }
    }

    async fn record_attempt(&self, pod: &Pod, attempt: &ResizeAttempt) -> Result<()> {
        let name = pod.name_any();
        self.patch_pod(pod, json!({"annotations": {ATTEMPT_ANNOTATION: json!(attempt).to_string()}})).await?;
        let event = match (&attempt.abandoned, attempt.accepted_at) {
            (Some(why), _) => {
                EventReason::ResizeAbandoned.warning(format!("{name} needs a restart instead: {why}"))
            }
            (None, None) => EventReason::ResizeStarted.normal(format!("Resizing {name} in place")),
            (None, Some(_)) => return Ok(()),
        };
        self.record_event(event).await;
        Ok(())
    }

    /// The write is a compare-and-swap, so that a late cache repeats nothing.
    async fn patch_pod(&self, pod: &Pod, mut metadata: Value) -> Result<()> {
        metadata["resourceVersion"] = pod.resource_version().into();
        patch_metadata(&self.context.api::<Pod>(self.key), &pod.name_any(), metadata).await
    }
}

/// A lack of rights or of quota is not among the reasons: a restart would hide the one, and fail on the other.
fn why_impossible(status: &Status) -> Option<String> {
    // A refusal can go on with the whole of the pod's spec.
    let first_line = status.message.lines().next().unwrap_or_default().chars().take(200).collect();
    let is_node_too_small =
        status.details.iter().flat_map(|it| &it.causes).any(|it| it.reason == "NodeCapacity");
    match status.code {
        404 | 405 => Some("this cluster cannot resize pods".into()),
        code => (code == 422 || is_node_too_small).then_some(first_line),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_new_pod_could_cure_falls_back_to_a_rollout() {
        for (code, message, cause, falls_back) in [
            (404, "the server could not find the requested resource", None, true),
            (422, "Pod QOS Class may not change as a result of resizing", None, true),
            (403, "Node didn't have enough allocatable resources: memory", Some("NodeCapacity"), true),
            (403, "exceeded quota: allocatable-memory", None, false),
            (403, "cannot patch resource \"pods/resize\"", None, false),
            (500, "etcdserver: request timed out", None, false),
        ] {
            let details = cause.map(|reason| json!({"causes": [{"reason": reason}]}));
            let status =
                serde_json::from_value(json!({"code": code, "message": message, "details": details}))
                    .unwrap();
            assert_eq!(why_impossible(&status).is_some(), falls_back, "{message}");
        }
    }
}
