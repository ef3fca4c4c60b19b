//! Sends the master the `CLIENT UNBLOCK` commands with which a relay withdraws its blocked clients.

use std::collections::HashMap;
use std::net::SocketAddr;

use rolecall_redis::client::AdminClient;
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::reply::Reply;
use tokio::sync::mpsc;

use crate::failover::switchover::channel;
use crate::relay::{MAX_UNBLOCKS, UnblockRequest};

/// Returns the master's client id for the connection from each address.
pub async fn client_ids(master: &mut AdminClient) -> RedisResult<HashMap<SocketAddr, u64>> {
    // No client has this id, so the command only shows whether it is permitted.
    master.ask(&["CLIENT", "UNBLOCK", "0"]).await?;
    let list = channel::list_clients(master).await?;
    let entry = |client| {
        Some((channel::field(client, "addr")?.parse().ok()?, channel::field(client, "id")?.parse().ok()?))
    };
    let ids: HashMap<_, _> = list.lines().filter_map(entry).collect();
    // Behind NAT, one of our addresses could be listed for another client.
    let is_listed = master.local_address().is_some_and(|address| ids.contains_key(&address));
    is_listed.then_some(ids).ok_or(RedisError::Other("it sees this proxy at another address".into()))
}

pub async fn serve(mut master: AdminClient, mut unblocks: mpsc::Receiver<UnblockRequest>) {
    let mut batch = Vec::new();
    while unblocks.recv_many(&mut batch, MAX_UNBLOCKS).await > 0 {
        let ids: Vec<_> = batch.iter().map(|unblock| unblock.id.to_string()).collect();
        let commands: Vec<_> = ids.iter().map(|id| ["CLIENT", "UNBLOCK", id, "ERROR"]).collect();
        let Ok(replies) = master.ask_all(&commands).await else {
            return;
        };
        for (unblock, reply) in batch.drain(..).zip(replies) {
            // The client may have had its answer from the master already.
            let _ = unblock.answer.send(reply == Reply::Integer(1));
        }
    }
}
