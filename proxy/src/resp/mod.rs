//! Follows RESP frames as they stream past, and the state that they leave on a connection.
//!
//! The trackers accept only what is plainly well formed. On anything else they stop counting and
//! let the bytes through, so that Redis gives its own answer.
//!
//! Ordinary commands are only counted. The few that matter to a move are kept in `pending` until
//! their reply shows whether Redis accepted them, and then in `session`. `command` has the
//! commands that this release knows, and `command_table` what the server says of the others.

mod allowance;
mod blocking;
mod busy;
mod command;
mod command_info;
mod command_table;
mod conversation;
#[cfg(test)]
mod fuzz;
mod habit;
mod head;
mod length;
mod library;
#[cfg(test)]
mod move_tests;
mod pending;
mod rejection;
mod reply;
mod request;
mod retries;
mod session;
mod shareable;
mod successor;
#[cfg(test)]
mod tests;
mod words;

pub(crate) use busy::allowed_while_busy;
pub(crate) use command_info::CommandInfo;
pub(crate) use command_table::CommandTable;
pub use conversation::Conversation;
pub(crate) use habit::ends_a_stall;
pub(crate) use library::Library;
pub(crate) use pending::ScriptNews;
pub(crate) use rejection::Rejected;
pub(crate) use reply::Replies;
pub(crate) use retries::Retries;
pub(crate) use shareable::{Batch, DEEPEST, LARGE};
pub use successor::Cause;
pub(crate) use words::encode;
