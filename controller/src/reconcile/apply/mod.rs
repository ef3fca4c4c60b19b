//! This loop makes an instance's objects match its spec. It writes nothing while they do.
//!
//! Each pass validates the spec (with `migration` and `preflight`), and then settles these in order: the volume
//! `claims`, the internal Secret (`secrets`, with `passwords` and `certificates`), the pods' `addresses`, and the other
//! objects, with the `stateful_sets` last. `writer` sends only what has changed, and `secret_watch` wakes the loop when
//! a user's Secret changes.

mod addresses;
mod certificates;
mod claims;
mod migration;
mod passwords;
mod preflight;
mod secret_watch;
mod secrets;
mod stateful_sets;
mod writer;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use futures::future::join_all;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::{Api, Resource, ResourceExt};
use rolecall_api::amounts::amounts;
use rolecall_api::instance::Instance;
use rolecall_api::memory;
use rolecall_api::memory::Grant;
use rolecall_api::names::{Component, Key, PAUSED_ANNOTATION, RESTART_ANNOTATION};
use rolecall_api::resource::Reason;
use rolecall_api::resource::strict::Faults;
use rolecall_api::stored::membership::Membership;
use secret_watch::SecretWatch;
use secrets::{InternalSecret, ValidParts};
use serde_json::{Value, json};
use stateful_sets::{LastApplied, StatefulSetBuilder};
use tokio::time::{sleep, timeout};
use writer::{ObjectWriter, identity, refuse_if_foreign};

use super::{Context, Leadership, events};
use crate::k8s::requests::Stale;
use crate::plan::event::InstanceEvent;
use crate::plan::objects::Objects;
use crate::plan::outcomes::{Applied, Assessment};
use crate::plan::rollout::{Workload, Workloads};
use crate::plan::{render, stored};
use crate::reconcile::patch::patch_metadata;

/// Users' ConfigMaps are not watched, and certificates expire.
const RECHECK_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// This lets a burst of changes, our own among them, arrive first.
const SETTLE_TIME: Duration = Duration::from_millis(250);
const MEMBERSHIP_ANNOTATION: &str = "rolecall.dev/roster";

/// The steps of one `apply` pass act on the instance through this. Its spec has been checked.
struct ApplyContext<'a> {
    context: &'a Context,
    instance: &'a Instance,
    objects: &'a Objects,
}

impl ApplyContext<'_> {
    fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        self.context.api(&self.instance.key)
    }

    async fn record_event(&self, event: InstanceEvent) {
        events::publish(self.context, &self.instance.key, self.objects.resource_uid(), event).await;
    }

    /// A kubelet updates a pod's volumes when the pod changes, and otherwise within a minute or so.
    async fn refresh_volumes(&self, of: &[Component], version: Option<String>) {
        let api = self.api::<Pod>();
        let patch = json!({"annotations": {MEMBERSHIP_ANNOTATION: version}});
        let is_meant = |name: &&String| Component::of_pod(name).is_some_and(|(it, _)| of.contains(&it));
        let pods: Vec<_> = self.objects.pods.keys().filter(is_meant).collect();
        join_all(pods.into_iter().map(|name| patch_metadata(&api, name, patch.clone()))).await;
    }
}

/// The loop remembers this from one pass to the next.
#[derive(Default)]
struct Applier {
    writer: ObjectWriter,
    internal_secret: InternalSecret,
    secret_watch: SecretWatch,
    last_applied: [Option<LastApplied>; 2],
    /// The latest pass applied these.
    workloads: Option<Workloads>,
    /// A person last asked for something with this generation and these annotations.
    asked: (i64, bool, Option<String>),
    /// The planned sizes are kept through a pass that fails, or a StatefulSet would swing between two sizes.
    planned: Option<[usize; 2]>,
    races: u8,
    /// This holds what the migration found, until that is on record.
    has_room_for_aof: Option<bool>,
    claims: claims::ClaimManager,
}

pub async fn run(leadership: &Leadership<'_>) {
    let Leadership { context, key, applied: outcome, .. } = leadership;
    let (mut objects, mut assessed) = (leadership.objects.clone(), leadership.assessed.subscribe());
    let mut applier = Applier::default();
    loop {
        // The objects are read only once the throttle lets the pass run, so waiting makes nothing stale.
        let attempt = async {
            let (now, sizes) = (objects.borrow_and_update().clone(), applier.new_sizes(&assessed.borrow()));
            applier.attempt(context, key, &now, sizes).await
        };
        let applied = context.applying.run(attempt).await;
        let pause = match applied {
            None | Some(Applied { problem: Some((Reason::CannotApply, _)), .. }) => RETRY_INTERVAL,
            Some(_) => RECHECK_INTERVAL,
        };
        let pause = applier.internal_secret.due_in.take().map_or(pause, |due_in| due_in.min(pause));
        if let Some(applied) = applied {
            if applied.workloads.is_some() {
                // Until the cache shows our writes, the next pass would send them all again.
                let is_current = |it: &Objects| applier.writer.is_reflected_in(it);
                let _ = timeout(RETRY_INTERVAL, objects.clone().wait_for(is_current)).await;
            }
            outcome.send_if_modified(|before| before.replace(applied.clone()) != Some(applied));
        }
        tokio::select! {
            _ = timeout(pause, objects.changed()) => {}
            () = applier.secret_watch.changed.notified() => {}
            _ = assessed.wait_for(|assessment| applier.new_sizes(assessment).is_some()) => {}
        }
        sleep(SETTLE_TIME).await;
    }
}

impl Applier {
    /// Returns the sizes that the rollout has planned from the latest pass, if they differ from those applied.
    fn new_sizes(&self, assessment: &Option<Arc<Assessment>>) -> Option<(i64, [usize; 2])> {
        let (progress, workloads) = (assessment.as_ref()?.progress.as_ref()?, self.workloads.as_ref()?);
        let differ = progress.plan.sizes != workloads.sets.each_ref().map(|set| set.size);
        (progress.workloads == *workloads && differ).then_some((workloads.generation, progress.plan.sizes))
    }

    /// Returns `None` if there is nothing to report yet.
    async fn attempt(
        &mut self,
        context: &Context,
        key: &Key,
        objects: &Objects,
        sizes: Option<(i64, [usize; 2])>,
    ) -> Option<Applied> {
        self.workloads = None;
        let resource =
            objects.resource().filter(|resource| resource.metadata.deletion_timestamp.is_none())?;
        let generation = resource.metadata.generation.unwrap_or_default();
        let asked = (generation, objects.is_paused(), objects.annotation(RESTART_ANNOTATION).map(Into::into));
        self.writer.notice_rewrites(objects, Instant::now());
        if std::mem::replace(&mut self.asked, asked) != self.asked {
            self.writer.resume();
            self.planned = None;
        }
        self.planned =
            sizes.filter(|(planned_for, _)| *planned_for == generation).map(|(_, it)| it).or(self.planned);
        if let Err(problem) = stored::check(key, objects) {
            return Some(Applied { generation, problem: Some(problem), ..Applied::default() });
        }
        let checked = match self.check(context, key, objects).await {
            Ok(instance) if !objects.is_paused() => {
                preflight::check(context, &instance, objects).await.or_ok(instance)
            }
            checked => checked,
        };
        let has_default_aof = checked.as_ref().is_ok_and(Instance::has_default_aof);
        let problem = match checked {
            _ if objects.is_paused() => {
                let resume = key.annotate_command(&format!("{PAUSED_ANNOTATION}-"));
                Some((
                    Reason::Paused,
                    format!(
                        "Nothing is applied, restarted or recovered, and no password or certificate changes. Routing and Sentinel go on. To resume: {resume}"
                    ),
                ))
            }
            Err(faults) => {
                let mut lines = faults.lines();
                lines.extend(self.keep_only_secrets(context, key, objects).await);
                Some((Reason::InvalidSpec, lines.join("\n")))
            }
            Ok(instance) => match self.pass(&ApplyContext { context, instance: &instance, objects }).await {
                // The cache is behind. If it stays so, an object of that name is not ours.
                Err(error) if error.is::<Stale>() && self.races < 5 => {
                    (self.races, self.workloads) = (self.races + 1, None);
                    return None;
                }
                result => {
                    let failure = result.err().map(|error| (Reason::CannotApply, format!("{error:#}")));
                    self.conflict(key).or(failure).or(self.internal_secret.problem.take())
                }
            },
        };
        self.races = 0;
        Some(Applied { generation, workloads: self.workloads.clone(), has_default_aof, problem })
    }

    /// Checks the resource with the defaults that it was made with, and finishes its migration if that is due.
    async fn check(&mut self, context: &Context, key: &Key, objects: &Objects) -> Result<Instance, Faults> {
        let resource = &json!(objects.resource());
        let mut defaults = migration::recorded_defaults(key, objects);
        if defaults.append_only.or(self.has_room_for_aof).is_none() && !objects.is_paused() {
            let instance = Instance::check(key.clone(), resource, defaults)?;
            let cx = ApplyContext { context, instance: &instance, objects };
            self.has_room_for_aof = migration::measure_room(&cx).await;
        }
        defaults.append_only = defaults.append_only.or(self.has_room_for_aof);
        Instance::check(key.clone(), resource, defaults)
    }

    fn conflict(&mut self, key: &Key) -> Option<(Reason, String)> {
        let other_writer = self.writer.other_writer()?;
        self.workloads = None;
        let resume = key.annotate_command(&format!("--overwrite {PAUSED_ANNOTATION}=true"));
        let advice =
            format!("Stop it, then change the spec, or pause and resume: {resume}, and the same with false");
        Some((
            Reason::OtherWriter,
            format!("{other_writer}. That is no longer restored, and no pod is restarted. {advice}"),
        ))
    }

    /// Sets `workloads` if those were applied, even if something else fails.
    async fn pass(&mut self, cx: &ApplyContext<'_>) -> Result<()> {
        let ApplyContext { context, instance, objects } = *cx;
        let (key, last_applied) = (&instance.key, self.last_applied.clone());
        let (current, platform) = (objects.membership(key), &context.options.platform);
        let proxy_port =
            context.fleet.port_for(key, current.as_ref().map(|membership| membership.proxy_port));
        let mut membership = Membership {
            proxy_port: proxy_port.context("this release has no free port; add another")?,
            ..instance.membership.clone()
        };
        let record = objects.record(key).context("the record of the last master is damaged")?;
        // A sync would replace the instance's own data, as when a manifest from before the cut-over comes back.
        let is_too_late = membership.external_master.take_if(|_| record.ordinal.is_some()).is_some();
        membership.follows_external_master = record.ordinal.is_none()
            && (membership.external_master.is_some() || record.external_master.is_some());
        let sets = Component::BOTH.map(|component| {
            let set =
                StatefulSetBuilder { cx, component, last_applied: last_applied[component as usize].as_ref() };
            let size = set.size(self.planned.map(|sizes| sizes[component as usize]), current.as_ref());
            (set, size)
        });
        let members = (sets.each_ref()).map(|(set, size)| {
            render::member_services(instance, set.component, set.listed(*size, current.as_ref()))
        });
        for object in render::objects(instance, &membership, platform).iter().chain(members.iter().flatten())
        {
            refuse_if_foreign(cx, object).await?;
        }
        // This comes before all that can fail, since it is what keeps the data when the resource is deleted next.
        let mut outcome = self.claims.settle(cx).await;
        self.keep_secrets(cx, ValidParts::ALL).await?;
        for secret in objects.secrets.values() {
            claims::set_owner(instance, &cx.api(), &**secret).await?;
        }
        secrets::check_scripts(cx).await?;
        for (component, list) in
            Component::BOTH.into_iter().zip([&mut membership.redis, &mut membership.sentinels])
        {
            let known =
                current.as_ref().map(|membership| membership.addresses(component)).unwrap_or_default();
            for (ordinal, service) in members[component as usize].iter().enumerate() {
                let known = known.get(ordinal).map(SocketAddr::ip);
                list.push(addresses::ensure(cx, &mut self.writer, service, known).await?);
            }
        }

        // The membership must list the pods that run, so it changes with both StatefulSets or not at all.
        let (mut core, mut rest): (Vec<_>, Vec<_>) = (render::objects(instance, &membership, platform)
            .into_iter())
        .partition(|object| ["ConfigMap", "StatefulSet"].contains(&&*identity(object).0));
        for object in &mut rest {
            leave_target_port_to_selector(object, objects);
            outcome = outcome.and(self.writer.apply(cx, object).await.map(drop));
        }
        self.workloads = Some(self.apply_core(cx, &mut core, &sets, membership).await?);
        let desired: Vec<_> = [core, rest].into_iter().chain(members).flatten().collect();
        outcome.and(self.writer.delete_all_but(cx, &desired).await)?;
        ensure!(
            !is_too_late,
            "spec.bootstrapNode: this instance has had a master, whose data a copy would replace; remove it, or make a new instance"
        );
        Ok(())
    }

    async fn keep_secrets(&mut self, cx: &ApplyContext<'_>, parts: ValidParts) -> Result<()> {
        self.secret_watch.watch(&cx.api(), cx.instance.secrets());
        let ensured = self.internal_secret.ensure(cx, parts).await;
        if let Some(version) = self.internal_secret.written_version.take() {
            cx.refresh_volumes(&Component::BOTH, Some(version)).await;
        }
        ensured
    }

    /// A mistake elsewhere in the spec must not let a certificate expire, or an old password last.
    async fn keep_only_secrets(&mut self, context: &Context, key: &Key, objects: &Objects) -> Option<String> {
        let (spec, users) = (&objects.resource()?.data["spec"], objects.users(key)?);
        let defaults = migration::recorded_defaults(key, objects);
        let check = |spec: Value| Instance::check(key.clone(), &json!({"spec": spec}), defaults);
        let [auth, tls] =
            ["auth", "tls"].map(|part| Some(&spec[part]).filter(|it| check(json!({part: it})).is_ok()));
        let parts = ValidParts {
            passwords: auth.is_some(),
            users: false,
            certificates: tls.is_some() && users.tls.is_some(),
        };
        // An invalid `auth` must not fall back on the default, which would generate a Secret.
        let instance = check(json!({"auth": auth.unwrap_or(&json!({"secretPath": ""})), "tls": tls})).ok()?;
        let cx = ApplyContext { context, instance: &instance, objects };
        let error = self.keep_secrets(&cx, parts).await.err().filter(|error| !error.is::<Stale>());
        let problem = self.internal_secret.problem.take().map(|(_, message)| message);
        error.map(|error| format!("{error:#}")).or(problem)
    }

    /// `core` is the ConfigMap and then the StatefulSets.
    async fn apply_core(
        &mut self,
        cx: &ApplyContext<'_>,
        core: &mut [Value],
        sets: &[(StatefulSetBuilder<'_>, usize); 2],
        membership: Membership,
    ) -> Result<Workloads> {
        let ApplyContext { instance, objects, .. } = cx;
        let [config_map, redis, sentinel] = core else {
            anyhow::bail!("the StatefulSets were not rendered");
        };
        let mut settled = Vec::new();
        for (desired, (set, size)) in [redis, sentinel].into_iter().zip(sets) {
            let fresh = desired["spec"]["template"].clone();
            let pin = set.settle(desired, *size, &self.writer).await?;
            settled.push((&*desired, set.component, pin.is_behind(&fresh), pin, *size));
        }
        if let Some(written) = self.writer.apply(cx, config_map).await?
            && let Some(earlier) = objects.membership(&instance.key).filter(|earlier| *earlier != membership)
        {
            let has_moved_sentinel =
                earlier.sentinels.iter().zip(&membership.sentinels).any(|(old, new)| old != new);
            let readers = if has_moved_sentinel { &Component::BOTH[..] } else { &[Component::Redis] };
            cx.refresh_volumes(readers, written.resource_version()).await;
        }
        let server: Container =
            serde_json::from_value(settled[0].3.template["spec"]["containers"][0].clone())?;
        let mut workloads = Vec::new();
        for (desired, component, is_behind, pin, size) in settled {
            self.writer.apply(cx, desired).await?;
            workloads.push(Workload {
                wanted: instance.replicas(component),
                size,
                revision: pin.revision().map(Into::into),
                sizes_mark: pin.sizes_mark().map(Into::into),
                first_sizes: pin.first_sizes.clone(),
                generation: self.writer.generation(desired),
                is_behind,
            });
            self.last_applied[component as usize] = Some(LastApplied { pin: pin.text(), size });
        }
        Ok(Workloads {
            generation: self.asked.0,
            sets: workloads.try_into().ok().context("the StatefulSets were not applied")?,
            holds_master: instance.spec.redis.disable_master_rollout,
            maxmemory: memory::maxmemory(&memory::settings_of(&membership, &server)),
            limit: Grant::of(&server)
                .filter(|_| amounts(server.resources.as_ref()).contains_key("limits.memory")),
            resize_timeout: instance.resize_timeout(),
            membership,
        })
    }
}

/// During an adoption a Service still selects the old pods, which do not listen on the proxies' port.
fn leave_target_port_to_selector(desired: &mut Value, objects: &Objects) {
    let live = objects.services.get(&identity(desired).1).and_then(|service| service.spec.as_ref());
    if live.is_some_and(|spec| spec.selector.is_some())
        && let Some(Value::Object(port)) = desired.pointer_mut("/spec/ports/0")
    {
        port.remove("targetPort");
    }
}
