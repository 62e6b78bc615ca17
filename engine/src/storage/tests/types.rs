//! Every type comes back exactly, from a snapshot and from the log.

use arrow::array::*;
use arrow::buffer::OffsetBuffer;
use arrow::compute::cast;
use arrow::datatypes::*;
use object_store::memory::InMemory;

use super::*;

fn leaves() -> Vec<ArrayRef> {
    let numbers = Int32Array::from(vec![Some(1), None, Some(100), Some(0)]);
    let extremes = Int64Array::from(vec![Some(i64::MAX), None, Some(i64::MIN), Some(-1)]);
    let texts = StringArray::from(vec![Some("more than twelve bytes"), None, Some(""), Some("é")]);
    let casts: [(&dyn Array, &str); 3] = [
        (
            &numbers,
            "Boolean; Int8; UInt16; UInt64; Float16; Float32; Date32; Time32(s); Time32(ms); Interval(YearMonth); \
             Decimal32(5, 1); Decimal64(12, 2); Decimal256(50, 3); Dictionary(Int8, Int32)",
        ),
        (
            &extremes,
            "Int64; Timestamp(s); Timestamp(s, \"Asia/Tokyo\"); Timestamp(ms, \"+01:00\"); \
             Timestamp(ns); Duration(s); Duration(ns); Date64; Time64(ns)",
        ),
        (&texts, "Utf8; LargeUtf8; Utf8View; Binary; LargeBinary; BinaryView; Dictionary(UInt32, Utf8)"),
    ];
    let each = casts
        .iter()
        .flat_map(|(values, kinds)| kinds.split("; ").map(|kind| cast(*values, &kind.parse().unwrap()).unwrap()));
    let members =
        UnionFields::try_new([0, 5], [Field::new("n", DataType::Int32, true), Field::new("t", DataType::Utf8, true)])
            .unwrap();
    let union = |offsets: Option<Vec<i32>>| {
        let children: Vec<ArrayRef> = vec![Arc::new(numbers.clone()), Arc::new(texts.clone())];
        Arc::new(
            UnionArray::try_new(members.clone(), vec![5, 0, 0, 5].into(), offsets.map(Into::into), children).unwrap(),
        )
    };
    let overgrown = Decimal128Array::from(vec![Some(i128::MAX), None, Some(i128::MIN), Some(5)]);
    let others: [ArrayRef; 11] = [
        Arc::new(NullArray::new(4)),
        Arc::new(Float64Array::from(vec![f64::NAN, -0.0, f64::INFINITY, f64::MIN_POSITIVE])),
        Arc::new(overgrown.clone().with_precision_and_scale(5, 2).unwrap()),
        Arc::new(overgrown.with_precision_and_scale(38, -2).unwrap()),
        Arc::new(IntervalMonthDayNanoArray::from(vec![
            Some(IntervalMonthDayNano::new(-1, 2, 3)),
            None,
            None,
            Some(IntervalMonthDayNano::MAX),
        ])),
        Arc::new(IntervalDayTimeArray::from(vec![
            Some(IntervalDayTime::new(-1, -2)),
            None,
            None,
            Some(IntervalDayTime::MAX),
        ])),
        Arc::new(FixedSizeBinaryArray::try_from_iter([b"ab", b"cd", b"ef", b"gh"].into_iter()).unwrap()),
        Arc::new(StructArray::new_empty_fields(4, numbers.nulls().cloned())),
        Arc::new(RunArray::<Int32Type>::from_iter([Some("a"), Some("a"), None, Some("b")])),
        union(None),
        union(Some(vec![0, 0, 1, 3])),
    ];
    each.chain(others).collect()
}

/// `leaf` alone and within each kind of container.
fn nestings(leaf: ArrayRef) -> Vec<ArrayRef> {
    let item = Arc::new(Field::new("item", leaf.data_type().clone(), true));
    let (offsets, nulls) = (OffsetBuffer::from_lengths([1, 3, 0, 0]), Some(vec![true, true, false, true].into()));
    let list: ArrayRef = Arc::new(ListArray::new(item.clone(), offsets.clone(), leaf.clone(), nulls.clone()));
    let keys =
        (Arc::new(Field::new("key", DataType::Int32, false)), Arc::new(Int32Array::from(vec![1, 2, 3, 4])) as ArrayRef);
    let entries = StructArray::from(vec![keys, (item.clone(), leaf.clone())]);
    let entry = Arc::new(Field::new("entries", entries.data_type().clone(), false));
    vec![
        Arc::new(StructArray::new(
            [Arc::new(Field::new("l", list.data_type().clone(), true))].into(),
            vec![list.clone()],
            nulls.clone(),
        )),
        Arc::new(MapArray::new(entry, offsets, entries, nulls.clone(), false)),
        Arc::new(FixedSizeListArray::new(item, 1, leaf.clone(), nulls)),
        list,
        leaf,
    ]
}

#[test]
fn every_type_comes_back_exactly() {
    let ids: ArrayRef = Arc::new(UInt64Array::from(vec![1, 2, 3, 4]));
    let whole = |column| RecordBatch::try_from_iter([("value", column), ("_id", ids.clone())]).unwrap();
    let columns = leaves().into_iter().flat_map(nestings);
    let batches: Vec<_> = columns.flat_map(|column| [whole(column.clone()).slice(1, 3), whole(column)]).collect();

    let root = Location::of_store(InMemory::new());
    let (storage, mut changes) = (Storage::open(&root).unwrap(), Changes::default());
    batches.iter().enumerate().for_each(|(index, batch)| changes.add(key(&index.to_string()), batch.clone()));
    storage.snapshot(changes, json!(1), 0).unwrap();
    let changes = batches.iter().map(|batch| (String::new(), batch.clone().into())).collect();
    storage.append(&Commit { number: 1, changes, note: json!(1) }).and_then(|()| storage.sync(1)).unwrap();
    drop(storage);

    let storage = Storage::open(&root).unwrap();
    let commit = storage.replay().next().unwrap().unwrap();
    for (index, batch) in batches.iter().enumerate() {
        let kind = batch.column(0).data_type();
        let saved = storage
            .read(&key(&index.to_string()))
            .unwrap()
            .next()
            .unwrap()
            .unwrap_or_else(|error| panic!("{kind}: {error}"));
        for found in [&saved, &commit.changes[index].1.batch] {
            assert_eq!(found.schema(), batch.schema());
            // Arrow cannot compare all of these by value.
            let shown = |batch: &RecordBatch| {
                arrow::util::pretty::pretty_format_batches(std::slice::from_ref(batch)).unwrap().to_string()
            };
            let by_text = ["RunEnd", "Union"].iter().any(|name| kind.to_string().contains(name));
            assert!(if by_text { shown(found) == shown(batch) } else { found == batch }, "{kind}: {found:?}");
        }
    }
}
