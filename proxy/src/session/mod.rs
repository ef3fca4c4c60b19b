//! Follows the protocol state of one client's connection.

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

pub(crate) use busy::{allowed_while_busy, ends_a_stall};
pub(crate) use library::ClientLibrary;
pub use migration::MigrationCause;
pub(crate) use pending::ScriptEvent;
pub(crate) use rejection::Rejected;
pub(crate) use retries::RetryDetector;
pub use state::ProtocolState;
