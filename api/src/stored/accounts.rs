//! The users that clients log in as, and the passwords that each accepts for now.
//!
//! They are stored in the internal Secret, and a pod reads them with the agent that it was created with. So a field
//! may be added, with a default, but none may be removed or change its meaning.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const KEY: &str = "accounts.json";
pub const DEFAULT_USER: &str = "default";
const MAX_OLD_PASSWORDS: usize = 4;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Accounts {
    /// The default user, which is `None` if it needs no password.
    pub default: Option<Account>,
    pub is_default_off: bool,
    pub named: BTreeMap<String, Account>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(default)]
pub struct Account {
    /// The SHA-256 of the user's password, which is all that the servers need.
    pub hash: String,
    /// The earlier passwords that still work, with the latest first.
    pub old: Vec<OldPassword>,
    pub rules: Vec<String>,
}

/// A password that has been replaced. Its times are in seconds since 1970.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub struct OldPassword {
    pub hash: String,
    pub since: i64,
    pub until: i64,
}

impl Accounts {
    pub fn need_login(&self) -> bool {
        self.is_default_off || self.default.is_some()
    }

    /// Returns the rules that follow `default` in `ACL SETUSER` or a `user` line. They leave the user's rights
    /// alone.
    pub fn default_words(&self) -> Vec<String> {
        match &self.default {
            _ if self.is_default_off => words("off resetpass"),
            Some(account) => [words("on resetpass"), account.password_rules()].concat(),
            None => words("on resetpass nopass"),
        }
    }

    /// Returns the same users and rights with the passwords of `newer`. A user that `newer` lacks keeps its
    /// passwords for as long as they last.
    pub fn with_passwords_of(&self, newer: Option<&Self>, now: i64) -> Self {
        let update = |own: &Account, newer: Option<&Account>| {
            let mut account = Account { rules: own.rules.clone(), ..newer.unwrap_or(own).clone() };
            account.old.retain(|old| old.until > now);
            account
        };
        let named = self
            .named
            .iter()
            .map(|(name, own)| (name.clone(), update(own, newer.and_then(|it| it.named.get(name)))));
        Self {
            default: self.default.as_ref().map(|own| update(own, newer.and_then(|it| it.default.as_ref()))),
            is_default_off: self.is_default_off,
            named: named.collect(),
        }
    }

    /// Returns each old password with the name of its user.
    pub fn old_passwords(&self) -> impl Iterator<Item = (&str, &OldPassword)> {
        let default = self.default.iter().map(|account| (DEFAULT_USER, account));
        let all = default.chain(self.named.iter().map(|(name, account)| (name.as_str(), account)));
        all.flat_map(|(name, account)| account.old.iter().map(move |old| (name, old)))
    }
}

impl Account {
    /// Returns an account with that password, which for the `overlap` also accepts those that it had `before`.
    pub fn succeeding(before: Option<&Self>, hash: String, overlap: Duration, now: i64) -> Self {
        let replaced = before.map(|it| OldPassword { hash: it.hash.clone(), since: now, until: now });
        let old = replaced.into_iter().chain(before.into_iter().flat_map(|it| it.old.clone()));
        let old =
            old.map(|it| OldPassword { until: it.since.saturating_add_unsigned(overlap.as_secs()), ..it });
        let old = old.filter(|it| it.hash != hash && it.until > now).take(MAX_OLD_PASSWORDS).collect();
        Self { hash, old, rules: Vec::new() }
    }

    /// Returns the rules that follow the name in `ACL SETUSER` or a `user` line. They reset the channels, since
    /// Redis 6.2 would begin with all of them.
    pub fn words(&self) -> Vec<String> {
        [words("reset resetchannels on"), self.password_rules(), self.rules.clone()].concat()
    }

    fn password_rules(&self) -> Vec<String> {
        let hashes = [&self.hash].into_iter().chain(self.old.iter().map(|old| &old.hash));
        hashes.map(|hash| format!("#{hash}")).collect()
    }
}

pub fn words(text: &str) -> Vec<String> {
    text.split_ascii_whitespace().map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spec_that_is_not_valid_changes_passwords_but_opens_nothing_and_removes_nobody() {
        let account = |before: Option<&Account>, hash: &str, rules: &str| Account {
            rules: words(rules),
            ..Account::succeeding(before, hash.into(), Duration::from_secs(60), 0)
        };
        let (first, default) = (account(None, "a", "+get"), Some(account(None, "d", "")));
        let before =
            Accounts { default, is_default_off: true, named: [("app".into(), first.clone())].into() };
        assert_eq!(before.with_passwords_of(Some(&Accounts::default()), 0), before);
        let named = [("app".into(), account(Some(&first), "b", "+@all")), ("new".into(), first)].into();
        let after = before.with_passwords_of(Some(&Accounts { named, ..Accounts::default() }), 0);
        assert_eq!((after.named.len(), after.named["app"].words()[3..].join(" ")), (1, "#b #a +get".into()));
        assert_eq!(after.with_passwords_of(None, 60).old_passwords().count(), 0);
    }

    #[test]
    fn an_old_password_lasts_for_the_overlap_that_is_in_force() {
        let mut account = None;
        for (now, password, overlap, taken) in [
            (0, "a", 60, "#a"),
            (10, "b", 60, "#b #a"),
            (20, "c", 60, "#c #b #a"),
            (69, "c", 60, "#c #b #a"),
            (70, "c", 60, "#c #b"),
            (71, "b", 60, "#b #c"),
            (140, "b", 600, "#b #c"),
            (141, "b", 0, "#b"),
            (142, "d", 0, "#d"),
        ] {
            let next =
                Account::succeeding(account.as_ref(), password.into(), Duration::from_secs(overlap), now);
            assert_eq!(account.insert(next).words()[3..].join(" "), taken, "at {now}");
        }
    }
}
