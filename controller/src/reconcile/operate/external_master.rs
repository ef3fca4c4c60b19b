//! Has the pods copy an external master, and looks at that master before a cut-over.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context as _, Result};
use k8s_openapi::api::core::v1::Secret;
use rolecall_api::names::Component;
use rolecall_api::stored::external_master::ExternalMaster;
use rolecall_api::stored::master_record::Record;
use rolecall_api::stored::users::User;
use rolecall_redis::error::{RedisResult, ServerKind};
use rolecall_redis::info::ServerInfo;
use rolecall_redis::login::{Login, Password};
use rolecall_redis::reply::{ErrorCode, GenericError, Reply, text};
use rolecall_redis::run_id::RunId;
use rolecall_redis::transport::Transport;
use rolecall_servers::write_probes::{PROBE, SET_PROBE};
use tokio::time::timeout;
use tracing::info;

use crate::k8s::requests::call;
use crate::plan::bootstrap::{BootstrapWait, CutOver, ExternalMasterState, why_incomplete};
use crate::plan::pass::PassInput;
use crate::plan::recovery::{RecoveryBlocker, RecoveryPlan, RecoveryStep};
use crate::reconcile::PassContext;

const ASK_TIMEOUT: Duration = Duration::from_secs(2);
/// The external master's own Sentinels then cannot reach a pod, and so never promote it.
const UNREACHABLE_PORT: u16 = 1;

#[derive(Default)]
pub struct BootstrapStage {
    goal: CutOver,
    /// These servers have been given back their own replication settings.
    detached: BTreeSet<RunId>,
}

impl BootstrapStage {
    /// Returns the pod to promote, if any, so that recovery goes on. An error is the plan to carry out in recovery's
    /// place.
    pub(super) async fn step(
        &mut self,
        cx: &PassContext<'_>,
        chosen: Option<usize>,
    ) -> Result<Option<usize>, RecoveryPlan> {
        let PassInput { record, snapshot, .. } = &**cx.input;
        let Some(external_master) =
            cx.membership.external_master.as_ref().or(record.external_master.as_deref())
        else {
            return Ok(chosen);
        };
        let wait = |wait| RecoveryPlan::blocked(RecoveryBlocker::Bootstrap(wait));
        // Whatever the record says, a master of ours may have writes that a copy would replace.
        if record.ordinal.is_some() || snapshot.claimants().next().is_some() {
            self.detach(cx).await;
            // The last leader stopped between the record and the promotion.
            let is_owed = |candidate: &usize| {
                snapshot
                    .server(*candidate)
                    .is_some_and(|it| record.is_of(it) && external_master.is_followed_by(it))
            };
            return Ok(chosen.or(record.ordinal.filter(is_owed)));
        }
        if cx.objects.is_paused() {
            return Err(wait(BootstrapWait::Copying));
        }
        if Some(external_master) != record.external_master.as_deref() {
            let record = Record { external_master: Some(external_master.clone().into()), ..record.clone() };
            return Err(RecoveryPlan {
                steps: vec![RecoveryStep::Record(record)],
                ..wait(BootstrapWait::Copying)
            });
        }
        match cx.copy(external_master).await {
            // Recovery then reports that, before anyone fences a master that nothing could replace.
            _ if snapshot.sentinels.iter().flatten().count() < cx.membership.majority() => Ok(None),
            copying if cx.membership.external_master.is_some() => Err(wait(copying)),
            _ => {
                // A person's choice needs no fence, so the source of a clone is sent no write.
                let observed = cx.observe_external_master(external_master, chosen.is_none()).await;
                let candidate = self.goal.candidate(external_master, snapshot, observed, chosen);
                candidate.map(Some).map_err(wait)
            }
        }
    }

    /// This runs for as long as the instance lives, since a pod may have been out of reach at the cut-over.
    async fn detach(&mut self, cx: &PassContext<'_>) {
        let earlier = std::mem::take(&mut self.detached);
        let login = (User::Replica.name(), cx.users.password(User::Replica));
        for (ordinal, server) in cx.snapshot.answering() {
            let port = Component::Redis.member_port();
            if earlier.contains(&server.run_id) || cx.set_login(ordinal, login, port).await.is_ok() {
                self.detached.insert(server.run_id.clone());
            }
        }
    }
}

impl PassContext<'_> {
    /// The password is given again while a link is down, since it may have changed.
    async fn copy(&self, external_master: &ExternalMaster) -> BootstrapWait {
        let follow = async {
            for (ordinal, server) in
                self.snapshot.answering().filter(|(_, it)| !it.loading && !external_master.is_linked_to(it))
            {
                let password = self.password(external_master).await?.unwrap_or_default();
                self.set_login(ordinal, (&external_master.username, &password), UNREACHABLE_PORT).await?;
                if !external_master.is_followed_by(server) {
                    let replicaof = ["REPLICAOF", &external_master.host, &external_master.port];
                    self.send(Component::Redis, ordinal, &[&replicaof]).await?;
                    info!(pod = self.key.redis_pod(ordinal), "told to copy the external master");
                }
            }
            anyhow::Ok(())
        };
        let failure = follow.await.err().map(|error| format!("{error:#}"));
        failure.or_else(|| why_incomplete(self.snapshot)).map_or(BootstrapWait::Copying, BootstrapWait::Stuck)
    }

    async fn observe_external_master(
        &self,
        external_master: &ExternalMaster,
        tries_write: bool,
    ) -> Result<ExternalMasterState, String> {
        // We connect only where a pod has, so that a spec cannot aim this pod at just any address.
        let observed = match self.snapshot.answering().any(|(_, server)| external_master.is_linked_to(server))
        {
            true => timeout(ASK_TIMEOUT, self.ask_external_master(external_master, tries_write))
                .await
                .context("it does not answer")
                .flatten(),
            false => Err(anyhow::anyhow!("no pod is linked to it")),
        };
        // A pod that has restarted since may hold little or nothing.
        let synced =
            self.snapshot.answering().filter(|(_, server)| server.priority > 0 && !server.may_lack_keys());
        let best = match synced.min_by_key(|(_, server)| std::cmp::Reverse(server.history.offset)) {
            Some((ordinal, _)) => format!("{} has the most", self.key.redis_pod(ordinal)),
            None => "no pod has synced since it started".into(),
        };
        observed.map_err(|error| format!("{error:#}; {best}"))
    }

    async fn ask_external_master(
        &self,
        external_master: &ExternalMaster,
        tries_write: bool,
    ) -> Result<ExternalMasterState> {
        let endpoint = external_master.endpoint()?;
        // The name is resolved as the pods would, whose namespace may not be ours.
        let host = match endpoint.host() {
            host if host.contains(['.', ':']) => host,
            service => format!("{service}.{}.svc", self.key.namespace),
        };
        let address =
            tokio::net::lookup_host((host, endpoint.port())).await?.next().context("it has no address")?;
        let username = Some(external_master.username.clone()).filter(|name| !name.is_empty());
        let login = self
            .password(external_master)
            .await?
            .map(|it| Login { username, password: Password::new(it.as_bytes()) });
        let connector =
            self.users.tls.as_ref().map(|tls| tls.connector_for(&external_master.host)).transpose()?;
        let mut connection =
            Transport::new(connector).open(address, ServerKind::Redis, login.as_ref()).await?;
        let [mut write] = if tries_write { connection.call([&PROBE]).await? } else { [Reply::Null] };
        if ErrorCode::of(&write) == Some(ErrorCode::Generic(GenericError::UnknownCommand)) {
            [write] = connection.call([&SET_PROBE]).await?;
        }
        let [info] = connection.call([&["INFO"]]).await?;
        let info = text(&connection.accept(info, "INFO")?).unwrap_or_default().into_owned();
        Ok(ExternalMasterState {
            history: ServerInfo::parse(&info)?.history,
            refusal: if let Reply::Error(error) = write { Some(error) } else { None },
        })
    }

    async fn password(&self, external_master: &ExternalMaster) -> Result<Option<String>> {
        let Some((name, key)) = &external_master.password else { return Ok(None) };
        let secret = call(self.context.api::<Secret>(self.key).get_opt(name)).await?;
        let password = secret.and_then(|it| String::from_utf8(it.data?.remove(key)?.0).ok());
        password
            .map(Some)
            .with_context(|| format!("there is no Secret {name} with UTF-8 text under {key}; create it"))
    }

    async fn set_login(
        &self,
        ordinal: usize,
        (user, password): (&str, &str),
        announced: u16,
    ) -> RedisResult<Reply> {
        let port = announced.to_string();
        let [user, password, port] =
            [("masteruser", user), ("masterauth", password), ("replica-announce-port", &port)]
                .map(|(key, value)| ["CONFIG", "SET", key, value]);
        self.send(Component::Redis, ordinal, &[&user, &password, &port]).await
    }
}
