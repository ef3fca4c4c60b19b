//! The names of an instance's objects, and the labels and annotations that we read and write.

use std::collections::BTreeMap;
use std::fmt;

pub type Labels = BTreeMap<String, String>;

/// Every object of an instance has this label, and the watches select by it.
pub const INSTANCE_LABEL: &str = "rolecall.dev/name";
pub const ROLE_LABEL: &str = "redisfailovers-role";
pub const REVISION_HASH_LABEL: &str = "controller-revision-hash";
/// This annotation of the resource names the release that serves it, as `namespace/name`.
pub const RELEASE_ANNOTATION: &str = "rolecall.dev/release";
/// This annotation of the resource names the pod that a person chooses as master when the evidence is ambiguous.
pub const PROMOTE_ANNOTATION: &str = "rolecall.dev/promote";
/// This annotation of the resource asks for one switchover, to that pod or to [`ANY_POD`].
pub const SWITCHOVER_ANNOTATION: &str = "rolecall.dev/switchover";
/// The status repeats this id, so that whoever asked for a switchover can recognise its result.
pub const SWITCHOVER_ID_ANNOTATION: &str = "rolecall.dev/switchover-id";
/// While this annotation of the resource has any value but "false", the controller changes nothing.
pub const PAUSED_ANNOTATION: &str = "rolecall.dev/paused";
/// Each new value of this annotation of the resource asks for a rollout.
pub const RESTART_ANNOTATION: &str = "rolecall.dev/restart";
/// This annotation of the resource asks for that pod to be fenced and rebuilt.
pub const REPLACE_ANNOTATION: &str = "rolecall.dev/replace";
/// The record of the last master is on the internal Secret, which is kept for as long as the volumes are.
pub const RECORD_ANNOTATION: &str = "rolecall.dev/last-master";
pub const ANY_POD: &str = "any";
pub const FIELD_MANAGER: &str = "rolecall";

/// The namespace and name that identify an instance.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Component {
    Redis,
    Sentinel,
}

impl Component {
    pub const BOTH: [Self; 2] = [Self::Redis, Self::Sentinel];

    pub fn name(self) -> &'static str {
        match self {
            Self::Redis => "redis",
            Self::Sentinel => "sentinel",
        }
    }

    /// Returns the port of a pod's own Service. It never changes, whatever port the pod listens on.
    pub fn member_port(self) -> u16 {
        match self {
            Self::Redis => 6379,
            Self::Sentinel => 26379,
        }
    }

    /// Parses the component and the ordinal from a pod's name.
    pub fn of_pod(pod: &str) -> Option<(Self, usize)> {
        let component = Self::BOTH.into_iter().find(|component| pod.starts_with(component.prefix()))?;
        Some((component, pod.rsplit_once('-')?.1.parse().ok()?))
    }

    /// Parses the instance's name from a pod's name.
    pub fn instance_of_pod(pod: &str) -> Option<&str> {
        let (component, _) = Self::of_pod(pod)?;
        Some(pod.strip_prefix(component.prefix())?.strip_prefix('-')?.rsplit_once('-')?.0)
    }

    fn prefix(self) -> &'static str {
        match self {
            Self::Redis => "rfr",
            Self::Sentinel => "rfs",
        }
    }
}

impl Key {
    /// Returns the name of the component's StatefulSet, which its disruption budget and its Service share.
    pub fn workload(&self, component: Component) -> String {
        format!("{}-{}", component.prefix(), self.name)
    }

    pub fn pod(&self, component: Component, ordinal: usize) -> String {
        format!("{}-{ordinal}", self.workload(component))
    }

    pub fn redis_pod(&self, ordinal: usize) -> String {
        self.pod(Component::Redis, ordinal)
    }

    /// Returns the component and the ordinal of a pod, if it belongs to this instance.
    pub fn member(&self, pod: &str) -> Option<(Component, usize)> {
        Component::of_pod(pod).filter(|(component, ordinal)| self.pod(*component, *ordinal) == pod)
    }

    /// This differs from the pod's name, which is also the headless Service of an instance called
    /// `<name>-<ordinal>`.
    pub fn member_service(&self, component: Component, ordinal: usize) -> String {
        format!("{}{ordinal}-{}", component.prefix(), self.name)
    }

    pub fn master_service(&self) -> String {
        format!("rfrm-{}", self.name)
    }

    /// Returns the DNS name that the instance's certificate must have.
    pub fn certificate_name(&self) -> String {
        format!("{}.{}.svc", self.master_service(), self.namespace)
    }

    pub fn replica_service(&self) -> String {
        format!("rfrs-{}", self.name)
    }

    /// Returns the kubectl command that sets an annotation, for the advice in a message.
    pub fn annotate_command(&self, annotation: &str) -> String {
        format!(
            "kubectl annotate -n {} redisfailovers.rolecall.dev {} {annotation}",
            self.namespace, self.name
        )
    }

    pub fn restart_command(&self) -> String {
        self.annotate_command(&format!("--overwrite {RESTART_ANNOTATION}=$(date +%s)"))
    }

    pub fn membership(&self) -> String {
        self.workload(Component::Redis)
    }

    pub fn internal_secret(&self) -> String {
        format!("rfi-{}", self.name)
    }

    pub fn selector(&self, component: Component) -> Labels {
        labels([
            ("app.kubernetes.io/name", &self.name),
            ("app.kubernetes.io/component", component.name()),
            ("app.kubernetes.io/part-of", "redis-failover"),
        ])
    }

    /// Returns the labels that no user's label overrides.
    pub fn labels(&self, component: Component) -> Labels {
        let mut all = labels([
            (INSTANCE_LABEL, &self.name),
            ("app.kubernetes.io/managed-by", "rolecall"),
            ("redisfailovers.databases.spotahome.com/name", &self.name),
        ]);
        all.append(&mut self.selector(component));
        all
    }

    pub fn is_reserved_label(&self, label: &str) -> bool {
        let of_stateful_sets =
            [REVISION_HASH_LABEL, "statefulset.kubernetes.io/pod-name", "apps.kubernetes.io/pod-index"];
        label == ROLE_LABEL
            || of_stateful_sets.contains(&label)
            || self.labels(Component::Redis).contains_key(label)
    }

    #[cfg(any(test, feature = "examples"))]
    pub fn example() -> Self {
        Self { namespace: "shop".into(), name: "cache".into() }
    }
}

pub fn is_paused(annotations: &Labels) -> bool {
    annotations.get(PAUSED_ANNOTATION).is_some_and(|value| !value.eq_ignore_ascii_case("false"))
}

/// A fixed id makes a new pod replace its predecessor among the voters.
pub fn sentinel_id(pod: &str) -> String {
    crate::digest::sha256(pod)[..40].into()
}

pub fn labels<const N: usize>(pairs: [(&str, &str); N]) -> Labels {
    pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// `rolecall adopt` keeps this on the resource until it has finished.
pub const ADOPTING_ANNOTATION: &str = "rolecall.dev/adopting";
