"""One way to run SQL over either protocol, so that each rule of the server is tested on both."""

import json

import psycopg
import pytest
from serving import token_of

API = "/api/v1/stream"
PROTOCOLS = ["http", "pg"]

# Each refusal's HTTP status and SQLSTATE.
TERMS = {
    "forbidden": (403, "42501"),
    "too_large": (413, "54000"),
    "rate_limit": (429, "53400"),
    "too_many": (429, "53300"),
    "over_limit": (429, "53000"),
    "timed_out": (408, "57014"),
}


class Refused(Exception):
    """`term` is the HTTP status or the SQLSTATE."""

    def __init__(self, term, message):
        super().__init__(message)
        self.term = term


class Caller:
    """The holder of the token `name`, or of none."""

    def __init__(self, server, name=None, protocol="pg"):
        self.protocol = protocol
        self.client = getattr(server, protocol)(name and token_of(name))

    def __call__(self, sql):
        """Runs `sql`, and returns its rows as tuples."""
        if self.protocol == "pg":
            try:
                cursor = self.client.execute(sql, prepare=False)
            except psycopg.Error as error:
                raise Refused(error.sqlstate, str(error)) from error
            return cursor.fetchall() if cursor.description else []
        rows, request = [], {"sql": sql, "page_size": 100_000}
        while request:
            response = self.client.post(f"{API}/query", json=request)
            if response.is_error:
                raise Refused(response.status_code, json.dumps(response.json()["error"], ensure_ascii=False))
            rows += [tuple(row.values()) for row in response.json()["rows"]]
            request = response.json()["cursor"] and {"cursor": response.json()["cursor"]}
        return rows

    def refused(self, sql, code=None):
        """Runs `sql`, which must be refused, for the reason `code` if one is given. Returns the message."""
        with pytest.raises(Refused) as caught:
            self(sql)
        assert code is None or caught.value.term in TERMS[code], f"{caught.value.term}: {caught.value}"
        return str(caught.value)

    def passes(self, sql):
        try:
            self(sql)
        except Refused:
            return False
        return True

    def job(self, name):
        """A job's status and its error."""
        return next((row[2], row[-1]) for row in self("SHOW JOBS") if row[0] == name)
