//! Takes over a live instance of the spotahome operator, from outside the cluster.
//!
//! Our resource begins as a copy of the old master. The old replicas' pods are replaced one by one with
//! ours, on the same volumes; then the old master is fenced, and the controller cuts over. Each step
//! reads what is left to do from the cluster, so the whole can be run again.
//!
//! The objects are detached from the old resource first, because deleting that resource would delete its volumes.
//! Once they are handed over our resource owns the pods, so deleting it is no way to give up.

mod objects;
mod plan;
mod servers;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::ResourceExt;
use kube::api::{DeleteParams, DynamicObject, Patch, PatchParams, PostParams};
use rolecall_api::names::{ADOPTING_ANNOTATION, Component, Key, RELEASE_ANNOTATION};
use rolecall_api::resource::{ConditionType, Reason, RedisFailoverStatus};
use rolecall_api::stored::master_record::Record;
use rolecall_api::yaml::to_yaml;
use rolecall_controller::k8s::cluster::Cluster;
use rolecall_controller::k8s::requests::{call, only_uid};
use serde_json::{Value, json};
use tokio::time::sleep;

const POLL: Duration = Duration::from_millis(200);

pub struct AdoptOptions {
    /// The old operator must leave the objects alone for this long.
    pub settle: Duration,
    /// Each step may take this long.
    pub timeout: Duration,
}

pub struct Adoption<'a> {
    cluster: Cluster,
    key: Key,
    options: AdoptOptions,
    say: &'a dyn Fn(&str),
}

impl<'a> Adoption<'a> {
    /// The adoption tells `say` of each step, and of each setting that is not carried over.
    pub fn new(cluster: Cluster, name: &str, options: AdoptOptions, say: &'a dyn Fn(&str)) -> Result<Self> {
        Ok(Self { key: cluster.key(name)?, cluster, options, say })
    }

    /// Changes nothing, and returns the resource that would be created, as YAML.
    pub async fn dry_run(&self) -> Result<String> {
        ensure!(self.begun().await?.is_none(), "its adoption has begun or ended; run this without --dry-run");
        let (old, new) = self.plan().await?;
        (self.say)(&format!("would detach from the old resource: {}", self.owned_by(&old).await?.join(", ")));
        let (master, replicas) = self.old_pods(&new["spec"]).await?;
        let (master, replicas) = (master.name_any(), replicas.iter().map(ResourceExt::name_any).join(", "));
        (self.say)(&format!(
            "would replace the replicas [{replicas}], cut over from {master}, and replace that"
        ));
        to_yaml(&plan::as_finished(new))
    }

    /// Returns the resource to keep in place of the old manifest, as YAML.
    pub async fn run(&self) -> Result<String> {
        let resource = match self.begun().await? {
            Some(resource) if !is_under_way(&resource) => {
                return to_yaml(&plan::as_finished(json!(resource)));
            }
            Some(resource) => {
                if let Some(old) = self.old_resource().await? {
                    self.detach(&old).await?;
                    let settle =
                        if self.has_old_stateful_set().await? { self.options.settle } else { Duration::ZERO };
                    self.expect_no_owner(&old, settle).await?;
                }
                resource
            }
            None => self.begin().await?,
        };
        let is_claimed = async || Ok(self.resource().await?.annotations().contains_key(RELEASE_ANNOTATION));
        self.poll("a release of the chart serves this namespace", is_claimed).await?;
        self.hand_over_objects(&resource).await?;
        if !self.has_had_master().await? {
            self.replace_replicas(&resource.data["spec"]).await?;
            self.cut_over(&resource.data["spec"]).await?;
        }
        self.finish(&resource).await
    }

    /// Returns our resource, which exists while the adoption is under way and after it.
    async fn begun(&self) -> Result<Option<DynamicObject>> {
        let Some(found) = call(self.cluster.resources().get_opt(&self.key.name)).await? else {
            return Ok(None);
        };
        ensure!(
            is_under_way(&found) || (self.has_had_master().await? && !self.has_old_stateful_set().await?),
            "redisfailovers.rolecall.dev/{} exists already. If it reports that the objects are not its own, delete it, and run this again",
            self.key.name
        );
        Ok(Some(found))
    }

    /// Our resource is created before the wait, so that it holds the plan even if the old one is deleted.
    async fn begin(&self) -> Result<DynamicObject> {
        let (old, new) = self.plan().await?;
        self.detach(&old).await?;
        let resource = self.create(&new, &PostParams::default()).await?;
        if let Err(error) = self.expect_no_owner(&old, self.options.settle).await {
            // Our resource owns nothing yet, and the next run should plan afresh.
            call(self.cluster.resources().delete_opt(&self.key.name, &DeleteParams::orphan())).await?;
            return Err(error);
        }
        Ok(resource)
    }

    /// Returns the old resource, and the one that we would create, once the API server has accepted it in a dry run.
    async fn plan(&self) -> Result<(DynamicObject, Value)> {
        let (name, secret) = (&self.key.name, self.key.internal_secret());
        let old = self.old_resource().await?.with_context(|| {
            format!(
                "there is no redisfailovers.databases.spotahome.com/{name}; check its name, -n and --context"
            )
        })?;
        ensure!(
            call(self.cluster.api::<Secret>().get_metadata_opt(&secret)).await?.is_none(),
            "the Secret {secret} is left from an earlier instance of rolecall; delete it"
        );
        let mut notes = Vec::new();
        let converted = crate::convert::from_spotahome(&json!(old), true, &mut notes)?;
        let live = self.snapshot(&converted["spec"]).await?;
        let new = plan::resource(&self.key, converted, &live, &mut notes)?;
        notes.iter().for_each(|note| (self.say)(note));
        self.create(&new, &PostParams { dry_run: true, ..PostParams::default() }).await?;
        Ok((old, new))
    }

    async fn create(&self, resource: &Value, params: &PostParams) -> Result<DynamicObject> {
        let created =
            call(self.cluster.resources().create(params, &serde_json::from_value(resource.clone())?)).await;
        let created = created.context(
            "cannot create our RedisFailover; install the chart first, with instance.enabled=false",
        )?;
        ensure!(
            created.data["spec"]["bootstrapNode"].is_object(),
            "the CRD is outdated; apply what rolecall crd prints"
        );
        Ok(created)
    }

    async fn replace_replicas(&self, spec: &Value) -> Result<()> {
        let has_copy = |status: &RedisFailoverStatus| status.nodes.iter().any(|node| node.in_sync);
        let is_copying = |status: &RedisFailoverStatus| {
            [Reason::Bootstrapping, Reason::ReadyToCutOver, Reason::CutOverWaiting]
                .iter()
                .any(|reason| status.has_reason(*reason))
        };
        self.wait_until("the controller has made its objects, and our Sentinels run", is_copying).await?;
        loop {
            // The master is looked up each time, because the old Sentinels may still fail over.
            let (master, replicas) = self.old_pods(spec).await?;
            if self.resource().await?.data["spec"]["bootstrapNode"].is_object() {
                self.change(json!({"spec": {"bootstrapNode": {"host": servers::address(&master)?}}})).await?;
            }
            for replica in &replicas {
                self.label(replica, "slave").await?;
            }
            self.label(&master, "master").await?;
            let status = RedisFailoverStatus::of(&self.resource().await?);
            let old = replicas.iter().chain([&master]).map(ResourceExt::name_any).collect_vec();
            for node in status.nodes.iter().filter(|node| !old.contains(&node.name)) {
                self.wait_until_in_sync(&node.name).await?;
            }
            self.reset_old_sentinels().await?;
            let Some(replica) = replicas.first() else {
                return self.wait_until("a pod has the data", has_copy).await;
            };
            self.replace(replica).await?;
            self.wait_until_in_sync(&replica.name_any()).await?;
        }
    }

    async fn cut_over(&self, spec: &Value) -> Result<()> {
        let (master, _) = self.old_pods(spec).await?;
        self.change(json!({"spec": {"bootstrapNode": null}})).await?;
        // This also shows that the instance reaches the old master, and that only the fence is missing.
        let is_waiting = |status: &RedisFailoverStatus| {
            status.has_reason(Reason::ReadyToCutOver) || status.master.is_some()
        };
        self.wait_until("the controller is ready to cut over", is_waiting).await?;
        self.lead_to_proxies(&self.key.replica_service()).await?;
        let (mut client, began) = (self.connect(&master, spec).await?, Instant::now());
        self.lead_to_proxies(&self.key.master_service()).await?;
        servers::fence(&mut client).await?;
        self.label(&master, "slave").await?;
        let promoted = self.wait_until("one of our pods is master", |status| status.master.is_some()).await;
        promoted.with_context(|| format!("{} is fenced, so no write is taken", master.name_any()))?;
        (self.say)(&format!("cut over from {} in {:.1} s", master.name_any(), began.elapsed().as_secs_f64()));
        Ok(())
    }

    async fn finish(&self, resource: &DynamicObject) -> Result<String> {
        for service in
            [self.key.master_service(), self.key.replica_service(), self.key.workload(Component::Sentinel)]
        {
            self.lead_to_proxies(&service).await?;
        }
        self.remove_old_sentinels().await?;
        for pod in self.foreign_pods(Component::Redis).await? {
            self.expect_no_writes(&pod, &resource.data["spec"]).await?;
            self.replace(&pod).await?;
        }
        self.remove_old_files().await?;
        self.forget_old_managers().await?;
        let is_ready = async || {
            let resource = self.resource().await?;
            let status = RedisFailoverStatus::of(&resource);
            let is_current = Some(status.observed_generation) == resource.metadata.generation;
            Ok(is_current && status.master.is_some() && status.is_true(ConditionType::Ready))
        };
        self.poll("the instance is ready", is_ready).await?;
        if let Some(old) = self.old_resource().await? {
            self.expect_no_owner(&old, Duration::ZERO).await?;
        }
        let finished = plan::as_finished(json!(resource));
        let replicas = &finished["spec"]["redis"]["replicas"];
        self.change(json!({"metadata": {"annotations": {ADOPTING_ANNOTATION: null}}, "spec": {"redis": {"replicas": replicas}}})).await?;
        to_yaml(&finished)
    }

    async fn has_had_master(&self) -> Result<bool> {
        let secret = call(self.cluster.api::<Secret>().get_opt(&self.key.internal_secret())).await?;
        let Some(secret) = secret else { return Ok(false) };
        let record = Record::in_secret(&secret)
            .context("the record of the last master is damaged; see the condition Applied")?;
        Ok(record.ordinal.is_some())
    }

    async fn replace(&self, pod: &Pod) -> Result<()> {
        (self.say)(&format!("replacing {}", pod.name_any()));
        call(self.cluster.api::<Pod>().delete_opt(&pod.name_any(), &only_uid(pod.uid()))).await.map(drop)
    }

    async fn change(&self, patch: Value) -> Result<()> {
        let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
        call(self.cluster.resources().patch(&self.key.name, &params, &patch)).await.map(drop)
    }

    async fn wait_until_in_sync(&self, pod: &str) -> Result<()> {
        let holds =
            |status: &RedisFailoverStatus| status.nodes.iter().any(|node| node.name == pod && node.in_sync);
        self.wait_until(&format!("{pod} is in sync"), holds).await
    }

    async fn wait_until(&self, what: &str, holds: impl Fn(&RedisFailoverStatus) -> bool) -> Result<()> {
        self.poll(what, async || Ok(holds(&RedisFailoverStatus::of(&self.resource().await?)))).await
    }

    async fn resource(&self) -> Result<DynamicObject> {
        self.cluster.resource(&self.key.name).await
    }

    /// Waits until a condition holds. An error counts as not yet.
    async fn poll(&self, what: &str, holds: impl AsyncFn() -> Result<bool>) -> Result<()> {
        let (started, mut has_told) = (Instant::now(), false);
        loop {
            let why = match holds().await {
                Ok(true) => return Ok(()),
                Ok(false) => format!("see rolecall status -n {} {}", self.key.namespace, self.key.name),
                Err(error) => format!("{error:#}"),
            };
            if started.elapsed() > self.options.timeout {
                bail!("gave up waiting until {what}; {why}. Run this again to go on");
            }
            if started.elapsed() > Duration::from_secs(5) && !std::mem::replace(&mut has_told, true) {
                (self.say)(&format!("waiting until {what}"));
            }
            sleep(POLL).await;
        }
    }
}

fn is_under_way(resource: &DynamicObject) -> bool {
    resource.annotations().contains_key(ADOPTING_ANNOTATION)
}
