//! Lists and watches one kind of object, whatever becomes of the connection.

use std::time::Duration;

use anyhow::anyhow;
use futures::StreamExt;
use kube::api::{Api, ObjectMeta};
use kube::runtime::watcher::{self, Event};
use rolecall_api::digest::sha256;
use rolecall_api::names::FIELD_MANAGER;
use tokio::time::timeout;

use super::requests::ApiObject;
use super::supervise::ErrorLog;

/// A watch that has gone silent is noticed when it fails to end on time.
const WATCH_SECONDS: u32 = 60;
/// A page is parsed whole, and the process keeps the memory that this took.
const PAGE_SIZE: u32 = 50;
/// This applies to each page. The API server gives up after 60 s, so a longer silence means a dead connection.
const LIST_DEADLINE: Duration = Duration::from_secs(65);

/// Shrinks the managed fields, which are most of an object, to a digest of ours. We only need to know whether they
/// changed.
pub fn condense_managers(metadata: &mut ObjectMeta) {
    for entry in metadata.managed_fields.iter_mut().flatten() {
        entry.fields_v1.take_if(|_| entry.manager.as_deref() != Some(FIELD_MANAGER));
        entry.fields_v1.iter_mut().for_each(|fields| fields.0 = sha256(fields.0.to_string()).into());
    }
}

/// Watches for ever. A failed watch is retried every second or so, since failover depends on it.
pub async fn for_each_event<K: ApiObject>(api: Api<K>, selector: &str, mut handle: impl FnMut(Event<K>)) {
    let (doing, mut errors) = (format!("watch {}", api.resource_url()), ErrorLog::default());
    let config = watcher::Config::default().labels(selector).timeout(WATCH_SECONDS).page_size(PAGE_SIZE);
    let start = || watcher::watcher(api.clone(), config.clone()).boxed();
    let (mut events, mut is_listing) = (start(), true);
    loop {
        // The watcher bounds its watches, but not its lists.
        let next =
            if is_listing { timeout(LIST_DEADLINE, events.next()).await } else { Ok(events.next().await) };
        let event = match next {
            // Each attempt starts with Init, which is no sign that the trouble is over.
            Ok(Some(Ok(Event::Init))) => Some(Event::Init),
            Ok(Some(Err(watcher::Error::WatchError(status)))) if status.code == 410 => None,
            Ok(Some(event)) => errors.about(&doing, event.map_err(|error| anyhow!("{error}"))).await,
            Ok(None) | Err(_) => {
                events = start();
                errors.about(&doing, Err(anyhow!("the API server did not answer in {LIST_DEADLINE:?}"))).await
            }
        };
        let Some(mut event) = event else { continue };
        is_listing = matches!(event, Event::Init | Event::InitApply(_));
        if let Event::Apply(object) | Event::InitApply(object) = &mut event {
            condense_managers(object.meta_mut());
            // A copy has none of the spare room that parsing leaves, which is half of a pod.
            *object = object.clone();
        }
        handle(event);
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::mpsc;

    use http_body_util::BodyExt;
    use k8s_openapi::api::core::v1::Pod;
    use kube::client::Body;
    use serde_json::json;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn ten_minutes_of_refusals_are_neither_hammered_nor_given_up() {
        let (start, (asked, requests), mut count) = (tokio::time::Instant::now(), mpsc::channel(), 0);
        let server = tower::service_fn(move |request: http::Request<Body>| {
            asked.send(()).unwrap();
            count += 1;
            let refusal = (start.elapsed().as_secs() < 600).then_some([429, 500, 403, 0][count % 4]);
            async move {
                let list = br#"{"metadata": {"resourceVersion": "1"}, "items": []}"#;
                match refusal {
                    Some(0) => Err(std::io::Error::from(std::io::ErrorKind::ConnectionRefused)),
                    Some(code) => Ok(http::Response::builder().status(code).body(Body::empty()).unwrap()),
                    None if request.uri().to_string().contains("watch=true") => std::future::pending().await,
                    None => Ok(http::Response::new(Body::from(list.to_vec()))),
                }
            }
        });
        let (api, mut has_listed) = (Api::<Pod>::all(kube::Client::new(server, "default")), false);
        let watch = for_each_event(api, "", |event| has_listed |= matches!(event, Event::InitDone));
        timeout(Duration::from_secs(605), watch).await.unwrap_err();
        assert!(has_listed && requests.try_iter().count() < 1000);
    }

    #[tokio::test(start_paused = true)]
    async fn a_list_and_a_watch_that_stall_are_begun_again() {
        let ((asked, requests), mut count) = (mpsc::channel(), 0);
        let server = tower::service_fn(move |request: http::Request<Body>| {
            asked
                .send(if request.uri().to_string().contains("watch=true") { "watch" } else { "list" })
                .unwrap();
            count += 1;
            async move {
                if count != 2 {
                    std::future::pending::<()>().await;
                }
                let list = br#"{"metadata": {"resourceVersion": "1"}, "items": []}"#;
                Ok::<_, Infallible>(http::Response::new(Body::from(list.to_vec())))
            }
        });
        let api = Api::<Pod>::all(kube::Client::new(server, "default"));
        timeout(Duration::from_secs(150), for_each_event(api, "", drop)).await.unwrap_err();
        assert_eq!(Vec::from_iter(requests.try_iter()), ["list", "list", "watch", "watch"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_that_goes_silent_midway_is_resumed_after_its_last_event() {
        let server = tower::service_fn(|request: http::Request<Body>| async move {
            let asks = |word| request.uri().to_string().contains(word);
            let change = |version: &str| {
                let pod =
                    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"resourceVersion": version}});
                format!("{}\n", json!({"type": "MODIFIED", "object": pod}))
            };
            let stays_open = asks("watch=true");
            let text = match stays_open {
                false => json!({"metadata": {"resourceVersion": "1"}, "items": []}).to_string(),
                true if asks("resourceVersion=2") => change("3"),
                true => change("2"),
            };
            let body = Body::from(text.into_bytes())
                .with_trailers(async move { if stays_open { std::future::pending().await } else { None } });
            Ok::<_, Infallible>(http::Response::new(body))
        });
        let (api, mut versions) = (Api::<Pod>::all(kube::Client::new(server, "default")), Vec::new());
        let watch = for_each_event(api, "", |event| {
            if let Event::Apply(pod) = event {
                versions.extend(pod.metadata.resource_version);
            }
        });
        timeout(Duration::from_secs(u64::from(WATCH_SECONDS) + 10), watch).await.unwrap_err();
        assert_eq!(versions, ["2", "3"]);
    }
}
