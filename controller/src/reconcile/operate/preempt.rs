//! Evicts other instances' replicas from the node of a master whose resize the kubelet has deferred.
//!
//! This is off by default, since it needs the right to evict any pod, and lets whoever may edit one instance restart
//! the replicas of another. These pods are never evicted:
//!
//! - The instance's own pods, and any master.
//! - An instance's last replica in sync, or one that its `min-replicas-to-write` needs.
//! - A pod of an instance that is paused, invalid or without a master.
//! - A pod whose volume is tied to anything narrower than a zone.
//!
//! Each eviction is first tried as a dry run, so that nobody is evicted for a set that a disruption budget would leave
//! too small.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, bail};
use itertools::Itertools;
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Pod};
use kube::ResourceExt;
use kube::api::{Api, ListParams, PostParams};
use rolecall_api::instance::{Defaults, Instance};
use rolecall_api::names::{INSTANCE_LABEL, Key, is_paused};
use rolecall_api::resource::RedisFailoverStatus;
use serde_json::{Value, json};

use crate::k8s::requests::{Refused, Stale, call};
use crate::plan::event::EventReason;
use crate::plan::preemption::{Candidate, Load};
use crate::plan::{pod_state, preemption};
use crate::reconcile::{PassContext, events};

/// A disruption budget refuses an eviction with this code.
const TOO_MANY_REQUESTS: u16 = 429;

struct Neighbour {
    pod: Pod,
    key: Key,
    resource_uid: Option<String>,
    candidate: Candidate,
}

impl PassContext<'_> {
    /// An error says why no eviction would help.
    pub async fn preempt(&self, master: &Pod) -> Result<()> {
        // The caller tries again, and must not delay its instance's recovery meanwhile.
        let Ok(_alone) = self.context.preempting.try_lock() else { return Ok(()) };
        let client = &self.context.client;
        let name = pod_state::node_of(master).context("it has no node")?;
        let node = call(Api::<Node>::all(client.clone()).get(name)).await?;
        let here = ListParams::default().fields(&format!("spec.nodeName={name}"));
        let on_node = call(Api::<Pod>::all(client.clone()).list(&here)).await?.items;
        // Its spec may have changed since the cache saw it.
        let master = on_node.iter().find(|pod| pod.uid() == master.uid()).ok_or(Stale)?;
        let mut short = preemption::shortfall(&node, master, &on_node);
        if short == [0, 0] {
            return Ok(());
        }
        let (mut neighbours, mut allowances) = self.neighbours(&on_node).await?;
        let mut refusal = None;
        // Each round ends with one neighbour fewer.
        while short != [0, 0] {
            let candidates: Vec<_> = neighbours.iter().map(|it| it.candidate).collect();
            let Some(chosen) = preemption::choose(short, &candidates, &allowances) else {
                let budget = refusal
                    .map(|pod| format!(", and a disruption budget protects {pod}"))
                    .unwrap_or_default();
                bail!("no replicas that may be evicted would free {}{budget}", describe(short));
            };
            // Nobody goes for a set that is already known to fall short.
            let mut refused = None;
            for at in &chosen {
                if refused.is_none() && !self.evict(&neighbours[*at], true).await? {
                    refused = Some(*at);
                }
            }
            let neighbour = neighbours.remove(refused.unwrap_or(chosen[0]));
            if refused.is_some() || !self.evict(&neighbour, false).await? {
                refusal = Some(format!("{}/{}", neighbour.key.namespace, neighbour.pod.name_any()));
                continue;
            }
            short = preemption::less(short, neighbour.candidate.load);
            neighbour.candidate.allowance.into_iter().for_each(|it| allowances[it] -= 1);
            self.announce_eviction(&neighbour, master).await;
        }
        Ok(())
    }

    /// Also gives, for each instance, how many of its replicas in sync may go.
    async fn neighbours(&self, on_node: &[Pod]) -> Result<(Vec<Neighbour>, Vec<usize>)> {
        let mut by_instance = BTreeMap::<Key, Vec<&Pod>>::new();
        for (key, pod) in on_node.iter().filter_map(|pod| Some((preemption::instance_of_replica(pod)?, pod)))
        {
            by_instance.entry(key).or_default().push(pod);
        }
        by_instance.remove(self.key);
        let (mut neighbours, mut allowances) = (Vec::new(), Vec::new());
        for (key, pods) in by_instance {
            let resource = call(self.context.resources(&key).get_opt(&key.name)).await?;
            let Some(resource) = resource.filter(|resource| !is_paused(resource.annotations())) else {
                continue;
            };
            let Ok(instance) = Instance::check(key.clone(), &json!(resource), Defaults::NONE) else {
                continue;
            };
            let theirs = ListParams::default().labels(&format!("{INSTANCE_LABEL}={}", key.name));
            let members = call(self.context.api::<Pod>(&key).list(&theirs)).await?;
            let status = RedisFailoverStatus::of(&resource);
            let Some(in_sync) = preemption::replicas_in_sync(&status, &members.items) else { continue };
            for pod in pods {
                // A ready one that the status has yet to count may be the only one in sync.
                let is_in_sync = in_sync.contains(&pod.name_any()) || pod_state::is_ready(pod);
                if status.master != pod.metadata.name && !self.is_pinned(&key, pod).await? {
                    let candidate = Candidate {
                        load: preemption::load(pod),
                        allowance: is_in_sync.then_some(allowances.len()),
                    };
                    neighbours.push(Neighbour {
                        pod: pod.clone(),
                        key: key.clone(),
                        resource_uid: resource.uid(),
                        candidate,
                    });
                }
            }
            allowances.push(in_sync.len().saturating_sub(instance.membership.least_replicas().max(1)));
        }
        Ok((neighbours, allowances))
    }

    async fn is_pinned(&self, key: &Key, pod: &Pod) -> Result<bool> {
        for volume in pod.spec.as_ref().and_then(|spec| spec.volumes.as_deref()).unwrap_or_default() {
            let Some(claim) = &volume.persistent_volume_claim else { continue };
            let claim =
                call(self.context.api::<PersistentVolumeClaim>(key).get_opt(&claim.claim_name)).await?;
            let Some(name) = claim.and_then(|claim| claim.spec?.volume_name) else { return Ok(true) };
            let volume =
                call(Api::<PersistentVolume>::all(self.context.client.clone()).get_opt(&name)).await?;
            if volume.as_ref().is_none_or(preemption::pins_to_node) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns false if a budget refuses.
    async fn evict(&self, Neighbour { pod, key, .. }: &Neighbour, dry_run: bool) -> Result<bool> {
        let (name, params) = (pod.name_any(), PostParams { dry_run, ..PostParams::default() });
        let options = json!({"preconditions": {"uid": pod.uid()}, "dryRun": dry_run.then_some(["All"])});
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}, "deleteOptions": options});
        let api = self.context.api::<Pod>(key);
        match call(api.create_subresource::<_, Value>("eviction", &name, &params, &eviction)).await {
            // The API server also refuses a pod that has two budgets.
            Err(error) if matches!(Refused::code(&error), Some(TOO_MANY_REQUESTS | 500)) => Ok(false),
            result => result.map(|_| true),
        }
    }

    async fn announce_eviction(&self, neighbour: &Neighbour, master: &Pod) {
        let (theirs, ours) = (&neighbour.key.namespace, &self.key.namespace);
        let message = format!(
            "Evicted {theirs}/{} to make room for the resize of {ours}/{}",
            neighbour.pod.name_any(),
            master.name_any()
        );
        self.record_event(EventReason::MadeRoom.normal(message.clone())).await;
        let event = EventReason::EvictedForRoom.warning(message);
        events::publish(self.context, &neighbour.key, neighbour.resource_uid.clone(), event).await;
    }
}

fn describe([cpu, memory]: Load) -> String {
    let parts =
        [(cpu, format!("{cpu}m of CPU")), (memory, format!("{}Mi of memory", memory.div_ceil(1 << 20)))];
    parts.into_iter().filter(|(amount, _)| *amount > 0).map(|(_, text)| text).join(" and ")
}
