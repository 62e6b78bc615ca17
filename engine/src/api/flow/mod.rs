//! The fluent builder. It writes SQL, so it can make no plan that SQL does not.

mod parts;

use std::time::Duration;

use arrow::array::RecordBatch;
use datafusion::common::ScalarValue;
use tailrace_sql::quoted;

pub use self::parts::{Call, Window};
use self::parts::{interval, item, items, literal};
use super::{Database, Pending, Rows, Sql};
use crate::error::{Error, Result};

/// A query that is built step by step. Nothing runs, and no mistake is reported, until one of its last steps.
///
/// Expressions are SQL. Give values through [`bind`](Self::bind), never by pasting them in.
///
/// ```
/// use std::time::Duration;
/// use tailrace::{Database, Window};
///
/// let db = Database::in_memory()?;
/// db.execute("CREATE STREAM sales (shop TEXT, amount INT, ts TIMESTAMP, WATERMARK FOR ts AS ts)").wait()?;
/// db.execute("INSERT INTO sales VALUES ('a', 5, '2024-05-13 10:00:00'), ('a', 7, '2024-05-13 10:20:00')").wait()?;
///
/// let hours = db.flow("sales").filter("amount > $1").bind(0).window(Window::tumbling(Duration::from_secs(3600)));
/// let batches = hours.group_by(["shop"]).aggregate(["sum(amount) AS total"]).collect().wait()?;
/// assert_eq!((batches[0].num_rows(), batches[0].num_columns()), (1, 4));
/// # Ok::<(), tailrace::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Flow {
    db: Database,
    select: Result<Select>,
    /// What `aggregate` groups by, and what stateful operators keep their state by.
    keys: Vec<String>,
    parameters: Vec<ScalarValue>,
}

/// The `SELECT` that steps add to for as long as SQL's order of clauses lets them.
#[derive(Debug, Clone, Default)]
struct Select {
    from: String,
    /// Whether `from` is one relation, rather than a chain of joins and calls.
    is_single: bool,
    window: String,
    conditions: Vec<String>,
    columns: Option<String>,
    /// `GROUP BY`, `ORDER BY`, `LIMIT` and `OFFSET`.
    tail: String,
    is_limited: bool,
}

impl Select {
    fn of(relation: String) -> Self {
        Self { from: relation, is_single: true, ..Self::default() }
    }

    fn sql(&self) -> String {
        let conditions: Vec<_> = self.conditions.iter().map(|condition| format!("({condition})")).collect();
        let filter = if conditions.is_empty() { String::new() } else { format!(" WHERE {}", conditions.join(" AND ")) };
        format!(
            "SELECT {} FROM {}{}{filter}{}",
            self.columns.as_deref().unwrap_or("*"),
            self.from,
            self.window,
            self.tail
        )
    }

    fn nested_if(self, nest: bool) -> Self {
        if nest { Self::of(format!("({})", self.sql())) } else { self }
    }

    /// Ready for a `WHERE`, a `WINDOW` or a list of columns.
    fn unselected(self) -> Self {
        let nest = self.columns.is_some() || !self.tail.is_empty();
        self.nested_if(nest)
    }

    /// Nothing but its `FROM`.
    fn bare(self) -> Self {
        let nest = !self.window.is_empty() || !self.conditions.is_empty();
        self.nested_if(nest).unselected()
    }

    fn relation(self) -> String {
        let bare = self.bare();
        let nest = !bare.is_single;
        bare.nested_if(nest).from
    }

    fn followed_by(self, clause: String) -> Self {
        Self { from: self.bare().from + &clause, ..Self::default() }
    }

    fn with_columns(self, columns: String) -> Self {
        Self { columns: Some(columns), ..self.unselected() }
    }

    fn limited(self, clause: String) -> Self {
        let (nest, select) = (self.is_limited, self);
        let select = select.nested_if(nest);
        Self { tail: select.tail + &clause, is_limited: true, ..select }
    }
}

impl Database {
    /// Begins a [`Flow`] at the stream, table or view of this name.
    pub fn flow(&self, name: &str) -> Flow {
        Flow::new(self, quoted(name))
    }

    /// Begins a [`Flow`] at a file, folder or glob.
    pub fn flow_from_path(&self, path: &str) -> Flow {
        Flow::new(self, literal(path))
    }
}

impl Flow {
    fn new(db: &Database, relation: String) -> Self {
        Self { db: db.clone(), select: Ok(Select::of(relation)), keys: Vec::new(), parameters: Vec::new() }
    }

    fn then(self, step: impl FnOnce(Select, &[String]) -> Result<Select>) -> Self {
        Self { select: self.select.and_then(|select| step(select, &self.keys)), ..self }
    }

    fn with(mut self, other: Self, step: impl FnOnce(Select, Select) -> Result<Select>) -> Self {
        if self.parameters.is_empty() {
            self.parameters = other.parameters;
        } else if !other.parameters.is_empty() && other.parameters != self.parameters {
            let error = Error::sql("two flows that meet have different values for $1, $2, ...");
            self.select = Err(error.with_hint("number the parameters through both, and bind them after they meet"));
        }
        self.then(|select, _| step(select, other.select?))
    }

    /// Gives the next parameter, `$1` first, its value.
    pub fn bind(mut self, value: impl Into<ScalarValue>) -> Self {
        self.parameters.push(value.into());
        self
    }

    /// Names these rows, so that a join can tell their columns from the other side's.
    pub fn alias(self, alias: &str) -> Self {
        self.then(|select, _| Ok(Select::of(format!("({}) AS {}", select.sql(), quoted(alias)))))
    }

    /// Keeps the rows that satisfy `condition`.
    pub fn filter(self, condition: &str) -> Self {
        self.then(|select, _| {
            let mut select = select.unselected();
            select.conditions.push(item(condition)?);
            Ok(select)
        })
    }

    /// Replaces each row by these expressions, which may have an `AS name`.
    pub fn select(self, columns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.then(|select, _| Ok(select.with_columns(items(columns)?.join(", "))))
    }

    /// Adds a column.
    pub fn map(self, name: &str, expression: &str) -> Self {
        self.then(|select, _| Ok(select.with_columns(format!("*, {} AS {}", item(expression)?, quoted(name)))))
    }

    /// Repeats each row for every element of `list`, which is added as a column.
    pub fn flat_map(self, name: &str, list: &str) -> Self {
        self.then(|select, _| Ok(select.with_columns(format!("*, unnest({}) AS {}", item(list)?, quoted(name)))))
    }

    /// Sets the keys of the next [`aggregate`](Self::aggregate), and of the stateful operators before it.
    pub fn group_by(self, keys: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        match items(keys) {
            Ok(keys) => Self { keys, ..self },
            Err(error) => self.then(|_, _| Err(error)),
        }
    }

    /// The same as [`group_by`](Self::group_by): the keys that state is kept by also spread the work over threads.
    pub fn repartition(self, keys: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.group_by(keys)
    }

    /// Adds `window_start` and `window_end`, by which the next [`aggregate`](Self::aggregate) also groups.
    pub fn window(self, window: Window) -> Self {
        self.then(|select, _| {
            let nest = !select.window.is_empty();
            Ok(Select { window: window.sql()?, ..select.nested_if(nest).unselected() })
        })
    }

    /// Gives one row a group: the keys, the window's bounds if there is one, and these aggregates.
    pub fn aggregate(self, aggregates: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let grouped = self.then(|select, keys| {
            let select = select.unselected();
            let bounds =
                ["window_start", "window_end"].map(String::from).into_iter().filter(|_| !select.window.is_empty());
            let columns: Vec<_> = keys.iter().cloned().chain(bounds).chain(items(aggregates)?).collect();
            Ok(Select { columns: Some(columns.join(", ")), tail: " GROUP BY ALL".into(), ..select })
        });
        Self { keys: Vec::new(), ..grouped }
    }

    /// Pairs rows that satisfy `on` and whose event times are at most `within` apart.
    pub fn join_within(self, other: Self, within: Duration, on: &str) -> Self {
        self.with(other, |left, right| {
            Ok(left.followed_by(format!(" JOIN {} WITHIN {} ON {}", right.relation(), interval(within), item(on)?)))
        })
    }

    /// Adds the columns of the rows of `table` that satisfy `on`, or NULLs where none does.
    pub fn lookup(self, table: &str, on: &str) -> Self {
        self.then(|select, _| Ok(select.followed_by(format!(" LEFT JOIN {} ON {}", quoted(table), item(on)?))))
    }

    /// Runs a stateful operator for each key.
    pub fn call(self, call: Call) -> Self {
        self.then(|select, keys| Ok(select.followed_by(call.sql(keys)?)))
    }

    /// Keeps one of each set of equal rows.
    pub fn distinct(self) -> Self {
        self.then(|select, _| Ok(select.with_columns("DISTINCT *".into())))
    }

    /// Keeps each key's first row.
    pub fn deduplicate(self) -> Self {
        self.call(Call::new("deduplicate"))
    }

    /// Keeps this fraction of the rows, the same ones on every run.
    pub fn sample(self, fraction: f64) -> Self {
        self.call(Call::new("sample").argument(&format!("{fraction:?}")))
    }

    /// Keeps a row at least `gap` after its key's last kept row.
    pub fn throttle(self, gap: Duration) -> Self {
        self.call(Call::new("throttle").argument(&interval(gap)))
    }

    /// Keeps a row whose key's next row is more than `gap` later, or never comes.
    pub fn debounce(self, gap: Duration) -> Self {
        self.call(Call::new("debounce").argument(&interval(gap)))
    }

    /// Adds the column `fold`: for each key, `step` over the row and `acc`, which is its last value or `initial`.
    pub fn scan(self, initial: &str, step: &str) -> Self {
        let mut fold = Call::new("fold").argument(initial);
        fold.arguments.push(("acc -> ".into(), step.to_string()));
        self.call(fold)
    }

    /// Gives each key's latest value of [`scan`](Self::scan).
    pub fn reduce(self, initial: &str, step: &str) -> Self {
        self.scan(initial, step).aggregate(["last_value(fold) AS fold"])
    }

    /// Orders the rows by an expression, for a [`limit`](Self::limit) or for the result.
    pub fn sort(self, by: &str, descending: bool) -> Self {
        self.then(|select, _| {
            let direction = if descending { " DESC" } else { "" };
            Ok(Select { tail: format!(" ORDER BY {}{direction}", item(by)?), ..select.unselected() })
        })
    }

    /// Keeps the first `rows` rows.
    pub fn limit(self, rows: u64) -> Self {
        self.then(|select, _| match select.tail.rsplit_once(" OFFSET ").filter(|_| select.is_limited) {
            Some((before, skipped)) if !before.contains(" LIMIT ") => {
                Ok(Select { tail: format!("{before} LIMIT {rows} OFFSET {skipped}"), ..select })
            }
            _ => Ok(select.limited(format!(" LIMIT {rows}"))),
        })
    }

    /// Leaves out the first `rows` rows.
    pub fn skip(self, rows: u64) -> Self {
        self.then(|select, _| Ok(select.limited(format!(" OFFSET {rows}"))))
    }

    /// The rows that satisfy `condition`, and all the others.
    pub fn branch(self, condition: &str) -> (Self, Self) {
        let others = item(condition).map(|condition| format!("({condition}) IS NOT TRUE"));
        (self.clone().filter(condition), self.filter(others.as_deref().unwrap_or(condition)))
    }

    /// The rows of both flows, whose columns are matched by position.
    pub fn merge(self, other: Self) -> Self {
        self.with(other, |first, second| Ok(Select::of(format!("(({}) UNION ALL ({}))", first.sql(), second.sql()))))
    }

    /// The query that the steps so far have made.
    pub fn to_sql(&self) -> Result<String> {
        self.select.as_ref().map(Select::sql).map_err(Clone::clone)
    }

    fn run<T: Send + 'static>(
        self,
        statement: impl FnOnce(String) -> String,
        work: impl FnOnce(Database, Sql) -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        let text = self.to_sql().map(statement);
        Pending::new(move || work(self.db, self.parameters.into_iter().fold(Sql::new(text?), Sql::bind)))
    }

    /// Reads what is there now, closes all windows and gives the final rows.
    pub fn collect(self) -> Pending<Vec<RecordBatch>> {
        self.run(|query| query, |db, sql| db.query(sql).wait()?.batches().wait())
    }

    /// Follows the input, and gives each row once, when it is final: `EMIT FINAL`.
    pub fn stream(self) -> Pending<Rows> {
        self.run(|query| query + " EMIT FINAL", |db, sql| db.query(sql).wait())
    }

    /// Follows the input, and gives additions and withdrawals: `EMIT CHANGES`.
    pub fn changes(self) -> Pending<Rows> {
        self.run(|query| query + " EMIT CHANGES", |db, sql| db.query(sql).wait())
    }

    /// Passes each batch of [`stream`](Self::stream) to `action`, until the query ends or `action` fails.
    pub fn for_each(self, mut action: impl FnMut(RecordBatch) -> Result<()> + Send + 'static) -> Pending<()> {
        let rows = self.stream();
        Pending::new(move || rows.wait()?.blocking().try_for_each(|batch| action(batch?)))
    }

    /// Starts a job that writes the rows to a sink with these `WITH` options.
    pub fn sink(self, name: &str, options: &[(&str, &str)]) -> Pending<()> {
        let options: Vec<_> =
            options.iter().map(|(key, value)| format!("{} = {}", quoted(key), literal(value))).collect();
        let create = |query| format!("CREATE SINK {} WITH ({}) AS {query}", quoted(name), options.join(", "));
        self.run(create, |db, sql| db.execute(sql).wait().map(drop))
    }
}
