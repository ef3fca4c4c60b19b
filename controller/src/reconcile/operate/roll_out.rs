//! Restarts a pod for a rollout. A rollout's handover is in `switchover`.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context as _, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{ListParams, ObjectMeta};
use rolecall_api::names::{Component, INSTANCE_LABEL};

use crate::k8s::requests::{Stale, call, only_uid};
use crate::plan::event::EventReason;
use crate::plan::rollout::RolloutPacer;
use crate::reconcile::PassContext;

impl PassContext<'_> {
    pub(super) async fn restart(&self, pacer: &mut RolloutPacer, component: Component, ordinal: usize) {
        let result = self.delete_outdated(pacer, &self.key.pod(component, ordinal)).await;
        let error = result.err().filter(|error| !error.is::<Stale>());
        pacer.conclude(error.map(|error| format!("{error:#}")), Instant::now());
    }

    async fn delete_outdated(&self, pacer: &mut RolloutPacer, name: &str) -> Result<()> {
        let PassContext { context, key, objects, .. } = *self;
        let (api, uid) = (context.api::<Pod>(key), objects.pods.get(name).and_then(|pod| pod.uid()));
        pacer.check_restart(name, &uid)?;
        // The cache may not show yet that another pod is leaving.
        let ours = ListParams::default().labels(&format!("{INSTANCE_LABEL}={}", key.name));
        let life = |it: &ObjectMeta| (it.name.clone(), (it.uid.clone(), it.deletion_timestamp.is_some()));
        let live: BTreeMap<_, _> =
            call(api.list_metadata(&ours)).await?.iter().map(|pod| life(&pod.metadata)).collect();
        if live != objects.pods.values().map(|pod| life(&pod.metadata)).collect() {
            return Err(Stale.into());
        }
        call(api.delete(name, &only_uid(uid.clone())))
            .await
            .with_context(|| format!("cannot delete {name}"))?;
        pacer.note_restart(name, uid);
        let message = format!("Restarting {name}, which runs an earlier pod template");
        self.record_event(EventReason::Restarting.normal(message)).await;
        Ok(())
    }
}
