//! Joins with `USING` or `NATURAL`, whose bare column is the value of whichever side has a row.
//!
//! DataFusion lets the bare name, and `*`, mean one side's column whatever the kind of join. Here the join gets a
//! further column for it, placed and named so that DataFusion chooses that one. `a.k` and `b.k` keep their meaning.

mod marking;

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, JoinConstraint, NullEquality, TableReference};
use datafusion::functions::core::expr_fn::coalesce;
use datafusion::logical_expr::expr_rewriter::normalize_col;
use datafusion::logical_expr::{Expr, Filter, Join, JoinType, LogicalPlan, LogicalPlanBuilder, exists, ident};

pub use self::marking::mark;
use super::clauses::Result;

/// Begins the qualifier of a merged column. Of the columns that share a name, `*` shows the one that sorts first.
const MERGED: &str = "!using";

/// A name or message with its merged columns as they are written.
pub fn plain(text: &str) -> String {
    let mut parts = text.split(MERGED);
    let first = parts.next().unwrap_or_default().to_string();
    parts.fold(first, |plain, part| match part.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix('.') {
        Some(rest) => plain + rest,
        None => plain + MERGED + part,
    })
}

/// An ordinary join, which a marker stands for.
#[derive(Debug)]
pub struct Merging {
    kind: JoinType,
    /// `None` for `NATURAL`.
    names: Option<Vec<String>>,
}

impl Merging {
    pub fn plan(&self, marker: usize, left: LogicalPlan, right: LogicalPlan) -> Result<LogicalPlan> {
        let mut names = self.names.clone().unwrap_or_else(|| {
            let named = right.schema().fields().iter().map(|field| field.name().clone());
            named.filter(|name| left.schema().has_column_with_unqualified_name(name)).collect()
        });
        names.sort();
        names.dedup();
        let pairs = Pairs::find(names, &left, &right)?;
        let (left, right, nulls) = (Arc::new(left), Arc::new(right), NullEquality::NullEqualsNothing);
        let join =
            Join::try_new(left, right, pairs.columns.clone(), None, self.kind, JoinConstraint::On, nulls, false)?;
        pairs.merge(LogicalPlan::Join(join), self.kind, marker)
    }
}

/// The columns of a join's two sides that `USING` names.
pub struct Pairs {
    names: Vec<String>,
    pub columns: Vec<(Expr, Expr)>,
}

impl Pairs {
    pub fn find(names: Vec<String>, left: &LogicalPlan, right: &LogicalPlan) -> Result<Self> {
        let pair = |name: &String| Ok((normalize_col(ident(name), left)?, normalize_col(ident(name), right)?));
        Ok(Self { columns: names.iter().map(pair).collect::<Result<_>>()?, names })
    }

    /// `join` with a merged column for each pair. The index of its marker tells those from other joins'.
    pub fn merge(&self, join: LogicalPlan, kind: JoinType, marker: usize) -> Result<LogicalPlan> {
        let (mut shown, mut sharing, mut merged) = (Vec::new(), Vec::new(), Vec::new());
        for column in join.schema().columns() {
            let Some(at) = self.names.iter().position(|name| *name == column.name) else {
                shown.push(Expr::Column(column));
                continue;
            };
            if !merged.contains(&at) {
                let (left, right) = self.columns[at].clone();
                let value = match kind {
                    JoinType::Right => right,
                    JoinType::Full => coalesce(vec![left, right]),
                    _ => left,
                };
                let own = Column::new(Some(TableReference::bare(format!("{MERGED}{marker}"))), &column.name);
                shown.push(value.alias_qualified(own.relation.clone(), &own.name));
                sharing.push(own);
                merged.push(at);
            }
            if column.relation.as_ref().is_some_and(|relation| !relation.table().starts_with(MERGED)) {
                shown.push(Expr::Column(column.clone()));
                sharing.push(column);
            }
        }
        tagged(LogicalPlanBuilder::from(join).project(shown)?.build()?, sharing)
    }
}

/// DataFusion lets a bare name stand for several columns only if the keys of one `USING` join name them all. It also
/// looks into subqueries for that join, so it can be one that is no part of the query.
fn tagged(plan: LogicalPlan, sharing: Vec<Column>) -> Result<LogicalPlan> {
    let on = sharing.into_iter().map(|column| (Expr::Column(column.clone()), Expr::Column(column))).collect();
    let (nothing, nulls) = (Arc::new(LogicalPlan::default()), NullEquality::NullEqualsNothing);
    let tag = Join::try_new(nothing.clone(), nothing, on, None, JoinType::Inner, JoinConstraint::Using, nulls, false)?;
    Filter::try_new(exists(Arc::new(LogicalPlan::Join(tag))), Arc::new(plan)).map(LogicalPlan::Filter)
}

fn is_tag(predicate: &Expr) -> bool {
    let Expr::Exists(search) = predicate else { return false };
    matches!(&*search.subquery.subquery, LogicalPlan::Join(Join { join_constraint: JoinConstraint::Using, .. }))
}

/// Takes the tags away, once all names in `plan` are resolved.
pub fn untagged(plan: LogicalPlan) -> Result<LogicalPlan> {
    let untag = |plan: LogicalPlan| match plan {
        LogicalPlan::Filter(tag) if is_tag(&tag.predicate) => Ok(Transformed::yes(Arc::unwrap_or_clone(tag.input))),
        other => Ok(Transformed::no(other)),
    };
    Ok(plan.transform_up_with_subqueries(untag)?.data)
}
