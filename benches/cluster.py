#!/usr/bin/env python3
"""Times a cluster on this machine against one process. docs/cluster.md has the method and the results."""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import MILLION, Bench, discard, medians, row, stream, table
from run import HEADLINE, call

EXECUTORS = 2
QUERIES = {name: HEADLINE[name] for name in ["tumbling", "session", "`JOIN WITHIN`"]} | {
    "`CALL`": call("running_sum(v)"),
    "`CALL`, ordered": call("running_sum(v)", clause="ORDER BY ts"),
}


@contextmanager
def started(binary: Path, *arguments: str) -> Iterator[str]:
    """Runs a process of the cluster, and gives the address that it listens on."""
    with subprocess.Popen([binary, "cluster", *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            said = process.stderr.readline() if process.stderr else ""
            listening = re.search(r"listens on ([^\s,]+)", said)
            if not listening:
                raise SystemExit(f"the {arguments[0]} did not start: {said}")
            yield listening[1]
        finally:
            process.terminate()


def timings(bench: Bench, script: str, here: list[str], there: list[str]) -> tuple[float, float, float]:
    """Seconds in one process and on the cluster, and their ratio."""
    alone, shared = medians(
        bench.runs, lambda: bench.replay(script, *here).seconds, lambda: bench.replay(script, *there).seconds
    )
    return alone, shared, shared / alone


def shuffled_bytes(bench: Bench, setup: str, query: str, flags: list[str]) -> float:
    """What all stages but the last have sent, by `EXPLAIN ANALYZE`."""
    command = [str(bench.binary), "replay", "-c", f"{setup} EXPLAIN ANALYZE {query}", *flags]
    plan = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    stages = re.findall(r"rows out (\d+), sent .*, ([\d.]+) bytes a row", plan)
    return sum(int(rows) * float(each) for rows, each in stages[:-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build with the cluster feature")
    parser.add_argument("--rows", type=int, default=10 * MILLION)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bench = Bench(options.binary.resolve(), folder, options.runs)
        scheduler = stack.enter_context(started(bench.binary, "scheduler", "--listen", "127.0.0.1:0"))
        for _ in range(EXECUTORS):
            stack.enter_context(started(bench.binary, "executor", "--scheduler", scheduler, "--threads", "1"))
        here = ["--threads", str(EXECUTORS)]
        there = [*here, "--cluster", scheduler]
        table("query", "one process, s", "cluster, s", "overhead, ×", "bytes shuffled for each input row")
        least = stream("s", bench.events(1000)) + discard(QUERIES["tumbling"])
        row("tumbling, 1,000 rows", *timings(bench, least, here, there), "")
        setup = stream("s", bench.events(options.rows))
        for name, query in QUERIES.items():
            shuffled = shuffled_bytes(bench, setup, query, there) / options.rows
            row(name, *timings(bench, setup + discard(query), here, there), shuffled)


if __name__ == "__main__":
    main()
