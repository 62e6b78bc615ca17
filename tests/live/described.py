"""A client of the HTTP API that checks every request and response against the OpenAPI file."""

import json
import re
from contextlib import contextmanager
from pathlib import Path

from jsonschema import Draft202012Validator

OPENAPI = json.loads((Path(__file__).parents[2] / "engine/src/server/http/openapi.json").read_text())
PREFIX = "/api/v1/stream/"


def check(value, schema):
    Draft202012Validator({**schema, "components": OPENAPI["components"]}).validate(value)


def operation_of(request):
    path, method = request.url.raw_path.decode().split("?")[0], request.method.lower()
    fitting = [
        item for pattern, item in OPENAPI["paths"].items() if re.fullmatch(re.sub("{.*?}", "[^/]+", pattern), path)
    ]
    return next(item[method] for item in fitting if method in item)


def schema_of(response):
    """The schema that the file gives for this status and content type."""
    described = operation_of(response.request)["responses"][str(response.status_code)]
    if "$ref" in described:
        described = OPENAPI["components"]["responses"][described["$ref"].split("/")[-1]]
    if "content" in described:
        return described["content"][response.headers["content-type"].split(";")[0]]["schema"]
    return None


class Api:
    """Follows its server across restarts. Each call checks the status, and returns the decoded body."""

    def __init__(self, server, token=None):
        self.server, self.token, self._url = server, token, None

    @property
    def client(self):
        if self._url != self.server.url or self._process is not self.server.process:
            self._url, self._process, self._client = self.server.url, self.server.process, self.server.http(self.token)
        return self._client

    def call(self, method, route, status=200, **options):
        """`status` may be a tuple of those that are allowed. An error's body is returned without its wrapper."""
        response = self.client.request(method, route if route.startswith("/") else PREFIX + route, **options)
        assert response.status_code in (status if isinstance(status, tuple) else (status,)), response.text
        if response.is_success and "json" in options:
            check(
                options["json"], operation_of(response.request)["requestBody"]["content"]["application/json"]["schema"]
            )
        schema = schema_of(response)
        if schema is None:
            assert not response.content
            return None
        body = response.json() if response.headers["content-type"] == "application/json" else response.text
        check(body, schema)
        return body if response.is_success else body["error"]

    def get(self, route, status=200):
        return self.call("GET", route, status)

    def post(self, route, status=200, **fields):
        return self.call("POST", route, status, json={name.rstrip("_"): value for name, value in fields.items()})

    def rows(self, sql, *params):
        """All pages of the last statement."""
        page = self.post("query", sql=sql, params=list(params), page_size=100_000)
        rows = page["rows"]
        while page["cursor"]:
            page = self.post("query", cursor=page["cursor"])
            rows += page["rows"]
        return rows

    def value(self, sql, *params):
        [row] = self.rows(sql, *params)
        [value] = row.values()
        return value

    def ingest(self, stream, body, status=200, kind="application/x-ndjson", key=None, headers=None, **params):
        """A list is sent as NDJSON."""
        content = "".join(json.dumps(row) + "\n" for row in body) if isinstance(body, list) else body
        given = {"Content-Type": kind, "Idempotency-Key": key, **(headers or {})}
        given = {name: value for name, value in given.items() if value is not None}
        return self.call("POST", f"ingest/{stream}", status, content=content, headers=given, params=params)

    @contextmanager
    def consume(self, **fields):
        """The decoded lines, as they come. Leaving the `with` drops the connection."""
        fields = {name.rstrip("_"): value for name, value in fields.items()}
        with self.client.stream("POST", PREFIX + "consume", json=fields) as response:
            assert response.status_code == 200, response.read()
            check(fields, operation_of(response.request)["requestBody"]["content"]["application/json"]["schema"])
            validator = Draft202012Validator({**schema_of(response), "components": OPENAPI["components"]})
            yield (validator.validate(line) or line for line in map(json.loads, response.iter_lines()))


def take(lines, count):
    """The next `count` lines that hold rows."""
    rows = []
    for heartbeats, line in enumerate(lines):
        assert "row" in line or ("heartbeat" in line and heartbeats - len(rows) < 100), line
        rows += [line] if "row" in line else []
        if len(rows) == count:
            return rows
    raise AssertionError(f"the response ended after {len(rows)} of {count} rows")
