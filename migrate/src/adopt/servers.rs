//! Inspects and fences the servers in the old operator's Redis pods.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::ResourceExt;
use kube::api::ListParams;
use rolecall_api::json::text_of;
use rolecall_api::names::{Component, INSTANCE_LABEL};
use rolecall_controller::k8s::requests::call;
use rolecall_controller::plan::pod_state::{self, has_run, is_terminating};
use rolecall_redis::client::AdminClient;
use rolecall_redis::info::Role;
use rolecall_redis::login::{Login, Password};
use rolecall_redis::reply::field;
use rolecall_servers::write_probes::{FENCE, SET_PROBE};
use serde_json::Value;

use super::Adoption;
use super::plan::LiveInstance;

/// Our defaults for these settings differ, and people change them by hand.
const KEPT_SETTINGS: [&str; 2] = ["maxmemory", "maxmemory-policy"];

impl Adoption<'_> {
    pub(super) async fn snapshot(&self, spec: &Value) -> Result<LiveInstance> {
        let (master, replicas) = self.old_pods(spec).await?;
        let (mut client, mut settings) = (self.connect(&master, spec).await?, Vec::new());
        for key in KEPT_SETTINGS {
            let value = field(&client.ask(&["CONFIG", "GET", key]).await?, key).map(Into::into);
            settings.push((key, value.with_context(|| format!("the master does not know {key}"))?));
        }
        let version = client.server_info(&["default"]).await?.version;
        let number: Vec<u32> = version.split([' ', '.']).filter_map(|part| part.parse().ok()).collect();
        ensure!(number[..] >= [6, 2][..], "it runs {version}; upgrade it to 6.2 or later first");

        let set = call(self.cluster.api::<StatefulSet>().get(&self.key.workload(Component::Redis))).await?;
        let set = set.spec.unwrap_or_default();
        let count = i64::from(set.replicas.unwrap_or(1));
        ensure!(
            replicas.len() as i64 + 1 == count,
            "some of its pods are missing; wait until all {count} run"
        );
        let sentinels =
            call(self.cluster.api::<Deployment>().get(&self.key.workload(Component::Sentinel))).await?;
        let sentinel = Pod { spec: sentinels.spec.and_then(|spec| spec.template.spec), ..Pod::default() };
        let image = |pod: &Pod, component: Component| {
            let image = pod_state::server(pod, component).and_then(|container| container.image.clone());
            image.with_context(|| {
                format!("it has no container named {}, so it is not that operator's", component.name())
            })
        };
        Ok(LiveInstance {
            master_address: address(&master)?,
            redis_image: image(&master, Component::Redis)?,
            sentinel_image: image(&sentinel, Component::Sentinel)?,
            claim: set.volume_claim_templates.into_iter().flatten().find_map(|claim| claim.metadata.name),
            replicas: count,
            settings,
        })
    }

    /// Returns the master's pod and the others. Every server must answer, since one that does not may be the true
    /// master.
    pub(super) async fn old_pods(&self, spec: &Value) -> Result<(Pod, Vec<Pod>)> {
        let (mut masters, mut replicas) = (Vec::new(), Vec::new());
        let pods = self.foreign_pods(Component::Redis).await?;
        for pod in pods.into_iter().filter(|pod| !is_terminating(pod)) {
            let info = self.connect(&pod, spec).await?.server_info(&["default"]).await?;
            if info.role == Role::Master && !info.loading { &mut masters } else { &mut replicas }.push(pod);
        }
        match (masters.pop(), masters.pop()) {
            (Some(master), None) => Ok((master, replicas)),
            (Some(one), Some(other)) => bail!(
                "{} and {} both say that they are master; wait, or demote one",
                one.name_any(),
                other.name_any()
            ),
            (None, _) => bail!(
                "none of the old pods is master. Promote one; or if the adoption has begun, promote one of ours as rolecall status says, and run this again"
            ),
        }
    }

    /// The old Sentinels remember a replaced replica by its address, which our pod may have been given again.
    pub(super) async fn reset_old_sentinels(&self) -> Result<()> {
        let pods = self.foreign_pods(Component::Sentinel).await?;
        let running = pods.iter().filter(|pod| has_run(pod, Component::Sentinel) && !is_terminating(pod));
        for name in running.map(ResourceExt::name_any) {
            let mut client = self.cluster.redis(&name, Component::Sentinel.member_port(), None).await?;
            client.ask(&["SENTINEL", "RESET", "*"]).await.with_context(|| format!("cannot reset {name}"))?;
        }
        Ok(())
    }

    /// The old Sentinels may have promoted this pod, while a person promoted one of ours.
    pub(super) async fn expect_no_writes(&self, pod: &Pod, spec: &Value) -> Result<()> {
        let Ok(mut client) = self.connect(pod, spec).await else { return Ok(()) };
        ensure!(
            client.ask(&SET_PROBE).await.is_err(),
            "{0} is a master that takes writes, and may have some that ours lacks. Save what you need, delete {0}, and run this again",
            pod.name_any()
        );
        Ok(())
    }

    pub(super) async fn foreign_pods(&self, component: Component) -> Result<Vec<Pod>> {
        let labels =
            self.key.selector(component).iter().map(|(key, value)| format!("{key}={value}")).join(",");
        let selector = format!("{labels},!{INSTANCE_LABEL}");
        Ok(call(self.cluster.api().list(&ListParams::default().labels(&selector))).await?.items)
    }

    pub(super) async fn connect(&self, pod: &Pod, spec: &Value) -> Result<AdminClient> {
        let mut login = None;
        if let Some(name) = spec["auth"]["secretPath"].as_str().filter(|name| !name.is_empty()) {
            let data = call(self.cluster.api::<Secret>().get(name)).await?.data;
            let key = rolecall_api::resource::password_key(text_of(&spec["auth"]["secretKey"]));
            let password = data.and_then(|mut it| it.remove(key));
            let password =
                password.with_context(|| format!("the Secret {name} lacks the key {key}; restore it"))?;
            login = Some(Login { username: None, password: Password::new(&password.0[..]) });
        }
        self.cluster.redis(&pod.name_any(), port(spec), login.as_ref()).await
    }
}

/// Makes the master acknowledge no more writes, and closes its clients so that they come back to the proxies.
pub async fn fence(master: &mut AdminClient) -> Result<()> {
    // The fence does not hold without this.
    master.ask(&["CONFIG", "SET", "min-replicas-max-lag", "10"]).await?;
    master.ask(&FENCE).await?;
    for kind in ["normal", "pubsub"] {
        master.ask(&["CLIENT", "KILL", "TYPE", kind]).await?;
    }
    Ok(())
}

pub fn address(pod: &Pod) -> Result<String> {
    pod.status.as_ref().and_then(|status| status.pod_ip.clone()).context("the master's pod has no address")
}

pub fn port(spec: &Value) -> u16 {
    let given = spec["redis"]["port"].as_u64().and_then(|port| port.try_into().ok());
    given.filter(|port| *port != 0).unwrap_or(Component::Redis.member_port())
}
