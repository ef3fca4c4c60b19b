//! Drives the lab as a user would, with kubectl and helm. It works only under `lab run`.

mod disks;
mod inside;
mod instance;
mod leak;
mod namespace;
mod page;
pub mod power_cut;
mod reader;
mod turn;

use std::io::Write;
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
pub use disks::Disks;
pub use inside::{PodNetwork, aim_at, proxy_process};
pub use instance::Instance;
pub use namespace::Namespace;
pub use page::Page;
use serde_json::Value;

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../charts/rolecall");
const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/lab");

/// `arguments` are split at spaces.
pub fn lab(arguments: &str) -> Result<String> {
    run(Command::new(SCRIPT).args(arguments.split(' ')), "")
}

/// Without this, the tests would use whichever cluster is current.
fn expect_lab() -> Result<()> {
    ensure!(std::env::var_os("IN_LAB").is_some(), "this needs the lab; run it through make");
    Ok(())
}

/// Runs a command, and returns its standard output, or an error with its standard error.
pub fn run(command: &mut Command, input: &str) -> Result<String> {
    expect_lab()?;
    let name = format!("{command:?}");
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().with_context(|| format!("cannot start {name}"))?;
    child.stdin.take().context("no standard input")?.write_all(input.as_bytes())?;
    let output = child.wait_with_output()?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    ensure!(output.status.success(), "{name} failed: {}{}", text(&output.stdout), text(&output.stderr));
    Ok(text(&output.stdout))
}

/// Polls until `check` succeeds. The error has the last failure.
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Result<T>) -> Result<T> {
    let mut last = String::new();
    let attempt = || check().map_err(|error| last = format!("{error:#}")).ok();
    rolecall_sandbox::poll(what, Duration::from_secs(150), Duration::from_millis(300), attempt).context(last)
}

/// Builds an address from two fields of Kubernetes objects.
pub fn socket_address(ip: &Value, port: &Value) -> Result<SocketAddr> {
    Ok(SocketAddr::new(
        ip.as_str().context("no address")?.parse()?,
        port.as_u64().context("no port")?.try_into()?,
    ))
}

/// Fails unless a pod is ready, or a RedisFailover is ready with its current spec.
pub fn expect_ready(object: &Value) -> Result<()> {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    let (metadata, ready) =
        (&object["metadata"], conditions.find(|it| it["type"] == "Ready").unwrap_or(&Value::Null));
    let is_current =
        object["kind"] != "RedisFailover" || ready["observedGeneration"] == metadata["generation"];
    let is_ready = is_current && ready["status"] == "True" && metadata["deletionTimestamp"].is_null();
    ensure!(is_ready, "{} is not ready: {ready}", metadata["name"]);
    Ok(())
}

/// A fault, which is undone when this is dropped, so that a test that fails leaves a sound lab.
pub struct Fault(String);

impl Fault {
    pub fn freeze_api() -> Result<Self> {
        lab("api stop").map(|_| Self("api start".into()))
    }

    /// The container's kernel still accepts connections and data.
    pub fn freeze_container(node: &str, pod_uid: &str, container: &str) -> Result<Self> {
        let target = format!("{node} {pod_uid} {container}");
        lab(&format!("freeze {target}")).map(|_| Self(format!("thaw {target}")))
    }

    /// The node runs on, and reaches nothing.
    pub fn partition(node: &str) -> Result<Self> {
        lab(&format!("cut {node}")).map(|_| Self(format!("heal {node}")))
    }

    /// `at_the_moment` runs as soon as the node has gone silent.
    pub fn power_off(node: &str, at_the_moment: impl FnOnce()) -> Result<Self> {
        lab(&format!("cut {node}"))?;
        at_the_moment();
        lab(&format!("power-off {node}")).map(|_| Self(format!("power-on {node}")))
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        if let Err(error) = lab(&self.0) {
            eprintln!("{error:#}");
        }
    }
}
