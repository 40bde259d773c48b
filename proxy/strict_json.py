"""JSON that every parser reads the same way."""

import json
from typing import Any, NoReturn


class RepeatedKey(ValueError):
    """Parsers disagree on which of the two counts."""


def loads(text: str, **hooks: Any) -> Any:
    return json.loads(text, object_pairs_hook=without_repeats, parse_constant=_refuse, **hooks)


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise RepeatedKey("a key is given twice")
    return members


def _refuse(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")
