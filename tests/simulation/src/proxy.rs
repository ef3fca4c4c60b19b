//! Models a proxy: its probes, the real master selection, and a client that writes through it.

use std::time::Duration;

use rolecall_api::names::Component;
use rolecall_proxy::routing::ServerRef;
use rolecall_proxy::topology::decisions::{ProbeResult, RouteSelector};
use rolecall_proxy::topology::{Status, TopologyConfig};
use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::{Problem, RedisError, RedisResult};

use crate::held_replies::HeldReplies;
use crate::world::{MACHINES, Time, World, address, ordinal_at};

pub struct Proxy {
    judge: RouteSelector,
    listed: usize,
    pub master: Option<ServerRef>,
    pub probed_at: Time,
    pub held: HeldReplies,
}

impl World {
    pub fn run_proxy(&mut self, me: usize) {
        if !self.is_on(me) || self.faults.no_proxy_until[me] > self.now || self.is_proxy_frozen(me) {
            return;
        }
        let mut proxy = self.proxies[me].take().unwrap_or_else(|| Proxy {
            judge: RouteSelector::new(&TopologyConfig { managed: true, ..TopologyConfig::default() }),
            listed: 0,
            master: None,
            probed_at: 0,
            held: HeldReplies::default(),
        });
        let holds_replies = self.scenario.holds_replies();
        if self.is_time_to_look() || proxy.held.needs_probe {
            proxy.probed_at = self.now;
            self.probe(me, &mut proxy);
            let selection = proxy.judge.select(self.instant(), false);
            if holds_replies {
                proxy.held.see(&selection.routes, selection.replication(None));
            }
            let master = selection.routes.serving_master().cloned();
            if master != proxy.master {
                self.say(format_args!(
                    "proxy {me} leads to {:?}",
                    master.as_ref().map(|it| ordinal_at(it.address))
                ));
                proxy.master = master;
            }
        }
        if let Some(ServerRef { address, run_id }) = &proxy.master {
            let ordinal = ordinal_at(*address);
            if self
                .dial_redis(self.proxy_source(me, ordinal), ordinal)
                .is_ok_and(|it| it.run_id == *run_id && it.is_master() && it.handover.is_none())
            {
                self.write(me, proxy.probed_at, ordinal);
                if holds_replies {
                    proxy.held.hold(self.server(ordinal).data.writes.clone());
                }
            }
        }
        self.confirm_replies(me, &mut proxy.held);
        self.proxies[me] = Some(proxy);
    }

    pub fn topology(&mut self, machine: usize) -> Status {
        let now = self.instant();
        self.proxies[machine]
            .as_mut()
            .map(|it| it.judge.select(now, false).describe(true))
            .unwrap_or_default()
    }

    fn probe(&mut self, me: usize, proxy: &mut Proxy) {
        // A proxy that restarts has saved its route.
        let is_new = proxy.listed != self.api.listed && (proxy.listed == 0 || self.reaches_api(me));
        if is_new {
            let endpoints = |component, count| {
                (0..count).map(|it| Endpoint::Address(address(component, it))).collect::<Vec<_>>()
            };
            let sentinels = endpoints(Component::Sentinel, MACHINES);
            proxy.listed = self.api.listed;
            proxy.judge.observations.list(&endpoints(Component::Redis, proxy.listed), &sentinels);
        }
        // It is slow, and seldom changes anything.
        if is_new || self.chance(10) {
            proxy.judge.update_watch_list();
        }
        let (now, observations) = (self.instant(), &mut proxy.judge.observations);
        for at in observations.servers.keys().copied().collect::<Vec<_>>() {
            let ordinal = ordinal_at(at);
            let seen = self
                .dial_redis(self.proxy_source(me, ordinal), ordinal)
                .map(|_| Some(self.server_info(ordinal)));
            observations.record_server(at, probe_result(seen), now);
        }
        for ordinal in 0..MACHINES {
            let seen = self
                .dial_sentinel(self.proxy_source(me, ordinal), ordinal)
                .map(|it| it.watch.as_ref().map(|it| it.view(ordinal, self.now, Endpoint::Address)));
            observations.record_sentinel(address(Component::Sentinel, ordinal), probe_result(seen), now);
        }
    }
}

fn probe_result<T>(seen: RedisResult<Option<T>>) -> ProbeResult<T> {
    match seen {
        Ok(Some(info)) => Ok((info, Duration::ZERO)),
        Ok(None) => Err(RedisError::Unusable(Problem::UnknownMasterName(String::new()))),
        Err(error) => Err(error),
    }
}
