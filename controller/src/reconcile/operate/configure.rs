//! Gives each server its settings once, and again when they change.
//!
//! It also grants the internal users their rights, so the pods of an earlier release need no restart to get a new one.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rolecall_api::names::Component;
use rolecall_api::stored::membership::{Membership, REBOOT_PERIOD, Setting};
use rolecall_api::stored::users::Users;
use rolecall_redis::error::RedisResult;
use rolecall_redis::info::ServerInfo;
use rolecall_servers::settings::{ResyncBackoff, ServerAdmin, SettingRefusal};
use rolecall_servers::{snapshot, switchover};
use tracing::warn;

use super::users::UserUpdates;
use crate::plan::outcomes::RefusedSettings;
use crate::plan::recovery::RecoveryStep;
use crate::plan::settings;
use crate::reconcile::PassContext;

/// A pod that repairs its own replica has begun by then. If both did it, the master would fork twice.
const OWN_REPAIR_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct ConfigureStage {
    user_updates: UserUpdates,
    /// The key is the server's ordinal.
    resyncs: BTreeMap<usize, ResyncBackoff>,
    /// The key is the server's ordinal.
    unrepaired_since: BTreeMap<usize, Instant>,
    /// By ordinal, this holds the name of FAILOVER that each Sentinel was given.
    failover_names: BTreeMap<usize, String>,
    /// The key is the server's run id.
    redis: BTreeMap<String, (GivenSettings, Vec<SettingRefusal>)>,
    /// By ordinal, this holds the master's address and the period that each Sentinel was given, and its error.
    sentinels: BTreeMap<usize, ((SocketAddr, u64), Option<String>)>,
}

#[derive(PartialEq)]
struct GivenSettings {
    settings: Vec<Setting>,
    withheld: Option<SettingRefusal>,
    announced: IpAddr,
    priority: Option<u32>,
}

impl ConfigureStage {
    /// A Sentinel loses its settings in a reset, even in one that seemed to fail.
    pub(super) fn note_reset(&mut self, step: &RecoveryStep) {
        if let RecoveryStep::Reset { sentinel, .. } = step {
            self.sentinels.remove(sentinel);
        }
        if let RecoveryStep::Reset { sentinel, .. } | RecoveryStep::Monitor { sentinel, .. } = step {
            self.failover_names.remove(sentinel);
        }
    }

    /// Without a master no setting is changed, since how each server started is evidence for the choice of one.
    pub(super) async fn update(&mut self, cx: &PassContext<'_>, master: Option<usize>) -> RefusedSettings {
        let PassContext { key, membership, users, snapshot, .. } = *cx;
        self.resync_incomplete_replicas(cx).await;
        let user = self
            .user_updates
            .update(key, &membership.addresses(Component::Redis), users, snapshot, Instant::now())
            .await;
        let (mut earlier, mut redis) = (std::mem::take(&mut self.redis), vec![None; snapshot.servers.len()]);
        for (ordinal, info) in snapshot.answering().filter(|(_, info)| !info.loading) {
            let run_id = info.run_id.to_string();
            let mut done = earlier.remove(&run_id);
            if let Some((settings, withheld)) = settings::of_server(cx.input, master, ordinal) {
                let server = ServerAdmin { address: cx.address(Component::Redis, ordinal), users };
                let priority = wrong_priority(membership, info);
                let given = GivenSettings { settings, withheld, announced: server.address.ip(), priority };
                if done.as_ref().is_none_or(|(before, _)| *before != given) {
                    done = configure(server, &given).await.ok().map(|refusals| (given, refusals));
                }
            }
            redis[ordinal] = done
                .as_ref()
                .map(|(given, refusals)| refusals.iter().chain(&given.withheld).cloned().collect());
            self.redis.extend(done.map(|done| (run_id, done)));
        }
        self.tell_sentinels_the_failover_name(cx).await;
        RefusedSettings { redis, user, sentinel: self.update_sentinels(cx).await }
    }

    /// A pod repairs its own replica, unless its agent is older than this controller. That one keeps the
    /// replica promotable for as long as its link is up, so only a full sync can bar it.
    async fn resync_incomplete_replicas(&mut self, cx: &PassContext<'_>) {
        let (earlier, now) = (std::mem::take(&mut self.unrepaired_since), Instant::now());
        for (ordinal, _) in cx.snapshot.answering().filter(|(_, info)| is_unrepaired(info)) {
            let since = earlier.get(&ordinal).copied().unwrap_or(now);
            self.unrepaired_since.insert(ordinal, since);
            if now >= since + OWN_REPAIR_TIME && self.resyncs.entry(ordinal).or_default().try_begin(now) {
                let address = cx.address(Component::Redis, ordinal);
                let failure =
                    resync(ServerAdmin { address, users: cx.users }).await.err().map(|it| it.to_string());
                let pod = cx.key.redis_pod(ordinal);
                warn!(
                    pod,
                    failure, "this replica has skipped commands of its master, so it must sync afresh"
                );
            }
        }
    }

    /// The Sentinel of Valkey 9.0.0 sends FAILOVER ABORT in the transaction that changes a role, so with the wrong
    /// name every failover fails. Other versions are not told, since the name may be a secret.
    async fn tell_sentinels_the_failover_name(&mut self, cx: &PassContext<'_>) {
        if !cx.snapshot.answering().any(|(_, info)| info.version == "valkey 9.0.0") {
            return;
        }
        let name = switchover::command(cx.membership, cx.users);
        for (ordinal, _) in cx.snapshot.views_by_ordinal() {
            let address = cx.address(Component::Sentinel, ordinal);
            if self.failover_names.get(&ordinal) != Some(&name)
                && set_failover_name(address, cx.membership, cx.users).await.is_ok()
            {
                self.failover_names.insert(ordinal, name.clone());
            }
        }
    }

    /// Sends the one setting that cannot be compared with what Sentinel reports.
    async fn update_sentinels(&mut self, cx: &PassContext<'_>) -> Option<String> {
        let (mut earlier, wanted) =
            (std::mem::take(&mut self.sentinels), cx.membership.sentinel_settings.get(REBOOT_PERIOD));
        for (ordinal, view) in cx.snapshot.views_by_ordinal() {
            let given = (view.master, wanted.copied().unwrap_or_default());
            let error = match earlier.remove(&ordinal) {
                Some((before, error)) if before == given => error,
                _ => {
                    let set =
                        ["SENTINEL", "SET", &cx.membership.master_name, REBOOT_PERIOD, &given.1.to_string()];
                    match cx.send(Component::Sentinel, ordinal, &[&set]).await {
                        Ok(_) => None,
                        Err(error) if !error.is_transient() => Some(error.to_string()),
                        Err(_) => continue,
                    }
                }
            };
            self.sentinels.insert(ordinal, (given, error));
        }
        wanted.and(self.sentinels.values().find_map(|(_, error)| error.clone()))
    }
}

fn is_unrepaired(info: &ServerInfo) -> bool {
    info.has_replication_errors && info.priority > 0 && info.hears_a_master()
}

async fn resync(server: ServerAdmin<'_>) -> RedisResult<()> {
    server.grant_rights().await?;
    // The snapshot can be seconds old, and the replica may have been repaired or promoted since.
    let info = server.info().await?;
    if is_unrepaired(&info) {
        server.resync(&info).await?;
    }
    Ok(())
}

async fn set_failover_name(sentinel: SocketAddr, membership: &Membership, users: &Users) -> RedisResult<()> {
    let name = switchover::command(membership, users);
    // Sentinel tells its subscribers each value that is set.
    let hide: &[&str] = if name == "FAILOVER" { &["PING"] } else { &["CLIENT", "KILL", "TYPE", "pubsub"] };
    let set = ["SENTINEL", "SET", &membership.master_name, "rename-command", "FAILOVER", &name];
    snapshot::command(sentinel, Component::Sentinel, users, &[hide, &set]).await.map(drop)
}

/// Only the pod itself takes its priority from 0, or to it.
fn wrong_priority(membership: &Membership, info: &ServerInfo) -> Option<u32> {
    Some(membership.replica_priority).filter(|wanted| ![0, u64::from(*wanted)].contains(&info.priority))
}

async fn configure(server: ServerAdmin<'_>, given: &GivenSettings) -> RedisResult<Vec<SettingRefusal>> {
    if let Some(priority) = given.priority {
        server.set("replica-priority", &priority.to_string()).await?;
    }
    server.grant_rights().await?;
    server.set("replica-announce-ip", &given.announced.to_string()).await?;
    server.configure(&given.settings).await
}

#[cfg(test)]
mod real_server_tests {
    use rolecall_api::stored::users::User;
    use rolecall_sandbox::{Server, ServerOptions, wait_for};

    use super::*;

    #[tokio::test]
    async fn a_replica_of_an_earlier_agent_that_skipped_a_command_is_barred_and_syncs_afresh() {
        let (users, master) = (Users::generate().unwrap(), Server::start(ServerOptions::default()).unwrap());
        let (admin, password) = (User::Admin.name(), users.password_rule(User::Admin));
        let user = format!("user {admin} on {password} +info +config|get +config|set +acl|setuser");
        let config = format!("{user}\nrename-command sadd \"\"\n{}", master.replicaof());
        let replica = Server::start(ServerOptions { config, ..Default::default() }).unwrap();
        let wait_until =
            |name, value| wait_for(name, || (replica.info(name).ok()? == value).then_some(())).unwrap();
        wait_until("master_link_status", "up");
        master.run(&["SADD", "k", "x"]).unwrap();
        wait_until("unexpected_error_replies", "1");

        resync(super::ServerAdmin { address: replica.address, users: &users }).await.unwrap();
        wait_until("master_link_status", "up");
        assert_eq!(replica.run(&["SCARD", "k"]).unwrap(), "1");
        let info = snapshot::ask_server(replica.address, &users).await.unwrap();
        assert!(info.is_in_sync() && info.priority == 0, "only the pod raises the priority again");
    }

    #[tokio::test]
    async fn a_sentinel_learns_the_name_of_failover_and_forgets_it_again() {
        let (users, master) = (Users::generate().unwrap(), Server::start(ServerOptions::default()).unwrap());
        let (admin, password) = (User::SentinelAdmin.name(), users.password_rule(User::SentinelAdmin));
        let (ip, port) = (master.address.ip(), master.address.port());
        let config = format!("user {admin} on {password} +@all\nsentinel monitor mymaster {ip} {port} 1\n");
        let sentinel = Server::start(ServerOptions { sentinel: true, config, ..Default::default() }).unwrap();
        let renamed =
            Membership { renames: [("failover".into(), "yield".into())].into(), ..Membership::example(1) };
        for (membership, is_renamed) in [(renamed, true), (Membership::example(1), false)] {
            set_failover_name(sentinel.address, &membership, &users).await.unwrap();
            assert_eq!(sentinel.config().contains("rename-command mymaster FAILOVER yield"), is_renamed);
        }
    }
}
