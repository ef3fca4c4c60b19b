//! Keeps a `maxmemory` that leaves less of the container's memory free than our check asks for.

use rolecall_api::json::{items, text_of};
use rolecall_api::memory::{DEFAULT_RESERVED_PERCENT, MAXMEMORY};
use rolecall_api::quantity::{parse_quantity, parse_redis_size};
use serde_json::{Value, json};

use super::resource::{key_of, set};

const MEBIBYTE: f64 = (1 << 20) as f64;

/// Lowers the reserve under a memory limit, or raises a request that has no limit. `redis` is `spec.redis`.
///
/// It changes nothing if `maxmemory` is above the limit itself.
pub fn make_room_for_maxmemory(redis: &mut Value, notes: &mut Vec<String>) {
    let Some((_, bytes)) = maxmemory(redis) else { return };
    let reserved = reserved_percent(redis);
    match (memory(redis, "limits"), memory(redis, "requests")) {
        (Some(limit), _) => {
            let fitting = (0..=reserved).rev().find(|percent| bytes <= usable(limit, *percent));
            if let Some(percent) = fitting.filter(|percent| *percent < reserved) {
                set(redis, &["reservedPodMemoryPercent"], json!(percent));
                notes.push(format!(
                    "maxmemory leaves little of the memory limit free, so reservedPodMemoryPercent becomes {percent}"
                ));
            }
        }
        (None, Some(request)) if bytes > usable(request, reserved) => {
            let request = format!("{}Mi", (bytes / usable(100.0, reserved) * 100.0 / MEBIBYTE).floor() + 1.0);
            notes.push(format!(
                "without a memory limit, maxmemory must fit in the request, so the request becomes {request}"
            ));
            set(redis, &["resources", "requests", "memory"], json!(request));
        }
        _ => {}
    }
}

/// The container would be killed before it reached such a value, so it becomes the highest that we allow.
pub fn lower_maxmemory_to_the_limit(redis: &mut Value, notes: &mut Vec<String>) {
    let both = maxmemory(redis).zip(memory(redis, "limits"));
    let Some(((index, _), limit)) = both.filter(|((_, bytes), limit)| bytes > limit) else { return };
    let highest = usable(limit, reserved_percent(redis));
    redis["customConfig"][index] = format!("{MAXMEMORY} {highest}").into();
    notes.push(format!("maxmemory is above the memory limit, so it becomes {highest}"));
}

/// Returns the memory that `resources.limits` or `resources.requests` gives, in bytes.
pub fn memory(redis: &Value, kind: &str) -> Option<f64> {
    let amount = &redis["resources"][kind]["memory"];
    amount.as_f64().or_else(|| parse_quantity(amount.as_str()?))
}

/// Returns the place and the value of the line that is in force.
fn maxmemory(redis: &Value) -> Option<(usize, f64)> {
    let lines = items(&redis["customConfig"]).map(text_of);
    let (index, line) = lines.enumerate().filter(|(_, line)| key_of(line) == MAXMEMORY).last()?;
    Some((index, parse_redis_size(line.split_whitespace().nth(1)?.trim_matches(['"', '\'']))?))
}

fn reserved_percent(redis: &Value) -> u32 {
    redis["reservedPodMemoryPercent"]
        .as_u64()
        .map_or(DEFAULT_RESERVED_PERCENT, |percent| percent.min(99) as u32)
}

fn usable(memory: f64, reserved_percent: u32) -> f64 {
    (memory * (f64::from(100 - reserved_percent) / 100.0)).floor()
}
