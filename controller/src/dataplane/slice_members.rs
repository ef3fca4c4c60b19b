//! Decides which endpoints a slice should list, as one of several writers sees it.
//!
//! Writers may disagree, because one may be unable to reach a pod that another can. So a writer withdraws an
//! endpoint only once in each outage. If the endpoint is listed again while it is still silent, another writer can
//! reach it, and the slice stays as it is.
//!
//! A silent endpoint is only marked as terminating, which keeps new clients away. It may still be alive, and Cilium
//! resets the connections of a deleted endpoint. It is deleted once Kubernetes agrees that it is gone.

use std::collections::VecDeque;

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointConditions};

use crate::plan::objects::is_ready;

const MAX_REMEMBERED: usize = 64;

/// A pod at an address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodIdentity {
    pub uid: String,
    pub address: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    Alive,
    Unknown,
    Silent,
    /// The pod is silent, and Kubernetes agrees. That is new evidence, so it counts as a new outage.
    Gone,
}

/// The endpoints that one writer has withdrawn from one slice, and has not heard from since.
#[derive(Clone, Default)]
pub struct Withdrawn(VecDeque<(PodIdentity, Liveness)>);

impl PodIdentity {
    pub fn of(endpoint: &Endpoint) -> Self {
        let uid = endpoint.target_ref.as_ref().and_then(|pod| pod.uid.clone());
        Self {
            uid: uid.unwrap_or_default(),
            address: endpoint.addresses.first().cloned().unwrap_or_default(),
        }
    }
}

impl Withdrawn {
    /// Returns the endpoints to list, and the state to keep once they are written. `verified` has the endpoints
    /// that this writer knows to be good. A writer that has none withdraws only those that Kubernetes has given up
    /// too. Either way, one ready endpoint stays.
    pub fn revise(
        &mut self,
        current: &[Endpoint],
        verified: &[Endpoint],
        liveness: impl Fn(&PodIdentity) -> Liveness,
    ) -> (Vec<Endpoint>, Self) {
        let (mut listed, mut after) = (verified.to_vec(), Self::default());
        let has_verified = verified.iter().any(is_ready);
        let has_live_peer =
            current.iter().any(|it| is_ready(it) && liveness(&PodIdentity::of(it)) == Liveness::Alive);
        for endpoint in current {
            let identity = PodIdentity::of(endpoint);
            let is_verified = verified.iter().map(PodIdentity::of).any(|it| it == identity);
            let outage = (identity.clone(), if is_verified { Liveness::Alive } else { liveness(&identity) });
            if outage.1 == Liveness::Alive {
                self.0.retain(|(withdrawn, _)| *withdrawn != identity);
            }
            let may_withdraw = match outage.1 {
                Liveness::Silent => has_verified && is_ready(endpoint),
                Liveness::Gone => has_verified || has_live_peer,
                Liveness::Alive | Liveness::Unknown => false,
            };
            if may_withdraw && !self.0.contains(&outage) {
                if outage.1 == Liveness::Silent {
                    listed.push(endpoint.clone());
                    listed.last_mut().map(mark_terminating);
                }
                after.0.push_back(outage);
            } else if !is_verified {
                listed.push(endpoint.clone());
            }
        }
        after.0.extend(self.0.iter().cloned());
        after.0.truncate(MAX_REMEMBERED);
        listed.sort_by_key(PodIdentity::of);
        (listed, after)
    }
}

/// A terminating endpoint keeps its clients, and gets new ones only when no other endpoint is ready.
pub fn mark_terminating(endpoint: &mut Endpoint) {
    endpoint.conditions =
        Some(EndpointConditions { ready: Some(false), serving: Some(true), terminating: Some(true) });
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoint(address: &str) -> Endpoint {
        Endpoint { addresses: vec![address.into()], ..Endpoint::default() }
    }

    /// Lets one writer, which has verified `me`, revise the slice. Returns whether the slice changed.
    fn write_once(slice: &mut Vec<Endpoint>, state: &mut Withdrawn, me: &[&str], others: Liveness) -> bool {
        let verified: Vec<_> = me.iter().copied().map(endpoint).collect();
        let (listed, after) = state.revise(slice, &verified, |_| others);
        *state = after;
        std::mem::replace(slice, listed) != *slice
    }

    #[test]
    fn a_silent_peer_is_withdrawn_each_time_but_only_by_a_writer_that_stays() {
        let (both, mut state) = (vec![endpoint("a"), endpoint("b")], Withdrawn::default());
        for _ in 0..3 {
            let mut slice = both.clone();
            assert!(!write_once(&mut slice, &mut state, &["a"], Liveness::Alive));
            assert!(!write_once(&mut slice, &mut state, &["a"], Liveness::Unknown));
            assert!(!write_once(&mut slice, &mut state, &[], Liveness::Silent));
            assert!(write_once(&mut slice, &mut state, &["a"], Liveness::Silent));
            assert_eq!(slice.iter().map(is_ready).collect::<Vec<_>>(), [true, false]);
            assert!(!write_once(&mut slice, &mut Withdrawn::default(), &["a"], Liveness::Silent));
            assert!(write_once(&mut slice, &mut state, &["a"], Liveness::Gone));
            assert_eq!(slice, [endpoint("a")]);
        }
    }

    #[test]
    fn without_a_majority_kubernetes_word_withdraws_a_peer_but_never_the_last() {
        let both = [endpoint("a"), endpoint("b")];
        let only_a = |peer: &PodIdentity| if peer.address == "a" { Liveness::Alive } else { Liveness::Gone };
        assert_eq!(Withdrawn::default().revise(&both, &[], only_a).0, both[..1]);
        assert_eq!(Withdrawn::default().revise(&both, &[], |_| Liveness::Gone).0, both);
    }

    #[test]
    fn proxies_that_cannot_hear_each_other_settle_with_all_listed() {
        for seed in 0..200 {
            let (mut rng, names) = (fastrand::Rng::with_seed(seed), ["a", "b", "c"]);
            let (mut slice, mut memories, mut writes) = (Vec::new(), vec![Withdrawn::default(); 3], 0);
            for _ in 0..200 {
                let writer = rng.usize(..3);
                writes += usize::from(write_once(
                    &mut slice,
                    &mut memories[writer],
                    &[names[writer]],
                    Liveness::Silent,
                ));
                assert!(slice.iter().any(is_ready), "seed {seed}");
            }
            assert!(slice == names.map(endpoint) && writes <= 15, "seed {seed}: {writes} writes");
            // If they then die, Kubernetes' word still removes them.
            assert!(write_once(&mut slice, &mut memories[0], &["a"], Liveness::Gone));
            assert_eq!(slice, [endpoint("a")]);
        }
    }
}
