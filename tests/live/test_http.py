"""The HTTP API's queries, jobs and figures, and its description."""

import pytest
from described import OPENAPI, PREFIX, Api, check
from harness import wait_until
from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families
from serving import Server, token_of, tokens

HOLDERS = {"admin": ("admin", "a"), "writer": ("write", "a"), "reader": ("read", "a"), "other": ("admin", "b")}
CLICKS = "CREATE STREAM clicks (page TEXT, ts TIMESTAMP, WATERMARK FOR ts AS ts)"


@pytest.fixture
def api(tmp_path):
    with Server(tmp_path) as server:
        yield Api(server)


@pytest.fixture
def as_holder(tmp_path):
    with Server(tmp_path, config=tokens(**HOLDERS)) as server:
        yield {name: Api(server, token_of(name)) for name in HOLDERS}


def samples(api):
    families = text_string_to_metric_families(api.get("/metrics"))
    return [sample for family in families for sample in family.samples]


def sample(api, metric, **labels):
    [value] = [s.value for s in samples(api) if s.name == metric and labels.items() <= s.labels.items()]
    return value


def test_the_description_is_valid_served_and_has_the_methods_of_the_routes(api):
    validate(OPENAPI)
    assert api.get("/openapi.json") == OPENAPI
    for path, item in OPENAPI["paths"].items():
        response = api.client.put(path.replace("{", "").replace("}", ""))
        assert response.status_code == 405
        assert set(response.headers["allow"].lower().split(",")) - {"head"} == set(item)
        check(response.json(), OPENAPI["components"]["schemas"]["Error"])
    assert api.client.get("/api/v2").json()["error"]["code"] == "not_found"
    assert api.get("/healthz") == {"status": "ok"}


def test_a_query_gives_columns_and_rows(api):
    sql = """SELECT 1 AS n, 'a "b"\n' AS t, NULL::INT AS x, TIMESTAMP '2024-01-02 03:04:05' AS ts, [1, 2] AS l"""
    page = api.post("query", sql=sql)
    assert page["rows"] == [{"n": 1, "t": 'a "b"\n', "x": None, "ts": "2024-01-02T03:04:05", "l": [1, 2]}]
    assert page["columns"][:2] == [{"name": "n", "type": "BIGINT"}, {"name": "t", "type": "TEXT"}]
    assert page["cursor"] is None
    assert api.post("query", sql="SELECT 1 AS n WHERE false")["rows"] == []


def test_parameters_are_values_not_sql(api):
    values = [-7, 2**63, 1.5, True, None, "'; DROP TABLE t; --", [1, None, 3], ["a"], [1, 2.5]]
    [row] = api.rows("SELECT " + ", ".join(f"${n + 1} AS c{n}" for n in range(len(values))), *values)
    assert list(row.values()) == values
    assert api.value("SELECT $1 ->> 'a'", {"a": "b"}) == "b"
    assert "$2" in api.post("query", 400, sql="SELECT $1, $2", params=[1, [1, "a"]])["message"]
    api.post("query", 400, sql="SELECT $1")


def test_a_script_runs_in_order_and_its_transaction_must_end(api):
    page = api.post("query", sql="CREATE TABLE t (n INT); SELECT 1; INSERT INTO t VALUES ($1), (2)", params=[1])
    assert page["affected"] == 2
    assert "rolled back" in api.post("query", 400, sql="BEGIN; DELETE FROM t")["message"]
    assert "consume" in api.post("query", 400, sql="DELETE FROM t; SELECT * FROM t EMIT CHANGES")["hint"]
    assert api.value("BEGIN; INSERT INTO t VALUES (3); COMMIT; SELECT sum(n) FROM t") == 6


def test_errors_have_a_cause_a_hint_and_a_position(api):
    api.rows(CLICKS)
    error = api.post("query", 400, sql="SELECT *\nFROM clickz")
    assert (error["code"], error["position"]) == ("invalid", {"line": 2, "column": 6, "length": 6})
    assert "clickz" in error["message"] and "clicks" in error["hint"]
    assert api.post("query", 422, sql="SELECT 1 / (value - 1) FROM generate_series(1, 2)")["code"] == "bad_data"
    bodies = [b"", b"[]", b"{", b'{"sql": 1}', b'{"sql": "\xff"}', b'{"sqll": "SELECT 1"}', b"{}", b'{"sql": " ;"}']
    for body in [*bodies, b'{"sql": "SELECT 1", "page_size": 0}', b'{"sql": "SELECT 1", "cursor": "x"}']:
        api.call("POST", "query", 400, content=body)
    api.get("%ff/status", 400)


def test_pages_give_every_row_once(api):
    page = api.post("query", sql="SELECT value FROM generate_series(1, 40000) ORDER BY 1", page_size=10_000)
    pages = [page]
    while page["cursor"]:
        pages.append(page := api.post("query", cursor=page["cursor"]))
    assert [len(page["rows"]) for page in pages] == [10_000] * 4
    assert [row["value"] for page in pages for row in page["rows"]] == list(range(1, 40_001))
    assert api.post("query", 410, cursor=pages[0]["cursor"])["code"] == "gone"


def test_a_page_is_bounded_in_bytes(api):
    page = api.post("query", sql="SELECT repeat('x', 10000) || value FROM generate_series(1, 1000)")
    assert 400 <= len(page["rows"]) < 600 and page["cursor"]


def test_cursors_are_bounded_and_expire(tmp_path):
    with Server(tmp_path, config='client_timeout = "3s"\n[limits]\nrunning_queries = 2') as server:
        api, query = Api(server), {"sql": "SELECT * FROM generate_series(1, 10)", "page_size": 1}
        first, second = (api.post("query", **query)["cursor"] for _ in range(2))
        api.post("query", 429, **query)
        first = api.post("query", cursor=first, page_size=2)["cursor"]
        api.post("query", cursor=first, close=True)
        api.post("query", **query)
        wait_until(lambda: "rows" in api.post("query", (200, 429), **query), "a cursor expired")
        api.post("query", (408, 410), cursor=second)


def test_a_job_starts_stops_and_resumes(api):
    api.rows(CLICKS)
    query = "SELECT page, count(*) AS n FROM clicks GROUP BY page"
    job = api.post("start", 201, id="pages", sql=query)
    assert (job["id"], job["kind"], job["status"]) == ("pages", "materialized_view", "running")
    assert api.post("start", 200, name="pages", sql=query) == job == api.get("pages/status")
    assert api.call("POST", "pages/stop")["status"] == "paused"
    api.ingest("clicks", [{"page": "a", "ts": "2024-01-01 00:00"}] * 3)
    assert api.get("pages/lag")["inputs"] == [{"name": "clicks", "pending_rows": 3}]
    assert api.get("stats")["jobs"] == {"running": 0, "paused": 1, "finished": 0, "failed": 0}
    assert api.post("start", id="pages")["status"] == "running"
    assert api.rows("SELECT * FROM pages") == [{"page": "a", "n": 3}]
    assert api.get("pages/lag")["pending_rows"] == 0
    assert api.get("list") == {"jobs": [job]}


def test_start_takes_a_query_or_a_create(api):
    script = f"{CLICKS}; CREATE SINK Out WITH (connector = 'blackhole') AS SELECT * FROM clicks"
    assert api.post("start", 201, sql=script)["id"] == "out"
    job = api.post("start", 201, sql="SELECT page FROM clicks EMIT FINAL;", retention="1 hour")
    assert job["kind"] == "stream" and "1 hour" in job["sql"]
    assert api.post("start", 201, id='a"; DROP JOB out; --', sql="SELECT * FROM clicks")["id"] == 'a"; DROP JOB out; --'
    assert len(api.get("list")["jobs"]) == 3
    error = api.post("start", 400, id="x", sql="SELECT pgae FROM clicks")
    assert error["position"] == {"line": 1, "column": 8, "length": 4}
    api.post("start", 400, sql="SELECT * FROM clicks EMIT FINAL", retention="1h') AS SELECT 1 --")
    api.post("start", 400, sql="DROP JOB out")
    api.post("start", 400, sql=script, id="another")
    api.post("start", 400)
    api.post("start", 404, id="nothing")
    api.call("POST", "nothing/stop", 404)
    for route in ("status", "metrics", "lag"):
        assert "out" in api.get(f"outt/{route}", 404)["hint"]
        api.get(f"clicks/{route}", 404)


def test_a_failed_job_shows_its_error(api):
    api.post("start", 201, sql="CREATE STREAM s (n INT); CREATE STREAM ratio AS SELECT 1 / n AS r FROM s")
    api.ingest("s", [{"n": 0}])
    job = api.get("ratio/status")
    assert job["status"] == "failed" and "division by zero" in job["error"]["message"]
    assert sample(api, "tailrace_job_status", name="ratio", status="failed") == 1


def test_figures_agree_with_what_was_written(api):
    api.rows(CLICKS)
    api.post("start", 201, id="m", sql="SELECT window_end, count(*) FROM clicks WINDOW TUMBLING (SIZE 1 MINUTE)")
    api.ingest("clicks", [{"ts": f"2024-01-01 00:0{minute}"} for minute in (0, 5, 1)])
    metrics = api.get("m/metrics")
    assert (metrics["rows_read"], metrics["late_rows"]) == (3, 1)
    assert sum(operator["late_rows"] for operator in metrics["operators"]) == 1
    lag = api.get("m/lag")
    assert lag["watermark"] == "2024-01-01T00:05:00Z" and lag["watermark_lag_seconds"] > 86_400
    stats = api.get("stats")
    assert {relation["name"]: relation["rows"] for relation in stats["relations"]} == {"clicks": 3, "m": 2}
    assert sample(api, "tailrace_job_late_rows_total", name="m") == stats["late_rows"] == 1
    assert sample(api, "tailrace_relation_changes_total", name="clicks") == 3
    route = PREFIX + "ingest/{stream}"
    assert sample(api, "tailrace_http_requests_total", route=route, status="200") == 1
    assert sample(api, "tailrace_http_request_seconds_bucket", route=route, le="+Inf") == 1


def test_prometheus_labels_are_escaped(api):
    name = 'a"} 1\nevil{b="\\'
    api.rows(CLICKS)
    api.post("start", 201, id=name, sql="SELECT * FROM clicks")
    assert sample(api, "tailrace_job_rows_read_total", name=name) == 0
    assert all(sample.name.startswith("tailrace_") for sample in samples(api))


def test_every_route_needs_a_token_and_its_role(as_holder):
    admin = as_holder["admin"]
    admin.rows(CLICKS)
    admin.post("start", 201, id="m", sql="SELECT window_end, count(*) FROM clicks WINDOW TUMBLING (SIZE 1 MINUTE)")
    group = {"job": "m", "group": "g"}
    looks = ["m/status", "m/metrics", "m/lag", "list", "stats", "/metrics"]
    requests = [
        *(("reader", "GET", route, None) for route in looks),
        ("reader", "POST", "query", {"sql": "SELECT * FROM m"}),
        ("reader", "POST", "consume", {"stream": "clicks", "limit": 0}),
        ("writer", "POST", "query", {"sql": "INSERT INTO clicks VALUES ('a', NULL)"}),
        ("writer", "POST", "ingest/clicks", {"page": "a"}),
        ("writer", "POST", "window/next", {**group, "timeout_ms": 0}),
        ("writer", "POST", "window/ack", {**group, "lease": "0-0-0"}),
        ("writer", "POST", "window/remove", group),
        ("admin", "POST", "m/stop", None),
        ("admin", "POST", "start", {"id": "m"}),
        ("admin", "POST", "start", {"id": "n", "sql": "SELECT * FROM clicks"}),
    ]
    roles = ["reader", "writer", "admin"]
    for needs, method, route, body in requests:
        for stranger in (None, "wrong"):
            Api(admin.server, stranger).call(method, route, 401, json=body)
        for role in roles[: roles.index(needs)]:
            as_holder[role].call(method, route, 403, json=body)
        response = as_holder[needs].client.request(method, route if route[0] == "/" else PREFIX + route, json=body)
        assert response.is_success or (route, response.status_code) == ("window/ack", 409), response.text
    assert Api(admin.server).get("/healthz") == {"status": "ok"}
    assert as_holder["reader"].get("m/status")["sql"] is None


def test_a_tenant_sees_nothing_of_another(as_holder):
    admin, other = as_holder["admin"], as_holder["other"]
    admin.rows(CLICKS)
    admin.post("start", 201, id="secret", sql="SELECT window_end FROM clicks WINDOW TUMBLING (SIZE 1 MINUTE)")
    admin.ingest("clicks", [{"page": "a"}], key="k")
    cursor = admin.post("query", sql="SELECT * FROM generate_series(1, 3)", page_size=1)["cursor"]
    assert other.get("list") == {"jobs": []} and other.get("stats")["relations"] == []
    assert {sample.labels["tenant"] for sample in samples(other)} == {"b"}
    assert not any(word in other.get("/metrics") for word in ("secret", "clicks", "ingest"))
    for name in ("secret", "a.secret", "secrett"):
        assert other.get(f"{name}/status", 404)["hint"] is None
        other.call("POST", f"{name}/stop", 404)
        other.post("window/next", 404, job=name, group="g")
    other.post("consume", 404, stream="clicks")
    other.ingest("clicks", [{"page": "b"}], 404)
    other.post("query", 410, cursor=cursor)
    as_holder["reader"].post("query", 410, cursor=cursor)
    assert admin.post("query", cursor=cursor)["rows"] == [{"value": 2}]
    other.rows(CLICKS)
    assert other.ingest("clicks", [{"page": "b"}], key="k") == {"rows": 1, "duplicate": False}
    assert admin.rows("SELECT page FROM clicks") == [{"page": "a"}]
