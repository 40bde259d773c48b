"""A check's command, on the patched tree, in a jail that holds no secret."""

import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path

from sandboxd.errors import Refusal
from sandboxd.outputs.checks import tree
from sandboxd.outputs.checks.finding import Finding
from sandboxd.outputs.checks.settings import Check
from sandboxd.outputs.detection.jail import GRACE_SECONDS, own_command, result_in, way_out
from sandboxd.outputs.item import Item
from sandboxd.outputs.proposals import Vetted
from sandboxd.policy.model import plain

KEPT_BYTES = 64 << 10  # of the output's end: more than is shown, so that a secret is still whole when it is looked for
_INSIDE = "/run/check"
_LIMITS = ("memory", "cpus", "pids", "disk", "hide", "exclude-env")  # the agent's bind its code too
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
    repository, run = item.fields.get("repo"), vetted.policy.run
    with tempfile.TemporaryDirectory(
        prefix="sandboxd-check-", dir=environment.get("RUNNER_TEMP") or None, ignore_cleanup_errors=True
    ) as temporary:
        top = Path(temporary).resolve()
        for each in ("given", "workspace"):
            (top / each).mkdir()
        url = repository and f"{vetted.context.server_url}/{repository}.git"
        tree.pack(item.changes, top / "given", objects, url, environment)
        # Built from nothing, so that it has none of the agent's models, tools, credentials or variables.
        policy = {key: value for key in _LIMITS if (value := getattr(run, key.replace("-", "_"))) is not None} | {
            "network": way_out(run) | {"allowed": check.allowed_domains or [], "blocked": run.network.blocked},
            "timeout": check.timeout,
            "mount": [f"{top / 'given'}:{_INSIDE}"],
            "workspace": str(top / "workspace"),
            "audit-dir": str(top / "record"),
        }
        (top / "policy.json").write_text(json.dumps(plain(policy), ensure_ascii=False), "utf-8")
        arguments = ("--policy", str(top / "policy.json"), "--", "bash", "-c", _SCRIPT, "check", item.changes.base)
        command = own_command("run", *arguments, check.run)
        status, output = _tail_of(command, environment, check.timeout.seconds + GRACE_SECONDS)
        result = result_in(top / "record")
    if status == 0:
        return Finding(item.number, name, True)
    if result.get("reason") in (None, "failed"):
        raise Refusal(output.strip().removeprefix("sandboxd: ") or "the daemon did not answer; see `sandboxd doctor`")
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
