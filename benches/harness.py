"""Makes the benchmarks' data, and measures whole processes."""

import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import duckdb

MILLION = 1_000_000
KEYS = 100_000
ROWS_A_SECOND = 10_000


@dataclass
class Measured:
    seconds: float
    megabytes: float


def measure(command: Sequence[str | Path]) -> Measured:
    """Wall time, and peak resident memory as the process's own status file last gave it."""
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    # The kernel's figure for a child includes what this process held when it forked.
    while process.poll() is None:
        try:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *(int(line.split()[1]) for line in status.splitlines() if line.startswith("VmHWM"))])
        except OSError:
            pass
        time.sleep(0.005)
    if process.returncode:
        raise SystemExit(f"failed: {command}")
    return Measured(time.perf_counter() - start, peak / 1024)


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def medians(runs: int, *actions: Callable[[], float]) -> list[float]:
    """The actions take turns, so that all meet the same noise."""
    return [statistics.median(times) for times in zip(*([action() for action in actions] for _ in range(runs)))]


def table(*header: str) -> None:
    row(*header)
    print("|---|" + "--:|" * (len(header) - 1))


def row(*cells: str | float) -> None:
    text = (
        cell if isinstance(cell, str) else f"{cell:.{0 if cell >= 100 else 1 if cell >= 10 else 2}f}" for cell in cells
    )
    print("|", " | ".join(text), "|", flush=True)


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

    def timed(self, script: str, *flags: str) -> float:
        """Seconds alone. Watching memory takes time from a run only if that uses every core."""
        command: list[str | Path] = [self.binary, "replay", "-c", script, *flags]
        return seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))

    def median(self, script: str, *flags: str) -> Measured:
        each = [self.replay(script, *flags) for _ in range(self.runs)]
        return Measured(statistics.median(m.seconds for m in each), statistics.median(m.megabytes for m in each))


def quoted(path: Path) -> str:
    return "'" + str(path).replace("'", "''") + "'"


def stream(name: str, path: Path) -> str:
    return f"CREATE STREAM {name} (WATERMARK FOR ts AS ts - INTERVAL '1 second') WITH (path = {quoted(path)});"


def discard(query: str) -> str:
    """A job that computes every column of `query`, and keeps none."""
    return f"CREATE SINK result WITH (connector = 'blackhole') AS {query} EMIT FINAL;"
