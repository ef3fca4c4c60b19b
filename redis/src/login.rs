//! The credentials that probes use. Clients log in with their own.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Login {
    /// An ACL user; `None` is the default user.
    pub username: Option<String>,
    pub password: Password,
}

/// Any bytes. It cannot be displayed or serialised, so it cannot reach a log by accident.
#[derive(Clone, PartialEq, Eq)]
pub struct Password(Vec<u8>);

impl Password {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self(bytes.into())
    }

    pub fn expose(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Password(..)")
    }
}
