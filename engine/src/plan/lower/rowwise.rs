//! The nodes that take each row by itself: projection, filter, labelling, `UNNEST` and `UNION ALL`.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::functions::core::expr_fn::get_field;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{self as logical, Expr, ExprSchemable, LogicalPlan, Projection, Union};
use tailrace_sql::WindowKind;

use super::relation::{Rel, Selection, extended, hash, listed, name_at, named};
use super::stateful::Planning;
use super::{Lowering, Need, always_changes};
use crate::error::{Error, Result};
use crate::operators::Emit;
use crate::operators::aging::{AgingSpec, Limit};
use crate::operators::project::{Filter, ShowWatermark};
use crate::operators::unnest::Unnest;
use crate::operators::window::Label;
use crate::plan::conditions::age_limit;
use crate::plan::derive::{derive, shape, time_windows};
use crate::plan::guards::as_condition;
use crate::plan::logical::{Clause, Streaming};
use crate::plan::shortcuts::with_shortcuts;
use crate::plan::time_columns::column;
use crate::plan::window_functions::top_n;
use crate::plan::{Bound, Goal, Kind, Node};

impl Need {
    /// The names of the needed columns.
    pub(super) fn names<'a>(
        &'a self,
        schema: &'a DFSchema,
    ) -> impl Iterator<Item = Option<datafusion::common::Column>> + 'a {
        self.columns.iter().map(|&index| name_at(schema, index))
    }

    /// The needed columns that a streaming node passes on, as positions in its inputs.
    pub(super) fn passed_by(&self, node: &Streaming) -> BTreeSet<usize> {
        self.columns.iter().filter_map(|&index| node.passed.get(index).copied()).collect()
    }
}

/// The filter beneath the nodes of `plan` that only pick or rename columns, and `exprs` over its columns.
fn over_filter(plan: &LogicalPlan, exprs: Vec<Expr>) -> Option<(&logical::Filter, Vec<Expr>)> {
    let (input, columns): (&LogicalPlan, Vec<Expr>) = match plan {
        LogicalPlan::Filter(filter) => return Some((filter, exprs)),
        LogicalPlan::Projection(projection) if projection.expr.iter().all(|expr| expr.try_as_col().is_some()) => {
            (&projection.input, projection.expr.clone())
        }
        LogicalPlan::SubqueryAlias(alias) => {
            (&alias.input, alias.input.schema().columns().into_iter().map(Expr::Column).collect())
        }
        _ => return None,
    };
    let rename = |part: Expr| match &part {
        Expr::Column(name) => Ok(Transformed::yes(columns[plan.schema().index_of_column(name)?].clone())),
        _ => Ok(Transformed::no(part)),
    };
    let renamed = exprs.into_iter().map(|expr| Some(expr.transform_up(rename).ok()?.data));
    over_filter(input, renamed.collect::<Option<_>>()?)
}

/// One of `selected` that calls a function, and that `filter` computes for every row: `SELECT f(x) AS y ... WHERE y > 0`.
fn tested_and_selected(filter: &logical::Filter, selected: &[Expr]) -> Option<Expr> {
    let operand = match split_conjunction(&filter.predicate).first()? {
        first if first.short_circuits() => return None,
        Expr::BinaryExpr(comparison) => &comparison.left,
        Expr::IsNotNull(operand) => operand,
        Expr::Like(like) => &like.expr,
        Expr::InList(list) => &list.expr,
        _ => return None,
    };
    let operand = Expr::clone(operand).unalias();
    let calls = operand.exists(|part| Ok(matches!(part, Expr::ScalarFunction(_)))).ok()?;
    let is_plain = calls && !filter.predicate.is_volatile() && top_n(filter).is_none();
    selected.iter().map(|expr| expr.clone().unalias()).find(|expr| is_plain && *expr == operand)
}

impl Lowering<'_> {
    pub(super) fn projection(&mut self, projection: &Projection, need: &Need) -> Result<Rel> {
        let exprs: Vec<Expr> = need.columns.iter().map(|&index| projection.expr[index].clone()).collect();
        let nothing = || Need { columns: BTreeSet::new(), ..*need };
        if let Some((filter, exprs)) = over_filter(&projection.input, exprs.clone())
            && let Some(shared) = tested_and_selected(filter, &exprs)
            && !need.ordered
        {
            let used = nothing().using(exprs.iter().chain([&filter.predicate]), filter.input.schema());
            let input = self.lower(&filter.input, &used)?;
            let selected = self.filter_sharing(input, &filter.predicate, &exprs, &shared)?;
            return selected.renamed(need.names(&projection.schema));
        }
        let input = self.lower(&projection.input, &nothing().using(&exprs, projection.input.schema()))?;
        self.select(input, &exprs)?.renamed(need.names(&projection.schema))
    }

    /// `exprs` of the rows that satisfy `predicate`, with `shared` computed once for both.
    fn filter_sharing(&mut self, input: Rel, predicate: &Expr, exprs: &[Expr], shared: &Expr) -> Result<Rel> {
        // What the rows and columns mean is the same as without sharing.
        let conjuncts = || split_conjunction(predicate).into_iter().cloned();
        let chosen_by = input.lineage_of(&conjunction(conjuncts()).unwrap_or_else(|| predicate.clone()))?;
        let rows = input.clone().rows_chosen_by(chosen_by).rows;
        let lineage = exprs.iter().map(|expr| input.lineage_of(&expr.clone().unalias())).collect::<Result<_>>()?;

        let columns: Vec<_> = input.schema.columns().into_iter().map(Expr::Column).chain([shared.clone()]).collect();
        let input = self.select(input, &columns)?;
        let computed = column(&input.schema, columns.len() - 1);
        let reusing = |expr: Expr| {
            let reuse = |part: Expr| {
                Ok(if part == *shared { Transformed::yes(computed.clone()) } else { Transformed::no(part) })
            };
            Ok(expr.transform_down(reuse)?.data)
        };
        let exprs = exprs.iter().cloned().map(reusing).collect::<Result<Vec<_>>>()?;
        let kept = Selection::of(&input.schema, &Need::new(Emit::Final).using(&exprs, &input.schema).columns).exprs;
        let filtered = self.keep_rows(input, conjuncts().map(reusing).collect::<Result<_>>()?, &kept)?;
        Ok(Rel { lineage, ..self.select(Rel { rows, ..filtered }, &exprs)? })
    }

    pub(super) fn renamed(&mut self, input: &LogicalPlan, names: &DFSchema, need: &Need) -> Result<Rel> {
        let lowered = self.lower(input, need)?;
        let position = |name: Option<_>| input.schema().maybe_index_of_column(&name?);
        let renamed: Vec<_> = lowered.names().map(|name| name_at(names, position(name)?)).collect();
        lowered.renamed(renamed)
    }

    pub(super) fn filter(&mut self, filter: &logical::Filter, need: &Need) -> Result<Rel> {
        let schema = filter.input.schema();
        let input = self.lower(&filter.input, &need.clone().using([&filter.predicate], schema))?;
        let kept = Selection::of(schema, &need.columns).exprs;
        let ages = |conjunct: &Expr| matches!(self.goal, Goal::Changes { .. }) && age_limit(conjunct, schema).is_some();
        let (aging, plain): (Vec<Expr>, Vec<Expr>) =
            split_conjunction(&filter.predicate).into_iter().cloned().partition(ages);
        if aging.is_empty() {
            return self.keep_rows(input, plain, &kept);
        }
        let all: Vec<_> = input.schema.columns().into_iter().map(Expr::Column).collect();
        let input = self.keep_rows(input, plain, &all)?;
        let mut selection = Selection { exprs: kept };
        let limits = aging.iter().filter_map(|conjunct| age_limit(conjunct, schema));
        let limits: Vec<_> = limits
            .map(|age| Limit { column: selection.add(age.time), offset: age.offset, is_start: age.is_start })
            .collect();
        let input = self.select(input, &selection.exprs)?;
        let (names, meaning) = (
            input.names(),
            format!("{:?}", limits.iter().map(|l| (l.column, l.offset, l.is_start)).collect::<Vec<_>>()),
        );
        let bounded_by = limits.iter().any(|limit| !limit.is_start).then(|| "the clock".to_string());
        let spec = AgingSpec { schema: input.node.schema.clone(), limits };
        self.timing.insert("now()".into());
        let planning = Planning::new(spec, vec![input], meaning, format!("shows rows while {}", listed(&aging)));
        let changes = Some(always_changes("a filter on now()"));
        self.add(Planning { watermarks: vec![Bound::Now], bounded_by, changes, ..planning }, names)
    }

    /// The rows of `input` that satisfy all `conjuncts`, with at least the columns `kept`.
    pub(super) fn keep_rows(&mut self, input: Rel, conjuncts: Vec<Expr>, kept: &[Expr]) -> Result<Rel> {
        let Some(predicate) = conjunction(conjuncts) else { return Ok(input) };
        let compiled = as_condition(self.compile(&predicate, &input.schema, input.changing())?);
        let compiled = with_shortcuts(compiled, &input.node.schema)?;
        let positions = kept.iter().filter_map(Expr::try_as_col).map(|column| input.schema.index_of_column(column));
        let positions = positions.collect::<Result<Vec<_>, _>>()?;
        let (chosen_by, schema) = (input.lineage_of(&predicate)?, Arc::new(input.node.schema.project(&positions)?));
        let lineage = positions.iter().map(|&position| input.lineage[position]).collect();
        let filter =
            Filter { predicate: compiled, text: listed([&predicate]), kept: positions, schema: schema.clone() };
        let filtered = Rel { lineage, ..input }.through(filter, schema, "filter")?.rows_chosen_by(chosen_by);
        filtered.renamed(kept.iter().map(|expr| expr.try_as_col().cloned()))
    }

    pub(super) fn show_watermark(&mut self, node: &Streaming, need: &Need) -> Result<Rel> {
        let input = self.lower(&node.inputs[0], &Need { columns: need.passed_by(node), ..*need })?;
        let shown = node.passed.len();
        let schema = extended(&input.node.schema, "_watermark", node.schema.field(shown).data_type().clone());
        let names = input.names().chain([name_at(&node.schema, shown)]);
        input.through(ShowWatermark { schema: schema.clone() }, schema, "_watermark")?.renamed(names)
    }

    pub(super) fn label(&mut self, plan: &LogicalPlan, node: &Streaming, need: &Need) -> Result<Rel> {
        let Clause::Window { kind, grace } = &*node.clause else { return Err(Error::internal("not a window")) };
        if matches!(kind, WindowKind::Session { .. } | WindowKind::Rows { .. }) {
            return Err(Error::sql("a session or ROWS window cannot label rows, as its bounds depend on other rows")
                .with_hint("aggregate, and use window_start and window_end only outside the aggregates; or CALL session_window(ts)"));
        }
        let (below, passed) = (&node.inputs[0], need.passed_by(node));
        let mut selection = Selection::of(below.schema(), &passed);
        let time = selection.add(&node.exprs[0]);
        let input = self.lower(below, &Need { columns: passed.clone(), ..*need }.using(&node.exprs, below.schema()))?;
        let clock = shape(below)?.clock_or_end(&node.exprs[0], below.schema());
        let input = self.select(input, &selection.exprs)?.judged_by(&clock)?;
        let label = Label::new(&input.node.schema, time, time_windows(node, kind)?, *grace);
        let meaning = format!("{} {} {grace}", input.lineage[time], super::aggregate::describe(kind));
        let others = std::iter::repeat_n(None, selection.exprs.len() - passed.len());
        let bounds = [0, 1].map(|bound| name_at(&node.schema, node.passed.len() + bound));
        let (names, schema) = (input.names().take(passed.len()).chain(others).chain(bounds), label.schema());
        let labelled = input.through_with_bounds(label, schema, &meaning, derive(plan)?.bounds.unwrap_or_default())?;
        labelled.rows_chosen_by(meaning).renamed(names)
    }

    pub(super) fn unnest(&mut self, unnest: &logical::Unnest, need: &Need) -> Result<Rel> {
        let below = unnest.input.schema();
        // Each output column as an expression over the input, and how many levels of list are then to come off it.
        let (mut exprs, mut depths, mut names) = (Vec::new(), Vec::new(), Vec::new());
        for (index, &source) in unnest.dependency_indices.iter().enumerate() {
            let nth = unnest.dependency_indices[..index].iter().filter(|&&other| other == source).count();
            let list = unnest.list_type_columns.iter().filter(|(other, _)| *other == source).nth(nth);
            if list.is_some() || need.columns.contains(&index) {
                exprs.push(match below.field(source).data_type() {
                    DataType::Struct(fields) if unnest.struct_type_columns.contains(&source) => {
                        get_field(column(below, source), fields[nth].name().as_str())
                    }
                    _ => column(below, source),
                });
                depths.push(list.map_or(0, |(_, list)| list.depth));
                names.push(name_at(&unnest.schema, index));
            }
        }
        let input = self.lower(&unnest.input, &Need { columns: BTreeSet::new(), ..*need }.using(&exprs, below))?;
        let mut rows = self.select(input, &exprs)?;
        for level in (1..=depths.iter().copied().max().unwrap_or(0)).rev() {
            let lists: Vec<usize> = (0..depths.len()).filter(|&index| depths[index] >= level).collect();
            let mut fields: Vec<Field> = rows.node.schema.fields().iter().map(|field| field.as_ref().clone()).collect();
            for &list in &lists {
                let element = datafusion::common::utils::list_ndims(fields[list].data_type()) > 0;
                let element = match fields[list].data_type() {
                    DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) if element => {
                        item
                    }
                    other => return Err(Error::sql(format!("UNNEST cannot take {other}"))),
                };
                fields[list] = Field::new(fields[list].name(), element.data_type().clone(), true);
                rows.lineage[list] = hash(format_args!("unnest {}", rows.lineage[list]));
            }
            let meaning = format!("{:?}", lists.iter().map(|&list| rows.lineage[list]).collect::<Vec<_>>());
            let schema = Arc::new(Schema::new(fields));
            let spec = Unnest { lists, nulls: unnest.options.null_handling, schema: schema.clone() };
            rows = rows.through(spec, schema, "unnest")?.rows_chosen_by(meaning);
        }
        rows.renamed(names)
    }

    pub(super) fn union(&mut self, plan: &LogicalPlan, union: &Union, need: &Need) -> Result<Rel> {
        if need.ordered {
            self.timing.insert("the order of arrival across the inputs of UNION ALL".into());
        }
        let mut inputs = Vec::new();
        for input in &union.inputs {
            let lowered = self.lower(input, &Need { ordered: false, ..need.clone() })?;
            let as_union = |&index: &usize| {
                column(input.schema(), index).cast_to(union.schema.field(index).data_type(), &lowered.schema)
            };
            let exprs = need.columns.iter().map(as_union).collect::<Result<Vec<_>, _>>()?;
            inputs.push(self.select(lowered, &exprs)?);
        }
        let each = |part: &dyn Fn(&Rel) -> u64| hash(format_args!("{:?}", inputs.iter().map(part).collect::<Vec<_>>()));
        let (rows, schema) = (each(&|input| input.rows), inputs[0].node.schema.clone());
        let lineage = (0..need.columns.len()).map(|index| each(&|input| input.lineage[index])).collect();
        let (changes, bounds) =
            (inputs.iter().find_map(|input| input.changes.clone()), derive(plan)?.bounds.unwrap_or_default());
        let (named, bound_count) = (named(&schema, need.names(&union.schema))?, bounds.len());
        let inputs = inputs.into_iter().map(|input| input.node).collect();
        let node = Node { kind: Kind::Union, inputs, schema, changing: changes.is_some(), bounds, meaning: rows };
        Ok(Rel { node: Arc::new(node), schema: named, rows, lineage, bounds: bound_count, changes })
    }
}
