//! The SQL that the repository publishes: the examples, and the blocks in the README and the docs.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Folder;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn files(folder: &str, extension: &str) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(root().join(folder)).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths
}

/// Replays `script` where `examples/` is as in the repository and anything else can be written.
fn replay(script: &str) -> Result<String, String> {
    let folder = Folder::new();
    std::os::unix::fs::symlink(root().join("examples"), folder.path("examples")).unwrap();
    let ended = folder.run(&["replay", "--format=csv", "-c", script]);
    if ended.status == Some(0) { Ok(ended.out) } else { Err(ended.err) }
}

#[test]
fn examples_print_what_is_expected() {
    let examples = files("examples", "sql");
    assert!(!examples.is_empty());
    for example in examples {
        let expected = root().join("examples/expected").join(example.with_extension("csv").file_name().unwrap());
        let printed = replay(&fs::read_to_string(&example).unwrap());
        assert_eq!(printed, Ok(fs::read_to_string(expected).unwrap()), "{}", example.display());
    }
}

#[test]
fn each_pages_sql_runs_as_one_script() {
    let mut failures = Vec::new();
    for page in [files("", "md"), files("docs", "md")].concat() {
        let text = fs::read_to_string(&page).unwrap();
        let blocks: Vec<_> = text.split("```sql\n").skip(1).map(|rest| rest.split_once("```").unwrap().0).collect();
        if !blocks.is_empty() {
            failures.extend(replay(&blocks.join(";\n")).err().map(|error| format!("{}: {error}", page.display())));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
