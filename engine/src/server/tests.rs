//! The parts of the server that need no socket. Real clients try the rest, in `tests/live`.

use std::time::{Duration, Instant};

use super::audit::Request;
use super::limits::Bucket;
use super::{ServerConfig, address};
use crate::error::Error;

const TOKEN: &str = "[[tokens]]\nname = 'ann'\ntoken = 'long-enough-to-pass'\nrole = 'read'\n";

#[test]
fn only_loopback_is_served_without_tokens() {
    let chosen = |config: ServerConfig| {
        address::chosen(&config).map(|all| all.iter().map(|one| one.1.to_string()).collect::<Vec<_>>())
    };
    assert_eq!(chosen(ServerConfig::new()).unwrap(), ["127.0.0.1:8080", "127.0.0.1:5433"]);
    assert_eq!(chosen(ServerConfig::new().pg(":7")).unwrap(), ["127.0.0.1:7"]);
    assert_eq!(chosen(ServerConfig::new().http("[::1]:7")).unwrap(), ["[::1]:7"]);
    for open in ["0.0.0.0:7", "[::]:7", "192.0.2.1:7"] {
        assert!(matches!(chosen(ServerConfig::new().http("7").pg(open)), Err(Error::Denied(_))), "{open}");
        assert_eq!(chosen(ServerConfig::parse(TOKEN).unwrap().http(open)).unwrap(), [open]);
    }
}

#[test]
fn a_host_header_is_loopback_only_by_address_or_as_localhost() {
    for host in ["localhost", "LOCALHOST:80", "127.0.0.1:8080", "[::1]", "[::1]:8080"] {
        assert!(address::names_loopback(host), "{host}");
    }
    for host in ["", "example.test", "localhost.example.test", "127.0.0.1.example.test:80", "localhost:80@a", "0.0.0.0"]
    {
        assert!(!address::names_loopback(host), "{host}");
    }
}

#[test]
fn a_tenant_takes_the_general_limits_but_for_its_own() {
    let text = format!("[limits]\njobs = 3\nmemory = '2MB'\n[tenants.a.limits]\njobs = 4\n{TOKEN}tenant = 'b'");
    let config = ServerConfig::parse(&text).unwrap();
    let limits = ["", "a", "b"].map(|name| (config.tenants[name].limits.jobs, config.tenants[name].limits.memory));
    assert_eq!(limits, [(3, 2 << 20), (4, 2 << 20), (3, 2 << 20)]);
}

#[test]
fn a_wrong_config_is_explained_and_never_quoted() {
    for (text, expected) in [
        ("[limits]\njbos = 3", "did you mean jobs?"),
        ("[limits]\nmemory = 'lots'", "memory cannot be 'lots'"),
        ("[limits]\njobs = 0", "above zero"),
        ("max_conections = 3", "did you mean max_connections?"),
        ("[tenant.a]\nhosts = []", "no setting tenant"),
        ("[tenants.'a.b']", "cannot name a tenant"),
        ("[tenants.a]\nhosts = ['*.test']", "is not a host"),
        ("[tenants.a]\npaths = []", "line 2: unknown field `paths`"),
        ("[[tokens]]\nname = 'a'\nrole = 'root'\ntoken = 'x'", "line 3: unknown variant `root`"),
        ("[[tokens]]\nname = 'a'\nrole = 'read'\ntoken = ''", "must be printable"),
        ("[[tokens]]\nname = 'a'\nrole = 'read'\ntoken = 424242", "line 4: a secret must be in quotes"),
        ("[[tokens]]\nname = 'a'\nrole = 'read'\ntoken = '424242", "line 4"),
        ("tokens = ['424242']", "line 1"),
        (&TOKEN.repeat(2), "ann and ann have the same token"),
    ] {
        let error = ServerConfig::parse(text).unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("424242"), "{text}: {error}");
    }
}

#[test]
fn a_bucket_lets_one_second_of_requests_through_at_once() {
    let (bucket, start) = (Bucket::new(10), Instant::now());
    let passing = |millis| (0..100).filter(|_| bucket.take(start + Duration::from_millis(millis))).count();
    assert_eq!([0, 0, 550, 60_000].map(passing), [10, 0, 5, 10]);
}

#[test]
fn the_audit_log_hides_the_options_that_may_be_secret() {
    let script =
        "SELECT 'é';\r\n CREATE TABLE t WITH (path = 'é', header,\n url = $$a\nb$$, pass 'c''d', table = 'u:p@h')";
    let request = serde_json::to_value(Request::of_statement(&tailrace_sql::parse(script).unwrap()[1])).unwrap();
    assert_eq!(request["sql"], "CREATE TABLE t WITH (path = 'é', header,\n url = '***', pass '***', table = '***')");
}
