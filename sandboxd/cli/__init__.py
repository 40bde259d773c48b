"""The `sandboxd` command. Imports are its start-up cost, so a well-formed `run` never loads click."""

import gc
import os
import sys

from sandboxd.cli.options import parse_run
from sandboxd.errors import EXIT_FAILED, Refusal, explain

_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # imports make this many, and next to no garbage


def notice_actions() -> None:
    """sudo may have emptied the environment."""
    if "SUDO_UID" in os.environ and "GITHUB_ACTIONS" not in os.environ:
        from sandboxd.runner import runners_above

        if any(runners_above(os.getppid())):
            os.environ["GITHUB_ACTIONS"] = "true"


def main() -> None:
    if sys.argv[1:2] not in (["serve"], ["console"]):
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    notice_actions()
    try:
        if sys.argv[1:2] == ["run"] and (parsed := parse_run(sys.argv[2:])):
            from sandboxd.cli.run import run

            os._exit(run(*parsed))  # a thread may be blocked on stdin
        from sandboxd.cli.commands import dispatch

        try:
            dispatch()
        finally:
            gc.freeze()  # or Python would look through everything once more as it exits
    except KeyboardInterrupt:
        os._exit(130)
    except BrokenPipeError:
        os._exit(141)
    except (Refusal, OSError) as error:
        from sandboxd.cli.output import say

        try:
            say(explain(error))
        finally:
            os._exit(EXIT_FAILED)
