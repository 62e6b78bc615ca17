//! The formats that a file sink writes. Encoding goes to memory, so a failed write can be tried again.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, FieldRef, IntervalUnit, Schema, SchemaRef, TimeUnit};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use super::text::{Csv, Json};
use crate::connectors::Options;
use crate::delta::batch_of;
use crate::error::{Error, Result};

#[derive(Debug)]
pub struct Format {
    /// The columns as they are written.
    pub schema: SchemaRef,
    kind: Kind,
}

#[derive(Debug)]
enum Kind {
    Parquet,
    Csv(Csv),
    Json(Json),
}

/// The nearest type that Parquet has and other programs understand.
fn portable(field: &FieldRef) -> FieldRef {
    use DataType::*;
    let kind = match field.data_type() {
        Timestamp(TimeUnit::Second, zone) => Timestamp(TimeUnit::Millisecond, zone.clone()),
        Time32(TimeUnit::Second) => Time32(TimeUnit::Millisecond),
        Date64 => Date32,
        Interval(IntervalUnit::MonthDayNano) | Union(..) => Utf8,
        Dictionary(_, values) => return portable(&Arc::new(field.as_ref().clone().with_data_type(*values.clone()))),
        List(item) => List(portable(item)),
        LargeList(item) => LargeList(portable(item)),
        FixedSizeList(item, size) => FixedSizeList(portable(item), *size),
        Map(entries, sorted) => Map(portable(entries), *sorted),
        Struct(fields) => Struct(fields.iter().map(portable).collect()),
        other => other.clone(),
    };
    Arc::new(field.as_ref().clone().with_data_type(kind))
}

pub fn parquet_writer<W: std::io::Write + Send>(target: W, schema: SchemaRef) -> Result<ArrowWriter<W>> {
    let properties =
        WriterProperties::builder().set_compression(Compression::SNAPPY).set_max_row_group_bytes(Some(8 << 20));
    Ok(ArrowWriter::try_new(target, schema, Some(properties.build()))?)
}

impl Format {
    /// A folder holds Parquet unless something says otherwise; one file must have a known extension.
    pub fn new(options: &Options, extension: Option<&str>, is_one_file: bool, mut schema: SchemaRef) -> Result<Self> {
        let extension = extension.unwrap_or_default().to_ascii_lowercase();
        if is_one_file && ["gz", "zst", "bz2", "xz"].contains(&extension.as_str()) {
            let error =
                Error::sql(format!("cannot write .{extension} files")).with_hint("Parquet files are compressed");
            return Err(error.at(options.span("path")));
        }
        let given = options.choice("format", &["parquet", "csv", "json"].map(|name| (name, name)))?;
        let kind = match given.unwrap_or(&extension) {
            "csv" | "tsv" => Kind::Csv(Csv::new(options, &schema, if extension == "tsv" { b'\t' } else { b',' })?),
            "json" | "jsonl" | "ndjson" => {
                options.forbid(&["delimiter", "header", "null"], "to JSON files")?;
                Kind::Json(Json::new(options, &schema)?)
            }
            name if name == "parquet" || !is_one_file => {
                options.forbid(&["delimiter", "header", "null", "timestamp_format"], "to Parquet files")?;
                schema = Arc::new(Schema::new(schema.fields().iter().map(portable).collect::<Vec<_>>()));
                parquet_writer(Vec::new(), schema.clone()).map_err(|error| Error::sql(error.message()))?;
                Kind::Parquet
            }
            _ => {
                let error = Error::sql(format!("cannot tell the format from the extension .{extension}"));
                return Err(error.with_hint("end the path with .parquet, .csv or .json").at(options.span("path")));
            }
        };
        Ok(Self { schema, kind })
    }

    pub fn extension(&self) -> &'static str {
        match self.kind {
            Kind::Parquet => "parquet",
            Kind::Csv(_) => "csv",
            Kind::Json(_) => "json",
        }
    }

    /// What every text file begins with.
    pub fn header(&self) -> &[u8] {
        if let Kind::Csv(csv) = &self.kind { &csv.header } else { &[] }
    }

    /// Differs between formats whose files cannot be joined.
    pub fn fingerprint(&self) -> u32 {
        crc32fast::hash(format!("{self:?}").as_bytes())
    }

    pub fn begin(&self) -> Result<Encoder> {
        let is_parquet = matches!(self.kind, Kind::Parquet);
        let parquet = is_parquet.then(|| parquet_writer(Vec::new(), self.schema.clone()).map(Box::new)).transpose()?;
        Ok(Encoder { parquet, text: self.header().to_vec(), size: self.header().len() })
    }
}

/// The contents of one file.
pub struct Encoder {
    /// Until the file is ended.
    parquet: Option<Box<ArrowWriter<Vec<u8>>>>,
    text: Vec<u8>,
    size: usize,
}

impl Encoder {
    pub fn write(&mut self, format: &Format, batch: &RecordBatch) -> Result<()> {
        let before = self.text.len();
        match &format.kind {
            Kind::Csv(csv) => csv.write(batch, &mut self.text)?,
            Kind::Json(json) => json.write(batch, &mut self.text)?,
            Kind::Parquet => {}
        }
        self.size += self.text.len() - before;
        if let Some(parquet) = &mut self.parquet {
            let exactly = CastOptions { safe: false, ..Default::default() };
            let columns = batch.columns().iter().zip(format.schema.fields());
            let columns = columns.map(|(column, field)| cast_with_options(column, field.data_type(), &exactly));
            parquet.write(&batch_of(&format.schema, columns.collect::<Result<_, _>>()?, batch.num_rows())?)?;
            self.size = parquet.bytes_written() + parquet.in_progress_size();
        }
        Ok(())
    }

    /// About how many bytes its rows take.
    pub fn size(&self) -> u64 {
        self.size as u64
    }

    /// How many column chunks it has to remember until it is ended.
    pub fn chunks(&self) -> usize {
        let groups = self.parquet.as_ref().map_or(&[][..], |parquet| parquet.flushed_row_groups());
        1 + groups.len() * groups.first().map_or(0, |group| group.num_columns())
    }

    /// Ends the row group, which frees the encoders of its columns.
    pub fn flush(&mut self) -> Result<()> {
        if let Some(parquet) = &mut self.parquet {
            parquet.flush()?;
            parquet.sync()?;
            self.size = parquet.bytes_written();
        }
        Ok(())
    }

    pub fn end(&mut self) -> Result<()> {
        self.flush()?;
        if let Some(parquet) = self.parquet.take() {
            self.text = parquet.into_inner()?;
        }
        Ok(())
    }

    /// The bytes that are ready. The caller removes those that it has written.
    pub fn ready(&mut self) -> &mut Vec<u8> {
        self.parquet.as_mut().map_or(&mut self.text, |parquet| parquet.inner_mut())
    }
}
