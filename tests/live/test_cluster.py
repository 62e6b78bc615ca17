"""Replay on a scheduler and two executors, each a process of its own. One process gives the expected answers."""

import json
import os
import random
import re
import signal
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import Tailrace, free_port

STREAM = "CREATE STREAM s (WATERMARK FOR ts AS ts - INTERVAL '20 seconds') WITH (path = 'in/');"
TUMBLING = "SELECT k, window_start, count(*) AS n, sum(v) AS total FROM s WINDOW TUMBLING (SIZE 1 MINUTE) GROUP BY k"
CHAINED = """SELECT id, running_sum, row_number FROM s
    CALL running_sum(v) OVER (PARTITION BY k ORDER BY ts) CALL counter() OVER (PARTITION BY v % 3)"""
JOIN = "SELECT a.id, b.id AS other FROM s a LEFT JOIN s b WITHIN 5 SECONDS ON a.k = b.k AND a.id <> b.id"
SESSIONS = "SELECT k, window_start, array_agg(id ORDER BY v) AS ids FROM s WINDOW SESSION (8 SECONDS) GROUP BY k"
# Several splits and tasks, and many packets between them.
SMALL = ("--threads", "3", "--step-rows", "50")


class Cluster:
    """Its processes run from another folder than any client."""

    def __init__(self, binary, folder):
        folder.mkdir()
        self.runner, port = Tailrace(binary, folder), free_port()
        self.address, self.folders = f"127.0.0.1:{port}", {}
        self.flags = ("--cluster", f"df://{self.address}")
        self.scheduler = self.runner.start("cluster", "scheduler", "--listen", self.address)
        self.scheduler.wait_for_log("listens")

    def add_executor(self, *flags, env=None):
        folder = self.runner.folder / str(len(self.folders))
        folder.mkdir()
        arguments = ("cluster", "executor", "--scheduler", self.address, "--threads", "1", *flags)
        executor = self.runner.start(*arguments, env={"TMPDIR": str(folder), **(env or {})})
        executor.wait_for_log("listens")
        self.folders[executor] = folder
        return executor

    def holding(self, pattern):
        """An executor that has such a file."""
        for executor, folder in self.folders.items():
            try:
                if any(folder.rglob(pattern)):
                    return executor
            except FileNotFoundError:
                continue
        return None


@pytest.fixture
def bare(tailrace):
    """A scheduler without executors."""
    cluster = Cluster(tailrace.binary, tailrace.folder / "_cluster")
    yield cluster
    cluster.runner.end_all()


@pytest.fixture
def cluster(bare):
    bare.add_executor()
    bare.add_executor()
    return bare


def write_events(folder, files, rows=600):
    """A row a second, up to 40 seconds out of order, so that some are late. A few have no time."""
    (folder / "in").mkdir(exist_ok=True)
    for file in files:
        chance, ids = random.Random(file), range(file * rows, (file + 1) * rows)
        times = [
            datetime(2025, 1, 1, tzinfo=UTC) + timedelta(seconds=id - int(40 * chance.random() ** 4)) for id in ids
        ]
        columns = {
            "id": ids,
            "k": [f"the key with number {chance.randrange(7)}" for _ in ids],
            "v": [chance.randrange(10) for _ in ids],
            "ts": [None if chance.random() < 0.01 else time for time in times],
        }
        pq.write_table(pa.table(columns), folder / "in" / f"part-{file}.parquet", row_group_size=rows // 6)


def replay(tailrace, sql, *flags):
    done = tailrace.run("replay", "-c", sql, "--format", "json", *flags)
    return done.stdout.splitlines(), done.stderr


def assert_same(tailrace, cluster, sql, *flags, ordered=False):
    """Compares rows and warnings with those of one process, and returns the warnings."""
    (rows, warnings), (expected, warned) = (replay(tailrace, sql, *flags, *more) for more in (cluster.flags, ()))
    assert expected and (rows == expected if ordered else sorted(rows) == sorted(expected)), sql
    assert warnings == warned
    return warnings


def published(folder):
    assert not (folder / "_staging").exists()
    return sorted(json.dumps(json.loads(line)) for file in folder.rglob("*.json") for line in file.open())


def sink(name, query):
    return f"CREATE SINK {name} WITH (path = '{name}/', format = 'json') AS {query};"


@pytest.mark.parametrize("files", [1, 5])
def test_watermarks_late_rows_and_order_are_those_of_one_process(tailrace, cluster, files):
    write_events(tailrace.folder, range(files))
    assert_same(tailrace, cluster, f"{STREAM} SELECT id, _watermark, _file FROM s", *SMALL, ordered=True)
    assert "late rows" in assert_same(tailrace, cluster, f"{STREAM} {CHAINED}", *SMALL, ordered=True)
    assert_same(tailrace, cluster, f"{STREAM} {JOIN} EMIT FINAL; {SESSIONS}", *SMALL)


def test_partitions_ranges_and_bad_rows(tailrace, cluster):
    for folder in "ab":
        (tailrace.folder / folder).mkdir()
        for file in range(3):
            lines = [f"{folder},{file * 50 + t * 7 % 60}" if t != 9 else "x,bad" for t in range(50)]
            (tailrace.folder / folder / f"{file}.csv").write_text("\n".join(["k,t", *lines, ""]))
    sql = """CREATE STREAM s (k TEXT, t BIGINT, ts AS to_timestamp_seconds(t), WATERMARK FOR ts AS ts)
        WITH (path = '[ab]/*.csv', partitions = 'folder', on_error = 'skip', rejects = 'rejects.json');
        SELECT k, window_start, count(*) FROM s WINDOW TUMBLING (SIZE 10 SECONDS) GROUP BY k"""
    rows, warnings = replay(tailrace, sql, "--threads", "6", *cluster.flags)
    assert len((tailrace.folder / "rejects.json").read_text().splitlines()) == 6
    assert "skipped 6 bad rows" in warnings and sorted(rows) == sorted(replay(tailrace, sql)[0])
    assert_same(tailrace, cluster, sql, "--threads", "6", "--keep-late", "--to", "1970-01-01 00:01")
    failing = sql.replace(", on_error = 'skip', rejects = 'rejects.json'", "")
    assert re.search(r"line 11 of [ab]/\d.csv, column t", tailrace.error(failing, *cluster.flags))


def test_tables_of_the_client_are_sent_along(tailrace, cluster):
    write_events(tailrace.folder, range(3))
    sql = f"""{STREAM} CREATE TABLE names (v BIGINT PRIMARY KEY, name TEXT);
        INSERT INTO names VALUES (1, 'one'), (2, 'two'), (3, 'three'); DELETE FROM names WHERE v = 3;
        CREATE MATERIALIZED VIEW m AS SELECT name, count(*) AS n FROM s JOIN names USING (v) GROUP BY name;
        SELECT * FROM m ORDER BY name;
        SELECT name, id FROM s JOIN names USING (v) WHERE now() > ts ORDER BY name DESC;
        SELECT count(DISTINCT now) FROM (SELECT now() AS now FROM s);"""
    assert_same(tailrace, cluster, sql, *SMALL, ordered=True)


def test_explain_says_where_each_part_runs(tailrace, cluster):
    write_events(tailrace.folder, range(3))

    def explain(statement):
        rows = tailrace.rows(f"{STREAM} EXPLAIN {statement}", *cluster.flags, *SMALL)
        return "\n".join(row["plan"] for row in rows)

    assert "one task" not in explain(TUMBLING) + explain(CHAINED)
    assert "in one task: WindowAggregate, which has no key" in explain(
        "SELECT count(*) FROM s WINDOW TUMBLING (SIZE 1 HOUR)"
    )
    assert "not on the cluster: it reads no files" in explain("SELECT 1")
    assert re.search(r"shuffles by k \[rows out 1800, sent .* bytes a row", explain(f"ANALYZE {TUMBLING}"))


def test_sinks_are_written_by_the_executors_and_published_once(tailrace, cluster):
    write_events(tailrace.folder, range(4))
    copy = "COPY (SELECT * FROM s) TO '{}/' (format 'json', partition_by 'v');"
    replay(tailrace, STREAM + sink("here", TUMBLING) + copy.format("copied_here"))
    replay(tailrace, STREAM + copy.format("copied"), *cluster.flags, *SMALL)
    for _ in range(2):
        assert (
            "not on the cluster"
            not in replay(tailrace, STREAM + sink("out", TUMBLING), "--db", "db", *cluster.flags, *SMALL)[1]
        )
    assert published(tailrace.folder / "out") == published(tailrace.folder / "here") != []
    assert published(tailrace.folder / "copied") == published(tailrace.folder / "copied_here") != []
    assert len(list((tailrace.folder / "out").iterdir())) > 1


def test_a_backfill_hands_over_to_one_machine(tailrace, cluster):
    (tailrace.folder / "names.csv").write_text("v,name\n1,one\n2,two\n2,deux\n")
    lookup = "SELECT id, name FROM s JOIN names USING (v)"
    queries = {"tumbling": TUMBLING, "chained": CHAINED, "joined": JOIN, "sessions": SESSIONS, "lookup": lookup}

    def script(prefix):
        sinks = "".join(sink(prefix + name, query) for name, query in queries.items())
        return f"{STREAM} CREATE TABLE names WITH (path = 'names.csv'); {sinks}"

    write_events(tailrace.folder, range(2))
    backfill = tailrace.run(
        "run", "-c", script(""), "--until-caught-up", "--db", "db", *cluster.flags, "--threads", "5"
    )
    assert "not on the cluster" not in backfill.stderr
    tailrace.run("run", "-c", script("early_"), "--until-caught-up")
    for name in queries:
        assert published(tailrace.folder / name) == published(tailrace.folder / f"early_{name}") != [], name
    cluster.scheduler.kill()
    for file in (2, 3):
        write_events(tailrace.folder, [file])
        tailrace.run("run", "--until-caught-up", "--db", "db")
    tailrace.run("state", "verify", "--db", "db")
    tailrace.run("run", "-c", script("whole_"), "--until-caught-up")
    for name in queries:
        assert published(tailrace.folder / name) == published(tailrace.folder / f"whole_{name}"), name


@pytest.mark.parametrize("moment", ["shuffling", "writing"])
def test_a_killed_executor_costs_no_rows(tailrace, cluster, moment):
    write_events(tailrace.folder, range(8), rows=3000)
    client = tailrace.start("replay", "-c", STREAM + sink("out", CHAINED), *cluster.flags, "--threads", "8")
    if moment == "writing":
        client.wait_until(lambda: any((tailrace.folder / "out").rglob("*.staged")), "a file was staged")
    victim = client.wait_until(lambda: cluster.holding("*.index"), "rows were shuffled")
    victim.kill()
    assert client.running
    assert client.wait() == 0, client.stderr
    replay(tailrace, STREAM + sink("here", CHAINED))
    assert published(tailrace.folder / "out") == published(tailrace.folder / "here")


def test_an_interrupted_backfill_leaves_nothing(tailrace, bare):
    write_events(tailrace.folder, range(2))
    arguments = ("run", "-c", STREAM + sink("out", TUMBLING), "--until-caught-up", "--db", "db", *bare.flags)
    client = tailrace.start(*arguments)
    client.wait_for_log("has no executor")
    assert client.stop(signal.SIGINT) == 0
    assert published(tailrace.folder / "out") == []
    executor = bare.add_executor("--memory-limit", "8MB")
    assert "not on the cluster" not in tailrace.run(*arguments).stderr
    assert published(tailrace.folder / "out") != []
    assert (executor.stop(), bare.scheduler.stop()) == (0, 0)
    assert not any(bare.folders[executor].iterdir())


def test_variables_are_read_where_they_are_used(tailrace, bare):
    write_events(tailrace.folder, [0])
    bare.add_executor()
    error = tailrace.error("SELECT id FROM '${FOLDER}/'", *bare.flags, env={"FOLDER": "in"})
    assert "FOLDER is not set" in error


def test_an_unreachable_scheduler(tailrace):
    address = f"127.0.0.1:{free_port()}"
    expected = f"cannot reach the scheduler at {address}"
    assert expected in tailrace.error("SELECT 1", "--cluster", f"df://{address}")
    assert expected in tailrace.run("cluster", "executor", "--scheduler", address, status=1).stderr


def test_an_executor_of_another_version_or_without_an_operator(tailrace, bare):
    write_events(tailrace.folder, [0])
    version = tailrace.run("--version").stdout.split()[-1]
    other = re.sub(r"\d", "9", version)
    query = f"{STREAM} SELECT * FROM s CALL running_percentile(v, 0.5)"
    changes = [
        (f"Tailrace {version}", f"Tailrace {other}", f"is Tailrace {other}, but the client is Tailrace {version}"),
        ("running_percentile", "something_else_now", "cannot plan the query: .*running_percentile"),
    ]
    for old, new, expected in changes:
        # A copy of the binary in which one text differs stands for another build.
        bare.runner.binary = copy = tailrace.folder / "_other"
        copy.write_bytes(tailrace.binary.read_bytes().replace(old.encode(), new.encode()))
        copy.chmod(0o755)
        executor = bare.add_executor()
        assert re.search(rf"the executor at 127\.0\.0\.1:\d+ {expected}", tailrace.error(query, *bare.flags))
        executor.stop()
        copy.unlink()


def test_what_a_killed_executor_leaves_goes_with_a_later_one(bare):
    killed = bare.add_executor()
    folder = bare.folders[killed]
    killed.kill()
    left = set(folder.iterdir())
    assert len(left) == 2
    for path in left:
        os.utime(path, (0, 0))
    bare.add_executor(env={"TMPDIR": str(folder)})
    assert not left & set(folder.iterdir())
