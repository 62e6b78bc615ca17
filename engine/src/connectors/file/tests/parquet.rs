//! Parquet from other writers, casts, and skipping by time.

use ::parquet::arrow::ArrowWriter;
use ::parquet::file::properties::WriterProperties;
use arrow::array::{ArrayRef, Int64Array, TimestampMillisecondArray};

use super::*;

pub const PANDAS: &[u8] = include_bytes!("fixtures/pandas.parquet");
pub const POLARS: &[u8] = include_bytes!("fixtures/polars.parquet");
const DUCKDB: &[u8] = include_bytes!("fixtures/duckdb.parquet");
const INT96: &[u8] = include_bytes!("fixtures/int96.parquet");
const INT96_NANOS: &[u8] = include_bytes!("fixtures/int96_nanos.parquet");

/// A file in which `n` counts the rows and `ts` is as many milliseconds.
pub fn counting(rows: std::ops::Range<i64>, group_rows: usize) -> Vec<u8> {
    let n: ArrayRef = Arc::new(Int64Array::from_iter_values(rows.clone()));
    let batch =
        RecordBatch::try_from_iter([("n", n), ("ts", Arc::new(TimestampMillisecondArray::from_iter_values(rows)))])
            .unwrap();
    let properties = WriterProperties::builder().set_max_row_group_row_count(Some(group_rows)).build();
    let mut writer = ArrowWriter::try_new(vec![], batch.schema(), Some(properties)).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

#[test]
fn each_writer_keeps_its_types() {
    let pandas = Folder::of("a.parquet", PANDAS);
    assert_eq!(pandas.schema(), "ts Timestamp(ns, \"Europe/Berlin\"); kind Utf8View; n Int32; blank Utf8View");
    assert_eq!(pandas.rows(), ["2024-05-13T10:00:00+02:00|a|1|∅", "2024-05-13T11:00:00.500+02:00|∅|∅|∅"]);
    let polars = Folder::of("a.parquet", POLARS).rows();
    assert_eq!(polars, ["2024-05-13T10:00:00|b|2.5|[x, y]|{id: 1, name: Ann}", "2024-05-13T11:00:00.500|c|3.0|[]|∅"]);
    let duckdb = Folder::of("no-extension", DUCKDB).rows();
    assert_eq!(duckdb, ["7|2024-05-13T12:00:00|1.25|9999-12-31|{name: Bob, age: 40}|[z]|{k: 1}"]);
}

#[test]
fn writers_mix_in_one_folder() {
    let folder = Folder::of("1.parquet", PANDAS).and("2.parquet", POLARS).and("3.parquet", DUCKDB);
    let rows = folder.rows();
    assert_eq!(rows[0], "2024-05-13T10:00:00+02:00|a|1.0|∅|∅|∅|∅|∅|∅");
    assert_eq!(rows[2], "2024-05-13T12:00:00+02:00|b|2.5|∅|[x, y]|{id: 1, name: Ann, age: ∅}|∅|∅|∅");
    assert_eq!(rows[4], "2024-05-13T14:00:00+02:00|∅|7.0|∅|[z]|{id: ∅, name: Bob, age: 40}|1.25|9999-12-31|{k: 1}");
}

#[test]
fn int96_neither_wraps_nor_loses_digits() {
    let far = Folder::of("a.parquet", INT96);
    assert_eq!(far.rows(), ["0001-01-01T00:00:00", "2024-05-13T11:00:00.500", "∅", "9999-12-31T00:00:00"]);
    let narrow = far.declaring("ts Timestamp(ns)").rows();
    assert_eq!(
        narrow[1..],
        ["2024-05-13T11:00:00.500", "∅", "!4 ts: TIMESTAMP(9) cannot hold '9999-12-31T00:00:00Z' exactly"]
    );
    assert_eq!(Folder::of("a.parquet", INT96_NANOS).rows(), ["2024-05-13T10:00:00.000000001"]);
}

#[test]
fn declared_types_are_cast_exactly() {
    let polars = |columns| Folder::of("a.parquet", POLARS).declaring(columns);
    assert_eq!(polars("n Int32").rows(), ["!1 n: INTEGER cannot hold '2.5' exactly", "3"]);
    assert_eq!(
        polars("ts Timestamp(s)").rows()[1],
        "!2 ts: TIMESTAMP(0) cannot hold '2024-05-13T11:00:00.500' exactly"
    );
    assert_eq!(polars("who Utf8; n Decimal128(3, 1)").rows(), ["{\"id\":1,\"name\":\"Ann\"}|2.5", "∅|3.0"]);
    polars("n Timestamp(ns)").fails(&["a.parquet", "column n", "computed column"]);
    assert!(Folder::of("a.parquet", DUCKDB).declaring("until Timestamp(ns)").rows()[0].starts_with("!1 until"));
    let folder = polars("n Int32; kind Utf8").with("on_error", "skip");
    let Read::Rows(chunk) = folder.open(|request| request.columns = vec![1]).unwrap().read(0, 9).unwrap() else {
        panic!()
    };
    assert_eq!(render(&chunk.batch), ["c"]);
    assert!(chunk.bad[0].text.contains("\"name\":\"Ann\""), "{}", chunk.bad[0].text);
}

#[test]
fn row_groups_outside_the_time_range_are_skipped() {
    let folder = Folder::of("a.parquet", counting(0..100, 10));
    let ranged = |request: &mut ReadRequest| {
        (request.columns, request.time_range) = (vec![0], Some((1, 29_000_000, 50_000_000)))
    };
    assert_eq!(drain(&mut *folder.open(ranged).unwrap()).unwrap(), (20..50).map(|n| n.to_string()).collect::<Vec<_>>());
    assert_eq!(drain(&mut *folder.open(|request| request.columns.clear()).unwrap()).unwrap().len(), 100);
}

#[test]
fn an_object_store_reads_like_a_folder() {
    let folder = Folder::new().with("path", "s3://bucket/in/*/*");
    folder.resolver.register("s3://bucket", Arc::new(object_store::memory::InMemory::new()));
    let put = |name: &str, bytes: Vec<u8>| {
        folder.resolver.resolve(&format!("s3://bucket/in/{name}")).unwrap().put(bytes.into()).unwrap()
    };
    put("k=1/a.parquet", counting(0..2, 1));
    put("k=2/b.csv", b"n\n7".into());
    let mut reader = folder.open(|request| (request.columns, request.follow) = (vec![0, 2], true)).unwrap();
    assert_eq!(drain(&mut *reader).unwrap(), ["0|1", "1|1", "7|2"]);
    put("k=1/a.parquet", counting(5..7, 1));
    assert_mentions(
        drain(&mut *folder.open(|request| request.position = Some(reader.position())).unwrap()),
        &["s3://bucket/in/k=1/a.parquet", "replaced"],
    );
}

#[test]
fn snappy_pages_read_like_uncompressed_ones() {
    use ::parquet::basic::Compression;
    use ::parquet::file::properties::WriterVersion;
    use arrow::array::{ListArray, StringArray};
    let scramble = |n: i64| n.wrapping_mul(0x2545_f491_4f6c_dd1d);
    let text = |n: i64| format!("{}{:x}", "abcdefg"[..n as usize % 8].repeat(n as usize % 41), scramble(n / 3));
    let lists = (0..3000).map(|n| Some(vec![Some(n); n as usize % 3]));
    let columns: [(_, ArrayRef); 5] = [
        ("small", Arc::new(Int64Array::from_iter_values((0..3000).map(|n| scramble(n) >> (40 + n % 20))))),
        ("noise", Arc::new(Int64Array::from_iter_values((0..3000).map(scramble)))),
        ("sparse", Arc::new(Int64Array::from_iter((0..3000).map(|n| (n > 2000).then_some(n / 50))))),
        ("text", Arc::new(StringArray::from_iter_values((0..3000).map(text)))),
        ("list", Arc::new(ListArray::from_iter_primitive::<arrow::datatypes::Int64Type, _, _>(lists))),
    ];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    for (version, dictionary) in [(WriterVersion::PARQUET_1_0, false), (WriterVersion::PARQUET_2_0, true)] {
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).set_writer_version(version);
        let properties = properties.set_dictionary_enabled(dictionary).set_data_page_row_count_limit(1000).build();
        let mut writer = ArrowWriter::try_new(vec![], batch.schema(), Some(properties)).unwrap();
        writer.write(&batch).unwrap();
        let folder = Folder::of("a.parquet", writer.into_inner().unwrap());
        let mut reader = folder.open(|_| {}).unwrap();
        let mut rows = vec![];
        while rows.len() < 1500 {
            rows.extend(next(&mut *reader, 0, 100).unwrap().unwrap());
        }
        rows.extend(drain(&mut *folder.open(|request| request.position = Some(reader.position())).unwrap()).unwrap());
        assert_eq!(rows, render(&batch));
    }
}

#[test]
fn a_large_row_group_is_read_in_parts() {
    let batch =
        RecordBatch::try_from_iter([("n", Arc::new(Int64Array::from_iter_values(0..30_001)) as ArrayRef)]).unwrap();
    let properties =
        WriterProperties::builder().set_dictionary_enabled(false).set_data_page_row_count_limit(1000).build();
    let mut writer = ArrowWriter::try_new(vec![], batch.schema(), Some(properties)).unwrap();
    writer.write(&batch).unwrap();
    let folder = Folder::of("a.parquet", writer.into_inner().unwrap());
    let mut reader = folder.open(|_| {}).unwrap();
    let first = next(&mut *reader, 0, 1234).unwrap().unwrap();
    let mut resumed = folder.open(|request| request.position = Some(reader.position())).unwrap();
    let rest = drain(&mut *reader).unwrap();
    assert_eq!(drain(&mut *resumed).unwrap(), rest);
    assert_eq!([first, rest].concat(), render(&batch));
}

#[test]
fn damaged_snappy_is_refused() {
    use crate::connectors::file::snappy::decompress;
    // Twenty letters, nine bytes from two back, three from 29 back with a long offset, and twenty letters.
    let letters = b"abcdefghijklmnopqrst";
    let whole = [&[52, 19 << 2][..], letters, &[5 << 2 | 1, 2, 2 << 2 | 3, 29, 0, 0, 0, 60 << 2, 19], letters].concat();
    assert_eq!(decompress(b">", &whole).unwrap(), [b">", &letters[..], b"ststststsabc", letters].concat());
    assert!((0..whole.len()).all(|end| decompress(b"", &whole[..end]).is_none()));
    let changed = |at: usize, byte: u8| decompress(b">", &[&whole[..at], &[byte], &whole[at + 1..]].concat());
    for (at, byte) in [(0, 51), (0, 53), (0, 0xff), (23, 0), (23, 21), (25, 30), (28, 0xff)] {
        assert_eq!(changed(at, byte), None, "{at}");
    }
}
