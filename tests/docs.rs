//! Every link in the manual leads somewhere, and the index leads to every page.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[derive(Default)]
struct Page {
    links: Vec<String>,
    anchors: BTreeSet<String>,
}

fn pages_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let all = paths.flat_map(|path| if path.is_dir() { pages_under(&path) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|it| it == "md")).collect()
}

/// Anchors are spelt as GitHub spells them.
fn read(path: &Path) -> Page {
    let (text, mut page, mut heading) =
        (fs::read_to_string(path).unwrap_or_default(), Page::default(), String::new());
    for event in Parser::new_ext(&text, Options::ENABLE_TABLES) {
        match event {
            Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                page.links.push(dest_url.into_string())
            }
            Event::Start(Tag::Heading { .. }) => heading.clear(),
            Event::Text(text) | Event::Code(text) => heading += &text.to_lowercase().replace(' ', "-"),
            Event::End(TagEnd::Heading(_)) => {
                page.anchors
                    .insert(heading.replace(|it: char| !it.is_alphanumeric() && !"-_".contains(it), ""));
            }
            _ => {}
        }
    }
    page
}

/// Returns the file that a link on that page leads to, or `None` if the file or the anchor does not exist.
fn follow(page: &Path, link: &str) -> Option<PathBuf> {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.into() } else { page.with_file_name(file) }.canonicalize().ok()?;
    (anchor.is_empty() || read(&target).anchors.contains(anchor)).then_some(target)
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_that_exist() {
    let root = Path::new(ROOT);
    let pages = pages_under(&root.join("docs"))
        .into_iter()
        .chain(["README.md", "CHANGELOG.md"].map(|it| root.join(it)));
    let links: Vec<_> =
        pages.flat_map(|page| read(&page).links.into_iter().map(move |link| (page.clone(), link))).collect();
    let broken: Vec<_> =
        links.iter().filter(|(page, link)| !link.contains("://") && follow(page, link).is_none()).collect();
    assert!(broken.is_empty(), "{broken:#?}");
    assert!(links.len() > 100, "the links were not found");
    assert_eq!(follow(&root.join("README.md"), "docs/runbook.md#no-such-heading"), None);
}

#[test]
fn the_indexes_lead_to_every_page() {
    let docs = Path::new(ROOT).join("docs").canonicalize().unwrap();
    let indexes = [docs.join("README.md"), docs.join("contributing/README.md")];
    let targets =
        |index: &PathBuf| Vec::from_iter(read(index).links.iter().filter_map(|link| follow(index, link)));
    let listed: BTreeSet<_> = indexes.iter().flat_map(targets).chain(indexes.clone()).collect();
    assert_eq!(pages_under(&docs).into_iter().find(|page| !listed.contains(page)), None);
}
