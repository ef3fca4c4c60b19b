//! The settings that only a server's start can apply. They are part of the pod template, so a change rolls out, and
//! a pod that has yet to be replaced restarts its container with the settings that it had.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::membership::{Membership, Setting};

/// CONFIG SET refuses these keys on at least one supported server.
const KEYS: &str = "always-show-logo aof-rewrite-cpulist appenddirname appendfilename bgsave-cpulist bio-cpulist \
    cluster-config-file cluster-databases cluster-port databases dbfilename disable-thp enable-debug-command \
    enable-module-command enable-protected-configs hash-seed io-threads io-threads-do-reads loadmodule logfile \
    mptcp pidfile rdbchecksum rdma-completion-vector rdma-rx-size repl-mptcp server-cpulist set-proc-title \
    socket-mark-id supervised syslog-enabled syslog-facility syslog-ident tcp-backlog unixsocket unixsocketgroup \
    unixsocketperm";

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct BootOnly {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    settings: Vec<Setting>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    renames: BTreeMap<String, String>,
}

pub fn is_boot_only(key: &str) -> bool {
    KEYS.split(' ').any(|listed| listed == key.replace('_', "-"))
}

impl BootOnly {
    pub const ANNOTATION: &str = "rolecall.dev/boot-only";

    pub fn of(membership: &Membership) -> Self {
        let settings = membership.redis_settings.iter().filter(|setting| is_boot_only(&setting.key));
        Self { settings: settings.cloned().collect(), renames: membership.renames.clone() }
    }

    /// Returns `None` if the pod's annotation is missing or cannot be read.
    pub fn of_pod(pod: &Pod) -> Option<Self> {
        serde_json::from_str(pod.annotations().get(Self::ANNOTATION)?).ok()
    }

    /// Returns the membership as a pod with these settings sees it. Modules come before their settings.
    pub fn put_into(self, mut membership: Membership) -> Membership {
        membership.redis_settings.retain(|setting| !is_boot_only(&setting.key));
        membership.redis_settings.splice(..0, self.settings);
        Membership { renames: self.renames, ..membership }
    }
}
