//! A value that is read from files, and read again when they change. While they are broken, the last good value
//! stays.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use tracing::{info, warn};

pub const RELOAD_INTERVAL: Duration = Duration::from_millis(500);

type Contents = Vec<Vec<u8>>;
type Read = Box<dyn Fn() -> Result<Contents> + Send>;
type Parse<T> = Box<dyn Fn(&Contents) -> Result<T> + Send>;

pub struct WatchedFile<T> {
    pub value: T,
    pub flag: &'static str,
    /// This is `None` for a pipe, which can be read only once.
    read: Option<Read>,
    parse: Parse<T>,
    current: Contents,
    last_read: Result<Contents, String>,
    failure: Option<String>,
}

impl<T> WatchedFile<T> {
    pub fn start(
        flag: &'static str,
        paths: Vec<PathBuf>,
        read: impl Fn(usize, &PathBuf) -> Result<Vec<u8>> + Send + 'static,
        parse: impl Fn(&Contents) -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        let are_files = paths.iter().all(|path| path.is_file());
        let read: Read =
            Box::new(move || paths.iter().enumerate().map(|(at, path)| read(at, path)).collect());
        let current = read()?;
        Ok(Self {
            value: parse(&current)?,
            flag,
            read: are_files.then_some(read),
            parse: Box::new(parse),
            last_read: Ok(current.clone()),
            current,
            failure: None,
        })
    }

    /// Returns whether there is a new value. The files count once two reads agree, since they may be half written.
    pub fn refresh(&mut self) -> bool {
        self.refresh_if(|_| Ok(()))
    }

    /// A value that fails the `check` is tried again at each refresh.
    pub fn refresh_if(&mut self, check: impl FnOnce(&T) -> Result<()>) -> bool {
        let Some(read) = &self.read else { return false };
        let look = read().map_err(|error| format!("{error:#}"));
        if std::mem::replace(&mut self.last_read, look.clone()) != look {
            return false;
        } else if look.as_ref() == Ok(&self.current) {
            self.failure = None;
            return false;
        }
        let parse = |contents: Contents| {
            let value = (self.parse)(&contents).and_then(|value| check(&value).map(|()| value));
            Ok((value.map_err(|error| format!("{error:#}"))?, contents))
        };
        match look.and_then(parse) {
            Ok(new) => {
                info!("{} has changed, and is in force", self.flag);
                ((self.value, self.current), self.failure) = (new, None);
            }
            Err(failure) if self.failure.as_ref() == Some(&failure) => {}
            Err(failure) => {
                warn!("{failure}. What it held before stays in force");
                self.failure = Some(failure);
            }
        }
        self.failure.is_none()
    }

    pub fn is_failing(&self) -> bool {
        self.failure.is_some()
    }
}
