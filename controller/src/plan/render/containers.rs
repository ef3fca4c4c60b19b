//! Renders the containers of a Redis or Sentinel pod.

use k8s_openapi::api::core::v1::{Container, EnvVar, Probe, SecurityContext};
use rolecall_api::amounts::amounts;
use rolecall_api::instance::containers::{AGENT_CONTAINER, exporter_name, server_image};
use rolecall_api::instance::volumes::{AGENT_VOLUME, SOCKET_VOLUME, own_mounts, startup_folder};
use rolecall_api::instance::{Instance, images};
use rolecall_api::json::unless_empty;
use rolecall_api::layout;
use rolecall_api::names::Component;
use rolecall_api::resource::{Engine, PodsSpec};
use rolecall_api::stored::boot_only::BootOnly;
use rolecall_api::stored::users::User;
use rolecall_api::text::or_default;
use serde_json::{Value, json};

use super::Platform;

pub fn exporter_port(component: Component) -> u16 {
    match component {
        Component::Redis => 9121,
        Component::Sentinel => 9355,
    }
}

/// Our init container comes first.
pub fn init_containers(instance: &Instance, component: Component, platform: &Platform) -> Vec<Value> {
    let pods = instance.pods(component);
    let own = instance.spec.sentinel.config_copy.container_security_context.as_ref();
    let context = security_context(pods, own.filter(|_| component == Component::Sentinel), platform);
    // Requests that equal the limits satisfy quotas, and keep a Guaranteed pod Guaranteed.
    let amounts = json!({"cpu": "50m", "memory": "64Mi"});
    let helper = json!({
        "name": AGENT_CONTAINER,
        "image": platform.helper_image,
        "imagePullPolicy": platform.helper_pull_policy,
        "args": ["pod", "install"],
        "resources": pods.init_resources.as_ref().map_or(json!({"requests": amounts, "limits": amounts}), |own| json!(own)),
        "securityContext": context,
        "volumeMounts": [{"name": AGENT_VOLUME, "mountPath": layout::AGENT_FOLDER}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    });
    let users = pods.init_containers.iter().map(|it| users_container(instance, component, it));
    [helper].into_iter().chain(users).collect()
}

pub fn containers(instance: &Instance, component: Component, platform: &Platform) -> Vec<Value> {
    let pods = instance.pods(component);
    let mut containers = vec![server(instance, component, platform)];
    containers.extend(pods.exporter.enabled.then(|| exporter(instance, component, platform)));
    containers.extend(pods.extra_containers.iter().map(|it| users_container(instance, component, it)));
    containers
}

fn server(instance: &Instance, component: Component, platform: &Platform) -> Value {
    let pods = instance.pods(component);
    let own = own_mounts(instance, component)
        .into_iter()
        .map(|mount| json!({"name": mount.name, "mountPath": mount.path}));
    let mounts: Vec<_> = own.chain(pods.extra_volume_mounts.iter().map(|mount| json!(mount))).collect();
    let mut env = connection_variables(instance, component);
    env.push(pod_field(layout::POD_VARIABLE, "metadata.name"));
    if component == Component::Redis {
        env.push(pod_field(
            layout::BOOT_ONLY_VARIABLE,
            &format!("metadata.annotations['{}']", BootOnly::ANNOTATION),
        ));
        let from = |source| json!({"resourceFieldRef": {"resource": source}});
        env.extend(
            memory_source(instance).map(|it| json!({"name": layout::MEMORY_VARIABLE, "valueFrom": from(it)})),
        );
    }
    // This makes a plain redis-cli work in kubectl exec, and in users' scripts.
    let cli = if instance.engine() == Engine::Valkey { "VALKEYCLI_AUTH" } else { "REDISCLI_AUTH" };
    env.extend(password(instance, component, cli));

    let helper = |verb: &str| json!({"command": [layout::AGENT_BINARY, "pod", verb]});
    let probe = |custom: &Option<Probe>, exec: Value, period: u8, failures: u8| match custom {
        Some(custom) => json!(custom),
        None if exec.is_null() => exec,
        None => {
            json!({"exec": exec, "timeoutSeconds": 5, "periodSeconds": period, "failureThreshold": failures})
        }
    };
    let startup_script = (!pods.startup_config_map.is_empty())
        .then(|| json!({"command": ["/bin/sh", format!("{}/startup.sh", startup_folder(component))]}));
    json!({
        "name": component.name(),
        "image": server_image(instance, component),
        "imagePullPolicy": pods.image_pull_policy,
        "command": [layout::AGENT_BINARY, "pod", "launch", "--"],
        "args": server_command(instance, component),
        "env": env,
        "ports": [{"name": component.name(), "containerPort": instance.port(component)}],
        "resources": pods.resources,
        "resizePolicy": without_restart(),
        "securityContext": security_context(pods, None, platform),
        "volumeMounts": mounts,
        "livenessProbe": probe(&pods.custom_liveness_probe, helper("alive"), 15, 6),
        "readinessProbe": probe(&pods.custom_readiness_probe, helper("ready"), 4, 2),
        "startupProbe": probe(&pods.custom_startup_probe, json!(startup_script), 5, 24),
        "lifecycle": (component == Component::Redis).then(|| json!({"preStop": {"exec": helper("stop")}})),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    })
}

fn server_command(instance: &Instance, component: Component) -> Vec<&str> {
    let custom = &instance.pods(component).command;
    if !custom.is_empty() {
        return custom.iter().map(String::as_str).collect();
    }
    let program = if instance.engine() == Engine::Valkey { "valkey-server" } else { "redis-server" };
    let mode = (component == Component::Sentinel).then_some("--sentinel");
    [program, layout::config_file(component)].into_iter().chain(mode).collect()
}

fn exporter(instance: &Instance, component: Component, platform: &Platform) -> Value {
    let (exporter, port) = (&instance.pods(component).exporter, exporter_port(component));
    let mut env = connection_variables(instance, component);
    // The clients' password may change while it runs.
    let has_own_login =
        exporter.env.iter().any(|it| it.name.starts_with("REDIS_PASSWORD") || it.name == "REDIS_USER")
            || exporter.args.iter().any(|it| it.contains("-redis.password") || it.contains("-redis.user"));
    if component == Component::Redis && !has_own_login {
        let secret = json!({"name": instance.key.internal_secret(), "key": User::Exporter.name()});
        env.retain(|it| it["name"] != "REDIS_USER" && it["name"] != "REDIS_PASSWORD");
        env.push(variable("REDIS_USER", User::Exporter.name().into()));
        env.push(json!({"name": "REDIS_PASSWORD", "valueFrom": {"secretKeyRef": secret}}));
    }
    env.push(pod_field("REDIS_ALIAS", "metadata.name"));
    env.push(variable("REDIS_EXPORTER_WEB_LISTEN_ADDRESS", format!(":{port}")));
    let default_resources =
        json!({"requests": {"cpu": "10m", "memory": "50Mi"}, "limits": {"cpu": "1", "memory": "100Mi"}});
    json!({
        "name": exporter_name(component),
        "image": or_default(&exporter.image, images::EXPORTER),
        "imagePullPolicy": exporter.image_pull_policy,
        "args": unless_empty(&exporter.args),
        "env": overridden(env, &exporter.env),
        "ports": [{"name": "metrics", "containerPort": port}],
        "resources": exporter.resources.as_ref().map_or(default_resources, |resources| json!(resources)),
        "resizePolicy": without_restart(),
        "securityContext": security_context(instance.pods(component), exporter.container_security_context.as_ref(), platform),
        "volumeMounts": socket_mount(instance).map(|mount| [mount]),
    })
}

fn without_restart() -> [Value; 2] {
    ["cpu", "memory"].map(|name| json!({"resourceName": name, "restartPolicy": "NotRequired"}))
}

fn users_container(instance: &Instance, component: Component, container: &Container) -> Value {
    let mut rendered = json!(container);
    if component == Component::Redis {
        let theirs = container.env.as_deref().unwrap_or_default();
        rendered["env"] = overridden(connection_variables(instance, component), theirs).into();
        if let Some(mount) = socket_mount(instance) {
            let theirs = container.volume_mounts.iter().flatten().map(|mount| json!(mount));
            rendered["volumeMounts"] = theirs.chain([mount]).collect();
        }
    }
    rendered
}

/// With TLS, the pod's other containers reach the server by its socket, and so need no certificate.
fn socket_mount(instance: &Instance) -> Option<Value> {
    instance.spec.tls.as_ref().map(|_| json!({"name": SOCKET_VOLUME, "mountPath": layout::SOCKET_FOLDER}))
}

fn connection_variables(instance: &Instance, component: Component) -> Vec<Value> {
    let port = instance.port(component);
    let address = match instance.spec.tls {
        Some(_) => format!("unix://{}", layout::SOCKET),
        None => format!("redis://127.0.0.1:{port}"),
    };
    let mut env = vec![variable("REDIS_ADDR", address), variable(layout::PORT_VARIABLE, port.to_string())];
    if component == Component::Redis {
        env.push(variable("REDIS_USER", "default".into()));
    }
    env.extend(password(instance, component, "REDIS_PASSWORD"));
    env
}

fn password(instance: &Instance, component: Component, name: &str) -> Option<Value> {
    let secret = instance.password_secret().filter(|_| component == Component::Redis)?;
    Some(
        json!({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": instance.password_key()}}}),
    )
}

fn variable(name: &str, value: String) -> Value {
    json!({"name": name, "value": value})
}

fn pod_field(name: &str, path: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}})
}

/// Without a limit, Kubernetes would give the node's memory for it.
pub fn memory_source(instance: &Instance) -> Option<&'static str> {
    let amounts = amounts(instance.spec.redis.pods.resources.as_ref());
    ["limits.memory", "requests.memory"].into_iter().find(|source| amounts.contains_key(*source))
}

/// Server-side apply refuses a name that stands twice.
fn overridden(mut ours: Vec<Value>, theirs: &[EnvVar]) -> Vec<Value> {
    for variable in theirs {
        ours.retain(|earlier| earlier["name"] != *variable.name);
        ours.push(json!(variable));
    }
    ours
}

/// A container without one of its `own` has that of the server's container.
fn security_context(pods: &PodsSpec, own: Option<&SecurityContext>, platform: &Platform) -> Value {
    let (custom, id) = (own.or(pods.container_security_context.as_ref()), platform.user_id());
    let default = json!({
        "runAsUser": id,
        "runAsGroup": id,
        "runAsNonRoot": true,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
    });
    custom.map_or(default, |custom| json!(custom))
}
