//! Keeps our default security contexts from overriding the user's. That operator has no defaults of its own.

use rolecall_api::json::set_default;
use serde_json::{Value, json};

/// Our default user, which is also that of the operator's images.
const USER: u32 = 1000;

/// `pods` is `spec.redis` or `spec.sentinel`, and has its containers already.
pub fn keep_users(pods: &mut Value) {
    let (pod, container) = (pods["securityContext"].clone(), &pods["containerSecurityContext"]);
    let has_own_containers = !pods["extraContainers"].is_null() || !pods["initContainers"].is_null();
    let has_root =
        [container, &pods["exporter"]["containerSecurityContext"]].iter().any(|it| it["runAsUser"] == 0);
    if pod.is_null() && (has_own_containers || has_root) {
        // Our default for the pod would bar root, and replace the user of every other container's image.
        if container.is_object() {
            set_default(pods, &["containerSecurityContext", "runAsUser"], json!(USER));
        }
        pods["securityContext"] = json!({"fsGroup": USER});
    } else if container.is_null() && !(pod["runAsUser"].is_null() && pod["runAsGroup"].is_null()) {
        // Our default for the container names a user and a group, and those would win over the pod's.
        pods["containerSecurityContext"] = json!({
            "runAsUser": pod["runAsUser"].is_null().then_some(USER),
            "runAsNonRoot": (pod["runAsUser"] != 0).then_some(true),
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
        });
    }
}
