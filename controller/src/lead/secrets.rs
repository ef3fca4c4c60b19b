//! The clients' password and the internal users. Each is generated once, and never replaced.

use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::{Value, json};

use super::claims::ownership_patch;
use crate::digest::{random_password, sha256};
use crate::instance::Instance;
use crate::names::Component;
use crate::run::cache::Objects;
use crate::run::{Context, call};
use crate::users::{CLIENT_HASH_KEY, Users};

/// Redis refuses a longer argument from a client that has not logged in.
const LONGEST_PASSWORD: usize = 16 << 10;

/// `known` restores a Secret that was deleted under running pods.
pub async fn ensure(
    context: &Context,
    instance: &Instance,
    objects: &Objects,
    known: &mut Option<Users>,
) -> Result<()> {
    let (key, name) = (&instance.key, instance.key.internal_secret());
    *known = objects.users(key).or(known.take());
    let client_hash = client_password_hash(context, instance).await?;
    match (objects.secrets.get(&name), known) {
        (None, None) if objects.pods.values().any(is_running) => {
            bail!(
                "the Secret {name} is gone, and running pods need its passwords; restore it, or delete every pod"
            )
        }
        (None, known) => {
            let mut users = known.clone().map_or_else(Users::generate, Ok)?;
            users.client_hash = client_hash;
            create(context, instance, &name, json!(users.entries()))
                .await
                .with_context(|| format!("cannot create the Secret {name}"))?;
        }
        (Some(_), None) => {
            bail!("the Secret {name} lacks an internal user; restore it, or delete it and every pod")
        }
        (Some(_), Some(users)) if users.client_hash != client_hash => {
            let patch =
                Patch::Merge(json!({"stringData": {CLIENT_HASH_KEY: client_hash.unwrap_or_default()}}));
            call(context.api::<Secret>(key).patch(&name, &PatchParams::default(), &patch)).await?;
        }
        _ => {}
    }
    for (name, secret) in &objects.secrets {
        if let Some(patch) = ownership_patch(instance, &secret.metadata) {
            call(context.api::<Secret>(key).patch_metadata(name, &PatchParams::default(), &patch)).await?;
        }
    }
    Ok(())
}

fn is_running(pod: &Arc<Pod>) -> bool {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Running")
}

/// A pod that names a missing ConfigMap would only hang in ContainerCreating.
pub async fn check_scripts(context: &Context, instance: &Instance) -> Result<()> {
    let startup = |component| &instance.pods(component).startup_config_map;
    for (path, name, file) in [
        ("spec.redis.shutdownConfigMap", &instance.spec.redis.shutdown_config_map, "shutdown.sh"),
        ("spec.redis.startupConfigMap", startup(Component::Redis), "startup.sh"),
        ("spec.sentinel.startupConfigMap", startup(Component::Sentinel), "startup.sh"),
    ] {
        if !name.is_empty() {
            let found = call(context.api::<ConfigMap>(&instance.key).get_opt(name)).await?;
            let has_file = found.and_then(|found| found.data).is_some_and(|data| data.contains_key(file));
            ensure!(has_file, "{path}: there is no ConfigMap {name} with the key {file}; create it");
        }
    }
    Ok(())
}

async fn client_password_hash(context: &Context, instance: &Instance) -> Result<Option<String>> {
    let Some(name) = instance.password_secret() else { return Ok(None) };
    let secret = match call(context.api::<Secret>(&instance.key).get_opt(name)).await? {
        Some(secret) => secret,
        None if instance.spec.auth.generate => {
            create(context, instance, name, json!({"password": random_password()?})).await?
        }
        None => bail!(
            "spec.auth.secretPath: there is no Secret {name}; create it, or set spec.auth.generate to true"
        ),
    };
    let password = secret.data.and_then(|mut data| data.remove("password")).unwrap_or_default().0;
    ensure!(
        (1..=LONGEST_PASSWORD).contains(&password.len()) && !password.contains(&0),
        "spec.auth.secretPath: the Secret {name} has no usable password; put 1 to {LONGEST_PASSWORD} bytes, none of them NUL, under the key password"
    );
    Ok(Some(sha256(password)))
}

/// Without the resource's labels, by which Argo CD would take it for its own and prune it.
async fn create(context: &Context, instance: &Instance, name: &str, entries: Value) -> Result<Secret> {
    let secret = json!({"metadata": {"name": name, "labels": instance.key.labels(Component::Redis)}, "stringData": entries});
    call(
        context.api::<Secret>(&instance.key).create(&PostParams::default(), &serde_json::from_value(secret)?),
    )
    .await
}
