//! Decides which pod to delete so that the scheduler spreads its group again.
//!
//! Spreading is only a preference, so pods that were made while a node was away end up together, and Kubernetes
//! never moves them apart. Deleting one helps only if another node can take it, which this predicts as far as
//! labels and taints tell. The scheduler has the last word, so each node is given one chance.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;
use k8s_openapi::api::core::v1::{Node, NodeSelectorRequirement, Pod, PodSpec, Taint, Toleration};
use kube::ResourceExt;
use rolecall_api::names::Labels;

use super::pod_state;
use super::pod_state::node_of;

/// Describes a node that is ready and takes new pods.
pub struct OpenNode {
    name: String,
    labels: Labels,
    taints: Vec<Taint>,
}

/// Counts a group's pods on each node that runs any.
pub struct Placement<'a>(HashMap<&'a str, usize>);

/// Remembers the nodes that were tried for one group, since the number of its nodes last changed.
#[derive(Default)]
pub struct Attempts {
    nodes_used: usize,
    tried: BTreeSet<String>,
}

impl OpenNode {
    pub fn of(node: Node) -> Option<Self> {
        let mut conditions = node.status.iter().flat_map(|status| &status.conditions).flatten();
        let is_ready = conditions.any(|it| it.type_ == "Ready" && it.status == "True");
        let (name, spec) = (node.name_any(), node.spec.unwrap_or_default());
        (is_ready && spec.unschedulable != Some(true)).then(|| Self {
            name,
            labels: node.metadata.labels.unwrap_or_default(),
            taints: spec.taints.unwrap_or_default(),
        })
    }

    fn admits(&self, pod: &PodSpec) -> bool {
        let affinity = pod.affinity.as_ref().and_then(|it| it.node_affinity.as_ref());
        let required =
            affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref());
        let has_affinity = required.is_none_or(|selector| {
            selector.node_selector_terms.iter().any(|term| {
                term.match_fields.is_none()
                    && term.match_expressions.iter().flatten().all(|it| self.meets(it))
            })
        });
        let is_tolerated = |taint: &Taint| pod.tolerations.iter().flatten().any(|it| tolerates(it, taint));
        has_affinity
            && pod.node_selector.iter().flatten().all(|(key, value)| self.labels.get(key) == Some(value))
            && self.taints.iter().all(is_tolerated)
    }

    fn meets(&self, requirement: &NodeSelectorRequirement) -> bool {
        let value = self.labels.get(&requirement.key);
        let is_listed = requirement.values.iter().flatten().any(|it| Some(it) == value);
        match requirement.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            _ => false,
        }
    }
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let covers = |own: &Option<String>, its: &str| own.as_deref().is_none_or(|it| it.is_empty() || it == its);
    covers(&toleration.key, &taint.key)
        && covers(&toleration.effect, &taint.effect)
        && (toleration.operator.as_deref() == Some("Exists") || toleration.value == taint.value)
}

impl<'a> Placement<'a> {
    pub fn of(nodes: impl Iterator<Item = &'a str>) -> Self {
        Self(nodes.counts())
    }

    pub fn is_doubled_up(&self) -> bool {
        self.most() > 1
    }

    fn most(&self) -> usize {
        self.0.values().copied().max().unwrap_or_default()
    }

    fn count(&self, node: &str) -> usize {
        self.0.get(node).copied().unwrap_or_default()
    }
}

impl Attempts {
    /// Returns the nodes that would even the group out, and that have not had their chance.
    pub fn untried<'a>(&mut self, placement: &Placement<'_>, nodes: &'a [OpenNode]) -> Vec<&'a OpenNode> {
        if std::mem::replace(&mut self.nodes_used, placement.0.len()) != placement.0.len() {
            self.tried.clear();
        }
        // A node that closes and opens again has another chance.
        self.tried.retain(|name| nodes.iter().any(|node| node.name == *name));
        let has_fewer = |node: &&OpenNode| placement.count(&node.name) + 1 < placement.most();
        nodes.iter().filter(has_fewer).filter(|node| !self.tried.contains(&node.name)).collect()
    }

    pub fn note(&mut self, nodes: &[&OpenNode]) {
        self.tried.extend(nodes.iter().map(|node| node.name.clone()));
    }
}

/// Says whether the group can spare a pod for a moment.
pub fn is_whole(pods: &[Pod], wanted: usize) -> bool {
    pods.len() == wanted && pods.iter().all(|pod| pod_state::is_ready(pod) && !pod_state::is_terminating(pod))
}

/// Returns the youngest pod of the fullest node, which has the fewest clients.
pub fn choose<'a>(pods: &'a [Pod], targets: &[&OpenNode]) -> Option<&'a Pod> {
    let placement = Placement::of(pods.iter().filter_map(node_of));
    let would_move = |spec: &PodSpec| {
        let shuns_kin = spec.affinity.as_ref().is_some_and(|it| it.pod_anti_affinity.is_some());
        (shuns_kin || spec.topology_spread_constraints.is_some()) && targets.iter().any(|it| it.admits(spec))
    };
    pods.iter()
        .filter(|pod| node_of(pod).is_some_and(|node| placement.count(node) == placement.most()))
        .filter(|pod| pod.spec.as_ref().is_some_and(would_move))
        .max_by_key(|pod| pod.creation_timestamp())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn node(name: char, spec: Value) -> Option<OpenNode> {
        let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        let metadata = json!({"name": name, "labels": {"pool": name}});
        OpenNode::of(from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap())
    }

    /// Each letter is the node of a pod, and a later pod is younger.
    fn pods(nodes: &str, more: &Value) -> Vec<Pod> {
        let pod = |(ordinal, node): (usize, char)| {
            let mut spec = json!({"containers": [], "nodeName": node, "affinity": {"podAntiAffinity": {}}});
            more.as_object().unwrap().iter().for_each(|(field, value)| spec[field] = value.clone());
            let metadata = json!({"uid": ordinal.to_string(), "creationTimestamp": format!("2026-01-01T00:00:0{ordinal}Z")});
            from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
        };
        nodes.chars().enumerate().map(pod).collect()
    }

    fn moved(pods: &[Pod], nodes: &[OpenNode], attempts: &mut Attempts) -> Option<String> {
        let targets = attempts.untried(&Placement::of(pods.iter().filter_map(node_of)), nodes);
        attempts.note(&targets);
        choose(pods, &targets)?.uid()
    }

    #[test]
    fn the_youngest_of_a_full_node_moves_once_for_each_chance_until_the_group_is_even() {
        let nodes: Vec<_> = "abc".chars().filter_map(|name| node(name, json!({}))).collect();
        let (mut attempts, plain) = (Attempts::default(), json!({}));
        let mut step =
            |placed: &str, open: usize| moved(&pods(placed, &plain), &nodes[..open], &mut attempts);
        assert_eq!(step("aaa", 1), None);
        assert_eq!([step("aaa", 3), step("aaa", 3)], [Some("2".into()), None]);
        assert_eq!([step("aba", 2), step("aba", 3), step("aba", 3)], [None, Some("2".into()), None]);
        assert_eq!([step("aba", 2), step("aba", 3)], [None, Some("2".into())]);
        assert_eq!(step("cba", 3), None);
    }

    #[test]
    fn no_pod_is_deleted_for_a_node_that_would_not_take_it() {
        let pool = |operator| {
            let term = json!({"matchExpressions": [{"key": "pool", "operator": operator, "values": ["a"]}]});
            let required =
                json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
            json!({"affinity": {"podAntiAffinity": {}, "nodeAffinity": required}})
        };
        let tainted = json!({"taints": [{"key": "gpu", "effect": "NoSchedule"}]});
        for (free, more, moves) in [
            (json!({"unschedulable": true}), json!({}), false),
            (tainted.clone(), json!({}), false),
            (tainted, json!({"tolerations": [{"key": "gpu", "operator": "Exists"}]}), true),
            (json!({}), json!({"nodeSelector": {"pool": "a"}}), false),
            (json!({}), pool("In"), false),
            (json!({}), pool("NotIn"), true),
            (json!({}), json!({"affinity": {}}), false),
        ] {
            let nodes = Vec::from_iter(node('b', free.clone()));
            assert_eq!(
                moved(&pods("aa", &more), &nodes, &mut Attempts::default()).is_some(),
                moves,
                "{free} {more}"
            );
        }
    }
}
