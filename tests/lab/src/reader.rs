//! Reads what the tests poll through the lab's one `kubectl proxy`. A kubectl for each read took a fifth of the machine.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use rolecall_sandbox::Client;
use serde_json::Value;

const PROXY: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 8001);

/// Returns the API's path for these arguments of `kubectl get`, if they are of the usual kind.
pub(crate) fn path(namespace: &str, what: &str) -> Option<String> {
    let selected_by = |selector: &str| format!("?labelSelector={}", selector.replace('=', "%3D"));
    let (kind, rest) = match what.split_whitespace().collect::<Vec<_>>()[..] {
        ["pods"] => ("pod", String::new()),
        ["rf"] => ("rf", String::new()),
        ["secrets"] => ("secret", String::new()),
        ["pods", "-l", selector] => ("pod", selected_by(selector)),
        ["rf", "-l", selector] => ("rf", selected_by(selector)),
        [object] => object.split_once('/').map(|(kind, name)| (kind, format!("/{name}")))?,
        _ => return None,
    };
    let (group, plural) = match kind {
        "pod" => ("api/v1", "pods"),
        "service" => ("api/v1", "services"),
        "secret" => ("api/v1", "secrets"),
        "endpointslice" => ("apis/discovery.k8s.io/v1", "endpointslices"),
        "statefulset" => ("apis/apps/v1", "statefulsets"),
        "lease" => ("apis/coordination.k8s.io/v1", "leases"),
        "rf" => ("apis/rolecall.dev/v1alpha1", "redisfailovers"),
        _ => return None,
    };
    Some(format!("/{group}/namespaces/{namespace}/{plural}{rest}"))
}

pub(crate) fn read(path: &str) -> Result<Value> {
    Ok(serde_json::from_str(&read_text(path)?)?)
}

pub(crate) fn read_text(path: &str) -> Result<String> {
    crate::expect_lab()?;
    let answer = fetch(PROXY, path)?;
    let (head, body) = answer.split_once("\r\n\r\n").context("the answer has no body")?;
    ensure!(head.split(' ').nth(1) == Some("200"), "{path}: {body}");
    Ok(body.into())
}

/// Returns the whole answer to an HTTP request.
pub(crate) fn fetch(address: SocketAddr, path: &str) -> Result<String> {
    let mut client = Client::connect(address)?;
    client.write_all(format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").as_bytes())?;
    Ok(std::io::read_to_string(client.stream)?)
}
