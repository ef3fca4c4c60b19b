//! The internal users. Each instance has passwords of its own for them, so that an address
//! that passes to another instance joins nothing, even where clients share a password.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::core::v1::Secret;
use rolecall_proxy::login::{Login, Password};

use crate::digest::{random_password, sha256};

/// The servers need only the hash of the clients' password.
pub const CLIENT_HASH_KEY: &str = "client-password-sha256";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum User {
    /// The proxies, on Redis and on Sentinel.
    Probe,
    Replica,
    /// Sentinel, on Redis.
    Sentinel,
    /// The controller and the pods, on Redis.
    Admin,
    /// The controller, the pods and other Sentinels, on Sentinel.
    SentinelAdmin,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Users {
    passwords: BTreeMap<User, String>,
    pub client_hash: Option<String>,
}

impl User {
    const ALL: [Self; 5] = [Self::Probe, Self::Replica, Self::Sentinel, Self::Admin, Self::SentinelAdmin];

    /// Also its key in the Secret.
    pub fn name(self) -> &'static str {
        match self {
            Self::Probe => "rolecall-probe",
            Self::Replica => "rolecall-replica",
            Self::Sentinel => "rolecall-sentinel",
            Self::Admin => "rolecall-admin",
            Self::SentinelAdmin => "rolecall-sentinel-admin",
        }
    }

    pub fn login(self, password: &str) -> Login {
        Login { username: Some(self.name().into()), password: Password::new(password) }
    }
}

impl Users {
    pub fn generate() -> Result<Self> {
        let passwords = User::ALL.into_iter().map(|user| Ok((user, random_password()?)));
        Ok(Self { passwords: passwords.collect::<Result<_>>()?, client_hash: None })
    }

    /// From the keys of the Secret, or the files of its volume.
    pub fn read(value: impl Fn(&str) -> Option<Vec<u8>>) -> Option<Self> {
        let text = |key: &str| String::from_utf8(value(key)?).ok().filter(|text| !text.is_empty());
        let passwords = User::ALL.into_iter().map(|user| Some((user, text(user.name())?)));
        Some(Self { passwords: passwords.collect::<Option<_>>()?, client_hash: text(CLIENT_HASH_KEY) })
    }

    pub fn in_secret(secret: &Secret) -> Option<Self> {
        Self::read(|key| Some(secret.data.as_ref()?.get(key)?.0.clone()))
    }

    pub fn entries(&self) -> BTreeMap<&'static str, &str> {
        let passwords = self.passwords.iter().map(|(user, password)| (user.name(), password.as_str()));
        passwords.chain([(CLIENT_HASH_KEY, self.client_hash.as_deref().unwrap_or_default())]).collect()
    }

    pub fn password(&self, user: User) -> &str {
        &self.passwords[&user]
    }

    pub fn login(&self, user: User) -> Login {
        user.login(self.password(user))
    }

    /// An ACL rule that sets the user's password without holding it.
    pub fn password_rule(&self, user: User) -> String {
        format!("#{}", sha256(self.password(user)))
    }

    pub fn client_password_rule(&self) -> String {
        self.client_hash.as_ref().map_or_else(|| "nopass".into(), |hash| format!("#{hash}"))
    }
}
