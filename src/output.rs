//! Writes to standard output, for commands that print one result.

use std::io::{self, Write};

use anyhow::Result;
use serde::Serialize;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Output {
    Table,
    Json,
}

impl Output {
    pub fn show<T: Serialize + ?Sized>(self, value: &T, describe: fn(&T) -> String) -> Result<String> {
        Ok(match self {
            Self::Table => describe(value),
            Self::Json => serde_json::to_string_pretty(value)? + "\n",
        })
    }
}

/// A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    print_if_read(text).map(drop)
}

/// Returns whether anyone still reads.
pub fn print_if_read(text: &str) -> Result<bool> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        written => Ok(written.is_ok()),
    }
}
