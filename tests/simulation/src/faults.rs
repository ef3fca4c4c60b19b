//! Draws a scenario from the seed, and causes its faults and its planned work.

use rolecall_api::names::Component;
use rolecall_redis::durability::Durability;

use crate::api::LIMITS;
use crate::proxy::Proxy;
use crate::redis::Server;
use crate::sentinel::{Sentinel, Watch};
use crate::tally::Event;
use crate::world::{MACHINES, MAX_PODS, Time, World, ordinal_at};

const TROUBLE_LASTS: Time = 30_000;

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    /// With held replies, crashes come one at a time: see [`World::is_whole`].
    pub durability: Durability,
    pub replicas: usize,
    pub storage: Storage,
    pub resizes: bool,
    /// No server crashes and no link is cut, so no write may be lost.
    pub is_planned: bool,
    /// The leader dies after this many actions, again and again.
    crashes_after: Option<u32>,
    begins_at: Time,
    /// This is the chance of a fault in each tick, in percent.
    rate: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    Snapshots,
    Log,
    EmptyDir,
}

/// Each fault ends by itself.
#[derive(Default)]
pub struct Faults {
    pub off_until: [Time; MACHINES],
    pub cut_until: [[Time; MACHINES]; MACHINES],
    pub no_api_until: [Time; MACHINES],
    pub no_proxy_until: [Time; MACHINES],
    pub proxy_frozen_until: [Time; MACHINES],
    pub proxies_bypass_cuts_until: Time,
    /// By ordinal, the replica answers but gets nothing from its master until then.
    pub stalled_until: [Time; MAX_PODS],
    pub frozen_until: Time,
    pub stale_until: Time,
    pub failing_until: Time,
    pub last_until: Time,
    /// This comes with the kubelet's reason.
    no_room_until: (Time, &'static str),
    actions: u32,
    /// This follows [`World::is_whole`], but keeps its value while a switchover runs.
    was_whole: bool,
    /// The instance has not been whole since a crash.
    is_recovering: bool,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    NewImage,
    BadImage,
    NewSentinelImage,
    Scale,
    Resize,
    NoRoom,
    Switchover,
    DeletePod,
    DeleteSentinel,
    KillProxy,
    FreezeApi,
    StaleCache,
    FailingCalls,
    KillRedis,
    KillEveryRedis,
    KillSentinel,
    LoseDisk,
    PowerCut,
    Isolate,
    CutLink,
    Tilt,
    ResetSentinel,
    PromoteByHand,
    /// The machine is cut off, except that every proxy still reaches every pod.
    IsolateServers,
    StallReplica,
    SentinelFailover,
    FreezeProxy,
}

const PLANNED: [Fault; 12] = {
    use Fault::*;
    [
        NewImage,
        BadImage,
        NewSentinelImage,
        Scale,
        Switchover,
        Switchover,
        DeletePod,
        DeleteSentinel,
        KillProxy,
        FreezeApi,
        StaleCache,
        FailingCalls,
    ]
};
const CRASHES: [Fault; 12] = {
    use Fault::*;
    [
        KillRedis,
        KillRedis,
        KillEveryRedis,
        KillSentinel,
        LoseDisk,
        PowerCut,
        PowerCut,
        Isolate,
        CutLink,
        Tilt,
        ResetSentinel,
        PromoteByHand,
    ]
};

const SINGLE_FAULTS: [Fault; 16] = {
    use Fault::*;
    [
        KillRedis,
        KillRedis,
        KillSentinel,
        LoseDisk,
        PowerCut,
        PowerCut,
        Isolate,
        Isolate,
        IsolateServers,
        CutLink,
        Tilt,
        ResetSentinel,
        PromoteByHand,
        StallReplica,
        SentinelFailover,
        SentinelFailover,
    ]
};

impl Scenario {
    pub fn holds_replies(&self) -> bool {
        self.durability != Durability::Async
    }

    pub fn draw(rng: &mut fastrand::Rng, durability: Durability) -> Self {
        Self {
            durability,
            replicas: rng.choice([1, 2, 2, 3, 3, 3]).unwrap(),
            storage: rng
                .choice([Storage::Snapshots, Storage::Snapshots, Storage::Log, Storage::EmptyDir])
                .unwrap(),
            resizes: rng.u8(..5) == 0,
            is_planned: rng.u8(..3) == 0,
            crashes_after: rng.bool().then(|| rng.u32(1..=8)),
            begins_at: rng.u64(..12_000),
            rate: rng.u8(4..20),
        }
    }
}

impl Faults {
    pub fn no_room(&self, now: Time) -> Option<&'static str> {
        (self.no_room_until.0 > now).then_some(self.no_room_until.1)
    }
}

impl World {
    pub fn has_faults(&self) -> bool {
        self.now < self.scenario.begins_at + TROUBLE_LASTS
    }

    pub fn cause_trouble(&mut self) {
        if self.scenario.holds_replies() && self.switchovers.is_empty() {
            self.faults.was_whole = self.is_whole();
            self.faults.is_recovering &= !self.faults.was_whole;
        }
        // A change of master takes a tick or two, and a fault would seldom hit it by chance.
        let is_changing = !self.switchovers.is_empty()
            || self.sentinels.iter().flat_map(|it| &it.watch).any(Watch::is_failing_over);
        let rate = if is_changing { 30 } else { self.scenario.rate };
        if self.now < self.scenario.begins_at
            || !self.chance(if self.is_clock_fine() { rate / 2 } else { rate })
        {
            return;
        }
        let Some(fault) = self.draw_fault() else { return };
        let (pod, machine) = (self.rng.usize(..self.api.listed), self.rng.usize(..MACHINES));
        // Some outlast the time that the controller gives Sentinel.
        let longest = if self.chance(15) { 70_000 } else { 20_000 };
        let until = self.now + self.rng.u64(1000..longest);
        self.say(format_args!("FAULT {fault:?}: pod {pod} or machine {machine}, until {until}"));
        self.cause(fault, pod, machine, until);
        let Faults { off_until, cut_until, frozen_until, stale_until, failing_until, no_room_until, .. } =
            self.faults;
        let ends = cut_until.into_iter().flatten().chain(off_until).chain(self.faults.stalled_until).chain([
            frozen_until,
            stale_until,
            failing_until,
            no_room_until.0,
        ]);
        self.faults.last_until =
            ends.chain(self.sentinels.iter().map(|it| it.tilts_until)).fold(0, Time::max);
    }

    /// What is under way runs its course, but a spec that cannot work is mended.
    pub fn end_trouble(&mut self) {
        self.say(format_args!("NO MORE FAULTS"));
        let (revision, spec, template) = (self.new_id(), self.api.wanted, &mut self.api.wanted[0].template);
        if std::mem::take(&mut template.never_starts) {
            template.revision = revision;
        }
        template.limit = template.limit.map(|limit| limit.max(LIMITS[1]));
        self.api.version += 1;
        self.api.generation += i64::from(self.api.wanted != spec);
    }

    pub fn is_leaders_last_action(&mut self) -> bool {
        self.faults.actions += 1;
        let is_due =
            self.scenario.crashes_after.is_some_and(|count| self.faults.actions.is_multiple_of(count));
        let is_last = is_due && self.has_faults() && self.now >= self.scenario.begins_at;
        if is_last {
            self.tally.count(Event::ControllerCrash);
        }
        is_last
    }

    pub fn kill_proxy(&mut self, machine: usize) {
        self.say(format_args!("proxy {machine} dies"));
        (self.proxies[machine], self.faults.no_proxy_until[machine]) = (None, self.now + 1000);
        self.leader.take_if(|leader| leader.machine == machine);
        self.switchovers.iter_mut().for_each(|it| it.lose(machine));
    }

    fn draw_fault(&mut self) -> Option<Fault> {
        let is_one_at_a_time = self.scenario.holds_replies();
        if is_one_at_a_time && self.chance(10) {
            return Some(Fault::FreezeProxy);
        } else if self.faults.is_recovering {
            return None;
        }
        let is_planned = self.scenario.is_planned || self.chance(35);
        if is_one_at_a_time && !is_planned {
            self.faults.is_recovering = self.faults.was_whole;
            return self.rng.choice(SINGLE_FAULTS).filter(|_| self.faults.was_whole);
        }
        self.faults.was_whole = false;
        match self.scenario.resizes && self.chance(40) {
            true => self.rng.choice([Fault::Resize, Fault::Resize, Fault::NoRoom]),
            false => self.rng.choice(if is_planned { PLANNED } else { CRASHES }),
        }
    }

    /// Says whether every fault has ended, and every proxy that runs waits for all the replicas, which are in sync.
    /// With held replies a crash comes only then, and no other fault follows until this holds again.
    fn is_whole(&self) -> bool {
        let (listed, is_master) =
            (self.api.listed, |it: &usize| self.servers[*it].as_ref().is_some_and(Server::is_master));
        let Some(master) = (0..listed).find(is_master) else { return false };
        let waits_for_all = |proxy: &Proxy| {
            proxy.master.as_ref().is_some_and(|it| ordinal_at(it.address) == master)
                && proxy.held.in_sync_count() + 1 == listed
        };
        let is_settled = |watch: &Watch| watch.named() == master && !watch.is_failing_over();
        self.faults.last_until <= self.now
            && listed.min(self.api.wanted[0].size) > 1
            && self.replicas_of(master).count() + 1 == listed
            && (0..listed).all(|it| self.is_up(Component::Redis, it) && self.has_acknowledged_writes(it))
            && (0..MACHINES).all(|it| {
                self.is_up(Component::Sentinel, it)
                    && self.sentinels[it].watch.as_ref().is_some_and(is_settled)
                    && self.proxies[it].as_ref().is_some_and(|proxy| {
                        waits_for_all(proxy) || (self.is_proxy_frozen(it) && proxy.held.knows_a_replica())
                    })
            })
    }

    fn cause(&mut self, fault: Fault, pod: usize, machine: usize, until: Time) {
        let (revision, next, spec) = (self.new_id(), (machine + 1) % MACHINES, self.api.wanted);
        self.api.version += 1;
        let [redis, sentinels] = &mut self.api.wanted;
        match fault {
            Fault::NewImage => (redis.template.revision, redis.template.never_starts) = (revision, false),
            Fault::BadImage => (redis.template.revision, redis.template.never_starts) = (revision, true),
            Fault::NewSentinelImage => sentinels.template.revision = revision,
            Fault::Scale => redis.size = self.rng.usize(1..MAX_PODS),
            Fault::Resize => redis.template.limit = redis.template.limit.and(self.rng.choice(LIMITS)),
            Fault::NoRoom => {
                self.faults.no_room_until = (until, self.rng.choice(["Deferred", "Infeasible"]).unwrap())
            }
            Fault::Switchover => self.api.asks_for_switchover = true,
            Fault::DeletePod if self.may_evict(Component::Redis) => {
                self.api.delete_pod(Component::Redis, pod)
            }
            Fault::DeleteSentinel if self.may_evict(Component::Sentinel) => {
                self.api.delete_pod(Component::Sentinel, machine)
            }
            Fault::DeletePod | Fault::DeleteSentinel => {}
            Fault::KillProxy => self.kill_proxy(machine),
            Fault::FreezeApi => self.faults.frozen_until = until,
            Fault::StaleCache => self.faults.stale_until = until,
            Fault::FailingCalls => self.faults.failing_until = until,
            Fault::KillRedis => self.kill_container(Component::Redis, pod),
            Fault::KillEveryRedis => (0..MAX_PODS).for_each(|it| self.kill_container(Component::Redis, it)),
            Fault::KillSentinel => self.kill_container(Component::Sentinel, machine),
            Fault::LoseDisk => {
                self.kill_container(Component::Redis, pod);
                self.disks[pod] = None;
            }
            Fault::PowerCut => {
                (machine..MAX_PODS)
                    .step_by(MACHINES)
                    .for_each(|it| self.kill_container(Component::Redis, it));
                self.kill_container(Component::Sentinel, machine);
                self.kill_proxy(machine);
                self.faults.off_until[machine] = until;
            }
            Fault::Isolate | Fault::IsolateServers => {
                if matches!(fault, Fault::IsolateServers) {
                    self.faults.proxies_bypass_cuts_until = until;
                }
                self.cut(machine, next, until);
                self.cut(machine, (next + 1) % MACHINES, until);
                self.faults.no_api_until[machine] = until;
            }
            Fault::CutLink => self.cut(machine, next, until),
            Fault::Tilt => self.sentinels[machine].tilts_until = self.now + 30_000,
            Fault::ResetSentinel => {
                let Sentinel { watch, is_running, .. } = &mut self.sentinels[machine];
                watch.iter_mut().filter(|_| *is_running).for_each(|it| it.reset(self.now));
            }
            Fault::StallReplica => self.faults.stalled_until[pod] = until,
            Fault::SentinelFailover => self.force_failover(machine),
            Fault::FreezeProxy if (0..MACHINES).any(|it| self.is_proxy_frozen(it)) => {}
            Fault::FreezeProxy => self.faults.proxy_frozen_until[machine] = until,
            Fault::PromoteByHand => {
                if self.servers[pod].as_ref().is_some_and(|it| it.is_linked())
                    && self.tell_to_follow(pod, pod, None)
                {
                    let votes = self.sentinels.iter().flat_map(|it| &it.watch).filter(|it| it.named() == pod);
                    self.server(pod).is_stray = 2 * votes.count() < MACHINES;
                }
            }
        }
        self.api.generation += i64::from(self.api.wanted != spec);
    }

    fn is_up(&self, component: Component, ordinal: usize) -> bool {
        self.is_ready(component, ordinal)
            && self.api.pod(component, ordinal).is_some_and(|pod| !pod.is_terminating)
    }

    fn cut(&mut self, one: usize, other: usize, until: Time) {
        (self.faults.cut_until[one][other], self.faults.cut_until[other][one]) = (until, until);
    }

    /// Planned work respects the disruption budget, and spares the only copy of the data.
    fn may_evict(&self, component: Component) -> bool {
        let size = self.api.sets[component as usize].size;
        let is_up = |it| self.is_up(component, it);
        (!self.scenario.is_planned && !self.scenario.holds_replies())
            || ((0..size).all(is_up) && (size > 1 || self.scenario.storage != Storage::EmptyDir))
    }
}
