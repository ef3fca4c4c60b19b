//! Reads what the environment and the mounted volumes say about this pod and its instance.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result};
use rolecall_api::layout;
use rolecall_api::names::Component;
use rolecall_api::stored::boot_only::BootOnly;
use rolecall_api::stored::membership;
use rolecall_api::stored::membership::Membership;
use rolecall_api::stored::users::Users;
use rolecall_redis::error::RedisResult;
use rolecall_servers::settings;
use rolecall_servers::snapshot::{self, SentinelState};

use crate::volume::data_files::DataFiles;

/// The pod that the agent runs in, and what its volumes said of the instance when they were read.
pub struct LocalPod {
    pub name: String,
    pub component: Component,
    pub ordinal: usize,
    /// The server in this pod listens at this address.
    pub local: SocketAddr,
    pub membership: Membership,
    pub users: Users,
}

impl LocalPod {
    pub fn read() -> Result<Self> {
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
        let local = (Ipv4Addr::LOCALHOST, variable(layout::PORT_VARIABLE)?.parse()?).into();
        Ok(Self { name, component, ordinal, local, membership, users })
    }

    pub fn server(&self) -> settings::ServerAdmin<'_> {
        settings::ServerAdmin { address: self.local, users: &self.users }
    }

    /// Asks the Sentinel in this pod what it monitors.
    pub async fn ask_sentinel(&self) -> RedisResult<SentinelState> {
        snapshot::ask_sentinel(self.local, &self.membership.master_name, &self.users).await
    }

    pub fn data(&self) -> DataFiles {
        DataFiles::new(Path::new(layout::DATA_FOLDER), &self.membership)
    }

    /// Returns the address of the pod's Service. It has none for a moment after scaling up, and for good after
    /// scaling down.
    pub fn address(&self) -> Option<SocketAddr> {
        self.membership.address(self.component, self.ordinal)
    }
}
