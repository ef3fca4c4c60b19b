//! Renders the StatefulSets and their disruption budgets.

use itertools::Itertools;
use rolecall_api::instance::{Instance, images, volumes};
use rolecall_api::json::unless_empty;
use rolecall_api::layout;
use rolecall_api::names::{Component, Labels, ROLE_LABEL};
use rolecall_api::stored::boot_only::BootOnly;
use serde_json::{Value, json};

use super::{Platform, containers, format_annotations, metadata};

/// The cluster autoscaler removes no node that has a pod with an emptyDir that this annotation does not list.
const EVICTABLE_VOLUMES: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";

pub fn stateful_set(instance: &Instance, component: Component, platform: &Platform) -> Value {
    let name = instance.key.workload(component);
    let claim = volumes::claim_template(instance).filter(|_| component == Component::Redis);
    json!({
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": metadata(instance, component, &name, &format_annotations(instance)),
        "spec": {
            "serviceName": name,
            "replicas": instance.replicas(component),
            // Kubernetes knows nothing of roles, and in order it would stall behind one sick pod.
            "updateStrategy": {"type": "OnDelete"},
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": instance.key.selector(component)},
            "template": template(instance, component, platform),
            "volumeClaimTemplates": claim.map(|claim| [claim]),
        },
    })
}

/// Counting the unavailable lets a drain finish whatever the number of pods.
pub fn budget(instance: &Instance, component: Component) -> Option<Value> {
    (!instance.pods(component).disable_pod_disruption_budget).then(|| {
        json!({
            "apiVersion": "policy/v1",
            "kind": "PodDisruptionBudget",
            "metadata": metadata(instance, component, &instance.key.workload(component), &Labels::new()),
            "spec": {
                "maxUnavailable": 1,
                "selector": {"matchLabels": instance.key.selector(component)},
                // A Sentinel that is not ready monitors nothing, as during a copy or a cold start, so it has no vote to lose.
                "unhealthyPodEvictionPolicy": (component == Component::Sentinel).then_some("AlwaysAllow"),
            },
        })
    })
}

fn template(instance: &Instance, component: Component, platform: &Platform) -> Value {
    let pods = instance.pods(component);
    // Copied labels reach a pod after it is scheduled, too late for the rules that select on them.
    let rules = json!([pods.affinity, pods.topology_spread_constraints]).to_string();
    let mut labels = instance.membership.copied_labels.clone();
    labels.retain(|key, _| rules.contains(&json!(key).to_string()));
    labels.extend(pods.pod_labels.clone());
    labels.append(&mut instance.key.labels(component));
    let mut annotations = pods.pod_annotations.clone();
    annotations.entry(EVICTABLE_VOLUMES.into()).or_insert_with(|| scratch_volumes(instance, component));
    let mut grace = None;
    if component == Component::Redis {
        labels.insert(ROLE_LABEL.into(), "slave".into());
        annotations
            .insert(BootOnly::ANNOTATION.into(), json!(BootOnly::of(&instance.membership)).to_string());
        grace = Some(instance.spec.redis.termination_grace_period).filter(|seconds| *seconds > 0);
    }
    let secrets = pods.image_pull_secrets.iter().map(|secret| &secret.name).chain(&platform.pull_secrets);
    let secrets: Vec<_> = secrets.sorted().dedup().map(|name| json!({"name": name})).collect();
    let own_volumes = volumes::own_mounts(instance, component).into_iter().filter_map(|mount| {
        let mut volume = mount.source?;
        volume["name"] = mount.name.into();
        Some(volume)
    });
    let volumes: Vec<_> = own_volumes.chain(pods.extra_volumes.iter().map(|volume| json!(volume))).collect();
    let default_context = json!({
        "runAsUser": platform.user_id(),
        "runAsGroup": platform.user_id(),
        "runAsNonRoot": true,
        "fsGroup": platform.user_id(),
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    json!({
        "metadata": {"labels": labels, "annotations": unless_empty(&annotations)},
        "spec": {
            "initContainers": in_registry(containers::init_containers(instance, component, platform), platform),
            "containers": in_registry(containers::containers(instance, component, platform), platform),
            "volumes": volumes,
            "affinity": pods.affinity.as_ref().map_or_else(|| spread(instance, component), |affinity| json!(affinity)),
            "tolerations": unless_empty(&pods.tolerations),
            "topologySpreadConstraints": unless_empty(&pods.topology_spread_constraints),
            "nodeSelector": unless_empty(&pods.node_selector),
            "priorityClassName": pods.priority_class_name,
            "serviceAccountName": pods.service_account_name,
            "automountServiceAccountToken": pods.service_account_name.is_none().then_some(false),
            "hostNetwork": pods.host_network.then_some(true),
            "dnsPolicy": pods.dns_policy,
            "imagePullSecrets": unless_empty(&secrets),
            "securityContext": pods.security_context.as_ref().map_or(default_context, |context| json!(context)),
            "terminationGracePeriodSeconds": grace,
        },
    })
}

/// Lists our emptyDirs, except the one for the data, which may be the only copy.
fn scratch_volumes(instance: &Instance, component: Component) -> String {
    let mut mounts = volumes::own_mounts(instance, component);
    mounts.retain(|it| {
        it.path != layout::DATA_FOLDER && it.source.as_ref().is_some_and(|it| it["emptyDir"].is_object())
    });
    mounts.into_iter().map(|mount| mount.name).join(",")
}

fn spread(instance: &Instance, component: Component) -> Value {
    let terms =
        [("kubernetes.io/hostname", 100), ("topology.kubernetes.io/zone", 50)].map(|(domain, weight)| {
            let selector = json!({"matchLabels": instance.key.selector(component)});
            json!({"weight": weight, "podAffinityTerm": {"topologyKey": domain, "labelSelector": selector}})
        });
    json!({"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}})
}

fn in_registry(mut containers: Vec<Value>, platform: &Platform) -> Vec<Value> {
    for container in &mut containers {
        if let Some((image, registry)) = container["image"].as_str().zip(platform.registry.as_deref()) {
            container["image"] = images::in_registry(image, registry).into();
        }
    }
    containers
}
