//! Gives each pod's Service an address, and one that was deleted the address that its members know.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio::time::sleep;
use tracing::warn;

use super::ApplyContext;
use super::writer::{ObjectWriter, identity};
use crate::k8s::requests::Refused;
use crate::plan::replacement::{ANNOTATION, Replacement, ReplacementPhase};

/// The API server frees an address a moment after its Service has gone.
const ADDRESS_RELEASE_TIME: Duration = Duration::from_secs(1);
const INVALID: u16 = 422;

/// `known` is the one that the membership has.
pub async fn ensure(
    cx: &ApplyContext<'_>,
    writer: &mut ObjectWriter,
    service: &Value,
    known: Option<IpAddr>,
) -> Result<IpAddr> {
    let ((_, name), objects) = (identity(service), cx.objects);
    let cached = objects.services.get(&name).and_then(|service| service.spec.as_ref()?.cluster_ip.clone());
    let fence =
        Replacement::read(objects.annotation(ANNOTATION)).filter(|it| it.phase != ReplacementPhase::Refused);
    if let Some(address) = known.filter(|_| cached.is_none() && fence.and_then(|it| it.address) != known) {
        reclaim(cx, writer, service, address).await?;
    }
    let answered = writer.apply(cx, service).await?;
    let address = answered.and_then(|it| Some(it.data["spec"]["clusterIP"].as_str()?.to_owned())).or(cached);
    address
        .and_then(|address| address.parse().ok())
        .with_context(|| format!("the Service {name} has no cluster IP; delete it"))
}

/// Gives up only if the API server says that the address cannot be had.
async fn reclaim(
    cx: &ApplyContext<'_>,
    writer: &mut ObjectWriter,
    service: &Value,
    address: IpAddr,
) -> Result<()> {
    let mut as_it_was = service.clone();
    as_it_was["spec"]["clusterIP"] = json!(address);
    for is_last in [false, true] {
        match writer.apply(cx, &as_it_was).await {
            Err(error) if Refused::code(&error) != Some(INVALID) => return Err(error),
            Err(error) if is_last => warn!("{error:#}; it gets another address"),
            Err(_) => sleep(ADDRESS_RELEASE_TIME).await,
            Ok(_) => break,
        }
    }
    Ok(())
}
