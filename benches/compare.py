#!/usr/bin/env python3
"""Compares Tailrace with DuckDB, DataFusion, Polars and Flink. docs/performance.md has the method and the results."""

import argparse
import sys
import tempfile
from pathlib import Path

from comparison import cliffs, flights, nexmark, report, scaling
from comparison.contest import Contest
from harness import MILLION

PARTS = {
    "nexmark": nexmark.from_parquet,
    "flights": flights.beside_batch_engines,
    "flink": nexmark.from_csv,
    "decoding": scaling.beside_decoding,
    "footprint": nexmark.footprint,
    "flat": scaling.ten_times_the_input,
    "threads": scaling.two_threads,
    "steps": scaling.small_steps,
    "calls": scaling.calls,
    "cliffs": cliffs.beside_duckdb,
}


def main() -> None:
    def path(text: str) -> Path:
        return Path(text).resolve()

    scratch, examples = Path(tempfile.gettempdir(), "tailrace-benches"), Path(__file__).parents[1] / "examples" / "data"
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("binary", type=path)
    add("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    add("--only", type=lambda text: text.split("+"), default=[], help="the rows to measure, such as q5+session")
    add("--nexmark", type=path, help="the folder with Nexmark's queries.toml and workload.py")
    add("--flights", type=path, default=examples.resolve(), help="the folder with the flights and weather to repeat")
    add("--events", dest="nexmark_events", type=int, default=5 * MILLION, help="of Nexmark")
    add("--flink-events", type=int, help="how many of them Flink's parts take (default: all)")
    add("--flight-rows", type=int, default=30 * MILLION)
    add("--rows", type=int, default=10 * MILLION, help="of generated events, to which the cliffs are scaled")
    add("--runs", type=int, default=3)
    add("--patience", type=float, default=60, help="the seconds after which an engine runs a query no more")
    add("--no-check", dest="checks", action="store_false", help="do not compare the answers")
    add("--flink-python", default=sys.executable, help="the interpreter that has apache-flink")
    add("--benches", type=path, help="the tailrace-benches program (default: beside the binary)")
    add("--data", dest="folder", type=path, default=scratch, help="where generated data is kept")
    add("--out", type=path, default=scratch / "results", help="gets the report, with earlier parts that are there")
    options = vars(parser.parse_args())
    names, out = options.pop("parts") or list(PARTS), options.pop("out")
    if unknown := set(names) - set(PARTS):
        parser.error(f"there is no part called {unknown.pop()}")
    if not options["nexmark"] and {"nexmark", "flink", "footprint", "threads", "steps"} & set(names):
        parser.error("these parts need --nexmark")
    contest = Contest(**options)
    for folder in (contest.folder, out):
        folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        part, rows = PARTS[name](contest)
        report.fill(part, rows, out / f"{name}.json")
        report.write([out / f"{name}.json" for name in PARTS], out)
    print(f"\nThe tables are in {out / report.TABLES}, and the chart is {out / report.CHART}")


if __name__ == "__main__":
    main()
