"""Replays of Kafka topics: columns, formats, bad messages, where reading starts and ends, and errors."""

import json

import pytest
from confluent_kafka import KafkaError, Producer
from harness import PATIENCE, free_port
from kafka_cluster import FETCH, kafka_fixture  # noqa: F401
from kafka_proxy import Proxy


def numbers(tailrace, options, *flags):
    rows = tailrace.rows(f"CREATE STREAM s (n BIGINT) WITH ({options}); SELECT n FROM s ORDER BY n", *flags)
    return [row["n"] for row in rows]


def test_columns_are_inferred_and_the_envelope_is_hidden(tailrace, kafka):
    kafka.create("t", 3)
    kafka.send(
        "t", [{"n": 1, "at": "2024-05-01T10:00:00"}, '{\n  "n": 2,\n  "tags": ["a"]\n}'], key="k", timestamp=1500
    )
    kafka.send("t", [{"n": 2.5}], partition=2, timestamp=2000)
    stream = f"CREATE STREAM s WITH ({kafka.options('t')});"
    assert tailrace.rows(stream + "SELECT * FROM s ORDER BY n") == [
        {"n": 1, "at": "2024-05-01T10:00:00", "tags": None},
        {"n": 2, "at": None, "tags": ["a"]},
        {"n": 2.5, "at": None, "tags": None},
    ]
    assert tailrace.rows(stream + "SELECT _key, _partition, _offset, _timestamp FROM s ORDER BY n") == [
        {"_key": "k", "_partition": 0, "_offset": 0, "_timestamp": "1970-01-01T00:00:01.500"},
        {"_key": "k", "_partition": 0, "_offset": 1, "_timestamp": "1970-01-01T00:00:01.500"},
        {"_key": None, "_partition": 2, "_offset": 0, "_timestamp": "1970-01-01T00:00:02"},
    ]


def test_declaring_the_key_shows_it_and_keeps_its_bytes(tailrace, kafka):
    kafka.create("t")
    kafka.send("t", [{"n": 1}], key=b"\xff\x00")
    sql = f"CREATE STREAM s (_key BYTEA, n INT) WITH ({kafka.options('t')}); SELECT * REPLACE (encode(_key, 'hex') AS _key) FROM s"
    assert tailrace.rows(sql) == [{"_key": "ff00", "n": 1}]


@pytest.mark.parametrize("step_rows", ["1", "1000"])
def test_a_bad_message_spoils_no_other(tailrace, kafka, tmp_path, step_rows):
    kafka.create("json")
    kafka.send("json", [{"n": 1}, '{"n": "open', {"n": 2}, {"n": "x"}, None, "", b"\0\0\0\0\1\2", '{"n":3}\n{"n":4}'])
    kafka.create("csv")
    kafka.send("csv", ["n;text", '1;"a\nb"', '2;"open', "3;c", "4", "5;1.234\r\n"])
    skipping = "on_error = 'skip', rejects = 'rejects.json'"
    assert numbers(tailrace, f"{kafka.options('json')}, {skipping}", "--step-rows", step_rows) == [1, 2, 3, 4]
    csv = (
        f"CREATE STREAM s (n INT, text TEXT) WITH ({kafka.options('csv')}, format = 'csv', delimiter = ';', {skipping})"
    )
    rows = tailrace.rows(csv + "; SELECT * FROM s ORDER BY n", "--step-rows", step_rows)
    assert [tuple(row.values()) for row in rows] == [(1, "a\nb"), (3, "c"), (5, "1.234")]
    rejected = [json.loads(line) for line in (tmp_path / "rejects.json").read_text().splitlines()]
    assert [(row["source"].split()[-1], row["offset"]) for row in rejected] == [
        *[("json", offset) for offset in (1, 3, 6)],
        *[("csv", offset) for offset in (2, 4)],
    ]
    error = tailrace.error(f"CREATE STREAM s (n INT) WITH ({kafka.options('json')}); SELECT * FROM s")
    assert "offset 1 of partition 0 of topic json" in error and "on_error" in error


def test_tombstones_can_be_kept(tailrace, kafka):
    kafka.create("t")
    kafka.send("t", [{"n": 1}, None, {"n": 3}], key="k")
    sql = f"CREATE STREAM s (n INT) WITH ({kafka.options('t')}, tombstones = 'keep'); SELECT _key, n FROM s ORDER BY _offset"
    assert tailrace.rows(sql) == [{"_key": "k", "n": n} for n in (1, None, 3)]


def test_each_partition_has_its_own_watermark(tailrace, kafka):
    kafka.create("t", 2)
    kafka.send("t", [{"t": 100}, {"t": 200}, {"t": 150}], partition=0)
    kafka.send("t", [{"t": 1}, {"t": 2}], partition=1)
    sql = f"""CREATE STREAM s (t BIGINT, ts AS to_timestamp_seconds(t), WATERMARK FOR ts AS ts) WITH ({kafka.options("t")});
        SELECT t, to_unixtime(_watermark) AS w FROM s ORDER BY t"""
    expected = [(1, None), (2, 1), (100, None), (150, 200), (200, 100)]
    for step_rows in ("1", "1000"):
        assert [tuple(row.values()) for row in tailrace.rows(sql, "--step-rows", step_rows)] == expected


def test_start(tailrace, kafka):
    kafka.create("t", 2)
    for second in range(1, 7):
        kafka.send("t", [{"n": second}], partition=second % 2, timestamp=1000 * second)
    assert numbers(tailrace, kafka.options("t") + ", start = '1970-01-01 00:00:04'") == [4, 5, 6]
    assert numbers(tailrace, kafka.options("t") + ", start = 'latest'") == []
    kafka.expire("t", 1, before=2)
    assert numbers(tailrace, kafka.options("t")) == [2, 4, 5, 6]


def test_the_timestamp_can_be_the_event_time(tailrace, kafka):
    kafka.create("t")
    for second in (1, 2, 11, 25):
        kafka.send("t", [{"n": second}], timestamp=1000 * second)
    sql = f"""CREATE STREAM s (n INT, WATERMARK FOR _timestamp AS _timestamp) WITH ({kafka.options("t")});
        SELECT sum(n) AS total FROM s WINDOW TUMBLING (SIZE 10 SECONDS) ORDER BY window_start"""
    assert [row["total"] for row in tailrace.rows(sql)] == [3, 11, 25]
    assert [row["total"] for row in tailrace.rows(sql, "--from", "1970-01-01 00:00:02")] == [2, 11, 25]


def test_a_replay_ends_behind_a_transaction_marker_and_asks_only_for_what_is_committed(tailrace, kafka):
    kafka.create("t")
    producer = Producer(kafka.config(transactional_id="tests"))
    producer.init_transactions(PATIENCE)
    for n in (1, 2):
        producer.begin_transaction()
        producer.produce("t", json.dumps({"n": n}))
        producer.commit_transaction(PATIENCE)
    del producer
    with Proxy(kafka) as proxy:
        sql = f"CREATE STREAM s (n INT) WITH ({proxy.options('t')}); SELECT n, _offset FROM s ORDER BY n"
        assert tailrace.rows(sql) == [{"n": 1, "_offset": 0}, {"n": 2, "_offset": 2}]
        assert proxy.isolation_levels == {1}


def test_many_messages_pass_through_a_small_buffer_and_failed_fetches(tailrace, kafka):
    kafka.create("t", 2)
    for partition in (0, 1):
        kafka.send("t", ({"n": n} for n in range(partition, 60_000, 2)), partition)
    kafka.fail_requests(FETCH, KafkaError.NOT_LEADER_FOR_PARTITION, KafkaError.REQUEST_TIMED_OUT, KafkaError._TRANSPORT)
    sql = f"CREATE STREAM s (n BIGINT) WITH ({kafka.options('t')}); SELECT count(*) AS n, sum(n) AS total FROM s"
    assert tailrace.rows(sql, "--memory-limit", "4MB") == [{"n": 60_000, "total": sum(range(60_000))}]


def test_a_replay_says_why_it_cannot_read(tailrace, kafka):
    def error(options):
        return tailrace.error(f"CREATE STREAM s (n INT) WITH ({options}); SELECT * FROM s")

    nobody = f"connector = 'kafka', brokers = '127.0.0.1:{free_port()}', topic = 't', outage_timeout = '1s'"
    assert "Connection refused" in error(nobody).split("error:")[1]
    assert "out of reach" in tailrace.error(f"CREATE STREAM s WITH ({nobody})")
    kafka.fail_topic("missing", KafkaError.UNKNOWN_TOPIC_OR_PART)
    assert "cannot read topic missing: there is no such topic" in error(kafka.options("missing"))
    kafka.fail_topic("private", KafkaError.TOPIC_AUTHORIZATION_FAILED)
    assert "ACL" in error(kafka.options("private"))
    kafka.create("empty")
    assert "declare the columns" in tailrace.error(f"CREATE STREAM s WITH ({kafka.options('empty')})")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("topic = 't'", "needs the option brokers"),
        ("brokers = '127.0.0.1:1', topik = 't'", "did you mean topic?"),
        ("brokers = '127.0.0.1:1', topic = 'a,b'", "one name"),
        ("brokers = 'ssl://127.0.0.1:1', topic = 't'", "host:port"),
        ("brokers = '127.0.0.1:1', topic = 't', format = 'parquet'", "json, csv"),
        ("brokers = '127.0.0.1:1', topic = 't', delimiter = ';'", "does not apply to JSON"),
        ("brokers = '127.0.0.1:1', topic = 't', sasl_username = 'u'", "needs sasl_password"),
        ("brokers = '127.0.0.1:1', topic = 't', tls = false, tls_ca = 'ca.pem'", "does not apply with tls = false"),
        ("brokers = '127.0.0.1:1', topic = 't', tls_ca = 'ca.pem'", "cannot read ca.pem"),
    ],
)
def test_wrong_options(tailrace, options, words):
    assert words in tailrace.error(f"CREATE STREAM s (n INT) WITH (connector = 'kafka', {options}); SELECT * FROM s")


def test_every_compression_and_a_message_larger_than_a_fetch(tailrace, kafka):
    kafka.create("t")
    for codec in ("gzip", "snappy", "lz4", "zstd", "none"):
        producer = Producer(kafka.config(compression_type=codec, message_max_bytes=4_000_000))
        producer.produce("t", codec + ', "' + "x" * 2_000_000)
        assert producer.flush(PATIENCE) == 0
    sql = f"""CREATE STREAM s WITH ({kafka.options("t")}, format = 'lines');
        SELECT split_part(line, ',', 1) AS codec FROM s WHERE length(line) > 2000000 ORDER BY _offset"""
    assert [row["codec"] for row in tailrace.rows(sql)] == ["gzip", "snappy", "lz4", "zstd", "none"]
