//! Takes the step of a rollout that is due.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context as _, Result, anyhow};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, ObjectMeta, Preconditions};
use rolecall_api::names::{Component, INSTANCE_LABEL};

use crate::k8s::requests::{Stale, call};
use crate::plan::event::EventReason;
use crate::plan::field_conflict::latest_writer;
use crate::plan::rollout::{Churn, Next, Roller};
use crate::reconcile::Site;

impl Site<'_> {
    /// Why pods are being replaced behind our back, if they are.
    pub(super) fn watch_churn(&self, churn: &mut Churn) -> Option<String> {
        churn.observe(&self.objects.pods, Instant::now());
        let (pod, cause) = churn.worst()?;
        let set = self.objects.stateful_sets.get(&self.key.workload(Component::of_pod(pod)?.0));
        let clue = match (cause, set.and_then(|set| latest_writer(&set.metadata))) {
            (Some(cause), _) => format!("Kubernetes gives the cause {cause}"),
            (None, Some(writer)) => format!("The field manager {writer:?} also writes its StatefulSet"),
            (None, None) => "Only the API server's audit log shows who deletes it".into(),
        };
        let outlook = "Rollouts wait until the spec changes or that is ten minutes ago";
        Some(format!(
            "Something else has replaced {pod} three times with no change of spec. {clue}. {outlook}"
        ))
    }

    pub(super) async fn roll(&self, roller: &mut Roller, master: Option<usize>) {
        let result = match roller.due(Instant::now()) {
            None => return,
            Some(Next::Restart(component, ordinal)) => {
                self.restart(roller, &self.key.pod(component, ordinal)).await
            }
            Some(Next::HandOver { to }) => {
                self.hand_over(master, to).await.map_err(|failure| anyhow!(failure))
            }
            Some(_) => Ok(()),
        };
        let error = result.err().filter(|error| !error.is::<Stale>());
        roller.conclude(error.map(|error| format!("{error:#}")), Instant::now());
    }

    async fn restart(&self, roller: &mut Roller, name: &str) -> Result<()> {
        let Site { context, key, objects, .. } = *self;
        let (api, uid) = (context.api::<Pod>(key), objects.pods.get(name).and_then(|pod| pod.uid()));
        roller.vet_restart(name, &uid)?;
        // The cache may not show yet that another pod is leaving.
        let ours = ListParams::default().labels(&format!("{INSTANCE_LABEL}={}", key.name));
        let life = |it: &ObjectMeta| (it.name.clone(), (it.uid.clone(), it.deletion_timestamp.is_some()));
        let live: BTreeMap<_, _> =
            call(api.list_metadata(&ours)).await?.iter().map(|pod| life(&pod.metadata)).collect();
        if live != objects.pods.values().map(|pod| life(&pod.metadata)).collect() {
            return Err(Stale.into());
        }
        let params =
            DeleteParams::default().preconditions(Preconditions { uid: uid.clone(), resource_version: None });
        call(api.delete(name, &params)).await.with_context(|| format!("cannot delete {name}"))?;
        roller.note_restart(name, uid);
        self.tell(
            EventReason::Restarting,
            false,
            format!("Restarting {name}, which runs an earlier pod template"),
        )
        .await;
        Ok(())
    }
}
