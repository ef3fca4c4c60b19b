//! Holds the credentials of rolecall's own connections. Clients log in with theirs.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Login {
    /// This names an ACL user. `None` means the default user.
    pub username: Option<String>,
    pub password: Password,
}

/// A password may be any bytes. It cannot be displayed or serialised, so it cannot reach a log by accident.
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
