//! What the figures must be.

use super::workload::{MEBIBYTE, Sample};
use super::{Case, Contender};
use crate::figures::{Spread, Target};
use crate::peers::Peer;

pub fn all(cases: &[Case], idle: &[(Peer, Spread)]) -> Vec<Target> {
    let ours = idle.iter().filter(|(peer, _)| [Peer::Rolecall, Peer::RolecallSharing].contains(peer));
    let memory = ours.map(|(peer, memory)| Target {
        met: memory.highest() < 4.0,
        text: format!("{}: an idle connection costs {:.2} KiB (under 4)", peer.name(), memory.highest()),
    });
    cases.iter().flat_map(|case| one_to_one(case).into_iter().chain(shared(case))).chain(memory).collect()
}

fn one_to_one(case: &Case) -> Vec<Target> {
    let cpu = |to: Peer| case.ratios(Sample::PROXY_CPU, Peer::Rolecall, to);
    let better = |most| at_most(case, "CPU against the better HAProxy", &case.against_better_haproxy(), most);
    match case.workload.bytes {
        _ if !case.workload.keeps_connections => {
            let rate = case.ratios(Sample::THOUSANDS_PER_SECOND, Peer::Rolecall, Peer::Haproxy);
            vec![at_least(case, "throughput against HAProxy", &rate, 1.0)]
        }
        MEBIBYTE => vec![better(1.0), at_most(case, "CPU against default HAProxy", &cpu(Peer::Haproxy), 0.4)],
        _ => vec![better(0.9), at_most(case, "CPU against nginx", &cpu(Peer::Nginx), 1.0)],
    }
}

fn shared(case: &Case) -> Vec<Target> {
    let rate = |name: &str, to: Contender, least| {
        let ratios = case.ratios(Sample::THOUSANDS_PER_SECOND, Peer::RolecallSharing, to);
        at_least(case, &format!("shared throughput against {name}"), &ratios, least)
    };
    let (workload, twemproxy) = (case.workload, Peer::Twemproxy.into());
    if workload.pipeline > 1 {
        return vec![rate("direct", Contender::Direct, 1.0), rate("twemproxy", twemproxy, 2.0)];
    } else if workload.clients < 50 || !workload.keeps_connections {
        return Vec::new();
    }
    let redis_cpu = case.ratios(Sample::REDIS_CPU, Peer::RolecallSharing, Contender::Direct);
    vec![
        rate("HAProxy", Peer::Haproxy.into(), 1.3),
        rate("direct", Contender::Direct, 1.1),
        rate("twemproxy", twemproxy, 1.0),
        at_most(case, "shared, Redis's CPU against direct", &redis_cpu, 0.6),
    ]
}

fn at_most(case: &Case, what: &str, ratios: &Spread, most: f64) -> Target {
    let ratio = ratios.median();
    Target { met: ratio <= most, text: format!("{}: {what} is {ratio:.3} (at most {most})", case.name) }
}

fn at_least(case: &Case, what: &str, ratios: &Spread, least: f64) -> Target {
    let ratio = ratios.median();
    Target { met: ratio >= least, text: format!("{}: {what} is {ratio:.3} (at least {least})", case.name) }
}
