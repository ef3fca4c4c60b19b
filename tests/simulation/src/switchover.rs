//! A switchover, by the real plan and the real verdicts. No client is held, since safety must not need that.

use std::collections::BTreeMap;

use rolecall_api::names::Component;
use rolecall_proxy::failover::decisions::{
    Outcome, PlanInputs, Resolution, ServerState, SwitchoverPlan, make, resolve_by_both,
    resolve_by_old_master,
};
use rolecall_redis::client::InspectedServer;
use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::quorum::is_majority;
use rolecall_redis::sentinel::SentinelView;

use crate::redis::Handover;
use crate::tally::Event;
use crate::world::{MACHINES, TICK, Time, World, address, ordinal_at};

/// After this, the driver leaves it to the proxies.
const CONCLUDE: Time = 5000;
const AFTERCARE: Time = 120_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Driver {
    /// On that machine.
    Leader(usize),
    /// Of that Redis pod.
    Hook(usize),
}

pub struct Switchover {
    pub driver: Option<Driver>,
    /// The machines whose proxies take part.
    pub proxies: Vec<usize>,
    plan: SwitchoverPlan,
    from: usize,
    to: usize,
    began_at: Time,
    stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Fence,
    Conclude { since: Time },
    Regroup,
    Announce,
    Over,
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
        self.proxies.retain(|it| *it != proxy);
    }

    /// Whether that proxy would keep its leader from healing.
    pub fn occupies(&self, machine: usize, now: Time) -> bool {
        self.driver == Some(Driver::Leader(machine))
            || (self.proxies.contains(&machine) && now - self.began_at <= CONCLUDE)
    }
}

impl World {
    pub fn begin_switchover(&mut self, driver: Driver, from: usize, to: Option<usize>) {
        let (me, at) = (driver.machine(), |ordinal| address(Component::Redis, ordinal));
        // Drivers find each other on the master.
        let is_taken = self.switchovers.iter().any(|it| it.driver.is_some() && it.from == from);
        let Some(master) = self.look_at(me, from).ok().filter(|_| !is_taken) else { return };
        // Each replica is given time to reach the master's offset.
        for replica in self.replicas_of(from).collect::<Vec<_>>() {
            self.replicate(replica);
        }
        let others: Vec<_> =
            (0..self.api.listed).filter(|it| *it != from).map(|it| (at(it), self.look_at(me, it))).collect();
        let sentinels: Vec<_> = (0..MACHINES).map(|it| self.ask_sentinel(me, it)).collect();
        let evidence = PlanInputs {
            master: &master,
            others: &others,
            sentinels: &sentinels,
            addresses: &BTreeMap::new(),
        };
        let (plan, to) = match make(0, &evidence, to.map(at)) {
            Ok((plan, to)) => (plan, ordinal_at(to)),
            Err(why) => return self.say(format_args!("{driver:?} cannot switch over: {why}")),
        };
        self.say(format_args!("{driver:?} switches from {from} to {to}"));
        self.check_target(to);
        let takes_part = |it: &usize| {
            self.proxies[*it]
                .as_ref()
                .and_then(|it| it.master.as_ref())
                .is_some_and(|it| it.run_id == plan.from)
        };
        let proxies = (0..MACHINES).filter(takes_part).collect();
        let (driver, began_at) = (Some(driver), self.now);
        self.switchovers.push(Switchover { driver, proxies, plan, from, to, began_at, stage: Stage::Fence });
    }

    pub fn drop_driver(&mut self, driver: Driver) {
        for switchover in &mut self.switchovers {
            switchover.driver.take_if(|it| *it == driver);
        }
    }

    pub fn run_switchovers(&mut self) {
        for mut it in std::mem::take(&mut self.switchovers) {
            let age = self.now - it.began_at;
            it.driver.take_if(|driver| {
                age > CONCLUDE || matches!(driver, Driver::Hook(pod) if self.servers[*pod].is_none())
            });
            let finisher = it.driver.map(Driver::machine).or_else(|| self.rng.choice(&it.proxies).copied());
            let Some(me) = finisher.filter(|_| age < AFTERCARE) else { continue };
            while it.stage != Stage::Over {
                let next = self.advance(me, &it);
                if std::mem::replace(&mut it.stage, next) == next {
                    break;
                }
                if it.driver == Some(Driver::Leader(me)) && self.is_leaders_last_action() {
                    self.kill_proxy(me);
                    it.lose(me);
                    break;
                }
                if self.chance(20) {
                    break;
                }
            }
            self.switchovers.extend(Some(it).filter(|it| it.stage != Stage::Over));
        }
    }

    fn advance(&mut self, me: usize, it: &Switchover) -> Stage {
        match it.stage {
            Stage::Fence if it.driver.is_some() => self.fence(me, it),
            Stage::Fence | Stage::Over => Stage::Over,
            Stage::Conclude { since } => self.conclude(me, it, self.now - since > 2 * TICK),
            Stage::Regroup => {
                for ordinal in (0..self.api.listed).filter(|other| ![it.from, it.to].contains(other)) {
                    if self.dial_redis(me, ordinal).is_ok_and(|server| server.follows() == Some(it.from)) {
                        self.tell_to_follow(me, ordinal, Some(it.to));
                    }
                }
                Stage::Announce
            }
            Stage::Announce => self.announce(me, it),
        }
    }

    fn fence(&mut self, me: usize, it: &Switchover) -> Stage {
        if !self
            .dial_redis(me, it.from)
            .is_ok_and(|old| old.run_id == it.plan.from && old.is_master() && old.handover.is_none())
        {
            return Stage::Over;
        }
        self.server(it.from).handover = Some(Handover::Paused { to: it.to, until: self.now + TICK });
        // It takes milliseconds, as a rule.
        while self.chance(85) && self.hand_over(it.from) {}
        Stage::Conclude { since: self.now }
    }

    fn conclude(&mut self, me: usize, it: &Switchover, is_overdue: bool) -> Stage {
        let old = ServerState::of(self.look_at(me, it.from), &it.plan.from);
        let verdict = resolve_by_old_master(&it.plan, &old, is_overdue).unwrap_or_else(|| {
            resolve_by_both(
                &it.plan,
                &old,
                &ServerState::of(self.look_at(me, it.to), &it.plan.to),
                is_overdue,
            )
        });
        self.say(format_args!("the switchover from {} to {}: {verdict:?}", it.from, it.to));
        match verdict {
            Resolution::Wait => {}
            Resolution::Abort => {
                self.tally.count(Event::AbortedSwitchover);
                self.ledger.aborted_at = Some(self.now);
                self.abort_handover(it.from);
            }
            Resolution::DemoteTarget | Resolution::PromoteTarget | Resolution::PromoteOld => {
                unreachable!("there are Sentinels")
            }
            Resolution::Over(Outcome::Switched | Outcome::SwitchedWithFailure) => {
                self.tally.count(if it.driver.is_some() {
                    Event::Switchover
                } else {
                    Event::OrphanedSwitchover
                });
                return Stage::Regroup;
            }
            Resolution::Over(_) => return Stage::Over,
        }
        it.stage
    }

    fn announce(&mut self, me: usize, it: &Switchover) -> Stage {
        let (epoch, master, now) = (it.plan.epoch.unwrap(), &it.plan.to_for_sentinels, self.now);
        if it.driver.is_some() {
            self.ledger.awaits_a_write.get_or_insert((it.to, now));
        }
        let watches: Vec<_> =
            (0..MACHINES).filter_map(|at| Some((at, self.ask_sentinel(me, at).ok()?))).collect();
        if watches.iter().any(|(_, watch)| watch.has_failed_over_past(master, epoch)) {
            return Stage::Over;
        }
        if !watches.iter().any(|(_, watch)| watch.epoch < epoch && watch.doubts_master()) {
            let is_told = |watch: &SentinelView| {
                watch.epoch < epoch && (watch.known_peer().is_some() || it.plan.has_lone_sentinel)
            };
            for (at, _) in watches.iter().filter(|(_, watch)| is_told(watch)) {
                self.say(format_args!("sentinel {at} is told of {} in epoch {epoch}", it.to));
                self.note_named(it.to, epoch);
                self.sentinels[*at].hear_hello(None, it.to, epoch, now);
            }
        }
        let agrees =
            |at: &usize| self.ask_sentinel(me, *at).is_ok_and(|watch| watch.recorded.address == *master);
        if is_majority((0..MACHINES).filter(agrees).count(), MACHINES) {
            Stage::Over
        } else {
            Stage::Announce
        }
    }

    fn look_at(&self, me: usize, ordinal: usize) -> RedisResult<InspectedServer> {
        self.dial_redis(me, ordinal)?;
        Ok(InspectedServer {
            address: address(Component::Redis, ordinal),
            has_tls_1_3: false,
            info: self.server_info(ordinal),
        })
    }

    fn ask_sentinel(&self, me: usize, ordinal: usize) -> RedisResult<SentinelView> {
        let watch = self.dial_sentinel(me, ordinal)?.watch.as_ref();
        watch.map(|it| it.view(ordinal, self.now, Endpoint::Address)).ok_or(RedisError::Closed)
    }
}
