//! Holds what the `apply` and `operate` loops found in their latest passes. Each loop reads the other's outcome, and
//! the status reads both.

use rolecall_api::names::Key;
use rolecall_api::resource::Reason;
use rolecall_api::stored::membership::{Membership, REBOOT_PERIOD};
use rolecall_servers::settings::SettingRefusal;
use rolecall_servers::snapshot::TopologySnapshot;

use super::recovery::RecoveryBlocker;
use super::rollout::{RolloutProgress, Workloads};

/// The `apply` loop publishes this after each pass.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Applied {
    pub generation: i64,
    /// This is `None` unless the StatefulSets are known to match the spec. No pod is restarted then.
    pub workloads: Option<Workloads>,
    /// This is true if the AOF is on by our default, and not because the spec asks for it.
    pub has_default_aof: bool,
    /// This holds the reason and the message for the condition `Applied`.
    pub problem: Option<(Reason, String)>,
}

/// The `operate` loop publishes this after each pass that a switchover does not limit.
#[derive(Clone, Debug)]
pub struct Assessment {
    pub membership: Membership,
    pub snapshot: TopologySnapshot,
    pub master: Result<usize, RecoveryBlocker>,
    pub refusals: RefusedSettings,
    /// This is `None` while no pod may be restarted.
    pub progress: Option<RolloutProgress>,
    pub churn: Option<String>,
    pub resize_failure: Option<String>,
    pub preemption_failure: Option<String>,
}

/// Lists the settings and the users that the servers would not take.
#[derive(Clone, Debug, Default)]
pub struct RefusedSettings {
    /// These are by ordinal, with `None` for a server that has yet to be given its settings.
    pub redis: Vec<Option<Vec<SettingRefusal>>>,
    pub sentinel: Option<String>,
    pub user: Option<String>,
}

impl RefusedSettings {
    /// Returns a message about one refusal, and about the same one for as long as it lasts.
    pub fn first(&self, key: &Key) -> Option<String> {
        let describe = |(ordinal, refusals): (usize, &Option<Vec<SettingRefusal>>)| {
            let pod = key.redis_pod(ordinal);
            Some(match refusals.as_ref()?.first()? {
                SettingRefusal::NeedsRestart(setting) => {
                    format!("{pod} takes {setting} only at a start; run: {}", key.restart_command())
                }
                SettingRefusal::Rejected { key, error } => {
                    format!("{pod} refuses {key} ({error}); correct it, or remove it")
                }
                SettingRefusal::Skipped(key) => {
                    format!("{pod} refuses {key}, and started without it; its log says why")
                }
                SettingRefusal::DataTooLarge(default) => format!(
                    "the data is more than the {default} bytes of maxmemory that {pod} should have, so it keeps a higher one; set maxmemory, or raise the memory"
                ),
                SettingRefusal::Lingers(setting) => {
                    format!(
                        "{pod} keeps the removed {setting} until it restarts; run: {}",
                        key.restart_command()
                    )
                }
            })
        };
        let redis = self
            .redis
            .iter()
            .enumerate()
            .find_map(describe)
            .map(|it| format!("spec.redis.customConfig: {it}"));
        let sentinel = |error| {
            format!("spec.sentinel.customConfig: Sentinel refuses {REBOOT_PERIOD} ({error}); remove it")
        };
        redis.or(self.sentinel.as_ref().map(sentinel))
    }
}
