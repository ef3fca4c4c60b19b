//! Leader election. Losing the lease ends the leader's loops, and nothing else.
//!
//! Expiry is judged by how long the Lease has stayed unchanged on our own clock, never by its
//! timestamps, so clocks need not agree.
//!
//! The election is written by hand for that reason, and so that each call has a deadline.

use std::time::Duration;

use anyhow::{Result, anyhow};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, ObjectMeta, PostParams};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::info;

use super::Context;
use crate::k8s::requests::call;
use crate::k8s::supervise::ErrorLog;

const DURATION_SECONDS: u8 = 10;
/// A leader that cannot renew stops well before another may start.
const LEAD_FOR: Duration = Duration::from_secs(7);
const INTERVAL: Duration = Duration::from_secs(2);
/// A controller whose thread has not run for this long lets the lease expire.
const STUCK_AFTER: Duration = Duration::from_secs(30);

struct LeaseCandidate<'a> {
    api: Api<Lease>,
    name: &'a str,
    me: &'a str,
    /// This holds the version that was last read, and since when it has been the same.
    unchanged: Option<(Option<String>, Instant)>,
}

pub async fn hold(context: &Context, api: Api<Lease>) {
    let (name, me) = (&context.options.release, &context.options.pod.name);
    let candidate = LeaseCandidate { api, name, me, unchanged: None };
    let stalled_for = || context.alive_at.borrow().elapsed();
    campaign(candidate, &context.leading, context.publisher.stopping.subscribe(), stalled_for).await;
}

async fn campaign(
    mut candidate: LeaseCandidate<'_>,
    is_leading: &watch::Sender<bool>,
    mut stopping: watch::Receiver<bool>,
    stalled_for: impl Fn() -> Duration,
) {
    let (mut errors, mut until) = (ErrorLog::default(), None);
    let set_leading = |leading| {
        if is_leading.send_if_modified(|was| std::mem::replace(was, leading) != leading) {
            info!(leading, "the lease changed hands");
        }
    };
    while !*stopping.borrow() {
        let (started, expires) = (Instant::now(), until);
        let round = async {
            let attempt = if stalled_for() > STUCK_AFTER {
                Err(anyhow!("the controller's thread has not run for {STUCK_AFTER:?}; give the pod more CPU"))
            } else {
                candidate.try_to_lead().await
            };
            if let Some(leads) = errors.about("renew or take the lease", attempt).await {
                until = leads.then_some(started + LEAD_FOR);
                set_leading(leads);
            }
            let _ = timeout(INTERVAL, stopping.changed()).await;
        };
        tokio::select! {
            () = round => {}
            () = sleep_until(expires.unwrap_or(started)), if expires.is_some() => {
                until.take_if(|until| *until <= Instant::now());
                set_leading(until.is_some());
            }
        }
    }
    set_leading(false);
    errors.about("give up the lease", candidate.resign().await).await;
}

impl LeaseCandidate<'_> {
    async fn try_to_lead(&mut self) -> Result<bool> {
        let Some(mut lease) = call(self.api.get_opt(self.name)).await? else {
            let metadata = ObjectMeta { name: Some(self.name.into()), ..ObjectMeta::default() };
            let lease = Lease { metadata, spec: Some(self.renewed(LeaseSpec::default())) };
            return call(self.api.create(&PostParams::default(), &lease)).await.map(|_| true);
        };
        let version = &lease.metadata.resource_version;
        self.unchanged.take_if(|(seen, _)| seen != version);
        let (_, since) = self.unchanged.get_or_insert_with(|| (version.clone(), Instant::now()));
        let spec = lease.spec.take().unwrap_or_default();
        let is_anothers = spec.holder_identity.as_deref().is_some_and(|holder| holder != self.me);
        if is_anothers && since.elapsed() < Duration::from_secs(DURATION_SECONDS.into()) {
            return Ok(false);
        }
        lease.spec = Some(self.renewed(spec));
        call(self.api.replace(self.name, &PostParams::default(), &lease)).await.map(|_| true)
    }

    fn renewed(&self, mut spec: LeaseSpec) -> LeaseSpec {
        let now = Some(MicroTime(Timestamp::now()));
        if spec.holder_identity.replace(self.me.into()).as_deref() != Some(self.me) {
            spec.acquire_time = now.clone();
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        LeaseSpec { renew_time: now, lease_duration_seconds: Some(DURATION_SECONDS.into()), ..spec }
    }

    async fn resign(&self) -> Result<()> {
        let mut lease = call(self.api.get(self.name)).await?;
        if lease.spec.get_or_insert_default().holder_identity.take_if(|holder| holder == self.me).is_some() {
            call(self.api.replace(self.name, &PostParams::default(), &lease)).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::Relaxed;
    use std::sync::{Arc, Mutex};

    use http::{Method, Request, Response};
    use kube::Client;
    use kube::client::Body;
    use serde_json::{Value, json};
    use tokio::time::sleep;

    use super::*;

    /// The API server's copy, which takes a write only from one who has read the last.
    type Stored = Arc<Mutex<Option<Value>>>;

    fn answer(stored: &Stored, method: &Method, body: &[u8]) -> (u16, Value) {
        let refusal = |code: u16, reason| (code, json!({"code": code, "reason": reason}));
        let mut stored = stored.lock().unwrap();
        if method == Method::GET {
            return stored.clone().map_or(refusal(404, "NotFound"), |lease| (200, lease));
        }
        let mut lease: Value = serde_json::from_slice(body).unwrap();
        let version = |lease: &Value| lease["metadata"]["resourceVersion"].as_str().map(str::to_owned);
        if stored.as_ref().and_then(version) != version(&lease) {
            return refusal(409, "Conflict");
        }
        lease["metadata"]["resourceVersion"] = (version(&lease).unwrap_or_default() + "1").into();
        (200, stored.insert(lease).clone())
    }

    #[derive(Default)]
    struct Proxy {
        leading: watch::Sender<bool>,
        stopping: watch::Sender<bool>,
        is_cut_off: Arc<AtomicBool>,
        is_stuck: AtomicBool,
    }

    impl Proxy {
        async fn run(&self, me: &str, stored: Stored) {
            let is_cut_off = self.is_cut_off.clone();
            let server = tower::service_fn(move |request: Request<Body>| {
                let (stored, is_cut_off) = (stored.clone(), is_cut_off.load(Relaxed));
                async move {
                    if is_cut_off {
                        std::future::pending::<()>().await;
                    }
                    let (head, body) = request.into_parts();
                    let (code, body) = answer(&stored, &head.method, &body.collect_bytes().await.unwrap());
                    let body = Body::from(body.to_string().into_bytes());
                    Ok::<_, Infallible>(Response::builder().status(code).body(body).unwrap())
                }
            });
            let api = Api::default_namespaced(Client::new(server, "default"));
            let stalled_for = || if self.is_stuck.load(Relaxed) { 2 * STUCK_AFTER } else { Duration::ZERO };
            let candidate = LeaseCandidate { api, name: "cache", me, unchanged: None };
            campaign(candidate, &self.leading, self.stopping.subscribe(), stalled_for).await;
        }

        async fn leads(&self, leading: bool) {
            self.leading.subscribe().wait_for(|it| *it == leading).await.unwrap();
        }
    }

    /// Seconds from the holder's mishap until it stops leading, and until the other starts.
    async fn handover(mishap: impl Fn(&Proxy)) -> (u64, u64) {
        let (stored, first, second) = (Stored::default(), Proxy::default(), Proxy::default());
        let proxies = async {
            tokio::join!(first.run("first", stored.clone()), async {
                first.leads(true).await;
                sleep(INTERVAL / 2).await;
                second.run("second", stored.clone()).await;
            })
        };
        let story = async {
            first.leads(true).await;
            let change = async {
                tokio::select! { () = first.leads(false) => {} () = second.leads(true) => {} }
            };
            timeout(30 * INTERVAL + INTERVAL / 4, change).await.expect_err("a sound holder keeps it");
            mishap(&first);
            let started = Instant::now();
            let seconds_until = async |proxy: &Proxy, leading| {
                proxy.leads(leading).await;
                started.elapsed().as_secs()
            };
            tokio::join!(seconds_until(&first, false), seconds_until(&second, true))
        };
        tokio::select! {
            _ = proxies => panic!("both have ended"),
            seconds = timeout(100 * INTERVAL, story) => seconds.expect("the lease did not move"),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_holder_that_is_stuck_or_cut_off_stops_well_before_the_next_starts() {
        assert_eq!(handover(|holder| holder.is_stuck.store(true, Relaxed)).await, (6, 10));
        assert_eq!(handover(|holder| holder.is_cut_off.store(true, Relaxed)).await, (6, 10));
    }

    #[tokio::test(start_paused = true)]
    async fn a_holder_that_stops_hands_over_without_the_wait() {
        assert_eq!(handover(|holder| holder.stopping.send_modify(|it| *it = true)).await, (0, 0));
    }
}
