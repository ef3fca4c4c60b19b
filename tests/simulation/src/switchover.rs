//! Carries out the real steps of a switchover on the model, for its driver and for each proxy that takes over.
//!
//! No client is held, since safety must not need that. Of the coordination channel, the model has only what decides
//! when a proxy takes over: whether the driver's connection is open, and when it made its last request.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rolecall_api::names::Component;
use rolecall_proxy::failover::decisions::{
    ANNOUNCE_TIMEOUT, AnnounceAction, AnnounceResult, DRIVER_TIMEOUT, DriverStep, DriverSteps, FinishStep,
    MOVE_TIMEOUT, Outcome, PlanInputs, RESOLVE_TIMEOUT, RepointAction, Resolution, Resolver, ServerState,
    StepResult, SwitchoverPlan, TakeoverStep, TakeoverSteps, make,
};
use rolecall_redis::client::InspectedServer;
use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::quorum::is_majority;
use rolecall_redis::run_id::RunId;
use rolecall_redis::sentinel::SentinelView;

use crate::redis::Handover;
use crate::tally::Event;
use crate::world::{MACHINES, Time, World, address, ordinal_at};

/// A process is interrupted between two steps this often, so that others act meanwhile.
const YIELD_PERCENT: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Driver {
    /// The leader on that machine.
    Leader(usize),
    /// The pre-stop hook of that Redis pod.
    Hook(usize),
}

pub struct Switchover {
    pub driver: Option<Driver>,
    steps: DriverSteps,
    task: Task<DriverStep>,
    participants: Vec<Participant>,
    shared: Shared,
}

/// What the driver and the proxies all know, or can read on the old master.
struct Shared {
    plan: SwitchoverPlan,
    from: usize,
    to: usize,
    is_channel_open: bool,
    requested_at: Instant,
    is_release_requested: bool,
    has_closed_clients: bool,
}

struct Participant {
    machine: usize,
    has_released: bool,
    is_in_session: bool,
    takeover: Option<(TakeoverSteps, Task<TakeoverStep>)>,
}

/// A step that is under way, and what it must remember from one turn to the next.
struct Task<Step> {
    step: Step,
    started: Instant,
    resolver: Option<Resolver>,
    announced: Option<AnnounceResult>,
}

impl<Step> Task<Step> {
    fn new(step: Step, started: Instant) -> Self {
        Self { step, started, resolver: None, announced: None }
    }
}

impl Driver {
    fn machine(self) -> usize {
        let (Self::Leader(it) | Self::Hook(it)) = self;
        it % MACHINES
    }
}

impl Switchover {
    pub fn lose(&mut self, proxy: usize) {
        self.driver.take_if(|it| *it == Driver::Leader(proxy));
        self.participants.retain(|it| it.machine != proxy);
    }

    pub fn moves_clients_to(&self, proxy: usize, server: &RunId) -> bool {
        self.shared.plan.to == *server && self.participants.iter().any(|it| it.machine == proxy)
    }

    /// Returns whether a leader on that machine knows that this switchover is under way.
    pub fn occupies(&self, machine: usize) -> bool {
        self.driver == Some(Driver::Leader(machine))
            || self.participants.iter().any(|it| it.machine == machine && it.is_in_session)
    }
}

impl World {
    pub fn begin_switchover(&mut self, driver: Driver, from: usize, to: Option<usize>) {
        let (me, at) = (driver.machine(), |ordinal| address(Component::Redis, ordinal));
        // Drivers find each other on the master.
        let is_rival =
            |it: &Switchover| it.driver.is_some() && it.shared.is_channel_open && it.shared.from == from;
        let is_taken = self.switchovers.iter().any(is_rival);
        let Some(master) = self.inspect(me, from).ok().filter(|_| !is_taken) else { return };
        // Each replica is given time to reach the master's offset.
        for replica in self.replicas_of(from).collect::<Vec<_>>() {
            self.replicate(replica);
        }
        let others: Vec<_> =
            (0..self.api.listed).filter(|it| *it != from).map(|it| (at(it), self.inspect(me, it))).collect();
        let sentinels: Vec<_> = (0..MACHINES).map(|it| self.ask_sentinel(me, it)).collect();
        let inputs = PlanInputs {
            master: &master,
            others: &others,
            sentinels: &sentinels,
            addresses: &BTreeMap::new(),
        };
        let (plan, to) = match make(0, &inputs, to.map(at)) {
            Ok((plan, target)) => (plan, ordinal_at(target.address)),
            Err(why) => return self.say(format_args!("{driver:?} cannot switch over: {why}")),
        };
        self.say(format_args!("{driver:?} switches from {from} to {to}"));
        self.check_target(to);
        let machines: Vec<_> = (0..MACHINES).filter(|it| self.routes_to(*it, &plan.from)).collect();
        // A proxy that joins a switchover drops what it had left to do of an earlier one.
        for earlier in &mut self.switchovers {
            earlier.participants.retain(|it| it.is_in_session || !machines.contains(&it.machine));
        }
        let join =
            |machine| Participant { machine, has_released: false, is_in_session: true, takeover: None };
        let mut steps = DriverSteps::new(sentinels.iter().flatten().map(|view| view.down_after).min());
        self.switchovers.push(Switchover {
            driver: Some(driver),
            task: Task::new(steps.next(StepResult::Done), self.instant()),
            steps,
            participants: machines.into_iter().map(join).collect(),
            shared: Shared {
                plan,
                from,
                to,
                is_channel_open: true,
                requested_at: self.instant(),
                is_release_requested: false,
                has_closed_clients: false,
            },
        });
    }

    pub fn drop_driver(&mut self, driver: Driver) {
        for switchover in &mut self.switchovers {
            switchover.driver.take_if(|it| *it == driver);
        }
    }

    pub fn run_switchovers(&mut self) {
        // Each is taken out for its turn only, so that the death of a proxy reaches the others.
        for _ in 0..self.switchovers.len() {
            let mut it = self.switchovers.remove(0);
            it.driver.take_if(|driver| matches!(driver, Driver::Hook(pod) if self.servers[*pod].is_none()));
            self.drive(&mut it);
            it.shared.is_channel_open &= it.driver.is_some();
            self.rng.shuffle(&mut it.participants);
            it.participants.retain_mut(|proxy| self.take_part(proxy, &mut it.shared));
            if it.driver.is_some() || !it.participants.is_empty() {
                self.switchovers.push(it);
            }
        }
    }

    fn drive(&mut self, it: &mut Switchover) {
        while let Some(driver) = it.driver {
            let me = driver.machine();
            let Some(result) = self.perform_driver_step(me, it) else { return };
            if let DriverStep::Return(result) = &it.task.step {
                self.say(format_args!("{driver:?} ends its switchover: {result:?}"));
                if let (Driver::Hook(pod), Ok(())) = (driver, result) {
                    self.note_handed_over(pod);
                }
                it.driver = None;
                return;
            }
            // Only a step that changes a server counts as one of the leader's actions.
            let is_action = matches!(
                it.task.step,
                DriverStep::Failover { .. }
                    | DriverStep::ReportPromotion
                    | DriverStep::MoveClients
                    | DriverStep::ReleaseAndAnnounce
            );
            it.task = Task::new(it.steps.next(result), self.instant());
            if is_action && driver == Driver::Leader(me) && self.is_leaders_last_action() {
                self.kill_proxy(me);
                it.lose(me);
            }
            if self.chance(YIELD_PERCENT) {
                return;
            }
        }
    }

    /// Returns `None` while the step goes on.
    fn perform_driver_step(&mut self, me: usize, it: &mut Switchover) -> Option<StepResult> {
        let (shared, elapsed) = (&mut it.shared, self.instant() - it.task.started);
        let is_connected = shared.is_channel_open && self.reaches_old_master(me, shared).is_ok();
        let is_request = !matches!(it.task.step, DriverStep::Finish(_) | DriverStep::Failover { .. });
        if is_connected && is_request {
            shared.requested_at = it.task.started;
        }
        match it.task.step {
            DriverStep::Prepare
            | DriverStep::Hold { .. }
            | DriverStep::Resume(_)
            | DriverStep::Failover { .. }
                if !is_connected =>
            {
                return Some(StepResult::Failed("the driver has lost the master".into()));
            }
            DriverStep::Failover { catch_up } => return Some(self.send_failover(shared, catch_up)),
            DriverStep::ReportPromotion => self.tally.count(Event::Switchover),
            DriverStep::ReleaseAndAnnounce => {
                shared.is_release_requested |= is_connected;
                if it.task.announced.is_none() {
                    self.ledger.awaits_a_write.get_or_insert((shared.to, self.now));
                    it.task.announced = self.announce(me, shared, Outcome::Switched, elapsed);
                }
                let is_released = it.participants.iter().all(|it| it.has_released || it.takeover.is_some());
                let has_waited = is_released || !is_connected || elapsed > MOVE_TIMEOUT;
                return it.task.announced.filter(|_| has_waited).map(StepResult::Announced);
            }
            DriverStep::Leave => shared.is_channel_open = false,
            DriverStep::Finish(FinishStep::Resolve { .. }) if elapsed > RESOLVE_TIMEOUT => {
                return Some(StepResult::TimedOut);
            }
            DriverStep::Finish(step) => return self.perform_finish_step(me, step, &mut it.task, shared),
            _ => {}
        }
        Some(StepResult::Done)
    }

    /// Returns whether the proxy has anything left to do.
    fn take_part(&mut self, proxy: &mut Participant, shared: &mut Shared) -> bool {
        let (me, now) = (proxy.machine, self.instant());
        if proxy.takeover.is_none() {
            let old = self.reaches_old_master(me, shared);
            proxy.has_released |= shared.is_release_requested && self.routes_to(me, &shared.plan.to);
            if proxy.has_released
                && (old == Err(RedisError::Refused) || (old.is_ok() && shared.has_closed_clients))
            {
                return false;
            } else if old.is_ok() && shared.is_channel_open && now - shared.requested_at <= DRIVER_TIMEOUT {
                return true;
            }
            let mut steps = TakeoverSteps::new(proxy.has_released, now);
            proxy.takeover = steps.next(StepResult::Done, now).map(|step| (steps, Task::new(step, now)));
        }
        let (steps, task) = proxy.takeover.as_mut().unwrap();
        loop {
            proxy.is_in_session &= task.step != TakeoverStep::ReleaseClients;
            let result = match now > steps.deadline() {
                true => Some(StepResult::TimedOut),
                false => self.perform_takeover_step(me, task, shared),
            };
            let Some(result) = result else { return true };
            let Some(step) = steps.next(result, now) else { return false };
            *task = Task::new(step, now);
            if self.chance(YIELD_PERCENT) {
                return true;
            }
        }
    }

    fn perform_takeover_step(
        &mut self,
        me: usize,
        task: &mut Task<TakeoverStep>,
        shared: &mut Shared,
    ) -> Option<StepResult> {
        match task.step {
            TakeoverStep::DisconnectDriver => {
                shared.is_channel_open &= self.reaches_old_master(me, shared).is_err()
            }
            TakeoverStep::ReportInterruption(outcome) => {
                self.say(format_args!("proxy {me} takes the switchover over: {outcome:?}"));
                if outcome.is_some_and(Outcome::is_promotion) && !shared.is_release_requested {
                    self.tally.count(Event::OrphanedSwitchover);
                }
            }
            TakeoverStep::MoveClients { until } => (self.instant() >= until).then_some(())?,
            TakeoverStep::AwaitRoutes(outcome) => {
                let master = if outcome == Outcome::Switched { &shared.plan.to } else { &shared.plan.from };
                self.routes_to(me, master).then_some(())?;
            }
            TakeoverStep::ReleaseClients => {}
            TakeoverStep::Finish(step) => return self.perform_finish_step(me, step, task, shared),
        }
        Some(StepResult::Done)
    }

    fn perform_finish_step<Step>(
        &mut self,
        me: usize,
        step: FinishStep,
        task: &mut Task<Step>,
        shared: &mut Shared,
    ) -> Option<StepResult> {
        let elapsed = self.instant() - task.started;
        let is_done = match step {
            FinishStep::Resolve { abort_after } => {
                let resolver = task.resolver.get_or_insert_with(|| Resolver::new(abort_after, task.started));
                return self.resolve(me, shared, resolver).map(StepResult::Resolved);
            }
            FinishStep::Announce(outcome) => {
                return self.announce(me, shared, outcome, elapsed).map(StepResult::Announced);
            }
            FinishStep::Repoint { outcome, limit, force } => {
                self.repoint(me, shared, outcome, force && elapsed > limit / 2) || elapsed > limit
            }
            FinishStep::CloseOldClients => {
                if self.dial_redis(me, shared.from).is_ok_and(|old| !old.is_master()) {
                    (shared.has_closed_clients, shared.is_channel_open) = (true, false);
                }
                true
            }
            FinishStep::SaveRoles => true,
            FinishStep::Sleep(time) => elapsed >= time,
        };
        is_done.then_some(StepResult::Done)
    }

    fn send_failover(&mut self, &Shared { from, to, .. }: &Shared, catch_up: Duration) -> StepResult {
        let (until, old) = (self.now + catch_up.as_millis() as Time, self.server(from));
        if !old.is_master() || old.handover.is_some() {
            return StepResult::Failed("the master refuses FAILOVER".into());
        }
        old.handover = Some(Handover::Paused { to, until });
        // It takes milliseconds, as a rule.
        while self.chance(85) && self.hand_over(from) {}
        StepResult::Done
    }

    fn resolve(&mut self, me: usize, shared: &Shared, resolver: &mut Resolver) -> Option<Outcome> {
        let (Shared { plan, from, to, .. }, now) = (shared, self.instant());
        let old = ServerState::of(self.inspect(me, *from), &plan.from);
        let resolution = resolver.observe_old_master(plan, old, now, now).unwrap_or_else(|| {
            resolver.observe_target(plan, &ServerState::of(self.inspect(me, *to), &plan.to))
        });
        if resolution != Resolution::Wait {
            self.say(format_args!("machine {me} finds the switchover from {from} to {to}: {resolution:?}"));
        }
        match resolution {
            Resolution::Wait => {}
            Resolution::Abort => {
                self.tally.count(Event::AbortedSwitchover);
                self.ledger.aborted_at = Some(self.now);
                self.abort_handover(*from);
            }
            Resolution::DemoteTarget | Resolution::PromoteTarget | Resolution::PromoteOld => {
                unreachable!("there are Sentinels")
            }
            Resolution::Over(outcome) => return Some(outcome),
        }
        None
    }

    /// Returns whether no replica is left to wait for.
    fn repoint(&mut self, me: usize, shared: &Shared, outcome: Outcome, is_overdue: bool) -> bool {
        let [from, to] = [shared.from, shared.to].map(|it| address(Component::Redis, it));
        let Some(promotion) = outcome.promotion(&shared.plan, from, to) else { return true };
        let master = ordinal_at(promotion.to.0);
        let fork_offset = self.inspect(me, master).ok().and_then(|it| promotion.fork_offset(&it.info));
        let Some(fork_offset) = fork_offset else { return true };
        let action = |world: &Self, ordinal| match world.inspect(me, ordinal) {
            Ok(replica) => promotion.action_for(&replica.info, fork_offset, is_overdue),
            Err(_) => RepointAction::Done,
        };
        let mut is_done = true;
        for ordinal in (0..self.api.listed).filter(|it| ![shared.from, shared.to].contains(it)) {
            if action(self, ordinal) == RepointAction::SendReplicaOf {
                self.tell_to_follow(me, ordinal, Some(master));
            }
            is_done &= action(self, ordinal) == RepointAction::Done;
        }
        is_done
    }

    fn announce(
        &mut self,
        me: usize,
        shared: &Shared,
        outcome: Outcome,
        elapsed: Duration,
    ) -> Option<AnnounceResult> {
        if elapsed >= ANNOUNCE_TIMEOUT {
            return Some(AnnounceResult::NoMajority);
        }
        let announcement = outcome.announcement(&shared.plan, "").unwrap();
        let views: Vec<_> = (0..MACHINES).map(|it| self.ask_sentinel(me, it).ok()).collect();
        match announcement.action_for(&views, MACHINES) {
            AnnounceAction::GiveUp => return Some(AnnounceResult::Overtaken),
            AnnounceAction::Wait => return None,
            AnnounceAction::Send => {}
        }
        let (master, epoch) = (shared.to, announcement.epoch);
        for at in (0..MACHINES).filter(|at| views[*at].as_ref().is_some_and(|view| announcement.is_for(view)))
        {
            self.say(format_args!("sentinel {at} is told of {master} in epoch {epoch}"));
            self.note_named(master, epoch);
            self.sentinels[at].hear_hello(None, master, epoch, self.now);
        }
        let agrees = |at: &usize| {
            self.ask_sentinel(me, *at).is_ok_and(|view| view.recorded.address == *announcement.master)
        };
        let count = (0..MACHINES).filter(agrees).count();
        is_majority(count, MACHINES).then_some(AnnounceResult::Agreed(count))
    }

    fn routes_to(&self, machine: usize, server: &RunId) -> bool {
        self.proxies[machine]
            .as_ref()
            .and_then(|it| it.master.as_ref())
            .is_some_and(|it| it.run_id == *server)
    }

    /// A server that has restarted counts as gone, since it has closed every connection.
    fn reaches_old_master(&self, me: usize, shared: &Shared) -> RedisResult<()> {
        (self.dial_redis(me, shared.from)?.run_id == shared.plan.from)
            .then_some(())
            .ok_or(RedisError::Refused)
    }

    fn inspect(&self, me: usize, ordinal: usize) -> RedisResult<InspectedServer> {
        self.dial_redis(me, ordinal)?;
        let (address, info) = (address(Component::Redis, ordinal), self.server_info(ordinal));
        Ok(InspectedServer { address, has_tls_1_3: false, info })
    }

    fn ask_sentinel(&self, me: usize, ordinal: usize) -> RedisResult<SentinelView> {
        let watch = self.dial_sentinel(me, ordinal)?.watch.as_ref();
        watch.map(|it| it.view(ordinal, self.now, Endpoint::Address)).ok_or(RedisError::Closed)
    }
}
