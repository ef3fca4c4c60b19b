//! Gives each server its clients' users once, and again when they change.
//!
//! The master comes last, so that a password that it takes also works on its successor.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use itertools::Itertools;
use rolecall_api::names::Key;
use rolecall_api::stored::accounts::Accounts;
use rolecall_api::stored::users::Users;
use rolecall_servers::settings::ServerAdmin;
use rolecall_servers::snapshot::TopologySnapshot;
use tracing::warn;

/// A replica that keeps failing must not keep a leaked password alive on the master, nor a new one out.
const REPLICA_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct UserUpdates {
    /// By run id, this holds what each server was given and what it refused.
    servers: BTreeMap<String, (Accounts, Option<String>)>,
    /// By ordinal, this holds what each server was last given. It covers those that miss a snapshot.
    last_given: BTreeMap<usize, Accounts>,
    /// The master has waited for a replica since then.
    waiting_since: Option<Instant>,
}

impl UserUpdates {
    /// Returns a refusal, if there is one. The addresses are those of the Redis pods, by ordinal.
    pub(super) async fn update(
        &mut self,
        key: &Key,
        addresses: &[SocketAddr],
        users: &Users,
        snapshot: &TopologySnapshot,
        now: Instant,
    ) -> Option<String> {
        let (mut earlier, accounts) = (std::mem::take(&mut self.servers), &users.accounts);
        let waiting_since = self.waiting_since.take();
        let servers = snapshot.answering().sorted_by_key(|(_, info)| info.claims_master());
        let mut lagging = (0..snapshot.servers.len()).find(|ordinal| {
            snapshot.server(*ordinal).is_none()
                && self.last_given.get(ordinal) != Some(accounts)
                && snapshot.views().any(|view| view.could_promote(addresses[*ordinal]))
        });
        for (ordinal, info) in servers {
            let (run_id, pod) = (info.run_id.to_string(), key.redis_pod(ordinal));
            let before = earlier.remove(&run_id);
            if before.as_ref().is_none_or(|(given, _)| given != accounts) {
                let waits_for = lagging.filter(|_| info.claims_master());
                let is_held = waits_for.is_some()
                    && now < *self.waiting_since.insert(waiting_since.unwrap_or(now)) + REPLICA_TIMEOUT;
                if !is_held {
                    let Ok(refusal) =
                        ServerAdmin { address: addresses[ordinal], users }.admit(accounts).await
                    else {
                        // It may have taken a part of them, so what it had before is forgotten.
                        self.last_given.remove(&ordinal);
                        lagging = lagging.or(Some(ordinal));
                        continue;
                    };
                    if let Some(replica) = waits_for.map(|it| key.redis_pod(it)) {
                        warn!("{pod} has the new users and passwords, although {replica} has not taken them");
                    }
                    let refusal = refusal.map(|(user, error)| {
                        format!("{pod} refuses the user {user} ({error}); correct its rules")
                    });
                    self.last_given.insert(ordinal, accounts.clone());
                    self.servers.insert(run_id, (accounts.clone(), refusal));
                    continue;
                }
            }
            self.servers.extend(before.map(|before| (run_id, before)));
        }
        self.servers.values().filter_map(|(_, refusal)| refusal.clone()).min()
    }
}

#[cfg(test)]
mod real_server_tests {
    use rolecall_api::digest::sha256;
    use rolecall_api::stored::accounts::Account;
    use rolecall_api::stored::users::User;
    use rolecall_redis::error::RedisError;
    use rolecall_redis::sentinel::SentinelEntry;
    use rolecall_sandbox::{Client, ServerOptions};
    use rolecall_servers::snapshot;
    use rolecall_servers::snapshot::{ManagedView, SentinelState};

    use super::*;

    #[tokio::test]
    async fn the_master_takes_a_password_only_after_its_replica_or_after_the_timeout() {
        let (users, admin) = (Users::generate().unwrap(), User::Admin.name());
        let config = format!("user {admin} on {} +@all\n", users.password_rule(User::Admin));
        let start =
            |config| rolecall_sandbox::Server::start(ServerOptions { config, ..Default::default() }).unwrap();
        let master = start(config.clone());
        let replica = start(config + &master.replicaof());
        let addresses = [master.address, replica.address];
        let servers = vec![
            snapshot::ask_server(addresses[0], &users).await,
            snapshot::ask_server(addresses[1], &users).await,
        ];
        let view = ManagedView {
            replicas: vec![SentinelEntry { promotable: true, ..SentinelEntry::at(replica.address) }],
            ..ManagedView::of(master.address, 1)
        };
        let whole = TopologySnapshot {
            servers,
            sentinels: vec![Ok(SentinelState { view: Some(view), other_names: Vec::new() })],
        };
        let mut missed = whole.clone();
        missed.servers[1] = Err(RedisError::Silent);

        let (mut updates, started) = (UserUpdates::default(), Instant::now());
        let mut who_takes = async |password: &str, snapshot: &TopologySnapshot, seconds| {
            let named = [("app".into(), Account { hash: sha256(password), ..Account::default() })].into();
            let users = users.with(Accounts { named, ..Accounts::default() }, None);
            updates
                .update(&Key::example(), &addresses, &users, snapshot, started + Duration::from_secs(seconds))
                .await;
            addresses.map(|address| Client::connect(address).unwrap().run(&["AUTH", "app", password]).is_ok())
        };
        replica.run(&["ACL", "SETUSER", admin, "off"]).unwrap();
        assert_eq!(who_takes("first", &whole, 0).await, [false, false]);
        replica.run(&["ACL", "SETUSER", admin, "on"]).unwrap();
        assert_eq!(who_takes("first", &whole, 1).await, [true, true]);
        assert_eq!(who_takes("second", &missed, 100).await, [false, false]);
        assert_eq!(who_takes("second", &missed, 159).await, [false, false]);
        assert_eq!(who_takes("second", &missed, 160).await, [true, false]);
    }
}
