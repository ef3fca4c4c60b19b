//! Formats the status of a cluster's instances as tables.

use rolecall_api::resource::ConditionType;

use super::table::{cell, table};
use crate::plugin::inspect::{Advice, InstanceOverview, InstanceSummary};

pub fn list(instances: &[InstanceSummary]) -> String {
    let rows = instances.iter().map(|it| {
        let ready = it.condition(ConditionType::Ready);
        let filled = |text: &String| cell(Some(text).filter(|text| !text.is_empty()));
        [
            it.namespace.clone(),
            it.name.clone(),
            cell(ready.map(|it| &it.status)),
            cell(it.status.master.as_ref()),
            filled(&it.status.redis),
            filled(&it.status.sentinels),
            cell(ready.map(|it| &it.reason)),
        ]
    });
    table(["NAMESPACE", "NAME", "READY", "MASTER", "REDIS", "SENTINELS", "REASON"], rows)
        .unwrap_or("No instances; -A looks in every namespace.\n".into())
}

pub fn describe(
    InstanceOverview {
        resource,
        is_serving,
        is_writable,
        memory,
        nodes,
        sentinels,
        proxies,
        advice,
        clients,
    }: &InstanceOverview,
) -> String {
    let master = nodes.iter().find(|node| node.role == "master" && *is_serving);
    let mut parts = vec![format!(
        "{}/{}: {}; {}{}\n",
        resource.namespace,
        resource.name,
        resource.condition(ConditionType::Ready).map_or("no status", |it| &it.reason),
        master.map_or("no master serves".into(), |node| format!("the master is {}", node.pod)),
        if *is_serving && !is_writable { ", but clients cannot write" } else { "" },
    )];
    let rows = nodes.iter().map(|it| {
        let lag = cell(it.lag_bytes.map(|bytes| format!("{bytes} B")));
        [
            it.pod.clone(),
            cell(it.host.as_ref()),
            it.role.clone(),
            yes_or_no(it.in_sync),
            lag,
            cell(it.version.as_ref()),
        ]
    });
    parts.extend(table(["REDIS", "NODE", "ROLE", "IN SYNC", "LAG", "VERSION"], rows));
    let rows = sentinels.iter().map(|it| {
        [it.pod.clone(), cell(it.host.as_ref()), cell(it.state.as_ref()), cell(it.votes_for.as_ref())]
    });
    parts.extend(table(["SENTINEL", "NODE", "STATE", "VOTES FOR"], rows));
    let rows = proxies.iter().map(|it| {
        let (listed, leader) = (yes_or_no(it.listed), cell(it.leader.map(yes_or_no)));
        [
            it.pod.clone(),
            cell(it.host.as_ref()),
            listed,
            leader,
            cell(it.master.as_ref()),
            cell(it.clients),
            cell(it.held),
        ]
    });
    parts.extend(table(["PROXY", "NODE", "LISTED", "LEADER", "ROUTES TO", "CLIENTS", "HELD"], rows));
    parts.extend(memory.map(|memory| format!("Memory: {memory}\n")));
    let rows = resource.status.master_changes.iter().map(|it| {
        let since = it.lost_since.as_ref().map(|since| format!("possibly, since {since}"));
        [
            it.at.clone(),
            it.from.clone(),
            it.to.clone(),
            it.cause.clone(),
            format!("{:.1} s", it.outage_ms as f64 / 1000.0),
            since.unwrap_or_else(|| yes_or_no(it.writes_may_be_lost)),
        ]
    });
    parts.extend(table(["MASTER CHANGED", "FROM", "TO", "CAUSE", "OUTAGE", "WRITES LOST"], rows));
    if let Some(clients) = clients {
        let rows = clients.iter().map(|it| {
            [
                it.node.clone(),
                it.seen_as.to_string(),
                it.client.to_string(),
                cell(it.client_pod.as_ref()),
                yes_or_no(it.shared),
            ]
        });
        let table = table(["REDIS", "SEES", "CLIENT", "POD", "SHARED"], rows);
        parts.push(table.unwrap_or("No client has a connection to Redis.\n".into()));
    }
    parts.extend(
        advice.iter().map(|Advice { reason, message, remedy }| {
            format!("{reason}: {message}\n  What to do: {remedy}\n")
        }),
    );
    parts.join("\n")
}

fn yes_or_no(is_so: bool) -> String {
    if is_so { "yes" } else { "no" }.into()
}
