//! The `RedisFailover` resource, and everything that rolecall stores for an instance. It sends no request.
//!
//! [`resource`] has the types that users write and read, and [`instance`] checks a resource and fills in its
//! defaults. [`stored`] has the formats of the ConfigMap, the Secret and the annotations, [`names`] the names of
//! objects, labels and annotations, and [`layout`] the paths inside a pod.

pub mod amounts;
pub mod digest;
pub mod instance;
pub mod json;
pub mod layout;
pub mod memory;
pub mod names;
pub mod quantity;
pub mod redact;
pub mod resource;
pub mod stored;
pub mod text;
pub mod yaml;
