//! Drives the switchovers of a rollout, and those that the resource's annotation asks for.
//!
//! A pass only starts one. [`SwitchoverTask::run`] drives it beside the passes, which go on with recovery meanwhile. A
//! person's request is run at most once, even if it is refused, and is on record in the status.
//!
//! | [`DriverState`] | Meaning | Next |
//! |---|---|---|
//! | `Idle` | A pass may start a switchover | `Switching` |
//! | `Switching` | The servers are changing roles | `Reporting` |
//! | `Reporting` | The outcome is being written to the API server | `Idle`, or `HandedOver` for a rollout |
//! | `HandedOver` | The next pass tells the rollout of the outcome | `Idle` |

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use rolecall_api::digest::random_password;
use rolecall_api::names::{ANY_POD, Component, SWITCHOVER_ANNOTATION, SWITCHOVER_ID_ANNOTATION};
use rolecall_api::resource::{RedisFailoverStatus, SwitchoverStatus};
use rolecall_api::stored::boot_only::BootOnly;
use rolecall_api::stored::users::Users;
use rolecall_proxy::failover::{SwitchoverError, SwitchoverProgress, SwitchoverRequest};
use rolecall_servers::switchover;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::k8s::supervise::ErrorLog;
use crate::plan::event::{EventReason, InstanceEvent};
use crate::plan::pass::PassInput;
use crate::reconcile::{Context, PassContext};

const WRITE_ATTEMPTS: usize = 5;
const MAX_ID_LENGTH: usize = 64;

#[derive(Default)]
pub(super) struct SwitchoverTask(watch::Sender<DriverState>);

#[derive(Clone, Default)]
pub(super) enum DriverState {
    #[default]
    Idle,
    Switching(Arc<SwitchoverJob>),
    Reporting,
    HandedOver {
        failure: Option<String>,
    },
}

pub(super) struct SwitchoverJob {
    input: Arc<PassInput>,
    users: Users,
    master: Option<usize>,
    /// This is the name of a pod, or [`ANY_POD`].
    target: String,
    /// A person's request has a record in the status. A rollout's handover has none.
    record: Option<SwitchoverStatus>,
}

impl SwitchoverTask {
    /// Drives each switchover that a pass starts.
    pub async fn run(&self, context: &Context) {
        let (mut states, mut errors) = (self.0.subscribe(), ErrorLog::default());
        loop {
            let state = states.borrow_and_update().clone();
            let DriverState::Switching(job) = state else {
                let _ = states.changed().await;
                continue;
            };
            let (cx, mut status) =
                (PassContext::new(context, &job.input, &job.users), job.record.clone().unwrap_or_default());
            status.from = job.master.map(|ordinal| cx.key.redis_pod(ordinal));
            let (result, failure) = match cx.request(&job.target, job.master) {
                Ok(request) => (cx.run(&request, &mut status).await, None),
                Err(why) => (Err(SwitchoverError::Refused(why.clone())), Some(why)),
            };
            self.0.send_replace(DriverState::Reporting);
            status.phase = SwitchoverStatus::phase_after(&result).into();
            status.message = result.err().map(|failure| cx.in_our_terms(&failure.to_string()));
            if job.record.is_some() {
                errors.about("run the switchover", cx.record_outcome(&status).await).await;
                self.0.send_replace(DriverState::Idle);
            } else {
                // The rollout reports a failure itself.
                if status.message.is_none() {
                    cx.announce(&status).await;
                }
                self.0.send_replace(DriverState::HandedOver { failure: failure.or(status.message) });
            }
        }
    }

    /// Returns the state. It returns the outcome of a handover only once.
    pub fn take_state(&self) -> DriverState {
        let state = self.0.borrow().clone();
        if matches!(state, DriverState::HandedOver { .. }) {
            self.0.send_replace(DriverState::Idle);
        }
        state
    }

    /// Hands a switchover to [`Self::run`]. The caller has found the driver idle.
    pub fn start(
        &self,
        cx: &PassContext<'_>,
        master: Option<usize>,
        target: String,
        record: Option<SwitchoverStatus>,
    ) {
        let job = SwitchoverJob { input: cx.input.clone(), users: cx.users.clone(), master, target, record };
        self.0.send_replace(DriverState::Switching(job.into()));
    }

    pub async fn serve_request(&self, cx: &PassContext<'_>, master: Option<usize>) -> Result<()> {
        let Some(resource) = cx.objects.resource() else { return Ok(()) };
        let Some(target) = resource.annotations().get(SWITCHOVER_ANNOTATION).cloned() else {
            return cx.close_abandoned(resource).await;
        };
        let id = match resource.annotations().get(SWITCHOVER_ID_ANNOTATION) {
            Some(id) => id.chars().take(MAX_ID_LENGTH).collect(),
            None => random_password()?.chars().take(8).collect(),
        };
        let status = SwitchoverStatus {
            id,
            phase: SwitchoverStatus::RUNNING.into(),
            started_at: Timestamp::now().strftime("%FT%TZ").to_string(),
            from: master.map(|ordinal| cx.key.redis_pod(ordinal)),
            ..SwitchoverStatus::default()
        };
        // A manifest that is applied again brings its annotations back.
        let latest = RedisFailoverStatus::of(resource).switchover;
        if latest.is_some_and(|latest| latest.id == status.id && latest.phase != SwitchoverStatus::RUNNING) {
            return cx.remove_request(resource.resource_version()).await;
        }
        // Each write is a compare-and-swap, so of two leaders only one takes the request.
        let recorded = cx.record(&status, resource.resource_version()).await?;
        cx.remove_request(recorded.resource_version()).await?;
        self.start(cx, master, target, Some(status));
        Ok(())
    }
}

impl PassContext<'_> {
    async fn record_outcome(&self, status: &SwitchoverStatus) -> Result<()> {
        let mut written = Err(anyhow!("not written"));
        for _ in 0..WRITE_ATTEMPTS {
            written = self.record(status, None).await;
            if written.is_ok() {
                break;
            }
            sleep(Duration::from_secs(1)).await;
        }
        self.announce(status).await;
        written.map(drop)
    }

    /// A pass gets here only while the driver is idle, so nobody drives a switchover that is on record as running.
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
        self.patch_resource(json!({"resourceVersion": version, "annotations": annotations})).await
    }

    fn request(&self, wanted: &str, master: Option<usize>) -> Result<SwitchoverRequest, String> {
        let addresses = self.membership.addresses(Component::Redis);
        let master =
            master.ok_or("there is no settled master; see the conditions, and ask again once there is")?;
        let to = match (0..addresses.len()).find(|ordinal| self.key.redis_pod(*ordinal) == wanted) {
            Some(ordinal) if ordinal == master => return Err(format!("{wanted} is the master already")),
            Some(ordinal) => Some(addresses[ordinal]),
            None if wanted == ANY_POD || wanted.is_empty() => None,
            None => {
                let example = self.key.redis_pod((master + 1) % addresses.len());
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

    /// Puts pods in the place of addresses, and removes advice about flags.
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
        let patch = json!({"metadata": metadata, "status": {"switchover": status}});
        self.context.patch_status(self.key, patch).await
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
        let is_warning = status.message.is_some() || status.has_closed_clients();
        self.record_event(InstanceEvent { is_warning, reason, message }).await;
    }
}
