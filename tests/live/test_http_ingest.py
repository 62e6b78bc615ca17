"""`POST ingest`: its formats, its refusals, and retries across crashes."""

import datetime
import gzip
import http.client
import io
import itertools
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pyarrow as pa
import pytest
from described import PREFIX, Api
from harness import wait_until
from serving import Server

ARROW = "application/vnd.apache.arrow.stream"
EVENTS = "CREATE STREAM events (id BIGINT NOT NULL, name TEXT DEFAULT 'none', ts TIMESTAMP, share AS 100 / id)"
COUNT = "SELECT count(*) FROM events"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("ingest"), config='[limits]\nbody_size = "1MB"') as server:
        yield server


@pytest.fixture
def api(server):
    api = Api(server)
    api.rows(f"DROP STREAM IF EXISTS events; {EVENTS}")
    return api


def arrow(columns, writer=pa.ipc.new_stream, **options):
    table, sink = pa.table(columns), io.BytesIO()
    with writer(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as stream:
        stream.write_table(table, max_chunksize=max(1, len(table) // 2))
    return sink.getvalue()


NAME, NOON = 'é, "x"\n', datetime.datetime(2024, 1, 2, 12)
COLUMNS = {"name": [NAME, None], "ID": pa.array([1, 2], pa.int8()), "ts": [NOON, None]}
OBJECTS = ['{"name": "é, \\"x\\"\\n", "ID": 1, "ts": "2024-01-02T12:00:00Z"}', '{"id": 2, "name": null}']
BODIES = {
    "lines": ("application/x-ndjson", "\r\n\n".join(OBJECTS)),
    "array": ("application/json; charset=utf-8", f"[{', '.join(OBJECTS)}]"),
    "csv": ("text/csv", 'name,ID,ts\r\n"é, ""x""\n",1,2024-01-02 12:00\r\n,2,'),
    "arrow": (ARROW, arrow(COLUMNS)),
    "arrow file": ("application/vnd.apache.arrow.file", arrow(COLUMNS, pa.ipc.new_file)),
    "dictionary": (ARROW, arrow({**COLUMNS, "name": pa.array(COLUMNS["name"]).dictionary_encode()})),
}


@pytest.mark.parametrize("name", BODIES)
def test_every_format_gives_the_same_rows(api, name):
    kind, body = BODIES[name]
    zipped = gzip.compress(body if isinstance(body, bytes) else body.encode())
    assert api.ingest("events", body, kind=kind) == {"rows": 2, "duplicate": False}
    api.ingest("events", body, kind=None)
    api.ingest("events", zipped, kind=kind, headers={"Content-Encoding": "gzip"})
    first = {"id": 1, "name": NAME, "ts": NOON.isoformat(), "share": 100}
    assert api.rows("SELECT * FROM events") == [first, {"id": 2, "name": None, "ts": None, "share": 50}] * 3


def test_a_column_that_is_left_out_takes_its_default(api):
    api.ingest("events", [{"id": 1}, {"id": 2, "name": None}, {"id": 3, "Name": "c"}])
    api.ingest("events", "id\n4\n", kind="text/csv")
    api.ingest("events", arrow({"id": [5]}), kind=ARROW)
    assert [row["name"] for row in api.rows("SELECT name FROM events")] == ["none", None, "c", "none", "none"]


def test_options_say_how_text_is_written(api):
    api.ingest(
        "events", "1;-;1704196800", kind="text/csv", header="false", delimiter=";", null="-", timestamp_format="epoch"
    )
    api.ingest("events", "id\tname\n2\ta,b\n", kind="text/tab-separated-values")
    api.ingest("events", [{"id": 3, "extra": 1}], ignore_unknown="true")
    api.ingest("events", "extra,id\nx,4\n", kind="text/csv", ignore_unknown="true")
    api.ingest("events", arrow({"extra": [1], "id": [5]}), kind=ARROW, ignore_unknown="true")
    rows = api.rows("SELECT id, name, ts FROM events")
    assert rows[:2] == [{"id": 1, "name": None, "ts": NOON.isoformat()}, {"id": 2, "name": "a,b", "ts": None}]
    assert [row["id"] for row in rows] == [1, 2, 3, 4, 5]
    assert "delimiter" in api.ingest("events", [{"id": 1}], 400, delimeter=";")["hint"]
    api.ingest("events", [{"id": 1}], 400, delimiter=";")
    api.ingest("events", arrow({"id": [1]}), 400, kind=ARROW, null="-")
    api.ingest("events", [{"id": 1}], 400, null="${HOME}")


@pytest.mark.parametrize(
    ("kind", "body", "line", "words"),
    [
        ("json", '{"id": 1}\n\n{"id": "x"}\n{"id": "y"}', 3, "column id: 'x' is not a valid BIGINT"),
        ("json", '{"id": 1}\n{"id": 5.7}', 2, "exactly"),
        ("json", '{"id": 1}\n{"id": 2', 2, "invalid JSON"),
        ("json", '{"id": 1}\n7', 2, "expected an object"),
        ("json", '{"id": 1}\n{"id": 2, "nmae": "b"}', 2, "no column nmae"),
        ("json", '{"id": 1, "share": 2}', 1, "computed"),
        ("json", '{"id": 1}\n' * 700 + '{"name": "b"}\n' + '{"id": 1}\n' * 300, 701, "cannot be NULL"),
        ("json", '[\n{"id": 1},\n{"id": 0}\n]', 3, "division by zero"),
        ("json", b'{"id": 1}\n{"id": 2, "name": "\xff"}', 2, "UTF-8"),
        ("csv", 'id,name\n1,"a\nb"\nx,c\n', 4, "not a valid BIGINT"),
        ("csv", "id,name\n1,a\n2\n", 3, "field"),
        ("csv", 'id,name\n1,a\n2,"b\n', 3, "quote"),
    ],
    ids=itertools.count(),
)
def test_a_bad_row_is_named_and_nothing_is_written(api, kind, body, line, words):
    error = api.ingest("events", body, 422, kind={"json": "application/json", "csv": "text/csv"}[kind])
    assert error["position"]["line"] == line and f"line {line} " in error["message"] and words in error["message"]
    assert api.value(COUNT) == 0


def test_a_bad_body_is_refused(api):
    good = arrow({"id": [1, 2, 3]})
    refused = [
        ("application/json", '[{"id": 1}', "array"),
        ("text/csv", "1,a\n2,b\n", "none of the columns"),
        ("text/csv", "id,nmae\n1,a\n", "nmae"),
        (ARROW, arrow({"id": [1, None, 3]}), "row 2: column id cannot be NULL"),
        (ARROW, arrow({"id": [1, 2, 3.5]}), "row 3"),
        (ARROW, arrow({"id": [1], "nmae": ["a"]}), "nmae"),
        (ARROW, arrow({"id": [1]}, compression="zstd"), "compressed"),
        (ARROW, good[:-20], "cut short"),
        (ARROW, good + good, "second stream"),
        (ARROW, b"id\n1\n", "Arrow"),
        (ARROW, arrow({"name": pa.nulls(10**7)}), "too many rows"),
        (ARROW, arrow({"name": pa.DictionaryArray.from_arrays([0] * 9000, ["x" * 99_000])}), "would fill"),
    ]
    for kind, body, words in refused:
        assert words in api.ingest("events", body, 422, kind=kind)["message"]
    api.ingest("events", "<id>1</id>", 415, kind="application/xml")
    api.ingest("events", [{"id": 1}], 415, headers={"Content-Encoding": "br"})
    api.ingest("events", [{"id": 1}], 422, headers={"Content-Encoding": "gzip"})
    api.ingest("events", [{"id": 1}], 400, key="k" * 256)
    assert "events" in api.ingest("event", [{"id": 1}], 404)["hint"]
    assert api.ingest("events", "") == api.ingest("events", "id\n", kind="text/csv") == {"rows": 0, "duplicate": False}
    assert api.value(COUNT) == 0


def test_a_body_over_the_limit_is_refused_however_it_comes(api):
    large = b'{"id": 1}\n' * 110_000
    api.ingest("events", large, 413)
    api.ingest("events", iter([large[:600_000], large[600_000:]]), 413)
    api.ingest("events", gzip.compress(large), 413, headers={"Content-Encoding": "gzip"})
    api.post("query", 413, sql="SELECT 1 --" + "x" * len(large))
    assert api.value(COUNT) == 0


@pytest.mark.parametrize(("stream", "status"), [("events", 413), ("nothing", 404)])
def test_a_client_that_sends_all_before_it_listens_gets_the_refusal(api, stream, status):
    connection = http.client.HTTPConnection("127.0.0.1", api.server.http_port)
    connection.request("POST", f"{PREFIX}ingest/{stream}", b"x" * 30_000_000)
    assert connection.getresponse().status == status
    connection.close()


def test_a_body_that_stalls_or_breaks_off_writes_nothing(tmp_path):
    with Server(tmp_path, config='client_timeout = "1s"', sql=EVENTS) as server:
        request = f'POST {PREFIX}ingest/events HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 20\r\n\r\n{{"id": 1}}\n'
        for breaks_off in (True, False):
            with socket.create_connection(("127.0.0.1", server.http_port)) as connection:
                connection.sendall(request.encode())
                assert breaks_off or connection.recv(1000).startswith(b"HTTP/1.1 408")
        assert Api(server).value(COUNT) == 0


def test_tables_take_rows_and_views_do_not(api):
    api.rows("CREATE TABLE t (id INT PRIMARY KEY); CREATE MATERIALIZED VIEW m AS SELECT count(*) AS n FROM t")
    api.ingest("t", [{"id": 1}, {"id": 2}], key="first")
    assert api.ingest("t", [{"id": 1}, {"id": 2}], key="first")["duplicate"]
    assert "id = 2" in api.ingest("t", [{"id": 3}, {"id": 2}], 422)["message"]
    api.ingest("m", [{"n": 1}], 400)
    assert api.value("SELECT n FROM m") == 2


def test_a_key_writes_once(api):
    api.ingest("events", [{"id": 0}], 422, key="k")
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: api.ingest("events", [{"id": 1}, {"id": 2}], key="k"), range(8)))
    assert sorted(answer["duplicate"] for answer in answers) == [False] + [True] * 7
    assert {answer["rows"] for answer in answers} == {2}
    assert api.ingest("events", [{"id": 3}], 409, key="k")["code"] == "conflict"
    assert api.value(COUNT) == 2


def test_requests_that_share_a_commit_each_get_their_own_answer(api):
    def send(number):
        is_bad = number % 5 == 0
        answer = api.ingest("events", [{"id": number}] * number + [{"id": 0}] * is_bad, 422 if is_bad else 200)
        assert answer["position"]["line"] == number + 1 if is_bad else answer["rows"] == number

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(send, range(1, 201)))
    runs = [
        (key, len(list(rows)))
        for key, rows in itertools.groupby(row["id"] for row in api.rows("SELECT id FROM events"))
    ]
    assert sorted(runs) == [(number, number) for number in range(1, 201) if number % 5]


def test_a_key_expires(tmp_path):
    with Server(tmp_path, config='[limits]\nidempotency_time = "1s"', sql=EVENTS) as server:
        api = Api(server)
        api.ingest("events", [{"id": 1}], key="k")
        wait_until(lambda: not api.ingest("events", [{"id": 1}], key="k")["duplicate"], "the key expired")
        assert api.value(COUNT) == 2


def test_keys_survive_in_snapshots_and_in_the_log(tmp_path):
    with Server(tmp_path, sql=EVENTS, db=True, flags=["--snapshot-interval", "1h"]) as server:
        api = Api(server)
        api.ingest("events", [{"id": 1}], key="in a snapshot")
        api.rows("SNAPSHOT")
        api.ingest("events", [{"id": 2}], key="in the log")
        for end in (server.kill, server.stop):
            end()
            server.start()
            assert api.ingest("events", [{"id": 1}], key="in a snapshot") == {"rows": 1, "duplicate": True}
            assert api.ingest("events", [{"id": 2}], key="in the log")["duplicate"]
            api.ingest("events", [{"id": 3}], 409, key="in the log")
        assert api.value(COUNT) == 2


def test_writers_that_retry_through_kills_write_each_row_once(tmp_path):
    sql = f"{EVENTS}; CREATE MATERIALIZED VIEW total AS SELECT count(*) AS n, sum(id) AS ids FROM events"
    with Server(tmp_path, sql=sql, db=True, flags=["--snapshot-interval", "200ms"]) as server:
        written, numbers, is_over = [], itertools.count(1), False

        def send(api, number):
            try:
                return api.ingest("events", [{"id": number}] * 10, key=f"batch-{number}")
            except httpx.TransportError:
                return None

        def write():
            api = Api(server)
            while not is_over:
                number = next(numbers)
                wait_until(lambda: send(api, number), "the server was back")  # noqa: B023
                written.append(number)

        with ThreadPoolExecutor(4) as pool:
            writers = [pool.submit(write) for _ in range(4)]
            try:
                for _ in range(3):
                    goal = len(written) + 60
                    wait_until(lambda: len(written) >= goal, "more was written")  # noqa: B023
                    server.kill()
                    server.start()
            finally:
                is_over = True
            [writer.result() for writer in writers]
        assert Api(server).rows("SELECT * FROM total") == [{"n": 10 * len(written), "ids": 10 * sum(written)}]
