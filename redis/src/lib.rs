//! The one way to talk to Redis and Sentinel. It knows nothing of the relay or of Kubernetes.

pub mod client;
pub mod commands;
pub mod endpoint;
pub mod error;
pub mod info;
pub mod locality;
pub mod login;
pub mod run_id;
pub mod sentinel;
pub mod socket;
pub mod stream;
pub mod tls;
pub mod transport;
pub mod write_state;
