//! Derives the shape of each logical node, and the bounds of those that start clocks of their own.
//!
//! A shape does not depend on the query's ending, so that lateness and ties are decided alike under all three.

use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Distinct, Expr, ExprSchemable, Join, JoinType, LogicalPlan};
use tailrace_sql::WindowKind;

use super::conditions::{Strategy, age_limit, strategy};
use super::logical::{Clause, Leaf, Streaming};
use super::optimize::{MAX_PLAN_NODES, too_large};
use super::shape::{Clock, Role, Shape};
use super::time_columns::{column, plain_column};
use super::window_functions::{Stack, top_n};
use super::{Bound, Relation, StoredKind};
use crate::error::Result;
use crate::operators::window::Windows;
use crate::time::{Time, Unit};

pub struct Derived {
    pub shape: Shape,
    /// Over the bounds of the inputs. `None`: they are those of the first input.
    pub bounds: Option<Vec<Bound>>,
}

impl From<Shape> for Derived {
    fn from(shape: Shape) -> Self {
        Self { shape, bounds: None }
    }
}

impl Derived {
    /// With no clocks yet.
    fn fresh(inputs: usize) -> Self {
        let ended = Bound::Least((0..inputs).map(|input| Bound::Input { input, index: 0 }).collect());
        Self { shape: Shape::default(), bounds: Some(vec![ended]) }
    }

    fn add_clock(&mut self, columns: Vec<usize>, ticking: bool, role: Role, bound: Bound) {
        let bounds = self.bounds.get_or_insert_default();
        if !columns.is_empty() {
            self.shape.clocks.push(Clock { columns, bound: bounds.len(), ticking, may_be_late: false, role });
        }
        bounds.push(bound);
    }
}

pub fn shape(plan: &LogicalPlan) -> Result<Shape> {
    Ok(derive(plan)?.shape)
}

pub fn derive(plan: &LogicalPlan) -> Result<Derived> {
    Deriver { budget: MAX_PLAN_NODES }.derive(plan)
}

/// Whether more rows in its inputs can only add to a join's result.
pub fn only_adds(kind: JoinType) -> bool {
    matches!(kind, JoinType::Inner | JoinType::LeftSemi | JoinType::RightSemi)
}

/// What a clause on input number `input` closes on: no row that it takes is earlier.
pub fn watermark(clock: &Clock, input: usize, grace: Time) -> Bound {
    let bound = Bound::Input { input, index: clock.bound };
    if clock.may_be_late && grace != 0 { Bound::Shifted(Box::new(bound), -grace) } else { bound }
}

/// The clock of `time`, which is that column even where it has no bound but the end of the input.
fn time_clock(shape: &Shape, time: &Expr, schema: &DFSchema) -> Clock {
    let mut clock = shape.clock_or_end(time, schema);
    if clock.columns.is_empty() {
        clock.columns.extend(plain_column(time, schema));
    }
    clock
}

impl Shape {
    /// The shape once each column has moved to `position`, or is gone.
    fn moved(mut self, position: impl Fn(usize) -> Option<usize>) -> Self {
        let moved = |columns: &[usize]| columns.iter().map(|&column| position(column)).collect::<Option<Vec<_>>>();
        self.clocks.retain_mut(|clock| moved(&clock.columns).map(|columns| clock.columns = columns).is_some());
        self.clocks.iter_mut().for_each(|clock| clock.columns.sort_unstable());
        self.key = self.key.and_then(|key| moved(&key));
        self
    }

    fn projected(self, exprs: &[Expr], input: &DFSchema) -> Self {
        let sources: Vec<_> = exprs.iter().map(|expr| plain_column(expr, input)).collect();
        let mut projected = self.moved(|column| sources.iter().position(|source| *source == Some(column)));
        // A time that is selected twice is a clock under both names.
        for (index, source) in sources.iter().enumerate().filter(|(_, source)| source.is_some()) {
            let first = sources.iter().position(|other| other == source).filter(|&first| first != index);
            let twin = projected
                .clocks
                .iter()
                .find(|clock| Some(&clock.columns[..]) == first.as_ref().map(std::slice::from_ref));
            projected.clocks.extend(twin.cloned().map(|clock| Clock { columns: vec![index], ..clock }));
        }
        projected
    }

    /// The shape of what is computed for each key, which is final if a clock among the keys closes it.
    fn closed_by(&self, closing: Option<&Clock>) -> Self {
        let clocks = closing.map(|closing| self.clocks_after(closing)).unwrap_or_default();
        Self { changing: self.changing || closing.is_none(), clocks, key: None, ordered: false }
    }

    fn grouped(&self, keys: &[Expr], input: &DFSchema) -> Self {
        let closing = self.closing_key(keys, input).map(|(_, clock)| clock);
        Self { key: Some((0..keys.len()).collect()), ..self.closed_by(closing.as_ref()).projected(keys, input) }
    }
}

struct Deriver {
    budget: usize,
}

impl Deriver {
    fn shape(&mut self, plan: &LogicalPlan) -> Result<Shape> {
        Ok(self.derive(plan)?.shape)
    }

    fn derive(&mut self, plan: &LogicalPlan) -> Result<Derived> {
        self.budget = self.budget.checked_sub(1).ok_or_else(too_large)?;
        let changing = Shape { changing: true, ..Shape::default() };
        if let Some(node) = Streaming::of(plan) {
            return self.streaming(node);
        }
        let shape = match plan {
            LogicalPlan::TableScan(scan) => match Leaf::of(scan).map(|leaf| &leaf.relation) {
                Some(Relation::Source { is_table: true, .. }) => Shape { ordered: true, ..Shape::default() },
                Some(Relation::Source { source, layout, .. }) => {
                    Shape { ordered: !source.is_partitioned(), ..layout.shape() }
                }
                Some(Relation::Stored { kind: StoredKind::Stream, shape, .. }) => shape.clone(),
                Some(Relation::Stored { shape, .. }) => Shape { key: shape.key.clone(), ..changing },
                _ => changing,
            },
            LogicalPlan::Values(_) | LogicalPlan::EmptyRelation(_) => Shape { ordered: true, ..Shape::default() },
            LogicalPlan::Projection(projection) => {
                self.shape(&projection.input)?.projected(&projection.expr, projection.input.schema())
            }
            LogicalPlan::SubqueryAlias(_) | LogicalPlan::Subquery(_) | LogicalPlan::Sort(_) => {
                self.shape(plan.inputs()[0])?
            }
            LogicalPlan::Filter(filter) => match top_n(filter) {
                Some(top) => {
                    let (input, keys) = (self.shape(top.input)?, &top.function.params.partition_by);
                    input.closed_by(input.closing_key(keys, top.input.schema()).map(|(_, clock)| clock).as_ref())
                }
                None if split_conjunction(&filter.predicate).iter().any(|c| age_limit(c, plan.schema()).is_some()) => {
                    changing
                }
                None => self.shape(&filter.input)?,
            },
            LogicalPlan::Aggregate(aggregate) => {
                let keys: Vec<Expr> = datafusion::logical_expr::utils::grouping_set_to_exprlist(&aggregate.group_expr)?
                    .into_iter()
                    .cloned()
                    .collect();
                self.shape(&aggregate.input)?.grouped(&keys, aggregate.input.schema())
            }
            LogicalPlan::Distinct(Distinct::All(input)) => {
                let all: Vec<_> =
                    (0..input.schema().fields().len()).map(|index| column(input.schema(), index)).collect();
                self.shape(input)?.grouped(&all, input.schema())
            }
            LogicalPlan::Unnest(unnest) => {
                let input = Shape { key: None, ..self.shape(&unnest.input)? };
                input.moved(|column| unnest.dependency_indices.iter().position(|&source| source == column))
            }
            LogicalPlan::Window(_) => return self.window_functions(&Stack::of(plan)),
            LogicalPlan::Join(join) => return self.join(join),
            LogicalPlan::Union(union) => {
                return Ok(union_of(&union.inputs.iter().map(|input| self.shape(input)).collect::<Result<Vec<_>>>()?));
            }
            _ => changing,
        };
        Ok(shape.into())
    }

    fn window_functions(&mut self, stack: &Stack<'_>) -> Result<Derived> {
        let input = self.shape(stack.input)?;
        let Some((clock, true)) = stack.event_order(&input) else {
            return Ok(input.closed_by(stack.closing(&input).as_ref()).into());
        };
        let mut derived = Derived::fresh(1);
        derived.add_clock(clock.columns.clone(), clock.ticking, Role::Time, held(watermark(&clock, 0, 0)));
        Ok(derived)
    }

    fn join(&mut self, join: &Join) -> Result<Derived> {
        let shapes = [self.shape(&join.left)?, self.shape(&join.right)?];
        let schemas = [&**join.left.schema(), &**join.right.schema()];
        let place = |side: usize, index: usize| place_in_join(join.join_type, schemas[0], side, index);
        Ok(match strategy(join, [&shapes[0], &shapes[1]]) {
            Strategy::Interval(interval) => {
                let clocks = [0, 1].map(|side| time_clock(&shapes[side], &interval.times[side], schemas[side]));
                interval_join(&clocks, interval.lower, interval.upper, 0, join.join_type, schemas[0])
            }
            Strategy::Lookup { table, .. } => {
                Shape { key: None, ..shapes[1 - table].clone() }.moved(|index| place(1 - table, index)).into()
            }
            Strategy::General { closing } => {
                let mut derived = Derived::fresh(2);
                derived.shape.changing =
                    shapes.iter().any(|shape| shape.changing) || !(only_adds(join.join_type) || closing.is_some());
                if let Some((_, clocks)) = closing {
                    let least = Bound::Least(vec![watermark(&clocks[0], 0, 0), watermark(&clocks[1], 1, 0)]);
                    let ticking = clocks.iter().all(|clock| clock.ticking);
                    // The key of a side that an outer join may leave NULL is no time to close on.
                    for side in [0, 1].into_iter().filter(|&side| !may_be_absent(join.join_type, side)) {
                        let columns = clocks[side].columns.iter().filter_map(|&index| place(side, index)).collect();
                        derived.add_clock(columns, ticking, Role::Time, least.clone());
                    }
                }
                derived
            }
        })
    }

    fn streaming(&mut self, node: &Streaming) -> Result<Derived> {
        let shapes = node.inputs.iter().map(|input| self.shape(input)).collect::<Result<Vec<_>>>()?;
        let clock = |side: usize, time: &Expr| time_clock(&shapes[side], time, node.inputs[side].schema());
        let passed = |index: usize| node.passed.iter().position(|&source| source == index);
        let all_passed = |clock: &Clock| clock.columns.iter().map(|&index| passed(index)).collect::<Option<_>>();
        let mut derived = Derived::fresh(node.inputs.len());
        match &*node.clause {
            Clause::ShowWatermark => return Ok(shapes[0].clone().into()),
            Clause::Window { kind, grace } => {
                let (time, first) = (clock(0, &node.exprs[0]), node.passed.len());
                let [start, end] = window_bounds(node, kind, watermark(&time, 0, *grace))?;
                derived.shape = Shape { changing: shapes[0].changing, ordered: shapes[0].ordered, ..Shape::default() };
                derived.add_clock(vec![first], time.ticking, Role::WindowStart, start.clone());
                derived.add_clock(vec![first + 1], time.ticking, Role::WindowEnd, end);
                derived.add_clock(all_passed(&time).unwrap_or_default(), time.ticking, Role::InWindow, start);
            }
            Clause::Call(call) => {
                let time = call.split(&node.exprs).time.filter(|_| call.order.is_some() || call.bound.holds_rows());
                let input = Shape { key: None, ..shapes[0].clone() };
                let time = match (time, input.sorting_clock()) {
                    (Some(time), _) => clock(0, time),
                    (None, Some(sorted_by)) => sorted_by.clone(),
                    (None, None) => return Ok(input.moved(passed).into()),
                };
                derived.shape = Shape { changing: input.changing, ordered: !input.changing, ..Shape::default() };
                let columns = all_passed(&time).unwrap_or_default();
                derived.add_clock(columns, time.ticking, Role::Time, held(watermark(&time, 0, 0)));
                let may_be_late = time.may_be_late && call.order.is_none();
                derived.shape.clocks.iter_mut().for_each(|clock| clock.may_be_late = may_be_late);
            }
            Clause::Within { kind, before, after, grace } => {
                let clocks = [0, 1].map(|side| clock(side, &node.exprs[side]));
                derived = interval_join(&clocks, -before, *after, *grace, *kind, node.inputs[0].schema());
            }
            Clause::Asof { .. } => {
                let [left, right] = [0, 1].map(|side| clock(side, &node.exprs[side]));
                let least = Bound::Least(vec![watermark(&left, 0, 0), watermark(&right, 1, 0)]);
                derived.add_clock(left.columns, left.ticking && right.ticking, Role::Time, least);
            }
        }
        Ok(derived)
    }
}

impl Shape {
    /// The event time by which rows that come in no set order can be put in one, with none late.
    pub fn sorting_clock(&self) -> Option<&Clock> {
        self.clocks.first().filter(|clock| !self.ordered && !self.changing && !clock.may_be_late)
    }
}

fn held(bound: Bound) -> Bound {
    Bound::Least(vec![bound, Bound::Held])
}

pub fn time_windows(node: &Streaming, kind: &WindowKind) -> Result<Windows> {
    Windows::new(kind, Unit::of(&node.exprs[0].get_type(node.inputs[0].schema())?)).map_err(|error| error.at(node.span))
}

fn window_bounds(node: &Streaming, kind: &WindowKind, watermark: Bound) -> Result<[Bound; 2]> {
    Ok(match kind {
        WindowKind::Session { max_duration: None, .. } => [held(watermark.clone()), watermark],
        WindowKind::Session { .. } | WindowKind::Rows { .. } => [held(watermark.clone()), held(watermark)],
        _ => {
            let windows = time_windows(node, kind)?;
            [Windows::start_bound, Windows::end_bound].map(|bound| {
                let windows = windows.clone();
                Bound::Mapped(Box::new(watermark.clone()), Arc::new(move |time| bound(&windows, time)))
            })
        }
    })
}

/// The position in a join's output of a column of input `side`.
pub fn place_in_join(kind: JoinType, left: &DFSchema, side: usize, index: usize) -> Option<usize> {
    match kind {
        JoinType::LeftSemi | JoinType::LeftAnti | JoinType::LeftMark => (side == 0).then_some(index),
        JoinType::RightSemi | JoinType::RightAnti | JoinType::RightMark => (side == 1).then_some(index),
        _ => Some(index + side * left.fields().len()),
    }
}

fn may_be_absent(kind: JoinType, side: usize) -> bool {
    matches!((kind, side), (JoinType::Full, _) | (JoinType::Left, 1) | (JoinType::Right, 0))
}

fn interval_join(
    clocks: &[Clock; 2],
    lower: Time,
    upper: Time,
    grace: Time,
    kind: JoinType,
    left_schema: &DFSchema,
) -> Derived {
    let place = |side, index| place_in_join(kind, left_schema, side, index);
    let [left, right] = [0, 1].map(|side| watermark(&clocks[side], side, grace));
    let shifted = |bound: &Bound, by| Bound::Shifted(Box::new(bound.clone()), by);
    let of_left = Bound::Least(vec![left.clone(), shifted(&right, -upper)]);
    let of_right = Bound::Least(vec![right.clone(), shifted(&left, lower)]);
    let [left_columns, right_columns] =
        [0, 1].map(|side| clocks[side].columns.iter().filter_map(|&index| place(side, index)).collect::<Vec<_>>());
    let (mut derived, ticking) = (Derived::fresh(2), clocks.iter().all(|clock| clock.ticking));
    if !left_columns.is_empty() && !right_columns.is_empty() {
        // An unmatched row has only its own time.
        let later = Bound::Least(if kind == JoinType::Inner {
            vec![left, right]
        } else {
            vec![of_left.clone(), of_right.clone()]
        });
        derived.add_clock([&left_columns[..], &right_columns].concat(), ticking, Role::Time, later);
    }
    derived.add_clock(left_columns, ticking, Role::Time, of_left);
    derived.add_clock(right_columns, ticking, Role::Time, of_right);
    derived
}

fn union_of(inputs: &[Shape]) -> Derived {
    let mut derived = Derived::fresh(inputs.len());
    derived.shape.changing = inputs.iter().any(|input| input.changing);
    for clock in inputs.iter().flat_map(|input| &input.clocks).filter(|_| inputs.iter().all(|input| !input.changing)) {
        if derived.shape.clocks.iter().any(|known| known.columns == clock.columns) {
            continue;
        }
        let each: Vec<_> =
            inputs.iter().map(|input| input.clocks.iter().find(|own| own.columns == clock.columns)).collect();
        let bounds =
            each.iter().enumerate().map(|(input, own)| Bound::Input { input, index: own.map_or(0, |own| own.bound) });
        let ticking = each.iter().all(|own| own.is_some_and(|own| own.ticking));
        let role =
            if each.iter().all(|own| own.is_some_and(|own| own.role == clock.role)) { clock.role } else { Role::Time };
        derived.add_clock(clock.columns.clone(), ticking, role, Bound::Least(bounds.collect()));
        if let Some(added) = derived.shape.clocks.last_mut() {
            added.may_be_late = each.iter().flatten().any(|own| own.may_be_late);
        }
    }
    derived
}
