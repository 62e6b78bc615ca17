"""A PostgreSQL sink writes each row once, whatever is killed, cut off or restored."""

import contextlib
import json
import random
import shutil
import socket
import threading
import time

import pytest
from harness import wait_for, wait_until

RUN = ("run", "--db", "db", "--snapshot-interval", "50ms", "-c")
ONCE = ("run", "--db", "db", "--until-caught-up", "-c")
TOTALS = "SELECT count(*), count(DISTINCT n) FROM out"


class Numbers:
    """A folder of files with rising numbers, which a job follows."""

    def __init__(self, folder):
        self.folder, self.count = folder / "numbers", 0
        self.folder.mkdir()
        self.add(10)

    def add(self, rows):
        hidden = self.folder / "_next"
        hidden.write_text("".join(f'{{"n": {n}}}\n' for n in range(self.count, self.count + rows)))
        hidden.rename(self.folder / f"{self.count}.json")
        self.count += rows

    @property
    def totals(self):
        return [(self.count, self.count)]


@pytest.fixture
def numbers(tailrace):
    return Numbers(tailrace.folder)


def script(url, query="SELECT n FROM numbers", options="table = 'out'", name="s"):
    return f"""CREATE STREAM numbers (n BIGINT) WITH (path = 'numbers/', format = 'json');
        CREATE SINK {name} WITH (connector = 'postgres', url = '{url}', {options}) AS {query};"""


def waiting_files(tailrace):
    return list((tailrace.folder / "db").glob("outbox/*/*.arrows"))


def test_kill_at_any_moment(tailrace, postgres, numbers):
    grouped = "SELECT n % 7 AS k, count(*) FROM numbers GROUP BY 1"
    jobs = script(postgres.url) + script(postgres.url, grouped, "table = 'counts', key = 'k'", "counts")
    chance = random.Random(7)
    for _ in range(8):
        before = postgres.rows(TOTALS) or [(0, 0)]
        process = tailrace.start(*RUN, jobs)
        process.wait_until(lambda before=before: numbers.add(50) or postgres.rows(TOTALS) > before, "rows arrived")
        numbers.add(3000)
        time.sleep(chance.uniform(0, 0.2))
        process.kill()
    tailrace.run(*ONCE, jobs)
    assert postgres.sql(TOTALS) == numbers.totals
    assert postgres.sql("SELECT * FROM counts ORDER BY 1") == postgres.sql(
        grouped.replace("numbers", "out") + " ORDER BY 1"
    )


def test_an_outage_delays_the_sink_alone_and_outlasts_a_kill(tailrace, postgres, numbers):
    jobs = script(postgres.url) + "CREATE SINK files WITH (path = 'copy/', format = 'json') AS SELECT n FROM numbers"
    process = tailrace.start(*RUN, jobs)
    wait_for(lambda: postgres.rows(TOTALS), numbers.totals)
    postgres.stop()
    numbers.add(100)
    process.wait_for_log("trying again")
    numbers.add(100)
    copied = (tailrace.folder / "copy").glob
    wait_for(lambda: sum(len(path.read_text().splitlines()) for path in copied("*.json")), numbers.count)
    process.kill()

    process = tailrace.start(*RUN, jobs)
    process.wait_for_log("trying again")
    assert process.stop() == 0 and waiting_files(tailrace)

    process = tailrace.start(*RUN, jobs)
    process.wait_for_log("trying again")
    postgres.start()
    wait_for(lambda: postgres.rows(TOTALS), numbers.totals)
    wait_for(lambda: waiting_files(tailrace), [])


def test_a_long_outage_stops_the_job_reading(tailrace, postgres, numbers):
    # Without --db, 32 snapshots may wait. The second job shows how many have passed.
    jobs = script(postgres.url) + "CREATE SINK files WITH (path = 'copy/', format = 'json') AS SELECT n FROM numbers"
    postgres.stop()
    process = tailrace.start("run", "--snapshot-interval", "10ms", "-c", jobs)
    process.wait_until(lambda: numbers.add(1) or len(list(tailrace.folder.glob("copy/*.json"))) > 50, "50 snapshots")
    postgres.start()
    wait_for(lambda: postgres.rows(TOTALS), numbers.totals)
    [(transactions,)] = postgres.sql("SELECT count(DISTINCT xmin::text) FROM out")
    assert 32 <= transactions < 45


class LosingProxy:
    """Passes all on to the server, but cuts the connection in place of the answer to the first COMMIT of rows."""

    def __init__(self, port):
        self.listener, self.port, self.lost = socket.create_server(("127.0.0.1", 0)), port, 0
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self.listener.accept()[0], socket.create_connection(("127.0.0.1", self.port))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self.forward, args=ends, daemon=True).start()

    def forward(self, source, target):
        has_rows = False
        with contextlib.suppress(OSError), source:
            while data := source.recv(65536):
                has_rows |= b"COPY 10\0" in data
                if has_rows and b"COMMIT\0" in data and not self.lost:
                    self.lost += 1
                    break
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("flags", [[], ["--db", "db"]])
def test_a_lost_answer_to_commit_repeats_nothing(tailrace, postgres, numbers, flags):
    proxy = LosingProxy(postgres.port)
    with proxy.listener:
        url = postgres.url.replace(str(postgres.port), str(proxy.listener.getsockname()[1])) + "?sslmode=disable"
        tailrace.rows(script(url), *flags)
    assert proxy.lost == 1
    assert postgres.sql(TOTALS) == numbers.totals


def test_a_refused_row_fails_the_job_until_the_table_is_mended(tailrace, postgres, numbers):
    postgres.sql("CREATE TABLE out (n bigint CONSTRAINT small CHECK (n < 5))")
    process = tailrace.start(*RUN, script(postgres.url))
    assert process.wait() == 1 and 'violates check constraint "small"' in process.stderr
    assert postgres.sql(TOTALS) == [(0, 0)]
    postgres.sql("ALTER TABLE out DROP CONSTRAINT small")
    tailrace.run(*ONCE, script(postgres.url))
    assert postgres.sql(TOTALS) == numbers.totals


def test_waiting_rows_follow_a_new_address_and_go_with_the_sink(tailrace, postgres, numbers):
    wrong = script(postgres.url + "_missing")
    assert "does not exist" in tailrace.run(*ONCE, wrong, status=1).stderr
    tailrace.run(*ONCE, script(postgres.url).replace("CREATE SINK", "CREATE OR REPLACE SINK"))
    assert postgres.sql(TOTALS) == numbers.totals

    postgres.sql("ALTER TABLE out ADD CHECK (n < 10)")
    numbers.add(5)
    tailrace.run(*ONCE, "", status=1)
    assert waiting_files(tailrace)
    assert "had not taken" in tailrace.run(*ONCE, "DROP SINK s").stderr
    assert not waiting_files(tailrace)


def newest_snapshot(tailrace):
    listed = tailrace.run("state", "list", "--db", "db", "--format", "json").stdout
    return max(next(iter(json.loads(line).values())) for line in listed.splitlines())


@pytest.mark.parametrize("how", ["restore", "copy"])
def test_a_database_that_went_back_does_not_append_again_unasked(tailrace, postgres, numbers, how):
    jobs = script(postgres.url) + script(postgres.url, options="table = 'keyed', key = 'n'", name="keyed")
    tailrace.run(*ONCE, jobs)
    number, db = newest_snapshot(tailrace), tailrace.folder / "db"
    backup = shutil.copytree(db, tailrace.folder / "backup")
    numbers.add(5)
    tailrace.run(*ONCE, jobs)
    if how == "restore":
        tailrace.run("state", "restore", number, "--db", "db")
    else:
        shutil.rmtree(db)
        backup.rename(db)
    error = tailrace.run(*ONCE, jobs, status=1).stderr
    assert "was restored or copied" in error and "keys are written again" in error
    assert postgres.sql(TOTALS) == numbers.totals

    postgres.sql("DELETE FROM out WHERE n >= 10; DELETE FROM tailrace_sinks WHERE target = 'out'")
    tailrace.run(*ONCE, jobs)
    assert postgres.sql(TOTALS) == postgres.sql(TOTALS.replace("out", "keyed")) == numbers.totals


def test_a_server_that_went_back_is_noticed(tailrace, postgres, numbers):
    tailrace.run(*ONCE, script(postgres.url))
    postgres.sql("CREATE TABLE backup AS TABLE tailrace_sinks")
    numbers.add(5)
    tailrace.run(*ONCE, "")
    postgres.sql("DELETE FROM out WHERE n >= 10; DELETE FROM tailrace_sinks; INSERT INTO tailrace_sinks TABLE backup")
    numbers.add(5)
    assert "has lost commits" in tailrace.run(*ONCE, "", status=1).stderr
    postgres.sql("DELETE FROM tailrace_sinks")
    tailrace.run(*ONCE, "")
    assert postgres.sql("SELECT n FROM out WHERE n >= 10 ORDER BY n") == [(n,) for n in range(15, 20)]


def test_a_damaged_outbox_is_an_error(tailrace, postgres, numbers):
    postgres.stop()
    process = tailrace.start(*RUN, script(postgres.url))
    [file] = wait_until(lambda: waiting_files(tailrace))
    assert process.stop() == 0
    file.write_bytes(file.read_bytes()[:-20])
    postgres.start()
    assert "is damaged" in tailrace.run(*ONCE, "", status=1).stderr
