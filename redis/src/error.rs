//! The one error type for a call to Redis or Sentinel.
//!
//! [`RedisError`] says how a call failed. A [`Problem`] is the kind of failure that lasts until someone changes the
//! configuration, so its message names both the cause and the fix. No problem repeats what the server said, because
//! that reply may quote the password that we sent.

use std::io;

use tokio::time::error::Elapsed;
use tracing::trace;

use crate::reply::{ErrorCode, GenericError, Reply};
use crate::tls::Failure;

pub type RedisResult<T> = Result<T, RedisError>;

/// The variants up to `Refused` are in order, from the most to the least likely to come from a working server.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum RedisError {
    #[error("it is busy running a script")]
    Busy,
    #[error("it closed the connection")]
    Closed,
    /// The deadline passed, or the network failed. The server may be alive.
    #[error("it does not answer")]
    Silent,
    #[error("{}", .0.cause())]
    Unusable(Problem),
    /// The connection was refused, which is the only evidence that the process is gone.
    #[error("it is not listening")]
    Refused,
    /// The server answered this command with NOPERM.
    #[error("the user may not run {0}")]
    Denied(String),
    /// The server does not know this command. Its reply is left out, since it quotes the arguments.
    #[error("it has no command {0}")]
    Unknown(String),
    /// The server gave any other error reply.
    #[error("{1}")]
    Rejected(ErrorCode, String),
    /// The caller had a reason of its own not to go on.
    #[error("{0}")]
    Other(String),
}

impl RedisError {
    /// Turns an error reply to `command` into an error, and passes any other reply on.
    pub fn check(reply: Reply, command: &[u8]) -> RedisResult<Reply> {
        match reply {
            Reply::Error(text) => Err(Self::from_reply(&text, command)),
            reply => Ok(reply),
        }
    }

    pub fn from_reply(text: &str, command: &[u8]) -> Self {
        let command = String::from_utf8_lossy(command).into();
        match ErrorCode::parse(text) {
            ErrorCode::Busy => Self::Busy,
            ErrorCode::NoPerm => Self::Denied(command),
            ErrorCode::Generic(GenericError::UnknownCommand) => Self::Unknown(command),
            code => Self::Rejected(code, text.into()),
        }
    }

    pub fn is_error_reply(&self) -> bool {
        matches!(self, Self::Busy | Self::Denied(_) | Self::Unknown(_) | Self::Rejected(..))
    }

    /// Whether the server gave no verdict on the command, so that asking again may succeed with nothing changed.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Busy | Self::Closed | Self::Silent | Self::Refused)
    }

    /// Turns an error reply to a command that rolecall cannot do without into the problem that explains it.
    pub fn diagnose(self, command: &'static str, server: ServerKind) -> Self {
        use ErrorCode::{Generic, NoAuth, WrongPass};
        Self::Unusable(match self {
            Self::Denied(_) => Problem::NoPermission(server),
            Self::Rejected(WrongPass, _) => Problem::WrongPassword(server),
            Self::Rejected(NoAuth, _) => Problem::PasswordNeeded(server),
            Self::Rejected(ErrorCode::Denied, _) => Problem::ProtectedMode,
            Self::Rejected(Generic(GenericError::MaxClients), _) => Problem::Full,
            Self::Rejected(Generic(GenericError::NoPasswordSet), _) => Problem::PasswordUnwanted(server),
            // Before a login, Redis takes no argument over 16 KiB; so no password is that long.
            Self::Rejected(Generic(GenericError::Protocol), _) if command == "AUTH" => {
                Problem::WrongPassword(server)
            }
            Self::Unknown(_) if command == "SENTINEL" => Problem::NotSentinel,
            Self::Unknown(_) | Self::Rejected(..) => Problem::Refuses(command),
            other => return other,
        })
    }

    /// Converts the error of a read or write on a connection that was open.
    pub(crate) fn from_stream(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => Self::Closed,
            _ => Failure::within(&error).map_or_else(|| error.into(), |failure| Problem::Tls(failure).into()),
        }
    }
}

impl From<io::Error> for RedisError {
    fn from(error: io::Error) -> Self {
        trace!(%error, "a connection to a server failed");
        if error.kind() == io::ErrorKind::ConnectionRefused { Self::Refused } else { Self::Silent }
    }
}

impl From<Elapsed> for RedisError {
    fn from(_: Elapsed) -> Self {
        Self::Silent
    }
}

impl From<Problem> for RedisError {
    fn from(problem: Problem) -> Self {
        Self::Unusable(problem)
    }
}

impl Failure {
    /// Finds the TLS failure behind the error of a dial or of a stream.
    pub fn within(error: &io::Error) -> Option<Self> {
        match error.get_ref()?.downcast_ref() {
            Some(RedisError::Unusable(Problem::Tls(failure))) => Some(failure.clone()),
            _ => error.get_ref()?.downcast_ref::<rustls::Error>().map(Self::from),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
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
        self.into()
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
    /// Returns the message without its fix, for where advice about flags would mislead.
    pub fn cause(&self) -> String {
        self.to_string().split(';').next().unwrap_or_default().into()
    }
}
