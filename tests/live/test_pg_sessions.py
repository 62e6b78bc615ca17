"""`tailrace serve --pg`: psql, logins, limits, and clients that misbehave."""

import os
import signal
import socket
import struct
import subprocess

import psycopg
import pytest
from harness import PATIENCE, Process, postgres_program, wait_until
from psycopg import errors
from serving import Server, token_of, tokens

TOKENS = tokens(admin=("admin", "one"), writer=("write", "one"), reader=("read", "one"), other=("admin", "two"))
STREAM = "CREATE STREAM s (n BIGINT)"


def psql(server, *arguments, options="sslmode=disable"):
    address = f"host=127.0.0.1 port={server.pg_port} user=tester dbname=tailrace gssencmode=disable {options}"
    return [
        postgres_program("psql"),
        "--no-psqlrc",
        "--no-align",
        "--tuples-only",
        "--no-password",
        address,
        *arguments,
    ]


def test_psql_runs_a_script_over_tls(tmp_path, certificates):
    script = """CREATE TABLE t (id INT PRIMARY KEY, at TIMESTAMP, tags TEXT[], price DECIMAL(5, 2));
        BEGIN; INSERT INTO t VALUES (1, '2024-01-02 03:04:05.5', ['a', 'b c'], 1.5), (2, NULL, NULL, NULL); COMMIT;
        UPDATE t SET price = price * 2 WHERE id = 1;
        SELECT * FROM t ORDER BY id;
        SELECT nothing FROM t;
        SELECT 'on';"""
    with Server(tmp_path, TOKENS, certificates=certificates) as server:

        def run(options, token):
            env = {**os.environ, "PGPASSWORD": token}
            command = psql(server, options=options)
            return subprocess.run(
                command, input=script, env=env, capture_output=True, text=True, timeout=PATIENCE, check=False
            )

        verified = f"sslmode=verify-full sslrootcert={certificates.authority}"
        done = run(verified, token_of("admin"))
        tags = ["CREATE TABLE", "BEGIN", "INSERT 0 2", "COMMIT", "UPDATE 1"]
        assert done.stdout.splitlines() == [*tags, '1|2024-01-02 03:04:05.5|{a,"b c"}|3.00', "2|||", "on"]
        assert "LINE 1: SELECT nothing FROM t;\n               ^" in done.stderr
        assert "only TLS" in run("sslmode=disable", token_of("admin")).stderr
        assert "the token is not known" in run(verified, "wrong").stderr


def test_psql_follows_and_cancels(tmp_path):
    with Server(tmp_path, sql=STREAM) as server:
        commands = psql(server, "--csv", "--set=FETCH_COUNT=1", "-c", "SELECT n * 2 FROM s EMIT FINAL")
        follower, writer = Process(commands, tmp_path / "_psql", stdin=subprocess.DEVNULL), server.pg()
        try:
            for n, shown in [(1, "2\n"), (2, "2\n4\n")]:
                writer.execute("INSERT INTO s VALUES (%s)", [n])
                follower.wait_until(lambda shown=shown: follower.stdout == shown, "the row was shown")
            wait_until(lambda: follower.popen.send_signal(signal.SIGINT) or not follower.running, "psql ended")
            assert "Cancel request sent" in follower.stderr
        finally:
            follower.kill()


def test_roles_and_tenants(tmp_path):
    with Server(tmp_path, TOKENS) as server:
        admin, writer, reader, other = (server.pg(token_of(name)) for name in ("admin", "writer", "reader", "other"))
        admin.execute(STREAM)
        writer.execute("INSERT INTO s VALUES (%s)", [1])
        assert reader.execute("SELECT n FROM s WHERE n = %s", ["1"]).fetchall() == [(1,)]
        for client, statement in [
            (reader, "INSERT INTO s VALUES (2)"),
            (reader, "BEGIN; INSERT INTO s VALUES (2); COMMIT"),
            (writer, "DROP STREAM s"),
            (writer, "SHOW CREATE s"),
            (admin, "SET step_rows = 1"),
        ]:
            with pytest.raises(errors.InsufficientPrivilege):
                client.execute(statement)
            client.execute("ROLLBACK")
        with pytest.raises(errors.InsufficientPrivilege):
            reader.execute("INSERT INTO s VALUES (%s)", [2], prepare=True)
        with pytest.raises(errors.UndefinedTable):
            other.execute("INSERT INTO s VALUES (%s)", ["2"])
        assert admin.execute("SELECT n FROM s").fetchall() == [(1,)]
        with pytest.raises(psycopg.OperationalError, match="the token is not known"):
            server.pg("wrong")


def test_limits_refuse_a_statement_and_keep_the_connection(tmp_path):
    config = '[limits]\nbody_size = "10KB"\nresult_size = "100KB"\nquery_time = "3s"\nsessions = 1'
    with Server(tmp_path, config) as server:
        client = server.pg()
        for statement, values, error, limit in [
            (f"SELECT '{'x' * 500000}'", None, errors.ProgramLimitExceeded, "body_size"),
            ("SELECT %s", ["x" * 20000], errors.ProgramLimitExceeded, "body_size"),
            ("SELECT * FROM generate_series(1, 100000)", None, errors.ProgramLimitExceeded, "result_size"),
            ("SELECT sum(value) FROM generate_series(1, 1000000000000)", None, errors.QueryCanceled, "query_time"),
        ]:
            with pytest.raises(error, match=limit):
                client.execute(statement, values)
            assert client.execute("SELECT 1").fetchall() == [(1,)]
        with pytest.raises(psycopg.OperationalError, match="sessions"):
            server.pg()
        refusals = (client.pgconn.prepare(b"s%d" % n, b"BEGIN").error_message for n in range(2000))
        assert b"keeps at most 1024 named statements" in next(filter(None, refusals))


def test_the_request_rate_is_limited(tmp_path):
    with Server(tmp_path, "[limits]\nrequest_rate = 1") as server, pytest.raises(errors.ConfigurationLimitExceeded):
        server.pg().execute("SELECT 1;" * 200)


class Raw:
    """A client that writes the protocol's messages itself."""

    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", server.pg_port), PATIENCE)
        self.replies = self.socket.makefile("rb")
        self.send(b"", struct.pack("!I", 3 << 16) + b"user\0tester\0\0")
        self.key = dict(self.until(b"Z"))[b"K"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.replies.close()
        self.socket.close()

    def send(self, kind, body=b""):
        self.socket.sendall(kind + struct.pack("!I", len(body) + 4) + body)

    def until(self, kind):
        """The replies up to one of this kind, or to the connection's end."""
        replies = []
        while head := self.replies.read(5):
            replies.append((head[:1], self.replies.read(struct.unpack("!I", head[1:])[0] - 4)))
            if head[:1] == kind:
                break
        return replies

    def kinds_until(self, kind):
        return b"".join(kind for kind, _ in self.until(kind))


def has_room(client):
    try:
        return client.execute("SELECT 1")
    except errors.TooManyConnections:
        return False


@pytest.mark.parametrize("how", ["vanishes", "stalls"])
def test_a_client_that_takes_no_rows_loses_its_query(tmp_path, how):
    patience = "2s" if how == "stalls" else "1h"
    config = f'client_timeout = "{patience}"\n[limits]\nrunning_queries = 1\nresult_size = "100GB"'
    endless = b"SELECT repeat('x', 100) FROM generate_series(1, 1000000000)\0"
    with Server(tmp_path, config, sql=STREAM) as server, Raw(server) as raw:
        client = server.pg()
        raw.send(b"Q", endless if how == "stalls" else b"SELECT * FROM s EMIT FINAL\0")
        raw.until(b"T")
        if how == "vanishes":
            assert not has_room(client)
            raw.socket.shutdown(socket.SHUT_RDWR)
        wait_until(lambda: has_room(client), "its slot was free")


def test_a_portal_is_suspended_and_goes_on(tmp_path):
    with Server(tmp_path) as server, Raw(server) as raw:
        raw.send(b"P", b"\0SELECT * FROM generate_series(1, 3)\0\0\0")
        raw.send(b"B", b"p\0\0" + bytes(6))
        for _ in range(2):
            raw.send(b"E", b"p\0" + struct.pack("!I", 2))
        raw.send(b"S")
        assert raw.kinds_until(b"Z") == b"12DDsDCZ"
        raw.send(b"E", b"p\0" + bytes(4))
        raw.send(b"P", b"\0SELECT 1\0\0\0")
        raw.send(b"S")
        assert raw.kinds_until(b"Z") == b"EZ"


def test_cancelling_needs_the_secret(tmp_path):
    with Server(tmp_path, sql=STREAM) as server, Raw(server) as raw:

        def cancel(key):
            with socket.create_connection(("127.0.0.1", server.pg_port), PATIENCE) as request:
                request.sendall(struct.pack("!IHH", 16, 1234, 5678) + key)
                assert request.recv(1) == b""

        raw.send(b"Q", b"SELECT * FROM s EMIT FINAL\0")
        raw.until(b"T")
        cancel(raw.key[:-1] + bytes([raw.key[-1] ^ 1]))
        server.pg().execute("INSERT INTO s VALUES (1)")
        assert raw.kinds_until(b"D") == b"D"
        cancel(raw.key)
        assert raw.kinds_until(b"Z") == b"EZ"


def test_malformed_messages_end_only_their_connection(tmp_path):
    with Server(tmp_path) as server:
        for kind, body in [(b"B", b"\0\0\0\0\0\1\0\0\0\x09x"), (b"P", b"\0"), (b"D", b""), (b"E", b"\0"), (b"?", b"")]:
            with Raw(server) as raw:
                raw.send(kind, body)
                [(reply, fields)] = raw.until(None)
                assert reply == b"E" and b"08P01" in fields
        with Raw(server) as raw:
            raw.send(b"Q", b"SELECT '\xff'\0")
            assert b"22021" in dict(raw.until(b"Z"))[b"E"]


def test_stopping_tells_followers_and_idle_clients(tmp_path):
    with Server(tmp_path, sql=STREAM) as server, Raw(server) as idle, Raw(server) as follower:
        follower.send(b"Q", b"SELECT * FROM s EMIT FINAL\0")
        follower.until(b"T")
        server.stop()
        for client in (idle, follower):
            assert b"57P01" in dict(client.until(None))[b"E"]
        assert "outlasted" not in server.log()
