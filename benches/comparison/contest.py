"""Has engines take turns on a query, and checks that their answers agree."""

import json
import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import duckdb
from harness import Bench, Measured, discard, median_of, quoted, warm

from comparison.report import Row

Item = TypeVar("Item")


class Peer(Protocol):
    def __call__(self, tables: Mapping[str, str | Path], query: str, answer: Path | None = None) -> Measured: ...


@contextmanager
def peer(engine: str, python: str = sys.executable) -> Iterator[Peer]:
    """The engine in a new process, so that its peak memory is that of what it is asked."""
    command, pipe = [python, "-m", "comparison.peer", engine], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=Path(__file__).parents[1]) as process:

        def ask(tables: Mapping[str, str | Path], query: str, answer: Path | None = None) -> Measured:
            assert process.stdin and process.stdout
            request = {"tables": tables, "query": query, "answer": answer}
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            reply = process.stdout.readline()
            if not reply:
                raise SystemExit(f"{engine} failed on: {query}")
            return Measured(*json.loads(reply))

        yield ask


@dataclass
class Job:
    """A query for Tailrace, and the statements that declare what it reads."""

    setup: str
    query: str
    ending: str = "EMIT FINAL"

    def files(self) -> list[Path]:
        """Those of the relations that the query names."""
        declared = re.findall(r"CREATE \w+ (\w+) [^;]*path = '([^']*)'", self.setup)
        paths = [Path(path) for name, path in declared if re.search(rf"\b{name}\b", self.query)]
        paths += map(Path, re.findall(r"FROM '([^']*)'", self.query))
        return [file for path in paths for file in path.parent.glob(path.name)]


def fingerprint(answer: list[str], like: list[str]) -> list[float]:
    """The number of rows, a sum of hashes of their exact columns, and a sum for each column of floats. That weighs a
    value by the hash of its row, so it changes when values change places. The files `like` give the types."""
    with duckdb.connect() as db:
        db.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
        if not (answer and like and db.read_parquet(answer).limit(1).fetchall()):
            return [len(db.read_parquet(answer)) if answer else 0]
        rows, model = db.read_parquet(answer), db.read_parquet(like)
        columns = {f'"{name}"::{kind}': str(kind) for name, kind in zip(model.columns, model.types) if name != "_op"}
        floats = [column for column, kind in columns.items() if kind in ("FLOAT", "DOUBLE")]
        exact = ", ".join(["0", *(column for column in columns if column not in floats)])
        sign = "if(_op = '+', 1, -1)" if "_op" in rows.columns else "1"
        weighted = rows.select(f"*, {sign} AS _sign, _sign * (1 + (hash({exact}) >> 40))::BIGINT AS _weight")
        sums = [f"fsum(_weight * {column}) FILTER (isfinite({column}))" for column in floats]
        figures = weighted.aggregate(", ".join(["sum(_sign)", "sum(_weight)", *sums])).fetchall()[0]
        return [figure or 0 for figure in figures]


def agree(ours: list[float], theirs: list[float]) -> bool:
    is_exact = ours[:2] == theirs[:2] and len(ours) == len(theirs)
    return is_exact and all(math.isclose(one, other, rel_tol=1e-8) for one, other in zip(ours, theirs))


@dataclass
class Contest(Bench):
    """The options of `compare.py`."""

    only: list[str]
    nexmark: Path | None
    flights: Path
    nexmark_events: int
    flink_events: int | None
    flight_rows: int
    rows: int
    patience: float
    checks: bool
    flink_python: str
    benches: Path | None

    def chosen(self, named: Mapping[str, Item]) -> Iterable[tuple[str, Item]]:
        return [(name, item) for name, item in named.items() if name in self.only or not self.only]

    def run(self, job: Job, *flags: str | Path) -> Measured:
        return self.replay(job.setup + discard(job.query, job.ending), *flags)

    def turns(self, job: Job, *engines: Callable[[], Measured]) -> list[Measured]:
        """Medians. The engines take turns on the job's files, so that all meet the same noise."""
        warm(self.binary, *job.files())
        results: list[list[Measured]] = [[] for _ in engines]
        for _ in range(self.runs):
            for engine, own in zip(engines, results):
                if not own or sum(measured.seconds for measured in own) < self.patience:
                    own.append(engine())
        return [median_of(own) for own in results]

    def check(self, job: Job, others: Sequence[tuple[str, Callable[[Path], object]]]) -> None:
        """Each of `others` writes its answer to the file that it is given."""
        if not self.checks:
            return
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            ours, theirs = Path(scratch, "ours"), Path(scratch, "theirs.parquet")
            ours.mkdir()
            sink = f"CREATE SINK result WITH (path = {quoted(ours)}, format = 'parquet')"
            self.replay(f"{job.setup} {sink} AS {job.query} {job.ending}")
            files = [str(file) for file in ours.glob("*.parquet")]
            expected = fingerprint(files, like=files)
            for engine, write in others:
                write(theirs)
                if not agree(expected, found := fingerprint([str(theirs)], like=files)):
                    raise SystemExit(f"Tailrace has {expected} and {engine} {found} for: {job.query}")
                theirs.unlink()

    def against(self, name: str, job: Job, tables: Mapping[str, Path], queries: Sequence[tuple[str, str]]) -> Row:
        """Tailrace beside the fastest of some batch engines, each with its query."""
        with ExitStack() as stack:
            asks = [partial(stack.enter_context(peer(engine)), tables, query) for engine, query in queries]
            ours, *theirs = self.turns(job, partial(self.run, job), *asks)
            engines = [engine for engine, _ in queries]
            self.check(job, list(dict(zip(engines, asks)).items()))
        ranked = sorted(zip(engines, theirs), key=lambda entry: entry[1].seconds)
        best = {engine: measured.seconds for engine, measured in reversed(ranked)}
        return Row(name, ours, *ranked[0], others={engine: best[engine] for engine in best if engine != ranked[0][0]})
