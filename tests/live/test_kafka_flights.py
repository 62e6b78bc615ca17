"""A year of flights through Kafka into PostgreSQL, and from a backfill on into Kafka, against a replay.

$TAILRACE_FLIGHTS names the Parquet file; by default it is the sample in examples/data.
"""

import json
import os
from collections import Counter
from pathlib import Path

import duckdb
import pytest
from harness import wait_for
from kafka_cluster import kafka_fixture  # noqa: F401

FLIGHTS = os.environ.get("TAILRACE_FLIGHTS") or Path(__file__).parents[2] / "examples/data/flights.parquet"
FAST = ("--db", "db", "--snapshot-interval", "200ms")
COLUMNS = """id INT, carrier TEXT, origin TEXT, departed TIMESTAMP, dep_delay INT, distance INT,
    WATERMARK FOR departed AS departed - INTERVAL '3 hours'"""
HOURLY = """SELECT origin, to_unixtime(window_start) AS hour, count(*) AS n, sum(distance) AS miles, max(dep_delay) AS worst
    FROM flights WINDOW TUMBLING (SIZE 1 HOUR) GROUP BY origin"""
RUNS = """SELECT carrier, to_unixtime(window_start) AS began, count(*) AS n
    FROM flights WINDOW SESSION (20 MINUTES) GROUP BY carrier"""
CARRIERS = "SELECT carrier, count(*) AS n, sum(dep_delay) AS delay FROM flights GROUP BY carrier"
# It moves a partition's watermark past all flights. Its own windows stay open.
LAST = {"id": -1, "carrier": "end", "origin": "end", "departed": "2030-01-01T00:00:00"}


@pytest.fixture(scope="module")
def flights():
    """In the file's order, in which many are late."""
    query = f"""SELECT id, carrier, origin, strftime(departed AT TIME ZONE 'UTC', '%Y-%m-%dT%H:%M:%S') AS departed,
        dep_delay, distance FROM '{FLIGHTS}'"""
    found = duckdb.sql(query)
    return [dict(zip(found.columns, row)) for row in found.fetchall()]


class Feeder:
    """Writes flights to three partitions by airport, and knows where each ends."""

    def __init__(self, kafka):
        self.kafka, self.ends = kafka, [0, 0, 0]
        kafka.create("flights", 3)

    def send(self, flights, partitions=(0, 1, 2)):
        for partition in partitions:
            origin = ("EWR", "JFK", "LGA")[partition]
            own = [flight for flight in flights if flight["origin"] in (origin, "end")]
            self.kafka.send("flights", own, partition)
            self.ends[partition] += len(own)

    def committed(self, group):
        return self.kafka.committed(group, "flights", 3)


def counted(rows):
    return Counter(tuple(row.values() if isinstance(row, dict) else row) for row in rows)


def closed(rows):
    return [row for row in rows if "end" not in row.values()]


def test_postgres_holds_what_a_replay_gives_after_kills_and_outages(tailrace, kafka, postgres, flights):
    feeder, env = Feeder(kafka), {"PG": postgres.url}
    stream = f"CREATE STREAM flights ({COLUMNS}) WITH ({kafka.options('flights')}, group = 'g');"
    into = "connector = 'postgres', url = '${PG}'"
    jobs = f"""{stream}
        CREATE SINK hourly WITH ({into}, table = 'hourly', mode = 'append') AS {HOURLY};
        CREATE SINK runs WITH ({into}, table = 'runs', mode = 'append') AS {RUNS};
        CREATE SINK carriers WITH ({into}, table = 'carriers', mode = 'upsert', key = 'carrier') AS {CARRIERS};"""
    size = len(flights) // 6 + 1
    parts = iter([flights[start : start + size] for start in range(0, len(flights), size)])

    def start(*flags):
        job = tailrace.start("run", "-c", jobs, *FAST, *flags, env=env)
        job.wait_for_log("following topic")
        return job

    def feed_until_under_way(job):
        before = sum(feeder.ends)
        feeder.send(next(parts))
        job.wait_until(lambda: sum(feeder.committed("g")) > before, "a snapshot held new flights")

    for flags in (["--step-rows", "500"], ["--threads", "1"]):
        job = start(*flags)
        feed_until_under_way(job)
        job.kill()

    # One broker goes while the other partitions run on, and then all go.
    job, part = start("--step-rows", "3000"), next(parts)
    feeder.send(part, partitions=[0])
    kafka.down(1)
    feeder.send(part, partitions=[1, 2])
    job.wait_for_log("will keep trying")
    kafka.down()
    kafka.up()
    job.wait_for_log("can read topic flights again")
    feed_until_under_way(job)

    # It is killed in an outage, and starts again in it.
    feeder.send(next(parts))
    kafka.down()
    job.kill()
    job = tailrace.start("run", "-c", jobs, *FAST, env=env)
    job.wait_for_log("will keep trying")
    kafka.up()
    feeder.send([*next(parts), LAST])

    for table, query in {"hourly": HOURLY, "runs": RUNS, "carriers": CARRIERS}.items():
        done = tailrace.run("replay", "-c", stream + query, "--format", "json")
        rows = [json.loads(line) for line in done.stdout.splitlines()]
        assert "late" in done.stderr or table == "carriers"
        expected = counted(rows if table == "carriers" else closed(rows))
        wait_for(lambda table=table: counted(postgres.rows(f"SELECT * FROM {table}")), expected)
    assert postgres.sql("SELECT sum(n) FROM carriers") == [(len(flights) + 3,)]
    assert job.stop() == 0
    assert feeder.committed("g") == feeder.ends


def test_a_backfill_hands_over_with_state_intact_and_no_row_twice(tailrace, kafka, flights, tmp_path):
    flown = sorted((flight for flight in flights[:30_000] if flight["departed"]), key=lambda flight: flight["departed"])
    cutover, third = flown[len(flown) // 2]["departed"], len(flown) // 3
    # The archive and the topic both have the middle third.
    (tmp_path / "all.json").write_text("".join(json.dumps(flight) + "\n" for flight in flown))
    duckdb.sql(f"COPY (FROM '{tmp_path}/all.json' LIMIT {2 * third}) TO '{tmp_path}/history.parquet'")
    feeder = Feeder(kafka)
    feeder.send([*flown[third:], LAST])
    backfill = f"{kafka.options('flights')}, group = 'g', backfill = 'history.parquet', cutover = '{cutover}'"
    stream = f"CREATE STREAM flights ({COLUMNS}) WITH ({backfill});"
    expected = counted(tailrace.rows(f"CREATE STREAM flights ({COLUMNS}) WITH (path = 'all.json'); {RUNS}"))
    assert counted(closed(tailrace.rows(stream + RUNS))) == expected

    command = ("run", "-c", f"{stream} CREATE SINK runs WITH (path = 'out/', format = 'json') AS {RUNS}", *FAST)

    def written():
        return [json.loads(line) for file in tmp_path.glob("out/*.json") for line in file.read_text().splitlines()]

    # Windows close during the backfill, which needs no broker.
    kafka.down()
    job = tailrace.start(*command, "--step-rows", "10")
    job.wait_until(written, "the history closed windows")
    job.kill()
    job = tailrace.start(*command)
    job.wait_for_log("will keep trying")
    job.kill()
    kafka.up()
    job = tailrace.start(*command, "--step-rows", "10")
    job.wait_until(lambda: sum(feeder.committed("g")) > 0, "the topic was reached")
    job.kill()
    (tmp_path / "history.parquet").unlink()
    tailrace.start(*command)
    wait_for(lambda: counted(written()), expected)
