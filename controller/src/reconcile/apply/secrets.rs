//! Keeps the internal Secret: passwords that are generated once, and what the users' Secrets say.
//!
//! Only the leader reads and checks the users' Secrets. Proxies and pods read this one alone, so a broken Secret
//! reaches none of them, and a pod that restarts gets the last good state.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams, PostParams};
use rolecall_api::names::{Component, Labels};
use rolecall_api::resource::Reason;
use rolecall_api::stored::users::Users;
use serde_json::{Value, json};

use super::ApplyContext;
use super::certificates::{CertificateRenewal, RenewalStep};
use super::passwords::ReadAccounts;
use crate::k8s::requests::call;
use crate::plan::render;

const DURING_RENEWAL: Duration = Duration::from_secs(1);

/// Says which parts of a spec may be acted on. While it is not valid as a whole, no user comes, goes or loses its
/// password.
#[derive(Clone, Copy)]
pub struct ValidParts {
    pub passwords: bool,
    pub users: bool,
    pub certificates: bool,
}

impl ValidParts {
    pub const ALL: Self = Self { passwords: true, users: true, certificates: true };
}

#[derive(Default)]
pub struct InternalSecret {
    /// These restore a Secret that was deleted under running pods.
    known: Option<Users>,
    renewal: CertificateRenewal,
    /// The latest pass found this trouble, which does not keep the rest from being applied.
    pub problem: Option<(Reason, String)>,
    /// The latest pass found that there is work again after this time.
    pub due_in: Option<Duration>,
    /// This is the Secret's version, if the latest pass changed it.
    pub written_version: Option<String>,
}

impl InternalSecret {
    /// A broken password holds up no certificate, nor the other way round.
    pub async fn ensure(&mut self, cx: &ApplyContext<'_>, parts: ValidParts) -> Result<()> {
        let (objects, key) = (cx.objects, &cx.instance.key);
        let (name, api) = (key.internal_secret(), cx.api::<Secret>());
        self.known = objects.users(key).or(self.known.take());
        let (stored, before) = match (objects.secrets.get(&name), &self.known) {
            (None, None) if objects.pods.values().any(is_running) => bail!(
                "the Secret {name} is gone, and running pods need its passwords; restore it, or delete every pod"
            ),
            (Some(_), None) => {
                bail!("the Secret {name} lacks an internal user; restore it, or delete it and every pod")
            }
            (stored, known) => (stored, known.clone().map_or_else(Users::generate, Ok)?),
        };
        let now = Timestamp::now().as_second();
        let ReadAccounts { mut accounts, default, named } = cx.accounts(&before).await;
        if !parts.users {
            accounts = before.accounts.with_passwords_of(Some(&accounts).filter(|_| parts.passwords), now);
        }
        let step = match parts.certificates {
            true => self.renewal.step(cx, &before).await,
            false => Ok(RenewalStep { tls: before.tls.clone(), is_under_way: false, problem: None }),
        };
        let users = before.with(accounts, step.as_ref().map_or(&before.tls, |step| &step.tls).clone());
        let step = default.and(step);
        let entries = users.entries();
        let has = |secret: &Secret, key: &str, value: &String| {
            secret.data.as_ref().and_then(|data| data.get(key)).map_or(&[][..], |it| &it.0)
                == value.as_bytes()
        };
        let marks = render::format_annotations(cx.instance);
        let is_marked =
            |secret: &Secret| marks.iter().all(|(key, it)| secret.annotations().get(key) == Some(it));
        match stored {
            None if step.is_err() && self.known.is_none() => {}
            None => {
                create(cx, &name, json!(entries), &marks)
                    .await
                    .with_context(|| format!("cannot create the Secret {name}"))?;
            }
            Some(secret)
                if is_marked(secret) && entries.iter().all(|(key, value)| has(secret, key, value)) => {}
            Some(secret) => {
                // Without the version, a late cache or an old leader could bring back what has been replaced.
                let metadata = json!({"resourceVersion": secret.resource_version(), "annotations": marks});
                let patch = json!({"metadata": metadata, "stringData": entries});
                let written = call(api.patch(&name, &PatchParams::default(), &Patch::Merge(patch))).await?;
                self.written_version = written.resource_version();
            }
        }
        let ends =
            users.accounts.old_passwords().map(|(_, old)| Duration::from_secs(old.until.abs_diff(now)));
        self.due_in =
            ends.chain(step.as_ref().is_ok_and(|it| it.is_under_way).then_some(DURING_RENEWAL)).min();
        self.problem = step?.problem.or(named.err().map(|error| (Reason::UserRefused, format!("{error:#}"))));
        Ok(())
    }
}

fn is_running(pod: &Arc<Pod>) -> bool {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Running")
}

/// A pod that names a missing ConfigMap would only hang in ContainerCreating.
pub async fn check_scripts(cx: &ApplyContext<'_>) -> Result<()> {
    for (path, name, file) in cx.instance.scripts() {
        let found = call(cx.api::<ConfigMap>().get_opt(name)).await?;
        let has_file = found.and_then(|found| found.data).is_some_and(|data| data.contains_key(file));
        ensure!(has_file, "{path}: there is no ConfigMap {name} with the key {file}; create it");
    }
    Ok(())
}

/// Creates a Secret without the resource's labels, by which Argo CD would take it for its own and prune it.
pub(super) async fn create(
    cx: &ApplyContext<'_>,
    name: &str,
    entries: Value,
    annotations: &Labels,
) -> Result<Secret> {
    let metadata =
        json!({"name": name, "labels": cx.instance.key.labels(Component::Redis), "annotations": annotations});
    let secret = json!({"metadata": metadata, "stringData": entries});
    call(cx.api::<Secret>().create(&PostParams::default(), &serde_json::from_value(secret)?)).await
}
