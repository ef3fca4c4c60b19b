//! Decides which pods can take the latest template in place, and whether the data allows it.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use rolecall_api::amounts::Sizes;
use rolecall_api::names::Component;
use rolecall_redis::info::ServerUsage;

use super::{RolloutView, Workloads};
use crate::plan::resize::{MemoryFit, ResizeStep, ResizeTarget};
use crate::plan::{pod_state, resize};

#[derive(Clone, Debug)]
pub struct PodResize {
    pub pod: Arc<Pod>,
    pub step: ResizeStep,
    /// The pod gets this annotation at the end.
    pub mark: String,
    pub revision_hash: String,
}

impl RolloutView<'_> {
    pub fn resizes(&self) -> Vec<PodResize> {
        let of = |component: Component| {
            (0..self.workloads.sets[component as usize].size).filter_map(move |it| self.resize(component, it))
        };
        Component::BOTH.into_iter().flat_map(of).collect()
    }

    pub(super) fn resize(&self, component: Component, ordinal: usize) -> Option<PodResize> {
        let (set, revision_hash) = self.observed_set(component)?;
        let pod = self.objects.pods.get(&self.key.pod(component, ordinal))?;
        if pod_state::is_terminating(pod) || self.has_other_revision(pod, component) {
            return None;
        }
        let workload = &self.workloads.sets[component as usize];
        let (mark, first_sizes) = (workload.sizes_mark.clone()?, workload.first_sizes.clone());
        let ours: Sizes = serde_json::from_str(&mark).ok()?;
        let mut sizes = Sizes::of(&set.spec.as_ref()?.template.spec.as_ref()?.containers);
        let asked = Sizes::asked_by(pod);
        sizes.0.retain(|container, _| ours.0.contains_key(container) && asked.0.contains_key(container));
        let (max, server) = (self.workloads.maxmemory, self.snapshot.server(ordinal));
        let fit = match component {
            Component::Redis if !self.data_fits() => MemoryFit::DataTooLarge,
            // Without a master the size of the data is not known.
            Component::Redis if self.master.is_none() && self.has_had_master => MemoryFit::MaxmemoryTooHigh,
            Component::Redis
                if max > 0 && server.is_some_and(|it| !(1..=max).contains(&it.usage.maxmemory)) =>
            {
                MemoryFit::MaxmemoryTooHigh
            }
            _ => MemoryFit::Fits,
        };
        let goal =
            ResizeTarget { component, mark, sizes, first_sizes, timeout: self.workloads.resize_timeout };
        let step = resize::decide(pod, &goal, fit, self.now)?;
        Some(PodResize { pod: pod.clone(), step, mark: goal.mark, revision_hash: revision_hash.into() })
    }

    pub(super) fn data_fits(&self) -> bool {
        let Some((master, server)) = self.master.and_then(|it| Some((it, self.snapshot.server(it)?))) else {
            return true;
        };
        let in_force = self.objects.pod(self.key, Component::Redis, master).and_then(|pod| {
            let limit = |sizes: Sizes| sizes.get(Component::Redis.name(), "limits.memory");
            limit(Sizes::given_to(pod)).or(limit(Sizes::asked_by(pod)))
        });
        let Workloads { limit, maxmemory, membership, .. } = self.workloads;
        let lower = limit.filter(|limit| in_force.is_none_or(|bytes| limit.bytes < bytes));
        fits(&server.usage, *maxmemory, lower.map(|limit| limit.usable(membership)))
    }
}

/// The data must be within a new pod's `maxmemory`, and within what a lower limit leaves, since a `maxmemory` may evict
/// nothing.
fn fits(usage: &ServerUsage, maxmemory: u64, usable: Option<u64>) -> bool {
    // A cache that is full stays a little above its maxmemory.
    usage.fits(maxmemory) && usable.is_none_or(|usable| usage.memory <= usable.saturating_add(usable / 50))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lower_maxmemory_does_not_make_data_fit_that_was_not_evicted() {
        let usage = |memory| ServerUsage { memory, maxmemory: 400, ..ServerUsage::default() };
        assert!(fits(&usage(405), 400, Some(400)) && fits(&usage(1200), 400, None));
        assert!(!fits(&usage(1200), 400, Some(460)) && !fits(&usage(1200), 0, Some(460)));
    }
}
