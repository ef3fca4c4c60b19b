//! Reads one server's place in the replication stream, on a connection that stays open.

use std::time::Duration;

use rolecall_redis::client::AdminClient;
use rolecall_redis::error::{Problem, RedisError, RedisResult, ServerKind};
use rolecall_redis::info::{Position, field};
use rolecall_redis::reply::text;

use crate::routing::{Routing, ServerRef};

/// A slow command must not cost the connection, since a server at `maxclients` would take no other. A round ends sooner.
const REPLY_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct OffsetReader {
    pub server: ServerRef,
    client: Option<AdminClient>,
}

impl OffsetReader {
    pub fn new(server: ServerRef) -> Self {
        Self { server, client: None }
    }

    /// The error is `Refused` also if another process has taken the server's address.
    pub async fn read(&mut self, routing: &Routing) -> RedisResult<Position> {
        let client = match &mut self.client {
            Some(client) if client.connection().is_some() => client,
            client => client.insert(connect(&self.server, routing).await?),
        };
        let reply = client.ask(&["INFO", "replication"]).await?;
        Ok(text(&reply).and_then(|info| Position::parse(&info)).ok_or(Problem::NotRedis)?)
    }
}

async fn connect(server: &ServerRef, routing: &Routing) -> RedisResult<AdminClient> {
    let login = routing.replication.borrow().as_ref().ok_or(RedisError::Silent)?.login.clone();
    let mut client = AdminClient::new(&routing.transport, server.address, ServerKind::Redis, login);
    let reply = client.ask(&["INFO", "server"]).await?;
    let run_id = text(&reply).and_then(|info| field(&info, "run_id").map(Into::into));
    client.timeout = REPLY_TIMEOUT;
    if run_id.as_ref() == Some(&server.run_id) { Ok(client) } else { Err(RedisError::Refused) }
}
