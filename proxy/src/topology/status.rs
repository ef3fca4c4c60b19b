//! Describes the topology for people and scripts. `/status`, `rolecall status` and the metrics all read it, so the
//! serialised names are a public interface.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use rolecall_redis::error::{Problem, RedisError, RedisResult};
use rolecall_redis::info::{MasterLink, Role, ServerInfo};
use rolecall_redis::quorum::is_majority;
use rolecall_redis::run_id::RunId;
use rolecall_redis::sentinel::SentinelView;
use rolecall_redis::write_state::{WriteRefusal, WriteState};
use serde::Serialize;

use super::changes::ChangeLog;
use super::master::NoMasterReason;
use super::observations::{Observations, Observed, is_alive};
use super::selector::RouteSelection;
use super::view::TopologyView;
use crate::routing::{MasterHealth, Routes, ServerRef};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Status {
    /// This is false until the first probes are in.
    pub settled: bool,
    pub master: Option<MasterStatus>,
    /// This says why that server is master, or why none is.
    pub reason: String,
    pub nodes: Vec<ServerStatus>,
    pub sentinels: Vec<SentinelStatus>,
    pub problems: Vec<ProblemStatus>,
    /// The first master found is not a change.
    pub master_changes: u64,
    /// This is how long new clients have had nowhere to go. It is zero while the master serves.
    pub seconds_without_master: f64,
    pub total_seconds_without_master: f64,
    /// Whether a master has served since start.
    pub has_served: bool,
    /// Whether the master takes writes. It is `None` until that has been checked.
    pub writes: Option<WriteState>,
    #[serde(skip)]
    pub change_log: ChangeLog,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct MasterStatus {
    pub address: SocketAddr,
    pub run_id: RunId,
    pub health: MasterHealth,
}

#[derive(Clone, Debug, Serialize)]
pub struct ServerStatus {
    pub address: SocketAddr,
    pub contact: &'static str,
    /// This is `master`, `replica`, `claimant` (it says master but is not), `loading` or `unknown`.
    pub role: &'static str,
    pub serves_reads: bool,
    pub run_id: Option<RunId>,
    pub version: Option<String>,
    pub follows: Option<String>,
    pub link_up: Option<bool>,
    pub offset: Option<u64>,
    pub lag_bytes: Option<u64>,
    pub probe_seconds: Option<f64>,
    #[serde(skip)]
    pub info: Option<ServerInfo>,
}

#[derive(Clone, Debug, Serialize)]
pub struct SentinelStatus {
    pub address: SocketAddr,
    pub contact: &'static str,
    pub names: Option<String>,
    pub probe_seconds: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ProblemStatus {
    pub servers: Vec<String>,
    pub message: String,
}

impl Status {
    pub fn is_serving(&self) -> bool {
        self.master.as_ref().is_some_and(|master| master.health == MasterHealth::Serving)
    }

    pub fn write_refusal(&self) -> Option<WriteRefusal> {
        self.writes?.refusal
    }

    pub fn is_writable(&self) -> bool {
        self.is_serving() && self.write_refusal().is_none()
    }

    pub fn master_info(&self) -> Option<&ServerInfo> {
        self.nodes.iter().find(|server| server.role == "master")?.info.as_ref()
    }

    pub(super) fn is_master_loading(&self) -> bool {
        let mut infos = self.nodes.iter().filter_map(|server| server.info.as_ref());
        self.master
            .as_ref()
            .is_some_and(|master| infos.any(|info| info.run_id == master.run_id && info.loading))
    }

    /// Says why clients wait. `reason` alone would say why a silent server is master.
    pub fn why_not_serving(&self) -> String {
        let Some(MasterStatus { address, health, .. }) = &self.master else { return self.reason.clone() };
        match health {
            _ if self.is_master_loading() => format!("{address} is reloading its data"),
            MasterHealth::Suspect | MasterHealth::Unverified => {
                format!("{address} does not answer, though {}", self.reason)
            }
            MasterHealth::Busy => {
                format!("{address} is busy running a script; stop it with SCRIPT KILL or FUNCTION KILL")
            }
            MasterHealth::Serving | MasterHealth::Unconfirmed => self.reason.clone(),
        }
    }

    /// Whether this proxy is on the side of any partition that can fail over.
    pub fn reaches_sentinel_majority(&self) -> bool {
        is_majority(self.sentinels.iter().filter(|it| it.names.is_some()).count(), self.sentinels.len())
    }

    /// Whether they differ at most in offsets, times and the reason.
    pub(super) fn is_equivalent_to(&self, other: &Self) -> bool {
        let server = |it: &ServerStatus| {
            (it.address, it.contact, it.role, it.serves_reads, it.run_id.clone(), it.link_up)
        };
        let sentinel = |it: &SentinelStatus| (it.address, it.contact, it.names.clone());
        (self.settled, &self.master, &self.problems) == (other.settled, &other.master, &other.problems)
            && self.write_refusal() == other.write_refusal()
            && self.nodes.iter().map(server).eq(other.nodes.iter().map(server))
            && self.sentinels.iter().map(sentinel).eq(other.sentinels.iter().map(sentinel))
    }
}

impl RouteSelection<'_> {
    /// Fills in what the present shows. The status log adds the fields that depend on the past.
    pub fn describe(&self, managed: bool) -> Status {
        let Self { view, choice, routes } = self;
        let master = choice.as_ref().ok().map(|(server, _)| server.info);
        let Observations { servers, sentinels, .. } = view.observations;
        let describe_master =
            |(ServerRef { address, run_id }, health)| MasterStatus { address, run_id, health };
        Status {
            settled: !matches!(choice, Err(NoMasterReason::Starting)),
            master: routes.master.clone().map(describe_master),
            reason: choice.as_ref().map_or_else(ToString::to_string, |(_, reason)| reason.to_string()),
            nodes: servers.iter().map(|(address, seen)| server(*address, seen, master, routes)).collect(),
            sentinels: sentinels.iter().map(|(address, seen)| sentinel(*address, seen)).collect(),
            problems: problems(view, managed),
            writes: master.and_then(|master| master.usage.writes),
            ..Status::default()
        }
    }
}

fn server(
    address: SocketAddr,
    seen: &Observed<ServerInfo>,
    master: Option<&ServerInfo>,
    routes: &Routes,
) -> ServerStatus {
    let is_master = seen.info().zip(master).is_some_and(|(info, master)| info.run_id == master.run_id);
    let info = seen.info().filter(|_| is_alive(&seen.contact) || is_master);
    let role = match info {
        None => "unknown",
        Some(_) if is_master => "master",
        Some(ServerInfo { loading: true, .. }) => "loading",
        Some(ServerInfo { role: Role::Master, .. }) => "claimant",
        Some(_) => "replica",
    };
    ServerStatus {
        address,
        contact: contact(&seen.contact),
        role,
        serves_reads: routes.readers.iter().any(|reader| reader.address == address),
        run_id: info.map(|info| info.run_id.clone()),
        version: info.map(|info| info.version.clone()),
        follows: info.and_then(|info| match &info.role {
            Role::Replica { of, .. } => of.as_ref().map(ToString::to_string),
            Role::Master => None,
        }),
        link_up: info.and_then(ServerInfo::link).map(|link| link == MasterLink::Up),
        offset: info.map(|info| info.history.offset),
        lag_bytes: (info.zip(master).filter(|(info, master)| info.follows(master)))
            .map(|(info, master)| master.history.offset.saturating_sub(info.history.offset)),
        probe_seconds: seen.current().map(|answer| answer.latency.as_secs_f64()),
        info: info.cloned(),
    }
}

fn sentinel(address: SocketAddr, seen: &Observed<SentinelView>) -> SentinelStatus {
    SentinelStatus {
        address,
        contact: contact(&seen.contact),
        names: seen.current().map(|answer| answer.info.master.to_string()),
        probe_seconds: seen.current().map(|answer| answer.latency.as_secs_f64()),
    }
}

fn contact(contact: &RedisResult<()>) -> &'static str {
    match contact {
        Ok(()) => "up",
        Err(RedisError::Busy) => "busy",
        Err(RedisError::Closed) => "connecting",
        Err(RedisError::Silent) => "silent",
        Err(RedisError::Refused) => "refused",
        Err(_) => "unusable",
    }
}

/// Returns one entry for each cause, however many servers share it.
fn problems(view: &TopologyView<'_>, managed: bool) -> Vec<ProblemStatus> {
    let observations = view.observations;
    let mut servers = BTreeMap::<String, Vec<String>>::new();
    for (address, contact) in observations.contacts() {
        let message = match contact {
            // A managed Sentinel starts that way, and the controller is about to mend it.
            Err(RedisError::Unusable(Problem::UnknownMasterName(_))) if managed => continue,
            Err(RedisError::Unusable(problem)) if managed => problem.cause(),
            Err(RedisError::Unusable(problem)) => problem.to_string(),
            _ => continue,
        };
        servers.entry(message).or_default().push(address.to_string());
    }
    for (name, lookup) in &observations.lookups {
        if let Some(error) = &lookup.error {
            let kept = if lookup.addresses.is_empty() { "" } else { ". Its last addresses stay in use" };
            let message = format!("the name does not resolve ({error}); check its spelling and DNS{kept}");
            servers.entry(message).or_default().push(name.to_string());
        }
    }
    servers.into_iter().map(|(message, servers)| ProblemStatus { servers, message }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_master_is_said_to_be_silent() {
        let why = |health| {
            let master = MasterStatus { address: ([10, 0, 0, 1], 6379).into(), run_id: "a".into(), health };
            Status { master: Some(master), reason: "it is named".into(), ..Status::default() }
                .why_not_serving()
        };
        assert_eq!(why(MasterHealth::Suspect), "10.0.0.1:6379 does not answer, though it is named");
        assert_eq!(why(MasterHealth::Unconfirmed), "it is named");
    }
}
