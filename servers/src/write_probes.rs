//! Commands that test whether a master takes writes, and one that makes it refuse them.

/// More replicas than any master has, so that it refuses every write.
pub const FENCE: [&str; 4] = ["CONFIG", "SET", "min-replicas-to-write", "1000"];

/// A write that changes nothing.
pub const PROBE: [&str; 3] = ["RPUSHX", "rolecall:no-such-list", ""];

/// This write changes nothing either, and no spec may rename its command.
pub const SET_PROBE: [&str; 4] = ["SET", "rolecall:no-such-key", "", "XX"];
