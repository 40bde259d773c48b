"""The finite shapes of answers: how many values each has, and the one way to write each value. No I/O."""

import json
import math
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from proxy import strict_json

MAX_SCHEMA_BYTES, MAX_NODES, MAX_DEPTH, MAX_TEXT_BYTES = 4096, 64, 6, 64
COUNTLESS = (1 << 1024) + 1  # stands for any count above 2^1024

_Whole = Annotated[int, Meta(ge=1 - (1 << 53), le=(1 << 53) - 1)]
_Name = Annotated[str, Meta(pattern=r"\A[A-Za-z][A-Za-z0-9_]{0,63}\Z")]
_Literal = bool | _Whole | Annotated[str, Meta(pattern=r"\A[^\x00-\x1f\x7f]*\Z")] | None
_FEW = Meta(min_length=1, max_length=16)


class _Shape(Struct, frozen=True, forbid_unknown_fields=True, tag_field="type", tag=str.lower):
    def parts(self) -> Iterable["Shape"]:
        return ()

    def count(self) -> int:
        return min(COUNTLESS, math.prod(part.count() for part in self.parts()))


class Const(_Shape, frozen=True):
    value: _Literal

    def __post_init__(self) -> None:
        _check_literals([self.value])

    def own(self, given: Any) -> Any:
        """Our own copy of the value. Each shape's raises ValueError if it has no such value."""
        return _choose(given, [self.value])


class Boolean(_Shape, frozen=True):
    def count(self) -> int:
        return 2

    def own(self, given: Any) -> Any:
        return _choose(given, [False, True])


class Enum(_Shape, frozen=True):
    values: Annotated[list[_Literal], Meta(min_length=1, max_length=4096)]

    def __post_init__(self) -> None:
        _check_literals(self.values)

    def count(self) -> int:
        return len(self.values)

    def own(self, given: Any) -> Any:
        return _choose(given, self.values)


class Integer(_Shape, frozen=True):
    minimum: _Whole
    maximum: _Whole

    def __post_init__(self) -> None:
        if self.minimum > self.maximum:
            raise ValueError("minimum is above maximum")

    def count(self) -> int:
        return self.maximum - self.minimum + 1

    def own(self, given: Any) -> Any:
        if type(given) in (int, Decimal) and self.minimum <= given <= self.maximum and int(given) == given:
            return int(given)
        raise ValueError(f"expected a whole number from {self.minimum} to {self.maximum}")


class Object(_Shape, frozen=True):
    fields: Annotated[dict[_Name, "Shape"], _FEW]

    def parts(self) -> Iterable["Shape"]:
        return self.fields.values()

    def own(self, given: Any) -> Any:
        _check_keys(given, self.fields)
        return {name: shape.own(given[name]) for name, shape in self.fields.items()}


class Tuple(_Shape, frozen=True):
    items: Annotated[list["Shape"], _FEW]

    def parts(self) -> Iterable["Shape"]:
        return self.items

    def own(self, given: Any) -> Any:
        return _own_list(given, self.items)


class Array(_Shape, frozen=True):
    items: "Shape"
    length: Annotated[int, Meta(ge=0, le=64)]

    def parts(self) -> Iterable["Shape"]:
        return [self.items]

    def count(self) -> int:
        return min(COUNTLESS, int(self.items.count() ** self.length))

    def own(self, given: Any) -> Any:
        return _own_list(given, [self.items] * self.length)


class Union(_Shape, frozen=True):
    variants: Annotated[dict[_Name, "Shape"], _FEW]

    def parts(self) -> Iterable["Shape"]:
        return self.variants.values()

    def count(self) -> int:
        return min(COUNTLESS, sum(part.count() for part in self.parts()))

    def own(self, given: Any) -> Any:
        _check_keys(given, ("tag", "value"))
        tag = _choose(given["tag"], self.variants)
        return {"tag": tag, "value": self.variants[tag].own(given["value"])}


Shape = Const | Boolean | Enum | Integer | Object | Tuple | Array | Union
GRAMMAR = (
    'This is not JSON Schema. It is one of {"type":"boolean"}, {"type":"enum","values":[...]}, '
    '{"type":"integer","minimum":0,"maximum":7}, {"type":"const","value":...}, '
    '{"type":"object","fields":{NAME:SCHEMA}}, {"type":"tuple","items":[SCHEMA]}, '
    '{"type":"array","items":SCHEMA,"length":3} and {"type":"union","variants":{TAG:SCHEMA}}, with no other keys. '
    'A union\'s value is {"tag":TAG,"value":...}. There is no free text, fraction, optional field or varying length.'
)


def read_shape(text: str) -> Shape:
    """Raises ValueError."""
    schema = read_json(text)
    if len(compact(schema).encode(errors="replace")) > MAX_SCHEMA_BYTES:
        raise ValueError(f"a schema has at most {MAX_SCHEMA_BYTES:,} bytes")
    shape: Shape = msgspec.convert(schema, Shape)
    if len(depths := [*_depths(shape, 0)]) > MAX_NODES or max(depths) > MAX_DEPTH:
        raise ValueError(f"a schema has at most {MAX_NODES} parts, nested {MAX_DEPTH} deep")
    return shape


def canonical(shape: Shape, reply: bytes) -> str:
    """Nothing of the reply's spelling is in it. Raises ValueError."""
    return compact(shape.own(read_json(reply.decode("utf-8-sig"), parse_float=Decimal)))


def compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def read_json(text: str, **hooks: Any) -> Any:
    try:
        return strict_json.loads(text, **hooks)
    except (RecursionError, ArithmeticError):
        raise ValueError("it is nested too deeply, or has too large a number") from None


def _depths(shape: Shape, depth: int) -> Iterator[int]:
    yield depth
    for part in shape.parts():
        yield from _depths(part, depth + 1)


def _check_literals(values: list[Any]) -> None:
    if len({*map(type, values)}) > 1 or len({*values}) < len(values):
        raise ValueError("values must differ, and be of one type")
    if any(isinstance(each, str) and len(each.encode()) > MAX_TEXT_BYTES for each in values):
        raise ValueError(f"a text has at most {MAX_TEXT_BYTES} bytes")


def _choose(given: Any, values: Iterable[Any]) -> Any:
    for value in values:
        if value == given and isinstance(value, bool) == isinstance(given, bool):  # to Python, true is 1
            return value
    raise ValueError("a value is not among those declared")


def _check_keys(given: Any, names: Iterable[str]) -> None:
    if not isinstance(given, dict) or given.keys() != {*names}:
        raise ValueError(f"expected an object with exactly the keys {', '.join(names)}")


def _own_list(given: Any, shapes: list[Shape]) -> list[Any]:
    if not isinstance(given, list) or len(given) != len(shapes):
        raise ValueError(f"expected a list of {len(shapes)}")
    return [shape.own(each) for shape, each in zip(shapes, given, strict=True)]
