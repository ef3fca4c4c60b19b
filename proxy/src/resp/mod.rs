//! Finds where RESP frames end as they stream past.
//!
//! The framers accept only what is plainly well formed. On anything else they stop counting and
//! let the bytes through, so that Redis gives its own answer.

pub(crate) mod allowance;
pub(crate) mod blocking;
pub(crate) mod command;
pub(crate) mod command_info;
pub(crate) mod command_table;
pub(crate) mod head;
pub(crate) mod length;
pub(crate) mod reply;
pub(crate) mod request;
pub(crate) mod shareable;
pub(crate) mod words;

pub(crate) use command_info::CommandInfo;
pub(crate) use command_table::LearnedCommands;
pub(crate) use reply::ReplyFramer;
pub(crate) use shareable::{LARGE_PAYLOAD, MAX_SHARED_PIPELINE, ShareableBatch};
pub(crate) use words::encode;
