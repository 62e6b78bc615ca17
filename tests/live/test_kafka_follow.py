"""Following a topic: idleness, outages, new partitions, restarts, lost offsets and the consumer group."""

import time

import pytest
from harness import wait_for
from kafka_cluster import kafka_fixture, printed  # noqa: F401
from kafka_proxy import Proxy

TIMED = "t BIGINT, ts AS to_timestamp_seconds(t), WATERMARK FOR ts AS ts"
FAST = ("--db", "db", "--snapshot-interval", "100ms")


def follow_windows(tailrace, options, size):
    sql = f"""CREATE STREAM s ({TIMED}) WITH ({options});
        SELECT to_unixtime(window_start) AS start, count(*) AS n FROM s WINDOW TUMBLING (SIZE {size} SECONDS) EMIT FINAL"""
    query = tailrace.start("run", "-c", sql, "--format", "json")
    query.wait_for_log("following topic")
    return query


def copying(options):
    return f"""CREATE STREAM s (n BIGINT) WITH ({options}, group = 'g');
        CREATE MATERIALIZED VIEW copied AS SELECT count(*) AS n, sum(n) AS total FROM s;"""


def catch_up(tailrace, sql, status=0):
    return tailrace.run("run", "-c", sql, "--db", "db", "--until-caught-up", "--format", "csv", status=status)


def test_a_window_waits_for_every_partition(tailrace, kafka):
    kafka.create("t", 2)
    kafka.send("t", [{"t": 1}, {"t": 100}], partition=0)
    query = follow_windows(tailrace, kafka.options("t"), 10)
    kafka.send("t", [{"t": 2}, {"t": 3}, {"t": 10}], partition=1)
    wait_for(lambda: printed(query), [{"start": 0, "n": 3}])


def test_idle_partitions_let_the_last_window_out(tailrace, kafka):
    kafka.create("t", 2)
    kafka.send("t", [{"t": 0}, {"t": 0}, {"t": 5}])
    query = follow_windows(tailrace, kafka.options("t") + ", idle_timeout = '500ms'", 1)
    wait_for(lambda: printed(query), [{"start": 0, "n": 2}, {"start": 5, "n": 1}])


def test_an_outage_is_not_idleness(tailrace, kafka):
    kafka.create("t")
    kafka.send("t", [{"t": 0}, {"t": 4}])
    query = follow_windows(tailrace, kafka.options("t") + ", idle_timeout = '1s'", 4)
    wait_for(lambda: printed(query), [{"start": 0, "n": 1}])
    kafka.down()
    query.wait_for_log("cannot read topic t, and will keep trying")
    # Longer than the open window, which the clock would close.
    time.sleep(5)
    kafka.up()
    kafka.send("t", [{"t": 7}])
    wait_for(lambda: printed(query), [{"start": 0, "n": 1}, {"start": 4, "n": 2}])
    assert "late" not in query.stderr


def test_a_job_waits_for_brokers_that_are_down_when_it_starts(tailrace, kafka):
    kafka.create("t")
    kafka.send("t", [{"n": 1}])
    kafka.down()
    job = tailrace.start("run", "-c", copying(kafka.options("t")), "--snapshot-interval", "100ms")
    job.wait_for_log("will keep trying")
    kafka.up()
    # Without a database the group is told too.
    wait_for(lambda: kafka.committed("g", "t", 1), [1])


def test_partitions_that_are_added_are_read_whole(tailrace, kafka):
    kafka.create("t", 3)
    for partition in range(3):
        kafka.send("t", [{"n": 10**partition}], partition)
    with Proxy(kafka) as proxy:
        proxy.partitions, sql = 1, copying(proxy.options("t"))
        job = tailrace.start("run", "-c", sql, *FAST)
        wait_for(lambda: kafka.committed("g", "t", 1), [1])
        proxy.partitions = 2
        wait_for(lambda: kafka.committed("g", "t", 2), [1, 1])
        job.kill()
        proxy.partitions = 3
        assert catch_up(tailrace, sql + "SELECT * FROM copied").stdout.split() == ["n,total", "3,111"]


def test_offsets_come_from_the_snapshot_and_go_to_the_group(tailrace, kafka):
    kafka.create("t", 2)
    kafka.send("t", [{"n": 1}, {"n": 2}, None])
    sql = copying(kafka.options("t"))
    catch_up(tailrace, sql)
    assert kafka.committed("g", "t", 2) == [3, 0]
    kafka.send("t", [{"n": 4}], partition=1)
    elsewhere = sql.replace("CREATE STREAM", "CREATE OR REPLACE STREAM").replace("'g'", "'other'")
    assert catch_up(tailrace, elsewhere + "SELECT * FROM copied").stdout.split() == ["n,total", "3,7"]
    assert (kafka.committed("g", "t", 2), kafka.committed("other", "t", 2)) == ([3, 0], [3, 1])


def test_latest_is_settled_once(tailrace, kafka):
    kafka.create("t")
    kafka.send("t", [{"n": 1}])
    sql = copying(kafka.options("t") + ", start = 'latest'")
    job = tailrace.start("run", "-c", sql, *FAST)
    wait_for(lambda: kafka.committed("g", "t", 1), [1])
    job.kill()
    kafka.send("t", [{"n": 2}])
    assert catch_up(tailrace, sql + "SELECT * FROM copied").stdout.split() == ["n,total", "1,2"]


def test_an_offset_lost_to_retention_is_an_error(tailrace, kafka):
    kafka.create("t")
    kafka.send("t", [{"n": 1}])
    sql = copying(kafka.options("t"))
    catch_up(tailrace, sql)
    for n in (2, 4):
        kafka.send("t", [{"n": n}])
    kafka.expire("t", 0, before=2)
    error = catch_up(tailrace, sql, status=1).stderr
    assert "offset 1 of partition 0 of topic t was lost" in error and "RESET JOB" in error
    assert catch_up(tailrace, "RESET JOB copied; SELECT * FROM copied").stdout.split() == ["n,total", "1,4"]


@pytest.mark.parametrize("is_running", [False, True])
def test_a_topic_that_was_created_anew_is_an_error(tailrace, kafka, is_running):
    kafka.create("t")
    kafka.send("t", [{"n": 1}])
    command = ("run", "-c", copying(kafka.options("t")), *FAST)
    job = tailrace.start(*command)
    wait_for(lambda: kafka.committed("g", "t", 1), [1])
    if not is_running:
        assert job.stop() == 0
    kafka.delete("t")
    kafka.create("t")
    kafka.send("t", [{"n": 2}, {"n": 3}])
    job = job if is_running else tailrace.start(*command)
    assert job.wait() == 1
    assert "RESET JOB" in job.stderr


def test_a_backfill_does_not_hold_back_a_run_that_stops_when_caught_up(tailrace, kafka, tmp_path):
    kafka.create("t")
    kafka.send("t", [{"t": 9}, {"t": 12}, {"t": 25}])
    (tmp_path / "history.csv").write_text("t\n1\n9\n12\n")
    backfill = "backfill = 'history.csv', cutover = '1970-01-01 00:00:10'"
    sql = f"""CREATE STREAM s ({TIMED}) WITH ({kafka.options("t")}, {backfill});
        CREATE STREAM closed AS SELECT sum(t) AS total FROM s WINDOW TUMBLING (SIZE 10 SECONDS); SELECT * FROM closed"""
    assert catch_up(tailrace, sql).stdout.split() == ["total", "10", "12"]
    kafka.send("t", [{"t": 26}, {"t": 30}])
    assert catch_up(tailrace, sql).stdout.split() == ["total", "10", "12", "51"]


def test_a_table_whose_brokers_are_down_holds_up_only_its_own_job(tailrace, kafka):
    kafka.create("names")
    kafka.send("names", [{"n": 1, "name": "one"}])
    kafka.down()
    sql = f"""CREATE TABLE names (n INT, name TEXT) WITH ({kafka.options("names")}, outage_timeout = '1h');
        CREATE STREAM s (n INT); CREATE STREAM named AS SELECT name FROM s JOIN names USING (n);
        INSERT INTO s VALUES (1); SELECT count(*) AS n FROM s; SELECT * FROM named EMIT FINAL"""
    job = tailrace.start("run", "-c", sql, "--format", "json")
    wait_for(lambda: printed(job), [{"n": 1}])
    kafka.up()
    wait_for(lambda: printed(job), [{"n": 1}, {"name": "one"}])
