//! Does all that must happen before a server starts.
//!
//! It waits for the pod's volumes, adds the image's `modules`, tries the settings in a `dry_run`, and writes the
//! `config` file. A pod that was the master also waits here for Sentinel to replace it.

pub mod config;
pub mod dry_run;
pub mod modules;

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use dry_run::DryRun;
use rolecall_api::memory::Grant;
use rolecall_api::names::Component;
use rolecall_api::stored::membership::{Membership, Setting};
use rolecall_api::stored::tls::Tls;
use rolecall_api::{layout, memory};
use rolecall_redis::error::RedisError;
use rolecall_redis::quorum::is_majority;
use rolecall_servers::saved_defaults::SavedDefaults;
use rolecall_servers::snapshot::TopologySnapshot;
use tokio::time::sleep;
use tracing::{info, warn};

use super::repair;
use crate::certificates;
use crate::pod::LocalPod;
use crate::volume::atomic_write::write_privately;
use crate::volume::data_files::{DataFiles, UNUSED};
use crate::volume::format;
use crate::volume::sentinel_file::SentinelFile;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A volume follows its ConfigMap within about a minute.
const MEMBERSHIP_TIMEOUT: Duration = Duration::from_secs(180);
const APPEND_ONLY: &str = "appendonly";

/// Writes the configuration file. The pod that it returns has only the settings and users that the server accepts.
pub async fn prepare(command: &[String]) -> Result<LocalPod> {
    let started = Instant::now();
    let (mut pod, address) = loop {
        let pod = LocalPod::read()?;
        // Just after TLS is turned on or off, the volume may still have the Secret from before.
        let is_current = pod.users.tls.is_some() == Path::new(layout::TLS_FOLDER).exists();
        if let Some(address) = pod.address().filter(|_| is_current) {
            break (pod, address);
        }
        ensure!(
            started.elapsed() < MEMBERSHIP_TIMEOUT,
            "{} is not in the roster, or was made for another spec.tls; see the RedisFailover's status",
            pod.name
        );
        sleep(POLL_INTERVAL).await;
    };
    // The file exists only if an earlier container was stopped.
    let _ = fs::remove_file(layout::STOPPING_FILE);
    if let Some(tls) = &pod.users.tls {
        certificates::write_files(tls).context("cannot write the certificates")?;
    }
    let config = match pod.component {
        Component::Sentinel => sentinel_config(&pod, address, pod.users.tls.as_ref()),
        Component::Redis => {
            let data = Path::new(layout::DATA_FOLDER);
            format::check_and_mark(data)?;
            let name = rolecall_servers::switchover::command(&pod.membership, &pod.users);
            write_privately(layout::FAILOVER_NAME_FILE, &name).context("cannot write to the pod's volume")?;
            let bytes = env::var(layout::MEMORY_VARIABLE).ok().and_then(|bytes| bytes.parse().ok());
            let grant = bytes.map(|bytes| Grant { bytes });
            let dry_run = DryRun { command, folder: Path::new(layout::TRIAL_FOLDER) };
            let saved = choose_settings(&mut pod, grant, &dry_run, data, &modules::FOLDERS).await?;
            let master = wait_for_successor(&pod, address).await.unwrap_or(config::NOBODY);
            config::redis(&pod, address, master, &saved)
        }
    };
    write_config(&pod, &config)?;
    Ok(pod)
}

pub fn sentinel_config(pod: &LocalPod, address: SocketAddr, tls: Option<&Tls>) -> String {
    config::sentinel(pod, address, tls, &SentinelFile::of_pod().read())
}

pub fn write_config(pod: &LocalPod, config: &str) -> Result<()> {
    let file = layout::config_file(pod.component);
    write_privately(file, config).with_context(|| format!("cannot write {file}"))
}

pub(super) async fn choose_settings(
    pod: &mut LocalPod,
    grant: Option<Grant>,
    dry_run: &DryRun<'_>,
    data: &Path,
    module_folders: &[&str],
) -> Result<SavedDefaults> {
    let (membership, mut saved) = (&mut pod.membership, SavedDefaults::default());
    let has_users_own = !membership.redis_settings.is_empty();
    membership.redis_settings = memory::settings(membership, grant, dry_run.command);
    // Modules come first, since a setting may be one of theirs.
    let bundled = modules::bundled(module_folders, &membership.redis_settings, dry_run.command);
    let bundled = dry_run.check_modules(&membership.redis_settings, bundled).await;
    membership.redis_settings.splice(..0, bundled);
    if has_users_own {
        (membership.redis_settings, saved) =
            dry_run.check_settings(std::mem::take(&mut membership.redis_settings)).await;
    }
    // With TLS 1.3, Redis 6 can freeze in a switchover, which would therefore be refused.
    if pod.users.tls.is_some() && dry_run.is_redis_6().await {
        membership.redis_settings.push(Setting::new("tls-protocols", &["TLSv1.2"]));
    }
    dry_run.check_users(&membership.redis_settings, &mut pod.users.accounts.named).await;
    let wants_aof =
        membership.redis_setting(APPEND_ONLY).is_some_and(|value| value.eq_ignore_ascii_case("yes"));
    if !wants_aof && takes_no_snapshots(membership, dry_run.command) {
        set_old_data_aside(&DataFiles::new(data, membership))?;
    }
    let starts_with_aof = DataFiles::new(data, membership).starts_with_aof(wants_aof);
    if starts_with_aof != wants_aof && !memory::is_on_command_line(APPEND_ONLY, dry_run.command) {
        let value = if starts_with_aof { "yes" } else { "no" };
        membership.redis_settings.push(Setting::new(APPEND_ONLY, &[value]));
        saved.defaults.insert(APPEND_ONLY.into(), Some("no".into()));
    }
    membership.redis_settings.extend(repair::boot_setting(data));
    Ok(saved)
}

/// The command line overrides the settings, so with either option there the server may persist its data.
fn takes_no_snapshots(membership: &Membership, command: &[String]) -> bool {
    membership.redis_setting("save").is_some_and(|value| value.trim().is_empty())
        && !["save", APPEND_ONLY].iter().any(|key| memory::is_on_command_line(key, command))
}

/// Nothing has kept those files up to date, so loading them would bring deleted keys back.
fn set_old_data_aside(data: &DataFiles) -> Result<()> {
    let aside = data.set_aside(UNUSED).context("cannot move old data files aside; check the pod's volume")?;
    if let Some(aside) = aside {
        warn!(
            "the settings persist nothing, so the old data files are not loaded; they are now in {}, in place of \
             any earlier ones, and you may delete them",
            aside.display()
        );
    }
    Ok(())
}

/// A master that came back as a replica would answer Sentinel's pings, and so put off its own
/// replacement for half a minute. It keeps its port closed instead.
async fn wait_for_successor(pod: &LocalPod, address: SocketAddr) -> Option<SocketAddr> {
    let deadline = Instant::now() + pod.membership.down_after() + pod.membership.failover_allowance();
    for round in 0.. {
        let snapshot = TopologySnapshot::take(&pod.membership, &pod.users).await;
        if Instant::now() > deadline || !awaits_successor(&snapshot, pod.ordinal, address) {
            return snapshot.named().filter(|master| *master != address);
        }
        if round == 0 {
            info!("this pod was the master; waiting for Sentinel to replace it");
        }
        sleep(2 * POLL_INTERVAL).await;
    }
    None
}

pub fn awaits_successor(snapshot: &TopologySnapshot, ordinal: usize, address: SocketAddr) -> bool {
    let mut others = snapshot.servers.iter().enumerate().filter(|(other, _)| *other != ordinal);
    let has_successor = others.any(|(_, info)| match info {
        Ok(info) => info.priority > 0 || info.claims_master(),
        // That server has yet to start, and will be unpromotable when it does.
        Err(RedisError::Refused) => false,
        Err(_) => true,
    });
    // A new pod's network may not work at once, so silence may hide Sentinels that name us.
    let may_name_us = snapshot.sentinels.iter().filter(|sentinel| match sentinel {
        Ok(sentinel) => sentinel.view.as_ref().is_some_and(|view| view.master == address),
        Err(error) => *error == RedisError::Silent,
    });
    has_successor && is_majority(may_name_us.count(), snapshot.sentinels.len())
}
