//! Reads the clients' passwords from their Secrets. A user that cannot be made keeps what it had.

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::jiff::Timestamp;
use rolecall_api::digest::{random_password, sha256};
use rolecall_api::names::{Component, Labels};
use rolecall_api::resource::{UserSpec, password_key};
use rolecall_api::stored::accounts::{Account, Accounts, words};
use rolecall_api::stored::users::Users;
use rolecall_servers::settings::ServerAdmin;
use serde_json::json;

use super::ApplyContext;
use super::secrets::create;
use crate::k8s::requests::call;

/// Redis refuses a longer argument from a client that has not logged in.
const MAX_PASSWORD_BYTES: usize = 16 << 10;

/// Holds the accounts, with any failure to read the default user and the named ones.
pub struct ReadAccounts {
    pub accounts: Accounts,
    pub default: Result<()>,
    pub named: Result<()>,
}

impl ApplyContext<'_> {
    pub(super) async fn accounts(&self, users: &Users) -> ReadAccounts {
        let (auth, before, now) = (&self.instance.spec.auth, &users.accounts, Timestamp::now().as_second());
        let succeed =
            |before: Option<&Account>, hash| Account::succeeding(before, hash, self.instance.overlap(), now);
        // Its old passwords still run out.
        let keep = |before: &Account| Account {
            rules: before.rules.clone(),
            ..succeed(Some(before), before.hash.clone())
        };
        let accounts = Accounts { is_default_off: auth.disable_default_user, ..Accounts::default() };
        let mut reading = ReadAccounts { accounts, default: Ok(()), named: Ok(()) };
        if let Some(name) = self.instance.password_secret() {
            let advice = "create it, or set spec.auth.generate to true";
            let key = self.instance.password_key();
            match self.password(name, key, auth.generate, advice).await.and_then(hash_of_text) {
                Ok(hash) => reading.accounts.default = Some(succeed(before.default.as_ref(), hash)),
                Err(error) => {
                    reading.accounts.default = before.default.as_ref().map(keep);
                    reading.accounts.is_default_off |= before.is_default_off;
                    reading.default = Err(error.context("spec.auth.secretPath"));
                }
            }
        }
        for (index, user) in auth.users.iter().enumerate() {
            let earlier = before.named.get(&user.name);
            let account = match self.check_user(user, earlier, users).await {
                Ok(hash) => Some(Account { rules: words(&user.rules), ..succeed(earlier, hash) }),
                Err(error) => {
                    reading.named =
                        reading.named.and(Err(error.context(format!("spec.auth.users[{index}]"))));
                    earlier.map(keep)
                }
            };
            reading.accounts.named.extend(account.map(|account| (user.name.clone(), account)));
        }
        // The clients would have nobody left to log in as.
        let is_serving = !self.objects.stateful_sets.is_empty();
        if auth.disable_default_user && reading.named.is_err() && !before.is_default_off && is_serving {
            reading.accounts.is_default_off = false;
            reading.accounts.default = reading.accounts.default.or(before.default.as_ref().map(keep));
        }
        reading
    }

    /// Rules that a running server refuses are not stored, or a pod would restart without that user.
    async fn check_user(&self, user: &UserSpec, before: Option<&Account>, users: &Users) -> Result<String> {
        let key = password_key(&user.secret_key);
        let hash = sha256(self.password(&user.secret_name, key, false, "create it").await?);
        let rules = words(&user.rules);
        let membership =
            self.objects.membership(&self.instance.key).filter(|_| before.is_none_or(|it| it.rules != rules));
        for address in membership.map(|membership| membership.addresses(Component::Redis)).unwrap_or_default()
        {
            if let Ok(Some(error)) = (ServerAdmin { address, users }).try_rules(&rules).await {
                bail!("Redis refuses its rules ({error}); correct them");
            }
        }
        Ok(hash)
    }

    async fn password(&self, name: &str, key: &str, generates: bool, advice: &str) -> Result<Vec<u8>> {
        let secret = match call(self.api::<Secret>().get_opt(name)).await? {
            Some(secret) => secret,
            None if generates => create(self, name, json!({key: random_password()?}), &Labels::new()).await?,
            None => bail!("there is no Secret {name}; {advice}"),
        };
        let Some(password) = secret.data.and_then(|mut data| data.remove(key)) else {
            bail!(
                "the Secret {name} has no key {key}; add it, or set secretKey to the key that holds the password"
            );
        };
        usable(password.0, name, key)
    }
}

fn usable(password: Vec<u8>, name: &str, key: &str) -> Result<Vec<u8>> {
    ensure!(
        (1..=MAX_PASSWORD_BYTES).contains(&password.len()) && !password.contains(&0),
        "the Secret {name} has no usable password; put 1 to {MAX_PASSWORD_BYTES} bytes, none of them NUL, under the key {key}"
    );
    Ok(password)
}

fn hash_of_text(password: Vec<u8>) -> Result<String> {
    let advice = "its pods get it as a variable; use a password that is UTF-8 text";
    Ok(sha256(String::from_utf8(password).ok().context(advice)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_taken_byte_for_byte_or_refused_without_being_quoted() {
        let hash = |password: &[u8]| {
            usable(password.into(), "s", "k").and_then(hash_of_text).map_err(|it| it.to_string())
        };
        assert_eq!(hash("a \"b\" #$\\é\n".as_bytes()), Ok(sha256("a \"b\" #$\\é\n")));
        for (password, advice) in [
            (&b""[..], "put 1 to"),
            (b"marker\0", "NUL"),
            (&b"marker".repeat(3000), "16384"),
            (b"marker\xff", "UTF-8"),
        ] {
            assert!(
                hash(password).is_err_and(|it| it.contains(advice) && !it.contains("marker")),
                "{advice}"
            );
        }
    }
}
