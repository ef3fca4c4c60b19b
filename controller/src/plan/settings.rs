//! Decides which settings a running server should have now. `maxmemory` and `appendonly` depend on the master's state.

use k8s_openapi::api::core::v1::Container;
use rolecall_api::memory;
use rolecall_api::memory::{Grant, MAXMEMORY};
use rolecall_api::names::Component;
use rolecall_api::stored::membership::{Membership, Setting};
use rolecall_redis::info::ServerUsage;
use rolecall_servers::settings::SettingRefusal;

use super::pass::PassInput;
use super::{pod_memory, pod_state};

/// Returns the settings of the server with that ordinal, and any that is withheld. It returns `None` without a master,
/// and for a pod that is leaving.
pub fn of_server(
    input: &PassInput,
    master: Option<usize>,
    ordinal: usize,
) -> Option<(Vec<Setting>, Option<SettingRefusal>)> {
    let PassInput { key, objects, membership, snapshot, .. } = input;
    let pod = objects.staying_pod(key, Component::Redis, ordinal)?;
    let replica = (master? != ordinal).then_some(&*snapshot.server(ordinal)?.usage);
    let grant = pod_memory::of_pod(pod)
        .map(|own| if replica.is_some() { own } else { pod_memory::within_replicas(own, &objects.pods) });
    let container = pod_state::server(pod, Component::Redis)?;
    Some(settings(membership, container, grant, &snapshot.server(master?)?.usage, replica))
}

/// `replica` is `None` for the master itself.
fn settings(
    membership: &Membership,
    container: &Container,
    grant: Option<Grant>,
    master: &ServerUsage,
    replica: Option<&ServerUsage>,
) -> (Vec<Setting>, Option<SettingRefusal>) {
    let mut settings = memory::settings(membership, grant, container.args.as_deref().unwrap_or_default());
    // An AOF cannot be ranked against a snapshot, so after a crash the master must not be the one without an AOF.
    if replica.is_some_and(|replica| !replica.has_aof) && (!master.has_aof || master.is_rewriting_aof) {
        settings.retain(|setting| setting.key != "appendonly");
    }
    // Only a value that a person wrote may evict keys or refuse writes that were taken until now.
    let written = membership.redis_setting(MAXMEMORY).map(|_| memory::maxmemory(&membership.redis_settings));
    let default = Some(memory::maxmemory(&settings)).filter(|ours| Some(*ours) != written);
    let too_small = default.filter(|default| !master.fits(*default));
    if let Some((_, grant)) = too_small.zip(grant) {
        let keeps_own = replica.is_none() && (master.maxmemory > 0 || !master.fits(grant.usable(membership)));
        let most = if keeps_own { 0 } else { grant.usable(membership) };
        let kept = [master.maxmemory, most].into_iter().filter(|bytes| *bytes > 0).min();
        settings.push(Setting::new(MAXMEMORY, &[&kept.unwrap_or_default().to_string()]));
    }
    (settings, too_small.map(SettingRefusal::DataTooLarge))
}

#[cfg(test)]
mod tests {
    use rolecall_api::layout;
    use serde_json::json;

    use super::*;

    fn container() -> Container {
        let source = json!({"resourceFieldRef": {"resource": "limits.memory"}});
        let env = json!([{"name": layout::MEMORY_VARIABLE, "valueFrom": source}]);
        serde_json::from_value(
            json!({"name": "redis", "env": env, "resources": {"limits": {"memory": "4k"}}}),
        )
        .unwrap()
    }

    #[test]
    fn the_default_maxmemory_is_never_lowered_below_the_data() {
        for (memory, maxmemory, wanted) in
            [(2000, 3500, 2700), (2710, 2700, 2700), (3000, 3500, 3500), (3000, 0, 3600), (3700, 0, 0)]
        {
            let master = ServerUsage { memory, maxmemory, ..ServerUsage::default() };
            let (settings, refusal) =
                settings(&Membership::example(2), &container(), Grant::of(&container()), &master, None);
            assert_eq!((memory::maxmemory(&settings), refusal.is_some()), (wanted, wanted != 2700));
        }
    }

    #[test]
    fn nor_is_a_written_one_cut_down_to_a_smaller_replica() {
        let membership =
            Membership { redis_settings: vec![Setting::new(MAXMEMORY, &["3500"])], ..Membership::example(2) };
        let (master, small) =
            (ServerUsage { memory: 3000, maxmemory: 3500, ..ServerUsage::default() }, Grant { bytes: 100 });
        assert_eq!(
            memory::maxmemory(&settings(&membership, &container(), Some(small), &master, None).0),
            3500
        );
    }

    #[test]
    fn a_replica_turns_its_aof_on_only_once_the_masters_is_whole() {
        let membership = Membership {
            redis_settings: vec![Setting::new("appendonly", &["yes"])],
            ..Membership::example(2)
        };
        let [off, begun, whole] =
            [(false, false), (true, true), (true, false)].map(|(has_aof, is_rewriting_aof)| ServerUsage {
                has_aof,
                is_rewriting_aof,
                ..ServerUsage::default()
            });
        let logs = |master, replica| {
            settings(&membership, &container(), Grant::of(&container()), master, replica)
                .0
                .iter()
                .any(|it| it.key == "appendonly")
        };
        assert!(logs(&off, None) && logs(&whole, Some(&off)) && logs(&begun, Some(&whole)));
        assert!(!logs(&off, Some(&off)) && !logs(&begun, Some(&off)));
    }
}
