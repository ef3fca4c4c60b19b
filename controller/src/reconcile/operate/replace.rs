//! Fences and rebuilds the pod that the resource's annotation names.
//!
//! The old server may still run, on a node that is only cut off. So first its address goes: no
//! proxy, Sentinel or replica reaches it again, and the master cannot take it for its successor.

use anyhow::Result;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, Service, ServiceSpec};
use kube::ResourceExt;
use kube::api::{DeleteParams, Preconditions};
use rolecall_api::names::{Component, REPLACE_ANNOTATION};
use serde_json::{Value, json};

use crate::k8s::requests::{Stale, call};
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
                    true => Replacement::begin(self.key, pod, self.objects, self.snapshot, master),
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
        let Some((component, ordinal)) =
            key.member(name).filter(|it| Some(*it) != master.map(|it| (Component::Redis, it)))
        else {
            let message = format!("{name} has come back, and is the master");
            return self
                .record_replacement(
                    Replacement { phase: ReplacementPhase::Refused, message, ..running },
                    json!({}),
                )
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
                None if self.membership.redis.contains(&address) => {
                    return Ok(());
                }
                None => {}
            }
        }
        for (claim, uid) in
            running.claim_uids.iter().filter(|(claim, uid)| uid.is_some() && claim.ends_with(name))
        {
            unless_gone(
                call(context.api::<PersistentVolumeClaim>(key).delete_opt(claim, &only(uid.clone()))).await,
            )?;
        }
        unless_gone(
            call(context.api::<Pod>(key).delete_opt(name, &only(running.pod_uid.clone()).grace_period(0)))
                .await,
        )?;
        let message = format!("{name} is fenced and deleted with its data, and a new pod takes its place");
        self.record_replacement(
            Replacement { phase: ReplacementPhase::Succeeded, message, ..running },
            json!({}),
        )
        .await
    }

    /// The write is a compare-and-swap, so that a request is taken once.
    async fn record_replacement(&self, replacement: Replacement, mut annotations: Value) -> Result<()> {
        let Some(resource) = self.objects.resource() else { return Ok(()) };
        annotations[ANNOTATION] = json!(replacement).to_string().into();
        self.patch_resource(
            json!({"resourceVersion": resource.resource_version(), "annotations": annotations}),
        )
        .await?;
        if replacement.phase != ReplacementPhase::Running {
            let is_warning = replacement.phase == ReplacementPhase::Refused;
            let reason = if is_warning { EventReason::ReplaceRefused } else { EventReason::Replaced };
            self.record_event(reason, is_warning, replacement.message).await;
        }
        Ok(())
    }
}

fn only(uid: Option<String>) -> DeleteParams {
    DeleteParams::default()
        .preconditions(Preconditions { uid: uid.or(Some(String::new())), resource_version: None })
}

/// Another object has its name by now.
fn unless_gone<T>(deleted: Result<T>) -> Result<()> {
    deleted.map(drop).or_else(|error| if error.is::<Stale>() { Ok(()) } else { Err(error) })
}
