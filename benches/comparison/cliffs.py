"""Inputs on which a streaming engine can fall off a cliff, beside DuckDB. Sizes are those for ten million `--rows`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import duckdb
from harness import KEYS, MILLION, quoted, stream

from comparison.contest import Contest, Job
from comparison.nexmark import making
from comparison.report import Measuring, Part, Row

FIGURES = "count(*) AS n, sum(v)::BIGINT AS total"
RANDOM_KEY = f"hash(range, 3) % {KEYS}"


def events(contest: Contest, name: str, rows: int, key: str, micros: str = "range * 100") -> Path:
    time = f"make_timestamp(1704067200000000 + ({micros})::BIGINT)"
    key = key if "||" in key else f"({key})::BIGINT"
    query = f"SELECT {key} AS k, (hash(range, 2) % 1000)::BIGINT AS v, {time} AS ts FROM range({rows})"
    return contest.parquet(f"{name.replace(' ', '-')}-{rows}", query)


def tumbling(contest: Contest, name: str, path: Path, size: str = "1 minute", delay: str = "1 second") -> Row:
    ours = f"SELECT k, window_start, {FIGURES} FROM s WINDOW TUMBLING (SIZE INTERVAL '{size}') GROUP BY k"
    theirs = f"SELECT k, time_bucket(INTERVAL '{size}', ts) AS window_start, {FIGURES} FROM s GROUP BY ALL"
    return contest.against(name, Job(stream("s", path, delay=delay), ours), {"s": path}, [("DuckDB", theirs)])


def session(contest: Contest, name: str, path: Path, delay: str = "1 second") -> Row:
    ours = f"SELECT k, window_start, {FIGURES} FROM s WINDOW SESSION (5 SECONDS) GROUP BY k"
    theirs = f"""
        WITH marked AS (SELECT *, if(ts <= lag(ts) OVER (PARTITION BY k ORDER BY ts) + INTERVAL 5 SECOND, 0, 1) AS starts FROM s)
        SELECT k, min(ts) AS window_start, {FIGURES}
        FROM (SELECT *, sum(starts) OVER (PARTITION BY k ORDER BY ts) AS number FROM marked) GROUP BY k, number"""
    return contest.against(name, Job(stream("s", path, delay=delay), ours), {"s": path}, [("DuckDB", theirs)])


def join(contest: Contest, name: str, is_one_key: bool) -> Row:
    """Each row has one partner by its key, or else a few by its time."""
    path = events(contest, name, contest.rows // 100, "0" if is_one_key else "hash(range) >> 1")
    ours = theirs = "SELECT a.v, b.v AS other, a.ts FROM a JOIN b ON a.k = b.k"
    if is_one_key:
        ours += " AND b.ts BETWEEN a.ts - INTERVAL '1 millisecond' AND a.ts + INTERVAL '1 millisecond'"
        # With only the key to hash, DuckDB would try every pair.
        reached = "(SELECT *, epoch_ms(ts) + unnest([-1, 0, 1]) AS near FROM b) b"
        theirs = ours.replace("JOIN b ON", f"JOIN {reached} ON epoch_ms(a.ts) = near AND")
    job = Job(stream("a", path) + stream("b", path), ours)
    return contest.against(name, job, {"a": path, "b": path}, [("DuckDB", theirs)])


def small_files(contest: Contest, name: str, extension: str) -> Row:
    count = contest.rows // 1000
    folder = contest.folder / f"{extension}-files-{count}"
    if not folder.exists():
        with making(folder) as new, duckdb.connect() as db:
            source = quoted(events(contest, "small files", 100 * count, "range % 10"))
            numbered = f"SELECT *, (row_number() OVER () - 1) // 100 AS file FROM {source}"
            db.sql(f"COPY ({numbered}) TO {quoted(new / 'all')} (FORMAT {extension}, PARTITION_BY file)")
            for number, file in enumerate(sorted(new.glob("all/*/*"), key=lambda file: int(file.parent.name[5:]))):
                file.rename(new / f"{number}.{extension}")
                if not any(file.parent.iterdir()):
                    file.parent.rmdir()
    return tumbling(contest, name, folder / f"*.{extension}")


def beside_duckdb(contest: Contest) -> Measuring:
    def of(
        query: Callable[..., Row], data: str, key: str, micros: str = "range * 100", **options: str
    ) -> Callable[[str], Row]:
        return lambda name: query(contest, name, events(contest, data, contest.rows, key, micros), **options)

    hot = f"if(hash(range, 4) % 10 = 0, {RANDOM_KEY}, 0)"
    long = f"'https://example.com/' || repeat('section/', 10) || {RANDOM_KEY}"
    shuffled = f"range * 100 + hash(range, 1) % {300 * MILLION}"
    cases: dict[str, Callable[[str], Row]] = {
        "100,000 keys": of(tumbling, "random keys", RANDOM_KEY),
        "100,000 keys, sessions": of(session, "random keys", RANDOM_KEY),
        "one hot key": of(tumbling, "hot key", hot),
        "one hot key, sessions": of(session, "hot key", hot),
        "ten million keys": of(tumbling, "unique keys", "hash(range) >> 1", size="1 day"),
        "keys of 100 bytes": of(tumbling, "long keys", long),
        "a million open windows": of(
            tumbling, "one key", "0", "range * 200", size="1 millisecond", delay="1000 seconds"
        ),
        "five minutes of disorder": of(tumbling, "disorder", RANDOM_KEY, shuffled, delay="5 minutes"),
        "five minutes of disorder, sessions": of(session, "disorder", RANDOM_KEY, shuffled, delay="5 minutes"),
        "100,000 × 100,000 join": partial(join, contest, is_one_key=False),
        "100,000 × 100,000 join, one key": partial(join, contest, is_one_key=True),
        "10,000 Parquet files": partial(small_files, contest, extension="parquet"),
        "10,000 CSV files": partial(small_files, contest, extension="csv"),
    }
    part = Part(f"Cliffs, {contest.rows:,} rows", "Tailrace's time over DuckDB's", target=2)
    return part, (case(name) for name, case in contest.chosen(cases))
