"""What a server stores in format version 1, beyond operators' state, must go on in every later build.

`fixtures/format-1` was left by a server that was killed while PostgreSQL and Kafka were away. Half of what it had
acknowledged is in a snapshot, and half only in the log. `given.json` has a position and a lease that it gave out.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from described import Api, take
from harness import Postgres, free_port, wait_for, wait_until
from kafka_cluster import kafka_fixture  # noqa: F401
from serving import Server, token_of, tokens

FIXTURE = Path(__file__).parent / "fixtures/format-1"
CONFIG = """
[tenants.shop]
read_paths = ["in"]
hosts = ["127.0.0.1"]
secrets = { PG = "${PG}", FROM = "${FROM}", TO = "${TO}" }
limits = { idempotency_time = "10000 days" }
""" + tokens(ann=("admin", "shop"))
POSTGRES = f"connector = 'postgres', url = '${{PG}}', password = '{Postgres.password}'"
SCRIPT = f"""
CREATE STREAM events (n BIGINT, ts AS to_timestamp_seconds(60 * n), WATERMARK FOR ts AS ts);
CREATE STREAM minutes AS SELECT window_start, sum(n) AS n FROM events WINDOW TUMBLING (SIZE 1 MINUTE);
CREATE SINK to_postgres WITH ({POSTGRES}, table = 'out') AS SELECT n FROM events;
CREATE SINK to_kafka WITH (connector = 'kafka', brokers = '${{TO}}', topic = 'out') AS SELECT n FROM events;
CREATE TABLE names (n BIGINT, name TEXT) WITH ({POSTGRES}, table = 'names');
CREATE MATERIALIZED VIEW named AS SELECT name FROM events JOIN names USING (n);
CREATE STREAM topic (n BIGINT) WITH (connector = 'kafka', brokers = '${{FROM}}', topic = 'in');
CREATE MATERIALIZED VIEW from_kafka AS SELECT count(*) AS n FROM topic;
CREATE STREAM files WITH (path = 'in/');
CREATE MATERIALIZED VIEW from_files AS SELECT sum(price) AS total, max(day) AS last FROM files;
CREATE MATERIALIZED VIEW paused AS SELECT count(*) AS n FROM events;
PAUSE JOB paused;
"""


def serve(folder, pg_port, database, source, sink):
    url = f"host=127.0.0.1 port={pg_port} user={Postgres.user} dbname={database}"
    flags = ["--snapshot-interval", "1h"]
    return Server(folder, CONFIG, db=True, flags=flags, env={"PG": url, "FROM": source, "TO": sink})


def lease(api, group):
    return api.post("window/next", job="minutes", group=group)


def test_format_version_1_opens_and_goes_on(tmp_path, postgres, kafka):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "in/later.csv").write_text("price,day\n0.25,2024-02-01\n")
    postgres.sql("CREATE TABLE names AS SELECT n::BIGINT, 'name ' || n AS name FROM generate_series(1, 4) n")
    given = json.loads((FIXTURE / "given.json").read_text())
    kafka.create("in")
    kafka.create("out")
    with serve(tmp_path, postgres.port, postgres.database, kafka.brokers, kafka.brokers) as server:
        api = Api(server, token_of("ann"))
        assert [api.ingest("events", [{"n": n}], key=str(n))["duplicate"] for n in (1, 3, 4)] == [True, True, False]
        with api.consume(stream="events", from_=given["position"]) as lines:
            assert [line["row"]["n"] for line in take(lines, 3)] == [2, 3, 4]
        assert [lease(api, group)["rows"][0]["n"] for group in ("in_snapshot", "in_log")] == [2, 3]
        assert not api.post("window/ack", job="minutes", group="unacknowledged", lease=given["lease"])["duplicate"]

        assert api.get("paused/status")["status"] == "paused"
        assert api.value("RESUME JOB paused; SNAPSHOT; SELECT n FROM paused") == 4
        wait_for(lambda: postgres.rows("SELECT n FROM out ORDER BY n"), [(1,), (2,), (3,), (4,)])
        wait_for(lambda: [json.loads(value)["n"] for _, value in kafka.messages("out")], [1, 2, 3, 4])
        wait_for(lambda: api.value("SELECT count(name) FROM named"), 4)
        wait_for(lambda: api.rows("SELECT * FROM from_files"), [{"total": 60.25, "last": "2024-02-01"}])
        # Its position has the id of the topic that it read, which went with that cluster.
        error = wait_until(lambda: api.get("from_kafka/status")["error"])
        assert "not the topic that was read before" in error["message"]

        server.stop()
        server.config = CONFIG.replace('read_paths = ["in"]', "")
        server.start()
        assert "may read" in wait_until(lambda: api.get("from_files/status")["error"])["message"]


@pytest.mark.skipif("TAILRACE_MAKE_FIXTURE" not in os.environ, reason="rewrites the fixture")
def test_make_fixture(tmp_path, kafka):
    (tmp_path / "in").mkdir()
    # So many files that their positions are saved compressed.
    for day in range(40):
        (tmp_path / f"in/{day}.csv").write_text(f"price,day\n1.5,2024-01-{1 + day % 28:02}\n")
    kafka.create("in")
    kafka.send("in", [{"n": 1}])
    with serve(tmp_path, free_port(), "none", kafka.brokers, f"127.0.0.1:{free_port()}") as server:
        api = Api(server, token_of("ann"))

        def acknowledge(group):
            api.post("window/ack", job="minutes", group=group, lease=lease(api, group)["lease"])

        api.post("query", sql=SCRIPT)
        wait_for(lambda: api.rows("SELECT n, total FROM from_kafka, from_files"), [{"n": 1, "total": 60}])
        for n in (1, 2):
            api.ingest("events", [{"n": n}], key=str(n))
        acknowledge("in_snapshot")
        given = {"lease": lease(api, "unacknowledged")["lease"]}
        api.post("query", sql="SNAPSHOT")
        api.ingest("events", [{"n": 3}], key="3")
        acknowledge("in_log")
        acknowledge("in_log")
        with api.consume(stream="events") as lines:
            given["position"] = take(lines, 1)[0]["position"]

    newest = max((tmp_path / "db/manifests").glob("*.json"))
    tables = json.loads(newest.read_text())["snapshot"]["tables"]
    kept = [tmp_path / "db" / file["path"] for table in tables for file in table["files"] + table["removed"]]
    # A file that has been read may be deleted.
    kept += [newest, tmp_path / "in/0.csv", *(tmp_path / "db").glob("outbox/*/*")]
    kept += [*(tmp_path / "db").glob("log/*"), *(tmp_path / "db").glob("secrets/*")]
    shutil.rmtree(FIXTURE, ignore_errors=True)
    for path in kept:
        copy = FIXTURE / path.relative_to(tmp_path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    (FIXTURE / "given.json").write_text(json.dumps(given))
