"""What `make fuzz` has found, each in its smallest form."""

import json
import socket
import time
from urllib.parse import urlencode

import pytest

from fuzz.offline import Offline
from lab.models import server_sent_event
from proxy.llm.dialects.google import GENERATE_CONTENT
from proxy.llm.dialects.openai import CHAT
from proxy.llm.meter import Meter

USAGE_EVENT = b'data: {"choices": [], "usage": {"prompt_tokens": 5}}\n'


def metered(dialect, chunks, **options):
    meter = Meter(dialect, False, **options)
    return b"".join(map(meter.feed, chunks)) + meter.finish(), meter.report


def test_searches_in_the_middle_of_a_stream_that_comes_at_once_are_counted():
    plain = {"candidates": [{}], "usageMetadata": {"promptTokenCount": 5}}
    searching = plain | {"candidates": [{"groundingMetadata": {"webSearchQueries": ["a", "b"]}}]}
    stream = b"".join(map(server_sent_event, [plain, searching, *[plain] * 5]))
    assert metered(GENERATE_CONTENT, [stream])[1].counts["web_searches"] == 2


def test_a_stream_is_metered_after_many_blank_lines():
    assert metered(CHAT, [b"\n" * 5000 + USAGE_EVENT])[1].counts["prompt_tokens"] == 5


@pytest.mark.parametrize("broken", [b'data: "usage"usage":{ "choices": []\n', b'data: "choices":\n[] "usage":{\n'])
def test_whether_a_line_is_passed_on_does_not_depend_on_its_neighbours(broken):
    for chunks in ([broken + USAGE_EVENT], [*broken.splitlines(keepends=True), USAGE_EVENT]):
        assert metered(CHAT, chunks, drops_usage_event=True)[0] == broken


@pytest.mark.parametrize(("host", "status"), [("ok.test", 502), ("other.test", 403)])
def test_the_firewalls_own_reply_to_a_head_has_no_body(host, status):
    def heard(method):
        offline, request = Offline(replies=[b"not HTTP"]), f"{method} http://{host}/ HTTP/1.0\r\n\r\n"
        return offline.converse(offline.firewall._serve_proxy, [request.encode()])

    head, body = heard("GET").split(b"\r\n\r\n")
    assert (int(head.split()[1]), body[:9], heard("HEAD")) == (status, b"sandboxd:", head + b"\r\n\r\n")


@pytest.mark.parametrize("line", [b"A:%bb%b\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n0;%b%b\r\n\r\n"])
def test_a_line_of_spaces_does_not_hold_the_firewall_up(line):
    def heard(ending):
        offline = Offline()
        request = b"PUT http://ok.test/ HTTP/1.1\r\nHost: ok.test\r\n" + line % (b" " * 60_000, ending)
        return offline.converse(offline.firewall._serve_proxy, [request])

    began = time.process_time()
    assert [heard(ending).startswith(b"HTTP/1.1 200") for ending in (b" ", b"\0\nz")] == [True, False]
    assert time.process_time() - began < 0.5  # it takes milliseconds, and took seconds


def exchange(daemon, request):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(daemon.socket))
        client.sendall(request.encode())
        head, _, body = client.makefile("rb").read().partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)


@pytest.mark.parametrize("coding", ["gzip", "deflate", "br", "zstd"])
def test_a_body_that_is_not_compressed_as_it_claims_is_the_callers_mistake(daemon, coding):
    head = f"POST /v1/plans HTTP/1.0\r\nContent-Encoding: {coding}\r\nContent-Length: 14\r\n\r\n"
    status, problem = exchange(daemon, head + '{"command": 1}')
    assert status == 400
    assert "no Content-Encoding" in problem["error"]


def test_the_longest_filters_that_the_description_allows_are_read(daemon):
    query = urlencode(dict.fromkeys(("repository", "workflow", "text"), "\U0001f60d" * 300))
    # A wrong limit shows that the query was read, and spares indexing every run.
    status, problem = exchange(daemon, f"GET /v1/history/runs?{query}&limit=0 HTTP/1.0\r\n\r\n")
    assert (status, problem["location"]) == (400, ["limit"])


def test_requests_that_are_too_long_or_not_http_leave_nothing_in_the_journal(operate):
    """The fixture checks what the daemon printed."""
    daemon = operate({})
    for head, said in (
        (f"GET /v1/runs?{'a' * 17000} HTTP/1.0", b"more than 16384 bytes"),
        (f"GET /v1/runs HTTP/1.0\r\nA: {'a' * 17000}", b"more than 8190 bytes"),
        ("GET /v1/runs HTTP/1.0" + "\r\nA: a" * 1000, b" 400 "),
        ("GET http://[ HTTP/1.0", b" 400 "),
        ("POST /v1/plans HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\nz", b" 400 "),
        ("GET /v1/runs HTTP/1.1\r\nHost: a\r\nConnection: close\r\nExpect: \xff", b"HTTP/"),
    ):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(daemon.socket))
            client.sendall(f"{head}\r\n\r\n".encode("latin-1"))
            assert said in client.makefile("rb").read()
