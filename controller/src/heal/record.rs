//! Who was master last. It is kept with the volumes, since after a cold start nothing else says.

use serde::{Deserialize, Serialize};

use crate::survey::Node;

/// Enough for a volume that has missed several failovers to be known as old.
const MOST_HISTORIES: usize = 16;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    pub ordinal: Option<usize>,
    /// Absent if only Sentinel has told us of this master. Then its own history is not listed.
    pub run_id: Option<String>,
    /// The masters' replication ids, newest first.
    pub histories: Vec<String>,
}

impl Record {
    pub fn with_master(mut self, ordinal: usize, node: &Node) -> Self {
        let history = &node.info.history.id;
        self.histories.retain(|earlier| earlier != history);
        self.histories.insert(0, history.clone());
        self.histories.truncate(MOST_HISTORIES);
        Self { ordinal: Some(ordinal), run_id: Some(node.info.run_id.to_string()), ..self }
    }

    /// Sentinel may have failed over while no controller was looking.
    pub fn corrected(&self, named: Option<usize>) -> Self {
        match named {
            Some(_) if named != self.ordinal => Self { ordinal: named, run_id: None, ..self.clone() },
            _ => self.clone(),
        }
    }

    /// The last master's own history, if we have seen it.
    pub fn current_history(&self) -> Option<&str> {
        self.run_id.as_ref().and(self.histories.first()).map(String::as_str)
    }

    /// 0 for the newest history.
    pub fn age(&self, node: &Node) -> Option<usize> {
        self.histories.iter().position(|history| *history == node.info.history.id)
    }
}
