//! Reads passwords, as bytes, from a file or the environment.

use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rolecall_redis::login::{Login, Password};

use super::watched_file::WatchedFile;
use crate::input::read_secret;

/// Redis refuses a longer argument from a client that has not logged in.
const MAX_PASSWORD_BYTES: usize = 16 << 10;

/// The names under which one login is given.
pub struct LoginFlags {
    pub variable: &'static str,
    file_flag: &'static str,
    user_flag: &'static str,
}

pub static REDIS: LoginFlags =
    LoginFlags { variable: "ROLECALL_PASSWORD", file_flag: "--password-file", user_flag: "--username" };
pub static SENTINEL: LoginFlags = LoginFlags {
    variable: "ROLECALL_SENTINEL_PASSWORD",
    file_flag: "--sentinel-password-file",
    user_flag: "--sentinel-username",
};

impl LoginFlags {
    /// Returns the login and, if it comes from a file, the watcher of that file.
    pub fn login(
        &'static self,
        username: Option<String>,
        file: Option<PathBuf>,
    ) -> Result<(Option<Login>, Option<WatchedFile<Login>>)> {
        let Self { variable, file_flag, user_flag } = self;
        let username = username.filter(|name| !name.is_empty());
        let is_named = username.is_some();
        let login =
            move |password: &[u8]| Login { username: username.clone(), password: Password::new(password) };
        match (file, from_environment(variable)) {
            (Some(path), _) => {
                let parse = move |contents: &Vec<Vec<u8>>| Ok(login(&contents[0]));
                let watched = WatchedFile::start(file_flag, vec![path], |_, it| self.read(it), parse)?;
                Ok((Some(watched.value.clone()), Some(watched)))
            }
            (None, None) if is_named => {
                bail!("{user_flag} needs a password; give it in {file_flag} or {variable}")
            }
            (None, password) => Ok((password.as_deref().map(login), None)),
        }
    }

    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let flag = self.file_flag;
        let bytes = read_secret(flag, path, MAX_PASSWORD_BYTES as u64 + 3, "a file that holds the password")?;
        let password = without_line_end(&bytes);
        let path = path.display();
        ensure!(
            !password.is_empty(),
            "{flag} {path} is empty; put the password in it, or leave the flag out"
        );
        ensure!(
            password.len() <= MAX_PASSWORD_BYTES,
            "{flag} {path} is over 16 KiB; it must hold the password alone"
        );
        Ok(password.into())
    }
}

pub fn from_environment(variable: &str) -> Option<Vec<u8>> {
    std::env::var_os(variable).map(OsStringExt::into_vec).filter(|password| !password.is_empty())
}

/// Removes only the one line end that an editor adds, because any other byte may belong to the password.
pub fn without_line_end(bytes: &[u8]) -> &[u8] {
    bytes.strip_suffix(b"\r\n").or_else(|| bytes.strip_suffix(b"\n")).unwrap_or(bytes)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_one_line_end_is_removed() {
        for (file, password) in
            [("a", "a"), ("a\n", "a"), ("a\r\n", "a"), (" a \n\n", " a \n"), ("a\r", "a\r")]
        {
            assert_eq!(super::without_line_end(file.as_bytes()), password.as_bytes());
        }
    }
}
