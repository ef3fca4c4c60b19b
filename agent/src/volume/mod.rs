//! The files that the agent keeps or manages on the volumes of its pod.

pub mod atomic_write;
pub mod data_files;
pub mod format;
pub mod sentinel_file;
