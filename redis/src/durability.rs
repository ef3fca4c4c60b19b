//! How many servers have a write before its client hears of it.

use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize, strum::Display, strum::EnumString,
)]
#[strum(ascii_case_insensitive)]
pub enum Durability {
    /// A reply waits for the replicas that are in sync. If there is none, the master goes on alone.
    #[default]
    Preferred,
    /// A reply waits for the replicas that are in sync. If there is none, writes are held and then refused.
    Required,
    /// A reply waits for no replica.
    Async,
}
