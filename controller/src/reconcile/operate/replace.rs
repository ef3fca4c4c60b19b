//! Fences and rebuilds the pod that the resource's annotation names.
//!
//! The old server may still run, on a node that is only cut off. So first its address goes: no
//! proxy, Sentinel or replica reaches it again, and the master cannot take it for its successor.

use anyhow::Result;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, Service};
use kube::ResourceExt;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use rolecall_api::names::{Component, REPLACE_ANNOTATION};
use rolecall_servers::snapshot::TopologySnapshot;
use serde_json::{Value, json};

use crate::k8s::requests::{Stale, call};
use crate::plan::event::EventReason;
use crate::plan::replacement::{ANNOTATION, Replacement, ReplacementPhase};
use crate::reconcile::PassContext;

pub(super) struct ReplaceStage<'a> {
    pub cx: PassContext<'a>,
    pub snapshot: &'a TopologySnapshot,
    pub master: Option<usize>,
    /// Unless the spec is being applied, a deleted Service would not be made again.
    pub is_applying: bool,
}

impl ReplaceStage<'_> {
    /// Takes one step, if any is due.
    pub async fn serve(&self) -> Result<()> {
        let running = Replacement::read(self.cx.objects.annotation(ANNOTATION))
            .filter(|it| it.phase == ReplacementPhase::Running);
        match (running, self.cx.objects.annotation(REPLACE_ANNOTATION)) {
            (Some(running), _) if self.is_applying => self.go_on(running).await,
            (None, Some(pod)) => {
                let begun = match self.is_applying {
                    true => Replacement::begin(self.cx.key, pod, self.cx.objects, self.snapshot, self.master),
                    false => Err("the spec is not being applied; see the condition Applied".into()),
                };
                let refusal = |message| Replacement {
                    pod: pod.chars().take(63).collect(),
                    message,
                    ..Replacement::default()
                };
                self.record(begun.unwrap_or_else(refusal), json!({REPLACE_ANNOTATION: null})).await
            }
            _ => Ok(()),
        }
    }

    async fn go_on(&self, running: Replacement) -> Result<()> {
        let PassContext { context, key, objects, .. } = self.cx;
        let name = &running.pod;
        let Some((component, ordinal)) =
            key.member(name).filter(|it| Some(*it) != self.master.map(|it| (Component::Redis, it)))
        else {
            let message = format!("{name} has come back, and is the master");
            return self
                .record(Replacement { phase: ReplacementPhase::Refused, message, ..running }, json!({}))
                .await;
        };
        if let Some(address) = running.address {
            let service = objects.services.get(&key.member_service(component, ordinal));
            let has_address =
                |spec: &k8s_openapi::api::core::v1::ServiceSpec| spec.cluster_ip == Some(address.to_string());
            match service.filter(|service| service.spec.as_ref().is_some_and(has_address)) {
                _ if self.master.is_none() => return Ok(()),
                Some(service) => {
                    let api = context.api::<Service>(key);
                    return call(api.delete_opt(&service.name_any(), &only(service.uid()))).await.map(drop);
                }
                // The new pod must start with its new address.
                None if objects
                    .membership(key)
                    .is_none_or(|membership| membership.redis.contains(&address)) =>
                {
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
        self.record(Replacement { phase: ReplacementPhase::Succeeded, message, ..running }, json!({})).await
    }

    /// The write is a compare-and-swap, so that a request is taken once.
    async fn record(&self, replacement: Replacement, mut annotations: Value) -> Result<()> {
        let Some(resource) = self.cx.objects.resource() else { return Ok(()) };
        annotations[ANNOTATION] = json!(replacement).to_string().into();
        let patch =
            json!({"metadata": {"resourceVersion": resource.resource_version(), "annotations": annotations}});
        let api = self.cx.context.resources(Some(&self.cx.key.namespace));
        call(api.patch_metadata(&self.cx.key.name, &PatchParams::default(), &Patch::Merge(patch))).await?;
        if replacement.phase != ReplacementPhase::Running {
            let is_warning = replacement.phase == ReplacementPhase::Refused;
            let reason = if is_warning { EventReason::ReplaceRefused } else { EventReason::Replaced };
            self.cx.record_event(reason, is_warning, replacement.message).await;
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
