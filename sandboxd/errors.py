"""The one error that users see."""

import os
import sys

EXIT_FAILED = 125


class Refusal(Exception):
    """Its message names the cause and, where there is one, the fix."""


class NotFound(Refusal):
    """The caller has no such thing, whoever else may."""


def own_path() -> str:
    """For advice that involves sudo, whose PATH does not hold this command."""
    return os.path.abspath(sys.argv[0])


def explain(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if isinstance(error.filename, str) else error.strerror
    if isinstance(error, Refusal):
        return str(error)
    return f"internal error: {type(error).__name__}: {error}"
