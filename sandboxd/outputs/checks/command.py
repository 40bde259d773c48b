"""A check's command, on the patched tree, in a jail that holds no secret."""

import os
import subprocess
import threading
from collections.abc import Mapping

from sandboxd.outputs.checks import tree
from sandboxd.outputs.checks.apart import apart
from sandboxd.outputs.checks.finding import Finding
from sandboxd.outputs.checks.settings import Check
from sandboxd.outputs.inner_runs import GRACE_SECONDS
from sandboxd.outputs.item import Item
from sandboxd.outputs.proposals import Vetted

KEPT_BYTES = 64 << 10  # of the output's end: more than is shown, so that a secret is still whole when it is looked for
_INSIDE = "/run/check"
# The tree is in the jail's home, so nothing that a test leaves there is copied out.
_SCRIPT = f"""exec 2>&1
{tree.UNPACK}
unpack {_INSIDE} "$1" || {{ echo "The proposal could not be unpacked."; exit 125; }}
GITHUB_WORKSPACE=$PWD exec bash -eo pipefail -c "$2"
"""


def run_command(
    name: str, check: Check, item: Item, vetted: Vetted, objects: str, environment: Mapping[str, str]
) -> Finding:
    """Raises Refusal if it could not start."""
    assert item.changes and check.run
    repository = item.fields.get("repo")
    with apart(vetted.policy, environment) as jail:
        (given := jail.top / "given").mkdir()
        url = repository and f"{vetted.context.server_url}/{repository}.git"
        tree.pack(item.changes, given, objects, url, jail.environment)
        words = ["bash", "-c", _SCRIPT, "check", item.changes.base, check.run]
        command = jail.command(words, check.allowed_domains or [], timeout=check.timeout, mount=[f"{given}:{_INSIDE}"])
        status, output = _tail_of(command, jail.environment, check.timeout.seconds + GRACE_SECONDS)
        if status == 0:
            return Finding(item.number, name, True)
        result = jail.result(output)
    how = f"took over {check.timeout}" if result["reason"] == "timeout" else f"ended with status {status}"
    return Finding(item.number, name, False, f"its command {how}", output)


def _tail_of(command: list[str], environment: Mapping[str, str], seconds: float) -> tuple[int, str]:
    """A test may print without end, so only the end is ever held."""
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as client:
        assert client.stdout
        (watchdog := threading.Timer(seconds, client.kill)).start()
        try:
            tail = b""
            while chunk := os.read(client.stdout.fileno(), KEPT_BYTES):
                tail = (tail + chunk)[-KEPT_BYTES:]
            return client.wait(), tail.decode(errors="replace")
        finally:
            watchdog.cancel()
            client.kill()
