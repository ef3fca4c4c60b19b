//! Gives a running server its settings, and takes back those that it should no longer have.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rolecall_api::names::Component;
use rolecall_api::stored::boot_only::is_boot_only;
use rolecall_api::stored::membership::Setting;
use rolecall_api::stored::users::Users;
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::info::{Role, ServerInfo};
use rolecall_redis::reply::{ErrorCode, GenericError, Reply, field};

use crate::saved_defaults::SavedDefaults;
use crate::{saved_defaults, snapshot};

/// Each line of this setting changes only the classes of client that it names.
const CUMULATIVE: &str = "client-output-buffer-limit";
const MIN_RESYNC_PAUSE: Duration = Duration::from_secs(60);
const MAX_RESYNC_PAUSE: Duration = Duration::from_secs(3600);

/// Spaces out the full syncs of one replica. Each forks the master, and the cause of its errors may last.
#[derive(Default)]
pub struct ResyncBackoff(Option<(Instant, Duration)>);

impl ResyncBackoff {
    /// Returns whether a full sync may begin now, and if so counts it.
    pub fn try_begin(&mut self, now: Instant) -> bool {
        let pause = match self.0 {
            Some((at, pause)) if now < at + pause => return false,
            Some((at, pause)) if now < at + 2 * MAX_RESYNC_PAUSE => (2 * pause).min(MAX_RESYNC_PAUSE),
            _ => MIN_RESYNC_PAUSE,
        };
        self.0 = Some((now, pause));
        true
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SettingRefusal {
    Rejected {
        key: String,
        error: String,
    },
    /// The server takes it only at a start.
    NeedsRestart(String),
    /// The server would not start with it, so the agent left it out.
    Skipped(String),
    /// It was removed from the spec, and holds until the server next starts.
    Lingers(String),
    /// The data is more than the default `maxmemory`, which is therefore not applied.
    DataTooLarge(u64),
}

#[derive(Clone, Copy)]
pub struct ServerAdmin<'a> {
    pub address: SocketAddr,
    pub users: &'a Users,
}

impl ServerAdmin<'_> {
    /// Applies the settings, and restores the default of each that was removed. It is safe to repeat, and to
    /// interrupt. Returns the settings that are not in force.
    pub async fn configure(self, settings: &[Setting]) -> RedisResult<Vec<SettingRefusal>> {
        let settings: Vec<_> = settings.iter().filter(|setting| !is_boot_only(&setting.key)).collect();
        let is_wanted = |key: &str| settings.iter().any(|setting| setting.key == key);
        let found = self.stored_text(SavedDefaults::USER, saved_defaults::PREFIX).await?;
        let found = found.as_deref().and_then(SavedDefaults::decode);
        let mut saved = found.clone().unwrap_or_default();
        let skipped = saved.skipped.iter().filter(|key| is_boot_only(key));
        let mut refusals: Vec<_> = skipped.cloned().map(SettingRefusal::Skipped).collect();

        // Defaults are restored first, since a removed setting may have come back under its other name.
        for (key, default) in saved.defaults.clone().into_iter().filter(|(key, _)| !is_wanted(key)) {
            match default {
                Some(default) if self.set(&key, &default).await?.is_none() => _ = saved.defaults.remove(&key),
                _ => refusals.push(SettingRefusal::Lingers(key)),
            }
        }
        for key in settings.iter().map(|setting| &setting.key) {
            if !saved.defaults.contains_key(key)
                && let Some(value) = self.get(key).await?
            {
                saved.defaults.insert(key.clone(), Some(value));
            }
        }
        if found.as_ref() != Some(&saved) {
            self.tell(&["ACL", "SETUSER", SavedDefaults::USER, "resetkeys", &saved.rule()]).await?;
        }
        for (key, value) in final_values(&settings, &saved) {
            refusals.extend(self.set(key, &value).await?);
        }
        Ok(refusals)
    }

    /// Makes a replica unpromotable, and has it replace its data by a full sync with the master that it follows.
    ///
    /// Being promoted gives it a new replication id, from which no master can continue. In a transaction, nobody
    /// sees it as a master. No sync resets its count of replication errors, so that is reset here, while
    /// its link is down: from then on the count covers only the new copy.
    pub async fn resync(self, replica: &ServerInfo) -> RedisResult<Reply> {
        let Role::Replica { of: Some(master), .. } = &replica.role else {
            return Err(RedisError::Other("it follows no master".into()));
        };
        // Without this right, the commands after MULTI would run one by one.
        self.tell(&["MULTI"]).await?;
        let (host, port) = (master.host(), master.port().to_string());
        let commands: [&[&str]; _] = [
            &["MULTI"],
            &["CONFIG", "SET", "replica-priority", "0"],
            &["REPLICAOF", "NO", "ONE"],
            &["REPLICAOF", &host, &port],
            &["CONFIG", "RESETSTAT"],
            &["EXEC"],
        ];
        snapshot::command(self.address, Component::Redis, self.users, &commands).await
    }

    /// Runs CONFIG SET. Returns why it was refused, unless the setting has that value anyway.
    pub async fn set(self, key: &str, value: &str) -> RedisResult<Option<SettingRefusal>> {
        match self.tell(&["CONFIG", "SET", key, value]).await {
            Err(error) if !error.is_transient() => {
                Ok(self.get(key).await?.is_none_or(|live| !live.eq_ignore_ascii_case(value)).then(|| {
                    match error {
                        RedisError::Rejected(ErrorCode::Generic(GenericError::FixedSetting), _) => {
                            SettingRefusal::NeedsRestart(key.into())
                        }
                        error => SettingRefusal::Rejected { key: key.into(), error: error.to_string() },
                    }
                }))
            }
            other => other.map(|_| None),
        }
    }

    pub async fn info(self) -> RedisResult<ServerInfo> {
        snapshot::ask_server(self.address, self.users).await
    }

    pub async fn get(self, key: &str) -> RedisResult<Option<String>> {
        Ok(field(&self.tell(&["CONFIG", "GET", key]).await?, key).map(Into::into))
    }

    pub async fn tell(self, words: &[&str]) -> RedisResult<Reply> {
        snapshot::command(self.address, Component::Redis, self.users, &[words]).await
    }
}

/// Returns one value for each key, so that a value which a later line overrides never takes effect.
fn final_values<'a>(settings: &[&'a Setting], saved: &SavedDefaults) -> Vec<(&'a str, String)> {
    let mut values = Vec::<(&str, String)>::new();
    for setting in settings {
        let earlier = values.extract_if(.., |(key, _)| *key == setting.key).next().map(|(_, value)| value);
        let base = earlier.or_else(|| saved.defaults.get(&setting.key).cloned().flatten());
        let base = base.filter(|_| setting.key == CUMULATIVE);
        values
            .push((&setting.key, base.map_or_else(|| setting.value(), |base| base + " " + &setting.value())));
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_syncs_are_spaced_further_apart_until_the_errors_have_stopped_for_long() {
        let (mut backoff, start) = (ResyncBackoff::default(), Instant::now());
        let mut begins = |minute: &u64| backoff.try_begin(start + Duration::from_secs(60 * minute));
        assert_eq!((0..200).filter(&mut begins).collect::<Vec<_>>(), [0, 1, 3, 7, 15, 31, 63, 123, 183]);
        assert_eq!((400..404).filter(&mut begins).collect::<Vec<_>>(), [400, 401, 403]);
    }
}
