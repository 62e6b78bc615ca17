"""Runs another engine in a process of its own: a JSON request on each line of input, and a reply on each of output.

A request has `tables`, a `query`, and perhaps an `answer`, the Parquet file to write. Without one the query is timed.
"""

import json
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Flink takes statements, and the others a path for each name.
Tables = dict[str, str]
Figures = list[float]


def peak_megabytes(process: Path) -> float:
    lines = (process / "status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def timed(action: Callable[[], object]) -> Figures:
    wall, cpu = time.perf_counter(), time.process_time()
    action()
    return [time.perf_counter() - wall, time.process_time() - cpu, peak_megabytes(Path("/proc/self"))]


def run_duckdb(tables: Tables, query: str, answer: str | None) -> Figures:
    import duckdb

    with duckdb.connect(config={"preserve_insertion_order": False}) as db:
        db.sql("SET enable_progress_bar = false")
        for name, path in tables.items():
            (db.read_csv if path.endswith(".csv") else db.read_parquet)(path).create_view(name)
        if answer:
            return timed(lambda: db.sql(query).write_parquet(answer))
        # This computes every column, and keeps no row.
        return timed(lambda: db.sql(f"EXPLAIN ANALYZE {query}").fetchall())


def run_datafusion(tables: Tables, query: str, answer: str | None) -> Figures:
    import datafusion

    context = datafusion.SessionContext()
    for name, path in tables.items():
        context.register_parquet(name, path)
    if answer:
        return timed(lambda: context.sql(query).write_parquet(answer))
    return timed(lambda: context.sql(f"EXPLAIN ANALYZE {query}").collect())


def run_polars(tables: Tables, query: str, answer: str | None) -> Figures:
    """`query` names a function, and after a colon one of Polars' engines."""
    import polars

    from comparison import frames

    function, engine = query.split(":")
    frame = getattr(frames, function)(**{name: polars.scan_parquet(path) for name, path in tables.items()})
    if answer:
        return timed(lambda: frame.collect(engine=engine).write_parquet(answer))
    return timed(lambda: frame.collect(engine=engine))


def flink_session(tables: Tables, checkpoints: str) -> Any:
    from pyflink.table import EnvironmentSettings, TableEnvironment

    session = TableEnvironment.create(EnvironmentSettings.in_streaming_mode())
    addresses = [
        "rest.address",
        "rest.bind-address",
        "jobmanager.bind-host",
        "taskmanager.host",
        "taskmanager.bind-host",
    ]
    settings = dict.fromkeys(addresses, "127.0.0.1") | {
        "parallelism.default": len(os.sched_getaffinity(0)),
        "pipeline.object-reuse": True,
        "state.backend.type": "hashmap",
        "table.exec.mini-batch.enabled": True,
        "table.exec.mini-batch.size": 50_000,
        "table.exec.mini-batch.allow-latency": "2s",
        "execution.checkpointing.dir": Path(checkpoints).as_uri(),
        "execution.checkpointing.interval": "5s",
        # Otherwise a job that is done waits for its next checkpoint.
        "execution.checkpointing.checkpoints-after-tasks-finish": False,
        "restart-strategy.type": "none",
    }
    for key, value in settings.items():
        session.get_config().set(key, str(value).lower() if isinstance(value, bool) else str(value))
    for statement in tables.values():
        session.execute_sql(statement)
    return session


def write_changes(table: Any, answer: str) -> None:
    """Writes the rows that remain of a Flink table's changes, as text."""
    import pyarrow
    import pyarrow.parquet
    from pyflink.table import TableDescriptor

    counts = Counter[tuple[object, ...]]()
    with tempfile.TemporaryDirectory() as folder:
        # Collecting them instead would take many calls to the JVM for each row.
        sink = TableDescriptor.for_connector("filesystem").option("path", Path(folder).as_uri())
        table.execute_insert(sink.format("debezium-json").build()).wait()
        for line in (line for file in Path(folder).iterdir() for line in file.read_bytes().splitlines()):
            change = json.loads(line, parse_float=str, parse_int=str)
            counts[tuple((change["after"] or change["before"]).values())] += 1 if change["after"] else -1
    names, rows = table.get_resolved_schema().get_column_names(), list(counts.elements())
    columns = {name: [row[index] for row in rows] for index, name in enumerate(names)}
    pyarrow.parquet.write_table(pyarrow.table(columns), answer)


def run_flink(tables: Tables, query: str, answer: str | None) -> Figures:
    """The job's own time, and the CPU time and peak memory of the JVM."""
    from pyflink.java_gateway import get_gateway
    from pyflink.table import TableDescriptor

    jvm = Path(get_gateway().jvm.java.io.File("/proc/self").getCanonicalPath())

    def cpu_seconds() -> float:
        user, system = (jvm / "stat").read_text().rsplit(")", 1)[1].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    with tempfile.TemporaryDirectory() as checkpoints:
        table, before = flink_session(tables, checkpoints).sql_query(query), cpu_seconds()
        if answer:
            return timed(lambda: write_changes(table, answer))
        job = table.execute_insert(TableDescriptor.for_connector("blackhole").build()).get_job_client()
        seconds = job.get_job_execution_result().result().get_net_runtime() / 1000
        return [seconds, cpu_seconds() - before, peak_megabytes(jvm)]


def main() -> None:
    engines = {"DuckDB": run_duckdb, "DataFusion": run_datafusion, "Polars": run_polars, "Flink": run_flink}
    # Whatever an engine prints must not be taken for a reply.
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        for request in sys.stdin:
            print(json.dumps(engines[sys.argv[1]](**json.loads(request))), file=replies, flush=True)


if __name__ == "__main__":
    main()
