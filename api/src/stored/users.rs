//! The internal users. Each instance has passwords of its own for them, so that an address
//! that passes to another instance joins nothing, even where clients share a password.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use k8s_openapi::api::core::v1::Secret;
use rolecall_redis::login::{Login, Password};
use rolecall_redis::tls::Flaw;
use rolecall_redis::transport::Transport;
use serde_json::json;

use super::accounts::{Account, Accounts};
use super::tls::Tls;
use super::{accounts, tls};
use crate::digest::{random_password, sha256};

/// This key repeats the default user's hash. If a person removes damaged [`Accounts`], as the status advises, it
/// keeps the instance from running without a password.
const CLIENT_HASH_KEY: &str = "client-password-sha256";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(prefix = "rolecall-", serialize_all = "kebab-case")]
pub enum User {
    /// The proxies log in as this user, on Redis and on Sentinel.
    Probe,
    Replica,
    /// Sentinel logs in to Redis as this user.
    Sentinel,
    /// The controller and the agents log in to Redis as this user.
    Admin,
    /// The controller, the agents and other Sentinels log in to Sentinel as this user.
    SentinelAdmin,
    /// The exporter logs in to Redis as this user.
    Exporter,
}

/// All that the internal Secret holds.
#[derive(Clone)]
pub struct Users {
    passwords: BTreeMap<User, String>,
    pub accounts: Accounts,
    pub tls: Option<Tls>,
    /// In a pod with TLS, the agent reaches its own server through this socket, which needs no valid certificate.
    pub local_socket: Option<PathBuf>,
    transport: Arc<OnceLock<Result<Transport, Flaw>>>,
}

impl User {
    const STORED: [Self; 5] = [Self::Probe, Self::Replica, Self::Sentinel, Self::Admin, Self::SentinelAdmin];

    /// Returns the user's name, such as `rolecall-sentinel-admin`, which is also its key in the Secret.
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn login(self, password: &str) -> Login {
        Login { username: Some(self.name().into()), password: Password::new(password) }
    }
}

impl Users {
    pub fn generate() -> Result<Self> {
        let passwords = User::STORED.into_iter().map(|user| Ok((user, random_password()?)));
        Ok(Self::new(passwords.collect::<Result<_>>()?, Accounts::default(), None))
    }

    /// Reads the users from the keys of the Secret, or from the files of its volume.
    pub fn read(value: impl Fn(&str) -> Option<Vec<u8>>) -> Option<Self> {
        let text = |key: &str| String::from_utf8(value(key)?).ok().filter(|text| !text.is_empty());
        let passwords = User::STORED.into_iter().map(|user| Some((user, text(user.name())?)));
        let accounts = match text(accounts::KEY) {
            Some(text) => serde_json::from_str(&text).ok()?,
            None => {
                let default = text(CLIENT_HASH_KEY).map(|hash| Account { hash, ..Account::default() });
                Accounts { default, ..Accounts::default() }
            }
        };
        let tls = text(tls::KEY).map(|text| serde_json::from_str(&text)).transpose().ok()?;
        Some(Self::new(passwords.collect::<Option<_>>()?, accounts, tls))
    }

    pub fn with(&self, accounts: Accounts, tls: Option<Tls>) -> Self {
        Self::new(self.passwords.clone(), accounts, tls)
    }

    fn new(mut passwords: BTreeMap<User, String>, accounts: Accounts, tls: Option<Tls>) -> Self {
        // Running agents derive this password instead of reading it, so the formula must not change.
        passwords.insert(User::Exporter, sha256(format!("exporter {}", passwords[&User::Admin])));
        Self { passwords, accounts, tls, local_socket: None, transport: Arc::default() }
    }

    pub fn in_secret(secret: &Secret) -> Option<Self> {
        Self::read(|key| Some(secret.data.as_ref()?.get(key)?.0.clone()))
    }

    /// Returns the Secret's entries. An empty entry counts as absent.
    pub fn entries(&self) -> BTreeMap<&'static str, String> {
        let client_hash = match &self.accounts.default {
            _ if self.accounts.is_default_off => sha256(format!("nobody {}", self.password(User::Admin))),
            default => default.as_ref().map(|account| account.hash.clone()).unwrap_or_default(),
        };
        let passwords = self.passwords.iter().map(|(user, password)| (user.name(), password.clone()));
        let tls = self.tls.as_ref().map(|tls| json!(tls).to_string()).unwrap_or_default();
        let accounts = json!(self.accounts).to_string();
        passwords
            .chain([(CLIENT_HASH_KEY, client_hash), (accounts::KEY, accounts), (tls::KEY, tls)])
            .collect()
    }

    /// The transport is built when it is first needed, because reading a key takes a while.
    pub fn transport(&self) -> Result<&Transport, Flaw> {
        let make = || Ok(Transport::new(self.tls.as_ref().map(Tls::connector).transpose()?));
        self.transport.get_or_init(make).as_ref().map_err(Clone::clone)
    }

    pub fn password(&self, user: User) -> &str {
        &self.passwords[&user]
    }

    pub fn login(&self, user: User) -> Login {
        user.login(self.password(user))
    }

    /// Returns an ACL rule that sets the user's password by its hash.
    pub fn password_rule(&self, user: User) -> String {
        format!("#{}", sha256(self.password(user)))
    }
}
