"""Who gets in and what they may do and see: addresses, browsers, TLS, tokens, roles, tenants and the audit log."""

import json
import ssl

import httpx
import psycopg
import pytest
from callers import API, PROTOCOLS, Caller
from serving import Server, token_of, tokens

ROLES = ["read", "write", "admin"]
TOKENS = tokens(**{role: (role, "shop") for role in ROLES}, other=("admin", "other"), operator=("admin", "default"))
OBJECTS = """
CREATE STREAM orders (id INT, ts TIMESTAMP, WATERMARK FOR ts AS ts);
CREATE TABLE prices (id INT PRIMARY KEY);
CREATE MATERIALIZED VIEW totals AS SELECT id, count(*) AS n FROM orders GROUP BY id;
CREATE STREAM hourly AS SELECT window_start, count(*) AS n FROM orders WINDOW TUMBLING (SIZE 1 HOUR) EMIT FINAL;
INSERT INTO orders VALUES (1, '2025-01-01 00:00:00'), (1, '2025-01-01 02:00:00')
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = 'audit_log = "audit.json"\n[tenants.shop]\nwrite_paths = ["out"]\n' + TOKENS
    with Server(tmp_path_factory.mktemp("access"), config, db=True) as running:
        Caller(running, "admin")(OBJECTS)
        yield running


def audited(server):
    return [json.loads(line) for line in (server.folder / "audit.json").read_text().split("\n") if line]


@pytest.mark.parametrize("flag", ["--http", "--pg"])
def test_another_address_is_refused_without_tokens(tailrace, flag):
    # The address is reserved for examples, so no machine could listen on it even if the check failed.
    error = tailrace.run("serve", flag, "192.0.2.1:0", "--db", "db", status=1).stderr
    assert "not a loopback address" in error and "[[tokens]]" in error
    assert not (tailrace.folder / "db").exists()


def test_a_port_alone_is_on_loopback(tailrace):
    process = tailrace.start("serve", "--http", "0")
    process.wait_for_log("listening on http://127.0.0.1:")
    assert process.stop() == 0 and "postgres://" not in process.stderr


def test_without_tokens_a_web_page_is_refused(tmp_path):
    with Server(tmp_path) as server:

        def status(**headers):
            return server.http().post(f"{API}/query", json={"sql": "SELECT 1"}, headers=headers).status_code

        assert [status(), status(Host=f"localhost:{server.http_port}")] == [200, 200]
        assert [status(Origin="https://page.test"), status(Origin="null"), status(Host="page.test")] == [403] * 3


def test_with_tokens_any_host_is_served(server):
    assert server.http(token_of("read")).get(f"{API}/list", headers={"Host": "stream.test"}).status_code == 200


def test_tls_is_served_and_required(tmp_path, certificates):
    with Server(tmp_path, TOKENS, certificates=certificates) as server:
        assert server.url.startswith("https://")
        assert [Caller(server, "read", protocol)("SELECT 1") for protocol in PROTOCOLS] == [[(1,)], [(1,)]]
        with pytest.raises(httpx.TransportError):
            server.http(base_url=server.url.replace("https", "http")).get("/healthz")
        with pytest.raises(httpx.ConnectError):
            server.http(verify=ssl.create_default_context(cafile=certificates.other_authority)).get("/healthz")
        with pytest.raises(psycopg.OperationalError):
            server.pg(token_of("read"), sslmode="disable")


@pytest.mark.parametrize("token", [None, "not-a-known-token", token_of("read")[:-1], token_of("read") + "n"])
def test_a_wrong_token_gets_nothing(server, token):
    client = server.http(token)
    for path, methods in client.get("/openapi.json").json()["paths"].items():
        expected = 200 if path in ("/healthz", "/openapi.json") else 401
        for method in methods.keys() & {"get", "post"}:
            assert client.request(method, path.format(id="totals", stream="orders")).status_code == expected, path
    with pytest.raises(psycopg.OperationalError, match="token|password"):
        server.pg(token)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("needs", "sql"),
    [
        ("read", "SELECT * FROM totals"),
        ("read", "SHOW JOBS"),
        ("read", "EXPLAIN ANALYZE SELECT * FROM orders"),
        ("read", "EXPLAIN CREATE MATERIALIZED VIEW m AS SELECT * FROM orders"),
        ("write", "INSERT INTO prices VALUES (1) ON CONFLICT DO NOTHING"),
        ("write", "SELECT 1; UPDATE prices SET id = 1"),
        ("write", "DELETE FROM prices"),
        ("admin", "CREATE VIEW v AS SELECT 1 AS n"),
        ("admin", "DROP VIEW IF EXISTS v"),
        ("admin", "SHOW CREATE orders"),
        ("admin", "COPY (SELECT 1 AS n) TO 'out/n.csv'"),
        ("admin", "PAUSE JOB totals; RESUME JOB totals"),
        ("admin", "RESET JOB totals"),
        ("admin", "SNAPSHOT"),
    ],
)
def test_a_statement_needs_its_role(server, protocol, needs, sql):
    for role in ROLES[: ROLES.index(needs)]:
        assert f"needs the role {needs}" in Caller(server, role, protocol).refused(sql, "forbidden")
    Caller(server, needs, protocol)(sql)


def test_a_route_needs_its_role(server):
    window = {"job": "hourly", "group": "g"}
    routes = [
        ("read", "GET", path, None) for path in ["list", "stats", "totals/status", "totals/metrics", "totals/lag"]
    ]
    routes += [
        ("read", "POST", "consume", {"stream": "orders", "limit": 1}),
        ("write", "POST", "ingest/prices", {"id": 9}),
        ("write", "POST", "window/next", window),
        ("write", "POST", "window/remove", window),
        ("admin", "POST", "totals/stop", None),
        ("admin", "POST", "start", {"id": "totals"}),
        ("admin", "POST", "start", {"id": "made", "sql": "SELECT * FROM orders"}),
    ]
    for needs, method, path, body in routes:
        roles = ROLES[: ROLES.index(needs) + 1]
        *below, own = (server.http(token_of(role)).request(method, f"{API}/{path}", json=body) for role in roles)
        assert own.is_success and all(response.status_code == 403 for response in below), path
    acknowledged = server.http(token_of("read")).post(f"{API}/window/ack", json={**window, "lease": "1"})
    assert acknowledged.status_code == 403


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("name", ["other", "operator"])
def test_another_tenant_sees_nothing(server, name, protocol):
    stranger = Caller(server, name, protocol)
    assert [stranger(f"SHOW {what}") for what in ["STREAMS", "TABLES", "VIEWS", "JOBS"]] == [[]] * 4
    for sql in [
        "SELECT * FROM {}",
        "SELECT * FROM shop.{}",
        'SELECT * FROM "shop.{}"',
        "SELECT * FROM state('{}')",
        "SELECT * FROM state('shop.{}', 'contents')",
        "SHOW STATE FOR {}",
        "SHOW CREATE {}",
        "DESCRIBE {}",
        "PAUSE JOB {}",
        "DROP JOB {}",
    ]:
        # It is told just what it is told about a name that nobody has, and no suggestion.
        assert stranger.refused(sql.format("totals")).replace("totals", "nobody") == stranger.refused(
            sql.format("nobody")
        )
        assert "totals" not in stranger.refused(sql.format("totalz"))
    assert {len(row) for row in stranger("SHOW SNAPSHOTS")} == {2}
    assert Caller(server, "read", protocol)("SELECT id, n FROM state('totals', 'contents')") == [(1, 2)]


def test_another_tenant_sees_nothing_by_route(server):
    stranger = server.http(token_of("other"))
    for path in ["/metrics", f"{API}/list", f"{API}/stats"]:
        assert "totals" in server.http(token_of("read")).get(path).text
        assert not any(word in stranger.get(path).raise_for_status().text for word in ["totals", "orders", "shop"])
    answers = [stranger.get(f"{API}/totals/{what}") for what in ["status", "metrics", "lag"]]
    answers += [
        stranger.post(f"{API}/totals/stop"),
        stranger.post(f"{API}/ingest/orders", json={"id": 1}),
        stranger.post(f"{API}/consume", json={"stream": "orders"}),
        stranger.post(f"{API}/window/next", json={"job": "hourly", "group": "g"}),
    ]
    assert [answer.status_code for answer in answers] == [404] * 7


@pytest.mark.parametrize("setting", ["step_rows = 1", "snapshot_interval = '1h'", "trace_changes = on"])
def test_no_tenant_changes_a_setting_of_all(server, setting):
    Caller(server, "operator", "http").refused(f"SET {setting}", "forbidden")


def test_tenants_keep_like_names_apart_across_a_crash(tmp_path):
    holders = {"admin": 1, "other": 2, "operator": 3}
    with Server(tmp_path, TOKENS, db=True) as server:
        for name, number in holders.items():
            Caller(server, name)("CREATE STREAM s (n INT); CREATE MATERIALIZED VIEW m AS SELECT sum(n) AS n FROM s")
            Caller(server, name)(f"INSERT INTO s VALUES ({number}); SNAPSHOT; INSERT INTO s VALUES ({10 * number})")
        server.kill()
        server.start()
        assert [Caller(server, name)("SELECT n FROM m") for name in holders] == [[(11,)], [(22,)], [(33,)]]
        Caller(server, "other")("DROP STREAM s CASCADE")
        server.stop()
        assert Caller(server.start(), "admin")("SELECT n FROM m") == [(11,)]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_audit_log_says_who_ran_what(server, protocol):
    forged = """SELECT '"}\n{"user": "nobody"}\x1b[2J' AS text"""
    writer, admin = Caller(server, "write", protocol), Caller(server, "admin", protocol)
    before = len(audited(server))
    writer(forged)
    writer.refused("DROP TABLE prices")
    writer.refused("SELECT * FROM missing")
    options = "connector = 'postgres', url = 'postgresql://u:hush-hush@127.0.0.1:1/d', table = 't'"
    admin.refused(f"CREATE TABLE t WITH ({options})")
    admin.refused(f"CREATE TABEL t WITH ({options})")
    server.http("hush-hush").get(f"{API}/list")
    lines = audited(server)[before:]
    hidden = "CREATE TABLE t WITH (connector = 'postgres', url = '***', table = 't')"
    assert [(line["event"], line.get("user"), line.get("sql"), line.get("code")) for line in lines] == [
        ("admitted", "write", forged, None),
        ("refused", "write", "DROP TABLE prices", "forbidden"),
        ("admitted", "write", "SELECT * FROM missing", None),
        ("failed", "write", "SELECT * FROM missing", "invalid"),
        ("admitted", "admin", hidden, None),
        ("failed", "admin", hidden, "forbidden"),
        ("refused", "admin", None, "invalid"),
        ("refused", None, None, "unauthenticated"),
    ]
    assert (lines[0]["tenant"], lines[0]["role"], lines[0]["protocol"]) == ("shop", "write", protocol)
    assert lines[0]["peer"].startswith("127.0.0.1:") and lines[2]["request"] == lines[3]["request"]
    assert "hush-hush" not in json.dumps(lines) + server.log()


def test_no_log_holds_a_token(tmp_path):
    config = '[[tokens]]\nname = "ann"\nrole = "read"\ntoken = "${TOKEN}"'
    with Server(tmp_path, config, env={"TOKEN": token_of("ann"), "TAILRACE_LOG": "trace"}) as server:
        for protocol in PROTOCOLS:
            Caller(server, "ann", protocol)("SELECT 42")
        with pytest.raises(psycopg.OperationalError):
            server.pg(token_of("wrong"))
        server.stop()
        assert server.log().count('"sql":"SELECT 42"') == 2
        assert token_of("ann") not in server.log() and token_of("wrong") not in server.log()
