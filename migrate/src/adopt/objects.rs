//! Passes the old operator's objects to our controller, or removes them.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use itertools::chain;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use kube::api::{
    Api, ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams,
};
use rolecall_api::names::{Component, FIELD_MANAGER, INSTANCE_LABEL, ROLE_LABEL};
use rolecall_controller::k8s::requests::call;
use rolecall_controller::plan::objects::is_ready;
use rolecall_controller::plan::render::owner_reference;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{Adoption, POLL};

/// A kind of object, as its group, its name and its plural. Each is of version v1.
#[derive(Clone, Copy)]
struct ObjectKind(&'static str, &'static str, &'static str);

const OLD_RESOURCE: ObjectKind = ObjectKind("databases.spotahome.com", "RedisFailover", "redisfailovers");
const CLAIM: ObjectKind = ObjectKind("", "PersistentVolumeClaim", "persistentvolumeclaims");
const SERVICE: ObjectKind = ObjectKind("", "Service", "services");
const SECRET: ObjectKind = ObjectKind("", "Secret", "secrets");
const CONFIG_MAP: ObjectKind = ObjectKind("", "ConfigMap", "configmaps");
const ENDPOINTS: ObjectKind = ObjectKind("", "Endpoints", "endpoints");
const POD: ObjectKind = ObjectKind("", "Pod", "pods");
const STATEFUL_SET: ObjectKind = ObjectKind("apps", "StatefulSet", "statefulsets");
const DEPLOYMENT: ObjectKind = ObjectKind("apps", "Deployment", "deployments");
const BUDGET: ObjectKind = ObjectKind("policy", "PodDisruptionBudget", "poddisruptionbudgets");
const SLICE: ObjectKind = ObjectKind("discovery.k8s.io", "EndpointSlice", "endpointslices");
/// The kinds that hold data or an address come first.
const OWNED: [ObjectKind; 7] = [CLAIM, SERVICE, STATEFUL_SET, SECRET, DEPLOYMENT, CONFIG_MAP, BUDGET];
/// The freshworks fork stops reconciling a resource that has this annotation.
const SKIP_ANNOTATION: &str = "redis-failover.freshworks.com/skip-reconcile";

impl Adoption<'_> {
    pub(super) async fn old_resource(&self) -> Result<Option<DynamicObject>> {
        let found = call(self.api(OLD_RESOURCE).get_opt(&self.key.name)).await?;
        Ok(found.filter(|resource| resource.metadata.deletion_timestamp.is_none()))
    }

    pub(super) async fn has_old_stateful_set(&self) -> Result<bool> {
        Ok(self.foreign(STATEFUL_SET, &self.key.workload(Component::Redis)).await?.is_some())
    }

    pub(super) async fn owned_by(&self, old: &DynamicObject) -> Result<Vec<String>> {
        Ok(self.dependents(old).await?.iter().map(|(kind, object)| format!("{} {object}", kind.1)).collect())
    }

    /// Removes the old resource's ownership, so that deleting it deletes nothing else.
    pub(super) async fn detach(&self, old: &DynamicObject) -> Result<()> {
        self.patch(
            OLD_RESOURCE,
            &self.key.name,
            json!({"metadata": {"annotations": {SKIP_ANNOTATION: "true"}}}),
        )
        .await?;
        // This runs twice, because a pass that began before the annotation may write once more.
        for pause in [5 * POLL, POLL] {
            for (kind, object) in self.dependents(old).await? {
                // The owner is removed by its uid, so that other owners stay, whatever else changes meanwhile.
                let patch =
                    json!({"metadata": {"ownerReferences": [{"$patch": "delete", "uid": old.uid()}]}});
                let detached =
                    call(self.api(kind).patch(&object, &PatchParams::default(), &Patch::Strategic(patch)))
                        .await;
                detached.with_context(|| format!("cannot detach the {} {object}", kind.1))?;
            }
            sleep(pause).await;
        }
        Ok(())
    }

    pub(super) async fn expect_no_owner(&self, old: &DynamicObject, settle: Duration) -> Result<()> {
        if !settle.is_zero() {
            (self.say)(&format!(
                "detached the volumes, Services and pods; watching for {settle:?} that the old operator leaves them alone"
            ));
        }
        let started = Instant::now();
        loop {
            let owned = self.owned_by(old).await?;
            ensure!(
                owned.is_empty(),
                "another controller still owns {}, so nothing more was touched; stop that operator, and run this again",
                owned.join(", ")
            );
            if started.elapsed() >= settle {
                return Ok(());
            }
            sleep(5 * POLL).await;
        }
    }

    /// The controller touches nothing until the last of these steps is done. No pod is stopped.
    pub(super) async fn hand_over_objects(&self, resource: &DynamicObject) -> Result<()> {
        let [redis, sentinels] = Component::BOTH.map(|component| self.key.workload(component));
        let set = self.foreign(STATEFUL_SET, &redis).await?;
        let mut ours = json!({"metadata": {"labels": {INSTANCE_LABEL: self.key.name}}});
        let template = set
            .as_ref()
            .and_then(|set| set.data["spec"]["volumeClaimTemplates"][0]["metadata"]["name"].as_str());
        let claims = call(self.api(CLAIM).list_metadata(&ListParams::default())).await?;
        for claim in claims.iter().map(ResourceExt::name_any) {
            let pod = template.and_then(|template| claim.strip_prefix(template)?.strip_prefix('-'));
            if pod.is_some_and(|pod| self.key.member(pod).is_some()) {
                self.patch(CLAIM, &claim, ours.clone()).await?;
            }
        }
        // Some clusters let only those who may delete an object give it an owner.
        ours["metadata"]["ownerReferences"] =
            json!([owner_reference(&self.key, &resource.uid().unwrap_or_default())]);
        for (kind, name) in self.kept() {
            if self.foreign(kind, &name).await?.is_some() {
                self.patch(kind, &name, ours.clone()).await?;
            }
        }
        for budget in [&redis, &sentinels] {
            if self.foreign(BUDGET, budget).await?.is_some() {
                self.remove(BUDGET, budget).await?;
            }
        }
        if set.is_some() {
            // The StatefulSet's pods run on, and our StatefulSet adopts them.
            call(self.api(STATEFUL_SET).delete_opt(&redis, &DeleteParams::orphan())).await?;
            (self.say)("handed the objects to our controller; the old pods go on serving");
        }
        Ok(())
    }

    /// A field that the old managers share with us could never be removed.
    pub(super) async fn forget_old_managers(&self) -> Result<()> {
        for (kind, name) in self.kept() {
            let forget = async || {
                let object = call(self.api(kind).get(&name)).await?;
                let mut ours = object.managed_fields().to_vec();
                ours.retain(|it| it.manager.as_deref() == Some(FIELD_MANAGER));
                let metadata = json!({"resourceVersion": object.resource_version(), "managedFields": ours});
                self.patch(kind, &name, json!({"metadata": metadata})).await.map(|()| true)
            };
            self.poll(&format!("only we manage the {} {name}", kind.1), forget).await?;
        }
        Ok(())
    }

    /// The Service keeps its address. Kubernetes leaves behind the endpoints that it listed by the selector.
    pub(super) async fn lead_to_proxies(&self, service: &str) -> Result<()> {
        self.patch(SERVICE, service, json!({"spec": {"selector": null}})).await?;
        let has_only_ours = async || {
            let of_service = ListParams::default().labels(&format!("kubernetes.io/service-name={service}"));
            let slices = call(self.cluster.api::<EndpointSlice>().list(&of_service)).await?;
            let (ours, others): (Vec<_>, Vec<_>) =
                slices.into_iter().partition(|slice| slice.name_any() == service);
            if !ours.iter().flat_map(|slice| &slice.endpoints).any(is_ready) {
                return Ok(false);
            }
            // Otherwise Kubernetes would mirror the Endpoints into a new slice.
            self.remove(ENDPOINTS, service).await?;
            for slice in &others {
                call(self.api(SLICE).delete_opt(&slice.name_any(), &DeleteParams::default())).await?;
            }
            Ok(others.is_empty())
        };
        self.poll(&format!("{service} leads only to our pods"), has_only_ours).await
    }

    /// The old Services and users' own select by the role label, and the old operator no longer keeps it.
    pub(super) async fn label(&self, pod: &Pod, role: &str) -> Result<()> {
        self.patch(POD, &pod.name_any(), json!({"metadata": {"labels": {ROLE_LABEL: role}}})).await
    }

    /// The old Sentinels must be gone before their master's address can pass to a pod of ours.
    pub(super) async fn remove_old_sentinels(&self) -> Result<()> {
        self.remove(DEPLOYMENT, &self.key.workload(Component::Sentinel)).await?;
        let are_gone = async || Ok(self.foreign_pods(Component::Sentinel).await?.is_empty());
        self.poll("the old Sentinels are gone", are_gone).await
    }

    /// One of the old ConfigMaps has the password in clear.
    pub(super) async fn remove_old_files(&self) -> Result<()> {
        let name = &self.key.name;
        self.patch(CONFIG_MAP, &self.key.membership(), json!({"data": {"redis.conf": null}})).await?;
        for (config_map, file) in
            [("rfr-s", "shutdown.sh"), ("rfr-readiness", "ready.sh"), ("rfs", "sentinel.conf")]
        {
            let config_map = format!("{config_map}-{name}");
            // An instance named s-NAME has a ConfigMap of the first name too.
            let found = self.foreign(CONFIG_MAP, &config_map).await?;
            if found.is_some_and(|it| it.owner_references().is_empty() && it.data["data"][file].is_string()) {
                self.remove(CONFIG_MAP, &config_map).await?;
            }
        }
        Ok(())
    }

    /// Returns the objects that live on as ours.
    fn kept(&self) -> Vec<(ObjectKind, String)> {
        let [redis, sentinels] = Component::BOTH.map(|it| self.key.workload(it));
        let services = [self.key.master_service(), self.key.replica_service(), redis, sentinels];
        chain(services.map(|name| (SERVICE, name)), [(CONFIG_MAP, self.key.membership())]).collect()
    }

    async fn dependents(&self, old: &DynamicObject) -> Result<Vec<(ObjectKind, String)>> {
        let (uid, mut found) = (old.uid(), Vec::new());
        for kind in OWNED {
            let listed = call(self.api(kind).list_metadata(&ListParams::default())).await?;
            let owned = listed
                .iter()
                .filter(|it| it.owner_references().iter().any(|owner| Some(&owner.uid) == uid.as_ref()));
            found.extend(owned.map(|object| (kind, object.name_any())));
        }
        Ok(found)
    }

    /// Returns `None` if the object is gone, or ours.
    async fn foreign(&self, kind: ObjectKind, name: &str) -> Result<Option<DynamicObject>> {
        Ok(call(self.api(kind).get_opt(name)).await?.filter(|it| !it.labels().contains_key(INSTANCE_LABEL)))
    }

    async fn remove(&self, kind: ObjectKind, name: &str) -> Result<()> {
        let removed = call(self.api(kind).delete_opt(name, &DeleteParams::background())).await;
        removed.map(drop).with_context(|| format!("cannot delete the {} {name}", kind.1))
    }

    async fn patch(&self, kind: ObjectKind, name: &str, patch: Value) -> Result<()> {
        let patched = call(self.api(kind).patch(name, &PatchParams::default(), &Patch::Merge(patch))).await;
        patched.map(drop).with_context(|| format!("cannot change the {} {name}", kind.1))
    }

    fn api(&self, ObjectKind(group, kind, plural): ObjectKind) -> Api<DynamicObject> {
        let kind = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, "v1", kind), plural);
        Api::namespaced_with(self.cluster.client.clone(), &self.key.namespace, &kind)
    }
}
