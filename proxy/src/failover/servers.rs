//! Keeps one client for each member of an instance, so that a promotion does not connect anew for each command.

use std::net::SocketAddr;

use rolecall_redis::client::AdminClient;
use rolecall_redis::error::ServerKind;
use rolecall_redis::login::Login;
use rolecall_redis::transport::Transport;

use super::{AdminAccess, MemberAddresses};

pub struct Servers {
    transport: Transport,
    pub access: AdminAccess,
    pub nodes: Vec<AdminClient>,
    pub sentinels: Vec<AdminClient>,
}

impl Servers {
    pub fn new(transport: &Transport, members: &MemberAddresses, access: AdminAccess) -> Self {
        let lines = |addresses: &[SocketAddr], server, login: &Option<Login>| {
            addresses
                .iter()
                .map(|address| AdminClient::new(transport, *address, server, login.clone()))
                .collect()
        };
        Self {
            nodes: lines(&members.nodes, ServerKind::Redis, &access.login),
            sentinels: lines(&members.sentinels, ServerKind::Sentinel, &access.sentinel_login),
            transport: transport.clone(),
            access,
        }
    }

    pub fn node(&mut self, address: SocketAddr) -> &mut AdminClient {
        let index = self.nodes.iter().position(|line| line.address == address).unwrap_or_else(|| {
            self.nodes.push(self.new_line(address));
            self.nodes.len() - 1
        });
        &mut self.nodes[index]
    }

    pub fn new_line(&self, node: SocketAddr) -> AdminClient {
        AdminClient::new(&self.transport, node, ServerKind::Redis, self.access.login.clone())
    }
}
