//! Surveys an instance again and again, and does what [`heal`] and the rollout decide.

mod configure;
mod external_master;
mod preempt;
mod recover;
mod replace;
mod resize;
mod roll_out;
mod switchover;
mod users;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use configure::Configured;
use external_master::Bootstrapper;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use recover::Actor;
use replace::Replacer;
use resize::Resizer;
use rolecall_api::names::{Component, Key, PROMOTE_ANNOTATION, SWITCHOVER_ANNOTATION};
use rolecall_api::resource::Reason;
use rolecall_redis::info::ServerInfo;
use rolecall_servers::snapshot::TopologySnapshot;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::{Context, Site};
use crate::k8s::requests::call;
use crate::k8s::supervise::ErrorLog;
use crate::k8s::ticker::Changes;
use crate::plan::bootstrap::Wait;
use crate::plan::objects::Objects;
use crate::plan::pass::{Applied, Assessment};
use crate::plan::recovery::{Obstacle, Plan, Situation, Step};
use crate::plan::rollout::{Next, Roller, Sight, Workloads};
use crate::plan::settings::Refusals;
use crate::plan::{pod_state, recovery, stored};

const SOON: Duration = Duration::from_millis(300);
const WHILE_STEADY: Duration = Duration::from_secs(2);
/// In a large fleet, steady instances are surveyed this far apart. The probes tell of what is urgent.
const BETWEEN_INSTANCES: Duration = Duration::from_millis(100);

struct Tender<'a> {
    context: &'a Context,
    key: &'a Key,
    applied: watch::Receiver<Option<Applied>>,
    outcome: &'a watch::Sender<Option<Arc<Assessment>>>,
    configured: Configured,
    bootstrapper: Bootstrapper,
    roller: Roller,
    resizer: Resizer,
    master_seen_at: Instant,
    errors: [ErrorLog; 3],
}

pub async fn keep(
    context: &Context,
    key: &Key,
    mut objects: watch::Receiver<Objects>,
    mut changes: Changes,
    applied: watch::Receiver<Option<Applied>>,
    outcome: &watch::Sender<Option<Arc<Assessment>>>,
) {
    let ((configured, bootstrapper, roller, resizer, errors), master_seen_at) =
        (Default::default(), Instant::now());
    let mut tender = Tender {
        context,
        key,
        applied,
        outcome,
        configured,
        bootstrapper,
        roller,
        resizer,
        master_seen_at,
        errors,
    };
    context.turns().expect(key, Instant::now());
    loop {
        // Read before the snapshot: a write of the record then proves that nobody else acted meanwhile.
        let now = objects.borrow_and_update().clone();
        changes.mark_unchanged();
        let is_readable = stored::check(key, &now).is_ok();
        if !is_readable {
            // The last assessment would go stale, and other instances must not wait for this one's turn.
            outcome.send_replace(None);
            context.turns().release(key);
        }
        let Some(actor) = Actor::new(context, key, &now).filter(|_| is_readable) else {
            let _ = objects.changed().await;
            // Nobody looked for the master meanwhile, so that time does not count as time without one.
            tender.master_seen_at = Instant::now();
            continue;
        };
        let is_steady = tender.pass(actor, &now).await;
        sleep(SOON).await;
        if is_steady {
            let pause = WHILE_STEADY.max(BETWEEN_INSTANCES * context.fleet.size() as u32);
            tokio::select! {
                _ = timeout(pause, changes.changed()) => {}
                Ok(()) = tender.applied.changed() => {}
            }
            // The probes saw it until now. A long pause must not pass for a long time without a master.
            tender.master_seen_at = Instant::now();
        }
    }
}

impl Tender<'_> {
    /// Returns whether there is nothing to do.
    async fn pass(&mut self, mut actor: Actor<'_>, objects: &Objects) -> bool {
        let (context, key) = (self.context, self.key);
        let calm = context.fleet.calm(key);
        let snapshot = TopologySnapshot::take(&actor.membership, &actor.users).await;
        // In the middle of a switchover, the servers look as if they needed healing.
        if calm.is_none() || context.fleet.calm(key) != calm {
            return false;
        }
        let plan = self.heal(&mut actor, objects, &snapshot).await;
        self.configured.note_resets(&plan);
        let (master, Actor { membership, users, record, .. }) = (plan.master.as_ref().ok().copied(), &actor);
        let site = Site { context, key, objects, membership, users };
        let topology = context.fleet.view(key).map(|(_, status)| status).unwrap_or_default();
        // The proxies go on without the Sentinels, and so must a change of settings.
        let serving = master.or_else(|| membership.ordinal_of(topology.master.as_ref()?.address));
        let refusals = match objects.is_paused() {
            true => Refusals::default(),
            false => self.configured.update(&site, &snapshot, serving).await,
        };
        let applied = self.applied.borrow_and_update().clone();
        let generation = objects.resource().and_then(|resource| resource.metadata.generation);
        let workloads = applied.as_ref().and_then(|applied| applied.workloads.as_ref());
        let is_current = |it: &&Workloads| {
            Some(it.generation) == generation && it.membership == *membership && !objects.is_paused()
        };
        let problem = applied.as_ref().and_then(|it| it.problem.as_ref()).filter(|_| workloads.is_none());
        if matches!(problem, Some((Reason::InvalidSpec | Reason::OtherWriter, _))) || objects.is_paused() {
            // It waits for a person, and the others should not.
            context.turns().release(key);
        }
        let churn = site.watch_churn(&mut self.roller.churn);
        let progress = workloads.filter(is_current).and_then(|workloads| {
            let (snapshot, refusals, has_had_master) = (&snapshot, &refusals.redis, record.ordinal.is_some());
            let sight = Sight {
                key,
                workloads,
                objects,
                snapshot,
                topology: &topology,
                master,
                has_had_master,
                refusals,
                now: Timestamp::now(),
            };
            self.roller.decide(&sight, &mut context.turns(), Instant::now())
        });
        let next = progress.as_ref().map(|progress| progress.plan.next);
        let is_copying = plan.master == Err(Obstacle::Bootstrap(Wait::Copying)) && plan.steps.is_empty();
        let is_steady = (master.is_some() || is_copying)
            && plan.upkeep.is_empty()
            && snapshot.servers.iter().all(|node| node.as_ref().is_ok_and(ServerInfo::is_in_sync))
            && progress.as_ref().is_none_or(|it| it.resizes.iter().all(|it| it.step.is_slow()))
            && progress.as_ref().map_or(workloads.is_none(), |progress| {
                progress.is_queued || matches!(progress.plan.next, Next::Done | Next::HoldMaster)
            });
        let assessment = Arc::new(Assessment {
            membership: membership.clone(),
            snapshot,
            master: plan.master,
            refusals,
            progress,
            churn,
            resize_failure: self.resizer.failure(),
            why_no_room: self.resizer.why_no_room(),
        });
        self.outcome.send_replace(Some(assessment.clone()));

        if let Some(progress) = &assessment.progress {
            self.resizer.act(&site, &progress.resizes, master).await;
        }
        // Whatever a person asks for comes first, and outdates the snapshot.
        if next.is_some() && objects.annotation(SWITCHOVER_ANNOTATION).is_none() {
            site.roll(&mut self.roller, master).await;
        }
        self.errors[1].about("run the switchover", site.serve_switchover(master).await).await;
        if applied.is_some() {
            let (snapshot, is_applying) = (&assessment.snapshot, workloads.is_some());
            let replacer = Replacer { site, snapshot, master, is_applying };
            self.errors[2].about("replace a pod", replacer.serve().await).await;
        }
        is_steady
    }

    async fn heal(&mut self, actor: &mut Actor<'_>, objects: &Objects, snapshot: &TopologySnapshot) -> Plan {
        // The master may have died long before this pod took the lease.
        let down_for = snapshot.views().filter_map(|(_, watch)| watch.down_for).min();
        let died_at =
            down_for.and_then(|time| Instant::now().checked_sub(time + actor.membership.down_after()));
        self.master_seen_at = died_at.map_or(self.master_seen_at, |died_at| died_at.min(self.master_seen_at));
        let (choice, ordinals) = (objects.annotation(PROMOTE_ANNOTATION), 0..snapshot.servers.len());
        let may_hold_data: Vec<_> = ordinals.clone().map(|it| may_hold_data(self.key, it, objects)).collect();
        let chosen =
            ordinals.clone().find(|ordinal| choice == Some(&self.key.pod(Component::Redis, *ordinal)));
        let site = Site {
            context: self.context,
            key: self.key,
            objects,
            membership: &actor.membership,
            users: &actor.users,
        };
        let mut plan = match self.bootstrapper.step(&site, &actor.record, snapshot, chosen).await {
            Ok(chosen) => recovery::plan(&Situation {
                membership: &actor.membership,
                snapshot,
                record: &actor.record,
                may_hold_data: &may_hold_data,
                masterless_for: self.master_seen_at.elapsed(),
                chosen,
            }),
            Err(plan) => plan,
        };
        if objects.is_paused() {
            // A later cold start still needs to know who was master.
            plan.steps.clear();
            plan.upkeep.retain(|step| matches!(step, Step::Record(_)));
        }
        let mut acted = actor.carry_out(&plan).await;
        if plan.master.is_ok() {
            self.master_seen_at = Instant::now();
            if choice.is_some() {
                acted = acted.and(forget_choice(self.context, self.key).await);
            }
        }
        self.errors[0].about("heal the instance", acted).await;
        plan
    }
}

impl Drop for Tender<'_> {
    fn drop(&mut self) {
        self.context.turns().release(self.key);
    }
}

/// A pod that no node has taken, and whose claim is unbound, has nothing to wait for.
fn may_hold_data(key: &Key, ordinal: usize, objects: &Objects) -> bool {
    let Some(pod) = objects.pod(key, Component::Redis, ordinal) else { return true };
    let is_blank = |name: &String| {
        let spec = objects.claims.get(name).and_then(|claim| claim.spec.as_ref());
        spec.is_some_and(|spec| {
            spec.volume_name.is_none() && spec.data_source.is_none() && spec.data_source_ref.is_none()
        })
    };
    pod.spec.as_ref().is_none_or(|spec| spec.node_name.is_some()) || !pod_state::claims(pod).all(is_blank)
}

/// Left in place, it would decide some later cold start.
async fn forget_choice(context: &Context, key: &Key) -> Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"annotations": {PROMOTE_ANNOTATION: null}}}));
    call(context.resources(Some(&key.namespace)).patch_metadata(&key.name, &PatchParams::default(), &patch))
        .await
        .map(drop)
}
