"""A record's arguments, checked against its type's and cleaned. No I/O."""

import math
import re
from contextlib import suppress
from typing import Any

from sandboxd.outputs import sanitise
from sandboxd.outputs.declaration import TEMPORARY_ID, Argument, OutputType
from sandboxd.outputs.item import Json, Rejected
from sandboxd.policy.nearest import nearest

MAX_TEXT_LENGTH = 1 << 20  # beyond it a text is refused, and below it cut to its field's length
MAX_NUMBER = (1 << 53) - 1
MAX_OBJECT_LENGTH = 65_000
# What gh-aw's server adds to a record, and what ours does.
ATTACHED = set("bundle_path patch_path base_commit base_branch head_repo repo_cwd diff_size bundle content".split())
_IGNORED = {"type", "secrecy", "integrity", "fileName", "targetFileName", "sha", "size", "url", "temporary_id"}


def clean(kind: OutputType, record: Json, rules: sanitise.Rules) -> Json:
    for name in record.keys() - kind.arguments.keys() - _IGNORED - (ATTACHED if kind.carries else set()):
        hint = f"; the nearest is {nearest(name, kind.arguments)}" if kind.arguments else ""
        raise Rejected(f"{kind.name} has no argument {name[:80]!r}{hint}")
    fields = {}
    for name, argument in kind.arguments.items():
        try:
            value = None if record.get(name) in (None, "", []) else _value(argument, record[name], rules)
        except ValueError as error:
            raise Rejected(f"{name}: {error}") from None
        if value not in (None, ""):
            fields[name] = value.lower().lstrip("#") if name == "temporary_id" else value
        elif argument.required:
            raise Rejected(f"{name} is required" + ("" if value is None else ", and nothing was left once cleaned"))
    return fields


def _value(argument: Argument, value: Any, rules: sanitise.Rules) -> Any:
    match argument.kind, value:
        case "markdown" | "line", str() if len(value) > MAX_TEXT_LENGTH:
            raise ValueError(f"it is far over its {argument.length:,} characters")
        case "markdown", str():
            return sanitise.markdown(value, rules, argument.length)
        case "line", str():
            return sanitise.line(value, rules, argument.length)
        case "exact", str():
            return _exact(argument, value)
        case "list", str():
            return _value(argument, value.split(","), rules)
        case "list", list() if len(value) <= argument.most and all(isinstance(each, str) for each in value):
            return [*dict.fromkeys(_exact(argument, each) for each in value)]
        case "number", str() if re.fullmatch(TEMPORARY_ID, value.strip()):
            return value.strip().lower().lstrip("#")
        case "number" | "integer", str() | int() | float() if not isinstance(value, bool):
            with suppress(ValueError, OverflowError):
                whole = int(value.strip().removeprefix("#")[:30] if isinstance(value, str) else value)
                if 0 < whole <= MAX_NUMBER and (isinstance(value, str) or whole == value):
                    return whole
        case "decimal", int() | float() if not isinstance(value, bool) and abs(value) < math.inf:
            return value
        case "boolean", bool():
            return value
        case "choice", str():
            for choice in argument.choices:
                if choice.lower() == value.strip().lower():
                    return choice
        case "object", dict() if all(map(_is_plain, value.values())) and len(str(value)) <= MAX_OBJECT_LENGTH:
            return {_exact(argument, key): _input(item, rules) for key, item in value.items()}
    raise ValueError(f"expected {_expectation(argument)}")


def _is_plain(value: Any) -> bool:
    """Python reads NaN, which would make what `vet` prints no JSON."""
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


def _input(value: Any, rules: sanitise.Rules) -> Any:
    return sanitise.markdown(value, rules, MAX_OBJECT_LENGTH) if isinstance(value, str) else value


def _exact(argument: Argument, text: str) -> str:
    text = text.strip()
    if (
        len(text) > argument.length
        or not re.fullmatch(argument.pattern, text, re.ASCII)
        or not sanitise.is_visible(text)
    ):
        raise ValueError(
            f"{text[:60]!r} is not of the form {argument.pattern}, in {argument.length} visible characters"
        )
    return text


def _expectation(argument: Argument) -> str:
    return {
        "list": f"a list of at most {argument.most} names",
        "number": "a number, or a temporary id such as aw_bug1",
        "integer": "a whole number above 0",
        "decimal": "a number",
        "boolean": "true or false",
        "choice": f"one of {', '.join(argument.choices)}",
        "object": f"an object of texts, numbers and booleans, in at most {MAX_OBJECT_LENGTH:,} characters",
    }.get(argument.kind, "text")
