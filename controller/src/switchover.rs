//! An instance's servers and logins, as a switchover needs them.

use rolecall_proxy::switchover::{Access, Members};

use crate::digest::sha256;
use crate::names::Component;
use crate::roster::Roster;
use crate::users::{User, Users};

pub fn members(roster: &Roster) -> Members {
    Members { nodes: roster.addresses(Component::Redis), sentinels: roster.addresses(Component::Sentinel) }
}

pub fn access(roster: &Roster, users: &Users) -> Access {
    Access {
        master_name: roster.master_name.clone(),
        login: Some(users.login(User::Admin)),
        sentinel_login: Some(users.login(User::SentinelAdmin)),
        failover_command: command(roster, users),
        rewrites_config: false,
    }
}

/// What FAILOVER is called. Where the spec disables it, it gets a name that clients cannot know instead.
pub fn command(roster: &Roster, users: &Users) -> String {
    match roster.renames.get("failover").map(String::as_str) {
        None => "FAILOVER".into(),
        Some("") => {
            format!("failover-{}", &sha256(format!("failover {}", users.password(User::Admin)))[..32])
        }
        Some(name) => name.into(),
    }
}
