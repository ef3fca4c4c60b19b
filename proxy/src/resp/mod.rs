//! Follows RESP frames as they stream past, without buffering or changing them.
//!
//! The trackers accept only what is plainly well formed. On anything else they stop counting and
//! let the bytes through, so that Redis gives its own answer.

mod command;
mod conversation;
mod length;
mod reply;
mod request;
#[cfg(test)]
mod tests;

pub use conversation::Conversation;
