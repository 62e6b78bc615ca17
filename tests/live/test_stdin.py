"""Following a log through a pipe."""

import subprocess

import pytest
from harness import wait_for
from kafka_cluster import printed

DECLARED = "CREATE STREAM log (level TEXT, ts TIMESTAMP) WITH (connector = 'stdin');"


def line(level, second):
    return f'{{"level": "{level}", "ts": "2024-05-01T10:00:{second:02}"}}\n'


@pytest.fixture
def tail(tailrace, tmp_path):
    """Starts `tail -f app.log | tailrace run -c SQL`, and returns that and a way to add to the log."""
    log = (tmp_path / "app.log").open("w", buffering=1)
    with log, subprocess.Popen(["tail", "-f", log.name], stdout=subprocess.PIPE) as follower:
        yield lambda sql: (tailrace.start("run", "-c", sql, "--format", "json", stdin=follower.stdout), log.write)
        follower.kill()


@pytest.mark.parametrize(
    "sql",
    [
        DECLARED + "SELECT level FROM log WHERE level <> 'info' EMIT FINAL",
        "CREATE STREAM log WITH (connector = 'stdin'); SELECT level FROM log WHERE level <> 'info' EMIT FINAL",
        "SELECT level FROM '/dev/stdin' WHERE level <> 'info' EMIT FINAL",
    ],
)
def test_each_line_comes_out_as_it_is_written(tail, sql):
    query, write = tail(sql)
    write(line("error", 1))
    wait_for(lambda: printed(query), [{"level": "error"}])
    write(line("info", 2) + line("warn", 3))
    wait_for(lambda: printed(query), [{"level": "error"}, {"level": "warn"}])
    assert query.stop() == 0


def test_the_last_window_comes_out_when_the_log_falls_quiet(tail):
    query, write = (
        tail("""CREATE STREAM log (WATERMARK FOR ts AS ts) WITH (connector = 'stdin', idle_timeout = '200ms');
        SELECT count(*) AS n FROM log WINDOW TUMBLING (SIZE 1 SECOND) EMIT FINAL""")
    )
    write(line("info", 1) + line("info", 1) + line("info", 2))
    wait_for(lambda: printed(query), [{"n": 2}, {"n": 1}])


def test_a_query_without_emit_says_that_it_waits_for_the_end(tail):
    query, write = tail(DECLARED + "SELECT * FROM log")
    write(line("info", 1))
    query.wait_for_log("EMIT")


def test_plain_text_is_read_as_lines(tail):
    query, write = tail("CREATE STREAM log WITH (connector = 'stdin', format = 'lines'); SELECT * FROM log EMIT FINAL")
    lines = ['10:00:01 ERROR "sda" is full, retrying', '{"a":\t"open']
    for count, text in enumerate(lines, 1):
        write(text + "\n")
        wait_for(lambda: printed(query), [{"line": text} for text in lines[:count]])
