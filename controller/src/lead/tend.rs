//! Surveys an instance again and again, and does what [`heal`] decides.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::act::{Actor, Configured};
use super::switchover::Switcher;
use crate::heal::{self, Obstacle, Situation};
use crate::names::{Component, Key, PROMOTE_ANNOTATION};
use crate::roster::Roster;
use crate::run::cache::Objects;
use crate::run::supervise::Complaints;
use crate::run::{Context, call};
use crate::survey::{Node, Survey};

const SOON: Duration = Duration::from_millis(300);
const WHILE_STEADY: Duration = Duration::from_secs(2);

/// The outcome of a pass.
#[derive(Clone, Debug)]
pub struct Assessment {
    pub roster: Roster,
    pub survey: Survey,
    pub master: Result<usize, Obstacle>,
    /// Settings that a server would not take.
    pub refusals: Vec<String>,
}

pub async fn keep(
    context: &Context,
    key: &Key,
    mut objects: watch::Receiver<Objects>,
    outcome: &watch::Sender<Option<Arc<Assessment>>>,
) {
    let (mut complaints, mut configured, mut master_seen_at) =
        (Complaints::default(), Configured::default(), Instant::now());
    let mut request_complaints = Complaints::default();
    loop {
        // Read before the survey: a write of the record then proves that nobody else acted meanwhile.
        let now = objects.borrow_and_update().clone();
        let Some(mut actor) = Actor::new(context, key, &now) else {
            let _ = objects.changed().await;
            continue;
        };
        let calm = context.fleet.calm(key);
        let survey = Survey::take(&actor.roster, &actor.users).await;
        // In the middle of a switchover, the servers look as if they needed healing.
        if calm.is_none() || context.fleet.calm(key) != calm {
            sleep(SOON).await;
            continue;
        }
        // The master may have died long before this pod took the lease.
        let down_for = survey.watches().filter_map(|(_, watch)| watch.down_for).min();
        let died_at = down_for.and_then(|time| Instant::now().checked_sub(time + actor.roster.down_after()));
        master_seen_at = died_at.map_or(master_seen_at, |died_at| died_at.min(master_seen_at));
        let choice = now.resource().and_then(|resource| resource.annotations().get(PROMOTE_ANNOTATION));
        let ordinals = 0..survey.nodes.len();
        let plan = heal::plan(&Situation {
            roster: &actor.roster,
            survey: &survey,
            record: &actor.record,
            may_hold_data: &ordinals
                .clone()
                .map(|ordinal| may_hold_data(key, ordinal, &now))
                .collect::<Vec<_>>(),
            masterless_for: master_seen_at.elapsed(),
            chosen: ordinals.clone().find(|ordinal| choice == Some(&key.pod(Component::Redis, *ordinal))),
        });
        let acted = actor.carry_out(&plan).await;
        let refusals = configured.update(&actor, &survey).await;
        if plan.master.is_ok() {
            master_seen_at = Instant::now();
        }
        let is_steady = plan.master.is_ok()
            && plan.upkeep.is_empty()
            && survey.nodes.iter().all(|node| node.as_ref().is_ok_and(Node::is_in_sync));
        let spent_choice =
            if plan.master.is_ok() && choice.is_some() { forget_choice(context, key).await } else { Ok(()) };
        let master = plan.master.as_ref().ok().copied();
        outcome.send_replace(Some(Arc::new(Assessment {
            roster: actor.roster.clone(),
            survey,
            master: plan.master,
            refusals,
        })));
        complaints.about("heal the instance", acted.and(spent_choice)).await;
        let switcher = Switcher { context, key, roster: &actor.roster, users: &actor.users };
        request_complaints.about("run the switchover", switcher.serve(&now, master).await).await;
        sleep(SOON).await;
        if is_steady {
            let _ = timeout(WHILE_STEADY, objects.changed()).await;
        }
    }
}

/// A pod that no node has taken, and whose claim is unbound, has nothing to wait for.
fn may_hold_data(key: &Key, ordinal: usize, objects: &Objects) -> bool {
    let name = key.pod(Component::Redis, ordinal);
    let Some(spec) = objects.pods.get(&name).and_then(|pod| pod.spec.as_ref()) else { return true };
    let claims = spec.volumes.iter().flatten().filter_map(|volume| volume.persistent_volume_claim.as_ref());
    let is_blank = |name: &String| {
        let spec = objects.claims.get(name).and_then(|claim| claim.spec.as_ref());
        spec.is_some_and(|spec| {
            spec.volume_name.is_none() && spec.data_source.is_none() && spec.data_source_ref.is_none()
        })
    };
    spec.node_name.is_some()
        || claims.into_iter().any(|claim| claim.claim_name.ends_with(&name) && !is_blank(&claim.claim_name))
}

/// Left in place, it would decide some later cold start.
async fn forget_choice(context: &Context, key: &Key) -> Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"annotations": {PROMOTE_ANNOTATION: null}}}));
    call(context.resources(Some(&key.namespace)).patch_metadata(&key.name, &PatchParams::default(), &patch))
        .await
        .map(drop)
}
