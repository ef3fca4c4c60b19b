//! One release with ever more instances. Two are real, and the rest are stand-ins, a tenth of them hung.

mod mirror;
mod stand_ins;

use std::num::NonZeroUsize;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rolecall_lab::{Instance, Namespace, lab, proxy_process, socket_address};
use rolecall_sandbox::{Client, WAIT_TIMEOUT, Writer, poll, wait_for};
use rolecall_testkit::usage;
use serde_json::json;
use stand_ins::StandIns;

use crate::figures::{Spread, Target, print_table};

const REAL: usize = 2;
const MAX_CLIENTS: usize = 500;
const MAX_ROLLOUTS: usize = 5;
/// The work that a change causes is over after this long.
const SETTLE: Duration = Duration::from_secs(20);
const IDLE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Flags {
    /// Rising numbers of instances
    #[arg(long, default_value = "20,200", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(10..=300))]
    sizes: Vec<u16>,
    /// Failovers at each size
    #[arg(long, default_value = "5")]
    rounds: NonZeroUsize,
}

/// The figures of the proxy pod that uses the most.
struct Figures {
    size: usize,
    mebibytes: f64,
    cores: f64,
    api_writes: usize,
    api_reads: usize,
    failover: Spread,
    /// The rest of a failover's time is Sentinel's.
    after_promotion: Spread,
}

pub fn run(flags: &Flags) -> Result<Vec<Target>> {
    let namespace = Namespace::new("fleet")?;
    namespace.install(
        "cache",
        &json!({"proxy": {"maxClients": MAX_CLIENTS}, "rollouts": {"max": MAX_ROLLOUTS}}),
    )?;
    let healthy = namespace.instance("cache");
    healthy.wait_until_ready()?;
    let mut all = vec![measure(&healthy, 1, flags)?];
    let model = namespace.add_instance("model", stand_ins::spec())?;
    model.wait_until_ready()?;
    let (mut stand_ins, mut targets) = (StandIns::like(&model)?, vec![flood(&model, &healthy)?]);
    for size in flags.sizes.iter().map(|size| usize::from(*size)) {
        stand_ins.grow_to(size - REAL)?;
        stand_ins.hang(size / 10);
        all.push(measure(&healthy, size, flags)?);
        let (started, most) = (Instant::now(), stand_ins.roll()?);
        let text = format!(
            "a change to all {size} rolls {MAX_ROLLOUTS} at a time at most: {most}, over {:.0?}",
            started.elapsed()
        );
        eprintln!("{text}");
        targets.push(Target { met: (1..=MAX_ROLLOUTS).contains(&most), text });
    }
    targets.push(replace_a_proxy(&namespace, &stand_ins)?);
    let header = [
        "Instances",
        "Memory, MiB",
        "Idle CPU, cores",
        "API writes when idle",
        "Reads",
        "Failover, s",
        "Of it after the promotion, ms",
    ];
    print_table("A fleet", &header, all.iter().map(Figures::row));
    targets.extend(judge(&all));
    let lapses = namespace.proxy_logs()?.matches("leading=false").count();
    targets.push(Target {
        met: lapses == 0,
        text: format!("the leader keeps its lease; it lost it {lapses} times"),
    });
    // Clearing the namespace takes minutes, and the verdicts would wait for it.
    targets.iter().for_each(|target| eprintln!("{target}"));
    Ok(targets)
}

fn judge(all: &[Figures]) -> Vec<Target> {
    let (alone, largest) = (&all[0], &all[all.len() - 1]);
    let grows_no_faster = |pair: &[Figures]| {
        let growth = pair[1].size as f64 / pair[0].size as f64;
        pair[1].mebibytes <= growth * pair[0].mebibytes && pair[1].cores <= growth * pair[0].cores
    };
    let is_as_quick = |it: &Figures| it.after_promotion.median() <= alone.after_promotion.median() + 100.0;
    let targets = [
        (alone.mebibytes < 25.0, "one instance takes under 25 MiB"),
        (
            largest.mebibytes < 150.0 && largest.cores < 0.25,
            "the largest takes under 150 MiB and a quarter of a core",
        ),
        (all.windows(2).all(grows_no_faster), "cost grows no faster than the count"),
        (all.iter().all(|it| it.api_writes == 0), "nothing is written when idle"),
        (
            largest.api_reads <= largest.size,
            "the largest reads at most once for each instance in 30 idle seconds",
        ),
        (all.iter().all(is_as_quick), "clients follow a promotion as quickly as alone, to within 100 ms"),
        (
            all.iter().all(|it| it.failover.median() <= alone.failover.median() + 0.3),
            "a failover is as quick as alone, to within three of Sentinel's ticks of 100 ms",
        ),
        (all.iter().all(|it| it.failover.highest() < 10.0), "none takes more than down-after and 5 s"),
    ];
    targets.into_iter().map(|(met, text)| Target { met, text: text.into() }).collect()
}

impl Figures {
    fn row(&self) -> Vec<String> {
        let Self { size, mebibytes, cores, api_writes, api_reads, failover, after_promotion } = self;
        let use_of_it =
            [size.to_string(), format!("{mebibytes:.0}"), format!("{cores:.3}"), api_writes.to_string()];
        use_of_it
            .into_iter()
            .chain([api_reads.to_string(), failover.show(1), after_promotion.show(0)])
            .collect()
    }
}

fn measure(healthy: &Instance<'_>, size: usize, flags: &Flags) -> Result<Figures> {
    let (namespace, id) =
        (healthy.namespace, |pod| Ok(proxy_process(pod)?.as_raw_nonzero().get().unsigned_abs()));
    let proxies = namespace.proxies("cache")?;
    let ids = proxies.iter().map(id).collect::<Result<Vec<_>>>()?;
    let times = || ids.iter().map(|id| usage::cpu_time(*id)).collect::<Result<Vec<_>>>();
    let count = |kind| lab(&format!("{kind} {}", namespace.name)).map(|log| log.lines().count());
    sleep(SETTLE);
    let (writes_before, reads_before, before) = (count("writes")?, count("reads")?, times()?);
    sleep(IDLE);
    let spent =
        Spread::from_iter(times()?.iter().zip(before).map(|(after, before)| (*after - before).as_secs_f64()));
    let memory = ids.iter().map(|id| Ok(usage::resident_bytes(*id)? as f64)).collect::<Result<Spread>>()?;
    let (api_writes, api_reads) = (count("writes")? - writes_before, count("reads")? - reads_before);
    let rounds = (0..flags.rounds.get()).map(|_| fail_over(healthy)).collect::<Result<Vec<_>>>()?;
    let figures = Figures {
        size,
        mebibytes: memory.highest() / f64::from(1 << 20),
        cores: spent.highest() / IDLE.as_secs_f64(),
        api_writes,
        api_reads,
        failover: rounds.iter().map(|(whole, _)| whole.as_secs_f64()).collect(),
        after_promotion: rounds.iter().map(|(_, ours)| 1000.0 * ours.as_secs_f64()).collect(),
    };
    eprintln!("{}", figures.row().join(" | "));
    // The kubelet waits twice as long each time before it restarts a container, but not in a new pod.
    for ordinal in 0..3 {
        namespace.delete_pods(&healthy.pod(ordinal))?;
        healthy.wait_until_ready()?;
    }
    Ok(figures)
}

/// Kills the master. Returns the time to the next write, from the kill and from the promotion.
fn fail_over(instance: &Instance<'_>) -> Result<(Duration, Duration)> {
    let master = instance.master()?;
    let (kill, others) = (instance.killer(master)?, (0..3).filter(|ordinal| *ordinal != master));
    let replicas =
        others.map(|it| instance.connector(&format!("rfr{it}"), WAIT_TIMEOUT)).collect::<Result<Vec<_>>>()?;
    let writer =
        Writer::start("ledger", Duration::from_millis(10), instance.connector("rfrm", WAIT_TIMEOUT)?);
    wait_for("a write", || writer.so_far().acknowledged().next().map(drop))?;
    kill()?;
    let killed_at = Instant::now();
    let is_promoted = || {
        replicas
            .iter()
            .any(|it| it().and_then(|mut it| it.run(&["ROLE"])).is_ok_and(|it| it.starts_with("master")))
    };
    let promoted_at = wait_for("the promotion", || is_promoted().then(Instant::now))?;
    let resumed = || {
        writer.so_far().acknowledged().map(|it| it.ended).find(|it| *it > killed_at + Duration::from_secs(1))
    };
    let resumed_at = wait_for("writes to resume", resumed)?;
    rolecall_lab::eventually("the status", || {
        instance.master().ok().filter(|it| *it != master).context("stale")
    })?;
    instance.wait_until_ready()?;
    Ok((resumed_at - killed_at, resumed_at.saturating_duration_since(promoted_at)))
}

/// Every Service must then change its endpoints. The leader stays, so that a lost lease means trouble.
fn replace_a_proxy(namespace: &Namespace, stand_ins: &StandIns<'_>) -> Result<Target> {
    let leader = namespace.field("lease/cache-rolecall", "/spec/holderIdentity")?;
    let proxies = namespace.proxies("cache")?;
    let mut names = proxies.iter().filter_map(|pod| pod["metadata"]["name"].as_str());
    let pod = names.find(|name| *name != leader).context("no second proxy")?;
    let listings = || {
        // No proxy has quorum for a hung instance, so its Services keep the last proxy that had.
        let others: String = stand_ins.hung().map(|name| format!(",rolecall.dev/name!={name}")).collect();
        let slices = format!("endpointslices -l endpointslice.kubernetes.io/managed-by=rolecall.dev{others}");
        anyhow::Ok(
            namespace
                .kubectl(&format!("get {slices} -o jsonpath={{..targetRef.name}}"))?
                .matches(pod)
                .count(),
        )
    };
    let (count, started) = (listings()?, Instant::now());
    namespace.kubectl(&format!("delete pod {pod} --wait=false"))?;
    let is_gone = || listings().ok().filter(|left| *left == 0);
    let met = poll("the endpoints", Duration::from_secs(120), Duration::from_secs(3), is_gone).is_ok();
    let text = format!(
        "a deleted proxy leaves the {count} Services of the instances that answer: {:.0?}",
        started.elapsed()
    );
    Ok(Target { met, text })
}

/// Opens connections to one instance until a proxy refuses, and then to another.
fn flood(greedy: &Instance<'_>, other: &Instance<'_>) -> Result<Target> {
    let proxy = greedy.namespace.proxies("cache")?.first().context("no proxy")?["status"]["podIP"].clone();
    let fill = |instance: &Instance<'_>| {
        let (address, password) =
            (socket_address(&proxy, &instance.status()?["proxyPort"])?, instance.password()?);
        let connect = |_| {
            let mut client =
                Client::connect(address).ok()?.log_in(password.as_deref().map(str::as_bytes)).ok()?;
            client.run(&["PING"]).ok().map(|_| client)
        };
        anyhow::Ok((0..=MAX_CLIENTS).map_while(connect).collect::<Vec<_>>())
    };
    let clients = [fill(greedy)?, fill(other)?];
    let [taken, left] = clients.map(|it| it.len());
    let text = format!(
        "a flood of one instance took {taken} of {MAX_CLIENTS} connections, and another still got {left}"
    );
    Ok(Target { met: taken > 0 && left > 0, text })
}
