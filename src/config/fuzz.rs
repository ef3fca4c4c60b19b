//! Checks that the proxy accepts whatever `convert` makes of a damaged HAProxy configuration.

use std::path::Path;

use proptest::prelude::*;
use proptest::sample::select;
use rolecall_migrate::convert::{ConvertOptions, convert};
use rolecall_testkit::property::{check, damage};

use super::{file, handshake_policy, need_servers, threads, without_login};
use crate::flags::ProxyFlags;

/// Each input comes with the section to ask for.
const INPUTS: [(&str, Option<&str>); 4] = [
    (include_str!("../../tests/loopback/inputs/haproxy.cfg"), None),
    (include_str!("../../tests/loopback/inputs/redis-ha.cfg"), None),
    (include_str!("../../tests/loopback/inputs/several.cfg"), Some("sessions")),
    (include_str!("../../tests/loopback/inputs/several.cfg"), Some("queue")),
];
#[rustfmt::skip]
const TOKENS: &[&str] = &[
    " ", "\n", "\r", "\"", "'", "\\", "#", "$", "${", "}", "\\x00", "\\xff", "\\r\\n", "\x7f", "\x1b", "é", "\u{a0}", ":", "@",
    "[::]", " ssl ", " disabled ", " from plain ", "\"${A-b}\"", "defaults\n", "backend b\n", " setenv A \"$A$A\"\n",
    " tcp-check connect port 26379 ssl\n", " tcp-check send *2\\r\\n$4\\r\\nAUTH\\r\\n$1\\r\\nx\\r\\n\n",
    " tcp-check send SENTINEL\\ master\\ m\\r\\n\n", " timeout client-hs 1s\n", " server s _r._tcp.name\n",
];

#[test]
fn a_haproxy_cfg_gives_an_error_or_a_file_that_the_proxy_takes() {
    let damaged = (select(&INPUTS), damage(TOKENS)).prop_map(|((input, section), damage)| {
        (String::from_utf8_lossy(&damage.apply(input.as_bytes())).into_owned(), section)
    });
    check(1500, (damaged, any::<bool>()), |((text, section), has_password_file)| {
        let password_file = has_password_file.then(|| "/etc/redis.pw".into());
        let options =
            ConvertOptions { section: section.map(Into::into), password_file, ..ConvertOptions::default() };
        let toml = match convert(&text, &options) {
            Ok(conversion) => conversion.text,
            Err(error) => {
                let message = format!("{error:#}");
                let has_advice = message.contains("; ") || message.contains("write ");
                return assert!(has_advice || message.contains("line "), "{message}");
            }
        };
        // These are all the checks that need neither files nor DNS.
        let mut flags = ProxyFlags { serving: Default::default(), backends: Default::default() };
        file::apply(&mut flags, &toml, Path::new("")).unwrap();
        need_servers(&without_login(&flags.backends).unwrap()).unwrap();
        handshake_policy(flags.serving.tls.handshake_timeout, flags.serving.login_timeout).unwrap();
        threads(flags.serving.threads).unwrap();
    });
}
