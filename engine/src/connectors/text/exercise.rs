//! Puts any bytes through the sniffers and parsers, for the fuzzer and the mutation test.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, TimeUnit};

use super::{Layout, Parser, Settings, Spelling, Survey, Syntax, Target, is_readable};

/// Panics if an array is malformed, or if the records depend on where a block ends. Returns how many there were.
pub fn exercise(bytes: &[u8]) -> usize {
    let settings = Settings::default();
    let declared = [
        DataType::Int8,
        DataType::Float32,
        DataType::Decimal128(10, 2),
        DataType::Timestamp(TimeUnit::Nanosecond, None),
        DataType::Date32,
        DataType::new_list(DataType::Boolean, true),
    ];
    let mut records = 0;
    for (syntax, names) in [(Syntax::Csv, &[][..]), (Syntax::Csv, &["a", "b"]), (Syntax::Json, &[])] {
        let Ok(layout) = Layout::sniff(bytes, Some(syntax), &settings, names) else { continue };
        let body = &bytes[layout.start..];
        let survey = Survey::of(&layout, body, true, &settings);
        let findings = survey.findings(&settings);
        for forced in [None, Some(&declared[bytes.len() % declared.len()])] {
            let targets = findings.iter().map(|finding| {
                let data_type = forced.cloned().unwrap_or_else(|| finding.data_type());
                assert!(is_readable(&data_type));
                let field = Arc::new(Field::new(finding.name, data_type, true));
                Target { field, is_read: true, spelling: Spelling::default() }
            });
            let Ok(parser) = Parser::new(layout.clone(), body, &settings, &Vec::from_iter(targets)) else { continue };
            let whole = parser.parse(body, false);
            for column in whole.columns.iter().flatten() {
                assert_eq!(column.len(), whole.records.len());
                column.to_data().validate_full().unwrap();
            }
            assert!(whole.flaws.iter().all(|(_, flaw)| flaw.row < whole.records.len()));
            let cut = layout.whole_records(&body[..body.len() * 2 / 3]);
            let starts = |from: usize, block| {
                Vec::from_iter(parser.parse(block, false).records.iter().map(|record| from + record.start as usize))
            };
            assert_eq!(
                [starts(0, &body[..cut]), starts(cut, &body[cut..])].concat(),
                starts(0, body),
                "{}",
                bytes.escape_ascii()
            );
            records += whole.records.len();
        }
    }
    records
}
