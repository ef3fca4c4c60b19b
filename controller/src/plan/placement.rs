//! Finds a node whose loss would leave the instance unable to fail over. The status reports it, and `spread` decides
//! which pod to move.

use std::collections::BTreeMap;

use itertools::Itertools;
use rolecall_api::names::{Component, Key};
use rolecall_api::stored::membership::Membership;

use super::objects::Objects;
use super::pod_state;

/// Says which node the instance could not lose, if it runs on enough nodes to do better.
pub fn crowding(key: &Key, membership: &Membership, objects: &Objects) -> Option<String> {
    // A lone server has no failover to lose.
    if membership.redis.len() < 2 {
        return None;
    }
    let placed = Component::BOTH.map(|component| {
        let mut by_node = BTreeMap::<&str, Vec<String>>::new();
        for ordinal in 0..membership.addresses(component).len() {
            if let Some(node) = objects.staying_pod(key, component, ordinal).and_then(pod_state::node_of) {
                by_node.entry(node).or_default().push(key.pod(component, ordinal));
            }
        }
        by_node
    });
    let nodes = placed.iter().flat_map(BTreeMap::keys).unique().count();
    Component::BOTH.into_iter().zip([1, membership.votes_for_failover()]).find_map(|(component, needed)| {
        let count = membership.addresses(component).len();
        let spare = count.saturating_sub(needed);
        let (node, pods) = placed[component as usize].iter().find(|(_, pods)| pods.len() > spare)?;
        (count.div_ceil(nodes) <= spare).then(|| {
            format!(
                "There would be no failover if the node {node} were lost, since it runs {}",
                pods.join(", ")
            )
        })
    })
}

#[cfg(test)]
mod tests {
    use rolecall_api::stored::membership::QUORUM;
    use serde_json::json;

    use super::*;

    /// Each letter is the node of a pod.
    fn crowding_of(redis: &str, sentinels: &str) -> Option<String> {
        crowding_with_quorum(redis, sentinels, 2)
    }

    fn crowding_with_quorum(redis: &str, sentinels: &str, quorum: u64) -> Option<String> {
        let (key, mut objects) = (Key::example(), Objects::default());
        for (component, nodes) in Component::BOTH.into_iter().zip([redis, sentinels]) {
            for (ordinal, node) in nodes.chars().enumerate() {
                let pod = json!({"spec": {"containers": [], "nodeName": node}});
                objects.pods.insert(key.pod(component, ordinal), serde_json::from_value(pod).unwrap());
            }
        }
        let mut membership = Membership::example(redis.len() as u8);
        membership.sentinels.resize(sentinels.len(), membership.sentinels[0]);
        membership.sentinel_settings.insert(QUORUM.into(), quorum);
        crowding(&key, &membership, &objects)
    }

    #[test]
    fn a_node_that_failover_needs_is_named_only_where_there_are_nodes_to_do_better() {
        for (redis, sentinels) in
            [("abc", "abc"), ("aab", "abc"), ("c", "aab"), ("aaa", "aaa"), ("ab", "aab")]
        {
            assert_eq!(crowding_of(redis, sentinels), None, "{redis} {sentinels}");
        }
        let pods = |component| [0, 1].map(|it| Key::example().pod(component, it)).join(", ");
        assert!(
            crowding_of("abc", "bbc")
                .unwrap()
                .ends_with(&format!("b were lost, since it runs {}", pods(Component::Sentinel)))
        );
        assert!(crowding_of("aa", "abc").unwrap().ends_with(&pods(Component::Redis)));
    }

    #[test]
    fn a_quorum_above_the_majority_leaves_fewer_sentinels_to_spare() {
        assert_eq!(crowding_with_quorum("de", "aabbc", 3), None);
        assert!(crowding_with_quorum("de", "aabbc", 4).unwrap().contains("node a"));
    }
}
