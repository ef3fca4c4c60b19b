//! Carries out recovery's steps on Redis and Sentinel, and writes the record of the last master.

use anyhow::{Context as _, Result};
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use rolecall_api::names::{Component, PROMOTE_ANNOTATION, RECORD_ANNOTATION, sentinel_id};
use rolecall_api::stored::master_record::Record;
use rolecall_api::stored::membership::{QUORUM, REBOOT_PERIOD};
use rolecall_api::stored::users::User;
use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::reply::Reply;
use rolecall_redis::sentinel::MasterAnnouncement;
use rolecall_servers::snapshot;
use serde_json::json;
use tracing::info;

use crate::plan::event::EventReason;
use crate::plan::recovery::RecoveryStep;
use crate::reconcile::PassContext;
use crate::reconcile::patch::patch_metadata;

const RECORDED_AT_ANNOTATION: &str = "rolecall.dev/last-master-recorded-at";

impl PassContext<'_> {
    pub(super) async fn recover(&self, step: &RecoveryStep) -> Result<()> {
        let (redis, sentinel) =
            (|server| self.key.redis_pod(server), |it| self.key.pod(Component::Sentinel, it));
        let (doing, result) = match *step {
            RecoveryStep::Record(ref record) => return self.write_record(record).await,
            RecoveryStep::Promote { server } => return self.promote(server).await,
            RecoveryStep::Follow { server, master } => {
                let followed = snapshot::follow(
                    self.address(Component::Redis, server),
                    self.address(Component::Redis, master),
                    self.users,
                );
                (format!("make {} follow {}", redis(server), redis(master)), followed.await)
            }
            RecoveryStep::Forget { sentinel: it, ref name } => (
                format!("make {} forget its master", sentinel(it)),
                self.send(Component::Sentinel, it, &[&["SENTINEL", "REMOVE", name]]).await,
            ),
            RecoveryStep::Monitor { sentinel: it, master, epoch } => (
                format!("make {} monitor {}", sentinel(it), redis(master)),
                self.monitor(it, &["PING"], master, epoch).await,
            ),
            RecoveryStep::Tune { sentinel: it } => (
                format!("apply the settings to {}", sentinel(it)),
                self.send(Component::Sentinel, it, &[&words(&self.tuning())]).await,
            ),
            RecoveryStep::Reset { sentinel: it, master, epoch } => {
                (format!("clear removed members from {}", sentinel(it)), self.reset(it, master, epoch).await)
            }
        };
        result.with_context(|| doing.clone())?;
        info!("done: {doing}");
        Ok(())
    }

    pub(super) async fn forget_choice(&self) -> Result<()> {
        self.patch_resource(json!({"annotations": {PROMOTE_ANNOTATION: null}})).await
    }

    /// A lease is no fence, but this compare-and-swap is: the time makes each write a change.
    async fn write_record(&self, record: &Record) -> Result<()> {
        let name = self.key.internal_secret();
        let version = self.objects.secrets.get(&name).and_then(|it| it.resource_version());
        let annotations = json!({RECORD_ANNOTATION: json!(record).to_string(), RECORDED_AT_ANNOTATION: Timestamp::now().to_string()});
        let metadata = json!({"resourceVersion": version, "annotations": annotations});
        patch_metadata(&self.context.api::<Secret>(self.key), &name, metadata).await
    }

    async fn promote(&self, server: usize) -> Result<()> {
        let pod = self.key.redis_pod(server);
        let promoted = self.send(Component::Redis, server, &[&["REPLICAOF", "NO", "ONE"]]).await;
        promoted.with_context(|| format!("promote {pod}"))?;
        let why = if self.input.record.ordinal.is_none() {
            "the instance has had no master"
        } else {
            "Sentinel could not replace the last master"
        };
        self.record_event(EventReason::Promoted.normal(format!("Promoted {pod}, since {why}"))).await;
        Ok(())
    }

    /// After `SENTINEL RESET` it would know no replica until its next INFO, up to 10 s later, and abort any
    /// failover that it was elected for. A master that is new to it is asked at once.
    async fn reset(&self, sentinel: usize, master: usize, epoch: u64) -> RedisResult<Reply> {
        let name = self.membership.master_name.as_str();
        // It forgets its vote and any news too, and the snapshot can be a second old.
        let seen =
            snapshot::ask_sentinel(self.address(Component::Sentinel, sentinel), name, self.users).await?;
        if !seen.view.is_some_and(|it| it.is_settled_on(self.address(Component::Redis, master), epoch)) {
            return Err(RedisError::Other("its master has just changed or gone down".into()));
        }
        self.monitor(sentinel, &["SENTINEL", "REMOVE", name], master, epoch).await
    }

    /// All commands go in one write, so that no crash of ours leaves a Sentinel half set up.
    async fn monitor(
        &self,
        sentinel: usize,
        first: &[&str],
        master: usize,
        epoch: u64,
    ) -> RedisResult<Reply> {
        let (name, master) = (self.membership.master_name.as_str(), self.address(Component::Redis, master));
        let (ip, port) = (master.ip().to_string(), master.port().to_string());
        let quorum = self
            .membership
            .sentinel_settings
            .get(QUORUM)
            .map_or(self.membership.majority().to_string(), u64::to_string);
        // No command sets the epoch, so it is told as a peer would tell it.
        let peer = (sentinel + 1) % self.membership.sentinels.len();
        let (at, id) =
            (self.address(Component::Sentinel, peer), sentinel_id(&self.key.pod(Component::Sentinel, peer)));
        let announcement = MasterAnnouncement { name, master: &Endpoint::Address(master), epoch };
        let recipient = self.address(Component::Sentinel, sentinel);
        let hello = announcement.commands(recipient, &Endpoint::Address(at), &id.as_str().into());
        let password = self.users.password(User::Sentinel);
        let tuning = self.tuning();
        let monitor: [&[&str]; _] = [
            first,
            &["SENTINEL", "MONITOR", name, &ip, &port, &quorum],
            // Redis 6.2 tells its subscribers each value that is set.
            &["CLIENT", "KILL", "TYPE", "pubsub"],
            &["SENTINEL", "SET", name, "auth-user", User::Sentinel.name(), "auth-pass", password],
        ];
        let rest: Vec<_> = hello.iter().chain([&tuning]).map(|command| words(command)).collect();
        let commands: Vec<_> = monitor.into_iter().chain(rest.iter().map(Vec::as_slice)).collect();
        self.send(Component::Sentinel, sentinel, &commands).await
    }

    fn tuning(&self) -> Vec<String> {
        let reported = self.membership.sentinel_settings.iter().filter(|(key, _)| *key != REBOOT_PERIOD);
        let settings = reported.flat_map(|(key, value)| [key.clone(), value.to_string()]);
        ["SENTINEL", "SET", &self.membership.master_name]
            .map(String::from)
            .into_iter()
            .chain(settings)
            .collect()
    }
}

fn words(command: &[String]) -> Vec<&str> {
    command.iter().map(String::as_str).collect()
}
