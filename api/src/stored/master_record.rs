//! The record of which server was master last. It is kept for as long as the volumes, because after a cold start
//! nothing else can tell.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use rolecall_redis::info::ServerInfo;
use serde::{Deserialize, Serialize};

use super::external_master::ExternalMaster;
use crate::names::RECORD_ANNOTATION;

/// This is enough to recognise a volume that has missed several failovers as old.
const MAX_HISTORIES: usize = 16;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Record {
    pub ordinal: Option<usize>,
    /// This is absent if only Sentinel has told us of this master. Its own history is then not listed.
    pub run_id: Option<String>,
    /// Sentinel's config epoch for this master. A Sentinel with a lower one is out of date.
    pub epoch: u64,
    /// The masters' replication ids, newest first.
    pub histories: Vec<String>,
    /// The pods that have been told to follow this master.
    pub followers: BTreeSet<usize>,
    /// The number of pods at the time, or 0 if that is not known.
    pub size: usize,
    /// The pods that scaling has added, and that have yet to sync.
    pub newcomers: BTreeSet<usize>,
    /// The external master that the instance began as a copy of.
    #[serde(rename = "outsider", skip_serializing_if = "Option::is_none")]
    pub external_master: Option<Box<ExternalMaster>>,
}

impl Record {
    /// Returns `None` if the record is damaged. An instance that has never had a master has the default record.
    pub fn in_secret(secret: &Secret) -> Option<Self> {
        let text = secret.annotations().get(RECORD_ANNOTATION);
        text.map_or_else(|| Some(Self::default()), |text| serde_json::from_str(text).ok())
    }

    pub fn with_master(mut self, ordinal: usize, info: &ServerInfo, epoch: u64) -> Self {
        let (history, run_id) = (&info.history.id, Some(info.run_id.to_string()));
        self.histories.retain(|earlier| earlier != history);
        self.histories.insert(0, history.clone());
        self.histories.truncate(MAX_HISTORIES);
        if self.run_id != run_id {
            self.followers.clear();
        }
        Self { ordinal: Some(ordinal), run_id, epoch, ..self }
    }

    pub fn with_members(mut self, size: usize, has_synced: impl Fn(usize) -> bool) -> Self {
        self.newcomers =
            (0..size).filter(|ordinal| self.is_newcomer(*ordinal) && !has_synced(*ordinal)).collect();
        Self { size, ..self }
    }

    /// Whether scaling has added that pod. Whatever its volume holds is from before it was scaled away.
    pub fn is_newcomer(&self, ordinal: usize) -> bool {
        let was_added = self.newcomers.contains(&ordinal) || (1..=ordinal).contains(&self.size);
        was_added && self.ordinal != Some(ordinal)
    }

    /// Returns the record as corrected by Sentinel, which may have failed over while no controller was looking.
    pub fn corrected(&self, named: usize, epoch: u64) -> Self {
        match self.ordinal {
            Some(_) if epoch <= self.epoch => self.clone(),
            Some(ordinal) if ordinal == named => Self { epoch, ..self.clone() },
            _ => Self { ordinal: Some(named), run_id: None, epoch, ..self.clone() },
        }
    }

    /// Whether this very process is the last master.
    pub fn is_of(&self, info: &ServerInfo) -> bool {
        self.run_id == Some(info.run_id.to_string())
    }

    /// Returns the last master's own replication id, if we have seen it.
    pub fn current_history(&self) -> Option<&str> {
        self.run_id.as_ref().and(self.histories.first()).map(String::as_str)
    }

    /// Returns how many masters ago that server's replication id was current, or `None` if we never saw it.
    pub fn age(&self, info: &ServerInfo) -> Option<usize> {
        self.histories.iter().position(|history| *history == info.history.id)
    }
}
