//! Computes the master's memory for the status, which must not be rewritten each time it drifts.

use rolecall_api::resource::MemoryStatus;
use rolecall_redis::write_state::MemoryUse;

const MAX_ERROR_PERCENT: u64 = 10;

/// `is_written_anyway` says that a condition has changed, so that the exact value costs no write.
pub fn describe(
    now: Option<MemoryUse>,
    before: Option<&MemoryStatus>,
    is_written_anyway: bool,
) -> Option<MemoryStatus> {
    let Some(now) = now else { return before.cloned() };
    let exact = MemoryStatus {
        maxmemory_bytes: now.max_bytes.try_into().unwrap_or(i64::MAX),
        used_percent: now.percent().and_then(|it| it.try_into().ok()),
    };
    let is_close = |it: &&MemoryStatus| {
        let error = it.used_percent.unwrap_or_default().abs_diff(exact.used_percent.unwrap_or_default());
        it.maxmemory_bytes == exact.maxmemory_bytes && error < MAX_ERROR_PERCENT && !is_written_anyway
    };
    Some(before.filter(is_close).cloned().unwrap_or(exact))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_changes_with_the_limit_or_a_large_move_but_not_with_drift() {
        let mut stored = None;
        let percents = [(49, 100), (51, 100), (42, 100), (59, 100), (50, 100), (50, 99)].map(
            |(used_bytes, max_bytes)| {
                stored = describe(
                    Some(MemoryUse { used_bytes, max_bytes, evicts: false }),
                    stored.as_ref(),
                    false,
                );
                stored.as_ref().unwrap().used_percent.unwrap()
            },
        );
        assert_eq!(percents, [49, 49, 49, 59, 59, 50]);
        assert_eq!(describe(None, stored.as_ref(), true), stored);
    }
}
