//! Asks the master about the commands that clients send and this release does not know, and fills the
//! [`LearnedCommands`](rolecall_redis::commands::LearnedCommands). It connects only while it has something to ask.

use std::sync::Arc;
use std::time::Duration;

use rolecall_redis::commands::CommandInfo;
use rolecall_redis::connection::AdminConnection;
use rolecall_redis::error::{RedisResult, ServerKind};
use rolecall_redis::reply::{ErrorCode, GenericError, Reply, items};
use rolecall_redis::run_id::RunId;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{debug, info, warn};

use super::TopologyConfig;
use crate::routing::{Routing, RoutingState, ServerRef};

const RIGHTS: &str = "+command|info +command|docs";
const NAMES_PER_COMMAND: usize = 64;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// These keep a client that invents names, or a server that fails, from making us ask without end.
const PAUSE_BETWEEN_LOOKUPS: Duration = Duration::from_millis(10);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(200);
/// The server is asked again about a name that it did not describe, since a right may be granted or a module
/// loaded. The interval doubles, because each refusal enters the ACL log.
const FIRST_RECHECK: Duration = Duration::from_secs(1);
const MAX_RECHECK: Duration = Duration::from_secs(600);

type Answers = Vec<(Vec<u8>, Option<CommandInfo>)>;

struct CommandLookup {
    routing: Arc<Routing>,
    config: watch::Receiver<TopologyConfig>,
    has_warned: bool,
}

pub async fn learn(routing: Arc<Routing>, config: watch::Receiver<TopologyConfig>) {
    let (table, mut lookup) =
        (&routing.commands, CommandLookup { routing: routing.clone(), config, has_warned: false });
    let (mut asked, mut recheck_at, mut interval) = (None::<RunId>, Instant::now(), FIRST_RECHECK);
    loop {
        let presumed = table.presumed();
        let is_replaced = |state: &RoutingState| {
            Some(&state.routes.serving_master()?.run_id).filter(|it| Some(*it) != asked.as_ref()).map(drop)
        };
        let mut names = tokio::select! {
            names = table.next_wanted() => names,
            () = sleep_until(recheck_at), if !presumed.is_empty() => {
                interval = MAX_RECHECK.min(interval * 2);
                recheck_at = Instant::now() + interval;
                presumed.clone()
            }
            () = routing.wait_for(is_replaced), if asked.is_some() => Vec::new(),
        };
        let any_server =
            |state: &RoutingState| state.routes.serving_master().or(state.routes.readers.first()).cloned();
        let server = routing.wait_for(any_server).await;
        if asked.as_ref().is_some_and(|asked| *asked != server.run_id) {
            names.extend([table.described(), presumed.clone()].concat());
        }
        if presumed.is_empty() || asked.as_ref() != Some(&server.run_id) {
            (recheck_at, interval) = (Instant::now() + FIRST_RECHECK, FIRST_RECHECK);
        }
        let answers = timeout(LOOKUP_TIMEOUT, lookup.ask(&server, names)).await;
        match answers.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(answers) => {
                let known = table.described();
                table.learn(answers);
                for name in table.described().iter().filter(|name| !known.contains(name)) {
                    info!(name = %name.escape_ascii(), "learned about a command");
                }
                asked = Some(server.run_id);
                sleep(PAUSE_BETWEEN_LOOKUPS).await;
            }
            Err(error) => {
                debug!(server = %server.address, %error, "cannot ask about commands");
                sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    }
}

impl CommandLookup {
    async fn ask(&mut self, server: &ServerRef, names: Vec<Vec<u8>>) -> RedisResult<Answers> {
        let login = self.config.borrow().login.clone();
        let mut connection =
            self.routing.transport.open(server.address, ServerKind::Redis, login.as_ref()).await?;
        let mut answers = Answers::new();
        for names in names.chunks(NAMES_PER_COMMAND) {
            let infos = self.call(&mut connection, "INFO", names).await?;
            for (index, name) in names.iter().enumerate() {
                let info = items(&infos).get(index).unwrap_or(&Reply::Null);
                let docs = match CommandInfo::needs_docs(info) {
                    true => self.call(&mut connection, "DOCS", std::slice::from_ref(name)).await?,
                    false => Reply::Null,
                };
                let docs = items(&docs).get(1).unwrap_or(&Reply::Null);
                answers.push((name.clone(), CommandInfo::parse(info, docs)));
            }
        }
        Ok(answers)
    }

    /// Gives a null if the server will not tell: the user lacks the right, or the server lacks the command.
    async fn call(
        &mut self,
        connection: &mut AdminConnection,
        what: &str,
        names: &[Vec<u8>],
    ) -> RedisResult<Reply> {
        let words = [&[b"COMMAND".to_vec(), what.into()], names].concat();
        let [reply] = connection.call([&words]).await?;
        match ErrorCode::of(&reply) {
            Some(ErrorCode::NoPerm) => {
                if !std::mem::replace(&mut self.has_warned, true) {
                    warn!(
                        "clients send commands that rolecall does not know, and its user may not ask Redis about them, \
                         so a switchover may close such a client or lose its state; grant it {RIGHTS}"
                    );
                }
                Ok(Reply::Null)
            }
            Some(ErrorCode::Generic(kind)) if kind != GenericError::MaxClients => Ok(Reply::Null),
            _ => connection.accept(reply, "COMMAND"),
        }
    }
}
