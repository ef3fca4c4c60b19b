//! Turns a freshly rendered StatefulSet into the one to apply: with its pinned template, its live
//! claim template, and the size that is safe for now.

use anyhow::Result;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::jiff::Timestamp;
use rolecall_api::names::Component;
use rolecall_api::stored::membership::Membership;
use serde_json::{Value, json};

use super::writer::{ObjectWriter, dry_run};
use super::{ApplyContext, claims};
use crate::plan::pod_state;
use crate::plan::render::{Cause, Pin};
use crate::plan::rollout::{pods_to_list, size_to_apply};

/// This leader last applied these values. Another writer may since have changed or removed them.
#[derive(Clone)]
pub struct LastApplied {
    /// The pin is kept as text, which takes a tenth of the memory.
    pub pin: String,
    pub size: usize,
}

pub struct StatefulSetBuilder<'a> {
    pub cx: &'a ApplyContext<'a>,
    pub component: Component,
    pub last_applied: Option<&'a LastApplied>,
}

impl StatefulSetBuilder<'_> {
    pub fn size(&self, planned: Option<usize>, membership: Option<&Membership>) -> usize {
        let live = self.live().and_then(|set| usize::try_from(set.spec.as_ref()?.replicas?).ok());
        let listed = membership.map(|membership| membership.addresses(self.component).len());
        let current =
            self.last_applied.map(|last_applied| last_applied.size).or(live.into_iter().chain(listed).min());
        size_to_apply(self.cx.instance.replicas(self.component), planned, current)
    }

    /// Returns how many pods the membership lists.
    pub fn listed(&self, size: usize, membership: Option<&Membership>) -> usize {
        let before = membership.filter(|_| self.component == Component::Redis).map_or(0, |it| it.redis.len());
        pods_to_list(size, before, |ordinal| {
            let pod = self.cx.objects.pod(&self.cx.instance.key, self.component, ordinal);
            pod.is_some_and(|pod| !pod_state::is_overdue(pod, Timestamp::now()))
        })
    }

    /// Fails if the API server would not take the result.
    pub async fn settle(&self, desired: &mut Value, size: usize, writer: &ObjectWriter) -> Result<Pin> {
        let ApplyContext { instance, objects, .. } = self.cx;
        desired["spec"]["replicas"] = size.into();
        self.live().map(|live| claims::keep_template(desired, live)).transpose()?;
        let (key, fresh) = (&instance.key, desired["spec"]["template"].clone());
        let earlier = self
            .last_applied
            .and_then(|last_applied| Pin::parse(&last_applied.pin))
            .or_else(|| Pin::read(self.live()?));
        let cause = Cause::of(instance, self.component, &json!(objects.resource()), earlier.as_ref());
        let has_pods = (0..size).any(|ordinal| objects.staying_pod(key, self.component, ordinal).is_some());
        let pin = match earlier {
            Some(pin) if pin.cause == cause => pin,
            Some(ref pin) if let Some(resized) = pin.resized(&cause, &fresh) => resized,
            None if self.live().is_some() || has_pods => Pin::adopt(cause, &fresh),
            earlier => {
                let defaulted = dry_run(self.cx, desired).await?;
                Pin::new(cause, fresh, &defaulted.data["spec"]["template"], earlier.as_ref())
            }
        };
        pin.put_into(desired);
        if writer.would_write(desired, objects) {
            dry_run(self.cx, desired).await?;
        }
        Ok(pin)
    }

    fn live(&self) -> Option<&StatefulSet> {
        self.cx.objects.stateful_set(&self.cx.instance.key, self.component)
    }
}
