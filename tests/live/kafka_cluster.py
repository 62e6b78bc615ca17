"""A Kafka cluster for the tests: librdkafka's mock, which speaks the real protocol over TCP on 127.0.0.1.

It runs on threads of the test's process, so it outlives every `tailrace` that a test kills.
"""

import ctypes
import json
from pathlib import Path

import confluent_kafka
import pytest
from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition
from harness import PATIENCE

PRODUCE, FETCH = 0, 1
BROKERS = (1, 2, 3)


def _library():
    """The librdkafka that the confluent-kafka wheel bundles."""
    (path,) = Path(confluent_kafka.__file__).parent.parent.glob("confluent_kafka.libs/librdkafka*")
    library = ctypes.CDLL(str(path))
    library.rd_kafka_new.restype = library.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
    library.rd_kafka_conf_new.restype = ctypes.c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    return library


class Cluster:
    def __init__(self):
        self._library = _library()
        config = ctypes.c_void_p(self._library.rd_kafka_conf_new())
        self._library.rd_kafka_conf_set(config, b"log_level", b"3", None, 0)
        self._client = ctypes.c_void_p(self._library.rd_kafka_new(0, config, ctypes.create_string_buffer(512), 512))
        self._cluster = ctypes.c_void_p(self._library.rd_kafka_mock_cluster_new(self._client, len(BROKERS)))
        self.brokers = self._call("cluster_bootstraps").decode()
        self._producer = None

    def close(self):
        self._producer = None
        self._call("cluster_destroy")
        self._library.rd_kafka_destroy(self._client)

    def options(self, topic):
        return f"connector = 'kafka', brokers = '{self.brokers}', topic = '{topic}'"

    def create(self, topic, partitions=1):
        """Partition 0 is led by broker 1, partition 1 by broker 2, and so on in turn."""
        assert self._call("topic_create", topic, partitions, len(BROKERS)) == 0
        for partition in range(partitions):
            assert self._call("partition_set_leader", topic, partition, BROKERS[partition % len(BROKERS)]) == 0

    def delete(self, topic):
        assert self._call("topic_delete", topic) == 0
        self._producer = None

    def expire(self, topic, partition, before):
        """Deletes messages as retention would."""
        assert self._call("partition_delete_records", topic, partition, ctypes.c_int64(before)) == 0

    def down(self, *brokers):
        for broker in brokers or BROKERS:
            assert self._call("broker_set_down", broker) == 0

    def up(self, *brokers):
        for broker in brokers or BROKERS:
            assert self._call("broker_set_up", broker) == 0

    def fail_topic(self, topic, code):
        """Makes metadata show this error for a topic."""
        self._call("topic_set_error", topic, code)

    def fail_requests(self, kind, *codes):
        """Answers the next requests of a kind with these errors."""
        errors = (ctypes.c_int * len(codes))(*codes)
        self._call("push_request_errors_array", kind, ctypes.c_size_t(len(codes)), errors)

    def advertise(self, broker, port):
        """Makes the cluster tell clients that a broker is at another port."""
        self._call("broker_set_host_port", broker, "127.0.0.1", port)
        self._producer = None

    def port(self, broker):
        return int(self.brokers.split(",")[broker - 1].split(":")[1])

    def config(self, **more):
        settings = {"log_level": 0, "enable.metrics.push": False, "reconnect.backoff.max.ms": 200}
        return {"bootstrap.servers": self.brokers, **settings, **{k.replace("_", "."): v for k, v in more.items()}}

    def send(self, topic, values, partition=0, **more):
        """Writes messages and waits for them. A dictionary is written as JSON, and `None` is a tombstone."""
        if self._producer is None:
            self._producer = Producer(self.config(enable_idempotence=True, compression_type="zstd"))
        failures = []
        for value in values:
            value = json.dumps(value) if isinstance(value, dict) else value
            self._producer.produce(
                topic, value, partition=partition, on_delivery=lambda error, _: error and failures.append(error), **more
            )
        assert self._producer.flush(PATIENCE) == 0 and not failures

    def messages(self, topic):
        """All messages of a topic as `(key, value)`, partition by partition."""
        consumer = Consumer(self.config(group_id="tests", enable_partition_eof=True, fetch_wait_max_ms=10))
        open_partitions = set(consumer.list_topics(topic, PATIENCE).topics[topic].partitions)
        found = {partition: [] for partition in sorted(open_partitions)}
        consumer.assign([TopicPartition(topic, partition, confluent_kafka.OFFSET_BEGINNING) for partition in found])
        while open_partitions:
            message = consumer.poll(PATIENCE)
            assert message is not None
            if not message.error():
                found[message.partition()].append((message.key(), message.value()))
            elif message.error().code() == KafkaError._PARTITION_EOF:
                open_partitions.discard(message.partition())
        consumer.close()
        return [message for messages in found.values() for message in messages]

    def committed(self, group, topic, partitions):
        consumer = Consumer(self.config(group_id=group))
        found = consumer.committed([TopicPartition(topic, partition) for partition in range(partitions)], PATIENCE)
        consumer.close()
        return [max(partition.offset, -1) for partition in found]

    def _call(self, name, *arguments):
        arguments = [argument.encode() if isinstance(argument, str) else argument for argument in arguments]
        return getattr(self._library, f"rd_kafka_mock_{name}")(self._cluster, *arguments)


@pytest.fixture(name="kafka")
def kafka_fixture():
    cluster = Cluster()
    yield cluster
    cluster.close()


def printed(process):
    """The whole lines of JSON that a process has printed so far."""
    return [json.loads(line) for line in process.stdout.split("\n")[:-1]]
