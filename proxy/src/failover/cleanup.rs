//! The last steps after a promotion, which no client waits for.

use std::net::SocketAddr;

use futures::future::join_all;
use rolecall_redis::client::AdminClient;
use rolecall_redis::error::{RedisError, RedisResult};

use super::members::MemberClients;

/// Closes the clients of a demoted master. Clients that ask Sentinel count on that when the master changes.
pub async fn close_clients(old_master: &mut AdminClient) -> RedisResult<()> {
    if !old_master.inspect().await?.info.claims_master() {
        old_master.ask(&["CLIENT", "KILL", "TYPE", "normal"]).await?;
    }
    Ok(())
}

/// Makes the new roles outlast a restart, where the servers start from files. Returns the servers that failed to.
pub async fn save_roles(members: &mut MemberClients) -> Vec<(SocketAddr, RedisError)> {
    let rewrite = async |client: &mut AdminClient| {
        client.inspect().await.ok()?;
        client.ask(&["CONFIG", "REWRITE"]).await.err().map(|error| (client.address, error))
    };
    let all = members.servers.iter_mut().filter(|_| members.access.rewrites_config);
    join_all(all.map(rewrite)).await.into_iter().flatten().collect()
}
