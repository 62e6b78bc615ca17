//! `INSERT`, `UPDATE` and `DELETE`.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Schema};
use datafusion::physical_expr::PhysicalExpr;
use tailrace_sql::sqlparser::ast::{self, Expr, Ident, ObjectName, SelectItem, SetExpr, Spanned};
use tailrace_sql::{Assignment, ConflictAction, Delete, Insert, ObjectKind, OnConflict, Query, Update};

use super::target::withdrawn;
use super::values::is_default;
use super::{Target, exactly};
use crate::database::catalog::{Catalog, Object, Scope, Writable, column_position, normalized};
use crate::database::connection::Call;
use crate::database::define::positions;
use crate::database::lookup::Lookup;
use crate::delta::{Delta, batch_of};
use crate::error::{Error, Result};
use crate::plan::walk;
use crate::runtime::Watermark;
use crate::state::KeyTable;

/// The `SET` and `WHERE` of an update, planned.
#[derive(Default)]
pub struct Edit {
    /// A stored column and its new value; `None` for its default.
    values: Vec<(usize, Option<Arc<dyn PhysicalExpr>>)>,
    condition: Option<Arc<dyn PhysicalExpr>>,
}

/// What becomes of a row whose key is taken: nothing, or an edit over the old row's columns and then its own.
pub struct Conflict(Option<Edit>);

/// The rows of a query that is just `VALUES`.
fn plain_values(query: &Query) -> Option<&ast::Values> {
    let body = &query.body;
    let is_bare =
        body.with.is_none() && body.order_by.is_none() && body.limit_clause.is_none() && body.pipe_operators.is_empty();
    match &*body.body {
        SetExpr::Values(values)
            if is_bare && !values.rows.iter().flat_map(|row| row.iter()).any(walk::has_subquery) =>
        {
            Some(values)
        }
        _ => None,
    }
}

impl Writable {
    fn assigned(&self, assignment: &Assignment) -> Result<usize> {
        self.position(&assignment.column.value).map_err(|error| error.at(assignment.column.span))
    }

    /// The withdrawal of `old`, and the same rows with new `values` for some stored columns.
    fn replaced(&self, old: &Delta, values: Vec<(usize, Option<ArrayRef>)>) -> Result<Delta> {
        let fields = self.layout.stored.fields();
        let kept = fields
            .iter()
            .map(|field| Ok(old.batch.column(column_position(&self.layout.schema, field.name())?).clone()));
        let mut columns = kept.collect::<Result<Vec<_>>>()?;
        for (column, value) in values {
            columns[column] =
                value.map_or_else(|| self.default_of(column, old.len()), |value| exactly(&value, &fields[column]))?;
        }
        let new = self.admit(&batch_of(&self.layout.stored, columns, old.len())?, &mut Watermark::default())?;
        Delta::concat(&[withdrawn(old), new])
    }
}

impl Edit {
    fn plan(
        writable: &Writable,
        assignments: &[Assignment],
        condition: Option<&Expr>,
        plan: impl Fn(&Expr) -> Result<Arc<dyn PhysicalExpr>>,
    ) -> Result<Self> {
        let value = |assignment: &Assignment| {
            let value = Some(&assignment.value).filter(|value| !is_default(value));
            Ok((writable.assigned(assignment)?, value.map(&plan).transpose()?))
        };
        Ok(Self {
            values: assignments.iter().map(value).collect::<Result<_>>()?,
            condition: condition.map(&plan).transpose()?,
        })
    }

    fn matching(&self, rows: &Delta) -> Result<Delta> {
        let Some(condition) = &self.condition else { return Ok(rows.clone()) };
        let holds = condition.evaluate(&rows.batch)?.into_array(rows.len())?;
        if !matches!(holds.data_type(), DataType::Boolean | DataType::Null) {
            return Err(Error::sql(format!("WHERE needs a condition, not a value of type {}", holds.data_type())));
        }
        rows.filter(cast(&holds, &DataType::Boolean)?.as_boolean())
    }

    fn values(&self, rows: &RecordBatch) -> Result<Vec<(usize, Option<ArrayRef>)>> {
        let evaluate = |value: &Arc<dyn PhysicalExpr>| value.evaluate(rows)?.into_array(rows.num_rows());
        self.values.iter().map(|(column, value)| Ok((*column, value.as_ref().map(evaluate).transpose()?))).collect()
    }
}

impl Conflict {
    fn plan(scope: &Scope<'_>, table: &Object, clause: &OnConflict) -> Result<Self> {
        let (body, writable) = (table.body()?, table.writable()?);
        let mut key = body.feed.as_ref().and_then(|feed| feed.key.clone()).unwrap_or_default();
        let mut named = positions(&body.schema, &clause.target)?;
        key.sort_unstable();
        named.sort_unstable();
        if key.is_empty() || !(named.is_empty() || named == key) {
            return Err(Error::sql(format!("ON CONFLICT must name the primary key of {table}, which needs one"))
                .at(clause.span));
        }
        let ConflictAction::Update { assignments, selection } = &clause.action else { return Ok(Self(None)) };
        let plan = |expr: &Expr| {
            // A column named alone is the old row's.
            let mut expr = expr.clone();
            let _ = walk::edit_exprs(&mut expr, |part| {
                if let Expr::Identifier(name) = part
                    && column_position(&body.schema, &name.value).is_ok()
                {
                    *part = Expr::CompoundIdentifier(vec![Ident::with_quote('"', &*table.name.local), name.clone()]);
                }
                ControlFlow::<()>::Continue(())
            });
            scope.planner().expression(&expr, &[(&table.name.local, &body.schema), ("excluded", &body.schema)])
        };
        Ok(Self(Some(Edit::plan(writable, assignments, selection.as_ref(), plan)?)))
    }

    /// Inserts the rows whose keys are free, deals with the others, and counts those written.
    pub fn resolve(self, target: &mut Target<'_>, stored: &RecordBatch) -> Result<usize> {
        let (table, key) = (target.object, target.key());
        let given = table.writable()?.admit(stored, &mut Watermark::default())?;
        let old = target.rows_like(&given)?;
        // The old rows have distinct keys, so each one's slot is its position.
        let mut keys = KeyTable::new(key.iter().map(|&column| given.batch.column(column).data_type()))?;
        keys.intern(&old.columns(&key), old.len())?;
        let interned = keys.intern(&given.columns(&key), given.len())?;
        let fresh = given.take(&interned.fresh_rows.into())?;
        let Some(edit) = self.0 else { return target.change(fresh.clone()).map(|()| fresh.len()) };
        super::target::check_keys(table, &key, &[&given])
            .map_err(|error| error.with_hint("ON CONFLICT DO UPDATE cannot change a row twice; give each key once"))?;
        let is_taken: Vec<bool> = interned.slots.iter().map(|&slot| (slot as usize) < old.len()).collect();
        let taken: UInt32Array = interned.slots.iter().copied().filter(|&slot| (slot as usize) < old.len()).collect();
        let (old, new) = (old.take(&taken)?, given.filter(&BooleanArray::from(is_taken))?);
        let fields = old.batch.schema_ref().fields();
        let both = Arc::new(Schema::new(fields.iter().chain(fields).cloned().collect::<Vec<_>>()));
        let pairs = edit.matching(&old.with_columns(&both, [old.batch.columns(), new.batch.columns()].concat())?)?;
        let old = pairs.with_columns(old.batch.schema_ref(), pairs.batch.columns()[..fields.len()].to_vec())?;
        let count = fresh.len() + old.len();
        let replaced = table.writable()?.replaced(&old, edit.values(&pairs.batch)?)?;
        target.change(Delta::concat(&[replaced, fresh])?).map(|()| count)
    }
}

impl Call<'_> {
    pub fn insert(&self, insert: &Insert) -> Result<u64> {
        let catalog = self.engine.catalog();
        let object = catalog.resolve(self.namespace, &insert.table, "stream or table")?;
        let (scope, writable) =
            (self.scope(&catalog), object.writable().map_err(|error| error.at(insert.table.span()))?);
        let named = |name: &Ident| writable.position(&name.value).map_err(|error| error.at(name.span));
        let mut positions = insert.columns.iter().map(named).collect::<Result<Vec<_>>>()?;
        if positions.is_empty() {
            positions.extend(0..writable.layout.stored.fields().len());
        }
        let check_width = |width: usize| {
            let error = || Error::sql(format!("{width} values are given for {} columns of {object}", positions.len()));
            if width == positions.len() {
                Ok(())
            } else {
                Err(error().with_hint("name the columns: INSERT INTO t (a, b) ..."))
            }
        };
        let conflict = insert.on_conflict.as_ref().map(|clause| Conflict::plan(&scope, object, clause)).transpose()?;
        let stored = if let Some(values) = plain_values(&insert.source) {
            values.rows.iter().try_for_each(|row| check_width(row.len()))?;
            let column = |(index, &position): (usize, &usize)| {
                writable.cells(&scope, position, &values.rows.iter().map(|row| &row[index]).collect::<Vec<_>>())
            };
            let columns = positions.iter().enumerate().map(column).collect::<Result<Vec<_>>>()?;
            writable.stored(&positions, &columns, values.rows.len())?
        } else {
            let rows = self.collect(&insert.source)?;
            check_width(rows.num_columns())?;
            writable.stored(&positions, rows.columns(), rows.num_rows())?
        };
        self.engine.insert(object, stored, conflict, self.transaction.borrow_mut().as_mut(), &self.watch.control)
    }

    pub fn update(&self, update: &Update) -> Result<u64> {
        self.edit(&update.table, update.alias.as_ref(), &update.assignments, update.selection.as_ref())
    }

    pub fn delete(&self, delete: &Delete) -> Result<u64> {
        self.edit(&delete.table, delete.alias.as_ref(), &[], delete.selection.as_ref())
    }

    /// Updates the rows that meet `condition` or, without `assignments`, deletes them.
    fn edit(
        &self,
        name: &ObjectName,
        alias: Option<&Ident>,
        assignments: &[Assignment],
        condition: Option<&Expr>,
    ) -> Result<u64> {
        let (engine, catalog) = (self.engine, self.engine.catalog());
        let table = catalog.resolve(self.namespace, name, "table")?;
        let writable = table.writable().map_err(|error| error.at(name.span()))?;
        if table.kind != ObjectKind::Table {
            return Err(Error::sql(format!("{table} only grows"))
                .with_hint("UPDATE and DELETE need a table")
                .at(name.span()));
        }
        let apply = |target: &mut Target<'_>, old: Delta, values: Vec<_>| {
            let change = if assignments.is_empty() { withdrawn(&old) } else { writable.replaced(&old, values)? };
            target.change(change).map(|()| old.len())
        };
        let alias = alias.map_or_else(|| table.name.to_string(), normalized);
        if assignments.iter().map(|assignment| &assignment.value).chain(condition).any(walk::has_subquery) {
            let prepared = self.prepare_edit(&catalog, table, &alias, assignments, condition)?;
            let mut state = engine.lock_for_writing(&self.watch.control)?;
            let mut run = self.one_shot_under(&mut state, &prepared)?;
            run.environment.allowance = self.allowance(true);
            let found = self.gather(&run, &prepared)?;
            let (old, computed) = found.columns().split_at(writable.layout.schema.fields().len());
            let (old, mut computed) =
                (batch_of(&writable.layout.schema, old.to_vec(), found.num_rows())?, computed.iter());
            let value = |assignment: &Assignment| {
                Ok((
                    writable.assigned(assignment)?,
                    if is_default(&assignment.value) { None } else { computed.next().cloned() },
                ))
            };
            let values = assignments.iter().map(value).collect::<Result<_>>()?;
            return engine.write(state, table, self.transaction.borrow_mut().as_mut(), |target| {
                apply(target, old.into(), values)
            });
        }
        let scope = self.scope(&catalog);
        let plan = |expr: &Expr| scope.planner().expression(expr, &[(&alias, &writable.layout.schema)]);
        let edit = Edit::plan(writable, assignments, condition, plan)?;
        let lookup = condition.and_then(|condition| Lookup::of_condition(&scope, table, condition));
        let state = engine.lock_for_writing(&self.watch.control)?;
        engine.write(state, table, self.transaction.borrow_mut().as_mut(), |target| {
            let rows = target.rows(lookup.as_ref(), 0)?;
            let allowance = self.allowance(true);
            let matching = rows
                .iter()
                .map(|rows| allowance.check().and_then(|()| edit.matching(rows)))
                .collect::<Result<Vec<_>>>()?;
            if matching.is_empty() {
                return Ok(0);
            }
            let old = Delta::concat(&matching)?.unit_weights()?;
            let values = edit.values(&old.batch)?;
            apply(target, old, values)
        })
    }

    /// The query that gives the rows to be changed, each followed by its new values.
    fn prepare_edit(
        &self,
        catalog: &Catalog,
        table: &Object,
        alias: &str,
        assignments: &[Assignment],
        condition: Option<&Expr>,
    ) -> Result<crate::database::query::Prepared> {
        let quoted = |name: &str| Ident::with_quote('"', name);
        let mut query =
            tailrace_sql::parse_query(&format!("SELECT * FROM {} AS {}", quoted(&table.name.local), quoted(alias)))?;
        if let SetExpr::Select(select) = &mut *query.body.body {
            let values = assignments.iter().map(|assignment| &assignment.value).filter(|value| !is_default(value));
            let item = |(index, expr): (usize, &Expr)| SelectItem::ExprWithAlias {
                expr: expr.clone(),
                alias: quoted(&format!("new {index}")),
            };
            select.projection.extend(values.enumerate().map(item));
            select.selection = condition.cloned();
        }
        self.prepare(catalog, &query)
    }
}
