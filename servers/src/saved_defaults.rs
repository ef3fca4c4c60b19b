//! Keeps a server's default settings inside that server, for the agent and the controller to share.
//!
//! Redis can neither reset a setting nor say what its default was. So the defaults are saved as the key pattern of a
//! user who is switched off. That lasts as long as the process, and is neither data nor replicated.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

pub(crate) const PREFIX: &str = "notes-1:";

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(default)]
pub struct SavedDefaults {
    /// This maps each setting that we have changed to what it would be otherwise, if that is known.
    pub defaults: BTreeMap<String, Option<String>>,
    /// The agent left these settings out, because the server would not start with them.
    pub skipped: BTreeSet<String>,
}

impl SavedDefaults {
    pub const USER: &str = "rolecall-notes";

    /// Returns the ACL rule that stores this. It is in hexadecimal, since a pattern may hold no space.
    pub fn rule(&self) -> String {
        format!("~{PREFIX}{}", hex::encode(serde_json::json!(self).to_string()))
    }

    /// Reads what [`Self::rule`] has stored after the prefix.
    pub(crate) fn decode(text: &str) -> Option<Self> {
        serde_json::from_slice(&hex::decode(text).ok()?).ok()
    }
}
