//! Decides when to stop restoring an object that another field manager keeps rewriting.
//!
//! The third rewrite within an hour starts a backoff, during which we leave the object alone. The backoff ends once the
//! other writer has been quiet for long enough, or when a person changes the spec.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use itertools::Itertools;
use kube::api::ObjectMeta;
use rolecall_api::names::FIELD_MANAGER;

const MAX_REWRITES: usize = 3;
const WINDOW: Duration = Duration::from_secs(3600);
/// The backoff doubles each time, since the other writer may be quiet only because we are.
const FIRST_BACKOFF: Duration = Duration::from_secs(900);
const MAX_NAMES: usize = 3;

#[derive(Default)]
pub struct FieldConflict {
    /// The latest rewrite comes first.
    rewritten_at: Vec<Instant>,
    writers: BTreeSet<String>,
    is_backing_off: bool,
    backoffs: u32,
}

impl FieldConflict {
    pub fn note_rewrite(&mut self, live: &ObjectMeta, now: Instant) {
        // After a backoff, one rewrite is enough to start the next.
        self.rewritten_at.retain(|at| self.backoffs > 0 || now.duration_since(*at) < WINDOW);
        self.rewritten_at.insert(0, now);
        self.rewritten_at.truncate(MAX_REWRITES);
        if !self.is_backing_off && self.writers.len() < MAX_NAMES {
            self.writers.extend(latest_writer(live));
        }
        self.is_backing_off |= self.rewritten_at.len() == MAX_REWRITES;
    }

    /// Ends a backoff once the other writer has been quiet for long enough.
    pub fn review(&mut self, now: Instant) {
        let quiet_for = self.rewritten_at.first().map_or(Duration::ZERO, |at| now.duration_since(*at));
        if self.is_backing_off && quiet_for > FIRST_BACKOFF * (1 << self.backoffs.min(8)) {
            (self.is_backing_off, self.backoffs) = (false, self.backoffs + 1);
        }
    }

    /// A person wants the object written again. If the other writer is still there, its next rewrite shows that.
    pub fn resume(&mut self) {
        (self.is_backing_off, self.backoffs) = (false, 0);
    }

    /// Describes the other writer for as long as we back off.
    pub fn other_writer(&self) -> Option<String> {
        let names = self.writers.iter().map(|name| format!("{name:?}")).join(" or ");
        self.is_backing_off.then(|| match names.is_empty() {
            true => {
                format!("A writer that only removes fields, or that also calls itself {FIELD_MANAGER:?},")
            }
            false => format!("The field manager {names}"),
        })
    }
}

pub fn latest_writer(metadata: &ObjectMeta) -> Option<String> {
    let others = (metadata.managed_fields.iter().flatten()).filter(|it| {
        it.manager.as_deref() != Some(FIELD_MANAGER) && it.subresource.as_deref() != Some("status")
    });
    others.max_by_key(|entry| entry.time.as_ref().map(|time| time.0))?.manager.clone()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_third_rewrite_in_an_hour_starts_a_backoff_and_each_one_is_longer() {
        let entry = |manager, second, subresource: Option<&str>| json!({"manager": manager, "time": format!("2026-01-01T00:00:0{second}Z"), "subresource": subresource});
        let entries = [
            entry("helm", 1, None),
            entry("rival", 2, None),
            entry("kube", 3, Some("status")),
            entry("rolecall", 4, None),
        ];
        let live = serde_json::from_value(json!({"managedFields": entries})).unwrap();
        let (mut conflict, start) = (FieldConflict::default(), Instant::now());
        let minute = |count: u64| start + Duration::from_secs(60 * count);
        for at in [0, 40, 80, 120, 130] {
            assert_eq!(conflict.other_writer(), None, "{at}");
            conflict.note_rewrite(&live, minute(at));
        }
        for (quiet_until, ends_at) in [(145, 146), (176, 177), (237, 238)] {
            conflict.review(minute(quiet_until));
            assert_eq!(conflict.other_writer().unwrap(), "The field manager \"rival\"");
            conflict.review(minute(ends_at));
            assert_eq!(conflict.other_writer(), None);
            conflict.note_rewrite(&live, minute(ends_at));
        }
    }
}
