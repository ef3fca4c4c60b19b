//! Follows a page of the docs word for word, in one namespace.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::{CHART, Namespace, run};

pub struct Page {
    /// Its shell blocks that have yet to be taken, each with its heading.
    blocks: Vec<(String, String)>,
    folder: TempDir,
    variables: Vec<(&'static str, PathBuf)>,
}

impl Page {
    /// Its commands run in a folder of their own, with `rolecall` on the PATH, also as a plugin.
    pub fn open(name: &str, namespace: &Namespace, rolecall: &str) -> Result<Self> {
        let (text, mut blocks) = (fs::read_to_string(format!("{CHART}/../../docs/{name}.md"))?, Vec::new());
        for section in text.split("\n## ") {
            let heading = section.lines().next().unwrap_or_default();
            let found = section.split("```sh\n").skip(1).filter_map(|rest| rest.split_once("```"));
            blocks.extend(found.map(|(block, _)| (heading.to_owned(), block.to_owned())));
        }
        let folder = tempfile::tempdir()?;
        let file = |name: &str| folder.path().join(name);
        symlink(Path::new(CHART).parent().context("no folder of charts")?, file("charts"))?;
        ["rolecall", "kubectl-rolecall"].iter().try_for_each(|name| symlink(rolecall, file(name)))?;
        fs::write(file("kubeconfig"), namespace.kubectl("config view --raw")?)?;
        let path = format!("{}:{}", folder.path().display(), std::env::var("PATH")?);
        // Short names then resolve as they do in a pod of that namespace.
        let domain = format!("{}.svc.cluster.local", namespace.name);
        let variables =
            vec![("KUBECONFIG", file("kubeconfig")), ("PATH", path.into()), ("LOCALDOMAIN", domain.into())];
        let page = Self { blocks, folder, variables };
        page.run(&format!("kubectl config set-context --current --namespace {}", namespace.name))
            .map(|_| page)
    }

    /// Takes the next block under that heading.
    pub fn take(&mut self, heading: &str) -> Result<String> {
        let index = self.blocks.iter().position(|(it, _)| it == heading);
        Ok(self.blocks.remove(index.with_context(|| format!("no more commands under {heading}"))?).1)
    }

    pub fn follow(&mut self, heading: &str) -> Result<String> {
        let block = self.take(heading)?;
        self.run(&block)
    }

    /// Runs a script, and returns its standard output and standard error together.
    pub fn run(&self, script: &str) -> Result<String> {
        run(&mut self.command(&format!("exec 2>&1\n{script}")), "")
    }

    pub fn command(&self, script: &str) -> Command {
        let mut shell = Command::new("bash");
        shell
            .args(["-eo", "pipefail", "-c", script])
            .current_dir(self.folder.path())
            .envs(self.variables.clone());
        shell
    }

    pub fn set(&mut self, variable: &'static str, value: &str) {
        self.variables.push((variable, value.into()));
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Returns the headings that have commands left.
    pub fn untaken(&self) -> BTreeSet<&str> {
        self.blocks.iter().map(|(heading, _)| heading.as_str()).collect()
    }
}
