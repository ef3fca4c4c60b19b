//! Commands that test whether a master takes writes, and one that makes it refuse them.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rolecall_redis::error::ServerKind;
use rolecall_redis::login::Login;
use rolecall_redis::reply::Reply;
use rolecall_redis::transport::Transport;
use tokio::time::{sleep, timeout};

/// More replicas than any master has, so that it refuses every write.
pub const FENCE: [&str; 4] = ["CONFIG", "SET", "min-replicas-to-write", "1000"];

/// A write that changes nothing.
pub const PROBE: [&str; 3] = ["RPUSHX", "rolecall:no-such-list", ""];

/// This write changes nothing either, and no spec may rename its command.
pub const SET_PROBE: [&str; 4] = ["SET", "rolecall:no-such-key", "", "XX"];

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(4);
/// A new instance may need this long to take its first write.
const FIRST_WRITE_TIMEOUT: Duration = Duration::from_secs(240);

/// Waits until `address` takes a write, as `helm test` does.
pub async fn wait_until_writable(transport: &Transport, address: &str, login: Option<Login>) -> Result<()> {
    let write = || async {
        let address = tokio::net::lookup_host(address).await?.next().context("the name has no address")?;
        let mut connection = transport.open(address, ServerKind::Redis, login.as_ref()).await?;
        match connection.call([&SET_PROBE]).await? {
            [Reply::Error(error)] => bail!(error),
            _ => Ok(()),
        }
    };
    let started = Instant::now();
    loop {
        match timeout(ATTEMPT_TIMEOUT, write()).await.map_err(anyhow::Error::from).flatten() {
            Ok(()) => return Ok(()),
            Err(error) if started.elapsed() > FIRST_WRITE_TIMEOUT => {
                bail!("{address} takes no write: {error}")
            }
            Err(_) => sleep(Duration::from_secs(1)).await,
        }
    }
}
