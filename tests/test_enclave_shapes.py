"""Schemas: what they count, what they admit, and what they cost."""

import itertools
import json
import math
import os
import subprocess

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from lab.places import SANDBOXD
from sandboxd.enclaves import price
from sandboxd.enclaves.shapes import COUNTLESS, canonical, compact, read_shape
from tests.enclaves import BOOLEAN

VERDICT = {"type": "enum", "values": ["a", "b", "c", "d"]}
VERDICT_AND_FLAG = {"type": "object", "fields": {"verdict": VERDICT, "flag": BOOLEAN}}
BYTE = {"type": "integer", "minimum": 0, "maximum": 255}


def shaped(kind, **keys):
    return st.fixed_dictionaries({"type": st.just(kind), **keys})


def array(items, length):
    return {"type": "array", "items": items, "length": length}


_LITERALS = (st.none(), st.booleans(), st.integers(-2, 2), st.sampled_from(["", "a", "1", "é", "true"]))
_NAMES = st.sampled_from(["a", "b", "tag", "value"])
SCHEMAS = st.recursive(
    st.one_of(
        shaped("boolean"),
        shaped("const", value=st.one_of(_LITERALS)),
        shaped("enum", values=st.one_of(st.lists(each, min_size=1, max_size=3, unique=True) for each in _LITERALS)),
        shaped("integer", minimum=st.integers(-2, 0), maximum=st.integers(0, 2)),
    ),
    lambda inner: st.one_of(
        shaped("object", fields=st.dictionaries(_NAMES, inner, min_size=1, max_size=3)),
        shaped("tuple", items=st.lists(inner, min_size=1, max_size=3)),
        shaped("array", items=inner, length=st.integers(0, 2)),
        shaped("union", variants=st.dictionaries(_NAMES, inner, min_size=1, max_size=3)),
    ),
    max_leaves=4,
)
VALUES = st.recursive(
    st.one_of(*_LITERALS, st.sampled_from([1.0, 0.5, -0.0])),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_NAMES, inner, max_size=3),
    max_leaves=4,
)


def values_of(schema):
    match schema:
        case {"type": "boolean"}:
            return [False, True]
        case {"value": value}:
            return [value]
        case {"values": values}:
            return values
        case {"minimum": low, "maximum": high}:
            return [*range(low, high + 1)]
        case {"fields": fields}:
            return [dict(zip(fields, each, strict=True)) for each in values_of({"items": [*fields.values()]})]
        case {"length": length, "items": items}:
            return values_of({"items": [items] * length})
        case {"items": items}:
            return [*map(list, itertools.product(*map(values_of, items)))]
    return [{"tag": tag, "value": value} for tag, each in schema["variants"].items() for value in values_of(each)]


def shape_of(schema):
    return read_shape(json.dumps(schema))


@given(SCHEMAS, st.lists(VALUES, max_size=20))
def test_the_counted_answers_are_the_enumerated_ones_and_no_reply_makes_another(schema, others):
    assume((shape := shape_of(schema)).count() < 2000)
    spelled = {canonical(shape, json.dumps(value, indent=1, sort_keys=True).encode()) for value in values_of(schema)}
    assert spelled == {*map(compact, values_of(schema))} and len(spelled) == shape.count()
    assert price.cost(shape.count()) == math.ceil(math.log2(len(spelled))) + 5
    for other in others:
        try:
            answer = canonical(shape, json.dumps(other).encode())
        except ValueError:
            continue
        assert answer in spelled and json.loads(answer) == other


@pytest.mark.parametrize("reply", [b"1", b" 1.0\r\n", b"1e0", b"0.10E1", b"\xef\xbb\xbf1"])
def test_every_spelling_of_a_number_is_one_answer(reply):
    assert canonical(shape_of(BYTE), reply) == canonical(shape_of({"type": "enum", "values": [1, 2]}), reply) == "1"


@pytest.mark.parametrize(
    ("schema", "reply"),
    [
        *((BYTE, each) for each in (b"true", b"256", b"1.00000000000000000000000000000000001", b'"1"', b"NaN")),
        *((BYTE, each) for each in (b"1e999999999", b"1e99999999999999999999", b"1e-999999999", b"9" * 5000)),
        *((BOOLEAN, each) for each in (b"1", b"", b"true true", b"true\nREADME", b"\xff", b"[" * 8000)),
        (VERDICT_AND_FLAG, b'{"verdict": "a", "flag": true, "readme": "x"}'),
        (VERDICT_AND_FLAG, b'{"verdict": "x", "verdict": "a", "flag": true}'),
        (VERDICT_AND_FLAG, b'{"verdict": "a"}'),
        (array(BOOLEAN, 2), b"[true]"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_nothing_else_is_an_answer(schema, reply):
    with pytest.raises(ValueError):
        canonical(shape_of(schema), reply)


def nested(depth):
    return array(nested(depth - 1), 64) if depth else BOOLEAN


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string"},
        BOOLEAN | {"description": "x"},
        *({"type": "enum", "values": each} for each in ([], [1, 1], [1, True], [0.5], ["x" * 65], ["a\n"], [2**53])),
        {"type": "enum", "values": [*range(1500)]},
        {"type": "const", "value": "\ud800"},
        {"type": "integer", "minimum": 1, "maximum": 0},
        {"type": "object", "fields": {"two words": BOOLEAN}},
        {"type": "tuple", "items": [{"type": "tuple", "items": [BOOLEAN] * 16}] * 4},
        array(BOOLEAN, 65),
        nested(7),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_schema_beyond_the_algebra_is_refused(schema):
    with pytest.raises(ValueError):
        shape_of(schema)


def test_a_vast_schema_is_counted_at_once():
    assert shape_of(nested(6)).count() == COUNTLESS


@given(st.floats(0, price.BUCKETS[-1]))
def test_a_reply_comes_in_one_of_sixteen_buckets_within_twice_its_work(worked):
    due = price.reply_time(worked)
    assert worked <= due <= max(2 * worked, price.BUCKETS[0]) + price.JITTER_SECONDS
    assert len(price.BUCKETS) == 16 and any(0 <= due - each <= price.JITTER_SECONDS for each in price.BUCKETS)
    assert due != price.reply_time(worked) and price.reply_time(price.BUCKETS[-1] + 1) is None


def cost(*arguments, **options):
    return subprocess.run(
        [SANDBOXD, "enclave", "cost", *arguments], capture_output=True, text=True, check=False, **options
    )


def test_the_command_prices_a_schema(tmp_path):
    assert cost(json.dumps(BOOLEAN)).stdout.startswith("6 bits: 1 for the answer")
    (path := tmp_path / "schema.json").write_text(json.dumps(VERDICT_AND_FLAG, indent=1), "utf-8-sig", newline="\r\n")
    wanted = {"bits": 8, "answers": 8, "calls_a_run": {"internal": 8, "confidential": 1}}
    assert (
        json.loads(cost("--json", path).stdout)
        == json.loads(cost("--json", "-", input=path.read_text()).stdout)
        == wanted
    )

    for wrong, told in (('{"type": "string"}', "not JSON Schema"), ("{", "not valid"), ("absent.json", "No such file")):
        done = cost(wrong)
        assert (done.returncode, done.stdout) == (125, "") and told in done.stderr
    assert cost("-", preexec_fn=lambda: os.close(0)).returncode == 125
