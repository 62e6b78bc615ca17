//! The CSV and JSON sniffers and parsers, and the readers of numbers and dates.
#![no_main]

#[allow(dead_code, unused_imports, reason = "only the engine uses the rest")]
#[path = "../../engine/src/connectors/text/mod.rs"]
mod text;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    text::exercise(bytes);
    // The first line as a `timestamp_format`, and the rest as a value.
    if let Some((format, value)) = str::from_utf8(bytes).ok().and_then(|text| text.split_once('\n')) {
        text::TimeFormat::new(format).and_then(|format| format.read(value.as_bytes()));
    }
});
