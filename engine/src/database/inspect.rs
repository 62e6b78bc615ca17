//! Looking inside: `EXPLAIN`, `CHECK VIEW`, and the table function that reads an operator's state.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Float32Type, Float64Type, Schema};
use datafusion::catalog::{MemTable, TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::logical_expr::Expr;
use tailrace_sql::sqlparser::ast::{ObjectName, Spanned};
use tailrace_sql::{ExplainFormat, ObjectKind, Statement};

use super::connection::Call;
use super::define::{creation, goal_of};
use super::feed::{self, Contents};
use super::output::{feed_of, present, with_op_column};
use super::show::{table, texts};
use super::tenant::Namespace;
use super::{DEFAULT_NAMESPACE, Engine};
use crate::delta::{Delta, batch_of};
use crate::error::{Error, Result};
use crate::runtime::{Style, explain, operators_of};
use crate::state::SavedRows;

pub const STATE_FUNCTION: &str = "state";

impl Call<'_> {
    pub fn explain(&self, statement: &Statement, analyze: bool, format: ExplainFormat) -> Result<RecordBatch> {
        let style = if format == ExplainFormat::Graphviz { Style::Graphviz } else { Style::Text };
        let nothing = || Error::sql("EXPLAIN takes a query, or a CREATE that has one");
        let (query, goal) = match (statement, creation(statement)) {
            (Statement::Query(query), _) => (query, self.goal_of(query.emit)),
            (_, Some((kind, create))) => {
                let query = create.query.as_ref().ok_or_else(nothing)?;
                (query, goal_of(kind, create, query, self.engine.is_replay()))
            }
            _ => return Err(nothing()),
        };
        let catalog = self.engine.catalog();
        let mut elsewhere = Vec::new();
        let mut text = if analyze {
            // It runs over what is there now, and ends.
            let prepared = self.prepare_for(&catalog, query, goal)?;
            let (run, planned) = (self.one_shot(&prepared)?, &prepared.planned);
            match &prepared.errand {
                Some(errand) => {
                    elsewhere = errand.rows(planned, &run, None, &mut |_| Ok(()))?.figures;
                    explain(planned, style)
                }
                None => run.analyze(planned, &self.engine.session, style)?,
            }
        } else {
            let planned = self.scope(&catalog).planner().query(query, goal)?;
            if let Some(remote) = &self.engine.options.remote {
                elsewhere = remote.explain(&planned, goal, &self.engine.environment.pool)?;
            }
            explain(&planned, style)
        };
        let lead = if style == Style::Graphviz { "\n// " } else { "\n" };
        text.extend(elsewhere.iter().map(|line| format!("{lead}{}", line.replace('\n', " "))));
        table(vec![("plan", texts(&text.lines().collect::<Vec<_>>(), |line| line.to_string()))])
    }

    /// The changes that would turn a view into the answer of its query: none, if it is right.
    pub fn check_view(&self, name: &ObjectName) -> Result<RecordBatch> {
        let catalog = self.engine.catalog();
        let view = catalog.resolve(self.namespace, name, "materialized view")?;
        let (Some(query), ObjectKind::MaterializedView) = (&view.create.query, view.kind) else {
            return Err(Error::sql(format!("{view} is not a materialized view")).at(name.span()));
        };
        let schema = &view.body()?.schema;
        let prepared = self.prepare(&catalog, query).map_err(Error::unplaced)?;
        let mut state = self.engine.caught_up(&self.watch.control)?;
        state.check_current(view)?;
        let kept = feed_of(&mut state.feeds, view.id)?.present(self.engine.now())?;
        let run = self.one_shot_under(&mut state, &prepared)?;
        drop(state);
        let fresh = self.gather(&run, &prepared)?;
        let mut difference = Contents::new(schema.clone(), Vec::new())?;
        let withdrawals = kept.iter().map(super::write::withdrawn);
        for rows in withdrawals.chain([fresh.into()]) {
            difference.apply(&rows.with_columns(schema, rows.batch.columns().iter().map(rounded).collect())?)?;
        }
        Ok(present(difference.read(&difference.slots())?, &with_op_column(schema)?)?.batch)
    }
}

/// Floating-point sums may differ in their last digits with the order of their terms.
fn rounded(column: &ArrayRef) -> ArrayRef {
    match column.data_type() {
        DataType::Float64 => {
            let round = |value: f64| format!("{value:.8e}").parse().unwrap_or(value) + 0.0;
            Arc::new(column.as_primitive::<Float64Type>().unary::<_, Float64Type>(round))
        }
        DataType::Float32 => {
            let round = |value: f32| format!("{value:.4e}").parse().unwrap_or(value) + 0.0;
            Arc::new(column.as_primitive::<Float32Type>().unary::<_, Float32Type>(round))
        }
        _ => column.clone(),
    }
}

/// `state('job' [, 'operator' [, 'table']])`. A name may be left out where there is only one to choose from.
#[derive(Debug)]
pub struct StateFunction(pub Weak<Engine>);

#[derive(Default)]
struct Tables(BTreeMap<String, Vec<RecordBatch>>);

impl SavedRows for Tables {
    fn add(&mut self, table: &str, mut rows: RecordBatch) -> Result<()> {
        rows.remove_column(rows.num_columns() - 1);
        self.0.entry(table.into()).or_default().push(rows);
        Ok(())
    }

    fn remove(&mut self, _table: &str, _ids: Vec<u64>) -> Result<()> {
        Ok(())
    }
}

fn choose(what: &str, wanted: Option<&str>, names: Vec<String>) -> Result<String> {
    let found = match (wanted, &names[..]) {
        (None, [only]) => Some(only),
        _ => names.iter().find(|name| wanted.is_some_and(|wanted| name.eq_ignore_ascii_case(wanted))),
    };
    found.cloned().ok_or_else(|| {
        let problem = wanted.map_or(format!("name the {what}"), |wanted| format!("there is no {what} {wanted}"));
        Error::sql(problem)
            .with_hint(format!("there are: {}", if names.is_empty() { "none".into() } else { names.join(", ") }))
    })
}

impl StateFunction {
    fn rows(&self, namespace: &str, arguments: &[Expr]) -> Result<Vec<RecordBatch>> {
        let usage = || Error::sql("state takes one to three texts").with_hint("state('job', 'operator', 'table')");
        let names = arguments
            .iter()
            .map(|argument| match argument {
                Expr::Literal(value, _) => value.try_as_str().flatten().ok_or_else(usage),
                _ => Err(usage()),
            })
            .collect::<Result<Vec<&str>>>()?;
        let (engine, 1..=3) = (self.0.upgrade().ok_or_else(usage)?, names.len()) else { return Err(usage()) };
        let mut state = engine.lock()?;
        let object = state.catalog.get(namespace, names[0], "job")?.clone();
        let mut operators: Vec<String> = operators_of(&object.job_plan()?.root).into_iter().map(|(id, _)| id).collect();
        operators.extend((names.get(1) == Some(&feed::OPERATOR)).then(|| feed::OPERATOR.to_string()));
        let operator = choose("operator", names.get(1).copied(), operators)?;
        if operator == feed::OPERATOR {
            let rows = feed_of(&mut state.feeds, object.id)?.present(engine.now())?;
            return rows.into_iter().map(|rows: Delta| Ok(rows.unit_weights()?.batch)).collect();
        }
        let mut tables = Tables::default();
        state.job_mut(&object)?.task.as_mut().map_err(|error| error.clone())?.flow.inspect(&operator, &mut tables)?;
        if tables.0.is_empty() {
            return Ok(Vec::new());
        }
        let table = choose("table", names.get(2).copied(), tables.0.keys().cloned().collect())?;
        Ok(tables.0.remove(&table).unwrap_or_default())
    }
}

impl TableFunctionImpl for StateFunction {
    fn call_with_args(&self, arguments: TableFunctionArgs) -> datafusion::common::Result<Arc<dyn TableProvider>> {
        let namespace = arguments.session().config().get_extension::<Namespace>();
        let batches = self.rows(namespace.as_ref().map_or(DEFAULT_NAMESPACE, |named| &*named.0), arguments.exprs())?;
        let schema = batches.first().map_or_else(|| Arc::new(Schema::empty()), RecordBatch::schema);
        let alike = |rows: &RecordBatch| batch_of(&schema, rows.columns().to_vec(), rows.num_rows());
        Ok(Arc::new(MemTable::try_new(schema.clone(), vec![batches.iter().map(alike).collect::<Result<_>>()?])?))
    }
}
