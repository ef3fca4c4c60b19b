//! Talks to the API server.
//!
//! [`requests`] sends requests with deadlines, and [`watcher`] fills the [`cache`]. The loops that use them are
//! paced by a [`ticker`], limited by a [`throttle`], and restarted by [`supervise`].

pub mod cache;
pub mod cluster;
pub mod requests;
pub mod supervise;
pub mod throttle;
pub mod ticker;
pub mod trim;
pub mod watcher;
