"""TLS and SASL, through a proxy in front of the brokers, and where their secrets must not appear."""

import json

import psycopg
import pytest
from kafka_cluster import kafka_fixture  # noqa: F401
from kafka_proxy import Proxy
from serving import Server

PASSWORD = "only-for-kafka-tests"
LOGIN = "sasl_username = 'tester', sasl_password = '${KAFKA_PASSWORD}'"


@pytest.fixture(autouse=True)
def topic(kafka):
    kafka.create("t")
    kafka.send("t", [{"n": 1}])


def query(options):
    return f"CREATE STREAM s (n INT) WITH ({options}); SELECT * FROM s"


def test_tls_checks_the_broker(tailrace, kafka, certificates):
    with Proxy(kafka, certificates) as proxy:
        assert tailrace.rows(query(f"{proxy.options('t')}, tls_ca = '{certificates.authority}'")) == [{"n": 1}]
        for trust in ("tls = true", f"tls_ca = '{certificates.other_authority}'"):
            assert "certificate verify failed" in tailrace.error(query(f"{proxy.options('t')}, {trust}"))


def test_tls_with_a_certificate_of_the_client(tailrace, kafka, certificates):
    with Proxy(kafka, certificates, asks_for_certificate=True) as proxy:
        options = f"{proxy.options('t')}, tls_ca = '{certificates.authority}'"
        own = f"tls_certificate = '{certificates.certificate}', tls_key = '{certificates.key}'"
        assert tailrace.rows(query(f"{options}, {own}")) == [{"n": 1}]
        assert "cannot read topic t" in tailrace.error(query(f"{options}, outage_timeout = '2s'"))


def test_sasl_over_tls_reads_and_writes_and_leaves_no_secret(tailrace, kafka, certificates, tmp_path):
    kafka.create("out")
    with Proxy(kafka, certificates, login=("tester", PASSWORD)) as proxy:
        shared = f"connector = 'kafka', brokers = '${{BROKERS}}', tls_ca = '{certificates.authority}', {LOGIN}"
        sql = f"""CREATE STREAM s WITH ({shared}, topic = 't', group = 'g');
            CREATE SINK copied WITH ({shared}, topic = 'out') AS SELECT * FROM s; SHOW CREATE s; SHOW CREATE copied"""
        brokers = [f"127.0.0.1:{port}" for port in proxy.ports[:2]]
        env = {"BROKERS": ",".join(brokers), "KAFKA_PASSWORD": PASSWORD, "TAILRACE_LOG": "trace"}
        done = tailrace.run("replay", "-c", sql, "--db", "db", "--format", "csv", env=env)
        refused = tailrace.error(sql, env={**env, "KAFKA_PASSWORD": PASSWORD + "-not"})
    assert "${KAFKA_PASSWORD}" in done.stdout and "check sasl_mechanism" in refused
    stored = [path.read_text(errors="replace") for path in (tmp_path / "db").rglob("*") if path.is_file()]
    for secret in (PASSWORD, *brokers):
        assert not any(secret in text for text in (done.stdout, done.stderr, refused, *stored))
    assert (kafka.messages("out"), kafka.committed("g", "t", 1)) == ([(None, b'{"n":1}')], [1])


def test_a_sink_with_a_wrong_password_fails_before_it_has_rows(tailrace, kafka):
    with Proxy(kafka, login=("tester", PASSWORD)) as proxy:
        sql = f"CREATE STREAM s (n INT); CREATE SINK copied WITH ({proxy.options('t')}, {LOGIN}) AS SELECT * FROM s"
        job = tailrace.start("run", "-c", sql, env={"KAFKA_PASSWORD": "wrong"})
        job.wait_for_log("check sasl_mechanism")


def test_sql_from_the_network_reaches_only_the_allowed_brokers(tmp_path, kafka, certificates):
    """Behind the proxy, the cluster names brokers at ports that are not allowed."""
    hosts = json.dumps(kafka.brokers.split(","))
    with Server(tmp_path, f"[tenants.default]\nhosts = {hosts}") as server:
        client = server.pg()
        client.execute(f"CREATE STREAM s (n INT) WITH ({kafka.options('t')})")
        assert client.execute("SELECT * FROM s").fetchall() == [(1,)]
        with Proxy(kafka) as proxy:
            history = f"backfill = '{tmp_path}/tailrace.toml', cutover = '2024-01-01'"
            refused = [
                "SELECT * FROM s",
                f"CREATE STREAM other (n INT) WITH ({proxy.options('t')})",
                f"CREATE SINK other WITH ({proxy.options('t')}) AS SELECT 1 AS n",
                f"CREATE STREAM other (n INT) WITH ({kafka.options('t')}, tls_ca = '{certificates.authority}')",
                f"CREATE STREAM other (n INT) WITH ({kafka.options('t')}, {LOGIN})",
                f"CREATE STREAM other (WATERMARK FOR ts AS ts) WITH ({kafka.options('t')}, {history})",
            ]
            for statement in refused:
                with pytest.raises(psycopg.errors.InsufficientPrivilege):
                    client.execute(statement)
            assert proxy.connections == 0
