//! The functions behind `->` and `->>` on JSON text. Both give text, so their results group, sort, cast and print.

use std::fmt::Write;

use arrow::datatypes::DataType;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::logical_expr::expr_rewriter::FunctionRewrite;
use datafusion::logical_expr::{
    Cast, ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, TryCast, Volatility,
};
use datafusion_functions_json::udfs::{json_as_text_udf, json_get_json_udf};

/// `json_extract_path(json, step, ...)` gives JSON text; its `_text` form unquotes a string and makes `null` NULL.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct JsonPath {
    unquote: bool,
    signature: Signature,
}

impl JsonPath {
    pub fn new(unquote: bool) -> Self {
        Self { unquote, signature: Signature::user_defined(Volatility::Immutable) }
    }

    /// Follows `steps` from `json`. A chain of constant steps becomes one call, which reads the text once.
    pub fn call(unquote: bool, json: Expr, steps: Vec<Expr>) -> Expr {
        let constant = |steps: &[Expr]| steps.iter().all(|step| step.as_literal().is_some());
        let mut arguments = match quoted_path(&json) {
            Some(inner) if constant(&inner[1..]) && constant(&steps) => inner.to_vec(),
            _ => vec![json],
        };
        arguments.extend(steps);
        ScalarUDF::from(Self::new(unquote)).call(arguments)
    }
}

/// The arguments of `expr`, if it is a `->`.
fn quoted_path(expr: &Expr) -> Option<&[Expr]> {
    let Expr::ScalarFunction(call) = expr else { return None };
    let path = call.func.inner().downcast_ref::<JsonPath>()?;
    (!path.unquote && !call.args.is_empty()).then_some(&call.args)
}

/// The type that JSON text of this type is read as, if it is text.
pub fn text_type(data_type: &DataType) -> Option<DataType> {
    match data_type {
        DataType::Dictionary(_, values) => text_type(values),
        DataType::Null => Some(DataType::Utf8),
        text => text.is_string().then(|| text.clone()),
    }
}

impl ScalarUDFImpl for JsonPath {
    fn name(&self) -> &str {
        if self.unquote { "json_extract_path_text" } else { "json_extract_path" }
    }

    fn schema_name(&self, arguments: &[Expr]) -> Result<String> {
        let mut name = String::new();
        for (index, argument) in arguments.iter().enumerate() {
            name += match index {
                0 => "",
                _ if self.unquote && index + 1 == arguments.len() => " ->> ",
                _ => " -> ",
            };
            match argument.as_literal().map(|value| (value, value.try_as_str().flatten())) {
                Some((_, Some(text))) => write!(name, "'{text}'")?,
                Some((value, None)) => write!(name, "{value}")?,
                None => write!(name, "{}", argument.schema_name())?,
            }
        }
        Ok(name)
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        let Some(json) = types.first().and_then(text_type) else {
            return plan_err!("a JSON path starts from JSON text, a struct or a list");
        };
        let steps = types[1..].iter().map(|step| match text_type(step) {
            Some(text) => Ok(text),
            None if step.is_integer() => Ok(DataType::Int64),
            None if matches!(step, DataType::List(_)) => Ok(step.clone()),
            None => plan_err!("a step of a JSON path is a key or an index, not {step}"),
        });
        [Ok(json)].into_iter().chain(steps).collect()
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Utf8)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if self.unquote { json_as_text_udf() } else { json_get_json_udf() }.inner().invoke_with_args(call)
    }
}

/// Reads `CAST(json -> 'n' AS BIGINT)` as `->>`, so that a JSON `null` is NULL and a quoted number or date converts.
#[derive(Debug)]
pub struct UnquoteBeforeCast;

impl FunctionRewrite for UnquoteBeforeCast {
    fn name(&self) -> &str {
        "unquote_before_cast"
    }

    fn rewrite(&self, mut expr: Expr, _: &DFSchema, _: &ConfigOptions) -> Result<Transformed<Expr>> {
        if let Expr::Cast(Cast { expr: value, field }) | Expr::TryCast(TryCast { expr: value, field }) = &mut expr
            && !field.data_type().is_string()
            && let Some(arguments) = quoted_path(value)
        {
            **value = ScalarUDF::from(JsonPath::new(true)).call(arguments.to_vec());
            return Ok(Transformed::yes(expr));
        }
        Ok(Transformed::no(expr))
    }
}
