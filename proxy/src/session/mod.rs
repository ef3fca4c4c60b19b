//! Follows the protocol state of one client's connection. It does no I/O.
//!
//! The relay shows a [`ProtocolState`] all the bytes in both directions, and asks it what is safe: whether the
//! connection may pause, migrate or share, and whether a command may be sent again. What each command does comes from
//! the table in [`rolecall_redis::commands`].
//!
//! | Module | Job |
//! |---|---|
//! | `state` | It pairs commands with replies, and follows transactions. |
//! | `pending` | It keeps the few commands whose reply matters, until that reply comes. |
//! | `settings` | It keeps what Redis has accepted of them, such as the login, the database and the subscriptions. |
//! | `migration` | It decides whether the connection can move to another server, and makes the replay. |
//! | `rejection` | It hides errors such as `-LOADING`, where the command can safely be sent again. |
//! | `writes` | It tells which replies must wait for the replicas. |
//! | `sharing` | It decides when the client may join a shared connection. |
//! | `busy` | It picks the commands that may pass while the master is stalled. |
//! | `library`, `retries` | They recognise a client that sends a held command again. |

mod busy;
mod library;
mod migration;
#[cfg(test)]
mod migration_tests;
mod pending;
mod rejection;
mod retries;
mod settings;
mod sharing;
mod state;
#[cfg(test)]
mod tests;
mod writes;

pub(crate) use busy::{allowed_while_busy, ends_a_stall};
pub(crate) use library::ClientLibrary;
pub use migration::MigrationCause;
pub(crate) use pending::ScriptEvent;
pub(crate) use rejection::Rejected;
pub(crate) use retries::RetryDetector;
pub use state::ProtocolState;
pub(crate) use writes::begins_with_read;
