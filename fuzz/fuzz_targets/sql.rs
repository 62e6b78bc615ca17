//! The SQL parser and the reader of durations.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = (tailrace_sql::parse(text), tailrace_sql::is_complete(text), tailrace_sql::parse_duration(text));
});
