//! The master outside the instance that `spec.bootstrapNode` names.

use rolecall_redis::endpoint::{Endpoint, EndpointError};
use rolecall_redis::info::{MasterLink, Role, ServerInfo};
use serde::{Deserialize, Serialize};

use crate::resource::strict::Faults;
use crate::resource::{BootstrapNode, DEFAULT_PASSWORD_KEY};
use crate::text::or_default;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ExternalMaster {
    pub host: String,
    pub port: String,
    pub username: String,
    /// The name of a Secret, and the key in it.
    pub password: Option<(String, String)>,
}

impl ExternalMaster {
    pub fn of(node: &BootstrapNode, own_secret: Option<(&str, &str)>) -> Self {
        let secret = match node.secret_name.as_str() {
            "" => own_secret,
            name => Some((name, DEFAULT_PASSWORD_KEY)),
        };
        Self {
            host: node.host.clone(),
            port: or_default(&node.port, "6379").into(),
            username: node.username.clone(),
            password: secret.map(|(name, key)| (name.into(), or_default(&node.secret_key, key).into())),
        }
    }

    pub fn check(node: &BootstrapNode, own_secret: Option<(&str, &str)>, faults: &mut Faults) {
        let external_master = Self::of(node, own_secret);
        let mut add = |field, text| faults.add(format!("spec.bootstrapNode.{field}"), text);
        match external_master.endpoint() {
            Err(EndpointError::BadPort) => add("port", "write a number from 1 to 65535, in quotes"),
            Err(_) => add("host", "write an IP address or a DNS name, without a port"),
            Ok(_) => {}
        }
        if node.allow_sentinels {
            add(
                "allowSentinels",
                "they could fail the external master over to a pod of this instance; remove it",
            );
        }
        if !node.username.is_empty() && external_master.password.is_none() {
            add("username", "it needs a password; name its Secret in secretName");
        }
    }

    pub fn endpoint(&self) -> Result<Endpoint, EndpointError> {
        Endpoint::new(&self.host, &self.port)
    }

    pub fn is_followed_by(&self, info: &ServerInfo) -> bool {
        matches!(&info.role, Role::Replica { of, .. } if *of == self.endpoint().ok())
    }

    pub fn is_linked_to(&self, info: &ServerInfo) -> bool {
        self.is_followed_by(info) && info.link() == Some(MasterLink::Up) && !info.loading
    }
}
