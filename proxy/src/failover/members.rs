//! Keeps one client for each member of an instance, so that a promotion does not connect anew for each command.

use std::net::SocketAddr;

use rolecall_redis::client::AdminClient;
use rolecall_redis::error::ServerKind;
use rolecall_redis::login::Login;
use rolecall_redis::transport::Transport;

use super::{AdminAccess, MemberAddresses};

pub struct MemberClients {
    transport: Transport,
    pub access: AdminAccess,
    pub servers: Vec<AdminClient>,
    pub sentinels: Vec<AdminClient>,
}

impl MemberClients {
    pub fn new(transport: &Transport, members: &MemberAddresses, access: AdminAccess) -> Self {
        let clients = |addresses: &[SocketAddr], kind, login: &Option<Login>| {
            addresses.iter().map(|at| AdminClient::new(transport, *at, kind, login.clone())).collect()
        };
        Self {
            servers: clients(&members.servers, ServerKind::Redis, &access.login),
            sentinels: clients(&members.sentinels, ServerKind::Sentinel, &access.sentinel_login),
            transport: transport.clone(),
            access,
        }
    }

    pub fn server(&mut self, address: SocketAddr) -> &mut AdminClient {
        let index = self.servers.iter().position(|client| client.address == address).unwrap_or_else(|| {
            self.servers.push(self.new_client(address));
            self.servers.len() - 1
        });
        &mut self.servers[index]
    }

    pub fn new_client(&self, server: SocketAddr) -> AdminClient {
        AdminClient::new(&self.transport, server, ServerKind::Redis, self.access.login.clone())
    }
}
