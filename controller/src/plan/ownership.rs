//! Which release serves an instance.
//!
//! The annotation `rolecall.dev/release` says which one should, and `rolecall.dev/served-by` which one does. A release
//! goes on serving until the named one has taken over, so a mistyped name takes nothing down. The named release shows
//! that by writing the second annotation. One that is too old for that shows it by listing a proxy in one of the
//! instance's EndpointSlices, and the release that leaves then writes the annotation for it.

use k8s_openapi::api::discovery::v1::Endpoint;
use kube::ResourceExt;
use kube::api::DynamicObject;
use rolecall_api::names::RELEASE_ANNOTATION;

use super::objects::is_ready;

pub const SERVED_BY_ANNOTATION: &str = "rolecall.dev/served-by";
/// Kubernetes cuts the generated part of a pod's name to this length.
const MAX_POD_PREFIX: usize = 58;

/// Returns the release that serves the resource, as far as its annotations say.
pub fn serving_release(resource: &DynamicObject) -> Option<&str> {
    let annotations = resource.annotations();
    annotations.get(SERVED_BY_ANNOTATION).or(annotations.get(RELEASE_ANNOTATION)).map(String::as_str)
}

/// `is_serving` covers a `kubectl replace`, which drops the annotations that a manifest lacks.
pub fn concerns(resource: &DynamicObject, release: &str, is_serving: bool) -> bool {
    let annotations = resource.annotations();
    annotations.get(RELEASE_ANNOTATION).is_none_or(|named| named == release)
        || annotations.get(SERVED_BY_ANNOTATION).map_or(is_serving, |serving| serving == release)
}

/// Returns the release that should serve a resource that [`concerns`] this one.
pub fn rightful<'a, 'b>(
    named: Option<&'a str>,
    release: &'a str,
    listed: impl Iterator<Item = &'b Endpoint>,
) -> &'a str {
    let mut pods = listed.filter(|it| is_ready(it)).filter_map(|endpoint| {
        let pod = endpoint.target_ref.as_ref()?;
        Some((pod.namespace.as_deref()?, pod.name.as_deref()?))
    });
    // One release's name can begin with another's, so the longer match decides.
    named
        .filter(|named| pods.any(|pod| match_length(named, pod) > match_length(release, pod)))
        .unwrap_or(release)
}

fn match_length(release: &str, (namespace, pod): (&str, &str)) -> Option<usize> {
    let deployment = release.strip_prefix(namespace)?.strip_prefix('/')?;
    let prefix: String = deployment.chars().chain(['-']).take(MAX_POD_PREFIX).collect();
    pod.starts_with(&prefix).then_some(prefix.len())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const OURS: &str = "shop/one-rolecall";

    #[test]
    fn a_release_stays_concerned_until_another_is_recorded_as_serving() {
        let is_concerned = |annotations, is_serving| {
            concerns(
                &serde_json::from_value(json!({"metadata": {"annotations": annotations}})).unwrap(),
                OURS,
                is_serving,
            )
        };
        assert!(is_concerned(json!({}), false));
        assert!(is_concerned(json!({RELEASE_ANNOTATION: OURS, SERVED_BY_ANNOTATION: "shop/two"}), false));
        assert!(is_concerned(json!({RELEASE_ANNOTATION: "typo", SERVED_BY_ANNOTATION: OURS}), false));
        assert!(!is_concerned(
            json!({RELEASE_ANNOTATION: "shop/two", SERVED_BY_ANNOTATION: "shop/two"}),
            true
        ));
        assert_eq!(
            [true, false].map(|it| is_concerned(json!({RELEASE_ANNOTATION: "typo"}), it)),
            [true, false]
        );
    }

    #[test]
    fn only_a_listed_proxy_of_the_named_release_takes_an_instance_over() {
        let serving = |named, pod: &str| {
            let endpoint = json!({"addresses": [], "targetRef": {"namespace": "shop", "name": pod}});
            rightful(Some(named), OURS, [serde_json::from_value(endpoint).unwrap()].iter())
        };
        assert_eq!(serving("shop/two-rolecall", "two-rolecall-5d9-abcde"), "shop/two-rolecall");
        for typo in ["shop/two-rolecall", "shop/one", "one-rolecall", "shops/one-rolecall", ""] {
            assert_eq!(serving(typo, "one-rolecall-5d9-abcde"), OURS, "{typo}");
        }
    }
}
