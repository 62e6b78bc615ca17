//! The approximate built-ins: exact while small, close and bounded when large.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, UInt64Type};
use rand::{Rng, SeedableRng, rngs::StdRng};
use tailrace_udfs::Rows;

use crate::driver::*;

#[test]
fn all_are_exact_on_small_input() {
    let input = Input::random(7);
    let (values, mut histories) = (integers(input.values.clone()), input.histories(true));
    histories.iter_mut().for_each(|values| values.sort_by(f64::total_cmp));
    for p in [0.0, 0.37, 0.5, 1.0] {
        let percentile = |sorted: &Vec<f64>| {
            let position = p * sorted.len().checked_sub(1)? as f64;
            let (low, high) = (sorted[position.floor() as usize], sorted[position.ceil() as usize]);
            Some(low + (high - low) * position.fract())
        };
        let columns = run_over("running_percentile", vec![constant("p", p)], &input.slots, values.clone()).unwrap();
        assert_close(&columns[0], histories.iter().map(percentile));
    }
    for data_type in [DataType::Int8, DataType::Float32, DataType::Utf8View, DataType::Decimal256(9, 1)] {
        let values = cast(&values, &data_type).unwrap();
        let distinct = run_over("running_distinct", vec![], &input.slots, values.clone()).unwrap();
        assert_close(&distinct[0], histories.iter().map(|sorted| Some(sorted.chunk_by(|a, b| a == b).count() as f64)));
        let seen = run_over("seen_before", vec![], &input.slots, values).unwrap();
        let repeats = input.histories(false).into_iter().zip(&input.values);
        assert_close(&seen[0], repeats.map(|(before, x)| Some(x.is_some_and(|x| before.contains(&(x as f64))).into())));
    }
}

#[test]
fn running_percentile_is_exact_over_its_first_values_whatever_their_order() {
    let orders: [fn(i64) -> i64; 4] = [|row| row, |row| -row, |row| row * 7919 % 499, |row| row * row % 13];
    for (order, p) in orders.into_iter().flat_map(|order| [0.0, 0.1, 0.5, 0.9, 1.0].map(|p| (order, p))) {
        let columns = run_over("running_percentile", vec![constant("p", p)], &[0; 500], integers((0..500).map(order)));
        let mut sorted = Vec::new();
        let exact = (0..500).map(|row| {
            sorted.insert(sorted.partition_point(|&other| other < order(row)), order(row));
            let position = p * row as f64;
            let (low, high) = (sorted[position.floor() as usize] as f64, sorted[position.ceil() as usize] as f64);
            Some(low + (high - low) * position.fract())
        });
        assert_close(&columns.unwrap()[0], exact);
    }
}

#[test]
fn sets_stay_exact_as_they_grow() {
    let (mut random, mut sets) = (StdRng::seed_from_u64(4), [(); 3].map(|()| std::collections::HashSet::new()));
    let slots: Vec<u32> = (0..9000).map(|_| random.random_range(0..3)).collect();
    let values: Vec<i64> = slots.iter().map(|&slot| random.random_range(0..[30, 120, 1500][slot as usize])).collect();
    let (repeats, counts): (Vec<_>, Vec<_>) = std::iter::zip(&slots, &values)
        .map(|(&slot, value)| (f64::from(!sets[slot as usize].insert(value)), sets[slot as usize].len() as f64))
        .unzip();
    for (name, expected) in [("seen_before", repeats), ("running_distinct", counts)] {
        let columns = run_over(name, vec![], &slots, integers(values.clone())).unwrap();
        assert_close(&columns[0], expected.into_iter().map(Some));
    }
}

#[test]
fn running_distinct_stays_within_two_percent() {
    let counts = run_over("running_distinct", vec![], &[0; 80_000], integers((0..80_000).map(|row| row / 2))).unwrap();
    for (row, count) in as_floats(&counts[0]).into_iter().enumerate() {
        assert!((count.unwrap() / (row / 2 + 1) as f64 - 1.0).abs() < 0.02, "row {row}: {count:?}");
    }
}

#[test]
fn seen_before_misses_no_repeat_and_keeps_to_its_error() {
    let constants = vec![constant("capacity", 10_000), constant("error", 0.02)];
    let seen = run_over("seen_before", constants, &[0; 20_000], integers((0..20_000).map(|row| row % 10_000))).unwrap();
    assert_eq!(seen[0].slice(10_000, 10_000).as_boolean().true_count(), 10_000);
    assert!((5..30).contains(&seen[0].slice(9_000, 1_000).as_boolean().true_count()));
}

#[test]
fn running_percentile_is_close_in_rank_whatever_the_order() {
    let mut random = StdRng::seed_from_u64(9);
    let skewed: Vec<f64> = (0..20_000).map(|_| (random.random::<f64>() * 20.0).exp()).collect();
    let rising = (0..20_000).map(|row| f64::from(row).powi(3)).collect();
    let narrowing = (0..20_000).map(|row| (random.random::<f64>() - 0.5) * 0.999f64.powi(row)).collect();
    let after_outliers = (0..20_000).map(|row| random.random::<f64>() * if row < 1000 { 1e9 } else { 1.0 }).collect();
    for (case, values) in [skewed, rising, narrowing, after_outliers].into_iter().enumerate() {
        for p in [0.5, 0.99] {
            let columns = run_over("running_percentile", vec![constant("p", p)], &[0; 20_000], floats(values.clone()));
            let answers = as_floats(&columns.unwrap()[0]);
            for rows in [2_000, 20_000] {
                let rank = values[..rows].iter().filter(|&&value| value <= answers[rows - 1].unwrap()).count();
                assert!((rank as f64 / rows as f64 - p).abs() < 0.01, "case {case}, p {p}: rank {rank} of {rows}");
            }
        }
    }
}

#[test]
fn sketches_start_small_stay_bounded_and_hash_as_they_always_have() {
    let fill = |name, constants: Vec<_>, slots: &[u32], values: ArrayRef| {
        let arguments: Vec<_> = [column(values.data_type())].into_iter().chain(constants).collect();
        let mut instance = bind(name, &arguments).unwrap().instance(&[0]).unwrap();
        instance.grow(slots[slots.len() - 1] as usize + 1).unwrap();
        instance.process(&Rows::new(slots, &[values], &[], &Int64Array::new_null(0)), &[]).unwrap();
        instance
    };
    let values = floats((0..10_000).map(f64::from));
    for (slots, most) in [(Vec::from_iter(0..10_000), 2_000_000), (vec![0; 10_000], 17_000)] {
        assert!(fill("running_distinct", vec![], &slots, values.clone()).bytes() < most);
        assert!(fill("seen_before", vec![constant("capacity", 10_000)], &slots, values.clone()).bytes() < most);
        assert!(fill("running_percentile", vec![constant("p", 0.5)], &slots, values.clone()).bytes() < most);
    }
    let saved = fill("seen_before", vec![], &[0], Arc::new(StringArray::from(vec![""]))).save(&[0]).unwrap();
    assert_eq!(saved[0].as_list::<i32>().values().as_primitive::<UInt64Type>().values(), &[0x2d06_8005_38d3_94c2]);
}
