//! Notices a CRD that lacks fields of ours. Helm never upgrades one, and the API server would drop
//! those fields without a word.
//!
//! It reads the published OpenAPI schema, which unlike the CRD needs no cluster-wide right.

use std::time::Duration;

use anyhow::{Context as _, Result};
use kube::Resource;
use rolecall_api::json::entries;
use rolecall_api::resource;
use rolecall_api::resource::RedisFailover;
use serde_json::Value;
use tokio::time::sleep;
use tracing::error;

use super::Context;
use crate::k8s::requests::call;
use crate::k8s::supervise::ErrorLog;

const INTERVAL: Duration = Duration::from_secs(10);

pub async fn watch(context: &Context) {
    let (mut errors, mut checked_url) = (ErrorLog::default(), String::new());
    loop {
        let _ = context.leading.subscribe().wait_for(|leading| *leading).await;
        errors.about("check the CRD", check(context, &mut checked_url).await).await;
        sleep(INTERVAL).await;
    }
}

/// The schema's URL holds its digest, so it is fetched only when it changes.
async fn check(context: &Context, checked_url: &mut String) -> Result<()> {
    let get = async |url: &str| {
        call(context.client.request::<Value>(http::Request::get(url).body(Vec::new())?)).await
    };
    let fix = format!(
        "kubectl exec -n {} deploy/{} -- rolecall crd | kubectl apply --server-side --force-conflicts -f -",
        context.options.pod.namespace, context.options.release
    );
    let index = get("/openapi/v3").await?;
    let url =
        index["paths"][format!("apis/{}", RedisFailover::api_version(&()))]["serverRelativeURL"].as_str();
    let url = url.with_context(|| format!("it is not installed; run: {fix}"))?;
    if url != checked_url {
        let served = &get(url).await?["components"]["schemas"]["dev.rolecall.v1alpha1.RedisFailover"];
        let lacking = ["spec", "status"].into_iter().find_map(|part| {
            first_lacking(&resource::schema()["properties"][part], &served["properties"][part], part)
        });
        let problem =
            lacking.map(|path| format!("The CRD is older than this rolecall and lacks {path}. Run: {fix}"));
        problem.iter().for_each(|problem| error!("{problem}"));
        context.crd_problem.send_replace(problem);
        *checked_url = url.into();
    }
    Ok(())
}

/// A newer CRD, with more fields, is fine.
fn first_lacking(ours: &Value, served: &Value, path: &str) -> Option<String> {
    if ours.is_null() || served.is_null() {
        return (!ours.is_null()).then(|| path.into());
    }
    let mut fields = entries(&ours["properties"]);
    let in_fields = fields.find_map(|(name, field)| {
        first_lacking(field, &served["properties"][name], &format!("{path}.{name}"))
    });
    in_fields.or_else(|| first_lacking(&ours["items"], &served["items"], path))
}
