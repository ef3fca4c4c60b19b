//! Fences and rebuilds the pod that the resource's annotation names.
//!
//! The old server may still run, on a node that is only cut off. So first its address goes: no
//! proxy, Sentinel or replica reaches it again, and the master cannot take it for its successor.

use anyhow::Result;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, Service, ServiceSpec};
use kube::ResourceExt;
use kube::api::{Api, DeleteParams};
use rolecall_api::names::{Component, REPLACE_ANNOTATION};
use serde_json::{Value, json};

use crate::k8s::requests::{ApiObject, Stale, call, only_uid};
use crate::plan::event::EventReason;
use crate::plan::replacement::{ANNOTATION, Replacement, ReplacementPhase};
use crate::reconcile::PassContext;

impl PassContext<'_> {
    /// Takes one step, if any is due. Unless the spec is being applied, a deleted Service would not be made again.
    pub(super) async fn replace(&self, master: Option<usize>, is_applying: bool) -> Result<()> {
        let running = Replacement::read(self.objects.annotation(ANNOTATION))
            .filter(|it| it.phase == ReplacementPhase::Running);
        match (running, self.objects.annotation(REPLACE_ANNOTATION)) {
            (Some(running), _) if is_applying => self.continue_replacement(running, master).await,
            (None, Some(pod)) => {
                let begun = match is_applying {
                    true => Replacement::begin(self.input, pod, master),
                    false => Err("the spec is not being applied; see the condition Applied".into()),
                };
                let refusal = |message| Replacement {
                    pod: pod.chars().take(63).collect(),
                    message,
                    ..Replacement::default()
                };
                self.record_replacement(begun.unwrap_or_else(refusal), json!({REPLACE_ANNOTATION: null}))
                    .await
            }
            _ => Ok(()),
        }
    }

    async fn continue_replacement(&self, running: Replacement, master: Option<usize>) -> Result<()> {
        let PassContext { context, key, objects, .. } = *self;
        let name = &running.pod;
        let conclude = |phase, message| {
            self.record_replacement(Replacement { phase, message, ..running.clone() }, json!({}))
        };
        let Some((component, ordinal)) =
            key.member(name).filter(|it| Some(*it) != master.map(|it| (Component::Redis, it)))
        else {
            return conclude(ReplacementPhase::Refused, format!("{name} has come back, and is the master"))
                .await;
        };
        if let Some(address) = running.address {
            let service = objects.services.get(&key.member_service(component, ordinal));
            let has_address = |spec: &ServiceSpec| spec.cluster_ip == Some(address.to_string());
            match service.filter(|service| service.spec.as_ref().is_some_and(has_address)) {
                _ if master.is_none() => return Ok(()),
                Some(service) => {
                    let api = context.api::<Service>(key);
                    return call(api.delete_opt(&service.name_any(), &only(service.uid()))).await.map(drop);
                }
                // The new pod must start with its new address.
                None if self.membership.redis.contains(&address) => return Ok(()),
                None => {}
            }
        }
        for (claim, uid) in
            running.claim_uids.iter().filter(|(claim, uid)| uid.is_some() && claim.ends_with(name))
        {
            delete_unless_gone(context.api::<PersistentVolumeClaim>(key), claim, only(uid.clone())).await?;
        }
        delete_unless_gone(context.api::<Pod>(key), name, only(running.pod_uid.clone()).grace_period(0))
            .await?;
        let message = format!("{name} is fenced and deleted with its data, and a new pod takes its place");
        conclude(ReplacementPhase::Succeeded, message).await
    }

    /// The write is a compare-and-swap, so that a request is taken once.
    async fn record_replacement(&self, replacement: Replacement, mut annotations: Value) -> Result<()> {
        let Some(resource) = self.objects.resource() else { return Ok(()) };
        annotations[ANNOTATION] = json!(replacement).to_string().into();
        let metadata = json!({"resourceVersion": resource.resource_version(), "annotations": annotations});
        self.patch_resource(metadata).await?;
        let event = match replacement.phase {
            ReplacementPhase::Running => return Ok(()),
            ReplacementPhase::Succeeded => EventReason::Replaced.normal(replacement.message),
            ReplacementPhase::Refused => EventReason::ReplaceRefused.warning(replacement.message),
        };
        self.record_event(event).await;
        Ok(())
    }
}

/// A uid that is missing matches no object.
fn only(uid: Option<String>) -> DeleteParams {
    only_uid(Some(uid.unwrap_or_default()))
}

/// It is no failure if another object has that name by now.
async fn delete_unless_gone<K: ApiObject>(api: Api<K>, name: &str, params: DeleteParams) -> Result<()> {
    let deleted = call(api.delete_opt(name, &params)).await;
    deleted.map(drop).or_else(|error| if error.is::<Stale>() { Ok(()) } else { Err(error) })
}
