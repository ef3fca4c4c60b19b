//! Requests to the API server: the client, the deadlines, and the two errors that callers tell apart.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kube::api::{Api, ApiResource, DeleteParams, DynamicObject, Preconditions};
use kube::core::Status;
use kube::{Client, Config, Resource};
use rolecall_api::resource::RedisFailover;
use serde::de::DeserializeOwned;
use tokio::runtime::Runtime;

/// This applies to every request except a watch. The client itself would wait for ever.
pub const API_DEADLINE: Duration = Duration::from_secs(5);

/// Endpoints and labels get less time, because the node that died may have run the API server that we were talking
/// to.
pub const URGENT_DEADLINE: Duration = Duration::from_secs(1);

/// The bounds that the client needs in order to watch, patch or delete a kind of object.
pub trait ApiObject: Resource + Clone + Debug + DeserializeOwned + Send + 'static {}

impl<K: Resource + Clone + Debug + DeserializeOwned + Send + 'static> ApiObject for K {}

/// Returns a client, and the only runtime on which that client works.
pub async fn client_with_runtime() -> Result<(Client, Runtime)> {
    let mut config =
        Config::infer().await.context("cannot find the API server; run this in a pod, as the chart does")?;
    // The client's own retries would keep sending a stale decision for minutes.
    config.default_retry = false;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let client = {
        let _on_its_runtime = runtime.enter();
        Client::try_from(config)?
    };
    Ok((client, runtime))
}

/// The resources are untyped, so that one that does not parse cannot break the list of all.
pub fn resources(client: &Client, namespace: Option<&str>) -> Api<DynamicObject> {
    let (client, kind) = (client.clone(), ApiResource::erase::<RedisFailover>(&()));
    match namespace {
        Some(namespace) => Api::namespaced_with(client, namespace, &kind),
        None => Api::all_with(client, &kind),
    }
}

/// Awaits a request until the usual deadline. A conflict becomes [`Stale`], and any other refusal [`Refused`].
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    call_within(API_DEADLINE, request).await
}

pub async fn call_within<T>(deadline: Duration, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match tokio::time::timeout(deadline, request).await {
        Err(_) => Err(anyhow!("the API server did not answer in {deadline:?}")),
        Ok(Err(kube::Error::Api(status))) if status.code == 409 => Err(Stale.into()),
        Ok(Err(kube::Error::Api(status))) => Err(Refused(*status).into()),
        Ok(result) => Ok(result?),
    }
}

/// Limits a deletion to the object with that uid. If another object has its name by now, the request is [`Stale`].
pub fn only_uid(uid: Option<String>) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions { uid, resource_version: None })
}

/// The API server refused a request.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Refused(pub Status);

impl Refused {
    pub fn code(error: &anyhow::Error) -> Option<u16> {
        error.downcast_ref::<Self>().map(|refused| refused.0.code)
    }
}

/// Someone else wrote the object first. This is routine, and the cache will soon show what they wrote.
#[derive(Debug, thiserror::Error)]
#[error("the object changed meanwhile")]
pub struct Stale;
