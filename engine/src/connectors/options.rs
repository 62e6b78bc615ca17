//! The `WITH` options of a source, sink or log: typed, checked, and with `${NAME}` expanded only on use.

use std::fmt::Display;
use std::time::Duration;

use tailrace_sql::{Span, WithOption};

use super::Resolver;
use crate::error::{Error, Result};
use crate::time::Time;

/// Options as they were written. Getters return `None` for an option that was not given, and their errors point at it.
#[derive(Debug, Clone, Default)]
pub struct Options(Vec<WithOption>, Resolver);

impl Options {
    pub fn new(given: &[WithOption]) -> Self {
        Self(given.to_vec(), Resolver::default())
    }

    /// The same options, whose `${NAME}` mean what they do to `resolver`.
    pub fn within(&self, resolver: &Resolver) -> Self {
        Self(self.0.clone(), resolver.clone())
    }

    pub fn resolver(&self) -> &Resolver {
        &self.1
    }

    /// Turns the value of every variable that these options use back into `${NAME}`.
    #[cfg_attr(not(any(feature = "kafka", feature = "postgres")), expect(dead_code))]
    pub fn redact(&self, text: &str) -> String {
        self.0.iter().fold(text.to_string(), |text, option| self.1.redact(&option.text, &text))
    }

    /// The options of a quoted path in `FROM` or `COPY`.
    pub fn of_path(path: &str, span: Span) -> Self {
        Self::default().with("path", path, span)
    }

    /// Sets an option.
    pub fn with(self, key: &str, text: &str, span: Span) -> Self {
        let mut options = self.without(&[key]);
        options.0.push(WithOption { key: key.into(), text: text.into(), key_span: span, span });
        options
    }

    /// The rest, for a caller that has dealt with `keys` itself.
    pub fn without(&self, keys: &[&str]) -> Self {
        Self(self.0.iter().filter(|option| !keys.contains(&option.key.as_str())).cloned().collect(), self.1.clone())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, key: &str) -> bool {
        self.find(key).is_some()
    }

    /// Refuses any option but the `known` ones. `what` takes them: `a file source`.
    pub fn allow(&self, what: &str, known: &[&str]) -> Result<()> {
        let Some(option) = self.0.iter().find(|option| !known.contains(&option.key.as_str())) else { return Ok(()) };
        Err(Error::sql(format!("unknown option {} for {what}", option.key))
            .with_hint(format!("it takes {}", known.join(", ")))
            .suggesting(&option.key, known.iter().copied())
            .at(option.key_span))
    }

    /// Refuses any of `keys`, which do not apply `when`: `to Parquet files`.
    pub fn forbid(&self, keys: &[&str], when: &str) -> Result<()> {
        match keys.iter().find_map(|key| self.find(key)) {
            Some(option) => Err(Error::sql(format!("the option {} does not apply {when}", option.key))
                .with_hint("leave it out")
                .at(option.key_span)),
            None => Ok(()),
        }
    }

    /// The value as written, which is safe to print and store.
    pub fn written(&self, key: &str) -> Option<&str> {
        self.find(key).map(|option| option.text.as_str())
    }

    /// Where the value stands; empty if it is not given.
    pub fn span(&self, key: &str) -> Span {
        self.find(key).map_or(Span::empty(), |option| option.span)
    }

    /// The value with `${NAME}` expanded. Never print or store it: see [`written`](Self::written) and [`redact`](Self::redact).
    pub fn text(&self, key: &str) -> Result<Option<String>> {
        self.find(key).map(|option| self.1.expand(&option.text).map_err(|error| error.at(option.span))).transpose()
    }

    /// The value read by `parse`; where that fails, the error says that the option takes `expected`.
    pub fn parsed<T>(&self, key: &str, expected: impl Display, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let invalid = || {
            let written = self.written(key).unwrap_or_default();
            Error::sql(format!("{key} cannot be '{written}'")).with_hint(format!("it takes {expected}"))
        };
        self.text(key)?.map(|text| parse(&text).ok_or_else(|| invalid().at(self.span(key)))).transpose()
    }

    /// One of some words, in any letter case.
    pub fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        let find = |text: &str| choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
        let found = self.parsed(key, words.join(", "), |text| find(text).map(|(_, value)| *value));
        found.map_err(|error| error.suggesting(self.written(key).unwrap_or_default(), words))
    }

    pub fn boolean(&self, key: &str) -> Result<Option<bool>> {
        self.choice(key, &[("true", true), ("false", false)])
    }

    /// A duration above zero.
    pub fn duration(&self, key: &str) -> Result<Option<Time>> {
        self.parsed(key, "a duration above zero, such as '5 minutes' or '5m'", |text| {
            Time::try_from(tailrace_sql::parse_duration(text).ok()?.as_nanos()).ok().filter(|&nanos| nanos > 0)
        })
    }

    /// The same, to wait for.
    pub fn wait(&self, key: &str) -> Result<Option<Duration>> {
        Ok(self.duration(key)?.map(|nanos| Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))))
    }

    /// A number of bytes above zero.
    pub fn size(&self, key: &str) -> Result<Option<u64>> {
        self.parsed(key, "a size above zero, such as '128MB'", tailrace_sql::parse_size)
    }

    /// Names separated by commas; none if the option is not given.
    pub fn list(&self, key: &str) -> Result<Vec<String>> {
        let names = |text: &str| {
            text.split(',').map(|name| Some(name.trim().to_string()).filter(|name| !name.is_empty())).collect()
        };
        Ok(self.parsed(key, "names separated by commas", names)?.unwrap_or_default())
    }

    /// A sink's `key`, as positions in `schema`; none if it has no key.
    #[cfg(any(feature = "kafka", feature = "postgres"))]
    pub fn key_columns(&self, schema: &arrow::datatypes::Schema) -> Result<Vec<usize>> {
        let names: Vec<&str> = schema.fields().iter().map(|field| field.name().as_str()).collect();
        let written = self.list("key")?;
        let unknown = |name: &str| {
            let error = Error::sql(format!("the key has {name} twice, or the query has no such column"));
            error.suggesting(name, names.iter().copied()).at(self.span("key"))
        };
        let found = super::text::match_names(&written, &names).into_iter().zip(&written);
        found.map(|(column, name)| column.ok_or_else(|| unknown(name))).collect()
    }

    fn find(&self, key: &str) -> Option<&WithOption> {
        self.0.iter().find(|option| option.key == key)
    }
}
