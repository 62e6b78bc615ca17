"""Tailrace beside itself: with less to do, less input, fewer threads or smaller steps."""

import subprocess
from collections.abc import Iterator
from functools import partial

from harness import Measured, quoted, stream

from comparison import flights, nexmark
from comparison.contest import Contest, Job
from comparison.report import Measuring, Part, Row

# The Nexmark queries that stand for their kinds: no state, a lookup, windows, a join, an aggregate and a top-N.
SAMPLED = ("q1", "q10", "q13", "q5", "q7", "q11", "q4", "q17", "q19")
SKETCHES = ("running_percentile", "running_distinct", "seen_before")


def beside_decoding(contest: Contest) -> Measuring:
    files, events = flights.tables(contest, contest.flight_rows), contest.events(contest.rows)
    count = "SELECT window_start, count(*) AS n FROM {} WINDOW TUMBLING (SIZE 1 {})"
    in_flights, in_events = partial(flights.job, files), partial(Job, stream("events", events))
    cases = {
        "filter, flights": (
            in_flights("SELECT departed, dep_delay FROM flights WHERE dep_delay > 60"),
            "departed, dep_delay",
        ),
        "tumbling count, flights": (in_flights(count.format("flights", "HOUR")), "departed"),
        "filter, events": (in_events("SELECT ts, v FROM events WHERE v < 100"), "ts, v"),
        "tumbling count, events": (in_events(count.format("events", "MINUTE")), "ts"),
    }

    def rows() -> Iterator[Row]:
        for name, (job, columns) in contest.chosen(cases):
            # Without a watermark, nothing looks at the rows.
            bare = Job("", f"SELECT {columns} FROM {quoted(files['flights'] if name.endswith('flights') else events)}")
            ours, decoding = contest.turns(job, partial(contest.run, job), partial(contest.run, bare))
            yield Row(name, ours, "decoding", decoding)

    return Part("Beside decoding", "A query's time over that of only decoding its columns", target=1.5), rows()


def ten_times_the_input(contest: Contest) -> Measuring:
    sizes = [flights.tables(contest, rows) for rows in (contest.flight_rows, contest.flight_rows // 10)]

    def rows() -> Iterator[Row]:
        for name, query in contest.chosen(flights.QUERIES):
            jobs = [flights.job(files, query) for files in sizes]
            whole, tenth = contest.turns(jobs[0], *(partial(contest.run, job) for job in jobs))
            yield Row(name, whole, "a tenth", tenth)

    about = f"Peak memory over {contest.flight_rows:,} flights over that for a tenth of them"
    return Part("Ten times the input", about, target=1.25, of="megabytes"), rows()


def with_flags(contest: Contest, flags: list[str], other: str, other_flags: list[str]) -> Iterator[Row]:
    files, folder, queries = (
        flights.tables(contest, contest.flight_rows),
        nexmark.data(contest),
        nexmark.queries(contest),
    )
    jobs = {name: flights.job(files, query) for name, query in flights.QUERIES.items()}
    for name, job in contest.chosen(jobs | {name: nexmark.job(contest, queries[name], folder) for name in SAMPLED}):
        ours, theirs = contest.turns(job, partial(contest.run, job, *flags), partial(contest.run, job, *other_flags))
        yield Row(name, ours, other, theirs)


def two_threads(contest: Contest) -> Measuring:
    part = Part("Two threads", "The speed on two threads over that on one", target=1.7, is_speed=True)
    return part, with_flags(contest, ["--threads", "2"], "one thread", ["--threads", "1"])


def small_steps(contest: Contest) -> Measuring:
    part = Part("Steps of 1,000 rows", "Their speed over that of the default", target=0.5, is_speed=True)
    return part, with_flags(contest, ["--step-rows", "1000"], "default", [])


def calls(contest: Contest) -> Measuring:
    def rows() -> Iterator[Row]:
        program = contest.benches or contest.binary.with_name("tailrace-benches")
        lines = subprocess.run([program, "calls"], capture_output=True, text=True, check=True).stdout.splitlines()
        rates = {cells[1].strip(" `"): float(cells[2]) for cells in (line.split("|") for line in lines[2:])}
        for name, rate in contest.chosen(rates):
            wanted = 10 if name in SKETCHES else 50
            yield Row(f"{name}, {rate:.0f}M", Measured(10 / rate), f"{wanted}M", Measured(10 / wanted))

    about = "Rows a second on one thread, from memory, with 100,000 keys, over the target"
    return Part("`CALL`, ten million rows", about, target=1, is_speed=True), rows()
