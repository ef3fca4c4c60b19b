//! Formats the status of a cluster's instances as tables.

use rolecall_api::resource::{ConditionType, DurabilityStatus};
use rolecall_api::text::or_default;
use rolecall_redis::durability::Durability;

use super::table::{cell, row, table};
use crate::plugin::inspect::{Advice, InstanceOverview, InstanceSummary};

pub fn list(instances: &[InstanceSummary]) -> String {
    let rows = instances.iter().map(|InstanceSummary { namespace, name, status, .. }| {
        let (ready, reason) =
            status.condition(ConditionType::Ready).map(|it| (&it.status, &it.reason)).unzip();
        let (redis, sentinels) = (or_default(&status.redis, "-"), or_default(&status.sentinels, "-"));
        row([namespace, name, &cell(&ready), &cell(&status.master), &redis, &sentinels, &cell(&reason)])
    });
    table(["NAMESPACE", "NAME", "READY", "MASTER", "REDIS", "SENTINELS", "REASON"], rows)
        .unwrap_or("No instances; -A looks in every namespace.\n".into())
}

pub fn describe(overview: &InstanceOverview) -> String {
    let InstanceOverview { resource, is_serving, is_writable, nodes, sentinels, proxies, .. } = overview;
    let master = nodes.iter().find(|node| node.role == "master" && *is_serving);
    let mut parts = vec![format!(
        "{}/{}: {}; {}{}\n",
        resource.namespace,
        resource.name,
        resource.status.condition(ConditionType::Ready).map_or("no status", |it| &it.reason),
        master.map_or("no master serves".into(), |node| format!("the master is {}", node.pod)),
        if *is_serving && !is_writable { ", but clients cannot write" } else { "" },
    )];
    let rows = nodes.iter().map(|it| {
        let lag = cell(&it.lag_bytes.map(|bytes| format!("{bytes} B")));
        row([&it.pod, &cell(&it.host), &it.role, &yes_or_no(it.in_sync), &lag, &cell(&it.version)])
    });
    parts.extend(table(["REDIS", "NODE", "ROLE", "IN SYNC", "LAG", "VERSION"], rows));
    let rows =
        sentinels.iter().map(|it| row([&it.pod, &cell(&it.host), &cell(&it.state), &cell(&it.votes_for)]));
    parts.extend(table(["SENTINEL", "NODE", "STATE", "VOTES FOR"], rows));
    let rows = proxies.iter().map(|it| {
        let (listed, leader) = (yes_or_no(it.listed), cell(&it.leader.map(yes_or_no)));
        let (clients, held) = (cell(&it.clients), cell(&it.held));
        row([&it.pod, &cell(&it.host), &listed, &leader, &cell(&it.master), &clients, &held])
    });
    parts.extend(table(["PROXY", "NODE", "LISTED", "LEADER", "ROUTES TO", "CLIENTS", "HELD"], rows));
    parts.extend(resource.status.durability.as_ref().map(durability));
    parts.extend(overview.memory.map(|memory| format!("Memory: {memory}\n")));
    let rows = resource.status.master_changes.iter().map(|it| {
        let since = it.lost_since.as_ref().map(|since| format!("possibly, since {since}"));
        let lost = since.unwrap_or_else(|| yes_or_no(it.writes_may_be_lost));
        let outage = format!("{:.1} s", it.outage_ms as f64 / 1000.0);
        row([&it.at, &it.from, &it.to, &it.cause, &outage, &lost])
    });
    parts.extend(table(["MASTER CHANGED", "FROM", "TO", "CAUSE", "OUTAGE", "WRITES LOST"], rows));
    if let Some(clients) = &overview.clients {
        let rows = clients
            .iter()
            .map(|it| row([&it.node, &it.seen_as, &it.client, &cell(&it.client_pod), &yes_or_no(it.shared)]));
        let table = table(["REDIS", "SEES", "CLIENT", "POD", "SHARED"], rows);
        parts.push(table.unwrap_or("No client has a connection to Redis.\n".into()));
    }
    for Advice { reason, message, remedy } in &overview.advice {
        parts.push(format!("{reason}: {message}\n  What to do: {remedy}\n"));
    }
    parts.join("\n")
}

fn durability(DurabilityStatus { mode, in_sync_replicas, alone }: &DurabilityStatus) -> String {
    let effect = match in_sync_replicas.join(", ") {
        _ if *alone => "no replica is in sync, so the master acknowledges writes alone".into(),
        none if none.is_empty() && mode.parse().ok() == Some(Durability::Required) => {
            "no replica is in sync, so writes are held and then refused".into()
        }
        none if none.is_empty() => "writes wait for no replica".into(),
        replicas => format!("writes wait for {replicas}"),
    };
    format!("Durability: {mode}; {effect}\n")
}

fn yes_or_no(is_so: bool) -> String {
    if is_so { "yes" } else { "no" }.into()
}
