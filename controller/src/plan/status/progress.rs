//! Computes the conditions `UpToDate`, which is about work in progress, and `Degraded`, which needs a person.

use kube::ResourceExt;
use rolecall_api::instance::has_room_for_append_only_file;
use rolecall_api::names::Component;
use rolecall_api::resource::Reason;
use rolecall_servers::settings::SettingRefusal;

use super::{Check, StatusInput, annotations, fail_on, silent};
use crate::plan::objects::smallest_volume;
use crate::plan::outcomes::Assessment;
use crate::plan::placement::crowding;
use crate::plan::replacement::why_lost;
use crate::plan::resize::{ResizeDelay, ResizeStep};
use crate::plan::rollout::{PodResize, RolloutProgress, RolloutStep};
use crate::plan::{pod_state, stored};

const DATA_TOO_LARGE: &str = "The data is more than the new resources leave room for, so no pod is changed. Raise \
    spec.redis.resources, delete keys, or with a maxmemory-policy that evicts, set a lower maxmemory";

impl StatusInput<'_> {
    /// Fails while a rollout or a change of size is under way.
    pub(super) fn is_at_rest(&self) -> Check {
        let starting = || (Reason::Starting, "The new spec is being applied".to_owned());
        let assessment = self.assessment.ok_or_else(starting)?;
        let is_current = |it: &&RolloutProgress| Some(&it.workloads) == self.applied.workloads.as_ref();
        let progress = assessment.progress.as_ref().filter(is_current).ok_or_else(starting)?;
        if progress.is_queued {
            return Err((Reason::Queued, "Waiting for other instances to finish their rollouts".into()));
        }
        let doing = match progress.plan.next {
            RolloutStep::Done | RolloutStep::HoldMaster => {
                return are_sizes_at_rest(assessment, &progress.resizes);
            }
            RolloutStep::Restart(component, ordinal) => {
                format!("Restarting {}", self.key.pod(component, ordinal))
            }
            RolloutStep::HandOver { to } => format!("Handing over to {}", self.key.redis_pod(to)),
            RolloutStep::WaitFor(component, ordinal) => {
                let waiting = format!("Waiting for {}", self.key.pod(component, ordinal));
                if let Some(fault) = self.fault(assessment, component, ordinal) {
                    let message = format!("{waiting}: {fault}. Correct the spec, or undo the change");
                    return Err((Reason::Halted, message));
                }
                waiting + " to be in sync and ready"
            }
            RolloutStep::WaitForMaster => "Waiting for a master".into(),
            RolloutStep::WaitForSize => "Changing the number of pods".into(),
            RolloutStep::DataDoesNotFit => return Err((Reason::Halted, DATA_TOO_LARGE.into())),
        };
        Err(match (&progress.delay_cause, progress.outdated) {
            (Some(delay_cause), _) => (Reason::Halted, format!("{doing}: {delay_cause}")),
            (None, 0) => (Reason::Scaling, doing),
            (None, count) => (Reason::RollingOut, format!("{doing}. Pods to go: {count}")),
        })
    }

    pub(super) fn is_up_to_date(&self) -> Check {
        if let (None, Some((reason, _))) = (&self.applied.workloads, &self.applied.problem) {
            return Err((*reason, "See the condition Applied".into()));
        }
        self.is_at_rest()?;
        let Some(progress) = self.assessment.and_then(|assessment| assessment.progress.as_ref()) else {
            return Ok(());
        };
        if progress.plan.next == RolloutStep::HoldMaster {
            let advice = "To finish, unset it or ask for a switchover";
            return Err((
                Reason::MasterHeld,
                format!("disableMasterRollout keeps the master on its earlier template. {advice}"),
            ));
        }
        if progress.workloads.sets.iter().any(|set| set.is_behind) {
            let text = "This release would render another pod template, which waits for the next rollout. For one now";
            return Err((Reason::UpdateWaiting, format!("{text}: {}", self.key.restart_command())));
        }
        Ok(())
    }

    /// Fails when the instance is degraded. A mistyped annotation is often an attempt to fix something else, so that
    /// other trouble must not hide it.
    pub(super) fn check_not_degraded(&self) -> Check {
        let replicas = self.membership.map(|membership| membership.redis.len());
        let annotated = self
            .objects
            .resource()
            .map(|it| annotations::check(self.key, it.annotations(), self.release, replicas));
        match (annotated.unwrap_or(Ok(())), self.check_members()) {
            (Err((_, mistake)), Err((reason, trouble))) => Err((reason, format!("{trouble}. {mistake}"))),
            (annotated, members) => annotated.and(members),
        }
    }

    fn check_members(&self) -> Check {
        stored::check(self.key, self.objects)?;
        fail_on(Reason::PodRefused, self.refused_pods.iter().find_map(Clone::clone))?;
        let Some(Assessment { membership, snapshot, churn, .. }) = self.assessment else { return Ok(()) };
        let mut lost = Vec::new();
        for component in Component::BOTH {
            for ordinal in silent(snapshot, component) {
                let why = why_lost(self.key, component, ordinal, self.objects);
                lost.extend(why.map(|why| format!("{}: {why}", self.key.pod(component, ordinal))));
            }
        }
        if !lost.is_empty() {
            let advice = format!(
                "See kubectl get nodes, and uncordon a node that is only cordoned. If the node will not return, \
                 delete each pod with its data: rolecall replace -n {} POD",
                self.key.namespace
            );
            return Err((Reason::MemberLost, format!("{}. {advice}", lost.join(". "))));
        }
        if let Some((ordinal, _)) = snapshot.answering().find(|(_, server)| server.usage.saves_fail) {
            let pod = self.key.redis_pod(ordinal);
            return Err((
                Reason::SavesFailing,
                format!("{pod} cannot save its data; see its log, and whether its volume is full"),
            ));
        }
        let data = snapshot.claimants().next().map(|(_, it)| it.usage.memory);
        if let Some((volume, data)) = smallest_volume(self.objects).zip(data)
            && self.applied.has_default_aof
            && !has_room_for_append_only_file(volume, data)
        {
            let text = "The data has outgrown a sixth of its volumes, so a rewrite of the append-only file may fill them";
            return Err((Reason::VolumeTooSmall, text.into()));
        }
        fail_on(Reason::PodChurn, churn.clone())?;
        self.is_at_rest().or_else(|why| if why.0 == Reason::Halted { Err(why) } else { Ok(()) })?;
        fail_on(Reason::Crowded, crowding(self.key, membership, self.objects))
    }

    /// Returns what keeps a member from settling, if waiting will not help.
    fn fault(&self, assessment: &Assessment, component: Component, ordinal: usize) -> Option<String> {
        let Some(pod) = self.objects.pod(self.key, component, ordinal) else {
            return self.refused_pods[component as usize].clone();
        };
        let snapshot = &assessment.snapshot;
        let Some(server) = snapshot.server(ordinal).filter(|_| component == Component::Redis) else {
            let fault = pod_state::fault(pod, component).filter(|_| !pod_state::is_terminating(pod));
            return fault.or_else(|| why_lost(self.key, component, ordinal, self.objects));
        };
        let master = &snapshot.server(*assessment.master.as_ref().ok()?)?.version;
        if !server.is_in_sync() && may_not_read(&server.version, master) {
            return Some(format!(
                "it runs {}, and has not loaded the data of the master's {master}",
                server.version
            ));
        }
        let refusal =
            assessment.refusals.redis.get(ordinal)?.iter().flatten().find_map(|refusal| match refusal {
                SettingRefusal::Skipped(key) => Some(format!("it refuses {key}")),
                _ => None,
            });
        refusal.or_else(|| pod_state::fault(pod, component))
    }
}

fn are_sizes_at_rest(assessment: &Assessment, resizes: &[PodResize]) -> Check {
    // A resize that is left to a rollout shows as a rollout.
    let under_way = || resizes.iter().filter(|resize| resize.step != ResizeStep::RollOut);
    if under_way().any(|resize| resize.step == ResizeStep::Refuse) {
        return Err((Reason::ResizeRefused, DATA_TOO_LARGE.into()));
    }
    let Some(slowest) = under_way().min_by_key(|resize| !resize.step.is_slow()) else { return Ok(()) };
    let pod = slowest.pod.name_any();
    let (attempt, delay) = match (&assessment.resize_failure, &slowest.step) {
        (Some(failure), _) => return Err((Reason::CannotResize, failure.clone())),
        (None, ResizeStep::Wait(attempt, delay)) => (attempt, delay),
        (None, _) => return Err((Reason::Resizing, format!("Resizing {pod}"))),
    };
    let doing = format!("Resizing {pod} since {}", attempt.started_at);
    Err(match delay {
        ResizeDelay::Maxmemory => {
            (Reason::Resizing, format!("{doing}: the master's data must fit, and maxmemory is lowered first"))
        }
        ResizeDelay::Kubelet(None) => (Reason::Resizing, doing),
        ResizeDelay::Kubelet(Some(words)) => (Reason::Resizing, format!("{doing}: {words}")),
        ResizeDelay::Deferred(words) => {
            let room = assessment
                .preemption_failure
                .as_ref()
                .map(|why| format!(". No room can be made for the master: {why}"));
            (Reason::ResizeDeferred, format!("{doing}: {words}{}", room.unwrap_or_default()))
        }
    })
}

/// An older server cannot read a newer one's snapshots, and Redis and Valkey have parted ways.
fn may_not_read(replica: &str, master: &str) -> bool {
    let parse = |version: &str| {
        let (engine, number) = version.split_once(' ')?;
        Some((
            engine.to_owned(),
            number.split('.').take(2).map(|part| part.parse().ok()).collect::<Option<Vec<u32>>>()?,
        ))
    };
    parse(replica)
        .zip(parse(master))
        .is_some_and(|(replica, master)| replica.0 != master.0 || replica.1 < master.1)
}
