"""What is metered and passed on does not depend on the cuts, and any report has a price. Byte 0 picks the dialect."""

import base64
import json
import re
from collections.abc import Iterator
from random import Random

from msgspec.structs import astuple

from fuzz.inputs import changed, pieces
from lab import dialects as lab
from proxy.llm.dialects import anthropic, bedrock, google, openai
from proxy.llm.meter import Meter
from proxy.llm.prices import PriceBook

WORDS = ["data: ", "\n\n", "\r\n", "\ufeff", '"usage":{', '"usageMetadata":{', '"choices":[]', '"rate_limit_exceeded"']

_DIALECTS = [
    (anthropic.MESSAGES, lab.anthropic),
    (openai.CHAT, lab.chat),
    (openai.RESPONSES, lab.responses),
    (google.GENERATE_CONTENT, lab.gemini),
    (bedrock.CONVERSE, lab.converse),
    (bedrock.INVOKE, lab.anthropic),
]
_IS_AWS, _DROPS_USAGE, _DROPS_QUOTA = 8, 16, 32
_PRICES = PriceBook({})


def seeds() -> Iterator[bytes]:
    said = lab.Said(1, "Hello", None, lab.Tokens(100, 20, 30, 5))
    for number, (dialect, speak) in enumerate(_DIALECTS):
        whole, events = speak({"stream_options": {"include_usage": True}}, said)
        texts = [json.dumps(event).encode() for event in events]
        for flags in (0, _DROPS_USAGE, _DROPS_QUOTA):
            yield bytes([number | flags]) + json.dumps(whole | {"copilot_quota_snapshots": {}}).encode()
            yield bytes([number | flags]) + b"".join(b"data: " + text + b"\n\n" for text in texts)
        if dialect is bedrock.INVOKE:
            texts = [b'{"bytes":"%b"}' % base64.b64encode(text) for text in texts]
        frames = ((len(text) + 16).to_bytes(4) + bytes(8) + text + bytes(4) for text in texts)
        yield bytes([number | _IS_AWS]) + b"".join(frames)


def mutate(data: bytes, chance: Random) -> bytes:
    if not (documents := [*re.finditer(rb"\{.*\}", data[1:])]):
        raise ValueError
    start, end = (found := chance.choice(documents)).span()
    new = json.dumps(changed(json.loads(found[0]), chance)).encode()
    return data[: 1 + start] + chance.choice((b"", found[0] + b"\n\ndata: ")) + new + data[1 + end :]


def check(data: bytes) -> None:
    if data:
        assert _metered(data[0], [data[1:]]) == _metered(data[0], pieces(data[1:]))


def _metered(mode: int, chunks: list[bytes]) -> object:
    dialect = _DIALECTS[mode % 8 % len(_DIALECTS)][0]
    drops_usage = dialect is openai.CHAT and bool(mode & _DROPS_USAGE)  # no other asks for that event
    meter = Meter(dialect, bool(mode & _IS_AWS), drops_usage, bool(mode & _DROPS_QUOTA))
    try:
        shown = b"".join(map(meter.feed, chunks)) + meter.finish()
    except ValueError as error:
        assert str(error).startswith("the provider sent")
        return None
    assert drops_usage or mode & _DROPS_QUOTA or shown == b"".join(chunks)
    report = meter.report
    for model, counts in [(report.model or "", report.counts), *dialect.side_calls(report.counts)]:
        usage, details = dialect.usage(counts)
        assert all(type(count) is int and count >= 0 for count in (*astuple(usage), *details.values()))
        assert _PRICES.tariff("", "", ("anthropic", "openai"), model, report.tier).cost(usage, details) >= 0
    return re.sub(rb"(?m)^data:[^\S\r\n]*", b"data:", shown), report
