//! Attaches a replica and makes it promotable, with no help from the controller.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use rolecall_proxy::problem::{Problem, Server};
use tokio::time::sleep;
use tracing::info;

use super::{Pod, boot_config, layout};
use crate::names::Component;
use crate::survey::{self, Absence, Node, Survey};

const WHILE_SYNCING: Duration = Duration::from_millis(100);
const OTHERWISE: Duration = Duration::from_secs(1);

/// Goes on for the life of a Redis server, since a stopping master bars replicas that are out of sync.
/// It ends only in an error.
pub async fn keep_promotable(pod: &Pod) -> Result<u8> {
    let ignores_our_file = [Problem::WrongPassword(Server::Redis), Problem::PasswordUnwanted(Server::Redis)];
    let mut has_logged_in = false;
    loop {
        let seen = survey::ask_node(pod.local, &pod.users).await;
        has_logged_in |= seen.is_ok();
        let pause = match seen {
            Err(Absence::Unusable(cause))
                if !has_logged_in && ignores_our_file.iter().any(|it| it.cause() == cause) =>
            {
                bail!(
                    "the server did not read {}; make the command pass it on",
                    layout::config_file(pod.component)
                );
            }
            Ok(node)
                if node.claims_master() || node.priority > 0 || Path::new(layout::STOPPING_FILE).exists() =>
            {
                OTHERWISE
            }
            Ok(node) if node.is_told_to_follow(boot_config::NOBODY) => {
                attach(pod).await;
                OTHERWISE
            }
            Ok(node) if node.is_in_sync() => {
                let raise = ["CONFIG", "SET", "replica-priority", &pod.roster.replica_priority.to_string()];
                if survey::command(pod.local, Component::Redis, &pod.users, &[&raise]).await.is_ok() {
                    info!("in sync; this pod may now be promoted");
                }
                OTHERWISE
            }
            _ => WHILE_SYNCING,
        };
        sleep(pause).await;
    }
}

async fn attach(pod: &Pod) {
    let survey = Survey::take(&pod.roster, &pod.users).await;
    let is_master = |address: &SocketAddr| {
        let node = pod.roster.ordinal_of(*address).and_then(|ordinal| survey.node(ordinal));
        node.is_some_and(Node::claims_master) && pod.address() != Some(*address)
    };
    if let Some(master) = survey.named().filter(is_master) {
        // The next round shows whether it worked.
        let _ = survey::follow(pod.local, master, &pod.users).await;
    }
}
