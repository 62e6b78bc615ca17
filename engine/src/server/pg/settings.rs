//! A connection's run-time parameters. Most say how values are written, and can be set only to what is so.

use std::collections::BTreeMap;
use std::time::Duration;

use pgwire::messages::startup::ParameterStatus;

use super::complaint::{Complaint, without_nul};
use super::wire::Wire;

/// Drivers choose their features by the number, and find all that they need in this one.
const SERVER_VERSION: &str = concat!("15.0 (Tailrace ", env!("CARGO_PKG_VERSION"), ")");

struct Parameter {
    name: &'static str,
    default: &'static str,
    /// Whether the client is told of it unasked.
    is_reported: bool,
    values: Values,
}

enum Values {
    /// It stays as it is. These spellings, in lower case and without spaces, mean that too.
    Fixed(&'static [&'static str]),
    Any(fn(&str) -> bool),
}

const fn fixed(name: &'static str, default: &'static str, also: &'static [&'static str]) -> Parameter {
    Parameter { name, default, is_reported: true, values: Values::Fixed(also) }
}

const fn unreported(name: &'static str, default: &'static str, values: Values) -> Parameter {
    Parameter { name, default, is_reported: false, values }
}

const PARAMETERS: [Parameter; 17] = [
    Parameter {
        name: "application_name",
        default: "",
        is_reported: true,
        values: Values::Any(|name| name.len() < 256),
    },
    fixed("client_encoding", "UTF8", &["utf-8", "unicode"]),
    fixed("DateStyle", "ISO, MDY", &["iso", "iso,ymd"]),
    fixed("integer_datetimes", "on", &[]),
    fixed("IntervalStyle", "postgres", &[]),
    fixed("server_encoding", "UTF8", &[]),
    fixed("server_version", SERVER_VERSION, &[]),
    fixed("standard_conforming_strings", "on", &["true"]),
    fixed("TimeZone", "UTC", &["etc/utc", "gmt", "+00:00", "0", "local"]),
    unreported("bytea_output", "hex", Values::Fixed(&[])),
    unreported("client_min_messages", "notice", Values::Any(|level| level_shows_warnings(level).is_some())),
    unreported("default_transaction_isolation", "read committed", Values::Fixed(&[])),
    // All of these ask for the shortest text that reads back exactly.
    unreported("extra_float_digits", "1", Values::Any(|digits| matches!(digits, "1" | "2" | "3"))),
    unreported("search_path", "public", Values::Fixed(&["$user,public"])),
    unreported("server_version_num", "150000", Values::Fixed(&[])),
    unreported("statement_timeout", "0", Values::Any(|text| duration(text).is_some())),
    unreported("transaction_isolation", "read committed", Values::Fixed(&[])),
];

fn level_shows_warnings(level: &str) -> Option<bool> {
    let is_known = ["debug", "log", "info", "notice", "warning", "error"].contains(&&*level.to_lowercase());
    is_known.then(|| !level.eq_ignore_ascii_case("error"))
}

/// A bare number counts milliseconds.
fn duration(text: &str) -> Option<Duration> {
    let millis = text.parse::<u32>().ok().map(|millis| Duration::from_millis(millis.into()));
    millis.or_else(|| tailrace_sql::parse_duration(text).ok())
}

/// The name as it is spelled, if there is such a parameter.
pub fn parameter(name: &str) -> Option<&'static str> {
    find(name).map(|parameter| parameter.name)
}

fn find(name: &str) -> Option<&'static Parameter> {
    PARAMETERS.iter().find(|parameter| parameter.name.eq_ignore_ascii_case(name))
}

#[derive(Default)]
pub struct Settings {
    /// As the client named them. Its token says who it is, and which objects it sees.
    pub user: String,
    pub database: String,
    at_start: BTreeMap<&'static str, String>,
    changed: BTreeMap<&'static str, String>,
}

impl Settings {
    /// Drivers ask here for such things as their own time zone, and go by the answer. So nothing is refused.
    pub fn start_with(&mut self, name: &str, value: String) {
        match (name, find(name)) {
            ("user", _) => self.user = value,
            ("database", _) => self.database = value,
            (_, Some(Parameter { name, values: Values::Any(is_valid), .. })) if is_valid(&value) => {
                self.at_start.insert(name, value);
            }
            _ => {}
        }
    }

    pub fn get(&self, name: &str) -> &str {
        let given = self.changed.get(name).or(self.at_start.get(name));
        given.map_or_else(|| find(name).map_or("", |parameter| parameter.default), String::as_str)
    }

    /// Without a value, it goes back to what it was at the start.
    pub fn set(&mut self, name: &str, value: Option<String>, wire: &mut Wire) -> Result<(), Complaint> {
        let Some(parameter) = find(name) else { return Ok(()) };
        let plain = |text: &str| text.to_lowercase().replace(' ', "");
        match (value, &parameter.values) {
            (None, _) => drop(self.changed.remove(name)),
            (Some(value), Values::Any(is_valid)) if is_valid(&value) => {
                drop(self.changed.insert(parameter.name, value))
            }
            (Some(value), Values::Any(_)) => {
                return Err(Complaint::new("22023", format!("{name} cannot be '{value}'")));
            }
            (Some(value), Values::Fixed(also))
                if plain(&value) == plain(parameter.default) || also.contains(&&*plain(&value)) => {}
            (Some(_), Values::Fixed(_)) => {
                return Err(Complaint::new("0A000", format!("{name} is always '{}' here", parameter.default)));
            }
        }
        self.report(parameter, wire);
        Ok(())
    }

    pub fn reset(&mut self, wire: &mut Wire) {
        self.changed.clear();
        self.report_all(wire);
    }

    pub fn report_all(&self, wire: &mut Wire) {
        PARAMETERS.iter().for_each(|parameter| self.report(parameter, wire));
    }

    fn report(&self, parameter: &Parameter, wire: &mut Wire) {
        if parameter.is_reported {
            wire.send(ParameterStatus::new(parameter.name.into(), without_nul(self.get(parameter.name))));
        }
    }

    pub fn statement_timeout(&self) -> Option<Duration> {
        duration(self.get("statement_timeout")).filter(|timeout| !timeout.is_zero())
    }

    pub fn shows_warnings(&self) -> bool {
        level_shows_warnings(self.get("client_min_messages")).unwrap_or(true)
    }

    /// What a function that drivers call when they connect gives.
    pub fn fact(&self, function: &str) -> String {
        match function {
            "version" => format!("PostgreSQL {SERVER_VERSION}"),
            "current_database" if !self.database.is_empty() => self.database.clone(),
            "current_schema" => "public".into(),
            _ => self.user.clone(),
        }
    }
}
