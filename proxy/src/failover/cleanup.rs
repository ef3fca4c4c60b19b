//! The last steps after a promotion, which no client waits for.

use std::net::SocketAddr;

use futures::future::join_all;
use rolecall_redis::client::AdminClient;
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::info::Role;

use super::servers::Servers;

/// Closes the clients of a demoted master. Clients that ask Sentinel count on that when the master changes.
pub async fn close_clients(old_master: &mut AdminClient) -> RedisResult<()> {
    if old_master.inspect().await?.info.role != Role::Master {
        old_master.ask(&["CLIENT", "KILL", "TYPE", "normal"]).await?;
    }
    Ok(())
}

/// Makes the new roles outlast a restart, where the servers start from files. Returns the servers that failed to.
pub async fn save_roles(servers: &mut Servers) -> Vec<(SocketAddr, RedisError)> {
    let rewrite = async |line: &mut AdminClient| {
        line.inspect().await.ok()?;
        line.ask(&["CONFIG", "REWRITE"]).await.err().map(|fault| (line.address, fault))
    };
    let all = servers.nodes.iter_mut().filter(|_| servers.access.rewrites_config);
    join_all(all.map(rewrite)).await.into_iter().flatten().collect()
}
