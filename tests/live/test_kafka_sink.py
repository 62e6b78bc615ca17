"""The Kafka sink, and its guarantee under kill -9 and outages."""

import itertools
import json
import random

from confluent_kafka import KafkaError, Producer
from harness import PATIENCE, wait_for
from kafka_cluster import PRODUCE, kafka_fixture  # noqa: F401

FAST = ("--db", "db", "--snapshot-interval", "100ms")


def by_key(messages):
    found = {}
    for key, value in messages:
        found.setdefault(key.decode(), []).append(value and json.loads(value))
    return found


def compacted(messages):
    return {key: values[-1] for key, values in by_key(messages).items() if values[-1] is not None}


def test_an_update_is_one_message_and_a_withdrawal_a_tombstone(tailrace, kafka):
    kafka.create("out", 3)
    sql = f"""CREATE TABLE t (id INT PRIMARY KEY, v TEXT);
        CREATE SINK s WITH ({kafka.options("out")}, key = 'id') AS SELECT * FROM t;
        INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c'); SNAPSHOT;
        UPDATE t SET v = 'x' WHERE id = 1; UPDATE t SET v = 'y' WHERE id = 1; DELETE FROM t WHERE id = 2;
        DELETE FROM t WHERE id = 3; INSERT INTO t VALUES (3, 'c'), (4, 'd'); DELETE FROM t WHERE id = 4;"""
    tailrace.run("replay", "-c", sql)
    assert by_key(kafka.messages("out")) == {
        "1": [{"id": 1, "v": "a"}, {"id": 1, "v": "y"}],
        "2": [{"id": 2, "v": "b"}, None],
        "3": [{"id": 3, "v": "c"}],
    }


def test_keys_and_formats(tailrace, kafka):
    rows = "(VALUES ('a', 1, 'x\ny'), ('a', 1, 'x\ny'), (NULL, 2, 'say \"z\"')) v(k, n, text)"
    sinks = {"plain": "", "one": ", key = 'K', format = 'csv'", "two": ", key = 'n, k'"}
    for topic in sinks:
        kafka.create(topic)
    sql = ";".join(
        f"CREATE SINK {t} WITH ({kafka.options(t)}{more}) AS SELECT * FROM {rows}" for t, more in sinks.items()
    )
    tailrace.run("replay", "-c", sql)
    values = [b'{"k":"a","n":1,"text":"x\\ny"}'] * 2 + [b'{"k":null,"n":2,"text":"say \\"z\\""}']
    assert kafka.messages("plain") == [(None, value) for value in values]
    assert kafka.messages("one") == [(b"a", b'a,1,"x\ny"')] * 2 + [(b"\\N", b',2,"say ""z"""')]
    assert kafka.messages("two") == list(zip([b'{"n":1,"k":"a"}'] * 2 + [b'{"n":2,"k":null}'], values))
    assert "did you mean text?" in tailrace.error(
        f"CREATE SINK s WITH ({kafka.options('one')}, key = 'texd') AS SELECT * FROM {rows}"
    )


def test_a_key_has_the_partition_that_java_would_give_it(tailrace, kafka):
    kafka.create("ours", 5)
    kafka.create("theirs", 5)
    keys = [f"key{n}" for n in range(20)]
    rows = ", ".join(f"('{key}')" for key in keys)
    tailrace.run(
        "replay", "-c", f"CREATE SINK s WITH ({kafka.options('ours')}, key = 'k') AS FROM (VALUES {rows}) v(k)"
    )
    producer = Producer(kafka.config(partitioner="murmur2"))
    for key in keys:
        producer.produce("theirs", "", key)
    assert producer.flush(PATIENCE) == 0
    assert [key for key, _ in kafka.messages("ours")] == [key for key, _ in kafka.messages("theirs")]


def test_stopping_and_rerunning_repeats_nothing(tailrace, kafka):
    kafka.create("in")
    kafka.create("out")
    sql = f"""CREATE STREAM s (n INT) WITH ({kafka.options("in")}, group = 'g');
        CREATE SINK copied WITH ({kafka.options("out")}) AS SELECT n FROM s; SELECT n FROM s EMIT CHANGES"""
    kafka.fail_requests(PRODUCE, KafkaError.NOT_ENOUGH_REPLICAS, KafkaError._TRANSPORT)
    for n in range(3):
        kafka.send("in", [{"n": n}])
        job = tailrace.start("run", "-c", sql, "--db", "db", "--snapshot-interval", "1h", "--format", "csv")
        job.wait_until(lambda job=job, n=n: f"+,{n}" in job.stdout)
        assert job.stop() == 0
        # The sink has a consumer of its own, which may have read nothing yet. Then no offset is committed.
        assert len(kafka.messages("out")) == max(0, kafka.committed("g", "in", 1)[0])
    tailrace.run("run", "--db", "db", "--until-caught-up", "-c", "SELECT 1")
    assert [json.loads(value)["n"] for _, value in kafka.messages("out")] == [0, 1, 2]


def test_a_refused_message_fails_the_job_and_is_kept(tailrace, kafka):
    kafka.create("out")
    kafka.fail_requests(PRODUCE, KafkaError.MSG_SIZE_TOO_LARGE)
    sql = f"CREATE SINK s WITH ({kafka.options('out')}) AS SELECT 1 AS n"
    assert "max.message.bytes" in tailrace.error(sql, "--db", "db")
    tailrace.run("replay", "-c", sql, "--db", "db")
    assert kafka.messages("out") == [(None, b'{"n":1}')]


def test_a_replay_gives_up_on_brokers_that_are_down_and_a_rerun_delivers(tailrace, kafka):
    kafka.create("out")
    kafka.down()
    sql = f"CREATE SINK s WITH ({kafka.options('out')}, outage_timeout = '2s') AS SELECT 1 AS n"
    assert "out of reach" in tailrace.error(sql, "--db", "db")
    kafka.up()
    tailrace.run("replay", "-c", sql.replace("'2s'", "'1m'").replace("CREATE", "CREATE OR REPLACE"), "--db", "db")
    assert kafka.messages("out") == [(None, b'{"n":1}')]


def test_the_guarantee_holds_under_kill_9_and_an_outage(tailrace, kafka, tmp_path):
    """A key is shown while its count is odd, so keys come and go, and a message sent too early would stay for ever."""
    for topic in ("odd", "all"):
        kafka.create(topic, 3)
    (tmp_path / "in").mkdir()
    sql = f"""CREATE STREAM s (id INT, k TEXT) WITH (path = 'in/', format = 'json');
        CREATE SINK odd WITH ({kafka.options("odd")}, key = 'k') AS
            SELECT k, count(*) AS n FROM s GROUP BY k HAVING count(*) % 2 = 1;
        CREATE SINK copied WITH ({kafka.options("all")}) AS SELECT id FROM s"""
    chance, keys = random.Random(7), []

    def add_rows():
        first = len(keys)
        keys.extend(f"k{chance.randrange(40)}" for _ in range(300))
        lines = (json.dumps({"id": id, "k": keys[id]}) + "\n" for id in range(first, len(keys)))
        (tmp_path / "in" / f"{first}.json").write_text("".join(lines))

    def ids():
        return [json.loads(value)["id"] for _, value in kafka.messages("all")]

    for life in range(5):
        job = tailrace.start("run", "-c", sql, *FAST, "--step-rows", str(7 + 20 * life))
        add_rows()
        job.wait_until(lambda: len(keys) - 1 in ids(), "the rows arrived")
        # One partition's messages cannot arrive, so the kill comes in the middle of a delivery.
        kafka.down(*([1 + life % 3] if life != 2 else []))
        add_rows()
        job.wait_for_log("cannot write to topic")
        if life != 2:
            job.kill()
        kafka.up()
        if life == 2:
            job.wait_for_log("can write to topic")
            job.kill()
    job = tailrace.start("run", "-c", sql, *FAST)
    wait_for(
        lambda: compacted(kafka.messages("odd")), {k: {"k": k, "n": keys.count(k)} for k in keys if keys.count(k) % 2}
    )
    wait_for(lambda: set(ids()), set(range(len(keys))))
    repeats = 0
    for values in by_key(kafka.messages("odd")).values():
        distinct = [value for value, _ in itertools.groupby(values)]
        counts = [value["n"] for value in distinct if value]
        assert counts == sorted(set(counts)), "a key went back to an earlier value"
        repeats += len(values) - len(distinct)
    assert repeats > 0, "no kill came during a delivery"


def test_a_stop_during_an_outage_is_clean_and_keeps_the_messages(tailrace, kafka):
    kafka.create("out")
    kafka.down()
    sql = f"CREATE STREAM s (n INT); CREATE SINK copied WITH ({kafka.options('out')}) AS SELECT * FROM s;"
    job = tailrace.start("run", "-c", sql + "INSERT INTO s VALUES (1)", *FAST)
    job.wait_for_log("cannot write to topic out")
    assert job.stop() == 0
    kafka.up()
    tailrace.run("run", "-c", sql, "--db", "db", "--until-caught-up")
    assert kafka.messages("out") == [(None, b'{"n":1}')]
