//! A proxy's named connection to one server. It carries the proxy's replies to a driver, and loads its clients'
//! scripts.

use rolecall_redis::client::AdminClient;
use rolecall_redis::error::RedisError::{Busy, Rejected, Unknown, Unusable};
use rolecall_redis::error::{RedisResult, ServerKind};
use rolecall_redis::login::Login;
use rolecall_redis::transport::Transport;

use crate::failover::switchover::channel;
use crate::failover::switchover::channel::{ChannelMessage, ProxyReply};
use crate::relay::RelayControl;
use crate::routing::ServerRef;

/// The replies to this many scripts fit in the socket's buffer while the proxy is still writing.
const SCRIPT_BATCH_SIZE: usize = 50;

pub struct Registration {
    pub server: ServerRef,
    pub login: Option<Login>,
    pub client: AdminClient,
    proxy: u64,
    /// This marks how far in the proxy's list of scripts the server has been given them.
    script_mark: Option<u64>,
}

impl Registration {
    pub fn new(transport: &Transport, proxy: u64, server: ServerRef, login: Option<Login>) -> Self {
        let client = AdminClient::new(transport, server.address, ServerKind::Redis, login.clone());
        Self { server, login, client, proxy, script_mark: None }
    }

    pub fn reopen(&mut self) {
        self.client.close();
        self.client.is_pinned = false;
    }

    pub async fn answer(&mut self, answer: ProxyReply) -> RedisResult<()> {
        channel::post(&mut self.client, &ChannelMessage::Proxy { id: self.proxy, answer }).await?;
        self.client.is_pinned = true;
        Ok(())
    }

    pub fn has_had_scripts(&self) -> bool {
        self.script_mark.is_some()
    }

    pub fn assume_scripts(&mut self) {
        self.script_mark = Some(0);
    }

    pub async fn load_scripts(&mut self, clients: &RelayControl) -> RedisResult<()> {
        let (scripts, mark) = clients.scripts().since(*self.script_mark.get_or_insert(0));
        for batch in scripts.chunks(SCRIPT_BATCH_SIZE) {
            let commands: Vec<[&[u8]; 3]> =
                batch.iter().map(|body| [b"SCRIPT", &b"LOAD"[..], body]).collect();
            match self.client.ask_all(&commands).await {
                // A script that does not compile was never in the old master's cache either.
                Ok(_) | Err(Rejected(..) | Busy | Unknown(_) | Unusable(_)) => {}
                Err(error) => return Err(error),
            }
        }
        self.script_mark = Some(mark);
        Ok(())
    }
}
