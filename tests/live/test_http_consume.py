"""`POST consume`: following, resuming, and what a reader that is slow or gone holds."""

import socket

import pytest
from described import PREFIX, Api, take
from harness import wait_until
from serving import Server

NUMBERS = "CREATE STREAM numbers (n BIGINT)"


@pytest.fixture
def api(tmp_path):
    with Server(tmp_path, sql=NUMBERS) as server:
        yield Api(server)


def write(api, numbers):
    api.ingest("numbers", [{"n": n} for n in numbers])


def values(lines):
    return [line["row"]["n"] for line in lines]


def test_it_gives_what_is_there_and_then_follows(api):
    write(api, [1, 2])
    with api.consume(stream="numbers") as earliest, api.consume(stream="numbers", from_="latest") as latest:
        assert values(take(earliest, 2)) == [1, 2]
        write(api, [3])
        assert take(earliest, 1) == take(latest, 1)


def test_heartbeats_carry_the_position(api):
    write(api, [1])
    with api.consume(stream="numbers", heartbeat_ms=20) as lines:
        [row] = take(lines, 1)
        assert [next(lines) for _ in range(3)] == [{"heartbeat": True, "position": row["position"]}] * 3


def test_it_resumes_after_any_row_of_many_small_commits(api):
    for start in range(0, 450, 3):
        write(api, range(start, start + 3))
    position, seen = "earliest", []
    while len(seen) < 450:
        with api.consume(stream="numbers", from_=position, limit=min(37, 450 - len(seen))) as lines:
            *rows, end = list(lines)[1:]
        seen, position = seen + values(rows), end["position"]
        assert end["end"] and position == rows[-1]["position"]
    assert seen == list(range(450))


def test_it_resumes_across_kills_with_no_row_lost_or_doubled(tmp_path):
    sql = """CREATE STREAM numbers (n BIGINT, ts AS to_timestamp_seconds(n), WATERMARK FOR ts AS ts);
        CREATE STREAM windows AS SELECT n FROM numbers WINDOW TUMBLING (SIZE 100 SECONDS) GROUP BY n"""
    with Server(tmp_path, sql=sql, db=True, flags=["--snapshot-interval", "1h"]) as server:
        api, seen = Api(server), {"numbers": [], "windows": []}

        def read(stream, count):
            with api.consume(
                stream=stream, from_=seen[stream][-1]["position"] if seen[stream] else "earliest"
            ) as lines:
                seen[stream] += take(lines, count)

        write(api, [0])
        for round in range(3):
            write(api, range(1000 * round + 1, 1000 * round + 1001))
            read("numbers", 950)
            read("windows", 950)
            server.kill()
            server.start()
        read("numbers", 151)
        read("windows", 150)
        assert values(seen["numbers"]) == list(range(3001))
        assert sorted(values(seen["windows"])) == list(range(3000))


def test_a_position_that_is_no_longer_kept_is_an_error(api):
    create = "CREATE STREAM s (n BIGINT, ts AS to_timestamp_seconds(n), WATERMARK FOR ts AS ts) WITH (retention = '1m')"
    api.rows(f"{create}; INSERT INTO s VALUES (1), (2)")
    with api.consume(stream="s") as lines:
        first, second = take(lines, 2)
    api.ingest("s", [{"n": 1000}])
    assert "deleted the next 1 row" in api.post("consume", 410, stream="s", from_=first["position"])["message"]
    for start in (second["position"], "earliest"):
        with api.consume(stream="s", from_=start) as lines:
            assert values(take(lines, 1)) == [1000]
    api.post("consume", 410, stream="s", from_=second["position"] + "000")
    api.rows(f"DROP STREAM s; {create}; INSERT INTO s VALUES (1), (2), (3)")
    api.post("consume", 410, stream="s", from_=second["position"])


def test_it_follows_a_query_or_a_view(api):
    api.rows("CREATE MATERIALIZED VIEW total AS SELECT sum(n) AS n FROM numbers; INSERT INTO numbers VALUES (1)")
    query = {"sql": "SELECT n FROM numbers WHERE n > $1 EMIT FINAL", "params": [1], "heartbeat_ms": 1000}
    with api.consume(**query) as rows, api.consume(stream="total") as changes:
        assert take(changes, 1) == [{"row": {"_op": "+", "n": 1}}]
        write(api, [2])
        assert take(rows, 1) == [{"row": {"n": 2}}]
        assert [line["row"] for line in take(changes, 2)] == [{"_op": "-", "n": 1}, {"_op": "+", "n": 3}]
        assert next(rows) == {"heartbeat": True}
    with api.consume(sql="SELECT n FROM total") as lines:
        assert list(lines) == [{"heartbeat": True}, {"row": {"n": 3}}, {"end": True}]
    assert "CREATE STREAM" in api.post("consume", 400, stream="total", from_="latest")["hint"]


def test_a_wrong_request_is_refused(api):
    api.post("consume", 404, stream="nothing")
    for fields in (
        {},
        {"stream": "numbers", "sql": "SELECT 1"},
        {"stream": "numbers", "from": "7"},
        {"stream": "numbers", "heartbeat_ms": 0},
        {"sql": "DROP STREAM numbers"},
        {"sql": "SELECT 1; SELECT 2"},
    ):
        api.post("consume", 400, **fields)


def test_the_last_line_says_why_it_ended(api):
    api.rows(
        "CREATE STREAM two AS SELECT n FROM numbers LIMIT 2 EMIT FINAL; CREATE STREAM ratio AS SELECT 6 / n AS n FROM numbers"
    )
    with (
        api.consume(stream="two") as finished,
        api.consume(stream="ratio") as failed,
        api.consume(sql="SELECT 6 / n FROM numbers EMIT FINAL") as query,
        api.consume(stream="numbers") as stopped,
    ):
        write(api, [1, 2, 0])
        assert list(finished)[-1]["end"]
        assert "division by zero" in list(failed)[-1]["error"]["message"]
        assert list(query)[-1]["error"]["code"] == "bad_data"
        api.server.stop()
        assert list(stopped)[-1]["error"]["code"] == "stopping"


@pytest.mark.parametrize("fields", [{"stream": "numbers"}, {"sql": "SELECT * FROM numbers EMIT FINAL"}])
def test_dropping_the_connection_cancels_it(tmp_path, fields):
    with Server(tmp_path, config="[limits]\nrunning_queries = 1", sql=NUMBERS) as server:
        api = Api(server)
        with api.consume(**fields, heartbeat_ms=60_000):
            api.get("list", 429)
        wait_until(lambda: "jobs" in api.get("list", (200, 429)), "its place was free", timeout=50)


def test_a_reader_that_takes_nothing_holds_up_no_writer_and_is_dropped(tmp_path):
    config = 'client_timeout = "2s"\n[limits]\nrunning_queries = 2'
    with Server(tmp_path, config=config, sql="CREATE STREAM wide (text TEXT)") as server, socket.socket() as reader:
        api, body = Api(server), '{"stream": "wide"}'
        reader.connect(("127.0.0.1", server.http_port))
        head = f"POST {PREFIX}consume HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
        reader.sendall((head + body).encode())
        assert reader.recv(12) == b"HTTP/1.1 200"
        for _ in range(4):
            api.rows("INSERT INTO wide SELECT repeat('x', 10000) || value FROM generate_series(1, 500)")
        with api.consume(stream="wide", from_="latest"):
            wait_until(lambda: "jobs" in api.get("list", (200, 429)), "the reader was dropped")


def test_it_resumes_in_rows_that_have_left_memory(tmp_path):
    with Server(tmp_path, sql=NUMBERS, db=True, flags=["--memory-limit", "2MB"]) as server:
        api = Api(server)
        for start in range(0, 200_000, 50_000):
            api.rows(f"INSERT INTO numbers SELECT value FROM range({start}, {start + 50_000}); SNAPSHOT")
        with api.consume(stream="numbers", limit=0) as lines:
            epoch = next(lines)["position"].split("-")[0]
        for start in (0, 120_345, 49_990, 7, 199_900):
            with api.consume(stream="numbers", from_=f"{epoch}-{start}") as lines:
                assert values(take(lines, 100)) == list(range(start, start + 100))
            if start == 49_990:
                server.kill()
                server.start()
