//! Asks a master, between two probes, what [`WriteTracker`] needs to know.
//!
//! Each step is one round trip with its own deadline, so a distant master never looks silent because of it.
//!
//! A login that may run only INFO can learn of missing replicas or a failed snapshot as late as Redis's first refusal
//! of a client.

use std::time::{Duration, Instant};

use rolecall_redis::connection::AdminConnection;
use rolecall_redis::error::RedisResult;
use rolecall_redis::reply::{ErrorCode, field, text};
use rolecall_redis::write_state::WriteState;

use super::writes;
use super::writes::{WriteSettings, WriteTracker};

const INTERVAL: Duration = Duration::from_secs(1);
const MIN_REPLICAS: &str = "min-replicas-to-write";

/// One value lasts for one connection.
#[derive(Default)]
pub struct WriteCheck {
    pub state: Option<WriteState>,
    tracker: WriteTracker,
    checked_at: Option<Instant>,
    /// These belong to the check that is under way.
    probed: Option<String>,
    settings: WriteSettings,
    /// A command that was refused once is not sent again, since each refusal enters the ACL log.
    is_config_refused: bool,
    is_ping_refused: bool,
}

impl WriteCheck {
    /// Takes the sections that a probe has just read, and starts a check if one is due.
    pub fn note_probe(&mut self, sections: String, is_master: bool) {
        if !is_master {
            (self.state, self.checked_at) = (None, None);
        } else if self.checked_at.is_none_or(|at| at.elapsed() >= INTERVAL) {
            self.probed = Some(sections);
        }
    }

    /// Returns whether there is another step to take. The login of a managed proxy may not run CONFIG or PING.
    pub async fn step(&mut self, connection: &mut AdminConnection, is_managed: bool) -> RedisResult<bool> {
        let Some(probed) = &mut self.probed else { return Ok(false) };
        let may_ask_config = !is_managed && !self.is_config_refused && self.settings.min_replicas.is_none();
        if may_ask_config && writes::needs_min_replicas(probed) {
            let [reply] = connection.call([&["CONFIG", "GET", MIN_REPLICAS]]).await?;
            self.settings.min_replicas = field(&reply, MIN_REPLICAS).and_then(|it| it.parse().ok());
            self.is_config_refused = self.settings.min_replicas.is_none();
            return Ok(true);
        }
        let may_ping = !is_managed && !self.is_ping_refused && self.settings.refuses_ping.is_none();
        if may_ping && writes::has_snapshot_failed(probed) {
            // Redis refuses PING exactly when a failed save makes it refuse writes.
            let [reply] = connection.call([&["PING"]]).await?;
            self.settings.refuses_ping = match ErrorCode::of(&reply) {
                Some(code) => (code == ErrorCode::Misconf).then_some(true),
                None => Some(false),
            };
            self.is_ping_refused = self.settings.refuses_ping.is_none();
            return Ok(true);
        }
        let sections = ["memory", "clients", "errorstats"].map(|section| ["INFO", section]);
        let replies = connection.pipeline(&sections).await?;
        let (settings, now) = (std::mem::take(&mut self.settings), Instant::now());
        // A script may have made the server busy since the probe.
        if let Some(texts) = replies.iter().map(text).collect::<Option<Vec<_>>>() {
            probed.push_str(&texts.concat());
            self.state = Some(self.tracker.observe(probed, settings, now));
        }
        (self.probed, self.checked_at) = (None, Some(now));
        Ok(false)
    }
}
