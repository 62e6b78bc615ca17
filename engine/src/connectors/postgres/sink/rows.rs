//! Puts a batch's rows into the table with `COPY`: straight in, or by key through a temporary table.

use std::collections::{BTreeSet, HashSet};
use std::io::Read;
use std::pin::Pin;

use bytes::Bytes;
use futures::SinkExt;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Column, CopyInSink};
use twox_hash::XxHash3_128;

use super::Target;
use super::spool::{self, Changes};
use crate::connectors::postgres::names::{listed, quoted};
use crate::connectors::postgres::retry::Fault;
use crate::connectors::postgres::server::columns_named;
use crate::error::{Error, Result};
use crate::pg_values::Values;

/// How many changes are netted by key at a time.
const GROUP_BYTES: usize = 16 << 20;
const MESSAGE_BYTES: usize = 64 << 10;
/// Has the columns `c0`, `c1`, ... and `added`.
const STAGE: &str = "pg_temp.tailrace_changes";

pub async fn apply(target: &Target, client: &Client, spooled: impl Read) -> Result<(), Fault> {
    let (names, mut changes) = spool::read(spooled)?;
    let described = target.server.describe(client).await?;
    let columns = columns_named(&described, &names.iter().map(String::as_str).collect::<Vec<_>>())?;
    let table = Table {
        client,
        name: target.server.table.to_string(),
        names: columns.iter().map(|column| quoted(column.name())).collect(),
        columns,
    };
    if target.key.is_empty() {
        let mut copy = Copy::start(client, &format!("{} ({})", table.name, table.names.join(", "))).await?;
        for part in changes {
            let part = part?;
            let values = table.values(&part)?;
            for row in 0..part.added.len() {
                write_fields(&values, row, &mut copy.lines);
                copy.end_line().await?;
            }
        }
        return copy.finish().await;
    }
    let place = |name: &String| {
        let changed = || Error::sql(format!("rows that wait from before the job was replaced have no column {name}"));
        names.iter().position(|own| own == name).ok_or_else(changed)
    };
    let key = target.key.iter().map(place).collect::<Result<Vec<_>>>()?;
    loop {
        let (mut group, mut bytes) = (Vec::new(), 0);
        while bytes < GROUP_BYTES
            && let Some(part) = changes.next().transpose()?
        {
            bytes += part.bytes;
            group.extend(Some(part).filter(|part| !part.added.is_empty()));
        }
        if group.is_empty() {
            return Ok(());
        }
        table.merge(&group, &key).await?;
    }
}

struct Table<'a> {
    client: &'a Client,
    name: String,
    /// Those that the rows fill, and their quoted names.
    columns: Vec<&'a Column>,
    names: Vec<String>,
}

impl Table<'_> {
    fn values(&self, part: &Changes) -> Result<Vec<Values>> {
        let values = part.columns.iter().zip(&self.columns).map(|(values, column)| {
            // Text that goes into a JSON column is JSON already.
            let as_json = matches!(*column.type_(), Type::JSON | Type::JSONB) && !values.data_type().is_string();
            let values = if as_json { Values::json(values) } else { Values::new(values) };
            values.map_err(|error| error.context(format!("column {}", column.name())))
        });
        values.collect()
    }

    /// Applies the last change of each key.
    async fn merge(&self, group: &[Changes], key: &[usize]) -> Result<(), Fault> {
        let Self { client, name, names, .. } = self;
        let staged = listed(names.iter().enumerate(), |(index, name)| format!("{name} AS c{index}"));
        client
            .batch_execute(&format!("CREATE TABLE {STAGE} AS SELECT {staged}, true AS added FROM {name} WITH NO DATA"))
            .await?;
        let mut copy = Copy::start(client, STAGE).await?;
        let (mut seen, mut text) = (HashSet::with_hasher(foldhash::fast::RandomState::default()), Vec::new());
        // Which key columns are NULL, in the rows that must be deleted. No index finds a conflict of keys with a NULL,
        // so those rows are deleted and inserted again.
        let mut deletions = BTreeSet::new();
        for part in group.iter().rev() {
            let values = self.values(part)?;
            for row in (0..part.added.len()).rev() {
                text.clear();
                write_fields(key.iter().map(|&column| &values[column]), row, &mut text);
                if !seen.insert(XxHash3_128::oneshot(&text)) {
                    continue;
                }
                let (is_added, nulls) = (part.added.value(row), key.iter().map(|&column| values[column].is_null(row)));
                if !is_added || nulls.clone().any(|is_null| is_null) {
                    deletions.insert(nulls.collect::<Vec<_>>());
                }
                write_fields(&values, row, &mut copy.lines);
                copy.lines.extend_from_slice(if is_added { b"\tt" } else { b"\tf" });
                copy.end_line().await?;
            }
        }
        copy.finish().await?;
        let mut statements: Vec<_> = deletions.iter().map(|nulls| self.deletion(key, nulls)).collect();
        if !statements.is_empty() {
            statements.insert(0, format!("ANALYZE {STAGE} (added, {})", listed(key, |index| format!("c{index}"))));
        }
        statements.extend([self.insertion(key), format!("DROP TABLE {STAGE}")]);
        Ok(client.batch_execute(&statements.join("; ")).await?)
    }

    fn deletion(&self, key: &[usize], nulls: &[bool]) -> String {
        let same = key.iter().zip(nulls).map(|(&index, is_null)| match is_null {
            true => format!("kept.{} IS NULL AND changed.c{index} IS NULL", self.names[index]),
            false => format!("kept.{} = changed.c{index}", self.names[index]),
        });
        let conditions: Vec<_> = same.chain((!nulls.contains(&true)).then(|| "NOT changed.added".into())).collect();
        format!("DELETE FROM {} AS kept USING {STAGE} AS changed WHERE {}", self.name, conditions.join(" AND "))
    }

    /// In the order of the key, which is quick for the index, and keeps two sinks from locking each other out.
    fn insertion(&self, key: &[usize]) -> String {
        let Self { name, names, .. } = self;
        let others = names.iter().enumerate().filter(|(index, _)| !key.contains(index));
        let updates = listed(others, |(_, name)| format!("{name} = excluded.{name}"));
        format!(
            "INSERT INTO {name} AS kept ({}) SELECT {} FROM {STAGE} WHERE added ORDER BY {} ON CONFLICT ({}) DO {}",
            names.join(", "),
            listed(0..names.len(), |index| format!("c{index}")),
            listed(key, |index| format!("c{index}")),
            listed(key, |&index| names[index].clone()),
            if updates.is_empty() { "NOTHING".into() } else { format!("UPDATE SET {updates}") },
        )
    }
}

/// A row in the text format of `COPY`, without the end of its line.
fn write_fields<'a>(columns: impl IntoIterator<Item = &'a Values>, row: usize, out: &mut Vec<u8>) {
    let escape = |byte: u8| match byte {
        b'\\' => Some(b'\\'),
        b'\t' => Some(b't'),
        b'\n' => Some(b'n'),
        b'\r' => Some(b'r'),
        _ => None,
    };
    for (index, values) in columns.into_iter().enumerate() {
        out.extend((index > 0).then_some(b'\t'));
        if values.is_null(row) {
            out.extend_from_slice(b"\\N");
            continue;
        }
        let start = out.len();
        values.write_text(row, out);
        if out[start..].iter().any(|&byte| escape(byte).is_some()) {
            for byte in out.split_off(start) {
                match escape(byte) {
                    Some(letter) => out.extend([b'\\', letter]),
                    None => out.push(byte),
                }
            }
        }
    }
}

struct Copy {
    sink: Pin<Box<CopyInSink<Bytes>>>,
    lines: Vec<u8>,
}

impl Copy {
    async fn start(client: &Client, into: &str) -> Result<Self, Fault> {
        Ok(Self { sink: Box::pin(client.copy_in(&format!("COPY {into} FROM STDIN")).await?), lines: Vec::new() })
    }

    async fn end_line(&mut self) -> Result<(), Fault> {
        self.lines.push(b'\n');
        if self.lines.len() >= MESSAGE_BYTES {
            self.sink.feed(std::mem::replace(&mut self.lines, Vec::with_capacity(2 * MESSAGE_BYTES)).into()).await?;
        }
        Ok(())
    }

    async fn finish(mut self) -> Result<(), Fault> {
        self.sink.feed(self.lines.into()).await?;
        Ok(self.sink.as_mut().finish().await.map(drop)?)
    }
}
