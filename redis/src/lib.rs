//! The one way to talk to Redis and Sentinel. It knows nothing of the relay or of Kubernetes.
//!
//! Each layer uses only those below it.
//!
//! | Layer | Modules |
//! |---|---|
//! | Asking a server | [`client`] has deadlines and reconnects. Start there |
//! | Opening a connection | [`transport`] holds the current TLS settings and passwords, and [`locality`] picks the source address |
//! | One open connection | [`connection`] sends commands and reads replies, and leaves deadlines to its caller |
//! | What a server said | [`info`] models a Redis server, and [`sentinel`] models a Sentinel's view of its master |
//! | What went wrong | [`error`] has the one error type |
//! | Commands | [`commands`] says whether each writes, blocks, leaves state or may share a connection |
//! | Replies | [`reply`] reads values and error codes |
//! | Bytes | [`socket`], [`stream`] and [`tls`], which the relay uses too |
//! | Plain values | [`durability`], [`endpoint`], [`login`], [`quorum`], [`run_id`] and [`write_state`] |

pub mod client;
pub mod commands;
pub mod connection;
pub mod durability;
pub mod endpoint;
pub mod error;
#[cfg(feature = "examples")]
mod for_tests;
pub mod info;
pub mod locality;
pub mod login;
pub mod quorum;
pub mod reply;
pub mod run_id;
pub mod sentinel;
pub mod socket;
pub mod stream;
pub mod tls;
pub mod transport;
pub mod write_state;
