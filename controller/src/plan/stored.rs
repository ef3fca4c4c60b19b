//! Checks that this release can read all that is stored for an instance.
//!
//! A record that cannot be read must never pass for one that is absent: without the last master's record, for
//! example, a cold start could promote old data. So the controller changes nothing until a person has looked.

use kube::api::ObjectMeta;
use rolecall_api::amounts::Sizes;
use rolecall_api::instance::Defaults;
use rolecall_api::names::{Key, RECORD_ANNOTATION};
use rolecall_api::resource::Reason;
use rolecall_api::stored::accounts::Accounts;
use rolecall_api::stored::boot_only::BootOnly;
use rolecall_api::stored::format::BadVersion;
use rolecall_api::stored::master_record::Record;
use rolecall_api::stored::membership::Membership;
use rolecall_api::stored::tls::Tls;
use rolecall_api::stored::{accounts, format, membership, tls};
use serde::de::DeserializeOwned;

use crate::plan::objects::Objects;
use crate::plan::render::{PIN_ANNOTATION, Pin};
use crate::plan::replacement;
use crate::plan::replacement::Replacement;
use crate::plan::resize::{ATTEMPT_ANNOTATION, ResizeAttempt, SIZES_ANNOTATION};

const STOPPED: &str = "Nothing is applied, restarted or recovered. Routing and Sentinel go on";

/// An error is a reason and a message. No message quotes a record, which may hold secrets.
type Checked = Result<(), (Reason, String)>;

struct Object<'a> {
    /// The kind is spelled as kubectl takes it.
    kind: &'static str,
    metadata: &'a ObjectMeta,
}

pub fn check(key: &Key, objects: &Objects) -> Checked {
    let (secret, config_map) =
        (objects.secrets.get(&key.internal_secret()), objects.config_maps.get(&key.membership()));
    let secret = secret.map(|it| (it, Object { kind: "secret", metadata: &it.metadata }));
    let config_map = config_map.map(|it| (it, Object { kind: "configmap", metadata: &it.metadata }));
    let sets =
        objects.stateful_sets.values().map(|it| Object { kind: "statefulset", metadata: &it.metadata });
    let sets: Vec<_> = sets.collect();
    // The versions come first, since a newer record would also look damaged.
    let versioned = secret.iter().map(|it| &it.1).chain(config_map.iter().map(|it| &it.1)).chain(&sets);
    versioned.clone().try_for_each(Object::check_version)?;
    versioned.clone().try_for_each(|it| it.check_annotation::<Defaults>(Defaults::ANNOTATION))?;

    if let Some((secret, object)) = secret {
        let entry =
            |name: &str| secret.data.as_ref()?.get(name).map(|it| &it.0[..]).filter(|it| !it.is_empty());
        object.check_annotation::<Record>(RECORD_ANNOTATION)?;
        object.check_entry(accounts::KEY, entry(accounts::KEY).is_none_or(parses::<Accounts>))?;
        object.check_entry(tls::KEY, entry(tls::KEY).is_none_or(parses::<Tls>))?;
    }
    if let Some((config_map, object)) = config_map {
        let is_absent = config_map.data.as_ref().is_none_or(|data| !data.contains_key(membership::FILE));
        object.check_entry(membership::FILE, is_absent || Membership::read(config_map).is_some())?;
    }
    sets.iter().try_for_each(|set| set.check_annotation::<Pin>(PIN_ANNOTATION))?;
    for pod in objects.pods.values().map(|it| Object { kind: "pod", metadata: &it.metadata }) {
        pod.check_annotation::<BootOnly>(BootOnly::ANNOTATION)?;
        pod.check_annotation::<Sizes>(SIZES_ANNOTATION)?;
        pod.check_annotation::<ResizeAttempt>(ATTEMPT_ANNOTATION)?;
    }
    objects.resource().map_or(Ok(()), |resource| {
        Object { kind: "redisfailovers.rolecall.dev", metadata: &resource.metadata }
            .check_annotation::<Replacement>(replacement::ANNOTATION)
    })
}

fn parses<T: DeserializeOwned>(text: &[u8]) -> bool {
    serde_json::from_slice::<T>(text).is_ok()
}

impl Object<'_> {
    fn check_version(&self) -> Checked {
        match format::version(self.annotation(format::ANNOTATION)) {
            Ok(_) => Ok(()),
            Err(BadVersion::Damaged) => self.damaged_annotation(format::ANNOTATION),
            Err(BadVersion::Newer(version)) => Err((
                Reason::NewerFormat,
                format!(
                    "A later release of rolecall wrote {} in format {version}, and this one reads up to format {}. \
                     {STOPPED}. Upgrade rolecall again",
                    self.name(),
                    format::VERSION
                ),
            )),
        }
    }

    fn check_annotation<T: DeserializeOwned>(&self, name: &str) -> Checked {
        match self.annotation(name) {
            Some(text) if !parses::<T>(text.as_bytes()) => self.damaged_annotation(name),
            _ => Ok(()),
        }
    }

    fn check_entry(&self, name: &str, is_readable: bool) -> Checked {
        let removal = format!(r#"--type merge -p '{{"data":{{"{name}":null}}}}'"#);
        if is_readable { Ok(()) } else { self.damaged(&format!("key {name}"), "patch", &removal) }
    }

    fn damaged_annotation(&self, name: &str) -> Checked {
        self.damaged(&format!("annotation {name}"), "annotate", &format!("{name}-"))
    }

    fn damaged(&self, record: &str, verb: &str, removal: &str) -> Checked {
        let (object, namespace) = (self.name(), self.metadata.namespace.as_deref().unwrap_or_default());
        Err((
            Reason::DamagedRecord,
            format!(
                "The {record} of {object} cannot be read. {STOPPED}. \
                 Restore it from a backup, or remove it: kubectl {verb} -n {namespace} {object} {removal}"
            ),
        ))
    }

    fn annotation(&self, name: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(name).map(String::as_str)
    }

    fn name(&self) -> String {
        format!("{}/{}", self.kind, self.metadata.name.as_deref().unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;
    use serde_json::{Value, from_value, json};

    use super::*;

    /// The first release wrote the record like this.
    const RECORD: &str =
        r#"{"epoch":3,"followers":[0],"histories":["ab"],"newcomers":[],"ordinal":1,"runId":"c","size":2}"#;

    fn check_with(name: &str, mut object: Value) -> Checked {
        let mut objects = Objects::default();
        (object["metadata"]["name"], object["metadata"]["namespace"]) = (name.into(), "shop".into());
        match name {
            "rfi-cache" => _ = objects.secrets.insert(name.into(), from_value(object).unwrap()),
            "rfs-cache" => _ = objects.stateful_sets.insert(name.into(), from_value(object).unwrap()),
            "rfr-cache" => _ = objects.config_maps.insert(name.into(), from_value(object).unwrap()),
            _ => _ = objects.pods.insert(name.into(), from_value(object).unwrap()),
        }
        check(&Key::example(), &objects)
    }

    fn annotated(name: &str, annotation: &str, text: &str) -> Checked {
        check_with(name, json!({"metadata": {"annotations": {annotation: text}}}))
    }

    #[test]
    fn a_damaged_record_of_the_last_master_does_not_pass_for_none() {
        assert_eq!(annotated("rfi-cache", RECORD_ANNOTATION, RECORD), Ok(()));
        for text in ["", "{}", "[]", "null", &RECORD[..40], &RECORD.replace("ordinal", "ordnal")] {
            let (reason, message) = annotated("rfi-cache", RECORD_ANNOTATION, text).unwrap_err();
            assert_eq!(reason, Reason::DamagedRecord, "{text}");
            assert!(message.ends_with("kubectl annotate -n shop secret/rfi-cache rolecall.dev/last-master-"));
        }
    }

    #[test]
    fn every_other_record_is_checked_and_none_is_quoted() {
        let bytes = ByteString(b"{marker".into());
        for checked in [
            annotated("rfs-cache", PIN_ANNOTATION, "{marker"),
            annotated("rfs-cache", format::ANNOTATION, "marker"),
            annotated("rfi-cache", Defaults::ANNOTATION, "{marker"),
            annotated("rfr-cache-0", BootOnly::ANNOTATION, "{marker"),
            annotated("rfr-cache-0", SIZES_ANNOTATION, "{marker"),
            annotated("rfr-cache-0", ATTEMPT_ANNOTATION, "{marker"),
            check_with("rfr-cache", json!({"data": {membership::FILE: "{marker"}})),
            check_with("rfr-cache", json!({"data": {membership::FILE: "{}"}})),
            check_with("rfi-cache", json!({"data": {accounts::KEY: bytes}})),
            check_with("rfi-cache", json!({"data": {tls::KEY: bytes}})),
        ] {
            let (reason, message) = checked.unwrap_err();
            assert!(reason == Reason::DamagedRecord && !message.contains("marker"), "{message}");
        }
    }

    #[test]
    fn a_newer_version_is_named_as_the_cause_of_a_record_that_looks_damaged() {
        let newer = (format::VERSION + 1).to_string();
        for name in ["rfi-cache", "rfr-cache", "rfs-cache"] {
            assert_eq!(annotated(name, format::ANNOTATION, "1"), Ok(()));
            let annotations = json!({format::ANNOTATION: newer, RECORD_ANNOTATION: "?", PIN_ANNOTATION: "?"});
            let checked = check_with(name, json!({"metadata": {"annotations": annotations}}));
            assert_eq!(checked.unwrap_err().0, Reason::NewerFormat);
        }
    }
}
