//! Imports run one way, between the crates and between the top-level modules of each crate.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// A crate may depend only on those after it. The empty folder is the `rolecall` program's.
const CRATES: [&str; 8] = ["", "migrate", "controller", "agent", "servers", "api", "proxy", "redis"];

/// The modules that each top-level module imports.
type Imports = BTreeMap<String, BTreeSet<String>>;

fn folder_of(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

fn files_under(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flatten().flat_map(|entry| files_under(entry.path())).collect(),
        Err(_) => vec![path],
    }
}

/// Returns the first names of the paths that lead to the crate's root, from a module that is `depth` below it.
fn names_from_root(source: &str, depth: usize) -> BTreeSet<String> {
    let lines = source.lines().take_while(|line| !line.ends_with("mod tests {"));
    // An indented re-export is in an inline module, whose `super` is the file's own module.
    let counts =
        |line: &&str| !line.trim_start().starts_with("//") && !line.starts_with("    pub use super::");
    let code: String = lines.filter(counts).collect();
    let first_name =
        |path: &str| path.trim().split(|it: char| !it.is_alphanumeric() && it != '_').take(1).collect();
    let mut names = BTreeSet::new();
    for prefix in ["crate::".to_owned(), "super::".repeat(depth)] {
        for rest in code.split(&prefix).skip(1) {
            match rest.strip_prefix('{').and_then(|group| group.split_once('}')) {
                Some((group, _)) => names.extend(group.split_terminator(',').map(first_name)),
                None => _ = names.insert(first_name(rest)),
            }
        }
    }
    names
}

fn imports_within(name: &str) -> Imports {
    let (source, mut imports) = (folder_of(name).join("src"), Imports::new());
    for file in files_under(source.clone()) {
        let path = file.strip_prefix(&source).unwrap_or(&file).with_extension("").display().to_string();
        let modules: Vec<_> = path.trim_end_matches("/mod").split('/').collect();
        if !["lib", "main"].contains(&modules[0]) && !path.ends_with("tests") {
            let names = names_from_root(&fs::read_to_string(&file).unwrap_or_default(), modules.len());
            imports
                .entry(modules[0].into())
                .or_default()
                .extend(names.into_iter().filter(|it| it != modules[0]));
        }
    }
    imports
}

/// Removes modules that import none of the others or that none imports, until only circles remain.
fn circles(mut imports: Imports) -> Imports {
    loop {
        let before = imports.clone();
        imports.values_mut().for_each(|names| names.retain(|name| before.contains_key(name)));
        imports.retain(|module, names| !names.is_empty() && before.values().any(|it| it.contains(module)));
        if imports == before {
            return imports;
        }
    }
}

#[test]
fn no_top_level_modules_import_each_other_in_a_circle() {
    let mut faults = Vec::new();
    for name in CRATES {
        let imports = imports_within(name);
        assert!(imports.values().any(|names| !names.is_empty()), "no import was found in {name}/src");
        // The root declares every module, so importing from it would hide a circle.
        for (module, names) in &imports {
            let from_root = names.iter().filter(|it| !imports.contains_key(*it));
            faults.extend(
                from_root.map(|item| format!("{name}/src/{module} imports {item} from the crate's root")),
            );
        }
        let circles = circles(imports).into_iter();
        faults.extend(
            circles.map(|(module, names)| format!("{name}/src/{module} is in a circle with {names:?}")),
        );
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn a_circle_is_found_however_its_imports_are_written() {
    let sources = [
        ("a", "use crate::{b, leaf};", 1),
        ("b", "fn f() { super::super::c::g() }", 2),
        ("c", "use super::a::Item;", 1),
        ("top", "use crate::a;", 1),
        ("leaf", "// See crate::a.\nuse super::sibling;\nmod tests {\nuse crate::top;", 2),
    ];
    let imports = sources.map(|(module, source, depth)| (module.into(), names_from_root(source, depth)));
    assert_eq!(Vec::from_iter(circles(imports.into()).into_keys()), ["a", "b", "c"]);
}

#[test]
fn a_crate_depends_only_on_the_crates_below_it() {
    for (position, name) in CRATES.into_iter().enumerate() {
        let manifest: toml::Table =
            fs::read_to_string(folder_of(name).join("Cargo.toml")).unwrap().parse().unwrap();
        let has = |dependency: &str| manifest["dependencies"].get(dependency).is_some();
        for above in &CRATES[..position] {
            assert!(!has(&format!("rolecall-{above}")), "{name} depends on {above}");
        }
        assert!(!["proxy", "redis"].contains(&name) || !(has("kube") || has("k8s-openapi")), "{name}");
    }
}

#[test]
fn every_reason_of_a_condition_is_given_somewhere() {
    let sources = ["api/src", "controller/src"].into_iter().flat_map(|it| files_under(folder_of(it)));
    let code: String = sources.map(|file| fs::read_to_string(file).unwrap()).collect();
    let words: BTreeSet<_> = code.split(|it: char| !it.is_alphanumeric() && it != ':').collect();
    let table = include_str!("../api/src/resource/reasons.rs").split("\npub enum Reason {").nth(1).unwrap();
    let reasons: Vec<_> = table
        .lines()
        .take_while(|line| *line != "}")
        .filter_map(|line| line.trim().strip_suffix(','))
        .collect();
    assert!(reasons.contains(&"InvalidSpec"), "the table was not found");
    assert_eq!(reasons.iter().find(|reason| !words.contains(&*format!("Reason::{reason}"))), None);
}
