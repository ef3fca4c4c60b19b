//! Runs a rollout's switchover, or the one that the resource's annotation asks for: that at most once, and on record.

use std::time::Duration;

use anyhow::{Result, anyhow};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{DynamicObject, Patch, PatchParams};
use rolecall_api::digest::random_password;
use rolecall_api::names::{ANY_POD, Component, SWITCHOVER_ANNOTATION, SWITCHOVER_ID_ANNOTATION};
use rolecall_api::resource::{RedisFailoverStatus, SwitchoverStatus};
use rolecall_api::stored::boot_only::BootOnly;
use rolecall_proxy::failover::{SwitchoverError, SwitchoverProgress, SwitchoverRequest};
use rolecall_servers::switchover;
use serde_json::json;
use tokio::time::sleep;

use crate::k8s::requests::call;
use crate::plan::event::EventReason;
use crate::reconcile::Site;

const WRITE_ATTEMPTS: usize = 5;
const LONGEST_ID: usize = 64;

impl Site<'_> {
    pub async fn serve_switchover(&self, master: Option<usize>) -> Result<()> {
        let Some(resource) = self.objects.resource() else { return Ok(()) };
        let Some(wanted) = resource.annotations().get(SWITCHOVER_ANNOTATION) else {
            return self.close_abandoned(resource).await;
        };
        let id = match resource.annotations().get(SWITCHOVER_ID_ANNOTATION) {
            Some(id) => id.chars().take(LONGEST_ID).collect(),
            None => random_password()?.chars().take(8).collect(),
        };
        let mut status = SwitchoverStatus {
            id,
            phase: SwitchoverStatus::RUNNING.into(),
            started_at: Timestamp::now().strftime("%FT%TZ").to_string(),
            from: master.map(|ordinal| self.key.pod(Component::Redis, ordinal)),
            ..SwitchoverStatus::default()
        };
        // A manifest that is applied again brings its annotations back.
        let latest = RedisFailoverStatus::of(resource).switchover;
        if latest.is_some_and(|latest| latest.id == status.id && latest.phase != SwitchoverStatus::RUNNING) {
            return self.remove_request(resource.resource_version()).await;
        }
        // Each write is a compare-and-swap, so of two leaders only one takes the request.
        let recorded = self.record(&status, resource.resource_version()).await?;
        self.remove_request(recorded.resource_version()).await?;

        let result = match self.request(wanted, master) {
            Ok(request) => self.run(&request, &mut status).await,
            Err(why) => Err(SwitchoverError::Refused(why)),
        };
        status.phase = SwitchoverStatus::phase_after(&result).into();
        status.message = result.err().map(|failure| self.in_our_terms(&failure.to_string()));
        let mut written = Err(anyhow!("not written"));
        for _ in 0..WRITE_ATTEMPTS {
            written = self.record(&status, None).await;
            if written.is_ok() {
                break;
            }
            sleep(Duration::from_secs(1)).await;
        }
        self.announce(&status).await;
        written.map(drop)
    }

    /// For a rollout, which reports a failure itself.
    pub async fn hand_over(&self, master: Option<usize>, to: usize) -> Result<(), String> {
        let request = self.request(&self.key.pod(Component::Redis, to), master)?;
        let from = master.map(|ordinal| self.key.pod(Component::Redis, ordinal));
        let mut status =
            SwitchoverStatus { phase: SwitchoverStatus::SUCCEEDED.into(), from, ..Default::default() };
        self.run(&request, &mut status).await.map_err(|failure| self.in_our_terms(&failure.to_string()))?;
        self.announce(&status).await;
        Ok(())
    }

    /// Switchovers run in this loop, so one that is still running is no longer being driven.
    async fn close_abandoned(&self, resource: &DynamicObject) -> Result<()> {
        let latest = RedisFailoverStatus::of(resource).switchover;
        let Some(mut status) = latest.filter(|status| status.phase == SwitchoverStatus::RUNNING) else {
            return Ok(());
        };
        status.phase = SwitchoverStatus::INTERRUPTED.into();
        status.message = Some(
            "it was withdrawn, or the controller lost track of it; the proxies finish or undo one that has begun, so see status.master"
                .into(),
        );
        self.record(&status, resource.resource_version()).await?;
        self.announce(&status).await;
        Ok(())
    }

    async fn remove_request(&self, version: Option<String>) -> Result<()> {
        let annotations = json!({SWITCHOVER_ANNOTATION: null, SWITCHOVER_ID_ANNOTATION: null});
        let patch =
            Patch::Merge(json!({"metadata": {"resourceVersion": version, "annotations": annotations}}));
        let api = self.context.resources(Some(&self.key.namespace));
        call(api.patch_metadata(&self.key.name, &PatchParams::default(), &patch)).await.map(drop)
    }

    fn request(&self, wanted: &str, master: Option<usize>) -> Result<SwitchoverRequest, String> {
        let addresses = self.membership.addresses(Component::Redis);
        let master =
            master.ok_or("there is no settled master; see the conditions, and ask again once there is")?;
        let to = match (0..addresses.len()).find(|ordinal| self.key.pod(Component::Redis, *ordinal) == wanted)
        {
            Some(ordinal) if ordinal == master => return Err(format!("{wanted} is the master already")),
            Some(ordinal) => Some(addresses[ordinal]),
            None if wanted == ANY_POD || wanted.is_empty() => None,
            None => {
                let example = self.key.pod(Component::Redis, (master + 1) % addresses.len());
                return Err(format!(
                    "the instance has no such Redis pod; name one, such as {example}, or write {ANY_POD}"
                ));
            }
        };
        Ok(SwitchoverRequest { master: addresses[master], to, force: false })
    }

    async fn run(
        &self,
        request: &SwitchoverRequest,
        status: &mut SwitchoverStatus,
    ) -> Result<(), SwitchoverError> {
        // The master calls FAILOVER what the spec did when its pod was made.
        let master = self
            .membership
            .ordinal_of(request.master)
            .and_then(|it| self.objects.pod(self.key, Component::Redis, it));
        let own = master.and_then(BootOnly::of_pod).map(|own| own.put_into(self.membership.clone()));
        let members = switchover::members(self.membership);
        let access = switchover::access(own.as_ref().unwrap_or(self.membership), self.users);
        let mut note = |step: SwitchoverProgress| {
            status.steps.push(SwitchoverProgress { detail: self.in_our_terms(&step.detail), ..step }.into())
        };
        let transport = self.users.transport().map_err(|flaw| SwitchoverError::Refused(flaw.to_string()))?;
        let outcome =
            rolecall_proxy::failover::switch_over(transport, &members, access, request, &mut note).await?;
        status.to = Some(self.in_our_terms(&outcome.to.to_string()));
        status.held_ms = Some(outcome.held_ms as i64);
        status.closed_clients = Some(outcome.closed_clients as i64);
        status.warnings = outcome.warnings.iter().map(|warning| self.in_our_terms(warning)).collect();
        Ok(())
    }

    /// Pods in place of addresses, and no advice about flags.
    fn in_our_terms(&self, text: &str) -> String {
        let text = text.replace(", or use --force", "").replace("see rolecall status", "see the conditions");
        let members = Component::BOTH.into_iter().flat_map(|component| {
            let addresses = self.membership.addresses(component).into_iter().enumerate();
            addresses.map(move |(ordinal, address)| (address, self.key.pod(component, ordinal)))
        });
        members.fold(text, |text, (address, pod)| text.replace(&address.to_string(), &pod))
    }

    async fn record(&self, status: &SwitchoverStatus, version: Option<String>) -> Result<DynamicObject> {
        let metadata = version.map_or(json!({}), |version| json!({"resourceVersion": version}));
        let patch = Patch::Merge(json!({"metadata": metadata, "status": {"switchover": status}}));
        let api = self.context.resources(Some(&self.key.namespace));
        call(api.patch_status(&self.key.name, &PatchParams::default(), &patch)).await
    }

    async fn announce(&self, status: &SwitchoverStatus) {
        let [from, to] = [&status.from, &status.to].map(|pod| pod.as_deref().unwrap_or_default());
        let done = || format!("{from} handed over to {to}; clients {}", status.impact());
        let message = status.message.clone().unwrap_or_else(done);
        let reason = match status.phase.as_str() {
            SwitchoverStatus::SUCCEEDED => EventReason::SwitchoverSucceeded,
            SwitchoverStatus::REFUSED => EventReason::SwitchoverRefused,
            _ => EventReason::SwitchoverInterrupted,
        };
        self.tell(reason, status.message.is_some() || status.has_closed_clients(), message).await;
    }
}
