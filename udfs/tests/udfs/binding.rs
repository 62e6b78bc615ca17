//! What planning refuses, and how it says so.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use tailrace_udfs::Registry;
use tailrace_udfs::host::{Argument, ArgumentValue};

use crate::driver::*;

#[test]
fn wrong_calls_are_explained() {
    let (x, text) = (|| column(&DataType::Int64), column(&DataType::Utf8));
    let one = || Argument::new(None, ArgumentValue::Constant(1.into()));
    let month = ScalarValue::new_interval_mdn(1, 0, 0);
    for (name, arguments, message) in [
        ("runing_sum", vec![x()], "did you mean `running_sum`?"),
        ("xyz", vec![], "SHOW OPERATORS"),
        ("window_accumulator", vec![x(), constant("sise", 3)], "did you mean `size`?"),
        ("window_accumulator", vec![x(), constant("size", 0)], "between 1 and"),
        ("window_accumulator", vec![x(), constant("size", 2.5)], "a whole number"),
        ("window_accumulator", vec![x(), x()], "`size` of window_accumulator must be a constant"),
        ("window_accumulator", vec![x(), one(), constant("size", 3)], "`size` twice"),
        ("window_accumulator", vec![constant("size", 3), x()], "before those by name"),
        ("running_sum", vec![], "missing the argument `x`"),
        ("running_sum", vec![x(), x()], "at most 1"),
        ("running_sum", vec![text], "must be a number, not Utf8"),
        ("running_stats", vec![x(), one()], "true or false"),
        ("ema", vec![x(), constant("alpha", f64::NAN)], "at most 1"),
        ("ema", vec![x(), constant("alpha", ScalarValue::Null)], "a number, not NULL"),
        ("running_percentile", vec![x(), constant("p", 95)], "between 0 and 1"),
        ("seen_before", vec![x(), constant("capacity", i64::MAX)], "1 GiB"),
        ("throttle", vec![constant("d", month)], "months vary"),
        ("throttle", vec![constant("d", -1)], "not negative"),
        ("debounce", vec![constant("d", "soon")], "a duration such as"),
        ("fold", vec![one(), one()], "a lambda"),
    ] {
        let error = bind(name, &arguments).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
    let timeless = Registry::default().bind("throttle", &[one()], None);
    assert!(timeless.unwrap_err().to_string().contains("needs an event time"));
}

#[test]
fn a_default_means_the_same_as_its_value() {
    let meaning = |arguments: &[_]| format!("{:?}", bind("SEQUENCE", arguments).unwrap());
    assert_eq!(meaning(&[]), meaning(&[constant("increment", 1)]));
    assert_ne!(meaning(&[]), meaning(&[constant("increment", 2)]));
}
