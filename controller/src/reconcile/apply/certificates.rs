//! Takes an instance from the certificates that it has to those in the user's Secret, step by step.
//!
//! `Tls::step_towards` gives the steps, and this module decides when the next is safe. The step in force is in the
//! internal Secret, and the members say what they have loaded, so a new leader goes on from there.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context as _, Result, anyhow, bail};
use futures::future::join_all;
use k8s_openapi::api::core::v1::Secret;
use rolecall_api::instance::volumes::has_tls;
use rolecall_api::names::Component;
use rolecall_api::resource::{Reason, TlsSpec};
use rolecall_api::stored::tls::Tls;
use rolecall_api::stored::users::Users;
use rolecall_redis::error::RedisError;
use rolecall_servers::snapshot;

use super::ApplyContext;
use crate::k8s::requests::call;

/// This is time for the proxies, which see the Secret change within milliseconds, and do not report back.
const MIN_STEP_TIME: Duration = Duration::from_secs(3);
/// A member on a dead node must not hold a renewal up. It loads the latest when it returns.
const WAIT_FOR_SILENT: Duration = Duration::from_secs(30);
/// A kubelet updates a pod's volumes within a minute or so.
const OVERDUE: Duration = Duration::from_secs(150);

#[derive(Default)]
pub struct CertificateRenewal {
    /// This holds the certificates that were last in force, and since when this leader has seen them so.
    seen: Option<(Tls, Instant)>,
}

pub struct RenewalStep {
    pub tls: Option<Tls>,
    pub is_under_way: bool,
    pub problem: Option<(Reason, String)>,
}

struct LaggingMember {
    pod: String,
    lacks_trust: bool,
    /// TLS with this member fails already, so no step can do it harm.
    is_lost: bool,
}

impl CertificateRenewal {
    /// Fails if no pod may be made.
    pub(super) async fn step(&mut self, cx: &ApplyContext<'_>, users: &Users) -> Result<RenewalStep> {
        let (key, objects, spec) = (&cx.instance.key, cx.objects, cx.instance.spec.tls.as_ref());
        let sets = objects.stateful_sets.values().filter_map(|set| set.spec.as_ref()?.template.spec.as_ref());
        let pods = objects.pods.iter().filter(|(name, _)| key.member(name).is_some());
        let modes: Vec<_> = sets.chain(pods.filter_map(|(_, pod)| pod.spec.as_ref())).map(has_tls).collect();
        let has_pods = !modes.is_empty();
        if modes.contains(&spec.is_none()) {
            let [redis, sentinel] = Component::BOTH.map(|component| key.workload(component));
            bail!(
                "spec.tls: pods with and without TLS cannot replicate, so all must stop first, and data that is not on a \
                 volume claim is then lost. Undo the change, or run: kubectl delete -n {} statefulset {redis} {sentinel}",
                key.namespace
            );
        }
        let settled = |tls| RenewalStep { tls, is_under_way: false, problem: None };
        let Some(spec) = spec else { return Ok(settled(None)) };
        let wanted = read(cx, spec).await.context("spec.tls.secretName");
        let Some(current) = users.tls.as_ref().filter(|_| has_pods) else {
            return Ok(settled(Some(wanted?)));
        };
        self.seen.take_if(|(seen, _)| seen != current);
        let waited = self.seen.get_or_insert_with(|| (current.clone(), Instant::now())).1.elapsed();
        let next = match wanted {
            Ok(wanted) => current.step_towards(&wanted),
            Err(error) => {
                let problem =
                    Some((Reason::CertificateRefused, format!("{error:#}. The earlier one stays in force")));
                return Ok(RenewalStep { problem, ..settled(Some(current.clone())) });
            }
        };
        let behind = behind(cx, users, current, waited < WAIT_FOR_SILENT).await;
        Ok(decide(current, next, &behind, waited))
    }
}

/// `waited` is how long `current` has been in force.
fn decide(current: &Tls, next: Tls, behind: &[LaggingMember], waited: Duration) -> RenewalStep {
    // A certificate that a server would not load must not hold up the one that replaces it.
    let holds_up = |it: &LaggingMember| {
        if next.chain == current.chain { !next.takes_all_of(current) } else { it.lacks_trust }
    };
    let may_go_on = !behind.iter().filter(|it| !it.is_lost).any(holds_up) && waited >= MIN_STEP_TIME;
    let overdue =
        |it: &LaggingMember| format!("{} has not loaded the certificates in force; its log says why", it.pod);
    RenewalStep {
        is_under_way: waited < OVERDUE && (next != *current || !behind.is_empty()),
        tls: Some(if may_go_on { next } else { current.clone() }),
        problem: behind
            .first()
            .filter(|_| waited > OVERDUE)
            .map(|it| (Reason::CertificateNotLoaded, overdue(it))),
    }
}

async fn read(cx: &ApplyContext<'_>, spec: &TlsSpec) -> Result<Tls> {
    let (key, name) = (&cx.instance.key, &spec.secret_name);
    let secret = call(cx.api::<Secret>().get_opt(name)).await?;
    let entries =
        secret.ok_or_else(|| anyhow!("there is no Secret {name}; create it"))?.data.unwrap_or_default();
    let entry = |key: &str| entries.get(key).map(|bytes| &bytes.0[..]);
    Tls::check(entry, key.certificate_name(), spec.require_client_certificates, SystemTime::now())
        .with_context(|| format!("in the Secret {name}"))
}

/// Returns the members that have yet to load these certificates. One that is not running starts with the latest.
async fn behind(cx: &ApplyContext<'_>, users: &Users, tls: &Tls, counts_silent: bool) -> Vec<LaggingMember> {
    let key = &cx.instance.key;
    let (Some(membership), Ok(certificate)) = (cx.objects.membership(key), tls.certificate()) else {
        return Vec::new();
    };
    let mut asks = Vec::new();
    for component in Component::BOTH {
        for (ordinal, address) in membership.addresses(component).into_iter().enumerate() {
            let own = certificate.own();
            asks.push(async move {
                let seen = snapshot::ask_tls(address, component, users).await;
                let (trusts, shows) = match &seen {
                    Ok(Some((shown, note))) => (
                        note.contains(&tls.trust_note()),
                        shown == own && (!tls.checks_clients || note.contains(&tls.chain_note())),
                    ),
                    Ok(None) => (false, false),
                    Err(RedisError::Refused) => (true, true),
                    Err(_) => (!counts_silent, !counts_silent),
                };
                (!trusts || !shows).then(|| LaggingMember {
                    pod: key.pod(component, ordinal),
                    lacks_trust: !trusts,
                    is_lost: seen == Ok(None),
                })
            });
        }
    }
    join_all(asks).await.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tls(chain: &str, roots: &[&str]) -> Tls {
        let roots = roots.iter().map(|root| format!("{root}-----END CERTIFICATE-----\n")).collect();
        Tls { chain: chain.into(), roots, ..Tls::default() }
    }

    fn member(lacks_trust: bool, is_lost: bool) -> LaggingMember {
        LaggingMember { pod: "rfr-cache-1".into(), lacks_trust, is_lost }
    }

    #[test]
    fn a_step_waits_only_for_members_that_it_would_cut_off() {
        let current = tls("old", &["a", "b"]);
        let steps = [tls("old", &["a", "b", "c"]), tls("new", &["a", "b"]), tls("old", &["a"])];
        let taken = |behind: &[LaggingMember], waited| {
            steps.each_ref().map(|next| decide(&current, next.clone(), behind, waited).tls.unwrap() == *next)
        };
        assert_eq!(taken(&[], MIN_STEP_TIME / 2), [false; 3]);
        assert_eq!(taken(&[], MIN_STEP_TIME), [true; 3]);
        assert_eq!(taken(&[member(false, false)], MIN_STEP_TIME), [true, true, false]);
        assert_eq!(taken(&[member(true, false)], 2 * OVERDUE), [true, false, false]);
        assert_eq!(taken(&[member(true, true)], MIN_STEP_TIME), [true; 3]);
    }

    #[test]
    fn a_member_that_stays_behind_is_named_once_it_is_overdue() {
        let current = tls("old", &["a"]);
        let step = |behind: &[LaggingMember], waited| decide(&current, current.clone(), behind, waited);
        let early = step(&[member(false, false)], OVERDUE / 2);
        assert!(early.is_under_way && early.problem.is_none());
        let late = step(&[member(false, false)], 2 * OVERDUE);
        let (reason, message) = late.problem.unwrap();
        assert!(
            !late.is_under_way
                && reason == Reason::CertificateNotLoaded
                && message.starts_with("rfr-cache-1 ")
        );
        assert!(step(&[], 2 * OVERDUE).problem.is_none());
    }
}
