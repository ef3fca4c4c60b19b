//! Tries the settings on an empty server of the pod's own program, before the real one starts.
//!
//! Only Redis knows which lines it takes and what its defaults are, and it refuses to start with a bad one.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rolecall_api::digest::random_password;
use rolecall_api::stored::accounts::Account;
use rolecall_api::stored::boot_only::is_boot_only;
use rolecall_api::stored::membership::Setting;
use rolecall_redis::connection::AdminConnection;
use rolecall_redis::error::ServerKind;
use rolecall_redis::reply::{Reply, field};
use rolecall_servers::saved_defaults::SavedDefaults;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::config;
use super::modules::LOAD_MODULE;

const START_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub struct DryRun<'a> {
    /// This is the container's command.
    pub command: &'a [String],
    /// Each dry run empties this folder.
    pub folder: &'a Path,
}

/// Dropping this kills the process.
struct DryRunProcess(Child);

impl DryRun<'_> {
    /// Returns the settings that the server starts with. If no dry run is possible, that is all of them.
    pub async fn check_settings(&self, settings: Vec<Setting>) -> (Vec<Setting>, SavedDefaults) {
        let checked = self.try_check_settings(&settings).await;
        let _ = fs::remove_dir_all(self.folder);
        checked.unwrap_or_else(|error| {
            warn!("the settings go untried: {error:#}");
            let keys = settings.iter().map(|setting| &setting.key).filter(|key| !is_boot_only(key));
            let defaults = keys.map(|key| (key.clone(), None)).collect();
            (settings, SavedDefaults { defaults, ..SavedDefaults::default() })
        })
    }

    /// Leaves out the bundled modules with which the server would not start, such as one that the settings load
    /// from a file with another name. If no dry run is possible, it leaves out none.
    pub async fn check_modules(&self, settings: &[Setting], bundled: Vec<Setting>) -> Vec<Setting> {
        let mut own: Vec<_> = settings.iter().filter(|it| it.key == LOAD_MODULE).cloned().collect();

        let mut taken = bundled.clone();
        if !bundled.is_empty()
            && self.rejects(&bundled, &own).await
            && matches!(self.start(&[], &[]).await, Ok(Ok(_)))
        {
            if self.rejects(&[], &own).await {
                own.clear();
            }
            taken.clear();
            for module in bundled {
                let file = module.value();
                taken.push(module);
                if let Ok(Err(final_output)) = self.start(&[&taken[..], &own].concat(), &[]).await {
                    warn!(
                        "starting without the image's module {file}, which the server rejects: {final_output}"
                    );
                    taken.pop();
                }
            }
        }
        let _ = fs::remove_dir_all(self.folder);
        taken
    }

    /// Leaves out the users with which the server would not start. Its modules may bring commands.
    pub async fn check_users(&self, settings: &[Setting], users: &mut BTreeMap<String, Account>) {
        let base: Vec<_> = settings.iter().filter(|it| is_boot_only(&it.key)).cloned().collect();
        let lines: Vec<_> = users.iter().map(config::user_setting).collect();
        if !users.is_empty() && self.rejects(&base, &lines).await {
            for (name, account) in users.clone() {
                if self.rejects(&base, &[config::user_setting((&name, &account))]).await {
                    warn!("starting without the user {name}, whose rules the server rejects");
                    users.remove(&name);
                }
            }
        }
        let _ = fs::remove_dir_all(self.folder);
    }

    /// Returns `false` if the server does not give its version.
    pub async fn is_redis_6(&self) -> bool {
        let ask = async {
            fs::create_dir_all(self.folder)?;
            let log = self.folder.join("version");
            let mut server = self.spawn(Path::new("--version"), &File::create(&log)?)?;
            while server.0.try_wait()?.is_none() {
                sleep(POLL_INTERVAL).await;
            }
            anyhow::Ok(fs::read_to_string(log)?)
        };
        matches!(timeout(START_TIMEOUT, ask).await, Ok(Ok(said)) if said.contains("Redis server v=6."))
    }

    async fn try_check_settings(&self, settings: &[Setting]) -> Result<(Vec<Setting>, SavedDefaults)> {
        let (mut taken, mut saved) = (settings.to_vec(), SavedDefaults::default());
        if self.start(settings, &[]).await?.is_err() {
            self.start(&[], &[]).await?.map_err(anyhow::Error::msg)?;
            taken.clear();
            for setting in settings {
                taken.push(setting.clone());
                if let Err(final_output) = self.start(&taken, &[]).await? {
                    warn!("starting without {}, which the server rejects: {final_output}", setting.key);
                    saved.skipped.extend(taken.pop().map(|setting| setting.key));
                }
            }
        }
        // The defaults are read with the modules loaded, since their settings have defaults too.
        let (fixed, live): (Vec<_>, Vec<_>) = taken.iter().cloned().partition(|it| is_boot_only(&it.key));
        let keys: Vec<_> = live.iter().map(|setting| setting.key.as_str()).collect();
        let values = self.start(&fixed, &keys).await?.map_err(anyhow::Error::msg)?;
        let known = keys.into_iter().zip(values).filter(|(_, value)| value.is_some());
        saved.defaults = known.map(|(key, value)| (key.into(), value)).collect();
        Ok((taken, saved))
    }

    /// Whether the server would not start with both lists of settings, in this order.
    async fn rejects(&self, first: &[Setting], second: &[Setting]) -> bool {
        matches!(self.start(&[first, second].concat(), &[]).await, Ok(Err(_)))
    }

    /// Returns the values of `keys`, or the last lines of output from a server that would not start.
    async fn start(
        &self,
        settings: &[Setting],
        keys: &[&str],
    ) -> Result<Result<Vec<Option<String>>, String>> {
        let _ = fs::remove_dir_all(self.folder);
        fs::create_dir_all(self.folder)?;
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let (file, log, password) = (self.folder.join("conf"), self.folder.join("log"), random_password()?);
        let own = format!("bind 127.0.0.1\nport {}\nrequirepass {password}\n", address.port());
        fs::write(&file, config::settings(settings).join("\n") + "\n" + &own)?;
        let mut server = self.spawn(&file, &File::create(&log)?)?;
        let ask = async {
            while server.0.try_wait()?.is_none() {
                if let Ok(mut connection) = AdminConnection::connect(address, ServerKind::Redis).await
                    && let Ok([Reply::SimpleString(_)]) = connection.call([&["AUTH", &password]]).await
                {
                    let mut values = Vec::new();
                    for key in keys {
                        let [reply] = connection.call([&["CONFIG", "GET", key]]).await?;
                        values.push(field(&reply, key).map(Into::into));
                    }
                    return Ok(Ok(values));
                }
                sleep(POLL_INTERVAL).await;
            }
            let output = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
            let lines: Vec<_> = output.lines().collect();
            Ok(Err(lines[lines.len().saturating_sub(2)..].join(" ")))
        };
        timeout(START_TIMEOUT, ask).await.context("the trial server does not answer")?
    }

    /// A script around the server could do anything, so the server is then looked for by its usual names.
    fn spawn(&self, file: &Path, log: &File) -> Result<DryRunProcess> {
        let (programs, options) = match self.command {
            [program, _file, options @ ..] if program.ends_with("-server") => {
                (vec![program.as_str()], options)
            }
            _ => (vec!["valkey-server", "redis-server"], &[][..]),
        };
        let spawn = |program| {
            let mut command = Command::new(program);
            command.arg(file).args(options).current_dir(self.folder).stdin(Stdio::null());
            command.stdout(log.try_clone().ok()?).stderr(log.try_clone().ok()?).spawn().ok()
        };
        programs.into_iter().find_map(spawn).map(DryRunProcess).context("cannot find the server's program")
    }
}

impl Drop for DryRunProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
