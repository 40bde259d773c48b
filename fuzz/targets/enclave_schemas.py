"""An accepted reply is one of the values that were paid for, in its one spelling. A schema, a line feed, a reply."""

import json
from collections.abc import Iterator
from itertools import product
from random import Random
from typing import Any

from fuzz.inputs import changed
from sandboxd.enclaves.shapes import COUNTLESS, canonical, compact, read_shape

WORDS = ["1e0", "1.0", "-0", "1e999999999", "NaN", "\\ud800", "\\u0061", "true", "null", "\ufeff", "[[[[[[[["]
MAX_LISTED = 500


def seeds() -> Iterator[bytes]:
    small, yes = {"type": "integer", "minimum": -1, "maximum": 2}, {"type": "boolean"}
    for schema in (
        *(small, yes, {"type": "const", "value": None}),
        *({"type": "enum", "values": values} for values in (["a", "é"], [0, 1], [True])),
        {"type": "object", "fields": {"a": small, "b": {"type": "tuple", "items": [yes, small]}}},
        {"type": "union", "variants": {"a": yes, "b": {"type": "array", "items": small, "length": 2}}},
    ):
        yield f"{json.dumps(schema)}\n{json.dumps(_values(schema)[-1])}".encode()


def mutate(data: bytes, chance: Random) -> bytes:
    parts = data.split(b"\n", 1)
    parts[at] = json.dumps(changed(json.loads(parts[at := chance.randrange(len(parts))]), chance)).encode()
    return b"\n".join(parts)


def check(data: bytes) -> None:
    schema, _, reply = data.partition(b"\n")
    try:
        shape = read_shape(text := schema.decode())
    except ValueError:
        return
    assert 1 <= shape.count() <= COUNTLESS
    paid_for = {*map(compact, _values(json.loads(text)))} if shape.count() <= MAX_LISTED else None
    assert paid_for is None or len(paid_for) == shape.count()
    try:
        answer = canonical(shape, reply)
    except ValueError:
        return
    assert paid_for is None or answer in paid_for
    assert canonical(shape, answer.encode()) == answer


def _values(schema: Any) -> list[Any]:
    """All of them, worked out from the grammar alone."""
    match schema["type"]:
        case "const":
            return [schema["value"]]
        case "boolean":
            return [False, True]
        case "enum":
            return schema["values"]
        case "integer":
            return [*range(schema["minimum"], schema["maximum"] + 1)]
        case "object":
            fields = schema["fields"]
            return [dict(zip(fields, each, strict=True)) for each in product(*map(_values, fields.values()))]
        case "union":
            return [{"tag": tag, "value": each} for tag, part in schema["variants"].items() for each in _values(part)]
    items = schema["items"] if schema["type"] == "tuple" else [schema["items"]] * schema["length"]
    return [*map(list, product(*map(_values, items)))]
