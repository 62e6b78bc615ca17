//! The files that a path names, their order, and what their folders say.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::sync::Arc;

use glob::{MatchOptions, Pattern};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;

use super::format::Formats;
use crate::connectors::{Entry, Location, Resolver};
use crate::error::{Error, Result};

/// The endings of files that are still being written under another name than their own.
const TEMPORARY: [&str; 7] = [".tmp", ".part", ".partial", ".crdownload", ".inprogress", "._COPYING_", "~"];

/// Which files share a partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Grouping {
    One,
    Folder,
    File,
}

/// A file's path below the root, which stays the same when the root moves; empty where the root is the file.
/// Ordered as people count: `part-2` before `part-10`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Key(pub Arc<str>);

impl Ord for Key {
    fn cmp(&self, other: &Self) -> Ordering {
        runs(&self.0).cmp(runs(&other.0)).then_with(|| self.0.cmp(&other.0))
    }
}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The characters of a name, with each run of digits as one that compares by value, padded with zeros or not.
fn runs(name: &str) -> impl Iterator<Item = (u8, usize, &[u8])> {
    name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()).map(|run| match run[0] {
        b'0'..=b'9' => {
            let digits = &run[run.iter().take_while(|&&digit| digit == b'0').count()..];
            (b'0', digits.len(), digits)
        }
        b'/' => (0, 0, run),
        other => (other, 0, run),
    })
}

impl Grouping {
    pub fn partition(self, key: &Key) -> &str {
        match self {
            Self::One => "",
            Self::Folder => key.0.rsplit_once('/').map_or("", |(folder, _)| folder),
            Self::File => &key.0,
        }
    }
}

/// A file as it was listed.
#[derive(Debug)]
pub struct File {
    pub key: Key,
    /// Its path for messages and `_file`, with variables unexpanded.
    pub name: Arc<str>,
    pub entry: Entry,
}

impl File {
    /// The `column=value` folders on its path.
    pub fn folder_values(&self) -> Vec<(String, Option<String>)> {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let pairs = self.name.rsplit('/').skip(1).filter_map(|folder| folder.split_once('='));
        let mut values: Vec<_> = (pairs.filter(|(column, value)| !column.is_empty() && !value.contains("${")))
            .map(|(column, value)| {
                let is_null = matches!(value, "__HIVE_DEFAULT_PARTITION__" | "NULL");
                (decode(column), (!is_null).then(|| decode(value)))
            })
            .collect();
        values.reverse();
        values
    }

    /// Names the file in an error that does not name it yet.
    pub fn blame(&self, error: Error) -> Error {
        let is_named =
            error.message().contains(&*self.name) || error.message().contains(&self.entry.location.to_string());
        if is_named { error } else { error.context(&self.name) }
    }
}

/// What a `path` option names.
#[derive(Debug)]
pub struct Root {
    pub written: String,
    resolver: Resolver,
    whole: Location,
    glob: Option<Glob>,
    /// The files of a split, which stand in for a listing.
    pub only: Option<Vec<Arc<File>>>,
    /// The files that a warning has said are left out.
    passed_over: Mutex<HashSet<String>>,
}

#[derive(Debug)]
struct Glob {
    /// The folders before the first wildcard, as they are shown and where they are.
    shown: String,
    base: Location,
    pattern: Pattern,
    parts: Vec<Pattern>,
}

impl Root {
    pub fn new(written: &str, resolver: &Resolver) -> Result<Self> {
        let path = resolver.expand(written)?;
        let resolve = |path: &str| resolver.resolve(path).map_err(|error| resolver.redacted(written, error));
        let mut glob = None;
        if let Some(wildcard) = path.find(['*', '?', '[']) {
            let (base, rest) = path.split_at(path[..wildcard].rfind('/').map_or(0, |slash| slash + 1));
            let rest = rest.trim_end_matches('/');
            let shown = written
                .trim_end_matches('/')
                .strip_suffix(rest)
                .map_or_else(|| resolver.redact(written, base), String::from);
            let base = resolve(if base.is_empty() { "." } else { base })?;
            // What is no valid pattern can still be a name.
            let parts = rest.split('/').map(Pattern::new).collect::<Result<_, _>>();
            glob = Pattern::new(rest).ok().zip(parts.ok()).map(|(pattern, parts)| Glob { shown, base, pattern, parts });
        }
        Ok(Self {
            written: written.into(),
            resolver: resolver.clone(),
            whole: resolve(&path)?,
            glob,
            only: None,
            passed_over: Mutex::default(),
        })
    }

    pub fn is_local(&self) -> bool {
        self.whole.local().is_some()
    }

    /// The name to show for a file or a partition.
    pub fn name(&self, key: &str) -> String {
        match &self.glob {
            _ if key.is_empty() => self.written.clone(),
            Some(glob) if !self.is_literal() => format!("{}{key}", glob.shown),
            _ => format!("{}/{key}", self.written.trim_end_matches('/')),
        }
    }

    pub fn location_of(&self, key: &Key) -> Location {
        self.glob.as_ref().filter(|_| !self.is_literal()).map_or(&self.whole, |glob| &glob.base).join(&key.0)
    }

    /// Whether something here has this very name, though it holds wildcards.
    fn is_literal(&self) -> bool {
        self.whole.local().is_some_and(|path| path.exists())
    }

    /// The files that are here now, empty ones too, in natural order.
    pub fn list(&self, formats: &Formats) -> Result<Vec<Arc<File>>> {
        if let Some(files) = &self.only {
            return Ok(files.clone());
        }
        let is_shown = |name: &str| !name.starts_with(['_', '.']) && !TEMPORARY.iter().any(|end| name.ends_with(end));
        let (prefix, entries) = match &self.glob {
            Some(glob) if !self.is_literal() => (glob.shown.clone(), glob.list(is_shown)?),
            _ => {
                let file = if self.written.ends_with('/') { None } else { self.whole.stat()? };
                if let Some(entry) = file {
                    if entry.size == 0 && self.whole.local().is_some_and(|path| path.exists() && !path.is_file()) {
                        let error = Error::io(format!("{} is a pipe or a device, not a file", self.written));
                        return Err(error.with_hint("send it to standard input, and use connector = 'stdin'"));
                    }
                    return Ok(vec![Arc::new(File { key: Key("".into()), name: self.written.as_str().into(), entry })]);
                }
                let mut entries = self.whole.list_where(&is_shown)?;
                entries.retain(|entry| formats.belongs(&entry.relative) || self.pass_over(entry));
                (format!("{}/", self.written.trim_end_matches('/')), entries)
            }
        };
        let file = |entry: Entry| {
            let (key, name) = (Key(entry.relative.as_str().into()), format!("{prefix}{}", entry.relative).into());
            Arc::new(File { key, name, entry })
        };
        let mut files: Vec<_> = entries.into_iter().map(file).collect();
        files.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        Ok(files)
    }

    /// Warns once that a file is left out, and returns false.
    fn pass_over(&self, entry: &Entry) -> bool {
        if entry.size > 0 && self.passed_over.lock().insert(entry.relative.clone()) {
            let name = self.name(&entry.relative);
            tracing::warn!("{name} is not read, since its name does not suit the format; a glob in path would take it");
        }
        false
    }

    /// Whether this names a folder that is there, even if it is empty.
    pub fn is_folder(&self) -> bool {
        self.whole.local().is_some_and(|path| path.is_dir())
    }

    /// The error for a path that names nothing.
    pub fn not_found(&self) -> Error {
        let what = if self.glob.is_some() { "no file matches" } else { "there is no file or folder" };
        let error = Error::io(format!("{what} '{}'", self.written));
        // The names beside a confined path may be outside its sandbox.
        let Some(path) = self.whole.local().filter(|_| !self.resolver.is_confined()) else { return error };
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let beside = std::fs::read_dir(folder).into_iter().flatten().flatten().take(10_000);
        let names: Vec<_> = beside.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        let error =
            if path.is_relative() { error.with_hint("paths are relative to the working directory") } else { error };
        if self.written.contains("${") {
            error
        } else {
            error.suggesting(self.whole.name(), names.iter().map(String::as_str))
        }
    }

    pub fn redacted(&self, error: Error) -> Error {
        self.resolver.redacted(&self.written, error)
    }
}

impl Glob {
    fn list(&self, is_shown: impl Fn(&str) -> bool) -> Result<Vec<Entry>> {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let names_hidden = |part: &Pattern| !is_shown(part.as_str());
        let wanted =
            |name: &str| self.parts.iter().any(|part| part.matches(name) && (is_shown(name) || names_hidden(part)));
        let mut entries = self.base.list_where(&wanted)?;
        entries.retain(|entry| self.pattern.matches_with(&entry.relative, options));
        Ok(entries)
    }
}
