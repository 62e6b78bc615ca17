//! The exact built-ins.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Decimal128Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;

use crate::driver::*;

/// Checks the sum, average, minimum, maximum and count.
fn assert_summaries(columns: &[ArrayRef], windows: &[Vec<f64>]) {
    let sum = |values: &Vec<f64>| values.iter().copied().reduce(|a, b| a + b);
    assert_close(&columns[0], windows.iter().map(sum));
    assert_close(&columns[1], windows.iter().map(|values| Some(sum(values)? / values.len() as f64)));
    assert_close(&columns[2], windows.iter().map(|values| values.iter().copied().reduce(f64::min)));
    assert_close(&columns[3], windows.iter().map(|values| values.iter().copied().reduce(f64::max)));
    assert_close(&columns[4], windows.iter().map(|values| Some(values.len() as f64)));
}

#[test]
fn running_stats_match_the_definitions() {
    for (seed, data_type) in
        [DataType::Int16, DataType::Int64, DataType::Float32, DataType::Float64, DataType::Int32].iter().enumerate()
    {
        let (input, exclude) = (Input::random(seed as u64), seed % 3 == 0);
        let values = cast(&integers(input.values.clone()), data_type).unwrap();
        let stats = run_over("running_stats", vec![constant("exclude_current", exclude)], &input.slots, values.clone());
        let (stats, histories) = (stats.unwrap(), input.histories(!exclude));
        assert_summaries(&stats, &histories);
        assert_eq!(stats[2].data_type(), data_type);
        let deviation = |values: &Vec<f64>| {
            let (count, sum) = (values.len() as f64, values.iter().sum::<f64>());
            (count > 1.0)
                .then(|| (values.iter().map(|x| (x - sum / count).powi(2)).sum::<f64>() / (count - 1.0)).sqrt())
        };
        assert_close(&stats[5], histories.iter().map(deviation));
        if !exclude {
            assert_eq!(&run_over("running_sum", vec![], &input.slots, values.clone()).unwrap()[0], &stats[0]);
            assert_eq!(&run_over("running_avg", vec![], &input.slots, values).unwrap()[0], &stats[1]);
        }
    }
}

#[test]
fn decimals_and_durations_are_typed_as_sum_and_avg() {
    let cents: ArrayRef = Arc::new(Decimal128Array::from(vec![100, -25, 50]).with_precision_and_scale(7, 2).unwrap());
    for (given, sum, avg) in [
        (DataType::Decimal64(7, 2), DataType::Decimal64(17, 2), DataType::Decimal64(11, 6)),
        (DataType::Decimal128(7, 2), DataType::Decimal128(17, 2), DataType::Decimal128(11, 6)),
        (DataType::Decimal256(7, 2), DataType::Decimal256(17, 2), DataType::Decimal256(11, 6)),
    ] {
        let stats = run_over("running_stats", vec![], &[0; 3], cast(&cents, &given).unwrap()).unwrap();
        assert_eq!([stats[0].data_type(), stats[1].data_type(), stats[2].data_type()], [&sum, &avg, &given]);
        assert_eq!(as_text(&stats[0]), ["1.00", "0.75", "1.25"]);
        assert_eq!(as_text(&stats[1]), ["1.000000", "0.375000", "0.416666"]);
        assert_close(&stats[5].slice(1, 1), [Some(1.25 / 2f64.sqrt())]);
    }
    let seconds = cast(&integers([3, 4]), &DataType::Duration(TimeUnit::Second)).unwrap();
    let window = run_over("window_accumulator", vec![], &[0; 2], seconds).unwrap();
    assert_eq!([as_text(&window[1]), as_text(&window[2])], [["PT3S", "PT7S"], ["PT3S", "PT3S"]]);
}

#[test]
fn a_sum_that_does_not_fit_is_an_error_but_its_average_is_not() {
    let huge = integers([i64::MAX, i64::MAX]);
    assert!(run_over("running_sum", vec![], &[0, 0], huge.clone()).unwrap_err().to_string().contains("overflow"));
    assert_close(&run_over("running_avg", vec![], &[0, 0], huge).unwrap()[0], [Some(i64::MAX as f64); 2]);
    let digits = Arc::new(Decimal128Array::from(vec![6 * 10i128.pow(37); 2]).with_precision_and_scale(38, 0).unwrap());
    assert!(run_over("running_sum", vec![], &[0, 0], digits).unwrap_err().to_string().contains("overflow"));
    let call = bind("sequence", &[constant("start", i64::MAX)]).unwrap();
    assert!(run(&call, &[0, 1], &[]).is_ok() && run(&call, &[0, 0], &[]).is_err());
}

#[test]
fn window_accumulator_matches_the_definition() {
    for (size, exclude) in [(1, false), (2, true), (7, false), (25, true), (31, false), (1_000_000, false)] {
        let input = Input::random(size as u64);
        let constants = vec![constant("size", size as i64), constant("exclude_current", exclude)];
        let columns = run_over("window_accumulator", constants, &input.slots, integers(input.values.clone())).unwrap();
        let last = |values: Vec<f64>| values[values.len().saturating_sub(size)..].to_vec();
        let windows: Vec<_> = input.histories(!exclude).into_iter().map(last).collect();
        assert_summaries(&columns[1..], &windows);
        for (list, window) in columns[0].as_list::<i32>().iter().zip(windows) {
            assert_close(&list.unwrap(), window.into_iter().map(Some));
        }
    }
}

#[test]
fn a_huge_value_leaves_no_trace_in_the_window() {
    let mut values: Vec<f64> = (0..200).map(|row| 0.1 * f64::from(row)).collect();
    (values[4], values[9]) = (f64::NAN, 1e20);
    for size in [3, 30] {
        let columns =
            run_over("window_accumulator", vec![constant("size", size as i64)], &[0; 200], floats(values.clone()));
        let sums = values[10..].windows(size).map(|window| Some(window.iter().sum()));
        assert_close(&columns.unwrap()[1].slice(9 + size, 191 - size), sums);
    }
}

#[test]
fn counters_and_ema_match_the_definitions() {
    let input = Input::random(3);
    let number = |row: usize| input.slots[..=row].iter().filter(|&&slot| slot == input.slots[row]).count() as f64;
    let counter = run(&bind("counter", &[constant("increment", 3)]).unwrap(), &input.slots, &[]).unwrap();
    assert_close(&counter[0], (0..300).map(|row| Some(3.0 * number(row))));
    let sequence = bind("sequence", &[constant("increment", -2), constant("START", 10)]).unwrap();
    assert_close(&run(&sequence, &input.slots, &[]).unwrap()[0], (0..300).map(|row| Some(12.0 - 2.0 * number(row))));
    let ema = run_over("ema", vec![constant("alpha", 0.3)], &input.slots, integers(input.values.clone())).unwrap();
    let smoothed = |values: Vec<f64>| values.into_iter().reduce(|ema, x| 0.3 * x + 0.7 * ema);
    assert_close(&ema[0], input.histories(true).into_iter().map(smoothed));
}

#[test]
fn session_window_counts_integers_as_milliseconds() {
    let times = integers([None, Some(0), Some(30_000), None, Some(60_001), Some(5), Some(30_006)]);
    let columns = run_over("session_window", vec![], &[0; 7], times).unwrap();
    assert_eq!(as_text(&columns[0]), ["", "1", "1", "1", "2", "2", "3"]);
    assert_eq!(as_text(&columns[1]), ["false", "true", "false", "false", "true", "false", "true"]);
}

#[test]
fn filters_keep_the_right_rows() {
    let slots = [0, 0, 1, 0, 0, 1, 0];
    let kept = |name, arguments: &[_]| as_text(&run(&bind(name, arguments).unwrap(), &slots, &[]).unwrap()[0]);
    assert_eq!(kept("deduplicate", &[]), ["0", "2"]);
    assert_eq!(kept("throttle", &[constant("d", 3)]), ["0", "2", "3", "5", "6"]);
    assert_eq!(kept("throttle", &[constant("d", ScalarValue::new_interval_mdn(0, 0, 3_000_001))]), ["0", "2", "4"]);
    assert_eq!(
        (kept("sample", &[constant("fraction", 0)]).len(), kept("sample", &[constant("fraction", 1)]).len()),
        (0, 7)
    );
}

#[test]
fn sample_keeps_its_fraction_whether_keys_have_one_row_or_all() {
    for slots in [vec![0; 5000], (0..5000).collect()] {
        let sample = |seed: i64| {
            let call = bind("sample", &[constant("fraction", 0.2), constant("seed", seed)]).unwrap();
            run(&call, &slots, &[]).unwrap().remove(0)
        };
        assert!((900..1100).contains(&sample(0).len()));
        assert_ne!(&sample(0), &sample(1));
    }
}
