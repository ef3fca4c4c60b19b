//! Tells from an image's name which server it holds, and whose data that server can load.

use std::fmt;

use crate::resource::Engine;

/// This stands for a part of a version that a tag leaves out, since such a tag names the newest.
const NEWEST: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Version {
    pub engine: Engine,
    /// The major and the minor number.
    number: (u32, u32),
}

impl Version {
    /// Returns `None` for an image whose name does not say, such as a company's own build.
    pub fn of_image(image: &str, engine: Engine) -> Option<Self> {
        let name = image.split('@').next()?.rsplit('/').next()?;
        let (name, tag) = name.split_once(':').unwrap_or((name, ""));
        let number = number(tag.trim_start_matches('v'));
        match (name, engine) {
            ("redis", Engine::Redis) => Some(Self { engine, number: number? }),
            ("valkey" | "valkey-bundle", _) => {
                Some(Self { engine: Engine::Valkey, number: number.unwrap_or((NEWEST, NEWEST)) })
            }
            (_, Engine::Valkey) => Some(Self { engine, number: (NEWEST, NEWEST) }),
            (_, Engine::Redis) => None,
        }
    }

    /// Parses what the probes report, such as `redis 8.8.0`.
    pub fn of_server(text: &str) -> Option<Self> {
        let (engine, version) = text.split_once(' ')?;
        Some(Self {
            engine: if engine == "valkey" { Engine::Valkey } else { Engine::Redis },
            number: number(version)?,
        })
    }

    pub fn is_supported(self) -> bool {
        self.number >= (6, 2)
    }

    /// Whether this server can sync from that master. The two engines share snapshot formats up to version 11.
    pub fn can_load_from(self, master: Self) -> bool {
        let (own, theirs) = (self.snapshot_format(), master.snapshot_format());
        theirs <= own && (self.engine == master.engine || theirs <= 11)
    }

    /// A release that is not listed here counts as having the newest format that is.
    fn snapshot_format(self) -> u32 {
        let formats: &[_] = match self.engine {
            Engine::Redis => {
                &[((8, 8), 14), ((8, 6), 13), ((7, 4), 12), ((7, 2), 11), ((7, 0), 10), ((0, 0), 9)]
            }
            Engine::Valkey => &[((9, 0), 80), ((0, 0), 11)],
        };
        formats.iter().find(|(since, _)| self.number >= *since).map_or(0, |(_, format)| *format)
    }
}

fn number(text: &str) -> Option<(u32, u32)> {
    let mut parts = text.split('-').next()?.split('.');
    Some((parts.next()?.parse().ok()?, parts.next().map_or(Some(NEWEST), |minor| minor.parse().ok())?))
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.number {
            (NEWEST, _) => write!(f, "{:?}", self.engine),
            (major, NEWEST) => write!(f, "{:?} {major}", self.engine),
            (major, minor) => write!(f, "{:?} {major}.{minor}", self.engine),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_loads_older_data_of_its_engine_and_the_other_engines_up_to_7_2() {
        for (image, master, can_load) in [
            ("redis:8.8.4-alpine", "redis 6.2.6", true),
            ("mirror.example:5000/library/redis:8@sha256:ab", "redis 8.8.0", true),
            ("redis:7.4", "redis 8.2.1", true),
            ("redis:7.2.4", "redis 7.4.0", false),
            ("redis:8.6", "redis 8.8.0", false),
            ("valkey/valkey:9.1.4", "redis 7.2.4", true),
            ("valkey/valkey", "redis 7.4.0", false),
            ("valkey/valkey:8.1", "valkey 9.0.0", false),
            ("quay.io/opstree/redis:v7.2.7", "valkey 8.1.0", true),
            ("redis:7.0", "valkey 8.1.0", false),
            ("redis:8.8.4", "valkey 9.1.0", false),
        ] {
            let server = Version::of_image(image, Engine::Redis).unwrap();
            assert_eq!(
                server.can_load_from(Version::of_server(master).unwrap()),
                can_load,
                "{image} {master}"
            );
        }
        for image in ["redis", "redis:latest", "shop/cache:1.2", "redis@sha256:12"] {
            assert_eq!(Version::of_image(image, Engine::Redis), None, "{image}");
        }
    }
}
