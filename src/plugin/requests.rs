//! Asks the controller for a switchover, a replacement, a restart or a pause, from outside the cluster.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{DynamicObject, Patch, PatchParams};
use rolecall_api::digest::random_password;
use rolecall_api::names::{
    ANY_POD, Component, PAUSED_ANNOTATION, REPLACE_ANNOTATION, RESTART_ANNOTATION, SWITCHOVER_ANNOTATION,
    SWITCHOVER_ID_ANNOTATION, is_paused,
};
use rolecall_api::resource::{Reason, RedisFailoverStatus, SwitchoverStatus};
use rolecall_controller::k8s::cluster::Cluster;
use rolecall_controller::k8s::requests::{Stale, call};
use rolecall_controller::plan::replacement;
use rolecall_controller::plan::replacement::{Replacement, ReplacementPhase};
use serde_json::{Value, json};
use tokio::time::sleep;

/// This is long enough for another pod to take the lease.
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(45);
const POLL: Duration = Duration::from_millis(200);
const TIMEOUT_ADVICE: &str =
    "the controller did not finish in time; see kubectl logs -l app.kubernetes.io/component=proxy";

pub struct RemoteInstance {
    cluster: Cluster,
    name: String,
}

impl RemoteInstance {
    pub fn new(cluster: Cluster, name: &str) -> Result<Self> {
        Ok(Self { name: cluster.key(name)?.name, cluster })
    }

    pub fn of_pod(cluster: Cluster, pod: &str) -> Result<Self> {
        let name = Component::instance_of_pod(pod);
        Self::new(cluster, name.context("that is no Redis or Sentinel pod; name one, such as rfr-cache-1")?)
    }

    pub async fn restart(&self) -> Result<()> {
        let is_free = |resource: &DynamicObject| {
            ensure!(
                !is_paused(resource.annotations()),
                "{0} is paused; run rolecall resume {0} first",
                self.name
            );
            Ok(true)
        };
        self.annotate_if(is_free, &json!({RESTART_ANNOTATION: Timestamp::now().to_string()})).await.map(drop)
    }

    /// Returns once the controller has obeyed, so that work by hand can begin.
    pub async fn set_paused(&self, paused: bool) -> Result<()> {
        let differs = |resource: &DynamicObject| Ok(is_paused(resource.annotations()) != paused);
        self.annotate_if(differs, &json!({PAUSED_ANNOTATION: paused.then_some("true")})).await?;
        let obeyed = |resource: &DynamicObject| {
            (RedisFailoverStatus::of(resource).has_reason(Reason::Paused) == paused).then_some(())
        };
        self.wait_for(obeyed).await.with_context(|| format!("the request stands, but {TIMEOUT_ADVICE}"))
    }

    /// Returns what was done. A request that nobody takes, or that `cancel` ends first, is withdrawn.
    pub async fn replace(&self, pod: &str, cancel: impl Future<Output = ()>) -> Result<String> {
        let asked = |resource: &DynamicObject| resource.annotations().get(REPLACE_ANNOTATION).cloned();
        let latest = |it: &DynamicObject| {
            Replacement::read(it.annotations().get(replacement::ANNOTATION).map(String::as_str))
        };
        let is_free = |resource: &DynamicObject| {
            let other = asked(resource)
                .or(latest(resource).filter(|it| it.phase == ReplacementPhase::Running).map(|it| it.pod));
            other.map_or(Ok(true), |other| bail!("{other:?} is being replaced already; wait for that"))
        };
        self.annotate_if(is_free, &json!({REPLACE_ANNOTATION: pod, replacement::ANNOTATION: null})).await?;
        let ended = |resource: &DynamicObject| {
            latest(resource).filter(|it| it.pod == pod && it.phase != ReplacementPhase::Running)
        };
        let is_ours = |resource: &DynamicObject| Ok(asked(resource).as_deref() == Some(pod));
        let withdraw = async { self.annotate_if(is_ours, &json!({REPLACE_ANNOTATION: null})).await };
        let ended = self.wait_or_withdraw(ended, cancel, withdraw, REPLACE_ANNOTATION, "an event").await?;
        ensure!(ended.phase == ReplacementPhase::Succeeded, ended.message);
        Ok(ended.message)
    }

    /// Returns how the switchover ended. A request that nobody takes, or that `cancel` ends first, is withdrawn.
    pub async fn switch_over(
        &self,
        to: Option<&str>,
        cancel: impl Future<Output = ()>,
    ) -> Result<SwitchoverStatus> {
        let id: String = random_password()?.chars().take(8).collect();
        let request = json!({SWITCHOVER_ANNOTATION: to.unwrap_or(ANY_POD), SWITCHOVER_ID_ANNOTATION: id});
        let is_free = |resource: &DynamicObject| {
            let conditions = RedisFailoverStatus::of(resource).conditions;
            if let Some(outdated) =
                conditions.iter().find(|condition| Reason::of(condition) == Some(Reason::OutdatedCRD))
            {
                bail!("{}", outdated.message);
            }
            let is_asked = resource.annotations().contains_key(SWITCHOVER_ANNOTATION);
            ensure!(
                !is_asked,
                "a switchover has been asked for already; wait, or remove the annotation {SWITCHOVER_ANNOTATION}"
            );
            Ok(true)
        };
        self.annotate_if(is_free, &request).await?;
        let ended = |resource: &DynamicObject| {
            RedisFailoverStatus::of(resource)
                .switchover
                .filter(|it| it.id == id && it.phase != SwitchoverStatus::RUNNING)
        };

        let is_ours =
            |resource: &DynamicObject| Ok(resource.annotations().get(SWITCHOVER_ID_ANNOTATION) == Some(&id));
        let withdrawal = json!({SWITCHOVER_ANNOTATION: null, SWITCHOVER_ID_ANNOTATION: null});
        let withdraw = self.annotate_if(is_ours, &withdrawal);
        self.wait_or_withdraw(ended, cancel, withdraw, SWITCHOVER_ANNOTATION, "status.switchover").await
    }

    /// `withdraw` removes the `annotation`, and says whether the request was still there. `report` is where the user
    /// finds the end of one that has begun.
    async fn wait_or_withdraw<T>(
        &self,
        ended: impl Fn(&DynamicObject) -> Option<T>,
        cancel: impl Future<Output = ()>,
        withdraw: impl Future<Output = Result<bool>>,
        annotation: &str,
        report: &str,
    ) -> Result<T> {
        let why = tokio::select! {
            found = self.wait_for(ended) => match found {
                Some(found) => return Ok(found),
                None => TIMEOUT_ADVICE,
            },
            () = cancel => "interrupted",
        };
        match withdraw.await {
            Ok(true) => bail!("{why}. The request is withdrawn"),
            Ok(false) => bail!("{why}. It has begun, and {report} will say how it ended"),
            Err(error) => bail!("{why}. Remove the annotation {annotation}, which still stands: {error:#}"),
        }
    }

    async fn wait_for<T>(&self, find: impl Fn(&DynamicObject) -> Option<T>) -> Option<T> {
        let deadline = Instant::now() + CONTROLLER_TIMEOUT;
        while Instant::now() < deadline {
            sleep(POLL).await;
            if let Some(found) = self.cluster.resource(&self.name).await.ok().as_ref().and_then(&find) {
                return Some(found);
            }
        }
        None
    }

    async fn annotate_if(
        &self,
        holds: impl Fn(&DynamicObject) -> Result<bool>,
        annotations: &Value,
    ) -> Result<bool> {
        let mut conflicts = 0..10;
        loop {
            let resource = self.cluster.resource(&self.name).await?;
            if !holds(&resource)? {
                return Ok(false);
            }
            let patch = json!({"metadata": {"resourceVersion": resource.resource_version(), "annotations": annotations}});
            let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
            match call(self.cluster.resources().patch(&self.name, &params, &patch)).await {
                Err(error) if error.is::<Stale>() && conflicts.next().is_some() => {}
                result => return result.map(|_| true),
            }
        }
    }
}
