"""`POST window/next` and `window/ack`: leases, groups, restarts and retention."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from described import Api
from harness import wait_until
from serving import Server

EVENTS = "CREATE STREAM events (k INT, second BIGINT, ts AS to_timestamp_seconds(second), WATERMARK FOR ts AS ts)"
QUERY = "SELECT window_start, window_end, k, count(*) AS n FROM events WINDOW TUMBLING (SIZE 1 MINUTE) GROUP BY k"
KINDS = ["STREAM", "MATERIALIZED VIEW"]


@pytest.fixture(params=KINDS)
def api(tmp_path, request):
    sql = f"{EVENTS}; CREATE {request.param} w AS {QUERY}"
    with Server(tmp_path, sql=sql, db=True, flags=["--snapshot-interval", "1h"]) as server:
        yield Api(server)


@pytest.fixture
def bare(tmp_path):
    with Server(tmp_path, sql=EVENTS) as server:
        yield Api(server)


def write(api, minutes, keys=3):
    api.ingest("events", [{"k": k, "second": 60 * minute} for minute in minutes for k in range(keys)])


def lease(api, group="g", status=200, **fields):
    return api.post("window/next", status, **{"job": "w", "group": group, "timeout_ms": 60_000, **fields})


def has_none(api, group="g"):
    return lease(api, group, 204, timeout_ms=50) is None


def ack(api, window, status=200):
    return api.post("window/ack", status, job=window["job"], group=window["group"], lease=window["lease"])


def minute(window):
    return int(window["window_start"][14:16])


def test_only_closed_windows_come_each_whole(api):
    write(api, [0])
    write(api, [0])
    assert has_none(api)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(lease, api)
        write(api, [1])
        window = waiting.result()
    bounds = {"window_start": "1970-01-01T00:00:00", "window_end": "1970-01-01T00:01:00"}
    assert bounds.items() <= window.items() and window["attempt"] == 1
    assert sorted(window["rows"], key=lambda row: row["k"]) == [{**bounds, "k": k, "n": 2} for k in range(3)]
    assert has_none(api)
    assert [ack(api, window), ack(api, window)] == [{"duplicate": False}, {"duplicate": True}]


def test_a_window_of_many_batches_comes_whole(api):
    api.rows("INSERT INTO events SELECT value, 0 FROM generate_series(1, 40000)")
    write(api, [1])
    assert sorted(row["k"] for row in lease(api)["rows"]) == list(range(1, 40_001))


def test_each_window_goes_to_one_member_of_each_group(api):
    def work(group):
        taken = []
        while window := lease(api, group, (200, 204), timeout_ms=0):
            taken.append(minute(window))
            assert len(window["rows"]) == 3 and not ack(api, window)["duplicate"]
        return taken

    write(api, range(31))
    with ThreadPoolExecutor(6) as pool:
        taken = list(pool.map(work, "aaabbb"))
    for members in (taken[:3], taken[3:]):
        assert sorted(minute for member in members for minute in member) == list(range(30))


def test_an_unacknowledged_window_is_handed_out_again(api):
    write(api, [0, 1])
    first = lease(api, lease_ms=200)
    second = lease(api, lease_ms=1)
    assert (second["attempt"], second["rows"]) == (2, first["rows"])
    assert ack(api, first, 409)["code"] == "conflict"
    assert not ack(api, second)["duplicate"]
    assert has_none(api)


def test_leases_and_acknowledgements_in_any_order_survive_restarts(api):
    write(api, range(6))
    windows = [lease(api, lease_ms=600_000) for _ in range(3)]
    ack(api, windows[2])
    ack(api, windows[0])
    lease(api, lease_ms=1)
    ack(api, lease(api, "other"))
    for end in (api.server.kill, api.server.stop):
        end()
        api.server.start()
        wait_until(lambda: api.get("w/lag")["groups"][0]["waiting_windows"] == 1, "the job caught up")
        assert api.get("w/lag")["groups"] == [
            {"name": "g", "waiting_windows": 1, "leased_windows": 2},
            {"name": "other", "waiting_windows": 4, "leased_windows": 0},
        ]
    again, fresh = lease(api), lease(api)
    assert [(minute(w), w["attempt"], len(w["rows"])) for w in (again, fresh)] == [(3, 2, 3), (4, 1, 3)]
    assert has_none(api) and not ack(api, windows[1])["duplicate"]
    assert minute(lease(api, "other")) == 1


def test_a_group_may_start_at_the_latest_and_be_removed(api):
    write(api, [0, 1, 2])
    lease(api, status=204, from_="latest", timeout_ms=0)
    write(api, [3])
    window = lease(api)
    assert minute(window) == 2
    api.post("window/remove", 204, job="w", group="g")
    api.post("window/remove", 404, job="w", group="g")
    ack(api, window, 404)
    assert minute(lease(api)) == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "window",
    [
        "HOPPING (SIZE 3 MINUTES, ADVANCE BY 1 MINUTE)",
        "CUMULATING (SIZE 4 MINUTES, ADVANCE BY 1 MINUTE)",
        "SESSION (90 SECONDS)",
        "TUMBLING (SIZE 2 ROWS)",
    ],
)
def test_other_windows_give_the_final_rows(bare, kind, window):
    query = f"SELECT window_start, window_end, k, count(*) AS n FROM events WINDOW {window} GROUP BY k"
    bare.rows(f"CREATE {kind} w AS {query}")
    taken = []
    for step, second in enumerate([0, 30, 60, 61, 200, 230, 400, 410, 420, 700, 701, 702, 9000]):
        bare.ingest("events", [{"k": step % 2, "second": second}])
        while leased := lease(bare, status=(200, 204), timeout_ms=0):
            taken.append(leased)
    assert len({(w["window_start"], w["window_end"]) for w in taken}) == len(taken) > 3
    final = bare.rows(f"SELECT * FROM ({query}) WHERE window_end < '1970-01-01 01:00:00'")
    assert sorted((row for leased in taken for row in leased["rows"]), key=str) == sorted(final, key=str)


def test_a_stream_keeps_windows_past_its_retention_until_they_are_acknowledged(bare):
    bare.rows(f"CREATE STREAM w WITH (retention = '2 minutes') AS {QUERY}")
    assert has_none(bare)
    for step in range(21):
        write(bare, [step])
    for step in range(20):
        window = lease(bare)
        assert minute(window) == step
        ack(bare, window)
    assert bare.get("stats")["relations"][1]["rows"] == 9
    assert minute(lease(bare, "new")) == 17


def test_windows_lost_to_the_retention_of_a_view_are_reported_once(bare):
    bare.rows(f"CREATE MATERIALIZED VIEW w WITH (retention = '2 minutes') AS {QUERY}")
    assert has_none(bare)
    write(bare, range(11))
    assert "retention" in lease(bare, status=410)["message"]
    window = lease(bare)
    assert minute(window) > 5 and len(window["rows"]) == 3


def test_groups_and_leases_are_bounded(bare):
    bare.rows(f"CREATE STREAM w AS {QUERY}")
    write(bare, range(300), keys=1)
    windows = [lease(bare, lease_ms=600_000) for _ in range(256)]
    assert has_none(bare)
    ack(bare, windows[100])
    lease(bare)
    for group in range(99):
        lease(bare, str(group))
    assert "100 consumer groups" in lease(bare, "one more", 429)["message"]


def test_a_job_without_closing_windows_is_refused(bare):
    bare.rows(f"""CREATE STREAM plain AS SELECT k FROM events; CREATE STREAM w AS {QUERY};
        CREATE SINK out WITH (connector = 'blackhole') AS {QUERY}; CREATE STREAM loose (ts TIMESTAMP);
        CREATE MATERIALIZED VIEW open AS SELECT window_end, count(*) FROM loose WINDOW TUMBLING (SIZE 1 HOUR)""")
    for job, hint in (("plain", "WINDOW"), ("out", "CREATE STREAM"), ("open", "WATERMARK")):
        assert hint in lease(bare, status=400, job=job)["hint"]
    lease(bare, status=404, job="events")
    for fields in ({"group": ""}, {"lease_ms": 0}, {"timeout_ms": 10**9}, {"from": "0-0"}):
        lease(bare, status=400, **fields)
    bare.post("window/ack", 400, job="w", group="g", lease="x")


def test_stopping_the_server_ends_a_long_poll(api):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(lease, api, status=204, timeout_ms=300_000)
        wait_until(lambda: Api(api.server).get("w/lag")["groups"], "it waited")
        api.server.stop()
        assert waiting.result() is None


def test_windows_that_have_left_memory_come_whole(tmp_path):
    sql = f"{EVENTS}; CREATE STREAM w AS {QUERY}"
    with Server(tmp_path, sql=sql, db=True, flags=["--memory-limit", "4MB"]) as server:
        api = Api(server)
        api.rows("INSERT INTO events SELECT value % 3000, value / 3000 * 60 FROM generate_series(0, 24000); SNAPSHOT")
        for step in range(8):
            window = lease(api)
            assert minute(window) == step and sorted(row["k"] for row in window["rows"]) == list(range(3000))
            if step == 3:
                server.kill()
                server.start()


def test_a_stream_keeps_no_more_than_a_million_rows_for_a_group(bare):
    bare.rows("""CREATE STREAM w WITH (retention = '1 minute') AS
        SELECT window_start FROM events WINDOW TUMBLING (SIZE 1 MINUTE)""")
    assert has_none(bare)
    write(bare, [0])
    for step in range(10, 21):
        bare.rows(f"INSERT INTO events SELECT 0, {60 * step} FROM range(100000)")
    assert 900_000 <= bare.get("stats")["relations"][1]["rows"] <= 1_000_000
    lease(bare, status=410)
