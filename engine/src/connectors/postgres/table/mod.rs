//! A PostgreSQL table or view as a source, which is read whole or by key.

mod lookups;
mod scan;
mod selection;

use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use tokio_postgres::Column;

use self::lookups::TableLookups;
use self::scan::TableScan;
use self::selection::Wanted;
use super::COMMON;
use super::retry::Fault;
use super::server::Server;
use crate::connectors::{Caching, Keyed, Lookups, Options, ReadRequest, Reader, Source, block_on};
use crate::error::Result;
use crate::pg_values::{PgType, Scalar};

const DEFAULT_TTL: Duration = Duration::from_secs(60);
const DEFAULT_CACHE_BYTES: u64 = 64 << 20;

#[derive(Debug)]
pub struct PostgresTable {
    server: Arc<Server>,
    schema: SchemaRef,
    caching: Caching,
}

impl PostgresTable {
    /// Only without `columns` is the server asked.
    pub fn declare(options: &Options, columns: Option<SchemaRef>) -> Result<Self> {
        options.allow("a PostgreSQL table", &[&COMMON[..], &["cache_ttl", "cache_size"]].concat())?;
        let duration = |text: &str| tailrace_sql::parse_duration(text).ok();
        let ttl = options.parsed("cache_ttl", "a duration, such as '5 minutes' or '0s'", duration)?;
        let bytes = options.size("cache_size")?.unwrap_or(DEFAULT_CACHE_BYTES);
        let caching = Caching { ttl: ttl.unwrap_or(DEFAULT_TTL), bytes: bytes.try_into().unwrap_or(usize::MAX) };
        let server = Arc::new(Server::new(options)?);
        let schema = match columns {
            Some(columns) => columns,
            None => block_on(infer(&server))?.map_err(|fault| match fault {
                Fault::Passing(error) => {
                    server.explain(error).with_hint("with its columns declared, it waits for the server")
                }
                Fault::Lasting(error) => server.explain(error),
            })?,
        };
        Ok(Self { server, schema, caching })
    }

    fn wanted(&self, columns: &[usize]) -> Result<Wanted> {
        Ok(Wanted { server: self.server.clone(), schema: Arc::new(self.schema.project(columns)?) })
    }
}

async fn infer(server: &Server) -> Result<SchemaRef, Fault> {
    let table = server.describe(&server.connect().await?.client).await?;
    let field = |column: &Column| Field::new(column.name(), inferred_type(column), true);
    Ok(Arc::new(Schema::new(table.columns().iter().map(field).collect::<Vec<_>>())))
}

fn inferred_type(column: &Column) -> DataType {
    let Some(own) = PgType::with_oid(column.type_().oid()) else { return DataType::Utf8View };
    if own.scalar != Scalar::Numeric {
        return own.arrow();
    }
    // The modifier is four more than the precision in its upper half and the scale in its lower.
    let modifier = column.type_modifier() - 4;
    let item = match (modifier >> 16, modifier & 0xFFFF) {
        (digits @ 1..=38, scale) if scale <= digits => DataType::Decimal128(digits as u8, scale as i8),
        (digits @ 39..=76, scale) if scale <= digits => DataType::Decimal256(digits as u8, scale as i8),
        _ => DataType::Float64,
    };
    if own.is_array { DataType::new_list(item, true) } else { item }
}

impl Source for PostgresTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn hidden_columns(&self) -> usize {
        0
    }

    fn is_partitioned(&self) -> bool {
        false
    }

    fn open(&self, request: ReadRequest) -> Result<Box<dyn Reader>> {
        Ok(Box::new(TableScan::new(self.wanted(&request.columns)?, request.position)))
    }

    fn keyed(&self) -> Option<&dyn Keyed> {
        Some(self)
    }
}

impl Keyed for PostgresTable {
    fn caching(&self) -> Caching {
        self.caching
    }

    fn lookups(&self, columns: &[usize], key: &[usize]) -> Result<Box<dyn Lookups>> {
        Ok(Box::new(TableLookups::start(self.wanted(columns)?, key.to_vec(), self.caching.bytes)?))
    }
}
