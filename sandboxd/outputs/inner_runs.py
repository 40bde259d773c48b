"""For a command that starts a run of its own: a detector, a check, a scanner or a workflow's stage."""

import os
import sys
from pathlib import Path
from typing import Any

from sandboxd.errors import own_path
from sandboxd.outputs.detection.files import json_object
from sandboxd.policy.environment import is_public
from sandboxd.policy.model import Policy, plain
from sandboxd.record_files import RESULT

GRACE_SECONDS = 120  # beyond its timeout, for a daemon that hangs
SYSTEM_PYTHON = "/usr/bin/python3"
_SANDBOXD = "import sys; del sys.argv[0]; from sandboxd.cli import main; main()"  # its advice names argv[0]


def own_command(*arguments: str) -> list[str]:
    """This very sandboxd, and never one from PATH or the current directory."""
    return [sys.executable, "-I", "-c", _SANDBOXD, own_path(), *arguments]


def way_out(run: Policy) -> dict[str, Any]:
    """The keys of `network` that say how this machine reaches any host."""
    network = plain(run.network)
    return {key: network[key] for key in ("upstream-proxy", "no-proxy", "dns-servers") if network[key]}


def result_in(record: Path) -> dict[str, Any]:
    """Empty if the run never began."""
    return (json_object(path.read_bytes()) if (path := record / RESULT).exists() else None) or {}


def visible_python() -> tuple[str, list[str]]:
    """One that a jail can see, and what to mount for that. Never PATH's, which may lead into a checkout."""
    own = os.path.realpath(sys.executable)
    for path in (own, os.path.realpath(SYSTEM_PYTHON)):
        if is_public(path, os.environ) and os.path.exists(path):
            return path, []
    return own, [os.path.realpath(sys.base_prefix)]
