//! A proxy's part in one switchover. It holds and moves its clients as the driver requests. If the driver is gone
//! or silent, it finishes or undoes the switchover by carrying out each [`TakeoverStep`].

use std::time::{Duration, Instant};

use rolecall_redis::client::AdminClient;
use rolecall_redis::error::{RedisError, ServerKind};
use rolecall_redis::run_id::RunId;
use rolecall_redis::transport::Transport;
use tokio::sync::watch;
use tokio::time::{sleep, sleep_until, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::registration::Registration;
use super::unblock;
use crate::failover::members::MemberClients;
use crate::failover::switchover::channel;
use crate::failover::switchover::channel::{
    ChannelMessage, ClientStats, HoldPhase, PhaseRequest, ProxyReply,
};
use crate::failover::switchover::finish::Finisher;
use crate::failover::switchover::outcome::Outcome;
use crate::failover::switchover::plan::SwitchoverPlan;
use crate::failover::switchover::preflight::caught_up;
use crate::failover::switchover::proxies::explain;
use crate::failover::switchover::steps::{
    DRIVER_TIMEOUT, MOVE_TIMEOUT, OPTIONAL_WORK_TIMEOUT, StepResult, TakeoverStep, TakeoverSteps,
};
use crate::failover::{AdminAccess, MemberAddresses, POLL_INTERVAL};
use crate::relay::{DryRunReport, RelayControl};
use crate::routing::{ActiveSwitchover, PauseStage};
use crate::topology::Status;

const PROBE_REQUEST_INTERVAL: Duration = Duration::from_millis(5);

pub struct ProxyHandles {
    pub clients: RelayControl,
    pub status: watch::Receiver<Status>,
    /// Calling this makes the topology monitor probe the servers at once.
    pub request_probe: Box<dyn Fn() + Send + Sync>,
}

pub struct ParticipantSession<'a> {
    proxy: &'a ProxyHandles,
    plan: SwitchoverPlan,
    old: Registration,
    new: Registration,
    dry_run_task: Option<AbortOnDropHandle<DryRunReport>>,
    dry_run_report: Option<DryRunReport>,
    has_tried_to_withdraw: bool,
    /// This task runs from the time that the blocked clients are withdrawn.
    unblocking: Option<AbortOnDropHandle<()>>,
    _replication: AbortOnDropHandle<()>,
    held_since: Option<Instant>,
    /// No proxy releases its clients before this time, unless this one has said that it is done.
    first_until: Option<Instant>,
    probe_requested_at: Option<Instant>,
    has_moved: bool,
    has_released: bool,
}

impl ProxyHandles {
    pub fn transport(&self) -> &Transport {
        &self.clients.routing().transport
    }

    /// Returns another connection to the registration's server.
    fn client_for(&self, Registration { server, login, .. }: &Registration) -> AdminClient {
        AdminClient::new(self.transport(), server.address, ServerKind::Redis, login.clone())
    }
}

impl<'a> ParticipantSession<'a> {
    pub fn new(proxy: &'a ProxyHandles, plan: SwitchoverPlan, old: Registration, new: Registration) -> Self {
        proxy.clients.forget_last_switchover();
        let replication =
            follow_replication(proxy.clients.clone(), proxy.client_for(&old), proxy.client_for(&new));
        Self {
            _replication: spawn(replication),
            proxy,
            plan,
            old,
            new,
            dry_run_task: None,
            dry_run_report: None,
            has_tried_to_withdraw: false,
            unblocking: None,
            held_since: None,
            first_until: None,
            probe_requested_at: None,
            has_moved: false,
            has_released: false,
        }
    }

    /// Returns the registration on whichever server is master afterwards, and any work that clients need not wait
    /// for.
    pub async fn run(
        mut self,
        driver: &str,
        access: AdminAccess,
    ) -> (Registration, Option<impl Future<Output = ()> + use<>>) {
        let ended = self.follow(driver).await;
        // The driver's last step closes the old master's clients, which include this proxy.
        let is_done = self.has_released && ended == RedisError::Closed;
        let unfinished = if is_done { None } else { self.take_over(driver, access).await };
        self.set_stage(None);
        self.proxy.clients.end_withdrawal();
        (if self.has_moved { self.new } else { self.old }, unfinished.map(cleanup))
    }

    /// Carries out the driver's requests until the driver is gone or silent.
    async fn follow(&mut self, driver: &str) -> RedisError {
        let (mut last_request, mut last_reply) = ((0, Instant::now()), ProxyReply::Idle);
        let mut last_asked_at = None;
        loop {
            let asked_at = Instant::now();
            let entry = channel::read(&mut self.old.client, &[driver]).await.map(|mut all| all.pop());
            let PhaseRequest { number, phase, .. } = match entry.map(|entry| entry.map(|it| it.message)) {
                Ok(Some(ChannelMessage::Driver { request: Some(request), .. })) => *request,
                Ok(_) => return RedisError::Silent,
                Err(error) => return error,
            };
            let (is_new, earlier) = (number != last_request.0, last_asked_at.replace(asked_at));
            if is_new {
                last_request = (number, Instant::now());
            } else if last_request.1.elapsed() > DRIVER_TIMEOUT {
                return RedisError::Silent;
            }
            // A request to move that is new to this proxy was made after its previous poll.
            let before_the_request = match phase {
                HoldPhase::Hold => Some(asked_at),
                HoldPhase::Move if is_new && self.first_until.is_some() => earlier,
                _ => None,
            };
            self.first_until = before_the_request.map(|at| at + MOVE_TIMEOUT).or(self.first_until);
            let waiting = self.enter_phase(phase).await;
            let answer = ProxyReply::InPhase { plan: self.plan.id, number, waiting, report: self.report() };
            if answer != last_reply {
                last_reply = answer.clone();
                if let Err(error) = self.old.answer(answer).await {
                    return error;
                }
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns how many connections and tasks the driver must still wait for.
    async fn enter_phase(&mut self, phase: HoldPhase) -> u64 {
        match phase {
            HoldPhase::Prepare => {
                self.set_stage(Some(PauseStage::Flowing));
                let is_dry_run_pending = self.dry_run().await;
                if !is_dry_run_pending && self.proxy.clients.preparing() == 0 {
                    self.withdraw_blocked_clients().await;
                }
                return self.proxy.clients.preparing() + u64::from(is_dry_run_pending);
            }
            HoldPhase::Hold => {
                let is_new = self.held_since.is_none();
                self.set_stage(Some(PauseStage::Paused));
                // Until its thread has run, a client looks busy, and the driver could take it for stuck.
                if is_new {
                    self.proxy.clients.catch_up().await;
                }
                return self.proxy.clients.busy();
            }
            HoldPhase::Move => return self.begin_moving().await,
            HoldPhase::Release if self.has_released => {}
            HoldPhase::Release => {
                self.begin_moving().await;
                self.has_released = self.routes_lead_to(&self.plan.to.clone());
                if !self.has_released {
                    return 1;
                }
                let held_since = self.held_since.unwrap_or_else(Instant::now);
                self.set_stage(Some(PauseStage::Flowing));
                // A released client still waits for its thread, and then for the new master.
                self.proxy.clients.catch_up().await;
                let _ = self.new.answer(ProxyReply::Idle).await;
                self.proxy.clients.note_wait(held_since);
            }
        }
        self.proxy.clients.unsettled()
    }

    /// Starts the dry run of the clients' logins on the target, and returns whether it is still under way.
    async fn dry_run(&mut self) -> bool {
        if self.dry_run_report.is_none() {
            let start = || {
                let (from, to) = (self.old.server.clone(), self.new.server.clone());
                spawn(self.proxy.clients.clone().dry_run(self.plan.id, from, to))
            };
            let task = self.dry_run_task.get_or_insert_with(start);
            if task.is_finished() {
                self.dry_run_report = Some(task.await.unwrap_or_default());
            }
        }
        self.dry_run_report.is_none()
    }

    /// This is the last part of the preparation, since the jobs of those clients wait from here on.
    async fn withdraw_blocked_clients(&mut self) {
        let clients = &self.proxy.clients;
        if std::mem::replace(&mut self.has_tried_to_withdraw, true) || !clients.has_blocked_crowd() {
            return;
        }
        let mut master = self.proxy.client_for(&self.old);
        match unblock::client_ids(&mut master).await {
            Ok(ids) => {
                let unblocks = clients.begin_withdrawal(ids);
                self.unblocking = Some(spawn(unblock::serve(master, unblocks)));
                self.set_stage(Some(PauseStage::Flowing));
                clients.catch_up().await;
            }
            Err(error) => {
                let cause = explain(master.address, &error);
                warn!("blocked clients stay on the master, which makes the hold longer: {cause}");
            }
        }
    }

    fn report(&self) -> ClientStats {
        let clients = &self.proxy.clients;
        let (closed, longest_wait_ms) = (clients.closed(), clients.longest_wait().as_millis() as u64);
        ClientStats { dry_run: self.dry_run_report.clone().unwrap_or_default(), closed, longest_wait_ms }
    }

    async fn take_over(&mut self, driver: &str, access: AdminAccess) -> Option<(Finisher, TakeoverSteps)> {
        let addresses = MemberAddresses::from(&*self.proxy.status.borrow());
        let members = MemberClients::new(self.proxy.transport(), &addresses, access);
        let (from, to) = (self.old.server.address, self.new.server.address);
        let mut finisher = Finisher::new(self.plan.clone(), members, from, to);
        let (mut steps, mut result) =
            (TakeoverSteps::new(self.has_released, Instant::now()), StepResult::Done);
        loop {
            let step = steps.next(result, Instant::now())?;
            if step == TakeoverStep::ReleaseClients {
                return Some((finisher, steps));
            }
            let performed = timeout_at(steps.deadline().into(), self.perform(step, &mut finisher, driver));
            result = performed.await.unwrap_or(StepResult::TimedOut);
        }
    }

    async fn perform(&mut self, step: TakeoverStep, finisher: &mut Finisher, driver: &str) -> StepResult {
        match step {
            TakeoverStep::DisconnectDriver => {
                let old = finisher.members.server(finisher.from);
                if old.inspect().await.is_ok_and(|server| server.info.run_id == self.plan.from) {
                    let _ = channel::close(old, driver).await;
                }
            }
            TakeoverStep::ReportInterruption(outcome) => {
                warn!(?outcome, "a switchover was interrupted; this proxy sees it through");
            }
            TakeoverStep::MoveClients { until } => {
                self.begin_moving().await;
                sleep_until(until.into()).await;
            }
            TakeoverStep::AwaitRoutes(outcome) => {
                let master =
                    if outcome == Outcome::Switched { &finisher.plan.to } else { &finisher.plan.from };
                while !self.routes_lead_to(master) {
                    sleep(POLL_INTERVAL).await;
                }
            }
            // `run` releases the clients, however the session ends.
            TakeoverStep::ReleaseClients => {}
            TakeoverStep::Finish(step) => return finisher.perform(step).await,
        }
        StepResult::Done
    }

    /// Returns how many connections have yet to arrive.
    async fn begin_moving(&mut self) -> u64 {
        if !self.has_moved {
            // Scripts are loaded first, since a command behind a blocked one may call a script.
            let _ = timeout(OPTIONAL_WORK_TIMEOUT, self.new.load_scripts(&self.proxy.clients)).await;
            self.has_moved = true;
        }
        if !self.has_released {
            let first_until = *self.first_until.get_or_insert_with(Instant::now);
            self.set_stage(Some(PauseStage::Moving { first_until }));
        }
        self.proxy.clients.arriving()
    }

    fn set_stage(&mut self, stage: Option<PauseStage>) {
        let SwitchoverPlan { id, from, has_room, .. } = &self.plan;
        let (id, to, has_room) = (*id, self.new.server.clone(), *has_room);
        let withdraws = self.unblocking.is_some();
        let switch =
            stage.map(|stage| ActiveSwitchover { id, from: from.clone(), to, has_room, withdraws, stage });
        self.proxy.clients.routing().change(|state| state.set_switchover(switch));
        if matches!(stage, Some(PauseStage::Paused | PauseStage::Moving { .. })) {
            self.held_since.get_or_insert_with(Instant::now);
        } else if let Some(since) = self.held_since.take() {
            self.proxy.clients.note_wait(since);
            let held_ms = since.elapsed().as_millis() as u64;
            info!(to = %self.new.server.address, held_ms, moved = self.has_moved, "held clients for a switchover");
        }
    }

    /// The driver's word is not enough: the proxy's own rules must name the new master too.
    fn routes_lead_to(&mut self, server: &RunId) -> bool {
        let snapshot = self.proxy.clients.routing().snapshot();
        let is_there = snapshot.state.routes.serving_master().is_some_and(|master| master.run_id == *server);
        if !is_there && self.probe_requested_at.is_none_or(|at| at.elapsed() >= PROBE_REQUEST_INTERVAL) {
            self.probe_requested_at = Some(Instant::now());
            (self.proxy.request_probe)();
        }
        is_there
    }
}

impl Drop for ProxyHandles {
    /// A hold that nobody will end must not stay in force.
    fn drop(&mut self) {
        self.clients.routing().change(|state| state.set_switchover(None));
    }
}

fn spawn<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> AbortOnDropHandle<T> {
    AbortOnDropHandle::new(tokio::spawn(task))
}

/// Reports how far the target has replicated, whenever subscribers are waiting to know.
async fn follow_replication(clients: RelayControl, mut master: AdminClient, mut target: AdminClient) {
    loop {
        let asked_at = Instant::now();
        if clients.waits_for_replication()
            && let Ok(master) = master.inspect().await
            && caught_up(&mut target, &master).await.is_ok_and(|target| target.has_all_of(&master))
        {
            clients.note_replicated(asked_at);
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Takes the steps that remain after the clients have been released.
async fn cleanup((mut finisher, mut steps): (Finisher, TakeoverSteps)) {
    let mut result = StepResult::Done;
    while let Some(TakeoverStep::Finish(step)) = steps.next(result, Instant::now()) {
        result =
            timeout_at(steps.deadline().into(), finisher.perform(step)).await.unwrap_or(StepResult::TimedOut);
    }
}
