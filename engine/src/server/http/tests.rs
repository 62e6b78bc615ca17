//! Keeps the description in step with the routes. The live tests check real responses against it.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{OPENAPI, guarded_routes, open_routes};

#[test]
fn openapi_describes_exactly_the_routes_and_which_need_a_token() {
    let document: Value = serde_json::from_str(OPENAPI).unwrap();
    let is_guarded = |item: &Value| item.as_object().unwrap().values().all(|method| method.get("security").is_none());
    let paths = document["paths"].as_object().unwrap();
    let described: BTreeSet<_> = paths.iter().map(|(path, item)| (path.as_str(), is_guarded(item))).collect();
    let open = open_routes().into_iter().map(|(path, _)| (path, false));
    let served: BTreeSet<_> = open.chain(guarded_routes().into_iter().map(|(path, _)| (path, true))).collect();
    assert_eq!(described, served);
}
