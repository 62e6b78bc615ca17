//! The containers against the standard library's.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::*;
use arrow::compute::cast;
use arrow::datatypes::*;
use rand::prelude::*;

use super::*;

fn columns_of_every_form() -> Vec<ArrayRef> {
    let numbers: ArrayRef = Arc::new(Int64Array::from(vec![Some(0), Some(7), None, Some(100)]));
    let types = [
        DataType::Boolean,
        DataType::Int8,
        DataType::UInt16,
        DataType::Date32,
        DataType::UInt64,
        DataType::Float32,
        DataType::Decimal128(20, 2),
        DataType::Decimal256(50, 2),
        DataType::Utf8,
        DataType::Timestamp(TimeUnit::Millisecond, Some("+01:00".into())),
        DataType::Dictionary(Box::new(DataType::Int32), Box::new(DataType::Utf8)),
        DataType::new_list(DataType::Int64, true),
    ];
    let mut columns: Vec<ArrayRef> = types.iter().map(|to| cast(&numbers, to).unwrap()).collect();
    columns.push(Arc::new(Float64Array::from(vec![Some(-1.5), Some(f64::INFINITY), None, Some(f64::NAN)])));
    columns.push(Arc::new(StringViewArray::from(vec![Some(""), Some("longer than twelve bytes"), None, Some("é")])));
    let mut map = MapBuilder::new(None, StringBuilder::new(), Int32Builder::new());
    for row in 0..4 {
        map.keys().append_value("k");
        map.values().append_value(row);
        map.append(true).unwrap();
    }
    columns.push(Arc::new(map.finish()));
    columns
}

#[test]
fn every_type_comes_back_as_it_went_in() {
    let columns = columns_of_every_form();
    let types = || columns.iter().map(|column| column.data_type());
    let mut rows = RowStore::new(types()).unwrap();
    let mut keys = KeyTable::new(types()).unwrap();
    let (row_slots, key_slots) = (rows.insert(&columns, 4).unwrap(), keys.intern(&columns, 4).unwrap().slots);
    assert_eq!(rows.read(&row_slots).unwrap(), columns);
    assert_eq!(keys.read(&key_slots).unwrap(), columns);
    assert!(rows.read(&[ABSENT]).unwrap().iter().all(|column| column.logical_null_count() == 1));
}

#[test]
fn both_zeros_are_one_key_in_one_shard() {
    let column = [Arc::new(Float64Array::from(vec![0.0, -0.0, f64::NAN, -f64::NAN])) as ArrayRef];
    assert_eq!(KeyTable::new([&DataType::Float64]).unwrap().intern(&column, 4).unwrap().slots, [0, 0, 1, 1]);
    let shards = shard_of_rows(&column, 4, 1000).unwrap();
    assert_eq!((shards[0], shards[2]), (shards[1], shards[3]));
}

#[test]
fn keys_and_rows_behave_as_a_map() {
    let mut random = StdRng::seed_from_u64(1);
    let mut keys = KeyTable::new(&[DataType::Int64, DataType::Utf8View]).unwrap();
    let mut rows = RowSet::new(&[DataType::Int64, DataType::Utf8View]).unwrap();
    let mut model = HashMap::new();
    for round in 0..60 {
        let mut key = || {
            let number = (round < 20 || random.random_bool(0.9)).then(|| random.random_range(0..40i64));
            (number, "long ".repeat(random.random_range(0..20)))
        };
        let batch: Vec<_> = (0..600).map(|_| key()).collect();
        let columns: [ArrayRef; 2] = [
            Arc::new(batch.iter().map(|key| key.0).collect::<Int64Array>()),
            Arc::new(StringViewArray::from_iter_values(batch.iter().map(|key| &key.1))),
        ];
        let found = keys.find(&columns, 600).unwrap().into_iter().zip(rows.find(&columns, 600).unwrap());
        assert!(found.eq(batch.iter().map(|key| model.get(key).copied().unwrap_or((ABSENT, ABSENT)))));
        let (by_key, by_row) = (keys.intern(&columns, 600).unwrap(), rows.intern(&columns, 600).unwrap());
        assert_eq!(by_key.fresh_rows, by_row.fresh_rows);
        for (row, key) in batch.iter().enumerate() {
            let slots = (by_key.slots[row], by_row.slots[row]);
            assert_eq!(*model.entry(key.clone()).or_insert(slots), slots);
        }
        assert_eq!(keys.read(&by_key.slots).unwrap(), columns);
        assert_eq!(rows.rows.read(&by_row.slots).unwrap(), columns);
        let share = random.random_range(0.0..1.0);
        let gone: Vec<_> = model.extract_if(|_, _| random.random_bool(share)).map(|(_, slots)| slots).collect();
        keys.remove_all(&gone.iter().map(|slots| slots.0).collect::<Vec<_>>());
        gone.iter().for_each(|slots| rows.remove(slots.1));
        assert_eq!((keys.len(), rows.rows.len()), (model.len(), model.len()));
    }
}

#[test]
fn sorted_slots_behave_as_an_ordered_set() {
    let mut random = StdRng::seed_from_u64(2);
    let (mut sorted, mut model) = (SortedSlots::default(), std::collections::BTreeSet::new());
    for turn in 0..30_000 {
        let slot = random.random_range(0..4000u32);
        match (turn < 12_000, random.random_range(0..4)) {
            (true, 1..) if model.insert(slot) => {
                assert_eq!(sorted.insert(slot, |other| other.cmp(&slot)), model.first() == Some(&slot));
            }
            (false, 1) => assert_eq!(sorted.pop_first(), model.pop_first()),
            (false, 2) => assert_eq!(sorted.pop_last(), model.pop_last()),
            (_, 0) => assert_eq!(sorted.remove(|other| other.cmp(&slot)), model.take(&slot)),
            _ => {}
        }
        if turn % 500 == 0 {
            let (lower, upper) = sorted.split(|other| other < slot);
            assert!(lower.eq(model.range(..slot).rev().copied()) && upper.eq(model.range(slot..).copied()));
            assert_eq!(sorted.len(), model.len());
            let nearest = [model.range(..slot).next_back().copied(), model.range(slot..).next().copied()];
            assert_eq!(sorted.around(|other| other < slot), nearest);
            let mut finger = Finger::default();
            for from in [slot, slot + 3, slot.saturating_sub(5), slot / 2] {
                if let Some((near, range)) = sorted.glance(&mut finger, |other| other < from, |other| other > from + 3)
                {
                    assert!(near[range].iter().eq(model.range(from..=from + 3)));
                }
                let mut visited = Vec::new();
                sorted.visit_from(
                    &mut finger,
                    |other| other < from,
                    |other| {
                        visited.push(other);
                        visited.len() < 700
                    },
                );
                assert!(visited.iter().eq(model.range(from..).take(700)));
            }
        }
        if turn % 5000 == 4999 {
            sorted.take_while(|other| other < slot / 2);
            model.retain(|&other| other >= slot / 2);
        }
    }
}

#[test]
fn a_pile_gives_its_slots_in_order() {
    // Words that are all different, that tie in runs, that are mostly one, and that are all one.
    let words: [fn(u32) -> i64; 4] =
        [i64::from, |slot| (slot / 100).into(), |slot| slot.clamp(2000, 5000).into(), |_| i64::MAX];
    for word in words {
        let (mut random, ties) = (StdRng::seed_from_u64(4), |left: u32, right: u32| left.cmp(&right));
        let (mut pile, mut model) = (Pile::default(), std::collections::BTreeSet::new());
        for turn in 0..22_000 {
            let slot = random.random_range(0..8000u32);
            match (turn < 12_000, random.random_range(0..8)) {
                (_, 0) => assert_eq!(pile.remove(word(slot), |other| other.cmp(&slot), ties), model.take(&slot)),
                (true, _) | (false, 1) if model.insert(slot) => pile.insert(Tagged::new(word(slot), slot), ties),
                (false, _) => assert_eq!(pile.pop_first(ties), model.pop_first()),
                _ => {}
            }
            assert_eq!(pile.first(), model.first().copied());
        }
        assert_eq!(pile.iter().count(), model.len());
    }
}

#[test]
fn long_values_survive_sharing_and_free_their_memory() {
    let mut random = StdRng::seed_from_u64(5);
    let (mut store, mut model) = (RowStore::new([&DataType::Utf8View]).unwrap(), BTreeMap::new());
    let mut earlier: Option<(ArrayRef, Vec<Option<String>>)> = None;
    for round in 0..40 {
        let text = |row: usize| (!row.is_multiple_of(9)).then(|| format!("{round}.{row} ").repeat(row % 20));
        let values: Vec<_> = (0..random.random_range(1..1500)).map(text).collect();
        let slots = store.insert(&[Arc::new(StringViewArray::from(values.clone()))], values.len()).unwrap();
        model.extend(slots.into_iter().zip(values));
        let (share, keep) = (random.random_range(0.0..1.0), random.random_range(0.1..1.0));
        let (slots, values): (Vec<u32>, Vec<_>) =
            model.clone().into_iter().filter(|_| random.random_bool(share)).unzip();
        let read = store.read(&slots).unwrap().remove(0);
        read.to_data().validate_full().unwrap();
        model.extract_if(.., |_, _| !random.random_bool(keep)).for_each(|(slot, _)| store.remove(slot));
        // What was read stays true while the store changes.
        for (read, values) in earlier.replace((read, values)).iter().chain(&earlier) {
            assert!(read.as_string_view().iter().eq(values.iter().map(Option::as_deref)));
        }
        let live: usize = model.values().flatten().map(String::len).sum();
        assert!(store.bytes() < 3 * live + 50 * store.slots.end() + 300_000);
    }
}

#[test]
fn rows_are_sorted_by_time_however_their_times_are_spread() {
    let mut random = StdRng::seed_from_u64(6);
    for (rows, range) in [0, 1, 2, 50, 3000].into_iter().flat_map(|rows| [0, 9, 9000, i64::MAX].map(|to| (rows, to))) {
        let mut times: Vec<i64> = (0..rows).map(|_| random.random_range(-range..=range)).collect();
        for outliers in [&[][..], &[i64::MAX, i64::MIN]] {
            times.extend(outliers);
            let mut expected: Vec<u32> = (0..times.len() as u32).collect();
            expected.sort_by_key(|&row| times[row as usize]);
            assert_eq!(by_time(&times), expected);
        }
    }
}

#[test]
fn keys_get_slots_in_the_order_of_their_first_rows_however_they_repeat() {
    let mut random = StdRng::seed_from_u64(7);
    for (width, burst) in [(1, 30), (1, 100_000), (2, 300), (6, 3)] {
        let values: Vec<i64> = (0..5000).map(|row| row / 20 + random.random_range(0..burst)).collect();
        let columns = vec![Arc::new(Int64Array::from(values.clone())) as ArrayRef; width];
        let interned = KeyTable::new(&vec![DataType::Int64; width]).unwrap().intern(&columns, 5000).unwrap();
        let (mut model, mut fresh_rows) = (HashMap::new(), Vec::new());
        for (row, value) in values.iter().enumerate() {
            let slot = model.entry(value).or_insert_with(|| {
                fresh_rows.push(row as u32);
                fresh_rows.len() as u32 - 1
            });
            assert_eq!(interned.slots[row], *slot);
        }
        assert_eq!(interned.fresh_rows, fresh_rows);
    }
}

#[test]
fn freed_slots_are_handed_out_again_and_none_twice() {
    let mut random = StdRng::seed_from_u64(8);
    let (mut slots, mut model, mut most) = (Slots::default(), std::collections::BTreeSet::new(), 0);
    for _ in 0..200 {
        assert!(slots.allocate_many(random.random_range(0..300)).into_iter().all(|slot| model.insert(slot)));
        most = model.len().max(most);
        assert!(model.last().is_none_or(|&last| (last as usize) < slots.end()) && slots.end() < most + 64);
        let share = random.random_range(0.0..1.0);
        slots.free_all(&model.extract_if(.., |_| random.random_bool(share)).collect::<Vec<_>>());
        assert!(slots.iter().eq(model.iter().copied()) && slots.len() == model.len());
    }
}

#[test]
fn each_timer_fires_once_when_it_is_due() {
    let mut random = StdRng::seed_from_u64(3);
    let (mut timers, mut model) = (Timers::default(), BTreeMap::new());
    for now in 0..300 {
        for slot in now * 10..now * 10 + 10 {
            let time = i64::from(now) + random.random_range(-5..50);
            timers.set(time, slot);
            model.insert(slot, time);
        }
        while let fired @ [_, ..] = &timers.due(now.into(), 7)[..] {
            assert!(fired.len() <= 7);
            fired.iter().for_each(|&(time, slot)| assert!(time < now.into() && model.remove(&slot) == Some(time)));
        }
        assert_eq!(timers.earliest_wanted(|_, _| true), model.values().min().copied());
        assert!(model.values().all(|&time| time >= now.into()));
    }
}

#[test]
fn a_small_key_that_was_removed_is_new_again() {
    let mut keys = KeyTable::new([&DataType::Int64]).unwrap();
    let column = |values: &[i64]| [Arc::new(Int64Array::from(values.to_vec())) as ArrayRef];
    assert_eq!(keys.intern(&column(&[2, 0, 1]), 3).unwrap().slots, [0, 1, 2]);
    assert_eq!(keys.intern(&column(&[1, 2]), 2).unwrap().slots, [2, 0]);
    keys.remove(0);
    assert_eq!(keys.intern(&column(&[-7]), 1).unwrap().slots, [0]);
    let again = keys.intern(&column(&[1, 2]), 2).unwrap();
    assert_eq!((again.slots, again.fresh_rows), (vec![2, 3], vec![1]));
}
