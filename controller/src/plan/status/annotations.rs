//! Finds annotations on the resource that do not do what their writer meant.

use rolecall_api::names::{
    ADOPTING_ANNOTATION, Key, Labels, PAUSED_ANNOTATION, PROMOTE_ANNOTATION, RELEASE_ANNOTATION,
    REPLACE_ANNOTATION, RESTART_ANNOTATION, SWITCHOVER_ANNOTATION, SWITCHOVER_ID_ANNOTATION,
};
use rolecall_api::resource::Reason;
use rolecall_api::stored::format;

use super::{Check, fail_on};
use crate::plan::ownership::SERVED_BY_ANNOTATION;
use crate::plan::replacement;

const DOMAIN: &str = "rolecall.dev";
const FOR_USERS: [&str; 7] = [
    RELEASE_ANNOTATION,
    PROMOTE_ANNOTATION,
    SWITCHOVER_ANNOTATION,
    SWITCHOVER_ID_ANNOTATION,
    PAUSED_ANNOTATION,
    RESTART_ANNOTATION,
    REPLACE_ANNOTATION,
];
/// Every annotation that rolecall itself writes on a resource must be listed here.
const INTERNAL: [&str; 4] =
    [SERVED_BY_ANNOTATION, replacement::ANNOTATION, ADOPTING_ANNOTATION, format::ANNOTATION];
const MAX_QUOTED_CHARS: usize = 120;

/// `release` is the one that serves the instance, and `replicas` its number of Redis pods.
pub fn check(key: &Key, annotations: &Labels, release: &str, replicas: Option<usize>) -> Check {
    if let Some(named) = annotations.get(RELEASE_ANNOTATION).filter(|named| *named != release) {
        let undo = key.annotate_command(&format!("--overwrite {RELEASE_ANNOTATION}={release}"));
        let message = format!(
            "The annotation {RELEASE_ANNOTATION} names {}, but no such release has taken the instance over, so \
             {release} still serves it. If that name is a mistake, run: {undo}",
            quoted(named)
        );
        return Err((Reason::WaitingForRelease, message));
    }
    let mistake = annotations.keys().find_map(|name| mistyped_name(name));
    let mistake = mistake.or_else(|| mistyped_pod(key, annotations.get(PROMOTE_ANNOTATION)?, replicas?));
    fail_on(Reason::BadAnnotation, mistake)
}

/// Checks the value of the annotation for a promotion. A switchover and a replacement report their own refusals.
pub fn mistyped_pod(key: &Key, pod: &str, replicas: usize) -> Option<String> {
    let pods: Vec<_> = (0..replicas).map(|ordinal| key.redis_pod(ordinal)).collect();
    (!pods.iter().any(|it| it == pod)).then(|| {
        format!(
            "The annotation {PROMOTE_ANNOTATION} names {}, which is no Redis pod of this instance, so it is ignored. \
             Name one of {}",
            quoted(pod),
            pods.join(", ")
        )
    })
}

fn mistyped_name(name: &str) -> Option<String> {
    let domain = name.split_once('/')?.0;
    let is_meant_for_us = domain.starts_with("rolecall.") || strsim::damerau_levenshtein(domain, DOMAIN) <= 2;
    if !is_meant_for_us || FOR_USERS.contains(&name) || INTERNAL.contains(&name) {
        return None;
    }
    let nearest = FOR_USERS.into_iter().min_by_key(|known| strsim::damerau_levenshtein(name, known))?;
    Some(format!("The annotation {name} is unknown, so it is ignored. Did you mean {nearest}?"))
}

fn quoted(value: &str) -> String {
    format!("{:?}", value.chars().take(MAX_QUOTED_CHARS).collect::<String>())
}

#[cfg(test)]
mod tests {
    use rolecall_api::names::labels;

    use super::*;

    #[test]
    fn a_mistyped_name_pod_or_release_is_named_with_its_fix() {
        let check = |name, value| check(&Key::example(), &labels([(name, value)]), "shop/one", Some(2));
        for (name, value, expected) in [
            ("rolecall.dev/pasued", "true", "Did you mean rolecall.dev/paused?"),
            ("rolecall.io/restart", "1", "Did you mean rolecall.dev/restart?"),
            ("rolcall.dev/switchover", "any", "Did you mean rolecall.dev/switchover?"),
            (PROMOTE_ANNOTATION, "rfr-cache-2", "Name one of rfr-cache-0, rfr-cache-1"),
            (RELEASE_ANNOTATION, "shop/oen", "rolecall.dev/release=shop/one"),
        ] {
            assert!(check(name, value).unwrap_err().1.ends_with(expected), "{name}");
        }
        for (name, value) in
            [(PROMOTE_ANNOTATION, "rfr-cache-1"), (SERVED_BY_ANNOTATION, ""), ("example.dev/x", "")]
        {
            assert_eq!(check(name, value), Ok(()));
        }
    }
}
