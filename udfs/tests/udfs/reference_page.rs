//! Keeps the table in docs/operators.md the same as the registry. `UPDATE_DOCS=1` rewrites it.

use tailrace_udfs::Registry;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/operators.md");
const HEADER: &str = "| operator | columns | meaning |\n|---|---|---|\n";

#[test]
fn the_reference_page_is_current() {
    let mut table = String::new();
    for signature in Registry::default().signatures() {
        let columns: Vec<_> = signature.columns.iter().map(|column| format!("`{column}`")).collect();
        let columns = if columns.is_empty() { "none".into() } else { columns.join(", ") };
        table += &format!("| `{signature}` | {columns} | {} |\n", signature.description.replace('*', "×"));
    }
    let page = std::fs::read_to_string(PAGE).unwrap();
    let (before, rest) = page.split_once(HEADER).unwrap();
    let (listed, after) = rest.split_at(rest.find("\n\n").unwrap() + 1);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(PAGE, [before, HEADER, &table, after].concat()).unwrap();
    } else {
        assert_eq!(listed, table, "run this test with UPDATE_DOCS=1");
    }
}
