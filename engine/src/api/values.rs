//! Between rows and serde's values, by way of JSON.

use arrow::array::RecordBatch;
use arrow::json::writer::{JsonArray, WriterBuilder};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, Result};

pub fn to_objects<T: Serialize>(values: impl IntoIterator<Item = T>) -> Result<Vec<Map<String, Value>>> {
    let object = |value| match serde_json::to_value(value).map_err(Error::data)? {
        Value::Object(fields) => Ok(fields),
        _ => Err(Error::data("a row must serialize as a struct or a map")),
    };
    values.into_iter().map(object).collect()
}

pub fn from_rows<T: DeserializeOwned>(rows: &RecordBatch) -> Result<Vec<T>> {
    // A timestamp without a zone is in UTC, and says so for `chrono::DateTime` to read it.
    let builder = WriterBuilder::new().with_explicit_nulls(true).with_timestamp_format("%Y-%m-%dT%H:%M:%S%.fZ".into());
    let mut writer = builder.build::<_, JsonArray>(Vec::new());
    writer.write(rows)?;
    writer.finish()?;
    serde_json::from_slice(&writer.into_inner())
        .map_err(|cause| Error::data(format!("a row does not fit {}: {cause}", std::any::type_name::<T>())))
}
