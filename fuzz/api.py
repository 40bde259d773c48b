"""A daemon of its own, and an unprivileged caller who runs schemathesis against it."""

import subprocess
import sys

from lab.daemon import Daemon
from lab.places import CHECKOUT, scratch
from tests.caller import ALICE, Caller


def main(seconds: str) -> int:
    (config := scratch() / "config.yaml").write_text("{}")  # and not this machine's
    daemon = Daemon(scratch() / "daemon", {"SANDBOXD_CONFIG": str(config)})
    try:
        caller = Caller(ALICE, scratch() / "caller", {"PYTHONPATH": str(CHECKOUT)})
        command = caller.as_self(
            sys.executable, "-B", "-m", "fuzz.api_caller", daemon.socket, caller.workspace, seconds
        )
        status = subprocess.run(command, cwd=caller.home, env=caller.environment).returncode
    finally:
        print(complaints := daemon.stop(), file=sys.stderr)
    return status or bool(complaints)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
