//! A fold's expression over whole numbers, floats and booleans, as a few steps that run on one row at a time.
//!
//! The steps know only the ordinary cases. An overflow, a division by zero or a NaN makes the result
//! [doubtful](Word::is_doubtful), which leaves it to the expression itself.

use std::hint::select_unpredictable;
use std::sync::Arc;

use arrow::datatypes::{DataType, Schema};
use datafusion::common::ScalarValue;
use datafusion::functions::{core, math};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, CastExpr, IsNotNullExpr, IsNullExpr, Literal, NegativeExpr, NotExpr,
};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};

type Expression = Arc<dyn PhysicalExpr>;
/// A position in [`Registers`].
type Register = u8;
pub type Registers = [Word; 256];
/// Where the steps find `acc`.
pub const ACC: Register = 0;

const NULL: u8 = 1;
const DOUBTFUL: u8 = 2;

/// A `BIGINT`, a `DOUBLE`, or a `BOOLEAN` as 0 or 1.
#[derive(Clone, Copy, Default)]
pub struct Word {
    pub bits: i64,
    flags: u8,
}

impl Word {
    #[inline(always)]
    pub fn new(bits: i64, is_null: bool) -> Self {
        Self { bits, flags: u8::from(is_null) * NULL }
    }

    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.flags & NULL != 0
    }

    #[inline(always)]
    pub fn is_doubtful(self) -> bool {
        self.flags & DOUBTFUL != 0
    }

    #[inline(always)]
    fn is(self, truth: bool) -> bool {
        !self.is_null() & (self.bits == i64::from(truth))
    }

    #[inline(always)]
    fn float(self) -> f64 {
        f64::from_bits(self.bits as u64)
    }
}

#[derive(Clone, Copy)]
enum Action {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    Abs,
    ToFloat,
    AddFloats,
    SubtractFloats,
    MultiplyFloats,
    DivideFloats,
    AbsFloat,
    NegateFloat,
    /// True for the outcomes whose bits are set: less, equal and greater, from the lowest.
    Compare(u8),
    CompareFloats(u8),
    Not,
    IsNull,
    /// `AND` is settled by a false operand, and `OR` by a true one.
    SettledBy(bool),
    /// The first operand if the condition is true, or else the second.
    Choose(Register),
    /// The second operand if the condition is true or the first is NULL, or else the first.
    Replace(Register),
}

impl Action {
    fn of(operator: Operator, floats: bool) -> Option<Self> {
        let compare = if floats { Self::CompareFloats } else { Self::Compare };
        Some(match (operator, floats) {
            (Operator::Plus, false) => Self::Add,
            (Operator::Minus, false) => Self::Subtract,
            (Operator::Multiply, false) => Self::Multiply,
            (Operator::Divide, false) => Self::Divide,
            (Operator::Modulo, false) => Self::Remainder,
            (Operator::Plus, true) => Self::AddFloats,
            (Operator::Minus, true) => Self::SubtractFloats,
            (Operator::Multiply, true) => Self::MultiplyFloats,
            (Operator::Divide, true) => Self::DivideFloats,
            (Operator::Lt, _) => compare(0b001),
            (Operator::LtEq, _) => compare(0b011),
            (Operator::Eq, _) => compare(0b010),
            (Operator::NotEq, _) => compare(0b101),
            (Operator::GtEq, _) => compare(0b110),
            (Operator::Gt, _) => compare(0b100),
            (Operator::And, _) => Self::SettledBy(false),
            (Operator::Or, _) => Self::SettledBy(true),
            _ => return None,
        })
    }

    /// An action of one operand is given it twice.
    #[inline(always)]
    fn apply(self, a: Word, b: Word, registers: &Registers) -> Word {
        let flags = a.flags | b.flags;
        let strict = |bits: i64, doubt: bool| Word { bits, flags: flags | (u8::from(doubt & (flags == 0)) * DOUBTFUL) };
        let whole = |result: Option<i64>| strict(result.unwrap_or(0), result.is_none());
        let float = |result: f64| strict(result.to_bits() as i64, result.is_nan());
        let outcome =
            |wanted: u8, reaches: bool, exceeds: bool| (wanted >> (u8::from(reaches) + u8::from(exceeds))) & 1;
        let either = |first: bool, doubts: u8| Word {
            bits: select_unpredictable(first, a.bits, b.bits),
            flags: select_unpredictable(first, a.flags, b.flags) | (doubts & DOUBTFUL),
        };
        match self {
            Self::Add => whole(a.bits.checked_add(b.bits)),
            Self::Subtract => whole(a.bits.checked_sub(b.bits)),
            Self::Multiply => whole(a.bits.checked_mul(b.bits)),
            Self::Divide => whole(a.bits.checked_div(b.bits)),
            Self::Remainder => whole(a.bits.checked_rem(b.bits)),
            Self::Abs => whole(a.bits.checked_abs()),
            Self::ToFloat => float(a.bits as f64),
            Self::AddFloats => float(a.float() + b.float()),
            Self::SubtractFloats => float(a.float() - b.float()),
            Self::MultiplyFloats => float(a.float() * b.float()),
            Self::DivideFloats => float(a.float() / b.float()),
            Self::AbsFloat => float(a.float().abs()),
            Self::NegateFloat => float(-a.float()),
            Self::Compare(wanted) => strict(outcome(wanted, a.bits >= b.bits, a.bits > b.bits).into(), false),
            Self::CompareFloats(wanted) => {
                let (a, b) = (a.float(), b.float());
                strict(outcome(wanted, a >= b, a > b).into(), a.is_nan() | b.is_nan())
            }
            Self::Not => strict(a.bits ^ 1, false),
            Self::IsNull => Word { bits: a.is_null().into(), flags: flags & DOUBTFUL },
            Self::SettledBy(truth) => {
                // The first operand guards the second, as it does when the expression is evaluated on one row.
                let flags = select_unpredictable(a.is(truth), a.flags, flags);
                let is_settled = a.is(truth) | b.is(truth);
                Word { bits: (is_settled == truth).into(), flags: flags & !(u8::from(is_settled) * NULL) }
            }
            Self::Choose(condition) => {
                let condition = registers[usize::from(condition)];
                either(condition.is(true), condition.flags)
            }
            Self::Replace(condition) => {
                let condition = registers[usize::from(condition)];
                // Which of 0.0 and -0.0 wins is the function's own affair.
                let are_zeros = (a.bits != b.bits) & ((a.bits | b.bits) == i64::MIN);
                either(!(condition.is(true) | a.is_null()), condition.flags | (u8::from(are_zeros) * DOUBTFUL))
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Step {
    action: Action,
    operands: [Register; 2],
    result: Register,
}

impl Step {
    #[inline(always)]
    fn run(&self, registers: &Registers) -> Word {
        let [a, b] = self.operands;
        self.action.apply(registers[usize::from(a)], registers[usize::from(b)], registers)
    }
}

#[derive(Clone)]
pub struct Program {
    /// The parts that do not read `acc`, which are evaluated for a whole batch, and where the steps find each.
    pub inputs: Vec<(Expression, Register)>,
    /// The registers in use, with the constants in theirs.
    registers: Vec<Word>,
    steps: Vec<Step>,
    /// That of the last step, if there is one.
    result: Register,
}

fn fits_a_word(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Int64 | DataType::Float64 | DataType::Boolean)
}

impl Program {
    /// `None` if `body` does anything else with `acc`, which is the last column of `schema`.
    pub fn compile(body: &Expression, schema: &Schema) -> Option<Self> {
        let acc = schema.fields().last()?.data_type();
        (fits_a_word(acc) && body.data_type(schema).ok()? == *acc).then_some(())?;
        let mut program = Self { inputs: vec![], registers: vec![Word::default()], steps: vec![], result: ACC };
        program.result = program.add(body, schema, false)?;
        Some(program)
    }

    pub fn registers(&self) -> Registers {
        std::array::from_fn(|index| self.registers.get(index).copied().unwrap_or_default())
    }

    /// The next `acc`, once the registers hold the last and the row's inputs.
    #[inline(always)]
    pub fn run(&self, registers: &mut Registers) -> Word {
        let Some((last, earlier)) = self.steps.split_last() else { return registers[usize::from(self.result)] };
        for step in earlier {
            registers[usize::from(step.result)] = step.run(registers);
        }
        last.run(registers)
    }

    fn register(&mut self, word: Word) -> Option<Register> {
        self.registers.push(word);
        Register::try_from(self.registers.len() - 1).ok()
    }

    fn step(&mut self, action: Action, a: Register, b: Register) -> Option<Register> {
        let result = self.register(Word::default())?;
        self.steps.push(Step { action, operands: [a, b], result });
        Some(result)
    }

    /// A part that `is_guarded` by a condition may fail on the other rows, so it is better not evaluated for all.
    fn add(&mut self, part: &Expression, schema: &Schema, is_guarded: bool) -> Option<Register> {
        fits_a_word(&part.data_type(schema).ok()?).then_some(())?;
        if let Some(literal) = part.downcast_ref::<Literal>() {
            return self.register(match *literal.value() {
                ScalarValue::Int64(Some(whole)) => Word::new(whole, false),
                ScalarValue::Float64(Some(float)) => Word::new(float.to_bits() as i64, false),
                ScalarValue::Boolean(Some(truth)) => Word::new(truth.into(), false),
                _ => Word::new(0, true),
            });
        }
        let reads_acc = collect_columns(part).iter().any(|column| column.index() + 1 == schema.fields().len());
        if reads_acc {
            return if part.children().is_empty() { Some(ACC) } else { self.add_steps(part, schema, is_guarded) };
        }
        let mut stepwise = self.clone();
        if is_guarded && let Some(result) = stepwise.add_steps(part, schema, true) {
            *self = stepwise;
            return Some(result);
        }
        let register = self.register(Word::default())?;
        self.inputs.push((part.clone(), register));
        Some(register)
    }

    fn add_steps(&mut self, part: &Expression, schema: &Schema, is_guarded: bool) -> Option<Register> {
        let type_of = |part: &Expression| part.data_type(schema).ok();
        if let Some(case) = part.downcast_ref::<CaseExpr>() {
            return self.add_case(case, schema, is_guarded);
        }
        let operands = part.children();
        let given = type_of(operands.first()?)?;
        operands.iter().all(|operand| type_of(operand).as_ref() == Some(&given)).then_some(())?;
        let floats = given == DataType::Float64;
        let first = self.add(operands[0], schema, is_guarded)?;
        if let Some(binary) = part.downcast_ref::<BinaryExpr>() {
            let second = self.add(binary.right(), schema, is_guarded || binary.op().is_logic_operator())?;
            return self.step(Action::of(*binary.op(), floats)?, first, second);
        }
        let function = part.downcast_ref::<ScalarFunctionExpr>().map(ScalarFunctionExpr::fun);
        for (extreme, beats) in [(core::greatest(), Operator::Gt), (core::least(), Operator::Lt)] {
            if function == Some(&*extreme) {
                return operands[1..].iter().try_fold(first, |best, other| {
                    let other = self.add(other, schema, is_guarded)?;
                    let is_better = self.step(Action::of(beats, floats)?, other, best)?;
                    self.step(Action::Replace(is_better), best, other)
                });
            }
        }
        if part.is::<IsNotNullExpr>() {
            let is_null = self.step(Action::IsNull, first, first)?;
            return self.step(Action::Not, is_null, is_null);
        }
        let is_abs = function == Some(&*math::abs());
        let action = match given {
            _ if part.is::<IsNullExpr>() => Action::IsNull,
            DataType::Boolean if part.is::<NotExpr>() => Action::Not,
            DataType::Int64 if part.is::<CastExpr>() && type_of(part)? == DataType::Float64 => Action::ToFloat,
            DataType::Int64 if is_abs => Action::Abs,
            DataType::Float64 if is_abs => Action::AbsFloat,
            DataType::Float64 if part.is::<NegativeExpr>() => Action::NegateFloat,
            _ => return None,
        };
        self.step(action, first, first)
    }

    fn add_case(&mut self, case: &CaseExpr, schema: &Schema, is_guarded: bool) -> Option<Register> {
        let has = |part: &Expression, wanted: &DataType| part.data_type(schema).is_ok_and(|actual| actual == *wanted);
        let given = case.data_type(schema).ok()?;
        let (subject, tested) = match case.expr() {
            Some(subject) => (Some(self.add(subject, schema, is_guarded)?), DataType::Int64),
            None => (None, DataType::Boolean),
        };
        case.expr().is_none_or(|subject| has(subject, &tested)).then_some(())?;
        let mut result = match case.else_expr() {
            Some(otherwise) => self.add(has(otherwise, &given).then_some(otherwise)?, schema, true)?,
            None => self.register(Word::new(0, true))?,
        };
        for (position, (when, then)) in case.when_then_expr().iter().enumerate().rev() {
            (has(when, &tested) && has(then, &given)).then_some(())?;
            let mut condition = self.add(when, schema, is_guarded || position > 0)?;
            if let Some(subject) = subject {
                condition = self.step(Action::of(Operator::Eq, false)?, subject, condition)?;
            }
            let then = self.add(then, schema, true)?;
            result = self.step(Action::Choose(condition), then, result)?;
        }
        Some(result)
    }
}
