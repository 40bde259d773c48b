"""Streamed model calls through the LLM proxy, metered under a budget and recorded, and through nginx."""

import json
from collections.abc import Iterator

from bench import peers
from bench.figures import Row, in_turns
from bench.setting import Setting
from lab import dialects
from lab.models import server_sent_event
from lab.places import CHECKOUT, PUBLIC_PREFIX, SANDBOXD
from sandboxd.jail.protocol import LLM_PORT

ORIGIN = f"{PUBLIC_PREFIX}4"
EVENTS, CLIENTS = 500, 16
SOURCE = 'def total(prices: list[int]) -> int:\n    """Adds up "prices"."""\n    return sum(prices)\n\n'


def _reply() -> tuple[bytes, int]:
    """Each event is an HTTP chunk of its own, as providers send them. Also returns the size of the body."""
    opening, start, delta, *ending = dialects.anthropic(
        {}, dialects.Said(0, " word", None, dialects.Tokens(900, 0, EVENTS))
    )[1]
    events = [*map(server_sent_event, (opening, start, *[delta] * (EVENTS - 5), *ending))]
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(event), event) for event in (*events, b""))
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    return head + chunks, sum(map(len, events))


def _request(size: int) -> bytes:
    """An agent's conversation: tool calls, each with 2 KB of code as its result."""
    messages = [{"role": "user", "content": SOURCE * 8}]
    body = {"model": "claude-sonnet-4-5", "max_tokens": 4096, "stream": True, "messages": messages}
    while len(text := json.dumps(body, separators=(",", ":"))) < size * 0.9:
        call = {"type": "tool_use", "id": f"toolu_{len(messages)}", "name": "Read", "input": {"path": "prices.py"}}
        messages.append({"role": "assistant", "content": [{"type": "text", "text": "I will read it."}, call]})
        messages.append(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call["id"], "content": SOURCE * 21}]}
        )
    body["system"] = "x" * (size - len(text))
    text = json.dumps(body, separators=(",", ":"))
    head = "POST /anthropic/v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += f"anthropic-version: 2023-06-01\r\nx-api-key: placeholder\r\nContent-Length: {len(text)}\r\n"
    return f"{head}\r\n{text}".encode()


def measure(setting: Setting) -> Iterator[Row]:
    program, request, reply = (setting.workspace / name for name in ("calls", "request", "reply"))
    setting.call("cc", "-O2", "-pthread", "-o", program, CHECKOUT / "bench/calls.c")
    content, least = _reply()
    reply.write_bytes(content)
    jail = [SANDBOXD, "run", f"--llm=anthropic=http://{ORIGIN}:8000", "--max-ai-credits=1000000", "--"]
    ways = {
        "ours": (jail, "127.0.0.1", LLM_PORT),
        "nginx": ([], "127.0.0.1", peers.NGINX_PORT),
        "tuned": ([], "127.0.0.1", peers.NGINX_PORT + 1),
        "direct": ([], ORIGIN, 8000),
    }

    def compare(names: list[str], size: int, clients: int, calls: int, figure: int) -> list[float]:
        request.write_bytes(_request(size))

        def run(name: str) -> float:
            prefix, *target = ways[name]
            return float(
                setting.call(*prefix, program, "client", *map(str, (*target, request, least, clients, calls))).split()[
                    figure
                ]
            )

        return [*in_turns({name: lambda name=name: run(name) for name in names}, rounds=5).values()]

    with setting.serving(program, "origin", ORIGIN, reply), peers.nginx(setting, f"{ORIGIN}:8000"):
        peers.wait_for_port(ORIGIN, 8000)
        ours, theirs = compare(["ours", "nginx"], 1000, CLIENTS, 300, 0)
        yield Row("model calls, 1 KB requests", "a second", ours, "nginx", theirs, at_least=1 / 6)
        ours, *theirs = compare(["ours", "nginx", "tuned"], 216_000, CLIENTS, 100, 0)
        for name, rate in zip(("nginx", "nginx, bodies in memory"), theirs, strict=True):
            yield Row("model calls, 216 KB requests", "a second", ours, name, rate, at_least=1 / 3)
        for kilobytes, target in ((1, 1), (216, None)):
            ours, direct = compare(["ours", "direct"], kilobytes * 1000, 1, 500, 1)
            yield Row(f"time added before the first event, {kilobytes} KB request", "ms", ours - direct, at_most=target)
