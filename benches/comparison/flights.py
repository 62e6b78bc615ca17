"""The headline clauses on the flights, beside the batch engines."""

from pathlib import Path

import duckdb
from harness import quoted, stream

from comparison.contest import Contest, Job
from comparison.report import Measuring, Part

QUERIES = {
    "tumbling": """
        SELECT origin, window_start, count(*) AS flights, avg(dep_delay) AS mean_delay
        FROM flights WINDOW TUMBLING (SIZE 1 HOUR) GROUP BY origin""",
    "hopping": """
        SELECT origin, window_start, count(*) AS flights, avg(dep_delay) AS mean_delay
        FROM flights WINDOW HOPPING (SIZE 1 HOUR, ADVANCE BY 15 MINUTES) GROUP BY origin""",
    "session": """
        SELECT tailnum, window_start, window_end, count(*) AS legs, sum(distance) AS miles
        FROM flights WINDOW SESSION (12 HOURS) GROUP BY tailnum""",
    "within": "SELECT f.id, w.observed, w.visib FROM flights f JOIN weather w WITHIN 30 MINUTES ON f.origin = w.origin",
    "running_stats": """
        SELECT id, s.* FROM flights CALL running_stats(arr_delay) OVER (PARTITION BY tailnum ORDER BY departed) AS s""",
}
# As an expert would write them: hops are put together from panes, and the join is on the two hours that it can reach.
BATCH_QUERIES = {
    "tumbling": """
        SELECT origin, {bucket}(INTERVAL '1 hour', departed) AS window_start, count(*) AS flights,
               avg(dep_delay) AS mean_delay
        FROM flights WHERE departed IS NOT NULL GROUP BY 1, 2""",
    "hopping": """
        WITH panes AS (
            SELECT origin, {bucket}(INTERVAL '15 minutes', departed) AS pane, count(*) AS n, sum(dep_delay) AS delay,
                   count(dep_delay) AS known
            FROM flights WHERE departed IS NOT NULL GROUP BY 1, 2)
        SELECT origin, pane - back AS window_start, sum(n)::BIGINT AS flights,
               sum(delay)::DOUBLE / sum(known) AS mean_delay
        FROM panes, (VALUES (INTERVAL '0 minutes'), (INTERVAL '15 minutes'), (INTERVAL '30 minutes'),
                            (INTERVAL '45 minutes')) hops(back)
        GROUP BY 1, 2""",
    "session": """
        WITH marked AS (
            SELECT tailnum, departed, distance,
                   CASE WHEN departed <= lag(departed) OVER w + INTERVAL '12 hours' THEN 0 ELSE 1 END AS starts
            FROM flights WHERE departed IS NOT NULL WINDOW w AS (PARTITION BY tailnum ORDER BY departed)),
        numbered AS (SELECT *, sum(starts) OVER (PARTITION BY tailnum ORDER BY departed) AS number FROM marked)
        SELECT tailnum, min(departed) AS window_start, max(departed) + INTERVAL '12 hours' AS window_end,
               count(*) AS legs, sum(distance)::BIGINT AS miles
        FROM numbered GROUP BY tailnum, number""",
    "within": """
        WITH hours AS (
            SELECT origin, observed, visib, {bucket}(INTERVAL '1 hour', observed + reach) AS hour
            FROM weather, (VALUES (INTERVAL '-30 minutes'), (INTERVAL '30 minutes')) ends(reach))
        SELECT f.id, w.observed, w.visib
        FROM hours w JOIN flights f ON f.origin = w.origin AND {bucket}(INTERVAL '1 hour', f.departed) = w.hour
        WHERE w.observed BETWEEN f.departed - INTERVAL '30 minutes' AND f.departed + INTERVAL '30 minutes'""",
    "running_stats": """
        SELECT id, (sum(arr_delay) OVER w)::BIGINT AS running_sum, avg(arr_delay) OVER w AS running_avg,
               min(arr_delay) OVER w AS running_min, max(arr_delay) OVER w AS running_max,
               count(arr_delay) OVER w AS running_count, stddev(arr_delay) OVER w AS running_stddev
        FROM flights WHERE departed IS NOT NULL
        WINDOW w AS (PARTITION BY tailnum ORDER BY departed, id ROWS UNBOUNDED PRECEDING)""",
}


def tables(contest: Contest, rows: int) -> dict[str, Path]:
    """The flights and the weather again and again, each copy after the one before."""
    originals = {name: contest.flights / f"{name}.parquet" for name in ("flights", "weather")}
    count, days = duckdb.execute(
        "SELECT count(*), (epoch(max(scheduled)) - epoch(min(scheduled)))::BIGINT // 86400 + 3 "
        f"FROM {quoted(originals['flights'])}"
    ).fetchall()[0]
    copies = -(-rows // count)

    def repeated(name: str, times: list[str], *others: str) -> Path:
        later = [
            f"make_timestamp(epoch_us({time}) + file_index::BIGINT * {days * 86400 * 10**6}) AS {time}"
            for time in times
        ]
        files = ", ".join([quoted(originals[name])] * copies)
        query = f"SELECT * REPLACE ({', '.join([*others, *later])}) FROM read_parquet([{files}])"
        return contest.parquet(f"{name}-{count}-{copies}", query)

    return {
        "flights": repeated("flights", ["scheduled", "departed"], f"(id + file_index::BIGINT * {count})::INT AS id"),
        "weather": repeated("weather", ["observed"]),
    }


def job(files: dict[str, Path], query: str) -> Job:
    flights = stream("flights", files["flights"], "departed", "1 day")
    return Job(flights + stream("weather", files["weather"], "observed", "0 seconds"), query)


def beside_batch_engines(contest: Contest) -> Measuring:
    files = tables(contest, contest.flight_rows)

    def rivals(name: str) -> list[tuple[str, str]]:
        sql = [("DuckDB", "time_bucket"), ("DataFusion", "date_bin")]
        polars = [("Polars", f"{name}:{engine}") for engine in ("in-memory", "streaming")]
        return [(engine, BATCH_QUERIES[name].format(bucket=bucket)) for engine, bucket in sql] + polars

    part = Part(
        f"The flights, {contest.flight_rows:,} rows",
        "Tailrace's time over that of the fastest of DuckDB, DataFusion and Polars",
        target=1,
    )
    return part, (
        contest.against(name, job(files, query), files, rivals(name)) for name, query in contest.chosen(QUERIES)
    )
