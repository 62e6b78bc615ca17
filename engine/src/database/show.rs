//! `SHOW` and `DESCRIBE`.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringViewArray, TimestampMicrosecondArray};
use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use tailrace_sql::sqlparser::ast::ObjectName;
use tailrace_sql::{ColumnKind, ObjectKind, Query, Show};

use super::catalog::Object;
use super::connection::Call;
use super::feed;
use crate::connectors::Options;
use crate::error::Result;
use crate::plan::{Goal, Relation};
use crate::runtime::NodeStats;
use crate::storage::SnapshotInfo;
use crate::time::{END, START, Time};

pub fn table(columns: Vec<(&str, ArrayRef)>) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|(name, column)| (name, column, true)))?)
}

fn maybe_texts<T>(items: &[T], text: impl Fn(&T) -> Option<String>) -> ArrayRef {
    Arc::new(items.iter().map(text).collect::<StringViewArray>())
}

pub fn texts<T, S: ToString>(items: &[T], text: impl Fn(&T) -> S) -> ArrayRef {
    maybe_texts(items, |item| Some(text(item).to_string()))
}

fn counts<T, N: TryInto<i64>>(items: &[T], count: impl Fn(&T) -> N) -> ArrayRef {
    Arc::new(items.iter().map(|item| count(item).try_into().ok()).collect::<Int64Array>())
}

fn instants<T>(items: &[T], time: impl Fn(&T) -> Option<Time>) -> ArrayRef {
    let micros = |item| time(item).filter(|&time| time != START && time != END)?.div_euclid(1000).try_into().ok();
    Arc::new(items.iter().map(micros).collect::<TimestampMicrosecondArray>())
}

pub fn snapshot_table(all: &[SnapshotInfo]) -> Result<RecordBatch> {
    table(vec![
        ("snapshot", counts(all, |info| info.number)),
        ("taken", instants(all, |info| Some(super::time_of(info.taken)))),
        ("files", counts(all, |info| info.files)),
        ("rows", counts(all, |info| info.rows)),
        ("bytes", counts(all, |info| info.bytes)),
        ("written_bytes", counts(all, |info| info.written_bytes)),
    ])
}

/// A type as SQL spells it.
pub fn type_name(data_type: &DataType) -> String {
    let name = match data_type {
        DataType::Boolean => "BOOLEAN",
        DataType::Int8 => "TINYINT",
        DataType::Int16 => "SMALLINT",
        DataType::Int32 => "INT",
        DataType::Int64 => "BIGINT",
        DataType::UInt8 => "TINYINT UNSIGNED",
        DataType::UInt16 => "SMALLINT UNSIGNED",
        DataType::UInt32 => "INT UNSIGNED",
        DataType::UInt64 => "BIGINT UNSIGNED",
        DataType::Float32 => "REAL",
        DataType::Float64 => "DOUBLE",
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => "TEXT",
        DataType::Binary | DataType::LargeBinary | DataType::BinaryView => "BYTEA",
        DataType::Date32 | DataType::Date64 => "DATE",
        DataType::Time32(_) | DataType::Time64(_) => "TIME",
        DataType::Interval(_) | DataType::Duration(_) => "INTERVAL",
        DataType::Timestamp(unit, zone) => {
            let digits =
                [TimeUnit::Second, TimeUnit::Millisecond, TimeUnit::Microsecond].iter().position(|own| own == unit);
            return format!(
                "TIMESTAMP({}){}",
                3 * digits.unwrap_or(3),
                if zone.is_some() { " WITH TIME ZONE" } else { "" }
            );
        }
        DataType::Decimal128(digits, scale) | DataType::Decimal256(digits, scale) => {
            return format!("DECIMAL({digits}, {scale})");
        }
        DataType::List(item) | DataType::LargeList(item) => return format!("{}[]", type_name(item.data_type())),
        DataType::Struct(fields) => {
            let fields: Vec<_> =
                fields.iter().map(|field| format!("{} {}", field.name(), type_name(field.data_type()))).collect();
            return format!("STRUCT<{}>", fields.join(", "));
        }
        other => return other.to_string(),
    };
    name.to_string()
}

fn columns(schema: &Schema, notes: impl Fn(usize, &Field) -> Vec<String>) -> Result<RecordBatch> {
    let fields: Vec<_> = schema.fields().iter().enumerate().collect();
    table(vec![
        ("column", texts(&fields, |(_, field)| field.name().clone())),
        ("type", texts(&fields, |(_, field)| type_name(field.data_type()))),
        (
            "notes",
            maybe_texts(&fields, |(index, field)| {
                Some(notes(*index, field).join(", ")).filter(|text| !text.is_empty())
            }),
        ),
    ])
}

/// Where an object's rows come from.
fn origin(object: &Object) -> String {
    let options = Options::new(&object.create.options);
    let outside = ["path", "topic", "table", "connector"].into_iter().find_map(|key| options.written(key));
    outside.unwrap_or(if object.is_job() { "query" } else { "INSERT" }).to_string()
}

impl Call<'_> {
    pub fn show(&self, what: &Show) -> Result<RecordBatch> {
        let catalog = self.engine.catalog();
        let of_kinds = |kinds: &[ObjectKind]| {
            let mut found: Vec<_> =
                catalog.within(self.namespace).filter(|object| kinds.contains(&object.kind)).collect();
            found.sort_by_key(|object| &object.name);
            found
        };
        match what {
            Show::Streams | Show::Tables => {
                let all = of_kinds(&[if *what == Show::Streams { ObjectKind::Stream } else { ObjectKind::Table }]);
                table(vec![
                    ("name", texts(&all, |object| object.name.clone())),
                    ("source", texts(&all, |object| origin(object))),
                ])
            }
            Show::Views => {
                let all = of_kinds(&[ObjectKind::View, ObjectKind::MaterializedView]);
                let kinds = texts(&all, |object| object.kind.keyword().to_lowercase());
                table(vec![("name", texts(&all, |object| object.name.clone())), ("kind", kinds)])
            }
            Show::Create(name) => {
                let object = [catalog.resolve(self.namespace, name, "object")?];
                let sql = texts(&object, |object| crate::secrets::masked(&object.create.canonical).into_owned());
                table(vec![("name", texts(&object, |object| object.name.clone())), ("sql", sql)])
            }
            Show::Jobs => self.show_jobs(),
            Show::State(name) => self.show_state(catalog.job(self.namespace, name)?),
            Show::Snapshots => {
                let all = snapshot_table(&self.engine.storage().map_or_else(Vec::new, |storage| storage.snapshots()))?;
                // Their sizes would tell of other tenants.
                Ok(if self.tenant.is_some() { all.project(&[0, 1])? } else { all })
            }
            Show::Operators => {
                let all: Vec<_> = self.engine.options.extensions.operators.signatures().collect();
                table(vec![
                    ("name", texts(&all, |operator| operator.name.clone())),
                    ("arguments", texts(&all, |operator| operator.parameter_list())),
                    ("columns", texts(&all, |operator| operator.columns.join(", "))),
                    ("description", texts(&all, |operator| operator.description.clone())),
                ])
            }
            Show::Functions => self.show_functions(),
        }
    }

    fn show_jobs(&self) -> Result<RecordBatch> {
        let state = self.engine.caught_up(&self.watch.control)?;
        let jobs = state.jobs.iter().filter(|job| job.object.name.namespace == *self.namespace);
        let all: Vec<_> = jobs.map(|job| (job, job.stats())).collect();
        table(vec![
            ("name", texts(&all, |(job, _)| job.object.name.clone())),
            ("kind", texts(&all, |(job, _)| job.object.kind.keyword().to_lowercase())),
            ("status", texts(&all, |(job, _)| job.status())),
            ("rows_read", counts(&all, |(_, stats)| stats.rows_read)),
            ("rows_emitted", counts(&all, |(_, stats)| stats.rows_emitted)),
            ("late_rows", counts(&all, |(_, stats)| stats.late_rows)),
            ("skipped_rows", counts(&all, |(_, stats)| stats.skipped_rows)),
            ("watermark", instants(&all, |(_, stats)| stats.watermark)),
            ("state_bytes", counts(&all, |(_, stats)| stats.nodes.iter().map(|node| node.size.bytes).sum::<usize>())),
            ("error", maybe_texts(&all, |(job, _)| job.task.as_ref().err().map(|error| error.message().to_string()))),
        ])
    }

    fn show_state(&self, object: &Object) -> Result<RecordBatch> {
        let mut state = self.engine.caught_up(&self.watch.control)?;
        let mut all = state.job_mut(object)?.stats().nodes;
        all.retain(|node| node.id.is_some());
        if let Some(feed) = state.feeds.get(&object.id) {
            let mut own = NodeStats::default();
            (own.name, own.id) = ("output", Some(feed::OPERATOR.into()));
            (own.size.rows, own.size.bytes) = feed.size();
            all.push(own);
        }
        table(vec![
            ("operator", maybe_texts(&all, |node| node.id.clone())),
            ("kind", texts(&all, |node| node.name)),
            ("keys", counts(&all, |node| node.size.keys)),
            ("rows", counts(&all, |node| node.size.rows)),
            ("bytes", counts(&all, |node| node.size.bytes)),
            ("spilled_bytes", counts(&all, |node| node.spilled_bytes)),
            ("watermark", instants(&all, |node| node.watermark)),
            ("late_rows", counts(&all, |node| node.dropped.late)),
        ])
    }

    fn show_functions(&self) -> Result<RecordBatch> {
        let session = &self.engine.session;
        let described = |documentation: Option<&datafusion::logical_expr::Documentation>| {
            documentation.and_then(|documentation| documentation.description.lines().next()).map(String::from)
        };
        let mut all = BTreeSet::new();
        all.extend(session.scalar_functions().iter().map(|(name, f)| (name, "scalar", described(f.documentation()))));
        all.extend(
            session.aggregate_functions().iter().map(|(name, f)| (name, "aggregate", described(f.documentation()))),
        );
        all.extend(session.window_functions().iter().map(|(name, f)| (name, "window", described(f.documentation()))));
        all.extend(session.higher_order_functions().keys().map(|name| (name, "scalar", None)));
        all.extend(session.table_functions().keys().map(|name| (name, "table", None)));
        let all: Vec<_> = all.into_iter().collect();
        table(vec![
            ("name", texts(&all, |function| function.0.clone())),
            ("kind", texts(&all, |function| function.1)),
            ("description", maybe_texts(&all, |function| function.2.clone())),
        ])
    }

    pub fn describe(&self, name: &ObjectName) -> Result<RecordBatch> {
        let catalog = self.engine.catalog();
        let local = super::catalog::Name::parse(self.namespace, name)?.local;
        if let (None, Some(provider)) =
            (catalog.find(self.namespace, &local), self.engine.options.extensions.providers.get(&*local))
        {
            return columns(&provider.schema(), |_, _| Vec::new());
        }
        let object = catalog.resolve(self.namespace, name, "object")?;
        let body = object.body()?;
        let shape = match &body.relation {
            Some(Relation::Source { layout, .. }) => layout.shape(),
            Some(Relation::Stored { shape, .. }) => shape.clone(),
            _ => Default::default(),
        };
        columns(&body.schema, |index, field| {
            let mut notes = Vec::new();
            if shape.key.as_ref().is_some_and(|key| key.contains(&index)) {
                notes.push(if object.kind == ObjectKind::Table { "PRIMARY KEY" } else { "key" }.to_string());
            }
            if shape.clocks.first().is_some_and(|clock| clock.columns.contains(&index))
                && object.kind != ObjectKind::Table
            {
                let delay =
                    object.create.watermark.as_ref().map(|watermark| crate::time::describe(watermark.delay.into()));
                notes.push(
                    delay.map_or("event time".into(), |delay| format!("event time with a WATERMARK delay of {delay}")),
                );
            }
            match object
                .create
                .columns
                .iter()
                .find(|column| column.name.value.eq_ignore_ascii_case(field.name()))
                .map(|column| &column.kind)
            {
                Some(ColumnKind::Computed(expr)) => notes.push(format!("AS {expr}")),
                Some(ColumnKind::Stored { not_null, default, .. }) => {
                    notes.extend(not_null.then(|| "NOT NULL".into()));
                    notes.extend(default.as_ref().map(|default| format!("DEFAULT {default}")));
                }
                None => {}
            }
            notes
        })
    }

    pub fn describe_query(&self, query: &Query) -> Result<RecordBatch> {
        columns(&self.scope(&self.engine.catalog()).planner().query(query, Goal::OneShot)?.schema, |_, _| Vec::new())
    }
}
