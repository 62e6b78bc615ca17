"""Nexmark, beside DuckDB and Flink. Its queries, tables and generator are those of the folder `--nexmark`."""

import importlib
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
from harness import Measured, quoted

from comparison.contest import Contest, Job, Peer, peer
from comparison.report import Measuring, Part, Row

STREAMS = ("person", "auction", "bid")
# Flink's changes are added up in Python, row by row.
CHECKED_EVENTS = 10_000
# The queries that have state, all of which the watermark frees.
BOUNDED = ("q5", "q7", "q8", "q11")


def workload(contest: Contest) -> Any:
    sys.path.append(str(contest.nexmark))
    return importlib.import_module("workload")


def queries(contest: Contest) -> dict[str, Any]:
    return {query.name: query for query in workload(contest).queries([])}


@contextmanager
def making(folder: Path) -> Iterator[Path]:
    """A folder that gets its name only when it is complete."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        Path(scratch, "data").mkdir()
        yield Path(scratch, "data")
        Path(scratch, "data").rename(folder)


def data(contest: Contest, events: int | None = None) -> Path:
    """All events, or the first so many."""
    whole = contest.folder / f"nexmark-{contest.nexmark_events}"
    folder = whole if events is None or events >= contest.nexmark_events else contest.folder / f"nexmark-{events}"
    if not whole.exists():
        with making(whole) as new:
            workload(contest).generate(new, contest.nexmark_events)
    if not folder.exists():
        with making(folder) as new, duckdb.connect() as db:
            db.sql("SET enable_progress_bar = false")
            for table in STREAMS:
                source = quoted(whole / f"{table}.parquet")
                rows = f"FROM {source} LIMIT (SELECT count(*) * {events} // {contest.nexmark_events} FROM {source})"
                db.sql(f"COPY ({rows}) TO {quoted(new / f'{table}.parquet')}")
                csv = db.read_parquet(str(new / f"{table}.parquet"))
                csv.write_csv(str(new / f"{table}.csv"), header=False, timestamp_format="%Y-%m-%d %H:%M:%S.%g")
            (new / "labels.parquet").write_bytes((whole / "labels.parquet").read_bytes())
    return folder


def job(contest: Contest, query: Any, folder: Path, extension: str = "parquet") -> Job:
    ending = "EMIT FINAL" if query.final else "EMIT CHANGES"
    return Job(workload(contest).tailrace_setup(folder, extension), query.sql, ending)


def from_parquet(contest: Contest) -> Measuring:
    folder = data(contest)
    tables = {path.stem: path for path in folder.glob("*.parquet")}
    title = f"Nexmark from Parquet, {contest.nexmark_events:,} events"
    return Part(title, "Tailrace's time over DuckDB's", target=2, mean_target=0.8), (
        contest.against(name, job(contest, query, folder), tables, [("DuckDB", query.duckdb)])
        for name, query in contest.chosen(queries(contest))
    )


def beside_flink(contest: Contest, flink: Peer, query: Any) -> Row:
    def tables(folder: Path) -> dict[str, str]:
        return dict(zip(STREAMS, workload(contest).flink_setup(folder)))

    def ours() -> Measured:
        with tempfile.TemporaryDirectory(dir=contest.folder) as db:
            return contest.run(from_files, "--db", db)

    def theirs() -> Measured:
        whole = flink(tables(folder), query.flink)
        return Measured(whole.seconds - idle.seconds, whole.cpu_seconds - idle.cpu_seconds, whole.megabytes)

    folder, sample = data(contest, contest.flink_events), data(contest, CHECKED_EVENTS)
    from_files = job(contest, query, folder, "csv")
    # The check also warms the JVM, so that the job without rows takes no longer than the real one takes to start.
    contest.check(job(contest, query, sample, "csv"), [("Flink", partial(flink, tables(sample), query.flink))])
    if not contest.checks:
        flink(tables(sample), query.flink)
    idle = flink(tables(data(contest, 0)), query.flink)
    mine, other = contest.turns(from_files, ours, theirs)
    return Row(query.name, mine, "Flink", other)


def from_csv(contest: Contest) -> Measuring:
    def rows() -> Iterator[Row]:
        with peer("Flink", contest.flink_python) as flink:
            for _, query in contest.chosen(queries(contest)):
                if query.flink:
                    row = beside_flink(contest, flink, query)
                    # One JVM runs all queries, and keeps the memory that the earlier ones took.
                    row.theirs = Measured(row.theirs.seconds, row.theirs.cpu_seconds)
                    yield row

    title = f"Nexmark from CSV with snapshots, {contest.flink_events or contest.nexmark_events:,} events"
    return Part(title, "Tailrace's events a second over Flink's", target=3, mean_target=10, is_speed=True), rows()


def footprint(contest: Contest) -> Measuring:
    def rows() -> Iterator[Row]:
        for name, query in contest.chosen(queries(contest)):
            if name in BOUNDED:
                with peer("Flink", contest.flink_python) as flink:
                    yield beside_flink(contest, flink, query)

    title = f"Memory with bounded state, {contest.flink_events or contest.nexmark_events:,} events"
    return Part(title, "Tailrace's peak memory over Flink's", target=0.25, of="megabytes"), rows()
