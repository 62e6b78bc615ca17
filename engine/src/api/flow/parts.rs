//! The parts of a [`Flow`](super::Flow)'s steps, and how each is written as SQL.

use std::time::Duration;

use datafusion::sql::sqlparser::ast::SetExpr;
use tailrace_sql::quoted;

use crate::error::{Error, Result};

pub(super) fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub(super) fn interval(duration: Duration) -> String {
    format!("INTERVAL '{} microseconds'", duration.as_micros())
}

/// Checks that `text` is one item of a `SELECT` list, so that it cannot reach into the query around it.
pub(super) fn item(text: &str) -> Result<String> {
    let whole = format!("SELECT\n{text}\n, 0");
    let parsed = tailrace_sql::parse_query(&whole).map_err(|error| Error::from(error).unplaced().context(text))?;
    let is_one =
        matches!(&*parsed.body.body, SetExpr::Select(select) if select.projection.len() == 2 && select.from.is_empty());
    match is_one && parsed.body.order_by.is_none() && parsed.body.limit_clause.is_none() {
        // The line break ends any comment.
        true => Ok(if text.contains("--") { format!("{text}\n") } else { text.to_string() }),
        false => Err(Error::sql(format!("{text} is not one expression"))),
    }
}

pub(super) fn items(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<String>> {
    texts.into_iter().map(|text| item(text.as_ref())).collect()
}

/// The shape of a window, for [`Flow::window`](super::Flow::window).
#[derive(Debug, Clone)]
#[must_use]
pub struct Window {
    kind: &'static str,
    parameters: Vec<String>,
    on: Option<String>,
}

impl Window {
    fn new(kind: &'static str, parameters: String) -> Self {
        Self { kind, parameters: vec![parameters], on: None }
    }

    fn with(mut self, parameter: String) -> Self {
        self.parameters.push(parameter);
        self
    }

    /// Windows of one size, end to end.
    pub fn tumbling(size: Duration) -> Self {
        Self::new("TUMBLING", format!("SIZE {}", interval(size)))
    }

    /// Windows of one size, of which one starts every `advance`.
    pub fn hopping(size: Duration, advance: Duration) -> Self {
        Self::new("HOPPING", format!("SIZE {}, ADVANCE BY {}", interval(size), interval(advance)))
    }

    /// A tumbling start, with an end that grows by `advance`.
    pub fn cumulating(size: Duration, advance: Duration) -> Self {
        Self { kind: "CUMULATING", ..Self::hopping(size, advance) }
    }

    /// A key's rows that are at most `gap` apart.
    pub fn session(gap: Duration) -> Self {
        Self::new("SESSION", interval(gap))
    }

    /// Every `count` rows of a key, in event-time order.
    pub fn rows(count: u64) -> Self {
        Self::new("TUMBLING", format!("SIZE {count} ROWS"))
    }

    /// How long after its end a window still takes rows.
    pub fn grace(self, grace: Duration) -> Self {
        self.with(format!("GRACE PERIOD {}", interval(grace)))
    }

    /// Moves the windows' starts.
    pub fn offset(self, offset: Duration) -> Self {
        self.with(format!("OFFSET {}", interval(offset)))
    }

    /// Aligns the windows to a zone such as `Europe/Paris`.
    pub fn time_zone(self, zone: &str) -> Self {
        self.with(format!("TIME ZONE {}", literal(zone)))
    }

    /// The column that is the event time, where there is a choice.
    pub fn on(self, column: &str) -> Self {
        Self { on: Some(column.to_string()), ..self }
    }

    pub(super) fn sql(&self) -> Result<String> {
        let on = self.on.as_deref().map(item).transpose()?.map(|on| format!(" ON {on}"));
        Ok(format!(" WINDOW {} ({}){}", self.kind, self.parameters.join(", "), on.unwrap_or_default()))
    }
}

/// A use of a stateful operator, for [`Flow::call`](super::Flow::call).
#[derive(Debug, Clone)]
#[must_use]
pub struct Call {
    name: String,
    /// Each argument's expression, and what is written before it.
    pub(super) arguments: Vec<(String, String)>,
    order_by: Option<String>,
    ttl: Option<Duration>,
    alias: Option<String>,
}

impl Call {
    /// The built-in or registered operator of this name.
    pub fn new(name: &str) -> Self {
        Self { name: name.to_string(), arguments: Vec::new(), order_by: None, ttl: None, alias: None }
    }

    /// The next argument by position.
    pub fn argument(mut self, expression: &str) -> Self {
        self.arguments.push((String::new(), expression.to_string()));
        self
    }

    /// An argument by name.
    pub fn named(mut self, name: &str, expression: &str) -> Self {
        self.arguments.push((format!("{} => ", quoted(name)), expression.to_string()));
        self
    }

    /// Takes rows in the order of this event time, rather than as they arrive.
    pub fn order_by(self, time: &str) -> Self {
        Self { order_by: Some(time.to_string()), ..self }
    }

    /// Starts a key afresh after this long without a row.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// Names the call's columns and its state.
    pub fn alias(self, alias: &str) -> Self {
        Self { alias: Some(alias.to_string()), ..self }
    }

    pub(super) fn sql(&self, keys: &[String]) -> Result<String> {
        let argument = |(before, expression): &(String, String)| Ok(format!("{before}{}", item(expression)?));
        let arguments = self.arguments.iter().map(argument).collect::<Result<Vec<_>>>()?.join(", ");
        let over = [
            (!keys.is_empty()).then(|| format!("PARTITION BY {}", keys.join(", "))),
            self.order_by.as_deref().map(item).transpose()?.map(|time| format!("ORDER BY {time}")),
            self.ttl.map(|ttl| format!("TTL {}", interval(ttl))),
        ];
        let over = over.into_iter().flatten().collect::<Vec<_>>().join(" ");
        let alias = self.alias.as_deref().map(|alias| format!(" AS {}", quoted(alias))).unwrap_or_default();
        Ok(format!(" CALL {}({arguments}) OVER ({over}){alias}", quoted(&self.name)))
    }
}
