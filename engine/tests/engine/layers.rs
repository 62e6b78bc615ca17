//! Imports run one way: as the table of modules in `docs/architecture.md` says.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use regex::Regex;

/// The top-level names that the code in `path` reaches through `crate::`, tests and comments aside.
fn imports(path: &Path) -> BTreeSet<String> {
    if path.file_stem().is_some_and(|name| name == "tests" || name == "testing") {
        return BTreeSet::new();
    } else if path.is_dir() {
        return path.read_dir().unwrap().flat_map(|entry| imports(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
    let paths = code.filter(|line| !line.trim_start().starts_with("//")).flat_map(|line| line.split("crate::").skip(1));
    paths.map(|path| path.chars().take_while(|&letter| letter.is_alphanumeric() || letter == '_').collect()).collect()
}

#[test]
fn each_module_uses_only_what_the_architecture_page_allows() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let page = fs::read_to_string(root.join("../docs/architecture.md")).unwrap();
    let table = page.lines().skip_while(|line| !line.starts_with("| module |")).skip(2);
    let quoted = Regex::new("`(.*?)`").unwrap();
    let names = |cell: &str| quoted.captures_iter(cell).map(|found| found[1].to_string()).collect::<Vec<_>>();
    let (mut above, mut files_above) = (BTreeSet::new(), BTreeSet::new());
    for row in table.take_while(|line| line.starts_with('|')) {
        let cells: Vec<_> = row.split('|').collect();
        let uses = BTreeSet::from_iter(names(cells[3]));
        assert!(uses.is_subset(&above), "a row uses one that is not above it: {row}");
        for name in names(cells[1]) {
            let module = name.trim_end_matches('/').trim_end_matches(".rs").to_string();
            for import in imports(&root.join("src").join(&name)) {
                let is_allowed = import == module || uses.contains(&import) || files_above.contains(&import);
                assert!(is_allowed, "{name} uses crate::{import}, which its row does not allow");
            }
            files_above.extend(name.ends_with(".rs").then(|| module.clone()));
            above.insert(module);
        }
    }
    for entry in root.join("src").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        assert!(module == "lib" || above.contains(module), "the table has no row for {module}");
    }
}
