//! Keeps a loop's panics and errors to itself.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use tokio::time::sleep;
use tracing::{error, warn};

use super::Stale;

const PAUSE: Duration = Duration::from_secs(1);

/// Runs the work to its end, starting it again after each panic.
pub async fn supervise<F: Future<Output = ()>>(name: &'static str, work: impl Fn() -> F) {
    while AssertUnwindSafe(work()).catch_unwind().await.is_err() {
        error!(task = name, "a task panicked and starts again; clients are not affected. Please report this");
        sleep(PAUSE).await;
    }
}

/// Logs an error once, however long it lasts, and keeps its retries slow.
#[derive(Default)]
pub struct Complaints(Option<String>);

impl Complaints {
    pub async fn about<T>(&mut self, doing: &str, result: anyhow::Result<T>) -> Option<T> {
        match &result {
            Ok(_) => self.0 = None,
            Err(error) if error.is::<Stale>() => {}
            Err(error) => {
                let text = format!("{error:#}");
                if self.0.replace(text.clone()).as_ref() == Some(&text) {
                    sleep(PAUSE).await;
                } else {
                    warn!("cannot {doing}: {text}");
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
                sleep(10 * PAUSE).await;
            }),
        );
        assert_eq!((starts.get(), neighbour_starts.get()), (3, 1));
    }
}
