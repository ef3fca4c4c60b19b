//! Talks to the API server: [`requests`] with deadlines, the [`cache`] of watched objects, and what loops that call it
//! share.

pub mod cache;
pub mod requests;
pub mod supervise;
pub mod throttle;
pub mod ticker;
pub mod trim;
pub mod watcher;
