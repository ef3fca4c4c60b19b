//! This loop acts on an instance's servers.
//!
//! Each pass takes a snapshot of the servers, and carries out the actions that [`Pass`] returns for it. `plan::pass`
//! gives the order of the stages and their conditions. Each stage's I/O is one file here:
//!
//! | Stage | File |
//! |---|---|
//! | Bootstrap | `external_master` |
//! | Recover | `recover` |
//! | Configure | `configure`, with `users` |
//! | Resize | `resize`, with `preempt` |
//! | Replace | `replace` |
//! | RollOut | `roll_out` |
//! | Switchover | `switchover`, whose driver runs beside the passes so that it never delays recovery |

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

use configure::ConfigureStage;
use external_master::BootstrapStage;
use k8s_openapi::jiff::Timestamp;
use resize::ResizeStage;
use rolecall_api::names::Key;
use rolecall_api::stored::users::Users;
use rolecall_servers::snapshot::TopologySnapshot;
use switchover::{DriverState, SwitchoverTask};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::{Context, Leadership, PassContext};
use crate::k8s::supervise::ErrorLog;
use crate::k8s::ticker::Changes;
use crate::plan::objects::Objects;
use crate::plan::outcomes::{Applied, Assessment};
use crate::plan::pass::{PASS_INTERVAL, Pass, PassAction, PassInput, PassMemory, STEADY_INTERVAL};
use crate::plan::rollout::RolloutPacer;
use crate::plan::stored;

/// In a large fleet, the passes of steady instances are this far apart. The proxy's probes tell of what is urgent.
const BETWEEN_INSTANCES: Duration = Duration::from_millis(100);

struct Operator<'a> {
    context: &'a Context,
    key: &'a Key,
    applied: watch::Receiver<Option<Applied>>,
    assessed: &'a watch::Sender<Option<Arc<Assessment>>>,
    switchovers: &'a SwitchoverTask,
    memory: PassMemory,
    bootstrapper: BootstrapStage,
    configured: ConfigureStage,
    resizer: ResizeStage,
    recovery_errors: ErrorLog,
    replacement_errors: ErrorLog,
    switchover_errors: ErrorLog,
}

pub async fn run(leadership: &Leadership<'_>) {
    let Leadership { context, key, objects, changes, .. } = *leadership;
    let switchovers = SwitchoverTask::default();
    let mut operator = Operator {
        context,
        key,
        applied: leadership.applied.subscribe(),
        assessed: &leadership.assessed,
        switchovers: &switchovers,
        memory: PassMemory { pacer: RolloutPacer::default(), master_seen_at: Instant::now() },
        bootstrapper: BootstrapStage::default(),
        configured: ConfigureStage::default(),
        resizer: ResizeStage::default(),
        recovery_errors: ErrorLog::default(),
        replacement_errors: ErrorLog::default(),
        switchover_errors: ErrorLog::default(),
    };
    context.slots.lock().expect(key, Instant::now());
    tokio::join!(operator.run(objects.clone(), changes.clone()), switchovers.run(context));
}

impl Operator<'_> {
    async fn run(&mut self, mut objects: watch::Receiver<Objects>, mut changes: Changes) {
        loop {
            let cached = objects.borrow_and_update().clone();
            changes.mark_unchanged();
            if let Some((input, users)) = self.observe(cached).await {
                let is_steady = self.pass(&input, &users).await;
                sleep(PASS_INTERVAL).await;
                if !is_steady {
                    continue;
                }
                let pause = STEADY_INTERVAL.max(BETWEEN_INSTANCES * self.context.fleet.size() as u32);
                tokio::select! {
                    _ = timeout(pause, changes.changed()) => {}
                    Ok(()) = self.applied.changed() => {}
                }
            } else {
                let _ = objects.changed().await;
            }
            // No pass looked for the master meanwhile, so that time does not count as time without one.
            self.memory.master_seen_at = Instant::now();
        }
    }

    /// Returns whether there was nothing to do.
    async fn pass(&mut self, input: &Arc<PassInput>, users: &Users) -> bool {
        let cx = PassContext::new(self.context, input, users);
        let (mut pass, mut recovered) = (Pass::new(input), Ok(()));
        loop {
            let action = pass.next(input, &mut self.memory, &mut self.context.slots.lock(), Instant::now());
            let (Some(action), master) = (action, pass.master_ordinal()) else { break };
            match &action {
                PassAction::Bootstrap => {
                    let chosen = pass.choice.as_ref().ok().copied().flatten();
                    pass.choice = self.bootstrapper.step(&cx, chosen).await;
                }
                PassAction::Recover(step) | PassAction::Repair(step) => {
                    self.configured.note_reset(step);
                    let result = cx.recover(step).await;
                    recovered = recovered.and(result.inspect_err(|_| pass.note_failure(&action)));
                }
                PassAction::ForgetChoice => recovered = recovered.and(cx.forget_choice().await),
                PassAction::Configure { master } => {
                    pass.refusals = self.configured.update(&cx, *master).await
                }
                PassAction::Publish => self.publish(input, &pass),
                PassAction::Resize(resizes) => self.resizer.act(&cx, resizes, master).await,
                PassAction::Replace { is_applying } => {
                    let replaced = cx.replace(master, *is_applying).await;
                    self.replacement_errors.about("replace a pod", replaced).await;
                }
                PassAction::Restart(component, ordinal) => {
                    cx.restart(&mut self.memory.pacer, *component, *ordinal).await
                }
                PassAction::HandOver { to } => {
                    self.switchovers.start(&cx, master, self.key.redis_pod(*to), None)
                }
                PassAction::ServeSwitchover => {
                    let served = self.switchovers.serve_request(&cx, master).await;
                    self.switchover_errors.about("run the switchover", served).await;
                }
            }
        }
        self.recovery_errors.about("recover the instance", recovered).await;
        pass.is_steady
    }

    /// Returns `None` while the instance's objects are missing or cannot be read.
    async fn observe(&mut self, objects: Objects) -> Option<(Arc<PassInput>, Users)> {
        let (fleet, key) = (&self.context.fleet, self.key);
        if stored::check(key, &objects).is_err() {
            // The last assessment would go stale, and other instances must not wait for this one's rollout.
            self.assessed.send_replace(None);
            self.context.slots.lock().release(key);
            return None;
        }
        objects.resource()?;
        let (membership, users, record) =
            (objects.membership(key)?, objects.users(key)?, objects.record(key)?);
        let (driver, quiet_period) = (self.switchovers.take_state(), fleet.quiet_period(key));
        if let DriverState::HandedOver { failure } = &driver {
            self.memory.pacer.conclude_handover(failure.clone(), Instant::now());
        }
        let snapshot = TopologySnapshot::take(&membership, &users).await;
        let is_switching = matches!(driver, DriverState::Switching(_));
        let input = PassInput {
            key: key.clone(),
            objects: objects.into(),
            membership,
            record,
            snapshot,
            topology: fleet.view(key).map(|(_, status)| status).unwrap_or_default(),
            applied: self.applied.borrow_and_update().clone(),
            overlaps_switchover: is_switching
                || quiet_period.is_none()
                || fleet.quiet_period(key) != quiet_period,
            drives_switchover: is_switching || matches!(driver, DriverState::Reporting),
            taken_at: Timestamp::now(),
        };
        Some((input.into(), users))
    }

    fn publish(&self, input: &PassInput, pass: &Pass) {
        self.assessed.send_replace(Some(Arc::new(Assessment {
            membership: input.membership.clone(),
            snapshot: input.snapshot.clone(),
            master: pass.master.clone(),
            refusals: pass.refusals.clone(),
            progress: pass.progress.clone(),
            churn: self.memory.pacer.churn.describe(self.key, &input.objects),
            resize_failure: self.resizer.failure(),
            preemption_failure: self.resizer.preemption_failure(),
        })));
    }
}

impl Drop for Operator<'_> {
    fn drop(&mut self) {
        self.context.slots.lock().release(self.key);
    }
}
