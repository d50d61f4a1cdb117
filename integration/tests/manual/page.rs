//! Reads the manual's pages.

use std::fs;
use std::mem::take;
use std::path::{Path, PathBuf};

use integration::files;
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

#[derive(Default)]
pub struct Page {
    /// From the top of the repository.
    pub name: String,
    pub text: String,
    pub links: Vec<String>,
    /// What a link can put after `#`.
    pub anchors: Vec<String>,
    pub examples: Vec<Example>,
}

/// An `sh` or `console` block, with what the comments before it say.
#[derive(Default)]
pub struct Example {
    pub line: usize,
    pub steps: Vec<Step>,
    pub not_run: Option<String>,
    /// What its last command ends with.
    pub status: i32,
}

#[derive(Default)]
pub struct Step {
    pub command: String,
    /// What is then typed at gdb's prompt.
    pub gdb: Vec<String>,
}

impl Page {
    pub fn all() -> Vec<Self> {
        let docs = fs::read_dir(files::source("docs")).unwrap();
        let docs = docs.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
        let mut names: Vec<_> = docs.filter(|name| name.ends_with(".md")).collect();
        names.extend(["README.md", "vsbi/README.md"].map(Into::into));
        names.sort();
        names.iter().map(|name| Self::read(name)).collect()
    }

    pub fn read(name: &str) -> Self {
        let text = fs::read_to_string(files::source(name)).expect(name);
        let (mut page, mut example) = (Self::default(), Example::default());
        let (mut words, mut language) = (String::new(), String::new());
        for (event, range) in Parser::new_ext(&text, Options::ENABLE_TABLES).into_offset_iter() {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Start(Tag::Heading { .. }) => words.clear(),
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))) => {
                    language = info.into_string();
                    words.clear();
                }
                Event::Text(more) | Event::Code(more) => words += &more,
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&words)),
                Event::Html(html) => example.take_note(&html),
                Event::End(TagEnd::CodeBlock) if ["sh", "console"].contains(&&*language) => {
                    example.line = text[..range.start].lines().count() + 1;
                    example.take_block(&words, take(&mut language) == "console");
                    page.examples.push(take(&mut example));
                }
                _ => {}
            }
        }
        Self {
            name: name.into(),
            text,
            ..page
        }
    }

    /// Its links within the repository: a path from the top, and an anchor if there is one.
    pub fn own_links(&self) -> impl Iterator<Item = (PathBuf, Option<&str>)> {
        let own = self.links.iter().filter(|link| !link.contains("://"));
        own.map(|link| {
            let mut parts = link.split('#');
            let path = match parts.next().unwrap() {
                "" => PathBuf::from(&self.name),
                file => Path::new(&self.name).with_file_name(file),
            };
            (path, parts.next())
        })
    }
}

/// As GitHub makes one from a heading.
fn anchor(heading: &str) -> String {
    let mut anchor = heading.to_lowercase().replace(' ', "-");
    anchor.retain(|c| c.is_alphanumeric() || "-_".contains(c));
    anchor
}

impl Example {
    fn add_step(&mut self, command: &str) {
        let command = command.split(" # ").next().unwrap().trim().into();
        self.steps.push(Step {
            command,
            gdb: Vec::new(),
        });
    }

    fn take_note(&mut self, html: &str) {
        let comment = html.trim().strip_prefix("<!-- ");
        match comment.and_then(|comment| comment.strip_suffix(" -->")?.split_once(": ")) {
            Some(("given", command)) => self.add_step(command),
            Some(("not run", reason)) => self.not_run = Some(reason.into()),
            Some(("status", status)) => self.status = status.parse().unwrap(),
            _ => {}
        }
    }

    /// In a transcript, only the lines with a prompt are typed.
    fn take_block(&mut self, block: &str, transcript: bool) {
        for line in block.replace("\\\n", " ").lines() {
            let typed = line.strip_prefix(if transcript { "$ " } else { "" });
            if let Some(line) = line.strip_prefix("(gdb) ") {
                self.steps.last_mut().unwrap().gdb.push(line.into());
            } else if let Some(line) = typed.filter(|l| !l.is_empty() && !l.starts_with('#')) {
                self.add_step(line);
            }
        }
        if self
            .steps
            .iter()
            .any(|step| step.command.starts_with("cargo "))
        {
            self.not_run = Some("the host has no cargo".into());
        }
    }
}
