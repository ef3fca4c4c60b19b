//! What the agent and the controller know of one run of a server, kept in that server.
//!
//! Redis can neither reset a setting nor say what its default was. The notes are the key pattern of a
//! user who is switched off: that lasts as long as the process, and is neither data nor replicated.

use std::collections::{BTreeMap, BTreeSet};

use rolecall_redis::reply::{Reply, items, text};
use serde::{Deserialize, Serialize};

const PREFIX: &str = "notes-1:";

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(default)]
pub struct SavedDefaults {
    /// For each setting that we have changed, what it would be otherwise, if that is known.
    pub defaults: BTreeMap<String, Option<String>>,
    /// Settings with which the server would not start.
    pub skipped: BTreeSet<String>,
}

impl SavedDefaults {
    pub const USER: &str = "rolecall-notes";

    /// An ACL rule. Hexadecimal, since a pattern may hold no space.
    pub fn rule(&self) -> String {
        format!("~{PREFIX}{}", hex::encode(serde_json::json!(self).to_string()))
    }

    /// From the reply to ACL GETUSER, whose shape differs between versions.
    pub fn find(reply: &Reply) -> Option<Self> {
        match text(reply) {
            Some(text) => serde_json::from_slice(&hex::decode(text.split_once(PREFIX)?.1).ok()?).ok(),
            None => items(reply).iter().find_map(Self::find),
        }
    }
}
