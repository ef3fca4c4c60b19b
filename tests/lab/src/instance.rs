//! One RedisFailover, seen from outside.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rolecall_sandbox::{Client, ClientTls, Issued, WAIT_TIMEOUT, loopback};
use serde_json::{Value, json};

use crate::{Namespace, PodNetwork, eventually, expect_ready, lab, socket_address};

pub struct Instance<'a> {
    pub namespace: &'a Namespace,
    pub name: String,
}

impl Instance<'_> {
    pub fn status(&self) -> Result<Value> {
        Ok(self.namespace.get(&format!("rf/{}", self.name))?["status"].take())
    }

    pub fn change(&self, spec: Value) -> Result<String> {
        self.namespace.patch(&format!("rf/{}", self.name), &json!({"spec": spec}))
    }

    pub fn wait_until_ready(&self) -> Result<()> {
        // The status sits out hiccups, so it may still say Ready of a pod that has just been replaced.
        let servers = format!("pods -l rolecall.dev/name={},app.kubernetes.io/component=redis", self.name);
        eventually("the servers' pods", || self.namespace.list(&servers)?.iter().try_for_each(expect_ready))?;
        self.wait_for_reason("Ready", "Ready")?;
        // kube-proxy may be a moment behind.
        eventually("the Service", || Ok(self.client()?.run(&["PING"]).map(drop)?))
    }

    /// Returns the condition's message, once it has that reason for the current spec.
    pub fn wait_for_reason(&self, kind: &str, reason: &str) -> Result<String> {
        eventually(&format!("{kind} to be {reason}"), || {
            let resource = self.namespace.get(&format!("rf/{}", self.name))?;
            let mut conditions = resource["status"]["conditions"].as_array().into_iter().flatten();
            let condition = conditions.find(|condition| condition["type"] == kind).context("no condition")?;
            let is_current = condition["observedGeneration"] == resource["metadata"]["generation"];
            ensure!(is_current && condition["reason"] == reason, "{condition}");
            Ok(condition["message"].as_str().unwrap_or_default().into())
        })
    }

    /// Returns the master's ordinal, as the status has it.
    pub fn master(&self) -> Result<usize> {
        let status = self.status()?;
        Ok(status["master"].as_str().and_then(|pod| pod.rsplit('-').next()).context("no master")?.parse()?)
    }

    pub fn pod(&self, ordinal: usize) -> String {
        format!("rfr-{}-{ordinal}", self.name)
    }

    pub fn node_of(&self, pod: &str) -> Result<String> {
        self.namespace.field(&format!("pod/{pod}"), "/spec/nodeName")
    }

    /// Returns the pods that are labelled as master.
    pub fn labelled_masters(&self) -> Result<String> {
        let selector = format!("redisfailovers-role=master,app.kubernetes.io/name={}", self.name);
        let pods = self.namespace.list(&format!("pods -l {selector}"))?;
        Ok(pods.iter().filter_map(|pod| pod["metadata"]["name"].as_str()).collect::<Vec<_>>().join(" "))
    }

    pub fn password(&self) -> Result<Option<String>> {
        let resource = self.namespace.get(&format!("rf/{}", self.name))?;
        let generated = format!("{}-auth", self.name);
        let name = match resource["spec"]["auth"]["secretPath"].as_str() {
            None if self.has_default_password()? => Some(generated.as_str()),
            name => name,
        };
        let key = resource["spec"]["auth"]["secretKey"].as_str().unwrap_or("password");
        name.filter(|name| !name.is_empty()).map(|name| self.namespace.secret(name, key)).transpose()
    }

    /// Whether the instance got a password by default, which one of the released version did not.
    fn has_default_password(&self) -> Result<bool> {
        let secret = self.namespace.get(&format!("secret/rfi-{}", self.name))?;
        let defaults = secret["metadata"]["annotations"]["rolecall.dev/defaults"].as_str();
        Ok(defaults.is_some_and(|it| it.contains("\"password\":true")))
    }

    /// Returns client settings with the instance's own certificate, as its Secret has it now.
    pub fn tls(&self) -> Result<Option<ClientTls>> {
        let resource = self.namespace.get(&format!("rf/{}", self.name))?;
        let Some(secret) = resource["spec"]["tls"]["secretName"].as_str() else { return Ok(None) };
        let entry = |key| self.namespace.secret(secret, key);
        let issued = Issued { chain: entry("tls.crt")?, key: entry("tls.key")?, roots: entry("ca.crt")? };
        issued.client(&format!("rfrm-{}.{}.svc", self.name, self.namespace.name)).map(Some)
    }

    /// Returns the address of the Service with that prefix, such as `rfrm` or `rfs1`.
    pub fn address(&self, prefix: &str) -> Result<SocketAddr> {
        self.namespace.address(&format!("{prefix}-{}", self.name))
    }

    /// Connects to that Service and logs in, with no further need of the API server.
    pub fn connector(
        &self,
        prefix: &str,
        timeout: Duration,
    ) -> Result<impl Fn() -> std::io::Result<Client> + Clone + Send + Sync + use<>> {
        let (dial, password) = (self.dialler(prefix, timeout)?, self.password()?);
        Ok(move || dial()?.log_in(password.as_deref().map(str::as_bytes)))
    }

    /// Connects like [`Self::connector`], but does not log in.
    pub fn dialler(
        &self,
        prefix: &str,
        timeout: Duration,
    ) -> Result<impl Fn() -> std::io::Result<Client> + Clone + Send + Sync + use<>> {
        let (address, tls) = (self.address(prefix)?, self.tls()?);
        Ok(move || Client::connect_within(address, timeout)?.secure(tls.as_ref()))
    }

    /// Connects like [`Self::connector`], from that proxy's side of any partition and without TLS.
    pub fn connector_beside(
        &self,
        proxy: &Value,
        timeout: Duration,
    ) -> Result<impl Fn() -> std::io::Result<Client> + Send + Sync + use<>> {
        let (network, password) = (PodNetwork::of_proxy(proxy)?, self.password()?);
        let address = socket_address(&loopback().to_string().into(), &self.status()?["proxyPort"])?;
        Ok(move || network.connect(address, timeout)?.log_in(password.as_deref().map(str::as_bytes)))
    }

    pub fn client(&self) -> Result<Client> {
        Ok(self.connector("rfrm", WAIT_TIMEOUT)?()?)
    }

    /// Connects straight to one pod.
    pub fn member(&self, ordinal: usize) -> Result<Client> {
        Ok(self.connector(&format!("rfr{ordinal}"), Duration::from_secs(3))?()?)
    }

    /// Runs a shell command in a pod's Redis container.
    pub fn exec(&self, ordinal: usize, script: &str) -> Result<String> {
        let exec = format!("exec {} -c redis -- sh -c", self.pod(ordinal));
        crate::run(self.namespace.command("kubectl", &exec).arg(script), "")
    }

    pub fn network(&self, ordinal: usize) -> Result<PodNetwork> {
        PodNetwork::of_redis(&self.namespace.get(&format!("pod/{}", self.pod(ordinal)))?)
    }

    /// Cuts one of two Redis pods off from the other and from the three Sentinels. The proxies still reach it.
    pub fn cut_off_from_members(&self, ordinal: usize) -> Result<PodNetwork> {
        let pods = self.namespace.list(&format!("pods -l rolecall.dev/name={}", self.name))?;
        let others = pods.iter().filter(|pod| pod["metadata"]["name"] != self.pod(ordinal));
        let mut addresses: Vec<_> =
            others.filter_map(|pod| pod["status"]["podIP"].as_str()).map(str::to_owned).collect();
        for prefix in [&format!("rfr{}", 1 - ordinal), "rfs0", "rfs1", "rfs2"] {
            addresses.push(self.address(prefix)?.ip().to_string());
        }
        let network = self.network(ordinal)?;
        network.ignore(&addresses.iter().map(String::as_str).collect::<Vec<_>>())?;
        Ok(network)
    }

    pub fn evict(&self, ordinal: usize) -> Result<String> {
        self.namespace.evict(&self.pod(ordinal))
    }

    /// Returns a function that kills that pod's Redis container, with no need of the API server.
    pub fn killer(&self, ordinal: usize) -> Result<impl Fn() -> Result<String> + use<>> {
        let kill = format!(
            "kill {} {} redis",
            self.node_of(&self.pod(ordinal))?,
            self.namespace.field(&format!("pod/{}", self.pod(ordinal)), "/metadata/uid")?
        );
        Ok(move || lab(&kill))
    }
}
