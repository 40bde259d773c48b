"""A request's JSON, read so that the provider cannot read it another way."""

import json
from typing import Any

import msgspec

from firewall.searching import holds_any
from proxy import strict_json
from proxy.llm.refusal import malformed

Json = dict[str, Any]

MAX_CONTAINERS = 1_000_000  # each costs some 100 bytes of memory for as few as 3 of body

_ESCAPED_COLONS = (b"\\u003a", b"\\u003A")
_decode, _encode = msgspec.json.Decoder().decode, msgspec.json.Encoder().encode


def parse(raw: bytes) -> Json:
    """Parsers disagree on which of two equal keys counts, so a body with any is refused."""
    if len(raw) > 2 * MAX_CONTAINERS and raw.count(b"[") + raw.count(b"{") > MAX_CONTAINERS:
        raise malformed(f"the body has over {MAX_CONTAINERS:,} brackets")
    try:
        body = _decode(raw)
        # A dropped key takes its colon with it. Only an escaped colon could make up the number.
        again = _encode(body)
        is_sure = again == raw or (again.count(b":") == raw.count(b":") and not holds_any(raw, _ESCAPED_COLONS))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        is_sure = False  # half of a surrogate pair, perhaps, which JavaScript makes by cutting text
    if not is_sure:
        try:
            body = strict_json.loads(raw.decode())
        except strict_json.RepeatedKey:
            raise malformed("the body has the same key twice in one object") from None
        except (ValueError, RecursionError):
            raise malformed("the body is not JSON, or nests too deeply") from None
    if not isinstance(body, dict):
        raise malformed("the body is not a JSON object")
    return body


def serialise(body: Json) -> bytes:
    try:
        return _encode(body)
    except UnicodeError:
        return json.dumps(body, separators=(",", ":")).encode()


def whole_number(place: Json, key: str) -> int | None:
    value = place.get(key)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is not None and (type(value) is not int or not 0 <= value < 1 << 40):
        raise malformed(f"{key} must be a whole number")
    return value


def section(place: Json, key: str) -> Json:
    """An object within the body; a detached, empty one if it is absent."""
    value = place.get(key)
    if value is not None and not isinstance(value, dict):
        raise malformed(f"{key} must be an object")
    return {} if value is None else value


def count(counts: Any, *path: str) -> int:
    """A number in a provider's report; 0 if it is missing or absurd."""
    for key in path:
        counts = counts.get(key) if isinstance(counts, dict) else None
    return counts if type(counts) is int and 0 <= counts < 1 << 32 else 0
