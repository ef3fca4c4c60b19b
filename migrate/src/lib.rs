//! Moves users from other tools to rolecall.
//!
//! [`convert`] translates the files of HAProxy and of other operators, offline. [`adopt`] takes over a live instance.

pub mod adopt;
pub mod convert;
