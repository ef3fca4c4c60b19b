//! Follows the protocol state of one client's connection.

mod busy;
#[cfg(test)]
mod fuzz;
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

pub(crate) use busy::allowed_while_busy;
pub(crate) use library::Library;
pub use migration::Cause;
pub(crate) use pending::ScriptNews;
pub(crate) use rejection::Rejected;
pub(crate) use retries::Retries;
pub(crate) use sharing::ends_a_stall;
pub use state::Conversation;
