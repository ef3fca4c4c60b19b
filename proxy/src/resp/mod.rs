//! Finds where RESP frames end as they stream past.
//!
//! The framers accept only what is plainly well formed. On anything else they stop counting and
//! let the bytes through, so that Redis gives its own answer.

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
