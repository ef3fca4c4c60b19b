//! An instance's servers and logins, as a switchover needs them.

use rolecall_api::digest::sha256;
use rolecall_api::names::Component;
use rolecall_api::stored::membership::Roster;
use rolecall_api::stored::users::{User, Users};
use rolecall_proxy::failover::{Access, Members};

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

/// Gives what FAILOVER is called.
pub fn command(roster: &Roster, users: &Users) -> String {
    name_of("failover", roster, users)
}

/// Gives the name of a command that we send and that a spec may rename. The command is given in lower case.
/// Where the spec disables it, it gets a name that clients cannot know instead.
pub fn name_of(command: &str, roster: &Roster, users: &Users) -> String {
    match roster.renames.get(command).map(String::as_str) {
        None => command.to_ascii_uppercase(),
        Some("") => hidden_name(command, users),
        Some(name) => name.into(),
    }
}

pub fn hidden_name(command: &str, users: &Users) -> String {
    format!("{command}-{}", &sha256(format!("{command} {}", users.password(User::Admin)))[..32])
}
