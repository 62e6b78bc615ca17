//! Recognises what a query's window functions are: a top-N, a stream in event-time order, or neither.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Filter, LogicalPlan, Operator, WindowFunctionDefinition};

use super::time_columns::column;
use super::{Clock, Shape};
use crate::operators::over::WindowCall;
use crate::operators::rank::Ranking;

fn function_of(expr: &Expr) -> Option<&WindowFunction> {
    match expr {
        Expr::Alias(alias) => function_of(&alias.expr),
        Expr::WindowFunction(function) => Some(function),
        _ => None,
    }
}

/// A filter that bounds the one ranking function beneath it.
pub struct TopN<'a> {
    pub input: &'a LogicalPlan,
    pub function: &'a WindowFunction,
    pub ranking: Ranking,
    pub limit: usize,
    /// The conditions that the bound does not cover.
    pub rest: Vec<Expr>,
}

pub fn top_n(filter: &Filter) -> Option<TopN<'_>> {
    let LogicalPlan::Window(window) = &*filter.input else { return None };
    let [only] = &window.window_expr[..] else { return None };
    let function = function_of(only)?;
    let WindowFunctionDefinition::WindowUDF(definition) = &function.fun else { return None };
    let ranking = match definition.name() {
        "row_number" => Ranking::RowNumber,
        "rank" => Ranking::Rank,
        "dense_rank" => Ranking::DenseRank,
        _ => return None,
    };
    let rank = column(&window.schema, window.schema.fields().len() - 1);
    let (mut limit, mut rest) = (None::<i128>, Vec::new());
    for conjunct in split_conjunction(&filter.predicate) {
        let bound = greatest_rank(conjunct, &rank);
        limit = bound.map(|(greatest, _)| limit.map_or(greatest, |limit| limit.min(greatest))).or(limit);
        if !bound.is_some_and(|(_, covered)| covered) {
            rest.push(conjunct.clone());
        }
    }
    let limit = usize::try_from(limit?.max(0)).ok()?;
    Some(TopN { input: &window.input, function, ranking, limit, rest })
}

/// The greatest rank that satisfies `conjunct`, and whether all lesser ones do too.
fn greatest_rank(conjunct: &Expr, rank: &Expr) -> Option<(i128, bool)> {
    let is_rank = |expr: &Expr| expr == rank || matches!(expr, Expr::Cast(cast) if *cast.expr == *rank);
    let whole = |expr: &Expr| match expr {
        Expr::Literal(ScalarValue::Decimal128(value, _, 0), _) => *value,
        Expr::Literal(value, _) if value.data_type().is_integer() => value.to_string().parse().ok(),
        _ => None,
    };
    let (op, bound) = match conjunct {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            return Some((greatest_rank(left, rank)?.0.max(greatest_rank(right, rank)?.0), false));
        }
        Expr::InList(list) if !list.negated && is_rank(&list.expr) => {
            return Some((list.list.iter().map(whole).collect::<Option<Vec<_>>>()?.into_iter().max()?, false));
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_rank(left) => (*op, whole(right)?),
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_rank(right) => (op.swap()?, whole(left)?),
        _ => return None,
    };
    match op {
        Operator::LtEq => Some((bound, true)),
        Operator::Lt => Some((bound - 1, true)),
        Operator::Eq => Some((bound, bound <= 1)),
        _ => None,
    }
}

/// The window functions of one `SELECT`, which DataFusion stacks in several nodes.
pub struct Stack<'a> {
    pub input: &'a LogicalPlan,
    /// In the order of their columns, which follow the input's.
    pub functions: Vec<&'a WindowFunction>,
}

impl<'a> Stack<'a> {
    pub fn of(plan: &'a LogicalPlan) -> Self {
        let LogicalPlan::Window(window) = plan else { return Self { input: plan, functions: Vec::new() } };
        let mut stack = Self::of(&window.input);
        stack.functions.extend(window.window_expr.iter().filter_map(function_of));
        stack
    }

    fn ordering_clock<'s>(&self, function: &WindowFunction, shape: &'s Shape) -> Option<&'s Clock> {
        let first = function.params.order_by.first().filter(|key| key.asc && !shape.changing)?;
        shape.clock_of(&first.expr, self.input.schema())
    }

    /// The event time that any function is ordered by, which makes rows late; and whether all can stream by it.
    pub fn event_order(&self, shape: &Shape) -> Option<(Clock, bool)> {
        let clock = self.functions.iter().find_map(|function| self.ordering_clock(function, shape))?;
        // Before type coercion a call cannot be built, and only the clock matters.
        let streams = self.functions.iter().all(|function| {
            self.ordering_clock(function, shape) == Some(clock)
                && WindowCall::new(function, self.input.schema()).map_or(true, |call| call.streams())
        });
        Some((clock.clone(), streams))
    }

    /// A time that every function is partitioned by, after which a partition gets no more rows.
    pub fn closing(&self, shape: &Shape) -> Option<Clock> {
        let schema = self.input.schema();
        let mut clocks = self.functions.iter().map(|function| shape.closing_key(&function.params.partition_by, schema));
        let (_, first) = clocks.next()??;
        clocks.all(|other| other.is_some_and(|(_, clock)| clock == first)).then_some(first)
    }
}
