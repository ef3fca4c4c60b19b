//! Reads values and error codes out of a server's replies.
//!
//! This is the only place that looks at the text of an error reply. Everything else matches on [`ErrorCode`].

use std::borrow::Cow;

use itertools::Itertools;
pub use redis_protocol::resp2::types::OwnedFrame as Reply;

/// The first word of an error reply, which Redis keeps stable across releases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::EnumString)]
#[strum(serialize_all = "UPPERCASE")]
pub enum ErrorCode {
    Busy,
    /// The server is in protected mode.
    Denied,
    /// The code is `ERR`, so only the rest of the text tells one cause from another.
    #[strum(disabled)]
    Generic(GenericError),
    Loading,
    Misconf,
    NoAuth,
    NoPerm,
    NoReplicas,
    WrongPass,
    Other,
}

/// The kinds of `ERR` reply that rolecall tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GenericError {
    /// CONFIG SET named a setting that is immutable or protected.
    FixedSetting,
    MaxClients,
    /// AUTH was sent to a server that has no password.
    NoPasswordSet,
    Protocol,
    UnknownCommand,
    Other,
}

impl ErrorCode {
    /// Returns `None` if the reply is not an error.
    pub fn of(reply: &Reply) -> Option<Self> {
        let Reply::Error(text) = reply else { return None };
        Some(Self::parse(text))
    }

    /// Like [`Self::of`], for a reply that is still encoded.
    pub fn of_encoded(reply: &[u8]) -> Option<Self> {
        Some(Self::parse(String::from_utf8_lossy(reply.strip_prefix(b"-")?).trim_end()))
    }

    pub fn parse(text: &str) -> Self {
        let (code, message) = text.split_once(' ').unwrap_or((text, ""));
        match code {
            "ERR" => Self::Generic(GenericError::parse(message)),
            _ => code.parse().unwrap_or(Self::Other),
        }
    }
}

impl GenericError {
    fn parse(message: &str) -> Self {
        match message {
            _ if message.starts_with("max number of clients") => Self::MaxClients,
            _ if message.starts_with("AUTH") && message.contains("without any password") => {
                Self::NoPasswordSet
            }
            _ if message.starts_with("CONFIG SET") && message.contains("can't set") => Self::FixedSetting,
            _ if message.starts_with("Protocol error") => Self::Protocol,
            _ if message.starts_with("unknown command") => Self::UnknownCommand,
            _ => Self::Other,
        }
    }
}

/// Returns the text of a string reply.
pub fn text(reply: &Reply) -> Option<Cow<'_, str>> {
    match reply {
        Reply::BulkString(bytes) | Reply::SimpleString(bytes) => Some(String::from_utf8_lossy(bytes)),
        _ => None,
    }
}

/// Returns the elements of an array reply. Any other reply has none.
pub fn items(reply: &Reply) -> &[Reply] {
    match reply {
        Reply::Array(items) => items,
        _ => &[],
    }
}

/// Looks up a value in an array of alternating names and values, such as the reply to CONFIG GET.
pub fn field<'a>(record: &'a Reply, name: &str) -> Option<Cow<'a, str>> {
    text(value(record, name)?)
}

/// Like [`field`], for a value of any type.
pub(crate) fn value<'a>(record: &'a Reply, name: &str) -> Option<&'a Reply> {
    items(record).iter().tuples().find_map(|(key, value)| (text(key)? == name).then_some(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_known_by_its_whole_first_word() {
        use ErrorCode::{Busy, Generic, NoAuth, Other};
        for (encoded, code) in [
            ("-BUSY Redis is busy running a script.\r\n", Some(Busy)),
            ("-BUSYKEY Target key name already exists.\r\n", Some(Other)),
            ("-NOAUTH\r\n", Some(NoAuth)),
            ("-ERR max number of clients reached\r\n", Some(Generic(GenericError::MaxClients))),
            ("-ERR unknown command 'NOAUTH'\r\n", Some(Generic(GenericError::UnknownCommand))),
            ("-ERR syntax error\r\n", Some(Generic(GenericError::Other))),
            ("+BUSY\r\n", None),
        ] {
            assert_eq!(ErrorCode::of_encoded(encoded.as_bytes()), code, "{encoded}");
        }
    }
}
