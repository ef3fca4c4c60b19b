//! Checks what users add to the pods against what we put there.

use k8s_openapi::api::core::v1::ResourceRequirements;

use super::containers::own_container_names;
use super::volumes::{claim_size, own_mounts};
use super::{Faults, Instance, is_dns_label, settings};
use crate::layout;
use crate::names::Component;
use crate::quantity::parse_quantity;
use crate::resource::strict::FaultKind;

/// A master needs this long to hand over and save.
const MIN_GRACE_SECONDS: i64 = 10;

pub fn check(instance: &Instance, faults: &mut Faults) {
    for component in Component::BOTH {
        let (pods, path) = (instance.pods(component), format!("spec.{}", component.name()));
        if let Some(version) = instance.version(component).filter(|version| !version.is_supported()) {
            let text = format!(
                "{version} lacks the ACLs and the FAILOVER command that are needed; use 6.2 or later"
            );
            faults.add(format!("{path}.image"), text);
        }
        check_command(instance, component, &format!("{path}.command"), faults);
        check_resources(pods.resources.as_ref(), &format!("{path}.resources"), faults);
        check_resources(pods.exporter.resources.as_ref(), &format!("{path}.exporter.resources"), faults);
        check_resources(pods.init_resources.as_ref(), &format!("{path}.initResources"), faults);
        check_clashes(instance, component, &path, faults);
        for label in pods.pod_labels.keys().filter(|label| instance.key.is_reserved_label(label)) {
            faults.add(format!("{path}.podLabels.{label}"), "the controller sets this label; remove it");
        }
        for (field, probe, ours) in [
            ("customLivenessProbe", &pods.custom_liveness_probe, "alive"),
            ("customReadinessProbe", &pods.custom_readiness_probe, "ready"),
            ("customStartupProbe", &pods.custom_startup_probe, "alive"),
        ] {
            let mut command =
                probe.iter().flat_map(|probe| &probe.exec).flat_map(|exec| &exec.command).flatten();
            if command.any(|word| word.contains("/redis-readiness/") || word.contains("pingpass")) {
                let text = format!(
                    "it needs another operator's script or user; run [{}, pod, {ours}]",
                    layout::AGENT_BINARY
                );
                faults.add(format!("{path}.{field}.exec.command"), text);
            }
        }
        if pods.custom_startup_probe.is_some() && !pods.startup_config_map.is_empty() {
            let text = "customStartupProbe replaces the probe that would run it; remove one of the two";
            faults.add(format!("{path}.startupConfigMap"), text);
        }
    }
    if (1..MIN_GRACE_SECONDS).contains(&instance.spec.redis.termination_grace_period) {
        let text =
            format!("a master could be killed before it has handed over; write at least {MIN_GRACE_SECONDS}");
        faults.add("spec.redis.terminationGracePeriod", text);
    }
    if let Some(claim) = instance.claim() {
        let path = "spec.redis.storage.persistentVolumeClaim";
        if !is_dns_label(instance.data_volume()) {
            faults.add(format!("{path}.metadata.name"), "use lower-case letters, digits and inner hyphens");
        }
        if claim_size(claim).and_then(|size| parse_quantity(&size.0)).is_none_or(|size| size == 0.0) {
            faults.add(format!("{path}.spec.resources.requests.storage"), "write a size, such as 1Gi");
        }
    }
}

/// A wrapper script cannot be checked here. The agent stops a server that has ignored our configuration file.
fn check_command(instance: &Instance, component: Component, path: &str, faults: &mut Faults) {
    let (command, file) = (&instance.pods(component).command, layout::config_file(component));
    let runs_server =
        command.first().is_some_and(|program| program.ends_with("-server") || program.ends_with("-sentinel"));
    if runs_server && command.get(1).is_none_or(|argument| argument != file) {
        let text = format!("the server would start without the boot rules; make {file} its first argument");
        faults.add(path, text);
    }
    for (index, argument) in command.iter().enumerate() {
        for option in argument.split_whitespace().filter_map(|word| word.strip_prefix("--")) {
            let reason = match option.to_ascii_lowercase().as_str() {
                "replica-priority" | "slave-priority" => {
                    Some("an empty node could be promoted; set it in customConfig")
                }
                "replica-read-only" | "slave-read-only" => {
                    Some("a writable replica would lose writes; remove it")
                }
                option => settings::why_reserved(option, instance),
            };
            if let Some(reason) = reason {
                faults.add_of_kind(
                    FaultKind::RefusedOption(option.to_string()),
                    format!("{path}[{index}]"),
                    format!("--{option} is refused: {reason}"),
                );
            }
        }
    }
}

fn check_resources(resources: Option<&ResourceRequirements>, path: &str, faults: &mut Faults) {
    let Some(ResourceRequirements { requests, limits, .. }) = resources else { return };
    for (kind, amounts) in [("requests", requests), ("limits", limits)] {
        for (name, amount) in amounts.iter().flatten() {
            let limit = limits.as_ref().and_then(|limits| parse_quantity(&limits.get(name)?.0));
            let is_above_limit =
                |amount: f64| limit.is_some_and(|limit| amount > limit * (1.0 + f64::EPSILON));
            let text = match parse_quantity(&amount.0) {
                None => "write a quantity, such as 500m or 256Mi",
                Some(amount) if is_above_limit(amount) => "it is above the limit; lower it, or raise that",
                Some(_) => continue,
            };
            faults.add(format!("{path}.{kind}.{name}"), text);
        }
    }
}

fn check_clashes(instance: &Instance, component: Component, path: &str, faults: &mut Faults) {
    let pods = instance.pods(component);
    let mut take = |taken: &mut Vec<String>, name: &String, field: String| {
        if taken.contains(name) {
            faults.add(format!("{path}.{field}"), format!("the pod has {name} already; choose another"));
        }
        taken.push(name.clone());
    };
    let mut containers = own_container_names(instance, component);
    for (index, container) in pods.init_containers.iter().enumerate() {
        take(&mut containers, &container.name, format!("initContainers[{index}].name"));
    }
    for (index, container) in pods.extra_containers.iter().enumerate() {
        take(&mut containers, &container.name, format!("extraContainers[{index}].name"));
    }
    let (mut volumes, mut paths) =
        own_mounts(instance, component).into_iter().map(|mount| (mount.name, mount.path.into())).unzip();
    for (index, volume) in pods.extra_volumes.iter().enumerate() {
        take(&mut volumes, &volume.name, format!("extraVolumes[{index}].name"));
    }
    let mounts = pods.extra_volume_mounts.iter().enumerate();
    for (index, mount) in mounts.clone() {
        take(&mut paths, &mount.mount_path, format!("extraVolumeMounts[{index}].mountPath"));
    }
    for (index, _) in mounts.filter(|(_, mount)| !volumes.contains(&mount.name)) {
        faults
            .add(format!("{path}.extraVolumeMounts[{index}].name"), "no such volume; add it to extraVolumes");
    }
}
