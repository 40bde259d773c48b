"""Mends `re` in Python 3.11.0 to 3.11.4, which includes Debian 12's (CPython's gh-106052).

There, `(?:...)*+` keeps the position of a last, failed turn, so patterns that guard something match wrongly.
`(?>(?:...)*)` means the same and works. The private names are safe to use, since those releases no longer change.
"""

from __future__ import annotations

import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_compiler: Any = re._compiler  # type: ignore[attr-defined]
_compile = _compiler._compile


def _as_atomic(operation: Any, arguments: Any) -> tuple[Any, Any]:
    if operation is _compiler.POSSESSIVE_REPEAT and not _compiler._simple(arguments[2]):
        return _compiler.ATOMIC_GROUP, [(_compiler.MAX_REPEAT, arguments)]
    return operation, arguments


def mend() -> None:
    _compiler._compile = lambda code, pattern, flags: _compile(code, [_as_atomic(*each) for each in pattern], flags)
