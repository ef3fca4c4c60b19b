//! Converts the sidecars and the init container.

use anyhow::Result;
use itertools::chain;
use rolecall_api::json::{items, set_default, text_of};
use rolecall_api::layout;
use serde_json::{Value, json};

use super::fields::Fields;
use crate::convert::resource::{push, take};

const DATA_VOLUME: &str = "redis-data";

/// `pods` has its volumes already.
pub fn convert(fields: &mut Fields, pods: &mut Value) -> Result<()> {
    let has_claim = !pods["storage"].is_null();
    for mut sidecar in fields.list("sidecars")? {
        for mut mount in items(&take(&mut sidecar, &["mountPath"])).cloned() {
            // With that operator, the data volume has the resource's name.
            if has_claim && mount["name"] == fields.key.name {
                mount["name"] = DATA_VOLUME.into();
            } else if !items(&pods["extraVolumes"]).any(|volume| volume["name"] == mount["name"]) {
                let [container, volume] = [&sidecar, &mount].map(|it| text_of(&it["name"]));
                let what = fields.path_of(&format!("sidecars[{container}].mountPath[{volume}]"));
                fields.skip(&what, "the pod has no such volume");
                continue;
            }
            push(&mut sidecar, "volumeMounts", mount);
        }
        push(pods, "extraContainers", sidecar);
    }
    if fields.switch("initContainer.enabled")? != Some(true) {
        fields.note_disabled("initContainer");
        return Ok(());
    }
    let mut container = fields.take("initContainer");
    set_default(&mut container, &["name"], json!("init"));
    let data = has_claim.then(|| json!({"name": DATA_VOLUME, "mountPath": layout::DATA_FOLDER}));
    for mount in chain(data, items(&pods["extraVolumeMounts"]).cloned()) {
        push(&mut container, "volumeMounts", mount);
    }
    push(pods, "initContainers", container);
    Ok(())
}
