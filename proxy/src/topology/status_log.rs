//! Logs each change of the status once, and keeps the totals that depend on the past, such as time without a master.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

use rolecall_redis::run_id::RunId;
use rolecall_redis::write_state::WriteRefusal;
use tracing::{error, info, warn};

use super::changes::{Change, ChangeLog};
use super::{MasterStatus, Status};
use crate::routing::MasterHealth;

#[derive(Default)]
pub struct StatusLog {
    master: Option<MasterStatus>,
    /// This is the latest master, even if it has been deposed since.
    last_master: Option<(RunId, SocketAddr)>,
    no_master: String,
    /// This holds the problem that was last logged for each server, until that server answers properly.
    problems: BTreeMap<String, String>,
    unreachable: BTreeSet<SocketAddr>,
    changes: u64,
    outage_since: Option<Instant>,
    past_outages: Duration,
    has_served: bool,
    write_refusal: Option<WriteRefusal>,
    change_log: ChangeLog,
}

impl StatusLog {
    pub fn new(now: Instant) -> Self {
        Self { outage_since: Some(now), ..Self::default() }
    }

    /// Every switchover passes through a moment with no master, and that is no cause for a warning.
    pub fn record(&mut self, status: &mut Status, now: Instant, in_switchover: bool) {
        if status.settled {
            self.log_problems(status);
            self.log_contacts(status);
            self.log_writes(status);
            if status.master.is_some() || !in_switchover {
                self.log_master(status, now);
            }
        }
        if status.is_serving() {
            self.has_served = true;
            self.past_outages += self.outage(now);
            self.outage_since = None;
        } else {
            self.outage_since.get_or_insert(now);
        }
        let change = self.change_log.record(status, SystemTime::now(), in_switchover);
        if let Some(Change { from, to, .. }) = change.filter(Change::has_lost_data) {
            error!(
                master = %to.address,
                keys = to.info.keys,
                keys_before = from.info.keys,
                "data was lost: the master started without most of its keys, and its replicas copy it; restore a backup"
            );
        }
        status.change_log = self.change_log.clone();
        let outage = self.outage(now);
        status.master_changes = self.changes;
        status.has_served = self.has_served;
        status.seconds_without_master = outage.as_secs_f64();
        status.total_seconds_without_master = (self.past_outages + outage).as_secs_f64();
    }

    fn outage(&self, now: Instant) -> Duration {
        self.outage_since.map_or(Duration::ZERO, |since| now - since)
    }

    fn log_master(&mut self, status: &Status, now: Instant) {
        use MasterHealth::{Busy, Serving, Suspect, Unconfirmed, Unverified};
        let reason = status.reason.as_str();
        let outage_ms = self.outage(now).as_millis() as u64;
        let before = std::mem::replace(&mut self.master, status.master.clone());
        let Some(master) = &status.master else {
            if before.is_some() || self.no_master != reason {
                warn!(reason, "no master; clients are held");
                self.no_master = reason.into();
            }
            return;
        };
        let address = master.address;
        let last = self.last_master.replace((master.run_id.clone(), address));
        match (last, before.map(|before| before.health), master.health) {
            (None, ..) => info!(master = %address, reason, "master found"),
            (Some((run_id, previous)), ..) if run_id != master.run_id => {
                self.changes += 1;
                info!(master = %address, %previous, reason, outage_ms, "master changed");
            }
            (_, None | Some(Suspect | Unconfirmed | Busy), Serving | Unverified) => {
                info!(master = %address, reason, outage_ms, "master is back");
            }
            (_, Some(Serving | Unverified), Suspect) => {
                let state = if status.is_master_loading() { "reloading its data" } else { "silent" };
                warn!(master = %address, "master is {state}; new commands are held");
            }
            (_, before, Unconfirmed) if before != Some(Unconfirmed) => {
                warn!(master = %address, reason, "master is unconfirmed; commands are held");
            }
            (_, before, Busy) if before != Some(Busy) => {
                warn!(master = %address, "master is busy running a script; commands but SCRIPT KILL are held");
            }
            _ => {}
        }
    }

    fn log_writes(&mut self, status: &Status) {
        let Some(writes) = status.writes.filter(|it| it.refusal != self.write_refusal) else { return };
        self.write_refusal = writes.refusal;
        match writes.refusal {
            Some(refusal) => warn!("{refusal}"),
            None => info!("master takes writes again"),
        }
    }

    fn log_problems(&mut self, status: &Status) {
        let contacts = contacts(status);
        // A server that is retried passes through other states, and that must not repeat the message.
        self.problems.retain(|server, _| {
            status.problems.iter().any(|problem| problem.servers.contains(server))
                || contacts
                    .iter()
                    .any(|(address, contact)| *contact != "up" && address.to_string() == *server)
        });
        for problem in &status.problems {
            let mut servers = problem.servers.clone();
            servers.retain(|server| {
                self.problems.insert(server.clone(), problem.message.clone()).as_ref()
                    != Some(&problem.message)
            });
            if !servers.is_empty() {
                error!("cannot use {}: {}", servers.join(", "), problem.message);
            }
        }
    }

    fn log_contacts(&mut self, status: &Status) {
        let contacts = contacts(status);
        self.unreachable.retain(|server| contacts.iter().any(|(address, _)| address == server));
        for (server, contact) in contacts {
            match contact {
                "silent" | "refused" if self.unreachable.insert(server) => {
                    warn!(%server, contact, "server does not answer")
                }
                "up" if self.unreachable.remove(&server) => info!(%server, "server answers again"),
                _ => {}
            }
        }
    }
}

fn contacts(status: &Status) -> Vec<(SocketAddr, &'static str)> {
    let nodes = status.nodes.iter().map(|server| (server.address, server.contact));
    nodes.chain(status.sentinels.iter().map(|sentinel| (sentinel.address, sentinel.contact))).collect()
}
