//! The version of everything that rolecall stores for an instance.
//!
//! One number covers the ConfigMap, the internal Secret, our annotations and the files on a volume. The ConfigMap,
//! the Secret and the StatefulSets carry it in an annotation, and a volume in a file. Whatever carries none is
//! version 1. Raise it when an earlier release would misread or drop something, and add a migration.
//!
//! | Version | What is new in it |
//! |---|---|
//! | 2 | The annotation `rolecall.dev/defaults`, which decides what an empty spec means; see the controller's migration |

pub const VERSION: u32 = 2;
pub const ANNOTATION: &str = "rolecall.dev/format";

#[derive(Debug, PartialEq, Eq)]
pub enum BadVersion {
    Damaged,
    Newer(u32),
}

/// Returns the version that a marker states, if this release can read that version.
pub fn version(marker: Option<&str>) -> Result<u32, BadVersion> {
    match marker.map_or(Ok(1), |text| text.trim().parse()) {
        Ok(0) | Err(_) => Err(BadVersion::Damaged),
        Ok(version @ 1..=VERSION) => Ok(version),
        Ok(newer) => Err(BadVersion::Newer(newer)),
    }
}
