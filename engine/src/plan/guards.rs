//! Lets one term of an `AND` or `OR` guard another, as in `n <> 0 AND 10 / n > 1`.
//!
//! DataFusion skips a term only when few rows of a batch need it, so whether that fails would depend on the step size.

use std::collections::VecDeque;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::{and_kleene, cast, or_kleene};
use arrow::datatypes::{DataType, FieldRef, Schema};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{ColumnarValue, Operator};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::BinaryExpr;

type Expression = Arc<dyn PhysicalExpr>;

pub fn with_guards(expression: Expression) -> Result<Expression> {
    let guarded = expression.transform_down(|part| {
        if connective(&part).is_none() {
            return Ok(Transformed::no(part));
        }
        let guarded: Expression = Arc::new(Guarded { plain: part, null_is_false: false });
        Ok(Transformed::new(guarded, true, TreeNodeRecursion::Jump))
    });
    Ok(guarded?.data)
}

/// For a filter, where a term that is NULL guards the others as one that is false does.
pub fn as_condition(expression: Expression) -> Expression {
    match expression.downcast_ref::<Guarded>() {
        Some(guarded) => Arc::new(Guarded { plain: guarded.plain.clone(), null_is_false: true }),
        None => expression,
    }
}

fn connective(expression: &Expression) -> Option<Operator> {
    Some(*expression.downcast_ref::<BinaryExpr>()?.op()).filter(|op| matches!(op, Operator::And | Operator::Or))
}

fn terms(expression: &Expression, op: Operator) -> Vec<&Expression> {
    if connective(expression) != Some(op) {
        return vec![expression];
    }
    expression.children().into_iter().flat_map(|side| terms(side, op)).collect()
}

/// Evaluates as DataFusion does, and if that fails, each term only on the rows that the others leave undecided.
#[derive(Debug)]
struct Guarded {
    plain: Expression,
    null_is_false: bool,
}

impl Guarded {
    fn term_by_term(
        &self,
        expression: &Expression,
        batch: &RecordBatch,
        wanted: &BooleanArray,
    ) -> Result<BooleanArray> {
        let Some(op) = connective(expression) else {
            let values = expression.evaluate_selection(batch, wanted)?.into_array(batch.num_rows())?;
            return Ok(cast(&values, &DataType::Boolean)?.as_boolean().clone());
        };
        let is_and = op == Operator::And;
        let is_open = |value: Option<bool>| value.map_or(!(is_and && self.null_is_false), |value| value == is_and);
        // The optimiser may have moved a guard behind its term, so a simple term that fails is tried again at the end.
        let mut queue: Vec<_> =
            terms(expression, op).into_iter().map(|term| (term, connective(term).is_none())).collect();
        queue.sort_by_key(|(_, is_simple)| !is_simple);
        let (mut queue, mut result) = (VecDeque::from(queue), BooleanArray::from(vec![is_and; batch.num_rows()]));
        while let Some((term, may_wait)) = queue.pop_front() {
            let open = result.iter().zip(wanted.values().iter()).map(|(value, is_wanted)| is_wanted && is_open(value));
            match self.term_by_term(term, batch, &BooleanArray::from(open.collect::<Vec<_>>())) {
                Ok(values) if is_and => result = and_kleene(&result, &values)?,
                Ok(values) => result = or_kleene(&result, &values)?,
                Err(_) if may_wait => queue.push_back((term, false)),
                Err(error) => return Err(error),
            }
        }
        Ok(result)
    }
}

impl PhysicalExpr for Guarded {
    fn return_field(&self, schema: &Schema) -> Result<FieldRef> {
        self.plain.return_field(schema)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        self.plain.evaluate(batch).or_else(|_| {
            let all = BooleanArray::from(vec![true; batch.num_rows()]);
            Ok(ColumnarValue::Array(Arc::new(self.term_by_term(&self.plain, batch, &all)?)))
        })
    }

    fn children(&self) -> Vec<&Expression> {
        vec![&self.plain]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Expression>) -> Result<Expression> {
        Ok(Arc::new(Self { plain: children.swap_remove(0), null_is_false: self.null_is_false }))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.plain.fmt_sql(f)
    }
}

impl fmt::Display for Guarded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.plain, f)
    }
}

impl PartialEq for Guarded {
    fn eq(&self, other: &Self) -> bool {
        (&self.plain, self.null_is_false) == (&other.plain, other.null_is_false)
    }
}

impl Eq for Guarded {}

impl Hash for Guarded {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.plain.hash(state);
    }
}
