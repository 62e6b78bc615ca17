"""Makes the benchmarks' data, and measures whole processes."""

import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import duckdb

MILLION = 1_000_000
KEYS = 100_000
ROWS_A_SECOND = 10_000


@dataclass
class Measured:
    """A figure that cannot be had is NaN."""

    seconds: float
    cpu_seconds: float = math.nan
    megabytes: float = math.nan


# The kernel's peak for a child includes what its parent held, so a small process starts the command and times it.
STOPWATCH = """
import os, sys, time
start = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""


def measure(command: Sequence[str | Path]) -> Measured:
    """The wall time, CPU time and peak resident memory of a whole process."""
    done = subprocess.run(
        [sys.executable, "-S", "-c", STOPWATCH, *command], capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise SystemExit(f"failed: {command}\n{done.stderr}")
    return Measured(*map(float, done.stdout.split()))


def warm(*files: Path) -> None:
    """Reads files into the page cache, so that the engine whose turn is first does not alone wait for the disk."""
    buffer = bytearray(1 << 20)
    for file in files:
        with file.open("rb", buffering=0) as source:
            while source.readinto(buffer):
                pass


def median_of(each: Sequence[Measured]) -> Measured:
    return Measured(*map(statistics.median, zip(*map(astuple, each))))


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def medians(runs: int, *actions: Callable[[], float]) -> list[float]:
    """The actions take turns, so that all meet the same noise."""
    return [statistics.median(times) for times in zip(*([action() for action in actions] for _ in range(runs)))]


def figure(value: float) -> str:
    """About three digits."""
    return (
        "" if math.isnan(value) else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"
    )


def heading(*header: str) -> str:
    return f"{line(*header)}\n|---|" + "--:|" * (len(header) - 1)


def line(*cells: str | float) -> str:
    return f"| {' | '.join(cell if isinstance(cell, str) else figure(cell) for cell in cells)} |"


def table(*header: str) -> None:
    print(heading(*header))


def row(*cells: str | float) -> None:
    print(line(*cells), flush=True)


@dataclass
class Bench:
    binary: Path
    folder: Path
    runs: int

    def parquet(self, name: str, query: str) -> Path:
        path = self.folder / f"{name}.parquet"
        if not path.exists():
            partial = path.with_suffix(".partial")
            duckdb.sql(f"SET enable_progress_bar = false; COPY ({query}) TO {quoted(partial)} (FORMAT parquet)")
            partial.rename(path)
        return path

    def events(self, rows: int, keys: int = KEYS, one_in: int = 1) -> Path:
        """Random keys, up to a second out of order. `one_in` thins them out over the same span of time."""
        micros = f"range * {MILLION // ROWS_A_SECOND} + hash(range, 1) % {MILLION}"
        return self.parquet(
            f"events-{rows}-{keys}-{one_in}",
            f"SELECT (hash(range, {one_in + 2}) % {keys})::BIGINT AS k, (hash(range, 2) % 1000)::BIGINT AS v, "
            f"make_timestamp(1704067200000000 + ({micros})::BIGINT) AS ts FROM range(0, {rows}, {one_in})",
        )

    def replay(self, script: str, *flags: str | Path) -> Measured:
        return measure([self.binary, "replay", "-c", script, *flags])

    def median(self, script: str, *flags: str) -> Measured:
        return median_of([self.replay(script, *flags) for _ in range(self.runs)])


def quoted(path: Path) -> str:
    return "'" + str(path).replace("'", "''") + "'"


def stream(name: str, path: Path, time: str = "ts", delay: str = "1 second") -> str:
    return f"CREATE STREAM {name} (WATERMARK FOR {time} AS {time} - INTERVAL '{delay}') WITH (path = {quoted(path)});"


def discard(query: str, ending: str = "EMIT FINAL") -> str:
    """A job that computes every column of `query`, and keeps none."""
    return f"CREATE SINK result WITH (connector = 'blackhole') AS {query} {ending};"
