//! The decompressor of Parquet's pages, against plain code.
#![no_main]

#[path = "../../engine/src/connectors/file/snappy/mod.rs"]
mod snappy;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    snappy::exercise(bytes);
});
