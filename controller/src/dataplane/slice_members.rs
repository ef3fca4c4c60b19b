//! Which endpoints a slice should list, as one of several writers sees it. Pure.
//!
//! Writers may disagree, for one may be unable to reach what another can. So a writer withdraws an
//! endpoint once for each spell of silence: if it comes back while still silent, someone else can
//! reach it, and the slice stays as it is.
//!
//! A silent endpoint is only marked as terminating, which keeps new clients away. Cilium resets the
//! connections of one that is deleted, and it may be alive. It is deleted once Kubernetes agrees.

use std::collections::VecDeque;

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointConditions};

const MAX_REMEMBERED: usize = 64;

/// A pod at an address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    pub uid: String,
    pub address: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hearing {
    Heard,
    Unknown,
    Silent,
    /// Silent, and Kubernetes agrees. That is news, so it counts as a new spell.
    Gone,
}

/// What one writer has withdrawn from one slice, and not heard since.
#[derive(Clone, Default)]
pub struct Withdrawn(VecDeque<(Identity, Hearing)>);

impl Identity {
    pub fn of(endpoint: &Endpoint) -> Self {
        let uid = endpoint.target_ref.as_ref().and_then(|pod| pod.uid.clone());
        Self {
            uid: uid.unwrap_or_default(),
            address: endpoint.addresses.first().cloned().unwrap_or_default(),
        }
    }
}

impl Withdrawn {
    /// The endpoints to list, and what to remember once they are written. `offers` are endpoints
    /// that this writer vouches for. Without one it withdraws only what Kubernetes has given up too,
    /// and either way a ready endpoint stays.
    pub fn revise(
        &mut self,
        current: &[Endpoint],
        offers: &[Endpoint],
        hearing: impl Fn(&Identity) -> Hearing,
    ) -> (Vec<Endpoint>, Self) {
        let (mut listed, mut after) = (offers.to_vec(), Self::default());
        let vouches = offers.iter().any(is_ready);
        let hears_another =
            current.iter().any(|it| is_ready(it) && hearing(&Identity::of(it)) == Hearing::Heard);
        for endpoint in current {
            let identity = Identity::of(endpoint);
            let is_offered = offers.iter().map(Identity::of).any(|offer| offer == identity);
            let spell = (identity.clone(), if is_offered { Hearing::Heard } else { hearing(&identity) });
            if spell.1 == Hearing::Heard {
                self.0.retain(|(withdrawn, _)| *withdrawn != identity);
            }
            let may_withdraw = match spell.1 {
                Hearing::Silent => vouches && is_ready(endpoint),
                Hearing::Gone => vouches || hears_another,
                Hearing::Heard | Hearing::Unknown => false,
            };
            if may_withdraw && !self.0.contains(&spell) {
                if spell.1 == Hearing::Silent {
                    listed.push(endpoint.clone());
                    listed.last_mut().map(mark_terminating);
                }
                after.0.push_back(spell);
            } else if !is_offered {
                listed.push(endpoint.clone());
            }
        }
        after.0.extend(self.0.iter().cloned());
        after.0.truncate(MAX_REMEMBERED);
        listed.sort_by_key(Identity::of);
        (listed, after)
    }
}

/// It then gets new clients only where no other endpoint is ready, and keeps those that it has.
pub fn mark_terminating(endpoint: &mut Endpoint) {
    endpoint.conditions =
        Some(EndpointConditions { ready: Some(false), serving: Some(true), terminating: Some(true) });
}

pub fn is_ready(endpoint: &Endpoint) -> bool {
    endpoint.conditions.as_ref().and_then(|conditions| conditions.ready).unwrap_or(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoint(address: &str) -> Endpoint {
        Endpoint { addresses: vec![address.into()], ..Endpoint::default() }
    }

    /// One writer's turn, in which it vouches for `me`. Returns whether it wrote.
    fn turn(slice: &mut Vec<Endpoint>, memory: &mut Withdrawn, me: &[&str], others: Hearing) -> bool {
        let offers: Vec<_> = me.iter().copied().map(endpoint).collect();
        let (listed, after) = memory.revise(slice, &offers, |_| others);
        *memory = after;
        std::mem::replace(slice, listed) != *slice
    }

    #[test]
    fn a_silent_peer_is_withdrawn_each_time_but_only_by_a_writer_that_stays() {
        let (both, mut memory) = (vec![endpoint("a"), endpoint("b")], Withdrawn::default());
        for _ in 0..3 {
            let mut slice = both.clone();
            assert!(!turn(&mut slice, &mut memory, &["a"], Hearing::Heard));
            assert!(!turn(&mut slice, &mut memory, &["a"], Hearing::Unknown));
            assert!(!turn(&mut slice, &mut memory, &[], Hearing::Silent));
            assert!(turn(&mut slice, &mut memory, &["a"], Hearing::Silent));
            assert_eq!(slice.iter().map(is_ready).collect::<Vec<_>>(), [true, false]);
            assert!(!turn(&mut slice, &mut Withdrawn::default(), &["a"], Hearing::Silent));
            assert!(turn(&mut slice, &mut memory, &["a"], Hearing::Gone));
            assert_eq!(slice, [endpoint("a")]);
        }
    }

    #[test]
    fn without_a_majority_kubernetes_word_withdraws_a_peer_but_never_the_last() {
        let both = [endpoint("a"), endpoint("b")];
        let only_a = |peer: &Identity| if peer.address == "a" { Hearing::Heard } else { Hearing::Gone };
        assert_eq!(Withdrawn::default().revise(&both, &[], only_a).0, both[..1]);
        assert_eq!(Withdrawn::default().revise(&both, &[], |_| Hearing::Gone).0, both);
    }

    #[test]
    fn proxies_that_cannot_hear_each_other_settle_with_all_listed() {
        for seed in 0..200 {
            let (mut rng, names) = (fastrand::Rng::with_seed(seed), ["a", "b", "c"]);
            let (mut slice, mut memories, mut writes) = (Vec::new(), vec![Withdrawn::default(); 3], 0);
            for _ in 0..200 {
                let writer = rng.usize(..3);
                writes +=
                    usize::from(turn(&mut slice, &mut memories[writer], &[names[writer]], Hearing::Silent));
                assert!(slice.iter().any(is_ready), "seed {seed}");
            }
            assert!(slice == names.map(endpoint) && writes <= 15, "seed {seed}: {writes} writes");
            // If they then die, Kubernetes' word still removes them.
            assert!(turn(&mut slice, &mut memories[0], &["a"], Hearing::Gone));
            assert_eq!(slice, [endpoint("a")]);
        }
    }
}
