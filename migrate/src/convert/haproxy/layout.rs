//! Finds the sections that make up one Redis: its backends, its Sentinels and the frontends before them.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rolecall_redis::quorum::majority;

use super::check::{self, CheckExchange, CheckedRole};
use super::file::{ConfigFile, ConfigLine, Section};

pub struct Backend<'a> {
    pub section: &'a Section,
    pub exchanges: Vec<CheckExchange<'a>>,
}

pub struct Layout<'a> {
    pub file: &'a ConfigFile,
    /// The master's backends come first, and those that only ask Sentinel are among them.
    pub backends: Vec<Backend<'a>>,
    pub frontends: Vec<&'a Section>,
    pub read_frontends: Vec<&'a Section>,
}

impl<'a> Layout<'a> {
    pub fn find(file: &'a ConfigFile, wanted: Option<&str>) -> Result<Self> {
        let mut rest = Vec::new();
        for section in enabled(file).filter(|section| ["listen", "backend"].contains(&section.kind())) {
            rest.push(Backend { section, exchanges: check::exchanges(file, section)? });
        }
        let groups = master_groups(file, &rest);
        let is_only = groups.len() == 1;
        let masters = choose(file, groups, wanted)?;
        let mut backends: Vec<_> = rest.extract_if(.., |it| it.section.is_among(&masters)).collect();
        let mut frontends = frontends_of(file, &masters);

        let addresses: Vec<_> = masters.iter().flat_map(|section| addresses_in(section)).collect();
        let shares_server =
            |it: &Backend| addresses_in(it.section).any(|address| addresses.contains(&address));
        let replicas: Vec<_> = rest
            .extract_if(.., |it| it.wants(CheckedRole::Replica) && (is_only || shares_server(it)))
            .collect();
        let mut read_frontends = frontends_of(file, &replicas.iter().map(|it| it.section).collect_vec());
        // A frontend that leads to both is for readers, unless writers have no other.
        let is_only_for_writers = |frontend: &&Section| !frontend.is_among(&read_frontends);
        if frontends.iter().any(is_only_for_writers) {
            frontends.retain(is_only_for_writers);
        }
        read_frontends.retain(|frontend| !frontend.is_among(&frontends));

        let is_consulted = |it: &Backend| {
            let count = format!("nbsrv({})", it.section.name());
            masters.iter().chain(&frontends).any(|section| section.mentions(&count))
        };
        backends.extend(replicas);
        backends
            .extend(rest.into_iter().filter(|it| it.asks_only_sentinel() && (is_only || is_consulted(it))));
        Ok(Self { file, backends, frontends, read_frontends })
    }

    pub fn sections(&self) -> Vec<&'a Section> {
        let backends = self.backends.iter().map(|backend| backend.section);
        backends.chain(self.frontends.iter().chain(&self.read_frontends).copied()).collect()
    }

    /// Marks the rules that choose a server as we do: by its role, and by a majority of the Sentinels.
    pub fn carry_routes(&self, sentinels: usize) {
        let is_ours = |name: &str| self.backends.iter().any(|backend| backend.section.name() == name);
        for section in self.sections() {
            let default = self.file.setting(section, &["default_backend"]);
            if let Some(line) = default.filter(|it| is_ours(it.word(1))) {
                line.carry(2);
            }
            for line in &section.lines {
                let is_route =
                    line.word(0) == "use-server" || (line.word(0) == "use_backend" && is_ours(line.word(1)));
                if is_route && goes_by_health(line, majority(sentinels)) {
                    line.carry_all();
                }
            }
        }
    }
}

impl Backend<'_> {
    pub fn wants(&self, role: CheckedRole) -> bool {
        self.exchanges.iter().any(|exchange| exchange.role == Some(role))
    }

    fn asks_only_sentinel(&self) -> bool {
        self.exchanges.iter().any(|it| it.group.is_some())
            && self.exchanges.iter().all(|it| it.role.is_none())
    }
}

pub fn enabled(file: &ConfigFile) -> impl Iterator<Item = &Section> {
    file.sections.iter().filter(|section| !section.has("disabled"))
}

/// Several backends are one Redis if a frontend chooses among them by their health alone.
fn master_groups<'a>(file: &'a ConfigFile, backends: &[Backend<'a>]) -> Vec<Vec<&'a Section>> {
    let masters = backends.iter().filter(|backend| backend.wants(CheckedRole::Master));
    let mut groups: Vec<_> = masters.map(|backend| vec![backend.section]).collect();
    let by_health = |frontend: &&Section| {
        ["nbsrv(", "srv_is_up("].iter().any(|it| frontend.mentions(it))
            && !["dst", "sni", "src"].iter().any(|it| frontend.mentions(it))
    };
    for frontend in enabled(file).filter(by_health) {
        let targets = targets(file, frontend);
        let leads_to = |group: &mut Vec<&Section>| group.iter().any(|it| targets.contains(&it.name()));
        let joined: Vec<_> = groups.extract_if(.., leads_to).flatten().collect();
        groups.extend(Some(joined).filter(|joined| !joined.is_empty()));
    }
    groups
}

fn choose<'a>(
    file: &'a ConfigFile,
    mut groups: Vec<Vec<&'a Section>>,
    wanted: Option<&str>,
) -> Result<Vec<&'a Section>> {
    ensure!(
        !groups.is_empty(),
        "no backend has a Redis role check, such as tcp-check expect string role:master; \
         give the file that has one"
    );
    let names = groups.iter().map(|group| group[0].name()).join(", ");
    if let Some(wanted) = wanted {
        groups.retain(|group| group.iter().chain(&frontends_of(file, group)).any(|it| it.name() == wanted));
        ensure!(!groups.is_empty(), "--section names none with a check for the master; use one of {names}");
    }
    let only = groups.into_iter().exactly_one().ok();
    only.with_context(|| {
        format!("one proxy serves one master, and it has several; give --section with one of {names}")
    })
}

fn frontends_of<'a>(file: &'a ConfigFile, backends: &[&Section]) -> Vec<&'a Section> {
    let leads_there = |frontend: &&Section| {
        frontend.is_among(backends)
            || targets(file, frontend).iter().any(|name| backends.iter().any(|it| it.name() == *name))
    };
    enabled(file).filter(|section| section.has("bind")).filter(leads_there).collect()
}

fn targets<'a>(file: &'a ConfigFile, frontend: &'a Section) -> Vec<&'a str> {
    let lines = frontend.all("use_backend").chain(file.setting(frontend, &["default_backend"]));
    lines.map(|line| line.word(1)).collect()
}

fn addresses_in(section: &Section) -> impl Iterator<Item = &str> {
    let templates = section.all("server-template").map(|line| line.word(3));
    section.all("server").map(|line| line.word(2)).chain(templates)
}

fn goes_by_health(route: &ConfigLine, majority: usize) -> bool {
    let words: Vec<_> = (2..route.words.len()).map(|index| route.word(index)).collect();
    let mut rest = &words[..];
    loop {
        rest = match rest {
            [] => return true,
            ["if" | "{" | "}", after @ ..] => after,
            [test, after @ ..] if test.starts_with("srv_is_up(") => after,
            [test, relation @ ("ge" | "gt"), count, after @ ..] if test.starts_with("nbsrv(") => {
                if count.parse() != Ok(majority - usize::from(*relation == "gt")) {
                    return false;
                }
                after
            }
            _ => return false,
        };
    }
}
