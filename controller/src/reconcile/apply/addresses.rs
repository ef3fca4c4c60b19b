//! Gives each pod's Service an address, and one that was deleted the address that its members know.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio::time::sleep;
use tracing::warn;

use super::writer::{ObjectWriter, identity};
use crate::k8s::requests::Refused;
use crate::plan::objects::Objects;
use crate::plan::replacement::{ANNOTATION, Replacement, ReplacementPhase};

/// The API server frees an address a moment after its Service has gone.
const ADDRESS_RELEASE_TIME: Duration = Duration::from_secs(1);
const INVALID: u16 = 422;

/// `known` is the one that the membership has.
pub async fn ensure(
    writer: &mut ObjectWriter<'_>,
    service: &Value,
    known: Option<IpAddr>,
    objects: &Objects,
) -> Result<IpAddr> {
    let (_, name) = identity(service);
    let cached = objects.services.get(&name).and_then(|service| service.spec.as_ref()?.cluster_ip.clone());
    let fence =
        Replacement::read(objects.annotation(ANNOTATION)).filter(|it| it.phase != ReplacementPhase::Refused);
    if let Some(address) = known.filter(|_| cached.is_none() && fence.and_then(|it| it.address) != known) {
        reclaim(writer, service, address, objects).await?;
    }
    let answered = writer.apply(service, objects).await?;
    let address = answered.and_then(|it| Some(it.data["spec"]["clusterIP"].as_str()?.to_owned())).or(cached);
    address
        .and_then(|address| address.parse().ok())
        .with_context(|| format!("the Service {name} has no cluster IP; delete it"))
}

/// Gives up only if the API server says that the address cannot be had.
async fn reclaim(
    writer: &mut ObjectWriter<'_>,
    service: &Value,
    address: IpAddr,
    objects: &Objects,
) -> Result<()> {
    let mut as_it_was = service.clone();
    as_it_was["spec"]["clusterIP"] = json!(address);
    for is_last in [false, true] {
        match writer.apply(&as_it_was, objects).await {
            Err(error) if Refused::code(&error) != Some(INVALID) => return Err(error),
            Err(error) if is_last => warn!("{error:#}; it gets another address"),
            Err(_) => sleep(ADDRESS_RELEASE_TIME).await,
            Ok(_) => break,
        }
    }
    Ok(())
}
