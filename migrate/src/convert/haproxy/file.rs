//! Parses a haproxy.cfg into sections of lines.
//!
//! Each word remembers whether it has been dealt with. The report names all the others, so nothing is lost
//! silently.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use super::words::{self, Variables, Word, is_listed};

const MAX_BYTES: usize = 4 << 20;
const MAX_SECTIONS: usize = 1000;
const KINDS: &str = "global defaults listen frontend backend resolvers userlist peers mailers program cache ring \
    http-errors log-forward fcgi-app crt-store traces acme";

pub struct ConfigFile {
    pub sections: Vec<Section>,
    variables: Variables,
}

pub struct Section {
    pub header: ConfigLine,
    pub lines: Vec<ConfigLine>,
    /// The index of the earlier section whose defaults this one inherits.
    defaults: Option<usize>,
}

pub struct ConfigLine {
    pub number: usize,
    pub words: Vec<Word>,
}

pub fn is_config(text: &str) -> bool {
    let mut firsts = lines(text).filter_map(|line| line.split('#').next()?.split_whitespace().next());
    firsts.next().is_some_and(|first| is_listed(KINDS, first) || first == ".if")
}

impl ConfigFile {
    pub fn parse(text: &str, environment: &BTreeMap<String, String>) -> Result<Self> {
        // The environment stays out of the words, so that no password is taken from it.
        let (mut file, mut size) = (Self { sections: Vec::new(), variables: Variables::new() }, 0);
        for (number, line) in (1..).zip(lines(text)) {
            let words = words::split(line, &file.variables).with_context(|| format!("line {number}"))?;
            size += words.iter().map(|word| word.bytes.len() + 1).sum::<usize>();
            ensure!(
                size <= MAX_BYTES && file.sections.len() <= MAX_SECTIONS,
                "it has over 4 MiB or {MAX_SECTIONS} sections; keep only those about Redis"
            );
            if !words.is_empty() {
                let line = ConfigLine { number, words };
                file.add(line, environment).with_context(|| format!("line {number}"))?;
            }
        }
        for (name, value) in environment {
            file.variables.entry(name.clone()).or_insert_with(|| value.clone().into());
        }
        Ok(file)
    }

    /// Returns the section and the defaults that it inherits, the nearest first.
    pub fn lineage<'a>(&'a self, section: &'a Section) -> impl Iterator<Item = &'a Section> {
        std::iter::successors(Some(section), |section| self.sections.get(section.defaults?))
    }

    /// Returns the line in force that begins with these words. The lines that it overrides count as carried over.
    pub fn setting<'a>(&'a self, section: &'a Section, start: &[&str]) -> Option<&'a ConfigLine> {
        in_force(self.lineage(section).flat_map(|section| section.lines.iter().rev()), start)
    }

    pub fn global(&self, keyword: &str) -> Option<&ConfigLine> {
        let globals = self.sections.iter().filter(|section| section.kind() == "global");
        in_force(globals.flat_map(|section| &section.lines).rev(), &[keyword])
    }

    /// Returns a word with its variables replaced.
    pub fn value(&self, line: &ConfigLine, index: usize) -> Result<String> {
        match line.words.get(index) {
            Some(word) if word.has_variable => self.expand(word.text()).with_context(|| line.place()),
            Some(word) => Ok(word.text().into()),
            None => bail!("{}: a value is missing at its end; add it", line.place()),
        }
    }

    pub fn expand(&self, text: &str) -> Result<String> {
        words::expand(text, &self.variables)
    }

    fn add(&mut self, mut line: ConfigLine, environment: &BTreeMap<String, String>) -> Result<()> {
        // Such a line would pass for a setting that we do not know, and a server could go missing.
        ensure!(
            line.word(0).bytes().all(|byte| byte.is_ascii_graphic())
                && (line.word(0) == "tcp-check" || !line.mentions("\u{a0}")),
            "it has a no-break space or another hidden character; type it again"
        );
        match (line.word(0), line.words.get(2)) {
            (".if" | ".elif" | ".else" | ".endif", _) => {
                bail!("only HAProxy can decide a conditional block; keep the branch that applies")
            }
            (kind, _) if is_listed(KINDS, kind) => {
                let defaults = self.defaults_for(&line)?;
                let lines = line.take_bind().into_iter().collect();
                line.carry(if line.word(0) == "global" || line.word(1) == "from" { 1 } else { 2 });
                if let Some(from) = line.place_of_from() {
                    line.carry_at(from, 2);
                }
                self.sections.push(Section { header: line, lines, defaults });
                return Ok(());
            }
            (verb @ ("setenv" | "presetenv"), Some(value)) if !value.has_variable => {
                let name = line.word(1);
                if verb == "setenv" || !(environment.contains_key(name) || self.variables.contains_key(name))
                {
                    self.variables.insert(name.into(), value.bytes.clone());
                }
                line.carry(3);
            }
            _ => {}
        }
        self.sections.last_mut().context("it is in no section; begin one before it")?.lines.push(line);
        Ok(())
    }

    fn defaults_for(&self, header: &ConfigLine) -> Result<Option<usize>> {
        let is_defaults = |section: &Section| section.kind() == "defaults";
        let Some(from) = header.place_of_from() else {
            let inherits = ["listen", "frontend", "backend"].contains(&header.word(0));
            return Ok(self.sections.iter().rposition(is_defaults).filter(|_| inherits));
        };
        let is_it = |section: &Section| is_defaults(section) && section.name() == header.word(from + 1);
        let found = self.sections.iter().rposition(is_it);
        found.map(Some).context("no earlier defaults have that name; add them")
    }
}

impl Section {
    pub fn kind(&self) -> &str {
        self.header.word(0)
    }

    pub fn name(&self) -> &str {
        self.header.word(1)
    }

    pub fn all<'a>(&'a self, keyword: &'a str) -> impl Iterator<Item = &'a ConfigLine> {
        self.lines.iter().filter(move |line| line.word(0) == keyword)
    }

    pub fn has(&self, keyword: &str) -> bool {
        self.all(keyword).next().is_some()
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.lines.iter().any(|line| line.mentions(text))
    }

    pub fn is_among(&self, sections: &[&Self]) -> bool {
        sections.iter().any(|other| other.header.number == self.header.number)
    }
}

impl ConfigLine {
    /// Returns an empty word beyond the end of the line.
    pub fn word(&self, index: usize) -> &str {
        self.words.get(index).map_or("", Word::text)
    }

    pub fn starts_with(&self, start: &[&str]) -> bool {
        start.iter().enumerate().all(|(index, word)| self.word(index) == *word)
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.words.iter().any(|word| word.text().contains(text))
    }

    pub fn place(&self) -> String {
        format!("line {}", self.number)
    }

    /// Marks its first `count` words as dealt with, so that they are not named among the rest.
    pub fn carry(&self, count: usize) -> &Self {
        self.carry_at(0, count)
    }

    pub fn carry_at(&self, start: usize, count: usize) -> &Self {
        self.words.iter().skip(start).take(count).for_each(|word| word.is_carried.set(true));
        self
    }

    pub fn carry_all(&self) -> &Self {
        self.carry(self.words.len())
    }

    pub fn is_carried(&self, index: usize) -> bool {
        self.words.get(index).is_none_or(|word| word.is_carried.get())
    }

    fn place_of_from(&self) -> Option<usize> {
        (1..=2).find(|index| self.word(*index) == "from")
    }

    /// Before HAProxy 1.6, a section's header could give its address, as in `listen redis :6379`.
    fn take_bind(&mut self) -> Option<Self> {
        (["listen", "frontend"].contains(&self.word(0)) && self.word(2).contains(':')).then(|| {
            let keyword = Word { bytes: "bind".into(), ..Word::default() };
            Self { number: self.number, words: vec![keyword, self.words.remove(2)] }
        })
    }
}

fn in_force<'a>(
    latest_first: impl Iterator<Item = &'a ConfigLine>,
    start: &[&str],
) -> Option<&'a ConfigLine> {
    let mut matching = latest_first.filter(|line| line.starts_with(start));
    let found = matching.next();
    matching.for_each(|line| _ = line.carry(start.len() + 1));
    found
}

fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split(if text.contains('\n') { '\n' } else { '\r' })
}
