//! Instances whose objects are real, but whose pods no node runs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rolecall_lab::{Instance, Namespace, lab, run};
use rolecall_sandbox::poll;
use serde_json::{Value, json};

use super::mirror::{Image, MEMBERS, Mirror};

/// Objects inherit it from their resource, and kube-proxy leaves a Service that has it alone. Its value names a batch.
const LABEL: &str = "service.kubernetes.io/service-proxy-name";
const NAME: &str = "rolecall.dev/name";
const SENTINELS: usize = 3;
const WAIT_TIMEOUT: Duration = Duration::from_secs(900);

/// The lab has neither the volumes nor the memory for a fleet with the default ones.
pub fn spec() -> Value {
    let redis = json!({"resources": {}, "storage": {"emptyDir": {}}});
    json!({"auth": {"secretPath": ""}, "redis": redis, "sentinel": {"resources": {}}})
}

pub struct StandIns<'a> {
    namespace: &'a Namespace,
    mirror: Arc<Mirror>,
    images: BTreeMap<String, Arc<Image>>,
    batches: Vec<Vec<String>>,
}

impl<'a> StandIns<'a> {
    pub fn like(model: &Instance<'a>) -> Result<Self> {
        keep_from_the_scheduler(model.namespace)?;
        Ok(Self {
            namespace: model.namespace,
            mirror: Mirror::start(model)?,
            images: BTreeMap::new(),
            batches: Vec::new(),
        })
    }

    /// Returns once there are that many, and all are ready but those that hang.
    pub fn grow_to(&mut self, count: usize) -> Result<()> {
        let names: Vec<_> = (self.images.len()..count).map(|number| format!("s{number:03}")).collect();
        // A few at a time, or the machine would spend itself on those that wait for their pods.
        for names in names.chunks(20) {
            self.batches.push(names.into());
            self.apply(names, "first")?;
            for name in names {
                let instance = self.namespace.instance(name);
                let addresses = || MEMBERS.iter().map(|it| Ok(instance.address(it)?.ip())).collect();
                self.images
                    .insert(name.clone(), self.mirror.add(rolecall_lab::eventually("Services", addresses)?));
            }
            self.run_pods_until_ready(&format!("{LABEL}={}", names[0]), names.len())?;
            eprintln!("{} stand-ins", self.images.len());
        }
        Ok(())
    }

    pub fn hang(&self, count: usize) {
        self.images.values().take(count).for_each(|image| image.hangs.store(true, Ordering::Relaxed));
    }

    pub fn hung(&self) -> impl Iterator<Item = &str> {
        self.images
            .iter()
            .filter(|(_, image)| image.hangs.load(Ordering::Relaxed))
            .map(|(name, _)| name.as_str())
    }

    /// Changes every instance's Sentinel pods, and returns the most instances that were ever part of the way
    /// through.
    pub fn roll(&self) -> Result<usize> {
        let writes = || lab(&format!("writes {}", self.namespace.name));
        let (before, mut new_pods) = (writes()?.len(), BTreeSet::new());
        self.batches.iter().try_for_each(|names| self.apply(names, &self.images.len().to_string()))?;
        let pending = format!("pods -l {NAME} --field-selector status.phase=Pending");
        while new_pods.len() < SENTINELS * (self.images.len() - self.hung().count()) {
            let some = || self.namespace.list(&pending).ok().filter(|pods| !pods.is_empty());
            let pods = poll("a new pod", WAIT_TIMEOUT, Duration::from_millis(500), some)?;
            new_pods.extend(pods.iter().map(|pod| pod["metadata"]["name"].to_string()));
            // One that the controller has labelled meanwhile is still pending next time.
            let _ = self.start(&pods);
        }
        self.run_pods_until_ready(LABEL, self.images.len())?;
        Ok(most_under_way(writes()?.get(before..).context("the audit log was rotated")?))
    }

    fn apply(&self, names: &[String], version: &str) -> Result<()> {
        let mut spec = spec();
        spec["sentinel"]["podAnnotations"] = json!({"version": version});
        let resource = |name| {
            json!({
                "apiVersion": "rolecall.dev/v1alpha1",
                "kind": "RedisFailover",
                "metadata": {"name": name, "labels": {LABEL: names[0]}},
                "spec": spec,
            })
        };
        let items: Vec<_> = names.iter().map(resource).collect();
        self.namespace.apply(json!({"apiVersion": "v1", "kind": "List", "items": items})).map(drop)
    }

    /// Plays the kubelet meanwhile. Listing all of a large fleet each time would take the machine.
    fn run_pods_until_ready(&self, selector: &str, count: usize) -> Result<()> {
        let mut last = String::new();
        let attempt = || {
            let pods = self.namespace.list(&format!("pods -l {selector}"))?;
            self.start(&pods)?;
            let resources = self.namespace.list(&format!("rf -l {selector}"))?;
            let hangs = |name| self.hung().any(|it| it == name);
            for resource in resources.iter().filter(|it| !it["metadata"]["name"].as_str().is_some_and(hangs))
            {
                rolecall_lab::expect_ready(resource)?;
            }
            ensure!(pods.len() == MEMBERS.len() * count, "pods are missing");
            Ok(())
        };
        let attempt = || attempt().map_err(|error| last = format!("{error:#}")).ok();
        poll("the stand-ins", WAIT_TIMEOUT, Duration::from_secs(1), attempt).context(last)
    }

    fn start(&self, pods: &[Value]) -> Result<()> {
        let running = |pod: &Value| {
            let container = &pod["spec"]["containers"][0];
            let conditions = ["PodScheduled", "Initialized", "ContainersReady", "Ready"]
                .map(|it| json!({"type": it, "status": "True"}));
            let state = json!({"name": container["name"], "image": container["image"], "imageID": "", "ready": true, "restartCount": 0, "state": {"running": {}}});
            let mut pod = pod.clone();
            pod["status"] = json!({"phase": "Running", "podIP": "10.88.0.1", "conditions": conditions, "containerStatuses": [state]});
            (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into());
            pod
        };
        let items: Vec<_> =
            pods.iter().filter(|pod| pod["status"]["phase"] == "Pending").map(running).collect();
        if !items.is_empty() {
            let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
            run(
                &mut self.namespace.command("kubectl", "replace --subresource status --validate=false -f -"),
                &list.to_string(),
            )?;
        }
        Ok(())
    }
}

/// Reads the API server's log of writes. An instance counts from the first deletion of a Sentinel's pod to the
/// last.
fn most_under_way(writes: &str) -> usize {
    let mut deleted = BTreeMap::<&str, BTreeSet<&str>>::new();
    let deletions = writes.lines().filter(|line| line.starts_with("delete "));
    let pods =
        deletions.filter_map(|line| line.split_once("/pods/rfs-")?.1.split('?').next()?.rsplit_once('-'));
    let under_way = pods.map(|(instance, ordinal)| {
        deleted.entry(instance).or_default().insert(ordinal);
        deleted.values().filter(|ordinals| ordinals.len() < SENTINELS).count()
    });
    under_way.max().unwrap_or(0)
}

fn keep_from_the_scheduler(namespace: &Namespace) -> Result<()> {
    let object = |kind, spec| json!({"apiVersion": "admissionregistration.k8s.io/v1beta1", "kind": kind, "metadata": {"name": "stand-ins"}, "spec": spec});
    let rule =
        json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]});
    let change = json!({"expression": r#"Object{spec: Object.spec{schedulerName: "nobody"}}"#});
    // A pod gets its resource's labels only after it is made.
    let others = [
        json!({"key": NAME, "operator": "Exists"}),
        json!({"key": NAME, "operator": "NotIn", "values": ["cache", "model"]}),
    ];
    let policy = json!({
        "matchConstraints": {"objectSelector": {"matchExpressions": others}, "resourceRules": [rule]},
        "reinvocationPolicy": "Never",
        "mutations": [{"patchType": "ApplyConfiguration", "applyConfiguration": change}],
    });
    namespace.apply(object("MutatingAdmissionPolicy", policy))?;
    namespace.apply(object("MutatingAdmissionPolicyBinding", json!({"policyName": "stand-ins"})))?;
    let pod = format!(
        "run trial --image none --labels {NAME}=s000 --dry-run=server -o jsonpath={{.spec.schedulerName}} --namespace default"
    );
    rolecall_lab::eventually("the policy", || {
        ensure!(namespace.kubectl(&pod)? == "nobody", "it is not in force");
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_instance_is_under_way_between_its_first_deletion_and_its_last() {
        let log =
            |pods: &str| pods.split(' ').map(|it| format!("delete /x/pods/rfs-{it}?\n")).collect::<String>();
        assert_eq!(super::most_under_way(&log("a-2 a-1 a-1 a-0 b-2 b-1 b-0")), 1);
        assert_eq!(super::most_under_way(&log("a-2 a-1 b-2 a-0 b-1 b-0")), 2);
    }
}
