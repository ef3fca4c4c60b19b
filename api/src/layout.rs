//! Where things are in a pod. Users' commands and scripts rely on those outside `/rolecall`, and on those of TLS.

use crate::names::Component;

pub const AGENT_FOLDER: &str = "/rolecall/bin";
pub const AGENT_BINARY: &str = "/rolecall/bin/rolecall";
pub const MEMBERSHIP_FOLDER: &str = "/rolecall/roster";
pub const USERS_FOLDER: &str = "/rolecall/users";
pub const TLS_FOLDER: &str = "/rolecall/tls";
pub const SOCKET_FOLDER: &str = "/rolecall/run";
pub const SOCKET: &str = "/rolecall/run/server.sock";
/// On disk, for a Sentinel, whose [`CONFIG_FOLDER`] is in memory.
pub const KEPT_FOLDER: &str = "/rolecall/kept";
pub const CONFIG_FOLDER: &str = "/redis";
/// Exists from the pre-stop hook until the next start.
pub const STOPPING_FILE: &str = "/redis/stopping";
/// What the running server calls FAILOVER. The membership may have changed since it started.
pub const FAILOVER_NAME_FILE: &str = "/redis/failover-name";
pub const TRIAL_FOLDER: &str = "/redis/trial";
pub const DATA_FOLDER: &str = "/data";
pub const SHUTDOWN_FOLDER: &str = "/redis-shutdown";

pub const POD_VARIABLE: &str = "ROLECALL_POD";
pub const PORT_VARIABLE: &str = "REDIS_PORT";
pub const BOOT_ONLY_VARIABLE: &str = "ROLECALL_BOOT_ONLY";
/// In bytes: the container's limit, or else its request.
pub const MEMORY_VARIABLE: &str = "ROLECALL_MEMORY";

pub fn config_file(component: Component) -> &'static str {
    match component {
        Component::Redis => "/redis/redis.conf",
        Component::Sentinel => "/redis/sentinel.conf",
    }
}
