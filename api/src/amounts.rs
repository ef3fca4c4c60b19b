//! A pod's CPU and memory as numbers. They are all that can change while the pod runs.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::quantity::parse_quantity;

const KINDS: [&str; 2] = ["limits", "requests"];
const NAMES: [&str; 2] = ["cpu", "memory"];

/// A container's amounts, in millicores and bytes, by keys such as `limits.memory`.
pub type Amounts = BTreeMap<String, u64>;

/// The amounts of each container, by its name.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
pub struct Sizes(pub BTreeMap<String, Amounts>);

/// Returns the amounts as a pod gets them: a request that is left out equals its limit.
pub fn amounts(resources: Option<&ResourceRequirements>) -> Amounts {
    let mut amounts = Amounts::new();
    for (resources, name) in resources.into_iter().flat_map(|it| NAMES.map(|name| (it, name))) {
        let [limit, request] =
            [&resources.limits, &resources.requests].map(|all| number(name, &all.as_ref()?.get(name)?.0));
        amounts.extend(limit.map(|limit| (format!("limits.{name}"), limit)));
        amounts.extend(request.or(limit).map(|request| (format!("requests.{name}"), request)));
    }
    amounts
}

/// Parses a quantity, as millicores for `cpu` and as bytes otherwise.
pub fn number(name: &str, quantity: &str) -> Option<u64> {
    let thousandths = (parse_quantity(quantity)? * 1e6).round() / 1e3;
    Some(if name == "cpu" { thousandths } else { thousandths / 1e3 }.ceil() as u64)
}

/// Removes CPU and memory from a `resources` field, and makes the field null if nothing else is left.
pub fn neutralise(resources: &mut Value) {
    for kind in KINDS {
        let Some(Value::Object(amounts)) = resources.get_mut(kind) else { continue };
        amounts.retain(|name, _| !NAMES.contains(&name.as_str()));
        if amounts.is_empty() {
            resources[kind].take();
        }
    }
    if resources.as_object().is_some_and(|fields| fields.values().all(Value::is_null)) {
        resources.take();
    }
}

impl Sizes {
    pub fn of(containers: &[Container]) -> Self {
        Self(containers.iter().map(|it| (it.name.clone(), amounts(it.resources.as_ref()))).collect())
    }

    pub fn asked_by(pod: &Pod) -> Self {
        pod.spec.as_ref().map(|spec| Self::of(&spec.containers)).unwrap_or_default()
    }

    /// Returns the sizes that the kubelet reports as being in force.
    pub fn given_to(pod: &Pod) -> Self {
        let statuses = pod.status.iter().flat_map(|status| &status.container_statuses).flatten();
        Self(statuses.map(|it| (it.name.clone(), amounts(it.resources.as_ref()))).collect())
    }

    pub fn get(&self, container: &str, key: &str) -> Option<u64> {
        self.0.get(container)?.get(key).copied()
    }

    /// Returns each amount with its container and its key.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &str, u64)> {
        let of_all = self.0.iter();
        of_all
            .flat_map(|(container, all)| all.iter().map(move |(key, amount)| (&**container, &**key, *amount)))
    }

    /// Whether these sizes have every wanted amount. They may have more, from a LimitRange or a webhook.
    pub fn include(&self, wanted: &Self) -> bool {
        wanted.entries().all(|(container, key, amount)| self.get(container, key) == Some(amount))
    }

    /// Returns the sizes as containers, for a strategic merge into a pod's spec.
    pub fn as_containers(&self) -> Vec<Value> {
        let container = |(name, amounts): (&String, &Amounts)| {
            let mut container = json!({"name": name});
            for ((kind, name), amount) in
                amounts.iter().filter_map(|(key, it)| Some((key.split_once('.')?, it)))
            {
                container["resources"][kind][name] = match name {
                    "cpu" => format!("{amount}m"),
                    _ if amount % (1 << 20) == 0 => format!("{}Mi", amount >> 20),
                    _ => amount.to_string(),
                }
                .into();
            }
            container
        };
        self.0.iter().map(container).collect()
    }
}
