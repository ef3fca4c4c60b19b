//! The proxy runs its own commands here, on a connection that is logged in as a client and may speak RESP2 or RESP3.

use std::io;

use rolecall_redis::stream::Stream;

use crate::resp::ReplyFramer;

const MAX_BYTES: usize = 64 << 10;

/// Sends the encoded commands in one write, and gives the bytes of each reply.
pub(super) async fn call<const N: usize>(
    server: &mut Stream,
    commands: [&[u8]; N],
) -> io::Result<[Vec<u8>; N]> {
    server.write_all(&commands.concat()).await?;
    let (mut framer, mut received, mut seen) = (ReplyFramer::default(), Vec::new(), 0);
    let mut replies = [const { Vec::new() }; N];
    for reply in &mut replies {
        loop {
            let mut rest = &received[seen..];
            let count = framer.take_replies(&mut rest, 1).ok_or(io::ErrorKind::InvalidData)?;
            seen = received.len() - rest.len();
            if count == 1 {
                break;
            } else if seen > MAX_BYTES || server.read_more(&mut received).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        reply.extend(received.drain(..std::mem::take(&mut seen)));
    }
    if received.is_empty() { Ok(replies) } else { Err(io::ErrorKind::InvalidData.into()) }
}
