//! Events on the resource, for transitions only.
//!
//! kube's `Recorder` is not used. It folds later events with the same reason into the first one's message, limits a
//! message to 1 kB, and needs rights on `events.k8s.io` that installed roles lack.

use k8s_openapi::api::core::v1::Event;
use k8s_openapi::jiff::Timestamp;
use kube::Resource;
use kube::api::PostParams;
use rolecall_api::names::Key;
use rolecall_api::resource::RedisFailover;
use serde_json::json;
use tracing::{info, warn};

use super::Context;
use crate::k8s::requests::call;
use crate::plan::event::InstanceEvent;

/// Best effort: the log has it too.
pub async fn publish(context: &Context, key: &Key, uid: Option<String>, event: InstanceEvent) {
    let InstanceEvent { is_warning, reason, message } = event;
    let reason = reason.to_string();
    match is_warning {
        true => warn!(reason, "{message}"),
        false => info!(reason, "{message}"),
    }
    let now = Timestamp::now().to_string();
    let (version, kind) = (RedisFailover::api_version(&()), RedisFailover::kind(&()));
    let event = json!({
        "metadata": {"generateName": format!("{}.", key.name).replace('.', "-")},
        "involvedObject": {"apiVersion": version, "kind": kind, "namespace": key.namespace, "name": key.name, "uid": uid},
        "type": if is_warning { "Warning" } else { "Normal" },
        "reason": reason,
        "message": message,
        "source": {"component": "rolecall"},
        "count": 1,
        "firstTimestamp": now,
        "lastTimestamp": now,
    });
    let create = async {
        call(context.api::<Event>(key).create(&PostParams::default(), &serde_json::from_value(event)?)).await
    };
    if let Err(error) = create.await {
        warn!("cannot record an event: {error:#}");
    }
}
