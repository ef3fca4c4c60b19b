//! A namespace that enforces the `restricted` Pod Security level, and ends with its owner.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::panic;
use std::process::Command;
use std::sync::{Mutex, Once, PoisonError};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::turn::{Kind, Turn};
use crate::{CHART, Instance, eventually, leak, reader, run, socket_address};

thread_local! {
    static FAILURE: RefCell<String> = RefCell::default();
}

pub struct Namespace {
    pub name: String,
    _turn: Option<Turn>,
}

impl Namespace {
    /// Creates a namespace for a test that others may run beside.
    pub fn new(purpose: &str) -> Result<Self> {
        Self::create(purpose, Some(Turn::take(Kind::Short)))
    }

    /// Creates a namespace like [`Self::new`], for a test that takes minutes.
    pub fn long(purpose: &str) -> Result<Self> {
        Self::create(purpose, Some(Turn::take(Kind::Long)))
    }

    /// Creates a namespace for a test that mostly waits, and that busy neighbours would starve. Others of its kind
    /// may run beside it.
    pub fn calm(purpose: &str) -> Result<Self> {
        Self::create(purpose, Some(Turn::take(Kind::Calm)))
    }

    /// Creates a namespace for a test that harms nodes, the API server or the CRD, or that measures time.
    pub fn alone(purpose: &str) -> Result<Self> {
        Self::create(purpose, Some(Turn::take(Kind::Alone)))
    }

    /// Creates another namespace for the same test.
    pub fn neighbour(&self, purpose: &str) -> Result<Self> {
        Self::create(purpose, None)
    }

    fn create(purpose: &str, turn: Option<Turn>) -> Result<Self> {
        remember_failures();
        eventually("the nodes", || {
            run(Command::new("kubectl").args("wait --for condition=Ready node --all".split(' ')), "")
        })?;
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        let object = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"generateName": format!("{purpose}-"), "labels": labels}});
        let create = "create -o jsonpath={.metadata.name} -f -".split(' ');
        Ok(Self { name: run(Command::new("kubectl").args(create), &object.to_string())?, _turn: turn })
    }

    /// Lifts the Pod Security level, for other operators' pods.
    pub fn unrestricted(self) -> Result<Self> {
        self.kubectl(&format!("label namespace {} pod-security.kubernetes.io/enforce-", self.name))
            .map(|_| self)
    }

    /// Returns the address of a Service's first port.
    pub fn address(&self, service: &str) -> Result<SocketAddr> {
        let spec = self.get(&format!("service/{service}"))?["spec"].take();
        socket_address(&spec["clusterIP"], &spec["ports"][0]["port"])
    }

    pub fn pod_address(&self, pod: &str, port: u16) -> Result<SocketAddr> {
        Ok(SocketAddr::new(self.field(&format!("pod/{pod}"), "/status/podIP")?.parse()?, port))
    }

    /// `arguments` are split at spaces.
    pub fn kubectl(&self, arguments: &str) -> Result<String> {
        run(&mut self.command("kubectl", arguments), "")
    }

    /// Takes a name, `-l SELECTOR` or `--all`. kubectl's own wait never ends if it misses a pod's return under the same name.
    pub fn delete_pods(&self, which: &str) -> Result<()> {
        let uids =
            self.kubectl(&format!("get pods {} -o jsonpath={{..metadata.uid}}", which.replace("--all", "")))?;
        self.kubectl(&format!("delete pods {which} --wait=false"))?;
        let is_old = |pod: &Value| pod["metadata"]["uid"].as_str().is_some_and(|uid| uids.contains(uid));
        eventually("the pods to end", || {
            ensure!(!self.list("pods")?.iter().any(is_old), "one is still there");
            Ok(())
        })
    }

    /// Evicts a pod as a drain does, once the disruption budget allows it.
    pub fn evict(&self, pod: &str) -> Result<String> {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
        let create = format!("create --raw /api/v1/namespaces/{}/pods/{pod}/eviction -f -", self.name);
        eventually("the budget", || run(&mut self.command("kubectl", &create), &eviction.to_string()))
    }

    /// Returns the endpoints that get new connections, of a Service without a selector.
    pub fn ready_endpoints(&self, service: &str) -> Result<Vec<Value>> {
        let slice = self.get(&format!("endpointslice/{service}"))?;
        let endpoints = slice["endpoints"].as_array().into_iter().flatten();
        Ok(endpoints.filter(|it| it["conditions"]["ready"] == true).cloned().collect())
    }

    pub fn helm(&self, arguments: &str) -> Result<String> {
        self.helm_with(arguments, "")
    }

    /// The first install makes the CRD, and two that do so at once would collide.
    fn helm_with(&self, arguments: &str, input: &str) -> Result<String> {
        static HAS_INSTALLED: Mutex<bool> = Mutex::new(false);
        let first = Some(HAS_INSTALLED.lock().unwrap_or_else(PoisonError::into_inner)).filter(|done| !**done);
        let output = run(&mut self.command("helm", arguments), input)?;
        let has_made_crd = arguments.split(' ').any(|word| ["install", "--install"].contains(&word));
        first.into_iter().for_each(|mut done| *done = has_made_crd);
        Ok(output)
    }

    pub fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(["--namespace", &self.name]).args(arguments.split_whitespace());
        command
    }

    pub fn apply(&self, manifest: impl ToString) -> Result<String> {
        run(&mut self.command("kubectl", "apply -f -"), &manifest.to_string())
    }

    pub fn patch(&self, object: &str, patch: &Value) -> Result<String> {
        run(self.command("kubectl", &format!("patch {object} --type merge -p")).arg(patch.to_string()), "")
    }

    pub fn get(&self, what: &str) -> Result<Value> {
        match reader::path(&self.name, what) {
            Some(path) => reader::read(&path),
            None => Ok(serde_json::from_str(&self.kubectl(&format!("get -o json {what}"))?)?),
        }
    }

    pub fn list(&self, what: &str) -> Result<Vec<Value>> {
        Ok(self.get(what)?["items"].as_array().context("no list")?.clone())
    }

    /// Returns a string field of an object, by its JSON pointer.
    pub fn field(&self, object: &str, pointer: &str) -> Result<String> {
        let value = self.get(object)?.pointer(pointer).and_then(Value::as_str).map(str::to_owned);
        value.with_context(|| format!("{object} has no {pointer}"))
    }

    pub fn secret(&self, name: &str, key: &str) -> Result<String> {
        let encoded = self.field(&format!("secret/{name}"), &format!("/data/{key}"))?;
        Ok(String::from_utf8(BASE64_STANDARD.decode(encoded)?)?)
    }

    /// Returns a pod's whole answer to an HTTP request.
    pub fn fetch(&self, pod: &str, port: u16, path: &str) -> Result<String> {
        reader::fetch(self.pod_address(pod, port)?, path)
    }

    /// Installs or upgrades the chart, and returns its notes.
    pub fn install(&self, release: &str, values: &Value) -> Result<String> {
        self.install_from(CHART, release, values)
    }

    pub fn install_from(&self, chart: &str, release: &str, values: &Value) -> Result<String> {
        self.helm_with(&format!("upgrade --install {release} {chart} -f -"), &values.to_string())
    }

    /// Takes a right from the controller of the release `cache`, and returns a function that restores it.
    pub fn revoke(&self, verb: &str, resource: &str) -> Result<impl FnOnce() -> Result<String>> {
        let role = format!("role/cache-rolecall:{}:instances", self.name);
        let rules = self.get(&role)?["rules"].take();
        let mut lesser = rules.as_array().context("no rules")?.clone();
        for rule in lesser.iter_mut().filter(|rule| rule["resources"][0] == resource) {
            rule["verbs"].as_array_mut().context("no verbs")?.retain(|it| it != verb);
        }
        lesser.retain(|rule| rule["verbs"] != json!([]));
        self.patch(&role, &json!({"rules": lesser}))?;
        Ok(move || self.patch(&role, &json!({"rules": rules})))
    }

    /// Installs a release called `cache`, and waits until its instance is ready with this spec.
    pub fn ready_instance(&self, spec: Value) -> Result<Instance<'_>> {
        self.install("cache", &json!({"instance": {"spec": spec}}))?;
        let instance = self.instance("cache");
        instance.wait_until_ready()?;
        Ok(instance)
    }

    /// Adds an instance to the release that is already there.
    pub fn add_instance(&self, name: &str, spec: Value) -> Result<Instance<'_>> {
        self.apply(json!({"apiVersion": "rolecall.dev/v1alpha1", "kind": "RedisFailover", "metadata": {"name": name}, "spec": spec}))?;
        Ok(self.instance(name))
    }

    pub fn instance(&self, name: &str) -> Instance<'_> {
        Instance { namespace: self, name: name.into() }
    }

    /// Returns the pods of a release's proxies that are not terminating.
    pub fn proxies(&self, release: &str) -> Result<Vec<Value>> {
        let mut pods = self.list(&format!(
            "pods -l app.kubernetes.io/component=proxy,app.kubernetes.io/instance={release}"
        ))?;
        pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        Ok(pods)
    }

    /// Waits until the release `cache` renews its lease, which shows that its controller has been at work for a
    /// while.
    pub fn wait_for_renewal(&self) -> Result<()> {
        let renewed_at = || self.field("lease/cache-rolecall", "/spec/renewTime");
        let before = renewed_at()?;
        eventually("a renewal", || {
            ensure!(renewed_at()? != before, "there was none");
            Ok(())
        })
    }

    pub fn proxy_logs(&self) -> Result<String> {
        self.kubectl("logs -l app.kubernetes.io/component=proxy --prefix --tail -1 --ignore-errors")
    }

    /// Returns the state and the logs, to explain a failure.
    pub fn account(&self) -> String {
        let state = ["get pods,endpointslices -o wide", "get redisfailovers.rolecall.dev -o yaml"]
            .map(|what| self.kubectl(what));
        let redis =
            self.kubectl("logs -l app.kubernetes.io/component=redis --prefix --tail 25 --ignore-errors");
        let texts = state.into_iter().chain([self.proxy_logs(), redis]);
        texts.map(|text| text.unwrap_or_else(|error| error.to_string()) + "\n").collect()
    }
}

/// Remembers each panic's message, to repeat it after the logs that would bury it.
fn remember_failures() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |failure| {
            FAILURE.set(failure.to_string());
            usual(failure);
        }));
    });
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let leak = if std::thread::panicking() { None } else { leak::find(self) };
        if std::thread::panicking() {
            eprintln!("{}", self.account());
            // The end of the output is all that some CI systems keep.
            let logs = self.proxy_logs().unwrap_or_default();
            let warnings: Vec<_> =
                logs.lines().filter(|it| it.contains(" WARN ") || it.contains(" ERROR ")).collect();
            eprintln!("{}", warnings[warnings.len().saturating_sub(40)..].join("\n"));
            FAILURE.with_borrow(|failure| eprintln!("{failure}"));
        }
        // Cluster-wide roles would outlive the namespace, and its pods would load the next test.
        for release in self.helm("list --short").unwrap_or_default().lines() {
            let _ = self.helm(&format!("uninstall --no-hooks {release}"));
        }
        let _ = self.kubectl(&format!("delete namespace {} --wait=false", self.name));
        let _ = self.kubectl("delete pods --all --grace-period 1 --wait=false");
        assert_eq!(leak, None, "a password can be read there");
    }
}
