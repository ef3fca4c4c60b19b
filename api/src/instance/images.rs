//! The default images, and the registry override. Each default names its registry, because CRI-O refuses short
//! names.

use crate::resource::Engine;

pub const EXPORTER: &str = "quay.io/oliver006/redis_exporter:v1.90.0";

pub fn server(engine: Engine) -> &'static str {
    match engine {
        Engine::Redis => "docker.io/library/redis:8.8.4",
        Engine::Valkey => "docker.io/valkey/valkey:9.1.4",
    }
}

/// Moves an image to another registry, under the path that a mirror of its own registry would use.
pub fn in_registry(image: &str, registry: &str) -> String {
    let registry = registry.trim_end_matches('/');
    if image.strip_prefix(registry).is_some_and(|rest| rest.starts_with('/')) {
        return image.into();
    }
    let (host, path) = match image.split_once('/') {
        Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
        _ => ("docker.io", image),
    };
    let library = if host == "docker.io" && !path.contains('/') { "library/" } else { "" };
    format!("{registry}/{library}{path}")
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_registry_is_replaced_once() {
        for (image, path) in [
            ("redis:8", "library/redis:8"),
            ("docker.io/redis@sha256:ab", "library/redis@sha256:ab"),
            ("valkey/valkey:9", "valkey/valkey:9"),
            ("quay.io/a/b:1", "a/b:1"),
            ("localhost:5000/b", "b"),
            ("mirror.example/all/b", "b"),
        ] {
            assert_eq!(
                super::in_registry(image, "mirror.example/all/"),
                format!("mirror.example/all/{path}")
            );
        }
    }
}
