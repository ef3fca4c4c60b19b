//! What rolecall does inside a Redis or Sentinel pod, where an init container copies it.
//!
//! None of it needs the controller, the API server, a shell or anything else in the image.

mod announce;
mod boot_config;
mod data;
mod files;
mod handover;
mod join;
mod launch;
mod modules;
mod prepare;
mod probe;
#[cfg(test)]
mod real_server_access_tests;
#[cfg(test)]
mod real_server_replica_tests;
#[cfg(test)]
mod real_server_tests;
mod renewal;
mod repair;
mod sentinel_file;
pub mod tls_terminator;
mod trial;
mod volume_format;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result};
pub use boot_config::NOBODY;
use data::Data;
pub use handover::{stop, strays};
pub use launch::launch;
pub use prepare::awaits_successor;
pub use probe::{alive, ready};
use rolecall_api::layout;
use rolecall_api::names::Component;
use rolecall_api::stored::boot_only::BootOnly;
use rolecall_api::stored::membership;
use rolecall_api::stored::membership::Membership;
use rolecall_api::stored::users::Users;
use rolecall_servers::settings;

/// This pod, and what its volumes say of the instance now.
struct Pod {
    name: String,
    component: Component,
    ordinal: usize,
    /// The server in this pod.
    local: SocketAddr,
    membership: Membership,
    users: Users,
}

impl Pod {
    fn read() -> Result<Self> {
        let variable = |name| {
            env::var(name).with_context(|| format!("{name} is not set; this runs only in rolecall's pods"))
        };
        let name = variable(layout::POD_VARIABLE)?;
        let (component, ordinal) = Component::of_pod(&name).context("this is no Redis or Sentinel pod")?;
        let membership = fs::read(Path::new(layout::MEMBERSHIP_FOLDER).join(membership::FILE))
            .context("cannot read the roster")?;
        let mut membership = serde_json::from_slice(&membership).context("cannot read the roster")?;
        if let Some(own) = env::var(layout::BOOT_ONLY_VARIABLE).ok().filter(|text| !text.is_empty()) {
            let own = serde_json::from_str(&own).with_context(|| {
                format!("the pod's annotation {} cannot be read; delete the pod", BootOnly::ANNOTATION)
            })?;
            membership = BootOnly::put_into(own, membership);
        }
        let users = Users::read(|key| fs::read(Path::new(layout::USERS_FOLDER).join(key)).ok());
        let mut users = users
            .context("cannot read the internal users; the pod's user must be able to read their volume")?;
        users.local_socket = users.tls.as_ref().map(|_| layout::SOCKET.into());
        Ok(Self {
            name,
            component,
            ordinal,
            local: (Ipv4Addr::LOCALHOST, variable(layout::PORT_VARIABLE)?.parse()?).into(),
            membership,
            users,
        })
    }

    fn server(&self) -> settings::Server<'_> {
        settings::Server { address: self.local, users: &self.users }
    }

    fn data(&self) -> Data {
        Data::new(Path::new(layout::DATA_FOLDER), &self.membership)
    }

    /// Absent for a moment after scaling up, and for good after scaling down.
    fn address(&self) -> Option<SocketAddr> {
        self.membership.addresses(self.component).get(self.ordinal).copied()
    }
}
