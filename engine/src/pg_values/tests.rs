//! The forms at their edges. The live tests compare the common values with a real server and real drivers.

use std::sync::Arc;

use arrow::array::{ArrayRef, Date32Array, IntervalMonthDayNanoArray, TimestampNanosecondArray};
use arrow::datatypes::IntervalMonthDayNano;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::{CATALOG, PgType, Values, decode};

fn texts(column: ArrayRef) -> Vec<String> {
    let values = Values::new(&column).unwrap();
    let text = |row| {
        let mut out = Vec::new();
        values.write_text(row, &mut out);
        String::from_utf8(out).unwrap()
    };
    (0..column.len()).map(text).collect()
}

#[test]
fn times_are_written_as_postgresql_writes_them() {
    let days = Date32Array::from(vec![-719_163, -719_162, i32::MAX]);
    assert_eq!(texts(Arc::new(days)), ["0001-12-31 BC", "0001-01-01", "infinity"]);
    let moments = TimestampNanosecondArray::from(vec![-1, 10_500_000_000]).with_timezone("+05:00");
    assert_eq!(texts(Arc::new(moments)), ["1969-12-31 23:59:59.999999+00", "1970-01-01 00:00:10.5+00"]);
    let spans = [(0, 0, 0), (14, 1, 0), (-1, 2, -1000), (0, -1, 360_000_000_000_000)];
    let spans = spans.map(|(months, days, nanos)| IntervalMonthDayNano::new(months, days, nanos));
    let expected = ["00:00:00", "1 year 2 mons 1 day", "-1 mons +2 days -00:00:00.000001", "-1 days +100:00:00"];
    assert_eq!(texts(Arc::new(IntervalMonthDayNanoArray::from(spans.to_vec()))), expected);
}

#[test]
fn any_bytes_give_a_column_of_the_promised_type_or_an_error() {
    let mut random = StdRng::seed_from_u64(1);
    for (position, (scalar, ..)) in CATALOG.into_iter().enumerate() {
        assert_eq!(scalar as usize, position);
        for _ in 0..300 {
            let from = PgType { scalar, is_array: random.random() };
            let byte = |_| [0, 0, 0, 1, 255][random.random_range(0..5)];
            let bytes: Vec<u8> = (0..32).map(byte).collect();
            if let Ok(column) = decode(from, &[None, Some(&bytes[..random.random_range(0..=32)])]) {
                assert_eq!((column.data_type(), column.len()), (&from.arrow(), 2));
            }
        }
    }
}
