//! Keeps one loop's panics and errors from affecting the other loops.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use tokio::time::sleep;
use tracing::{error, warn};

use super::requests::Stale;

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A loop retries this many times at once, as long as each error differs from the last.
const QUICK_RETRIES: u8 = 3;

/// Runs the work to its end, starting it again after each panic.
pub async fn supervise<F: Future<Output = ()>>(name: &'static str, work: impl Fn() -> F) {
    while AssertUnwindSafe(work()).catch_unwind().await.is_err() {
        error!(task = name, "a task panicked and starts again; clients are not affected. Please report this");
        sleep(RETRY_PAUSE).await;
    }
}

/// Logs an error once, however long it lasts, and keeps its retries slow.
#[derive(Default)]
pub struct ErrorLog {
    last: Option<String>,
    in_a_row: u8,
}

impl ErrorLog {
    pub async fn about<T>(&mut self, doing: &str, result: anyhow::Result<T>) -> Option<T> {
        match &result {
            Ok(_) => *self = Self::default(),
            Err(error) if error.is::<Stale>() => {}
            Err(error) => {
                let text = format!("{error:#}");
                let is_repeat = self.last.replace(text.clone()).as_ref() == Some(&text);
                self.in_a_row = self.in_a_row.saturating_add(1);
                if !is_repeat {
                    warn!("cannot {doing}: {text}");
                }
                if is_repeat || self.in_a_row > QUICK_RETRIES {
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
        result.ok()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_task_that_panics_starts_again_and_its_neighbour_never_notices() {
        let (starts, neighbour_starts) = (Cell::new(0), Cell::new(0));
        tokio::join!(
            supervise("faulty", || async { assert!(starts.replace(starts.get() + 1) == 2) }),
            supervise("neighbour", || async {
                neighbour_starts.set(neighbour_starts.get() + 1);
                sleep(10 * RETRY_PAUSE).await;
            }),
        );
        assert_eq!((starts.get(), neighbour_starts.get()), (3, 1));
    }
}
