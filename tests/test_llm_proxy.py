"""The LLM proxy, from inside a jail."""

import asyncio
import base64
import gzip
import hashlib
import importlib
import json
import socket
import ssl
import sys
import threading

import brotli
import pytest

from lab.internet import Reply
from lab.models import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS, ScriptedModel, server_sent_event
from proxy.llm.policy import ProxyPolicy, Upstream
from proxy.llm.server import serving
from tests.caller import KEY

zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

KEYS = {"env": {"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": KEY}}
BOTH = ("--llm", "anthropic", "--llm", "openai")
MESSAGES = "curl -sS $ANTHROPIC_BASE_URL/v1/messages"
USAGE = {"input": INPUT_TOKENS, "cache_read": CACHED_TOKENS, "cache_write": 0, "output": OUTPUT_TOKENS, "reasoning": 0}


@pytest.fixture
def anthropic(internet):
    return internet.site("api.anthropic.com", ScriptedModel(KEY))


@pytest.fixture
def openai(internet):
    return internet.site("api.openai.com", ScriptedModel(KEY))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "url", ["$ANTHROPIC_BASE_URL/v1/messages", "$OPENAI_BASE_URL/chat/completions", "$OPENAI_BASE_URL/responses"]
)
def test_each_call_is_recorded_with_its_usage(root, anthropic, openai, url, stream):
    body = json.dumps({"model": "m1", "stream": stream})
    done = root.run(f"curl -sSf {url} -d '{body}'", *BOTH, **KEYS)
    [call] = root.events("llm.call")
    assert ("Hello." in done.stdout, call["model"], call["status"], call["usage"]) == (True, "m1", 200, USAGE)
    assert "1 model call: 130 tokens in (30 cached), 7 out" in done.stderr


def test_the_jail_holds_placeholders_of_the_right_shape(root):
    first, second = root.output("echo $ANTHROPIC_API_KEY $OPENAI_API_KEY", *BOTH, **KEYS).split()
    assert first.startswith("sk-ant-") and second.startswith("sk-") and KEY not in (first, second)


def test_client_credentials_are_stripped_and_the_rest_passes_unchanged(root, anthropic):
    names = [
        "x-api-key",
        "Authorization",
        "Proxy-Authorization",
        "Cookie",
        "api-key",
        "x-goog-api-key",
        "OpenAI-Project",
        "anthropic-workspace-id",
    ]
    theirs = " ".join(f"-H '{name}: theirs'" for name in names)
    body = '{"model":  "m", "é": 1.0}'
    root.output(f"{MESSAGES}'?beta=true&key=theirs' {theirs} -H 'anthropic-beta: a,b' -d '{body}'", *BOTH, **KEYS)
    [request] = anthropic.requests
    assert "theirs" not in str(request.headers)
    assert (request.target, request.body.decode()) == ("/v1/messages?beta=true", body)
    assert (request.headers["anthropic-beta"], request.headers.get_all("x-api-key")) == ("a,b", [KEY])


@pytest.mark.parametrize(
    "request_",
    [
        "/v1/files -d x",
        "/v1/messages/batches -d x",
        "/v1/organizations/api_keys",
        "/v1/messages -X DELETE",
        "/v1/models/../files --path-as-is",
        "/v1/models/%2e%2e/files",
        "/v1/models/.. --path-as-is",
        "/../openai/v1/files --path-as-is",
    ],
)
def test_only_inference_endpoints_are_served(root, anthropic, openai, request_):
    script = f"curl -s -w ' %{{http_code}}' $ANTHROPIC_BASE_URL{request_}; curl -sf $ANTHROPIC_BASE_URL/v1/models >&2"
    assert root.output(script, *BOTH, **KEYS).endswith('allowed"}} 403')
    assert ([request.target for request in anthropic.requests], openai.connections) == (["/v1/models"], 0)
    assert len(root.events("llm.refused")) == 1


def test_websockets_and_oversized_bodies_are_refused(root, anthropic):
    code = "-o /dev/null -w '%{http_code} '"
    script = f"{MESSAGES} {code} -H 'Upgrade: websocket'; head -c 65M /dev/zero | {MESSAGES} {code} --data-binary @-"
    assert (root.output(script, *BOTH, **KEYS), anthropic.connections) == ("426 413 ", 0)


def test_a_reply_is_passed_on_as_it_comes(root, anthropic):
    was_seen = threading.Event()

    def events():
        yield b"data: first\n\n"
        yield b"data: second\n\n" if was_seen.wait(10) else b"data: too late\n\n"

    anthropic.respond = lambda request: Reply(events(), headers={"Content-Type": "text/event-stream"})
    with root.running(f"{MESSAGES} -N -d {{}}", *BOTH, **KEYS) as client:
        was_seen.set()
        assert client.stdout.read().strip() == "data: second"


def test_connections_to_the_provider_are_reused(root, anthropic):
    root.output(f"""for i in 1 2 3; do {MESSAGES} -d '{{"model": "m", "stream": true}}'; done""", *BOTH, **KEYS)
    assert (len(anthropic.requests), anthropic.connections) == (3, 1)


ECHO = f"before {KEY} after".encode()


@pytest.mark.parametrize(
    "reply",
    [
        lambda: Reply(ECHO, 401, {"X-Echo": KEY}),
        lambda: Reply(ECHO, 200, {"X-Echo": f"Bearer {KEY}"}),
        lambda: Reply([ECHO[i : i + 1] for i in range(len(ECHO))]),
        lambda: Reply(gzip.compress(ECHO), headers={"Content-Encoding": "gzip"}),
        lambda: Reply(brotli.compress(ECHO), headers={"Content-Encoding": "br"}),
        lambda: Reply([f'data: {{"error": "before {KEY[:20]}****{KEY[-8:]} after"}}\n\n'.encode()]),
        lambda: Reply(f"before {KEY[:20]}****{KEY[-8:]} after".encode(), 401),
    ],
    ids=["error", "success", "byte by byte", "gzip", "brotli", "in a stream", "abridged"],
)
def test_an_echoed_key_does_not_reach_the_agent(root, anthropic, reply):
    anthropic.respond = lambda request: reply()
    seen = root.output(f"{MESSAGES} -i --compressed -d {{}}", *BOTH, **KEYS)
    assert "before [masked] after" in seen and KEY[-8:] not in seen


def test_nor_in_a_coding_that_the_proxy_cannot_read(root, anthropic):
    anthropic.respond = lambda request: Reply(base64.b32encode(ECHO), headers={"Content-Encoding": "base32"})
    assert "compressed its reply" in root.output(f"{MESSAGES} -d {{}}", *BOTH, **KEYS)


def test_the_key_follows_no_redirect(root, anthropic, internet):
    elsewhere = internet.site("elsewhere.test")
    anthropic.respond = lambda request: Reply(status=307, headers={"Location": "https://elsewhere.test/"})
    assert root.output(f"{MESSAGES} -w %{{http_code}} -d {{}}", *BOTH, **KEYS) == "307"
    assert elsewhere.connections == 0


def test_the_key_goes_to_no_server_that_cannot_prove_its_name(root, internet):
    impostor = internet.site("impostor.test")
    internet.zone["api.anthropic.com"] = [impostor.address]
    assert "cannot trust the certificate" in root.output(f"{MESSAGES} -d {{}}", *BOTH, **KEYS)
    assert impostor.requests == []


def test_errors_arrive_as_sent_and_a_broken_stream_as_broken(root, anthropic):
    anthropic.respond = lambda request: Reply(b"slow down", 429, {"Retry-After": "7"})
    seen = root.output(f"{MESSAGES} -i -d {{}}", *BOTH, **KEYS)
    assert "429" in seen and "Retry-After: 7" in seen and seen.endswith("slow down")

    def breaking():
        yield b"data: part\n\n"
        raise ConnectionAbortedError

    anthropic.respond = lambda request: Reply(breaking())
    assert root.run(f"{MESSAGES} -d {{}}", *BOTH, **KEYS).returncode == 18


@pytest.mark.parametrize(("seconds", "output"), [(1, 9), (30, 0)], ids=["it ends in time", "it does not"])
def test_a_reply_is_metered_though_the_client_hangs_up_and_the_run_ends(root, anthropic, seconds, output):
    def events():
        yield server_sent_event({"type": "message_start", "message": {"usage": {"input_tokens": 5}}})
        threading.Event().wait(seconds)
        yield server_sent_event({"type": "message_delta", "usage": {"output_tokens": 9}})

    anthropic.respond = lambda request: Reply(events(), headers={"Content-Type": "text/event-stream"})
    root.run(f"""{MESSAGES} -m 0.5 -d '{{"model": "claude-haiku-4-5", "max_tokens": 2000}}'""", *BOTH, **KEYS)
    [call] = root.events("llm.call")
    assert (call["usage"]["input"], call["usage"]["output"], "estimated" in call) == (5, output, not output)
    assert call["credits"] == (0.005 if output else 1.0005)


@pytest.mark.parametrize("coding", ["gzip", "br", "zstd"])
def test_a_compressed_stream_is_metered(root, anthropic, coding):
    model = anthropic.respond

    def frames(request):  # brotli has no such thing
        return [b"".join(model(request).body)] if coding == "br" else model(request).body

    compress = {"gzip": gzip.compress, "br": brotli.compress, "zstd": zstd.compress}[coding]
    headers = {"Content-Type": "text/event-stream", "Content-Encoding": coding}
    anthropic.respond = lambda request: Reply(b"".join(map(compress, frames(request))), headers=headers)
    assert "Hello." in root.output(f"""{MESSAGES} -d '{{"stream": true}}'""", *BOTH, **KEYS)
    assert root.events("llm.call")[0]["usage"] == USAGE


def test_a_body_of_40_megabytes_passes(root, anthropic):
    body = json.dumps({"model": "m", "messages": [{"content": "x" * 4000}] * 10_000})
    root.output(f"{MESSAGES} -f --data-binary @-", *BOTH, input=body, **KEYS)
    assert anthropic.requests[0].body == body.encode()


def test_transcripts_are_kept_on_request_and_tied_to_the_events(anyone, anthropic):
    script = f"""{MESSAGES} -d '{{"model": "m", "stream": true}}'"""
    anyone.output(script, *BOTH, **KEYS)
    assert "--transcripts" in anyone.sandboxd("logs", "--transcripts", anyone.last_run()["id"]).stderr
    seen = anyone.output(script, *BOTH, "--transcripts", "--audit-dir=../audit", **KEYS)
    line = (anyone.top / "audit/transcripts.jsonl").read_text()
    assert json.loads(line) == {"call": 1, "request": '{"model": "m", "stream": true}', "reply": seen}
    assert anyone.events("llm.call")[0]["transcript"] == hashlib.sha256(line.strip().encode()).hexdigest()
    assert anyone.sandboxd("logs", "--transcripts", anyone.last_run()["id"]).stdout == line


def test_idle_connections_cannot_grow_the_proxy_without_bound(root):
    code = """
import os, socket, time
port = int(os.environ["ANTHROPIC_BASE_URL"].split(":")[2].split("/")[0])
held = [socket.create_connection(("127.0.0.1", port)) for _ in range(400)]
time.sleep(0.5)
def is_open(s):
    try: return s.recv(1, socket.MSG_DONTWAIT)
    except OSError as error: return isinstance(error, BlockingIOError)
print(sum(bool(is_open(s)) for s in held))
"""
    assert root.python(code, *BOTH, **KEYS) == "320\n"


def test_a_stream_survives_20_minutes_of_silence(internet):
    """On an event loop whose clock the test moves."""
    skipped, carry_on, events = [0], threading.Event(), []

    class Loop(asyncio.SelectorEventLoop):
        def time(self):
            return super().time() + skipped[0]

    def reply():
        yield server_sent_event({"type": "message_start", "message": {"usage": {"input_tokens": 5}}})
        carry_on.wait(30)
        yield server_sent_event({"type": "message_delta", "usage": {"output_tokens": 9}})

    async def converse():
        policy = ProxyPolicy([Upstream("anthropic", "anthropic", "http://slow.test", {"ANTHROPIC_API_KEY": KEY})])
        listener = socket.create_server(("127.0.0.1", 0))
        async with serving(listener, policy, ssl.create_default_context(), events.append):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(b"POST /anthropic/v1/messages HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n{}")
            await reader.readuntil(b"message_start")
            for _ in range(20):
                skipped[0] += 60
                await asyncio.sleep(0.005)
            carry_on.set()
            await reader.readuntil(b"\r\n0\r\n\r\n")
            writer.close()

    internet.site("slow.test", lambda request: Reply(reply()))
    with asyncio.Runner(loop_factory=Loop) as runner:
        runner.run(converse())
    assert (events[-1].usage.output, events[-1].error) == (9, None)


@pytest.mark.parametrize(
    ("provider", "path", "call", "arrives_at"),
    [
        ("anthropic", "", "$ANTHROPIC_BASE_URL/v1/messages", "/v1/messages"),
        ("anthropic", "/team/", "$ANTHROPIC_BASE_URL/v1/messages", "/team/v1/messages"),
        ("openai", "", "$OPENAI_BASE_URL/responses", "/v1/responses"),
        ("openai", "/api/v1", "$OPENAI_BASE_URL/responses", "/api/v1/responses"),
    ],
)
def test_a_base_url_needs_no_rule_and_gets_none(root, internet, provider, path, call, arrives_at):
    gateway = internet.site("gateway.test", ScriptedModel(KEY), private=True)
    gateway.listen(8000, gateway.speak_http)
    flags = ["--llm", f"{provider}=http://gateway.test:8000{path}"]
    flags += ["--allow-domains", "gateway.test:8000", "--allow-addresses", gateway.address]
    root.output(f"""curl -s http://gateway.test:8000/direct; curl -sf {call} -d '{{"model": "m"}}'""", *flags, **KEYS)
    assert [request.target for request in gateway.requests] == [arrives_at]


def test_a_compressed_reply_that_is_cut_short_does_not_look_whole(root, anthropic):
    anthropic.respond = lambda request: Reply(
        gzip.compress(b"data: one\n\n" * 9)[:-9], headers={"Content-Encoding": "gzip"}
    )
    assert root.run(f"{MESSAGES} -f -d {{}}", *BOTH, **KEYS).returncode != 0
    assert root.events("llm.call")[0]["estimated"]


def test_a_slow_client_gets_all_of_a_reply_that_ends_with_the_connection(root, internet):
    tls, size = internet.authority.server_context("closing.test"), 7_000_000

    def serve(sock):
        with tls.wrap_socket(sock, server_side=True) as secure:
            secure.recv(65536)
            secure.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + bytes(size))
            secure.unwrap()

    internet.site("closing.test").listen(8443, serve)
    script = "for i in 1 2 3 4; do curl -sS $ANTHROPIC_BASE_URL/v1/models | (sleep 0.2; wc -c); done"
    assert root.output(script, "--llm=anthropic=https://closing.test:8443", **KEYS).split() == [str(size)] * 4
