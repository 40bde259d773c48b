"""Ways to cut bytes, and to make and change JSON values."""

import copy
import zlib
from collections.abc import Iterator
from itertools import pairwise
from random import Random
from typing import Any

ODD = [
    *(
        None,
        True,
        False,
        0,
        1,
        -1,
        7,
        0.5,
        1e308,
        1 << 53,
        1 << 64,
        [],
        {},
        [None],
        [[]],
        [{}],
        [1],
        ["a"],
        {"a": None},
    ),
    *("", " ", "a", "*", "1", "a/b", "a.test", "10m", "\n", "é", "²", "a" * 300, "${{ a }}", "${{", {"a": {"a": "a"}}),
]


def pieces(data: bytes) -> list[bytes]:
    """Always the same for the same bytes, so that a finding can be repeated."""
    chance = Random(zlib.crc32(data))
    cuts = chance.sample(range(len(data)), min(len(data), chance.choice((1, 4, 40))))
    return [data[start:end] for start, end in pairwise(sorted({0, *cuts, len(data)}))]


def stretched(data: bytes, size: int) -> bytes:
    """With a few of its bytes repeated, which shows up work that grows faster than the input."""
    chance = Random(zlib.crc32(data))
    part = data[(at := chance.randrange(len(data))) : at + chance.choice((1, 1, 2, 3, 5, 12))]
    return data[:at] + part * (size // len(part)) + data[at:]


def changed(tree: Any, chance: Random, odd: list[Any] = ODD) -> Any:
    """With one value dropped, repeated, wrapped, or replaced by an odd one or by another of the tree's."""
    places = [*_places(top := [tree])]
    (holder, key), (other, others_key) = chance.choice(places), chance.choice(places)
    match chance.randrange(6):
        case 0 if holder is not top:
            del holder[key]
        case 1 if isinstance(holder, list):
            holder.insert(key + 1, copy.deepcopy(holder[key]))
        case 1:
            holder[str(others_key)] = copy.deepcopy(other[others_key])
        case 2:
            holder[key] = copy.deepcopy(other[others_key])
        case 3:
            holder[key] = [holder[key]]
        case _:
            holder[key] = copy.deepcopy(chance.choice(odd))
    return top[0]


def _places(holder: Any) -> Iterator[tuple[Any, Any]]:
    for key in holder if isinstance(holder, dict) else range(len(holder)) if isinstance(holder, list) else ():
        yield holder, key
        yield from _places(holder[key])


def instance(schema: Any, root: dict[str, Any], chance: Random, depth: int = 0) -> Any:
    """A value that roughly fits a JSON Schema, and so gets past the first checks."""
    if not isinstance(schema, dict) or depth > 12 or chance.random() < 0.05:
        return copy.deepcopy(chance.choice(ODD))

    def of(inner: Any) -> Any:
        return instance(inner, root, chance, depth + 1)

    if "$ref" in schema:
        inner = root
        for step in schema["$ref"].split("/")[1:]:
            inner = inner[step]
        return of(inner)
    if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return of(chance.choice(choices))
    if "enum" in schema:
        return chance.choice(schema["enum"])
    if known := schema.get("properties"):
        some = chance.sample([*known], min(len(known), chance.randint(1, 3)))
        return {key: of(known.get(key)) for key in (*schema.get("required", ()), *some)}
    kind = chance.choice(kinds) if isinstance(kinds := schema.get("type"), list) else kinds
    if kind == "object":
        return {chance.choice(("a", "B_1")): of(schema.get("additionalProperties"))}
    if kind == "array":
        return [of(schema.get("items")) for _ in range(chance.randint(1, 2))]
    wanted = {"string": str, "integer": int, "number": float, "boolean": bool}.get(kind)
    return copy.deepcopy(chance.choice([each for each in ODD if wanted in (None, type(each))]))
