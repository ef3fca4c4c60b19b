//! Gives a switchover the addresses, logins and command names of a managed instance. The agent uses [`name_of`] too.

use rolecall_api::digest::sha256;
use rolecall_api::names::Component;
use rolecall_api::stored::membership::Membership;
use rolecall_api::stored::users::{User, Users};
use rolecall_proxy::failover::{AdminAccess, MemberAddresses};

pub fn members(membership: &Membership) -> MemberAddresses {
    MemberAddresses {
        servers: membership.addresses(Component::Redis),
        sentinels: membership.addresses(Component::Sentinel),
    }
}

pub fn access(membership: &Membership, users: &Users) -> AdminAccess {
    AdminAccess {
        master_name: membership.master_name.clone(),
        login: Some(users.login(User::Admin)),
        sentinel_login: Some(users.login(User::SentinelAdmin)),
        failover_command: command(membership, users),
        rewrites_config: false,
    }
}

/// Gives what FAILOVER is called.
pub fn command(membership: &Membership, users: &Users) -> String {
    name_of("failover", membership, users)
}

/// Gives the name of a command that we send and that a spec may rename. The command is given in lower case.
/// Where the spec disables it, it gets a name that clients cannot know instead.
pub fn name_of(command: &str, membership: &Membership, users: &Users) -> String {
    match membership.renames.get(command).map(String::as_str) {
        None => command.to_ascii_uppercase(),
        Some("") => hidden_name(command, users),
        Some(name) => name.into(),
    }
}

pub fn hidden_name(command: &str, users: &Users) -> String {
    format!("{command}-{}", &sha256(format!("{command} {}", users.password(User::Admin)))[..32])
}
