//! The paths and variables inside a Redis or Sentinel pod. Users' commands and scripts rely on the TLS folder and
//! on the paths outside `/rolecall`.

use crate::names::Component;

pub const AGENT_FOLDER: &str = "/rolecall/bin";
pub const AGENT_BINARY: &str = "/rolecall/bin/rolecall";
pub const MEMBERSHIP_FOLDER: &str = "/rolecall/roster";
pub const USERS_FOLDER: &str = "/rolecall/users";
pub const TLS_FOLDER: &str = "/rolecall/tls";
pub const SOCKET_FOLDER: &str = "/rolecall/run";
pub const SOCKET: &str = "/rolecall/run/server.sock";
/// A Sentinel keeps a copy of its file in this folder on disk, because its [`CONFIG_FOLDER`] is in memory.
pub const KEPT_FOLDER: &str = "/rolecall/kept";
pub const CONFIG_FOLDER: &str = "/redis";
/// This file exists from the pre-stop hook until the next start.
pub const STOPPING_FILE: &str = "/redis/stopping";
/// This file says what the running server calls FAILOVER. The membership may have changed since the server started.
pub const FAILOVER_NAME_FILE: &str = "/redis/failover-name";
pub const TRIAL_FOLDER: &str = "/redis/trial";
pub const DATA_FOLDER: &str = "/data";
pub const SHUTDOWN_FOLDER: &str = "/redis-shutdown";

pub const POD_VARIABLE: &str = "ROLECALL_POD";
pub const PORT_VARIABLE: &str = "REDIS_PORT";
pub const BOOT_ONLY_VARIABLE: &str = "ROLECALL_BOOT_ONLY";
/// This holds the container's memory limit in bytes, or its request if it has no limit.
pub const MEMORY_VARIABLE: &str = "ROLECALL_MEMORY";

pub fn config_file(component: Component) -> &'static str {
    match component {
        Component::Redis => "/redis/redis.conf",
        Component::Sentinel => "/redis/sentinel.conf",
    }
}
