//! The names and the image of the containers that rolecall gives a pod.

use super::{Instance, images};
use crate::names::Component;
use crate::text::or_default;

pub const AGENT_CONTAINER: &str = "rolecall";

pub fn own_container_names(instance: &Instance, component: Component) -> Vec<String> {
    let exporter = instance.pods(component).exporter.enabled.then(|| exporter_name(component));
    [AGENT_CONTAINER.into(), component.name().into()].into_iter().chain(exporter).collect()
}

pub fn exporter_name(component: Component) -> String {
    format!("{}-exporter", component.name())
}

/// Returns the server's image, before any registry override.
pub fn server_image(instance: &Instance, component: Component) -> &str {
    or_default(&instance.pods(component).image, images::server(instance.engine()))
}
