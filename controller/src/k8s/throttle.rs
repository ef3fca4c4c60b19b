//! Lets only a few instances write at a time.
//!
//! A new leader applies every object, and a change of proxies touches every EndpointSlice. All at once, that
//! slows the API server until requests time out. Each retry then costs it a handshake, and the lease is lost.

use std::pin::pin;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

const MAX_CONCURRENT: usize = 4;
/// Work that hangs, as behind a broken webhook, loses its permit after this long and goes on without one.
const MAX_PERMIT_TIME: Duration = Duration::from_secs(10);

pub struct Throttle(Semaphore);

/// The right to write, which lasts until this value is dropped.
pub struct Permit<'a>(#[expect(dead_code, reason = "it is only held")] Option<SemaphorePermit<'a>>);

impl Default for Throttle {
    fn default() -> Self {
        Self(Semaphore::new(MAX_CONCURRENT))
    }
}

impl Throttle {
    /// Returns the permit that is `held`, or a free one. If none is free, it waits for one and returns that as the
    /// error. The caller must then decide again, because another proxy may have written meanwhile.
    pub async fn permit<'a>(&'a self, held: Option<Permit<'a>>) -> Result<Permit<'a>, Permit<'a>> {
        match held.or_else(|| Some(Permit(Some(self.0.try_acquire().ok()?)))) {
            Some(permit) => Ok(permit),
            None => Err(Permit(self.0.acquire().await.ok())),
        }
    }

    /// Runs the work under a permit. Permits are given out in the order in which they were asked for.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> T {
        let (permit, mut work) = (self.0.acquire().await, pin!(work));
        let early = timeout(MAX_PERMIT_TIME, &mut work).await;
        drop(permit);
        match early {
            Ok(outcome) => outcome,
            Err(_) => work.await,
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn four_work_at_a_time_and_those_that_hang_make_way() {
        let (throttle, start) = (Throttle::default(), Instant::now());
        let work = async |seconds| {
            sleep(Duration::from_secs(seconds)).await;
            start.elapsed().as_secs()
        };
        let ends = join_all([1, 1, 1, 1, 60, 60, 60, 60, 1].map(|it| throttle.run(work(it)))).await;
        assert_eq!(ends, [1, 1, 1, 1, 61, 61, 61, 61, 12]);
    }

    #[tokio::test]
    async fn a_writer_that_had_to_wait_is_told_to_decide_anew_and_keeps_its_place() {
        let throttle = Throttle::default();
        let mut permits = join_all((0..MAX_CONCURRENT).map(|_| throttle.permit(None))).await;
        assert!(permits.iter().all(Result::is_ok));
        let (waited, ()) =
            tokio::join!(biased; throttle.permit(None), async { permits.truncate(MAX_CONCURRENT - 1) });
        assert!(waited.is_err() && throttle.0.available_permits() == 0);
        assert!(throttle.permit(waited.err()).await.is_ok());
    }
}
