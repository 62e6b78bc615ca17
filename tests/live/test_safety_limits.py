"""Each limit refuses its own tenant, in the terms of both protocols, and leaves the others alone."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
from callers import API, PROTOCOLS, Caller, Refused
from harness import wait_for, wait_until
from serving import Server, token_of, tokens

# Each of these tenants has one low limit, and a token of its name.
LIMITS = {
    "body_size": '"1KB"',
    "request_rate": 1,
    "running_queries": 1,
    "sessions": 1,
    "jobs": 1,
    "query_time": '"500ms"',
    "result_size": '"64KB"',
    "memory": '"4MB"',
    "stored_state": '"256KB"',
    "step_time": '"500ms"',
    "idle_transaction_time": '"300ms"',
}
CONFIG = "".join(f"[tenants.{key}.limits]\n{key} = {value}\n" for key, value in LIMITS.items())
CONFIG += tokens(**{name: ("admin", name) for name in [*LIMITS, "free"]})
ENDLESS = "generate_series(1, 1000000000000)"
MANY = "generate_series(1, 100000)"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("limits"), CONFIG) as running:
        yield running


@pytest.fixture(params=PROTOCOLS)
def caller(request, server):
    """Makes a caller on one protocol, and closes it after the test."""
    made = []
    yield lambda name: made.append(Caller(server, name, request.param)) or made[-1]
    for own in made:
        own.client.close()


def is_at_rest(server):
    """Whether none of its threads is running, where the system tells."""
    threads = Path(f"/proc/{server.process.popen.pid}/task").glob("*/stat")
    try:
        return all(thread.read_text().rsplit(") ", 1)[1][0] != "R" for thread in threads)
    except OSError:
        return False


def used_bytes(server, limit):
    """What counts against `limit`, in the tenant of that name."""
    page = server.http(token_of(limit)).get("/metrics").text
    return float(page.split(f'tailrace_used_bytes{{tenant="{limit}",limit="{limit}"}} ')[1].split()[0])


def test_body_size(server, caller):
    sql = f"SELECT '{'x' * 2000}'"
    assert "body_size limit of 1KB" in caller("body_size").refused(sql, "too_large")
    assert caller("body_size").passes("SELECT 1") and caller("free").passes(sql)


def test_request_rate(server, caller):
    hasty = caller("request_rate")
    with pytest.raises(Refused, match="request_rate limit of 1 a second") as caught:
        for _ in range(100):
            hasty("SELECT 1")
    assert caught.value.term in (429, "53400")
    assert caller("free").passes("SELECT 1")
    wait_until(lambda: hasty.passes("SELECT 1"))


def test_running_queries_and_a_client_that_vanishes(server, caller):
    own = caller("running_queries")
    own("CREATE STREAM s (n INT)")
    client = server.http(token_of("running_queries"))
    with client.stream("POST", f"{API}/consume", json={"sql": "SELECT * FROM s EMIT CHANGES"}) as following:
        assert following.status_code == 200
        assert "running_queries limit of 1" in own.refused("SELECT 1", "too_many")
        assert client.get(f"{API}/list").headers["retry-after"] == "1"
        assert caller("free").passes("SELECT 1")
    wait_until(lambda: own.passes("SELECT 1"))


def test_sessions(server):
    first, over_http = Caller(server, "sessions"), Caller(server, "sessions", "http")
    with pytest.raises(psycopg.OperationalError, match="sessions limit of 1"):
        Caller(server, "sessions")
    over_http.refused("SELECT 1", "too_many")
    first.client.close()
    wait_until(lambda: over_http.passes("SELECT 1"))


def test_jobs(caller):
    own = caller("jobs")
    own("CREATE STREAM s (n INT); CREATE MATERIALIZED VIEW a AS SELECT n FROM s")
    assert "jobs limit of 1" in own.refused("CREATE STREAM b AS SELECT n FROM s", "over_limit")
    own("CREATE OR REPLACE MATERIALIZED VIEW a AS SELECT n + 1 AS n FROM s")
    own("DROP JOB a; CREATE STREAM b AS SELECT n FROM s; DROP JOB b")


@pytest.mark.parametrize(
    "sql",
    [
        f"SELECT sum(value % 2) FROM {ENDLESS}",
        f"SELECT sum((a.value + b.value) % 2) FROM {MANY} a, {MANY} b",
        f"SELECT sum(a.value) FROM {MANY} a JOIN {MANY} b ON a.value + b.value < 0",
        f"SELECT sum(a.value) FROM (SELECT * FROM {MANY} LIMIT 99999) a JOIN {MANY} b ON a.value + b.value < 0",
        f"SELECT a.value FROM {MANY} a, {MANY} b ORDER BY a.value + b.value LIMIT 1",
        "WITH RECURSIVE r AS (SELECT 1 AS n UNION ALL SELECT n + 1 FROM r) SELECT max(n) FROM r",
        f"CREATE TABLE t AS SELECT value FROM {ENDLESS} WHERE value < 0",
    ],
)
def test_query_time_ends_the_work_too(server, caller, sql):
    assert "query_time limit of 500ms" in caller("query_time").refused(sql, "timed_out")
    wait_until(lambda: is_at_rest(server), "the work ended")


def test_result_size(caller):
    own = caller("result_size")
    assert "result_size limit of 64KB" in own.refused(f"SELECT * FROM {ENDLESS}", "too_large")
    assert len(own("SELECT * FROM generate_series(1, 100)")) == 100


@pytest.mark.parametrize(
    "sql",
    [
        f"SELECT value, count(*) FROM {ENDLESS} GROUP BY value",
        f"SELECT count(DISTINCT value) FROM {ENDLESS}",
        f"SELECT array_agg(value) FROM {ENDLESS}",
        f"SELECT count(*) FROM {ENDLESS} a JOIN {ENDLESS} b USING (value)",
        f"CREATE TABLE big AS SELECT * FROM {ENDLESS}",
        "SELECT repeat('x', 50000000)",
        "SELECT max(lpad('x', value + 50000)) FROM generate_series(1, 1000)",
        "SELECT cardinality(range(5000000))",
        "SELECT cardinality(array_repeat(1, 5000000))",
        "SELECT replace(repeat('x', 5000), 'x', repeat('y', 5000))",
    ],
)
def test_memory(server, caller, sql):
    own = caller("memory")
    assert "memory limit of 4MB" in own.refused(sql, "over_limit")
    wait_for(lambda: used_bytes(server, "memory"), 0)
    assert own.passes("SELECT value, count(*) FROM generate_series(1, 10000) GROUP BY value")


def test_guarded_functions_give_their_usual_answers(caller):
    sql = """SELECT repeat('ab', 2), lpad('a', 3, '-'), rpad('a', 2), replace('aba', 'a', 'c'), repeat(NULL, 2),
        regexp_replace('aba', 'a', 'c', 'g'), range(5, 1, -2), list_repeat(1, 2), array_resize([1], 2, 0),
        cardinality(generate_series(DATE '2025-01-01', DATE '2025-01-03', INTERVAL '1 day'))"""
    assert caller("memory")(sql) == [("abab", "--a", "a ", "cbc", None, "cbc", [5, 3], [1, 1], [1, 0], 3)]


def test_memory_counts_an_open_transaction(server):
    own = Caller(server, "memory")
    own("CREATE STREAM staged (n BIGINT); BEGIN")
    with pytest.raises(Refused, match="memory limit"):
        for _ in range(20):
            own(f"INSERT INTO staged SELECT * FROM {MANY}")
    own.client.close()
    wait_until(lambda: Caller(server, "memory", "http").passes(f"INSERT INTO staged SELECT * FROM {MANY}"))


def test_stored_state(server, caller):
    own, fill = caller("stored_state"), "INSERT INTO t SELECT value + {} FROM generate_series(1, 1000)"
    own("CREATE TABLE t (n BIGINT)")
    taken = next(count for count in range(100) if not own.passes(fill.format(1000 * count)))
    assert taken > 0 and own("SELECT count(*) FROM t") == [(1000 * taken,)]
    assert "stored_state limit of 256KB" in own.refused(fill.format(0), "over_limit")
    own.refused(f"CREATE TABLE u AS SELECT * FROM {MANY}", "over_limit")
    body = "".join(f'{{"n": {n}}}\n' for n in range(5000))
    assert server.http(token_of("stored_state")).post(f"{API}/ingest/t", content=body).status_code == 429
    own.refused(f"CREATE VIEW v AS SELECT '{'x' * 10_000}' AS text", "over_limit")
    assert used_bytes(server, "stored_state") > 100_000
    own("DELETE FROM t")
    own(fill.format(0))
    own("DROP TABLE t")
    assert used_bytes(server, "stored_state") == 0


def test_a_job_that_outgrows_stored_state_fails(server):
    own = Caller(server, "stored_state")
    own(f"CREATE STREAM flood AS SELECT * FROM {ENDLESS}")
    wait_for(lambda: own.job("flood")[0], "failed")
    assert "stored_state limit" in own.job("flood")[1]
    own("DROP JOB flood; CREATE TABLE after AS SELECT 1 AS n; DROP TABLE after")


def test_stored_state_is_counted_again_after_a_restart(tmp_path):
    with Server(tmp_path, CONFIG, db=True) as server:
        own, fill = Caller(server, "stored_state"), "INSERT INTO s SELECT * FROM generate_series(1, {})"
        own(f"CREATE STREAM s (n BIGINT); {fill.format(15_000)}")
        server.stop()
        Caller(server.start(), "stored_state").refused(fill.format(15_000), "over_limit")


def test_a_heavy_or_failing_job_stops_alone(server):
    own, free = Caller(server, "step_time"), Caller(server, "free")
    for tenant in (own, free):
        tenant("CREATE STREAM s (n BIGINT); CREATE MATERIALIZED VIEW last AS SELECT max(n) AS n FROM s")
    own("CREATE MATERIALIZED VIEW pairs AS SELECT sum((a.n + b.n) % 2) AS n FROM s a, s b")
    own("CREATE MATERIALIZED VIEW broken AS SELECT 1 / (n - 1) AS n FROM s")
    own(f"INSERT INTO s SELECT * FROM {MANY}")
    assert own.job("pairs")[0] == "failed" and "step_time of 500ms" in own.job("pairs")[1]
    assert own.job("broken")[0] == "failed"
    own("CREATE TABLE t AS SELECT 1 AS n")
    own.refused(f"DELETE FROM t WHERE n IN (SELECT value FROM {ENDLESS} WHERE value < 0)", "over_limit")
    free("INSERT INTO s VALUES (7)")
    assert free("SELECT n FROM last") == [(7,)]


def test_a_job_with_a_backlog_holds_back_only_its_own_tenant(tmp_path):
    with (
        Server(tmp_path, tokens(busy=("admin", "busy"), free=("admin", "free"))) as server,
        ThreadPoolExecutor() as pool,
    ):
        busy, free = Caller(server, "busy"), Caller(server, "free")
        busy(
            "CREATE STREAM s (n BIGINT); CREATE MATERIALIZED VIEW slow AS SELECT max(md5(repeat('x', 1000000 + n))) AS n FROM s"
        )
        busy("PAUSE JOB slow")
        for _ in range(30):
            busy("INSERT INTO s SELECT * FROM generate_series(1, 100)")
        free("CREATE STREAM s (n BIGINT); CREATE MATERIALIZED VIEW m AS SELECT sum(n) AS n FROM s")
        busy("RESUME JOB slow")
        waiting = pool.submit(busy.passes, "SELECT * FROM slow")
        free("INSERT INTO s VALUES (7)")
        assert free("SELECT n FROM m") == [(7,)] and not waiting.done()
        server.kill()


def test_an_idle_transaction_is_rolled_back(server):
    own = Caller(server, "idle_transaction_time")
    own("CREATE TABLE t (n INT)")
    own("BEGIN; INSERT INTO t VALUES (1)")
    server.process.wait_for_log("left a transaction idle")
    wait_until(lambda: not own.passes("SELECT 1"))
    assert Caller(server, "idle_transaction_time")("SELECT * FROM t") == []


def connect(port, request=b""):
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    connection.sendall(request)
    return connection


def post(path, body, length=None):
    head = f"POST {API}/{path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n"
    return (head + body).encode()


def all_that_comes(connection):
    """Reads until the server closes the connection."""
    with connection:
        return connection.makefile("rb").read()


def test_slow_and_silent_clients_are_let_go(tmp_path):
    config = 'client_timeout = "1s"\naudit_log = "audit.json"\n[limits]\nrunning_queries = 1'
    with Server(tmp_path, config, sql="CREATE STREAM s (n INT)") as server:
        silent = [connect(server.http_port), connect(server.http_port, b"GET /heal"), connect(server.pg_port)]
        assert all(b"200" not in all_that_comes(connection) for connection in silent)
        for path in ["ingest/s", "query"]:
            assert all_that_comes(connect(server.http_port, post(path, "{", length=100))).startswith(b"HTTP/1.1 408")

        wide, other = f"SELECT repeat('x', 1000) FROM {ENDLESS} EMIT CHANGES", Caller(server, protocol="http")
        over_http, over_pg = connect(server.http_port), server.pg()
        over_http.sendall(post("consume", json.dumps({"sql": wide})))
        assert over_http.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: other.passes("SELECT 1"), "the stalled query was ended")
        over_http.close()
        over_pg.pgconn.send_query(wide.encode())
        wait_until(lambda: (tmp_path / "audit.json").read_text().count('"admitted","protocol":"pg"'))
        wait_until(lambda: other.passes("SELECT 1"), "the stalled query was ended")


def test_max_connections(tmp_path):
    with Server(tmp_path, "max_connections = 1") as server:
        first = server.pg()
        response = server.http().get("/healthz")
        assert (response.status_code, response.headers["content-type"]) == (429, "application/json")
        error = response.json()["error"]
        assert error["code"] == "too_many" and "max_connections limit of 1" in error["message"]
        with pytest.raises(psycopg.OperationalError, match="max_connections limit of 1"):
            server.pg()
        first.close()
        wait_until(lambda: server.http().get("/healthz").is_success)


def test_sigterm_drains_and_snapshots(tmp_path):
    script = "CREATE STREAM s (n INT); CREATE SINK k WITH (path = 'out/', format = 'csv') AS SELECT * FROM s"
    config = 'audit_log = "audit.json"\ndrain_timeout = "5m"'
    with Server(tmp_path, config, sql=script, db=True, flags=["--snapshot-interval", "1h"]) as server:
        idle, request = Caller(server), post("ingest/s", '{"n": 2}\n')
        idle("INSERT INTO s VALUES (1)")
        under_way = connect(server.http_port, request[:-3])
        wait_until(lambda: "ingest" in (tmp_path / "audit.json").read_text())
        with server.http().stream("POST", f"{API}/consume", json={"sql": "SELECT * FROM s EMIT CHANGES"}) as following:
            server.process.popen.terminate()
            assert json.loads(list(following.iter_lines())[-1])["error"]["code"] == "stopping"
        server.process.wait_for_log("stopping")
        under_way.sendall(request[-3:])
        assert all_that_comes(under_way).startswith(b"HTTP/1.1 200")
        assert server.process.wait() == 0
        assert [file.read_text().split() for file in (tmp_path / "out").glob("*.csv")] == [["n", "1", "2"]]
        assert Caller(server.start())("SELECT sum(n) FROM s") == [(3,)]


def test_sigterm_waits_no_longer_than_drain_timeout(tmp_path):
    with Server(tmp_path, 'audit_log = "audit.json"\ndrain_timeout = "200ms"') as server:
        with connect(server.http_port, post("query", json.dumps({"sql": f"SELECT max(value) FROM {ENDLESS}"}))):
            wait_until(lambda: "max(value)" in (tmp_path / "audit.json").read_text())
            server.stop()
        assert "outlasted drain_timeout" in server.log()
