//! Says of each Redis command whether it writes, blocks, leaves state on its connection or may be shared.
//!
//! | Module | Job |
//! |---|---|
//! | `table` | It lists the commands that this release knows. **A new Redis command is one row there**, unless it leaves a new kind of state. |
//! | `spec` | It defines [`CommandSpec`], whose fields are the table's columns. |
//! | `info` | It makes the same kind of row from a server's COMMAND INFO, for a command that the table lacks. |
//! | `learned` | It keeps those rows, and notes the names that the server must still be asked about. |
//! | `blocking` | It finds and shortens a blocking command's timeout. |
//! | `name` | It holds a command's name in lower case, which is the key of every lookup. |

mod blocking;
mod info;
mod learned;
mod name;
mod spec;
mod table;

pub use blocking::Blocking;
pub use info::CommandInfo;
pub use learned::LearnedCommands;
pub use name::{CommandName, MAX_NAME_BYTES};
pub use spec::{CommandKind, CommandSpec, ScanKind, Sharing, SubscriptionKind, WhileBusy};

/// Compares a word of a command with a keyword, as Redis does.
#[inline]
pub fn is_keyword(word: &[u8], keyword: &str) -> bool {
    word.eq_ignore_ascii_case(keyword.as_bytes())
}
