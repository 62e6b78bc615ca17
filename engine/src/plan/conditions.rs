//! What conditions say about keys and time: which kind of join a join is, and which filters follow the clock.

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Join, LogicalPlan, Operator};

use super::logical::Leaf;
use super::rewrite::is_moving_now;
use super::time_columns::plain_column;
use super::{Clock, Relation, Shape, StoredKind};
use crate::time::{DAY, SECOND, Time, is_utc};

/// Whether `expr` uses columns, and only those of `schema`.
pub fn is_over(expr: &Expr, schema: &DFSchema) -> bool {
    let columns = expr.column_refs();
    !columns.is_empty() && columns.iter().all(|column| schema.has_column(column))
}

/// The first operand, if `expr` compares its operands. Once types are coerced, all have the type of that one.
pub fn compared(expr: &Expr) -> Option<&Expr> {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: Eq | NotEq | Lt | LtEq | Gt | GtEq, .. }) => Some(left),
        Expr::BinaryExpr(BinaryExpr { left, op: IsDistinctFrom | IsNotDistinctFrom, .. }) => Some(left),
        Expr::Between(between) => Some(&between.expr),
        Expr::InList(list) => Some(&list.expr),
        _ => None,
    }
}

/// Splits a join's condition into pairs of equal keys, left and right, and the rest.
pub fn split_keys(condition: &Expr, left: &DFSchema, right: &DFSchema) -> (Vec<(Expr, Expr)>, Vec<Expr>) {
    let (mut keys, mut rest) = (Vec::new(), Vec::new());
    for conjunct in split_conjunction(condition) {
        match conjunct {
            Expr::BinaryExpr(BinaryExpr { left: a, op: Operator::Eq, right: b }) if !conjunct.is_volatile() => {
                match [(a, b), (b, a)].into_iter().find(|(a, b)| is_over(a, left) && is_over(b, right)) {
                    Some((a, b)) => keys.push(((**a).clone(), (**b).clone())),
                    None => rest.push(conjunct.clone()),
                }
            }
            Expr::Literal(ScalarValue::Boolean(Some(true)), _) => {}
            _ => rest.push(conjunct.clone()),
        }
    }
    (keys, rest)
}

/// A timestamp plus a constant, which is off by at most `slack`: months and local days have no fixed length.
struct Shifted<'a> {
    base: &'a Expr,
    by: Time,
    slack: Time,
}

fn shifted<'a>(expr: &'a Expr, schema: &DFSchema) -> Shifted<'a> {
    let unshifted = Shifted { base: expr, by: 0, slack: 0 };
    let Ok(DataType::Timestamp(_, zone)) = expr.get_type(schema) else { return unshifted };
    let in_utc = zone.as_deref().is_none_or(is_utc);
    match expr {
        Expr::Cast(cast) if in_utc && matches!(cast.expr.get_type(schema), Ok(DataType::Timestamp(..))) => {
            Some(shifted(&cast.expr, schema))
                .filter(|inner| inner.by != 0 || is_moving_now(inner.base))
                .unwrap_or(unshifted)
        }
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::Plus | Operator::Minus), right }) => {
            let (time, interval) = match (&**left, &**right) {
                (time, Expr::Literal(ScalarValue::IntervalMonthDayNano(Some(interval)), _)) => (time, interval),
                (Expr::Literal(ScalarValue::IntervalMonthDayNano(Some(interval)), _), time) => (time, interval),
                _ => return unshifted,
            };
            let (months, days) = (Time::from(interval.months), Time::from(interval.days));
            let length = super::intervals::length(*interval);
            let clock_change = if in_utc || (months, days) == (0, 0) { 0 } else { 2 * 3600 * SECOND };
            let inner = shifted(time, schema);
            Shifted {
                base: inner.base,
                by: inner.by + if *op == Operator::Plus { length } else { -length },
                slack: inner.slack + clock_change + 3 * months.abs() * DAY,
            }
        }
        _ => unshifted,
    }
}

/// A comparison as `greater.base - lesser.base >= least`, give or take `slack`.
struct Comparison<'a> {
    greater: &'a Expr,
    lesser: &'a Expr,
    least: Time,
    slack: Time,
}

fn comparison<'a>(conjunct: &'a Expr, schema: &DFSchema) -> Option<Comparison<'a>> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = conjunct else { return None };
    let (greater, lesser) = match op {
        Operator::Gt | Operator::GtEq => (shifted(left, schema), shifted(right, schema)),
        Operator::Lt | Operator::LtEq => (shifted(right, schema), shifted(left, schema)),
        _ => return None,
    };
    let least = lesser.by - greater.by + Time::from(matches!(op, Operator::Gt | Operator::Lt));
    Some(Comparison { greater: greater.base, lesser: lesser.base, least, slack: greater.slack + lesser.slack })
}

/// A condition that holds from, or until just before, the moment when `now()` is `time + offset`.
pub struct AgeLimit<'a> {
    pub time: &'a Expr,
    pub offset: Time,
    pub is_start: bool,
}

pub fn age_limit<'a>(conjunct: &'a Expr, schema: &DFSchema) -> Option<AgeLimit<'a>> {
    let Comparison { greater, lesser, least, slack: 0 } = comparison(conjunct, schema)? else { return None };
    let limit = match (is_moving_now(greater), is_moving_now(lesser)) {
        (true, false) => AgeLimit { time: lesser, offset: least, is_start: true },
        (false, true) => AgeLimit { time: greater, offset: 1 - least, is_start: false },
        _ => return None,
    };
    (!limit.time.is_volatile() && matches!(limit.time.get_type(schema), Ok(DataType::Timestamp(..)))).then_some(limit)
}

/// A join's `left + lower <= right <= left + upper`.
#[derive(Debug, Clone)]
pub struct Interval {
    pub times: [Expr; 2],
    pub lower: Time,
    pub upper: Time,
    /// The other conditions.
    pub rest: Vec<Expr>,
}

/// How a join written in standard SQL runs.
pub enum Strategy {
    Interval(Box<Interval>),
    /// The input at `table` is a declared table, and the other a stream.
    Lookup {
        table: usize,
        table_changes: bool,
    },
    /// `closing` is the position of a key that is a clock on both sides, and those clocks.
    General {
        closing: Option<(usize, [Clock; 2])>,
    },
}

pub fn strategy(join: &Join, shapes: [&Shape; 2]) -> Strategy {
    use datafusion::logical_expr::JoinType::*;
    let inputs = [&*join.left, &*join.right];
    for (stream, table, kind) in [(0, 1, join.join_type), (1, 0, join.join_type.swap())] {
        if let Some(table_changes) = declared_table(inputs[table])
            && matches!(kind, Inner | Left | LeftSemi | LeftAnti | LeftMark)
            && !shapes[stream].changing
            && reads_a_stream(inputs[stream])
        {
            return Strategy::Lookup { table, table_changes };
        }
    }
    let clock = |side: usize, key: &Expr| shapes[side].clock_of(key, inputs[side].schema()).filter(|c| !c.may_be_late);
    let closing =
        join.on.iter().enumerate().filter(|_| !join.null_aware).find_map(|(position, (left, right))| {
            Some((position, [clock(0, left)?.clone(), clock(1, right)?.clone()]))
        });
    match interval(join, shapes) {
        Some(interval) if closing.is_none() => Strategy::Interval(Box::new(interval)),
        _ => Strategy::General { closing },
    }
}

fn interval(join: &Join, shapes: [&Shape; 2]) -> Option<Interval> {
    if shapes.iter().any(|shape| shape.changing) || join.null_aware {
        return None;
    }
    let (left, right) = (join.left.schema(), join.right.schema());
    let (schema, conjuncts) = (left.join(right).ok()?, split_conjunction(join.filter.as_ref()?));
    let ticking =
        |side: usize, time: &Expr, schema| shapes[side].clock_of(time, schema).is_some_and(|clock| clock.ticking);
    let (mut times, mut lower, mut upper, mut rest) = (None::<[Expr; 2]>, None::<Time>, None::<Time>, Vec::new());
    for conjunct in conjuncts {
        let mut exact = false;
        if let Some(Comparison { greater, lesser, least, slack }) = comparison(conjunct, &schema) {
            let right_is_greater = is_over(greater, right);
            let pair = if right_is_greater { [lesser, greater] } else { [greater, lesser] };
            let same =
                |known: &[Expr; 2]| (0..2).all(|i| plain_column(&known[i], &schema) == plain_column(pair[i], &schema));
            if ticking(0, pair[0], left) && ticking(1, pair[1], right) && times.as_ref().is_none_or(same) {
                times = Some(pair.map(Clone::clone));
                match right_is_greater {
                    true => lower = lower.max(Some(least - slack)),
                    false => upper = Some(upper.unwrap_or(Time::MAX).min(slack - least)),
                }
                exact = slack == 0;
            }
        }
        if !exact {
            rest.push(conjunct.clone());
        }
    }
    Some(Interval { times: times?, lower: lower?, upper: upper?, rest })
}

/// If `plan` is rows and columns of one declared table: whether that table can change.
fn declared_table(plan: &LogicalPlan) -> Option<bool> {
    match plan {
        LogicalPlan::Filter(filter) if filter.predicate.is_volatile() => None,
        LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) => {
            declared_table(plan.inputs()[0])
        }
        LogicalPlan::TableScan(scan) => match Leaf::of(scan)?.relation {
            Relation::Source { is_table: true, .. } => Some(false),
            Relation::Stored { kind: StoredKind::Table, .. } => Some(true),
            _ => None,
        },
        _ => None,
    }
}

fn reads_a_stream(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::TableScan(_) => declared_table(plan).is_none(),
        _ => plan.inputs().into_iter().any(reads_a_stream),
    }
}
