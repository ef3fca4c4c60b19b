//! The replication barrier makes WAIT and WAITAOF on a new connection cover the writes that its client made on a shared
//! one.
//!
//! They wait for the replication offset that Redis last noted for their connection. Before 7.2 any command brings that
//! up to date, and since then only one that is replicated.
//!
//! So the barrier publishes an empty message, as the client's user. It runs `SWAPDB 0 0` instead if the user may not
//! publish, or if the master has an append-only file and no replica. Each shared connection tries the barrier as it
//! opens, and a user who may WAIT but cannot pass it does not share.

use std::io;

use rolecall_redis::reply::ErrorCode;
use rolecall_redis::stream::Stream;

use super::call::call;
use crate::resp::encode;

/// No pattern subscription sees a shard channel.
const CHANNEL: &str = "rolecall:wait";
pub(super) const GRANT: &str =
    "+spublish &rolecall:wait, and +swapdb too if the master has a log but no replica";

#[derive(Debug, thiserror::Error)]
#[error("Redis wants a password")]
pub(in crate::relay) struct NotLoggedIn;

/// Says whether WAIT and WAITAOF now cover all that the server has run. None of the commands changes any data.
pub(in crate::relay) async fn catch_up(server: &mut Stream) -> io::Result<bool> {
    let [hello] = call(server, [&encode(&["HELLO"])]).await?;
    if ErrorCode::of_encoded(&hello) == Some(ErrorCode::NoAuth) {
        return Err(io::Error::other(NotLoggedIn));
    } else if is_before_7_2(&hello) {
        return Ok(true);
    }
    let commands =
        [&["SPUBLISH", CHANNEL, ""][..], &["WAIT", "0", "0"], &["WAITAOF", "0", "0", "0"]].map(encode);
    let [published, wait, wait_aof] = call(server, commands.each_ref().map(Vec::as_slice)).await?;
    if is_enough(&published, &wait, &wait_aof) {
        return Ok(true);
    }
    let [swapped] = call(server, [&encode(&["SWAPDB", "0", "0"])]).await?;
    match matches!(ErrorCode::of_encoded(&swapped), Some(ErrorCode::Busy | ErrorCode::Loading)) {
        true => Err(io::Error::other("Redis is busy")),
        false => Ok(swapped.starts_with(b"+OK")),
    }
}

/// A master that never had a replica replicates no message. WAITAOF then finds nothing to wait for.
fn is_enough(published: &[u8], wait: &[u8], wait_aof: &[u8]) -> bool {
    let is_unavailable = |reply: &[u8]| {
        matches!(ErrorCode::of_encoded(reply), Some(ErrorCode::NoPerm | ErrorCode::Generic(_)))
    };
    let has_published = published.starts_with(b":");
    (is_unavailable(wait) || has_published)
        && (is_unavailable(wait_aof) || (has_published && wait_aof.starts_with(b"*2\r\n:0\r\n")))
}

fn is_before_7_2(hello: &[u8]) -> bool {
    let mut lines = hello.split(|byte| *byte == b'\n').skip_while(|line| *line != b"version\r");
    lines.nth(2).is_some_and(|version| version.starts_with(b"6.") || version.starts_with(b"7.0."))
}
