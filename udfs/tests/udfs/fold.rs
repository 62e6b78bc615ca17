//! `fold`, and its steps for numbers against the expression itself.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, RecordBatch, StringArray};
use arrow::compute::{cast, concat};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::functions::expr_fn::{abs, greatest, least};
use datafusion::logical_expr::{self, Expr, Operator, binary_expr, col, lit, when};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::prelude::SessionContext;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng, rngs::StdRng};
use tailrace_udfs::host::{Argument, ArgumentValue, BoundCall};

use crate::driver::*;

static SESSION: LazyLock<SessionContext> = LazyLock::new(SessionContext::new);

fn plan(body: &Expr, x: &DataType, acc: &DataType) -> Result<Arc<dyn PhysicalExpr>> {
    let fields = vec![Field::new("x", x.clone(), true), Field::new("acc", acc.clone(), true)];
    SESSION.create_physical_expr(body.clone(), &DFSchema::try_from(Schema::new(fields))?)
}

/// `fold(initial, acc -> body)` over a column `x`.
fn fold(initial: &ArrayRef, x: &ArrayRef, body: Expr) -> BoundCall {
    let plan = Box::new(|acc: &DataType| plan(&body, x.data_type(), acc));
    let lambda = Argument::new(None, ArgumentValue::Lambda { columns: vec![x.data_type().clone()], plan });
    bind("fold", &[column(initial.data_type()), lambda]).unwrap()
}

#[test]
fn fold_widens_and_follows_each_key() {
    let mut input = Input::random(5);
    input.values.iter_mut().for_each(|value| *value = value.or(Some(1)));
    let (initial, x) = (integers([7; 300]), integers(input.values.clone()));
    let call = fold(&initial, &x, col("acc") * lit(0.5) + col("x"));
    let folded = |values: Vec<f64>| Some(values.into_iter().fold(7.0, |acc, x| acc * 0.5 + x));
    assert_close(&run(&call, &input.slots, &[initial, x]).unwrap()[0], input.histories(true).into_iter().map(folded));
}

#[test]
fn fold_keeps_text_decimals_and_null() {
    let text = |values: Vec<Option<&str>>| Arc::new(StringArray::from(values)) as ArrayRef;
    let (initial, x) = (text(vec![Some(">"); 5]), text(vec![Some("a"), Some("b"), Some("c"), None, Some("d")]));
    let joined = binary_expr(col("acc"), Operator::StringConcat, col("x"));
    let call = fold(&initial, &x, joined);
    assert_eq!(as_text(&run(&call, &[0, 1, 0, 1, 1], &[initial, x]).unwrap()[0]), [">a", ">b", ">ac", "", ""]);

    let (initial, x) = (integers([0; 2]), cast(&floats([1.25, 2.5]), &DataType::Decimal128(5, 2)).unwrap());
    let call = fold(&initial, &x, col("acc") + col("x"));
    assert_eq!(as_text(&run(&call, &[0, 0], &[initial, x]).unwrap()[0]), ["1.25", "3.75"]);
}

/// Makes random expressions over a `BIGINT` `x` and an `acc` of this type.
struct Expressions {
    random: StdRng,
    acc: DataType,
}

impl Expressions {
    fn constant(&mut self, of: &DataType) -> ScalarValue {
        let (is_known, random) = (self.random.random_bool(0.9), &mut self.random);
        match of {
            DataType::Int64 => [0, 1, -1, 2, 7, -3, i64::MAX].choose(random).copied().filter(|_| is_known).into(),
            DataType::Float64 => {
                let floats = [0.0, -0.0, 0.5, -2.0, 1e300, f64::INFINITY, f64::NAN];
                floats.choose(random).copied().filter(|_| is_known).into()
            }
            _ => Some(random.random::<bool>()).filter(|_| is_known).into(),
        }
    }

    fn binary(&mut self, of: &DataType, operators: &[Operator], depth: u32) -> Expr {
        binary_expr(self.any(of, depth), *operators.choose(&mut self.random).unwrap(), self.any(of, depth))
    }

    fn any(&mut self, of: &DataType, depth: u32) -> Expr {
        use DataType::{Boolean, Float64, Int64};
        use Operator::*;
        let Some(depth) = depth.checked_sub(1) else {
            return match self.random.random_range(0..4) {
                0 => lit(self.constant(of)),
                1 => logical_expr::cast(col("x"), of.clone()),
                _ if *of == self.acc => col("acc"),
                _ if (of, &self.acc) == (&Float64, &Int64) => logical_expr::cast(col("acc"), Float64),
                _ => logical_expr::cast(col("x"), of.clone()),
            };
        };
        let other = [Int64, Float64, self.acc.clone()].choose(&mut self.random).unwrap().clone();
        match (self.random.random_range(0..10), of) {
            (0, _) => self.any(of, 0),
            (1, _) => when(self.any(&Boolean, depth), self.any(of, depth)).otherwise(self.any(of, depth)).unwrap(),
            (2, _) => {
                let mut case = logical_expr::case(self.any(&Int64, depth));
                case.when(lit(1i64), self.any(of, depth)).when(self.any(&Int64, 0), self.any(of, 0)).end().unwrap()
            }
            (3, _) => [greatest, least].choose(&mut self.random).unwrap()(vec![self.any(of, depth), self.any(of, 0)]),
            (4, Boolean) => !self.any(of, depth),
            (5, Boolean) => {
                [Expr::is_null, Expr::is_not_null].choose(&mut self.random).unwrap()(self.any(&other, depth))
            }
            (6 | 7, Boolean) => self.binary(of, &[And, Or], depth),
            (_, Boolean) => self.binary(&other, &[Lt, LtEq, Eq, NotEq, GtEq, Gt], depth),
            (4, _) => abs(self.any(of, depth)),
            (5, Float64) => -self.any(of, depth),
            _ => self.binary(of, &[Plus, Plus, Minus, Multiply, Divide, Modulo], depth),
        }
    }
}

#[test]
fn fold_equals_its_expression_row_by_row() {
    let mut failures = 0;
    for seed in 0..600 {
        let acc = [DataType::Int64, DataType::Float64, DataType::Boolean][seed as usize % 3].clone();
        let mut make = Expressions { random: StdRng::seed_from_u64(seed), acc: acc.clone() };
        let body = make.any(&acc, 1 + seed as u32 / 3 % 3);
        let initial = ScalarValue::iter_to_array((0..24).map(|_| make.constant(&acc))).unwrap();
        let random = &mut make.random;
        let x = integers((0..24).map(|_| random.random_bool(0.9).then(|| random.random_range(-4..9))));
        let slots: Vec<u32> = (0..24).map(|_| random.random_range(0..6)).collect();

        let (expression, mut accs) = (plan(&body, &DataType::Int64, &acc).unwrap(), [const { None }; 6]);
        let expected = slots.iter().enumerate().map(|(row, &slot)| {
            let acc = accs[slot as usize].get_or_insert_with(|| initial.slice(row, 1));
            let columns = [("x", x.slice(row, 1), true), ("acc", acc.clone(), true)];
            *acc = expression.evaluate(&RecordBatch::try_from_iter_with_nullable(columns)?)?.into_array(1)?;
            Ok(acc.clone())
        });
        let expected = expected.collect::<Result<Vec<_>>>();
        let actual = run(&fold(&initial, &x, body.clone()), &slots, &[initial, x]);
        let has_logic = [" AND ", " OR "].iter().any(|word| body.to_string().contains(word));
        match (actual, expected) {
            (Ok(actual), Ok(expected)) => {
                let expected = concat(&expected.iter().map(AsRef::as_ref).collect::<Vec<_>>()).unwrap();
                assert_eq!(as_text(&actual[0]), as_text(&expected), "seed {seed}: {body}");
            }
            (Err(_), Err(_)) => failures += 1,
            // On a batch, DataFusion may evaluate the right side for rows that the left has settled.
            (Err(_), Ok(_)) if has_logic => failures += 1,
            (actual, expected) => panic!("seed {seed}: {body} gives {actual:?}, not {expected:?}"),
        }
    }
    assert!((1..150).contains(&failures), "{failures}");
}

#[test]
fn fold_does_not_fail_on_a_row_that_a_condition_guards() {
    let (initial, x): (_, ArrayRef) = (integers([0; 4]), Arc::new(StringArray::from(vec!["1", "n/a", "20", "300"])));
    let sum = col("acc") + logical_expr::cast(col("x"), DataType::Int64);
    let call = fold(&initial, &x, when(col("x").not_eq(lit("n/a")), sum).otherwise(col("acc")).unwrap());
    assert_eq!(as_text(&run(&call, &[1, 1, 0, 1], &[initial, x]).unwrap()[0]), ["1", "1", "20", "301"]);

    let (initial, x) = (integers([0, 2, 3]), integers([6; 3]));
    let divides = col("acc").not_eq(lit(0i64)).and((col("x") / col("acc")).gt(lit(2i64)));
    let call = fold(&initial, &x, when(divides, lit(1i64)).otherwise(lit(0i64)).unwrap());
    assert_eq!(as_text(&run(&call, &[0, 1, 2], &[initial, x]).unwrap()[0]), ["0", "1", "0"]);
}
