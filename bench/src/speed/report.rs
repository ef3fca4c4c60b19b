//! The tables: each figure for every contender, then the summary that the docs show.

use super::workload::Sample;
use super::{Case, Contender, Figure};
use crate::figures::{Spread, print_table};
use crate::peers::Peer;

pub fn print(cases: &[Case], idle: &[(Peer, Spread)]) {
    let table = |title: &str, unit: &'static str, figure: Figure, base: Contender| {
        let others = || Peer::ALL.into_iter().filter(|peer| base != (*peer).into());
        let header: Vec<_> = ["Workload", unit].into_iter().chain(others().map(Peer::name)).collect();
        let row = |case: &Case| {
            let ratios = others().map(|peer| case.ratios(figure, peer, base).show(2));
            let absolute = format!("{:.2}", Spread::from_iter(case.figures(figure, base)).median());
            [case.name.clone(), absolute].into_iter().chain(ratios).collect()
        };
        print_table(title, &header, cases.iter().map(row));
    };
    let direct = Contender::Direct;
    table("Proxy CPU per request, against HAProxy", "HAProxy, µs", Sample::PROXY_CPU, Peer::Haproxy.into());
    table("Redis CPU per request, against no proxy", "Direct, µs", Sample::REDIS_CPU, direct);
    table("Throughput, against no proxy", "Direct, 1000/s", Sample::THOUSANDS_PER_SECOND, direct);
    table("Median latency, against no proxy", "Direct, ms", Sample::P50, direct);
    table("99th percentile latency, against no proxy", "Direct, ms", Sample::P99, direct);
    print_scraped(cases);
    let row = |(peer, memory): &(Peer, Spread)| vec![peer.name().into(), memory.show(2)];
    print_table("Memory per idle connection", &["Proxy", "KiB"], idle.iter().map(row));
    print_summary(cases);
}

fn print_scraped(cases: &[Case]) {
    let modes = [Peer::Rolecall, Peer::RolecallSharing];
    let row = |case: &Case| {
        let ratios = modes.map(|mode| case.ratios(Sample::P99, Contender::Scraped(mode), mode).show(2));
        [case.name.clone()].into_iter().chain(ratios).collect()
    };
    print_table(
        "99th percentile latency while metrics are scraped, against without",
        &["Workload", modes[0].name(), modes[1].name()],
        cases.iter().filter(|case| case.workload.is_also_scraped).map(row),
    );
}

fn print_summary(cases: &[Case]) {
    let header = [
        "Workload",
        "Direct, 1000/s",
        "One-to-one CPU: better HAProxy",
        "nginx",
        "Shared throughput: direct",
        "HAProxy",
        "twemproxy",
        "Shared, Redis's CPU: direct",
    ];
    let row = |case: &Case| {
        let shared = |to: Contender| case.ratios(Sample::THOUSANDS_PER_SECOND, Peer::RolecallSharing, to);
        let ratios = [
            case.against_better_haproxy(),
            case.ratios(Sample::PROXY_CPU, Peer::Rolecall, Peer::Nginx),
            shared(Contender::Direct),
            shared(Peer::Haproxy.into()),
            shared(Peer::Twemproxy.into()),
            case.ratios(Sample::REDIS_CPU, Peer::RolecallSharing, Contender::Direct),
        ];
        let direct = Spread::from_iter(case.figures(Sample::THOUSANDS_PER_SECOND, Contender::Direct));
        let first = [case.name.clone(), format!("{:.1}", direct.median())];
        first.into_iter().chain(ratios.iter().map(|ratio| ratio.show(2))).collect()
    };
    print_table("Summary", &header, cases.iter().map(row));
}
