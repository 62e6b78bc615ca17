//! Runs scripts and prints their results.

use std::sync::Mutex;
use std::time::Instant;

use tailrace::arrow::compute::SortOptions;
use tailrace::arrow::datatypes::Schema;
use tailrace::{Database, Outcome, Rows, Sql};
use tailrace_sql::sqlparser::ast::{Expr, OrderByExpr, OrderByKind};

use crate::failure::{Failure, Result};
use crate::output::{Content, Output, Shape, SortKey};
use crate::script::{Script, Step};
use crate::signals::Control;
use crate::{locked, log, screen, status, text};

/// The most scripts that may be reading one another.
const MAX_SCRIPTS: usize = 16;

pub struct Runner<'a> {
    pub output: Output,
    pub timer: bool,
    /// Whether to say how many rows a write changed.
    pub is_chatty: bool,
    control: &'a Control,
    open_scripts: usize,
}

impl<'a> Runner<'a> {
    pub fn new(control: &'a Control, output: Output) -> Self {
        Self { output, timer: false, is_chatty: false, control, open_scripts: 0 }
    }

    pub fn db(&self) -> &'a Database {
        &self.control.db
    }

    pub fn in_transaction(&self) -> bool {
        self.control.session.in_transaction()
    }

    /// Runs the steps in order, up to the first that fails.
    pub fn script(&mut self, script: &Script) -> Result<()> {
        if self.open_scripts == MAX_SCRIPTS {
            return Err(Failure::new(format!("scripts read one another more than {MAX_SCRIPTS} deep")));
        }
        self.open_scripts += 1;
        let result = script.steps.iter().try_for_each(|step| {
            self.control.check()?;
            match step {
                Step::Statement(sql) => self.statement(sql),
                Step::Command(command) => command.run(self),
            }
        });
        self.open_scripts -= 1;
        result.map_err(|failure| failure.in_file(script.file.as_deref()))
    }

    pub fn statement(&mut self, sql: &Sql) -> Result<()> {
        let started = Instant::now();
        let run = || self.control.session.run(sql.clone()).wait();
        // A shell's jobs run in the background, and are not what the user waits for.
        match if self.is_chatty { run() } else { status::of_jobs(self.db(), run) }? {
            Outcome::Rows(rows) => self.print(sql, rows)?,
            Outcome::Affected(rows) if self.is_chatty => screen::say(&screen::paint().dim(&text::count(rows, "row"))),
            _ => {}
        }
        if self.timer {
            screen::say(&screen::paint().dim(&format!("time: {:.3} s", started.elapsed().as_secs_f64())));
        }
        Ok(())
    }

    pub fn wait_for_jobs(&self) -> Result<()> {
        Ok(status::of_jobs(self.db(), || self.db().wait_for_jobs().wait())?)
    }

    /// Ends the session.
    pub fn end(self) {
        if self.in_transaction() {
            log::warn("a transaction had no COMMIT, and was rolled back");
        }
    }

    fn print(&mut self, sql: &Sql, rows: Rows) -> Result<()> {
        let (shape, monitor) = (shape(sql.text(), &rows), rows.monitor());
        let printer = Mutex::new(self.output.printer(&shape)?);
        let query =
            status::Query { monitor: &monitor, printer: &printer, follows: shape.follows, pipe: self.output.pipe() };
        let mut bytes = Vec::new();
        let mut has_rows = false;
        self.control.set_query(Some(monitor.clone()));
        let result = status::of_query(&query, || {
            rows.blocking().try_for_each(|batch| {
                let batch = batch?;
                has_rows |= batch.num_rows() > 0;
                // Held while writing, so that nothing is drawn between the rows.
                let mut printer = locked(&printer);
                printer.push(&batch, &mut bytes)?;
                self.output.write(&mut bytes)
            })
        });
        self.control.set_query(None);
        if result.is_err() && query.pipe.is_some_and(|pipe| pipe.is_closed()) {
            return Err(Failure::Quit);
        }
        // The rows of a query that follows are good as far as they go. Half of any other result is not.
        if result.is_ok() || shape.follows && has_rows {
            locked(&printer).finish(&mut bytes)?;
            self.output.write(&mut bytes)?;
        }
        result
    }
}

fn shape(statement: &str, rows: &Rows) -> Shape {
    let schema = rows.schema();
    let words: Vec<_> = statement.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty()).take(2).collect();
    let starts = |keywords: &[&str]| {
        keywords.len() <= words.len() && keywords.iter().zip(&words).all(|(a, b)| a.eq_ignore_ascii_case(b))
    };
    let content = if starts(&["SHOW", "CREATE"]) || starts(&["EXPLAIN"]) && schema.fields().len() == 1 {
        Content::Text
    } else if ["SHOW", "DESCRIBE", "DESC", "EXPLAIN"].iter().any(|&keyword| starts(&[keyword])) {
        Content::Listing
    } else {
        Content::Rows
    };
    let order = if rows.is_changes() { sort_keys(statement, &schema) } else { Vec::new() };
    Shape { schema, follows: rows.follows(), is_changes: rows.is_changes(), order, content }
}

/// The leading keys of a query's `ORDER BY` that are columns of its changes.
fn sort_keys(query: &str, schema: &Schema) -> Vec<SortKey> {
    let order_by = tailrace_sql::parse_query(query).ok().and_then(|query| query.body.order_by);
    let Some(OrderByKind::Expressions(keys)) = order_by.map(|order_by| order_by.kind) else { return Vec::new() };
    let fields = &schema.fields()[1..];
    let named = |name: &str| fields.iter().position(|field| field.name().eq_ignore_ascii_case(name));
    let sort_key = |key: &OrderByExpr| {
        let column = match &key.expr {
            Expr::Identifier(name) => named(&name.value)?,
            Expr::CompoundIdentifier(names) => named(&names.last()?.value)?,
            Expr::Value(place) => {
                place.to_string().parse::<usize>().ok()?.checked_sub(1).filter(|&at| at < fields.len())?
            }
            other => named(&other.to_string())?,
        };
        let descending = key.options.asc == Some(false);
        Some(SortKey {
            column,
            options: SortOptions { descending, nulls_first: key.options.nulls_first.unwrap_or(descending) },
        })
    };
    keys.iter().map_while(sort_key).collect()
}
