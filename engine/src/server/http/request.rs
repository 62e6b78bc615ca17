//! Reading a request: its body within the limits, its JSON, and the values of its parameters.

use std::ops::RangeInclusive;
use std::time::Duration;

use arrow::datatypes::DataType;
use axum::body::{Body, HttpBody};
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use datafusion::common::ScalarValue;
use futures::TryStreamExt;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tailrace_sql::{Emit, Statement};

use super::App;
use crate::api::Sql;
use crate::error::{Error, Result};
use crate::server::{Caller, Reason, Refusal};

const SMALL_BODY_BYTES: u64 = 64 << 10;

/// The name in a route's path.
pub type PathName = Result<Path<String>, PathRejection>;

pub fn path_name(path: PathName) -> Result<String> {
    path.map(|Path(name)| name).map_err(|_| Error::sql("the name in the path is not UTF-8"))
}

pub async fn bytes(app: &App, caller: &Caller, body: Body) -> Result<Vec<u8>, Refusal> {
    let limits = caller.limits();
    if body.size_hint().lower() > limits.body_size as u64 {
        return Err(limits.body_too_large());
    }
    let read = async {
        let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
        let broken = |cause| Error::sql(format!("the body did not arrive whole: {cause}"));
        while let Some(chunk) = chunks.try_next().await.map_err(broken)? {
            if bytes.len() + chunk.len() > limits.body_size {
                return Err(limits.body_too_large());
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    };
    tokio::time::timeout(app.gate.client_timeout(), read).await.unwrap_or_else(|_| {
        let error = Error::limit("the body did not arrive within client_timeout").with_hint("send smaller requests");
        Err(Refusal::new(Reason::TimedOut, error))
    })
}

/// The body as JSON, whatever its content type claims.
pub async fn json<T: DeserializeOwned>(app: &App, caller: &Caller, body: Body) -> Result<T, Refusal> {
    // It is read before the request is admitted, so a large one takes a running query's place meanwhile.
    let is_large = body.size_hint().upper().is_none_or(|most| most > SMALL_BODY_BYTES);
    let _place = is_large.then(|| caller.start_query("receive")).transpose()?;
    let bytes = bytes(app, caller, body).await?;
    let hint = "send a JSON object; GET /openapi.json describes its fields";
    if !bytes.trim_ascii_start().starts_with(b"{") {
        return Err(Error::sql("the body is not a JSON object").with_hint(hint).into());
    }
    let unfit = |cause| Error::sql(format!("the body does not fit this route: {cause}")).with_hint(hint);
    Ok(serde_json::from_slice(&bytes).map_err(unfit)?)
}

pub fn within(field: &str, given: Option<u64>, default: u64, range: RangeInclusive<u64>) -> Result<u64> {
    let value = given.unwrap_or(default);
    let refused = || Error::sql(format!("{field} must be from {} to {}, not {value}", range.start(), range.end()));
    range.contains(&value).then_some(value).ok_or_else(refused)
}

pub fn milliseconds(field: &str, given: Option<u64>, default: u64, range: RangeInclusive<u64>) -> Result<Duration> {
    within(field, given, default, range).map(Duration::from_millis)
}

/// The statements of `text`, of which there is at least one, with `params` bound.
pub async fn statements(caller: &Caller, text: &str, params: &[Value]) -> Result<Vec<Sql>, Refusal> {
    let mut sql = Sql::new(text);
    for (index, value) in params.iter().enumerate() {
        sql = sql.bind(scalar(value).map_err(|error| error.context(format!("parameter ${}", index + 1)))?);
    }
    let statements = caller.parse(sql).await?;
    if statements.is_empty() { Err(Error::sql("sql holds no statement").into()) } else { Ok(statements) }
}

/// The ending of a statement that is a query.
pub fn emit_of(statement: &Sql) -> Result<Option<Emit>> {
    Ok(if let Statement::Query(query) = &statement.single()?.0.statement { query.emit } else { None })
}

fn scalar(value: &Value) -> Result<ScalarValue> {
    Ok(match value {
        Value::Null => ScalarValue::Null,
        Value::Bool(value) => (*value).into(),
        Value::Number(number) => match (number.as_i64(), number.as_u64()) {
            (Some(signed), _) => signed.into(),
            (None, Some(unsigned)) => unsigned.into(),
            (None, None) => number.as_f64().into(),
        },
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => list(items)?,
        Value::Object(_) => value.to_string().into(),
    })
}

fn list(items: &[Value]) -> Result<ScalarValue> {
    let all = |is: fn(&Value) -> bool| items.iter().all(|item| item.is_null() || is(item));
    let item_type = match () {
        () if all(Value::is_null) => DataType::Null,
        () if all(Value::is_i64) => DataType::Int64,
        () if all(Value::is_number) => DataType::Float64,
        () if all(Value::is_boolean) => DataType::Boolean,
        () if all(Value::is_string) => DataType::Utf8,
        () => return Err(Error::sql("an array must hold only numbers, only texts or only booleans")),
    };
    let items = items.iter().map(|item| Ok(scalar(item)?.cast_to(&item_type)?)).collect::<Result<Vec<_>>>()?;
    Ok(ScalarValue::List(ScalarValue::new_list_nullable(&items, &item_type)))
}
