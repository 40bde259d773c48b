"""No reading of an allowed path leaves its rule, a credential goes only with a read, and a suggested rule works."""

import gzip
import json
import posixpath
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import parse_qs, unquote

import graphql
import msgspec

from firewall.inspection.judge import Request, Ruling, judge
from firewall.names import Destination
from firewall.policy import Credential, FirewallPolicy
from firewall.rules import Rules
from fuzz.offline import Offline

WORDS = [
    *("/pub/", "/../", "/./", "//", "\\", ";", "?", "#", "&", "%2e", "%2f", "%25", "%5c", "%u002e", "%c0%ae", "\uff0e"),
    *("/graphql", "query=", "mutation", "subscription", "fragment F on T", '"""', "\\u006d", "_method=", "\r", "\r\n"),
    *("HEAD ", "PUT ", "Content-Encoding: gzip\r\n", "Content-Type: application/json\r\n", "Upgrade: websocket\r\n"),
]
_SECRET = "made-up-for-fuzzing"
_SITE = Destination("ok.test", 443)
_PUBLIC = Rules(FirewallPolicy(urls=["GET https://ok.test/pub/*"]))
_READING = Rules(
    FirewallPolicy(credentials=[Credential(*_SITE, "TOKEN", _SECRET, "Authorization", None, None, writes=False)])
)
_PLAIN = FirewallPolicy(urls=["GET http://ok.test/pub/*"])


def seeds() -> Iterator[bytes]:
    def request(line: str, kind: str = "", body: bytes = b"") -> bytes:
        about_body = f"Content-Type: application/{kind}\r\nContent-Length: {len(body)}\r\n" * bool(body)
        return f"{line} HTTP/1.1\r\nHost: ok.test\r\n{about_body}\r\n".encode() + body

    query = b'{"query": "query Q { a(b: \\"c\\") { ...F } } # d\\n fragment F on T { e }", "variables": {}}'
    yield from map(request, ("GET /pub/a%20b/c;d?e=f", "HEAD /other/a", "GET /graphql?query=%7Ba%7D"))
    yield request("POST /api/graphql", "json", query)
    yield request("POST /graphql", "json\r\nContent-Encoding: gzip", gzip.compress(query, mtime=0))
    yield request("POST /a.git/git-upload-pack", "x-git-upload-pack-request", b"0014command=ls-refs\n0000")
    yield request("POST /a.git/info/lfs/objects/batch", "vnd.git-lfs+json", b'{"operation": "download"}')
    yield request("POST /pub/a", "x-www-form-urlencoded", b"a=b&c=d")


def check(data: bytes) -> None:
    request = _loosely_read(data)
    if (verdict := _judged(_PUBLIC, request).verdict).allowed:
        _check_public(request.method, request.target)
    elif verdict.fix and len(request.target) < 256:
        assert _judged(Rules(FirewallPolicy(urls=shlex.split(verdict.fix)[1:])), request).verdict, "its fix is none"
    ruling = _judged(_READING, request)
    assert bool(ruling.added) == ruling.verdict.allowed
    if ruling.added:
        _check_read(request)
    offline = Offline(_PLAIN)
    offline.converse(offline.firewall._serve_proxy, [b"CONNECT ok.test:80 HTTP/1.1\r\n\r\n", data])
    for passed_on, _ in (each for _, site in offline.dialled for each in site.requests):
        _check_public(passed_on.method, passed_on.target)


def _loosely_read(data: bytes) -> Request:
    """HTTP/2 can carry what no parser of HTTP/1 would accept."""
    head, _, body = data.partition(b"\r\n\r\n")
    line, *fields = head.split(b"\r\n")
    method, _, target = line.removesuffix(b" HTTP/1.1").partition(b" ")
    return Request(method, target, [field.partition(b": ")[::2] for field in fields], body)


def _judged(rules: Rules, request: Request) -> Ruling:
    ruling = judge(rules, "https", _SITE, request)
    recorded = msgspec.json.encode([ruling.verdict.reason, ruling.verdict.fix, ruling.summary])
    assert _SECRET.encode() not in recorded or _SECRET.encode() in repr(request).encode()
    return ruling


def _check_public(method: bytes, target: bytes) -> None:
    assert method in (b"GET", b"HEAD")
    path = target.decode(errors="replace").partition("?")[0]
    for _ in range(4):
        for reading in (path, path.replace("\\", "/"), re.sub(";[^/]*", "", path), re.split("[?#]", path)[0]):
            assert f"{posixpath.normpath(reading)}/".startswith("/pub/")
        path = unquote(path)


def _check_read(request: Request) -> None:
    path, _, query = request.target.decode(errors="replace").partition("?")
    body = request.body
    with suppress(OSError, EOFError):
        body = gzip.decompress(body)
    if request.method != b"POST":
        assert request.method in (b"GET", b"HEAD") and not body
        documents = parse_qs(query).get("query", []) if path == "/graphql" else []
    elif unquote(path).endswith("/git-upload-pack"):
        documents = []
    elif unquote(path).endswith("/batch"):
        assert json.loads(body)["operation"] == "download"
        documents = []
    else:
        documents = [json.loads(body)["query"]]
    for document in documents:
        with suppress(graphql.GraphQLError):
            kinds = {getattr(each, "operation", None) for each in graphql.parse(document).definitions}
            assert kinds <= {None, graphql.OperationType.QUERY}
