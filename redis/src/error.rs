//! Why a server that answers cannot be used. Each message names the cause and the fix.
//!
//! None repeats what the server said: its reply may quote the password we sent.

use crate::tls::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ServerKind {
    Redis,
    Sentinel,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Problem {
    #[error("wrong password or user name; correct {} or {}", .0.password_source(), .0.username_flag())]
    WrongPassword(ServerKind),
    #[error("it needs a password; give it in {}", .0.password_source())]
    PasswordNeeded(ServerKind),
    #[error("it has no password, but one was given; set the password there too, or remove {}", .0.password_source())]
    PasswordUnwanted(ServerKind),
    #[error("the user lacks a permission; grant it {}", .0.grants())]
    NoPermission(ServerKind),
    #[error("it does not speak the Redis protocol; check the host and port")]
    NotRedis,
    #[error(
        "it closes the connection without an answer; check that this is a Redis port without TLS, or give --backend-tls-ca-file"
    )]
    HangsUp,
    #[error(
        "it accepts connections but has never answered; check that this is a Redis port, and that Redis is not stopped"
    )]
    NeverAnswers,
    #[error(
        "it runs in cluster mode, which has no single master; use a cluster client, or set cluster-enabled no"
    )]
    ClusterMode,
    #[error("it is a Sentinel; list it with --sentinel instead of --backend")]
    IsSentinel,
    #[error("it is this proxy's own address; list only Redis servers, or listen elsewhere")]
    IsThisProxy,
    #[error("it is not a Sentinel; list Redis servers with --backend")]
    NotSentinel,
    #[error("it monitors no master named {0:?}; set --master-name to a name from SENTINEL MASTERS")]
    UnknownMasterName(String),
    #[error("it is in protected mode; set a password on it, or protected-mode no")]
    ProtectedMode,
    #[error("it has no room for another client; raise its maxclients")]
    Full,
    #[error("it refuses {0}; do not rename or disable that command")]
    Refuses(&'static str),
    #[error(transparent)]
    Tls(Failure),
}

impl ServerKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Redis => "redis",
            Self::Sentinel => "sentinel",
        }
    }

    fn password_source(self) -> &'static str {
        match self {
            Self::Redis => "--password-file (or ROLECALL_PASSWORD)",
            Self::Sentinel => "--sentinel-password-file (or ROLECALL_SENTINEL_PASSWORD)",
        }
    }

    fn username_flag(self) -> &'static str {
        match self {
            Self::Redis => "--username",
            Self::Sentinel => "--sentinel-username",
        }
    }

    fn grants(self) -> &'static str {
        match self {
            Self::Redis => "+info",
            Self::Sentinel => {
                "+sentinel|myid +sentinel|master +sentinel|replicas +sentinel|sentinels +sentinel|get-master-addr-by-name"
            }
        }
    }
}

impl Problem {
    /// The message without its fix.
    pub fn cause(&self) -> String {
        self.to_string().split(';').next().unwrap_or_default().into()
    }

    /// Reads an error reply to `command`.
    pub fn from_reply(error: &str, command: &'static str, server: ServerKind) -> Self {
        match error.split(' ').next() {
            Some("WRONGPASS") => Self::WrongPassword(server),
            Some("NOAUTH") => Self::PasswordNeeded(server),
            Some("NOPERM") => Self::NoPermission(server),
            Some("DENIED") => Self::ProtectedMode,
            _ if error.starts_with("ERR max number of clients") => Self::Full,
            _ if error.starts_with("ERR AUTH") && error.contains("without any password") => {
                Self::PasswordUnwanted(server)
            }
            // Before a login, Redis takes no argument over 16 KiB; so no password is that long.
            _ if command == "AUTH" && error.starts_with("ERR Protocol error") => Self::WrongPassword(server),
            _ if command == "SENTINEL" && error.starts_with("ERR unknown command") => Self::NotSentinel,
            _ => Self::Refuses(command),
        }
    }
}
