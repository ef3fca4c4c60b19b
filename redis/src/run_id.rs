//! The identity of a server process.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

/// One run of one server process. An address is no identity: it outlives the process behind it.
#[derive(Clone, Debug, Default, Hash, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct RunId(Arc<str>);

impl From<&str> for RunId {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
