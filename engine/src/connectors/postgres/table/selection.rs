//! Asks for some of a table's columns, and gives them their declared types.

use std::error::Error as StdError;
use std::pin::Pin;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::TryStreamExt;
use futures::stream::Fuse;
use tokio_postgres::types::{FromSql, Type};
use tokio_postgres::{Row, RowStream};

use crate::connectors::cast::exactly;
use crate::connectors::postgres::names::{listed, quoted};
use crate::connectors::postgres::retry::Fault;
use crate::connectors::postgres::server::{Connection, Server, columns_named};
use crate::delta::batch_of;
use crate::error::{Error, Result};
use crate::pg_values::{PgType, decode};

/// A batch has at most this many rows, and about this many bytes.
const MOST_ROWS: usize = 8192;
const MOST_BYTES: usize = 4 << 20;

/// Declared columns of a table.
#[derive(Clone)]
pub struct Wanted {
    pub server: Arc<Server>,
    pub schema: SchemaRef,
}

/// A connection, and what its server says of the wanted columns.
pub struct Selection {
    pub connection: Connection,
    /// `SELECT ... FROM table`.
    pub query: String,
    /// Each one's quoted name and its type, if that is a known one.
    pub columns: Vec<(String, Option<PgType>)>,
}

/// A value as the server sent it.
struct Raw<'a>(&'a [u8]);

impl<'a> FromSql<'a> for Raw<'a> {
    fn from_sql(_: &Type, bytes: &'a [u8]) -> Result<Self, Box<dyn StdError + Sync + Send>> {
        Ok(Self(bytes))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

pub fn raw(row: &Row, column: usize) -> Option<&[u8]> {
    row.try_get::<_, Option<Raw<'_>>>(column).ok().flatten().map(|raw| raw.0)
}

/// The next batch's worth of rows; none at the end.
pub async fn next_rows(mut rows: Pin<&mut Fuse<RowStream>>) -> Result<Vec<Row>, Fault> {
    let (mut taken, mut bytes) = (Vec::new(), 0);
    while taken.len() < MOST_ROWS
        && bytes < MOST_BYTES
        && let Some(row) = rows.try_next().await?
    {
        bytes += row.raw_size_bytes();
        taken.push(row);
    }
    Ok(taken)
}

impl Wanted {
    pub async fn connect(&self) -> Result<Selection, Fault> {
        let connection = self.server.connect().await?;
        let table = self.server.describe(&connection.client).await?;
        let names: Vec<_> = self.schema.fields().iter().map(|field| field.name().as_str()).collect();
        let found = columns_named(&table, &names)?.into_iter();
        let columns: Vec<_> =
            found.map(|column| (quoted(column.name()), PgType::with_oid(column.type_().oid()))).collect();
        let selected = listed(columns.iter().zip(self.schema.fields()), |((name, own), declared)| match own {
            Some(_) if !declared.data_type().is_string() => name.clone(),
            None if PgType::of(declared.data_type()).is_array => format!("{name}::text[]"),
            _ => format!("{name}::text"),
        });
        Ok(Selection { connection, query: format!("SELECT {selected} FROM {}", self.server.table), columns })
    }

    /// `rows` are one or more.
    pub fn batch(&self, rows: &[Row]) -> Result<RecordBatch> {
        let column = |(index, sent): (usize, &tokio_postgres::Column)| {
            let declared = self.schema.field(index);
            let values: Vec<_> = rows.iter().map(|row| raw(row, index)).collect();
            let own = PgType::with_oid(sent.type_().oid()).ok_or_else(|| Error::data("its type has changed"));
            let decoded = own.and_then(|own| decode(own, &values));
            let refusal =
                |error: Error| error.context(format!("column {}", declared.name())).with_hint("declare it as TEXT");
            exactly(&decoded.map_err(refusal)?, declared)
        };
        batch_of(&self.schema, rows[0].columns().iter().enumerate().map(column).collect::<Result<_>>()?, rows.len())
    }
}
