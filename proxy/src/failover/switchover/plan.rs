//! Decides whether a switchover may begin, and which replica is its target.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::SocketAddr;

use rolecall_redis::client::InspectedServer;
use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::info::{MasterLink, Role};
use rolecall_redis::quorum::is_majority;
use rolecall_redis::run_id::RunId;
use rolecall_redis::sentinel::SentinelView;

pub const SKIPPED_COMMANDS: &str = "it has failed to run commands from the master and may lack keys; \
    its log names them, and it needs a full sync and CONFIG RESETSTAT";

/// A plan has all that anyone needs to finish the switchover or to undo it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SwitchoverPlan {
    pub id: u64,
    pub from: RunId,
    pub to: RunId,
    /// This is the master's replication id at the start.
    pub history: String,
    /// Replicas reach the two servers at these endpoints.
    pub from_endpoint: Endpoint,
    pub to_endpoint: Endpoint,
    pub to_for_sentinels: Endpoint,
    /// This is one above the Sentinels' own epoch, so that a late announcement cannot undo a later failover.
    pub epoch: Option<u64>,
    pub has_lone_sentinel: bool,
    /// Whether the target's `maxclients` lets it take every connection that the master has.
    pub has_room: bool,
}

/// The connections that a target would have as master, and its limit.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionCapacity {
    pub needed: u64,
    pub max_clients: u64,
}

impl ConnectionCapacity {
    /// Returns an explanation if the limit is too low. `unconnected` clients have no connection of their own yet.
    pub fn shortage(self, target: SocketAddr, unconnected: u64) -> Option<String> {
        let (needed, limit) = (self.needed + unconnected, self.max_clients);
        let why = match unconnected {
            0 => String::new(),
            count => format!(", with the {count} clients that share a connection now or have none"),
        };
        let demand = format!("{target} would need {needed} connections{why}");
        (needed > limit).then(|| format!("{demand}, but its maxclients is {limit}; raise that"))
    }

    fn is_enough(self) -> bool {
        self.needed <= self.max_clients
    }
}

pub struct PlanInputs<'a> {
    pub master: &'a InspectedServer,
    /// The other servers were inspected after the master, and were given time to reach its offset.
    pub others: &'a [(SocketAddr, RedisResult<InspectedServer>)],
    pub sentinels: &'a [RedisResult<SentinelView>],
    /// These are the addresses of the DNS names that replicas announce.
    pub addresses: &'a BTreeMap<Endpoint, Vec<SocketAddr>>,
}

/// Returns the plan and its target. An error is a sentence for the user.
pub fn make<'a>(
    id: u64,
    inputs: &PlanInputs<'a>,
    wanted: Option<SocketAddr>,
) -> Result<(SwitchoverPlan, &'a InspectedServer), String> {
    let master = inputs.master;
    if master.info.is_handing_over {
        return Err("a FAILOVER command is under way; wait, or if it is stuck run FAILOVER ABORT".into());
    }
    if !master.info.claims_master() {
        return Err("the master has just changed; try again".into());
    }
    let (mut fit, mut unfit) = (Vec::new(), Vec::new());
    for (address, seen) in inputs.others.iter().filter(|(address, _)| wanted.is_none_or(|it| it == *address))
    {
        let seen = seen.as_ref().map_err(RedisError::to_string);
        match seen.and_then(|server| Ok((server, inputs.check_target(server)?))) {
            Ok(candidate) => fit.push(candidate),
            Err(why) => unfit.push(format!("{address}: {why}")),
        }
    }
    let rank = |server: &InspectedServer| {
        (!inputs.capacity_of(server).is_enough(), server.info.priority, Reverse(server.info.history.offset))
    };
    let best = fit.into_iter().min_by_key(|(server, _)| rank(server));
    let (target, (from_endpoint, to_endpoint)) = best.ok_or_else(|| match unfit.is_empty() {
        true => "the master has no replica that is known here; add one".to_owned(),
        false => format!("no replica is fit to take over ({})", unfit.join("; ")),
    })?;
    let mut known = inputs.views().flat_map(|view| &view.replicas);
    let plan = SwitchoverPlan {
        id,
        from: master.info.run_id.clone(),
        to: target.info.run_id.clone(),
        history: master.info.history.id.clone(),
        to_for_sentinels: known.find(|it| target.is(it)).map_or(to_endpoint, |it| &it.address).clone(),
        epoch: inputs.next_epoch(from_endpoint)?,
        has_lone_sentinel: !inputs.sentinels.is_empty()
            && inputs.views().all(|view| view.known_peer().is_none()),
        has_room: inputs.capacity_of(target).is_enough(),
        from_endpoint: from_endpoint.clone(),
        to_endpoint: to_endpoint.clone(),
    };
    Ok((plan, target))
}

impl<'a> PlanInputs<'a> {
    pub fn capacity_of(&self, target: &InspectedServer) -> ConnectionCapacity {
        // Each Sentinel has two connections to the master that do not move, and so has the driver.
        let staying = 2 * (self.views().count() as u64 + 1);
        let needed =
            target.info.usage.connections + self.master.info.usage.connections.saturating_sub(staying);
        ConnectionCapacity { needed, max_clients: target.info.usage.max_clients.unwrap_or(u64::MAX) }
    }

    fn views(&self) -> impl Iterator<Item = &'a SentinelView> + use<'a> {
        self.sentinels.iter().flatten()
    }

    /// Returns the endpoint at which a fit replica reaches the master, and the one at which the master would reach
    /// it. An error says why the replica is not fit.
    fn check_target(&self, server: &'a InspectedServer) -> Result<(&'a Endpoint, &'a Endpoint), String> {
        let (info, master) = (&server.info, &self.master.info);
        let behind = master.history.offset.saturating_sub(info.history.offset);
        Err(match &info.role {
            _ if info.loading => "it is loading its data".into(),
            Role::Master => "it says that it is a master".into(),
            Role::Replica { link: MasterLink::Lost | MasterLink::NeverUp, .. } => {
                "its link to the master is down".into()
            }
            _ if !info.follows(master) => "it follows another master".into(),
            _ if info.has_replication_errors => SKIPPED_COMMANDS.into(),
            _ if server.info.priority == 0 => "its replica-priority is 0".into(),
            _ if behind > 0 => format!("it stays {behind} bytes or more behind"),
            // That master drops its replicas as it steps down, so the two call each other at once.
            // Each takes the other's session ticket for a reply, and blocks on the rest for 5 s. That
            // happens in about one switchover in five.
            _ if master.version.starts_with("redis 6.") && self.master.has_tls_1_3 && server.has_tls_1_3 => {
                "Redis 6 can freeze when it hands over with TLS 1.3; set tls-protocols TLSv1.2 on the master"
                    .into()
            }
            Role::Replica { of, .. } => match of.as_ref().zip(self.as_announced(server)) {
                Some(endpoints) => return Ok(endpoints),
                None => "the master does not list it as online; if this lasts, check its replica-announce-ip"
                    .into(),
            },
        })
    }

    fn as_announced(&self, server: &InspectedServer) -> Option<&'a Endpoint> {
        let listed = || self.master.info.online_replicas();
        let is_there = |endpoint: &&Endpoint| {
            let mut known = self.views().flat_map(|view| &view.replicas);
            **endpoint == Endpoint::Address(server.address)
                || self.addresses.get(endpoint).is_some_and(|all| all.contains(&server.address))
                || known.any(|member| member.address == **endpoint && server.is(member))
        };
        // Behind NAT or on two networks only the port is the same, and it must tell them all apart.
        let port = server.address.port();
        let is_only_one = listed().filter(|it| it.port() == port).count() == 1
            && self.others.iter().filter(|(address, _)| address.port() == port).count() == 1
            && self.master.address.port() != port;
        listed().find(is_there).or_else(|| listed().find(|it| is_only_one && it.port() == port))
    }

    fn next_epoch(&self, master_endpoint: &Endpoint) -> Result<Option<u64>, String> {
        let (answering, all) = (self.views().count(), self.sentinels.len());
        if let Some(error) = self.sentinels.iter().find_map(|seen| seen.as_ref().err())
            && !is_majority(answering, all)
        {
            return Err(format!("only {answering} of the {all} Sentinels can be used (of one: {error})"));
        }
        let agrees =
            |view: &SentinelView| self.master.is(&view.recorded) || view.recorded.address == *master_endpoint;
        if self.views().any(|view| view.doubts_master() || !agrees(view)) {
            return Err("a Sentinel is failing over, or doubts the master; try again when they agree".into());
        }
        Ok(self.views().map(|view| view.epoch + 1).max())
    }
}

#[cfg(test)]
pub(super) mod tests {

    use rolecall_redis::info::{ConnectedReplica, History, ServerInfo, ServerUsage};

    use super::*;

    pub fn at(host: u8) -> SocketAddr {
        ([10, 0, 0, host], 6379).into()
    }

    /// Server 0 is the master of history "h", and the others follow it.
    pub fn server(host: u8) -> InspectedServer {
        let replica = Role::Replica { of: Some(Endpoint::Address(at(0))), link: MasterLink::Up };
        let info = ServerInfo {
            run_id: host.to_string().as_str().into(),
            role: if host == 0 { Role::Master } else { replica },
            history: History { id: "h".into(), offset: 50 },
            was_replica: host != 0,
            priority: 100,
            replicas: [1, 2]
                .map(|it| ConnectedReplica { endpoint: Endpoint::Address(at(it)), is_online: true })
                .into(),
            usage: Box::new(ServerUsage {
                connections: 10,
                max_clients: Some(100),
                ..ServerUsage::default()
            }),
            ..ServerInfo::default()
        };
        InspectedServer { address: at(host), has_tls_1_3: false, info }
    }

    fn with_priority(host: u8, priority: u64) -> InspectedServer {
        InspectedServer { info: ServerInfo { priority, ..server(host).info }, ..server(host) }
    }

    fn view(names: u8, epoch: u64) -> RedisResult<SentinelView> {
        Ok(SentinelView::of(Endpoint::Address(at(names)), epoch))
    }

    pub fn planned(
        replicas: [InspectedServer; 2],
        sentinels: &[RedisResult<SentinelView>],
    ) -> Result<SwitchoverPlan, String> {
        let others = &replicas.map(|server| (server.address, Ok(server)));
        let inputs = PlanInputs { master: &server(0), others, sentinels, addresses: &BTreeMap::new() };
        make(7, &inputs, None).map(|(plan, _)| plan)
    }

    #[test]
    fn priority_decides_among_the_fit_and_each_unfit_one_has_its_reason() {
        assert_eq!(planned([server(1), with_priority(2, 5)], &[]).unwrap().to, "2".into());
        type Spoil = fn(&mut InspectedServer);
        let spoilers: [(Spoil, &str); 7] = [
            (|server| server.info.has_replication_errors = true, "may lack keys"),
            (|server| server.info.priority = 0, "priority is 0"),
            (|server| server.info.loading = true, "loading"),
            (|server| server.info.history.offset = 40, "10 bytes or more behind"),
            (|server| server.info.history.id = "other".into(), "another master"),
            (|server| server.info.role = Role::Replica { of: None, link: MasterLink::Lost }, "link"),
            (|server| server.address = at(9), "does not list it"),
        ];
        for (spoil, reason) in spoilers {
            let mut best = with_priority(2, 5);
            spoil(&mut best);
            assert_eq!(planned([server(1), best.clone()], &[]).unwrap().to, "1".into(), "{reason}");
            let refusal = planned([with_priority(1, 0), best], &[]).unwrap_err();
            assert!(refusal.contains(reason), "{refusal}");
        }
    }

    #[test]
    fn a_majority_of_sentinels_must_answer_and_none_may_disagree() {
        let epoch = |sentinels: &[_]| planned([server(1), server(2)], sentinels).map(|plan| plan.epoch);
        assert_eq!(epoch(&[]), Ok(None));
        assert_eq!(epoch(&[view(0, 3), view(0, 4), Err(RedisError::Silent)]), Ok(Some(5)));
        assert!(
            epoch(&[view(0, 3), Err(RedisError::Silent), Err(RedisError::Refused)])
                .unwrap_err()
                .contains("1 of the 3")
        );
        assert!(epoch(&[view(0, 3), view(0, 3), view(2, 4)]).is_err());
        assert!(epoch(&[view(0, 3).map(|view| SentinelView { failing_over: true, ..view })]).is_err());
    }
}
