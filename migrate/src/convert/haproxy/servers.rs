//! Finds the Redis servers and the Sentinels, and how they are reached.

use anyhow::{Context, Result, anyhow, ensure};
use rolecall_redis::endpoint::Endpoint;

use super::address::{Address, LineOptions};
use super::check::{CheckExchange, CheckLogin, Credential};
use super::file::{ConfigFile, ConfigLine, Section};
use super::layout::Layout;
use super::report::ConversionReport;
use super::tls::ServerTls;

const MAX_SERVERS: usize = 256;
const MAX_OPTIONS: usize = 128;
/// These options ask for what the proxy does in any case.
const BUILT_IN: &str =
    "check enabled no-ssl no-backup resolvers init-addr resolve-opts default linger comment";

/// The Redis servers, or the Sentinels.
#[derive(Default)]
pub struct Pool {
    pub endpoints: Vec<Endpoint>,
    pub login: Option<CheckLogin>,
    pub tls: Option<ServerTls>,
}

#[derive(Default)]
pub struct ServerPools {
    pub redis: Pool,
    pub sentinels: Pool,
    pub group: Option<String>,
}

impl ServerPools {
    /// A server without a port gets the one that the client called, which is `listen_port`.
    pub fn read(layout: &Layout, listen_port: Option<u16>, report: &mut ConversionReport) -> Result<Self> {
        let mut servers = Self::default();
        for backend in &layout.backends {
            let lines = server_lines(layout.file, backend.section)?;
            for exchange in backend.exchanges.iter().filter(|it| it.role.is_some() || it.group.is_some()) {
                exchange.carry(report);
                if let Some(group) = &exchange.group {
                    ensure!(
                        servers.group.get_or_insert_with(|| group.clone()) == group,
                        "{}: the checks ask Sentinel about several masters; keep those about one",
                        backend.section.header.place()
                    );
                }
                let pool = if exchange.group.is_some() { &mut servers.sentinels } else { &mut servers.redis };
                pool.add_login(exchange, backend.section, report);
                for (line, address, options) in &lines {
                    pool.add((line, *address), options.clone(), exchange, listen_port, report)?;
                }
            }
        }
        ensure!(
            !servers.redis.endpoints.is_empty() || !servers.sentinels.endpoints.is_empty(),
            "the backend with the role check has no server in use; add one"
        );
        Ok(servers)
    }
}

impl Pool {
    fn add_login(&mut self, exchange: &CheckExchange, backend: &Section, report: &mut ConversionReport) {
        let Some(login) = &exchange.login else { return };
        let is_placeholder = login.password == Credential::Unknown;
        if self.login.get_or_insert_with(|| login.clone()) != login && !is_placeholder {
            report.skip(
                &backend.header,
                "this section's AUTH",
                "one login serves for all, and an earlier one differs",
            );
        }
    }

    fn add<'a>(
        &mut self,
        (line, at): (&ConfigLine, usize),
        mut options: LineOptions<'a>,
        exchange: &CheckExchange<'a>,
        listen_port: Option<u16>,
        report: &mut ConversionReport,
    ) -> Result<()> {
        if options.switch("disabled") {
            report.skip(line.carry_all(), "a disabled server", "");
            return Ok(());
        }
        let (file, mut connect) = (options.file, LineOptions::new(options.file));
        if let Some(rule) = exchange.connect {
            connect = connect.with(rule.carry(2), 2);
        }
        let parse =
            |text: &str| Address::parse(&file.expand(text)?)?.context("the proxy needs TCP; write HOST:PORT");
        let mut address = parse(line.word(at)).with_context(|| line.place())?;
        if exchange.group.is_some() {
            // Only the check goes to a Sentinel, so the check's address is the Sentinel's.
            if let Some(text) = connect.value("addr")?.or(options.value("addr")?) {
                let other = parse(&text).with_context(|| line.place())?;
                address = Address { port: other.port.or(address.port), ..other };
            }
            address.port = connect.port()?.or(options.port()?).or(address.port);
        }
        if let Some(name) = without_service_labels(&address.host) {
            let port = *address.port.get_or_insert(if exchange.group.is_some() { 26379 } else { 6379 });
            report.skip(
                line,
                "the SRV lookup",
                &format!("the addresses of {name} are used, with port {port}"),
            );
            address.host = name.into();
        }
        let port =
            address.port.or(listen_port).with_context(|| format!("{}: write HOST:PORT", line.place()))?;
        let endpoint = Endpoint::new(&address.host, &port.to_string())
            .map_err(|error| anyhow!("{}: {error}; correct the address", line.place()))?;

        let tls = ServerTls::read(&mut options, connect.switch("ssl"))?;
        if self.endpoints.is_empty() {
            self.tls = tls;
        } else if self.tls != tls {
            report.skip(line, "this server's TLS setup", "that of the first serves for all");
            self.tls = self.tls.take().map(|first| first.shared_with(tls.as_ref())).or(tls);
        }
        if !self.endpoints.contains(&endpoint) {
            self.endpoints.push(endpoint);
        }
        ensure!(self.endpoints.len() <= MAX_SERVERS, "{}: list at most {MAX_SERVERS} servers", line.place());
        for options in [&mut options, &mut connect] {
            BUILT_IN.split(' ').for_each(|name| _ = options.switch(name));
            options.has("port", &port.to_string());
            options.has("on-marked-down", "shutdown-sessions");
        }
        options.name_rest(report);
        connect.name_rest(report);
        Ok(())
    }
}

/// Returns each server's line with the index of its address, and the `default-server` options in force there.
fn server_lines<'a>(
    file: &'a ConfigFile,
    backend: &'a Section,
) -> Result<Vec<(&'a ConfigLine, usize, LineOptions<'a>)>> {
    let lineage: Vec<_> = file.lineage(backend).collect();
    let (mut defaults, mut found) = (LineOptions::new(file), Vec::new());
    for line in lineage.into_iter().rev().flat_map(|section| &section.lines) {
        let at = match line.word(0) {
            "default-server" => {
                defaults = defaults.with(line.carry(1), 1);
                ensure!(
                    defaults.count() <= MAX_OPTIONS,
                    "{}: give at most {MAX_OPTIONS} options",
                    line.place()
                );
                continue;
            }
            "server" => 2,
            // The proxy follows every address of the name, so the count is only checked.
            "server-template" => {
                let range = file.value(line, 2)?;
                let is_count = range.splitn(2, '-').all(|bound| bound.parse::<u32>().is_ok());
                ensure!(is_count, "{}: write server-template PREFIX COUNT HOST:PORT", line.place());
                3
            }
            _ => continue,
        };
        ensure!(line.words.len() > at, "{}: the server has no address; add HOST:PORT", line.place());
        ensure!(found.len() < MAX_SERVERS, "{}: list at most {MAX_SERVERS} servers", line.place());
        found.push((line.carry(at + 1), at, defaults.clone().with(line, at + 1)));
    }
    Ok(found)
}

/// Returns the `NAME` in `_redis._tcp.NAME`.
fn without_service_labels(host: &str) -> Option<&str> {
    host.strip_prefix('_')?.split_once("._tcp.").map(|(_, name)| name)
}
