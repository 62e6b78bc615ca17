//! Top-N: a bounded ranking function, and `ORDER BY ... LIMIT`.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::Column;
use datafusion::logical_expr::{Expr, FetchType, Filter, Limit, LogicalPlan, SkipType, SortExpr};

use super::relation::{Rel, Selection, extended, keyed_by, listed, name_at};
use super::stateful::Planning;
use super::{Lowering, Need};
use crate::error::{Error, Result};
use crate::operators::rank::{RankSpec, Ranking};
use crate::plan::derive::shape;
use crate::plan::window_functions::TopN;

pub struct Ranked<'a> {
    pub input: &'a LogicalPlan,
    pub partition: &'a [Expr],
    pub order: &'a [SortExpr],
    pub ranking: Ranking,
    pub offset: usize,
    pub limit: Option<usize>,
    /// The rank's name, if it is needed.
    pub rank: Option<Column>,
}

/// The rows to skip, and the most to give.
pub fn range_of(limit: &Limit) -> Result<(usize, Option<usize>)> {
    match (limit.get_skip_type()?, limit.get_fetch_type()?) {
        (SkipType::Literal(skip), FetchType::Literal(fetch)) => Ok((skip, fetch)),
        _ => Err(Error::sql("LIMIT and OFFSET must be constants")),
    }
}

impl Lowering<'_> {
    pub(super) fn top_n(&mut self, filter: &Filter, top: &TopN<'_>, need: &Need) -> Result<Rel> {
        let schema = filter.input.schema();
        let (mut used, last) = (need.clone().using(&top.rest, schema), schema.fields().len() - 1);
        let ranked = Ranked {
            input: top.input,
            partition: &top.function.params.partition_by,
            order: &top.function.params.order_by,
            ranking: top.ranking,
            offset: 0,
            limit: Some(top.limit),
            rank: used.columns.take(&last).and_then(|last| name_at(schema, last)),
        };
        let top_rows = self.rank(&ranked, &used)?;
        self.keep_rows(top_rows, top.rest.clone(), &Selection::of(schema, &need.columns).exprs)
    }

    pub(super) fn limit(&mut self, limit: &Limit, need: &Need) -> Result<Rel> {
        let (input, order) = match &*limit.input {
            LogicalPlan::Sort(sort) => (&*sort.input, &sort.expr[..]),
            unsorted => (unsorted, &[][..]),
        };
        let (offset, limit) = range_of(limit)?;
        if order.is_empty() {
            self.timing.insert("LIMIT without ORDER BY".into());
        }
        self.rank(
            &Ranked { input, partition: &[], order, ranking: Ranking::RowNumber, offset, limit, rank: None },
            need,
        )
    }

    pub(super) fn rank(&mut self, ranked: &Ranked<'_>, need: &Need) -> Result<Rel> {
        let &Ranked { input: below, partition, order, ranking, offset, limit, .. } = ranked;
        let (schema, sort_values) = (below.schema(), order.iter().map(|key| &key.expr));
        let closing = shape(below)?.closing_key(partition, schema);
        let (emit, changes) = self.emit(need, closing.as_ref().map(|(_, clock)| clock), "a top-N outside a window");
        let used = Need { ordered: false, ..need.clone() }.using(partition.iter().chain(sort_values.clone()), schema);
        // Rows of equal rank all stay, so only a row number needs its ties broken.
        let (input, arrival) = match ranking {
            Ranking::RowNumber => self.with_arrival(below, used, true)?,
            Ranking::Rank | Ranking::DenseRank => (self.lower(below, &used)?, Vec::new()),
        };
        let mut selection = Selection::of(schema, &need.columns);
        let output: Vec<usize> = (0..need.columns.len()).collect();
        let (keys, sorted, ties) =
            (selection.add_all(partition), selection.add_order(order), selection.add_ascending(&arrival));
        let input = self.select(input, &selection.exprs)?;
        let passed = Arc::new(input.node.schema.project(&output)?);
        let directions: Vec<_> = sorted.iter().map(|key| (key.column, key.options.to_string())).collect();
        let meaning = format!(
            "{keys:?} {directions:?} {ranking:?} {offset} {limit:?} {} {}",
            output.len(),
            ranked.rank.is_some()
        );
        let spec = RankSpec {
            input: input.node.schema.clone(),
            changing: input.changing(),
            partition: keys,
            order: sorted,
            ties,
            ranking,
            offset,
            limit,
            output,
            emits_rank: ranked.rank.is_some(),
            schema: if ranked.rank.is_some() { extended(&passed, "rank", DataType::UInt64) } else { passed },
            clock: closing.as_ref().map(|(position, _)| *position),
            emit,
        };
        let count =
            limit.map_or_else(|| "all".to_string(), |limit| format!("the first {}", offset.saturating_add(limit)));
        let detail = format!("{count} in the order of {}{}", listed(sort_values), keyed_by(partition));
        let bounded_by =
            (partition.is_empty() && limit.is_some() && !input.changing()).then(|| "the limit".to_string());
        let planning = Planning { changes, bounded_by, ..Planning::new(spec, vec![input], meaning, detail) };
        self.add(
            planning.closing(closing.as_ref().map(|(_, clock)| clock)),
            need.names(schema).chain([ranked.rank.clone()]),
        )
    }
}
