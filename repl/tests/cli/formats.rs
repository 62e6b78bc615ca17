//! The output formats.

use crate::Folder;

fn printed(format: &str, sql: &str) -> String {
    Folder::new().output(&["replay", "--format", format, "-c", sql])
}

#[test]
fn json_keeps_every_value() {
    let sql = r#"SELECT NULL AS a, 'q"' AS b, 1.5::DECIMAL(4, 2) AS c, [1, NULL] AS d, {'x': 'NaN'::DOUBLE} AS e,
        ['-inf'::DOUBLE, 0.5] AS f, MAP {1: 2} AS g, '{"k": [1]}' -> 'k' AS h"#;
    let line =
        r#"{"a":null,"b":"q\"","c":1.50,"d":[1,null],"e":{"x":"NaN"},"f":["-Infinity",0.5],"g":"{1: 2}","h":"[1]"}"#;
    assert_eq!(printed("json", sql).trim_end(), line);
    assert_eq!(printed("json", "SELECT * FROM (SELECT 1 AS a) x, (SELECT 2 AS a) y"), "{\"a\":1,\"a_1\":2}\n");
}

#[test]
fn timestamps_are_iso_8601() {
    let sql = "SELECT to_timestamp_millis(-1) AS a, to_timestamp_nanos(1000) AS b,
        arrow_cast(0, 'Timestamp(Second, Some(\"UTC\"))') AS c,
        arrow_cast(0, 'Timestamp(Second, Some(\"Asia/Kolkata\"))') AS d, to_timestamp_seconds(253402300800) AS e";
    let values = "1969-12-31T23:59:59.999,1970-01-01T00:00:00.000001,1970-01-01T00:00:00Z,\
        1970-01-01T05:30:00+05:30,+10000-01-01T00:00:00";
    assert_eq!(printed("csv", sql), format!("a,b,c,d,e\n{values}\n"));
    let json = printed("json", sql);
    assert!(values.split(',').all(|value| json.contains(&format!(":\"{value}\""))), "{json}");
}

#[test]
fn csv_quotes_and_can_guard_formulas() {
    let sql = r#"SELECT NULL AS a, '' AS b, 'x,"y"' AS c, '=1+1' AS "@d", -1 AS e"#;
    assert_eq!(printed("csv", sql), "a,b,c,@d,e\n,\"\",\"x,\"\"y\"\"\",=1+1,-1\n");
    let guarded = Folder::new().output(&["--format=csv", "--escape-formulas", "-c", sql]);
    assert_eq!(guarded, "a,b,c,\"'@d\",e\n,\"\",\"x,\"\"y\"\"\",\"'=1+1\",-1\n");
    assert_eq!(printed("csv", "SELECT 1 AS a WHERE false"), "a\n");
}

#[test]
fn a_piped_table_is_whole_and_plain() {
    let table = "┌────┬──────┐\n│  n │ text │\n├────┼──────┤\n│ 12 │ NULL │\n└────┴──────┘\n1 row\n";
    assert_eq!(printed("table", "SELECT 12 AS n, NULL AS text"), table);
    assert_eq!(printed("table", "FROM range(100)").lines().count(), 105);
    assert!(printed("table", "EXPLAIN FORMAT GRAPHVIZ SELECT 1").contains("digraph"));
}
