//! Gives a running server its clients' users, and removes those that it should no longer have.
//!
//! It also brings the internal users' rights up to date. The agent's `boot::config` has the rights that a pod starts with.

use rolecall_api::stored::accounts::{Accounts, DEFAULT_USER, words};
use rolecall_api::stored::users::User;
use rolecall_proxy::failover::SWITCHOVER_ACL_RULES;
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::reply::{ErrorCode, Reply, items, text};

use crate::settings::ServerAdmin;

/// This user is switched off. Its key pattern lists the users that we made, so that we remove no others.
pub const LIST_USER: &str = "rolecall-users";
const PREFIX: &str = "users-1:";
const TRIAL_USER: &str = "rolecall-trial";

/// These rights are given to each running server, since a pod whose agent is older than this controller starts
/// without them.
const LIVE_RIGHTS: [(User, &str); 7] = [
    (User::Admin, SWITCHOVER_ACL_RULES),
    (User::Admin, RESYNC_RIGHTS),
    // Valkey's dual-channel replication asks for the snapshot with SYNC.
    (User::Replica, "+sync"),
    // The Sentinel of Valkey 9.0.0 sends FAILOVER ABORT with every change of role.
    (User::Sentinel, "+failover"),
    (User::Probe, "+command|info +command|docs"),
    (User::Exporter, "+command|info"),
    // No pod starts with this right, since a server that does not know the command would refuse to start.
    (User::Exporter, "+commandlog|len"),
];
/// What [`ServerAdmin::resync`] needs beyond the rights of a switchover.
pub const RESYNC_RIGHTS: &str = "+multi +exec +config|resetstat";

/// Returns the ACL rule of [`LIST_USER`]. No user's name has a comma.
pub fn list_rule<'a>(names: impl Iterator<Item = &'a String>) -> String {
    format!("~{PREFIX}{}", names.cloned().collect::<Vec<_>>().join(","))
}

impl ServerAdmin<'_> {
    /// Creates, updates and removes users to match `accounts`. It is safe to repeat, and to interrupt. Returns the
    /// first user that the server refuses, with its error.
    pub async fn admit(self, accounts: &Accounts) -> RedisResult<Option<(String, String)>> {
        // A pod whose agent is older than this controller starts without these.
        self.set_user(User::Admin.name(), &["+acl|getuser".into(), "+acl|deluser".into()]).await?;
        let list = self.stored_text(LIST_USER, PREFIX).await?.unwrap_or_default();
        let earlier: Vec<_> = list.split_terminator(',').collect();
        let removed: Vec<_> = earlier.iter().filter(|name| !accounts.named.contains_key(**name)).collect();
        for name in removed {
            self.tell(&["ACL", "DELUSER", name]).await?;
        }
        if !accounts.named.keys().eq(earlier) {
            self.set_user(LIST_USER, &["resetkeys".into(), list_rule(accounts.named.keys())]).await?;
        }
        let mut refusal = None;
        for (name, account) in &accounts.named {
            refusal =
                refusal.or(self.set_user(name, &account.words()).await?.map(|error| (name.clone(), error)));
        }
        let default = self.set_user(DEFAULT_USER, &accounts.default_words()).await?;
        Ok(refusal.or(default.map(|error| (DEFAULT_USER.into(), error))))
    }

    /// Brings the internal users' rights up to date. A server refuses a right to a command that it does not
    /// know, and then does not need it.
    pub async fn grant_rights(self) -> RedisResult<()> {
        for (user, rights) in LIVE_RIGHTS {
            match self.set_user(user.name(), &words(rights)).await {
                Err(error) if error.is_transient() => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// Gives Redis's error for rules that it would refuse.
    pub async fn try_rules(self, rules: &[String]) -> RedisResult<Option<String>> {
        let error =
            self.set_user(TRIAL_USER, &[&["reset".into(), "resetchannels".into()], rules].concat()).await?;
        // The trial user is switched off, so it does no harm if it stays.
        let _ = self.tell(&["ACL", "DELUSER", TRIAL_USER]).await;
        Ok(error)
    }

    /// Returns the text that follows `prefix` in a key pattern of that user.
    pub(crate) async fn stored_text(self, user: &str, prefix: &str) -> RedisResult<Option<String>> {
        Ok(text_after(prefix, &self.tell(&["ACL", "GETUSER", user]).await?))
    }

    /// Redis takes all the rules or none.
    async fn set_user(self, name: &str, rules: &[String]) -> RedisResult<Option<String>> {
        let words: Vec<_> =
            ["ACL", "SETUSER", name].into_iter().chain(rules.iter().map(String::as_str)).collect();
        match self.tell(&words).await {
            Err(error @ (RedisError::Rejected(ErrorCode::Generic(_), _) | RedisError::Unknown(_))) => {
                Ok(Some(error.to_string()))
            }
            other => other.map(|_| None),
        }
    }
}

/// Searches the whole reply to ACL GETUSER, since its shape differs between versions.
fn text_after(prefix: &str, reply: &Reply) -> Option<String> {
    match text(reply) {
        Some(text) => Some(text.split_once(prefix)?.1.into()),
        None => items(reply).iter().find_map(|item| text_after(prefix, item)),
    }
}
