//! Tests of the file source, through [`source`] and its readers.

mod following;
mod mutation;
mod parquet;
mod text;

use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use tailrace_sql::Span;
use tempfile::TempDir;

use crate::connectors::{Options, Read, ReadRequest, Reader, Resolver, Source, Start, source};
use crate::error::Result;
use crate::pool::Pool;

/// A folder of files, and a declaration of it.
struct Folder {
    dir: TempDir,
    options: Options,
    columns: Option<Schema>,
    resolver: Resolver,
}

impl Folder {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let options = Options::of_path(dir.path().to_str().unwrap(), Span::empty());
        Self { dir, options, columns: None, resolver: Resolver::default() }
    }

    fn of(name: &str, bytes: impl AsRef<[u8]>) -> Self {
        Self::new().and(name, bytes)
    }

    fn and(self, name: &str, bytes: impl AsRef<[u8]>) -> Self {
        self.write(name, bytes);
        self
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), bytes).unwrap();
    }

    fn append(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let mut file = std::fs::File::options().append(true).open(self.path(name)).unwrap();
        std::io::Write::write_all(&mut file, bytes.as_ref()).unwrap();
    }

    fn with(self, key: &str, value: &str) -> Self {
        Self { options: self.options.with(key, value, Span::empty()), ..self }
    }

    /// Declares columns written as `name Type; name Type`.
    fn declaring(self, columns: &str) -> Self {
        let field = |column: &str| {
            let (name, data_type) = column.trim().split_once(' ').unwrap();
            Field::new(name, data_type.parse::<DataType>().unwrap(), true)
        };
        Self { columns: Some(Schema::new(columns.split(';').map(field).collect::<Vec<_>>())), ..self }
    }

    fn source(&self) -> Result<Arc<dyn Source>> {
        Ok(source(&self.options, self.columns.clone().map(Arc::new), &self.resolver, &Pool::new(2))?.0)
    }

    /// A reader of the stored columns.
    fn open(&self, adjust: impl FnOnce(&mut ReadRequest)) -> Result<Box<dyn Reader>> {
        let source = self.source()?;
        let mut request = ReadRequest {
            columns: (0..source.schema().fields().len() - source.hidden_columns()).collect(),
            follow: false,
            until_caught_up: false,
            position: None,
            start: Start::Earliest,
            time_range: None,
            pool: Pool::new(3),
            buffer_bytes: 400_000,
        };
        adjust(&mut request);
        source.open(request)
    }

    /// The stored columns, as [`declaring`](Self::declaring) takes them.
    fn schema(&self) -> String {
        let schema = self.source().unwrap().schema();
        let stored = schema.fields().iter().filter(|field| field.name() != "_file");
        stored.map(|field| format!("{} {}", field.name(), field.data_type())).collect::<Vec<_>>().join("; ")
    }

    fn try_rows(&self) -> Result<Vec<String>> {
        drain(&mut *self.open(|_| {})?)
    }

    #[track_caller]
    fn rows(&self) -> Vec<String> {
        self.try_rows().unwrap()
    }

    #[track_caller]
    fn fails(&self, words: &[&str]) {
        assert_mentions(self.try_rows(), words);
    }
}

#[track_caller]
fn assert_mentions(result: Result<Vec<String>>, words: &[&str]) {
    let error = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| error.contains(word)), "{error}");
}

fn render(batch: &RecordBatch) -> Vec<String> {
    let options = FormatOptions::new().with_null("∅");
    let columns: Vec<_> =
        batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options).unwrap()).collect();
    let row = |row| columns.iter().map(|column| column.value(row).to_string()).collect::<Vec<_>>().join("|");
    (0..batch.num_rows()).map(row).collect()
}

/// The next rows in order, a bad one as `!number column: reason`; `None` when there are none for now.
fn next(reader: &mut dyn Reader, partition: usize, most: usize) -> Result<Option<Vec<String>>> {
    let chunk = loop {
        match reader.read(partition, most)? {
            Read::Rows(chunk) => break chunk,
            Read::Pending => std::thread::yield_now(),
            Read::Nothing | Read::End => return Ok(None),
        }
    };
    assert!(chunk.batch.num_rows() <= most);
    let good = render(&chunk.batch).into_iter().enumerate().map(|(row, text)| (chunk.origin.number(row), text));
    let bad = chunk.bad.iter().map(|bad| {
        (bad.number, format!("!{} {}: {}", bad.number, bad.column.as_deref().unwrap_or_default(), bad.reason))
    });
    let mut rows: Vec<_> = good.chain(bad).collect();
    rows.sort_by_key(|(number, _)| *number);
    Ok(Some(rows.into_iter().map(|(_, text)| text).collect()))
}

/// All that there is for now, one partition after another.
fn drain(reader: &mut dyn Reader) -> Result<Vec<String>> {
    let mut rows = vec![];
    for partition in 0..reader.partitions()?.len() {
        while let Some(more) = next(reader, partition, 5000)? {
            rows.extend(more);
        }
    }
    Ok(rows)
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(vec![], flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}
