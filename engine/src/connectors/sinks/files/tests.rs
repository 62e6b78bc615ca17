//! The file sink through snapshots, failures and restarts.

use arrow::array::{ArrayRef, AsArray, Float64Array, Int64Array, ListArray, StringArray, TimestampSecondArray};
use arrow::datatypes::{DataType, Int64Type, TimeUnit};
use object_store::ObjectStore;
use object_store::memory::InMemory;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use tailrace_sql::Span;

use super::*;
use crate::connectors::{Fault, FaultyStore, Location, Resolver, copy_to, sink};
use crate::pool::Pool;

fn options(pairs: &[(&str, &str)]) -> Options {
    pairs.iter().fold(Options::default(), |options, (key, text)| options.with(key, text, Span::empty()))
}

fn request(like: &RecordBatch, job: Option<&str>) -> SinkRequest {
    let resolver = Resolver::default().with_backoff(std::time::Duration::ZERO);
    SinkRequest { schema: like.schema(), job: job.map(String::from), outbox: None, resolver, pool: Pool::new(2) }
}

fn numbers(range: std::ops::Range<i64>) -> RecordBatch {
    let column = |of: fn(i64) -> i64| Arc::new(Int64Array::from_iter_values(range.clone().map(of))) as ArrayRef;
    RecordBatch::try_from_iter([("n", column(|n| n)), ("k", column(|n| n % 2))]).unwrap()
}

fn parquet(file: &Location) -> impl Iterator<Item = RecordBatch> + use<> {
    ParquetRecordBatchReader::try_new(file.read().unwrap().unwrap(), 8192).unwrap().map(Result::unwrap)
}

fn text(file: &Location) -> String {
    String::from_utf8(file.read().unwrap().unwrap().into()).unwrap()
}

/// The first column of all published files, in rising order.
fn published(root: &Location) -> Vec<i64> {
    let mut found = Vec::new();
    for file in root.list().unwrap().into_iter().map(|entry| entry.location) {
        if file.name().ends_with(".parquet") {
            parquet(&file).for_each(|batch| found.extend(batch.column(0).as_primitive::<Int64Type>().values()));
        } else if file.name().ends_with(".csv") {
            found.extend(
                text(&file).lines().skip(1).map(|line| line.split(',').next().unwrap().parse::<i64>().unwrap()),
            );
        }
    }
    found.sort();
    found
}

/// Writes ten rows for each of six snapshots, going on from `manifest`: how many were committed, and the sink's part.
fn run(view: &FaultyStore, extra: &[(&str, &str)], manifest: &mut (i64, Value)) -> Result<()> {
    let request = request(&numbers(0..0), Some("job"));
    request.resolver.register("test://store", Arc::new(view.clone()));
    let mut sink = sink(&options(&[&[("path", "test://store/out")], extra].concat()), request)?;
    sink.recover(manifest.0 as u64, Some(&manifest.1))?;
    for round in manifest.0..8 {
        sink.write(&numbers((10 * round).min(60)..(10 * round + 10).min(60)).into())?;
        let mut prepared = sink.prepare(0, round >= 5)?;
        if let Ok(saved) = prepared.persist() {
            assert!(round < 7 || manifest.0 < 7 || saved == manifest.1, "an idle sink must save the same");
            *manifest = (round + 1, saved);
            let _ = prepared.commit();
        }
    }
    Ok(())
}

#[test]
fn every_row_is_published_once_whichever_request_fails() {
    let rolling = [("roll_size", "1MB"), ("partition_by", "k")];
    for extra in [&[][..], &rolling, &[("format", "csv"), ("roll_size", "80")]] {
        for fault in
            [true, false].into_iter().flat_map(|arrives| [Fault::Crash { arrives }, Fault::Lasting { arrives }])
        {
            for at in 0.. {
                let (store, mut manifest) = (Arc::new(InMemory::new()) as Arc<dyn ObjectStore>, (0, Value::Null));
                let root = Location::of_store(store.clone()).join("out");
                let view =
                    FaultyStore::new(store.clone(), move |request| if request == at { fault } else { Fault::None });
                let _ = run(&view, extra, &mut manifest);
                let (early, files) = (published(&root), root.paths());
                assert!(
                    early.is_sorted_by(|a, b| a < b) && early.last() < Some(&(10 * manifest.0)),
                    "{fault:?} at {at}"
                );
                manifest.0 = manifest.0.min(7);
                run(&FaultyStore::new(store, |_| Fault::None), extra, &mut manifest).unwrap();
                assert!(published(&root).into_iter().eq(0..60), "{extra:?}: {fault:?} at {at}");
                assert!(files.iter().all(|file| file.starts_with('_') || root.paths().contains(file)));
                assert!(root.join("_staging").paths().is_empty() && (extra != rolling || root.paths().len() == 2));
                if view.requests() <= at {
                    break;
                }
            }
        }
    }
}

fn copy(root: &Location, name: &str, extra: &[(&str, &str)], batch: &RecordBatch) -> Result<Location> {
    let path = root.join(name).to_string();
    let mut sink = copy_to(&options(&[&[("path", path.as_str())], extra].concat()), request(batch, None))?;
    sink.write(&batch.clone().into())?;
    sink.finish().map(|()| root.join(name))
}

#[test]
fn awkward_values_stay_what_they_are() {
    let folder = tempfile::tempdir().unwrap();
    let root = Location::of_folder(&folder);
    let columns: [(&str, ArrayRef); 4] = [
        ("t", Arc::new(StringArray::from(vec![Some("../a,\"b\""), Some(""), None, Some("NULL")]))),
        ("f", Arc::new(Float64Array::from(vec![Some(1.5), Some(f64::NEG_INFINITY), None, Some(f64::NAN)]))),
        ("ts", Arc::new(TimestampSecondArray::from(vec![Some(60), None, None, None]))),
        ("l", Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>([Some([Some(1), None]), None, None, None]))),
    ];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let csv = "t,f,ts,l\n\"../a,\"\"b\"\"\",1.5,1970-01-01T00:01:00,\"[1,null]\"\n\"\",-inf,,\n,,,\n\"NULL\",NaN,,\n";
    assert_eq!(text(&copy(&root, "a.csv", &[], &batch).unwrap()), csv);
    assert_eq!(text(&copy(&root, "a.csv", &[], &batch.slice(0, 0)).unwrap()), "t,f,ts,l\n");
    let json = text(&copy(&root, "a.json", &[("timestamp_format", "\"%M")], &batch.slice(0, 2)).unwrap());
    let lines =
        [r#"{"t":"../a,\"b\"","f":1.5,"ts":"\"01","l":[1,null]}"#, r#"{"t":"","f":"-Infinity","ts":null,"l":null}"#];
    assert!(json.lines().eq(lines), "{json}");
    let read = parquet(&copy(&root, "a.parquet", &[], &batch).unwrap()).next().unwrap();
    assert_eq!(read.column(2).data_type(), &DataType::Timestamp(TimeUnit::Millisecond, None));
    assert_eq!(root.paths(), ["a.csv", "a.json", "a.parquet"]);

    let paths = copy(&root, "parts", &[("partition_by", "T")], &batch).unwrap().paths();
    let folders: Vec<_> = paths.iter().map(|path| path.split_once('/').unwrap().0).collect();
    assert_eq!(folders, ["t=%4EULL", "t=..%2Fa%2C%22b%22", "t=", "t=__HIVE_DEFAULT_PARTITION__"]);

    for (name, extra, fault) in [
        ("a.xyz", ("header", "true"), "cannot tell the format"),
        ("a.parquet", ("header", "true"), "does not apply"),
        ("out", ("partition_by", "nothing"), "no such column"),
        ("out", ("partition_by", "l"), "cannot name a folder"),
        ("out", ("rol_size", "1MB"), "did you mean roll_size"),
    ] {
        let error = copy(&root, name, &[extra], &batch).unwrap_err().to_string();
        assert!(error.contains(fault), "{error}");
    }
}

#[test]
fn large_input_is_cut_at_roll_size_and_a_second_run_overwrites_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let root = Location::of_folder(&folder);
    copy(&root, "", &[("format", "csv"), ("roll_size", "256KB")], &numbers(0..270_000)).unwrap();
    let mut files = root.list().unwrap();
    files.sort_by(|a, b| a.relative.cmp(&b.relative));
    assert!(
        files.pop().is_some()
            && files.len() > 5
            && files.iter().all(|file| (256 << 10..290 << 10).contains(&file.size))
    );
    copy(&root, "", &[("format", "csv")], &numbers(270_000..270_001)).unwrap();
    assert!(published(&root).into_iter().eq(0..270_001) && !folder.path().join("_staging").exists());
}
