"""Stands in front of the mock cluster's brokers and adds what they lack: TLS, SASL PLAIN and a topic that grows."""

import contextlib
import socket
import ssl
import struct
import threading

from kafka_cluster import BROKERS, FETCH

LIST_OFFSETS, METADATA, SASL_HANDSHAKE, API_VERSIONS, SASL_AUTHENTICATE = 2, 3, 17, 18, 36
SASL_AUTHENTICATION_FAILED = 58


class Proxy:
    def __init__(self, cluster, certificates=None, asks_for_certificate=False, login=None):
        self.cluster, self.login = cluster, login
        # How many partitions of a topic clients are told of; None for all.
        self.partitions = None
        # Of the requests for messages and for offsets: 1 is read_committed.
        self.isolation_levels = set()
        self.connections = 0
        self._tls = None
        if certificates:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._tls.load_cert_chain(certificates.certificate, certificates.key)
            self._tls.load_verify_locations(certificates.authority)
            self._tls.verify_mode = ssl.CERT_REQUIRED if asks_for_certificate else ssl.CERT_NONE
        self._listeners = {broker: socket.create_server(("127.0.0.1", 0)) for broker in BROKERS}
        self.ports = [listener.getsockname()[1] for listener in self._listeners.values()]

    def options(self, topic):
        return f"connector = 'kafka', brokers = '127.0.0.1:{self.ports[0]}', topic = '{topic}'"

    def __enter__(self):
        for broker, port in zip(BROKERS, self.ports):
            self.cluster.advertise(broker, port)
            threading.Thread(target=self._accept, args=[broker], daemon=True).start()
        return self

    def __exit__(self, *_):
        for broker, listener in self._listeners.items():
            self.cluster.advertise(broker, self.cluster.port(broker))
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def _accept(self, broker):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listeners[broker].accept()
                self.connections += 1
                threading.Thread(target=self._serve, args=[client, broker], daemon=True).start()

    def _serve(self, client, broker):
        with contextlib.suppress(OSError, EOFError), contextlib.ExitStack() as sockets:
            client = sockets.enter_context(self._tls.wrap_socket(client, server_side=True) if self._tls else client)
            server = sockets.enter_context(socket.create_connection(("127.0.0.1", self.cluster.port(broker))))
            is_known = self.login is None
            while True:
                request = _receive(client)
                kind, version, number, name_length = struct.unpack_from(">hh4sh", request)
                body = request[10 + name_length :]
                if kind == SASL_HANDSHAKE:
                    _send(client, number + struct.pack(">hih5s", 0, 1, 5, b"PLAIN"))
                elif kind == SASL_AUTHENTICATE:
                    is_known = tuple(body[4:].decode().split("\0")[1:]) == self.login
                    _send(client, number + struct.pack(">hhi", 0 if is_known else SASL_AUTHENTICATION_FAILED, -1, 0))
                elif is_known or kind == API_VERSIONS:
                    self._note_isolation(kind, version, body)
                    _send(server, request)
                    _send(client, self._amend(kind, version, _receive(server)))
                else:
                    return

    def _note_isolation(self, kind, version, body):
        if kind == FETCH:
            self.isolation_levels.add(body[(version >= 12) + 4 * (version < 15) + 12])
        elif kind == LIST_OFFSETS:
            self.isolation_levels.add(body[(version >= 6) + 4])

    def _amend(self, kind, version, answer):
        if kind == API_VERSIONS and answer[4:6] == b"\0\0" and self.login:
            added = [struct.pack(">hhh", SASL_HANDSHAKE, 0, 1), struct.pack(">hhh", SASL_AUTHENTICATE, 0, 0)]
            if version >= 3:
                return answer[:6] + bytes([answer[6] + 2]) + b"\0".join([*added, answer[7:]])
            return (
                answer[:6]
                + struct.pack(">i", struct.unpack_from(">i", answer, 6)[0] + 2)
                + b"".join(added)
                + answer[10:]
            )
        if kind == METADATA and self.partitions is not None:
            return _first_partitions(answer, self.partitions)
        return answer


def _first_partitions(metadata, most):
    """Cuts short the first topic in a Metadata response of version 10 or later, whose lengths each fit a byte."""

    def after(at, item=1):
        return at + 1 + item * max(metadata[at] - 1, 0)

    at = 10
    for _broker in range(metadata[9] - 1):
        at = after(after(at + 4) + 4) + 1
    at = after(at) + 4
    if metadata[at] <= 1:
        return metadata
    count = after(at + 3) + 17
    ends = [count + 1]
    for _partition in range(metadata[count] - 1):
        ends.append(after(after(after(ends[-1] + 14, 4), 4), 4) + 1)
    kept = min(most, len(ends) - 1)
    return metadata[:count] + bytes([kept + 1]) + metadata[ends[0] : ends[kept]] + metadata[ends[-1] :]


def _receive(connection):
    def exactly(length):
        received = b""
        while len(received) < length:
            part = connection.recv(length - len(received))
            if not part:
                raise EOFError
            received += part
        return received

    return exactly(int.from_bytes(exactly(4), "big"))


def _send(connection, frame):
    connection.sendall(len(frame).to_bytes(4, "big") + frame)
