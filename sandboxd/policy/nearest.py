"""What a mistyped name was meant to be."""

import difflib
from collections.abc import Iterable


def nearest(word: str, known: Iterable[str]) -> str:
    """Empty only if nothing is known. Comparing is quadratic, so only the word's start counts."""
    return "".join(difflib.get_close_matches(word[:80], known, 1, cutoff=0))
