//! CSV and JSON as people save them.

use super::*;

const CLEAN: &str = "ts,name,price\n2024-05-13 10:00:00,Zoë,1234.5\n2024-05-02 15:30:00,\"Bob, Jr\",\n";
const SCHEMA: &str = "ts Timestamp(µs); name Utf8View; price Float64";
const ROWS: [&str; 2] = ["2024-05-13T10:00:00|Zoë|1234.5", "2024-05-02T15:30:00|Bob, Jr|∅"];

fn csv(text: &str) -> Folder {
    Folder::of("a.csv", text)
}

fn json(text: &str) -> Folder {
    Folder::of("a.json", text)
}

#[test]
fn other_ways_to_save_a_table_read_the_same() {
    let dated =
        |one: &str, other: &str| CLEAN.replace("2024-05-13 10:00:00", one).replace("2024-05-02 15:30:00", other);
    let semicolons = "ts;name;price\n13.05.2024 10:00;Zoë;1.234,5\n02.05.2024 15:30;Bob, Jr;NA\n";
    let texts = [
        CLEAN.into(),
        CLEAN.trim_end().into(),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', ",\n"),
        CLEAN.replace('\n', "\n,,\n  \n"),
        CLEAN.replace('"', "'"),
        CLEAN.replace("1234.5", "\"1,234.5\""),
        CLEAN.replace("1234.5", " 1.2345E3 "),
        CLEAN.replace("ts,name,price", "ts , name,price "),
        CLEAN.replace("Jr\",", "Jr\",\\N"),
        CLEAN.replace("1234.5\n", "1234.5\nts,name,price\n"),
        format!("\u{feff}Sales, by day\n\n{CLEAN}"),
        format!("Report,,\nMade by,Ann,\n,,\n{CLEAN}"),
        format!("# from a sensor, once, twice, thrice\n{CLEAN}"),
        format!("When,What,\n{CLEAN}"),
        semicolons.into(),
        format!("sep=;\n{semicolons}"),
        semicolons.replace("1.234", "1\u{a0}234"),
        semicolons.replace(';', "\t"),
        semicolons.replace(';', " | "),
        "ts, name, price\n2024-05-13 10:00:00, Zoë, 1234.5\n2024-05-02 15:30:00, \"Bob, Jr\", \n".into(),
        "ts, name, price\n2024-05-13 10:00:00, Zoë, 1234.5\n2024-05-02 15:30:00,\"Bob, Jr\",\n".into(),
        dated("5/13/2024 10:00 AM", "5/2/2024 3:30:00 PM"),
        dated("13 May 2024 10:00", "2-May-24 15:30"),
        dated("2024/05/13 10:00", "20240502T153000Z"),
        dated("2024-05-13T12:00:00.000+0200", "\"Thu, 02 May 2024 15:30:00 GMT\""),
    ];
    let encoded = [
        utf16(CLEAN),
        utf16(&format!("\u{feff}{CLEAN}")),
        encoding_rs::WINDOWS_1252.encode(CLEAN).0.into(),
        gzip(CLEAN),
        zstd::encode_all(CLEAN.as_bytes(), 1).unwrap(),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain(encoded) {
        let (folder, text) = (Folder::of("a.csv", &bytes), String::from_utf8_lossy(&bytes));
        assert_eq!((folder.schema(), folder.rows()), (SCHEMA.into(), ROWS.map(String::from).into()), "{text}");
        assert_eq!(folder.declaring(SCHEMA).rows(), ROWS, "{text}");
    }
}

#[test]
fn other_ways_to_write_json_read_the_same() {
    let one = r#"{"ts": "2024-05-13T10:00:00Z", "name": "Zo\u00eb", "price": 1234.5}"#;
    let other = r#"{"NAME":"Bob, Jr","ts":"2024-05-02 15:30"}"#;
    let spread = |text: &str| text.replace(", \"", ",\n  \"");
    for text in [
        format!("{one}\n{other}"),
        format!("\u{feff}// two rows\r\n{one},\r\n\r\n{other}\r\n"),
        format!("{one}\r{other}\r"),
        format!("{one}\n\u{c}\n{other}\u{c}"),
        format!("[{one},{other}]"),
        spread(&format!("[\n{one},\n{other},\n]\n")),
        spread(&format!("{one}\n{other}\n")),
    ] {
        assert_eq!(
            (json(&text).schema(), json(&text).rows()),
            (SCHEMA.into(), ROWS.map(String::from).into()),
            "{text}"
        );
    }
    assert_eq!(Folder::of("unnamed", format!("{one}\n{other}")).rows(), ROWS);
    json(&format!("[{one},{other}")).fails(&["a.json", "middle of its JSON array"]);
}

#[test]
fn values_keep_their_meaning() {
    let folder = csv("zip,phone,big,host,land,ok\n01234,+4930123456,18446744073709551615,10.100.200.250,NA,TRUE\n");
    assert_eq!(folder.rows(), ["01234|+4930123456|18446744073709551615|10.100.200.250|NA|true"]);
    assert_eq!(csv("a,b\n\"\",1\n,2\nNULL,3\n\"NULL\",4\n x ,5\n").rows(), ["|1", "∅|2", "∅|3", "NULL|4", " x |5"]);
    assert_eq!(csv("a,b\n\"say \"\"hi\"\"\nthen\",5\" disk\n").rows(), ["say \"hi\"\nthen|5\" disk"]);
    assert_eq!(csv("a,b\n\"say \\\"hi\\\", then\",\"C:\\new\"\n").rows(), ["say \"hi\", then|C:\\new"]);
    assert_eq!(csv("v,w\n(5),1\n7-,1\n\u{2212}2,1\n3,1\n").rows(), ["-5|1", "-7|1", "-2|1", "3|1"]);
    assert_eq!(csv("name\nSmith, Jo\nDoe, Al\n").rows(), ["Smith, Jo", "Doe, Al"]);
    assert_eq!(csv("v\n1,5\n2,25\n").rows(), ["1.5", "2.25"]);
    assert_eq!(csv("v,w\n-999,NA\n1,x\n").with("null", "-999").rows(), ["∅|NA", "1|x"]);
    assert_eq!(csv("t\n2024-05-13 10:00:00.123456789\n").schema(), "t Timestamp(ns)");
    assert_eq!(csv("t\n9999-12-31\n1500-01-01 12:00\n").rows(), ["9999-12-31T00:00:00", "1500-01-01T12:00:00"]);
    assert_eq!(json(r#"{"e": "x", "E": 1, "s": "\ud83d\ude00\n", "n": "7"}"#).rows(), ["x|1|😀\n|7"]);
}

#[test]
fn headers_are_found_or_made() {
    assert_eq!(csv("1,x\n2,y\n").schema(), "column0 Int64; column1 Utf8View");
    assert_eq!(csv("1,x\n2,y\n").rows(), ["1|x", "2|y"]);
    assert_eq!(csv("1,x\n2,y\n").declaring("a Int8; b Utf8").rows(), ["1|x", "2|y"]);
    assert_eq!(csv(",a,a\n0,1,2\n").schema(), "column0 Int64; a Int64; a_1 Int64");
    assert_eq!(csv("p,q\nx,y\n").with("header", "false").rows(), ["p|q", "x|y"]);
    assert_eq!(csv("Made by,Ann\nDate,today\n\nk,v\nx,1\n").schema(), "k Utf8View; v Int64");
    assert_eq!(csv("p,q\nk,v\nx,y\n").with("skip", "1").rows(), ["x|y"]);
    csv("p,q\n1,2\n").declaring("a Int8; b Int8").fails(&["a.csv", "p, q", "header = false"]);
}

#[test]
fn what_reads_two_ways_is_refused_until_it_is_settled() {
    let dates = "d,v\n05/06/2024 10:00,1\n";
    csv(dates).fails(&["a.csv", "column d", "05/06/2024", "timestamp_format"]);
    assert_eq!(csv(dates).with("timestamp_format", "%m/%d/%Y %H:%M").rows(), ["2024-05-06T10:00:00|1"]);
    assert_eq!(csv(dates).and("b.csv", "d,v\n13/06/2024 10:00,2\n").rows()[0], "2024-06-05T10:00:00|1");
    let numbers = "k,v\nx,\"1,234\"\n";
    csv(numbers).fails(&["column v", "1,234", "decimal"]);
    assert_eq!(csv(numbers).with("decimal", ",").rows(), ["x|1.234"]);
    assert_eq!(csv(numbers).with("decimal", ".").rows(), ["x|1234"]);
    assert_eq!(csv("n;v\n1.234;0,5\n").rows(), ["1234|0.5"]);
    let epoch = json(r#"{"t": 1715594400500}"#).declaring("t Timestamp(ns)");
    assert_eq!(epoch.rows(), ["!1 t: '1715594400500' is not a valid TIMESTAMP(9)"]);
    assert_eq!(epoch.with("timestamp_format", "epoch_ms").rows(), ["2024-05-13T10:00:00.500"]);
    let cyrillic = Folder::of("a.csv", encoding_rs::WINDOWS_1251.encode("k,v\nпривет,1\n").0);
    cyrillic.fails(&["encoding"]);
    assert_eq!(cyrillic.with("encoding", "windows-1251").rows(), ["привет|1"]);
}

#[test]
fn declared_types_hold_values_exactly_or_the_row_is_bad() {
    let folder = csv("n,d\n5.0,1.5\n5.7,1\n300,1\n1e2,-0.05\n1,0.125\nx,1\n1\n1,2,3\n\"1\"x,2\n")
        .declaring("n Int8; d Decimal128(4, 2)");
    assert_eq!(
        folder.rows(),
        [
            "5|1.50",
            "!3 n: TINYINT cannot hold '5.7' exactly",
            "!4 n: TINYINT cannot hold '300' exactly",
            "100|-0.05",
            "!6 d: DECIMAL(4, 2) cannot hold '0.125' exactly",
            "!7 n: 'x' is not a valid TINYINT",
            "!8 : the row has 1 field where 2 are expected",
            "!9 : the row has 3 fields where 2 are expected",
            "!10 : text follows a closing quote",
        ]
    );
    assert_eq!(csv("k,n,v\n1,a,2\nTotal,,2\n").rows(), ["1|a|2", "!3 : the last row looks like a row of totals"]);
    let broken = json("{\"a\": 1, \"b\"\n{\"a\": 2}\n[3]\n{\"a\": 4} x\n").rows();
    assert_eq!(broken.iter().map(|row| row.split(' ').next().unwrap()).collect::<Vec<_>>(), ["!1", "2", "!3", "!4"]);
}

#[test]
fn skipped_rows_do_not_depend_on_the_columns_wanted() {
    let folder = csv("a,b\n1,x\n2,2\n").declaring("a Int64; b Int64").with("on_error", "skip");
    let rows = drain(&mut *folder.open(|request| request.columns = vec![0]).unwrap()).unwrap();
    assert_eq!(rows, ["!2 b: 'x' is not a valid BIGINT", "2"]);
}

#[test]
fn types_widen_across_files_and_far_into_one() {
    let folder =
        csv("a,b,c\n1,,2024-05-13\n").and("b.json", r#"{"C": "2024-05-13 10:00:00", "A": 0.5, "b": 7, "d": true}"#);
    assert_eq!(folder.schema(), "a Float64; b Int64; c Timestamp(µs); d Boolean");
    assert_eq!(folder.rows(), ["1.0|∅|2024-05-13T00:00:00|∅", "0.5|7|2024-05-13T10:00:00|true"]);
    assert_eq!(csv(&format!("a,b\n{}0.5,x\n", "1000000,1000000\n".repeat(40_000))).schema(), "a Float64; b Utf8View");
}

#[test]
fn a_half_written_date_does_not_make_its_column_text() {
    assert_eq!(csv("v,d\n1,2024-05-13\n2,2024-0").schema(), "v Int64; d Date32");
}

#[test]
fn objects_and_arrays_are_structs_and_lists_or_text() {
    let text = "{\"o\": {\"a\": 1, \"l\": [{\"x\": 1}]}, \"m\": [1]}\n{\"o\": {\"a\": 2.5, \"l\": []}, \"m\": {\"k\": 1}}\n{}\n";
    assert_eq!(json(text).rows(), ["{a: 1.0, l: [{x: 1}]}|[1]", "{a: 2.5, l: []}|{\"k\": 1}", "∅|∅"]);
    assert_eq!(json(text).declaring("o Utf8").rows()[1], "{\"a\": 2.5, \"l\": []}");
    assert_eq!(
        json(text).declaring("o Struct(\"a\": Int64)").rows()[1],
        "!2 o: in a, BIGINT cannot hold '2.5' exactly"
    );
    json(&format!("{{\"a\": {}", "[".repeat(100_000))).fails(&["nests deeper"]);
}

#[test]
fn folders_globs_and_names() {
    let folder = Folder::of("day=2024-05-13/site=a%2Fb/part-10.csv", "v\n2\n")
        .and("day=2024-05-13/site=a%2Fb/part-2.csv", "v\n1\n")
        .and("day=2024-05-14/site=__HIVE_DEFAULT_PARTITION__/x.CSV.gz", gzip("v\n3\n"))
        .and("_staging/a.csv", "v\n9\n")
        .and("a.csv.tmp", "v\n9\n")
        .and("README.md", "Nothing to see")
        .and("empty.csv", "");
    assert_eq!(folder.schema(), "v Int64; day Date32; site Utf8View");
    assert_eq!(folder.rows(), ["1|2024-05-13|a/b", "2|2024-05-13|a/b", "3|2024-05-14|∅"]);
    let (glob, file) = (folder.path("**/part-?.csv"), folder.path("day=2024-05-13/site=a%2Fb/part-2.csv"));
    let folder = folder.with("partitions", "folder");
    assert_eq!(folder.open(|_| {}).unwrap().partitions().unwrap().len(), 2);
    let folder = folder.with("path", glob.to_str().unwrap());
    let names = drain(&mut *folder.open(|request| request.columns = vec![3]).unwrap()).unwrap();
    assert_eq!(names, [file.to_str().unwrap()]);
    let mistyped = folder.path("emtpy.csv");
    folder.with("path", mistyped.to_str().unwrap()).fails(&["no file", "did you mean empty.csv?"]);
}

#[test]
fn options_are_checked_and_variables_stay_unexpanded() {
    csv(CLEAN).with("delimeter", ";").fails(&["unknown option delimeter", "did you mean delimiter?"]);
    csv(CLEAN).with("format", "cvs").fails(&["did you mean csv?"]);
    csv(CLEAN).with("rejects", "bad/").fails(&["on_error = 'skip'"]);
    json("{\"a\": 1}").with("header", "true").fails(&["header does not apply to JSON"]);
    let missing = Folder::new().with("path", "${CARGO_MANIFEST_DIR}/Cargo.toml").with("format", "parquet");
    let error = missing.try_rows().unwrap_err().to_string();
    assert!(error.starts_with("${CARGO_MANIFEST_DIR}/Cargo.toml: it is not a Parquet file"), "{error}");
}
