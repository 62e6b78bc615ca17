//! Plans PostgreSQL's JSON operators, over JSON text and over struct, map and list columns.

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::functions::core::get_field;
use datafusion::functions_nested::expr_fn::{array_element, array_has};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::sqlparser::ast::BinaryOperator;
use datafusion::logical_expr::{Expr, ExprSchemable, ScalarUDF, cast, lit, when};

use super::json_path::{JsonPath, text_type};
use super::json_predicate::{JsonPredicate, Predicate};
use super::to_json::ToJson;
use crate::registry::suggestion;

#[derive(Debug)]
pub struct JsonOperators;

impl ExprPlanner for JsonOperators {
    fn plan_binary_op(&self, expr: RawBinaryExpr, schema: &DFSchema) -> Result<PlannerResult<RawBinaryExpr>> {
        use BinaryOperator::*;
        let RawBinaryExpr { op, left, right } = expr;
        let is_list = |side: &Expr| side.get_type(schema).is_ok_and(|data_type| data_type.is_list());
        let planned = match op {
            Arrow | LongArrow => follow(left, right, op == LongArrow, schema)?,
            HashArrow | HashLongArrow => JsonPath::call(op == HashLongArrow, as_json(left, schema)?, path_steps(right)),
            Question if is_list(&left) => array_has(left, right),
            Question => test(Predicate::HasKey, as_json(left, schema)?, right),
            AtArrow if !(is_list(&left) && is_list(&right)) => {
                test(Predicate::Includes, as_json(left, schema)?, as_json(right, schema)?)
            }
            ArrowAt if !(is_list(&left) && is_list(&right)) => {
                test(Predicate::Includes, as_json(right, schema)?, as_json(left, schema)?)
            }
            _ => return Ok(PlannerResult::Original(RawBinaryExpr { op, left, right })),
        };
        Ok(PlannerResult::Planned(planned))
    }
}

/// One step of a path. Within a nested column `->` keeps the value's own type, and lists count from 0 as in JSON.
fn follow(from: Expr, step: Expr, as_text: bool, schema: &DFSchema) -> Result<Expr> {
    let key = step.as_literal().and_then(|key| key.try_as_str().flatten());
    let value = match (from.get_type(schema)?, key) {
        (DataType::Struct(fields), Some(key)) => {
            let names = || fields.iter().map(|field| field.name().as_str());
            let Some(name) =
                names().find(|name| *name == key).or_else(|| names().find(|name| name.eq_ignore_ascii_case(key)))
            else {
                return plan_err!("{} has no field '{key}'{}", from.schema_name(), suggestion(key, names()));
            };
            get_field().call(vec![from, lit(name)])
        }
        (DataType::Map(..), Some(_)) => get_field().call(vec![from, step]),
        (list, None) if list.is_list() && step.get_type(schema)?.is_integer() => {
            let index = cast(step, DataType::Int64);
            array_element(from, when(index.clone().lt(lit(0i64)), index.clone()).otherwise(index + lit(1i64))?)
        }
        (nested, _) if nested.is_nested() => return Ok(JsonPath::call(as_text, as_json(from, schema)?, vec![step])),
        (text, _) if text_type(&text).is_some() => return Ok(JsonPath::call(as_text, from, vec![step])),
        (other, _) => {
            return plan_err!("-> and ->> take JSON text, a struct or a list, but {} is {other}", from.schema_name());
        }
    };
    Ok(match value.get_type(schema)? {
        data_type if !as_text || data_type.is_string() => value,
        data_type if data_type.is_nested() => as_json(value, schema)?,
        _ => cast(value, DataType::Utf8),
    })
}

/// The steps of a `#>` path: a list, or PostgreSQL's `'{a,0,b}'`.
fn path_steps(path: Expr) -> Vec<Expr> {
    let text = path.as_literal().and_then(|path| path.try_as_str().flatten());
    let Some(steps) = text.and_then(|text| text.trim().strip_prefix('{')?.strip_suffix('}')) else { return vec![path] };
    let steps = steps.split(',').map(str::trim).filter(|step| !step.is_empty());
    steps.map(|step| step.parse::<i64>().map_or_else(|_| lit(step.trim_matches('"')), lit)).collect()
}

fn as_json(value: Expr, schema: &DFSchema) -> Result<Expr> {
    let is_text = text_type(&value.get_type(schema)?).is_some();
    Ok(if is_text { value } else { ScalarUDF::from(ToJson::default()).call(vec![value]) })
}

fn test(predicate: Predicate, left: Expr, right: Expr) -> Expr {
    ScalarUDF::from(JsonPredicate::new(predicate)).call(vec![left, right])
}
