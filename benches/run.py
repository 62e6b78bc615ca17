#!/usr/bin/env python3
"""The benchmarks of the `tailrace` command by itself. docs/performance.md has their method and results."""

import argparse
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path

from harness import MILLION, Bench, discard, medians, quoted, row, seconds, stream, table

TUMBLING = "SELECT k, window_start, count(*) AS n, sum(v) AS total FROM s WINDOW TUMBLING (SIZE 1 MINUTE) GROUP BY k"
JOIN = "SELECT s.k, s.v, o.v AS other FROM s JOIN {} o WITHIN 5 SECONDS ON s.k = o.k"


def windowed(window: str) -> str:
    return TUMBLING.replace("TUMBLING (SIZE 1 MINUTE)", window)


def call(text: str, columns: str = "c.*", clause: str = "") -> str:
    return f"SELECT {columns} FROM s CALL {text} OVER (PARTITION BY k {clause}) AS c"


HEADLINE = {
    "tumbling": TUMBLING,
    "session": windowed("SESSION (5 SECONDS)"),
    "`JOIN WITHIN`": JOIN.format("s"),
    "`JOIN WITHIN`, rates 50 : 1": JOIN.format("sparse"),
}
OPERATORS = HEADLINE | {
    "hopping": windowed("HOPPING (SIZE 2 MINUTES, ADVANCE BY 1 MINUTE)"),
    "cumulating": windowed("CUMULATING (SIZE 1 MINUTE, ADVANCE BY 30 SECONDS)"),
    "boundaries": windowed("BOUNDARIES ('00:00', '00:05', '00:10', TIME ZONE 'Europe/London')"),
    "session with `MAX DURATION`": windowed("SESSION (5 SECONDS, MAX DURATION 20 SECONDS)"),
    "`ROWS` window": windowed("TUMBLING (SIZE 5 ROWS)"),
    "ranking in a window": f"{TUMBLING} QUALIFY row_number() OVER (PARTITION BY window_start ORDER BY sum(v)) <= 3",
    "join on window bounds": f"SELECT a.k, b.n FROM ({TUMBLING}) a JOIN ({TUMBLING}) b USING (k, window_start)",
    "`ASOF`": "SELECT s.k, o.v FROM s ASOF JOIN sparse o ON s.k = o.k AND s.ts >= o.ts",
    "lookup": "SELECT s.k, t.v FROM s JOIN t ON s.k = t.k",
    "`LAG` and `LEAD`": "SELECT lag(v) OVER w, lead(v) OVER w FROM s WINDOW w AS (PARTITION BY k ORDER BY ts)",
    "`RANGE` frame": "SELECT sum(v) OVER (PARTITION BY k ORDER BY ts RANGE INTERVAL '30 seconds' PRECEDING) FROM s",
    "`running_stats`, ordered": call("running_stats(v)", clause="ORDER BY ts"),
    "`deduplicate`, with a TTL": call("deduplicate()", "v", "TTL 10 SECONDS"),
    **{f"`{name}`": call(f"{name}()") for name in ["counter", "sequence"]},
    **{f"`{name}`": call(f"{name}(v)") for name in ["running_sum", "running_avg", "running_stats"]},
    "`session_window`": call("session_window(ts)"),
    "`window_accumulator`": call("window_accumulator(v)", "window_avg, window_min, window_max"),
    "`ema`": call("ema(v, 0.1)"),
    "`running_percentile`": call("running_percentile(v, 0.9)"),
    **{f"`{name}`": call(f"{name}(v)") for name in ["running_distinct", "seen_before"]},
    **{f"`{name}`": call(f"{name}(5 SECONDS)", "v") for name in ["throttle", "debounce"]},
    "`sample`": call("sample(0.1)", "v"),
    "`fold`": call("fold(0, acc -> CASE WHEN v > 500 THEN acc + 1 ELSE 0 END)"),
}


def script(bench: Bench, rows: int, query: str) -> str:
    lookup = bench.parquet("table", "SELECT range AS k, range AS v FROM range(100000)")
    streams = stream("s", bench.events(rows)) + stream("sparse", bench.events(rows, one_in=50))
    return f"{streams} CREATE TABLE t WITH (path = {quoted(lookup)}); {discard(query)}"


def operators(bench: Bench) -> None:
    table("operator", "ns a row at 1M", "ns a row at 10M", "million rows a second", "peak MB")
    for name, query in OPERATORS.items():
        few, many = (bench.median(script(bench, millions * MILLION, query)) for millions in (1, 10))
        row(name, few.seconds * 1000, many.seconds * 100, 10 / many.seconds, many.megabytes)


def frames(bench: Bench) -> None:
    over = "OVER (PARTITION BY k ORDER BY ts ROWS {n} PRECEDING)"
    queries = {
        "`sum` over a frame": f"SELECT sum(v) {over} FROM s",
        "`max` over a frame": f"SELECT max(v) {over} FROM s",
        "`stddev` over a frame": f"SELECT stddev(v) {over} FROM s",
        "`window_accumulator`": call("window_accumulator(v, size => {n})", "window_avg, window_max"),
        "hopping, size / advance": windowed("HOPPING (SIZE {n} SECONDS, ADVANCE BY 1 SECOND)"),
    }
    sizes, source = (10, 100, 1000, 10000), stream("s", bench.events(10 * MILLION, keys=10))
    table("ns a row, 10 keys", *(f"{size:,}" for size in sizes))
    for name, query in queries.items():
        row(name, *(bench.median(source + discard(query.format(n=size))).seconds * 100 for size in sizes))


def memory(bench: Bench) -> None:
    table("peak MB", "10M rows", "100M rows", "ratio")
    for name, query in HEADLINE.items():
        few = bench.median(script(bench, 10 * MILLION, query)).megabytes
        many = bench.replay(script(bench, 100 * MILLION, query)).megabytes
        row(name, few, many, many / few)


def size_of(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def snapshots(bench: Bench) -> None:
    job = discard(windowed("TUMBLING (SIZE 1 WEEK)"))
    with tempfile.TemporaryDirectory(dir=bench.folder) as name:
        db, inbox = Path(name, "db"), Path(name, "in")
        inbox.mkdir()

        def catch_up(*flags: str) -> float:
            command: list[str | Path] = [bench.binary, "run", "-c", stream("s", inbox) + job, "--until-caught-up"]
            return seconds(lambda: subprocess.run([*command, *flags], check=True, stderr=subprocess.DEVNULL))

        def durably() -> float:
            shutil.rmtree(db, ignore_errors=True)
            return catch_up("--db", str(db))

        # The same file again and again makes a run that is long enough for several snapshots.
        for copy in range(5):
            (inbox / f"{copy}.parquet").symlink_to(bench.events(100 * MILLION, keys=MILLION).resolve())
        plain, durable = medians(bench.runs, catch_up, durably)
        print(f"A million live keys: {plain:.1f} s in memory, {durable:.1f} s with a snapshot every 5 s", end=" ")
        print(f"({(1 - plain / durable) * 100:.1f}% less throughput)")

        shutil.rmtree(inbox)
        inbox.mkdir()
        keys = "SELECT range AS k, hash(range)::UBIGINT % 1000 AS v, TIMESTAMP '2024-01-01' AS ts FROM range(0, 1000000, {})"
        shutil.copy(bench.parquet("all-keys", keys.format(1)), inbox / "1.parquet")
        durably()
        before = size_of(db)
        restore = medians(bench.runs, lambda: catch_up("--db", str(db)))[0]
        shutil.copy(bench.parquet("some-keys", keys.format(100)), inbox / "2.parquet")
        catch_up("--db", str(db))
        whole, added = sum(before.values()), sum(size for path, size in size_of(db).items() if path not in before)
        print(f"Start, restore a million keys and stop: {restore:.2f} s")
        print(f"With 1% of keys changed: {added:,} bytes written, {added / whole:.1%} of the state's {whole:,}")


def spill(bench: Bench) -> None:
    limit, idle = 128, bench.replay("SELECT 1").megabytes
    job = stream("s", bench.events(30 * MILLION, keys=15 * MILLION)) + discard(windowed("TUMBLING (SIZE 1 WEEK)"))
    free, bound = bench.replay(job), bench.replay(job, "--memory-limit", f"{limit}MB")
    print(f"Without a limit: {free.megabytes:.0f} MB, {free.seconds:.1f} s. An idle process: {idle:.0f} MB")
    print(f"With --memory-limit {limit}MB: {bound.megabytes:.0f} MB, {bound.seconds:.1f} s")


def start_up(bench: Bench) -> None:
    # The package's command is a Python wrapper; the shell itself lies beside its module.
    shell = next(Path(sysconfig.get_path("purelib"), "duckdb_cli").glob("duckdb*"))

    def timer(*command: str | Path) -> Callable[[], float]:
        return lambda: seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))

    ours, theirs = medians(51, timer(bench.binary, "replay", "-c", "SELECT 1"), timer(shell, "-c", "SELECT 1"))
    print(f"SELECT 1: Tailrace {ours * 1000:.1f} ms, the DuckDB shell {theirs * 1000:.1f} ms")


def main() -> None:
    parts = {part.__name__: part for part in (operators, frames, memory, snapshots, spill, start_up)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir(), "tailrace-benches"))
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    options.data.mkdir(parents=True, exist_ok=True)
    for name in options.parts or parts:
        print(f"\n{name}\n", flush=True)
        parts[name](Bench(options.binary.resolve(), options.data, options.runs))


if __name__ == "__main__":
    main()
