#!/usr/bin/env python3
"""Holds a steady load on `tailrace serve` over HTTP, kills it, and checks that it lost nothing.

Events go as NDJSON with idempotency keys into a durable stream that 100 jobs read. One job groups them by key in
windows of a millisecond, which a watermark ten seconds behind keeps 10,000 of open. docs/http.md has the results.
"""

import argparse
import http.client
import itertools
import json
import os
import random
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Self, TypeVar

KEYS = 100_000
OPEN_WINDOWS = 10_000
CONNECTIONS = 32
# Memory is flat if its peak in the last quarter of the run is no more than this times that in the second.
FLAT = 1.1
EPOCH = datetime(2024, 1, 1, tzinfo=UTC)

T = TypeVar("T")

MAIN_JOBS = [
    """CREATE STREAM windows WITH (retention = '20 seconds') AS
       SELECT window_end, k, count(*) AS n, sum(v) AS total FROM events WINDOW TUMBLING (SIZE 1 MILLISECOND) GROUP BY k""",
    "CREATE MATERIALIZED VIEW of_windows AS SELECT sum(n) AS n, sum(total) AS total FROM windows",
    "CREATE MATERIALIZED VIEW closed AS SELECT count(*) AS n FROM (SELECT window_end FROM windows GROUP BY window_end)",
    "CREATE MATERIALIZED VIEW by_key AS SELECT k, count(*) AS n, sum(v) AS total FROM events WHERE k >= 0 GROUP BY k",
]


def definitions(slices: int) -> Iterator[str]:
    yield f"""CREATE STREAM events (k BIGINT, v BIGINT, ts TIMESTAMP,
        WATERMARK FOR ts AS ts - INTERVAL '{OPEN_WINDOWS} milliseconds') WITH (retention = '20 seconds')"""
    yield from MAIN_JOBS
    for index in range(slices):
        yield f"""CREATE MATERIALIZED VIEW slice_{index} AS SELECT window_end, count(*) AS n, sum(v) AS total
            FROM events WINDOW TUMBLING (SIZE 10 SECONDS)
            WHERE k >= {KEYS * index // slices} AND k < {KEYS * (index + 1) // slices}"""


class Events:
    """One second's batches as templates, so that making a body costs two replacements.

    An event's time is anywhere in its second. Its value is `1000 * (second + 1)` and a random remainder, so a batch that
    is lost is not made up for by another that is doubled.
    """

    def __init__(self, rate: int, batch: int) -> None:
        draw = random.Random(1)
        keys = itertools.cycle(draw.sample(range(KEYS), KEYS))
        remainders = [draw.randrange(1000) for _ in range(rate)]
        lines = [f'{{"k":{next(keys)},"v":#{low:03},"ts":"@.{draw.randrange(1000):03}"}}\n' for low in remainders]
        self.templates = ["".join(lines[start : start + batch]).encode() for start in range(0, rate, batch)]
        self.rate, self.remainders = rate, sum(remainders)

    def body(self, index: int) -> bytes:
        second, part = divmod(index, len(self.templates))
        clock = f"{EPOCH + timedelta(seconds=second):%Y-%m-%dT%H:%M:%S}".encode()
        return self.templates[part].replace(b"#", b"%d" % (second + 1)).replace(b"@", clock)

    def totals(self, seconds: int) -> dict[str, int]:
        total = sum(1000 * (second + 1) * self.rate + self.remainders for second in range(seconds))
        return {"n": seconds * self.rate, "total": total}


@dataclass
class Sample:
    megabytes: float
    disk_megabytes: float
    cpu_seconds: float


class Server:
    def __init__(self, binary: Path, folder: Path) -> None:
        self.database, log = folder / "db", folder / "log"
        with log.open("w") as output:
            command: list[str | Path] = [binary, "serve", "--http", "127.0.0.1:0", "--db", self.database]
            self.process = subprocess.Popen(command, stderr=output)
        while not (found := re.search(r"listening on http://\S+:(\d+)\n", log.read_text())):
            if self.process.poll() is not None:
                raise SystemExit(log.read_text())
            time.sleep(0.02)
        self.port = int(found[1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def rows(self, sql: str) -> Any:
        return call(self.connect(), "query", json.dumps({"sql": sql}).encode())["rows"]

    def sample(self) -> Sample:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rsplit(")", 1)[1].split()
        disk = subprocess.run(["du", "-sk", self.database], capture_output=True, check=False).stdout.split()[0]
        cpu = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        return Sample(int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 2**20, int(disk) / 1024, cpu)


def call(connection: http.client.HTTPConnection, route: str, body: bytes | None = None, key: str = "") -> Any:
    headers = {"Content-Type": "application/x-ndjson", "Idempotency-Key": key} if key else {}
    connection.request("GET" if body is None else "POST", f"/api/v1/stream/{route}", body, headers)
    response = connection.getresponse()
    answer = json.loads(response.read())
    if response.status != 200:
        raise RuntimeError(f"{route}: {response.status} {answer}")
    return answer


def hold_load(server: Server, events: Events, seconds: int) -> tuple[list[float], list[Sample], float]:
    """Each batch's latency, a sample for each second, and the time taken.

    Latency counts from when a batch was due, not from when it was sent, so a stall counts for all that waits on it.
    """
    a_second = len(events.templates)
    latencies, indices = [0.0] * (seconds * a_second), iter(range(seconds * a_second))
    samples, start = [server.sample()], time.perf_counter()

    def send() -> None:
        connection = server.connect()
        for index in indices:
            body, due = events.body(index), start + index / a_second
            time.sleep(max(0, due - time.perf_counter()))
            call(connection, "ingest/events", body, key=f"batch-{index}")
            latencies[index] = time.perf_counter() - due

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        senders = [pool.submit(send) for _ in range(CONNECTIONS)]
        while wait(senders, timeout=max(0, start + len(samples) - time.perf_counter())).not_done:
            samples.append(server.sample())
        elapsed = max(seconds, time.perf_counter() - start)
        for sender in senders:
            sender.result()
    return latencies, [*samples, server.sample()], elapsed


def percentile(latencies: list[float], share: float) -> float:
    return 1000 * sorted(latencies)[min(len(latencies) - 1, int(share * len(latencies)))]


def part(items: list[T], index: int, parts: int) -> list[T]:
    return items[len(items) * index // parts : len(items) * (index + 1) // parts]


def show(latencies: list[float], samples: list[Sample], seconds: int) -> None:
    parts = min(10, seconds)
    print("| until second | p99 ms | median MB | peak MB | disk MB |\n|--:|--:|--:|--:|--:|")
    for index in range(parts):
        own = part(samples, index, parts)
        memory = [sample.megabytes for sample in own]
        figures = [seconds * (index + 1) / parts, percentile(part(latencies, index, parts), 0.99)]
        figures += [statistics.median(memory), max(memory), max(sample.disk_megabytes for sample in own)]
        print("|", " | ".join(f"{figure:.0f}" for figure in figures), "|")
    shares = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p99.9": 0.999, "most": 1.0}
    print("latency:", ", ".join(f"{name} {percentile(latencies, share):.1f} ms" for name, share in shares.items()))


def check_results(server: Server, events: Events, seconds: int, slices: int) -> dict[str, bool]:
    def sums(source: str) -> Any:
        return server.rows(f"SELECT sum(n) AS n, sum(total) AS total FROM {source}")[0]

    closed_before = server.rows("SELECT n FROM closed")[0]["n"]
    # This event closes every window but its own, and belongs to no key or slice.
    server.rows(f"INSERT INTO events VALUES (-1, 0, '{EPOCH + timedelta(seconds=seconds + 60):%Y-%m-%d %H:%M:%S}')")
    windows = server.rows("SELECT n FROM closed")[0]["n"] - closed_before
    keys, expected = server.rows("SELECT count(*) AS n FROM by_key")[0]["n"], events.totals(seconds)
    of_slices = [sums(f"slice_{index}") for index in range(slices)]
    stats = call(server.connect(), "stats")
    print(f"{keys:,} keys, {windows:,} windows open at the end, {stats['jobs']['running']} jobs running")
    return {
        "counts and sums by window": sums("of_windows") == expected,
        "counts and sums by key": sums("by_key") == expected,
        "counts and sums by slice": not slices
        or all(sum(own[c] for own in of_slices) == expected[c] for c in expected),
        "every job runs": stats["jobs"]["running"] == len(MAIN_JOBS) + slices,
        "a retry is known": call(server.connect(), "ingest/events", events.body(0), key="batch-0")["duplicate"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--rate", type=int, default=100_000, help="events a second")
    parser.add_argument("--batch", type=int, default=1000, help="events a request")
    parser.add_argument("--jobs", type=int, default=100, help=f"at least {len(MAIN_JOBS)}")
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir()), help="a folder on the disk to test")
    options = parser.parse_args()
    events, seconds, slices = (
        Events(options.rate, options.batch),
        options.seconds,
        max(0, options.jobs - len(MAIN_JOBS)),
    )
    with tempfile.TemporaryDirectory(prefix="tailrace-load-", dir=options.data) as folder:
        with Server(options.binary.resolve(), Path(folder)) as server:
            server.rows(";".join(definitions(slices)))
            own_cpu = time.process_time()
            latencies, samples, elapsed = hold_load(server, events, seconds)
        show(latencies, samples, seconds)
        cores = [
            (samples[-1].cpu_seconds - samples[0].cpu_seconds) / elapsed,
            (time.process_time() - own_cpu) / elapsed,
        ]
        print(
            f"{seconds * options.rate / elapsed:,.0f} events a second; cores: server {cores[0]:.2f}, load {cores[1]:.2f}"
        )
        killed = time.perf_counter()
        with Server(options.binary.resolve(), Path(folder)) as server:
            server.rows("SELECT n FROM closed")
            print(f"answering again {time.perf_counter() - killed:.1f} s after kill -9")
            checks = check_results(server, events, seconds, slices)
    checks["the rate was held"] = elapsed <= 1.01 * seconds + 1
    if seconds >= 240:
        second, last = (max(sample.megabytes for sample in part(samples, index, 4)) for index in (1, 3))
        checks["memory is flat"] = last <= FLAT * second
    for name, holds in checks.items():
        print("ok    " if holds else "FAILED", name)
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()
