//! Makes an instance's objects what its spec says, and writes nothing while they are.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use kube::ResourceExt;
use kube::api::{
    Api, ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ObjectMeta, Patch, PatchParams,
};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::{claims, secrets};
use crate::instance::Instance;
use crate::names::{Component, FIELD_MANAGER, INSTANCE_LABEL, Key};
use crate::render;
use crate::roster::Roster;
use crate::run::cache::Objects;
use crate::run::{Context, Stale, call};
use crate::users::Users;

/// Users' Secrets and ConfigMaps are not watched, so they are read this often.
const RECHECK: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(5);
/// Lets a burst of changes, our own among them, arrive first.
const SETTLE: Duration = Duration::from_millis(250);

/// The outcome of a pass.
#[derive(Clone, Debug, PartialEq)]
pub struct Applied {
    pub generation: i64,
    /// The roster that was written, or the reason and the message.
    pub result: Result<Roster, (&'static str, String)>,
}

struct Applier<'a> {
    context: &'a Context,
    key: &'a Key,
    /// By kind and name: what we last applied, and the object's version after it.
    applied: BTreeMap<(String, String), (Value, String)>,
    users: Option<Users>,
}

pub async fn keep(
    context: &Context,
    key: &Key,
    mut objects: watch::Receiver<Objects>,
    outcome: &watch::Sender<Option<Applied>>,
) {
    let mut applier = Applier { context, key, applied: BTreeMap::new(), users: None };
    let mut races = 0_u8;
    loop {
        let (now, mut pause) = (objects.borrow_and_update().clone(), RECHECK);
        if let Some(resource) =
            now.resource().filter(|resource| resource.metadata.deletion_timestamp.is_none())
        {
            let result = match Instance::check(key.clone(), &json!(resource)) {
                Err(faults) => Some(Err(("InvalidSpec", faults.lines().join("\n")))),
                Ok(instance) => match applier.pass(&instance, &now).await {
                    Ok(roster) => Some(Ok(roster)),
                    // The cache is behind. If it stays so, an object of that name is not ours.
                    Err(error) if error.is::<Stale>() && races < 5 => None,
                    Err(error) => Some(Err(("CannotApply", format!("{error:#}")))),
                },
            };
            races = if result.is_none() { races + 1 } else { 0 };
            if !matches!(result, Some(Ok(_) | Err(("InvalidSpec", _)))) {
                pause = RETRY;
            }
            if let Some(result) = result {
                // Or the status would judge the pods of a new spec by the old StatefulSets.
                let _ =
                    timeout(RETRY, objects.clone().wait_for(|cached| applier.is_reflected_in(cached))).await;
                outcome.send_replace(Some(Applied {
                    generation: resource.metadata.generation.unwrap_or_default(),
                    result,
                }));
            }
        }
        let _ = timeout(pause, objects.changed()).await;
        sleep(SETTLE).await;
    }
}

impl Applier<'_> {
    async fn pass(&mut self, instance: &Instance, objects: &Objects) -> Result<Roster> {
        let (context, key) = (self.context, self.key);
        let current = objects.roster(key);
        let proxy_port = context.fleet.port_for(key, current.map(|roster| roster.proxy_port));
        let mut roster = Roster {
            proxy_port: proxy_port.context("this release has no free port; add another")?,
            ..instance.roster.clone()
        };
        let members = Component::BOTH.map(|component| render::member_services(instance, component));
        let draft = render::objects(instance, &roster, &context.options.platform);
        for object in
            draft.iter().chain(members.iter().flatten()).filter(|object| live(objects, object).is_none())
        {
            self.refuse_if_foreign(object).await?;
        }
        // Before all that can fail, since it is what keeps the data when the resource is deleted next.
        let volumes = claims::settle(context, instance, objects).await;
        secrets::ensure(context, instance, objects, &mut self.users).await?;
        secrets::check_scripts(context, instance).await?;
        for (services, addresses) in members.iter().zip([&mut roster.redis, &mut roster.sentinels]) {
            for service in services {
                addresses.push(self.member_address(service, objects).await?);
            }
        }

        let (mut desired, mut outcome) =
            (render::objects(instance, &roster, &context.options.platform), volumes);
        let mut workloads = Ok(());
        for set in desired.iter_mut().filter(|object| object["kind"] == "StatefulSet") {
            workloads = workloads.and(self.try_stateful_set(set, objects).await);
        }
        // The roster must list the pods that run, so it changes with both StatefulSets or not at all.
        let is_held_back = |object: &Value| {
            workloads.is_err() && ["ConfigMap", "StatefulSet"].contains(&&*identity(object).0)
        };
        for object in desired.iter().filter(|object| !is_held_back(object)) {
            outcome = outcome.and(self.apply(object, objects).await.map(drop));
        }
        workloads?;
        outcome?;
        desired.extend(members.into_iter().flatten());
        self.delete_unwanted(&desired, objects).await?;
        Ok(roster)
    }

    /// Keeps what is pinned to the live one, and asks the API server whether it would take the result.
    async fn try_stateful_set(&self, desired: &mut Value, objects: &Objects) -> Result<()> {
        if let Some(live) = objects.stateful_sets.get(&identity(desired).1) {
            render::pin_helper(desired, &json!(live));
            claims::keep_template(desired, live)?;
        }
        if !self.is_unchanged(desired, objects) {
            self.send(desired, PatchParams::apply(FIELD_MANAGER).force().dry_run()).await?;
        }
        Ok(())
    }

    async fn member_address(&mut self, service: &Value, objects: &Objects) -> Result<IpAddr> {
        let (_, name) = identity(service);
        let cached =
            objects.services.get(&name).and_then(|service| service.spec.as_ref()?.cluster_ip.clone());
        let answered = self.apply(service, objects).await?;
        let address = answered
            .and_then(|service| Some(service.data["spec"]["clusterIP"].as_str()?.to_owned()))
            .or(cached);
        address
            .and_then(|address| address.parse().ok())
            .with_context(|| format!("the Service {name} has no cluster IP; delete it"))
    }

    /// Gives the server's answer, or `None` if neither side has changed since the last time.
    async fn apply(&mut self, desired: &Value, objects: &Objects) -> Result<Option<DynamicObject>> {
        if self.is_unchanged(desired, objects) {
            return Ok(None);
        }
        let answer = self.send(desired, PatchParams::apply(FIELD_MANAGER).force()).await?;
        self.applied.insert(identity(desired), (desired.clone(), version(&answer.metadata)));
        Ok(Some(answer))
    }

    fn is_reflected_in(&self, objects: &Objects) -> bool {
        let mut sets = self.applied.values().filter(|(applied, _)| applied["kind"] == "StatefulSet");
        sets.all(|(applied, _)| self.is_unchanged(applied, objects))
    }

    fn is_unchanged(&self, desired: &Value, objects: &Objects) -> bool {
        let last = self.applied.get(&identity(desired));
        last.is_some_and(|(applied, at)| {
            applied == desired && live(objects, desired).map(version).as_ref() == Some(at)
        })
    }

    async fn send(&self, desired: &Value, params: PatchParams) -> Result<DynamicObject> {
        let (kind, name) = identity(desired);
        let answer = call(self.api(desired)?.patch(&name, &params, &Patch::Apply(desired))).await;
        answer.with_context(|| format!("cannot apply the {kind} {name}"))
    }

    async fn refuse_if_foreign(&self, desired: &Value) -> Result<()> {
        let (kind, name) = identity(desired);
        let found = call(self.api(desired)?.get_metadata_opt(&name)).await?;
        ensure!(
            found.is_none_or(|found| found.labels().get(INSTANCE_LABEL) == Some(&self.key.name)),
            "metadata.name: the {kind} {name} exists and is not ours; choose another name. If it is another operator's, \
             deleting that one's resource may delete its volumes"
        );
        Ok(())
    }

    /// A pod's Service outlives the pod, which may still be handing over.
    async fn delete_unwanted(&mut self, desired: &[Value], objects: &Objects) -> Result<()> {
        let has_pod = |name: &String| {
            let selector = objects.services[name].spec.as_ref().and_then(|spec| spec.selector.as_ref());
            selector
                .and_then(|it| it.get("statefulset.kubernetes.io/pod-name"))
                .is_some_and(|pod| objects.pods.contains_key(pod))
        };
        let services =
            objects.services.keys().filter(|name| !has_pod(name)).map(|name| ("v1", "Service", name));
        let budgets = objects.budgets.keys().map(|name| ("policy/v1", "PodDisruptionBudget", name));
        let uid = objects.resource().and_then(|resource| resource.uid());
        for (version, kind, name) in services.chain(budgets).collect::<Vec<_>>() {
            let object = json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}});
            // Users' own objects may carry our labels.
            let owners = live(objects, &object).and_then(|metadata| metadata.owner_references.as_ref());
            let is_ours = owners.into_iter().flatten().any(|owner| Some(&owner.uid) == uid.as_ref());
            if is_ours && !desired.iter().any(|wanted| identity(wanted) == identity(&object)) {
                call(self.api(&object)?.delete_opt(name, &DeleteParams::default())).await?;
                self.applied.remove(&identity(&object));
            }
        }
        Ok(())
    }

    fn api(&self, object: &Value) -> Result<Api<DynamicObject>> {
        let types = serde_json::from_value::<kube::core::TypeMeta>(object.clone())?;
        let kind = GroupVersionKind::try_from(types).map_err(|error| anyhow!("{error}"))?;
        Ok(Api::namespaced_with(
            self.context.client.clone(),
            &self.key.namespace,
            &ApiResource::from_gvk(&kind),
        ))
    }
}

fn identity(object: &Value) -> (String, String) {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    (text(&object["kind"]), text(&object["metadata"]["name"]))
}

fn live<'a>(objects: &'a Objects, desired: &Value) -> Option<&'a ObjectMeta> {
    let (kind, name) = identity(desired);
    Some(match kind.as_str() {
        "ConfigMap" => &objects.config_maps.get(&name)?.metadata,
        "Service" => &objects.services.get(&name)?.metadata,
        "StatefulSet" => &objects.stateful_sets.get(&name)?.metadata,
        _ => &objects.budgets.get(&name)?.metadata,
    })
}

/// Where there is a generation, a change of status alone is none.
fn version(metadata: &ObjectMeta) -> String {
    let counter =
        metadata.generation.map(|generation| generation.to_string()).or(metadata.resource_version.clone());
    format!("{:?} {counter:?}", metadata.uid)
}
