//! Renders the Services: one for each pod, and those that clients use, which have no selector.

use rolecall_api::instance::Instance;
use rolecall_api::json::{unless_empty, without_nulls};
use rolecall_api::names::{Component, Labels, labels};
use rolecall_api::resource::ServiceSpec;
use serde_json::{Value, json};

use super::containers::exporter_port;
use super::metadata;

/// Each Service gives a pod its address for life. It leads to the pod whether or not that is ready.
pub fn member_services(instance: &Instance, component: Component, count: usize) -> Vec<Value> {
    let member = |ordinal| {
        let mut selector = instance.key.selector(component);
        selector.insert("statefulset.kubernetes.io/pod-name".into(), instance.key.pod(component, ordinal));
        let spec = json!({
            "selector": selector,
            "publishNotReadyAddresses": true,
            "ports": [{"name": component.name(), "port": component.member_port(), "targetPort": component.name()}],
        });
        let name = instance.key.member_service(component, ordinal);
        without_nulls(service(metadata(instance, component, &name, &Labels::new()), spec))
    };
    (0..count).map(member).collect()
}

pub fn shared_services(instance: &Instance, proxy_port: u16) -> [Value; 4] {
    // kube-proxy takes the port from the EndpointSlice, but AWS's load balancers open and check the `target_port`.
    let for_clients = |component: Component, name: String, options: &ServiceSpec, target_port: u16| {
        let mut annotations = instance.pods(component).service_annotations.clone();
        annotations.extend(options.annotations.clone());
        let spec = json!({
            "type": options.kind.unwrap_or_default(),
            "ports": [{"name": component.name(), "port": instance.port(component), "targetPort": target_port, "nodePort": options.node_port}],
            "externalTrafficPolicy": options.external_traffic_policy,
            "loadBalancerClass": options.load_balancer_class,
            "loadBalancerSourceRanges": unless_empty(&options.load_balancer_source_ranges),
        });
        service(metadata(instance, component, &name, &annotations), spec)
    };
    let (key, spec, sentinel) = (&instance.key, &instance.spec, Component::Sentinel);
    [
        for_clients(Component::Redis, key.master_service(), &spec.service, proxy_port),
        for_clients(Component::Redis, key.replica_service(), &spec.replica_service, proxy_port + 1),
        for_clients(sentinel, key.workload(sentinel), &ServiceSpec::default(), sentinel.member_port()),
        headless(instance),
    ]
}

/// Names the Redis pods in DNS, and lists their exporters.
fn headless(instance: &Instance) -> Value {
    let (pods, port) = (instance.pods(Component::Redis), exporter_port(Component::Redis));
    let mut annotations = Labels::new();
    if pods.exporter.enabled {
        let port = port.to_string();
        annotations = labels([
            ("prometheus.io/scrape", "true"),
            ("prometheus.io/port", &port),
            ("prometheus.io/path", "/metrics"),
        ]);
    }
    annotations.extend(pods.service_annotations.clone());
    let spec = json!({
        "clusterIP": "None",
        "selector": instance.key.selector(Component::Redis),
        "publishNotReadyAddresses": true,
        "ports": pods.exporter.enabled.then(|| json!([{"name": "http-metrics", "port": port}])),
    });
    let name = instance.key.workload(Component::Redis);
    service(metadata(instance, Component::Redis, &name, &annotations), spec)
}

fn service(metadata: Value, spec: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
}
