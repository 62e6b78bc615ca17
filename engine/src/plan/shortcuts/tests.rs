//! Each shortcut against the expression that it stands for.

use arrow::array::{Int64Array, StringViewArray};
use arrow::datatypes::TimeUnit;
use datafusion::common::DFSchema;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::*;
use crate::plan::compile::Compiler;

/// Checks that each of `expressions` over the column `x` has a shortcut, which gives the same.
#[track_caller]
fn agree(values: ArrayRef, expressions: &[&str]) {
    let session = crate::plan::session::session(Arc::default(), 1).unwrap();
    let batch = RecordBatch::try_from_iter_with_nullable([("x", values.slice(1, values.len() - 1), true)]).unwrap();
    let (compiler, schema) = (Compiler::new(&session, &[]), DFSchema::try_from(batch.schema()).unwrap());
    for text in expressions {
        let prepared = compiler.prepare(session.create_logical_expr(text, &schema).unwrap(), &schema).unwrap();
        let plain = compiler.compile(&prepared, &schema).unwrap();
        let short = with_shortcuts(plain.clone(), batch.schema_ref()).unwrap();
        assert!(short.to_string().contains("shortcut"), "{text} is {short}");
        let [plain, short] =
            [plain, short].map(|way| way.evaluate(&batch).unwrap().into_array(batch.num_rows()).unwrap());
        short.to_data().validate_full().unwrap();
        assert!(*plain == *short, "{text} over {}", values.data_type());
    }
}

#[test]
fn division_keeps_signs_and_extremes() {
    let mut random = StdRng::seed_from_u64(1);
    let numbers = (0..2000).map(|shift| Some(random.random::<i64>() >> (shift % 64)));
    let numbers = numbers.chain([i64::MIN, i64::MAX, 0, -1, 123, -246].map(Some)).chain([None]);
    let expressions = ["x % 123", "x / 123", "x % 2", "x / 1024", "x % 9223372036854775807", "x / 6000000000000000000"];
    agree(Arc::new(Int64Array::from_iter(numbers)), &expressions);
}

#[test]
fn texts_are_cut_at_the_same_places() {
    let mut random = StdRng::seed_from_u64(2);
    let text = |length: usize| {
        let letters = if length.is_multiple_of(3) {
            &["a", "bc", "/", "=", "é", "語"][..]
        } else {
            &["abcdefg", "bc", "x", "/", "="]
        };
        let text: String = (0..length % 70).map(|_| *letters.choose(&mut random).unwrap()).collect();
        (length % 23 != 5).then_some(text)
    };
    let expressions = [
        "split_part(x, '/', 1)",
        "split_part(x, '/', 2)",
        "split_part(split_part(x, '=', 2), '/', 1)",
        "split_part(x, '/', 9)",
        "replace(x, 'c', '')",
        "replace(x, '/', 'üü')",
        "char_length(x)",
        "regexp_match(x, '=([^/]*)')[1]",
        "regexp_match(x, '(x)?/(.+)')[1]",
        "regexp_match(x, '(x)?/(.+)')[2]",
        "regexp_match(x, 'b.+=')[1]",
        "CASE WHEN x LIKE 'b%' THEN 'b' ELSE split_part(x, '/', 2) END",
    ];
    agree(Arc::new(StringViewArray::from_iter((0..700).map(text))), &expressions);
}

#[test]
fn a_text_that_repeats_has_the_value_of_its_own() {
    let mut random = StdRng::seed_from_u64(4);
    let text = |number: usize| (number != 7).then(|| format!("{}/{number}", "Ab".repeat(number % 9)));
    let expressions = [
        "lower(x)",
        "x LIKE '%b/1%'",
        "concat(x, '-', upper(x))",
        "coalesce(reverse(x), 'none')",
        "string_to_array(x, '/')",
        "CASE lower(x) WHEN 'ab/1' THEN 1 ELSE CAST(split_part(x, '/', 2) AS INT) END",
    ];
    for values in [1, 30, 3000] {
        let rows = (0..1500).map(|_| random.random_range(0..values as u32));
        let rows = arrow::array::UInt32Array::from_iter_values(rows);
        agree(
            arrow::compute::take(&StringViewArray::from_iter((0..values).map(text)), &rows, None).unwrap(),
            &expressions,
        );
    }
}

#[test]
fn the_memo_searches_once_and_survives_filling_up() {
    let (mut memo, mut searches) = (memo::Memo::default(), 0);
    for number in (0..30).chain(0..30).chain(0..5000).chain(0..30) {
        let expected = (number % 3 > 0).then_some((number, number + 1));
        let search = || {
            searches += 1;
            expected
        };
        assert_eq!(memo.get(&format!("{number:>1000}"), search), expected);
    }
    assert_eq!(searches, 5030);
}

#[test]
fn a_period_has_one_value_in_any_zone() {
    let expressions = [
        "CAST(x AS DATE)",
        "extract(HOUR FROM x)",
        "date_part('minute', x)",
        "date_part('dow', x)",
        "date_trunc('hour', x)",
        "date_trunc('month', x)",
        "to_char(x, '%Y-%m-%d')",
        "to_char(x, '%a %I:%M %p')",
        "to_char(x, '%T')",
    ];
    let mut random = StdRng::seed_from_u64(3);
    // Around the epoch, a midnight in Kathmandu, and the end of summer time in Berlin.
    let cases = [(0, None), (0, Some("Africa/Monrovia")), (1_704_132_900, Some("Asia/Kathmandu"))];
    for (second, zone) in cases.into_iter().chain([(1_729_990_800, Some("Europe/Berlin"))]) {
        for (unit, ticks) in [(TimeUnit::Second, 1_i64), (TimeUnit::Nanosecond, 1_000_000_000)] {
            let times: Vec<i64> =
                (0..600).map(|_| second * ticks + random.random_range(-70 * ticks..70 * ticks)).collect();
            let nulls = (0..times.len()).map(|row| row % 50 != 7).collect();
            agree(
                crate::time::timestamps(&DataType::Timestamp(unit, zone.map(Into::into)), times, Some(nulls)),
                &expressions,
            );
        }
    }
}
