//! Models a Sentinel: what it knows, its votes, its failover, and how it repoints replicas.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use rolecall_api::names::Component::{Redis, Sentinel as Peer};
use rolecall_redis::run_id::RunId;
use rolecall_redis::sentinel::{SentinelEntry, SentinelView};

use crate::tally::Event;
use crate::world::{MACHINES, Time, World, address};

pub const DOWN_AFTER: Time = 5000;
pub const FAILOVER_TIMEOUT: Time = 10_000;
const QUORUM: usize = 2;
const INFO_PERIOD: Time = 10_000;
const HELLO_PERIOD: Time = 2000;
const STRAY_PATIENCE: Time = 8000;

#[derive(Default)]
pub struct Sentinel {
    pub is_running: bool,
    pub watch: Option<Watch>,
    pub tilts_until: Time,
    current_epoch: u64,
    voted_in: u64,
}

#[derive(Default)]
pub struct Watch {
    master: usize,
    epoch: u64,
    /// The master is among these.
    nodes: BTreeMap<usize, Known>,
    /// This holds when each peer was last heard.
    peers: BTreeMap<usize, Time>,
    tried_at: Option<Time>,
    failover: Option<Failover>,
    next_hello: Time,
}

#[derive(Default)]
struct Known {
    heard_at: Time,
    asked_at: Option<Time>,
    run_id: Option<RunId>,
    /// This holds whom the server follows, unless it says master, and since when.
    report: Option<(Option<Option<usize>>, Time)>,
    is_promotable: bool,
}

#[derive(Clone, Copy)]
struct Failover {
    promoted: usize,
    epoch: u64,
    since: Time,
    is_confirmed: bool,
}

impl Watch {
    pub fn new(master: usize, epoch: u64, now: Time) -> Self {
        let mut watch = Self::default();
        watch.switch(master, epoch, now);
        watch
    }

    pub fn is_failing_over(&self) -> bool {
        self.failover.is_some()
    }

    pub fn named(&self) -> usize {
        self.failover.filter(|it| it.is_confirmed).map_or(self.master, |it| it.promoted)
    }

    /// Does what SENTINEL RESET does, which does not hasten the next INFO.
    pub fn reset(&mut self, now: Time) {
        let asked_at = self.nodes[&self.master].asked_at;
        *self = Self::new(self.master, self.epoch, now);
        self.nodes.values_mut().for_each(|master| master.asked_at = asked_at);
    }

    fn switch(&mut self, master: usize, epoch: u64, now: Time) {
        let nodes = self.nodes.keys().copied().chain([master]);
        self.nodes = nodes.map(|it| (it, Known { heard_at: now, ..Known::default() })).collect();
        (self.master, self.epoch, self.failover, self.tried_at) = (master, epoch, None, None);
    }

    /// A master that says it is a replica counts as down too, but much later.
    fn down_for(&self, now: Time) -> Option<Time> {
        let master = &self.nodes[&self.master];
        let demoted = master.report.filter(|(of, _)| of.is_some()).map(|(_, since)| since + 2 * INFO_PERIOD);
        now.checked_sub(demoted.unwrap_or(now).min(master.heard_at) + DOWN_AFTER + 1)
    }

    fn replicas(&self) -> impl Iterator<Item = (usize, &Known)> {
        self.nodes.iter().map(|(it, known)| (*it, known)).filter(|(it, _)| *it != self.master)
    }

    /// Returns what the Sentinel with that ordinal would report. `wrap` gives each address the type that is wanted.
    pub fn view<A>(&self, ordinal: usize, now: Time, wrap: fn(SocketAddr) -> A) -> SentinelView<A> {
        let id = |it: usize| RunId::from(["a", "b", "c"][it]);
        let is_down = |heard_at: Time| now - heard_at > DOWN_AFTER;
        let server = |(it, known): (usize, &Known)| SentinelEntry {
            address: wrap(address(Redis, it)),
            run_id: known.run_id.clone(),
            down: is_down(known.heard_at),
            promotable: known.is_promotable && !is_down(known.heard_at),
            promoted: self.failover.is_some_and(|failover| failover.promoted == it),
        };
        let peer = |(it, heard_at): (&usize, &Time)| SentinelEntry {
            run_id: Some(id(*it)),
            down: is_down(*heard_at),
            ..SentinelEntry::at(wrap(address(Peer, *it)))
        };
        let recorded = &self.nodes[&self.master];
        SentinelView {
            id: id(ordinal),
            master: wrap(address(Redis, self.named())),
            recorded: server((self.master, recorded)),
            epoch: self.epoch,
            down_after: Duration::from_millis(DOWN_AFTER),
            is_ping_overdue: now > recorded.heard_at + DOWN_AFTER / 4,
            down_for: self.down_for(now).map(Duration::from_millis),
            failing_over: self.failover.is_some(),
            numbers: [("last-ok-ping-reply".into(), now - recorded.heard_at)].into(),
            replicas: self.replicas().map(server).collect(),
            peers: self.peers.iter().map(peer).collect(),
        }
    }
}

impl Sentinel {
    /// Starts from Sentinel's file, which keeps the members and the epochs.
    pub fn start(&mut self, now: Time) {
        (self.is_running, self.tilts_until) = (true, 0);
        self.watch.iter_mut().for_each(|watch| watch.switch(watch.named(), watch.epoch, now));
    }

    pub fn hear_hello(&mut self, peer: Option<usize>, master: usize, epoch: u64, now: Time) {
        let Some(watch) = &mut self.watch else { return };
        self.current_epoch = self.current_epoch.max(epoch);
        watch.peers.extend(peer.map(|peer| (peer, now)));
        match epoch > watch.epoch {
            true if master != watch.master => watch.switch(master, epoch, now),
            true => watch.epoch = epoch,
            false => {}
        }
    }
}

impl World {
    pub fn run_sentinel(&mut self, me: usize) {
        let sentinel = &mut self.sentinels[me];
        let Some(mut watch) = sentinel.watch.take_if(|_| sentinel.is_running) else { return };
        self.look_around(me, &mut watch);
        if self.sentinels[me].tilts_until <= self.now {
            match watch.failover {
                Some(failover) => self.go_on_failing_over(me, &mut watch, failover),
                None if watch.down_for(self.now).is_some() => self.try_to_fail_over(me, &mut watch),
                None => self.repoint_strays(me, &mut watch),
            }
        }
        if watch.next_hello <= self.now {
            self.say_hello(me, &mut watch);
        }
        self.sentinels[me].watch = Some(watch);
    }

    fn look_around(&self, me: usize, watch: &mut Watch) {
        let (now, mut found) = (self.now, Vec::new());
        let is_urgent = watch.failover.is_some() || watch.down_for(now).is_some();
        for (ordinal, known) in &mut watch.nodes {
            let Ok(server) = self.dial_redis(me, *ordinal) else { continue };
            known.heard_at = now;
            let is_watched =
                *ordinal != watch.master && (is_urgent || !known.is_promotable && !server.is_master());
            if known.asked_at.is_some_and(|at| now - at < if is_watched { 1000 } else { INFO_PERIOD }) {
                continue;
            }
            let of = server.link.as_ref().map(|link| link.to);
            known.report = known.report.filter(|(before, _)| *before == of).or(Some((of, now)));
            (known.asked_at, known.run_id) = (Some(now), Some(server.run_id.clone()));
            known.is_promotable = server.is_linked() && server.priority > 0;
            if *ordinal == watch.master {
                found.extend(self.replicas_of(*ordinal));
            }
        }
        for ordinal in found {
            watch.nodes.entry(ordinal).or_insert(Known { heard_at: now, ..Known::default() });
        }
        for (_, heard_at) in watch.peers.iter_mut().filter(|(peer, _)| self.dial_sentinel(me, **peer).is_ok())
        {
            *heard_at = now;
        }
    }

    /// Sends a hello to known peers directly, and to the others through any server that both watch.
    fn say_hello(&mut self, me: usize, watch: &mut Watch) {
        watch.next_hello = self.now + HELLO_PERIOD;
        for peer in (0..MACHINES).filter(|peer| *peer != me) {
            let Some(theirs) =
                self.sentinels[peer].watch.as_ref().filter(|_| self.sentinels[peer].is_running)
            else {
                continue;
            };
            let carries = |node: &usize| {
                theirs.nodes.contains_key(node)
                    && self.dial_redis(me, *node).is_ok()
                    && self.reaches(peer, *node)
            };
            if (watch.peers.contains_key(&peer) && self.reaches(me, peer)) || watch.nodes.keys().any(carries)
            {
                let current_epoch = self.sentinels[me].current_epoch;
                let other = &mut self.sentinels[peer];
                other.current_epoch = other.current_epoch.max(current_epoch);
                let is_news = other.watch.as_ref().is_some_and(|it| it.epoch < watch.epoch);
                other.hear_hello(Some(me), watch.named(), watch.epoch, self.now);
                if is_news {
                    self.say(format_args!(
                        "sentinel {peer} hears of {} in epoch {}",
                        watch.named(),
                        watch.epoch
                    ));
                }
            }
        }
    }

    fn try_to_fail_over(&mut self, me: usize, watch: &mut Watch) {
        let now = self.now;
        let peers: Vec<_> =
            watch.peers.keys().copied().filter(|it| self.dial_sentinel(me, *it).is_ok()).collect();
        let agrees = |peer: &&usize| {
            let Sentinel { watch: theirs, tilts_until, .. } = &self.sentinels[**peer];
            *tilts_until <= now
                && theirs.as_ref().is_some_and(|it| it.master == watch.master && it.down_for(now).is_some())
        };
        if watch.tried_at.is_some_and(|at| now - at < 2 * FAILOVER_TIMEOUT)
            || 1 + peers.iter().filter(agrees).count() < QUORUM
        {
            return;
        }
        let epoch = self.sentinels[me].current_epoch + 1;
        (self.sentinels[me].current_epoch, self.sentinels[me].voted_in, watch.tried_at) =
            (epoch, epoch, Some(now));
        let votes = peers.into_iter().filter(|peer| {
            let Sentinel { watch: theirs, current_epoch, voted_in, .. } = &mut self.sentinels[*peer];
            let theirs = theirs
                .as_mut()
                .filter(|it| it.master == watch.master && *voted_in < epoch && *current_epoch <= epoch);
            theirs.map(|it| (it.tried_at, *current_epoch, *voted_in) = (Some(now), epoch, epoch)).is_some()
        });
        if 1 + votes.count() >= QUORUM {
            self.promote_best_replica(me, watch, epoch);
        }
    }

    /// Does what SENTINEL FAILOVER does, which asks no other Sentinel.
    pub fn force_failover(&mut self, me: usize) {
        let sentinel = &mut self.sentinels[me];
        let Some(mut watch) = sentinel.watch.take_if(|it| sentinel.is_running && !it.is_failing_over())
        else {
            return;
        };
        sentinel.current_epoch += 1;
        let epoch = sentinel.current_epoch;
        self.promote_best_replica(me, &mut watch, epoch);
        self.sentinels[me].watch = Some(watch);
    }

    fn promote_best_replica(&mut self, me: usize, watch: &mut Watch, epoch: u64) {
        let now = self.now;
        let longest = 10 * DOWN_AFTER + watch.down_for(now).unwrap_or_default();
        let offset = |ordinal| {
            let server = self.dial_redis(me, ordinal).ok().filter(|it| it.priority > 0)?;
            let quiet_since = server.link.as_ref().and_then(|link| link.quiet_since);
            quiet_since.is_none_or(|since| now - since <= longest).then_some(server.data.offset)
        };
        let Some((_, promoted)) = watch.replicas().filter_map(|(it, _)| Some((offset(it)?, it))).max() else {
            return;
        };
        self.say(format_args!("sentinel {me} promotes {promoted} in epoch {epoch}"));
        if self.tell_to_follow(me, promoted, None) {
            self.tally.count(Event::Failover);
            self.check_promotion(promoted);
        }
        watch.failover = Some(Failover { promoted, epoch, since: now, is_confirmed: false });
    }

    fn go_on_failing_over(&mut self, me: usize, watch: &mut Watch, failover: Failover) {
        let Failover { promoted, epoch, since, is_confirmed } = failover;
        if is_confirmed {
            for (replica, _) in watch.replicas().filter(|(it, _)| *it != promoted) {
                self.tell_to_follow(me, replica, Some(promoted));
            }
            watch.switch(promoted, epoch, self.now);
        } else if watch.nodes[&promoted].report.is_some_and(|(of, _)| of.is_none()) {
            self.say(format_args!("sentinel {me} names {promoted}"));
            self.note_named(promoted, epoch);
            (watch.epoch, watch.next_hello) = (epoch, 0);
            watch.failover = Some(Failover { is_confirmed: true, ..failover });
        } else if self.now - since > FAILOVER_TIMEOUT {
            watch.failover = None;
        }
    }

    fn repoint_strays(&mut self, me: usize, watch: &mut Watch) {
        let (now, master) = (self.now, watch.master);
        if watch.nodes[&master].report.is_none_or(|(of, _)| of.is_some()) {
            return;
        }
        for (ordinal, known) in
            watch.nodes.iter_mut().filter(|(it, known)| **it != master && known.asked_at == Some(now))
        {
            let is_astray = known.report.is_some_and(|(of, since)| match of {
                None => now - since > STRAY_PATIENCE,
                Some(of) => of != Some(master) && now - since > FAILOVER_TIMEOUT,
            });
            if is_astray {
                self.say(format_args!("sentinel {me} repoints {ordinal}"));
                self.tell_to_follow(me, *ordinal, Some(master));
            }
        }
    }
}
