//! Finds the modules that an image bundles. Its entry point would load them, and the agent takes its place.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rolecall_api::layout;
use rolecall_api::stored::membership::Setting;

pub const LOAD_MODULE: &str = "loadmodule";
/// The official Redis images use the first folder, and valkey-bundle uses the second.
pub const FOLDERS: [&str; 2] = ["/usr/local/lib/redis/modules", "/usr/lib/valkey"];
/// Both images' entry points have names that end in this.
const ENTRY_POINT: &str = "docker-entrypoint.sh";
const MAX_SCRIPT_BYTES: u64 = 1 << 20;

/// Gives a line for each module in those folders that neither the settings nor the command load already.
/// A server that is told to load a module twice does not start.
pub fn bundled(folders: &[&str], settings: &[Setting], command: &[String]) -> Vec<Setting> {
    let command = with_scripts(command);
    if command.contains(ENTRY_POINT) {
        return Vec::new();
    }
    let configured = settings.iter().filter(|it| it.key == LOAD_MODULE).filter_map(|it| it.words.first());
    let named: Vec<_> = (configured.map(String::as_str).chain(words(&command)))
        .filter_map(|path| Path::new(path).file_name())
        .collect();
    let modules = folders.iter().flat_map(|folder| modules_in(folder));
    modules
        .filter(|module| module.file_name().is_some_and(|name| !named.contains(&name)))
        .map(|module| Setting::new(LOAD_MODULE, &[&module.to_string_lossy()]))
        .collect()
}

/// The modules are in the order of their names. A server refuses a file that is not executable.
fn modules_in(folder: &str) -> Vec<PathBuf> {
    let is_module = |file: &PathBuf| {
        file.extension().is_some_and(|it| it == "so")
            && file
                .metadata()
                .is_ok_and(|it| it.is_file() && it.len() > 0 && it.permissions().mode() & 0o111 != 0)
    };
    let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut modules: Vec<_> = files.filter(is_module).collect();
    modules.sort();
    modules
}

/// Gives the text of the command, and of the scripts that it names without their comments.
fn with_scripts(command: &[String]) -> String {
    let command = command.join(" ");
    // The configuration file is our own, from an earlier start.
    let may_be_script = |file: &&Path| {
        !file.starts_with(layout::CONFIG_FOLDER)
            && file.metadata().is_ok_and(|it| it.is_file() && it.len() <= MAX_SCRIPT_BYTES)
    };
    let files = words(&command).map(Path::new).filter(may_be_script);
    let scripts: Vec<_> = files.filter_map(|file| fs::read_to_string(file).ok()).collect();
    let lines = scripts.iter().flat_map(|it| it.lines()).filter(|line| !line.trim_start().starts_with('#'));
    lines.fold(command.clone(), |text, line| text + " " + line)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| it.is_whitespace() || "\"';".contains(it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_module_is_loaded_once_and_other_files_are_passed_over() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().to_str().unwrap();
        for (name, text, mode) in [
            ("b.so", "x", 0o755),
            ("a.so", "x", 0o755),
            ("empty.so", "", 0o755),
            ("plain.so", "x", 0o644),
            ("start", "# not a.so\nexec redis-server $1 --loadmodule '/lib/b.so'", 0o755),
        ] {
            fs::write(folder.path().join(name), text).unwrap();
            fs::set_permissions(folder.path().join(name), fs::Permissions::from_mode(mode)).unwrap();
        }
        let loaded = |settings: &[Setting], command: &str| {
            let lines = bundled(&["/no/such/folder", path], settings, &[command.into()]);
            lines.iter().map(|it| it.value().replace(path, "")).collect::<String>()
        };
        assert_eq!(loaded(&[], "redis-server"), "/a.so/b.so");
        assert_eq!(loaded(&[Setting::new(LOAD_MODULE, &["/own/a.so", "x"])], "redis-server"), "/b.so");
        assert_eq!(loaded(&[], "redis-server --loadmodule /own/a.so"), "/b.so");
        assert_eq!(loaded(&[], &format!("sh {path}/start")), "/a.so");
        assert_eq!(loaded(&[], "docker-entrypoint.sh redis-server"), "");
    }
}
