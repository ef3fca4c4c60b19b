//! Finds where RESP frames end as they stream past, without buffering them.
//!
//! The framers accept only what is plainly well formed. On anything else they stop counting and
//! let the bytes through, so that Redis gives its own answer. What a frame means for its connection is the business of
//! [`session`](crate::session).
//!
//! | Module | Job |
//! |---|---|
//! | `request` | It frames commands, looks each up in the command table, and keeps the `words` of those that matter. |
//! | `reply` | It frames RESP2 and RESP3 replies and pushes, whose first bytes can be kept in a `head`. |
//! | `batch` | It frames commands strictly, for a connection that several clients share. |
//! | `length` | It reads the headers for all three. |

pub(crate) mod batch;
pub(crate) mod head;
pub(crate) mod length;
pub(crate) mod reply;
pub(crate) mod request;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod words;

pub(crate) use batch::{LARGE_PAYLOAD, MAX_SHARED_PIPELINE, ShareableBatch};
pub(crate) use reply::ReplyFramer;
pub(crate) use words::encode;
