//! The client that rolecall uses to ask and command one server. Every call has a deadline.
//!
//! It connects and logs in when it is first used, and again after a failure. A call that fails or is cancelled
//! drops the connection, so a late reply is never taken for the answer to the next command.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::connection::AdminConnection;
use crate::endpoint::Endpoint;
use crate::error::{RedisError, RedisResult, ServerKind};
use crate::info::ServerInfo;
use crate::login::Login;
use crate::reply::Reply;
use crate::sentinel::{SentinelEntry, SentinelView, queries};
use crate::transport::Transport;

pub const CALL_TIMEOUT: Duration = Duration::from_secs(1);

pub struct AdminClient {
    pub address: SocketAddr,
    /// This is the deadline of each call, including any connecting and logging in.
    pub timeout: Duration,
    /// If set, this Unix socket is used in place of the address, without TLS.
    pub local_socket: Option<PathBuf>,
    /// While set, the client does not reconnect. That is for a connection with state that matters, such as a name.
    pub is_pinned: bool,
    transport: Transport,
    kind: ServerKind,
    login: Option<Login>,
    connection: Option<AdminConnection>,
}

/// A server's INFO, with how the client reached that server.
#[derive(Clone, Debug)]
pub struct InspectedServer {
    pub address: SocketAddr,
    pub has_tls_1_3: bool,
    pub info: ServerInfo,
}

impl AdminClient {
    pub fn new(transport: &Transport, address: SocketAddr, kind: ServerKind, login: Option<Login>) -> Self {
        Self {
            address,
            timeout: CALL_TIMEOUT,
            local_socket: None,
            is_pinned: false,
            transport: transport.clone(),
            kind,
            login,
            connection: None,
        }
    }

    /// Connects and logs in now, unless a connection is open.
    pub async fn connect(&mut self) -> RedisResult<()> {
        self.connection = Some(self.take_connection().await?.0);
        Ok(())
    }

    pub fn connection(&self) -> Option<&AdminConnection> {
        self.connection.as_ref()
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.connection()?.local_address()
    }

    pub fn close(&mut self) {
        self.connection = None;
    }

    /// Waits until the server closes the connection.
    pub async fn lost(&mut self) {
        if let Some(connection) = &mut self.connection {
            connection.lost().await;
        }
        self.close();
    }

    pub async fn ask<W: AsRef<[u8]>>(&mut self, words: &[W]) -> RedisResult<Reply> {
        self.ask_all(&[words]).await?.pop().ok_or(RedisError::Closed)
    }

    /// Sends the commands in one write, and fails with the first error reply.
    pub async fn ask_all<W: AsRef<[u8]>>(&mut self, commands: &[impl AsRef<[W]>]) -> RedisResult<Vec<Reply>> {
        let replies = self.call(commands).await?.into_iter().zip(commands);
        replies
            .map(|(reply, words)| RedisError::check(reply, words.as_ref().first().map_or(&[], W::as_ref)))
            .collect()
    }

    /// Like [`Self::ask_all`], but returns error replies like any other.
    pub async fn call<W: AsRef<[u8]>>(&mut self, commands: &[impl AsRef<[W]>]) -> RedisResult<Vec<Reply>> {
        let (mut connection, deadline) = self.take_connection().await?;
        let result = timeout_at(deadline, connection.pipeline(commands)).await?;
        self.put_back(connection, result)
    }

    /// Sends a command that has no reply.
    pub async fn tell(&mut self, words: &[&str]) -> RedisResult<()> {
        let (mut connection, deadline) = self.take_connection().await?;
        let result = timeout_at(deadline, connection.send(&[words])).await?;
        self.put_back(connection, result)
    }

    /// Sends FAILOVER under `name`, or under its own name to a server that has not restarted since the renaming.
    /// `name` may be a secret, so no error contains it.
    pub async fn failover(&mut self, name: &str, arguments: &[&str]) -> RedisResult<Reply> {
        match self.ask(&[&[name], arguments].concat()).await {
            Err(RedisError::Unknown(_)) => self.ask(&[&["FAILOVER"], arguments].concat()).await,
            Err(RedisError::Denied(_)) => Err(RedisError::Denied("FAILOVER".into())),
            other => other,
        }
    }

    /// Reads these sections of INFO. See [`AdminConnection::server_info`].
    pub async fn server_info(&mut self, sections: &[&str]) -> RedisResult<ServerInfo> {
        let (mut connection, deadline) = self.take_connection().await?;
        let result = timeout_at(deadline, connection.server_info(sections)).await?;
        self.put_back(connection, result).map(|(info, _)| info)
    }

    /// Reads the parts of INFO that a change of master depends on.
    pub async fn inspect(&mut self) -> RedisResult<InspectedServer> {
        const SECTIONS: [&str; 4] = ["replication", "persistence", "stats", "clients"];
        // Someone may have closed the connection since its last use.
        let info = match self.server_info(&SECTIONS).await {
            Err(RedisError::Closed) => self.server_info(&SECTIONS).await,
            other => other,
        }?;
        let has_tls_1_3 = self.connection().is_some_and(AdminConnection::has_tls_1_3);
        Ok(InspectedServer { address: self.address, has_tls_1_3, info })
    }

    pub async fn sentinel_view(&mut self, master_name: &str) -> RedisResult<SentinelView> {
        let replies = self.call(&queries(master_name)).await?;
        SentinelView::from_replies(master_name, &replies)
    }

    /// Returns the connection, which it opens if need be, and the deadline of the call that now begins.
    async fn take_connection(&mut self) -> RedisResult<(AdminConnection, Instant)> {
        let deadline = Instant::now() + self.timeout;
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None if self.is_pinned => return Err(RedisError::Closed),
            None => timeout_at(deadline, self.open()).await??,
        };
        Ok((connection, deadline))
    }

    /// Keeps the connection if every reply has been read, as it has after an error reply too.
    fn put_back<T>(&mut self, connection: AdminConnection, result: RedisResult<T>) -> RedisResult<T> {
        let is_in_step = result.as_ref().err().is_none_or(RedisError::is_error_reply);
        self.connection = is_in_step.then_some(connection);
        result
    }

    async fn open(&self) -> RedisResult<AdminConnection> {
        let Some(socket) = &self.local_socket else {
            return self.transport.open(self.address, self.kind, self.login.as_ref()).await;
        };
        let mut connection = AdminConnection::connect_local(socket, self.kind).await?;
        connection.log_in(self.login.as_ref()).await?;
        Ok(connection)
    }
}

impl InspectedServer {
    pub fn has_all_of(&self, master: &Self) -> bool {
        self.info.follows(&master.info) && self.info.history.offset >= master.info.history.offset
    }

    /// Whether a Sentinel's entry describes this server.
    pub fn is(&self, entry: &SentinelEntry) -> bool {
        entry.run_id.as_ref() == Some(&self.info.run_id) || entry.address == Endpoint::Address(self.address)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_late_reply_never_answers_the_next_command() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client =
            AdminClient::new(&Transport::default(), listener.local_addr().unwrap(), ServerKind::Redis, None);
        client.connect().await.unwrap();
        client.timeout = Duration::from_millis(20);
        assert_eq!(client.ask(&["PING"]).await, Err(RedisError::Silent));
        listener.accept().await.unwrap().0.write_all(b"+late\r\n").await.unwrap();

        (client.timeout, client.is_pinned) = (Duration::from_secs(10), true);
        assert_eq!(client.ask(&["PING"]).await, Err(RedisError::Closed));
        client.is_pinned = false;
        let serve = async {
            let mut socket = listener.accept().await.unwrap().0;
            socket.read_u8().await.unwrap();
            socket.write_all(b"-NOPERM no\r\n").await.unwrap();
            socket
        };
        let (reply, _socket) = tokio::join!(client.ask(&["PING"]), serve);
        assert_eq!(reply, Err(RedisError::Denied("PING".into())));
        assert!(client.connection().is_some());
    }
}
