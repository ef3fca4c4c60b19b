//! The one rule for a majority of Sentinels.
//!
//! `total` always counts every Sentinel, reachable or not. Counting only those that answer would give both sides of
//! a partition a majority.

/// Returns the smallest count that is more than half of `total`.
pub fn majority(total: usize) -> usize {
    total / 2 + 1
}

pub fn is_majority(count: usize, total: usize) -> bool {
    count >= majority(total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_is_not_a_majority() {
        assert_eq!([0, 1, 2, 3, 4, 5].map(majority), [1, 1, 2, 2, 3, 3]);
        assert!(is_majority(2, 3) && !is_majority(2, 4) && !is_majority(0, 0));
    }
}
